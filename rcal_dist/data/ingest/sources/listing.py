"""What every source yields."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.tables import read_text
from rcal_dist.errors import UserError


class Sample(NamedTuple):
    key: str
    image: str | NDArray[np.uint8]  # A file's path, or pixels [H, W, 3].
    label: str
    truth: str = ""


class Listing(NamedTuple):
    samples: list[Sample]
    classes: list[str] | None = None  # Where the source defines them.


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
