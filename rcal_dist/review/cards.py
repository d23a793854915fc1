"""An image as the page shows it."""

from typing import Any

import numpy as np

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.decisions.verdicts import DROPPED, UNDECIDED, Ids, Verdicts
from rcal_dist.review.listing import Listing
from rcal_dist.review.priority import DOUBTFUL
from rcal_dist.storage.quality_file import KINDS


def states(verdicts: Verdicts, ids: Ids) -> list[dict[str, Any]]:
    """The part of each card that decisions change."""
    decided = verdicts.decided[ids]
    conditions = {
        "drop": decided == DROPPED,
        "keep": decided == verdicts.given[ids],
        "relabel": decided != UNDECIDED,
        "copy": verdicts.spare[ids],
        "verified": verdicts.source.column("verified")[ids],
    }
    words = np.select(list(conditions.values()), list(conditions), "").tolist()
    return [
        {"id": image, "verdict": word or None, "decided": label if label >= 0 else None, "action": action}
        for image, word, label, action in zip(
            ids.tolist(), words, decided.tolist(), verdicts.action[ids].tolist(), strict=True
        )
    ]


def cards(listing: Listing, ids: Ids) -> list[dict[str, Any]]:
    return [state | _card(listing, state["id"]) for state in states(listing.verdicts, ids)]


def _card(listing: Listing, image: int) -> dict[str, Any]:
    label, other = int(listing.labels[image]), int(listing.suggested[image])
    found = {name: column[image].item() for name, column in listing.found.items()}
    suggests, kind = other != UNKNOWN, found["quality"]
    return {
        "key": listing.verdicts.keys[image].as_py(),
        "label": label,
        "suggested": other if suggests else None,
        "reason": _reason(found, label, suggests, listing.verdicts.classes, _looks_like(listing, image)),
        "flagged": bool(listing.flagged[image]),
        "group": int(listing.group[image]),
        "thing": found["group"],
        "quality": f"{KINDS[kind]}, {found['width']} × {found['height']}" if kind else "",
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
