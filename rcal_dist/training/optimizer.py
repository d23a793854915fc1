"""Optimizers and their schedules."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import nn

WARM_UP_SHARE = 0.03

Schedule = Callable[[int], float]


class ParamGroup(NamedTuple):
    module: nn.Module
    peak_lr: float
    weight_decay: float


def filter_length(module: nn.Module) -> float:
    """The median length of a BatchNorm network's filters, and at least 1.

    BatchNorm cancels a filter's length, so a step turns a long one more slowly. Those of resnet18.a1_in1k
    have length 8, and hardly move at the usual rate.
    """
    kernels = [p for p in module.parameters() if p.ndim == 4]
    if not kernels or not any(isinstance(inner, nn.BatchNorm2d) for inner in module.modules()):
        return 1
    return max(statistics.median(kernel.flatten(1).norm(dim=1).mean().item() for kernel in kernels), 1)


def make_optimizer(kind: Literal["sgd", "adam"], *parts: ParamGroup) -> torch.optim.Optimizer:
    """Biases and normalisation weights do not decay."""
    groups = [
        {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay if decays else 0}
        for module, rate, decay in parts
        for decays in (True, False)
        if (parameters := [p for p in module.parameters() if (p.ndim > 1) == decays])
    ]
    return torch.optim.SGD(groups, momentum=0.9, fused=True) if kind == "sgd" else torch.optim.AdamW(groups)


def schedule(steps: int, milestones: Sequence[int] = ()) -> Schedule:
    """Step → share of the peak rate: a short warm-up, then a cosine, or tenfold falls at the given steps."""

    def share(step: int) -> float:
        warm = min((step + 1) / max(WARM_UP_SHARE * steps, 1), 1)
        if milestones:
            return warm * 0.1 ** sum(step >= milestone for milestone in milestones)
        return warm * (1 + math.cos(math.pi * step / steps)) / 2

    return share
