"""Step 3: the Local Outlier Factor (Breunig et al., 2000) of the samples of one class."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from rcal_dist.method.neighbors import nearest_neighbors


def local_outlier_factor(
    vectors: NDArray[np.floating], neighbors: int, exact: bool = False, gpu: int | None = None
) -> NDArray[np.float64]:
    """[N, D] → [N]: about 1 where a row lies as densely as its neighbors, higher where it is isolated."""
    if not (finite := np.isfinite(vectors).all(1)).all():
        raise ValueError(f"Row {np.argmin(finite)} of the embeddings holds NaN or infinity.")
    kept, stand_in = _thin_copies(vectors, neighbors)
    k = min(neighbors, len(kept) - 1)
    if k < 1:
        return np.ones(len(vectors))
    distances, ids = nearest_neighbors(vectors if len(kept) == len(vectors) else vectors[kept], k, exact, gpu)
    reach = np.maximum(distances, distances[ids, -1]).mean(1)
    density = 1 / (reach + 1e-10 * (reach.mean() or 1))
    return (density[ids].mean(1) / density)[stand_in]


def inliers(scores: NDArray[np.floating], outlier_fraction: float) -> NDArray[np.intp]:
    """Rows left when the highest scores go. The count rounds down, so no class is emptied."""
    return np.sort(np.argsort(scores, kind="stable")[: len(scores) - int(outlier_fraction * len(scores))])


def _thin_copies(vectors: NDArray[np.floating], most: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows to score, and each row's place among them. More than `most` equal rows count as one.

    They would be infinitely dense, and make outliers of all their neighbors.
    """
    hashes = np.array([xxhash.xxh3_64_intdigest(row.tobytes()) for row in vectors], np.uint64)
    _, first, group, copies = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    return np.unique(
        np.where(copies[group] > most, first[group], np.arange(len(vectors))), return_inverse=True
    )
