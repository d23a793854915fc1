"""The labelled rows, which the audit is fitted on, and how the ranks share the passes over them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from rcal_dist.method.audit.chance import beats_chance
from rcal_dist.method.audit.evidence import Mates, Rows
from rcal_dist.method.audit.names import Names
from rcal_dist.method.audit.shares import first_of_each, group_share
from rcal_dist.method.audit.space import (
    BLOCK_ROWS,
    GPU_BLOCK_ROWS,
    AllReduce,
    Embeddings,
    Space,
    Subset,
    blocks,
    fit_space,
    read,
    sample_rows,
)
from rcal_dist.method.audit.transitions import places_within, sum_by

CELLS = 2**21  # Rows × classes that are held at once.
CHANCE_ROWS = 8192
LEAST_GROUPS, LARGEST_UNIT = 4, 128


@dataclass(frozen=True)
class LabelledSet:
    """L rows. Each tensor is [L], and the same on every rank. A `position` counts among these rows."""

    ids: Tensor  # In the dataset.
    embeddings: Embeddings  # [L, D]
    labels: Tensor
    verified: Tensor  # bool
    guessed: Tensor  # bool. The label comes from the class names, and not from the user.
    shuffled_labels: Tensor
    units: Tensor  # The first position of the rows that are left out together.
    share: Tensor  # What a row counts for, given the size of its group.
    length: Tensor  # Of each whitened row.
    leverage: Tensor
    space: Space
    num_classes: int
    own_rows: Tensor  # The positions that this rank reads: whole units, one after the other.
    all_reduce: AllReduce
    seed: int
    names: Names | None = None  # By the dataset's id.
    informative: bool = False  # Whether some features predict the labels.

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def label_counts(self) -> Tensor:
        return self.labels.bincount(minlength=self.num_classes).float()

    @property
    def block_rows(self) -> int:
        return CELLS // self.num_classes

    def also_judged_by(self, features: Embeddings, space: Space) -> Self:
        """Informative too if these features [L, D] predict the labels."""
        sample = sample_rows(len(self), CHANCE_ROWS, self.seed)
        predict = beats_chance(space.unit(read(features, sample)), self.labels[sample], self.seed)
        return replace(self, informative=self.informative or predict)

    def rows(self, positions: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, Rows]]:
        """In blocks of whole units, each with its positions. These are in the order of their units."""
        units = self.units[positions]
        size = min(self.block_rows, GPU_BLOCK_ROWS if units.is_cuda else BLOCK_ROWS)
        cuts = torch.searchsorted(units, units[::size].contiguous()).unique()[1:]
        for at in positions.tensor_split(cuts.tolist()):
            x = self.space.unit(z := read(self.embeddings, at))
            mates = Mates.of(self.units[at], x, self.space)
            rows = Rows(self.ids[at], z, x, self.labels[at], weight[at], self.leverage[at], mates)
            yield at, self.names.name(rows) if self.names else rows

    def sample(self, limit: int) -> Tensor:
        """The positions of about `limit` rows, as whole units."""
        order = sample_rows(len(self), len(self), self.seed, in_order=False)
        sizes = self.units.bincount(minlength=len(self))[order]
        return _rows_of(self.units, order[sizes.cumsum(0) - sizes < limit])


def labelled_set(
    embeddings: Embeddings,
    given: Tensor,
    labels: Tensor,
    verified: Tensor,
    groups: Tensor,
    num_classes: int,
    split_rows: Callable[[int], Tensor],
    all_reduce: AllReduce,
    seed: int,
) -> LabelledSet:
    """From the whole dataset, in which a negative label is none. `labels` adds guesses to those `given`."""
    ids = (labels >= 0).nonzero()[:, 0]
    units = _units(groups[ids], labels[ids])
    subset, own_rows = Subset.of(embeddings, ids), _rows_of(units, split_rows(len(ids)))
    space = fit_space(subset, own_rows, all_reduce, seed)
    measured = (
        (at, [*space.measure(z), z[:, :64].double().cumsum(1).sum(1)]) for at, z in blocks(subset, own_rows)
    )
    length, leverage, checksum = gather_columns(measured, len(ids), all_reduce)
    # Shuffled from an order that the values fix, so that the order of rows and classes changes nothing.
    order = checksum.argsort(stable=True)
    shuffled = labels[ids][order][sample_rows(len(ids), len(ids), seed, in_order=False)][order.argsort()]
    return LabelledSet(
        ids=ids,
        embeddings=subset,
        labels=labels[ids],
        verified=verified[ids],
        guessed=given[ids] < 0,
        shuffled_labels=shuffled,
        units=units,
        share=group_share(groups[ids], labels[ids]),
        length=length,
        leverage=leverage,
        space=space,
        num_classes=num_classes,
        own_rows=own_rows,
        all_reduce=all_reduce,
        seed=seed,
    ).also_judged_by(subset, space)


def _units(groups: Tensor, labels: Tensor) -> Tensor:
    """A label with very few groups has nothing else to be judged by, so its rows are left out singly."""
    positions = torch.arange(len(labels))
    units = first_of_each(groups * (labels.max() + 1) + labels)
    units = units.where(
        sum_by(labels, units == positions, int(labels.max()) + 1)[labels] >= LEAST_GROUPS, positions
    )
    return first_of_each(places_within(units, positions) // LARGEST_UNIT * len(units) + units)


def _rows_of(units: Tensor, firsts: Tensor) -> Tensor:
    positions = torch.zeros_like(units, dtype=torch.bool).index_fill_(0, firsts, True)[units].nonzero()[:, 0]
    return positions[units[positions].argsort(stable=True)]


def gather_columns(
    pieces: Iterable[tuple[Tensor, Sequence[Tensor]]], count: int, all_reduce: AllReduce
) -> list[Tensor]:
    """This rank's blocks, each as positions [B] and some columns [B] → the whole columns, on every rank."""
    columns: list[Tensor] = []
    for positions, piece in pieces:
        columns = columns or [values.new_zeros(count) for values in piece]
        for column, values in zip(columns, piece, strict=True):
            column[positions] = values
    return [all_reduce(column) for column in columns]
