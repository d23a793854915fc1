"""The audit's findings by the source's ids, and in the classes that a person has made of its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.class_map import ClassMap
from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.decisions.verdicts import Ids, Verdicts

Findings = dict[str, NDArray[Any]]

# The findings that the page uses, each with its value for an image that was not audited.
FINDINGS = {
    "score": np.float32(0),
    "outlier_probability": np.float32(0),
    "alternative_label": np.int32(UNKNOWN),
    "alternative_probability": np.float32(0),
    "weight": np.float32(1),
    "mislabelled": np.False_,
    "outlier": np.False_,
    "duplicate_of": np.int32(-1),
    "group": np.int32(-1),
    "quality": np.uint8(0),
    "width": np.int32(0),
    "height": np.int32(0),
}
NAMING_IMAGES = "duplicate_of", "group"


def by_id(found: Findings, ids: Ids, count: int) -> tuple[Findings, Ids]:
    """`ids` gives each row's image, or −1. Also returns each image's row, or −1."""
    rows = np.full(count + 1, -1)
    rows[ids] = np.arange(len(ids))
    rows = rows[:-1]
    found |= {
        name: np.full(len(ids), none) for name, none in FINDINGS.items() if not len(found.get(name, ()))
    }
    for name in NAMING_IMAGES:
        found[name] = np.append(ids, -1)[found[name]]
    return {
        name: np.append(found.pop(name).astype(none.dtype), none)[rows] for name, none in FINDINGS.items()
    }, rows


def todays_numbers(audited: ClassMap, now: ClassMap) -> NDArray[np.int32]:
    """[K + 1]: today's class for each that the audit had, and last for UNKNOWN."""
    numbers = np.array([*map(now.number_of, audited.classes), UNKNOWN], np.int32)
    for name in now.source:  # A rename may have been undone since.
        if (then := audited.number_of(name)) != UNKNOWN and numbers[then] == UNKNOWN:
            numbers[then] = now.number_of(name)
    return numbers


def in_todays_classes(found: Findings, audited: ClassMap, verdicts: Verdicts) -> Findings:
    """An image that looks like a class with which its own has been merged is no error any more."""
    if audited.classes == verdicts.classes and audited.changes == verdicts.class_map.changes:
        return found
    other, probability = (
        todays_numbers(audited, verdicts.class_map)[found["alternative_label"]],
        found["alternative_probability"],
    )
    merged = (other == verdicts.given) & (other != UNKNOWN)
    score = (found["score"] - probability * merged).clip(0)
    flags = {name: found[name] & ~(merged & (score <= 0.5)) for name in ("mislabelled", "outlier")}
    return (
        found
        | flags
        | {
            "score": score,
            "alternative_label": np.where(merged, UNKNOWN, other),
            "alternative_probability": probability * ~merged * (other != UNKNOWN),
        }
    )
