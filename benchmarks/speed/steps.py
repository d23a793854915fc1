"""Whole training steps from shards, beside lightly's MoCo and beside the bare model.

python -m benchmarks.speed.steps DATASET [key=value ...]
"""

import contextlib
import copy
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.speed.loader import plain_batches
from benchmarks.speed.timing import race
from rcal_dist.config import load_config
from rcal_dist.data.dataset import Dataset
from rcal_dist.models.classifier import Classifier
from rcal_dist.models.single_pixel import skip_padding_taps
from rcal_dist.pipeline import runner
from rcal_dist.runtime.journal import Journal
from rcal_dist.runtime.loop import Training
from rcal_dist.runtime.prefetch import prefetch, usual_workers
from rcal_dist.runtime.world import join
from rcal_dist.stages import finetune, pretrain
from rcal_dist.stages.job import Job

DEFAULTS = [
    "model.name=resnet18",
    "data.image_size=32",
    "pretrain.queue_size=4096",
    "finetune.batch_size=256",
]
STEPS_A_TURN = 20 if torch.cuda.is_available() else 3

Work = Callable[[], None]


@contextlib.contextmanager
def ours(job: Job, training: Training) -> Iterator[Work]:
    training.task.train()
    engine, waited, spent = training.make_engine(), [], []
    with prefetch(training.load, range(training.steps), job.world, job.config.data.workers) as batches:

        def work() -> None:
            for step in range(STEPS_A_TURN):
                asked = time.perf_counter()
                batch = next(batches)
                waited.append(time.perf_counter() - asked)
                engine.step(batch, step, 0.1)
                spent.append(time.perf_counter() - asked)

        yield work
    print(f"  rcal's data wait: {sum(waited[STEPS_A_TURN:]) / sum(spent[STEPS_A_TURN:]):.0%}")


def lightly_moco(job: Job, autocast: bool) -> Work:
    """As in lightly's MoCo example, fed from the same shards."""
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Otherwise importing it calls its maker's server.
    from lightly.loss import NTXentLoss
    from lightly.models.modules import MoCoProjectionHead
    from lightly.models.utils import deactivate_requires_grad, update_momentum
    from lightly.transforms import MoCoV2Transform

    config, device, size = job.config, job.world.device, job.config.data.image_size
    backbone = timm.create_model(config.model.name, num_classes=0)
    query = nn.Sequential(backbone, MoCoProjectionHead(backbone.num_features, backbone.num_features, 128)).to(
        device
    )
    key = copy.deepcopy(query)
    deactivate_requires_grad(key)
    criterion = NTXentLoss(memory_bank_size=(config.pretrain.queue_size, 128)).to(device)
    optimizer = torch.optim.SGD(query.parameters(), 0.003, momentum=0.9, weight_decay=1e-4)
    transform = MoCoV2Transform(input_size=size, gaussian_blur=0.5 * (size > 64))
    source = plain_batches(job.train, transform, config.pretrain.batch_size)
    batches = iter(
        DataLoader(source, None, num_workers=usual_workers(job.world), pin_memory=device.type == "cuda")
    )

    def work() -> None:
        for _ in range(STEPS_A_TURN):
            first, second = (view.to(device, non_blocking=True) for view in next(batches))
            update_momentum(query, key, m=0.999)
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = criterion(query(first), key(second).detach())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return work


def bare_model(job: Job) -> Work:
    config, device, size = job.config, job.world.device, job.config.data.image_size
    model = timm.create_model(config.model.name, num_classes=len(job.train.classes))
    skip_padding_taps(model)  # As in rcal, so that the ratio shows only what surrounds the model.
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=5e-4, fused=True)
    images = torch.randn(config.finetune.batch_size, size, size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(len(job.train.classes), (len(images),), device=device)

    def work() -> None:
        for _ in range(STEPS_A_TURN):
            with torch.autocast(device.type, torch.bfloat16, enabled=job.world.bf16):
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return work


def main(dataset: str, *settings: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        own = f"data.train={dataset}", f"out={out}", "tracking.enabled=false", "parts.contrastive=false"
        config = load_config(None, [*DEFAULTS, *own, *settings])
        runner.run(config, last="calibrate")
        with join(config.runtime) as world:
            job = Job(config, world, Journal(config.out, writes=False), Dataset(config.data.train), None)
            with ours(job, pretrain.training(job, job.initial_encoder())) as step:
                peers = {"lightly": lightly_moco(job, False), "lightly, autocast": lightly_moco(job, True)}
                race("MoCo step", peers | {"rcal": step}, STEPS_A_TURN * config.pretrain.batch_size, turns=5)
            model = job.place(Classifier(job.initial_encoder(), job.train.classes, 1))
            with ours(job, finetune.training(job, model)) as step:
                contenders = {"bare model": bare_model(job), "rcal": step}
                race("Fine-tuning step", contenders, STEPS_A_TURN * config.finetune.batch_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
