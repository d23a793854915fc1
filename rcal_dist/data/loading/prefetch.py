"""Make batches ahead of their use, in worker processes, and move them to the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from rcal_dist.console import warn
from rcal_dist.distributed import hardware
from rcal_dist.distributed.workers import worker_context
from rcal_dist.distributed.world import World
from rcal_dist.errors import UserError

MOST_WORKERS = 16
BATCHES_A_WORKER, BATCHES_IN_USE = 2, 2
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
    workers = _that_fit(workers, first[0], world) if workers > 0 else 0
    loader = DataLoader(
        _Calls(load),
        sampler=keys[1:],
        batch_size=None,
        num_workers=workers,
        pin_memory=on_gpu,
        multiprocessing_context=worker_context() if workers else None,
        generator=torch.Generator(),
    )
    batches = iter(loader)
    try:
        loaded = chain(first, map(_checked, batches))
        yield _uploaded(loaded, world.device) if on_gpu else loaded
    finally:
        if workers:  # They ignore TERM, so they must be told, also when a traceback keeps them referenced.
            batches._shutdown_workers()  # type: ignore[attr-defined]


def in_batches(ids: Sequence[int], size: int) -> list[Sequence[int]]:
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def inference_batches(ids: Sequence[int], image_size: int, world: World) -> list[Sequence[int]]:
    """Of a size that fits the CPU's cache, or fills a GPU."""
    return in_batches(ids, max(INFERENCE_PIXELS[world.device.type] // image_size**2, 8))


def worker_count(setting: int | None, world: World) -> int:
    return usual_workers(world) if setting is None else setting


def usual_workers(world: World) -> int:
    """Beside a GPU, all cores but one decode. On the CPU, the model needs most of them."""
    return min(world.cores - 1 if world.device.type == "cuda" else world.cores // 4, MOST_WORKERS)


def shared_memory_needed(workers: int, batch_bytes: int, world: World) -> int:
    """On a node."""
    return world.local_size * batch_bytes * (BATCHES_A_WORKER * workers + BATCHES_IN_USE) * bool(workers)


def _that_fit(workers: int, batch: Batch, world: World) -> int:
    """A worker that finds shared memory full loses its batch without a word, and the job hangs."""
    size, free = sum(tensor.nbytes for tensor in batch.values()), hardware.free_shared_memory()
    fitting = max(n for n in range(workers + 1) if shared_memory_needed(n, size, world) <= free)
    if fitting < workers:
        warn(f"Shared memory has room for {fitting} of {workers} loader workers. {SHARED_MEMORY_REMEDY}")
    return fitting


class _Calls(Dataset[Batch | UserError], Generic[Key]):
    def __init__(self, load: Callable[[Key], Batch]) -> None:
        self.load = load

    def __getitem__(self, key: Key) -> Batch | UserError:
        try:
            return self.load(key)
        except UserError as error:  # Returned, because torch would wrap the message in a traceback.
            return error


def _checked(batch: Batch | UserError) -> Batch:
    if isinstance(batch, UserError):
        raise batch
    return batch


def _uploaded(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Copy on a stream of its own, which overlaps with the steps that the device has yet to run."""
    copying = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(copying):
            on_device = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
        torch.cuda.current_stream().wait_stream(copying)
        for tensor in on_device.values():
            tensor.record_stream(torch.cuda.current_stream())
        yield on_device
