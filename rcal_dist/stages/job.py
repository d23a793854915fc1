"""What every stage is given."""

from functools import cached_property
from pathlib import Path

from rcal_dist.config import Config
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.reader import Reader, open_reader
from rcal_dist.data.run_datasets import open_datasets
from rcal_dist.distributed.world import World
from rcal_dist.tracking.metrics_log import MetricsLog


class Job:
    def __init__(self, config: Config, world: World, logs: bool = True) -> None:
        self.config, self.world, self.metrics = config, world, MetricsLog(config.out, logs and world.is_main)
        self.train, self.unreviewed, self.test, self.extra_tests = open_datasets(config)

    @property
    def tests(self) -> list[Dataset]:
        return [*([self.test] if self.test else []), *self.extra_tests.values()]

    @cached_property
    def reader(self) -> Reader:
        return open_reader(self.train, self.config.data)

    def folder(self, stage: str) -> Path:
        """Where a finished stage's results are."""
        return self.config.run_holding(stage) / stage
