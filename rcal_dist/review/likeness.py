"""Which images look alike, by their embeddings: the nearest to one, and the clusters of many."""

import os
import threading
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.dataset import fingerprint
from rcal_dist.storage import atomic
from rcal_dist.storage.ledger import OwnedFolder

Rows = NDArray[np.intp]

BITS, CANDIDATES, BLOCK_ROWS = 256, 4096, 2048
SECONDS_FOR_FIRST_PAGE = 1
MOST_CLUSTERS, KMEANS_STEPS = 24, 15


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
    """A search scans SimHash sketches, and ranks the best by their cosine. Few images need no sketches."""

    def __init__(self, path: Path, folder: Path) -> None:
        super().__init__(path)
        self.sketches: NDArray[np.uint64] | None = None
        self.indexed = 1.0 if self.count <= CANDIDATES else 0.0  # The share that is done.
        self.folder = OwnedFolder(folder)

    def start_indexing(self) -> None:
        if not self.indexed:
            timer = threading.Timer(SECONDS_FOR_FIRST_PAGE, self.index)
            timer.daemon = True
            timer.start()

    def index(self) -> None:
        """Compute the sketches, or load them if they were saved for these embeddings."""
        some = self.read(np.linspace(0, self.count - 1, BLOCK_ROWS).astype(np.intp))
        status = os.fstat(self.file.fileno())
        name = f"sketches-{fingerprint([status.st_size, status.st_mtime_ns, BITS])}.npy"
        if not (self.folder.path / name).exists():
            planes = np.random.default_rng(0).standard_normal((self.dim, BITS), np.float32)
            sketches, middle = np.empty((BITS // 64, self.count), np.uint64), np.median(some @ planes, 0)
            for start in range(0, self.count, BLOCK_ROWS):
                rows = np.arange(start, min(start + BLOCK_ROWS, self.count))
                sketches[:, rows] = np.packbits(self.read(rows) @ planes > middle, 1).view(np.uint64).T
                self.indexed = start / self.count
            self.folder.remove([old for old in self.folder.digests() if old.startswith("sketches-")])
            with self.folder.writing(name) as temporary:
                atomic.write_array(temporary, sketches)
            del sketches
        self.sketches, self.indexed = np.load(self.folder.path / name), 1.0

    def nearest(self, row: int, among: NDArray[np.bool_]) -> Rows:
        """Up to CANDIDATES of the rows `among`, the most similar first."""
        rows = np.flatnonzero(among)
        if len(rows) > CANDIDATES:
            assert self.sketches is not None
            distance = sum(np.bitwise_count(word ^ word[row]).astype(np.uint16) for word in self.sketches)
            rows = np.sort(rows[np.argpartition(np.asarray(distance)[rows], CANDIDATES)[:CANDIDATES]])
        return rows[np.argsort(-self.read(rows) @ self.read(np.array([row]))[0], kind="stable")]

    def clusters(self, rows: Rows) -> list[Rows]:
        """By spherical k-means. The least typical come first, each ordered from its centre outwards."""
        random, count = np.random.default_rng(0), min(int(np.sqrt(len(rows) / 2)) + 1, MOST_CLUSTERS)
        some = self.read(np.sort(random.permutation(rows)[:BLOCK_ROWS]))
        centres, nearest = some[:1], some @ some[0]
        while len(centres) < count and (far := (1 - nearest.astype(float)).clip(0) ** 2).any():  # k-means++
            centres = np.vstack([centres, some[random.choice(len(some), p=far / far.sum())]])
            nearest = np.maximum(nearest, some @ centres[-1])
        for _ in range(KMEANS_STEPS):
            centres = _unit(np.eye(len(centres), dtype=np.float32)[(some @ centres.T).argmax(1)].T @ some)
        blocks = np.array_split(rows, len(rows) // BLOCK_ROWS + 1)
        fits = np.concatenate([self.read(block) @ centres.T for block in blocks])
        order = np.argsort(-fits.max(1), kind="stable")
        members = (rows[order[fits.argmax(1)[order] == k]] for k in np.argsort(centres @ some.mean(0)))
        return [cluster for cluster in members if len(cluster)]


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / np.sqrt(np.vecdot(vectors, vectors))[:, None].clip(1e-12)
