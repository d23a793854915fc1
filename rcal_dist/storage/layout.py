"""The names in a run's folder, as docs/formats.md lays them out."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CONFIG_FILE, REPORT_FILE, LOCK_FILE = "config.yaml", "report.html", ".lock"
LOG_FILE, EVENTS_FILE, SYNC_LOG_FILE = "metrics.jsonl", "tracking/events.jsonl", "tracking/mlflow_sync.log"
LOGGED_MODEL, REVIEW = "tracking/model", "review"
DECISIONS_FILE, LAPSED_FILE = f"{REVIEW}/decisions.sqlite", f"{REVIEW}/not_applied.csv"
MODEL_FILE = "model.safetensors"
CURRENT_MODEL = f"model/{MODEL_FILE}"
UNFINISHED, PREVIOUS, DATASETS = "unfinished", "previous", "datasets"
DATASETS_FILE, NEW_IMAGES_FILE = f"{DATASETS}/sources.json", f"{DATASETS}/new.npy"

# In the folder of `rcal clean`.
CLEAN_PLAN_FILE, CHANGES_FILE = ".rcal-clean", "changes.csv"

# In a stage's folder.
RECORD_VERSION = 3
RECORD_FILE, CHECKPOINT_FILE, SCRATCH = "stage.json", "checkpoint.safetensors", "scratch"
BACKBONE_FILE, EMBEDDINGS_FILE, LOF_FILE = "backbone.safetensors", "embeddings.npy", "lof.safetensors"
FINDINGS_FILE, RECIPE_FILE, PHRASES_FILE = "findings.safetensors", "recipe.json", "phrases.safetensors"
AUDIT_TABLES = SAMPLES_TABLE, CLASSES_TABLE, SUMMARY_FILE = "samples.csv", "classes.csv", "summary.json"
QUALITY_FILE, GROUPS_FILE = "quality.safetensors", "groups.safetensors"
AUDIT_INPUTS_FILE, FIRST_FINDINGS_FILE = "audit_inputs.json", "first_findings.safetensors"
FEATURES_FILE, STATISTICS_FILE, MIXTURES_FILE = "samples.npy", "statistics.safetensors", "calibration.json"
FOLD_LOGITS_FILE, RELIABILITY_FILE, INT8_FILE = "fold_logits.safetensors", "reliability.json", "int8"
HELD_OUT_FILE, SCORES_FILE, PREDICTIONS_FILE = "held_out.npy", "metrics.json", "predictions.safetensors"


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the stage that writes it has not finished."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def read_records(path: Path, offset: int = 0) -> list[tuple[dict[str, Any], int]]:
    """A log's whole lines from a byte offset on, each with the offset that follows it."""
    records = []
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if line.endswith(b"\n"):
                offset += len(line)
                records.append((json.loads(line), offset))
    return records


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def latest_audit(run: Path) -> str | None:
    """The stage whose findings are the run's."""
    return next((stage for stage in ("reaudit", "audit") if (run / stage / FINDINGS_FILE).exists()), None)


def past_events(run: Path, name: str) -> list[Any]:
    """What the jobs in the folder have recorded under this name. Empty if it is no run's folder."""
    try:
        return [event[name] for event, _ in read_records(run / EVENTS_FILE) if name in event]
    except (OSError, ValueError, TypeError):
        return []


def past_settings(run: Path) -> list[dict[str, Any]]:
    """Of each job, under dotted keys."""
    return past_events(run, "settings")
