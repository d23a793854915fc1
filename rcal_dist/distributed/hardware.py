"""What a rank has to work with: its device, shared memory, and a way to the other nodes."""

import math
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn

from rcal_dist.config.schema import Runtime
from rcal_dist.console import warn
from rcal_dist.distributed import process
from rcal_dist.distributed.cores import Cpus, own_cpus
from rcal_dist.distributed.launcher import Place
from rcal_dist.errors import UserError

SHARED_MEMORY, FIRST_GPU = Path("/dev/shm"), Path("/dev/nvidia0")
APPLES_GPU = "mps"


class Claim(NamedTuple):
    """The CPUs and the GPU that one rank uses."""

    host: str
    cpus: Cpus
    gpu: str | None


def claim_device(settings: Runtime, place: Place) -> torch.device:
    if settings.device == "cpu":
        return torch.device("cpu")
    if (why := why_the_gpu_is_unusable()) or not torch.cuda.is_available():
        if settings.device == "cuda":
            raise UserError(why or "runtime.device is cuda, but there are no CUDA devices.")
        if why:
            warn(f"THIS JOB RUNS ON THE CPU. {why}")
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if 1 < visible < place.local_size:
        raise UserError(
            f"This node runs {place.local_size} ranks but has {visible} CUDA devices. Start one rank per GPU."
        )
    # srun can show each task only its own GPU. DeepSpeed takes the device's number from this variable.
    device = torch.device("cuda", place.local_rank if visible > 1 else 0)
    os.environ["LOCAL_RANK"] = str(device.index)
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = not settings.deterministic
    torch.backends.cudnn.allow_tf32 = False  # Or fp32 convolutions would keep only ten bits.
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # Some of the audit's sums have no such kernel, so they only warn. Fused attention then stays random.
        torch.use_deterministic_algorithms(True, warn_only=True)
        for enable, _ in process.FUSED_ATTENTION:
            enable(False)
    return device


def why_the_gpu_is_unusable() -> str | None:
    """None if it is usable, or if there is no GPU. `device_count` also counts those that CUDA fails on."""
    if torch.version.cuda is None and FIRST_GPU.exists():
        return "This machine has an NVIDIA GPU, but torch was built without CUDA. Install a CUDA build."
    if torch.cuda.device_count() and not torch.cuda.is_available():
        return (
            f"This machine has a GPU, but torch's CUDA {torch.version.cuda} does not start on it. Most often "
            "the driver is older. Update it, or install torch for the CUDA version that nvidia-smi shows."
        )
    if torch.cuda.is_available() and torch.version.cuda:
        major, minor = torch.cuda.get_device_capability(0)
        built = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()]
        if 10 * major + minor < min(built, default=0):
            return (
                f"This torch has no kernels for a GPU of compute capability {major}.{minor}. Install a build "
                "for an older CUDA: the one for 12.6 runs on a V100."
            )
    return None


def uses_apples_gpu(settings: Runtime) -> bool:
    return settings.device == "auto" and torch.backends.mps.is_available()


@contextmanager
def on_apples_gpu(model: nn.Module, settings: Runtime) -> Iterator[Callable[[Tensor], Tensor]]:
    """The model, run there if there is one. It lacks float64, so all other work stays on the CPU."""
    if not uses_apples_gpu(settings):
        yield model
        return
    try:
        model.to(APPLES_GPU)
        yield lambda images: model(images.to(APPLES_GPU)).cpu()
    finally:
        model.cpu()


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def has_matrix_units() -> bool:
    """Intel's AMX. On other CPUs, int8 in ONNX Runtime is faster than bf16 in torch."""
    return torch.cpu.get_capabilities().get("amx_bf16", False)


def own_claim(device: torch.device) -> Claim:
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    return Claim(socket.gethostname(), own_cpus(), gpu)


def require_a_gpu_each(claims: Sequence[Claim]) -> None:
    gpus = [(claim.host, claim.gpu) for claim in claims if claim.gpu]
    if len(set(gpus)) < len(gpus):
        raise UserError(
            f"There are {len(gpus)} ranks, but only {len(set(gpus))} CUDA devices. Start one rank per GPU."
        )


def free_shared_memory() -> float:
    """In bytes."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.exists() else math.inf


def interface_for_gloo(head: str) -> str | None:
    """The network interface that leads to the head node, if other nodes could not reach gloo's default.

    Gloo listens where the host's name resolves to, and Debian resolves it to 127.0.1.1.
    """
    outward = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not ip_address(entry.address).is_loopback
    }
    if _address(socket.gethostname()) in outward:
        return None
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        # This sends nothing: it only looks up the route.
        routed = (address := _address(head)) and not probe.connect_ex((address, 1))
        return outward.get(probe.getsockname()[0]) if routed else None


def _address(host: str) -> str | None:
    try:
        return socket.gethostbyname(host)
    except OSError:
        return None
