"""The Python examples of docs/model.md, run as they are written."""

import io
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rcal_dist
from rcal_dist.config import presets
from tests.support.commands import ROOT, succeeds
from tests.support.images import COLOURS, encode, picture, write_class_folders, write_file

SERVICE, NOTEBOOK = re.findall(r"```python\n(.*?)```", (ROOT / "docs/model.md").read_text("utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """`quickstart` has a small backbone here, and no image-text model."""
    folder, names = tmp_path_factory.mktemp("notebook"), {}
    settings = "model: {name: convnet6}\npretrain: {epochs: 0}\nfinetune: {freeze_backbone: true}"
    write_file(
        folder / "presets/quickstart.yaml",
        f"data: {{image_size: 16}}\ntracking: {{enabled: false}}\n{settings}",
    )
    write_class_folders(folder / "photos", (150, 100, 100))
    write_file(folder / "photos/red/<b>blue.png", picture(1, COLOURS["blue"]))
    write_file(folder / "photo.jpg", picture(2, COLOURS["green"], kind="JPEG"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(presets, "PRESETS", folder / "presets")
        patch.setenv("RCAL_CACHE_DIR", os.fspath(folder / "cache"))
        exec(NOTEBOOK, names)
        yield names


def test_the_notebook_shows_the_error_as_text_and_picture(notebook):
    assert notebook["metrics"]["estimate"]["balanced_top1"] > 90
    assert notebook["samples"].iloc[0].key == "red/<b>blue.png"
    html = rcal_dist.show("runs/first")._repr_html_()
    assert html.count("<img") == 40 and "&lt;b&gt;blue" in html and "looks like blue" in html
    with pytest.raises(ValueError, match="not of runs/first"):
        rcal_dist.show("runs/first", notebook["samples"].head(1).assign(key="other.png"))


def test_predict_takes_an_image_however_it_is_held(notebook):
    model, pixels = notebook["model"], np.array(Image.open("photo.jpg"))
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    with Path("photo.jpg").open("rb") as file:
        held = [
            file,
            pixels,
            pixels / 255,
            tensor,
            tensor[None] / 255,
            [pixels.astype(int)],
            Image.fromarray(pixels),
        ]
        assert all(model.predict(each).equals(model.predict("photo.jpg")) for each in held)
    assert all(model.predict([tensor / 255 - 1, np.zeros((9, 9, 9)), 7]).error)


def test_the_thresholds_keep_their_share_and_the_probabilities_are_calibrated(notebook):
    model, names = notebook["model"], list(COLOURS)[:3] * 200
    found = model.predict([picture([99, n], COLOURS[name]) for n, name in enumerate(names)])
    assert np.mean(found.outlier_probability <= model.reject_above["0.95"]) == pytest.approx(0.95, abs=0.035)
    assert found.probability.mean() == pytest.approx(np.mean(found.label == names), abs=0.02)
    assert str(model.reject_above["0.99"]) in Path("runs/first/report.html").read_text()


def test_the_service_agrees_on_rotated_transparent_and_wide_pictures(notebook):
    succeeds("export", "runs/first", "--format=onnx")
    exec(SERVICE, service := {})
    model = notebook["model"]
    assert json.loads(Path("runs/first/export/model.json").read_text())["reject_above"] == model.reject_above
    assert service["classify"](io.BytesIO(picture(0, (230, 230, 20)))) == (None, 0)

    wide, exif = Image.open(io.BytesIO(picture(3, COLOURS["blue"], (96, 20)))), Image.Exif()
    wide.paste(COLOURS["red"], (0, 0, 40, 20))
    exif[0x0112], glass = 6, wide.convert("RGBA")
    glass.putalpha(Image.linear_gradient("L").resize(wide.size))
    seen = []
    service["session"] = type(
        "Spy", (), {"run": lambda _, *given, run=service["session"].run: seen.append(run(*given)) or seen[-1]}
    )()
    for data in encode(wide), encode(wide, "JPEG", exif=exif), encode(glass), encode(glass.quantize()):
        service["classify"](io.BytesIO(data))
        logits, expected = torch.from_numpy(seen[-1][0]), model.predict(data).iloc[0]
        assert model.classes[logits.argmax()] == expected.label
        assert float(logits.softmax(1).max()) == pytest.approx(expected.probability, abs=0.02)
        assert seen[-1][1][0] == pytest.approx(expected.outlier_probability, abs=0.02)
