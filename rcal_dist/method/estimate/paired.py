"""The difference between two models' balanced accuracies on the same images."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from rcal_dist.method.estimate.interval import Z_90, Ints, Recalls


class Side(NamedTuple):
    predicted: Ints  # [N]
    draws: Ints  # [N, M]
    noise: float
    systematic_error: float
    repeats: float = 1.0  # The design effect.


class Difference(NamedTuple):
    value: float
    margin: float  # Of its 90% interval.
    p: float  # Two-sided.


def paired_difference(first: Side, second: Side, counts: Ints) -> Difference:
    """Second minus first. Only images on which they disagree add to the variance, as in McNemar's test.

    Label noise inflates the deviation by 1 / (1 − noise). The two estimates' systematic errors are taken to
    have the same sign, so only their difference counts.
    """
    before, after = (Recalls(side.predicted, side.draws, counts) for side in (first, second))
    draws = np.concatenate([first.draws, second.draws], 1)
    variance = np.square(after.influence(draws) - before.influence(draws)).mean(1).sum()
    variance *= max(first.repeats, second.repeats)
    variance = (
        variance / (1 - max(first.noise, second.noise)) ** 2
        + (first.systematic_error - second.systematic_error) ** 2
    )
    # At least one image's worth: models that always agree still differ a little, by their draws.
    value, deviation = (
        float(after.value[-1] - before.value[-1]),
        max(float(np.sqrt(variance)), 1 / len(draws)),
    )
    return Difference(value, Z_90 * deviation, float(2 * stats.norm.sf(abs(value) / deviation)))
