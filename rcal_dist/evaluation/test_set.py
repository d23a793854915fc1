"""The score on a test set, with the reasons why it may not mean what it seems to."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.data.classes import match_names
from rcal_dist.data.dataset import UNKNOWN, Dataset
from rcal_dist.errors import UserError, some_of
from rcal_dist.evaluation.caveats import ONE_CLASS
from rcal_dist.evaluation.estimate import balanced_logits
from rcal_dist.job.held_out import most_images
from rcal_dist.job.job import Job
from rcal_dist.method import metrics
from rcal_dist.method.estimate.evident_noise import evident_noise
from rcal_dist.method.estimate.imputation import Observed, Witness, examine, impute
from rcal_dist.method.estimate.interval import balanced_accuracy
from rcal_dist.method.groups.links import COPY, PAIR, SAME_THING
from rcal_dist.models.classifier import Head
from rcal_dist.storage.predictions_file import Predictions
from rcal_dist.storage.rows import take_rows

BLOCK_ROWS = 1024


class Leak(NamedTuple):
    """Each is [N], for the test images."""

    copy: NDArray[np.bool_]  # Of a training image.
    shared: NDArray[np.bool_]  # In the group of one. Copies are too.


def score(
    job: Job, head: Head, test: Dataset, features: NDArray[np.floating], leak: Leak
) -> tuple[dict[str, Any], Predictions]:
    classes, train_counts, ids = job.train.classes, job.train.class_counts, test.labelled
    labels = torch.from_numpy(labels_by_name(test, classes))

    totals, predicted = np.zeros((3, len(classes)), np.int64), []
    for rows in np.array_split(ids, len(ids) // BLOCK_ROWS + 1):
        logits = head(take_rows(features, rows)).detach()
        totals += metrics.tally(logits, labels[rows]).numpy()
        predicted.append(logits.argmax(1).numpy())
    some = np.sort(np.random.default_rng(0).permutation(ids)[: most_images(len(job.train.classes))])
    sample = take_rows(features, some)
    noise, noise_caveats = _label_noise(job, sample, head(sample).detach(), labels[some])
    predictions = Predictions(
        classes, test.column("hash")[ids], np.concatenate(predicted), labels[ids, None].numpy(), totals[0]
    )
    groups = metrics.group_of(train_counts)
    per_class = {
        classes[label]: {
            "group": groups[label],
            "train_samples": int(train_counts[label]),
            "test_samples": tested,
            "top1": 100 * hits / tested if tested else None,
        }
        for label, (tested, hits, _) in enumerate(totals.T.tolist())
    }
    _, low, high = balanced_accuracy(predictions.predicted, predictions.draws, predictions.counts).percent()
    unseen, leak_caveats = _without_leak(predictions, Leak(*(each[ids] for each in leak)))
    return metrics.scores(totals, train_counts) | {
        "num_samples": int(totals[0].sum()),
        "low": low,
        "high": high,
        "label_noise": noise,
        "num_leaked": int(leak.shared[ids].sum()),
        "balanced_top1_without_leaked": unseen,
        "caveats": leak_caveats + caveats(job.train, test) + noise_caveats,
        "per_class": per_class,
    }, predictions


def caveats(train: Dataset, test: Dataset) -> list[str]:
    found = []
    if np.count_nonzero(train.class_counts) == 1:
        found.append(ONE_CLASS)
    elif np.count_nonzero(test.class_counts) == 1:
        found.append("The test set has only one class.")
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


def _without_leak(found: Predictions, leak: Leak) -> tuple[float | None, list[str]]:
    """The score on the other images, with a caveat unless chance alone would join that many."""
    rest, score = found.draws[~leak.shared], None
    if len(rest):
        counts = np.bincount(rest[:, 0], minlength=len(found.classes))
        score = balanced_accuracy(found.predicted[~leak.shared], rest, counts).percent()[0]
    few_shared = leak.shared.sum() <= (2 * SAME_THING.chance + PAIR.chance) * len(leak.shared) + 2
    if few_shared and leak.copy.mean() <= 10 * COPY.chance:
        return score, []
    caveat = (
        f"{leak.shared.sum():,} of the {len(leak.shared):,} test images are also in the training set, as "
        "copies, as other shots of the same thing, or as close look-alikes."
    )
    return score, [caveat if score is None else f"{caveat} Without them, balanced top-1 is {score:.1f}."]


def _label_noise(job: Job, features: Tensor, logits: Tensor, labels: Tensor) -> tuple[float, list[str]]:
    """The share of a test set's labels that seem wrong, with a caveat. 0 unless it is evident."""
    exact, predicted = torch.zeros(len(labels), dtype=torch.bool), logits.argmax(1)
    rows = Observed(features, balanced_logits(job, logits), labels, exact, torch.arange(len(labels)))
    if not (noise := evident_noise(audited := examine(rows), predicted)):
        return 0.0, []
    caveat = f"About {noise:.0%} of the test labels seem wrong."
    found = impute(rows, predicted, [Witness.of(audited)])
    counts = labels.bincount(minlength=logits.shape[1]).numpy()
    scores = balanced_accuracy(predicted.numpy(), found.draws.numpy(), counts, found.systematic_error.numpy())
    value, low, high = scores.percent()
    return noise, [
        f"{caveat} On right ones, balanced top-1 would be about {value:.0f} "
        f"(90% interval {low:.0f} to {high:.0f})."
    ]
