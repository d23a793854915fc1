"""A pretend GPU. Tensors stay on the CPU, those that were sent to "cuda" are marked, and CUDA's rules apply.

It does not see backward passes, optimizers, streams, NCCL, DeepSpeed or FAISS.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

from rcal_dist.distributed import hardware, world
from rcal_dist.stages import finetune
from rcal_dist.training.engine import Engine
from rcal_dist.training.loader import Loader

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
WAITS = {"item", "tolist", "nonzero", "unique", "bincount", "__bool__", "__int__", "__float__", "__index__"}
MAY_MIX = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "__set__"}
INDEXING = {"__getitem__", "__setitem__"}


class Finding(BaseException):
    """No handler in the product may swallow it."""


class GpuGenerator(torch.Generator):
    pass


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def is_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def marked(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_gpu = True
    return result


class PretendGpu(TorchFunctionMode):
    in_step = False
    operations = 0  # On the pretend device.

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu"):
            return self._moved(name, *args, **kwargs)
        if name == "_parse_to":
            return func(*args, **kwargs)
        inputs = tensors_in(args[0] if name == "__deepcopy__" else (args, kwargs))
        there = any(map(on_gpu, inputs))
        if there:
            self._check(name, args, inputs)
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        if device is not None:
            there, kwargs["device"] = is_gpu(device), CPU if is_gpu(device) else device
        if (generator := kwargs.get("generator")) and isinstance(generator, GpuGenerator) != there:
            raise Finding(f"{name} has a generator of the wrong device")
        result = func(*args, **kwargs)
        self.operations += there
        # What was changed in place stays where it is.
        return marked(result) if there and not any(result is each for each in inputs) else result

    def _attribute(self, getter, tensor):
        value, name = getter(tensor), getter.__self__.__name__
        if not on_gpu(tensor):
            return value
        return {"device": GPU, "is_cuda": True, "is_cpu": False}.get(name, marked(value))

    def _moved(self, name, tensor, *args, **kwargs):
        options = {key: kwargs.pop(key) for key in ("copy", "memory_format") if key in kwargs}
        if args and isinstance(args[0], Tensor):
            args = GPU if on_gpu(args[0]) else CPU, args[0].dtype
        elif args and isinstance(args[0], int):
            args = GPU, *args[1:]
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*([CPU] if name == "cpu" else args), **kwargs)
        there = on_gpu(tensor) if device is None else is_gpu(device)
        if there != on_gpu(tensor):
            if self.in_step and not (there and non_blocking):
                raise Finding("a step waits for a copy")
            options["copy"] = True
        result = tensor.to(CPU if there else device, dtype, **options)
        return marked(result) if there else result

    def _check(self, name, args, inputs):
        if name in ("numpy", "__array__"):
            raise Finding("numpy() of a tensor on the device")
        by_mask = name == "__getitem__" and any(each.dtype == torch.bool for each in inputs[1:])
        if self.in_step and (name in WAITS or by_mask):
            raise Finding(f"{name} makes a step wait for the device")
        if not any(each.ndim and not on_gpu(each) for each in inputs):
            return
        if self.in_step:
            raise Finding(f"{name} reads the host's memory in a step")
        if name in INDEXING:  # The device takes an index from the host, and a slice is assigned by a copy.
            whole, index, values = args[0], tensors_in(args[1]), tensors_in(args[2:])
            allowed = on_gpu(whole) and all(on_gpu(each) or not each.ndim for each in values)
            if allowed or not index:
                return
        if name not in MAY_MIX:
            raise Finding(f"{name} mixes the device's tensors with the host's")


@contextlib.contextmanager
def pretend_gpu():
    """Jobs in this process get the device. DDP's engine stands in for DeepSpeed."""
    mode, make_generator = PretendGpu(), torch.Generator

    def as_step(method):
        @functools.wraps(method)
        def step(*arguments):
            with mock.patch.object(mode, "in_step", True):
                return method(*arguments)

        return step

    def engine(task, optimizer, world, settings=None):
        return Engine(task, optimizer, world)

    def generator(device="cpu"):
        return GpuGenerator() if is_gpu(device) else make_generator()

    def unseen(method):
        @functools.wraps(method)
        def call(*arguments, **options):
            with torch._C.DisableTorchFunction():
                return method(*arguments, **options)

        return call

    patches = [
        mock.patch.object(hardware, "claim_device", lambda *_: GPU),
        mock.patch.object(hardware, "own_claim", lambda _: hardware.Claim("host", frozenset([0]), "gpu")),
        mock.patch.object(hardware, "has_bf16", lambda _: False),
        mock.patch.object(world, "_backend", lambda _: "gloo"),
        mock.patch.object(finetune, "DeepSpeedEngine", engine),
        mock.patch.object(Tensor, "record_stream", lambda *_: None),
        mock.patch.object(torch, "Generator", generator),
        mock.patch.multiple(
            torch.cuda, Stream=mock.Mock(), current_stream=mock.Mock(), stream=mock.MagicMock()
        ),
        mock.patch.multiple(Engine, step=as_step(Engine.step), set_lr=as_step(Engine.set_lr)),
        mock.patch.object(Loader, "finish", as_step(Loader.finish)),
        mock.patch.object(torch.optim.SGD, "step", unseen(torch.optim.SGD.step)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield stack.enter_context(mode)
