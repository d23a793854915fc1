"""Which stages a config needs, and the fingerprint of each one's inputs."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rcal_dist.data.dataset import fingerprint
from rcal_dist.pipeline.folders import Record, read_record
from rcal_dist.stages import calibrate, embed, evaluate, finetune, pretrain
from rcal_dist.stages.job import Job


@dataclass(frozen=True)
class Stage:
    inputs: Callable[[Job], dict[str, Any]]
    run: Callable[[Job, Path], None]
    reads: tuple[str, ...] = ()
    artifacts: tuple[str, ...] = ()


STAGES = {
    "pretrain": Stage(pretrain.inputs, pretrain.run),
    "embed": Stage(embed.inputs, embed.run, ("pretrain",)),
    "calibrate": Stage(calibrate.inputs, calibrate.run, ("embed",), (calibrate.BLENDS_FILE,)),
    "finetune": Stage(
        finetune.inputs, finetune.run, ("pretrain", "embed", "calibrate"), (finetune.MODEL_FILE,)
    ),
    "evaluate": Stage(evaluate.inputs, evaluate.run, ("finetune",), (evaluate.METRICS_FILE,)),
}


def plan(job: Job, last: str | None = None) -> dict[str, Record]:
    """The stages that the recipe uses. Embedding is there for any recipe that asks for it by name."""
    config = job.config
    used = {
        "pretrain": config.uses("contrastive"),
        "embed": finetune.needs_embeddings(config) or last == "embed",
        "calibrate": config.uses("calibration"),
        "finetune": True,
        "evaluate": job.test is not None,
    }
    records: dict[str, Record] = {}
    for name, stage in STAGES.items():
        if not used[name]:
            continue
        if name == "pretrain" and config.pretrain.reuse and (borrowed := read_record(job.folder(name))):
            records[name] = borrowed
            continue
        upstream = {f"{read} stage": records[read].fingerprint for read in stage.reads if read in records}
        inputs = json.loads(json.dumps(stage.inputs(job) | upstream))
        records[name] = Record(fingerprint(inputs), inputs)
    return records
