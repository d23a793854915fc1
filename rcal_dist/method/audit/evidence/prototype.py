"""The cosine to each class's mean (nearest class mean), which is fair to rare classes."""

import torch
from torch import Tensor

from rcal_dist.method.audit.evidence import Fit, Rows


class Term:
    FACTOR, PRIOR = 10.0, 15.0

    def __init__(self, fit: Fit) -> None:
        self.sums, self.square_norms = fit.sums, fit.sums.square().sum(1)

    def __call__(self, rows: Rows) -> Tensor:
        own, weight = (torch.arange(len(rows.x)), rows.labels), rows.weight
        dots = rows.x @ self.sums.T
        cosine = dots * (self.square_norms + 1e-3).rsqrt()
        rest = self.square_norms[rows.labels] - 2 * weight * dots[own] + weight**2
        cosine[own] = (dots[own] - weight) * (rest.clamp_min(0) + 1e-3).rsqrt()
        return cosine
