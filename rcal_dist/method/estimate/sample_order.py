"""The order of the random check. Any prefix of it is a random sample, with known probabilities.

An image's key is exponential, at its own rate (Efraimidis and Spirakis, 2006). It comes from the image's
hash, so at the same rates the order outlives retraining.
"""

import math

import numpy as np
from numpy.typing import NDArray

from rcal_dist.method.estimate.interval import Floats, Ints, RandomSample

SAFE_SHARE = 0.3  # Of the checks. They follow the simpler rule, so that no image is left without a chance.


def rates_by_label(labels: Ints, counts: Ints) -> Floats:
    """Most checks are divided equally among the labels. `counts` [K] is of the whole set."""
    balanced = counts.sum() / (np.count_nonzero(counts) * counts).clip(1)
    return SAFE_SHARE + (1 - SAFE_SHARE) * balanced[labels]


def rates_by_influence(by_label: Floats, influence: Floats) -> Floats:
    """Most checks go by how far an image can move the score, which is furthest for a miss in a rare class.

    `influence` [N, M] is each image's on the score, in each draw of its class.
    """
    size = np.sqrt(np.square(influence).mean(1)) + 1e-12
    return SAFE_SHARE * by_label + (1 - SAFE_SHARE) * size / size.mean()


class SampleOrder:
    def __init__(self, hashes: NDArray[np.uint64], rates: Floats) -> None:
        self.rates = rates
        # The low bits, because the high ones choose the images that are held out.
        self.keys = -np.log(((hashes & np.uint64(2**32 - 1)) + 0.5) / 2**32) / rates

    def chance(self, shown: int) -> Floats:
        """[N]: each image's probability of lying in a prefix of this length (Rosén, 1997)."""
        low, high = 0.0, 40 / self.rates.min()
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if -np.expm1(-middle * self.rates).sum() < shown else (low, middle)
        return -np.expm1(-high * self.rates)

    def sample(self, seen: NDArray[np.bool_], draws: Ints) -> RandomSample:
        """`seen` marks the images that the check has shown."""
        return RandomSample(seen, self.chance(int(seen.sum())), draws)

    def checks_for(self, variance: float, of_each: Floats) -> int:
        """How many answers measure a sum with this variance. `of_each` [N] is that of each image's term."""
        spread = of_each @ (self.rates.sum() / self.rates)
        return min(math.ceil(spread / (variance + of_each.sum() + 1e-12)), len(of_each))
