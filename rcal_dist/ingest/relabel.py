"""`rcal relabel`: a new dataset from an edited copy of the audit's table, sharing the old one's shards."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist import console
from rcal_dist.data.classes import match_names, normal_form, refuse_unlisted
from rcal_dist.data.csv_output import as_typed
from rcal_dist.data.dataset import UNKNOWN, Dataset
from rcal_dist.data.decisions.verdicts import DROPPED, UNDECIDED, spare_copies
from rcal_dist.data.tables import Table, read_table
from rcal_dist.errors import UserError, some_of
from rcal_dist.ingest.corrections import correct
from rcal_dist.ingest.round_trip import is_retyped, restore_labels

SPREADSHEET_ROWS = 2**20 - 1
CLASSES_SHOWN = 30


def relabel(
    source: Dataset,
    path: Path,
    folder: Path,
    column: str = "label",
    partial: bool = False,
    new_classes: Sequence[str] = (),
    may_empty: Sequence[str] = (),
    sheet: str | None = None,
) -> Dataset:
    """Emptying a label drops its image. So does a missing row, unless the table is `partial`."""
    table = read_table(path, ["key", column, "id", "verified"], sheet)
    if not partial and len(table) == SPREADSHEET_ROWS < len(source):
        raise UserError(
            f"{path} ends at a spreadsheet's last row, and the rest of the images would be dropped. "
            "Add --partial to keep them."
        )
    ids, old = _find_rows(source, table), source.labels
    texts = restore_labels(source, ids, list(map(as_typed, table.cells(table.place(column)))), may_empty)
    names = [*source.classes, *(name for name in dict.fromkeys(new_classes) if name not in source.classes)]
    numbers = match_names(texts, names)
    refuse_unlisted(texts, numbers, "Correct them, or name each new class with --new-class.")

    labels, kept = old.copy(), np.full(len(source), partial)
    labels[ids] = [numbers.get(text, UNKNOWN) for text in texts]
    kept[ids] = (labels[ids] != UNKNOWN) | (old[ids] == UNKNOWN)
    still_verified = source.column("verified") & (labels == old)
    verified = still_verified.copy()
    if table.has("verified"):
        verified[ids] = table.flags("verified")
    # A changed label is a person's decision, unless it is the audit's own suggestion.
    verified = (verified | ((labels != old) & (column.casefold() != "suggested_label"))) & (labels != UNKNOWN)
    if kept.all() and (labels == old).all() and (verified == source.column("verified")).all():
        raise UserError(
            f"The column {column!r} of {path} changes nothing. "
            "Edit it, or use the audit's suggestions with --label-column suggested_label."
        )
    decided = np.select([~kept, verified & ~still_verified], [DROPPED, labels], UNDECIDED).astype(np.int32)
    spare = spare_copies(source.column("hash"), decided, np.zeros(len(source)))
    kept &= ~spare
    changes = _changes_by_class(old, labels, kept, names)
    emptied = np.setdiff1d(old[old != UNKNOWN], labels[kept])
    if unasked := [names[label] for label in emptied if names[label] not in may_empty]:
        raise UserError(
            f"{path} would leave no image in {some_of(unasked)}. If you mean that, name each with "
            f"--empty-class. To merge classes for good, use data.class_map.\n{changes}"
        )
    dataset = correct(source, folder, decided, spare, names, (labels, verified))
    console.say(f"{(labels != old)[kept].sum():,} labels changed, {(~kept).sum():,} images dropped")
    console.say(changes)
    return dataset


def _changes_by_class(
    old: NDArray[np.int32], new: NDArray[np.int32], kept: NDArray[np.bool_], names: list[str]
) -> str:
    """A table of the classes that changed, with the largest changes for their size first."""
    moved = kept & (old != new)
    parts = old, new[moved], old[moved], old[~kept], new[kept]
    counts = np.stack([np.bincount(part[part != UNKNOWN], minlength=len(names)) for part in parts], axis=1)
    change = counts[:, 1:4].sum(1) / (counts[:, 0] + 1)
    changed = np.argsort(-change, kind="stable")[: np.count_nonzero(change)]
    rows = [[names[label], *(f"{count:,}" for count in counts[label])] for label in changed[:CLASSES_SHOWN]]
    if len(changed) > CLASSES_SHOWN:
        rows.append([f"… and {len(changed) - CLASSES_SHOWN:,} more"])
    return console.table(["class", "before", "moved in", "moved out", "dropped", "after"], rows)


def _find_rows(source: Dataset, table: Table) -> NDArray[np.int64]:
    """Each row's id. Keys need not be unique, so the id decides and the key confirms it."""
    keys = list(map(as_typed, table.cells(table.place("key"))))
    if "" in keys:
        raise UserError(
            f"{table.name} has a row without a key, as a row of totals or units would be. Delete it."
        )
    known = [key.strip() for key in source.table(["key"])["key"].to_pylist()]
    if (place := table.find("id")) is None:
        repeats, places = Counter(known), {key: sample for sample, key in enumerate(known)}
        if ambiguous := [key for key in keys if repeats[key] > 1]:
            raise UserError(
                f"Several images have the key {ambiguous[0]!r}. Keep the column `id` in {table.name}."
            )
        ids = [places.get(key, UNKNOWN) for key in keys]
    else:
        cells = map(normal_form, table.cells(place))
        ids = [int(cell) if cell.isdecimal() and int(cell) < len(known) else UNKNOWN for cell in cells]
    foreign = [
        key
        for key, i in zip(keys, ids, strict=True)
        if i == UNKNOWN or (key != known[i] and not is_retyped(known[i], key))
    ]
    if foreign:
        raise UserError(
            f"Rows of {table.name} match no image of {source.folder}: {some_of(foreign, 3)}. "
            "Give the dataset that was audited, and leave `id` and `key` as they were."
        )
    if twice := [known[sample] for sample, count in Counter(ids).items() if count > 1]:
        raise UserError(f"{table.name} has several rows for {some_of(twice, 3)}. Keep one for each image.")
    return np.array(ids, np.int64)
