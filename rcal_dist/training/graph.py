"""A whole training step as one CUDA graph, so that the host launches one kernel in place of thousands.

It has run on one GPU, and never on several.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from rcal_dist.config import Config
from rcal_dist.console import warn
from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.distributed.world import World
from rcal_dist.training.engine import Engine
from rcal_dist.training.task import Metrics

EAGER_STEPS, EAGER_STEPS_ON_RANKS = 3, 11  # Before the capture. DDP settles its buckets in the first ten.


def wanted(config: Config, world: World, partitioned: bool) -> bool:
    """ZeRO's `partitioned` steps wait for the device, so no graph can hold them."""
    chosen = config.runtime.cuda_graphs
    if chosen and partitioned:
        warn("runtime.cuda_graphs has no effect on fine-tuning under ZeRO 1 or 2.")
    return world.device.type == "cuda" and not partitioned and (world.size == 1 if chosen is None else chosen)


class GraphedEngine:
    """An engine's steps on fixed buffers. The first steps are real and eager.

    The engine is built on the stream of the capture, because DDP's gradient nodes remember theirs.
    """

    def __init__(self, make_engine: Callable[[], Engine], world: World) -> None:
        self.make_engine, self.world, self.stream = make_engine, world, torch.cuda.Stream()
        with self._on_own_stream():
            self.engine = make_engine()
        self.eager_left = EAGER_STEPS if world.size == 1 else EAGER_STEPS_ON_RANKS
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: Batch = {}
        self.outputs: Metrics = {}
        self.failed, self.steps_taken = False, 0

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.engine.optimizer

    def set_lr(self, fraction_of_peak: float) -> None:
        self.rate = fraction_of_peak
        self.engine.set_lr(fraction_of_peak)

    def optimizer_state(self) -> dict[str, Tensor]:
        return self.engine.optimizer_state()

    def load_optimizer_state(self, tensors: Mapping[str, Tensor], step: int) -> None:
        self.steps_taken = step
        self.engine.load_optimizer_state(tensors, step)

    def close(self) -> None:
        self.engine.close()

    def step(self, batch: Batch) -> Metrics:
        if not (self.eager_left or self.graph or self.failed):
            self._capture(batch)
        self.steps_taken += 1
        if self.eager_left:
            self.eager_left -= 1
            return self._warm_up(batch)
        if not self.graph:
            return self.engine.step(batch)
        for name, tensor in batch.items():
            self.inputs[name].copy_(tensor)
        self.graph.replay()
        return self.outputs

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)

    def _warm_up(self, batch: Batch) -> Metrics:
        """The last one looks for waits for the device, which are better found before a capture than in it."""
        mode = torch.cuda.get_sync_debug_mode()
        with self._on_own_stream(), warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode(mode or int(not self.eager_left))
            metrics = self.engine.step(batch)
            torch.cuda.set_sync_debug_mode(mode)
        waits = [each for each in seen if "synchronizing CUDA operation" in str(each.message)]
        self._agree(f"it waits for the device at {waits[0].filename}:{waits[0].lineno}" if waits else None)
        return metrics

    def _capture(self, batch: Batch) -> None:
        graph, inputs = torch.cuda.CUDAGraph(), {name: tensor.clone() for name, tensor in batch.items()}
        try:
            # The loader's pinning thread goes on calling CUDA. A failure would leave the stream current.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
            ):
                self.outputs = self.engine.step(inputs)
            problem = None
        except RuntimeError as error:
            problem = str(error).partition("\n")[0]
        self._agree(problem)
        if self.failed:
            self._replace_engine()
        else:
            self.graph, self.inputs = graph, inputs

    def _agree(self, problem: str | None) -> None:
        """If one rank cannot use a graph, none does."""
        if problems := list(filter(None, self.world.all_gather_object(problem))):
            self.failed = True
            warn(f"The step runs eagerly, because it cannot be a CUDA graph: {problems[0]}")

    def _replace_engine(self) -> None:
        """A capture computes nothing. But neither DDP nor DeepSpeed can go on from half a backward pass."""
        state = self.engine.optimizer_state()
        self.engine.close()
        gc.collect()  # DDP removes its hooks when it is freed, and the failed step's traceback may hold it.
        self.engine = self.make_engine()
        self.engine.load_optimizer_state(state, self.steps_taken)
        self.engine.set_lr(self.rate)
