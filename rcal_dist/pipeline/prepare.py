"""What comes before the stages: make datasets of the sources that are none yet, and settle the view."""

import contextlib
from pathlib import Path

from rcal_dist.config import Config, load_config
from rcal_dist.config.load import stored_settings
from rcal_dist.console import say, warn
from rcal_dist.data.arrivals import new_images, note_arrivals
from rcal_dist.data.class_map import read_class_map
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.decisions.of_run import other_files, read_store
from rcal_dist.data.made_datasets import MadeDatasets
from rcal_dist.data.run_datasets import DatasetSpec, dataset_specs
from rcal_dist.errors import OptionError, UserError
from rcal_dist.ingest.any_source import is_pattern, make_dataset
from rcal_dist.ingest.recap import recap, warnings_about
from rcal_dist.models.encoder import own_image_size
from rcal_dist.pipeline.corrections import correct_training_set, map_test_sets
from rcal_dist.pipeline.recording import check_run_folder
from rcal_dist.storage import atomic, layout, migrate
from rcal_dist.storage.run_folder import busy, shortened


def with_view(config: Config) -> Config:
    """With the image's size and fit, where they were left open."""
    changes = {} if config.data.fit else migrate.fit_of_run(config.out)
    if not config.data.image_size:
        changes["data.image_size"] = own_image_size(config.model.name)
    return load_config(config, changes) if changes else config


def make_datasets(config: Config, keep_training_set: bool = False) -> None:
    """Sources are listed again each time, so a run follows its folder or table."""
    out, needed = config.out, [spec for spec in dataset_specs(config) if not spec.ready]
    ready = dataset_specs(config)[0].ready
    if ready and config.data.group_column and not Dataset(ready).column("group").any():
        raise UserError(
            f"data.group_column: {ready} is a dataset already, and has no groups. Give its source as "
            "data.train, or make it again with --group-column."
        )
    made, earlier_source = MadeDatasets.of(out), _earlier_source(config)
    has_decisions = bool(other_files(config)) or (out / layout.DECISIONS_FILE).exists()
    changed = ready and earlier_source and earlier_source.folder != ready
    if not (needed or has_decisions or changed or config.data.class_map or made != MadeDatasets()):
        return
    check_run_folder(config)
    table = read_class_map(config.data.class_map)
    for spec in needed:
        _check(spec, out, spec.key in made.datasets)
    with atomic.locked(out / layout.LOCK_FILE, wait=False) as held:
        if not held:
            raise busy(out)
        for spec in needed:
            _follow(spec, out, made, keep=keep_training_set and spec.setting == "data.train")
        source = dataset_specs(config)[0].open(out, made)
        same = bool(layout.past_settings(out) and earlier_source and earlier_source.folder == source.folder)
        if earlier_source and earlier_source.folder != source.folder:
            _note_arrivals(config, made, earlier_source, source)
        if same and has_decisions and table == made.class_table and _resumes_training(config):
            say("decisions: any new ones wait until the training that was stopped has finished")
        elif not (same and keep_training_set):
            correct_training_set(config, made, table)
        map_test_sets(config, made, table)
        made.save(out)  # All at once, so that a refusal leaves the run with datasets that belong together.


def _earlier_source(config: Config) -> Dataset | None:
    """The training set's, in the last job here or in the run that this one is made from."""
    for run in filter(layout.past_settings, (config.out, *config.made_from)):
        with contextlib.suppress(UserError):  # It may have been deleted.
            return dataset_specs(load_config(run))[0].open(run)
    return None


def _note_arrivals(config: Config, made: MadeDatasets, earlier: Dataset, source: Dataset) -> None:
    with contextlib.closing(read_store(config.out / layout.DECISIONS_FILE)) as store:
        reviewed = store.last_time() > made.arrived
    waiting = new_images(config.out)
    made.arrived = (
        note_arrivals(config.out, earlier, source, waiting[:0] if reviewed else waiting) or made.arrived
    )


def _resumes_training(config: Config) -> bool:
    """A requeued job must not start its days of training anew because somebody has reviewed meanwhile."""
    unfinished = config.out / layout.UNFINISHED
    checkpoints = (
        unfinished.glob(f"{stage}-*/{layout.CHECKPOINT_FILE}") for stage in ("pretrain", "finetune")
    )
    stopped = layout.past_events(config.out, "status")[-1:] != ["FINISHED"]
    return (
        stopped
        and any(map(any, checkpoints))
        and stored_settings(load_config(config.out)) == stored_settings(config)
    )


def _follow(spec: DatasetSpec, out: Path, made: MadeDatasets, keep: bool) -> None:
    earlier = made.datasets.get(spec.key)
    if earlier and (gone := _missing(spec)):
        warn(f"{gone} is gone, so the run goes on with its copy, {out / layout.DATASETS / earlier}.")
    elif not (earlier and keep):
        dataset = _make(spec, out / layout.DATASETS)
        if dataset.folder.name != earlier:
            made.datasets[spec.key] = dataset.folder.name
            _announce(dataset, earlier)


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
