"""What becomes of each image, and why."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.decisions.verdicts import DROPPED, Verdicts
from rcal_dist.review.findings import Findings


class Selection(NamedTuple):
    classes: list[str]  # Those that keep an image.
    emptied: list[str]  # The others.
    labels: NDArray[np.int32]  # [N] UNKNOWN for an image that is left out.
    outcomes: list[tuple[str, str]]  # Each is a change and its reason.
    outcome: NDArray[np.int8]  # [N]
    original: NDArray[np.int32]  # [N] For an exact copy, the image that stands for it. Else the image itself.


def select(verdicts: Verdicts, found: Findings, only_decided: bool) -> Selection:
    labels, is_open = verdicts.labels, verdicts.open
    dropped, doubted = verdicts.decided == DROPPED, is_open & (not only_decided)
    left_out = {
        "dropped in the review": dropped,
        "its class is dropped": verdicts.without_class,
        "flagged as fitting no class": doubted & found["outlier"],
        "flagged as mislabelled": doubted & found["mislabelled"],
        "no label": (labels == UNKNOWN) & ~verdicts.spare,
    }
    usable = np.flatnonzero(~np.any(list(left_out.values()), axis=0))
    # Of exact copies, the one stays whose label is surest.
    doubts = verdicts.source.column("place"), found["score"], is_open, verdicts.spare
    usable = usable[np.lexsort([each[usable] for each in doubts])]
    _, first, picture = np.unique(verdicts.hashes[usable], return_index=True, return_inverse=True)
    original = np.arange(len(labels), dtype=np.int32)
    original[usable] = usable[first[picture]]
    left_out["an exact copy"] = original != np.arange(len(labels))

    decided = verdicts.decided >= 0
    renamed = np.array(
        [*(verdicts.class_map.name_of(name) != name for name in verdicts.source.classes), False]
    )
    conditions = {("left out", reason): mask for reason, mask in left_out.items()} | {
        ("relabelled", "decided in the review"): decided & (labels != verdicts.given),
        ("relabelled", "its class is renamed or merged"): renamed[verdicts.source.labels],
        ("kept", "checked in the review"): decided,
        ("kept", "flagged, but not decided"): is_open & (found["outlier"] | found["mislabelled"]),
        ("kept", ""): np.ones(len(labels), bool),
    }
    outcome = np.argmax(list(conditions.values()), axis=0).astype(np.int8)
    kept = outcome >= len(left_out)
    used, numbers = np.unique(labels[kept], return_inverse=True)
    labels[kept], labels[~kept] = numbers, UNKNOWN
    classes, emptied = (
        [verdicts.classes[k] for k in some]
        for some in (used, np.setdiff1d(range(len(verdicts.classes)), used))
    )
    return Selection(classes, emptied, labels, list(conditions), outcome, original)
