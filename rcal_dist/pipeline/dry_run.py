"""A dry run: the steps, memory, disk and traffic that a config needs, counted from its model and dataset."""

import dataclasses
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from rcal_dist.config import Config
from rcal_dist.console import table
from rcal_dist.distributed.world import alone
from rcal_dist.job.job import Job
from rcal_dist.job.recipe import describe_recipe
from rcal_dist.job.stage import Sizes
from rcal_dist.models.encoder import Encoder
from rcal_dist.pipeline.plan import STAGES, goals, plan, stages_in_use
from rcal_dist.pipeline.prepare import make_datasets, with_view


def describe_costs(config: Config, ranks: int) -> str:
    config = with_view(config)
    with tempfile.TemporaryDirectory() as out:  # A dry run leaves nothing behind.
        config = config.in_folder(Path(out))
        make_datasets(config)
        return _describe(config, ranks)


def _describe(config: Config, ranks: int) -> str:
    job = Job(config, dataclasses.replace(alone(), size=ranks))
    plan(job)
    encoder = Encoder(config.model.name, config.data.image_size)
    encoder.bf16 = config.runtime.precision in ("auto", "bf16")
    images, counts, weights = (
        len(job.train),
        job.train.class_counts,
        sum(p.nbytes for p in encoder.parameters()),
    )
    sizes = Sizes(images, counts, encoder.dim, weights, _activation_bytes(encoder), ranks)
    rows = []
    for name in stages_in_use(config, goals(config)):
        if config.run_holding(name) != config.out:
            continue
        STAGES[name].check(job)
        memory, disk, steps, sent = STAGES[name].cost(config, sizes)
        sent = sent if ranks > 1 else 0
        rows.append([name, f"{steps:,}" if steps else "-", _size(memory), _size(disk), _size(sent)])
    lines = [
        f"{images:,} images, {len(counts):,} classes, {encoder.name} ({sizes.dim} features), {ranks} ranks",
        *describe_recipe(config),
        table(["stage", "steps", "memory a rank", "peak disk", "sent a step"], rows, gap=4),
        "These are estimates. Libraries and workers add about 1 GB a process.",
    ]
    return "\n".join(lines)


def _activation_bytes(encoder: Encoder) -> int:
    """What autograd keeps for one more image."""

    def saved(images: int) -> int:
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            encoder.train()(torch.zeros(images, 3, encoder.image_size, encoder.image_size))
        return sum(storages.values())

    return saved(3) - saved(2)


def _size(count: int) -> str:
    return "-" if not count else f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
