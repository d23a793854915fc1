"""Step 4: a class's mean and unbiased covariance, from any chunks in any order."""

from dataclasses import dataclass

import torch
from scipy.linalg import lapack
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """Float64 and centred, so that values far from zero lose no digits (Chan, Golub and LeVeque, 1979)."""

    count: int
    mean: Tensor  # [D]
    scatter: Tensor  # [D, D]: Σ (x − mean)(x − mean)ᵀ

    @classmethod
    def of(cls, rows: Tensor) -> "Moments":
        """[N, D], with N ≥ 1."""
        mean = rows.mean(0, dtype=torch.float64)
        centred = rows - mean
        if rows.is_cuda:
            return cls(len(rows), mean, centred.T @ centred)
        # NumPy sees that this product is symmetric, and computes half of it.
        return cls(len(rows), mean, torch.from_numpy(centred.numpy().T @ centred.numpy()))

    def merge(self, other: "Moments") -> "Moments":
        count, shift = self.count + other.count, other.mean - self.mean
        scatter = (self.scatter + other.scatter).addr_(shift, shift, alpha=self.count * other.count / count)
        return Moments(count, self.mean + shift * (other.count / count), scatter)

    @property
    def covariance(self) -> Tensor:
        """Zero for a single sample."""
        return self.scatter / max(self.count - 1, 1)

    def factor(self) -> Tensor:
        """F [rank, D] with FᵀF = Σ, by pivoted Cholesky, which a singular Σ does not trouble."""
        upper, pivots, rank, _ = lapack.dpstrf(self.covariance.cpu().numpy().T, overwrite_a=True)
        return torch.from_numpy(upper[:rank]).triu()[:, torch.from_numpy(pivots).argsort()]


def factor_of_few(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and F of rows [N, D]. With N ≤ D, the centred rows are as small a factor as any."""
    mean = rows.mean(0, dtype=torch.float64)
    return mean, (rows - mean) / max(len(rows) - 1, 1) ** 0.5
