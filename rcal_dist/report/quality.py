"""How good is the model?"""

from typing import Any

import numpy as np

from rcal_dist.data.run_datasets import wanted_datasets
from rcal_dist.layout import SCORES_FILE
from rcal_dist.report import charts
from rcal_dist.report.run_files import RunFiles

WEAKEST = 5


def quality(run: RunFiles) -> dict[str, Any] | None:
    if "top1" not in (scores := run.json("evaluate", SCORES_FILE)):
        return None
    classes = run.train.classes
    per_class = [{"name": name, **scores["per_class"][name]} for name in classes]
    ordered = [per_class[label] for label in run.by_size]
    tested = sorted((row for row in ordered if row["test_samples"]), key=lambda row: row["top1"])
    return {
        "scores": scores,
        "test_sets": [(wanted_datasets(run.config)[1].name, scores), *scores.get("extra_tests", {}).items()],
        "weakest": tested[: min(WEAKEST, len(tested) // 3)],
        "classes": [per_class[label] for label in run.listed],
        "chart": charts.head_to_tail(
            np.array([row["train_samples"] for row in ordered]),
            np.array([row["top1"] for row in ordered], float),
            np.array([row["group"] for row in ordered]),
        ),
    }
