"""Step 1: the contrastive loss of MoCo v2, its queue of keys and its momentum average."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PROJECTION_DIM = 128


def projection_head(dim: int) -> nn.Module:
    """MoCo v2's two layers, with a BatchNorm that undoes the small scale of unit-length features."""
    hidden = max(dim, 4 * PROJECTION_DIM)
    return nn.Sequential(
        nn.Linear(dim, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, PROJECTION_DIM)
    )


class KeyQueue(nn.Module):
    """The newest keys, with the id of the image that each came from. It starts as random directions."""

    keys: Tensor
    ids: Tensor
    cursor: Tensor

    def __init__(self, size: int, dim: int = PROJECTION_DIM) -> None:
        super().__init__()
        self.register_buffer("keys", F.normalize(torch.randn(size, dim), dim=1))
        self.register_buffer("ids", torch.full((size,), -1))
        self.register_buffer("cursor", torch.tensor(0))

    def push(self, keys: Tensor, ids: Tensor) -> None:
        """keys [B, D] and ids [B], for any B."""
        size = len(self.keys)
        keys, ids = keys[-size:], ids[-size:]
        slots = (self.cursor + torch.arange(len(keys), device=keys.device)) % size
        # Out of place: the loss that used the old keys has yet to run backwards.
        self.keys = self.keys.index_copy(0, slots, keys)
        self.ids = self.ids.index_copy(0, slots, ids)
        self.cursor = (self.cursor + len(keys)) % size


def info_nce(queries: Tensor, keys: Tensor, ids: Tensor, queue: KeyQueue, temperature: float) -> Tensor:
    """Unit queries and keys [B, D] of the images `ids` [B]. An image's own older keys are no negatives."""
    positive = (queries * keys).sum(1, keepdim=True)
    negatives = (queries @ queue.keys.T).masked_fill(ids[:, None] == queue.ids, -torch.inf)
    return -F.log_softmax(torch.cat([positive, negatives], 1) / temperature, 1)[:, 0].mean()


@torch.no_grad()
def momentum_update(key_encoder: nn.Module, query_encoder: nn.Module, momentum: float) -> None:
    """θ_k ← m θ_k + (1 − m) θ_q."""
    torch._foreach_lerp_(list(key_encoder.parameters()), list(query_encoder.parameters()), 1 - momentum)


def momentum_for(steps: int) -> float:
    """MoCo's 0.999, lowered so that the key encoder renews itself some twenty times in a short schedule."""
    return min(max(1 - 20 / steps, 0.9), 0.999)
