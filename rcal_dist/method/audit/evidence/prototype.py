"""The cosine to each class's mean (nearest class mean), which is fair to rare classes."""

import torch
from torch import Tensor

from rcal_dist.method.audit.evidence import Fit, Rows

SATURATION = 1.5  # In cosines of a usual member.


class Term:
    """In the last round the cosine saturates: a row that fits two classes well may be of either.

    Earlier rounds need the whole difference, to clear a class's mean of a look-alike class's rows.
    """

    FACTOR, PRIOR = 10.0, 15.0

    def __init__(self, fit: Fit) -> None:
        lengths = (fit.sums.square().sum(1) + 1e-3).sqrt()
        self.fit, self.prototypes = fit, fit.sums / lengths[:, None]
        self.limit = SATURATION * (lengths.sum() / fit.weight_sums.sum()).clamp_min(0.05)

    def __call__(self, rows: Rows) -> Tensor:
        cosines = rows.x @ self.prototypes.T
        cosines.scatter_(1, rows.labels[:, None], cosine(self.fit, rows, rows.labels)[:, None])
        return cosines.div_(self.limit).tanh_().mul_(self.limit) if self.fit.last_round else cosines


def cosine(fit: Fit, rows: Rows, classes: Tensor) -> Tensor:
    """[B]: from each row to one class's mean, with the row left out of it."""
    others = fit.sums[classes] - (rows.weight * (classes == rows.labels))[:, None] * rows.x
    return torch.linalg.vecdot(rows.x, others) * (others.square().sum(1) + 1e-3).rsqrt()
