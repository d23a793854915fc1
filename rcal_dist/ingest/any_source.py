"""A dataset from whatever `rcal pack` or `rcal index` takes, in a folder that is named after its contents."""

import glob
import itertools
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

from rcal_dist.data.classes import number_classes, read_classes
from rcal_dist.data.dataset import Dataset, is_dataset
from rcal_dist.data.decode import is_image_name
from rcal_dist.data.remote import without_query
from rcal_dist.errors import UserError
from rcal_dist.ingest import hub_files, shard_list, tars
from rcal_dist.ingest.index import index
from rcal_dist.ingest.listing import Listing
from rcal_dist.ingest.merge import merge_classes
from rcal_dist.ingest.pack import pack
from rcal_dist.ingest.sources import list_sources

ENTRIES_SEEN = 200


def make_dataset(
    sources: Sequence[str | Path],
    prefix: Path,
    label_column: str | None = None,
    path_column: str | None = None,
    split: str | None = None,
    classes: str | None = None,
    group_column: str | None = None,
) -> Dataset:
    """In `prefix`-FINGERPRINT. While the sources stay as they are, that is the same folder, made once.

    `classes` is a file of names, which come before those that the sources add.
    """
    listed = _read_classes(Path(classes)) if classes else []
    indexed = {
        source: index(
            str(source),
            prefix,
            label=label_column,
            group_column=group_column,
            split=split,
            name_by_origin=True,
            needs_labels=not listed,
        )
        for source in sources
        if is_shards(source)
    }
    if len(sources) == len(indexed) == 1 and not listed:
        return indexed[sources[0]]
    places = [indexed[source].folder if source in indexed else source for source in sources]
    options = {
        "label_column": label_column,
        "path_column": path_column,
        "group_column": group_column,
        "split": split,
    }
    listings = list_sources(places, **options if len(indexed) < len(sources) else {})
    return pack(listings, prefix, classes=_with_others(listed, listings), name_by_origin=True)


def _read_classes(path: Path) -> list[str]:
    if not (path.exists() and (names := read_classes(path))):
        raise UserError(f"data.classes must be a file with a class name on each line, and {path} is none.")
    return names


def _with_others(listed: list[str], listings: Sequence[Listing]) -> list[str] | None:
    if not listed:
        return None
    own = merge_classes(listings, None, drop_unlisted=False)[0]
    known = number_classes(own, listed)[1]
    return [*listed, *(name for name in own if name not in known)]


def is_pattern(path: Path) -> bool:
    return glob.has_magic(str(path)) or "{" in str(path)


def is_shards(source: str | Path) -> bool:
    if isinstance(source, str):
        name = without_query(source).lower()
        of_hub = name.startswith("hf://") and ".tar" not in name and ".tgz" not in name
        return not (of_hub or name.endswith(hub_files.SUFFIXES))
    if not source.exists():
        return is_pattern(source)
    if source.is_file():
        return source.name.endswith(shard_list.SUFFIXES) and _is_webdataset(source)
    if is_dataset(source):
        return False
    # No deeper than shards lie, since this may be a folder of a million images.
    levels = (itertools.islice(source.glob(pattern), ENTRIES_SEEN) for pattern in ("[!.]*", "[!.]*/[!.]*"))
    files = sorted(itertools.chain(*levels))
    first = next((file for file in files if file.name.endswith(shard_list.SUFFIXES)), None)
    return bool(first and not any(is_image_name(file.name) for file in files) and _is_webdataset(first))


def _is_webdataset(path: Path) -> bool:
    """Whether its images have labels beside them, where an archive has class folders."""
    try:
        with tars.open_tar(path, "r:*") as tar:
            names = [member.name for member in itertools.islice(tar, ENTRIES_SEEN)]
    except (tarfile.TarError, EOFError, OSError):
        return False
    stem = re.compile(r"(?:.*/)?[^.]*")
    images = {stem.findall(name)[0] for name in names if is_image_name(name)}
    return any(name.endswith((".cls", ".json", ".txt")) and stem.findall(name)[0] in images for name in names)
