"""Each exported form, in its own runtime, gives evaluation's predictions."""

import io
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import rcal_dist
from rcal_dist.models.classifier import Classifier
from rcal_dist.models.encoder import Encoder
from tests.support.commands import refused, succeeds
from tests.support.datasets import contents
from tests.support.images import write_file
from tests.support.runs import scores


@pytest.fixture(scope="module")
def exported(hostile_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    succeeds("export", hostile_run, "--out", out)
    return out


@pytest.fixture(scope="module")
def test_set(hostile_run):
    _, labels, images = zip(*contents(hostile_run.parent / "dataset"), strict=True)
    return np.array(labels), list(images)


@pytest.fixture(scope="module")
def expected(hostile_run, test_set):
    return rcal_dist.load_model(hostile_run).predict(test_set[1])


def test_load_model_reproduces_each_classs_score(hostile_run, exported, test_set, expected):
    labels, images = test_set
    for name, row in scores(hostile_run)["per_class"].items():
        assert 100 * np.mean(expected.label[labels == name] == name) == pytest.approx(row["top1"])
    assert expected.label.nunique() == 4
    pd.testing.assert_frame_equal(rcal_dist.load_model(exported).predict(images), expected)


def test_onnx_runtime_with_the_stated_preprocessing(exported, test_set, expected):
    about = json.loads((exported / "model.json").read_text())

    def prepared(data):
        image = Image.open(io.BytesIO(data)).convert("RGB")
        side = round(min(image.size) * about["crop_fraction"])
        left, top = ((length - side) // 2 for length in image.size)
        square = image.crop((left, top, left + side, top + side))
        return (
            np.asarray(square.resize([about["image_size"]] * 2, Image.BICUBIC), "f").transpose(2, 0, 1) / 255
        )

    session = onnxruntime.InferenceSession(exported / "model.onnx")
    assert (
        json.loads(session.get_modelmeta().custom_metadata_map["rcal"]) | {"digest": about["digest"]} == about
    )
    images = np.stack([prepared(data) for data in test_set[1]])
    logits = torch.from_numpy(session.run(["logits"], {"images": images})[0])
    assert [about["classes"][label] for label in logits.argmax(1)] == expected.label.tolist()
    np.testing.assert_allclose(logits.softmax(1).amax(1), expected.probability, atol=5e-3)
    np.testing.assert_allclose(session.run(None, {"images": images[:1]})[0], logits[:1], atol=1e-4)


def test_the_mlflow_model_runs_on_the_code_that_it_carries(exported, test_set, expected, tmp_path):
    for row, data in enumerate([*test_set[1], b"not a picture"]):
        write_file(tmp_path / f"{row:03d}.image", data)
    script = """
import pathlib, sys, mlflow, pandas
images = [path.read_bytes() for path in sorted(pathlib.Path().glob("*.image"))]
mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.DataFrame({"image": images})).to_parquet("found")
assert sys.modules["rcal_dist"].__file__.startswith(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, exported / "mlflow"], cwd=tmp_path, check=True)
    found = pd.read_parquet(tmp_path / "found")
    pd.testing.assert_frame_equal(found[:-1], expected, atol=1e-5)
    assert found.error.iloc[-1] == "not an image"
    assert not [path for path in exported.rglob("*") if path.suffix in (".pkl", ".pt", ".pth")]


def test_an_export_writes_nothing_beside_its_folder(finished_run, tmp_path):
    # A process of its own, because MLflow opens its default store only once in each.
    command = [sys.executable, "-m", "rcal_dist", "export", finished_run, "--out=export", "--format=mlflow"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_timm_loads_the_backbone_and_its_preprocessing(tmp_path, name):
    model = Classifier(Encoder(name, 48), ["a", "b"], 0.75).eval()
    model.save(tmp_path / "model.safetensors")
    succeeds("export", tmp_path, "--format=timm")
    backbone = timm.create_model(f"local-dir:{tmp_path / 'export/timm'}", pretrained=True).eval()
    data = timm.data.resolve_model_data_config(backbone)
    assert (tuple(data["input_size"]), data["crop_pct"]) == ((3, 48, 48), 0.75)
    images = torch.rand(2, 3, 48, 48)
    mean, std = (torch.tensor(data[key])[:, None, None] for key in ("mean", "std"))
    features = torch.nn.functional.normalize(backbone((images - mean) / std))
    torch.testing.assert_close(features, model.encoder(images), atol=1e-4, rtol=0)


def test_an_export_replaces_only_an_export(finished_run, exported, hostile_run, tmp_path):
    succeeds("export", hostile_run, "--out", exported, "--format=mlflow")
    own = write_file(tmp_path / "mlflow/notes.txt", "mine")
    assert "neither empty nor an earlier export" in refused("export", finished_run, "--out", tmp_path)
    assert own.read_text() == "mine"
    assert "timm has no convnet6" in refused("export", finished_run, "--format=timm")
