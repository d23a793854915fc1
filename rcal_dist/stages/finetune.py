"""Step 7: train f and h together, on DeepSpeed.

L = CE on mixup images + β‖f(x) − z⁰‖² + CE on sampled features
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.config import Config
from rcal_dist.data.order import Order
from rcal_dist.data.rows import take_rows
from rcal_dist.data.views import Batch, TrainingViews
from rcal_dist.method import losses
from rcal_dist.method.calibration import top_up
from rcal_dist.models.classifier import MODEL_FILE, Classifier
from rcal_dist.runtime.deepspeed_engine import DeepSpeedEngine, read_user_config
from rcal_dist.runtime.engine import Engine, Metrics
from rcal_dist.runtime.loop import Training, train
from rcal_dist.runtime.optimizer import make_optimizer, schedule
from rcal_dist.stages.calibrate import stored_samples
from rcal_dist.stages.embed import stored_embeddings
from rcal_dist.stages.job import Job

MIN_CROP_AREA = 0.35


def inputs(job: Job) -> dict[str, Any]:
    config = job.config
    # How a step is spread over devices may change in mid-training.
    settings = config.finetune.model_dump(exclude={"accumulation", "zero_stage", "deepspeed_config"})
    return {
        "labels": job.train.fingerprint,
        "gradient_clipping": read_user_config(config.finetune).get("gradient_clipping", 0),
        **job.encoder_inputs,
        **config.data.model_dump(include={"flip", "resident"}),
        **settings,
        **{f"parts.{part}": config.uses(part) for part in ("mixup", "beta_term", "balanced_loss")},
    }


def run(job: Job, folder: Path) -> None:
    model = job.place(Classifier(job.pretrained_encoder(), job.train.classes, job.config.data.crop_fraction))
    train(training(job, model), folder, job.config, job.world, job.journal)
    job.world.on_leader(lambda: model.save(folder / MODEL_FILE))


def needs_embeddings(config: Config) -> bool:
    return config.finetune.freeze_backbone or config.uses("beta_term") or config.uses("calibration")


def training(job: Job, model: Classifier) -> Training:
    config, settings = job.config, job.config.finetune
    batches = Batches(job)
    task = Objective(job, model, batches).to(job.world.device)
    rates: list[tuple[nn.Module, float]] = [(model.head, settings.head_lr)]
    if not settings.freeze_backbone:
        rates.insert(
            0, (model.encoder, settings.backbone_lr or (0.1 if config.starts_from_scratch else 0.01))
        )
        if config.runtime.compile:
            model.encoder.compile()

    def make_engine() -> Engine:
        optimizer = make_optimizer(settings.optimizer, rates, settings.weight_decay)
        return DeepSpeedEngine(task, optimizer, job.world, settings)

    per_epoch = batches.order.steps_per_epoch
    steps = settings.epochs * per_epoch
    rate_shares = schedule(steps, [epoch * per_epoch for epoch in settings.milestones])
    return Training("finetune", task, make_engine, batches.load, steps, settings.batch_size, rate_shares)


class Batches:
    """All that a step needs, read from disk by id. Draws are made for the global batch, then sliced."""

    def __init__(self, job: Job) -> None:
        self.job, config = job, job.config
        self.order = Order(job.train.column("shard"), config.finetune.batch_size, config.seed)
        self.views = None
        if not config.finetune.freeze_backbone:
            crop = config.finetune.crop
            self.views = TrainingViews(
                job.reader, config.data, config.seed, job.world.device, crop, MIN_CROP_AREA
            )
        self.embeddings = stored_embeddings(job) if needs_embeddings(config) else None
        self.samples = stored_samples(job) if config.uses("calibration") else None
        self.counts = counts = job.train.class_counts
        # Sampled features for each real one. Under a balanced loss there is no shortfall to make up.
        present = counts > 0
        self.sampling = (
            present / present.sum() if config.uses("balanced_loss") else top_up(counts) / counts.sum()
        )

    def load(self, step: int) -> Batch:
        config, world, size = self.job.config, self.job.world, self.order.batch_size
        ids = self.order.ids(step, world.rank, world.size)
        mine = slice(world.rank * len(ids), (world.rank + 1) * len(ids))
        random = np.random.default_rng([config.seed, step])
        batch = {"labels": torch.from_numpy(self.job.train.labels[ids]).long()}
        if self.views:
            batch |= self.views.load(ids, self.order.epoch(step))
        if self.embeddings is not None:
            batch["stored"] = take_rows(self.embeddings, ids)
        if config.uses("mixup"):
            shares = random.beta(config.finetune.mixup_alpha, config.finetune.mixup_alpha, size)
            batch["share"] = torch.from_numpy(np.maximum(shares, 1 - shares)[mine]).float()
        if self.samples is not None:
            each = len(self.samples) // len(self.counts)
            labels = random.choice(len(self.counts), size, p=self.sampling / self.sampling.sum())
            batch["sampled"] = take_rows(
                self.samples, (labels * each + random.integers(each, size=size))[mine]
            )
            batch["sampled_labels"] = torch.from_numpy(labels[mine])
        return batch


class Objective(nn.Module):
    log_prior: Tensor

    def __init__(self, job: Job, model: Classifier, batches: Batches) -> None:
        super().__init__()
        config, self.views = job.config, batches.views
        self.head, self.encoder = model.head, model.encoder if self.views else None
        self.beta = config.finetune.beta * config.uses("beta_term")
        self.sampled_weight = config.finetune.sampled_weight * float(batches.sampling.sum())
        log_prior = losses.log_prior(torch.from_numpy(batches.counts)) * config.uses("balanced_loss")
        self.register_buffer("log_prior", log_prior, persistent=False)

    def forward(self, batch: Batch, step: int) -> Metrics:
        def mixed(rows: Tensor) -> Tensor:
            return losses.mixup(rows, batch["share"]) if "share" in batch else rows

        if self.encoder and self.views:
            features = self.encoder(mixed(self.views.finish(self.views.select(batch))))
        else:
            features = mixed(batch["stored"])
        targets = mixed(F.one_hot(batch["labels"], len(self.log_prior)).float())
        metrics = {"cross_entropy": F.cross_entropy(self.head(features) + self.log_prior, targets)}
        loss = metrics["cross_entropy"]
        if self.encoder and "stored" in batch:
            metrics["drift"] = losses.drift(features, mixed(batch["stored"]))
            loss = loss + self.beta * metrics["drift"]
        if "sampled" in batch:
            metrics["sampled_cross_entropy"] = F.cross_entropy(
                self.head(batch["sampled"]), batch["sampled_labels"]
            )
            loss = loss + self.sampled_weight * metrics["sampled_cross_entropy"]
        return metrics | {"loss": loss}
