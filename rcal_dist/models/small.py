"""Backbones for 32 px images, which timm's stems shrink too early."""

import itertools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn


def resnet32() -> nn.Module:
    """The CIFAR ResNet of He et al. (2016), which the paper uses: 0.46 million weights, 64 features."""
    widths = [16] * 6 + [32] * 5 + [64] * 5
    blocks = [_Residual(before, after) for before, after in itertools.pairwise(widths)]
    return nn.Sequential(_convolution(3, 16), nn.ReLU(inplace=True), *blocks, *_pooling())


def convnet6() -> nn.Module:
    """Six convolutions and 256 features: shallow and wide, so that it learns in minutes on a CPU."""
    layers: list[nn.Module] = []
    before = 3
    for after, stride in (32, 1), (64, 2), (64, 1), (128, 2), (128, 1), (256, 2):
        layers += [_convolution(before, after, stride), nn.ReLU(inplace=True)]
        before = after
    return nn.Sequential(*layers, *_pooling())


BACKBONES: dict[str, Callable[[], nn.Module]] = {"resnet32": resnet32, "convnet6": convnet6}


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.added_channels = after - before
        first = _convolution(before, after, stride=2 if self.added_channels else 1)
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), _convolution(after, after))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = (
            F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added_channels)) if self.added_channels else x
        )
        return F.relu(self.branch(x) + shortcut, inplace=True)


def _convolution(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, padding=1, bias=False), nn.BatchNorm2d(after))


def _pooling() -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
