"""What the report and the review page read from a run's folder, as docs/formats.md lays it out."""

import time
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcal_dist.config import Config
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.run_datasets import dataset_specs, training_set
from rcal_dist.errors import UserError
from rcal_dist.storage import layout, migrate
from rcal_dist.storage.findings_file import load_findings
from rcal_dist.storage.predictions_file import Predictions
from rcal_dist.storage.quality_file import Quality
from rcal_dist.storage.run_folder import command

MOST_CLASS_ROWS = 2000


def open_folder(config: Config) -> None:
    """Bring the run's folder to today's format, if an earlier release wrote it."""
    datasets = [spec.ready for spec in dataset_specs(config) if spec.ready]
    migrate.upgrade_run(config.out, datasets, Dataset)


class RunFiles:
    """A stage that has not finished gives nothing."""

    def __init__(self, config: Config) -> None:
        open_folder(config)
        self.config, self.train = config, training_set(config)
        for stage in "audit", "head":
            record = self.json(stage, layout.RECORD_FILE)
            if record and record["inputs"]["labels"] != self.train.labels_digest:
                raise UserError(
                    f"{self.train.folder} is no longer the dataset that {config.out} was run on. Bring the "
                    f"run up to date: {command('run', config.out)}"
                )

    def json(self, stage: str, name: str) -> dict[str, Any]:
        return layout.read_json(self.config.out / stage / name)

    @cached_property
    def findings(self) -> dict[str, NDArray[Any]]:
        return self.load_findings()

    def load_findings(self) -> dict[str, NDArray[Any]]:
        """As training revised them, if it did. Not from samples.csv, which is the user's to edit."""
        stage = layout.latest_audit(self.config.out)
        return load_findings(self.config.out / stage / layout.FINDINGS_FILE) if stage else {}

    @property
    def date(self) -> str | None:
        """Of the latest work."""
        path = self.config.out / layout.LOG_FILE
        records = layout.read_records(path) if path.exists() else []
        return time.strftime("%Y-%m-%d", time.localtime(records[-1][0]["time"])) if records else None

    @property
    def predictions(self) -> Predictions | None:
        path = self.config.out / "evaluate" / layout.PREDICTIONS_FILE
        return Predictions.load(path) if path.exists() else None

    @property
    def quality(self) -> Quality | None:
        path = self.config.out / "quality" / layout.QUALITY_FILE
        return Quality.load(path) if path.exists() else None

    @cached_property
    def by_size(self) -> list[int]:
        """The classes from head to tail."""
        return np.argsort(-self.train.class_counts, kind="stable").tolist()

    @property
    def listed(self) -> list[int]:
        """The classes that a table has room for: all, or both ends."""
        half = MOST_CLASS_ROWS // 2
        return self.by_size[:half] + self.by_size[half:][-half:]

    def curves(self, stage: str) -> dict[str, dict[int, float]]:
        """Metric → step → value. Of a step that was repeated after a kill, the last."""
        path = self.config.run_holding(stage) / stage / layout.LOG_FILE
        curves: dict[str, dict[int, float]] = {}
        for record, _ in layout.read_records(path) if path.exists() else []:
            for name in record.keys() - {"stage", "step", "time"}:
                curves.setdefault(name, {})[record["step"]] = record[name]
        return {name: dict(sorted(points.items())) for name, points in curves.items()}
