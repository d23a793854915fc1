"""The transition matrix T[true, given] (Patrini et al., 2017), in memory and time linear in K.

It is a diagonal, a few confused classes for each label, and a pattern that all classes share.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

PAIRS_A_LABEL = 16
# The noise pattern of the whole set counts for this many rows in each entry of T, and at most in each class.
PRIOR_ROWS, MOST_PRIOR_ROWS = 10.0, 500.0
FIRST_NOISE_RATE = 0.3


class Transitions(NamedTuple):
    right: Tensor  # [K] The diagonal.
    leaving: Tensor  # [K] Off it, T is leaving[true] · landing[given], plus a listed pair's rate.
    landing: Tensor  # [K]
    sources: Tensor  # [K, M] For each label, the true classes that are listed.
    rates: Tensor  # [K, M]

    @classmethod
    def at_random(cls, given: Tensor, rate: float | Tensor = FIRST_NOISE_RATE) -> Self:
        """This share of the labels is drawn anew, in proportion to their counts `given` [K]."""
        landing, none = given / given.sum(), torch.zeros(len(given), 1)
        leaving = rate * torch.ones_like(landing)
        return cls(1 - leaving + leaving * landing, leaving, landing, none.long(), none)

    @classmethod
    def fit(cls, labels: Tensor, alternatives: Tensor, right: Tensor, wrong: Tensor, present: Tensor) -> Self:
        """Each row [N] counts `right` times for its label's class, and `wrong` times for its alternative."""
        size, prior = len(present), (PRIOR_ROWS * present.sum()).clamp_max(MOST_PRIOR_ROWS)
        kept, left = sum_by(labels, right, size).relu(), sum_by(alternatives, wrong, size)
        rate = (left.sum() + 0.5) / (kept.sum() + left.sum() + 1)
        sources, counts = largest_pairs(labels, alternatives, wrong, size, PAIRS_A_LABEL)
        # The shared pattern: one rate, and errors land on each label as often as they do overall.
        landing = (sum_by(labels, wrong, size) + 1) * present
        shared = (left - sum_by(sources.flatten(), counts.flatten(), size)).clamp_min(0) + prior * rate
        rows = kept + left + prior
        leaving = shared / rows / (landing.sum() - landing).clamp_min(1)
        return cls((kept + prior * (1 - rate)) / rows, leaving, landing, sources, counts / rows[sources])

    def likelihood(self, labels: Tensor) -> Tensor:
        """[B, K]: T[true, label] for every true class."""
        columns = self.landing[labels, None] * self.leaving
        columns.scatter_add_(1, self.sources[labels], self.rates[labels])
        return columns.scatter_(1, labels[:, None], self.right[labels, None])


def sum_by(groups: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, dtype=torch.float64).index_add_(0, groups, values.double()).float()


def places_within(groups: Tensor, scores: Tensor) -> Tensor:
    """[N]: each row's position in its group, from the lowest score up."""
    order = scores.argsort(stable=True)
    order = order[groups[order].argsort(stable=True)]
    return (torch.arange(len(order)) - torch.searchsorted(groups[order], groups[order]))[order.argsort()]


def quantile_by(groups: Tensor, values: Tensor, share: float, size: int) -> Tensor:
    """[size]: in each group, the value that this share of its rows lie below. 0 for an empty group."""
    place = (share * groups.bincount(minlength=size)).long()
    return sum_by(groups, values * (places_within(groups, values) == place[groups]), size)


def largest_pairs(
    labels: Tensor, others: Tensor, weights: Tensor, size: int, most: int
) -> tuple[Tensor, Tensor]:
    """For each label, the other classes with the largest sums of weights, and those sums: twice [K, most]."""
    pairs, pair_of = (labels * size + others).unique(return_inverse=True)
    sums, label = sum_by(pair_of, weights, len(pairs)), pairs // size
    place = places_within(label, -sums)
    listed = place < most
    classes, counts = torch.zeros(size, most, dtype=torch.int64), torch.zeros(size, most)
    classes[label[listed], place[listed]] = pairs[listed] % size
    counts[label[listed], place[listed]] = sums[listed]
    return classes, counts
