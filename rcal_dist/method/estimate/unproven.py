"""How little some classes' images prove: few distinct things, none of the class, or a twin class."""

import numpy as np
from numpy.typing import NDArray

from rcal_dist.method.estimate.interval import Floats, Ints

PRIOR_PAIRS = 2.0
LEAST_IMAGES, RIGHT_SHARE, CONFIDENCE = 10, 0.1, 0.7


def design_effect(right: NDArray[np.bool_], classes: Ints, clusters: Ints, size: int) -> Floats:
    """[K]: Kish's 1 + ρ (m − 1), for clusters of m images in which `right` [N] has the correlation ρ."""
    counts = np.bincount(classes, minlength=size).clip(1)
    recalls = np.bincount(classes, right, size) / counts
    residuals = right - recalls[classes]
    pairs, number, sizes = np.unique(
        clusters.astype(np.int64) * size + classes, return_inverse=True, return_counts=True
    )
    variances = np.bincount(number, residuals**2, len(pairs))
    products = np.bincount(number, residuals, len(pairs)) ** 2 - variances
    correlation = (products.sum() + PRIOR_PAIRS) / (variances @ (sizes - 1) + PRIOR_PAIRS)
    return 1 + np.clip(correlation, 0, 1) * np.bincount(pairs % size, sizes * (sizes - 1), size) / counts


def hollow_classes(labels: Ints, right: Floats, size: int) -> NDArray[np.bool_]:
    """[K]: the labels that are nearly always wrong, and never surely right. `right` [N] is a probability.

    A rare class that is swamped by wrong labels differs in the second: its few images are plainly of it.
    """
    counts, expected, sure = (np.bincount(labels, right**power, size) for power in (0, 1, 2))
    return (counts >= LEAST_IMAGES) & (expected < RIGHT_SHARE * counts) & (sure <= CONFIDENCE * expected)


def outvoted(labels: Ints, predicted: Ints, size: int) -> Ints:
    """[K]: the class that each label is predicted as more often than as itself, or −1.

    There the features cannot tell the model's mistakes from the labellers'. A large class whose wrong labels
    go everywhere is no such case.
    """
    (label, other), counts = np.unique(np.stack([labels, predicted]), axis=1, return_counts=True)
    agreeing, strays = (np.bincount(predicted, x, size) for x in (labels == predicted, labels != predicted))
    lost = (counts > agreeing[label]) & (counts >= LEAST_IMAGES) & (counts > strays[other] / 2)
    winners = np.full(size, -1)
    winners[label[lost]] = other[lost]
    return winners
