"""Two torchrun agents in network namespaces that the test makes, joined by a cable that it cuts."""

import os
import shutil

import pytest

from benchmarks.rehearsal.nodes import ADDRESSES, ip, two_nodes
from tests.launchers.test_scripts import outcome, start
from tests.support.commands import wait_until
from tests.support.runs import logged, model_bytes

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

TIMEOUT, EXIT_SECONDS = 15, 30


@pytest.fixture
def hosts():
    with two_nodes() as names:
        yield names


def test_a_cut_link_ends_both_nodes_and_the_job_resumes(hosts, launchers, longer, undisturbed, tmp_path):
    def agents():
        command = (
            launchers / "torchrun.sh",
            "run",
            *longer,
            f"runtime.timeout_seconds={TIMEOUT}",
            f"out={tmp_path}",
        )
        shared = {"NODES": 2, "MASTER_ADDR": ADDRESSES[0]}  # The host's name leads to neither address.
        return [
            start("ip", "netns", "exec", host, *command, NODE_RANK=n, **shared)
            for n, host in enumerate(hosts)
        ]

    running = agents()
    try:
        wait_until(lambda: 6 in logged(tmp_path, "finetune"))
        ip("-n", hosts[1], "link", "set", "cable", "down")
        wait_until(lambda: all(agent.poll() is not None for agent in running), TIMEOUT + EXIT_SECONDS)
        assert all(outcome(agent)[0] for agent in running)

        ip("-n", hosts[1], "link", "set", "cable", "up")
        running = agents()
        results = [outcome(agent) for agent in running]
    finally:
        for agent in running:
            agent.terminate()
    assert [code for code, _ in results] == [0, 0], results
    assert "finetune: resuming at step" in results[0][1]
    assert model_bytes(tmp_path) == undisturbed
