"""The audit's `summary.json` in sentences, for the terminal and the report."""

from typing import Any

NAMED = 8


def counts_in_words(summary: dict[str, Any]) -> str:
    text = (
        "{num_samples:,} samples: {num_mislabelled:,} likely mislabelled, {num_outliers:,} fitting no class, "
        "{num_duplicates:,} duplicated"
    )
    if summary["num_unlabelled"]:
        text += ", {num_unlabelled:,} without a label"
    return text.format(**summary)


def looks_in_words(summary: dict[str, Any]) -> str | None:
    parts = [f"{n:,} {kind}" for kind in ("blank", "tiny", "blurry") if (n := summary.get(f"num_{kind}"))]
    if summary.get("num_groups", summary["num_samples"]) < summary["num_samples"]:
        parts.insert(0, f"They show about {summary['num_groups']:,} distinct things")
    return "; ".join(parts) + "." if parts else None


def names_in_words(summary: dict[str, Any]) -> str | None:
    """How much the class names helped, if the run read them and has labels to check them by."""
    if not (names := summary.get("names")):
        return None
    text = (
        "The class names alone agree with {agreement:.0%} of the labels, and count with a weight of "
        "{weight:.2f} out of 1."
    ).format(**names)
    if names["weight"] < 0.5:
        text += " To say what your classes mean, give `text.descriptions`."
    return text


def class_problems(summary: dict[str, Any]) -> list[str]:
    found = []
    if summary.get("weak_embeddings"):
        found.append(
            "The embeddings barely tell the classes apart, so the noise rate is rough, and mistakes between "
            "similar classes are missed. A stronger backbone would find more."
        )
    if wrong := [f"{name!r} ({rate:.0%})" for name, rate in summary.get("mostly_wrong", {}).items()]:
        found.append(f"Most images are wrong in {_listed(wrong)}. Review them, and collect better ones.")
    if pairs := [f"{one!r} with {other!r}" for one, other in summary.get("overlapping", [])]:
        found.append(
            f"Some classes overlap: {_listed(pairs)}. Merge them under Classes in the review page, or "
            "with data.class_map."
        )
    return found


def _listed(items: list[str]) -> str:
    rest = f" and {len(items) - NAMED:,} more in classes.csv" if len(items) > NAMED else ""
    return ", ".join(items[:NAMED]) + rest
