"""What every stage is given."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rcal_dist.config import Config
from rcal_dist.data.dataset import Dataset, content_hash
from rcal_dist.data.loading.prefetch import inference_batches, prefetch
from rcal_dist.data.loading.reader import Reader
from rcal_dist.data.transforms.central import as_floats
from rcal_dist.data.transforms.views import central_views, open_reader
from rcal_dist.distributed.world import World
from rcal_dist.models.encoder import Encoder
from rcal_dist.tracking.metrics_log import MetricsLog

BACKBONE_FILE = "backbone.safetensors"
SAMPLE_IMAGES = 2048

Module = TypeVar("Module", bound=nn.Module)


@dataclass
class Job:
    config: Config
    world: World
    metrics: MetricsLog
    train: Dataset
    test: Dataset | None

    @cached_property
    def reader(self) -> Reader:
        return open_reader(self.train, self.config.data)

    @cached_property
    def extra_tests(self) -> dict[str, Dataset]:
        return {folder.name: Dataset(folder) for folder in self.config.data.extra_tests}

    def batches(self, ids: Sequence[int]) -> list[Sequence[int]]:
        return inference_batches(ids, self.config.data.image_size, self.world)

    def folder(self, stage: str) -> Path:
        """Where a finished stage's results are."""
        if stage == "pretrain" and self.config.pretrain.reuse:
            return self.config.pretrain.reuse / stage
        return self.config.out / stage

    def initial_encoder(self) -> Encoder:
        """Before any training here: random by the seed, from the hub, or from the user's file."""
        model = self.config.model
        torch.manual_seed(self.config.seed)
        encoder = Encoder(model.name, self.config.data.image_size, model.pretrained and not model.weights)
        if model.weights:
            encoder.load_backbone(model.weights)
        return encoder

    def pretrained_encoder(self) -> Encoder:
        """After MoCo, if the run has it."""
        encoder = self.initial_encoder()
        if self.config.uses("contrastive"):
            encoder.load_backbone(self.folder("pretrain") / BACKBONE_FILE)
        return encoder

    def place(self, module: Module) -> Module:
        """On this rank's device, and in the run's precision."""
        for inner in module.modules():
            if isinstance(inner, Encoder):
                inner.bf16 = self.world.bf16
        return module.to(self.world.device)

    @contextmanager
    def outputs(
        self, model: Callable[[Tensor], Tensor], reader: Reader, batches: Sequence[Sequence[int]]
    ) -> Iterator[Iterator[Tensor]]:
        """The model's output for the central view of each batch of ids."""
        data = self.config.data
        with (
            prefetch(
                lambda ids: {"pixels": central_views(reader, ids, data)}, batches, self.world, data.workers
            ) as loaded,
            torch.no_grad(),
        ):
            yield (model(as_floats(batch["pixels"])) for batch in loaded)

    def some_ids(self) -> NDArray[np.int64]:
        """A fixed sample of the training set."""
        count = len(self.train)
        return np.sort(np.random.default_rng(0).choice(count, min(SAMPLE_IMAGES, count), replace=False))

    def features_of(self, encoder: Encoder, ids: NDArray[np.int64]) -> Tensor:
        """[len(ids), dim] on every rank's host. The ranks share the work."""
        mine = self.batches(range(len(ids)))[self.world.rank :: self.world.size]
        features = torch.zeros(len(ids), encoder.dim)
        with self.outputs(encoder.eval(), self.reader, [ids[rows].tolist() for rows in mine]) as outputs:
            for rows, output in zip(mine, outputs, strict=True):
                features[list(rows)] = output.cpu()
        return self.world.all_reduce_sum(features)

    @cached_property
    def encoder_inputs(self) -> dict[str, Any]:
        """What the features of the training images depend on, apart from training."""
        model, data = self.config.model, self.config.data
        start = "hub" if model.pretrained else f"random, seed {self.config.seed}"
        return {
            "images": self.train.images_fingerprint,
            "model": model.name,
            "weights": content_hash(model.weights.read_bytes()) if model.weights else start,
            **data.model_dump(include={"image_size", "crop_fraction"}),
        }
