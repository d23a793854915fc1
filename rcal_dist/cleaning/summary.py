"""What `rcal clean` says when it is done."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from rcal_dist.cleaning.names import folder_names
from rcal_dist.cleaning.selection import Selection
from rcal_dist.errors import some_of
from rcal_dist.review.review_data import ReviewData
from rcal_dist.review.source_files import source_folders, source_paths
from rcal_dist.storage import layout


def summary(out: Path, chosen: Selection, split: NDArray[np.int8], splits: list[str], skipped: int) -> str:
    sizes, counts = (
        np.bincount(split[split >= 0]),
        np.bincount(chosen.outcome, minlength=len(chosen.outcomes)),
    )
    head = f"{out}: {sizes.sum():,} images in {len(chosen.classes):,} classes"
    if len(splits) > 1:
        head += f" ({', '.join(f'{name} {size:,}' for name, size in zip(splits, sizes, strict=True))})"
    found = [
        *reversed([*zip(chosen.outcomes, counts, strict=True)]),
        (("skipped", "no usable image"), skipped),
    ]
    width = len(f"{len(split):,}")
    rows = [f"  {count:>{width},}  {': '.join(filter(None, outcome))}" for outcome, count in found if count]
    return "\n".join([head, *rows, f"{out / layout.CHANGES_FILE} has a row for each file."])


def warnings_about(
    review: ReviewData, chosen: Selection, split: NDArray[np.int8], splits: list[str], kind: str
) -> Iterator[str]:
    if chosen.emptied:
        yield f"These classes have no image left, and are not in the copy: {some_of(chosen.emptied)}."
    for number, name in list(enumerate(splits))[1:]:
        if len(absent := np.setdiff1d(np.arange(len(chosen.classes)), chosen.labels[split == number])):
            note = (
                " Their folders are empty, so ImageFolder needs allow_empty=True."
                if kind == "folders"
                else ""
            )
            small = some_of(chosen.classes[label] for label in absent)
            yield f"These classes have too few distinct images to spare any for {name}: {small}.{note}"
    folders = zip(chosen.classes, folder_names(chosen.classes), strict=True)
    if kind == "folders" and (other := [folder for name, folder in folders if name != folder]):
        yield f"Some class names cannot be those of folders, which are called {some_of(other)}."
    if _may_have_changed(review):
        yield (
            "Files of the source have changed since the run, and the copy has them as they were. "
            f"To take the changes in: {review.train_command}"
        )


def _may_have_changed(review: ReviewData) -> bool:
    """By the times of the source and of its images' folders, which is quick."""
    if not (events := review.folder / layout.EVENTS_FILE).exists():
        return False
    keys = review.dataset.table(["key"])["key"]
    inner = pc.unique(pc.replace_substring_regex(keys, "/?[^/]*$", "")).to_pylist()
    paths = [folder / name for folder in source_folders(review.dataset) for name in filter(None, inner)]
    paths += source_paths(review.dataset)
    return any(posixpath.exists(path) and path.stat().st_mtime > events.stat().st_mtime for path in paths)
