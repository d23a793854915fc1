"""Measure every training image: its size, and whether it is blank, tiny or blurry. Ranks split the images."""

from pathlib import Path

from rcal_dist.job.job import Job
from rcal_dist.job.quality import measure
from rcal_dist.job.stage import Cost, Stage
from rcal_dist.storage.layout import QUALITY_FILE, SCRATCH

BYTES_A_ROW = 73


def run(job: Job, folder: Path) -> None:
    found = measure(job, job.reader, folder / SCRATCH)
    job.world.on_main(lambda: found.save(folder / QUALITY_FILE))


STAGE = Stage(
    name="quality",
    version=1,
    wanted=lambda config: config.audits_labels,  # The audit's table has columns of it.
    reads=lambda config: [],
    inputs=lambda job: {"images": job.train.images_digest},
    writes=(QUALITY_FILE,),
    check=lambda job: job.reader.check(),
    cost=lambda config, sizes: Cost(
        memory=2 * BYTES_A_ROW * sizes.images, disk=5 * BYTES_A_ROW * sizes.images
    ),
    run=run,
)
