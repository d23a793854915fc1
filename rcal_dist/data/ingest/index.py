"""`rcal index`: adopt existing WebDataset shards, leaving them where and as they are."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow.compute as pc

from rcal_dist.data import remote
from rcal_dist.data.classes import number_classes, refuse_unlisted
from rcal_dist.data.dataset import PARTS, Dataset, already_made, fingerprint, is_remote, owned, write_dataset
from rcal_dist.data.ingest import build
from rcal_dist.data.ingest.shard_list import list_shards
from rcal_dist.data.ingest.shard_scan import choose_label_field, scan_shard
from rcal_dist.errors import UserError
from rcal_dist.redaction import redact


def index(
    pattern: str,
    folder: Path,
    *,
    label: str | None = None,
    classes: list[str] | None = None,
    split: str | None = None,
    workers: int | None = None,
    max_failures: float = build.MAX_FAILURES,
) -> Dataset:
    found = list_shards(pattern, split)
    if any(not is_remote(url) and Path(url).parent.resolve() == folder.resolve() for url in found.urls):
        raise UserError(f"{folder} holds the shards, which stay untouched. Choose a new folder.")
    label, classes = label or found.label_field, classes or found.classes
    versions = [_version(url) for url in found.urls]
    origin = fingerprint([versions, label, classes])
    if already_made(folder, origin):
        return Dataset(folder)

    # A gzip stream cannot be entered in the middle, so those shards alone are copied, unpacked.
    shards = [f"shards/{fingerprint(url)}.tar" if url.endswith("gz") else url for url in found.urls]
    with build.building(folder):
        field = _label_field(found.urls, shards, folder, label)
        jobs = {
            fingerprint([version, field]): partial(_scan, url, shard, folder, field)
            for url, shard, version in zip(found.urls, shards, versions, strict=True)
        }
        samples, skipped = build.run_jobs("index", folder, jobs, workers, max_failures)
        labels = pc.unique(samples["label"]).to_pylist()
        if not label and field == "txt" and len(labels) > max(len(samples) // 2, 10):
            raise UserError(
                f"The .txt members hold {len(labels):,} different texts for {len(samples):,} images, like "
                "captions. Name the label's JSON field with --label, or insist with --label txt."
            )
        names, numbers = number_classes(labels, classes, positions=field == "cls")
        refuse_unlisted(labels, numbers)
        return write_dataset(folder, build.numbered(samples, numbers), skipped, names, shards, origin)


def _version(url: str) -> list[object]:
    """What changes when a shard does."""
    details = remote.request(url, lambda system: system.info(url))
    return [redact(url), *(details.get(name) for name in ("size", "mtime", "ETag"))]


def _label_field(urls: list[str], shards: list[str], folder: Path, wanted: str | None) -> str:
    """Decided by the first shard that has members, so that a wrong field is reported at once."""
    for url, shard in zip(urls, shards, strict=True):
        with _on_disk(url, shard, folder) as path:
            if field := choose_label_field(path, url, wanted):
                return field
    raise UserError("The shards are empty.")


def _scan(url: str, shard: str, folder: Path, field: str) -> list[build.Row]:
    with _on_disk(url, shard, folder) as path:
        return scan_shard(path, url, field)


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
                    gzip.open(path) as src,
                    plain.open("wb") as dst,
                ):
                    shutil.copyfileobj(src, dst)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UserError(f"The shard {url} is damaged: {error}. Replace it or leave it out.") from None
            path = folder / shard
        yield path
