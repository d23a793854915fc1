import numpy as np
import pytest
from PIL import Image

import rcal_dist
from rcal_dist.data.csv_output import as_typed
from tests.support.commands import Ranks, command_line, refused, succeeds
from tests.support.datasets import contents
from tests.support.images import picture, write_file
from tests.support.runs import read_rows, scores


def test_files_folders_and_datasets_reproduce_the_evaluation(finished_run, datasets, tmp_path):
    folder, one = datasets / "test images", datasets / "test images/red/0.png"
    succeeds(
        "predict", finished_run, folder, datasets / "test", one, "--out", tmp_path / "p.csv", "--top-k=9"
    )
    rows = read_rows(tmp_path / "p.csv")
    by_path = {row["path"]: row["label"] for row in rows}
    assert len(rows) == 203
    truth = {key: label for key, label, _ in contents(datasets / "test")}
    assert all(by_path[key] == by_path[str(folder / key)] for key in truth)
    hits = [by_path[key] == label for key, label in truth.items()]
    assert 100 * np.mean(hits) == pytest.approx(scores(finished_run)["top1"])

    chances = [float(rows[-1][f"probability{place}"]) for place in ("", "_2", "_3", "_4")]
    assert chances == sorted(chances, reverse=True)
    assert sum(chances) == pytest.approx(1, abs=1e-5)


def test_an_unreadable_file_gets_a_row_with_its_reason(finished_run, tmp_path):
    files = {"a.jpg": "", "b.jpg": "<html>", "c.png": picture(0), "d.png": picture(0)[:100]}
    for name, content in files.items():
        write_file(tmp_path / "in" / name, content)
    (tmp_path / "in/e.png").symlink_to("nowhere")
    assert (
        "5 images, 4 unreadable"
        in succeeds("predict", finished_run, tmp_path / "in", "--out", tmp_path / "p.csv").output
    )
    rows = read_rows(tmp_path / "p.csv")
    reasons = ["empty file", "not an image", "", "damaged image", "file not found"]
    assert [row["error"].partition(":")[0] for row in rows] == reasons
    assert [bool(row["label"]) for row in rows] == [not reason for reason in reasons]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_write_one_ranks_table(hostile_run, tmp_path, ranks):
    """Two batches, so that a third rank has none."""
    command = "predict", hostile_run, *[hostile_run.parent / "dataset"] * 3, "--out"
    succeeds(*command, tmp_path / "alone.csv")
    Ranks(ranks, command_line, *command, tmp_path / "shared.csv").succeed()
    assert (tmp_path / "shared.csv").read_bytes() == (tmp_path / "alone.csv").read_bytes()
    assert len(list(tmp_path.iterdir())) == 3, "the two tables and the ledger"


def test_names_stay_text_in_every_table(hostile_run, tmp_path):
    succeeds("predict", hostile_run, hostile_run.parent / "dataset", "--out", tmp_path / "p.csv")
    assert read_rows(tmp_path / "p.csv")[-1]["error"] == "not an image"
    for table in tmp_path / "p.csv", hostile_run / "audit/samples.csv", hostile_run / "audit/classes.csv":
        cells = {cell for row in read_rows(table) for cell in row.values()}
        assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]
        assert {"=1+1", "007"} <= set(map(as_typed, cells))


def test_the_loaded_model_takes_paths_bytes_and_pil_images(finished_run, datasets):
    model, path = rcal_dist.load_model(finished_run), datasets / "test images/red/0.png"
    found = model.predict([path, str(path), path.read_bytes(), Image.open(path), b"?"], top_k=1)
    assert list(found.columns) == ["label", "probability", "error", "outlier_probability"]
    assert found.label[:4].tolist() == ["red"] * 4
    assert found.probability[:4].tolist() == pytest.approx([model.predict(path).probability[0]] * 4, abs=1e-5)
    assert found.error.tolist() == ["", "", "", "", "not an image"]
    with pytest.raises(ValueError, match="not an image"):
        model.preprocess([b"?"])


def test_mistakes_are_named(finished_run, datasets, tmp_path):
    image, out = datasets / "test images/red/0.png", f"--out={tmp_path / 'p.csv'}"
    assert "holds no finished model" in refused("predict", datasets, image, out)
    assert "holds no classifier" in refused(
        "predict", finished_run / "pretrain/backbone.safetensors", image, out
    )
    assert "does not exist" in refused("predict", finished_run, tmp_path / "absent.png", out)
    assert "has no images" in refused("predict", finished_run, tmp_path, out)
    assert "must name a .csv" in refused("predict", finished_run, image, "--out", image)
    assert not list(tmp_path.iterdir())
