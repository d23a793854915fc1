"""An image as the page shows it."""

from typing import Any

import numpy as np

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.ingest.decided import DROPPED, UNDECIDED
from rcal_dist.review.listing import Listing
from rcal_dist.review.priority import DOUBTFUL
from rcal_dist.review.state import Ids


def suggestions(listing: Listing, ids: Ids) -> Ids:
    """Another class that is worth naming for each image, or UNKNOWN."""
    found = {name: column[ids] for name, column in listing.found.items()}
    likely = found["alternative_probability"] > np.maximum(found["outlier_probability"], DOUBTFUL / 2)
    return np.where(likely, found["alternative_label"], UNKNOWN).astype(np.intp)


def card(listing: Listing, image: int) -> dict[str, Any]:
    state, label = listing.state, int(listing.labels[image])
    found = {name: column[image].item() for name, column in listing.found.items()}
    decided, other = int(state.decided[image]), int(suggestions(listing, np.array([image]))[0])
    suggests = other != UNKNOWN
    if decided == UNDECIDED:
        verdict = "verified" if state.dataset.column("verified")[image] else None
    else:
        verdict = "drop" if decided == DROPPED else "keep" if decided == label else "relabel"
    return {
        "id": image,
        "key": state.keys[image].as_py(),
        "label": label,
        "suggested": other if suggests else None,
        "reason": _reason(found, label, suggests, state.dataset.classes),
        "group": int(listing.group[image]),
        "verdict": verdict,
        "decided": decided if decided >= 0 else None,
        "action": int(state.action[image]),
    }


def _reason(found: dict[str, Any], label: int, suggests: bool, classes: list[str]) -> str:
    def chance(probability: float) -> str:
        return f"{min(probability, 0.99):.0%}"

    if suggests:
        return (
            f"Looks like {classes[found['alternative_label']]} ({chance(found['alternative_probability'])})"
        )
    if found["score"] > DOUBTFUL and found["outlier_probability"] > found["score"] / 2:
        return f"Looks like none of the classes ({chance(found['outlier_probability'])})"
    if found["score"] > DOUBTFUL:
        return f"Does not fit its label ({chance(found['score'])})"
    return "" if label == UNKNOWN or not found["score"] else "Fits its label"
