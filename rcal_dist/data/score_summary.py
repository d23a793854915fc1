"""The scores in sentences, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

WIDEST_FOR_A_NUMBER = 15  # Points.
LEAST_IMBALANCE = 1.5
FEW_GROUPS, CLEAR_GAIN, NAMED = 10, 5, 6


def is_range(estimate: Mapping[str, Any]) -> bool:
    """Whether the interval is so wide that its middle would mislead."""
    return bool(estimate["high"] - estimate["low"] > WIDEST_FOR_A_NUMBER)


def sizes_differ(scores: Mapping[str, Any]) -> bool:
    """If not, "many", "medium" and "few" are arbitrary, and say nothing of size."""
    sizes = [row["train_samples"] for row in scores["per_class"].values() if row["train_samples"]]
    return bool(sizes and max(sizes) >= LEAST_IMBALANCE * min(sizes))


def estimate_in_words(estimate: Mapping[str, Any]) -> str:
    if is_range(estimate):
        return "Estimated balanced top-1: between {low:.0f} and {high:.0f} (90% interval)".format(**estimate)
    return "Estimated balanced top-1: {balanced_top1:.1f} (90% interval {low:.1f} to {high:.1f})".format(
        **estimate
    )


def data_needs(scores: Mapping[str, Any], audit: Mapping[str, Any]) -> Iterator[str]:
    """Which classes need more data, and which need other data. `audit` is its summary."""
    sick = {*audit.get("mostly_wrong", {}), *(name for pair in audit.get("overlapping", []) for name in pair)}
    rows = {
        name: row
        for name, row in scores.get("estimate", {}).get("per_class", {}).items()
        if row.get("num_groups") and name not in sick  # More of the same would not help these.
    }
    repetitive = {
        name: f"{row['train_samples']:,} images of {row['num_groups']}"
        for name, row in sorted(rows.items(), key=lambda item: item[1]["num_groups"])
        if row["num_groups"] < min(FEW_GROUPS, row["train_samples"] / 2)
    }
    rising = {
        name: f"+{row['gain_if_doubled']:.0f}"
        for name, row in sorted(rows.items(), key=lambda item: -item[1]["gain_if_doubled"])
        if row["gain_if_doubled"] >= CLEAR_GAIN and name not in repetitive
    }
    for found, sentence in [
        (repetitive, "These classes show few distinct things, and need other ones, not more shots: {}."),
        (rising, "These classes need more images. Twice as many would add about this many points: {}."),
    ]:
        if found:
            listed = ", ".join(f"{name!r} ({why})" for name, why in list(found.items())[:NAMED])
            yield sentence.format(
                listed + (f" and {len(found) - NAMED:,} more" if len(found) > NAMED else "")
            )
