"""What every stage is given."""

from functools import cached_property
from pathlib import Path

from rcal_dist.config import Config
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.reader import Reader, open_reader
from rcal_dist.distributed.world import World
from rcal_dist.tracking.metrics_log import MetricsLog


class Job:
    def __init__(self, config: Config, world: World, logs: bool = True) -> None:
        self.config, self.world, self.metrics = config, world, MetricsLog(config.out, logs and world.is_main)
        self.train = Dataset(config.data.train)
        self.test = Dataset(config.data.test) if config.data.test else None
        self.extra_tests = {folder.name: Dataset(folder) for folder in config.data.extra_tests}

    @cached_property
    def reader(self) -> Reader:
        return open_reader(self.train, self.config.data)

    def folder(self, stage: str) -> Path:
        """Where a finished stage's results are."""
        return self.config.run_holding(stage) / stage
