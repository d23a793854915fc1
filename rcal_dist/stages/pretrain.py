"""Step 1: pretrain the backbone with MoCo."""

from pathlib import Path

import torch
import torch.nn.functional as F

from rcal_dist.config import Config
from rcal_dist.console import warn
from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.loading.sampler import Sampler, check_batch_size
from rcal_dist.data.transforms.views import check_resident
from rcal_dist.errors import UserError
from rcal_dist.job.backbone import check_encoder, encoder_inputs, initial_encoder
from rcal_dist.job.inference import sample_features, sample_ids, view_inputs
from rcal_dist.job.job import Job
from rcal_dist.job.stage import Cost, Inputs, Sizes, Stage
from rcal_dist.method import probe
from rcal_dist.models.encoder import Encoder
from rcal_dist.storage.layout import BACKBONE_FILE, LOG_FILE
from rcal_dist.tasks.moco import PROJECTION_DIM, MoCo, projection_head
from rcal_dist.training.engine import Engine
from rcal_dist.training.loader import Loader
from rcal_dist.training.loop import Training, train
from rcal_dist.training.optimizer import ParamGroup, make_optimizer, schedule


def run(job: Job, folder: Path) -> None:
    encoder = initial_encoder(job)
    train(training(job, encoder), folder, job.config, job.metrics)
    job.world.on_main(lambda: encoder.save_backbone(folder / BACKBONE_FILE))


def training(job: Job, encoder: Encoder) -> Training:
    config, world = job.config, job.world
    settings = config.pretrain.model_copy(update={"batch_size": job.batch_size("pretrain")})
    sampler = Sampler(job.train.column("shard"), settings.batch_size, config.seed)
    steps = settings.epochs * sampler.steps_per_epoch
    task = MoCo(encoder, encoder.dim, settings, len(job.train), steps, world).to(world.device)
    if config.runtime.compile:
        task.query.compile()
        task.key.compile()
    loader = Loader(task, job.reader, sampler, config.data, world)
    group = ParamGroup(task.query, settings.lr * settings.batch_size / 256, settings.weight_decay)

    def make_engine() -> Engine:
        return Engine(task, make_optimizer("sgd", group), world)

    return Training("pretrain", loader, make_engine, steps, schedule(steps), lambda: _probe(job, encoder))


def _probe(job: Job, encoder: Encoder) -> dict[str, float]:
    """On a fixed subset of the training set and its labels as given. Nothing is chosen by it."""
    features = F.normalize(sample_features(job, encoder))
    spread = probe.spread(features)
    if spread < probe.COLLAPSED_SPREAD:
        warn(f"The encoder has collapsed: all images get nearly the same feature (spread {spread:.3f}).")
    labels = torch.from_numpy(job.train.labels[sample_ids(job)]).long()
    known = labels != UNKNOWN
    agreement = {"knn_top1": probe.knn_agreement(features[known], labels[known])} if known.sum() > 1 else {}
    return agreement | {"feature_spread": spread}


def _inputs(job: Job) -> Inputs:
    read = ["seed", "data.flip", "data.resident", "data.train_size", "pretrain"]
    view = view_inputs(job) if job.config.data.resident else {}  # Then the images are made square first.
    return encoder_inputs(job) | view | job.config.select(*read, without=["pretrain.reuse"])


def _check(job: Job) -> None:
    batch_size, ranks = job.batch_size("pretrain"), job.world.size
    check_batch_size("pretrain", batch_size, len(job.train), ranks)
    if batch_size < 2 * max(job.config.pretrain.bn_groups, ranks):
        raise UserError("pretrain.batch_size must give each rank and each BatchNorm group two images.")
    check_resident(len(job.train), job.config.data)
    check_encoder(job, job.config.data.train_size)


def _cost(config: Config, sizes: Sizes) -> Cost:
    batch, queue = config.batch_size("pretrain", sizes.images), min(config.pretrain.queue_size, sizes.images)
    query = sizes.backbone + sum(weights.nbytes for weights in projection_head(sizes.dim).parameters())
    return Cost(
        memory=4 * query + (sizes.activations + 12 * queue) * batch // sizes.ranks,
        disk=2 * (3 * query + 4 * queue * PROJECTION_DIM),
        steps=config.pretrain.epochs * (sizes.images // batch),
        sent=query + batch * (3 * config.data.image_size**2 // sizes.ranks + 4 * PROJECTION_DIM),
    )


STAGE = Stage(
    name="pretrain",
    version=1,
    wanted=lambda config: config.uses("contrastive"),
    reads=lambda config: [],
    inputs=_inputs,
    writes=(BACKBONE_FILE, LOG_FILE),
    trains=True,
    check=_check,
    cost=_cost,
    run=run,
)
