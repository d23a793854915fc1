"""The random check: which image it shows next, and what its answers say."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.decisions.store import Shown
from rcal_dist.data.decisions.verdicts import UNDECIDED, Ids, Verdicts
from rcal_dist.evaluation.checked import checked_score, sample_order
from rcal_dist.method.estimate.sample_order import SampleOrder
from rcal_dist.review.review_data import ReviewData

MOST_CANDIDATES = 50_000


class RandomCheck:
    """A random sample of the images that the run's estimate scored, or else of the labelled images.

    It shows those too that were decided on other screens: perhaps nobody looked at them there.
    """

    def __init__(self, review: ReviewData, verdicts: Verdicts) -> None:
        self.verdicts, self.predictions = verdicts, review.predictions
        if self.predictions:
            self.ids = self._one_file_each(self.predictions.hashes)
        else:
            labelled = np.flatnonzero(verdicts.given >= 0)
            self.ids = labelled[verdicts.hashes[labelled] <= _hash_limit(len(labelled))]
        self.sample_order, self._begun = self._order_of(self.ids, verdicts.store.shown()), False
        self.order = self.ids[self.sample_order.keys.argsort()]
        # The score is that of the run's classes. It stands after a rename, but not after a merge.
        then, now = review.audited_classes, verdicts.class_map
        self.scores = list(map(then.number_of, now.source)) == list(map(now.number_of, now.source))
        self.scores &= len(then.classes) <= len(now.classes)

    def begin(self) -> None:
        """Within the transaction of each answer."""
        if not self._begun:
            self.verdicts.store.fix_rates(self.verdicts.hashes[self.ids], self.sample_order.rates)
            self._begun = True

    def next(self, count: int) -> Ids:
        hashes = self.verdicts.hashes
        ids = self.order[~np.isin(hashes[self.order], self.verdicts.store.shown().seen)]
        ids = ids[~self.verdicts.without_class[ids]]
        return ids[np.sort(np.unique(hashes[ids], return_index=True)[1])][:count]

    def result(self) -> dict[str, Any]:
        verdicts, shown = self.verdicts, self.verdicts.store.shown()
        if not len(self.ids):
            return {"checked": 0, "wrong": None}
        answered, sampled = self._one_file_each(shown.answered), self._one_file_each(shown.seen)
        answered = answered[verdicts.decided[answered] != UNDECIDED]
        # An image that was dropped is in no later run's estimate, but it was a wrong label.
        drawn = np.union1d(self.ids, sampled)
        chance = self._order_of(drawn, shown).chance(len(sampled))[drawn.searchsorted(answered)]
        result: dict[str, Any] = {
            "checked": len(answered),
            "wrong": _share(verdicts.decided[answered] != verdicts.given[answered], 1 / chance),
        }
        if self.scores and (found := self.predictions):
            ids = self._one_file_each(found.hashes)
            decided = verdicts.decided[ids]
            decided[decided >= len(found.classes)] = -1  # Of a class that the model does not have yet.
            came_verified = (decided == UNDECIDED) & verdicts.source.column("verified")[ids]
            given, truth = (np.where(came_verified, verdicts.given[ids], x) for x in (UNDECIDED, decided))
            before = checked_score(found, given, self.sample_order, Shown.nothing())
            now = checked_score(found, truth, self.sample_order, shown)
            result |= {"before": before.scores.percent(), "estimate": now.scores.percent()}
            result |= {"narrowest": now.narrowest, "needed": now.needed}
        return result

    def _one_file_each(self, hashes: NDArray[np.uint64]) -> Ids:
        """Of a picture's exact copies, the one that training uses."""
        verdicts = self.verdicts
        ids, places = verdicts.ids_of(hashes)
        decided = verdicts.decided[ids]
        order = np.lexsort((decided == UNDECIDED, (decided < 0) | verdicts.spare[ids], places))
        return ids[order][np.unique(places[order], return_index=True)[1]]

    def _order_of(self, ids: Ids, shown: Shown) -> SampleOrder:
        given = self.verdicts.given
        counts = np.bincount(given + 1, minlength=len(self.verdicts.classes) + 1)[1:]
        return sample_order(self.verdicts.hashes[ids], given[ids], counts, self.predictions, shown)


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
