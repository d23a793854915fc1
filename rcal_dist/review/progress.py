"""How far the review has come, and what is left."""

from typing import Any

import numpy as np

from rcal_dist.ingest.decided import DROPPED, UNDECIDED
from rcal_dist.review.review_data import ReviewData
from rcal_dist.review.state import State

PRIOR_ERRORS, RECENT = 20.0, 50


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
