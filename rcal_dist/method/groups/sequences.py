"""Frames and bursts lie next to each other in the source, and are then more alike than others of their label.

How much more is measured on decoys (Elias and Gygi, 2007): pairs of one label that lie far apart.
In a source whose order means nothing the two are alike, and nothing is linked.
"""

import numpy as np

from rcal_dist.method.groups.graph import Floats, Ints, distances_between

FALSE_LINKS = 0.03  # The most decoys that may pass, for each link.
PRIOR_DECOYS = 1


def pairs_in(order: Ints, labels: Ints) -> tuple[Ints, Ints, Ints]:
    """Rows, the next one under the same label, and a decoy. `order` lists the rows as the source does."""
    order = order[np.argsort(labels[order], kind="stable")]
    starts, ends = (np.searchsorted(labels[order], labels[order], side) for side in ("left", "right"))
    places, sizes = np.arange(len(order)), ends - starts
    decoys, has_next = starts + (places - starts + sizes // 2) % sizes, places + 1 < ends
    return order[has_next], order[places[has_next] + 1], order[decoys[has_next]]


def links(points: Floats, order: Ints, labels: Ints) -> tuple[Ints, Ints]:
    """The pairs of successive rows that are linked."""
    rows, following, decoys = pairs_in(order, labels)
    to_next, to_decoy = (distances_between(points, rows, others) for others in (following, decoys))
    ordered = np.sort(to_next)
    passing = np.searchsorted(np.sort(to_decoy), ordered, "right") + PRIOR_DECOYS
    near = to_next <= ordered[passing <= FALSE_LINKS * np.arange(1, len(ordered) + 1)].max(initial=-1)
    return rows[near], following[near]
