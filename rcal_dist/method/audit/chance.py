"""Whether the embeddings predict the labels at all. If not, any noise rate would fit."""

import torch
from torch import Tensor

PERMUTATIONS = 50
DEVIATIONS = 5.0  # With two classes in one dimension, the worst case, 1 shuffle in 200 passes.


def beats_chance(x: Tensor, labels: Tensor, seed: int) -> bool:
    """A permutation test of the sum of squares between the classes of x [N, d], as in PERMANOVA."""
    labels, x = labels.unique(return_inverse=True)[1], x - x.mean(0)
    sizes, random = labels.bincount(), torch.Generator("cpu").manual_seed(seed)

    def between(labels: Tensor) -> Tensor:
        return (torch.zeros(len(sizes), x.shape[1]).index_add_(0, labels, x).square().sum(1) / sizes).sum()

    orders = (torch.randperm(len(x), generator=random, device="cpu") for _ in range(PERMUTATIONS))
    shuffled = torch.stack([between(labels[order]) for order in orders])
    return bool(between(labels) > 1.001 * shuffled.mean() + DEVIATIONS * shuffled.std() + 1e-6)
