"""Step 2: store z⁰ = f(x) for every training image. Row i of the file belongs to id i."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from rcal_dist.data.loading.prefetch import in_batches
from rcal_dist.data.rows import create_rows, open_rows, write_rows
from rcal_dist.distributed.work_queue import WorkQueue
from rcal_dist.errors import UserError
from rcal_dist.layout import EMBEDDINGS_FILE, SCRATCH
from rcal_dist.models.encoder import Encoder
from rcal_dist.stages.backbone import check_encoder, encoder_inputs, pretrained_encoder
from rcal_dist.stages.inference import batches_of, outputs
from rcal_dist.stages.job import Job
from rcal_dist.stages.stage import Cost, Stage, those

PIECES, SMALLEST_PIECE, LARGEST_PIECE = 64, 32, 4096


def run(job: Job, folder: Path) -> None:
    embed(job, pretrained_encoder(job), folder)


def embed(job: Job, encoder: Encoder, folder: Path, dtype: DTypeLike = np.float16) -> NDArray[np.floating]:
    path, count = folder / EMBEDDINGS_FILE, len(job.train)
    encoder.eval()
    job.world.on_main(lambda: create_rows(path, count, encoder.dim, dtype))
    # Pieces and batches do not depend on the number of ranks, so neither does the result.
    pieces = in_batches(range(count), min(max(count // PIECES, SMALLEST_PIECE), LARGEST_PIECE))
    queue = WorkQueue("embed", [len(ids) for ids in pieces], folder / SCRATCH, job.world)
    batches = {piece: batches_of(job, pieces[piece]) for piece in queue.items}
    with outputs(job, encoder, job.reader, [ids for piece in queue.items for ids in batches[piece]]) as found:
        for piece in queue:
            features = torch.cat([next(found) for _ in batches[piece]])
            if not features.isfinite().all():
                raise UserError(f"The backbone gives NaN among the ids {pieces[piece]}. Check its weights.")
            write_rows(path, pieces[piece][0], features)
    return open_rows(path)


def stored_embeddings(job: Job) -> NDArray[np.floating]:
    return open_rows(job.folder("embed") / EMBEDDINGS_FILE)


STAGE = Stage(
    name="embed",
    version=1,
    reads=lambda config: those(pretrain=config.uses("contrastive")),
    inputs=lambda job: encoder_inputs(job) | job.config.select("data.crop_fraction"),
    writes=(EMBEDDINGS_FILE,),
    check=check_encoder,
    cost=lambda config, sizes: Cost(memory=sizes.backbone, disk=2 * sizes.images * sizes.dim),
    run=run,
)
