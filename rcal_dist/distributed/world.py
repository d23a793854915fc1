"""This process among the job's ranks: the one place that reads the launcher's environment."""

import atexit
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rcal_dist import atomic
from rcal_dist.config.schema import Runtime
from rcal_dist.distributed import process
from rcal_dist.distributed.heartbeat import Heartbeat
from rcal_dist.errors import Stopped, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """Collectives of a training step run on the device and time out. The others wait for any live rank."""

    rank: int
    size: int
    local_size: int
    device: torch.device
    bf16: bool
    control_group: dist.ProcessGroup | None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def own_rows(self, count: int) -> Tensor:
        """This rank's stretch of the row numbers below `count`."""
        return torch.arange(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def all_gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in rank order."""
        if self.size == 1:
            return rows
        gathered = [torch.empty_like(rows) for _ in range(self.size)]
        dist.all_gather(gathered, rows.contiguous())
        return torch.cat(gathered)

    def permute(self, rows: Tensor, permutation: Tensor) -> Tensor:
        """This rank's slice of `all_gather(rows)[permutation]`, with each row sent to one rank only."""
        each = len(rows)
        owners = (permutation // each).view(self.size, each)
        outgoing = rows[self.upload(permutation[owners.flatten() == self.rank] % each)]
        if self.size == 1:
            return outgoing
        incoming = torch.empty_like(outgoing)
        receive_counts = owners[self.rank].bincount(minlength=self.size).tolist()
        dist.all_to_all_single(incoming, outgoing, receive_counts, (owners == self.rank).sum(1).tolist())
        return incoming[self.upload(owners[self.rank].argsort(stable=True).argsort())]

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """In place, in one message."""
        if self.size > 1 and tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
            dist.all_reduce(flat)
            pieces = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(list(tensors), [p.view_as(t) for p, t in zip(pieces, tensors, strict=True)])

    def upload(self, tensor: Tensor) -> Tensor:
        """To the device, without waiting for it."""
        return (
            tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
        )

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, on the host."""
        tensor = tensor.cpu().contiguous()
        if self.size > 1:
            dist.all_reduce(tensor, group=self.control_group)
        return tensor

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce_sum(torch.tensor(int(flag))))

    def barrier(self) -> None:
        self.any(False)

    def all_gather_object(self, value: T) -> list[T]:
        """A small Python value from each rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control_group)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run on rank 0 while the others wait, and give all of them its result, or its failure."""
        outcome: tuple[Any, BaseException | None] = None, None
        try:
            outcome = action() if self.is_main else None, None
        except (UserError, OSError, Stopped) as error:
            outcome = None, error
        result, failure = self.all_gather_object(outcome)[0]
        if failure:
            raise failure
        return cast(T, result)

    def ranks_without(self, folder: Path) -> list[int]:
        """The ranks that do not see a file that rank 0 puts in the folder."""
        token = folder / self.on_main(lambda: f".{uuid.uuid4().hex}.tmp")
        self.on_main(lambda: atomic.write_text(token, ""))
        seen = self.all_gather_object(token.exists())
        self.on_main(token.unlink)
        return [rank for rank, sees in enumerate(seen) if not sees]


@contextmanager
def join(settings: Runtime) -> Iterator[World]:
    """Join the ranks that torchrun or deepspeed started, or make a world of one."""
    with process.restored(), ExitStack() as cleanup:
        yield from _join(settings, cleanup)


def _join(settings: Runtime, cleanup: ExitStack) -> Iterator[World]:
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    if size > 1 and not os.environ.get("MASTER_ADDR"):
        raise UserError(f"WORLD_SIZE is {size} but MASTER_ADDR is not set. Start the ranks with torchrun.")
    device = _claim_device(settings, local_size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=settings.timeout_seconds)
    if not dist.is_initialized():
        store = dist.HashStore() if size == 1 else None  # Alone, no port is needed, so none can clash.
        dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
        # A launcher's ranks cannot meet a second time, so their group lasts as long as the process.
        (cleanup.callback if size == 1 else atexit.register)(dist.destroy_process_group)
    control_group = heartbeat = None
    if size > 1:
        heartbeat = Heartbeat(_host_group(timeout))
        heartbeat.start()
        control_group = _host_group(timedelta(days=20))
    bf16 = _has_bf16(device) if settings.precision == "auto" else settings.precision == "bf16"
    try:
        yield World(rank, size, local_size, device, bf16, control_group)
    except BaseException:
        if heartbeat:  # The others may never arrive for an orderly end.
            heartbeat.failing = True
        raise
    if heartbeat:
        heartbeat.finish()


def alone() -> World:
    """One process on the CPU, for work that needs no engine. It changes nothing in the process."""
    return World(0, 1, 1, torch.device("cpu"), False, None)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _host_group(timeout: timedelta) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


def _claim_device(settings: Runtime, local_size: int) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(min(cores() // local_size, torch.get_num_threads()), 1))
        return torch.device("cpu")
    if torch.cuda.device_count() < local_size:
        raise UserError(
            f"This node runs {local_size} ranks but has {torch.cuda.device_count()} CUDA devices."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = not settings.deterministic
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    return device


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
