"""Shots of one thing and poor images, through whole runs."""

import io
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from rcal_dist.data.dataset import Dataset
from rcal_dist.evaluation.test_set import Leak, _without_leak
from rcal_dist.job.held_out import folds
from rcal_dist.job.targets import targets
from tests.support.commands import refused, succeeds
from tests.support.images import COLOURS, encode, picture, write_class_folders, write_file, write_tar
from tests.support.jobs import job_for
from tests.support.review import reviewing
from tests.support.runs import scores


def opened(data):
    return Image.open(io.BytesIO(data))


def samples(run):
    return pd.read_csv(run / "audit/samples.csv", keep_default_na=False, index_col="key")


def test_versions_of_one_photograph_do_not_grade_each_other(frozen, tmp_path):
    """The labels are arbitrary, so new photographs would score 33."""
    for n in range(90):
        image = opened(picture(n, size=(48, 48)))
        for version, each in enumerate([image, image.point(lambda v: 1.05 * v), image.crop((1, 1, 47, 47))]):
            write_file(tmp_path / f"photos/{'abc'[n % 3]}/{n}.rf.{version}.png", encode(each))
    succeeds("run", *frozen, f"data.train={tmp_path / 'photos'}", f"out={tmp_path / 'run'}")
    found, estimate = samples(tmp_path / "run"), scores(tmp_path / "run")["estimate"]
    assert (found.group.groupby(found.index.str.split(".").str[0]).nunique() == 1).mean() > 0.95
    assert estimate["low"] < 100 / 3 < estimate["high"] < 60 and estimate["leak_avoided"] > 20
    assert any("shots of one thing" in caveat for caveat in scores(tmp_path / "run")["caveats"])


def patients_table(root, patient):
    write_class_folders(root, (30, 30, 30))
    rows = [f"{name}/{n}.png,{name},{patient(name, n)}" for name in list(COLOURS)[:3] for n in range(30)]
    return write_file(root / "labels.csv", "\n".join(["path,label,Patient", *rows]))


def test_a_column_names_the_groups(frozen, tmp_path):
    table = patients_table(
        tmp_path / "photos", lambda name, n: f"{name} {n // 5 if name != 'red' else n * (n > 19)}"
    )
    settings = *frozen, f"data.train={table}", "data.group_column=patient", f"out={tmp_path / 'run'}"
    output = succeeds("run", *settings).stdout
    assert "'blue' (30 images of 6)" in output and "many" not in output
    assert "largest" not in (tmp_path / "run/report.html").read_text().partition('id="data"')[0]
    with job_for(*settings) as job:
        patients, weights = job.train.column("group"), targets(job).weights[:, 0].numpy()
        assert sum(len(set(patients[fold])) for fold in folds(job)) == len(set(patients)) == 23
    assert weights[patients == pd.Series(patients).mode()[0]].sum() == pytest.approx(1, abs=0.05)
    assert "no column" in refused("run", *settings, "data.group_column=doctor")


def test_one_thing_a_class_gets_no_number(frozen, tmp_path):
    table = patients_table(tmp_path / "photos", lambda name, n: name)
    output = succeeds(
        "run", *frozen, f"data.train={table}", "data.group_column=patient", f"out={tmp_path}/run"
    )
    assert "all shots of one thing" in output.stdout and "estimate" not in scores(tmp_path / "run")


def test_a_group_that_is_most_of_its_class_is_never_held_out(frozen, tmp_path):
    table = patients_table(tmp_path / "photos", lambda name, n: "one" if name == "red" else "")
    settings = *frozen, f"data.train={table}", "data.group_column=patient", f"out={tmp_path / 'run'}"
    succeeds("run", *settings, trained := "finetune.freeze_backbone=false", "estimate.held_out=0.5")
    with job_for(*settings, trained) as job:
        held_out = np.load(tmp_path / "run/finetune/held_out.npy")
        assert len(held_out) >= 20 and not job.train.column("group")[held_out].any()
    assert any("'red'" in caveat and "guess" in caveat for caveat in scores(tmp_path / "run")["caveats"])


def test_groups_come_from_shards_and_outlive_deriving(frozen, tmp_path):
    members = [
        member
        for n in range(12)
        for member in [(f"{n}.png", picture(n)), (f"{n}.json", json.dumps({"label": n % 2, "video": n // 4}))]
    ]
    shard = write_tar(tmp_path / "shards/0.tar", members)
    succeeds("index", shard, tmp_path / "set", "--group-column=video")
    succeeds("derive", tmp_path / "set", tmp_path / "noisy", "--noise=0.2")
    assert pd.factorize(Dataset(tmp_path / "noisy").column("group"))[0].tolist() == [
        n // 4 for n in range(12)
    ]
    assert "no group field" in refused("index", shard, tmp_path / "other", "--group-column=clip")
    assert "has no groups" in refused("run", *frozen, "data.group_column=video", f"out={tmp_path / 'run'}")


@pytest.fixture(scope="module")
def poor(frozen, tmp_path_factory):
    """Sharp pictures of 96 × 80, and one blank, one tiny and one blurry."""
    root = tmp_path_factory.mktemp("poor")
    for n in range(90):
        name, colour = list(COLOURS.items())[n % 3]
        image = opened(picture(n, colour, (12, 10))).resize((96, 80), Image.Resampling.NEAREST)
        write_file(root / f"photos/{name}/{n}.png", encode(image))
    write_file(root / "photos/red/blank.png", encode(Image.new("RGB", (96, 80), COLOURS["red"])))
    write_file(root / "photos/red/tiny.png", picture(100, COLOURS["red"], (12, 10)))
    blurred = opened(picture(101, COLOURS["red"], (96, 80))).filter(ImageFilter.GaussianBlur(2))
    write_file(root / "photos/red/blurry.png", encode(blurred))
    succeeds("run", *frozen, f"data.train={root / 'photos'}", f"out={root / 'run'}")
    return root


def test_poor_images_are_listed_and_only_the_blank_are_junk(poor):
    found = samples(poor / "run")
    marked = found[found.quality != ""].sort_index()
    assert marked.quality.to_dict() == {f"red/{kind}.png": kind for kind in ("blank", "blurry", "tiny")}
    assert marked.issue.tolist() == ["outlier", "", ""]
    assert marked[["width", "height"]].to_numpy().tolist() == [[96, 80], [96, 80], [12, 10]]
    assert "1 blurry" in (poor / "run/report.html").read_text()
    with reviewing(shutil.copytree(poor / "run", poor / "reviewed")) as review:
        assert [card["quality"] for card in review.cards(kind="tiny")] == ["tiny, 12 × 10"]


def test_resized_training_images_in_a_test_set_are_a_leak(poor, tmp_path):
    for n in range(12):
        name = list(COLOURS)[n % 3]
        write_file(
            tmp_path / f"test/{name}/{n}.png", encode(Image.open(poor / f"photos/{name}/{n}.png").reduce(2))
        )
        write_file(tmp_path / f"test/{name}/new {n}.png", picture(200 + n, COLOURS[name if n > 5 else "red"]))
    run = shutil.copytree(poor / "run", tmp_path / "run")
    output = succeeds("evaluate", run, f"data.test={tmp_path / 'test'}").stdout
    assert "12 of the 24 test images are also in the training set" in output
    found = scores(run)
    assert np.round([found["balanced_top1"], found["balanced_top1_without_leaked"]]).tolist() == [83, 67]


@pytest.mark.parametrize(("copies", "shared", "warns"), [(0, 20, False), (0, 50, True), (5, 5, True)])
def test_as_many_look_alikes_as_chance_gives_are_no_leak(copies, shared, warns):
    rows = np.arange(1000)
    found = SimpleNamespace(classes="ab", predicted=rows % 2, draws=rows[:, None] % 2)
    assert bool(_without_leak(found, Leak(rows < copies, rows < shared))[1]) == warns


def test_a_class_of_other_classes_images_is_named_and_not_credited(frozen, tmp_path):
    photos = write_class_folders(tmp_path / "photos", (100, 100, 100))
    for n in range(45):
        write_file(photos / f"hollow/{n}.png", picture([7, n], list(COLOURS.values())[n % 3]))
    output = succeeds("run", *frozen, f"data.train={photos}", f"out={tmp_path / 'run'}").stdout
    estimate = scores(tmp_path / "run")["estimate"]
    assert "truly of 'hollow'" in output and estimate["per_class"]["hollow"]["top1"] == 0
    assert estimate["balanced_top1"] <= 75
