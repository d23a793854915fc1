"""Steps 5 and 6: calibrate each tail class's Gaussian with its nearest head classes, and sample it.

    μ′ₖ = γ Σ ω_c μ_c + (1 − γ) μₖ
    Σ′ₖ = γ Σ ω_c Σ_c + (1 − γ) Σₖ + α·𝟏

Both are the same weighted sum of classes, so one `Mixture` describes a calibrated Gaussian.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Weighting = Literal["distance", "inverse_distance", "uniform"]

# The largest class gets this many sampled features for each real one.
HEAD_SAMPLING = 0.1


@dataclass(frozen=True)
class Mixture:
    weights: dict[int, float]  # Class → its weight in the mean and the covariance.
    alpha: float = 0


def head_classes(counts: NDArray[np.integer]) -> NDArray[np.intp]:
    """The largest classes that together hold at least half the data."""
    by_size = np.argsort(-counts, kind="stable")
    return by_size[: np.searchsorted(2 * np.cumsum(counts[by_size]), counts.sum()) + 1]


def calibrate(
    means: NDArray[np.floating],
    counts: NDArray[np.integer],
    q: int,
    gamma: float,
    alpha: float,
    by: Weighting,
) -> dict[int, Mixture]:
    """means [K, D] and counts [K] → a mixture for each class with samples. Head classes keep theirs."""
    heads = head_classes(counts)
    head_means, mixtures = means[heads], {}
    for label in np.flatnonzero(counts).tolist():
        if label in heads:
            mixtures[label] = Mixture({label: 1})
            continue
        squared = np.maximum(np.square(head_means - means[label]).sum(1), 1e-30)
        nearest = np.argsort(squared, kind="stable")[:q]
        sizes, squared = counts[heads[nearest]], squared[nearest]
        pull = {"distance": sizes * squared, "inverse_distance": sizes / squared, "uniform": sizes**0}[by]
        borrowed = zip(heads[nearest].tolist(), (gamma * pull / pull.sum()).tolist(), strict=True)
        mixtures[label] = Mixture({label: 1 - gamma, **dict(borrowed)}, alpha)
    return mixtures


def sample(
    mixture: Mixture,
    means: Tensor,
    factor_of: Callable[[int], Tensor],
    count: int,
    generator: torch.Generator,
) -> Tensor:
    """[count, D] draws from N(μ′, Σ′). Covariances of independent draws add, so Σ′ is never formed."""

    def noise(columns: int) -> Tensor:
        return torch.randn(count, columns, generator=generator, dtype=means.dtype, device=means.device)

    # α·𝟏 has rank one: it is a single number added to every coordinate.
    draws = (math.sqrt(mixture.alpha) * noise(1)).repeat(1, means.shape[1])
    for label, weight in mixture.weights.items():
        factor = factor_of(label)
        draws.add_(means[label], alpha=weight).addmm_(noise(len(factor)), factor, alpha=math.sqrt(weight))
    return draws


def top_up(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """How many sampled features bring each class that has samples to the same total."""
    return np.where(counts > 0, (1 + HEAD_SAMPLING) * counts.max() - counts, 0)
