"""Each class's weighted mean of unit rows, and a cosine to it that is fair to rare classes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.space import AllReduce, Embeddings, blocks

PRIOR_PAIRS = 20.0


class Own(NamedTuple):
    """What each row, with the rest of its group, has put into its label's mean. Each is [B]."""

    labels: Tensor
    weight: Tensor
    dot: Tensor  # Of the unit row with their weighted sum. For a row alone, its weight.


class ClassMeans:
    """Noise lengthens a mean of few rows, which lowers its cosines.

    So its length is estimated without bias, from the dot products of distinct rows. The sums are in float64,
    since a distance is a small difference of them where all rows are alike.
    """

    def __init__(self, sums: Tensor, weight_sums: Tensor, square_sums: Tensor) -> None:
        """Of weight · unit row [K, D], of the weights [K], and of their squares [K]."""
        self._weight_sums, self.weight_sums = weight_sums, weight_sums.float()
        self.means = (sums / weight_sums[:, None].clamp_min(1e-9)).float()
        self._dots_of_means = torch.linalg.vecdot(self.means.to(sums.dtype), sums)
        products, pairs = sums.square().sum(1) - square_sums, weight_sums**2 - square_sums
        each = weight_sums.clamp_min(1)
        usual = ((products / each).sum() / (pairs / each).sum().clamp_min(1e-6)).clamp(1e-4, 1)
        self._lengths = ((products + PRIOR_PAIRS * usual) / (pairs + PRIOR_PAIRS)).maximum(usual / 10).sqrt()
        self.lengths = self._lengths.float()

    def fit(self, units: Tensor, classes: Tensor, own: Own) -> Tensor:
        """[B]: the cosine from unit rows [B, D] to the means of `classes`, each without what is its `own`."""
        included, means, weights = classes == own.labels, self.means[classes], self._weight_sums[classes]
        # Taken from the mean, a row's part is small enough for float32, which is far faster.
        dots = self._dots_of_means[classes] + weights * torch.linalg.vecdot(units - means, means)
        dots, others = dots - own.dot * included, weights - own.weight * included
        # A row with no other to compare with fits as a usual member does.
        return (dots + 1e-2 * self._lengths[classes] ** 2) / (others + 1e-2) / self._lengths[classes]

    def distance(self, units: Tensor, classes: Tensor, own: Own) -> Tensor:
        """[B]: the same as a Euclidean distance."""
        length = self._lengths[classes]
        return (1 - 2 * length * self.fit(units, classes, own) + length**2).relu().sqrt().float()


class Labelled(NamedTuple):
    embeddings: Embeddings
    labels: Tensor  # [N]
    weight: Tensor  # [N] The trust in each label.
    num_classes: int


def class_means(rows: Labelled, own_rows: Tensor, all_reduce: AllReduce) -> ClassMeans:
    """This rank reads the rows `own_rows`."""
    embeddings, labels, weight, size = rows
    sums, weight = torch.zeros(size, embeddings.shape[1], dtype=torch.float64), weight.double()
    for ids, z in blocks(embeddings, own_rows):
        sums.index_add_(0, labels[ids], F.normalize(z).double().mul_(weight[ids, None]))
    return ClassMeans(
        all_reduce(sums),
        *(weight.new_zeros(size).index_add_(0, labels, each) for each in (weight, weight**2)),
    )
