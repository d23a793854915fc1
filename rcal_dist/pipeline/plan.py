"""Which stages a config needs, and the fingerprint of each one's inputs."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rcal_dist.config import Config
from rcal_dist.data.dataset import fingerprint
from rcal_dist.pipeline.folders import Record, read_record
from rcal_dist.stages import audit, calibrate, embed, evaluate, finetune, lof, pretrain
from rcal_dist.stages.finetune_batches import needs_embeddings
from rcal_dist.stages.job import Job


@dataclass(frozen=True)
class Stage:
    inputs: Callable[[Job], dict[str, Any]]
    run: Callable[[Job, Path], None]
    artifacts: tuple[str, ...] = ()


STAGES = {
    "pretrain": Stage(pretrain.inputs, pretrain.run),
    "embed": Stage(embed.inputs, embed.run),
    "lof": Stage(lof.inputs, lof.run),
    "audit": Stage(audit.inputs, audit.run, audit.PUBLISHED),
    "calibrate": Stage(calibrate.inputs, calibrate.run, (calibrate.BLENDS_FILE,)),
    "finetune": Stage(finetune.inputs, finetune.run, (finetune.MODEL_FILE,)),
    "evaluate": Stage(evaluate.inputs, evaluate.run, (evaluate.METRICS_FILE,)),
}


def plan(job: Job, last: str | None = None) -> dict[str, Record]:
    """The stages to run, in order. A fingerprint covers a stage's settings and the stages that it reads."""
    records: dict[str, Record] = {}
    for name, reads in stage_graph(job.config, last).items():
        if name == "pretrain" and job.config.pretrain.reuse and (borrowed := read_record(job.folder(name))):
            records[name] = borrowed
        else:
            upstream = {f"{read} stage": records[read].fingerprint for read in reads}
            inputs = json.loads(json.dumps(STAGES[name].inputs(job) | upstream))
            records[name] = Record(fingerprint(inputs), inputs)
    return records


def stage_graph(config: Config, last: str | None = None) -> dict[str, list[str]]:
    """Each stage in use, and the stages that it reads. Every recipe but `erm` lists the wrong labels."""

    def those(**stages: object) -> list[str]:
        return [name for name, used in stages.items() if used]

    moco, audited, calibrated = config.uses("contrastive"), config.uses("audit"), config.uses("calibration")
    listed, stored = audited or config.recipe != "erm", needs_embeddings(config)
    gaussians = calibrated or last == "calibrate"
    reads = {
        "pretrain": [],
        "embed": those(pretrain=moco),
        "lof": ["embed"],
        "audit": ["embed", "lof"],
        "calibrate": ["embed", "audit" if audited else "lof"],
        "finetune": those(pretrain=moco, embed=stored, audit=audited, calibrate=calibrated),
        "evaluate": ["finetune"],
    }
    used = those(
        pretrain=moco,
        embed=listed or stored or gaussians or last == "embed",
        lof=listed or gaussians,
        audit=listed,
        calibrate=gaussians,
        finetune=True,
        evaluate=config.data.test,
    )
    return {name: reads[name] for name in used}
