"""What a service needs to know of a model, from its outputs on images that it did not train on."""

import torch
from torch import Tensor

from rcal_dist.method.audit.posterior_mode import posterior_mode


def logit_scale(logits: Tensor, classes: Tensor, weights: Tensor) -> float:
    """The factor that calibrates `logits` [N, K]: temperature scaling (Guo et al., 2017).

    Row i is of `classes[i, j]` with the weight `weights[i, j]`. The prior keeps it finite if all are right.
    """
    logits, weights = logits.double(), weights.double()

    def loss(theta: Tensor) -> Tensor:
        # The floor is for labels that are wrong although the audit trusts them.
        return -(weights * (logits * theta[0].exp()).log_softmax(1).gather(1, classes).clamp_min(-20)).sum()

    return float(posterior_mode(loss, start=[0], means=[0], deviations=[0.5])[0].exp())


def threshold(scores: Tensor, weights: Tensor, share: float) -> float:
    """The least score that is not below this share of the weight, with a new image counted as the highest."""
    scores, order = scores.sort()
    place = torch.searchsorted(weights[order].double().cumsum(0), share * (float(weights.sum()) + 1))
    return float(scores[min(int(place), len(scores) - 1)])
