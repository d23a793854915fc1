"""What a source yields. An image is read only when its shard is written."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rcal_dist.data.dataset import Dataset, content_hash
from rcal_dist.data.decode import BadImage, read_image_file
from rcal_dist.data.text_rows import read_text
from rcal_dist.errors import UserError

UNLABELLED = {
    "unlabelled",
    "unlabeled",
    "no_label",
    "no-label",
    "no label",
    "nolabel",
}  # Folders, or columns.


class LazyImage(Protocol):
    def read(self) -> bytes:
        """The encoded image. Raises `BadImage`."""

    def version(self) -> object:
        """Something cheap that changes when the image does."""


class ImageFile(NamedTuple):
    path: str

    def read(self) -> bytes:
        return read_image_file(Path(self.path))

    def version(self) -> object:
        try:
            status = os.stat(self.path)  # noqa: PTH116  (Making a Path takes longer than the call.)
        except (OSError, ValueError):
            return None
        return status.st_size, status.st_mtime_ns


class Pixels(NamedTuple):
    array: NDArray[np.uint8]  # [H, W] or [H, W, 3]

    def read(self) -> bytes:
        Image.fromarray(self.array).save(buffer := io.BytesIO(), "png")
        return buffer.getvalue()

    def version(self) -> object:
        return content_hash(self.array.tobytes())


class Bundle(Protocol):
    """A file of many images that can only be read from start to end, such as an archive."""

    @property
    def url(self) -> str: ...

    @property
    def fingerprint(self) -> str: ...

    def images(self) -> Iterator[bytes | BadImage]: ...


class Bundled(NamedTuple):
    bundle: Bundle
    place: int

    def version(self) -> object:
        return self.bundle.fingerprint, self.place


class Sample(NamedTuple):
    key: str
    image: LazyImage | Bundled
    label: str  # Empty if it has none.
    truth: str = ""
    verified: bool = False  # The label is known to be right.
    group: str = ""  # Shared by the images of one patient, video or product.
    agreement: int = 0  # UNANIMOUS or DISPUTED, if several rows label it.


class Listing(NamedTuple):
    samples: list[Sample]
    classes: list[str] | None = None  # Where the source defines them.
    skipped: Sequence[tuple[str, str]] = ()  # The key of each file or row that is no sample, and the reason.
    description: Mapping[str, Any] = {}  # The source's description, for the manifest.
    dataset: Dataset | None = None  # Images that are in shards already.

    @property
    def labels(self) -> set[str]:
        return {sample.label for sample in self.samples} - {""}


def printable(name: str) -> str:
    """A file's name need not be valid Unicode."""
    return name.encode(errors="replace").decode()


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_labelled_paths(path: Path, classes: list[str]) -> list[tuple[str, int]]:
    """A file of `path number` lines."""
    pairs = []
    for line in read_lines(path):
        *name, number = line.rsplit(maxsplit=1)
        if not name or not number.isdecimal() or int(number) >= len(classes):
            raise UserError(f"{path}: expected a path and a class number under {len(classes)}, not {line!r}.")
        pairs.append((name[0], int(number)))
    return pairs
