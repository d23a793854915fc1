"""A closed-form linear classifier: the whitened cosine to each class's mean.

A mean needs few images, so added to the trained head it steadies the rare classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.space import AllReduce, Embeddings, blocks, fit_space

LOGITS_PER_COSINE = 4.0


def prototype_classifier(
    embeddings: Embeddings,
    labels: Tensor,
    weight: Tensor,
    num_classes: int,
    mine: Tensor,
    all_reduce: AllReduce,
) -> tuple[Tensor, Tensor]:
    """The matrix [K, D] and bias [K], from labels and their weights [N]. This rank reads the rows `mine`."""
    space = fit_space(embeddings, mine, all_reduce, seed=0)
    sums = torch.zeros(num_classes, embeddings.shape[1])
    for index, z in blocks(embeddings, mine):
        sums.index_add_(0, labels[index], space.centre(z) * weight[index, None])
    weight_sums = torch.bincount(labels, weight, num_classes)[:, None]
    means = all_reduce(sums) / weight_sums.clamp_min(1e-9)
    # Classes count equally here: seen from the mean row, a dominant class has no direction.
    centre = means[weight_sums[:, 0] > 0].mean(0)
    directions = F.normalize((means - centre) @ space.whiten) * (weight_sums > 0)
    matrix = LOGITS_PER_COSINE * directions @ space.whiten.T / (space.spread * space.usual_length)
    return matrix, -matrix @ (space.mean + space.spread * centre)
