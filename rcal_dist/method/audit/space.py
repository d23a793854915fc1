"""The space in which the audit compares embeddings: centred, partly whitened, unit length."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Embeddings = NDArray[Any]  # [N, D], usually a memory map.
AllReduce = Callable[[Tensor], Tensor]  # Returns a tensor's sum over the ranks.

BLOCK_ROWS, GPU_BLOCK_ROWS = 512, 8192  # A CPU works faster on what fits its cache.
SAMPLE_ROWS = 32_768
MAX_DIM = 512
SHRINKAGE = 3.0
RIDGE = 10.0


class Subset:
    """Some rows of a matrix that may not fit in memory."""

    def __init__(self, embeddings: Embeddings, ids: NDArray[Any]) -> None:
        self.embeddings, self.ids = embeddings, ids
        self.shape, self.dtype = (len(ids), embeddings.shape[1]), embeddings.dtype

    @classmethod
    def of(cls, embeddings: Embeddings, ids: Tensor) -> Embeddings:
        return cast(Embeddings, cls(embeddings, ids.cpu().numpy()))

    def __getitem__(self, positions: NDArray[Any]) -> NDArray[Any]:
        return self.embeddings[self.ids[positions]]


def read(embeddings: Embeddings, rows: Tensor) -> Tensor:
    """Return `rows` [B] of `embeddings` [N, D] as float32 [B, D], on the device of `rows`."""
    values = np.asarray(embeddings[rows.cpu().numpy()], embeddings.dtype.newbyteorder("="))
    return torch.from_numpy(values).to(rows.device).float()


def blocks(
    embeddings: Embeddings, rows: Tensor, most: int = GPU_BLOCK_ROWS
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the row numbers [B] and float32 values [B, D] of `rows`, in one block or more."""
    for index in rows.split(min(most, GPU_BLOCK_ROWS if rows.is_cuda else BLOCK_ROWS)):
        yield index, read(embeddings, index)


def sample_rows(count: int, limit: int, seed: int, in_order: bool = True) -> Tensor:
    """Return at most `limit` row numbers below `count`, the same on every rank."""
    order = torch.randperm(count, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
    return (order[:limit].sort().values if in_order else order[:limit]).to(torch.get_default_device())


@dataclass(frozen=True)
class Space:
    """Maps z to x = centre(z) @ whiten / length, which does not depend on z's offset or scale."""

    mean: Tensor  # [D]
    spread: float  # Root mean square of z - mean.
    whiten: Tensor  # [D, d]
    inverse_gram: Tensor  # [d + 1, d + 1], of ridge regression on (x, 1) over all rows.

    def centre(self, z: Tensor) -> Tensor:
        """Return z [B, D] with zero mean and unit spread."""
        return (z - self.mean).div_(self.spread)

    def unit(self, z: Tensor) -> Tensor:
        return torch.nn.functional.normalize(self.centre(z) @ self.whiten, eps=1e-6)

    def measure(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whitened length [B] and the ridge leverage [B] of z [B, D]."""
        x, length = _unit(self.centre(z) @ self.whiten)
        return length, ((x @ self.inverse_gram) * x).sum(1)


def fit_space(
    embeddings: Embeddings, own_rows: Tensor, all_reduce: AllReduce, seed: int, most: int = MAX_DIM
) -> Space:
    """In at most `most` dimensions, from a sample of `embeddings` [N, D]. A rank reads its own rows of it."""
    count, dim = embeddings.shape
    sample = sample_rows(count, SAMPLE_ROWS, seed)
    rows = sample[torch.isin(sample, own_rows)]

    def average(summed: Callable[[Tensor], Tensor], *shape: int) -> Tensor:
        added = torch.zeros(shape, dtype=torch.float64)
        for _, z in blocks(embeddings, rows):
            added += summed(z)
        return all_reduce(added) / len(sample)

    exact_mean = average(lambda z: z.double().sum(0), dim)
    mean = exact_mean.float()
    spread = float(average(lambda z: (z - exact_mean).square().sum(), 1) / dim) ** 0.5 or 1.0

    covariance = average(lambda z: _gram((z - mean) / spread), dim, dim)
    # Counting only directions that the rows can span keeps a tiny set from being whitened flat.
    kept = min(dim, len(sample), most)
    whiten = whitening(covariance, SHRINKAGE, kept).float()
    gram = count * average(lambda z: _gram(_unit((z - mean) / spread @ whiten)[0]), kept + 1, kept + 1)
    return Space(mean, spread, whiten, torch.linalg.inv(gram + RIDGE * torch.eye(kept + 1)).float())


def whitening(covariance: Tensor, shrinkage: float, kept: int) -> Tensor:
    """PCA whitening [D, kept], with `shrinkage` mean eigenvalues added to each, lest it amplify noise."""
    values, vectors = torch.linalg.eigh(covariance)
    return vectors[:, -kept:] / (values[-kept:] + (shrinkage * values.sum() + 1e-6) / kept).sqrt()


def _unit(whitened: Tensor) -> tuple[Tensor, Tensor]:
    """Return unit rows with a column of ones, [B, d + 1], and the lengths [B] divided out."""
    length = whitened.norm(dim=1).clamp_min(1e-6)
    return torch.nn.functional.pad(whitened / length[:, None], (0, 1), value=1.0), length


def _gram(rows: Tensor) -> Tensor:
    return rows.T @ rows
