"""Score the saved model on the test sets, each image once."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rcal_dist import atomic
from rcal_dist.console import Progress, warn
from rcal_dist.data.classes import match_names
from rcal_dist.data.dataset import UNKNOWN, Dataset
from rcal_dist.data.ingest.inspect import count_shared
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.errors import UserError, some_of
from rcal_dist.layout import MODEL_FILE, SCORES_FILE
from rcal_dist.method import metrics
from rcal_dist.models.classifier import Classifier
from rcal_dist.stages.inference import batches_of, outputs
from rcal_dist.stages.job import Job
from rcal_dist.stages.stage import Cost, Inputs, Stage

WORDS = "caveats", "per_class"


def run(job: Job, folder: Path) -> None:
    assert job.test
    # In fp32 whatever the run's precision, so that the score is that of the exported model.
    model = Classifier.load(job.folder("finetune") / MODEL_FILE).to(job.world.device)

    def scored(title: str, test: Dataset) -> dict[str, Any]:
        result = evaluate(job, model, test)
        job.metrics.log(title, 0, {name: value for name, value in result.items() if name not in WORDS})
        return result

    result = scored("evaluate", job.test)
    if job.extra_tests:
        result["extra_tests"] = {
            # MLflow refuses most punctuation in a metric's name.
            name: scored("evaluate/" + re.sub(r"[^\w-]", "_", name), test)
            for name, test in job.extra_tests.items()
        }
    job.world.on_main(lambda: atomic.write_json(folder / SCORES_FILE, result))


def evaluate(job: Job, model: Classifier, test: Dataset) -> dict[str, Any]:
    world, classes, train_counts = job.world, job.train.classes, job.train.class_counts
    labels = torch.from_numpy(labels_by_name(test, classes))
    batches = batches_of(job, test.labelled.tolist())[world.rank :: world.size]
    tallies = torch.zeros(3, len(classes), dtype=torch.int64, device=world.device)
    with (
        outputs(job, model, open_reader(test, job.config.data), batches) as found,
        Progress("evaluate", sum(map(len, batches)), "img", per_count=world.size) as progress,
    ):
        for ids, logits in zip(batches, found, strict=True):
            tallies += metrics.tally(logits, world.upload(labels[list(ids)]))
            progress.advance(len(ids))
    totals = world.all_reduce_sum(tallies).numpy()
    groups = {label: name for name, members in metrics.size_groups(train_counts).items() for label in members}
    per_class = {
        classes[label]: {
            "group": groups[label],
            "train_samples": int(train_counts[label]),
            "test_samples": tested,
            "top1": 100 * hits / tested if tested else None,
        }
        for label, (tested, hits, _) in enumerate(totals.T.tolist())
    }
    return metrics.scores(totals, train_counts) | {
        "num_samples": int(totals[0].sum()),
        "caveats": _caveats(job.train, test),
        "per_class": per_class,
    }


def _caveats(train: Dataset, test: Dataset) -> list[str]:
    """Why the score may not mean what it seems to."""
    found = []
    if np.count_nonzero(train.class_counts) == 1:
        found.append("The training set has only one class, so the score says nothing.")
    elif np.count_nonzero(test.class_counts) == 1:
        found.append("The test set has only one class.")
    if shared := count_shared(train, test):
        found.append(f"{shared:,} of the {len(test):,} test images are also in the training set.")
    if unlabelled := len(test) - len(test.labelled):
        found.append(f"{unlabelled:,} test images have no label, and are not scored.")
    return found


def labels_by_name(test: Dataset, classes: list[str]) -> NDArray[np.int64]:
    """The test labels in the model's numbering."""
    numbers = match_names(test.classes, classes)
    unknown = [
        name
        for name, count in zip(test.classes, test.class_counts, strict=True)
        if count and name not in numbers
    ]
    if unknown:
        raise UserError(
            f"The test set {test.folder} has classes that the training set lacks: {some_of(unknown)}. "
            "Pack it with --classes TRAINING_DATASET, and with --drop-unlisted to leave them out."
        )
    return np.array([*(numbers.get(name, UNKNOWN) for name in test.classes), UNKNOWN])[test.labels]


def _inputs(job: Job) -> Inputs:
    extra = {name: test.labels_digest for name, test in job.extra_tests.items()}
    if extra and not job.test:
        raise UserError("data.extra_tests come beside a first test set. Give one of them as data.test.")
    if len(extra) < len(job.config.data.extra_tests):
        raise UserError("data.extra_tests are reported under their folders' names, which must differ.")
    return {"test": job.test and job.test.labels_digest, "extra_tests": extra}


def _check(job: Job) -> None:
    for test in filter(None, [job.test, *job.extra_tests.values()]):
        labels_by_name(test, job.train.classes)
        open_reader(test, job.config.data).check()
        for caveat in _caveats(job.train, test):
            warn(f"{test.folder}: {caveat}")


STAGE = Stage(
    name="evaluate",
    version=1,
    wanted=lambda config: config.data.test or config.data.extra_tests,
    reads=lambda config: ["finetune"],
    inputs=_inputs,
    writes=(SCORES_FILE,),
    artifacts=(SCORES_FILE,),
    check=_check,
    cost=lambda config, sizes: Cost(memory=sizes.backbone + 4 * len(sizes.class_counts) * sizes.dim, disk=0),
    run=run,
)
