"""Mistakes that can be found before any training."""

import uuid
from pathlib import Path

from rcal_dist.config import Config
from rcal_dist.console import warn
from rcal_dist.data.dataset import Dataset, is_remote
from rcal_dist.data.ingest.inspect import count_shared
from rcal_dist.distributed.world import World
from rcal_dist.errors import UserError, some_of
from rcal_dist.method.audit import MAX_CLASSES
from rcal_dist.pipeline.folders import read_record
from rcal_dist.stages.evaluate import labels_by_name
from rcal_dist.training.deepspeed_engine import check_user_config


def check_settings(config: Config, train: Dataset, test: Dataset | None, world: World) -> None:
    if config.uses("contrastive") and config.pretrain.reuse:
        _check_reuse(config.pretrain.reuse, config.model.name)
    elif config.uses("contrastive"):
        _check_batch("pretrain", config.pretrain.batch_size, len(train), world.size)
        if config.pretrain.batch_size < 2 * max(config.pretrain.bn_groups, world.size):
            raise UserError("pretrain.batch_size must give each rank and each BatchNorm group two images.")
    _check_batch("finetune", config.finetune.batch_size, len(train), world.size, config.finetune.accumulation)
    check_user_config(config.finetune, world.device)
    if config.model.weights and not config.model.weights.is_file():
        raise UserError(f"model.weights: {config.model.weights} does not exist.")
    if config.finetune.freeze_backbone and config.starts_from_scratch:
        warn("The backbone is frozen at random weights. Set model.pretrained=true or model.weights.")
    if (config.recipe != "erm" or config.uses("audit")) and len(train.classes) > MAX_CLASSES:
        raise UserError(f"The audit takes at most {MAX_CLASSES:,} classes, not {len(train.classes):,}.")
    extra = config.data.extra_tests
    if extra and not test:
        raise UserError("data.extra_tests come beside a first test set. Give one of them as data.test.")
    if len({folder.name for folder in extra}) < len(extra):
        raise UserError("data.extra_tests are reported under their folders' names, which must differ.")
    _check_datasets(train, [test, *map(Dataset, extra)] if test else [], world)


def ranks_without(folder: Path, world: World) -> list[int]:
    """The ranks that do not see a file that rank 0 puts in the folder."""

    def put() -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        token = folder / f".{uuid.uuid4().hex}.tmp"
        token.touch()
        return token

    token = world.on_main(put)
    seen = world.all_gather_object(token.exists())
    world.on_main(token.unlink)
    return [rank for rank, sees in enumerate(seen) if not sees]


def _check_datasets(train: Dataset, tests: list[Dataset], world: World) -> None:
    for test in tests:
        labels_by_name(test, train.classes)
    if not world.is_main:
        return
    for dataset in train, *tests:
        if missing := [url for url in dataset.shards if not is_remote(url) and not Path(url).is_file()]:
            raise UserError(f"Shards of {dataset.folder} are missing: {some_of(missing, 3)}.")
    for test in tests:
        if shared := count_shared(train, test):
            warn(f"{test.folder}: {shared:,} of the {len(test):,} test images are also in the training set.")


def _check_batch(stage: str, size: int, images: int, ranks: int, passes: int = 1) -> None:
    if size > images:
        raise UserError(f"{stage}.batch_size={size} is more than the {images:,} training images. Lower it.")
    if size % (ranks * passes):
        among = f"{ranks} ranks" + (f" × {passes} accumulated passes" if passes > 1 else "")
        raise UserError(
            f"{stage}.batch_size={size} does not divide among {among}. Use a multiple of {ranks * passes}."
        )
    if size < 2 * ranks * passes:
        raise UserError(
            f"{stage}.batch_size={size} leaves a rank one image a pass. BatchNorm and mixup need two."
        )


def _check_reuse(run: Path, model: str) -> None:
    record = read_record(run / "pretrain")
    if record is None:
        raise UserError(f"pretrain.reuse: {run} has no finished pretraining.")
    if record.inputs["model"] != model:
        raise UserError(
            f"pretrain.reuse: {run} pretrained {record.inputs['model']}, but model.name is {model}."
        )
