"""`pytest -m gpu`: the whole product on the best device here. Without CUDA most checks run on the CPU."""

import dataclasses
import signal
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from rcal_dist.distributed.world import alone
from rcal_dist.method import neighbors
from rcal_dist.method.moments import Moments
from rcal_dist.stages.audit import audit
from rcal_dist.training.engine import Engine
from rcal_dist.training.loader import Loader
from tests.method.test_audit import clusters
from tests.pipeline.test_faults import STOPPED, with_fault
from tests.support.commands import Ranks, command_line
from tests.support.runs import model_bytes, scores

pytestmark = pytest.mark.gpu

GPUS = torch.cuda.device_count()
RANKS = 2 if GPUS > 1 else 1
DEVICE = "cuda" if GPUS else "cpu"
needs_cuda = pytest.mark.skipif(not GPUS, reason="needs CUDA")


@pytest.fixture
def command(tiny):
    return "run", *tiny, "runtime.device=auto", "runtime.precision=bf16", "runtime.deterministic=true"


@pytest.mark.parametrize(
    "more",
    [["recipe=rcal", "finetune.zero_stage=2", "data.workers=2"], ["data.resident=true"]],
    ids=["shards", "resident"],
)
def test_every_stage_under_bf16_and_an_exact_resume(command, tmp_path, more):
    command = *command, *more
    Ranks(RANKS, command_line, *command, f"out={tmp_path / 'whole'}").succeed()
    assert scores(tmp_path / "whole")["balanced_top1"] > 50
    for stage in "pretrain", "finetune":
        job = Ranks(RANKS, with_fault, signal.SIGTERM, 0, stage, 9, *command, f"out={tmp_path / 'resumed'}")
        assert set(job.wait()) == {STOPPED}, job.output
    Ranks(RANKS, command_line, *command, f"out={tmp_path / 'resumed'}").succeed()
    assert model_bytes(tmp_path / "resumed") == model_bytes(tmp_path / "whole")


def test_the_stages_of_a_frozen_run_that_reads_the_names(frozen, text_model, tmp_path):
    for device in {"cpu", DEVICE}:
        settings = *frozen, "text.enabled=true", text_model, f"runtime.device={device}"
        Ranks(RANKS, command_line, "run", *settings, f"out={tmp_path / device}").succeed()
    there, here = (scores(tmp_path / device)["estimate"]["balanced_top1"] for device in (DEVICE, "cpu"))
    assert there == pytest.approx(here, abs=2) and there > 80


def forbidding_waits(*arguments):
    def forbidding(method):
        def guarded(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            with mock.patch(
                "torch.cuda.synchronize", side_effect=AssertionError
            ):  # That mode misses this one.
                result = method(*arguments)
            torch.cuda.set_sync_debug_mode("default")
            return result

        return guarded

    Engine.step, Engine.set_lr, Loader.finish = map(forbidding, (Engine.step, Engine.set_lr, Loader.finish))
    command_line(*arguments)


@needs_cuda
@pytest.mark.parametrize(("recipe", "resident"), [("rcal", "false"), ("rcal+", "false"), ("rcal+", "true")])
def test_no_step_waits_for_the_device(command, tmp_path, recipe, resident):
    more = (
        f"recipe={recipe}",
        "runtime.deterministic=false",
        "runtime.cuda_graphs=false",
        f"data.resident={resident}",
        "data.image_size=72",
    )
    job = Ranks(RANKS, forbidding_waits, *command, *more, f"out={tmp_path}")
    assert set(job.wait()) == {0}, job.output


@pytest.mark.parametrize("library", ["faiss", pytest.param("torch", marks=needs_cuda)])
def test_the_device_finds_the_exact_neighbors(library, monkeypatch):
    if library == "torch":
        monkeypatch.setattr(neighbors, "has_gpu_search", lambda: False)
        monkeypatch.setattr(neighbors, "GPU_BLOCK_ELEMENTS", 2**20)
    else:
        assert neighbors.has_gpu_search() == bool(GPUS), "install faiss-gpu"
    vectors = np.random.default_rng(0).normal(size=(3000, 64)).astype(np.float32)
    distances, _ = neighbors.nearest_neighbors(vectors, 20, exact=True, gpu=0 if GPUS else None)
    np.testing.assert_allclose(
        distances, NearestNeighbors(n_neighbors=20).fit(vectors).kneighbors()[0], rtol=1e-5
    )


def test_the_devices_covariance_equals_numpys():
    rows = np.random.default_rng(0).normal(100, 1, (500, 16)).astype(np.float32)
    first, second = (Moments.of(chunk) for chunk in torch.from_numpy(rows).to(DEVICE).split(300))
    factor = first.merge(second).factor()
    np.testing.assert_allclose(factor.T @ factor, np.cov(rows.T), atol=1e-10)


@needs_cuda
def test_the_devices_audit_equals_the_hosts():
    embeddings, labels = clusters()
    labels[:200] = (labels[:200] + 1) % 6
    found = audit(embeddings, labels, 6, dataclasses.replace(alone(), device=torch.device(DEVICE)))
    torch.testing.assert_close(found.score, audit(embeddings, labels, 6, alone()).score, atol=1e-2, rtol=0)


@needs_cuda
def test_cuda_graphs_give_the_bits_of_eager_steps(command, tmp_path):
    for graphs in "true", "false":
        job = Ranks(1, command_line, *command, f"runtime.cuda_graphs={graphs}", f"out={tmp_path / graphs}")
        assert "runs eagerly" not in job.succeed().output
    assert model_bytes(tmp_path / "true") == model_bytes(tmp_path / "false")
