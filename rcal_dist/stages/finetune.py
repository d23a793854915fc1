"""Step 7: train f and h together, on DeepSpeed.

L = CE on mixup images + β‖f(x) − z⁰‖² + CE on sampled features
"""

from pathlib import Path
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.config import Config
from rcal_dist.config.schema import Part
from rcal_dist.data.rows import take_rows
from rcal_dist.data.transforms.views import Batch
from rcal_dist.method import losses
from rcal_dist.method.prototypes import prototype_classifier
from rcal_dist.models.classifier import MODEL_FILE, Classifier
from rcal_dist.stages.embed import embed, stored_embeddings
from rcal_dist.stages.finetune_batches import Batches, Targets
from rcal_dist.stages.job import Job
from rcal_dist.training.deepspeed_engine import DeepSpeedEngine, read_user_config
from rcal_dist.training.engine import Engine, Metrics
from rcal_dist.training.loop import Training, train
from rcal_dist.training.optimizer import ParamGroup, filter_length, make_optimizer, schedule

USUAL_HEAD_LR = {"sgd": 0.2, "adam": 0.003}
STABLE_SGD_BATCH = 64
RULED_OUT = -1e4


def inputs(job: Job) -> dict[str, Any]:
    config = job.config
    return {
        "labels": job.train.fingerprint,
        "seed": config.seed,
        "gradient_clipping": read_user_config(config.finetune).get("gradient_clipping", 0),
        "parts": [part for part in get_args(Part) if config.uses(part)],
        **job.encoder_inputs,
        **config.data.model_dump(include={"flip", "resident"}),
        # How a step is spread over devices may change in mid-training.
        **config.finetune.model_dump(exclude={"accumulation", "zero_stage", "deepspeed_config"}),
    }


def run(job: Job, folder: Path) -> None:
    config = job.config
    model = job.place(Classifier(job.pretrained_encoder(), job.train.classes, config.data.crop_fraction))
    if config.finetune.freeze_backbone:
        model.head.standardise(take_rows(stored_embeddings(job), job.some_ids()))
    elif not config.starts_from_scratch:
        model.head.standardise(job.features_of(model.encoder, job.some_ids()))
    train(training(job, model), folder, config, job.world, job.metrics)
    if config.uses("prototypes"):
        _add_prototypes(job, model, folder)
    # A balanced loss never pushes down a class that has no images.
    model.head.bias.data[job.train.class_counts == 0] = RULED_OUT
    job.world.on_main(lambda: model.save(folder / MODEL_FILE))


def training(job: Job, model: Classifier) -> Training:
    config, settings = job.config, job.config.finetune
    batches = Batches(job)
    task = Objective(config, model, batches).to(job.world.device)
    optimizer, decay = config.finetune_optimizer, settings.head_weight_decay
    decay = _head_prior_precision(config) / len(job.train) if decay is None else decay
    # On a small batch, SGD diverges at the usual rates.
    damping = min(settings.batch_size / STABLE_SGD_BATCH, 1) if optimizer == "sgd" else 1
    parts = [ParamGroup(model.head, settings.head_lr or damping * USUAL_HEAD_LR[optimizer], decay)]
    if not settings.freeze_backbone:
        rate = settings.backbone_lr or damping * _usual_backbone_lr(config, model.encoder)
        parts.insert(0, ParamGroup(model.encoder, rate, settings.weight_decay))
        if config.runtime.compile:
            model.encoder.compile()

    def make_engine() -> Engine:
        return DeepSpeedEngine(task, make_optimizer(optimizer, *parts), job.world, settings)

    per_epoch = batches.order.steps_per_epoch
    steps = settings.epochs * per_epoch
    rate_shares = schedule(steps, [epoch * per_epoch for epoch in settings.milestones])
    return Training("finetune", task, make_engine, batches.load, steps, settings.batch_size, rate_shares)


def _head_prior_precision(config: Config) -> float:
    """On fixed features, only decay keeps the head from learning the wrong labels that no audit has removed.

    It pulls towards the class prior, so it can be stronger still where the classes are balanced.
    """
    if config.uses("audit") or not config.finetune.freeze_backbone:
        return 6.4
    return 100 if config.uses("calibration") or config.uses("balanced_loss") else 25


def _usual_backbone_lr(config: Config, encoder: nn.Module) -> float:
    """The more a backbone already knows, the less it should move."""
    adam = config.finetune_optimizer == "adam"
    if config.has_given_weights:
        return (1e-4 if adam else 0.01) * min(filter_length(encoder), 10)
    if adam:
        return 1e-3
    return 0.1 if config.starts_from_scratch else 0.05


class Objective(nn.Module):
    log_prior: Tensor

    def __init__(self, config: Config, model: Classifier, batches: Batches) -> None:
        super().__init__()
        self.views = batches.views
        self.head, self.encoder = model.head, model.encoder if self.views else None
        self.beta = config.finetune.beta * config.uses("beta_term")
        self.sampled_weight = config.finetune.sampled_weight * float(batches.sampling.sum())
        log_prior = losses.log_prior(batches.targets.counts) * config.uses("balanced_loss")
        self.register_buffer("log_prior", log_prior, persistent=False)

    def forward(self, batch: Batch, step: int) -> Metrics:
        def mixed(rows: Tensor) -> Tensor:
            return losses.mixup(rows, batch["share"]) if "share" in batch else rows

        if self.encoder and self.views:
            features = self.encoder(mixed(self.views.finish(self.views.select(batch))))
        else:
            features = mixed(batch["stored"])
        logits = self.head(features) + self.log_prior
        targets = torch.zeros_like(logits).scatter_add_(1, batch["classes"], batch["mass"])
        loss = F.cross_entropy(logits, mixed(targets))
        metrics = {"cross_entropy": loss}
        if self.encoder and "stored" in batch:
            metrics["drift"] = losses.drift(features, mixed(batch["stored"]))
            loss = loss + self.beta * metrics["drift"]
        if "sampled" in batch:
            metrics["sampled_cross_entropy"] = F.cross_entropy(
                self.head(batch["sampled"]), batch["sampled_labels"]
            )
            loss = loss + self.sampled_weight * metrics["sampled_cross_entropy"]
        return metrics | {"loss": loss}


def _add_prototypes(job: Job, model: Classifier, folder: Path) -> None:
    """From where the features are now: training has moved them away from z⁰ and its Gaussians."""
    frozen, world, targets = job.config.finetune.freeze_backbone, job.world, Targets(job)
    embeddings = stored_embeddings(job) if frozen else embed(job, model.encoder, folder / "scratch")
    labels, trust, mine = targets.classes[:, 0], targets.mass[:, 0], world.own_rows(len(job.train))
    matrix, bias = prototype_classifier(
        embeddings, labels, trust, len(model.classes), mine, world.all_reduce_sum
    )
    model.head.add(matrix.to(world.device), bias.to(world.device))
