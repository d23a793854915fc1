"""`pytest -m gpu`: the whole product on the best device here. Without CUDA the same checks run on the CPU."""

import signal

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from rcal_dist.method.neighbors import has_gpu_search, nearest_neighbors
from tests.pipeline.test_faults import STOPPED, with_fault
from tests.support.commands import Ranks, command_line
from tests.support.runs import model_bytes, scores

pytestmark = pytest.mark.gpu

GPUS = torch.cuda.device_count()
RANKS = 2 if GPUS > 1 else 1


@pytest.mark.parametrize(
    "more", [["finetune.zero_stage=2", "data.workers=2"], ["data.resident=true"]], ids=["shards", "resident"]
)
def test_every_stage_under_bf16_and_an_exact_resume(tiny, tmp_path, more):
    command = (
        "run",
        *tiny,
        *more,
        "runtime.device=auto",
        "runtime.precision=bf16",
        "runtime.deterministic=true",
    )
    Ranks(RANKS, command_line, *command, f"out={tmp_path / 'whole'}").succeed()
    assert scores(tmp_path / "whole")["balanced_top1"] > 50
    for stage in "pretrain", "finetune":
        job = Ranks(RANKS, with_fault, signal.SIGTERM, 0, stage, 9, *command, f"out={tmp_path / 'resumed'}")
        assert set(job.wait()) == {STOPPED}, job.output
    Ranks(RANKS, command_line, *command, f"out={tmp_path / 'resumed'}").succeed()
    assert model_bytes(tmp_path / "resumed") == model_bytes(tmp_path / "whole")


def test_faiss_on_the_device_finds_the_exact_neighbours():
    assert has_gpu_search() == bool(GPUS), "install faiss-gpu"
    vectors = np.random.default_rng(0).normal(size=(3000, 64)).astype(np.float32)
    distances, _ = nearest_neighbors(vectors, 20, exact=True, gpu=0 if GPUS else None)
    np.testing.assert_allclose(
        distances, NearestNeighbors(n_neighbors=20).fit(vectors).kneighbors()[0], rtol=1e-5
    )
