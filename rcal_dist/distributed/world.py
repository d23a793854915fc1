"""This process among the job's ranks: joining them, and the collectives."""

import atexit
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rcal_dist.config.schema import Runtime
from rcal_dist.distributed import hardware, launcher, preemption, process, workers
from rcal_dist.distributed.cores import cores
from rcal_dist.distributed.heartbeat import Heartbeat
from rcal_dist.errors import Stopped, UserError
from rcal_dist.storage import atomic

T = TypeVar("T")

MAX_GRACE_SECONDS = 20
MAX_WORKERS = 16
NETWORK_REMEDY = (
    "Let the nodes reach each other on all ports, and name the network interface in GLOO_SOCKET_IFNAME "
    "and NCCL_SOCKET_IFNAME."
)


@dataclass(frozen=True)
class World:
    """A training step's collectives run on the device and time out. The others wait while all ranks live."""

    rank: int
    size: int
    local_size: int
    cores: int  # This rank's share.
    device: torch.device
    bf16: bool
    control_group: dist.ProcessGroup | None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def own_rows(self, count: int) -> Tensor:
        """This rank's contiguous share of `range(count)`."""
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
        """Average each tensor over the ranks, in place, with one all-reduce."""
        if self.size > 1 and tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
            dist.all_reduce(flat)
            pieces = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(list(tensors), [p.view_as(t) for p, t in zip(pieces, tensors, strict=True)])

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy to the device, without blocking."""
        return (
            tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
        )

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, on the host."""
        tensor = tensor.cpu().contiguous()
        if self.size > 1:
            dist.all_reduce(tensor, group=self.control_group)
        return tensor

    def stoppable_sum(self, title: str) -> Callable[[Tensor], Tensor]:
        """A sum over ranks that also obeys a request to stop. For work that keeps nothing then."""

        def all_reduce(tensor: Tensor) -> Tensor:
            if self.any(preemption.requested()):
                raise Stopped(f"{title} will start again")
            return self.all_reduce_sum(tensor).to(tensor.device)

        return all_reduce

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce_sum(torch.tensor(int(flag))))

    def vote(self, flag: bool) -> Callable[[], bool]:
        """An asynchronous `any`: call the result a training step later, when it no longer blocks."""
        if self.size == 1:
            return lambda: flag
        count = torch.tensor(int(flag))
        counting = dist.all_reduce(count, group=self.control_group, async_op=True)
        return lambda: counting.wait() and bool(count)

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
    """Join the ranks that torchrun, deepspeed or srun started, or make a world of one."""
    with process.restored(), ExitStack() as cleanup:
        yield from _join(settings, cleanup)


def _join(settings: Runtime, cleanup: ExitStack) -> Iterator[World]:
    place = launcher.place()
    device = hardware.claim_device(settings, place)
    timeout = timedelta(seconds=settings.timeout_seconds)
    control_group = heartbeat = None
    if place.size > 1:
        beats, control_group = _connect(place, device, timeout)
        heartbeat = Heartbeat(beats, min(settings.timeout_seconds / 2, MAX_GRACE_SECONDS))
        heartbeat.start()
    elif not dist.is_initialized():  # A single rank uses an in-memory store, so it needs no port.
        dist.init_process_group(
            _backend(device), timeout=timeout, world_size=1, rank=0, store=dist.HashStore()
        )
        cleanup.callback(dist.destroy_process_group)
    bf16 = hardware.has_bf16(device) if settings.precision == "auto" else settings.precision == "bf16"
    try:
        world = _with_own_cores(
            World(place.rank, place.size, place.local_size, 1, device, bf16, control_group)
        )
        if usual_workers(world):  # Now, because packing may start the fork server before any loader does.
            workers.preload_torch()
        yield world
    except BaseException:
        if heartbeat:  # The others may never arrive for an orderly end, and NCCL would wait for them.
            heartbeat.failing = True
            atexit.unregister(dist.destroy_process_group)
        raise
    if heartbeat:
        heartbeat.finish()


def alone() -> World:
    """One process on the CPU, for work that needs no engine. It changes nothing in the process."""
    return World(0, 1, 1, cores(), torch.device("cpu"), False, None)


def usual_workers(world: World) -> int:
    """Loader workers. With a GPU, all cores but one decode. On the CPU, the model needs most of them."""
    return min(world.cores - 1 if world.device.type == "cuda" else world.cores // 4, MAX_WORKERS)


def _connect(place: launcher.Place, device: torch.device, timeout: timedelta) -> list[dist.ProcessGroup]:
    """Connect to the other ranks. Returns two gloo groups: one with the timeout, and one without."""
    head = os.environ["MASTER_ADDR"]
    if place.size > place.local_size and (interface := hardware.interface_for_gloo(head)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    try:
        if not dist.is_initialized():
            dist.init_process_group(_backend(device), timeout=timeout, world_size=place.size, rank=place.rank)
            # A launcher's ranks cannot connect twice, so their group lasts as long as the process.
            atexit.register(dist.destroy_process_group)
        limits = timeout, timedelta(days=20)
        return [cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=limit)) for limit in limits]
    except RuntimeError as error:
        raise UserError(f"The ranks cannot connect to {head}: {error}\n{NETWORK_REMEDY}") from None


def _with_own_cores(world: World) -> World:
    claims = world.all_gather_object(hardware.own_claim(world.device))
    hardware.require_a_gpu_each(claims)
    host = claims.pop(world.rank).host
    share = cores([claim.cpus for claim in claims if claim.host == host])
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(share, torch.get_num_threads()))
    return replace(world, cores=share)


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"
