"""Balanced accuracy and its 90% interval, from draws of the true classes and the images that were checked.

A random sample of checked images measures the draws' error, as in prediction-powered inference (Angelopoulos
et al., 2023). A small one is noisy, so the two are weighted by their precision: the interval only narrows,
unless the sample shows a larger error than `systematic_error`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]

UNCHECKED = -2  # In `truth`, where −1 is an image of no class.
Z_90 = 1.645
PRIOR_ROWS = 0.5  # A class with few images borrows the recall of classes of its size.
TRUSTED_CHECKS = 1.0  # The draws' size of a class counts for as much as this many checked images.


class RandomSample(NamedTuple):
    chosen: NDArray[np.bool_]  # [N]
    chance: Floats  # [N] Of each image to be chosen.
    draws: Ints  # [N, M] Made without knowing the checked classes.


class Design(NamedTuple):
    """What the draws cannot show, and no check can mend. Each is [K], or a number for all classes."""

    repeats: Any = 1.0  # The design effect: how many images are worth one independent image.
    gain: Any = 0.0  # Of the saved model's recall over that of the models that were scored.
    credit: Any = 1.0  # 0 for a class that shows no sign of having been learnt.
    error: Any = 0.0  # [K + 1] The deviation of each recall, and of their mean.


NO_DESIGN = Design()


class Scores(NamedTuple):
    """Each is [K + 1], from 0 to 1: each class's recall, then their mean. NaN for an empty class."""

    value: Floats
    low: Floats
    high: Floats

    def percent(self, label: int = -1) -> list[float | None]:
        """The value and its bounds, for one class or for the mean."""
        return [None if np.isnan(each[label]) else 100 * float(each[label]) for each in self]


class Recalls:
    """Each class's recall of the predictions [N], against draws [N, M] of the true classes."""

    def __init__(self, predicted: Ints, draws: Ints, train_counts: Ints, design: Design = NO_DESIGN) -> None:
        self.predicted, self.present, self.size = predicted, train_counts > 0, len(train_counts)
        hits, sizes = self.tally(draws)
        self.sizes = sizes.mean(0) + PRIOR_ROWS
        prior = PRIOR_ROWS * design.credit * _by_size(hits.mean(0), sizes.mean(0), train_counts)
        self.each = (hits.mean(0) + prior) / self.sizes
        self.value = self.with_mean(self.each)
        if draws.shape[1] == 1:  # Labels that are taken as right give the plain recall.
            self.value = self.with_mean(np.where(sizes[0] > 0, hits[0] / sizes[0].clip(1), self.each))
        self.between_draws = self.with_mean((hits - self.each * sizes) / self.sizes).var(0)
        self.independent = self.sizes / design.repeats

    def sampling(self, recalls: Floats) -> Floats:
        """[K + 1]: the variance from the choice of images, at these recalls [K]."""
        smooth = (recalls * self.independent + 0.5) / (self.independent + 1)
        return self.variance_with_mean(smooth * (1 - smooth) / (self.independent + 1))

    def tally(self, draws: Ints, weight: Floats | None = None) -> tuple[Floats, Floats]:
        """Twice [M, K]: each class's hits and images, in each draw."""
        weight = np.ones(len(draws)) if weight is None else weight
        hits, sizes = (
            np.stack([np.bincount(true + 1, weights(true), self.size + 1)[1:] for true in draws.T])
            for weights in (lambda true: weight * (true == self.predicted), lambda true: weight)
        )
        return hits.astype(float), sizes.astype(float)

    def influence(self, draws: Ints, rows: NDArray[np.intp] | slice = slice(None)) -> Floats:
        """[N, M]: what each image of `rows` adds to the mean recall, if it is of the class drawn."""
        share = np.append(self.present / self.sizes / self.present.sum(), 0)
        return ((draws == self.predicted[rows, None]) - np.append(self.each, 0)[draws]) * share[draws]

    def with_mean(self, each: Floats) -> Floats:
        return np.concatenate([each, each[..., self.present].mean(-1, keepdims=True)], -1)

    def variance_with_mean(self, each: Floats) -> Floats:
        return np.append(each, each[self.present].mean() / self.present.sum())


def balanced_accuracy(
    predicted: Ints,
    draws: Ints,
    train_counts: Ints,
    systematic_error: Floats | float = 0,
    design: Design = NO_DESIGN,
    truth: Ints | None = None,
    samples: Sequence[RandomSample] = (),
) -> Scores:
    """`truth` [N] holds the checked classes, whether they were drawn at random or not."""
    truth = np.full(len(predicted), UNCHECKED) if truth is None else truth
    recalls = Recalls(
        predicted, np.where(truth[:, None] == UNCHECKED, draws, truth[:, None]), train_counts, design
    )
    value, variance = recalls.value, recalls.between_draws + np.square(systematic_error) + 1e-12
    for sample in [sample for sample in samples if sample.chosen.any()]:
        error, noise = _measure(recalls, truth, sample)
        error = error + recalls.value - value
        variance = np.maximum(variance, error**2 - Z_90**2 * noise)
        weight = variance / (variance + noise)
        value, variance = value + weight * error, (1 - weight) * variance
    variance = variance + recalls.sampling(value[:-1].clip(0, 1)) + np.square(design.error)
    value = (value + recalls.with_mean(np.minimum(design.gain, 1 - value[:-1].clip(0, 1)))).clip(0, 1)
    margin = Z_90 * np.sqrt(variance)
    missing = np.where(np.append(recalls.present, True), 0, np.nan)
    return Scores(value + missing, (value - margin).clip(0) + missing, (value + margin).clip(max=1) + missing)


def narrowest(predicted: Ints, draws: Ints, train_counts: Ints, design: Design) -> float:
    """The interval's width if every image were checked."""
    recalls = Recalls(predicted, draws, train_counts, design)
    return float(2 * Z_90 * np.sqrt(recalls.sampling(recalls.each) + np.square(design.error))[-1])


def verified_sample(verified: Ints | None, blind_draws: Ints | None) -> list[RandomSample]:
    """The images that the dataset marks as verified, if they are a random sample: it then has draws."""
    if verified is None or blind_draws is None:
        return []
    chosen = verified != UNCHECKED
    return [RandomSample(chosen, np.full(len(chosen), chosen.mean()), blind_draws)]


def _measure(recalls: Recalls, truth: Ints, sample: RandomSample) -> tuple[Floats, Floats]:
    """Twice [K + 1]: by how much the sample says that the recalls are too low, and the variance of that."""
    chosen, chance, draws = sample
    weight, checked = chosen / chance, np.where(chosen, truth, -1)[:, None]
    hits, sizes = (
        drawn.mean(0) + seen[0]
        for drawn, seen in zip(recalls.tally(draws, 1 - weight), recalls.tally(checked, weight), strict=True)
    )
    checks = recalls.tally(draws, chance)[1].mean(0)
    size = (checks * sizes.clip(0) + TRUSTED_CHECKS * recalls.sizes) / (checks + TRUSTED_CHECKS)
    error, stretch = (hits - recalls.each * sizes) / size, np.append(recalls.sizes / size, 0)

    # The sample may have missed the rare classes, so its own scatter can only raise the expected variance.
    unseen, influence = (1 - chance) / chance, recalls.influence(draws) * stretch[draws]
    residual = (recalls.influence(checked) * stretch[checked])[:, 0] - influence.mean(1)
    overall = max(unseen @ influence.var(1), (unseen * weight) @ residual**2)
    unseen_sizes = recalls.tally(draws, unseen)[1].mean(0)
    smooth = ((recalls.each + error).clip(0, 1) * checks + 1) / (checks + 2)
    by_class = smooth * (1 - smooth) * unseen_sizes / size**2
    # As far as the draws miss the model's mistakes, the sample is all that there is.
    mistakes = chosen & (truth >= 0) & (truth != recalls.predicted)
    missed = (draws[mistakes] == recalls.predicted[mistakes, None]).mean(1).sum() / (mistakes.sum() + 1)
    overall = max(overall, missed * recalls.variance_with_mean(by_class)[-1])
    return recalls.with_mean(error), np.append(by_class, overall)


def _by_size(hits: Floats, sizes: Floats, train_counts: Ints) -> Floats:
    """[K]: a line through the recalls, over the log of the classes' sizes."""
    x, weight = np.log1p(train_counts), np.minimum(sizes, 1) + 1e-9
    x, recall = x - np.average(x, weights=weight), hits / sizes.clip(1e-9)
    slope = (weight * x) @ recall / (weight @ x**2 + 1)
    return (np.average(recall, weights=weight) + slope * x).clip(0, 1)
