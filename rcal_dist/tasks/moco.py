"""Step 1: MoCo v2 (He et al., 2020; Chen et al., 2020), which learns the encoder without labels."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.config.schema import Pretrain
from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.data.transforms.views import View
from rcal_dist.distributed.world import World
from rcal_dist.training.optimizer import averaging_momentum
from rcal_dist.training.task import Metrics, Task

PROJECTION_DIM = 128


class MoCo(Task):
    def __init__(
        self, encoder: nn.Module, dim: int, settings: Pretrain, num_images: int, steps: int, world: World
    ) -> None:
        super().__init__()
        view = View("resized", settings.min_crop_area, "bilinear", colour=True, small=True, undistorted=True)
        # Shuffled BatchNorm: a key that shared its query's statistics could be recognised by them.
        self.views = {"query": view, "key": view._replace(shuffled=True)}
        self.world, self.bn_groups = world, math.ceil(settings.bn_groups / world.size)
        self.temperature = settings.temperature
        self.momentum = averaging_momentum(steps) if settings.key_momentum is None else settings.key_momentum
        self.query = nn.Sequential(encoder, projection_head(dim))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.queue = KeyQueue(min(settings.queue_size, num_images))

    def loss(self, batch: Batch) -> Metrics:
        """InfoNCE: each query must pick its own key out of the queue's."""
        world, ids = self.world, batch["ids"]
        with torch.no_grad():
            all_keys = world.all_gather(self._encode(self.key, batch["key"]))[batch["unshuffle"]]
        queries, keys = self._encode(self.query, batch["query"]), all_keys.chunk(world.size)[world.rank]

        positive = (queries * keys).sum(1, keepdim=True)  # [B, 1]
        negatives = queries @ self.queue.keys.clone().T  # [B, Q]. Copied, since backward runs after `push`.
        negatives = negatives.masked_fill(ids[:, None] == self.queue.ids, -torch.inf)  # Its own older keys.
        logits = torch.cat([positive, negatives], 1) / self.temperature

        self.queue.push(all_keys, world.all_gather(ids))
        return {"loss": -F.log_softmax(logits, 1)[:, 0].mean()}

    def after_step(self) -> None:
        """θ_k ← m θ_k + (1 − m) θ_q."""
        torch._foreach_lerp_(list(self.key.parameters()), list(self.query.parameters()), 1 - self.momentum)

    def _encode(self, network: nn.Module, images: Tensor) -> Tensor:
        # Within one outer block, autocast makes each weight's bf16 copy once for all the groups.
        with torch.autocast(images.device.type, enabled=False):
            return F.normalize(torch.cat([network(group) for group in images.tensor_split(self.bn_groups)]))


def projection_head(dim: int) -> nn.Module:
    """MoCo v2's two layers, with a BatchNorm that undoes the small scale of unit-length features."""
    hidden = max(dim, 4 * PROJECTION_DIM)
    return nn.Sequential(
        nn.Linear(dim, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, PROJECTION_DIM)
    )


class KeyQueue(nn.Module):
    """The newest keys, with the id of the image that each came from. It starts as random directions."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.keys = nn.Buffer(F.normalize(torch.randn(size, PROJECTION_DIM)))
        self.ids = nn.Buffer(torch.full((size,), -1))
        self.cursor = nn.Buffer(torch.tensor(0))

    def push(self, keys: Tensor, ids: Tensor) -> None:
        """keys [B, D] and ids [B], for any B."""
        size = len(self.keys)
        keys, ids = keys[-size:], ids[-size:]
        slots = (self.cursor + torch.arange(len(keys), device=keys.device)) % size
        self.keys.index_copy_(0, slots, keys)
        self.ids.index_copy_(0, slots, ids)
        self.cursor.add_(len(keys)).remainder_(size)
