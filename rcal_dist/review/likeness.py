"""Which images look alike, by their embeddings: the nearest to one, and the clusters of many."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist.method.search import kmeans
from rcal_dist.storage.tensor_file import load_tensors

Rows = NDArray[np.intp]

CANDIDATES, BLOCK_ROWS = 4096, 2048
MOST_CLUSTERS, TRIES = 24, 3


class UnitRows:
    """A file of embeddings."""

    def __init__(self, path: Path) -> None:
        self.matrix, self.file = np.load(path, mmap_mode="r"), path.open("rb")
        self.count, self.dim = self.matrix.shape

    def read(self, rows: Rows) -> NDArray[np.float32]:
        """As unit vectors. Read and not mapped, so that the file's pages do not count as this process's."""
        if not self.matrix.flags.c_contiguous:
            return _unit(self.matrix[rows].astype(np.float32))
        width, runs = self.matrix.strides[0], np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        data = b"".join(
            os.pread(self.file.fileno(), len(run) * width, self.matrix.offset + int(run[0]) * width)
            for run in runs
            if len(run)
        )
        return _unit(np.frombuffer(data, self.matrix.dtype).reshape(-1, self.dim).astype(np.float32))


class Likeness(UnitRows):
    def __init__(self, path: Path, groups_file: Path) -> None:
        super().__init__(path)
        # Read now, since a job may replace the file while the page is open.
        stored = load_tensors(groups_file, "numpy", ["cells"])[0] if groups_file.exists() else {}
        # [N, P]: each row's nearest cells in the neighbor search. Without that, all rows share one.
        self.cells = stored.get("cells", np.zeros((self.count, 1), np.int32))

    def nearest(self, row: int, among: NDArray[np.bool_]) -> Rows:
        """Up to CANDIDATES of the rows `among`, the most similar first."""
        rows, query = np.flatnonzero(among), self.read(np.array([row]))[0]
        if len(rows) > CANDIDATES:
            near = rows[np.isin(self.cells[rows], self.cells[row]).any(1)]
            rows = near if len(near) else rows
        fits = np.concatenate([self.read(block) @ query for block in _blocks(rows)])
        return rows[np.argsort(-fits, kind="stable")[:CANDIDATES]]

    def clusters(self, rows: Rows) -> list[Rows]:
        """By spherical k-means. The least typical come first, each ordered from its centre outwards."""
        some = self.read(np.sort(np.random.default_rng(0).permutation(rows)[:BLOCK_ROWS]))
        count = min(int(np.sqrt(len(rows) / 2)) + 1, MOST_CLUSTERS)
        centres = kmeans(some, count, steps=25, spherical=True, tries=TRIES)
        fits = np.concatenate([self.read(block) @ centres.T for block in _blocks(rows)])
        order = np.argsort(-fits.max(1), kind="stable")
        members = (rows[order[fits.argmax(1)[order] == k]] for k in np.argsort(centres @ some.mean(0)))
        return [cluster for cluster in members if len(cluster)]


def _blocks(rows: Rows) -> list[Rows]:
    return np.array_split(rows, len(rows) // BLOCK_ROWS + 1)


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / np.sqrt(np.vecdot(vectors, vectors))[:, None].clip(1e-12)
