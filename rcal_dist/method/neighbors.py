"""Nearest neighbors within one set of vectors, with FAISS."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.method import search
from rcal_dist.method.ivf_search import approximate_neighbors
from rcal_dist.method.search import faiss, knn

GPU_MAX_NEIGHBORS, GPU_SCRATCH_BYTES = 2048, 2**29
ALWAYS_EXACT = 1024
SPARE_CANDIDATES = 8
BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS = 2**18, 2**28


def has_gpu_search() -> bool:
    return search.USES_FAISS and hasattr(faiss(), "StandardGpuResources") and faiss().get_num_gpus() > 0


def nearest_neighbors(
    vectors: NDArray[np.floating], k: int, exact: bool, gpu: int | None = None
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """[N, D] → Euclidean distances and ids [N, k] of each row's k < N nearest other rows, nearest first."""
    wanted = min(k + 1 + SPARE_CANDIDATES, len(vectors))
    if gpu is not None and wanted > GPU_MAX_NEIGHBORS:
        most = GPU_MAX_NEIGHBORS - 1 - SPARE_CANDIDATES
        raise ValueError(
            f"FAISS finds {GPU_MAX_NEIGHBORS:,} neighbors on a GPU: ask for {most:,}, not {k:,}."
        )
    # ‖x‖² + ‖y‖² − 2x·y loses digits far from the origin, so search around the mean.
    centred = np.subtract(vectors, vectors.mean(0, dtype=np.float64), out=np.empty(vectors.shape, np.float32))
    if gpu is not None and has_gpu_search():
        candidates = faiss().knn_gpu(_gpu_resources(), centred, centred, wanted, device=gpu)[1]
    elif gpu is not None:
        candidates = _search_with_torch(torch.from_numpy(centred).to(gpu), wanted).cpu().numpy()
    elif exact or len(vectors) <= ALWAYS_EXACT:
        candidates = knn(centred, centred, wanted)[1]
    else:
        candidates = approximate_neighbors(centred, wanted)
    return _measure(vectors, candidates, k)


@functools.cache
def _gpu_resources() -> Any:
    """One for the process. FAISS allocates beside torch, which first has to give back what it holds idle."""
    torch.cuda.empty_cache()
    resources = faiss().StandardGpuResources()
    resources.setTempMemory(GPU_SCRATCH_BYTES)
    return resources


def _search_with_torch(points: Tensor, k: int) -> Tensor:
    """All pairs, for a GPU whose FAISS is a CPU build."""
    half_square = 0.5 * points.square().sum(1)
    blocks = points.split(max(GPU_BLOCK_ELEMENTS // len(points), 1))
    return torch.cat([F.linear(block, points, -half_square).topk(k).indices for block in blocks])


def _measure(
    vectors: NDArray[np.floating], candidates: NDArray[np.int64], k: int
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Keep the k best candidates by their true distance, which is never negative."""
    points = torch.from_numpy(np.require(vectors, np.promote_types(vectors.dtype, np.float32), ["C", "W"]))
    distances = np.empty(candidates.shape)
    block = max(BLOCK_ELEMENTS // (candidates.shape[1] * vectors.shape[1]), 1)
    for start in range(0, len(points), block):
        rows = slice(start, start + block)
        differences = points[torch.from_numpy(candidates[rows])].sub_(points[rows, None])
        distances[rows] = torch.linalg.vector_norm(differences, dim=2)
    # Among equal rows, a row itself need not come first.
    distances[(candidates == np.arange(len(points))[:, None]) | (candidates < 0)] = np.inf
    best = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, best, 1), np.take_along_axis(candidates, best, 1)
