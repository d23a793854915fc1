"""Evidence terms: each gives logits for a row's class, without using that row's label or its group's.

The noise model sums the terms, with a weight for each that EM fits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.method.audit.space import AllReduce, Embeddings, Space, Subset, blocks, read, sample_rows

SATURATION = 1.5  # In cosines of a typical member to its class.
SCALE_ROWS = 1024
MOST_LEVERAGE = 0.9  # The Gram matrix comes from a sample, so a leverage may pass 1.


class Mates(NamedTuple):
    """The g rows of a block that share a group and a label with another. They are left out together."""

    places: Tensor  # [g] In the block.
    together: Tensor  # [g, g] 1 or 0.
    hat: Tensor  # [g, g] Ridge regression's hat matrix, within each group.
    unhat: Tensor  # [g, g] The inverse of I − hat.

    @classmethod
    def of(cls, units: Tensor, x: Tensor, space: Space) -> "Mates | None":
        """`units` [B] is sorted."""
        _, unit, sizes = units.unique_consecutive(return_inverse=True, return_counts=True)
        if not len(places := (sizes[unit] > 1).nonzero()[:, 0]):
            return None
        together, x = (unit[places, None] == unit[places]).float(), F.pad(x[places], (0, 1), value=1)
        hat = x @ space.inverse_gram @ x.T * together
        leverage = together @ hat.sum(1) / together.sum(1)
        hat *= (MOST_LEVERAGE / leverage[:, None]).clamp_max(1)
        return cls(places, together, hat, torch.linalg.inv(torch.eye(len(places)) - hat))


class Rows(NamedTuple):
    """A block of images. One without a label has label 0, weight 0 and leverage 0."""

    ids: Tensor  # [B] In the dataset.
    z: Tensor  # [B, D] The embeddings as given.
    x: Tensor  # [B, d] Centred, whitened and of unit length.
    labels: Tensor  # [B]
    weight: Tensor  # [B] What each label counted for when the terms were fitted.
    leverage: Tensor  # [B] In ridge regression.
    mates: Mates | None = None
    named: Tensor = torch.zeros(0)  # [B, K] The logits of the class names, if they are read.

    def own(self, values: Tensor) -> Tensor:
        """[B, C] → the sum of weight · values over each row and its mates, which a term must leave out."""
        weighted = self.weight[:, None] * values
        if self.mates:
            weighted[self.mates.places] = self.mates.together @ weighted[self.mates.places]
        return weighted


class Fit(NamedTuple):
    """What a term is fitted on: the labelled rows, with this round's weights."""

    space: Space
    num_rows: int
    sums: Tensor  # [K, d] Of weight · x under each label, over all ranks.
    weight_sums: Tensor  # [K]
    ids: Tensor  # [n] This rank's labelled rows, by the dataset's id.
    labels: Tensor  # [n]
    weight: Tensor  # [n]
    all_reduce: AllReduce

    def class_sums(self, features: Embeddings, change: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """[K, d]: of weight · change(row of `features`) under each label, over all ranks."""
        sums = torch.zeros(len(self.weight_sums), change(torch.zeros(1, features.shape[1])).shape[1])
        for at, x in blocks(Subset.of(features, self.ids), torch.arange(len(self.ids))):
            sums.index_add_(0, self.labels[at], change(x) * self.weight[at, None])
        return self.all_reduce(sums)


Scorer = Callable[[Rows], Tensor]  # → logits [B, K]


class Term(NamedTuple):
    """By default its weight has a prior centred on 0, so it counts only as far as it predicts the labels."""

    fit: Callable[[Fit], Scorer]  # Called once a round, on every rank.
    first_weight: float = 0.0
    prior_mean: float = 0.0
    prior_deviation: float = 3.0


def nearest_mean(fit: Fit) -> Scorer:
    """The cosine to each class's mean, which is fair to rare classes.

    It saturates, since a row that fits two classes well may be of either.
    """
    lengths = (fit.sums.square().sum(1) + 1e-3).sqrt()
    directions = fit.sums / lengths[:, None]
    limit = SATURATION * (lengths.sum() / fit.weight_sums.sum()).clamp_min(0.05)

    def logits(rows: Rows) -> Tensor:
        others = fit.sums[rows.labels] - rows.own(rows.x)
        left_out = torch.linalg.vecdot(rows.x, others) * (others.square().sum(1) + 1e-3).rsqrt()
        cosines = (rows.x @ directions.T).scatter_(1, rows.labels[:, None], left_out[:, None])
        return cosines.div_(limit).tanh_().mul_(limit)

    return logits


def second_features(features: Embeddings, space: Space) -> Term:
    """`nearest_mean` on another encoder's features [N, D], by the dataset's id."""

    def fit(labelled: Fit) -> Scorer:
        scorer = nearest_mean(labelled._replace(sums=labelled.class_sums(features, space.unit)))
        return lambda rows: scorer(rows._replace(x=space.unit(read(features, rows.ids))))

    return Term(fit, prior_deviation=15)


def ridge_regression(fit: Fit) -> Scorer:
    """Ridge regression on the one-hot labels, which separates similar classes."""
    ridge, mean_weight = Ridge(fit.space, fit.sums, fit.weight_sums), fit.weight_sums.sum() / fit.num_rows
    return lambda rows: ridge.left_out(rows, rows.labels, rows.weight).div_(mean_weight)


class Ridge:
    def __init__(self, space: Space, sums: Tensor, totals: Tensor) -> None:
        """For each of C outputs, the sums over all rows of target · x [C, d] and of the targets [C]."""
        self.coefficients = torch.cat([sums, totals[:, None]], 1) @ space.inverse_gram

    def left_out(self, rows: Rows, columns: Tensor, targets: Tensor) -> Tensor:
        """Predictions [B, C] without each row's mates. It has `targets` [B] in `columns` [B], else 0."""
        outputs = torch.addmm(self.coefficients[:, -1], rows.x, self.coefficients[:, :-1].T)
        alone = outputs.scatter_add(1, columns[:, None], -(targets * rows.leverage)[:, None])
        alone.div_(1 - rows.leverage[:, None].clamp_max(MOST_LEVERAGE))
        if rows.mates:
            places, _, hat, unhat = rows.mates
            own = (hat @ targets[places])[:, None]
            alone[places] = unhat @ outputs[places].scatter_add_(1, columns[places, None], -own)
        return alone


def stored_logits(logits: NDArray[Any]) -> Term:
    """Finite logits [N, K] by the dataset's id, which may be a memory map.

    They are scaled to unit deviation within a row, so that one prior suits logits of any temperature.
    """
    deviation = float(read(logits, sample_rows(len(logits), SCALE_ROWS, seed=0)).std(1, correction=0).mean())
    return Term(lambda fit: lambda rows: read(logits, rows.ids) / (deviation or 1))


EMBEDDING_TERMS = (
    Term(nearest_mean, first_weight=10, prior_mean=15, prior_deviation=15),
    Term(ridge_regression, first_weight=0, prior_mean=3, prior_deviation=3),
)
