"""Pairs of classes that look alike, or whose names fit each other's images: yams and sweet potatoes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rcal_dist.method.audit.transitions import largest_pairs, sum_by

CANDIDATES = 3
PRIOR_ROWS = 5.0
LEAST_CONFUSION = 0.15  # The geometric mean of the two directions' rates. Two names for one thing give 0.5.


def overlaps(labels: Tensor, trust: Tensor, confusions: Sequence[tuple[Tensor, Tensor]], size: int) -> Tensor:
    """[K]: the class that each overlaps with, or −1. Wrong labels are no overlap, hence `trust` [N].

    Each witness gives another class [N] for every row, and its probability [N] of taking the row for that.
    """
    rows, itself = sum_by(labels, trust, size)[:, None] + PRIOR_ROWS, torch.arange(size)
    candidates, rates = [], []
    for other, probability in confusions:
        others, counts = largest_pairs(
            labels, other, trust * probability * (other != labels), size, CANDIDATES
        )
        back = ((counts / rows)[others] * (others[others] == itself[:, None, None])).sum(2)
        candidates.append(others)
        rates.append((counts / rows * back).sqrt())
    rate, place = torch.cat(rates, 1).max(1)
    return torch.where(rate > LEAST_CONFUSION, torch.cat(candidates, 1)[itself, place], -1)
