"""The random check: which image it shows next, and what its answers say."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.decisions import Shown
from rcal_dist.evaluation.checked import checked_score
from rcal_dist.ingest.decided import UNDECIDED
from rcal_dist.method.estimate.sample_order import SampleOrder
from rcal_dist.review.review_data import ReviewData
from rcal_dist.review.state import Ids, State

MOST_CANDIDATES = 50_000


class RandomCheck:
    """A random sample of the images that the run's estimate scored, or else of the labelled images.

    It shows those too that were decided on other screens: perhaps nobody looked at them there.
    """

    def __init__(self, review: ReviewData, state: State) -> None:
        self.state, self.dataset, self.predictions = state, review.dataset, review.predictions
        if self.predictions:
            ids, places = state.ids_of(self.predictions.hashes)
            self.ids = ids[np.unique(places, return_index=True)[1]]
        else:
            labelled = self.dataset.labelled
            self.ids = labelled[state.hashes[labelled] <= _hash_limit(len(labelled))]
        self.sample_order = self._order_of(self.ids)
        self.order = self.ids[self.sample_order.keys.argsort()]

    def next(self, count: int) -> Ids:
        ids = self.order[~np.isin(self.state.hashes[self.order], np.concatenate(self.state.store.shown()))]
        return ids[np.sort(np.unique(self.state.hashes[ids], return_index=True)[1])][:count]

    def result(self) -> dict[str, Any]:
        dataset, state, shown = self.dataset, self.state, self.state.store.shown()
        if not len(self.ids):
            return {"checked": 0, "wrong": None}
        answered, sampled = (state.ids_of(hashes)[0] for hashes in (shown.answered, np.concatenate(shown)))
        # An image that was dropped is in no later run's estimate, but it was a wrong label.
        drawn = np.union1d(self.ids, sampled)
        chance = self._order_of(drawn).chance(len(sampled))[drawn.searchsorted(answered)]
        result: dict[str, Any] = {
            "checked": len(np.unique(state.hashes[answered])),
            "wrong": _share(state.decided[answered] != dataset.labels[answered], 1 / chance),
        }
        if found := self.predictions:
            decided, none = state.decided[self.ids], Shown(*(each[:0] for each in shown))
            came_verified = (decided == UNDECIDED) & dataset.column("verified")[self.ids]
            given, truth = (
                np.where(came_verified, dataset.labels[self.ids], x) for x in (UNDECIDED, decided)
            )
            before = checked_score(found, given, self.sample_order, none)
            now = checked_score(found, truth, self.sample_order, shown)
            result |= {"before": before.scores.percent(), "estimate": now.scores.percent()}
            result |= {"narrowest": now.narrowest, "needed": now.needed}
        return result

    def _order_of(self, ids: Ids) -> SampleOrder:
        return SampleOrder(self.state.hashes[ids], self.dataset.labels[ids], self.dataset.class_counts)


def _hash_limit(count: int) -> np.uint64:
    """About MOST_CANDIDATES of `count` hashes lie below it."""
    return np.uint64(min(2**64 * MOST_CANDIDATES // max(count, 1), 2**64 - 1))


def _share(flags: NDArray[np.bool_], weights: NDArray[np.floating]) -> list[float] | None:
    """In percent, with Wilson's 90% interval at the sample's effective size."""
    if not len(weights):
        return None
    from scipy import stats  # Slow to import, and the first page does not need it.

    share = np.average(flags, weights=weights)
    count = round(weights.sum() ** 2 / (weights @ weights))
    interval = stats.binomtest(round(share * count), count).proportion_ci(0.9, method="wilson")
    return [100 * float(value) for value in (share, *interval)]
