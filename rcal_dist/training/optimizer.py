"""Optimizers and their schedules."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import nn

from rcal_dist.config.schema import Finetune

WARM_UP_FRACTION = 0.03
PAPER_STEPS = 9600  # Of its fine-tuning on CIFAR-10.
MOMENTS = {"sgd": ("momentum_buffer",), "adam": ("exp_avg", "exp_avg_sq")}

Schedule = Callable[[int], float]


class ParamGroup(NamedTuple):
    module: nn.Module
    peak_lr: float
    weight_decay: float
    scheduled: bool = True  # Otherwise its rate stays at the peak.


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.BatchNorm2d) for inner in module.modules())


def filter_length(module: nn.Module) -> float:
    """The median length of a BatchNorm network's filters, and at least 1.

    Under BatchNorm only a filter's direction matters, and a step of a given size changes a long filter's
    direction less. Those of resnet18.a1_in1k have length 8, and hardly move at the usual rate.
    """
    kernels = [p for p in module.parameters() if p.ndim == 4]
    if not kernels or not has_batch_norm(module):
        return 1
    return max(statistics.median(kernel.flatten(1).norm(dim=1).mean().item() for kernel in kernels), 1)


def make_optimizer(kind: Literal["sgd", "adam"], *modules: ParamGroup) -> torch.optim.Optimizer:
    """Biases and normalisation weights do not decay. Rates are tensors on the device."""
    first = next(modules[0].module.parameters())
    groups = [
        {"params": parameters, "lr": first.new_tensor(rate), "peak_lr": rate, "weight_decay": decay * decays}
        | {"scheduled": scheduled}
        for module, rate, decay, scheduled in modules
        for decays in (True, False)
        if (parameters := [p for p in module.parameters() if p.requires_grad and (p.ndim > 1) == decays])
    ]
    if kind == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, fused=True)
    return torch.optim.AdamW(groups, fused=True, capturable=first.is_cuda)


def finetune_optimizer(
    settings: Finetune, head: nn.Module, encoder: nn.Module | None = None, second: nn.Module | None = None
) -> torch.optim.Optimizer:
    """From resolved settings. `second` is the part of the head that learns from sampled features."""
    assert settings.optimizer and settings.head_lr and settings.head_weight_decay is not None
    groups = [ParamGroup(head, settings.head_lr, settings.head_weight_decay)]
    if encoder and settings.backbone_lr:
        groups.insert(0, ParamGroup(encoder, settings.backbone_lr, settings.weight_decay))
    if second:
        groups.append(ParamGroup(second, settings.sampled_lr, 0, scheduled=False))
    return make_optimizer(settings.optimizer, *groups)


def follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Keep each group's rate on the device of its parameters."""
    for group in optimizer.param_groups:
        first = group["params"][0]
        group["lr"] = group["lr"].to(first.device)
        if "capturable" in group:
            group["capturable"] = first.is_cuda


def moment_names(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    return MOMENTS["sgd" if isinstance(optimizer, torch.optim.SGD) else "adam"]


def set_lr(optimizer: torch.optim.Optimizer, fraction_of_peak: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(group["peak_lr"] * (fraction_of_peak if group["scheduled"] else 1))


def averaging_momentum(steps: int) -> float:
    """MoCo's 0.999, lowered so that an average renews itself some twenty times in a short schedule."""
    return min(max(1 - 20 / steps, 0.9), 0.999)


def schedule(steps: int, milestones: Sequence[float] = ()) -> Schedule:
    """Step → fraction of the peak rate: a warm-up, then a cosine, or tenfold falls at the milestones."""

    def fraction(step: int) -> float:
        warm = min((step + 1) / max(WARM_UP_FRACTION * steps, 1), 1)
        if milestones:
            return warm * 0.1 ** sum(step >= milestone for milestone in milestones)
        return warm * (1 + math.cos(math.pi * step / steps)) / 2

    return fraction


def epoch_schedule(settings: Finetune, steps_per_epoch: int) -> tuple[int, Schedule]:
    """The number of steps, and their schedule."""
    steps = settings.epochs * steps_per_epoch
    return steps, schedule(steps, [epoch * steps_per_epoch for epoch in settings.milestones])
