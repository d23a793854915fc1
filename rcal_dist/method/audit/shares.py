"""How much each image of a group counts, in the audit and in training."""

import torch
from torch import Tensor

from rcal_dist.method.audit.transitions import places_within, sum_by


def first_of_each(keys: Tensor) -> Tensor:
    """[N]: the first row that has each row's key."""
    distinct, number = keys.unique(return_inverse=True)
    firsts = torch.full_like(distinct, len(keys)).scatter_reduce_(0, number, torch.arange(len(keys)), "amin")
    return firsts[number]


def group_share(groups: Tensor, labels: Tensor) -> Tensor:
    """[N], up to 1. No group counts for more than the median one under its label, mostly one image."""
    size = int(labels.max()) + 1
    first = first_of_each(groups * size + labels)
    firsts, sizes = first.unique(return_counts=True)
    of_label = labels[firsts]
    in_middle = places_within(of_label, sizes) == (of_label.bincount()[of_label] - 1) // 2
    return (sum_by(of_label, sizes * in_middle, size)[labels] / first.bincount()[first]).clamp_max(1)
