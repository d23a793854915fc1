"""Process-wide state that a job changes, and restoring it for a caller such as a notebook."""

import ctypes
import gc
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import torch

# A finished job's process group lingers as garbage. If the caller forks, a child that collected it would wait
# for ever for its threads, so children leave inherited objects alone.
os.register_at_fork(after_in_child=gc.freeze)

# For each of those kernels: how to switch it, and how to ask whether it is on.
FUSED_ATTENTION = [
    (
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp"),
        getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"),
    )
    for kernel in ("flash", "mem_efficient", "cudnn")
]


@contextmanager
def restored() -> Iterator[None]:
    environment, threads = dict(os.environ), torch.get_num_threads()
    benchmark, tf32 = torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32
    attention = [(enable, enabled()) for enable, enabled in FUSED_ATTENTION]
    deterministic = torch.get_deterministic_debug_mode()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad(), warnings.catch_warnings():
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = benchmark, tf32
        for enable, was_on in attention:
            enable(was_on)
        torch.set_deterministic_debug_mode(deterministic)


def keep_freed_memory() -> None:
    """Stop glibc from returning memory to the kernel after each step. Irreversible, so only for commands."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**29)
        mallopt(mmap_threshold, 2**25)


def return_freed_memory() -> None:
    """Between stages, whose arrays differ in size: the next could use little of what the last has left."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
