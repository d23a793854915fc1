"""Embed every training image with the image-text model. Row i of the file belongs to id i."""

import time
from functools import partial
from pathlib import Path

import torch

from rcal_dist.console import say
from rcal_dist.data.loading.prefetch import inference_batches
from rcal_dist.job.arithmetic import choose_arithmetic
from rcal_dist.job.embedding import VERSION, embed, text_embedder
from rcal_dist.job.inference import Forward
from rcal_dist.job.job import Job
from rcal_dist.job.stage import Cost, Stage
from rcal_dist.models.int8 import PROVEN
from rcal_dist.storage.layout import EMBEDDINGS_FILE, INT8_FILE

USUAL_BYTES, USUAL_DIM = 1_500_000_000, 768  # Of the default model. A dry run does not load it for this.


def run(job: Job, folder: Path) -> None:
    choose_arithmetic(job, folder, harmless=job.config.text.model in PROVEN)
    embed(job, text_embedder(job, folder), job.reader, folder, announce=partial(_forecast, job))


def _forecast(job: Job, model: Forward, images: int) -> None:
    name, size = job.image_text.name, job.image_text.image_size
    batch = len(inference_batches(range(min(images, 2**16)), size, job.world)[0])
    blank = torch.zeros(batch, 3, size, size, device=job.world.device)
    model(blank).cpu()  # The first pass also chooses the kernels.
    started = time.perf_counter()
    model(blank).cpu()
    minutes = (time.perf_counter() - started) * images / batch / job.world.size / 60
    say(
        f"text: {name} needs {_in_words(minutes)} for {images:,} images. text.enabled=false is "
        "quicker, but finds fewer wrong labels."
    )


def _in_words(minutes: float) -> str:
    if minutes < 1.5:
        return "a minute or less"
    return f"about {minutes:.0f} minutes" if minutes < 120 else f"about {minutes / 60:,.0f} hours"


STAGE = Stage(
    name="text",
    version=VERSION,
    wanted=lambda config: config.reads_names,  # The review page searches it.
    reads=lambda config: [],
    inputs=lambda job: job.config.select("text.model") | {"images": job.train.images_digest},
    writes=(EMBEDDINGS_FILE, INT8_FILE),
    check=lambda job: job.image_text,
    cost=lambda config, sizes: Cost(memory=USUAL_BYTES, disk=2 * sizes.images * USUAL_DIM),
    run=run,
)
