"""An image as the page shows it."""

from typing import Any

import numpy as np

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.ingest.decided import DROPPED, UNDECIDED
from rcal_dist.review.listing import Listing
from rcal_dist.review.priority import DOUBTFUL
from rcal_dist.review.state import Ids
from rcal_dist.storage.quality_file import KINDS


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
        "reason": _reason(found, label, suggests, state.dataset.classes, _looks_like(listing, image)),
        "group": int(listing.group[image]),
        "thing": found["group"],
        "quality": "{}, {} × {}".format(KINDS[kind], found["width"], found["height"])
        if (kind := found["quality"])
        else "",
        "verdict": verdict,
        "decided": decided if decided >= 0 else None,
        "action": int(state.action[image]),
    }


def _looks_like(listing: Listing, image: int) -> str | None:
    row = int(listing.review.rows[image])
    return listing.words.looks_like(row) if listing.words and row >= 0 else None


def _reason(found: dict[str, Any], label: int, suggests: bool, classes: list[str], phrase: str | None) -> str:
    def worded(likely: str, possible: str, probability: float) -> str:
        return f"{likely if probability > 0.5 else possible} ({min(probability, 0.99):.0%})"

    score, junk = found["score"], found["outlier_probability"]
    if suggests:
        name = classes[found["alternative_label"]]
        return worded(f"Looks like {name}", f"May be {name}", found["alternative_probability"])
    if score > DOUBTFUL and junk > score / 2:
        verdict = worded("Fits no class", "May fit no class", junk)
        return f"{verdict}. Looks like {phrase}" if phrase else verdict
    if score > DOUBTFUL:
        return worded("Fits its label badly", "May be mislabelled", score)
    return "Fits its label" if label != UNKNOWN and score else ""
