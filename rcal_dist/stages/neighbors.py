"""Find the images that are copies, or shots of one thing, by one search over the embeddings."""

from pathlib import Path

from rcal_dist.ingest.corrections import first_labels, uncorrected
from rcal_dist.job.job import Job
from rcal_dist.job.neighbors import clues_of, group_rows
from rcal_dist.job.results import stored_embeddings, stored_quality
from rcal_dist.job.stage import Cost, Stage
from rcal_dist.method.groups.graph import DIM
from rcal_dist.storage.layout import GROUPS_FILE, SCRATCH
from rcal_dist.storage.tensor_file import save_arrays

BYTES_A_ROW = 400


def run(job: Job, folder: Path) -> None:
    labels, _ = first_labels(uncorrected(job.unreviewed), job.train)  # As the audit sees them.
    clues = clues_of(job.train, labels, stored_quality(job))
    groups, cells = group_rows(stored_embeddings(job), clues, folder / SCRATCH, job.world)
    job.world.on_main(lambda: save_arrays(folder / GROUPS_FILE, groups._asdict() | {"cells": cells}))


STAGE = Stage(
    name="neighbors",
    version=1,
    wanted=lambda config: config.audits_labels,  # The review page reads it.
    reads=lambda config: ["quality", "embed"],
    inputs=lambda job: {"labels": job.train.labels_digest},
    writes=(GROUPS_FILE,),
    cost=lambda config, sizes: Cost(BYTES_A_ROW * sizes.images, 4 * min(DIM, sizes.dim) * sizes.images),
    run=run,
)
