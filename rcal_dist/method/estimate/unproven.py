"""How little some classes' images prove: few distinct things, none of the class, or a twin class."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rcal_dist.method.estimate.interval import Floats, Ints

PRIOR_PAIRS = 2.0
LEAST_IMAGES, WRONG_SHARE = 10, 0.75
LEAST_DEVIATIONS = 3.0  # Predictions must agree with the labels by this much more than chance.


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


def hollow_classes(labels: Ints, wrong: Floats, junk: Floats, choices: Ints, size: int) -> NDArray[np.bool_]:
    """[K]: the labels that are mostly wrong, and that the model shows no sign of having learnt.

    `choices` [N, 2] are its likeliest classes. If a class has no images, those that are taken for it bear its
    label no more often than others of their second choice. In a rare class that is swamped, they do.
    """
    (first, second), member = choices.T, 1 - junk
    met = csr_array((member, (first, labels)), shape=(size, size))
    rates = met[second, first] / np.bincount(first, member, size).clip(1)[second]
    hits, by_chance = met.diagonal(), np.bincount(first, member * rates, size)
    learnt = hits > by_chance + LEAST_DEVIATIONS * np.sqrt(by_chance + 1)
    counts = np.bincount(labels, minlength=size)
    return (counts >= LEAST_IMAGES) & (np.bincount(labels, wrong, size) > WRONG_SHARE * counts) & ~learnt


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
