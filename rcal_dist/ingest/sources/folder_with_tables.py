"""A folder of images that are labelled by a table among them, or by one table for each split."""

import os
import posixpath
from dataclasses import replace
from pathlib import Path

from rcal_dist.data.decode import is_image_name
from rcal_dist.data.tables import EXPORTS, TABLE_SUFFIXES
from rcal_dist.errors import UserError, some_of
from rcal_dist.ingest import splits
from rcal_dist.ingest.description import Description, Options, once
from rcal_dist.ingest.file_column import Finder
from rcal_dist.ingest.listing import ImageFile, Listing
from rcal_dist.ingest.sources import class_folders, sidecar_files, table
from rcal_dist.ingest.walk import NOT_AN_IMAGE, walk

MOST_TABLES, DEEPEST_TABLE = 20, 2


def describe(path: Path, options: Options) -> Description | None:
    """Class folders win over a table that adds nothing to them, unless an option is about tables."""
    if not path.is_dir() or options.class_depth or sidecar_files.is_download(once(walk, path)):
        return None
    if not (tables := _find_tables(path, options)):
        return None
    by_folders = class_folders.describe_several(path, options) if options == Options(options.split) else None
    try:
        by_tables = _choose_tables(path, tables, options.split)
        if not by_folders or by_tables.split or _says_more(read(by_tables), class_folders.read(by_folders)):
            return by_tables
    except UserError as error:
        if not by_folders or isinstance(error, splits.SplitError):
            raise
    warning = f"The labels are the folders' names. To take them from {some_of(tables, 3)}, give that file."
    return replace(by_folders, warning=warning)


def read(description: Description) -> Listing:
    folder = Path(description.source)
    tree, samples, notes = once(walk, folder), [], dict[str, str]()
    skipped = dict(tree.others)
    for each in description.tables:
        listing = table.read(each)
        samples += [sample._replace(key=_key(sample.image, folder)) for sample in listing.samples]
        skipped |= listing.skipped
        notes |= listing.description
        del skipped[Path(each.source).relative_to(folder).as_posix()]
    # An image that no row names is listed, unless it lies in the folder of a split that was left out.
    named = {sample.key for sample in samples}
    used = {splits.kind_of_path(posixpath.dirname(key)) for key in named} | {None}
    for key in sorted(tree.images.keys() - named - skipped.keys()):
        if splits.kind_of_path(posixpath.dirname(key)) in used or not description.split:
            skipped[key] = "not among the table's chosen rows"
    return Listing(samples, skipped=list(skipped.items()), description=notes)


def _find_tables(path: Path, options: Options) -> dict[str, Description | UserError]:
    """By key, the tables that lead to images, and those that might but cannot be read."""
    tree = once(walk, path)
    stems = {posixpath.splitext(posixpath.basename(key))[0] for key in tree.images}  # Captions are named so.
    candidates = [
        key
        for key, reason in tree.others.items()
        if reason == NOT_AN_IMAGE and key.lower().endswith(TABLE_SUFFIXES) and key.count("/") <= DEEPEST_TABLE
        if Path(key).stem not in stems
        and not is_image_name(Path(key).stem)
        and "submission" not in key.lower()
    ]
    tables: dict[str, Description | UserError] = {}
    for key in sorted(candidates, key=lambda key: (key.count("/"), key))[:MOST_TABLES]:
        finder = Finder(options.root or (path / key).parent, options.root or path)
        own = options._replace(split=None) if splits.kind_of_path(key) else options
        try:
            tables[key] = table.describe_with(finder, path / key, own)
        except table.NoImages:
            pass
        except UserError as error:
            if not key.lower().endswith(".txt") or splits.kind_of_path(key):  # Others are mostly prose.
                tables[key] = error
    # A folder often holds some JSON beside its table, or the tool's export from which that was made.
    return {key: each for key, each in tables.items() if Path(key).suffix.lower() not in EXPORTS} or tables


def _choose_tables(path: Path, tables: dict[str, Description | UserError], split: str | None) -> Description:
    found, keys = Description(str(path), "folder with tables"), list(tables)
    if kinds := {key: kind for key in tables if (kind := splits.kind_of_path(key))}:
        found = splits.chosen(found, kinds.values(), split, "table")
        keys = [key for key, kind in kinds.items() if kind in found.split]
    if len(keys) > len({kinds.get(key) for key in keys}):
        raise UserError(f"{path} has several tables: {some_of(keys)}. Give one in place of the folder.")
    for key in keys:
        if isinstance(each := tables[key], UserError):
            raise each
        found = replace(found, tables=(*found.tables, each), split=found.split or each.split)
    return found


def _key(image: object, folder: Path) -> str:
    assert isinstance(image, ImageFile)
    return os.path.relpath(image.path, folder)


def _says_more(by_table: Listing, by_folders: Listing) -> bool:
    """Whether the table labels most images, and in other words than the folders do."""
    most = 2 * len(by_table.samples) >= len(by_folders.samples)
    return most and 2 * len(by_table.labels & by_folders.labels) < len(by_table.labels)
