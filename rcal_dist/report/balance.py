"""What did calibration do, and what else was done for the rare classes?"""

from typing import Any

import numpy as np

from rcal_dist.layout import MIXTURES_FILE
from rcal_dist.report.run_files import RunFiles

SOURCES_SHOWN = 3


def balance(run: RunFiles) -> dict[str, Any]:
    classes, counts, found = run.train.classes, run.train.class_counts, run.findings
    mixtures = run.json("calibrate", MIXTURES_FILE)
    corrected = found["joint"].sum(1) if found else None
    right = found["joint"].diagonal() if found else None

    def row(label: int) -> dict[str, Any]:
        name = classes[label]
        sources = sorted(mixtures.get(name, {}).items(), key=lambda source: -source[1])
        return {
            "name": name,
            "given": counts[label],
            "noise": None if right is None else max(counts[label] - right[label], 0) / max(counts[label], 1),
            "corrected": None if corrected is None else corrected[label],
            "sources": [source for source in sources if source[0] != name][:SOURCES_SHOWN],
            "is_head": len(sources) == 1,
        }

    return {
        "calibrated": bool(mixtures),
        "heads": sum(len(mixture) == 1 for mixture in mixtures.values()),
        "tails": sum(len(mixture) > 1 for mixture in mixtures.values()),
        "audited": bool(found),
        "imbalance": counts.max() / np.min(counts[counts > 0]),
        "classes": [row(label) for label in run.listed],
    }
