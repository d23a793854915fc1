"""What `pack` and `index` say about the dataset that they made."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from rcal_dist.data.dataset import Dataset
from rcal_dist.errors import some_of

CLASSES_SHOWN, REASONS_SHOWN, ITEMS_SHOWN = 8, 6, 3


def recap(dataset: Dataset) -> list[str]:
    counts, skipped = dataset.class_counts, dataset.skipped()
    facts = [fact for fact in _facts(dataset.manifest.get("sources", [])) if fact[0] != "warning"]
    order = np.argsort(-counts, kind="stable")
    classes = [f"{dataset.classes[label]} ({counts[label]:,})" for label in order]
    if len(classes) > CLASSES_SHOWN:
        classes[CLASSES_SHOWN // 2 : -CLASSES_SHOWN // 2] = ["…"]
    facts.append(("classes", ", ".join(classes)))
    if unlabelled := len(dataset) - counts.sum():
        facts.append(("no label", f"{unlabelled:,} images, which count in no class"))
    reasons = [reason.partition(":")[0] for reason in skipped["reason"].to_pylist()]
    for reason, count in Counter(reasons).most_common(REASONS_SHOWN):
        facts.append(("skipped", f"{count:,} × {reason}, such as {skipped['key'][reasons.index(reason)]}"))
    width = max(len(name) for name, _ in facts)
    return [
        f"{dataset.folder}: {len(dataset):,} images in {len(counts):,} classes, {len(skipped):,} skipped",
        *(
            f"  {name:<{width}}  {text if text.isprintable() and text.strip() else repr(text)}"
            for name, text in facts
        ),
    ]


def warnings_about(dataset: Dataset) -> list[str]:
    found = [text for name, text in _facts(dataset.manifest.get("sources", [])) if name == "warning"]
    counts = dataset.class_counts
    empty = [name for name, count in zip(dataset.classes, counts, strict=True) if not count]
    if empty and counts.any():
        found.append(f"These classes have no usable image with a label: {some_of(empty)}.")
    if np.count_nonzero(counts) == 1:
        found.append(
            f"All labels are {dataset.classes[counts.argmax()]!r}. Are those the labels that you meant?"
        )
    return found


def _facts(descriptions: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for description in descriptions:
        for name, value in description.items():
            if name != "tables":
                yield name.replace("_", " "), _in_words(value)
        yield from _facts(description.get("tables", []))


def _in_words(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value) if len(value) <= ITEMS_SHOWN else some_of(value, ITEMS_SHOWN)
    return str(value)
