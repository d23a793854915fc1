"""Exact search and k-means, by FAISS.

On macOS NumPy does them, because FAISS and torch each bring an OpenMP runtime, and two abort the process.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.floating]

USES_FAISS = sys.platform != "darwin"
BLOCK_ELEMENTS = 2**24


def faiss() -> Any:
    import faiss  # Slow to import.

    return faiss


def knn(queries: Points, points: Points, k: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Squared distances and rows [len(queries), k], the nearest first."""
    if USES_FAISS:
        return faiss().knn(queries, points, k)
    found, squares = [], np.square(points).sum(1)
    for block in np.array_split(queries, len(queries) * len(points) // BLOCK_ELEMENTS + 1):
        distances = squares - 2 * block @ points.T + np.square(block).sum(1, keepdims=True)
        best = np.argpartition(distances, k - 1, axis=1)[:, :k]
        best = np.take_along_axis(best, np.take_along_axis(distances, best, 1).argsort(1), 1)
        found.append((np.take_along_axis(distances, best, 1).clip(0), best))
    distances, rows = map(np.concatenate, zip(*found, strict=True))
    return distances, rows


def kmeans(
    points: Points, count: int, steps: int, spherical: bool = False, rows_each: int = 256, tries: int = 1
) -> Points:
    """[count, D], from a sample of at most `rows_each` points for a centre."""
    if USES_FAISS:
        sampling = {"min_points_per_centroid": 1, "max_points_per_centroid": rows_each}
        means = faiss().Kmeans(
            points.shape[1], count, niter=steps, spherical=spherical, nredo=tries, **sampling
        )
        means.train(points)
        return np.asarray(means.centroids)
    points = points[np.random.default_rng(0).permutation(len(points))[: count * rows_each]]
    centres = points[:count].copy()
    for _ in range(steps):
        nearest, sums = knn(points, centres, 1)[1][:, 0], np.zeros_like(centres)
        np.add.at(sums, nearest, points)
        sizes = np.linalg.norm(sums, axis=1) if spherical else np.bincount(nearest, minlength=count)
        centres[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    return centres
