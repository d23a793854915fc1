"""Make batches ahead of their use, in worker processes, and move them to the device."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from rcal_dist.console import warn
from rcal_dist.distributed import hardware
from rcal_dist.distributed.workers import preload_torch, worker_context
from rcal_dist.distributed.world import World, usual_workers
from rcal_dist.errors import UserError

BATCHES_PER_WORKER, BATCHES_IN_USE = 2, 2
SHARED_MEMORY_REMEDY = "Enlarge /dev/shm; in Docker, with --shm-size=8g or --ipc=host."
INFERENCE_PIXELS = {"cpu": 2**18, "cuda": 2**23}

Batch = dict[str, Tensor]
Key = TypeVar("Key")


@contextmanager
def prefetch(
    load: Callable[[Key], Batch], keys: Sequence[Key], world: World, workers: int | None
) -> Iterator[Iterator[Batch]]:
    """`load(key)` for each key, in order. A batch depends on its key alone, so workers cannot change it.

    `load` is pickled once for each worker, and the keys one by one.
    """
    on_gpu = world.device.type == "cuda"
    workers = min(worker_count(workers, world), len(keys) - 1)
    first = [load(key) for key in keys[:1]]
    workers = _workers_that_fit(workers, first[0], world) if workers > 0 else 0
    if workers:
        preload_torch()
    loader = DataLoader(
        _Batches(load),
        sampler=keys[1:],
        batch_size=None,
        num_workers=workers,
        pin_memory=on_gpu,
        multiprocessing_context=worker_context() if workers else None,
        generator=torch.Generator(),
    )
    with closing(_iterate(first, loader)) as batches:
        yield _uploaded(batches, world.device) if on_gpu else batches


def _iterate(first: list[Batch], loader: DataLoader[Batch | UserError]) -> Generator[Batch, None, None]:
    """Holds the only reference to the loader's iterator, so closing this stops the workers."""
    yield from chain(first, map(_checked, loader))


def in_batches(ids: Sequence[int], size: int) -> list[Sequence[int]]:
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def inference_batches(ids: Sequence[int], image_size: int, world: World) -> list[Sequence[int]]:
    """Batches of a size that fits the CPU's cache, or fills a GPU."""
    return in_batches(ids, max(INFERENCE_PIXELS[world.device.type] // image_size**2, 8))


def worker_count(setting: int | None, world: World) -> int:
    return usual_workers(world) if setting is None else setting


def shared_memory_needed(workers: int, batch_bytes: int, world: World) -> int:
    """Bytes, for all the ranks of a node."""
    batches = BATCHES_PER_WORKER * workers + BATCHES_IN_USE if workers else 0
    return world.local_size * batch_bytes * batches


def _workers_that_fit(workers: int, batch: Batch, world: World) -> int:
    """A worker that finds shared memory full silently loses its batch, and the job hangs."""
    size, free = sum(tensor.nbytes for tensor in batch.values()), hardware.free_shared_memory()
    fitting = max(n for n in range(workers + 1) if shared_memory_needed(n, size, world) <= free)
    if fitting < workers:
        warn(f"Shared memory has room for {fitting} of {workers} loader workers. {SHARED_MEMORY_REMEDY}")
    return fitting


class _Batches(Dataset[Batch | UserError], Generic[Key]):
    def __init__(self, load: Callable[[Key], Batch]) -> None:
        self.load = load

    def __getitem__(self, key: Key) -> Batch | UserError:
        try:
            return {name: _with_own_memory(tensor) for name, tensor in self.load(key).items()}
        except UserError as error:  # Returned, because torch would wrap the message in a traceback.
            return error


def _with_own_memory(tensor: Tensor) -> Tensor:
    """Sending a tensor frees its memory, into which another may point through NumPy.

    Memory that torch shares with NumPy is the kind that it cannot resize.
    """
    return tensor if tensor.untyped_storage().resizable() else tensor.clone()


def _checked(batch: Batch | UserError) -> Batch:
    if isinstance(batch, UserError):
        raise batch
    return batch


def _uploaded(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Copy on a separate CUDA stream, so that the copy overlaps with the steps still queued."""
    copying = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(copying):
            on_device = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
        torch.cuda.current_stream().wait_stream(copying)
        for tensor in on_device.values():
            tensor.record_stream(torch.cuda.current_stream())
        yield on_device
