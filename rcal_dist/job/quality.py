"""Measure a dataset's images: split among the ranks, and resumably."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from rcal_dist.data.decode import decode_with_size
from rcal_dist.data.loading.prefetch import Batch, in_batches, prefetch
from rcal_dist.data.loading.reader import Reader
from rcal_dist.distributed.work_queue import WorkQueue
from rcal_dist.job.job import Job
from rcal_dist.method import quality
from rcal_dist.storage.quality_file import KINDS, Quality
from rcal_dist.storage.rows import create_rows, open_rows, write_rows

PIECE = 512


def measure(job: Job, reader: Reader, scratch: Path) -> Quality:
    world, path, count = job.world, scratch / "measures.npy", len(reader.dataset)
    world.on_main(lambda: create_rows(path, count, 4 + quality.THUMBNAIL**2, np.float32))
    pieces = in_batches(range(count), PIECE)
    queue = WorkQueue("quality", list(map(len, pieces)), scratch / "measured", world)
    own = [pieces[piece] for piece in queue.items]
    with prefetch(partial(_load, reader), own, world, job.config.data.workers) as loaded:
        for piece in queue:
            write_rows(path, pieces[piece][0], next(loaded)["measures"])
    size, contrast, sharpness, thumbnail = np.split(np.asarray(open_rows(path)), [2, 3, 4], 1)
    marks = quality.judge(size.min(1), contrast[:, 0], sharpness[:, 0])
    kind = np.select(list(marks.values()), list(map(KINDS.index, marks)))
    return Quality(kind.astype(np.uint8), size.astype(np.int32), thumbnail.astype(np.uint8))


def _load(reader: Reader, ids: Sequence[int]) -> Batch:
    images = (decode_with_size(reader.read(i), quality.SIDE) for i in ids)
    rows = [np.concatenate([size, quality.measures(image)]) for image, size in images]
    return {"measures": torch.from_numpy(np.stack(rows)).float()}
