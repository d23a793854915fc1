"""The labelled rows, which the audit is fitted on, and how the ranks share the passes over them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from rcal_dist.method.audit.chance import beats_chance
from rcal_dist.method.audit.evidence import Rows
from rcal_dist.method.audit.space import (
    AllReduce,
    Embeddings,
    Space,
    Subset,
    blocks,
    fit_space,
    read,
    sample_rows,
)

CELLS = 2**21  # Rows × classes that are held at once.
CHANCE_ROWS = 8192


@dataclass(frozen=True)
class LabelledSet:
    """L rows. Each tensor is [L], and the same on every rank. A `position` counts among these rows."""

    ids: Tensor  # In the dataset.
    embeddings: Embeddings  # [L, D]
    labels: Tensor
    verified: Tensor  # bool
    guessed: Tensor  # bool. The label comes from the class names, and not from the user.
    shuffled_labels: Tensor
    length: Tensor  # Of each whitened row.
    leverage: Tensor
    space: Space
    num_classes: int
    own_rows: Tensor  # The positions that this rank reads.
    all_reduce: AllReduce
    seed: int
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
        """In blocks, each with its positions."""
        for at, z in blocks(self.embeddings, positions, self.block_rows):
            x = self.space.unit(z)
            yield at, Rows(self.ids[at], z, x, self.labels[at], weight[at], self.leverage[at])


def labelled_set(
    embeddings: Embeddings,
    given: Tensor,
    labels: Tensor,
    verified: Tensor,
    num_classes: int,
    split_rows: Callable[[int], Tensor],
    all_reduce: AllReduce,
    seed: int,
) -> LabelledSet:
    """From the whole dataset, in which a negative label is none. `labels` adds guesses to those `given`."""
    ids = (labels >= 0).nonzero()[:, 0]
    subset, own_rows = Subset.of(embeddings, ids), split_rows(len(ids))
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
        length=length,
        leverage=leverage,
        space=space,
        num_classes=num_classes,
        own_rows=own_rows,
        all_reduce=all_reduce,
        seed=seed,
    ).also_judged_by(subset, space)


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
