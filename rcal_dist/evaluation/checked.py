"""The estimate from stored predictions, with what a person has checked. The review page shows it too."""

import math
from typing import NamedTuple

import numpy as np

from rcal_dist.data.decisions.store import Hashes, Shown
from rcal_dist.method.estimate.interval import (
    UNCHECKED,
    Z_90,
    Design,
    Ints,
    Recalls,
    Scores,
    balanced_accuracy,
    narrowest,
    verified_sample,
)
from rcal_dist.method.estimate.sample_order import SampleOrder, rates_by_influence, rates_by_label
from rcal_dist.storage.predictions_file import Predictions

WORTH_CHECKING = 0.8  # Answers must be able to narrow the interval to this share of its width.


class Checked(NamedTuple):
    scores: Scores
    sampled: int  # Images that correct the others' score.
    narrowest: float  # The interval's width in points, if every image were checked.
    needed: int | None  # Answers in all that would take it halfway there. None: there is little to gain.


def sample_order(
    hashes: Hashes, labels: Ints, counts: Ints, found: Predictions | None, shown: Shown
) -> SampleOrder:
    """Of these images, under their first labels. A check that has begun keeps the way in which it draws."""
    rates = rates_by_label(labels, counts)

    if found and (len(shown.candidates) or not len(shown.seen)):
        scored, rows = _among(hashes, found.hashes)
        influence = Recalls(found.predicted, found.draws, found.counts).influence(found.draws)
        rates[scored] = rates_by_influence(rates[scored], influence[rows])
    fixed, rows = _among(hashes, shown.candidates)
    rates[fixed] = shown.rates[rows]
    return SampleOrder(hashes, rates)


def checked_score(found: Predictions, truth: Ints, order: SampleOrder, shown: Shown) -> Checked:
    """An image that the check has shown and nobody could place is left out, as a test set would leave it."""
    answered, skipped = (np.isin(found.hashes, each) for each in (shown.answered, shown.skipped))
    truth, design = np.where(skipped, -1, truth), Design(**found.design)
    seen = skipped | (answered & (truth != UNCHECKED))
    samples = [*verified_sample(found.verified, found.blind_draws), order.sample(seen, found.draws)]
    scored = found.predicted, found.draws, found.counts
    scores = balanced_accuracy(*scored, found.systematic_error, design, truth, samples)
    width, least = float(scores.high[-1] - scores.low[-1]), narrowest(*scored, design)
    needed = None
    if least < WORTH_CHECKING * width:
        now, then = ((each**2 - least**2) / (2 * Z_90) ** 2 for each in (width, (width + least) / 2))
        more = order.checks_for(1 / (1 / then - 1 / now), Recalls(*scored).influence(found.draws).var(1))
        needed = min(50 * math.ceil((seen.sum() + more) / 50), len(truth))
    return Checked(
        scores, sum(int(sample.chosen.sum()) for sample in samples), 100 * min(least, width), needed
    )


def _among(hashes: Hashes, known: Hashes) -> tuple[Ints, Ints]:
    """The places of the hashes that are known, and where."""
    order, places = known.argsort(kind="stable"), np.flatnonzero(np.isin(hashes, known))
    return places, order[known[order].searchsorted(hashes[places])]
