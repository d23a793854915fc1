"""Step 7: the terms of the fine-tuning loss."""

import torch
import torch.nn.functional as F
from torch import Tensor


def mixup(rows: Tensor, share: Tensor) -> Tensor:
    """Mixture rows 0 with 1, 2 with 3, and so on; row i keeps `share[i]` of itself.

    Pairs of neighbors stay together however a batch is split over ranks and passes.
    """
    partners = (torch.arange(len(rows), device=rows.device) ^ 1).clamp(max=len(rows) - 1)
    return torch.lerp(rows[partners], rows, share.view(-1, *[1] * (rows.ndim - 1)))


def log_prior(counts: Tensor) -> Tensor:
    """Added to the logits in training, it leaves a classifier that favours no class for being common."""
    return ((counts + 0.1) / counts.sum()).log().float()


def drift(features: Tensor, stored: Tensor) -> Tensor:
    """The β term: the mean over the batch of ‖f(x) − z⁰‖², both of unit length."""
    return (features - F.normalize(stored, dim=1)).square().sum(1).mean()
