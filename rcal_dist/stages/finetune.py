"""Step 7: train the backbone and its head, on DeepSpeed."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from rcal_dist.config import Config, schema
from rcal_dist.data.loading.sampler import Sampler, check_batch_size
from rcal_dist.data.transforms.views import check_resident
from rcal_dist.job.backbone import encoder_inputs, initial_encoder, pretrained_encoder
from rcal_dist.job.held_out import NO_IDS, Ids, held_out_share, hold_out, holds_out
from rcal_dist.job.inference import sample_features, view_inputs
from rcal_dist.job.job import Job
from rcal_dist.job.recipe import optimizer_name, recipe_inputs, resolve_once
from rcal_dist.job.results import sampled_features, stored_audit, stored_embeddings
from rcal_dist.job.stage import Cost, Inputs, Sizes, Stage
from rcal_dist.job.targets import targets, weighted_rows
from rcal_dist.method.audit import Reviser
from rcal_dist.method.prototypes import prototype_classifier
from rcal_dist.models.adapters import adapted
from rcal_dist.models.classifier import Classifier
from rcal_dist.models.encoder import Encoder
from rcal_dist.storage.layout import HELD_OUT_FILE, LOG_FILE, MODEL_FILE, RECIPE_FILE
from rcal_dist.tasks.finetune import Finetune
from rcal_dist.tasks.semi_supervised import SemiSupervised
from rcal_dist.tasks.two_optimizers import TwoOptimizers
from rcal_dist.training.deepspeed_engine import (
    DeepSpeedEngine,
    check_user_config,
    is_partitioned,
    read_user_config,
)
from rcal_dist.training.engine import Engine
from rcal_dist.training.loader import Loader
from rcal_dist.training.loop import Training, train
from rcal_dist.training.optimizer import epoch_schedule, finetune_optimizer


def run(job: Job, folder: Path) -> None:
    config, encoder = job.config, pretrained_encoder(job)
    held_out = job.world.on_main(lambda: hold_out(job, folder))
    settings = resolve_once(job, "finetune", folder, len(_training_ids(job, held_out)), encoder)
    model = Classifier(encoder, job.train.classes, config.data.crop_fraction, config.data.fitted_by)
    model.to(job.world.device)
    squared_length = 1.0
    if not config.starts_from_scratch:
        model.head.standardise(F.normalize(sample := sample_features(job, encoder)))
        squared_length = float(sample.square().sum(1).mean())
    if _starts_from_prototypes(config):
        rows = weighted_rows(job, stored_embeddings(job), targets(job, held_out))
        model.head.blend(*prototype_classifier(*rows), 1)
    with adapted(encoder, settings.adapter_rank):
        train(training(job, model, settings, held_out, squared_length), folder, config, job.metrics)
    job.world.on_main(lambda: model.save(folder / MODEL_FILE))


def training(
    job: Job, model: Classifier, settings: schema.Finetune, held_out: Ids = NO_IDS, squared_length: float = 1
) -> Training:
    config = job.config
    sampler = Sampler(
        job.train.column("shard"), settings.batch_size, config.seed, _training_ids(job, held_out)
    )
    steps, schedule = epoch_schedule(settings, sampler.steps_per_epoch)
    embeddings = stored_embeddings(job) if config.uses("beta_term") else None
    sampled = sampled_features(job) if config.uses("calibration") else None
    given = model, targets(job, held_out), settings, config.parts_used, embeddings, sampled, squared_length
    task: Finetune
    if config.uses("teacher"):
        task = SemiSupervised(*given, _reviser(job), steps)
    elif config.uses("two_optimizers"):
        task = TwoOptimizers(*given, steps=steps, seed=config.seed)
    else:
        task = Finetune(*given)
    task.to(job.world.device)
    for module in task.modules():
        if config.runtime.compile and isinstance(module, Encoder):
            module.compile()
    loader = Loader(task, job.reader, sampler, config.data, job.world, settings.accumulation)

    def make_engine() -> Engine:
        second = task.second if isinstance(task, TwoOptimizers) else None
        optimizer = finetune_optimizer(settings, model.head, model.encoder, second)
        return DeepSpeedEngine(task, optimizer, job.world, settings)

    return Training("finetune", loader, make_engine, steps, schedule, partitioned=is_partitioned(settings))


def _reviser(job: Job) -> Reviser:
    labels, verified = (torch.tensor(job.train.column(name)) for name in ("label", "verified"))
    return Reviser(stored_audit(job), labels.long(), verified)


def _training_ids(job: Job, held_out: Ids) -> Ids:
    return np.setdiff1d(job.training_ids, held_out)


def _starts_from_prototypes(config: Config) -> bool:
    """Under adapters, a head that starts at zero pulls the features apart (Kumar et al., 2022)."""
    return bool(config.finetune.adapter_rank) and config.uses("prototypes")


def _reads(config: Config) -> list[str]:
    needs = {
        "pretrain": config.uses("contrastive"),
        "embed": config.uses("beta_term") or _starts_from_prototypes(config),
        "neighbors": holds_out(config),
        "audit": config.uses("audit"),
        "calibrate": config.uses("calibration"),
    }
    return [stage for stage, needed in needs.items() if needed]


def _inputs(job: Job) -> Inputs:
    return {
        **encoder_inputs(job),
        **recipe_inputs(job),
        **job.config.select("data.flip", "data.resident"),
        **view_inputs(job),
        "gradient_clipping": read_user_config(job.config.finetune).get("gradient_clipping", 0),
    }


def _check(job: Job) -> None:
    settings, batch_size = job.config.finetune, job.batch_size("finetune")
    check_batch_size("finetune", batch_size, len(job.training_ids), job.world.size, settings.accumulation)
    check_user_config(settings, job.world.device)
    with adapted(initial_encoder(job), settings.adapter_rank):
        pass
    check_resident(len(job.train), job.config.data)
    job.reader.check()


def _cost(config: Config, sizes: Sizes) -> Cost:
    settings, labelled = config.finetune, int(sizes.class_counts.sum())
    images = sizes.images if config.learns_from_unlabelled else labelled
    batch_size = config.batch_size("finetune", images)
    trained, fixed = 4 * len(sizes.class_counts) * sizes.dim, 0
    if settings.adapter_rank:
        fixed += sizes.backbone
    else:
        trained += sizes.backbone
    if config.uses("teacher"):
        fixed += sizes.backbone
    state = fixed + (3 if optimizer_name(config) == "sgd" else 4) * trained  # Weights, gradients and moments.
    images -= round(labelled * held_out_share(config, sizes.class_counts))
    return Cost(
        memory=state + sizes.activations * batch_size // (sizes.ranks * settings.accumulation),
        disk=2 * state,
        steps=settings.epochs * (images // batch_size),
        sent=trained,
    )


STAGE = Stage(
    name="finetune",
    version=10,
    wanted=lambda config: not config.finetune.head_only,
    reads=_reads,
    inputs=_inputs,
    writes=(MODEL_FILE, LOG_FILE, HELD_OUT_FILE, RECIPE_FILE),
    trains=True,
    check=_check,
    cost=_cost,
    run=run,
)
