"""The training loop for images, on any number of ranks."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch

from rcal_dist.config import Config
from rcal_dist.console import Progress, say, warn
from rcal_dist.data.loading.prefetch import prefetch, worker_count
from rcal_dist.distributed import preemption
from rcal_dist.distributed.world import World
from rcal_dist.errors import Stopped
from rcal_dist.storage.layout import CHECKPOINT_FILE
from rcal_dist.tracking.metrics_log import MetricsLog
from rcal_dist.training import checkpoint, graph
from rcal_dist.training.engine import Engine
from rcal_dist.training.loader import Loader
from rcal_dist.training.optimizer import Schedule
from rcal_dist.training.window import Window

PROBES_PER_STAGE = 10
NOTABLE_WAIT, SMALL_IMAGES = 0.25, 64


@dataclass(frozen=True)
class Training:
    name: str
    loader: Loader
    make_engine: Callable[[], Engine]
    steps: int
    schedule: Schedule
    probe: Callable[[], dict[str, float]] | None = None
    partitioned: bool = False  # By ZeRO.


def train(training: Training, folder: Path, config: Config, log: MetricsLog) -> None:
    """Go on from the folder's checkpoint, if it has one. Afterwards every rank holds the same task."""
    loader, steps, path = training.loader, training.steps, folder / CHECKPOINT_FILE
    task, world, batch_size = loader.task.train(), loader.world, loader.sampler.batch_size
    start, optimizer_state = checkpoint.restore(path, task, world) if world.on_main(path.exists) else (0, {})
    log = log.copying_to(folder)
    if start:
        say(f"{training.name}: resuming at step {start:,}")
    graphed = graph.wanted(config, world, training.partitioned)
    engine = graph.GraphedEngine(training.make_engine, world) if graphed else training.make_engine()
    with (
        closing(engine),
        prefetch(loader.load, range(start, steps), world, config.data.workers) as batches,
        Progress(training.name, steps, "img", start, batch_size) as progress,
    ):
        if start:
            engine.load_optimizer_state(optimizer_state, start)
        window, waits = Window(), list[float]()
        for step in range(start, steps):
            batch = loader.finish(window.wait_for(lambda: next(batches)), step)
            asked_to_stop = world.vote(preemption.requested())
            _seed_dropout(config.seed, step, world)
            engine.set_lr(training.schedule(step))
            window.add(engine.step(batch))
            done = step + 1

            if done % loader.sampler.steps_per_epoch == 0:
                world.all_reduce_mean(task.own_statistics())
                task.after_epoch()
            if done % config.tracking.every_steps == 0 or done == steps:
                metrics = window.close(batch_size, done, world)
                log.log(training.name, done, metrics | {"lr": engine.optimizer.param_groups[0]["lr"].item()})
                progress.note = f"data wait {metrics['data_wait']:.0%}, loss {metrics['loss']:.3f}"
                waits.append(metrics["data_wait"])
                window = Window()
            if training.probe and (done % -(-steps // PROBES_PER_STAGE) == 0 or done == steps):
                log.log(training.name, done, training.probe())
                task.train()
            stopping = asked_to_stop()
            if stopping or done % config.checkpoint.every_steps == 0 or done == steps:
                checkpoint.save(path, task, engine.optimizer_state(), done, world)
            if stopping:
                raise Stopped(f"{training.name} was saved at step {done:,}")
            progress.advance()
    world.all_reduce_mean(task.own_statistics())
    task.after_training()
    if len(waits) > 1 and (share := median(waits)) > NOTABLE_WAIT:
        warn(f"{training.name} waited for data {share:.0%} of the time. {_remedy_for_waiting(config, world)}")


def _remedy_for_waiting(config: Config, world: World) -> str:
    workers = worker_count(config.data.workers, world)
    if workers < world.cores - 1:
        return f"Raise data.workers from {workers}; each rank has {world.cores} cores."
    if config.data.image_size <= SMALL_IMAGES and not config.data.resident:
        return "Set data.resident=true."
    return "Give each rank more cores, pack with --short-side, or keep the shards on a local disk."


def _seed_dropout(seed: int, step: int, world: World) -> None:
    state = int(np.random.SeedSequence([seed, step, world.rank]).generate_state(1)[0])
    # Not torch.manual_seed, which queues a call for every kind of device that is not in use.
    (torch.cuda if world.device.type == "cuda" else torch.default_generator).manual_seed(state)
