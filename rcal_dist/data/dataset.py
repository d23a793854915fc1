"""The dataset format: a manifest, and an index that locates and labels each image in tar shards."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from rcal_dist.console import warn
from rcal_dist.errors import UserError
from rcal_dist.redaction import redact
from rcal_dist.storage import migrate
from rcal_dist.storage.ledger import OwnedFolder, fingerprint

FORMAT_VERSION = 3
MANIFEST, PARTS = "manifest.json", ".parts"
UNKNOWN = -1  # In place of a class number: no label, or no known truth.
UNANIMOUS, DISPUTED = 1, 2  # Of an image that several rows of its source have labelled.

INDEX = pa.schema(
    {
        "id": pa.int64(),
        "shard": pa.int32(),
        "offset": pa.int64(),
        "size": pa.int32(),
        "key": pa.string(),
        "label": pa.int32(),
        "truth": pa.int32(),
        "hash": pa.uint64(),
        "verified": pa.bool_(),
        "group": pa.uint64(),  # A hash of the name that the source gave its group, or 0.
        "place": pa.int64(),  # In the source, which packing shuffles.
        "agreement": pa.int8(),
    }
)
OPTIONAL = {"verified": False, "group": 0, "place": 0, "agreement": 0}  # Older indexes lack these columns.
SKIPPED = pa.schema({"key": pa.string(), "reason": pa.string()})

content_hash = xxhash.xxh3_64_intdigest


def group_number(name: str) -> int:
    return content_hash(name.encode(errors="replace")) if name else 0


def is_remote(location: str) -> bool:
    return "://" in location


def is_dataset(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "index.parquet").is_file()


def _locate(shard: str, folder: str, made_in: str) -> str:
    """Shards that were adopted keep their absolute paths, unless they have moved along with the dataset."""
    if is_remote(shard):
        return shard
    if folder != made_in and Path(shard).is_absolute() and not Path(shard).exists():
        moved = Path(folder, os.path.relpath(shard, made_in))
        shard = str(moved) if moved.exists() else shard
    return os.path.normpath(Path(folder, shard))


class Dataset:
    """A dataset folder. A sample's id is its row in the index, which is sorted by shard and offset."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            version = int(self.manifest["format_version"])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            problem = "is not a dataset" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {problem}. Make a dataset with `rcal pack` or `rcal index`.") from None
        if version > FORMAT_VERSION:
            raise UserError(f"{folder} has dataset format {version}. Upgrade rcal to open it.")
        self.classes: list[str] = self.manifest["classes"]
        here = os.fspath(folder.resolve())
        self.shards = [
            _locate(shard, here, self.manifest.get("made_in", here)) for shard in self.manifest["shards"]
        ]
        self._columns: dict[str, NDArray[Any]] = {}

    def __len__(self) -> int:
        return self.manifest["num_samples"]

    @cached_property
    def images_digest(self) -> str:
        """Of the images alone, so that relabelling and repacking keep pretraining and embeddings."""
        return fingerprint(content_hash(self.column("hash").data))

    @cached_property
    def labels_digest(self) -> str:
        """Of all that training reads: images, labels, groups and which are verified, but not the truth."""
        labels, verified = (
            content_hash(each.data) for each in (self.labels, np.flatnonzero(self.column("verified")))
        )
        return fingerprint([self.images_digest, labels, self.classes, verified, *self.extras_digest])

    @property
    def extras_digest(self) -> list[int]:
        """Of the groups and of the labellers' agreement. Empty if the source has neither."""
        return [
            content_hash(column.data) for column in map(self.column, ("group", "agreement")) if column.any()
        ]

    def column(self, name: str) -> NDArray[Any]:
        """One numeric column, read a row group at a time so that it is in memory only once."""
        if name not in self._columns:
            values = np.zeros(len(self), INDEX.field(name).type.to_pandas_dtype())
            start = 0
            stored = name not in OPTIONAL or name in self._index().schema_arrow.names
            for batch in self._index().iter_batches(columns=[name], use_threads=False) if stored else []:
                numbers = batch[name].cast(pa.uint8()) if name == "verified" else batch[name]
                values[start : start + len(batch)] = np.from_dlpack(numbers)
                start += len(batch)
            self._columns[name] = values
        return self._columns[name]

    @property
    def labels(self) -> NDArray[np.int32]:
        return self.column("label")

    @cached_property
    def class_counts(self) -> NDArray[np.int64]:
        return np.bincount(self.labels - UNKNOWN, minlength=len(self.classes) + 1)[1:]

    @property
    def labelled(self) -> NDArray[np.intp]:
        """The ids of the images that have a label."""
        return np.flatnonzero(self.labels != UNKNOWN)

    def missing_shards(self) -> list[str]:
        return [shard for shard in self.shards if not is_remote(shard) and not Path(shard).is_file()]

    def shards_from(self, folder: Path) -> list[str]:
        """As another dataset refers to them: packed ones relatively, so that the two can move together."""
        return [
            found
            if is_remote(found) or Path(written).is_absolute()
            else os.path.relpath(found, folder.resolve())
            for written, found in zip(self.manifest["shards"], self.shards, strict=True)
        ]

    def table(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self._index().read(columns)

    def skipped(self) -> pa.Table:
        return pq.read_table(self.folder / "skipped.parquet")

    def _index(self) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(self.folder / "index.parquet")
        except (OSError, pa.ArrowInvalid) as error:
            raise UserError(f"The index of {self.folder} cannot be read: {error}") from None


def owned(folder: Path) -> OwnedFolder:
    migrate.adopt_dataset(folder)  # `already_made` has refused any other files.
    return OwnedFolder(folder)


def write_dataset(
    folder: Path,
    samples: pa.Table,
    skipped: pa.Table,
    classes: list[str],
    shards: list[str],
    origin: str,
    sources: Sequence[Mapping[str, Any]] = (),
) -> Dataset:
    """Number the samples and publish them.

    `origin` fingerprints the command that made the dataset, and `sources` holds its input's descriptions.
    """
    samples = samples.append_column("id", pa.array(np.arange(len(samples))))
    for name in OPTIONAL.keys() - samples.column_names:
        samples = samples.append_column(name, pa.repeat(OPTIONAL[name], len(samples)))
    samples = samples.select(INDEX.names).cast(INDEX)
    for name, table in ("index", samples), ("skipped", skipped):
        with owned(folder).writing(f"{name}.parquet") as temporary:
            pq.write_table(table, temporary, row_group_size=65536, use_dictionary=False, compression="zstd")
    manifest = {
        "format_version": FORMAT_VERSION,
        "num_samples": len(samples),
        "num_skipped": len(skipped),
        "origin": origin,
        "sources": list(map(dict, sources)),
        "classes": classes,
    }
    return write_manifest(folder, manifest, shards)


def write_manifest(folder: Path, manifest: dict[str, Any], shards: list[str]) -> Dataset:
    stored = [redact(shard) if is_remote(shard) else shard for shard in shards]
    if stored != shards:
        warn("The shards' password is not stored. To read them again, put it in ~/.netrc.")
    manifest = manifest | {"made_in": str(folder.resolve()), "shards": stored}
    with owned(folder).writing(MANIFEST) as temporary:
        temporary.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    return Dataset(folder)


def named_after(prefix: Path, origin: str) -> Path:
    return prefix.with_name(f"{prefix.name}-{origin[:12]}")


def already_made(folder: Path, origin: str) -> bool:
    """Whether the same command has finished here. Refuses to write over anything else."""
    if (folder / MANIFEST).exists():
        if Dataset(folder).manifest["origin"] == origin:
            return True
        raise UserError(
            f"{folder} already holds another dataset. Choose a new folder, or delete that one. To add "
            f"images without packing it again: rcal pack {shlex.quote(str(folder))} SOURCE NEW_DATASET"
        )
    unfinished = (folder / PARTS).exists()
    if folder.is_file() or (folder.exists() and not unfinished and any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose a new folder for the dataset.")
    return False
