"""Run a model over a dataset's images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.data.loading.prefetch import Batch, inference_batches, prefetch
from rcal_dist.data.loading.reader import Reader
from rcal_dist.data.transforms.central import View, as_floats
from rcal_dist.job.job import Job
from rcal_dist.job.stage import Inputs
from rcal_dist.models.encoder import Encoder

SAMPLE_IMAGES = 2048

Forward = Callable[[Tensor], Tensor]


def backbone_view(job: Job) -> View:
    return View.of_settings(job.config.data)


def view_inputs(job: Job) -> Inputs:
    """A crop adds no input, as in the releases that had only that."""
    fit = job.config.data.fitted_by
    return job.config.select("data.crop_fraction") | {"whole pictures": None if fit == "crop" else fit}


@contextmanager
def outputs(
    job: Job, model: Forward, view: View, reader: Reader, batches: Sequence[Sequence[int]]
) -> Iterator[Iterator[Tensor]]:
    """The model's output for each batch of ids."""
    load = partial(_load, reader, view)
    with prefetch(load, batches, job.world, job.config.data.workers) as loaded, torch.no_grad():
        yield (model(as_floats(batch["pixels"])) for batch in loaded)


def _load(reader: Reader, view: View, ids: Sequence[int]) -> Batch:
    return {"pixels": torch.stack([view.of(reader.read(i)) for i in ids])}


def sample_ids(job: Job) -> NDArray[np.int64]:
    """A fixed sample of the training set."""
    count = len(job.train)
    return np.sort(np.random.default_rng(0).choice(count, min(SAMPLE_IMAGES, count), replace=False))


def sample_features(job: Job, encoder: Encoder) -> Tensor:
    """At their raw length."""
    return gathered_outputs(job, encoder.eval().raw, sample_ids(job), encoder.dim)


def gathered_outputs(job: Job, model: Forward, ids: NDArray[np.integer], width: int) -> Tensor:
    """[len(ids), width], on every rank's host. The ranks split the work."""
    view, result = backbone_view(job), torch.zeros(len(ids), width)
    mine = inference_batches(range(len(ids)), view.size, job.world)[job.world.rank :: job.world.size]
    with outputs(job, model, view, job.reader, [ids[rows].tolist() for rows in mine]) as found:
        for rows, output in zip(mine, found, strict=True):
            result[list(rows)] = output.cpu()
    return job.world.all_reduce_sum(result)
