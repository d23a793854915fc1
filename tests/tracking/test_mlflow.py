import contextlib
import http.server
import json
import os
import shutil
import signal
import subprocess
import threading
import urllib.request
from pathlib import Path

import mlflow
import pytest

from rcal_dist.data.dataset import Dataset
from tests.support.commands import BIN, ERM, Ranks, command_line, free_port, refused, succeeds, wait_until
from tests.support.runs import logged, scores
from tests.support.servers import serving


def only_run(uri, name):
    client = mlflow.MlflowClient(uri)
    experiment = client.get_experiment_by_name("rcal")
    runs = client.search_runs([experiment.experiment_id], f"run_name = '{name}'") if experiment else []
    assert len(runs) <= 1
    return client, runs[0] if runs else None


def delivered(uri, name, metric):
    client, run = only_run(uri, name)
    return (
        {entry.step: entry.value for entry in client.get_metric_history(run.info.run_id, metric)}
        if run
        else {}
    )


def test_four_ranks_and_a_changed_resume_are_one_run(tiny, datasets, tmp_path):
    out = tmp_path / "run"
    command = "run", *tiny, "tracking.enabled=true", "pretrain.epochs=1", "finetune.epochs=1", f"out={out}"
    Ranks(4, command_line, *command).succeed()
    succeeds(*command, "calibrate.gamma=0.25")

    client, run = only_run(f"sqlite:///{tmp_path}/mlflow.db", "run")
    assert run.info.status == "FINISHED"
    assert (run.data.params["calibrate.gamma"], run.data.tags["changed.calibrate.gamma"]) == ("0.1", "0.25")
    assert (run.data.params["ranks"], run.data.tags["changed.ranks"]) == ("4", "1")
    assert run.data.params["dataset_fingerprint"] == Dataset(datasets / "train").fingerprint
    assert run.data.metrics["evaluate/top1"] == scores(out)["top1"]
    assert {
        "pretrain/knn_top1",
        "embed/seconds",
        "calibrate/seconds",
        "finetune/drift",
    } <= run.data.metrics.keys()
    assert "report.html" in [file.path for file in client.list_artifacts(run.info.run_id)]
    model = client.download_artifacts(run.info.run_id, "finetune/model.safetensors", tmp_path)
    assert Path(model).read_bytes() == (out / "model/model.safetensors").read_bytes()


def test_two_jobs_create_one_store_and_a_long_setting_arrives_whole(tiny, tmp_path):
    milestones = list(range(1000, 3000))
    settings = *tiny, "tracking.enabled=true", *ERM, f"finetune.milestones={milestones}"
    assert len(settings[-1]) > 10_000
    for job in [Ranks(1, command_line, "run", *settings, f"out={tmp_path / name}") for name in "ab"]:
        job.succeed()
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    for name in "ab":
        assert delivered(uri, name, "finetune/loss") == logged(tmp_path / name, "finetune")
    client, run = only_run(uri, "a")
    settings = client.download_artifacts(run.info.run_id, "settings/1.json", tmp_path)
    assert json.loads(Path(settings).read_text())["finetune.milestones"] == milestones


@contextlib.contextmanager
def mlflow_server(folder, port):
    def answers():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2)

    options = f"--port={port}", "--workers=1", f"--backend-store-uri=sqlite:///{folder}/server.db"
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [BIN / "mlflow", "server", "--host=127.0.0.1", *options]
    server = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True)
    try:
        wait_until(answers)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_real_server_is_stopped_and_started_in_mid_run(tiny, tmp_path):
    port, out = free_port(), tmp_path / "run"
    uri = f"http://127.0.0.1:{port}"
    settings = "tracking.enabled=true", f"tracking.uri={uri}", "pretrain.epochs=100000", f"out={out}"
    job = None
    try:
        with mlflow_server(tmp_path, port):
            job = Ranks(1, command_line, "run", *tiny, *settings)
            wait_until(lambda: delivered(uri, "run", "pretrain/loss"))
        before_outage = max(logged(out, "pretrain"))
        wait_until(lambda: "Connection" in (out / "tracking/mlflow_sync.log").read_text())
        wait_until(lambda: max(logged(out, "pretrain")) > before_outage + 10)
        with mlflow_server(tmp_path, port):
            wait_until(lambda: before_outage + 10 in delivered(uri, "run", "pretrain/loss"))
            job.processes[0].terminate()
            assert job.wait() == [75], job.output
            assert delivered(uri, "run", "pretrain/loss") == logged(out, "pretrain")
            assert only_run(uri, "run")[1].info.status == "KILLED"
    finally:
        if job:
            job.processes[0].kill()


@pytest.mark.parametrize("trouble", ["refuses", "answers 500", "stalls"])
def test_a_job_ends_although_the_server_never_recovers(tiny, finished_run, tmp_path, monkeypatch, trouble):
    released = threading.Event()

    class Troubled(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            released.wait() if trouble == "stalls" else self.send_error(500)

    out = shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(out / "evaluate")
    with serving(Troubled) as server:
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}" if trouble == "refuses" else server.url
        )
        assert "rcal sync" in succeeds("run", *tiny, "tracking.enabled=true", f"out={out}").output
        assert "Exception" in (out / "tracking/mlflow_sync.log").read_text(), "it gave up, and was not killed"
        released.set()
        assert "did not take the run" in refused("sync", out)

    uri = f"sqlite:///{tmp_path}/later.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    succeeds("sync", out)
    succeeds("sync", out)
    assert delivered(uri, "run", "finetune/loss") == logged(out, "finetune")
