"""Approximate neighbors on the CPU: FAISS cuts the set into cells, and matrix products search them.

FAISS's own inverted lists compare one pair of vectors at a time. Here all the rows of a cell are
searched together, in the cells that lie near any of them, which runs at the speed of the processor's BLAS.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.method.search import kmeans

LARGEST_SINGLE_CELL = 8192
ROWS_A_CELL = 256
PROBES, VOTES_COVERED = 12, 0.98
MOST_SEARCHED_ELEMENTS = 2**24
PILOTS, REACHED = 128, 0.995
QUERIES_AT_ONCE, QUERIES_STEP = 512, 32
SEARCHED_AT_ONCE, SEARCHED_STEP = 2048, 512
GROUP = 16


def approximate_neighbors(vectors: NDArray[np.float32], k: int) -> NDArray[np.int64]:
    """Centred vectors [N, D] → ids [N, k] in no order, a row's own among them."""
    points = torch.from_numpy(vectors)
    precision = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    # With these columns a product is −½‖x − y‖². Being small for neighbors, it loses little in bf16.
    rounded = points.to(precision)
    half_square = torch.cat(
        [-0.5 * block.float().square().sum(1, keepdim=True) for block in rounded.split(4096)]
    )
    high = half_square.to(precision)
    norm, ones = torch.cat([high, (half_square - high).to(precision)], 1), rounded.new_ones(len(points), 2)
    targets, query_columns = torch.cat([rounded, norm, ones], 1), torch.cat([ones, norm], 1)
    del rounded

    found = torch.empty((len(points), k), dtype=torch.int64)
    searched = targets.new_empty(0)  # Reused: fresh pages would cost as much as the products.
    for members, candidates in _neighborhoods(points, k):
        torch.index_select(targets, 0, _padded(candidates, SEARCHED_STEP), out=searched.resize_(0))
        for rows in members.split(QUERIES_AT_ONCE):
            padded = _padded(rows, QUERIES_STEP)
            queries = targets[padded]
            queries[:, -4:] = query_columns[padded]
            scores = torch.cat([queries @ tile.T for tile in searched.split(SEARCHED_AT_ONCE)], 1)
            found[rows] = candidates[_top(scores[: len(rows), : len(candidates)], k)]
    return found.numpy()


def _padded(ids: Tensor, step: int) -> Tensor:
    """oneDNN keeps megabytes of code for each shape that it has multiplied, so shapes must be few."""
    return F.pad(ids, (0, -len(ids) % step))


def _neighborhoods(points: Tensor, k: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each cell's rows, and the rows to search for them."""
    everything = torch.arange(len(points))
    if len(points) <= LARGEST_SINGLE_CELL:
        yield everything, everything
        return
    count = min(len(points) // ROWS_A_CELL, round(2 * math.sqrt(len(points))))
    centres = torch.from_numpy(kmeans(points.numpy(), count, steps=5, rows_each=40))
    ranked = [torch.cdist(block, centres).topk(PROBES, largest=False) for block in points.split(8192)]
    distances, nearest = (torch.cat(column) for column in zip(*ranked, strict=True))
    within = distances <= distances[:, :1] * _reach(points, centres, nearest[:, 0], k)
    sizes = nearest[:, 0].bincount(minlength=count)
    cells = nearest[:, 0].argsort(stable=True).split(sizes.tolist())
    for own in filter(len, cells):
        votes, order = nearest[own][within[own]].bincount(minlength=count).sort(descending=True, stable=True)
        rows = sizes[order].cumsum(0)
        # Strays vote for cells all over the set. Without a bound, they would have all of it searched.
        spent = rows * points.shape[1] >= MOST_SEARCHED_ELEMENTS
        enough = ((votes.cumsum(0) >= VOTES_COVERED * votes.sum()) | spent) & (rows > 4 * k)
        chosen = {int(nearest[own[0], 0]), *order[: int((~enough).sum()) + 1].tolist()}
        yield own, torch.cat([cells[cell] for cell in sorted(chosen)])


def _reach(points: Tensor, centres: Tensor, cell_of: Tensor, k: int) -> Tensor:
    """How many times further than a row's own centre its neighbors' centres lie, by a few searches."""
    pilots = points[:: len(points) // PILOTS]
    neighbors = _top(F.linear(pilots, points, -0.5 * points.norm(dim=1) ** 2), k)
    distances = torch.cdist(pilots, centres) + 1e-12
    return (distances.gather(1, cell_of[neighbors]) / distances.amin(1, keepdim=True)).quantile(REACHED)


def _top(scores: Tensor, k: int) -> Tensor:
    """Columns of each row's k highest. They lie in the k groups with the highest maxima: few need sorting."""
    groups = -(-scores.shape[1] // GROUP)
    if groups < 2 * k:
        return scores.float().topk(k, sorted=False).indices
    scores = F.pad(scores, (0, GROUP * groups - scores.shape[1]), value=-torch.inf)
    best = scores.view(-1, GROUP, groups).amax(1).float().topk(k, sorted=False).indices
    columns = (best[:, None] + groups * torch.arange(GROUP)[:, None]).flatten(1)
    return columns.gather(1, scores.gather(1, columns).float().topk(k, sorted=False).indices)
