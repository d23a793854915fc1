"""A stage's folder through its life. Each move is one rename, so a kill leaves it in one state or the next.

RUN/unfinished/STAGE-FINGERPRINT → RUN/STAGE → RUN/previous/STAGE-FINGERPRINT
"""

import filecmp
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from rcal_dist import atomic
from rcal_dist.console import say
from rcal_dist.errors import UserError
from rcal_dist.models.classifier import MODEL_FILE
from rcal_dist.training.checkpoint import CHECKPOINT_FILE

FORMAT_VERSION = 1
RECORD_FILE = "stage.json"
# Training is costly, and the audit's table may hold the user's corrections.
KEPT = ("pretrain", "audit", "finetune")


class Record(NamedTuple):
    fingerprint: str
    inputs: dict[str, Any]


def read_record(folder: Path) -> Record | None:
    if not (folder / RECORD_FILE).exists():
        return None
    record = json.loads((folder / RECORD_FILE).read_bytes())
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} is in a newer format. Upgrade rcal to open it.")
    return Record(record["fingerprint"], record["inputs"])


def reconcile(run: Path, stage: str, wanted: Record | None) -> bool:
    """Move an outdated result aside, bring back a kept one that fits, and say whether the stage is done."""
    folder = run / stage
    found = read_record(folder)
    if found is None and folder.exists():
        raise UserError(f"{folder} was not written by rcal. Move it, or choose another `out`.")
    if found and (wanted is None or found.fingerprint != wanted.fingerprint):
        kept = run / "previous" / f"{stage}-{found.fingerprint}"
        kept.parent.mkdir(exist_ok=True)
        shutil.rmtree(kept, ignore_errors=True)
        folder.rename(kept)
        why = f"changed: {_differences(found, wanted)}" if wanted else "not part of this run"
        say(f"{stage}: {why}." + (f" The earlier result is kept in {kept}." if stage in KEPT else ""))
        if stage not in KEPT:
            shutil.rmtree(kept)
    if wanted and stage in KEPT and not folder.exists():
        kept = run / "previous" / f"{stage}-{wanted.fingerprint}"
        if kept.exists():
            kept.rename(folder)
    if stage == "finetune":
        _expose_model(run)
    if folder.exists():
        _tidy(folder)
    return folder.exists()


def workspace(run: Path, stage: str, record: Record) -> Path:
    folder = run / "unfinished" / f"{stage}-{record.fingerprint}"
    for other in folder.parent.glob(f"{stage}-*"):
        if other != folder and (other / CHECKPOINT_FILE).exists():
            say(f"{stage}: {other} holds a checkpoint of other settings. It is kept, but not resumed.")
        elif other != folder:
            shutil.rmtree(other)
    folder.mkdir(parents=True, exist_ok=True)
    atomic.remove_leftovers(folder)
    return folder


def publish(run: Path, stage: str, record: Record, folder: Path) -> None:
    atomic.write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **record._asdict()})
    folder.rename(run / stage)
    reconcile(run, stage, record)
    if not any(folder.parent.iterdir()):
        folder.parent.rmdir()


def _tidy(folder: Path) -> None:
    shutil.rmtree(folder / "scratch", ignore_errors=True)
    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)


def _expose_model(run: Path) -> None:
    """RUN/model holds the current fine-tuning's result, and never an earlier one."""
    trained, exposed = run / "finetune" / MODEL_FILE, run / "model" / MODEL_FILE
    if exposed.exists() and not (trained.exists() and filecmp.cmp(trained, exposed)):
        exposed.unlink()
    if trained.exists() and not exposed.exists():
        with atomic.replacing(exposed) as temporary:
            shutil.copy2(trained, temporary)


def _differences(found: Record, wanted: Record) -> str:
    keys = found.inputs.keys() | wanted.inputs.keys()
    return ", ".join(sorted(key for key in keys if found.inputs.get(key) != wanted.inputs.get(key)))
