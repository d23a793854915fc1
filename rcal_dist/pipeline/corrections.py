"""Before the stages: apply the class map and the run's decisions to its sources, and say what that did."""

from contextlib import closing

from rcal_dist.config import Config
from rcal_dist.console import say, warn
from rcal_dist.data.class_map import ClassMap
from rcal_dist.data.classes import match_names
from rcal_dist.data.csv_output import write_csv
from rcal_dist.data.decisions.in_words import LAPSED_COLUMNS, announce, lapsed_rows
from rcal_dist.data.decisions.of_run import own_file, read_store
from rcal_dist.data.decisions.store import Store
from rcal_dist.data.decisions.verdicts import Verdicts
from rcal_dist.data.made_datasets import MadeDatasets
from rcal_dist.data.run_datasets import dataset_specs
from rcal_dist.errors import some_of
from rcal_dist.ingest.corrections import apply_class_map, apply_decisions
from rcal_dist.storage import layout
from rcal_dist.storage.run_folder import RunFolder


def correct_training_set(config: Config, made: MadeDatasets, table: dict[str, str | None]) -> None:
    spec, parent, path = dataset_specs(config)[0], config.out / layout.DATASETS, own_file(config)
    source = spec.open(config.out, made)
    with closing(read_store(path) if config.data.use_decisions else Store(None)) as store:
        verdicts, shown = Verdicts(source, store, table), store.shown()
    mapped = apply_class_map(source, verdicts.class_map, parent / "mapped", verdicts.decided >= 0)
    reviewed = apply_decisions(mapped, verdicts, shown, parent / "reviewed")
    made.datasets = {key: name for key, name in made.datasets.items() if " " not in key}
    if mapped is not source:
        made.datasets[spec.mapped_key] = mapped.folder.name
    if reviewed is not mapped:
        made.datasets[spec.reviewed_key] = reviewed.folder.name
    made.class_table, made.class_changes = table, verdicts.class_map.changes

    if path.exists() and not config.data.use_decisions:
        say("decisions: not used, since data.use_decisions=false")
    announce(verdicts, listed_in=config.out / layout.LAPSED_FILE)
    run = RunFolder(config.out)
    run.keep_edited([layout.LAPSED_FILE])
    run.remove([layout.LAPSED_FILE])
    if rows := lapsed_rows(verdicts):
        with run.writing(layout.LAPSED_FILE) as temporary:
            write_csv(temporary, LAPSED_COLUMNS, rows)


def map_test_sets(config: Config, made: MadeDatasets, table: dict[str, str | None]) -> None:
    """With the review page's changes as training took them."""
    train, *tests = dataset_specs(config)
    renames = [change for change in made.class_changes if change.was]
    known = [*train.open(config.out, made).classes, *(change.name for change in made.class_changes)]
    for spec in tests:
        source = spec.open(config.out, made)
        mapped = apply_class_map(
            source, ClassMap(source.classes, table, renames), config.out / layout.DATASETS / "mapped"
        )
        made.datasets.pop(spec.mapped_key, None)
        if mapped is not source:
            made.datasets[spec.mapped_key] = mapped.folder.name
        known += source.classes
    found = match_names(table, list(dict.fromkeys(known)))
    if unused := [name for name in table if name not in found]:
        warn(f"data.class_map has rows for classes that no source has: {some_of(unused)}.")
