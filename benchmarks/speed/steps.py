"""Whole training steps from shards, beside the usual loops and beside the bare model on resident tensors.

python -m benchmarks.speed.steps DATASET [key=value ...]
"""

import sys
import tempfile
import time
from collections.abc import Mapping
from functools import partial

from benchmarks.speed import usual_steps as usual
from benchmarks.speed.timing import race
from rcal_dist.config import load_config
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.prefetch import prefetch, usual_workers
from rcal_dist.distributed.world import join
from rcal_dist.models.classifier import Classifier
from rcal_dist.pipeline import runner
from rcal_dist.stages import finetune, pretrain
from rcal_dist.stages.job import Job
from rcal_dist.tracking.metrics_log import MetricsLog
from rcal_dist.training.loop import Training

DEFAULTS = [
    "model.name=resnet18",
    "data.image_size=32",
    "pretrain.queue_size=4096",
    "finetune.batch_size=256",
    "finetune.epochs=200",
]


def compare(title: str, peers: Mapping[str, usual.Step], job: Job, training: Training) -> None:
    workers = usual_workers(job.world)
    steps = max(4 * workers, 3)  # Twice what the workers hold ready.
    training.task.train()
    engine, waited, spent = training.make_engine(), [], []

    def turn(step: usual.Step) -> None:
        for _ in range(steps):
            step()

    with prefetch(training.load, range(training.steps), job.world, workers) as batches:

        def ours() -> None:
            asked = time.perf_counter()
            batch = next(batches)
            waited.append(time.perf_counter() - asked)
            engine.step(batch, len(spent), 0.1)
            spent.append(time.perf_counter() - asked)

        contenders = {name: partial(turn, step) for name, step in {**peers, "rcal": ours}.items()}
        race(title, contenders, steps * training.batch_size, turns=max(20 // steps, 1), queued=workers > 0)
    print(f"  rcal's data wait: {sum(waited[-steps:]) / sum(spent[-steps:]):.1%}")


def compare_moco(job: Job) -> None:
    views, resident = usual.moco_views(job), usual.resident_views(job, job.config.pretrain.batch_size)
    peers = {
        "lightly": usual.moco_step(job, views, autocast=False),
        "lightly, autocast": usual.moco_step(job, views, autocast=True),
        "bare model": usual.moco_step(job, resident, job.world.bf16, bare=True),
    }
    compare("MoCo step", peers, job, pretrain.training(job, job.initial_encoder()))


def compare_finetuning(job: Job) -> None:
    resident = usual.resident_views(job, job.config.finetune.batch_size)
    peers = {
        "plain loop": usual.supervised_step(job, usual.supervised_views(job)),
        "bare model": usual.supervised_step(job, resident, bare=True),
    }
    model = job.place(Classifier(job.initial_encoder(), job.train.classes, 1))
    compare("Fine-tuning step", peers, job, finetune.training(job, model))


def main(dataset: str, *settings: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        own = f"data.train={dataset}", f"out={out}", "tracking.enabled=false", "parts.contrastive=false"
        config = load_config(None, [*DEFAULTS, *own, *settings])
        runner.run(config, last="calibrate")
        with join(config.runtime) as world:
            job = Job(config, world, MetricsLog(config.out, writes=False), Dataset(config.data.train), None)
            compare_moco(job)
            compare_finetuning(job)


if __name__ == "__main__":
    main(*sys.argv[1:])
