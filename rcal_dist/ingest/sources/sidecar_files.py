"""Images whose labels are in files of the same name beside them, as img2dataset writes by default."""

import json
import posixpath
from dataclasses import replace
from pathlib import Path

from rcal_dist.data.exports import Record, flat_record
from rcal_dist.data.tables import Table, from_records
from rcal_dist.data.text_rows import read_text
from rcal_dist.errors import OptionError, UserError
from rcal_dist.ingest import splits
from rcal_dist.ingest.description import Description, Options, once
from rcal_dist.ingest.label_columns import describe_columns, read_labels, read_rows, read_splits
from rcal_dist.ingest.listing import Listing
from rcal_dist.ingest.sources import class_folders
from rcal_dist.ingest.walk import Tree, walk

SUFFIXES = "json", "txt", "cls"
PATH = "path of the image"  # No field's name.


def describe(path: Path, options: Options) -> Description | None:
    """Class folders win, unless a label's field is named."""
    if not path.is_dir() or options.class_depth:
        return None
    tree = once(walk, path)
    if 2 * sum(bool(_sidecars(tree, key)) for key in tree.images) <= len(tree.images):
        return None
    asked = options.label_column or is_download(tree)
    if not asked and class_folders.describe_several(path, Options(options.split)):
        return None
    table = once(_table, path)
    try:
        found = describe_columns(Description(str(path), "sidecar files", path_column=PATH), table, options)
    except OptionError:
        if asked:
            raise
        return None  # They may be captions.
    found = replace(found, path_column=None)
    if depth := splits.split_depth(tree.images, options.split):
        found = replace(found, split_depth=depth, split_column=None, split_flags=())
    split_of = _splits(found, table)
    return splits.chosen(found, split_of, options.split, "image") if split_of else found


def read(description: Description) -> Listing:
    tree, table = once(walk, Path(description.source)), once(_table, Path(description.source))
    listing = read_rows(
        table,
        description,
        list(tree.images.items()),
        read_labels(table, description),
        _splits(description, table),
    )
    used = {name for key in tree.images for name in _sidecars(tree, key).values()}
    return listing._replace(
        skipped=[*listing.skipped, *(pair for pair in tree.others.items() if pair[0] not in used)]
    )


def is_download(tree: Tree) -> bool:
    """img2dataset numbers its folders, and starts each image's number with its folder's."""
    places = ((key, *posixpath.split(key)) for key in tree.images)
    return bool(tree.images) and all(
        (shard := posixpath.basename(folder)).isdecimal()
        and len(shard) >= 5
        and name.startswith(shard)
        and "json" in _sidecars(tree, key)
        for key, folder, name in places
    )


def _splits(description: Description, table: Table) -> list[str]:
    if depth := description.split_depth:
        return [splits.folder_at(key, depth) for key in table.cells(table.place(PATH))]
    return read_splits(table, description)


def _sidecars(tree: Tree, key: str) -> dict[str, str]:
    """By their suffix: `a.json` or `a.jpg.json`."""
    names = (
        (suffix, f"{stem}.{suffix}") for stem in (posixpath.splitext(key)[0], key) for suffix in SUFFIXES
    )
    return {suffix: name for suffix, name in names if name in tree.others}


def _table(folder: Path) -> Table:
    """A row for each image, with its JSON's fields, and the columns `txt` and `cls`."""
    tree = once(walk, folder)
    return from_records(
        str(folder), [_fields(folder, _sidecars(tree, key)) | {PATH: key} for key in tree.images]
    )


def _fields(folder: Path, sidecars: dict[str, str]) -> Record:
    fields: Record = {suffix: read_text(folder / name) for suffix, name in sidecars.items()}
    try:
        return flat_record({**json.loads(fields.pop("json", "{}"))}) | fields
    except (ValueError, TypeError, RecursionError):
        raise UserError(
            f"{folder / sidecars['json']} does not hold one JSON object. Mend it, or delete it."
        ) from None
