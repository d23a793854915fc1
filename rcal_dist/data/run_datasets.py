"""A run's datasets: those that its settings name, and those that it made, in RUN/datasets."""

from pathlib import Path
from typing import Any, NamedTuple

from rcal_dist.config import Config, load_config
from rcal_dist.config.schema import Source
from rcal_dist.data.dataset import MANIFEST, Dataset, fingerprint
from rcal_dist.data.made_datasets import MadeDatasets
from rcal_dist.errors import UserError
from rcal_dist.redaction import redact
from rcal_dist.storage import layout
from rcal_dist.storage.run_folder import command


class DatasetSpec(NamedTuple):
    """What one setting, such as `data.train`, says to read."""

    setting: str
    sources: tuple[Source, ...]
    options: dict[str, Any]  # Of `make_dataset`.

    @property
    def key(self) -> str:
        """The key in RUN/datasets/sources.json of the dataset that was made from it."""
        return fingerprint([[redact(str(source)) for source in self.sources], self.options])

    @property
    def name(self) -> str:
        return " + ".join(Path(redact(str(source)).partition("?")[0]).name for source in self.sources)

    @property
    def ready(self) -> Path | None:
        """The source, if it is a dataset already."""
        first, *others = self.sources
        if others or "classes" in self.options or isinstance(first, str) or not (first / MANIFEST).is_file():
            return None
        return first if (first / "index.parquet").exists() or (first / "shards").exists() else None

    @property
    def mapped_key(self) -> str:
        return f"{self.key} mapped for {self.setting}"

    @property
    def reviewed_key(self) -> str:
        return f"{self.key} reviewed"

    def open(self, run: Path, made: MadeDatasets | None = None) -> Dataset:
        """As the source has it."""
        folder = (made or MadeDatasets.of(run)).datasets.get(self.key)
        if not (self.ready or folder):
            raise UserError(
                f"{self.setting}: {self.sources[0]} has not been packed yet. "
                f"Start the run: {command('run', run)}"
            )
        return Dataset(self.ready or run / layout.DATASETS / str(folder))

    def open_mapped(self, run: Path) -> Dataset:
        """With the class map that the run's latest job took."""
        return _made(run, self.mapped_key) or self.open(run)


class Datasets(NamedTuple):
    train: Dataset
    unreviewed: Dataset  # The training set before the decisions on images. Without any, the same object.
    test: Dataset | None
    extra_tests: dict[str, Dataset]


def dataset_specs(config: Config) -> list[DatasetSpec]:
    """The training set comes first."""
    data = config.data

    def spec(
        setting: str, given: Source | tuple[Source, ...], labels: str | None, split: str | None
    ) -> DatasetSpec:
        options = {"label_column": labels, "path_column": data.path_column, "split": split}
        if setting == "train" and data.classes:
            options["classes"] = str(data.classes)
        if setting == "train" and data.group_column:
            options["group_column"] = data.group_column
        return DatasetSpec(f"data.{setting}", given if isinstance(given, tuple) else (given,), options)

    tests = [("test", data.test), *(("extra_tests", each) for each in data.extra_tests)]
    return [
        spec("train", data.train, data.label_column, data.split),
        *(spec(setting, given, data.test_label_column, data.test_split) for setting, given in tests if given),
    ]


def open_datasets(config: Config) -> Datasets:
    first, *tests = dataset_specs(config)
    test = tests.pop(0).open_mapped(config.out) if config.data.test else None
    extra = {each.name: each.open_mapped(config.out) for each in tests}
    unreviewed, reviewed = first.open_mapped(config.out), _made(config.out, first.reviewed_key)
    return Datasets(reviewed or unreviewed, unreviewed, test, extra)


def training_set(config: Config) -> Dataset:
    """With the class map and the decisions that the run's latest job took."""
    spec = dataset_specs(config)[0]
    return _made(config.out, spec.reviewed_key) or spec.open_mapped(config.out)


def _made(run: Path, key: str) -> Dataset | None:
    folder = MadeDatasets.of(run).datasets.get(key)
    return Dataset(run / layout.DATASETS / folder) if folder else None


def dataset_at(folder: Path) -> Dataset:
    """The dataset in a folder, or the training set of the run there."""
    return training_set(load_config(folder.absolute())) if layout.past_settings(folder) else Dataset(folder)
