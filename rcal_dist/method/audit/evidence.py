"""What the other rows say about a row's class."""

import torch
from torch import Tensor

from rcal_dist.method.audit.space import Space


class Classifiers:
    """Prototypes and ridge regression, both made from one weighted sum of rows a class."""

    def __init__(self, space: Space, sums: Tensor, mass: Tensor, count: int) -> None:
        """Take sums of weight * centred row / length [K, D], and of the weights [K]."""
        prototypes = sums @ space.whiten
        ridge = torch.cat([prototypes, mass[:, None]], 1) @ space.inverse_gram
        self.whiten = space.whiten
        self.matrix = torch.cat([prototypes, ridge[:, :-1]]).T
        self.intercept = ridge[:, -1]
        self.square_norms = prototypes.square().sum(1)
        self.mean_weight = mass.sum() / count

    def evidence(self, x: Tensor, labels: Tensor, weight: Tensor, leverage: Tensor) -> Tensor:
        """Return leave-one-out cosines and ridge outputs [2, B, K] for centred rows / length."""
        own = torch.arange(len(x)), labels
        dots, ridge = torch.linalg.multi_dot([x, self.whiten, self.matrix]).chunk(2, dim=1)
        cosine = dots * (self.square_norms + 1e-3).rsqrt()
        rest = self.square_norms[labels] - 2 * weight * dots[own] + weight**2
        cosine[own] = (dots[own] - weight) * (rest.clamp_min(0) + 1e-3).rsqrt()
        ridge = ridge + self.intercept
        ridge[own] -= weight * leverage
        ridge /= (1 - leverage[:, None]).clamp_min(0.1) * self.mean_weight
        return torch.stack([cosine, ridge])
