"""Make the classifier, on stored features: its head, prototypes, class names, outlier head and calibration.

A frozen backbone's head is trained here, by one rank. A trained backbone brings its own.
"""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from rcal_dist.config import Config
from rcal_dist.config.schema import Finetune
from rcal_dist.console import warn
from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.loading.sampler import Sampler, check_batch_size
from rcal_dist.job import reliability
from rcal_dist.job.backbone import pretrained_encoder
from rcal_dist.job.held_out import NO_IDS, Ids, stored_held_out, usable_folds
from rcal_dist.job.inference import sample_ids
from rcal_dist.job.job import Job
from rcal_dist.job.recipe import recipe_inputs, resolve, resolve_once
from rcal_dist.job.results import sampled_features, stored_audit, stored_embeddings, stored_names
from rcal_dist.job.stage import Cost, Sizes, Stage, names_stages
from rcal_dist.job.targets import check_targets, targets, weighted_rows
from rcal_dist.method.audit.junk_detector import junk_detector
from rcal_dist.method.distillation import name_classifier
from rcal_dist.method.prototypes import prototype_classifier
from rcal_dist.models.classifier import Classifier, Head, OutlierHead
from rcal_dist.storage import atomic
from rcal_dist.storage.layout import (
    FOLD_LOGITS_FILE,
    LOG_FILE,
    MODEL_FILE,
    RECIPE_FILE,
    RELIABILITY_FILE,
    SCRATCH,
)
from rcal_dist.storage.rows import take_rows
from rcal_dist.storage.tensor_file import save_tensors
from rcal_dist.tasks.linear_heads import LinearHeads
from rcal_dist.tasks.supervision import Targets
from rcal_dist.tracking.metrics_log import MetricsLog
from rcal_dist.training.optimizer import finetune_optimizer
from rcal_dist.training.plain_loop import train_plainly

PROTOTYPE_SHARE = 0.5
RULED_OUT = -1e4


def run(job: Job, folder: Path) -> None:
    job.world.on_main(lambda: _classifier(job.alone(), folder).save(folder / MODEL_FILE))


def _classifier(job: Job, folder: Path) -> Classifier:
    config = job.config
    if config.finetune.head_only:
        model = Classifier(
            pretrained_encoder(job), job.train.classes, config.data.crop_fraction, config.data.fitted_by
        )
        settings = resolve_once(job, "head", folder, len(job.training_ids))
        (model.head,) = train_heads(job, "head", settings, [NO_IDS], folder, job.metrics)
        held_out = NO_IDS
    else:
        model = Classifier.load(job.folder("finetune") / MODEL_FILE)
        held_out = stored_held_out(job.folder("finetune"))
    features = stored_embeddings(job, config.final_features)
    finish(job, model.head, features, held_out)
    model.outlier = _outlier_head(job, features, held_out)

    if config.finetune.head_only and (chosen := usable_folds(job)):
        ids, logits = np.concatenate(chosen), cross_validate(job, chosen, folder / SCRATCH)
        save_tensors(folder / FOLD_LOGITS_FILE, {"ids": torch.from_numpy(ids), "logits": logits})
        outliers = torch.cat(
            [_outlier_head(job, features, fold)(take_rows(features, fold)) for fold in chosen]
        )
    elif len(ids := held_out):
        logits, outliers = (
            head.cpu()(take_rows(features, ids)).detach() for head in (model.head, model.outlier)
        )
    else:
        return model
    atomic.write_json(folder / RELIABILITY_FILE, measured := reliability.measure(job, ids, logits, outliers))
    model.head.scale(measured["logit_scale"])
    model.reject_above = measured["reject_above"]
    return model


def _outlier_head(job: Job, features: NDArray[np.floating], held_out: Ids) -> OutlierHead:
    junk = stored_audit(job).outlier_probability if job.config.uses("audit") else torch.zeros(len(job.train))
    return OutlierHead(*junk_detector(*weighted_rows(job, features, targets(job, held_out)), junk))


def cross_validate(job: Job, chosen: Sequence[Ids], folder: Path) -> torch.Tensor:
    """Each fold's logits, by a head that was made as the model's was, but without that fold."""
    settings, embeddings, logits = resolve(job, len(job.training_ids)), stored_embeddings(job), []
    heads = train_heads(job, "cross-validation", settings, chosen, folder, MetricsLog(folder, writes=False))
    for trained, fold in zip(heads, chosen, strict=True):
        finish(job, trained, embeddings, fold)
        logits.append(trained(take_rows(embeddings, fold)).detach())
    return torch.cat(logits)


def train_heads(
    job: Job, title: str, settings: Finetune, held_out: Sequence[Ids], folder: Path, log: MetricsLog
) -> list[Head]:
    """A head for each set of ids, trained on the stored embeddings of all other images."""
    config, embeddings, classes = job.config, stored_embeddings(job), len(job.train.classes)
    blank, stacked = Head(embeddings.shape[1], classes), Head(embeddings.shape[1], len(held_out) * classes)
    sample = take_rows(embeddings, sample_ids(job))
    for head in blank, stacked:
        head.standardise(sample)
    everything = targets(job)
    sampled = sampled_features(job) if config.uses("calibration") else None
    task = LinearHeads(
        stacked,
        [everything.without(ids) for ids in held_out],
        settings,
        config.parts_used,
        embeddings,
        sampled,
        job.world.bf16,
    ).to(job.world.device)
    optimizer = finetune_optimizer(settings, task.head)
    sampler = Sampler(job.train.column("shard"), settings.batch_size, config.seed, job.training_ids)
    train_plainly(title, task, optimizer, sampler, folder, config, job.world, log)

    heads = [copy.deepcopy(blank) for _ in held_out]
    for head, weight, bias in zip(
        heads, stacked.weight.split(classes), stacked.bias.split(classes), strict=True
    ):
        head.load_state_dict({"weight": weight, "bias": bias}, strict=False)
    return heads


@torch.no_grad()
def finish(job: Job, head: Head, features: NDArray[np.floating], held_out: Ids) -> None:
    """Average a trained head with the prototypes, and add what the class names say."""
    config, understood = job.config, torch.zeros(len(job.train.classes))
    names = stored_names(job) if config.uses("audit") else None
    if config.uses("prototypes") or names:
        rows, means = weighted_rows(job, features, prototype_targets(job).without(held_out))
    if config.uses("prototypes"):
        head.blend(*prototype_classifier(rows, means), PROTOTYPE_SHARE)
    if names:
        understood, ids = stored_audit(job).name_understood, np.delete(np.arange(len(features)), held_out)
        head.add(*name_classifier(features, torch.from_numpy(ids), means, names, understood))
    # A balanced loss never pushes down a class without labels. It stays as far as its name is understood.
    empty = torch.from_numpy(job.train.class_counts == 0)
    head.bias[empty] += understood[empty].log().clamp_min(RULED_OUT)


def prototype_targets(job: Job) -> Targets:
    """Training draws the trusted images' features together, and new images are not like them.

    So a trained backbone's means weight an image by the square root of its trust, which keeps the hard ones.
    """
    config, trained = job.config, targets(job)
    if config.finetune.head_only or not config.uses("audit"):
        return trained
    found = stored_audit(job, config.last_audit)
    labels = torch.from_numpy(job.train.labels).long()
    trust = (found.fitting_weight * found.share(labels)).where(labels != UNKNOWN, trained.weights[:, 0])
    return Targets(trained.classes[:, :1], trust[:, None])


def _reads(config: Config) -> list[str]:
    stages = ["embed", "neighbors"] if config.finetune.head_only else ["finetune", "reembed"]
    if config.uses("audit"):
        stages += ["audit", *names_stages(config)]
    if config.uses("teacher"):
        stages.append("reaudit")
    if config.uses("calibration") and config.finetune.head_only:
        stages.append("calibrate")
    return stages


def _check(job: Job) -> None:
    check_targets(job)
    if job.config.finetune.head_only:
        check_batch_size("finetune", job.batch_size("finetune"), len(job.training_ids), ranks=1)
        if job.config.starts_from_scratch:
            warn("The backbone is frozen at random weights. Set model.pretrained=true or model.weights.")


def _cost(config: Config, sizes: Sizes) -> Cost:
    settings, weights = config.finetune, 4 * len(sizes.class_counts) * sizes.dim
    images = sizes.images if config.learns_from_unlabelled else int(sizes.class_counts.sum())
    steps = settings.epochs * (images // config.batch_size("finetune", images)) if settings.head_only else 0
    return Cost(memory=sizes.backbone + 4 * weights, disk=2 * (sizes.backbone + 2 * weights), steps=steps)


STAGE = Stage(
    name="head",
    version=3,
    wanted=lambda config: True,
    reads=_reads,
    inputs=recipe_inputs,
    writes=(MODEL_FILE, LOG_FILE, RECIPE_FILE, FOLD_LOGITS_FILE, RELIABILITY_FILE),
    artifacts=(MODEL_FILE,),
    trains=True,
    check=_check,
    cost=_cost,
    run=run,
)
