"""From links between rows to groups: the connected components."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from rcal_dist.method.groups import links, sequences
from rcal_dist.method.groups.graph import Floats, Graph, Ints, distances_between

LARGEST_CLUSTER = 0.5  # Of a label's rows.
SAMPLED_PAIRS = 50_000


class Clues(NamedTuple):
    """What is known of N rows besides their embeddings."""

    labels: Ints
    orders: Sequence[Ints]  # Some of the rows, as the source lists them or as their names sort.
    hashes: NDArray[np.uint64] | None = None
    given: NDArray[np.uint64] | None = None  # The groups that the source names. 0 is none.
    thumbnails: NDArray[np.uint8] | None = None


class Groups(NamedTuple):
    """Each is [N], and names a set of rows by its first. Each set lies within one of the next kind."""

    original: Ints  # Copies.
    group: Ints  # Shots of one thing.
    cluster: Ints  # Rows that may be. Folds keep them together.

    @property
    def duplicate_of(self) -> Ints:
        return np.where(self.original < np.arange(len(self.original)), self.original, -1)


def find_groups(points: Floats, graph: Graph, clues: Clues) -> Groups:
    ratios = links.Ratios(graph, _within_labels(points, clues.labels))

    def neighbors(chosen: NDArray[np.bool_]) -> tuple[Ints, Ints]:
        return np.nonzero(chosen)[0], graph.ids[chosen]

    copies = ratios.under(links.COPY)
    if clues.thumbnails is not None:
        copies |= links.same_thumbnail(graph, clues.thumbnails)
    original = _joined(np.arange(len(points)), [neighbors(copies), *_equal(clues.hashes)])
    in_sequence = (sequences.links(points, order, clues.labels) for order in clues.orders)
    near = ratios.under(links.SAME_THING) | links.isolated_pairs(graph, ratios.spacing)
    group = _joined(original, [neighbors(near), *in_sequence, *_equal(clues.given)])
    # Looser links cost a rare class its look-alikes, so there are only as many as the repeats call for.
    limit = links.Limit(links.ALIKE_RATIO, chance=float(np.mean(np.bincount(group)[group] > 1)))
    alike = ratios.under(limit) & (clues.labels[graph.ids] == clues.labels[:, None])
    cluster = _joined(group, [neighbors(alike)])
    return Groups(original, group, np.where(fills_a_label(cluster, clues.labels), group, cluster))


def _within_labels(points: Floats, labels: Ints) -> float:
    """The lower quartile of the distances under one label, which wrong labels leave as it is."""
    rows, following, _ = sequences.pairs_in(np.random.default_rng(0).permutation(len(labels)), labels)
    if len(rows) < len(labels) / 2:
        return np.inf
    some = slice(None, None, len(rows) // SAMPLED_PAIRS + 1)
    return float(np.quantile(distances_between(points, rows[some], following[some]), 0.25))


def _equal(values: NDArray[np.uint64] | None) -> list[tuple[Ints, Ints]]:
    if values is None:
        return []
    rows = np.flatnonzero(values)
    _, firsts, number = np.unique(values[rows], return_index=True, return_inverse=True)
    return [(rows, rows[firsts[number]])]


def _joined(first: Ints, pairs: Sequence[tuple[Ints, Ints]]) -> Ints:
    """The sets that `first` names, joined by these pairs of rows."""
    starts, ends = (np.concatenate(each) for each in zip((np.arange(len(first)), first), *pairs, strict=True))
    matrix = sparse.coo_array((np.ones(len(starts), bool), (starts, ends)), (len(first), len(first)))
    component = sparse.csgraph.connected_components(matrix, directed=False)[1]
    return np.unique(component, return_index=True)[1][component]


def fills_a_label(cluster: Ints, labels: Ints) -> NDArray[np.bool_]:
    """Such a cluster is what its class looks like. Without it, a model could not learn the class."""
    labels = labels.astype(np.int64) + 1
    _, pair, sizes = np.unique(cluster * (labels.max() + 1) + labels, return_inverse=True, return_counts=True)
    return np.isin(cluster, cluster[sizes[pair] > LARGEST_CLUSTER * np.bincount(labels)[labels]])
