"""The estimate from stored predictions, with what a person has checked. The review page shows it too."""

import math
from typing import NamedTuple

import numpy as np

from rcal_dist.data.decisions import Shown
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
from rcal_dist.method.estimate.sample_order import SampleOrder
from rcal_dist.storage.predictions_file import Predictions

WORTH_CHECKING = 0.8  # Answers must be able to narrow the interval to this share of its width.


class Checked(NamedTuple):
    scores: Scores
    sampled: int  # Images that correct the others' score.
    narrowest: float  # The interval's width in points, if every image were checked.
    needed: int | None  # Answers in all that would take it halfway there. None: there is little to gain.


def checked_score(found: Predictions, truth: Ints, order: SampleOrder, shown: Shown) -> Checked:
    """An image that the check has shown and nobody could place is left out, as a test set would leave it."""
    answered, skipped = (np.isin(found.hashes, each) for each in shown)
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
