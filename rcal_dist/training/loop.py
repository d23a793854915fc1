"""The one training loop."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from rcal_dist.config import Config
from rcal_dist.console import Progress, say
from rcal_dist.data.loading.prefetch import Batch, prefetch
from rcal_dist.distributed import preemption
from rcal_dist.distributed.world import World
from rcal_dist.errors import Stopped
from rcal_dist.layout import CHECKPOINT_FILE
from rcal_dist.tracking.metrics_log import MetricsLog
from rcal_dist.training import checkpoint
from rcal_dist.training.engine import Engine
from rcal_dist.training.loader import Loader
from rcal_dist.training.optimizer import Schedule
from rcal_dist.training.task import Metrics

PROBES_PER_STAGE = 10


@dataclass(frozen=True)
class Training:
    name: str
    loader: Loader
    make_engine: Callable[[], Engine]
    steps: int
    schedule: Schedule
    probe: Callable[[], dict[str, float]] | None = None


def train(training: Training, folder: Path, config: Config, log: MetricsLog) -> None:
    """Go on from the folder's checkpoint, if it has one. Afterwards every rank holds the same task."""
    loader, steps, path = training.loader, training.steps, folder / CHECKPOINT_FILE
    task, world, batch_size = loader.task.train(), loader.world, loader.sampler.batch_size
    start, optimizer_state = checkpoint.restore(path, task) if world.on_main(path.exists) else (0, {})
    log = log.copying_to(folder)
    if start:
        say(f"{training.name}: resuming at step {start:,}")
    with (
        closing(training.make_engine()) as engine,
        prefetch(loader.load, range(start, steps), world, config.data.workers) as batches,
        Progress(training.name, steps, "img", start, batch_size) as progress,
    ):
        if start:
            engine.load_optimizer_state(optimizer_state, start)
        # Neither engine keeps these equal across ranks.
        statistics = [b for name, b in task.named_buffers() if name.endswith(("running_mean", "running_var"))]
        window = _Window()
        for step in range(start, steps):
            batch = window.wait_for(lambda: next(batches))
            _seed_dropout(config.seed, step, world)
            engine.set_lr(training.schedule(step))
            window.add(engine.step(loader.finish(batch, step)))
            world.all_reduce_mean(statistics)
            done = step + 1

            if done % config.tracking.every_steps == 0 or done == steps:
                metrics = window.close(batch_size, done, world)
                log.log(training.name, done, metrics | {"lr": engine.optimizer.param_groups[0]["lr"].item()})
                progress.note = f"data wait {metrics['data_wait']:.0%}, loss {metrics['loss']:.3f}"
                window = _Window()
            if training.probe and (done % -(-steps // PROBES_PER_STAGE) == 0 or done == steps):
                log.log(training.name, done, training.probe())
                task.train()
            stopping = world.any(preemption.requested())
            if stopping or done % config.checkpoint.every_steps == 0 or done == steps:
                checkpoint.save(path, task, engine, done, world)
            if stopping:
                raise Stopped(f"{training.name} was saved at step {done:,}")
            progress.advance()


def _seed_dropout(seed: int, step: int, world: World) -> None:
    state = int(np.random.SeedSequence([seed, step, world.rank]).generate_state(1)[0])
    # Not torch.manual_seed, which queues a call for every kind of device that is not in use.
    (torch.cuda if world.device.type == "cuda" else torch.default_generator).manual_seed(state)


class _Window:
    """The steps since the last log line. Sums stay on the device, so that a step never waits for it."""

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
        checkpoint.require_finite(list(self.sums.values()), step, world)
        means = {name: total.item() / self.steps for name, total in self.sums.items()}
        seconds = time.perf_counter() - self.opened
        return means | {
            "images_per_second": self.steps * batch_size / seconds,
            "data_wait": self.waited / seconds,
        }
