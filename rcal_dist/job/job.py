"""What every stage is given."""

import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from rcal_dist.config import Config
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.reader import Reader, open_reader
from rcal_dist.data.run_datasets import open_datasets
from rcal_dist.distributed.world import World
from rcal_dist.models.encoder import Encoder
from rcal_dist.models.image_text import ImageText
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

    @cached_property
    def built_encoder(self) -> tuple[Encoder, torch.Tensor]:
        """Built once, since that asks the hub. Stages take copies. Also gives the random state after it."""
        model = self.config.model
        torch.manual_seed(self.config.seed)
        encoder = Encoder(model.name, self.config.data.image_size, model.pretrained and not model.weights)
        if model.weights:
            encoder.load_backbone(model.weights)
        return encoder, torch.get_rng_state()

    @cached_property
    def image_text(self) -> ImageText:
        model = ImageText(self.config.text.model)
        model.bf16 = self.world.bf16
        return model.to(self.world.device)

    def free_image_text(self) -> None:
        vars(self).pop("image_text", None)

    @property
    def training_ids(self) -> NDArray[np.intp]:
        """Of the images that have a target."""
        return np.arange(len(self.train)) if self.config.learns_from_unlabelled else self.train.labelled

    def batch_size(self, section: Literal["pretrain", "finetune"]) -> int:
        images = self.train if section == "pretrain" else self.training_ids
        return self.config.batch_size(section, len(images))

    def alone(self) -> Self:
        """The job as one rank sees it that works while the others wait."""
        job = copy.copy(self)
        job.world = replace(self.world, rank=0, size=1, local_size=1, control_group=None)
        return job

    def folder(self, stage: str) -> Path:
        """Where a finished stage's results are."""
        return self.config.run_holding(stage) / stage
