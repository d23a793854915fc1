"""`rcal compare`: the settings that differ, the scores, and whether the scores differ by more than chance."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rcal_dist.config.load import defaults
from rcal_dist.console import table
from rcal_dist.errors import UserError
from rcal_dist.method.estimate.interval import UNCHECKED
from rcal_dist.method.estimate.paired import Side, paired_difference
from rcal_dist.storage import layout
from rcal_dist.storage.predictions_file import Predictions

LEVEL = 0.1
NOT_COMPARED = "out", "tracking.", "checkpoint.", "data.workers", "data.cache_"


class _Run:
    def __init__(self, folder: Path) -> None:
        if not (jobs := layout.past_settings(folder)):
            raise UserError(f"{folder} is not a run's folder.")
        self.name, self.settings = str(folder), defaults() | jobs[-1]
        self.scores = layout.read_json(folder / "evaluate" / layout.SCORES_FILE)
        self.estimated, self.score = "estimate" in self.scores, self.scores.get("estimate", self.scores)
        path = folder / "evaluate" / layout.PREDICTIONS_FILE
        self.predictions = Predictions.load(path) if path.exists() else None


def compare(folders: Sequence[Path]) -> Iterator[str]:
    if len(folders) < 2:
        raise UserError("Give at least two runs.")
    first, *others = runs = list(map(_Run, folders))
    keys = [key for key in first.settings if not key.startswith(NOT_COMPARED)]
    differing = [key for key in keys if any(run.settings.get(key) != first.settings[key] for run in others)]
    rows = [[key, *(_text(run.settings.get(key)) for run in runs)] for key in differing]
    if differing:
        rows.append([""])
    rows += [
        ["balanced top-1", *(_number("{balanced_top1:.1f}", run.score) for run in runs)],
        ["90% interval", *(_number("{low:.1f} to {high:.1f}", run.score) for run in runs)],
        [
            "from",
            *(
                "an estimate" if run.estimated else _number("{num_samples:,} test images", run.score)
                for run in runs
            ),
        ],
    ]
    yield table(["", *(run.name for run in runs)], rows, justify="left", gap=3)
    yield "" if differing else "\nThe settings are the same."
    yield from (f"{run.name} against {first.name}: {_verdict(first, run)}" for run in others)
    yield from (f"warning: {run.name}: {caveat}" for run in runs for caveat in run.scores.get("caveats", []))


def _verdict(first: _Run, second: _Run) -> str:
    if not (first.predictions and second.predictions):
        lacking = second if first.predictions else first
        return f"no test, as {lacking.name} has no predictions. Try `rcal evaluate {lacking.name}`."
    both = first.predictions, second.predictions
    shared, *places = np.intersect1d(both[0].hashes, both[1].hashes, return_indices=True)
    if first.estimated != second.estimated or not len(shared):
        return "no test, because they were scored on different images."
    names = {name: number for number, name in enumerate(dict.fromkeys(both[0].classes + both[1].classes))}
    sides = [_side(each, rows, names) for each, rows in zip(both, places, strict=True)]
    counts = np.minimum(
        *(np.bincount(side.draws.ravel() + 1, minlength=len(names) + 1)[1:] for side in sides)
    )
    if not counts.any():
        return "no test, because they have no class in common."
    value, margin, p = paired_difference(sides[0], sides[1], counts)
    verdict = (
        "no clear difference" if p > LEVEL else f"{'better' if value > 0 else 'worse'}, by more than chance"
    )
    return (
        f"{verdict}. {100 * value:+.1f} points (90% interval {100 * (value - margin):+.1f} to "
        f"{100 * (value + margin):+.1f}, p = {p:.2g}), paired on {len(shared):,} images."
    )


def _side(predictions: Predictions, rows: np.ndarray, names: dict[str, int]) -> Side:
    numbers, draws = np.array([*map(names.__getitem__, predictions.classes), -1]), predictions.draws[rows]
    if predictions.verified is not None:
        draws = np.where(
            predictions.verified[rows, None] == UNCHECKED, draws, predictions.verified[rows, None]
        )
    return Side(
        numbers[predictions.predicted[rows]],
        numbers[draws],
        predictions.noise,
        predictions.systematic_error[-1],
        float(np.mean(predictions.design.get("repeats", 1))),
    )


def _text(value: object) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _number(form: str, score: dict[str, Any]) -> str:
    try:
        return form.format(**score)
    except KeyError:
        return "-"
