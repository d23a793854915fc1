import os
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import BIN, ROOT, free_port
from tests.support.images import write_file
from tests.support.runs import model_bytes


def start(*command, **variables):
    environment = (
        os.environ | {"PYTHON": sys.executable} | {name: str(value) for name, value in variables.items()}
    )
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def outcome(process):
    output = process.communicate(timeout=240)[0]
    return process.returncode, output


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck():
    subprocess.run(["shellcheck", "-x", ".ci/run", *ROOT.glob("launchers/*")], cwd=ROOT, check=True)


def test_hadolint():
    subprocess.run([BIN / "hadolint", ROOT / "docker/Dockerfile"], check=True)


def test_several_nodes_without_a_head_node_are_an_error(launchers, tmp_path):
    hostfile = write_file(tmp_path / "hosts", "# no nodes\n")
    silent_scontrol = write_file(tmp_path / "scontrol", "#!/bin/sh\n")
    silent_scontrol.chmod(0o755)
    describe = "bash", "-c", 'set -euo pipefail; source "$0"; describe_job', launchers / "slurm-common.sh"
    for process in (
        start(launchers / "torchrun.sh", "run", NODES=2, NODE_RANK=1),
        start(launchers / "deepspeed.sh", hostfile, "run"),
        start(*describe, SLURM_JOB_NODELIST="n[1-2]", PATH=f"{tmp_path}:{os.environ['PATH']}"),
    ):
        code, output = outcome(process)
        assert code == 2
        assert "head node" in output


def test_the_deepspeed_hostfile_script(launchers, longer, undisturbed, tmp_path):
    hostfile = write_file(tmp_path / "my hosts", "127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    command, port = (
        [launchers / "deepspeed.sh", hostfile, "run", *longer, f"out={tmp_path / 'my run'}"],
        free_port(),
    )
    for process in [start(*command, NODE_RANK=node, MASTER_PORT=port) for node in (0, 1)]:
        code, output = outcome(process)
        assert code == 0, output
    assert model_bytes(tmp_path / "my run") == undisturbed


def test_two_jobs_on_one_machine_do_not_clash(launchers, tiny, tmp_path):
    command = launchers / "torchrun.sh", "pretrain", *tiny
    for process in [start(*command, f"out={tmp_path / name}", RANKS_PER_NODE=2) for name in "ab"]:
        code, output = outcome(process)
        assert code == 0, output
