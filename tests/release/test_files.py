"""What each release stored opens, resumes, predicts the same and is not trained again."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch

import rcal_dist
from rcal_dist.config import load_config
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.run_datasets import dataset_at
from rcal_dist.distributed import hardware
from tests.release.conftest import only
from tests.release.record import ADAPTED, FROZEN, RUN_SETTINGS
from tests.support.commands import succeeds
from tests.support.datasets import contents, labels, summary
from tests.support.runs import assert_close_weights, logged, model_bytes, read_rows, scores

FINISHED = Path("finished")


def assert_predicts_as_released(found, table="predictions.csv", tolerance=1e-4):
    """The same labels, and probabilities to another processor's rounding."""
    expected = pd.read_csv(table)
    assert list(found["label"]) == list(expected["label"])
    np.testing.assert_allclose(found["probability"], expected["probability"], atol=tolerance)
    if "outlier_probability" in expected and "outlier_probability" in found:
        np.testing.assert_allclose(
            found["outlier_probability"], expected["outlier_probability"], atol=10 * tolerance
        )


def images():
    return [row["path"] for row in read_rows(Path("predictions.csv"))]


def test_datasets_open_whole(release):
    assert json.loads(Path("inspect.json").read_text()).items() <= summary("packed", "--verify").items()
    packed = contents(Path("packed"))
    assert {key: data for key, _, data in packed} == {
        path.removeprefix("images/"): Path(path).read_bytes() for path in images()
    }
    assert [sample[1:] for sample in contents(Path("indexed"))] == [sample[1:] for sample in packed]


def assert_not_trained_again(run, *arguments):
    def state():
        times = [logged(run, stage, "time") for stage in ("pretrain", "finetune", "head")]
        return model_bytes(run), times

    before, scored = state(), scores(run)
    for _ in range(2):
        assert "up to date" in succeeds("run", *arguments).output
    assert state() == before
    assert {key: scores(run)[key] for key in scored} == scored


@pytest.mark.parametrize("given", ["finished", "finished/config.yaml", None])
def test_a_finished_run_is_not_trained_again(release, given, audit_as_released):
    as_then = ["parts.teacher=false"] if release == "0.1" else []  # Its recipe had none.
    settings = [given] if given else [*RUN_SETTINGS[release], *as_then, "out=finished"]
    assert_not_trained_again(FINISHED, *settings)


@only("0.1")
def test_a_command_that_now_means_another_recipe_keeps_the_earlier_model(release):
    before = model_bytes(FINISHED)
    assert (
        "finetune: changed: parts.teacher" in succeeds("run", *RUN_SETTINGS[release], "out=finished").output
    )
    assert "head: up to date" in succeeds("run", "finished", "parts.teacher=false").output
    assert model_bytes(FINISHED) == before


@only("0.2")
@pytest.mark.parametrize("by_folder", [True, False])
def test_frozen_and_adapted_runs_are_not_trained_again(release, by_folder, audit_as_released):
    decided = [*FROZEN, "data.decisions=frozen/review/decisions.sqlite"]
    for run, settings in ("frozen", decided), ("adapted", ADAPTED):
        assert_not_trained_again(Path(run), *([run] if by_folder else [*settings, f"out={run}"]))


@only("0.2")
def test_a_run_keeps_its_revised_audit_and_its_estimate(release, audit_as_released):
    before = {name: (FINISHED / name).read_bytes() for name in ("audit/samples.csv", "evaluate/metrics.json")}
    succeeds("run", "finished")
    assert {name: (FINISHED / name).read_bytes() for name in before} == before
    assert "Estimated" in succeeds("evaluate", "finished").output


@only("0.2")
@pytest.mark.parametrize("run", [FINISHED, Path("frozen")])
def test_todays_audit_keeps_the_model_and_the_earlier_findings(release, run):
    model, findings = model_bytes(run), (run / "audit/findings.safetensors").read_bytes()
    assert "rcal has a newer audit" in succeeds("run", run).output
    assert model_bytes(run) == model and "estimate" in scores(run)
    assert [file.read_bytes() for file in run.glob("previous/audit-*/findings.safetensors")].count(
        findings
    ) == 1


def test_a_finished_run_reports_lends_its_pretraining_and_takes_corrections(release):
    succeeds("report", "finished")
    succeeds("sync", "finished")
    succeeds("relabel", "packed", "audit/samples.csv", "corrected", "--label-column=suggested_label")
    succeeds("embed", *RUN_SETTINGS[release], "pretrain.reuse=finished", "out=borrower")
    output = succeeds("run", "finished", "data.train=corrected").output
    assert "pretrain: up to date" in output and "embed: up to date" in output
    assert "embed: up to date" in succeeds("embed", "borrower").output


def resume(run, stage, *settings, whole=True):
    step = max(logged(Path(run), stage))
    assert f"{stage}: resuming at step {step}" in succeeds("run", run, *settings).output
    found, expected = logged(Path(run), stage), logged(FINISHED, stage)
    assert found.keys() == expected.keys()
    for later in found.keys() if whole else range(step + 1, step + 5):
        assert found[later] == pytest.approx(expected[later], abs=1e-3 if whole else 1e-4)
    return rcal_dist.load_model(run), rcal_dist.load_model(FINISHED)


def test_stopped_pretraining_goes_on_to_the_released_backbone(release):
    # At the recorded rate so short a training is unstable, and rounding decides where it ends.
    found, expected = resume("pretraining", "pretrain", "finetune.backbone_lr=0.005")
    assert_close_weights(Path("pretraining"), FINISHED, 1e-3, "pretrain/backbone.safetensors")
    # The later stages had not begun, so they are today's.
    assert (found.predict(images()).label == expected.predict(images()).label).mean() > 0.9


def test_stopped_training_goes_on_to_the_released_model(unpack):
    unpack("0.1/without-prototypes.tar.xz")
    found, expected = resume("finetuning", "finetune")
    for part in "encoder", "head":
        ours, theirs = (getattr(model, part).state_dict() for model in (found, expected))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    assert_predicts_as_released(found.predict(images()), tolerance=1e-3)


def test_stopped_training_gets_todays_prototypes(release):
    """They are weighted by the audit of the trained features, which had not run."""
    # With a teacher, another processor's rounding grows ten thousandfold by the end.
    # The release ran on a Xeon with bf16. Older Xeons round otherwise, though they have AVX-512 too.
    whole = release == "0.1" or hardware.has_matrix_units()
    found, expected = resume("finetuning", "finetune", whole=whole)
    if whole:
        torch.testing.assert_close(
            found.encoder.state_dict(), expected.encoder.state_dict(), atol=1e-3, rtol=0
        )
    assert (found.predict(images()).label == expected.predict(images()).label).mean() > 0.9


@only("0.2")
def test_a_run_of_the_papers_recipe_keeps_its_one_optimizer(release):
    for file, old in ("config.yaml", "recipe: rcal+"), ("tracking/events.jsonl", '"recipe": "rcal+"'):
        path = Path("finished", file)
        path.write_text(path.read_text().replace(old, old.replace("+", "")))
    config = load_config("finished")
    assert config.recipe == "rcal" and config.uses("calibration") and not config.uses("two_optimizers")


@only("0.2")
def test_the_cache_is_used(release, monkeypatch):
    monkeypatch.setenv("RCAL_CACHE_DIR", "cache")
    assert (
        "260 images from the cache, 0 to embed"
        in succeeds("embed", *FROZEN, "data.fit=crop", "out=cached").output
    )
    succeeds("embed", *FROZEN, "data.fit=crop", "data.cache_embeddings=false", "out=fresh")
    cached, fresh = (np.load(f"{run}/embed/embeddings.npy") for run in ("cached", "fresh"))
    np.testing.assert_allclose(cached, fresh, atol=1e-3)


@only("0.2")
def test_decisions_hold(release):
    succeeds("run", "frozen")  # A run knows its sources by their paths, and unpacking has moved them.
    succeeds("review", "frozen", "--export=again.csv")
    assert read_rows(Path("again.csv")) == read_rows(Path("decisions.csv"))

    shutil.copy("frozen/review/decisions.sqlite", ".")
    output = succeeds("run", *FROZEN, "data.decisions=decisions.sqlite", "out=new").output
    assert "2 kept, 3 relabelled, 1 dropped" in output
    expected = labels("packed") | {f"green/red {number}.png": "red" for number in range(3)}
    del expected["blue/1.png"]
    for run in "frozen", "new":
        assert {row["key"]: row["label"] for row in read_rows(Path(run, "audit/samples.csv"))} == expected


def assert_model_predicts_as_released(source, table):
    succeeds("predict", source, "images", "--out=again.csv")
    assert_predicts_as_released(pd.read_csv("again.csv"), table)
    assert_predicts_as_released(rcal_dist.load_model(source).predict(images()), table)


@pytest.mark.parametrize("source", ["finished", "export", "export/model.safetensors"])
def test_models_predict_the_same(release, source):
    assert_model_predicts_as_released(source, "predictions.csv")
    assert pd.read_csv("again.csv").outlier_probability.isna().all() == (release == "0.1")


@only("0.2")
def test_frozen_and_adapted_models_predict_the_same(release):
    shutil.rmtree("tiny-resnet")
    shutil.rmtree("tiny-dinov2")
    for source, table in (
        ("frozen", "frozen.csv"),
        ("adapted", "adapted.csv"),
        ("adapted-export", "adapted.csv"),
    ):
        assert_model_predicts_as_released(source, table)


def onnx_predictions(export):
    model = rcal_dist.load_model(export)
    pixels = {"images": model.preprocess(images()).numpy()}
    logits = onnxruntime.InferenceSession(f"{export}/model.onnx").run(["logits"], pixels)[0]
    probability, label = torch.from_numpy(logits).softmax(1).max(1)
    return {"label": np.array(model.classes)[label], "probability": probability}


@pytest.mark.parametrize("exported_again", [False, True])
def test_exports_predict_the_same(release, exported_again):
    if exported_again:
        succeeds("export", "finished", "--out=export")
    assert_predicts_as_released(onnx_predictions("export"))
    backbone = timm.create_model("local-dir:export/timm", pretrained=True)
    torch.testing.assert_close(
        backbone.state_dict(), rcal_dist.load_model("export").encoder.backbone.state_dict()
    )


@only("0.2")
def test_the_export_of_a_transformers_model_predicts_the_same(release):
    assert_predicts_as_released(onnx_predictions("adapted-export"), "adapted.csv")


def test_the_mlflow_model_loads_beside_this_package(release):
    script = """
import pathlib, mlflow, pandas, rcal_dist
images = [pathlib.Path(path).read_bytes() for path in pandas.read_csv("predictions.csv").path]
mlflow.pyfunc.load_model("export/mlflow").predict(pandas.DataFrame({"image": images})).to_csv("found.csv")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_predicts_as_released(pd.read_csv("found.csv"))


@only("0.2")
def test_old_decisions_on_exact_copies_hold(release):
    """Then a row stood for all copies of an image. The release's own file gets three more."""
    for name in "2.png", "3.png":
        shutil.copy(f"images/blue/{name}", f"images/blue/copy of {name}")
    succeeds("pack", "images", "with copies")
    hashes = {row["key"]: row["hash"] for row in Dataset(Path("with copies")).table().to_pylist()}
    rows = [("blue/2.png", "blue"), ("blue/copy of 2.png", None), ("blue/3.png", None)]
    with closing(sqlite3.connect(path := Path("frozen/review/decisions.sqlite"))) as db, db:
        for key, label in rows:
            action = db.execute("INSERT INTO actions VALUES (NULL, 1, 0, NULL)").lastrowid
            image = np.uint64(hashes[key]).view(np.int64).item()
            db.execute("INSERT INTO decisions VALUES (?, ?, ?, 'blue', ?)", [action, image, key, label])
    before = path.read_bytes()
    succeeds("embed", *FROZEN, "data.train=with copies", f"data.decisions={path}", "out=new")
    left_out = hashes.keys() - labels(dataset_at(Path("new")).folder).keys()
    assert left_out == {"blue/1.png", "blue/copy of 2.png", "blue/3.png", "blue/copy of 3.png"}
    assert path.read_bytes() == before
