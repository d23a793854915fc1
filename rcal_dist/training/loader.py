"""A task's batches, each a pure function of its step."""

import numpy as np
import torch
from torch import Tensor

from rcal_dist.config.schema import Data
from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.data.loading.reader import Reader
from rcal_dist.data.loading.sampler import Sampler
from rcal_dist.data.transforms.views import ViewMaker
from rcal_dist.distributed.world import World
from rcal_dist.training.task import Task


class Loader:
    """A rank's batch holds its rows for each of the step's accumulated `passes`, one after the other."""

    def __init__(
        self, task: Task, reader: Reader, sampler: Sampler, settings: Data, world: World, passes: int = 1
    ) -> None:
        self.task, self.draw, self.sampler, self.world = task, task.draw, sampler, world
        self.views = ViewMaker(reader, task.views, settings, sampler.seed, world.device)
        self.shuffled = tuple(f"{name}." for name, view in task.views.items() if view.shuffled)
        size = sampler.batch_size // (world.size * passes)
        self.rows = [
            slice(n * size, (n + 1) * size) for n in range(world.rank * passes, (world.rank + 1) * passes)
        ]

    def __getstate__(self) -> dict[str, object]:
        """A worker only loads."""
        return vars(self) | {"task": None, "world": None}

    def load(self, step: int) -> Batch:
        """On the host, in a worker."""
        ids = self.sampler.ids(step)
        passes = [self.draw(ids, rows, self._random(step)) for rows in self.rows]
        batch = (
            passes[0] if len(passes) == 1 else {key: torch.cat([p[key] for p in passes]) for key in passes[0]}
        )
        if self.shuffled:
            batch["unshuffle"] = self._shuffle(step).argsort()
        return batch | self.views.load(batch["ids"].numpy(), self.sampler.epoch(step))

    def finish(self, batch: Batch, step: int) -> Batch:
        """On the device: shuffled views go to their ranks, and pixels become views.

        The messages' sizes vary, so no CUDA graph can hold this.
        """
        names = [name for name in batch if name.startswith(self.shuffled)]
        received = {name: self.world.permute(batch[name], self._shuffle(step)) for name in names}
        return self.views.finish(batch | received)

    def _random(self, step: int) -> np.random.Generator:
        return np.random.default_rng([self.sampler.seed, step])

    def _shuffle(self, step: int) -> Tensor:
        return torch.from_numpy(self._random(step).permutation(self.sampler.batch_size))
