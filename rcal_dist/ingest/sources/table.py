"""A table that names image files and labels them."""

import itertools
import posixpath
from dataclasses import replace
from pathlib import Path

from rcal_dist.data.tables import Dialect, Table, find_dialect, read_as
from rcal_dist.errors import OptionError, some_of
from rcal_dist.ingest import file_column, label_columns, splits
from rcal_dist.ingest.description import Description, Options, once
from rcal_dist.ingest.file_column import Finder, find_file_column
from rcal_dist.ingest.label_columns import describe_columns, read_labels, read_rows, read_splits
from rcal_dist.ingest.listing import ImageFile, Listing
from rcal_dist.ingest.url_tables import refuse_urls
from rcal_dist.ingest.votes import one_sample_each, votes_in_words

HEADINGS = *file_column.USUAL_HEADINGS, *label_columns.USUAL_HEADINGS, "split", "verified"


class NoImages(OptionError):
    """No column of the table leads to images."""


def describe(path: Path, options: Options) -> Description:
    return describe_with(Finder(options.root or path.parent, options.root or path.parent), path, options)


def describe_with(finder: Finder, path: Path, options: Options) -> Description:
    named = filter(
        None, [options.path_column, options.label_column, options.truth_column, options.group_column]
    )
    dialect = find_dialect(path, [*HEADINGS, *named], options.sheet)
    table = once(read_as, path, dialect)
    if not (column := find_file_column(table, finder, options.path_column)):
        refuse_urls(path, table, options)
        problem = f"No column of {path} leads to images under {finder.root}."
        about = f"Its columns are: {some_of(table.header)}." if len(table) else "It has no rows."
        raise NoImages(f"{problem} {about}", "Give the images' folder with {}.", "root")
    place, by_name = column
    heading = table.header[place]
    if heading.casefold() not in HEADINGS and (finder.search if by_name else finder.exists)(heading):
        dialect = dialect._replace(header_line=None)  # The first row is data.
        table = once(read_as, path, dialect)
    found = Description(
        str(path),
        "table",
        **dialect._asdict(),
        root=str(finder.root if by_name else finder.base),
        path_column=table.header[place],
        search_by_name=by_name,
        prefer_split=splits.kind_of(path.name) or splits.kind_of(options.split or "train")
        if by_name
        else None,
    )
    found = describe_columns(found, table, options)
    names = _files(found, table)
    if found.label_column is None and not found.one_hot_columns:
        folders = set(map(_folder, names))
        found = replace(found, labels_from_folders=len(folders) > 1 and not splits.are_splits(folders))
    if split_of := read_splits(table, found):
        return splits.chosen(found, split_of, options.split, "row")
    return _with_split_folders(found, names, options.split)


def read(description: Description) -> Listing:
    dialect = Dialect(description.separator, description.sheet, description.header_line)
    table = once(read_as, Path(description.source), dialect)
    names, depth = _files(description, table), description.split_depth
    labels = list(map(_folder, names)) if description.labels_from_folders else read_labels(table, description)
    split_of = [splits.folder_at(name, depth) for name in names] if depth else read_splits(table, description)
    images = [(name, ImageFile(posixpath.join(str(description.root), name))) for name in names]
    listing = read_rows(table, description, images, labels, split_of)
    samples = one_sample_each(listing.samples)
    return listing._replace(samples=samples, description=votes_in_words(samples, len(listing.samples)))


def _files(description: Description, table: Table) -> list[str]:
    """Each row's path from the root. A name that leads to no image stays as it is."""
    cells = [cell.replace("\\", "/") for cell in table.cells(table.place(str(description.path_column)))]
    if not description.search_by_name:
        return cells
    root = Path(str(description.root))
    kinds = map(
        splits.kind_of, read_splits(table, description) or itertools.repeat(description.prefer_split or "")
    )
    return list(map(Finder(root, root).only, cells, read_labels(table, description), kinds))


def _folder(name: str) -> str:
    return posixpath.basename(posixpath.dirname(name))


def _with_split_folders(found: Description, names: list[str], wanted: str | None) -> Description:
    """Folders may be older than the table, so they decide only when asked to."""
    if not (depth := splits.split_depth(names)):
        return found
    folders = [splits.folder_at(name, depth) for name in names]
    if wanted and not splits.kind_of(Path(found.source).name):
        return splits.chosen(replace(found, split_depth=depth), folders, wanted, "row")
    warning = (
        f"The images of {found.source} lie in the folders {some_of(sorted(set(folders)))}, and all are "
        "being used. If those are splits, choose one with --split."
    )
    return replace(found, warning=warning)
