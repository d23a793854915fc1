"""Find the wrong labels, the images of no class and the duplicates. Ranks split the rows."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist import atomic
from rcal_dist.console import say, warn
from rcal_dist.distributed import preemption
from rcal_dist.distributed.world import World
from rcal_dist.errors import Stopped
from rcal_dist.method import audit as method
from rcal_dist.stages import audit_tables as tables
from rcal_dist.stages.embed import stored_embeddings
from rcal_dist.stages.job import Job
from rcal_dist.stages.lof import stored_lof
from rcal_dist.tensor_file import load_tensors, save_tensors

FINDINGS_FILE = "findings.safetensors"
PUBLISHED = (tables.SAMPLES_FILE, tables.CLASSES_FILE, tables.SUMMARY_FILE)


def inputs(job: Job) -> dict[str, Any]:
    return {"seed": job.config.seed, "keys and truth": job.train.manifest["origin"]}


def run(job: Job, folder: Path) -> None:
    train = job.train
    found = audit(stored_embeddings(job), train.labels, len(train.classes), job.world, job.config.seed)

    def write() -> None:
        save_tensors(folder / FINDINGS_FILE, vars(found))
        keys = train.table(["key"])["key"]
        summary = tables.write_tables(folder, found, stored_lof(job), keys, train.labels, train.classes)
        summary |= tables.score_against_truth(found, train.labels, train.column("truth"))
        atomic.write_json(folder / tables.SUMMARY_FILE, summary)
        job.metrics.log("audit", 0, summary)
        say(f"audit: {tables.in_words(summary)}")

    job.world.on_main(write)


def audit(
    embeddings: NDArray[Any], labels: NDArray[np.integer], num_classes: int, world: World, seed: int = 0
) -> method.Audit:
    def total(tensor: Tensor) -> Tensor:
        if world.any(preemption.requested()):
            raise Stopped("the audit will start again")
        return world.all_reduce_sum(tensor)

    given = torch.from_numpy(labels.astype(np.int64))
    found = method.audit(embeddings, given, num_classes, world.own_rows(len(labels)), total, seed)
    if not found.informative:
        warn("The embeddings do not predict the labels, so the audit flags nothing. Use a stronger backbone.")
    return found


def stored_audit(job: Job) -> method.Audit:
    return method.Audit(**load_tensors(job.folder("audit") / FINDINGS_FILE)[0])
