"""An engine takes optimizer steps over all ranks. This one is DDP; DeepSpeed's extends it."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.distributed.world import World
from rcal_dist.training.optimizer import moment_names, set_lr
from rcal_dist.training.task import Metrics, Task


class Engine:
    def __init__(self, task: Task, optimizer: torch.optim.Optimizer, world: World) -> None:
        self.task, self.optimizer = task, optimizer
        self.parameters = {name: p for name, p in task.named_parameters() if p.requires_grad}
        self.moments = moment_names(optimizer)
        self.wrapped = self._wrap(_ZeroGradWarmup(task), world)
        # A step that changes nothing settles DDP's buckets and links ZeRO's state to the parameters. A
        # resumed job then adds its gradients up in the same order as one that never stopped.
        self._zero_optimizer_state()
        self.set_lr(0)
        self._update(None)
        self._zero_optimizer_state()

    def set_lr(self, fraction_of_peak: float) -> None:
        set_lr(self.optimizer, fraction_of_peak)

    def step(self, batch: Batch) -> Metrics:
        metrics = self._update(batch)
        with torch.no_grad():
            self.task.after_step()
        return metrics

    def optimizer_state(self) -> dict[str, Tensor]:
        """Whole tensors by parameter name, whatever the number of ranks. All ranks must call it."""
        return {
            f"{name}.{key}": self._get(p, key) for name, p in self.parameters.items() for key in self.moments
        }

    def load_optimizer_state(self, tensors: Mapping[str, Tensor], step: int) -> None:
        for name, parameter in self.parameters.items():
            for key in self.moments:
                self._set(parameter, key, tensors[f"{name}.{key}"].to(parameter.device))
        for state in self.optimizer.state.values():
            state["step"].fill_(step)

    def close(self) -> None:
        """Leave the task as another engine can take it: without gradients, or hooks on them."""
        del self.wrapped
        self.task.zero_grad()

    def _zero_optimizer_state(self) -> None:
        for group in self.optimizer.param_groups:
            for held in group["params"]:  # Under ZeRO, this rank's flat partitions.
                state = self.optimizer.state[held]
                for key in self.moments:
                    state.setdefault(key, torch.empty_like(held)).zero_()
                state.setdefault("step", held.new_empty(())).zero_()

    def _wrap(self, task: nn.Module, world: World) -> nn.Module:
        if world.size == 1:
            return task
        # A 1×1 kernel's channels-last gradient differs only in the strides of dimensions of length one.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        # Newer torch has renamed the first option, and torch 2.11 lacks the new name.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return DistributedDataParallel(task, broadcast_buffers=False, gradient_as_bucket_view=True)

    def _update(self, batch: Batch | None) -> Metrics:
        metrics: Metrics = self.wrapped(batch)
        metrics["loss"].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {name: value.detach() for name, value in metrics.items()}

    def _get(self, parameter: Tensor, key: str) -> Tensor:
        return self.optimizer.state[parameter][key]

    def _set(self, parameter: Tensor, key: str, value: Tensor) -> None:
        self.optimizer.state[parameter][key].copy_(value)


class _ZeroGradWarmup(nn.Module):
    """Gives every parameter a zero gradient when there is no batch."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Batch | None) -> Metrics:
        if batch is None:
            return {"loss": 0 * torch.stack([p.sum() for p in self.parameters() if p.requires_grad]).sum()}
        return self.task.loss(batch)
