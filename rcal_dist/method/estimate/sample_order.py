"""The order of the random check. Any prefix of it is a random sample, with known probabilities.

An image's key is exponential, at a rate that favours rare labels (Efraimidis and Spirakis, 2006). It comes
from the image's hash, so the order outlives retraining.
"""

import math

import numpy as np
from numpy.typing import NDArray

from rcal_dist.method.estimate.interval import Floats, Ints, RandomSample

EVEN_SHARE = 0.3  # Of the checks. The rest are divided equally among the labels.


class SampleOrder:
    def __init__(self, hashes: NDArray[np.uint64], labels: Ints, counts: Ints) -> None:
        """`counts` [K] is of the whole set, of which these images may be some."""
        even, balanced = 1 / max(counts.sum(), 1), 1 / (np.count_nonzero(counts) * counts).clip(1)
        self.rates = (EVEN_SHARE * even + (1 - EVEN_SHARE) * balanced)[labels]
        # The low bits, because the high ones choose the images that are held out.
        self.keys = -np.log(((hashes & np.uint64(2**32 - 1)) + 0.5) / 2**32) / self.rates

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
