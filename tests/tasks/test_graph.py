"""The bookkeeping around a capture, with CUDA mocked. `tests/test_device.py` has the real thing."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch

from rcal_dist.config import load_config
from rcal_dist.distributed.world import alone
from rcal_dist.training import graph
from tests.support.commands import Ranks
from tests.support.jobs import batch_of, job_for
from tests.tasks.test_steps import of_stage


def capture_that_fails_in_mid_backward(task):
    """A real capture computes nothing, so what this one's forward pass changed is put back."""

    def fail(gradient):
        raise RuntimeError("not permitted\nmore")

    @contextlib.contextmanager
    def capture(*_, **__):
        before = [buffer.clone() for buffer in task.buffers()]
        hook = next(task.parameters()).register_hook(fail)
        try:
            yield
        finally:
            hook.remove()
            torch._foreach_copy_(list(task.buffers()), before)

    return capture


def loses_no_step(*settings):
    def state_after(stage, graphed):
        training = of_stage(job, stage)
        task, streams = training.loader.task.train(), []

        @contextlib.contextmanager
        def on_stream(stream):
            streams.append(stream)
            yield
            streams.pop()

        def make_engine():
            built_on.append(list(streams))
            return training.make_engine()

        mocks = {
            name: mock.Mock() for name in ("Stream", "current_stream", "CUDAGraph", "set_sync_debug_mode")
        }
        mocks |= {"get_sync_debug_mode": int, "stream": on_stream}
        built_on = []
        with mock.patch.multiple(torch.cuda, **mocks, graph=capture_that_fails_in_mid_backward(task)):
            engine = graph.GraphedEngine(make_engine, job.world) if graphed else training.make_engine()
            assert not graphed or built_on == [[engine.stream]]
            with contextlib.closing(engine):
                for step in range(4):
                    engine.set_lr(0.5)
                    engine.step(batch_of(training, step))
        return task.state_dict()

    graph.EAGER_STEPS_ON_RANKS = 2
    with job_for(*settings) as job:
        for stage in "pretrain", "finetune":
            torch.testing.assert_close(state_after(stage, True), state_after(stage, False), atol=0, rtol=0)


def test_a_failed_capture_says_why_and_loses_no_step_under_ddp_and_zero(tiny, finished_run):
    job = Ranks(2, loses_no_step, *tiny, "finetune.zero_stage=2", f"out={finished_run}").succeed()
    assert job.output.count("cannot be a CUDA graph: not permitted\n") == 2


def test_no_graph_is_tried_under_zero(capsys):
    world = replace(alone(), device=torch.device("cuda"))
    usual, asked = (load_config({"data.train": "x", "runtime.cuda_graphs": on}) for on in (None, True))
    assert graph.wanted(usual, world, partitioned=False) and not graph.wanted(usual, world, partitioned=True)
    assert not capsys.readouterr().err
    assert not graph.wanted(asked, world, partitioned=True) and "ZeRO" in capsys.readouterr().err
