"""Fit a few parameters by L-BFGS."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def posterior_mode(
    loss: Callable[[Tensor], Tensor],
    start: Sequence[float],
    means: Sequence[float],
    deviations: Sequence[float],
) -> Tensor:
    """The parameters with the least negative log likelihood `loss`, under independent normal priors."""
    theta, mean, deviation = (torch.tensor(each, dtype=torch.float64) for each in (start, means, deviations))
    optimizer = torch.optim.LBFGS(
        [theta.requires_grad_()], max_iter=100, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def step() -> Tensor:
        optimizer.zero_grad()
        value = loss(theta) + ((theta - mean) / deviation).square().sum() / 2
        value.backward()
        return value

    optimizer.step(step)
    return theta.detach().float()
