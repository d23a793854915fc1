"""Each class's typical pictures, beside what is flagged under its label."""

from typing import Any

import numpy as np

from rcal_dist.data.classes import class_members
from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.run_files import RunFiles
from rcal_dist.report.thumbnails import Thumbnails
from rcal_dist.storage.layout import SUMMARY_FILE

MOST_CLASSES, EXAMPLES, SIDE = 100, 4, 192


def typical(run: RunFiles) -> list[dict[str, Any]]:
    """Classes with a problem come first, and then the others from the largest down."""
    found, classes, summary = run.findings, run.train.classes, run.json("audit", SUMMARY_FILE)
    if not found:
        return []
    problems: dict[str, str] = {}
    for one, other in summary.get("overlapping", []):
        problems |= {one: f"overlaps with {other}", other: f"overlaps with {one}"}
    problems |= {name: f"{rate:.0%} wrong" for name, rate in summary.get("mostly_wrong", {}).items()}
    labels = np.where(run.train.labels == UNKNOWN, found["alternative_label"], run.train.labels)
    members, flagged = class_members(labels, len(classes)), found["mislabelled"] | found["outlier"]
    thumbnails = Thumbnails(run.train, run.config.data, SIDE)

    def gallery(label: int) -> dict[str, Any]:
        ids, problem = members[label], problems.get(classes[label])
        trusted, wrong = ids[~flagged[ids]], ids[flagged[ids]]
        trusted = trusted[np.argsort(found["outlier_score"][trusted], kind="stable")]
        wrong = wrong[np.argsort(-found["score"][wrong], kind="stable")]
        return {
            "name": classes[label],
            "problem": problem,
            "typical": list(map(thumbnails.card, trusted[:EXAMPLES])),
            "flagged": list(map(thumbnails.card, wrong[:EXAMPLES])) if problem else [],
        }

    order = sorted(run.by_size, key=lambda label: classes[label] not in problems)
    return list(map(gallery, order[:MOST_CLASSES]))
