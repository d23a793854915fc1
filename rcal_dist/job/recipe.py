"""What a training runs with. What the settings leave open is resolved once, printed, and stored with it."""

from pathlib import Path
from typing import Any, Literal

from torch import nn

from rcal_dist.config import Config
from rcal_dist.config.recipes import PARTS
from rcal_dist.config.schema import Finetune
from rcal_dist.console import say
from rcal_dist.job.job import Job
from rcal_dist.job.stage import Inputs
from rcal_dist.storage import atomic
from rcal_dist.storage.layout import RECIPE_FILE, read_json
from rcal_dist.training.optimizer import PAPER_STEPS, filter_length, has_batch_norm

Start = Literal["random", "moco", "given, with BatchNorm", "given", "adapters"]

RESOLVED = {"epochs", "batch_size", "optimizer", "backbone_lr", "head_lr", "head_weight_decay"}
HEAD_LR = {"sgd": 0.2, "adam": 0.003}
# The more a backbone already knows, the less it should move.
BACKBONE_LR: dict[Start, dict[str, float]] = {
    "random": {"sgd": 0.1, "adam": 1e-3},
    "moco": {"sgd": 0.05, "adam": 1e-3},
    "given, with BatchNorm": {"sgd": 0.01, "adam": 1e-4},
    "given": {"sgd": 1e-3, "adam": 1e-5},
    "adapters": {"sgd": 0.01, "adam": 3e-4},
}
LONGEST_FILTER = 10
STABLE_SGD_BATCH = 64
# The paper's, on CIFAR-10. Its images' rates fall at each fifth of the schedule.
PAPER_BACKBONE_LR, PAPER_HEAD_LR, PAPER_PHASES = 0.01, 1.0, 5


def describe_recipe(config: Config) -> list[str]:
    """The parts that run, those that cannot, and the given settings that have no effect."""
    lines = [f"recipe {config.recipe}: {', '.join(config.parts_used) or 'plain cross-entropy'}"]
    for part in PARTS:
        if config.asks_for(part) and (need := config.lacks_for(part)):
            lines.append(f"  without {part}, which needs {need}")
    if unused := list(filter(config.is_given, config.unused_settings)):
        lines.append(f"  it has no use for {', '.join(unused)}")
    return lines


def resolve(job: Job, images: int, backbone: nn.Module | None = None) -> Finetune:
    """The `finetune` settings, with none left unset. `backbone` is None if it does not train."""
    config, batch_size = job.config, job.batch_size("finetune")
    settings, optimizer = config.finetune, optimizer_name(config)
    # On a small batch, SGD diverges at the usual rates.
    damping = min(batch_size / STABLE_SGD_BATCH, 1) if optimizer == "sgd" else 1
    usual: dict[str, Any] = {
        "optimizer": optimizer,
        "backbone_lr": damping * _backbone_lr(config, backbone, optimizer) if backbone else None,
        "head_lr": damping * HEAD_LR[optimizer],
        "head_weight_decay": _head_penalty(config) / images,
    }
    if config.uses("two_optimizers"):
        usual["milestones"] = tuple(settings.epochs * n / PAPER_PHASES for n in range(1, PAPER_PHASES))
        if optimizer == "sgd":
            usual["backbone_lr"] = min(usual["backbone_lr"], damping * PAPER_BACKBONE_LR)
            # A short schedule has no time to undo the noise of so high a rate.
            length = min(settings.epochs * (images // batch_size) / PAPER_STEPS, 1)
            usual["head_lr"] = max(usual["head_lr"], damping * PAPER_HEAD_LR * length)
    unset = {key: value for key, value in usual.items() if getattr(settings, key) in (None, ())}
    return settings.model_copy(update=unset | {"batch_size": batch_size})


def optimizer_name(config: Config) -> str:
    """Others' weights have layers of very different scales, which no one rate of SGD suits."""
    trains_given = config.has_given_weights and not config.finetune.head_only
    return config.finetune.optimizer or ("adam" if trains_given else "sgd")


def _head_penalty(config: Config) -> float:
    """On fixed features, only decay keeps the head from learning the wrong labels that no audit has removed.

    It pulls towards the class prior, so it can be stronger still where the classes are balanced.
    """
    if config.uses("audit") or not config.finetune.head_only:
        return 6.4
    return 100 if config.uses("calibration") or config.uses("balanced_loss") else 25


def _backbone_lr(config: Config, backbone: nn.Module, optimizer: str) -> float:
    if config.finetune.adapter_rank:
        return BACKBONE_LR["adapters"][optimizer]
    if not config.has_given_weights:
        return BACKBONE_LR["moco" if config.uses("contrastive") else "random"][optimizer]
    if has_batch_norm(backbone):
        return BACKBONE_LR["given, with BatchNorm"][optimizer] * min(filter_length(backbone), LONGEST_FILTER)
    return BACKBONE_LR["given"][optimizer]


def resolve_once(
    job: Job, stage: str, folder: Path, images: int, backbone: nn.Module | None = None
) -> Finetune:
    """For the training in this folder. If it resumes, it keeps the values that it began with."""
    config, path = job.config, folder / RECIPE_FILE

    def store_and_show() -> dict[str, Any]:
        if not path.exists():
            keys = RESOLVED | {"milestones"} if config.uses("two_optimizers") else RESOLVED
            values = resolve(job, images, backbone).model_dump(include=keys, exclude_none=True)
            atomic.write_json(path, {"recipe": config.recipe, "parts": config.parts_used, "finetune": values})
        values = read_json(path)["finetune"]
        shown = (f"{key}={v:.3g}" if isinstance(v, float) else f"{key}={v}" for key, v in values.items())
        say(f"{stage}: {' '.join(shown)}")
        job.metrics.event(resolved={f"finetune.{key}": value for key, value in values.items()})
        return values

    return config.finetune.model_copy(update=job.world.on_main(store_and_show))


def recipe_inputs(job: Job) -> Inputs:
    """What training the classifier depends on, apart from its images."""
    config = job.config
    # How a step is spread over devices may change in mid-training.
    ignored = [
        *config.unused_settings,
        "finetune.accumulation",
        "finetune.zero_stage",
        "finetune.deepspeed_config",
    ]
    if config.finetune.adapter_rank:
        ignored.append("finetune.freeze_backbone")
    return {
        **config.select("seed", "finetune", "estimate.held_out", without=ignored),
        **{f"parts.{part}": config.uses(part) or None for part in PARTS},
        "labels": job.train.labels_digest,
    }
