"""The layouts of a clean copy. Each cuts a split into files, and writes one such file."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rcal_dist.cleaning.names import folder_names
from rcal_dist.ingest.shard_writer import END_OF_TAR, append_member

SHARD_BYTES, SHARD_IMAGES = 2**28, 10_000
ROW_GROUP_BYTES, ROW_GROUP_IMAGES = 2**24, 100


class Image(NamedTuple):
    name: str
    label: int
    data: bytes
    hash: int


class Format(Protocol):
    def starts(self, sizes: NDArray[np.int32]) -> Iterable[int]:
        """The first image of each file, among those of one split. `sizes` are their bytes."""

    def path(self, split: str, number: int, count: int, first: Image) -> str: ...

    def write(self, path: Path, images: Iterator[Image]) -> None: ...

    def extras(self) -> dict[str, str | None]:
        """Other files, with their text. None is a folder."""


class Folders:
    def __init__(self, classes: list[str], splits: list[str]) -> None:
        self.folders = {
            split: [f"{split}/{name}" if len(splits) > 1 else name for name in folder_names(classes)]
            for split in splits
        }

    def starts(self, sizes: NDArray[np.int32]) -> Iterable[int]:
        return range(len(sizes))

    def path(self, split: str, number: int, count: int, first: Image) -> str:
        return f"{self.folders[split][first.label]}/{first.name}"

    def write(self, path: Path, images: Iterator[Image]) -> None:
        path.write_bytes(next(images).data)

    def extras(self) -> dict[str, str | None]:
        """Readers number the classes by the folders, so each split has them all."""
        return dict.fromkeys(folder for folders in self.folders.values() for folder in folders)


class _Shards:
    def __init__(self, classes: list[str], splits: list[str]) -> None:
        self.classes, self.splits = classes, splits

    def starts(self, sizes: NDArray[np.int32]) -> Iterable[int]:
        shards = np.cumsum(sizes.clip(SHARD_BYTES // SHARD_IMAGES), dtype=np.int64) // SHARD_BYTES
        return np.unique(shards, return_index=True)[1].tolist()


class Parquet(_Shards):
    """As the Hugging Face hub has it, so that `datasets` finds the splits and the types."""

    def path(self, split: str, number: int, count: int, first: Image) -> str:
        return f"data/{'validation' if split == 'val' else split}-{number:05d}-of-{count:05d}.parquet"

    def write(self, path: Path, images: Iterator[Image]) -> None:
        features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": self.classes}}
        columns = {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()}
        schema = pa.schema(columns, {"huggingface": json.dumps({"info": {"features": features}})})
        with pq.ParquetWriter(
            path, schema, compression="none", use_dictionary=False, write_statistics=False
        ) as file:
            for group in _row_groups(images):
                rows = [
                    {"image": {"bytes": each.data, "path": each.name}, "label": each.label} for each in group
                ]
                file.write_table(pa.Table.from_pylist(rows, schema))

    def extras(self) -> dict[str, str | None]:
        return {}


class WebDataset(_Shards):
    def path(self, split: str, number: int, count: int, first: Image) -> str:
        return f"{split}/{number:06d}.tar" if len(self.splits) > 1 else f"{number:06d}.tar"

    def write(self, path: Path, images: Iterator[Image]) -> None:
        with path.open("wb") as file:
            for name, label, data, image in images:
                # A sample's members share what precedes the first dot, so the file's name cannot be the key.
                about = json.dumps({"name": name, "label": self.classes[label]})
                members = {
                    name.rpartition(".")[2].lower(): data,
                    "cls": str(label).encode(),
                    "json": about.encode(),
                }
                for suffix, content in members.items():
                    append_member(file, f"{image:016x}.{suffix}", content)
            file.write(END_OF_TAR)

    def extras(self) -> dict[str, str | None]:
        return {"classnames.txt": "".join(f"{' '.join(name.splitlines())}\n" for name in self.classes)}


FORMATS: dict[str, Callable[[list[str], list[str]], Format]] = {
    "folders": Folders,
    "parquet": Parquet,
    "webdataset": WebDataset,
}


def _row_groups(images: Iterator[Image]) -> Iterator[list[Image]]:
    group: list[Image] = []
    for image in images:
        group.append(image)
        if len(group) == ROW_GROUP_IMAGES or sum(len(each.data) for each in group) > ROW_GROUP_BYTES:
            yield group
            group = []
    if group:
        yield group
