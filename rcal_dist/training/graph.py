"""A whole training step as one CUDA graph, so that the host launches one kernel in place of thousands.

This module has never run on a GPU, although its recipe has.
"""

import warnings

import torch

from rcal_dist.config import Config
from rcal_dist.console import warn
from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.distributed.world import World
from rcal_dist.training.engine import Engine
from rcal_dist.training.task import Metrics

EAGER_STEPS, EAGER_STEPS_ON_RANKS = 3, 11  # Before the capture. DDP settles its buckets in the first ten.


def wanted(config: Config, world: World) -> bool:
    chosen = config.runtime.cuda_graphs
    return world.device.type == "cuda" and (world.size == 1 if chosen is None else chosen)


class GraphedStep:
    """`Engine.step` on fixed buffers. The first steps are real and eager, on the stream of the capture."""

    def __init__(self, engine: Engine, world: World) -> None:
        self.engine, self.stream = engine, torch.cuda.Stream()
        self.eager_left = EAGER_STEPS if world.size == 1 else EAGER_STEPS_ON_RANKS
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: Batch = {}
        self.outputs: Metrics = {}
        self.failed = False

    def __call__(self, batch: Batch) -> Metrics:
        if self.eager_left:
            self.eager_left -= 1
            return self._warm_up(batch)
        if not (self.graph or self.failed):
            self._capture(batch)
        if not self.graph:
            return self.engine.step(batch)
        for name, tensor in batch.items():
            self.inputs[name].copy_(tensor)
        self.graph.replay()
        return self.outputs

    def _warm_up(self, batch: Batch) -> Metrics:
        """The last one looks for waits for the device, which are better found before a capture than in it."""
        mode = torch.cuda.get_sync_debug_mode()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode(mode or int(not self.eager_left))
            metrics = self.engine.step(batch)
            torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(self.stream)
        if waits := [each for each in seen if "synchronizing CUDA operation" in str(each.message)]:
            self._give_up(f"it waits for the device at {waits[0].filename}:{waits[0].lineno}")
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
        except RuntimeError as error:
            self.engine.abandon_step()
            self._give_up(str(error).partition("\n")[0])
        else:
            self.graph, self.inputs = graph, inputs

    def _give_up(self, why: str) -> None:
        self.failed = True
        warn(f"The step runs eagerly, because it cannot be a CUDA graph: {why}")
