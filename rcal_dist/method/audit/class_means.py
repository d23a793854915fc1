"""Each class's weighted mean of unit rows, and a cosine to it that is fair to rare classes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.space import AllReduce, Embeddings, blocks
from rcal_dist.method.audit.transitions import sum_by

PRIOR_PAIRS = 20.0


class Own(NamedTuple):
    """What each row, with the rest of its group, has put into its label's mean. Each is [B]."""

    labels: Tensor
    weight: Tensor
    dot: Tensor  # Of the unit row with their weighted sum. For a row alone, its weight.


class ClassMeans:
    """Noise lengthens a mean of few rows, which lowers its cosines.

    So its length is estimated without bias, from the dot products of distinct rows.
    """

    def __init__(self, sums: Tensor, weight_sums: Tensor, square_sums: Tensor) -> None:
        """Of weight · unit row [K, D], of the weights [K], and of their squares [K]."""
        self.sums, self.weight_sums = sums, weight_sums
        self.means = sums / weight_sums[:, None].clamp_min(1e-9)
        products, pairs = sums.square().sum(1) - square_sums, weight_sums**2 - square_sums
        each = weight_sums.clamp_min(1)
        usual = ((products / each).sum() / (pairs / each).sum().clamp_min(1e-6)).clamp(1e-4, 1)
        self.lengths = ((products + PRIOR_PAIRS * usual) / (pairs + PRIOR_PAIRS)).maximum(usual / 10).sqrt()

    def fit(self, units: Tensor, classes: Tensor, own: Own) -> Tensor:
        """[B]: the cosine from unit rows [B, D] to the means of `classes`, each without what is its `own`."""
        included = classes == own.labels
        dots = torch.linalg.vecdot(units, self.sums[classes]) - own.dot * included
        others = self.weight_sums[classes] - own.weight * included
        # A row with no other to compare with fits as a usual member does.
        return (dots + 1e-2 * self.lengths[classes] ** 2) / (others + 1e-2) / self.lengths[classes]

    def distance(self, units: Tensor, classes: Tensor, own: Own) -> Tensor:
        """[B]: the same as a Euclidean distance."""
        length = self.lengths[classes]
        return (1 - 2 * length * self.fit(units, classes, own) + length**2).relu().sqrt()


class Labelled(NamedTuple):
    embeddings: Embeddings
    labels: Tensor  # [N]
    weight: Tensor  # [N] The trust in each label.
    num_classes: int


def class_means(rows: Labelled, own_rows: Tensor, all_reduce: AllReduce) -> ClassMeans:
    """This rank reads the rows `own_rows`."""
    embeddings, labels, weight, size = rows
    sums = torch.zeros(size, embeddings.shape[1])
    for ids, z in blocks(embeddings, own_rows):
        sums.index_add_(0, labels[ids], F.normalize(z).mul_(weight[ids, None]))
    return ClassMeans(all_reduce(sums), sum_by(labels, weight, size), sum_by(labels, weight**2, size))
