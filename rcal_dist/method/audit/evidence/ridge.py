"""Ridge regression on the labels, which separates similar classes. Leaving a row out has a closed form."""

import torch
from torch import Tensor

from rcal_dist.method.audit.evidence import Fit, Rows


class Term:
    FACTOR, PRIOR = 0.0, 3.0

    def __init__(self, fit: Fit) -> None:
        self.coefficients = torch.cat([fit.sums, fit.weight_sums[:, None]], 1) @ fit.space.inverse_gram
        self.mean_weight = fit.weight_sums.sum() / fit.num_rows

    def __call__(self, rows: Rows) -> Tensor:
        outputs = torch.addmm(self.coefficients[:, -1], rows.x, self.coefficients[:, :-1].T)
        outputs[torch.arange(len(rows.x)), rows.labels] -= rows.weight * rows.leverage
        return outputs.div_((1 - rows.leverage[:, None]).clamp_min(0.1) * self.mean_weight)
