"""GPUs are mocked here: these check what rcal decides and says, not CUDA."""

import functools
import os
from unittest import mock

import numpy as np
import pytest
import torch

from rcal_dist.config.schema import Runtime
from rcal_dist.data.loading.prefetch import prefetch
from rcal_dist.distributed import hardware, process
from rcal_dist.distributed.launcher import Place
from rcal_dist.distributed.world import alone
from rcal_dist.errors import UserError
from rcal_dist.method import neighbors, search
from tests.support.commands import rcal


def with_gpus(monkeypatch, count, usable=True, capability=(8, 0)):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 3)])
def test_a_rank_takes_its_own_gpu_or_the_only_one_that_it_sees(monkeypatch, visible, index):
    with_gpus(monkeypatch, visible)
    with mock.patch.dict(os.environ), process.restored():
        assert hardware.claim_device(Runtime(), Place(3, 4, 3, 4)) == torch.device("cuda", index)
        assert os.environ["LOCAL_RANK"] == str(index)


def test_two_ranks_on_one_gpu_are_refused():
    first, second = (hardware.Claim("node", frozenset(), gpu) for gpu in "ab")
    hardware.require_a_gpu_each([first, second])
    with pytest.raises(UserError, match="3 ranks, but only 2 CUDA devices"):
        hardware.require_a_gpu_each([first, second, first])


def test_a_driver_that_is_too_old_is_named(monkeypatch, capsys, tmp_path):
    with_gpus(monkeypatch, 1, usable=False)
    assert hardware.claim_device(Runtime(), Place(0, 1, 0, 1)).type == "cpu"
    assert "RUNS ON THE CPU" in capsys.readouterr().err
    with pytest.raises(UserError, match="the driver is older"):
        hardware.claim_device(Runtime(device="cuda"), Place(0, 1, 0, 1))
    result = rcal("doctor", f"out={tmp_path}", "tracking.enabled=false")
    assert result.code == 1
    assert "FAIL  device" in result.output


def test_a_gpu_that_torch_has_no_kernels_for_is_named(monkeypatch, tmp_path):
    with_gpus(monkeypatch, 1, capability=(7, 0))
    with pytest.raises(UserError, match=r"no kernels for a GPU of compute capability 7\.0"):
        hardware.claim_device(Runtime(device="cuda"), Place(0, 1, 0, 1))
    assert "FAIL  device" in rcal("doctor", f"out={tmp_path}", "tracking.enabled=false").output


def test_a_job_has_true_fp32_and_attention_that_repeats(monkeypatch):
    def switches():
        cuda = torch.backends.cuda
        fused = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
        return [torch.backends.cudnn.allow_tf32, *fused]

    with_gpus(monkeypatch, 1)
    with mock.patch.dict(os.environ), process.restored():
        hardware.claim_device(Runtime(deterministic=True), Place(0, 1, 0, 1))
        assert not any(switches()) and torch.backends.cuda.math_sdp_enabled()
    assert all(switches())


def test_faiss_takes_its_gpu_memory_once_and_after_torch_has_freed_its_own(monkeypatch):
    library = mock.Mock()
    library.knn_gpu = lambda resources, queries, rows, k, device: search.knn(queries, rows, k)
    monkeypatch.setattr(neighbors, "faiss", lambda: library)
    monkeypatch.setattr(neighbors, "has_gpu_search", lambda: True)
    monkeypatch.setattr(neighbors, "_gpu_resources", functools.cache(neighbors._gpu_resources.__wrapped__))
    monkeypatch.setattr(torch.cuda, "empty_cache", library.empty_cache)
    for _ in range(3):
        neighbors.nearest_neighbors(np.eye(8, dtype=np.float32), 2, exact=True, gpu=0)
    assert [name for name, *_ in library.method_calls] == ["empty_cache", "StandardGpuResources"]


def key_and_maker(key):
    return {"made": torch.tensor([key, os.getpid()] * 62)}


@pytest.mark.parametrize(("free", "workers"), [(3000, 0), (4000, 1), (8000, 3)])
def test_only_the_workers_that_fit_in_shared_memory_start(monkeypatch, capsys, free, workers):
    monkeypatch.setattr(hardware, "free_shared_memory", lambda: free)
    with prefetch(key_and_maker, range(7), alone(), 3) as batches:
        keys, makers = zip(*(batch["made"][:2].tolist() for batch in batches), strict=True)
    assert list(keys) == list(range(7))
    assert len(set(makers) - {os.getpid()}) == workers
    assert ("--shm-size" in capsys.readouterr().err) == (workers < 3)


def test_the_doctor_checks_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "free_shared_memory", lambda: 2**26)
    result = rcal("doctor", f"out={tmp_path}", "data.workers=4", "tracking.enabled=false")
    assert "FAIL  shared memory" in result.output
    assert "--shm-size" in result.output
