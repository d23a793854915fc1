import os
from unittest import mock

import pytest

from rcal_dist.distributed import cores, launcher

STEP = {
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "3(x2),1",
    "SLURM_STEP_NODELIST": "gpu[07-08,12]",
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "PATH": "",
}


def as_task(rank, node, local_rank, **more):
    own = {"SLURM_PROCID": str(rank), "SLURM_NODEID": str(node), "SLURM_LOCALID": str(local_rank)}
    return mock.patch.dict(os.environ, STEP | own | more)


@pytest.mark.parametrize(("task", "place"), [((4, 1, 1), (4, 7, 1, 3)), ((6, 2, 0), (6, 7, 0, 1))])
def test_the_tasks_of_srun_are_the_ranks_of_one_job(task, place):
    with as_task(*task):
        assert launcher.place() == place
        assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == ("gpu07", "24141")


@pytest.mark.parametrize("more", [{"RANK": "0"}, {"SLURM_PTY_PORT": "1"}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_launcher_or_a_shell_under_srun_is_left_alone(more):
    with as_task(4, 1, 1, **more):
        assert launcher.place() == (0, 1, 0, 1)


ALL = frozenset(range(16))


@pytest.mark.parametrize(
    ("own", "others", "quota", "slurm", "share"),
    [
        (ALL, [ALL] * 3, "max 100000", None, 4),
        ({0, 1, 2, 3}, [{4, 5, 6, 7}] * 3, "max 100000", None, 4),
        (ALL, [ALL], "600000 100000", None, 3),
        (ALL, [ALL], "max 100000", "4", 2),
        (ALL, [], "50000 100000", None, 1),
    ],
    ids=["shared", "bound by srun", "a container's quota", "allocated but not bound", "half a core"],
)
def test_a_ranks_share_of_the_cores(monkeypatch, tmp_path, own, others, quota, slurm, share):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(cores, "own_cpus", lambda: own)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", slurm or "64")
    assert cores.cores(others) == share
