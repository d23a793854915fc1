"""The order of the suspects: by how much a decision on each would change training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.dataset import UNKNOWN

PRIOR_ROWS = 10.0
DOUBTFUL = 0.2  # The least probability of a wrong label that makes an image a suspect.


def in_order(labels: NDArray[np.integer], found: Mapping[str, NDArray[Any]], size: int) -> NDArray[np.int32]:
    return np.argsort(-priority(labels, found, size)).astype(np.int32)


def is_suspect(labels: NDArray[np.integer], found: Mapping[str, NDArray[Any]]) -> NDArray[np.bool_]:
    """Where no image has a label, every suggestion is open to doubt."""
    labelled = labels != UNKNOWN
    return ((found["score"] > DOUBTFUL) & labelled) | found["outlier"] | ~labelled.any()


def priority(
    labels: NDArray[np.integer], found: Mapping[str, NDArray[Any]], size: int
) -> NDArray[np.float32]:
    """The expected change in the training weights, with each class's change measured against its size.

    It is high for a label that training still trusts although it may be wrong. It is low for one that
    training ignores, unless the label may be right or the image may be of a rare class.
    """
    labelled, alternative = labels != UNKNOWN, found["alternative_label"]
    wrong, weight = np.where(labelled, found["score"], 1), found["weight"] * labelled
    rarity = 1 / (np.bincount(labels + 1, weight, size + 1)[1:] + PRIOR_ROWS)
    rarity = np.append(rarity, 0).astype(np.float32)  # For UNKNOWN.
    on_label = wrong * weight + (1 - wrong) * (1 - weight)
    return on_label * rarity[labels] + found["alternative_probability"] * rarity[alternative]
