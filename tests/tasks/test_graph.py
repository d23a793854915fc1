"""The bookkeeping around a capture, with CUDA mocked. `tests/test_device.py` has the real thing."""

import contextlib
from unittest import mock

import torch

from rcal_dist.training.graph import GraphedStep
from tests.support.jobs import batch_of, job_for
from tests.tasks.test_steps import of_stage


def test_a_failed_capture_says_why_and_loses_no_step(tiny, finished_run, monkeypatch, capsys):
    def weights_after(make_step):
        training = of_stage(job, "finetune")
        with contextlib.closing(training.make_engine()) as engine:
            engine.set_lr(1)
            take_step = make_step(engine)
            for step in range(5):
                take_step(batch_of(training, step))
        return training.loader.task.state_dict()

    def graphed(engine):
        for name in "Stream", "current_stream", "CUDAGraph", "set_sync_debug_mode":
            monkeypatch.setattr(torch.cuda, name, mock.Mock())
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "graph", mock.Mock(side_effect=RuntimeError("not permitted\nmore")))
        return GraphedStep(engine, job.world)

    with job_for(*tiny, f"out={finished_run}") as job:
        eager = weights_after(lambda engine: engine.step)
        torch.testing.assert_close(weights_after(graphed), eager, atol=0, rtol=0)
    assert capsys.readouterr().err.count("cannot be a CUDA graph: not permitted") == 1
