"""What a source yields. An image is read only when its shard is written."""

import io
import os
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rcal_dist.data.dataset import content_hash
from rcal_dist.data.decode import is_image_name, read_image_file
from rcal_dist.data.tables import read_text
from rcal_dist.errors import UserError


class LazyImage(Protocol):
    def read(self) -> tuple[bytes, str]:
        """The encoded image and its suffix. Raises `BadImage`."""

    def version(self) -> object:
        """Something cheap that changes when the image does."""


class ImageFile(NamedTuple):
    path: str

    def read(self) -> tuple[bytes, str]:
        return read_image_file(Path(self.path)), Path(self.path).suffix[1:].lower()

    def version(self) -> object:
        try:
            status = Path(self.path).stat()
        except (OSError, ValueError):
            return None
        return status.st_size, status.st_mtime_ns


class Pixels(NamedTuple):
    array: NDArray[np.uint8]  # [H, W] or [H, W, 3]

    def read(self) -> tuple[bytes, str]:
        Image.fromarray(self.array).save(buffer := io.BytesIO(), "png")
        return buffer.getvalue(), "png"

    def version(self) -> object:
        return content_hash(self.array.tobytes())


class Sample(NamedTuple):
    key: str
    image: LazyImage
    label: str
    truth: str = ""
    verified: bool = False  # The label is known to be right.


class Listing(NamedTuple):
    samples: list[Sample]
    classes: list[str] | None = None  # Where the source defines them.


def find_images(folder: Path) -> list[Path]:
    """Image files at any depth, sorted, outside hidden folders."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in files if is_image_name(name)]
    return sorted(found)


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
