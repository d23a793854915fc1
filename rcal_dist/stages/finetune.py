"""Step 7: train the classifier, on DeepSpeed."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from rcal_dist.config import Config
from rcal_dist.console import warn
from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.loading.sampler import Sampler, check_batch_size
from rcal_dist.data.rows import take_rows
from rcal_dist.data.transforms.views import check_resident
from rcal_dist.layout import LOG_FILE, MODEL_FILE, SCRATCH
from rcal_dist.method.audit.class_means import Labelled, class_means
from rcal_dist.method.audit.outlier_detector import outlier_detector
from rcal_dist.method.prototypes import prototype_classifier
from rcal_dist.models.classifier import Classifier, OutlierHead
from rcal_dist.stages.audit import stored_audit
from rcal_dist.stages.backbone import encoder_inputs, initial_encoder, pretrained_encoder
from rcal_dist.stages.calibrate import stored_features
from rcal_dist.stages.embed import embed, stored_embeddings
from rcal_dist.stages.inference import sample_features, sample_ids
from rcal_dist.stages.job import Job
from rcal_dist.stages.stage import Cost, Inputs, Sizes, Stage, those
from rcal_dist.tasks.finetune import Finetune, Targets
from rcal_dist.training.deepspeed_engine import DeepSpeedEngine, check_user_config, read_user_config
from rcal_dist.training.engine import Engine
from rcal_dist.training.loader import Loader
from rcal_dist.training.loop import Training, train
from rcal_dist.training.optimizer import ParamGroup, filter_length, make_optimizer, schedule

USUAL_HEAD_LR = {"sgd": 0.2, "adam": 0.003}
STABLE_SGD_BATCH = 64
PSEUDO_LABEL_THRESHOLD = 0.9
RULED_OUT = -1e4


def run(job: Job, folder: Path) -> None:
    config, world, frozen = job.config, job.world, job.config.finetune.freeze_backbone
    model = Classifier(pretrained_encoder(job), job.train.classes, config.data.crop_fraction).to(world.device)
    if frozen:
        model.head.standardise(take_rows(stored_embeddings(job), sample_ids(job)))
    elif not config.starts_from_scratch:
        model.head.standardise(sample_features(job, model.encoder))
    train(training(job, model), folder, config, job.metrics)
    # In float32: whitening would magnify float16's rounding, which differs with the number of ranks.
    final = stored_embeddings(job) if frozen else embed(job, model.encoder, folder / SCRATCH, np.float32)
    _add_closed_forms(job, model, final)
    # A balanced loss never pushes down a class that has no images.
    model.head.bias.data[job.train.class_counts == 0] = RULED_OUT
    world.on_main(lambda: model.save(folder / MODEL_FILE))


def training(job: Job, model: Classifier) -> Training:
    config, settings = job.config, job.config.finetune
    embeddings = stored_embeddings(job) if "embed" in _reads(config) else None
    sampled = stored_features(job) if config.uses("calibration") else None
    task = Finetune(model, targets(job), settings, config.parts_used, embeddings, sampled).to(
        job.world.device
    )
    if config.runtime.compile and not settings.freeze_backbone:
        model.encoder.compile()
    sampler = Sampler(job.train.column("shard"), settings.batch_size, config.seed, job.train.labelled)
    loader = Loader(task, job.reader, sampler, config.data, job.world, settings.accumulation)
    groups = _param_groups(config, model, len(job.train.labelled))

    def make_engine() -> Engine:
        return DeepSpeedEngine(task, make_optimizer(config.finetune_optimizer, *groups), job.world, settings)

    steps, *milestones = (n * sampler.steps_per_epoch for n in (settings.epochs, *settings.milestones))
    return Training("finetune", loader, make_engine, steps, schedule(steps, milestones))


def _add_closed_forms(job: Job, model: Classifier, embeddings: NDArray[np.floating]) -> None:
    """From where the features are now: training has moved them away from z⁰ and its Gaussians."""
    (labels, trust), world = (column[:, 0] for column in targets(job)), job.world
    rows = Labelled(embeddings, labels, trust, len(model.classes))
    means = class_means(rows, world.own_rows(len(labels)), world.all_reduce_sum)
    junk = stored_audit(job).outlier_probability if job.config.uses("audit") else torch.zeros(len(labels))
    model.outlier = OutlierHead(*outlier_detector(rows, means, junk))
    if job.config.uses("prototypes"):
        model.head.average_with(*(x.to(world.device) for x in prototype_classifier(rows, means)))


def targets(job: Job) -> Targets:
    """The audit's trust in each label. What a label loses may go to a pseudo-label."""
    labels = torch.from_numpy(job.train.labels).long()
    trust, labels = (labels != UNKNOWN).float(), labels.clamp_min(0)
    alternative, pseudo = labels, torch.zeros(len(labels))
    if job.config.uses("audit"):
        found = stored_audit(job)
        alternative, trust = found.alternative_label, found.weight
        if job.config.uses("pseudo_labels"):
            pseudo = (1 - trust) * (
                found.mislabelled & (found.alternative_probability > PSEUDO_LABEL_THRESHOLD)
            )
    return Targets(torch.stack([labels, alternative], 1), torch.stack([trust, pseudo], 1))


def _param_groups(config: Config, model: Classifier, num_images: int) -> list[ParamGroup]:
    settings, optimizer, decay = config.finetune, config.finetune_optimizer, config.finetune.head_weight_decay
    decay = _head_prior_precision(config) / num_images if decay is None else decay
    # On a small batch, SGD diverges at the usual rates.
    damping = min(settings.batch_size / STABLE_SGD_BATCH, 1) if optimizer == "sgd" else 1
    head = ParamGroup(model.head, settings.head_lr or damping * USUAL_HEAD_LR[optimizer], decay)
    if settings.freeze_backbone:
        return [head]
    rate = settings.backbone_lr or damping * _usual_backbone_lr(config, model.encoder)
    return [ParamGroup(model.encoder, rate, settings.weight_decay), head]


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


def _reads(config: Config) -> list[str]:
    return those(
        pretrain=config.uses("contrastive"),
        embed=config.finetune.freeze_backbone or config.uses("beta_term"),
        audit=config.uses("audit"),
        calibrate=config.uses("calibration"),
    )


def _inputs(job: Job) -> Inputs:
    config = job.config
    of_backbone = (
        "finetune.backbone_lr",
        "finetune.weight_decay",
        "finetune.crop",
        "data.flip",
        "data.resident",
    )
    ignored = {
        # How a step is spread over devices may change in mid-training.
        **dict.fromkeys(["finetune.accumulation", "finetune.zero_stage", "finetune.deepspeed_config"], True),
        **dict.fromkeys(of_backbone, config.finetune.freeze_backbone),
        "finetune.beta": not config.uses("beta_term"),
        "finetune.mixup_alpha": not config.uses("mixup"),
        "finetune.sampled_weight": not config.uses("calibration"),
    }
    return {
        **encoder_inputs(job),
        **config.select(
            "seed", "data.flip", "data.resident", "data.crop_fraction", "finetune", unless=ignored
        ),
        "labels": job.train.labels_digest,
        "parts": config.parts_used,
        "gradient_clipping": read_user_config(config.finetune).get("gradient_clipping", 0),
    }


def _check(job: Job) -> None:
    config, settings = job.config, job.config.finetune
    images = len(job.train.labelled)
    check_batch_size("finetune", settings.batch_size, images, job.world.size, settings.accumulation)
    check_user_config(settings, job.world.device)
    initial_encoder(job)
    if not settings.freeze_backbone:
        check_resident(len(job.train), config.data)
        job.reader.check()
    elif config.starts_from_scratch:
        warn("The backbone is frozen at random weights. Set model.pretrained=true or model.weights.")


def _cost(config: Config, sizes: Sizes) -> Cost:
    settings, moves = config.finetune, not config.finetune.freeze_backbone
    trained = 4 * len(sizes.class_counts) * sizes.dim + moves * sizes.backbone
    state = (3 if config.finetune_optimizer == "sgd" else 4) * trained  # Weights, gradients and moments.
    return Cost(
        memory=state
        + moves * sizes.activations * settings.batch_size // (sizes.ranks * settings.accumulation),
        disk=2 * state + moves * 4 * sizes.images * sizes.dim,
        steps=settings.epochs * (int(sizes.class_counts.sum()) // settings.batch_size),
        sent=trained,
    )


STAGE = Stage(
    name="finetune",
    version=2,
    wanted=lambda config: True,
    reads=_reads,
    inputs=_inputs,
    writes=(MODEL_FILE, LOG_FILE),
    artifacts=(MODEL_FILE,),
    trains=True,
    check=_check,
    cost=_cost,
    run=run,
)
