"""Two cheap signs of whether pretraining works, from unit features [N, D]."""

import torch.nn.functional as F
from torch import Tensor

NEIGHBORS = 20
TEMPERATURE = 0.1
COLLAPSED_SPREAD = 0.02


def knn_agreement(features: Tensor, labels: Tensor) -> float:
    """Percentage of samples whose label wins the weighted vote of their neighbors."""
    similarity = (features @ features.T).fill_diagonal_(-2)
    nearest, neighbors = similarity.topk(min(NEIGHBORS, len(features) - 1))
    votes = features.new_zeros(len(features), int(labels.max()) + 1)
    votes.scatter_add_(1, labels[neighbors], F.softmax(nearest / TEMPERATURE, 1))
    return 100 * (votes.argmax(1) == labels).float().mean().item()


def spread(features: Tensor) -> float:
    """Root mean square distance from the mean: 0 if all features are the same, 1 if they fill the sphere."""
    return features.var(0, correction=0).sum().sqrt().item()
