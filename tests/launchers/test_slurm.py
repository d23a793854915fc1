import subprocess
import sys
import time

import pytest

from tests.support import slurm
from tests.support.commands import BIN, wait_until
from tests.support.runs import logged, model_bytes

pytestmark = pytest.mark.skipif(bool(slurm.unavailable()), reason=str(slurm.unavailable()))


@pytest.fixture(scope="module")
def cluster():
    with slurm.cluster() as started:
        started.environment["PYTHON"] = sys.executable
        yield started


def submit(cluster, script, folder, *arguments, options=()):
    folder.mkdir()
    return cluster.call(
        "sbatch", "--parsable", "--nodes=2", "--output=log", *options, script, *arguments, cwd=folder
    )


def ended(cluster, number):
    def final():
        time.sleep(0.3)
        job = cluster.job(number)
        return job if job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED") else None

    return wait_until(final, 240)


@pytest.mark.parametrize(
    ("launcher", "signal"),
    [("torchrun", ["--signal=USR1", "--batch"]), ("deepspeed", ["--signal=TERM", "--full"])],
    ids=["time-limit warning", "pre-emption"],
)
def test_a_signalled_job_requeues_and_loses_nothing(
    cluster, launchers, longer, undisturbed, tmp_path, launcher, signal
):
    folder = tmp_path / "my job"
    number = submit(cluster, launchers / f"slurm-{launcher}.sbatch", folder, "run", *longer, "out=my run")
    wait_until(lambda: logged(folder / "my run", "finetune"))
    cluster.call("scancel", *signal, number)
    job, log = ended(cluster, number), (folder / "log").read_text()
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), log
    assert "finetune was saved at step" in log
    assert model_bytes(folder / "my run") == undisturbed


def test_a_failure_is_not_requeued(cluster, launchers, tmp_path):
    number = submit(cluster, launchers / "slurm-torchrun.sbatch", tmp_path / "job", "run", "epoch=1")
    job = ended(cluster, number)
    assert (job["JobState"], job["Restarts"]) == ("FAILED", "0")
    assert "Unknown setting epoch" in (tmp_path / "job/log").read_text()


def test_a_cancelled_job_is_not_requeued(cluster, launchers, longer, tmp_path):
    number = submit(cluster, launchers / "slurm-torchrun.sbatch", tmp_path / "job", "run", *longer, "out=run")
    wait_until(lambda: cluster.call("squeue", "--noheader", "--steps", f"{number}.0"))
    cluster.call("scancel", number)
    job = ended(cluster, number)
    assert (job["JobState"], job["Restarts"]) == ("CANCELLED", "0")


def test_srun_makes_one_job_of_its_tasks(cluster, longer, undisturbed, tmp_path):
    command = "srun", "--ntasks=2", BIN / "rcal", "run", *longer, f"out={tmp_path}"
    result = subprocess.run(command, env=cluster.environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("balanced_top1") == 1
    assert model_bytes(tmp_path) == undisturbed
