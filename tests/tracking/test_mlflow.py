import base64
import contextlib
import http.server
import json
import os
import shutil
import signal
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import mlflow
import pytest

import rcal_dist
from rcal_dist.data.dataset import Dataset
from rcal_dist.tracking.mlflow_store import connect, experiment_name
from rcal_dist.tracking.mlflow_sync import deliver
from tests.support.commands import (
    BIN,
    Ranks,
    command_line,
    free_port,
    rcal,
    refused,
    succeeds,
    wait_until,
)
from tests.support.images import COLOURS, picture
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


def test_four_ranks_and_a_resume_on_one_are_one_run(tiny, datasets, tmp_path):
    out = tmp_path / "run"
    settings = (
        *tiny,
        "recipe=rcal",
        "tracking.enabled=true",
        "pretrain.epochs=1",
        "finetune.epochs=1",
        f"out={out}",
    )
    Ranks(4, command_line, "calibrate", *settings).succeed()
    succeeds("run", *settings)

    client, run = only_run(f"sqlite:///{tmp_path}/mlflow.db", "run")
    assert run.info.status == "FINISHED"
    assert {each.dataset.name for each in run.inputs.dataset_inputs} == {"train", "test"}
    assert (run.data.params["ranks"], run.data.tags["changed.ranks"]) == ("4", "1")
    assert run.data.params["dataset_fingerprint"] == Dataset(datasets / "train").labels_digest
    assert run.data.params["resolved.parts"] == "contrastive calibration beta_term mixup two_optimizers"
    assert run.data.params["resolved.finetune.optimizer"] == "sgd"
    assert run.data.metrics["evaluate/top1"] == scores(out)["top1"]
    assert {
        "pretrain/knn_top1",
        "embed/seconds",
        "calibrate/seconds",
        "finetune/drift",
    } <= run.data.metrics.keys()
    assert "report.html" in [file.path for file in client.list_artifacts(run.info.run_id)]
    model = client.download_artifacts(run.info.run_id, "head/model.safetensors", tmp_path)
    assert Path(model).read_bytes() == (out / "model/model.safetensors").read_bytes()


def all_runs(uri):
    """Those that are not deleted, oldest first."""
    client = mlflow.MlflowClient(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client, client.search_runs(experiments, order_by=["start_time ASC"])


def test_training_again_is_another_run_also_when_delivered_later(frozen, datasets, tmp_path):
    out, uri = tmp_path / "run", f"sqlite:///{tmp_path}/mlflow.db"
    succeeds("derive", datasets / "train", tmp_path / "noisy", "--noise=0.3")
    estimates = []
    for train in tmp_path / "noisy", datasets / "train", tmp_path / "noisy":
        succeeds("run", *frozen, f"data.train={train}", f"out={out}")
        estimates.append(scores(out)["estimate"]["low"])
    deliver(out, uri, "rcal")
    client, runs = all_runs(uri)
    assert [Path(run.data.params["data.train"]).name for run in runs] == ["noisy", "train"]
    assert [run.data.metrics["estimate/low"] for run in runs] == estimates[:2]
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    assert len({run.data.metrics["head/loss"] for run in runs}) == 2
    files = [[file.path for file in client.list_artifacts(run.info.run_id)] for run in runs]
    assert "audit" in files[0]
    assert ["report.html" in names for names in files] == [True, False], "the folder holds the first's report"


@pytest.mark.parametrize("deleted", ["run", "experiment"])
def test_what_was_deleted_is_delivered_anew(finished_run, tmp_path, deleted):
    out, uri = shutil.copytree(finished_run, tmp_path / "run"), f"sqlite:///{tmp_path}/mlflow.db"
    deliver(out, uri, "rcal")
    client, (first,) = all_runs(uri)
    client.delete_run(first.info.run_id) if deleted == "run" else client.delete_experiment(
        first.info.experiment_id
    )
    succeeds("run", out)
    deliver(out, uri, "rcal")
    _, (second,) = all_runs(uri)
    assert second.info.run_id != first.info.run_id
    assert (second.info.status, second.data.metrics) == ("FINISHED", first.data.metrics)


@pytest.mark.parametrize("trouble", ["slow", "s3 refuses"])
def test_troubled_uploads_hold_nothing_back(finished_run, tmp_path, monkeypatch, trouble):
    out, uri, received = (
        shutil.copytree(finished_run, tmp_path / "run"),
        f"sqlite:///{tmp_path}/mlflow.db",
        [],
    )

    class Store(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0) if trouble == "slow" else 0)
            time.sleep(6 * (trouble == "slow" and not received))
            received.append(self.path.rpartition("/")[2])
            self.send_response(200 if trouble == "slow" else 403)
            self.end_headers()

    with serving(Store) as server:
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            monkeypatch.setenv(name, "test")
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", server.url)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        root = f"{server.url}/api/2.0/mlflow-artifacts/artifacts" if trouble == "slow" else "s3://bucket"
        connect(uri).create_experiment("rcal", root)
        result = rcal("sync", out)
    assert (result.code, "not uploaded" in result.output) == ((0, False) if trouble == "slow" else (2, True))
    assert "report.html" in received
    _, run = only_run(uri, "run")
    assert (run.info.status, run.data.metrics["evaluate/top1"]) == ("FINISHED", scores(out)["top1"])


def test_a_logged_model_registers_and_serves(frozen, tmp_path, monkeypatch):
    out, uri, port = tmp_path / "run", f"sqlite:///{tmp_path}/mlflow.db", free_port()
    succeeds("run", *frozen, "tracking.enabled=true", "tracking.log_model=true", f"out={out}")
    _, run = only_run(uri, "run")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    mlflow.set_tracking_uri(uri)
    mlflow.register_model(f"runs:/{run.info.run_id}/model", "colours")
    images = [picture(0, COLOURS["red"]), b"no image", picture(1, COLOURS["blue"])]
    texts = [base64.b64encode(image).decode() for image in images]
    expected = rcal_dist.load_model(out).predict(images[::2])["label"].tolist()
    with mlflow_serving(
        tmp_path, port, "models", "serve", "--model-uri=models:/colours/1", "--env-manager=local"
    ):
        for body in (
            {"inputs": {"image": texts}},
            {"inputs": texts},
            {"instances": [{"image": text} for text in texts]},
            {"dataframe_split": {"columns": ["image"], "data": [[text] for text in texts]}},
        ):
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/invocations",
                json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            rows = json.load(urllib.request.urlopen(request), parse_constant=pytest.fail)["predictions"]
            assert [row["label"] for row in rows] == [expected[0], None, expected[1]]
            assert "not an image" in rows[1]["error"]


def test_databricks_gets_an_absolute_experiment_name():
    assert experiment_name("databricks://profile", "rcal") == "/Shared/rcal"
    assert experiment_name("databricks", "/Users/me/rcal") == "/Users/me/rcal"
    assert experiment_name("http://host", "rcal") == "rcal"


def test_two_jobs_create_one_store_and_a_long_setting_arrives_whole(tiny, tmp_path):
    milestones = list(range(1000, 3000))
    settings = *tiny, "tracking.enabled=true", "recipe=erm", f"finetune.milestones={milestones}"
    assert len(settings[-1]) > 10_000
    for job in [Ranks(1, command_line, "run", *settings, f"out={tmp_path / name}") for name in "ab"]:
        job.succeed()
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    for name in "ab":
        assert delivered(uri, name, "finetune/loss") == logged(tmp_path / name, "finetune")
    client, run = only_run(uri, "a")
    settings = client.download_artifacts(run.info.run_id, "settings/1.json", tmp_path)
    assert json.loads(Path(settings).read_text())["finetune.milestones"] == milestones


def mlflow_server(folder, port):
    return mlflow_serving(folder, port, "server", f"--backend-store-uri=sqlite:///{folder}/server.db")


@contextlib.contextmanager
def mlflow_serving(folder, port, *arguments):
    def answers():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2)

    environment = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": f"{BIN}:{os.environ['PATH']}",
    }
    command = [BIN / "mlflow", *arguments, "--host=127.0.0.1", f"--port={port}", "--workers=1"]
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
