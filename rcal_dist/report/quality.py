"""The report's section on the model: its accuracy, overall and by class."""

from typing import Any

from rcal_dist.data.run_datasets import dataset_specs
from rcal_dist.data.run_files import RunFiles
from rcal_dist.data.score_summary import data_needs, is_range, sizes_differ
from rcal_dist.report import charts
from rcal_dist.storage.layout import RELIABILITY_FILE, SCORES_FILE, SUMMARY_FILE

WEAKEST, MAX_CLASSES_WITHOUT_CHART = 5, 20
GROUPS = {"many": "largest", "medium": "middle", "few": "smallest"}


def quality(run: RunFiles) -> dict[str, Any]:
    stored = run.json("evaluate", SCORES_FILE)
    scores, caveats = stored.get("estimate", stored), stored.get("caveats", [])
    if "per_class" not in scores:
        return {"scores": None, "caveats": caveats}
    per_class = [{"name": name, **scores["per_class"][name]} for name in run.train.classes]
    ordered = [per_class[label] for label in run.by_size]
    scored = sorted((row for row in ordered if row["top1"] is not None), key=lambda row: row["top1"])
    members = {name: [row for row in scored if row["group"] == name] for name in GROUPS}
    charted = len(ordered) > MAX_CLASSES_WITHOUT_CHART and sizes_differ(scores)
    tests = dataset_specs(run.config)[1:]
    return {
        "scores": scores,
        "caveats": caveats,
        "estimated": "estimate" in stored,
        "is_range": "estimate" in stored and is_range(scores),
        "needs": list(data_needs(stored, run.json("audit", SUMMARY_FILE))),
        "test_sets": [*([(tests[0].name, scores)] if tests else []), *stored.get("extra_tests", {}).items()],
        "groups": [_group(name, rows) for name, rows in members.items() if rows and sizes_differ(scores)],
        "weakest": scored[: min(WEAKEST, len(scored) // 3)],
        "classes": [per_class[label] for label in run.listed],
        "reliability": run.json("head", RELIABILITY_FILE),
        "chart": charts.head_to_tail(ordered) if charted else None,
    }


def _group(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    sizes = [row["train_samples"] for row in rows]
    return {
        "name": name,
        "words": f"{len(rows):,} {GROUPS[name]} classes" if len(rows) > 1 else f"{GROUPS[name]} class",
        "sizes": " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)})),
        "top1": sum(row["top1"] for row in rows) / len(rows),
    }
