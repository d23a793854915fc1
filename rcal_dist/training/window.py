"""The metrics of the steps since the last log line."""

import time
from collections.abc import Callable

from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.distributed.world import World
from rcal_dist.training.checkpoint import require_finite
from rcal_dist.training.task import Metrics


class Window:
    """Sums stay on the device, so that a step never waits for it."""

    def __init__(self) -> None:
        self.sums: Metrics = {}
        self.steps, self.waited, self.opened = 0, 0.0, time.perf_counter()

    def wait_for(self, batch: Callable[[], Batch]) -> Batch:
        asked = time.perf_counter()
        arrived = batch()
        self.waited += time.perf_counter() - asked
        return arrived

    def add(self, metrics: Metrics) -> None:
        self.sums = {name: value + self.sums.get(name, 0) for name, value in metrics.items()}
        self.steps += 1

    def close(self, batch_size: int, step: int, world: World) -> dict[str, float]:
        world.all_reduce_mean(list(self.sums.values()))
        require_finite(list(self.sums.values()), step, world)
        means = {name: total.item() / self.steps for name, total in self.sums.items()}
        seconds = time.perf_counter() - self.opened
        return means | {
            "images_per_second": self.steps * batch_size / seconds,
            "data_wait": self.waited / seconds,
        }
