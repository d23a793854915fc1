"""`rcal index`: adopt existing WebDataset shards, leaving them where and as they are."""

import gzip
import itertools
import posixpath
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from rcal_dist.data import remote
from rcal_dist.data.classes import number_classes, refuse_unlisted
from rcal_dist.data.dataset import (
    PARTS,
    Dataset,
    already_made,
    content_hash,
    fingerprint,
    is_dataset,
    is_remote,
    named_after,
    owned,
    write_dataset,
    write_manifest,
)
from rcal_dist.errors import OptionError, UserError
from rcal_dist.ingest import build
from rcal_dist.ingest.description import Description
from rcal_dist.ingest.shard_list import list_shards
from rcal_dist.ingest.shard_scan import LabelField, choose_field, scan_shard
from rcal_dist.redaction import redact


def index(
    pattern: str,
    folder: Path,
    *,
    label: str | None = None,
    image: str | None = None,
    group_column: str | None = None,
    classes: list[str] | None = None,
    split: str | None = None,
    workers: int | None = None,
    max_failures: float = build.MAX_FAILURES,
    name_by_origin: bool = False,
    needs_labels: bool = True,
) -> Dataset:
    found = list_shards(pattern, split)
    if any(not is_remote(url) and Path(url).parent.resolve() == folder.resolve() for url in found.urls):
        raise UserError(f"{folder} holds the shards, which stay untouched. Choose a new folder.")
    label, classes = label or found.label_field, classes or found.classes
    versions = [[_lasting_name(url), *remote.version(url)] for url in found.urls]
    origin = fingerprint([versions, label, classes, image, *filter(None, [group_column])])
    folder = named_after(folder, origin) if name_by_origin else folder
    shards = [
        f"shards/{fingerprint(_lasting_name(url))}.tar" if _is_copied(url) else url for url in found.urls
    ]
    if is_dataset(folder) and _has_moved(old := Dataset(folder), found.urls):
        return write_manifest(folder, old.manifest | {"origin": origin}, shards)
    if already_made(folder, origin) and not Dataset(folder).missing_shards():
        return Dataset(folder)

    with build.building(folder):
        field = _field(found.urls, shards, folder, "label", label, needs_labels)
        group = _field(found.urls, shards, folder, "group_column", group_column) if group_column else None
        jobs = {
            fingerprint([version, field, image, *(group or ())]): partial(
                _scan, url, shard, folder, field, image, group
            )
            for url, shard, version in zip(found.urls, shards, versions, strict=True)
        }
        there = [is_remote(shard) or (folder / shard).exists() for shard in shards]
        build.keep_parts(folder, set(itertools.compress(jobs, there)))
        samples, skipped = build.run_jobs("index", folder, jobs, workers, max_failures)
        labels = pc.unique(samples["label"]).to_pylist()
        if not label and field.member == "txt" and len(labels) > max(len(samples) // 2, 10):
            raise OptionError(
                f"The .txt members look like captions: {len(labels):,} texts for {len(samples):,} images.",
                "Name the label's JSON field with {0}, or set {0} to txt.",
                "label",
            )
        names, numbers = number_classes(labels, classes, positions=field.member.endswith("cls"))
        refuse_unlisted(labels, numbers)
        if needs_labels and not names:
            raise OptionError(
                f"No image has a label in the field {str(field)!r}.", "Name another with {}.", "label"
            )
        description = Description(
            _lasting_name(pattern),
            "shards",
            path_column=image,
            label_column=str(field),
            group_column=group and str(group),
            split=found.split,
            left_out=found.left_out,
        )
        build.remove_other_shards(folder, shards)
        rows = build.numbered(samples, numbers)
        return write_dataset(folder, rows, skipped, names, shards, origin, [description.as_json()])


def _is_signed(url: str) -> bool:
    query = url.removeprefix(remote.without_query(url))
    return redact(query) != query


def _lasting_name(url: str) -> str:
    return redact(remote.without_query(url) if _is_signed(url) else url)


def _is_copied(url: str) -> bool:
    """A gzip stream cannot be entered in the middle. A signed URL is a secret, and expires."""
    return remote.without_query(url).endswith("gz") or _is_signed(url)


def _has_moved(dataset: Dataset, urls: list[str]) -> bool:
    """Whether these are the shards that the dataset has lost, going by each one's name and last image."""
    names = list(map(posixpath.basename, urls))
    if not dataset.missing_shards() or names != list(map(posixpath.basename, dataset.shards)):
        return False
    shard, offset, size, digest = map(dataset.column, ("shard", "offset", "size", "hash"))

    def is_there(row: int) -> bool:
        url, start = urls[shard[row]], int(offset[row])
        data = remote.request(url, lambda system: system.cat_file(url, start, start + int(size[row])))
        return content_hash(data) == digest[row]

    return all(map(is_there, np.flatnonzero(np.diff(shard, append=-1)).tolist()))


def _field(
    urls: list[str], shards: list[str], folder: Path, option: str, wanted: str | None, needed: bool = True
) -> LabelField:
    """Decided by the first shard that has members, so that a wrong field is reported at once."""
    for url, shard in zip(urls, shards, strict=True):
        with _on_disk(url, shard, folder) as path:
            if field := choose_field(path, _lasting_name(url), option, wanted, needed):
                return field
    raise UserError("The shards are empty.")


def _scan(
    url: str, shard: str, folder: Path, field: LabelField, image: str | None, group: LabelField | None
) -> list[build.Row]:
    with _on_disk(url, shard, folder) as path:
        return scan_shard(path, _lasting_name(url), field, image, group)


@contextmanager
def _on_disk(url: str, shard: str, folder: Path) -> Iterator[Path]:
    """The shard as an uncompressed local file."""
    with tempfile.TemporaryDirectory(dir=folder / PARTS) as scratch:
        path = Path(scratch, "download") if is_remote(url) else Path(url)
        if is_remote(url):
            remote.request(url, lambda system: system.get_file(url, str(path)))
        if shard != url:
            try:
                with (
                    owned(folder).writing(shard) as plain,
                    gzip.open(path) if remote.without_query(url).endswith("gz") else path.open("rb") as src,
                    plain.open("wb") as dst,
                ):
                    shutil.copyfileobj(src, dst)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UserError(f"The shard {url} is damaged: {error}. Replace it or leave it out.") from None
            path = folder / shard
        yield path
