"""What release 0.1 stored opens, resumes, predicts the same and is not trained again."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch

import rcal_dist
from tests.release.record import SETTINGS
from tests.support.commands import succeeds
from tests.support.datasets import contents, summary
from tests.support.runs import assert_close_weights, logged, model_bytes, read_rows, scores

FINISHED = Path("finished")


def assert_predicts_as_released(found):
    expected = pd.read_csv("predictions.csv")
    assert list(found["label"]) == list(expected["label"])
    np.testing.assert_allclose(found["probability"], expected["probability"], atol=1e-4)


def images():
    return [row["path"] for row in read_rows(Path("predictions.csv"))]


def test_datasets_open_whole(released):
    assert json.loads(Path("inspect.json").read_text()).items() <= summary("packed", "--verify").items()
    packed = contents(Path("packed"))
    assert {key: data for key, _, data in packed} == {
        path.removeprefix("images/"): Path(path).read_bytes() for path in images()
    }
    assert [sample[1:] for sample in contents(Path("indexed"))] == [sample[1:] for sample in packed]


@pytest.mark.parametrize("settings", [["finished"], ["finished/config.yaml"], [*SETTINGS, "out=finished"]])
def test_a_finished_run_is_not_trained_again(released, settings):
    before = model_bytes(FINISHED), scores(FINISHED), logged(FINISHED, "finetune", "time")
    for _ in range(2):
        output = succeeds("run", *settings).output
        assert "pretrain: up to date" in output and "finetune: up to date" in output
    kept = {key: scores(FINISHED)[key] for key in before[1]}
    assert (model_bytes(FINISHED), kept, logged(FINISHED, "finetune", "time")) == before


def test_a_finished_run_reports_lends_its_pretraining_and_takes_corrections(released):
    succeeds("report", "finished")
    succeeds("sync", "finished")
    succeeds("relabel", "packed", "audit/samples.csv", "corrected", "--label-column=suggested_label")
    succeeds("embed", *SETTINGS, "pretrain.reuse=finished", "out=borrower")
    output = succeeds("run", "finished", "data.train=corrected").output
    assert "pretrain: up to date" in output and "embed: up to date" in output
    assert "embed: up to date" in succeeds("embed", "borrower").output


@pytest.mark.parametrize(("run", "stage"), [("pretraining", "pretrain"), ("finetuning", "finetune")])
def test_a_stopped_run_goes_on_to_the_released_result(released, run, stage):
    step = max(logged(Path(run), stage))
    assert f"{stage}: resuming at step {step}" in succeeds("run", run).output
    assert logged(Path(run), stage) == pytest.approx(logged(FINISHED, stage), abs=1e-3)
    assert_close_weights(Path(run), FINISHED, 1e-3, "pretrain/backbone.safetensors")
    # The prototypes that join the head after training are today's.
    found, expected = rcal_dist.load_model(run), rcal_dist.load_model(FINISHED)
    if stage == "finetune":
        torch.testing.assert_close(
            found.encoder.state_dict(), expected.encoder.state_dict(), atol=1e-3, rtol=0
        )
    assert (found.predict(images()).label == expected.predict(images()).label).mean() > 0.9


@pytest.mark.parametrize("source", ["finished", "export", "export/model.safetensors"])
def test_models_predict_the_same(released, source):
    succeeds("predict", source, "images", "--out=again.csv")
    assert_predicts_as_released(pd.read_csv("again.csv"))
    assert_predicts_as_released(rcal_dist.load_model(source).predict(images()))
    assert pd.read_csv("again.csv").outlier_probability.isna().all(), "it was trained without"


@pytest.mark.parametrize("exported_again", [False, True])
def test_exports_predict_the_same(released, exported_again):
    if exported_again:
        succeeds("export", "finished", "--out=export")
    model = rcal_dist.load_model("export")
    pixels = model.preprocess(images())
    logits = onnxruntime.InferenceSession("export/model.onnx").run(["logits"], {"images": pixels.numpy()})[0]
    probability, label = torch.from_numpy(logits).softmax(1).max(1)
    assert_predicts_as_released({"label": np.array(model.classes)[label], "probability": probability})

    backbone = timm.create_model("local-dir:export/timm", pretrained=True)
    torch.testing.assert_close(backbone.state_dict(), model.encoder.backbone.state_dict())


def test_the_mlflow_model_loads_beside_this_package(released):
    script = """
import pathlib, mlflow, pandas, rcal_dist
images = [pathlib.Path(path).read_bytes() for path in pandas.read_csv("predictions.csv").path]
mlflow.pyfunc.load_model("export/mlflow").predict(pandas.DataFrame({"image": images})).to_csv("found.csv")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_predicts_as_released(pd.read_csv("found.csv"))
