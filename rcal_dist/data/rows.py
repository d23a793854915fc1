"""A float16 matrix in a .npy file, which many ranks fill at once and nobody holds whole."""

import os
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist import atomic


def create_rows(path: Path, count: int, dim: int) -> None:
    """Keeps a file that is already there, with the rows that an earlier job wrote."""
    if not path.exists():
        with atomic.replacing(path) as temporary:
            np.lib.format.open_memmap(temporary, "w+", np.float16, (count, dim))


def write_rows(path: Path, start: int, rows: Tensor) -> None:
    """Written and not mapped: on a network file system, nodes that map one page overwrite each other."""
    header = np.load(path, mmap_mode="r").offset
    with path.open("r+b") as file:
        file.seek(header + 2 * start * rows.shape[1])
        file.write(rows.half().contiguous().cpu().numpy().data)
        file.flush()
        os.fsync(file.fileno())


def open_rows(path: Path) -> NDArray[np.float16]:
    return np.load(path, mmap_mode="r")


def take_rows(rows: NDArray[np.float16], ids: NDArray[np.integer]) -> Tensor:
    return torch.from_numpy(np.asarray(rows[ids], rows.dtype.newbyteorder("="))).float()
