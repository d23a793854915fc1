"""Step 2: store z⁰ = f(x) for every training image. Row i of the file belongs to id i."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rcal_dist.data.loading.prefetch import in_batches
from rcal_dist.data.rows import create_rows, open_rows, write_rows
from rcal_dist.distributed.work_queue import WorkQueue
from rcal_dist.errors import UserError
from rcal_dist.models.encoder import Encoder
from rcal_dist.stages.job import Job

EMBEDDINGS_FILE = "embeddings.npy"
PARTS, SMALLEST_PART, LARGEST_PART = 64, 32, 4096


def inputs(job: Job) -> dict[str, Any]:
    return job.encoder_inputs


def run(job: Job, folder: Path) -> None:
    embed(job, job.place(job.pretrained_encoder()), folder)


def embed(job: Job, encoder: Encoder, folder: Path) -> NDArray[np.float16]:
    path, count = folder / EMBEDDINGS_FILE, len(job.train)
    encoder.eval()
    job.world.on_main(lambda: create_rows(path, count, encoder.dim))
    # Parts and batches do not depend on the number of ranks, so neither does the result.
    parts = in_batches(range(count), min(max(count // PARTS, SMALLEST_PART), LARGEST_PART))
    share = WorkQueue("embed", [len(part) for part in parts], folder / "scratch", job.world)
    batches = {part: job.batches(parts[part]) for part in share.parts}
    with job.outputs(encoder, job.reader, [ids for part in share.parts for ids in batches[part]]) as outputs:
        for part in share:
            features = torch.cat([next(outputs) for _ in batches[part]])
            if not features.isfinite().all():
                raise UserError(
                    f"The backbone gives NaN for images among the ids {parts[part]}. Check its weights."
                )
            write_rows(path, parts[part][0], features)
    return open_rows(path)


def stored_embeddings(job: Job) -> NDArray[np.float16]:
    return open_rows(job.folder("embed") / EMBEDDINGS_FILE)
