"""What the training loop needs to know of a method."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.data.transforms.views import View

Metrics = dict[str, Tensor]
Draw = Callable[[NDArray[np.int64], slice, np.random.Generator], Batch]


def own_ids(ids: NDArray[np.int64], rows: slice, random: np.random.Generator) -> Batch:
    return {"ids": torch.from_numpy(ids[rows])}


class Task(nn.Module):
    """A step reads only its batch and the task's parameters and buffers, and updates those in place.

    So the checkpoint is the state dict, and a step can be captured in a CUDA graph.
    """

    views: Mapping[str, View] = {}

    def __init__(self, draw: Draw = own_ids) -> None:
        """In a loader's worker, `draw` makes all but the views for some rows of the global batch's ids.

        It draws for the whole batch and then slices, so that the number of ranks changes nothing.
        """
        super().__init__()
        self.draw = draw

    def loss(self, batch: Batch) -> Metrics:
        """Scalars to log, of which `loss` is minimised. The batch has each view of its ids, [B, 3, S, S]."""
        raise NotImplementedError

    def after_step(self) -> None:
        """Called without gradients, once the optimizer has stepped."""

    def own_statistics(self) -> list[Tensor]:
        """Buffers that steps add to and never read, so that ranks need average them only once an epoch."""
        return [own for name, own in self.named_buffers() if name.endswith(("running_mean", "running_var"))]

    def after_epoch(self) -> None:
        """Called once `own_statistics` are averaged."""

    def after_training(self) -> None:
        """Leave the result in the modules that the task was given."""
