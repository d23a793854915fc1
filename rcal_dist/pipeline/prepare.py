"""What comes before the stages: make datasets of the sources that are none yet, and settle the image size."""

from pathlib import Path
from typing import cast

from rcal_dist.config import Config, load_config
from rcal_dist.console import say, warn
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.decisions import read_decisions, read_shown
from rcal_dist.data.run_datasets import DatasetSpec, dataset_specs, made_datasets, reviewed_key
from rcal_dist.errors import OptionError, UserError
from rcal_dist.ingest.any_source import is_pattern, make_dataset
from rcal_dist.ingest.decided import apply_decisions, before_review
from rcal_dist.ingest.recap import recap, warnings_about
from rcal_dist.models.encoder import own_image_size
from rcal_dist.pipeline.recording import check_run_folder
from rcal_dist.storage import atomic, layout
from rcal_dist.storage.ledger import OwnedFolder
from rcal_dist.storage.run_folder import busy, shortened

FORMAT_VERSION = 1


def with_image_size(config: Config) -> Config:
    if config.data.image_size:
        return config
    return load_config(config, [f"data.image_size={own_image_size(config.model.name)}"])


def make_datasets(config: Config, keep_training_set: bool = False) -> None:
    """Sources are listed again each time, so a run follows its folder or table."""
    out, needed = config.out, [spec for spec in dataset_specs(config) if not spec.ready]
    ready = dataset_specs(config)[0].ready
    if ready and config.data.group_column and not Dataset(ready).groups_digest:
        raise UserError(
            f"data.group_column: {ready} is a dataset already, and has no groups. Give its source as "
            "data.train, or make it again with --group-column."
        )
    if not (needed or config.data.decisions):
        return
    check_run_folder(config)
    made = made_datasets(out)
    decisions = read_decisions(config.data.decisions) if config.data.decisions else None
    for spec in needed:
        _check(spec, out, spec.key in made)
    with atomic.locked(out / layout.LOCK_FILE, wait=False) as held:
        if not held:
            raise busy(out)
        for spec in needed:
            earlier = made.get(spec.key)
            if earlier and (gone := _missing(spec)):
                warn(f"{gone} is gone, so the run goes on with its copy, {out / layout.DATASETS / earlier}.")
            elif not (earlier and keep_training_set and spec.setting == "data.train"):
                dataset = _make(spec, out / layout.DATASETS)
                if dataset.folder.name != earlier:
                    made[spec.key] = dataset.folder.name
                    _announce(dataset, earlier)
                    _record(out, made)
        if decisions is not None and not (keep_training_set and reviewed_key(config) in made):
            source = dataset_specs(config)[0].open(out)
            shown = read_shown(cast(Path, config.data.decisions))
            dataset = apply_decisions(source, decisions, shown, out / layout.DATASETS / "reviewed")
            _record(out, made | {reviewed_key(config): dataset.folder.name})
            _announce_review(source, dataset)


def _missing(spec: DatasetSpec) -> Path | None:
    local = [source for source in spec.sources if isinstance(source, Path)]
    return next((path for path in local if not path.exists() and not is_pattern(path)), None)


def _check(spec: DatasetSpec, out: Path, made_before: bool) -> None:
    if (missing := _missing(spec)) and not made_before:
        raise UserError(f"{spec.setting}: {missing} does not exist.")
    for source in spec.sources:
        if isinstance(source, Path) and out.resolve().is_relative_to(source.resolve()):
            raise UserError(
                f"The run's folder {out} lies inside {spec.setting}, and would be read as part of it. "
                f"Choose another, such as out={source.resolve().parent / 'runs' / out.name}"
            )


def _make(spec: DatasetSpec, parent: Path) -> Dataset:
    role, prefix = ("train", "data.") if spec.setting == "data.train" else ("test", "data.test_")
    settings = {
        "label_column": f"{prefix}label_column",
        "label": f"{prefix}label_column",
        "split": f"{prefix}split",
        "path_column": "data.path_column",
    }
    if role == "train":
        settings |= {"classes": "data.classes", "group_column": "data.group_column"}
    try:
        return make_dataset(spec.sources, parent / role, **spec.options)
    except OptionError as error:
        if error.option in settings:
            message = error.naming(settings[error.option])
        else:
            message = f"{error} For that option, make a dataset first with `rcal pack` or `rcal index`."
    except UserError as error:
        message = str(error)
    raise UserError(f"{spec.setting}: {message}")


def _announce(dataset: Dataset, earlier: str | None) -> None:
    say("\n".join(recap(dataset)).replace(str(dataset.folder), str(shortened(dataset.folder)), 1))
    for warning in warnings_about(dataset):
        warn(warning)
    if earlier:
        kept = dataset.folder.with_name(earlier)
        say(f"The source has changed. Its earlier copy stays in {kept}, for datasets that were made from it.")


def _announce_review(source: Dataset, reviewed: Dataset) -> None:
    first, trusted = before_review(source, reviewed)
    relabelled, dropped = reviewed.labels != first, len(source) - len(reviewed)
    kept = reviewed.column("verified") & ~trusted & ~relabelled
    say(f"decisions: {kept.sum():,} kept, {relabelled.sum():,} relabelled, {dropped:,} dropped")


def _record(out: Path, made: dict[str, str]) -> None:
    path = out / layout.DATASETS_FILE
    with OwnedFolder(path.parent).writing(path.name) as temporary:
        atomic.write_json(temporary, {"format_version": FORMAT_VERSION, "datasets": made})
