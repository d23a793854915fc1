"""Whole training steps from shards, beside the usual loops and beside the bare model on resident tensors.

python -m benchmarks.speed.steps DATASET [key=value ...]
"""

import importlib.util
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.speed import usual_steps as usual
from benchmarks.speed.timing import race
from rcal_dist.config import load_config
from rcal_dist.data.loading.prefetch import prefetch, usual_workers
from rcal_dist.distributed import process
from rcal_dist.distributed.world import join
from rcal_dist.job.backbone import initial_encoder
from rcal_dist.job.job import Job
from rcal_dist.job.recipe import resolve
from rcal_dist.models.classifier import Classifier
from rcal_dist.pipeline import runner
from rcal_dist.stages import finetune, pretrain
from rcal_dist.training.graph import GraphedEngine
from rcal_dist.training.loop import Training

DEFAULTS = [
    "model.name=resnet18",
    "data.image_size=32",
    "pretrain.queue_size=4096",
    "finetune.batch_size=256",
    "finetune.epochs=200",
    "parts.teacher=false",  # The peers have none.
]


def compare(title: str, peers: Mapping[str, usual.Step], job: Job, make: Callable[[], Training]) -> None:
    if job.config.runtime.compile:  # The peers are not compiled, and one is enough to give the scale.
        peers = {name: step for name, step in peers.items() if name == "bare model"}
    workers, waited, spent = usual_workers(job.world), {}, {}
    steps = max(workers, 3)  # Half of what the workers hold ready.

    def turn(step: usual.Step) -> None:
        for _ in range(steps):
            step()

    def ours(name: str, graph: bool) -> usual.Step:
        training = make()
        loader, make_engine = training.loader, training.make_engine
        engine = stack.enter_context(
            closing(GraphedEngine(make_engine, job.world) if graph else make_engine())
        )
        batches = stack.enter_context(prefetch(loader.load, range(training.steps), job.world, workers))
        waited[name], spent[name] = [], []
        loader.task.train()

        def step() -> None:
            asked = time.perf_counter()
            batch = next(batches)
            waited[name].append(time.perf_counter() - asked)
            engine.set_lr(0.1)
            engine.step(loader.finish(batch, len(spent[name])))
            spent[name].append(time.perf_counter() - asked)

        return step

    with ExitStack() as stack:
        own = {"rcal": ours("rcal", False)}
        if job.world.device.type == "cuda":
            own["rcal, CUDA graph"] = ours("rcal, CUDA graph", True)
        contenders = {name: partial(turn, step) for name, step in {**peers, **own}.items()}
        size = job.config.pretrain.batch_size if title == "MoCo" else job.config.finetune.batch_size
        race(title, contenders, steps * size, turns=max(20 // steps, 1), draining=3 if workers else 0)
    for name in own:
        print(f"== {title}, {name}: data wait {sum(waited[name][-steps:]) / sum(spent[name][-steps:]):.1%}")


def compare_moco(job: Job) -> None:
    peers = {}
    if importlib.util.find_spec("lightly"):
        views, resident = usual.moco_views(job), usual.resident_views(job, job.config.pretrain.batch_size)
        peers = {
            "lightly": usual.moco_step(job, views, autocast=False),
            "lightly, autocast": usual.moco_step(job, views, autocast=True),
            "bare model": usual.moco_step(job, resident, job.world.bf16, bare=True),
        }
        if not job.world.bf16:
            del peers["lightly, autocast"]
        elif job.world.device.type == "cuda":  # Nobody trains in fp32 there.
            del peers["lightly"]
    compare("MoCo", peers, job, lambda: pretrain.training(job, initial_encoder(job)))


def compare_finetuning(job: Job) -> None:
    resident = usual.resident_views(job, job.config.finetune.batch_size)
    peers = {
        "plain loop": usual.supervised_step(job, usual.supervised_views(job)),
        "bare model": usual.supervised_step(job, resident, bare=True),
    }

    def make() -> Training:
        model = Classifier(initial_encoder(job), job.train.classes, 1).to(job.world.device)
        return finetune.training(job, model, resolve(job, len(job.train), model.encoder))

    compare("Fine-tuning", peers, job, make)


def main(dataset: str, *settings: str) -> None:
    process.keep_freed_memory()
    with tempfile.TemporaryDirectory() as out:
        own = f"data.train={dataset}", f"out={out}", "tracking.enabled=false", "parts.contrastive=false"
        config = load_config(None, [*DEFAULTS, *own, *settings])
        runner.run(config, last="audit")
        with join(config.runtime) as world:
            job = Job(config, world, logs=False)
            compare_moco(job)
            compare_finetuning(job)


if __name__ == "__main__":
    main(*sys.argv[1:])
