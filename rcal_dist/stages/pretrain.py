"""Step 1: MoCo v2, without labels."""

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.console import warn
from rcal_dist.data.loading.sampler import Sampler
from rcal_dist.data.transforms.views import Batch, TrainingViews
from rcal_dist.method import moco, probe
from rcal_dist.models.encoder import Encoder
from rcal_dist.stages.job import BACKBONE_FILE, Job
from rcal_dist.tensor_file import save_tensors
from rcal_dist.training.engine import Engine, Metrics
from rcal_dist.training.loop import Training, train
from rcal_dist.training.optimizer import ParamGroup, make_optimizer, schedule


def inputs(job: Job) -> dict[str, Any]:
    data = job.config.data.model_dump(include={"flip", "resident"}) | {"seed": job.config.seed}
    return job.encoder_inputs | data | job.config.pretrain.model_dump(exclude={"reuse"})


def run(job: Job, folder: Path) -> None:
    encoder = job.initial_encoder()
    train(training(job, encoder), folder, job.config, job.world, job.metrics)
    weights = encoder.backbone.state_dict()
    job.world.on_main(lambda: save_tensors(folder / BACKBONE_FILE, weights, backbone=encoder.name))


def training(job: Job, encoder: Encoder) -> Training:
    config, settings, world = job.config, job.config.pretrain, job.world
    order = Sampler(job.train.column("shard"), settings.batch_size, config.seed)
    steps = settings.epochs * order.steps_per_epoch
    views = TrainingViews(
        job.reader,
        config.data,
        config.seed,
        world.device,
        "resized",
        settings.min_crop_area,
        contrastive=True,
    )
    task = job.place(MoCo(job, encoder, views, steps))
    if config.runtime.compile:
        task.query.compile()
        task.key.compile()

    def load(step: int) -> Batch:
        ids = order.ids(step, world.rank, world.size)
        return views.load(ids, order.epoch(step)) | {"ids": torch.from_numpy(ids)}

    def make_engine() -> Engine:
        rate = settings.lr * settings.batch_size / 256
        return Engine(task, make_optimizer("sgd", ParamGroup(task.query, rate, settings.weight_decay)), world)

    return Training(
        "pretrain",
        task,
        make_engine,
        load,
        steps,
        settings.batch_size,
        schedule(steps),
        lambda: _probe(job, encoder),
    )


class MoCo(nn.Module):
    def __init__(self, job: Job, encoder: Encoder, views: TrainingViews, steps: int) -> None:
        super().__init__()
        settings = job.config.pretrain
        self.world, self.views, self.seed = job.world, views, job.config.seed
        self.temperature = settings.temperature
        self.momentum = moco.momentum_for(steps) if settings.key_momentum is None else settings.key_momentum
        self.groups = math.ceil(settings.bn_groups / job.world.size)
        self.query = nn.Sequential(encoder, moco.projection_head(encoder.dim))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.queue = moco.KeyQueue(min(settings.queue_size, len(job.train)))

    def forward(self, batch: Batch, step: int) -> Metrics:
        world, ids = self.world, batch["ids"]
        with torch.no_grad():
            moco.momentum_update(self.key, self.query, self.momentum)
            # Shuffled BatchNorm: a key that shared its query's statistics could be recognised by them.
            shuffle = torch.from_numpy(
                np.random.default_rng([self.seed, step]).permutation(len(ids) * world.size)
            )
            view = {name: world.permute(rows, shuffle) for name, rows in self.views.select(batch, 1).items()}
            all_keys = world.all_gather(self._encode(self.key, view))[world.upload(shuffle.argsort())]
        queries = self._encode(self.query, self.views.select(batch, 0))
        loss = moco.info_nce(
            queries, all_keys.chunk(world.size)[world.rank], ids, self.queue, self.temperature
        )
        self.queue.push(all_keys, world.all_gather(ids))
        return {"loss": loss}

    def _encode(self, network: nn.Module, view: Batch) -> Tensor:
        groups = self.views.finish(view).tensor_split(self.groups)
        return F.normalize(torch.cat([network(group) for group in groups]), dim=1)


def _probe(job: Job, encoder: Encoder) -> dict[str, float]:
    """On a fixed subset of the training set and its labels as given. Nothing is chosen by it."""
    ids = job.some_ids()
    features = job.features_of(encoder, ids)
    spread = probe.spread(features)
    if spread < probe.COLLAPSED_SPREAD:
        warn(f"The encoder has collapsed: all images get nearly the same feature (spread {spread:.3f}).")
    labels = torch.from_numpy(job.train.labels[ids]).long()
    return {"knn_top1": probe.knn_agreement(features, labels), "feature_spread": spread}
