import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support.commands import BIN, ROOT, free_port, wait_until
from tests.support.images import write_file
from tests.support.runs import logged, model_bytes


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


# Stands in for pdsh and ssh: each host's command runs here, in a bare environment and a session of its own.
PDSH = """#!{python}
import re, subprocess, sys
hosts, command = sys.argv[-2].split(","), sys.argv[-1]
commands = [re.sub("%(.)", lambda m: {{"n": str(n), "%": "%"}}[m[1]], command) for n in range(len(hosts))]
bare = {{"PATH": "/usr/bin"}}
nodes = [subprocess.Popen(["bash", "-c", each], env=bare, start_new_session=True) for each in commands]
sys.exit(max(node.wait() for node in nodes))
"""


def test_over_pdsh_variables_arrive_and_term_saves(launchers, longer, tmp_path, in_tmp_path):
    hostfile = write_file(tmp_path / "hosts", "127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    write_file(tmp_path / "pdsh", PDSH.format(python=sys.executable)).chmod(0o755)
    out, secret = tmp_path / "100% $mine; run", "it's $5 %n"
    job = start(
        *(launchers / "deepspeed.sh", hostfile, "run", *longer, "pretrain.epochs=10000", f"out={out}"),
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        MASTER_PORT=free_port(),
        GLOO_SOCKET_IFNAME="lo",
        AWS_SECRET_ACCESS_KEY=secret,
    )
    try:
        wait_until(lambda: logged(out, "pretrain") or job.poll() is not None)
        processes = psutil.Process(job.pid).children(recursive=True)
        ranks = [process.environ() for process in processes if "RANK" in process.environ()]
    finally:
        job.terminate()
    code, output = outcome(job)
    assert (code, "pretrain was saved at step" in output) == (75, True), output
    assert {(own["RANK"], own["AWS_SECRET_ACCESS_KEY"]) for own in ranks} == {("0", secret), ("1", secret)}
    assert not list(tmp_path.glob(".rcal-stop*"))


@pytest.mark.parametrize(
    ("variables", "gres", "ranks"),
    [({"SLURM_GPUS_PER_NODE": "a100:4"}, "N/A", 4), ({}, "gres/gpu:h100:2", 2), ({}, "N/A", 8)],
)
def test_a_whole_node_runs_a_rank_for_each_gpu_that_was_asked_for(
    launchers, tmp_path, variables, gres, ranks
):
    for name, answer in ("scontrol", "n1"), ("squeue", gres):
        write_file(tmp_path / name, f"#!/bin/sh\necho {answer}\n").chmod(0o755)
    script = 'set -euo pipefail; source "$0"; describe_job; echo "$RANKS_PER_NODE"'
    job = {"SLURM_JOB_NODELIST": "n1", "SLURM_JOB_ID": 1, "SLURM_GPUS_ON_NODE": 8, "SLURM_CPUS_ON_NODE": 64}
    job |= variables | {"MASTER_ADDR": "127.0.0.1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert outcome(start("bash", "-c", script, launchers / "slurm-common.sh", **job)) == (0, f"{ranks}\n")
