"""Ridge regression on the labels, which separates similar classes. Leaving a row out has a closed form."""

import torch
from torch import Tensor

from rcal_dist.method.audit.evidence import Fit, Rows
from rcal_dist.method.audit.space import Space


class Term:
    FACTOR, PRIOR = 0.0, 3.0

    def __init__(self, fit: Fit) -> None:
        self.ridge, self.mean_weight = (
            Ridge(fit.space, fit.sums, fit.weight_sums),
            fit.weight_sums.sum() / fit.num_rows,
        )

    def __call__(self, rows: Rows) -> Tensor:
        return self.ridge.left_out(rows, rows.labels, rows.weight).div_(self.mean_weight)


class Ridge:
    def __init__(self, space: Space, sums: Tensor, totals: Tensor) -> None:
        """For each of C outputs, the sums over all rows of target · x [C, d] and of the targets [C]."""
        self.coefficients = torch.cat([sums, totals[:, None]], 1) @ space.inverse_gram

    def left_out(self, rows: Rows, columns: Tensor, targets: Tensor) -> Tensor:
        """[B, C], as if each row had not been fitted. Its one target that is not 0 is in `columns` [B]."""
        outputs = torch.addmm(self.coefficients[:, -1], rows.x, self.coefficients[:, :-1].T)
        outputs.scatter_add_(1, columns[:, None], -(targets * rows.leverage)[:, None])
        return outputs.div_((1 - rows.leverage[:, None]).clamp_min(0.1))
