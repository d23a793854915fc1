"""Each row's nearest neighbors. A large set is cut into k-means cells, which the ranks search apart."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.method.audit.space import Space, sample_rows
from rcal_dist.method.search import kmeans, knn

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]

DIM = 256
KEPT, BACKGROUND = 8, 32  # Neighbors that may be linked, and the one that shows how dense the region is.
ROWS_A_CELL, CELLS_A_ROW, LARGEST_SEARCH = 1500, 3, 20_000
TRAINING_ROWS_A_CELL, BLOCK_ROWS = 40, 4096


class Graph(NamedTuple):
    """Distances are squared."""

    ids: Ints  # [N, KEPT] Nearest first. A row that has too few is its own neighbor.
    distances: Floats  # [N, KEPT]
    background: Floats  # [N] The distance to neighbor number BACKGROUND.
    spacing: Floats  # [N] The reciprocal of the power of the distance with which the neighbors' count grows.

    @classmethod
    def blank(cls, count: int) -> "Graph":
        distances, each = np.zeros((count, KEPT), np.float32), np.zeros((2, count), np.float32)
        return cls(np.zeros((count, KEPT), np.int32), distances, *each)


def width(space: Space) -> int:
    return min(space.whiten.shape[1], DIM - 1) + 1


def project(space: Space, z: Tensor) -> Tensor:
    """[B, width], of unit length. The last column keeps apart the rows that differ in length alone."""
    return F.normalize(F.pad(space.centre(z) @ space.whiten[:, 1 - DIM :], (0, 1), value=1))


def cell_centres(points: Floats, seed: int) -> Floats:
    if len(points) <= LARGEST_SEARCH:
        return np.zeros((1, points.shape[1]), np.float32)
    count = max(len(points) // ROWS_A_CELL, CELLS_A_ROW)
    some = points[sample_rows(len(points), count * TRAINING_ROWS_A_CELL, seed).numpy()]
    return kmeans(some, count, steps=8, spherical=True)


def nearest_cells(points: Floats, centres: Floats) -> Ints:
    """[B, up to CELLS_A_ROW]. A row searches the first, and can be found in all."""
    return knn(points, centres, min(CELLS_A_ROW, len(centres)))[1].astype(np.int32)


def searches(cells: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Some rows, and the rows to search for them. A crowded cell is cut, so that the time stays linear."""
    order = np.argsort(cells.ravel(), kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(cells.ravel()[order])) + 1):
        for piece in np.array_split(places, -(-len(places) // LARGEST_SEARCH)):
            rows, rank = np.divmod(piece.astype(np.int32), cells.shape[1])
            if (rank == 0).any():
                yield rows[rank == 0], rows


def search(points: Floats, rows: Ints, among: Ints) -> Graph:
    """The graph's entries for `rows`, which are `among`."""
    count, queries = min(BACKGROUND, len(among) - 1), np.asarray(points[rows])
    far, found = knn(queries, points[among], count + 1)
    ids = among[found[:, : KEPT + 1]]
    ids = np.take_along_axis(ids, np.argsort(ids == rows[:, None], 1, kind="stable"), 1)  # Itself goes last.
    ids = np.pad(ids, ((0, 0), (0, KEPT + 1 - ids.shape[1])), mode="edge")[:, :KEPT]
    # FAISS loses the digits of small distances.
    distances = np.stack([np.square(queries - points[column]).sum(1) for column in ids.T], 1)
    # Hill's estimator, on the outer half: the inner one may be the row's own group.
    inner, far = max(count // 2, 1), far.clip(1e-12)
    spacing = np.log(far[:, count] / far[:, min(inner, count)]) / np.log(max(count, 2) / inner)
    return Graph(ids, distances, far[:, count], spacing)


def distances_between(points: Floats, first: Ints, second: Ints) -> Floats:
    found = np.zeros(len(first), np.float32)
    for start in range(0, len(first), BLOCK_ROWS):
        some = slice(start, start + BLOCK_ROWS)
        found[some] = np.square(points[first[some]] - points[second[some]]).sum(1)
    return found
