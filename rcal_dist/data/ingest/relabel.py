"""`rcal relabel`: a new dataset from an edited copy of the audit's table, sharing the old one's shards."""

from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist.console import say
from rcal_dist.data.classes import match_names, refuse_unlisted
from rcal_dist.data.dataset import UNKNOWN, Dataset
from rcal_dist.data.ingest.derive import write_subset
from rcal_dist.data.tables import as_typed, read_columns, read_flags
from rcal_dist.errors import UserError, some_of

DROPPED = -1
SPREADSHEET_ROWS = 2**20 - 1


def relabel(
    source: Dataset, table: Path, folder: Path, column: str, partial: bool, new_classes: list[str]
) -> Dataset:
    """An empty label drops an image. So does a missing row, unless the table is `partial`."""
    columns = read_columns(table, ["key", column], ["id", "verified"])
    if not partial and len(columns["key"]) == SPREADSHEET_ROWS < len(source):
        raise UserError(
            f"{table} ends at a spreadsheet's last row, and the rest of the images would be dropped. "
            "Add --partial to keep them."
        )
    ids = _find_rows(source, table, [as_typed(key) for key in columns["key"]], columns.get("id"))
    texts = [as_typed(text) for text in columns[column]]
    names = [*source.classes, *(name for name in dict.fromkeys(new_classes) if name not in source.classes)]
    numbers = match_names(texts, names)
    refuse_unlisted(texts, numbers, "Correct them, or name each new class with --new-class.")

    labels = source.labels.copy() if partial else np.full(len(source), DROPPED)
    labels[ids] = [numbers.get(text, DROPPED) for text in texts]
    verified = source.column("verified") & (labels == source.labels)
    if "verified" in columns:
        verified[ids] = read_flags(table, "verified", columns["verified"])
    kept = np.flatnonzero(labels != DROPPED)
    changed = np.count_nonzero(labels[kept] != source.labels[kept])
    if not len(kept):
        raise UserError(f"{table} leaves no image with a label.")
    if not changed and len(kept) == len(source) and (verified == source.column("verified")).all():
        raise UserError(
            f"The column {column!r} of {table} changes nothing. "
            "Edit it, or take the audit's word with --label-column suggested_label."
        )
    truth = source.column("truth")[kept]
    dataset = write_subset(source, folder, kept, labels[kept], truth, names, verified[kept])
    say(f"{changed:,} labels changed, {len(source) - len(kept):,} images dropped")
    return dataset


def _find_rows(source: Dataset, table: Path, keys: list[str], cells: list[str] | None) -> NDArray[np.int64]:
    """Each row's id. Keys need not be unique, so the id decides and the key confirms it."""
    if "" in keys:
        raise UserError(f"{table} has a row without a key, as a row of totals or units would be. Delete it.")
    known = [key.strip() for key in source.table(["key"])["key"].to_pylist()]
    if cells is None:
        repeats, places = Counter(known), {key: sample for sample, key in enumerate(known)}
        if ambiguous := [key for key in keys if repeats[key] > 1]:
            raise UserError(f"Several images have the key {ambiguous[0]!r}. Keep the column `id` in {table}.")
        ids = [places.get(key, UNKNOWN) for key in keys]
    else:
        ids = [int(cell) if cell.isdecimal() and int(cell) < len(known) else UNKNOWN for cell in cells]
    # A spreadsheet saves the key 007 as 7.
    foreign = [
        key
        for key, i in zip(keys, ids, strict=True)
        if i == UNKNOWN or key.lstrip("0") != known[i].lstrip("0")
    ]
    if foreign:
        raise UserError(
            f"Rows of {table} match no image of {source.folder}: {some_of(foreign, 3)}. "
            "Give the dataset that was audited, and leave `id` and `key` as they were."
        )
    if twice := [known[sample] for sample, count in Counter(ids).items() if count > 1]:
        raise UserError(f"{table} has several rows for {some_of(twice, 3)}. Keep one for each image.")
    return np.array(ids, np.int64)
