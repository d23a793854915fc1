"""How far the review has come, what is left, and what the random check shows."""

from typing import Any

import numpy as np

from rcal_dist.ingest.decided import DROPPED, UNDECIDED
from rcal_dist.method.estimate.interval import RandomSample, balanced_accuracy, verified_sample
from rcal_dist.method.estimate.sample_order import SampleOrder
from rcal_dist.review.review_data import ReviewData
from rcal_dist.review.state import Ids, State

PRIOR_ERRORS, RECENT = 20.0, 50
MOST_CANDIDATES = 50_000


def progress(review: ReviewData, state: State) -> dict[str, Any]:
    """Errors left: the sum of the open images' scores, scaled down if decisions found fewer than expected."""
    labels, score = review.dataset.labels, review.findings["score"]
    ids = np.flatnonzero(state.decided != UNDECIDED)
    dropped = state.decided[ids] == DROPPED
    changed = dropped | (state.decided[ids] != labels[ids])
    # After retraining, the audit's score of a decided image is 0, and says nothing about the audit.
    scored = score[ids] > 0
    scale = (changed[scored].sum() + PRIOR_ERRORS) / (score[ids].sum() + PRIOR_ERRORS)
    left = state.open & (labels >= 0)
    recent = changed[np.argsort(state.action[ids], kind="stable")[-RECENT:]]
    return {
        "keep": int((~changed).sum()),
        "relabel": int((changed & ~dropped).sum()),
        "drop": int(dropped.sum()),
        "left": round(float(score @ left.astype(np.float32)) * min(float(scale), 1)),
        "recent": [int(recent.sum()), len(recent)],
        "undo": state.store.last_action(),
    }


class RandomCheck:
    """A random sample of the images that the run's estimate scored, or else of the labelled images."""

    def __init__(self, review: ReviewData, state: State) -> None:
        self.review, self.state, self.predictions = review, state, review.predictions
        dataset = review.dataset
        if self.predictions:
            ids, places = state.ids_of(self.predictions.hashes)
            self.ids = ids[np.unique(places, return_index=True)[1]]
        else:
            self.ids = dataset.labelled[
                dataset.column("hash")[dataset.labelled] <= _hash_limit(len(dataset.labelled))
            ]
        self.sample_order = SampleOrder(
            dataset.column("hash")[self.ids], dataset.labels[self.ids], dataset.class_counts
        )
        self.order = self.ids[self.sample_order.keys.argsort()]

    def next(self, count: int) -> Ids:
        return self.order[self.state.open[self.order]][:count]

    def result(self) -> dict[str, Any]:
        dataset, decided, found = self.review.dataset, self.state.decided[self.ids], self.predictions
        labels = dataset.labels[self.ids]
        truth = np.where((decided == UNDECIDED) & dataset.column("verified")[self.ids], labels, decided)
        sample = self.sample_order.sample(
            self.state.sampled[self.ids], truth, found.draws if found else labels[:, None]
        )
        result: dict[str, Any] = {
            "checked": int(sample.chosen.sum()),
            "wrong": _share(truth != labels, sample),
        }
        if found:
            given = verified_sample(found.verified, found.blind_draws)
            result["before"] = balanced_accuracy(*found.scored, found.verified, given).percent()
            result["estimate"] = balanced_accuracy(*found.scored, truth, [*given, sample]).percent()
        return result


def _hash_limit(count: int) -> np.uint64:
    """About MOST_CANDIDATES of `count` hashes lie below it."""
    return np.uint64(min(2**64 * MOST_CANDIDATES // max(count, 1), 2**64 - 1))


def _share(flags: np.ndarray, sample: RandomSample) -> list[float] | None:
    """In percent, with Wilson's 90% interval at the sample's effective size."""
    if not len(weights := 1 / sample.chance[sample.chosen]):
        return None
    from scipy import stats  # Slow to import, and the first page does not need it.

    share = np.average(flags[sample.chosen], weights=weights)
    count = round(weights.sum() ** 2 / (weights @ weights))
    interval = stats.binomtest(round(share * count), count).proportion_ci(0.9, method="wilson")
    return [100 * float(value) for value in (share, *interval)]
