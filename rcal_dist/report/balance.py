"""The report's section on classes: the size of each, its share of wrong labels, and its calibration."""

from typing import Any

import numpy as np

from rcal_dist.data.run_files import RunFiles
from rcal_dist.storage.layout import MIXTURES_FILE

SOURCES_SHOWN = 3


def balance(run: RunFiles) -> dict[str, Any] | None:
    classes, counts, found = run.train.classes, run.train.class_counts, run.findings
    mixtures = run.json("calibrate", MIXTURES_FILE)
    if not (found or mixtures):
        return None

    def row(label: int) -> dict[str, Any]:
        name = classes[label]
        sources = sorted(mixtures.get(name, {}).items(), key=lambda source: -source[1])
        return {
            "name": name,
            "given": counts[label],
            "flips": found and found["flips"][label] / max(counts[label], 1),
            "junk": found and found["junk"][label] / max(counts[label], 1),
            "corrected": found and found["class_sizes"][label],
            "sources": [source for source in sources if source[0] != name][:SOURCES_SHOWN],
            "is_head": len(sources) == 1,
        }

    return {
        "calibrated": bool(mixtures),
        "heads": sum(len(mixture) == 1 for mixture in mixtures.values()),
        "tails": sum(len(mixture) > 1 for mixture in mixtures.values()),
        "audited": bool(found),
        "imbalance": counts.max() / np.min(counts[counts > 0]) if counts.any() else None,
        "classes": [row(label) for label in run.listed],
    }
