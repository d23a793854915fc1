"""Which images a model does not train on, so that its predictions for them can estimate its score.

They are chosen by their hashes, so runs on the same images hold out the same ones, and can be compared.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist.config import Config
from rcal_dist.job.job import Job
from rcal_dist.job.results import stored_groups
from rcal_dist.method.groups.grouping import fills_a_label
from rcal_dist.storage import atomic
from rcal_dist.storage.layout import CHECKPOINT_FILE, HELD_OUT_FILE

Ids = NDArray[np.intp]

NO_IDS: Ids = np.zeros(0, np.intp)
FOLDS = 5
LEAST_HELD_OUT, MOST_IMAGES, MOST_LOGITS = 20, 50_000, 10_000_000


def hold_out(job: Job, folder: Path) -> Ids:
    """Chosen when training begins, and kept in its folder. A frozen backbone gets `folds` instead."""
    labelled = job.train.labelled
    share = held_out_share(job.config, job.train.class_counts)
    if share and not (folder / CHECKPOINT_FILE).exists():
        needed = fills_a_label(stored_groups(job).cluster, job.train.labels)
        ids = labelled[((_random_keys(job) / 2.0**64 < share) & ~needed)[labelled]]
        if LEAST_HELD_OUT <= len(ids) <= len(labelled) - job.batch_size("finetune"):
            atomic.write_array(folder / HELD_OUT_FILE, ids)
    return stored_held_out(folder)


def holds_out(config: Config) -> bool:
    estimates = config.estimate.enabled and not config.data.test
    return estimates and config.estimate.held_out > 0 and not config.finetune.head_only


def held_out_share(config: Config, class_counts: NDArray[np.int64]) -> float:
    """Of the labelled images."""
    if not (holds_out(config) and class_counts.any()):
        return 0
    return min(config.estimate.held_out, most_images(len(class_counts)) / int(class_counts.sum()))


def stored_held_out(folder: Path) -> Ids:
    return np.load(folder / HELD_OUT_FILE) if (folder / HELD_OUT_FILE).exists() else NO_IDS


def folds(job: Job) -> list[Ids]:
    """Each has a fifth of every label's clusters. A large set needs only some of its images predicted."""
    ids = job.train.labelled
    _, first, copy_of = np.unique(_random_keys(job)[ids], return_index=True, return_inverse=True)
    turn = np.argsort(np.argsort(job.train.labels[ids[first]], kind="stable"))[copy_of]
    most = most_images(len(job.train.classes))
    count = max(FOLDS, -(-len(ids) // most))
    needed = min(count * most // len(ids), FOLDS)
    return [fold for number in range(needed) if len(fold := ids[turn % count == number])]


def usable_folds(job: Job) -> list[Ids]:
    """Empty if there are too few distinct images."""
    chosen = folds(job) if len(job.train.labelled) >= LEAST_HELD_OUT else []
    enough = sum(map(len, chosen)) >= LEAST_HELD_OUT and len(chosen[0]) < len(job.train.labelled)
    return chosen if enough else []


def _random_keys(job: Job) -> NDArray[np.uint64]:
    """A random number for each image. A cluster shares one, or a model would be scored on what it knows."""
    return job.train.column("hash")[stored_groups(job).cluster]


def most_images(num_classes: int) -> int:
    return min(MOST_IMAGES, MOST_LOGITS // num_classes)
