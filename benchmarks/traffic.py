"""The bytes that a training step sends, counted on the loopback interface, and what they project to.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.traffic DATASET

ResNet-50 at 224 px. Nothing else should use the loopback interface meanwhile.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

from benchmarks.runs import print_table
from rcal_dist.config import load_config
from rcal_dist.distributed.world import join
from rcal_dist.models.classifier import Classifier
from rcal_dist.stages import finetune, pretrain
from rcal_dist.stages.backbone import initial_encoder
from rcal_dist.stages.job import Job
from rcal_dist.training.loop import Training, train

SIZE, IMAGES_A_RANK, STEPS = 224, 4, 3
# Assumptions of the projection: a rank's batch, its compute rate in MoCo and fine-tuning, and the networks.
PROJECTED_BATCH, IMAGES_A_SECOND = 128, {"pretrain": 1500, "finetune": 2500}
GPUS_A_NODE, GIGABITS = 8, (25, 200)


def bytes_a_step(job: Job, training: Training) -> float:
    """Of one rank. The count runs from the second step's start to the last's, so it leaves out the set-up."""
    counts, load = [], training.loader.load

    def counting(step: int) -> object:
        job.world.barrier()
        counts.append(int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text()))
        job.world.barrier()
        return load(step)

    training.loader.load = counting
    with tempfile.TemporaryDirectory() as folder:
        short = dataclasses.replace(training, steps=STEPS + 2, probe=None)
        train(short, Path(folder), job.config, job.metrics)
    return (counts[-1] - counts[1]) / STEPS / job.world.size


def efficiency(stage: str, measured: float, gpus: int, gigabits: int) -> float:
    """The share of a step spent computing, if nothing overlaps and the links inside a node are free."""
    nodes, image = gpus // GPUS_A_NODE, 3 * SIZE**2 * (stage == "pretrain")
    # On two ranks, a rank sends its gradients once and half of its key views.
    gradients = measured - image * IMAGES_A_RANK / 2
    a_node = (2 * gradients + image * PROJECTED_BATCH * GPUS_A_NODE) * (nodes - 1) / nodes
    computing = PROJECTED_BATCH / IMAGES_A_SECOND[stage]
    return computing / (computing + 8 * a_node / (gigabits * 1e9))


def main(dataset: str) -> None:
    settings = [f"{stage}.batch_size={2 * IMAGES_A_RANK}" for stage in IMAGES_A_SECOND]
    settings += ["model.name=resnet50", f"data.image_size={SIZE}", "data.workers=0", "recipe=erm"]
    config = load_config({"data.train": dataset, "runtime.device": "cpu"}, settings)
    with join(config.runtime) as world:
        job = Job(config, world, logs=False)
        model = Classifier(initial_encoder(job), job.train.classes, 1)
        sent = {
            "pretrain": bytes_a_step(job, pretrain.training(job, initial_encoder(job))),
            "finetune": bytes_a_step(job, finetune.training(job, model)),
        }
    if world.is_main:
        counts = 8, 16, 64, 256
        print_table(
            ["Stage", "Measured MB a rank", "Gbit/s a node", *(f"{gpus} GPUs" for gpus in counts)],
            (
                [stage, size / 1e6, speed, *(f"{efficiency(stage, size, n, speed):.0%}" for n in counts)]
                for stage, size in sent.items()
                for speed in GIGABITS
            ),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
