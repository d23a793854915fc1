"""The score of a run that has no test set."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.evaluation import caveats
from rcal_dist.evaluation.checked import checked_score, sample_order
from rcal_dist.ingest.corrections import first_labels, shown_in_check
from rcal_dist.job.held_out import Ids
from rcal_dist.job.job import Job
from rcal_dist.job.results import stored_audit, stored_embeddings, stored_groups, stored_names
from rcal_dist.method.audit.space import Subset
from rcal_dist.method.estimate.imputation import NO_CLASS, Imputation, Observed, Witness, examine, impute
from rcal_dist.method.estimate.interval import UNCHECKED, Design, Floats, Ints, Recalls
from rcal_dist.method.estimate.randomness import looks_random
from rcal_dist.method.estimate.splits import GAIN_ERROR, Splits, count_sets, measure_splits, shortfall
from rcal_dist.method.estimate.unproven import design_effect, hollow_classes, outvoted
from rcal_dist.method.metrics import group_of
from rcal_dist.storage.predictions_file import Predictions
from rcal_dist.storage.rows import take_rows

GUESS_ERROR = 12**-0.5  # Of a recall that may be anything from 0 to 1.


class Scored(NamedTuple):
    """Logits for images that the model behind them did not train on."""

    ids: Ids
    logits: Tensor
    fold_share: float  # Of the training set that this model lacked. 0 if it is the saved model itself.


def estimate(job: Job, scored: Scored) -> tuple[dict[str, Any], Predictions | None]:
    """The contents of `metrics.json`."""
    train, config, ids, predicted = job.train, job.config, scored.ids, scored.logits.argmax(1)
    groups, size, labelled = stored_groups(job), len(train.classes), train.labelled
    labels = torch.from_numpy(train.labels[labelled]).long()
    things, clusters = (count_sets(torch.from_numpy(x[labelled]), labels, size).numpy() for x in groups[1:])
    guessed = clusters == 1  # No model can both learn such a class and be scored on it.
    if (guessed | (clusters == 0)).all():
        return {"caveats": [caveats.ONE_THING_A_CLASS]}, None

    rows = _observed(job, scored, groups.group)
    witnesses = _witnesses(job, rows, ids)
    # A name that is understood settles such a dispute.
    named = stored_audit(job).name_understood if rows.names else torch.zeros(size)
    winners = np.where(named > 0.5, -1, outvoted(rows.labels.numpy(), predicted.numpy(), size))
    disputed = (torch.from_numpy(winners)[rows.labels] == predicted).float()
    found = impute(rows, predicted, witnesses, config.seed, disputed)
    wrong, junk = ((column * ~rows.exact).numpy() for column in (witnesses[0].wrong, witnesses[0].junk))
    choices = scored.logits.topk(min(2, size)).indices[:, [0, -1]]
    hollow = hollow_classes(rows.labels.numpy(), wrong, junk, choices.numpy(), size)
    unscored = torch.from_numpy(np.append(guessed | hollow, False))
    found = found._replace(draws=found.draws.masked_fill(unscored[found.draws], NO_CLASS))
    own_clusters = torch.from_numpy(groups.cluster[ids])
    splits = measure_splits(rows.features, found.draws[:, 0], size, rows.groups, own_clusters)
    gain = splits.slope * shortfall(torch.from_numpy(clusters), scored.fold_share) * (scored.fold_share > 0)
    design = _design(
        job, predicted.numpy(), found, own_clusters.numpy(), splits, gain.numpy(), guessed, hollow
    )

    exact, stated = rows.exact.numpy(), config.estimate.verified_at_random
    at_random = bool(exact.any()) and (looks_random(scored.logits, exact) if stated is None else stated)
    predictions = Predictions(
        classes=train.classes,
        hashes=train.column("hash")[ids],
        predicted=predicted.numpy(),
        draws=found.draws.int().numpy(),
        counts=train.class_counts,
        systematic_error=found.systematic_error.numpy(),
        noise=found.noise,
        verified=np.where(exact, rows.labels, UNCHECKED),
        blind_draws=found.blind_draws.int().numpy() if at_random else None,
        design=design._asdict(),
    )
    result = _summarise(job, scored, predictions, things, splits)
    reasons = [
        *caveats.of_labels(train, rows.labels.numpy(), predictions.predicted, winners),
        *caveats.of_classes(train, rows.labels.numpy(), guessed, hollow),
        *caveats.of_width(result),
    ]
    if exact.any() and not at_random and stated is None:
        reasons.append(caveats.NOT_RANDOM)
    return {"estimate": result, "caveats": reasons}, predictions


def _observed(job: Job, scored: Scored, groups: Ints) -> Observed:
    train, ids = job.train, scored.ids
    # An image that was reviewed counts here with its first label, so that the noise stays as it was.
    first, exact = (column[ids] for column in first_labels(job.unreviewed, train))
    exact |= first == UNKNOWN
    names = stored_names(job)
    return Observed(
        take_rows(stored_embeddings(job, job.config.final_features), ids),
        balanced_logits(job, scored.logits),
        torch.from_numpy(np.where(exact, train.labels[ids], first)).long(),
        torch.from_numpy(exact),
        torch.from_numpy(groups[ids]),
        names and replace(names, images=Subset.of(names.images, torch.from_numpy(ids))),
    )


def _witnesses(job: Job, rows: Observed, ids: Ids) -> list[Witness]:
    config = job.config
    found = [
        _stored_witness(job, ids) if config.audits_labels else Witness.of(examine(rows, seed=config.seed))
    ]
    if not config.finetune.head_only:
        found.append(Witness.of(examine(rows, with_logits=True, seed=config.seed)))
    return found


def _stored_witness(job: Job, ids: Ids) -> Witness:
    """The latest audit. Only the first has judged the labels that a person has since corrected."""
    stages = "audit", job.config.last_audit
    first, latest = (Witness.of(stored_audit(job, stage)) for stage in stages)
    decided = torch.from_numpy(job.train.column("verified")[ids])
    return Witness(*(a[ids].where(decided, b[ids]) for a, b in zip(first, latest, strict=True)))


def _design(
    job: Job,
    predicted: Ints,
    found: Imputation,
    clusters: Ints,
    splits: Splits,
    gain: Floats,
    guessed: NDArray[np.bool_],
    hollow: NDArray[np.bool_],
) -> Design:
    true, counts = found.draws[:, 0].numpy(), job.train.class_counts
    known, with_mean = true >= 0, Recalls(predicted, true[:, None], counts).with_mean
    gain = gain * ~(guessed | hollow)
    # The guesses may all be off in one direction, so their errors add up.
    errors = GAIN_ERROR * with_mean(gain), GUESS_ERROR * with_mean(1.0 * (guessed | hollow))
    return Design(
        repeats=design_effect((true == predicted)[known], true[known], clusters[known], len(counts)),
        gain=gain,
        credit=1.0 - hollow,
        error=np.hypot(np.hypot(*errors), splits.grouping_error),
    )


def _summarise(
    job: Job, scored: Scored, predictions: Predictions, things: Floats, splits: Splits
) -> dict[str, Any]:
    train, unreviewed, ids = job.train, job.unreviewed, scored.ids
    truth = np.where(train.column("verified")[ids], train.labels[ids], UNCHECKED)
    labels, shown = first_labels(unreviewed, train)[0][ids], shown_in_check(train)
    order = sample_order(predictions.hashes, labels, unreviewed.class_counts, predictions, shown)
    checked = checked_score(predictions, truth, order, shown)
    method = f"{'cross-validation' if scored.fold_share else 'held-out images'}, corrected for wrong labels"
    if checked.sampled:
        method += f" and by {checked.sampled:,} verified images, taken as drawn at random"
    by_size = group_of(train.class_counts)
    gains = np.fmin(np.log(2) * splits.slope.numpy(), 1 - checked.scores.value[:-1])
    return {
        **dict(zip(("balanced_top1", "low", "high"), checked.scores.percent(), strict=True)),
        "method": method,
        "num_samples": len(ids),
        "label_noise": predictions.noise,
        "leak_avoided": 100 * splits.leak,
        "narrowest": checked.narrowest,
        "checks_needed": checked.needed,
        "per_class": {
            name: {"group": by_size[label], "train_samples": int(train.class_counts[label])}
            | dict(zip(("top1", "low", "high"), checked.scores.percent(label), strict=True))
            | {"num_groups": int(things[label]), "gain_if_doubled": 100 * float(gains[label])}
            for label, name in enumerate(train.classes)
        },
    }


def balanced_logits(job: Job, logits: Tensor) -> Tensor:
    """As if all classes were equally common."""
    if job.config.has_balanced_logits:
        return logits
    return logits - torch.from_numpy(job.train.class_counts + 0.5).log().float()
