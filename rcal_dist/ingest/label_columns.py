"""What a table's other columns say about each image: its label, its split, and what is known to be true."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rcal_dist.data.exports import SEVERAL
from rcal_dist.data.tables import Table
from rcal_dist.errors import OptionError, UserError, some_of
from rcal_dist.ingest import splits
from rcal_dist.ingest.description import Description, Options
from rcal_dist.ingest.listing import UNLABELLED, Bundled, LazyImage, Listing, Sample

USUAL_HEADINGS = (
    "label", "labels", "class", "class_name", "classname", "category", "target", "species", "breed", "y",
    "choice",
)  # fmt: skip
SPLIT_HEADINGS = {"split", "splits", "data_split", "dataset_split"}
ROW_NUMBERS = {"", "id", "idx", "index", "unnamed: 0"}


def describe_columns(found: Description, table: Table, options: Options) -> Description:
    """Add the columns of the labels, the truth, the groups and the splits. `found` has that of the images."""
    named = options.label_column, options.truth_column, options.group_column
    label, truth, group, verified = (
        table.header[table.place(name)] if name else None
        for name in (*named, "verified" if table.has("verified") else None)
    )
    found = replace(
        found, label_column=label, truth_column=truth, group_column=group, verified_column=verified
    )
    taken = {found.path_column, label, truth, group, verified}
    found = _with_splits(found, table, taken)
    return found if label else _with_labels(found, table, {*taken, found.split_column, *found.split_flags})


def read_splits(table: Table, description: Description) -> list[str]:
    """Each row's split, or nothing if no column gives it."""
    if description.split_column is not None:
        return table.cells(table.place(description.split_column))
    members = {splits.kind_of(heading) or "": table.flags(heading) for heading in description.split_flags}
    otherwise = "test" if "train" in members else "train"
    return [next(itertools.compress(members, row), otherwise) for row in zip(*members.values(), strict=True)]


def read_labels(table: Table, description: Description) -> Sequence[str | None]:
    """Empty for a row without a label, and None for one with several."""
    if description.label_column is not None:
        cells = table.cells(table.place(description.label_column))
        # The second is how Label Studio writes several in a CSV file.
        return [None if cell.startswith((SEVERAL, '{"choices":')) else cell for cell in cells]
    if not (headings := description.one_hot_columns):
        return [""] * len(table)
    marked = np.stack([table.answers(table.place(heading))[0] for heading in headings])
    names = ["" if heading.casefold() in UNLABELLED else heading for heading in headings]
    return [
        names[first] if count == 1 else None if count else ""
        for first, count in zip(marked.argmax(0), marked.sum(0), strict=True)
    ]


def read_rows(
    table: Table,
    description: Description,
    images: Sequence[tuple[str, LazyImage | Bundled]],
    labels: Sequence[str | None],
    split_of: Sequence[str],
) -> Listing:
    """The samples of the chosen splits. `images` holds each row's key and image."""
    truths, groups = (
        table.cells(table.place(heading)) if heading else [""] * len(table)
        for heading in (description.truth_column, description.group_column)
    )
    verified = table.flags(heading) if (heading := description.verified_column) else [False] * len(table)
    rows = zip(images, labels, truths, verified, groups, strict=True)
    chosen = splits.among(split_of, description.split) if split_of else itertools.repeat(True)
    samples, skipped = [], []
    for (key, image), label, truth, is_verified, group in itertools.compress(rows, chosen):
        if label is None:
            skipped.append((key, "several labels"))
        else:
            samples.append(Sample(key, image, label, truth, is_verified, group))
    return Listing(samples, skipped=skipped)


def _with_splits(found: Description, table: Table, taken: Collection[str | None]) -> Description:
    flags = []
    for place, heading in enumerate(table.header):
        if (
            heading in taken
            or heading.casefold() in USUAL_HEADINGS
            or not (cells := table.distinct(place, 50))
        ):
            continue
        kinds, words = set(map(splits.kind_of, cells)), {cell.casefold() for cell in cells}
        named = len(cells) < 10 and (splits.are_splits(cells) or (None not in kinds and len(kinds) > 1))
        if heading.casefold() in SPLIT_HEADINGS or named or words <= splits.KINDS.keys():
            return replace(found, split_column=heading)
        if splits.kind_of(heading) and (heading.casefold().startswith("is") or words <= {"true", "false"}):
            flags.append(heading)
    return replace(found, split_flags=tuple(flags))


def _with_labels(found: Description, table: Table, taken: Collection[str | None]) -> Description:
    """A table may have no column to spare for labels."""
    if table.has("label"):
        return replace(found, label_column=table.header[table.place("label")])
    spare = {
        place: name
        for place, name in enumerate(table.header)
        if name not in taken and name.casefold() not in ROW_NUMBERS
    }
    if len(usual := [name for name in spare.values() if name.casefold() in USUAL_HEADINGS]) == 1:
        return replace(found, label_column=usual[0])
    if one_hot := _one_hot_columns(table, spare):
        return replace(found, one_hot_columns=one_hot)
    if len(spare) > 1 or any(len(table.distinct(place)) > max(len(table) // 2, 10) for place in spare):
        problem = f"{table.name} has no column 'label'. The labels could be in {some_of(spare.values())}."
        raise OptionError(problem, "Choose with {}.", "label_column")
    return replace(found, label_column=next(iter(spare.values()), None))


def _one_hot_columns(table: Table, spare: Collection[int]) -> tuple[str, ...]:
    """Columns of 0 and 1 that are named after the classes, as Roboflow writes them."""
    ones, strays = {}, []
    for place in spare:
        yes, others = table.answers(place)
        if len(others) < table.count_filled(place) / 2:
            ones[place] = yes
            strays += [(table.header[place], cell) for cell in others[:1].to_pylist()]
    if len(ones) < 2 or np.mean(np.sum(list(ones.values()), axis=0) == 1) < 0.5:
        return ()
    for heading, cell in strays:
        raise UserError(f"{table.name}: the one-hot column {heading!r} holds {cell!r}, where 0 or 1 belongs.")
    return tuple(table.header[place] for place in ones)
