"""Runs that read the class names, with a tiny image-text model that knows the colours."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rcal_dist
from rcal_dist.job import inference
from rcal_dist.method.audit.findings import PROTECTED_ROWS
from tests.support.commands import BIN, Ranks, command_line, refused, succeeds
from tests.support.image_text import KNOWN
from tests.support.images import labelled_members, picture, write_class_folders, write_file, write_tar
from tests.support.review import reviewing
from tests.support.runs import scores

pytestmark = pytest.mark.usefixtures("in_tmp_path")
CLASSES = ["red", "green", "blue", "grey"]


@pytest.fixture
def named(frozen, text_model):
    """The folder `grey` has 8 grey images, and 30 of soup."""
    write_class_folders(Path("photos"), (40, 40, 40, 8))
    for number in range(30):
        write_file(f"photos/grey/soup{number}.png", picture([9, number], KNOWN["soup"]))
    return [*frozen, "model.name=resnet10t", "text.enabled=true", text_model, "data.train=photos", "out=run"]


def samples(run="run"):
    return pd.read_csv(f"{run}/audit/samples.csv", index_col="key").sort_index()


def predicted(run, names):
    pictures = [picture([8, n], KNOWN[name]) for name in names for n in range(10)]
    return rcal_dist.load_model(run).predict(pictures).label.to_numpy() == np.repeat(names, 10)


def test_a_class_of_mostly_junk_is_flagged_and_named_everywhere(named, browser):
    said, found = succeeds("run", *named).output, samples()
    assert (found.is_issue == found.index.str.contains("soup")).mean() > 0.98
    assert "a minute or less for 158 images. text.enabled=false is quicker" in said
    assert "The class names alone agree with" in said and "Most images are wrong in 'grey' (8" in said
    classes = pd.read_csv("run/audit/classes.csv", index_col="label")
    assert classes.problem.dropna().to_dict() == {"grey": "mostly wrong"}

    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.goto(Path("run/report.html").absolute().as_uri())
    assert page.get_by_text("Most images are wrong in 'grey'").bounding_box()["y"] < 600
    typical, flagged = page.locator("#typical > div").first.locator(".strip").all()
    for strip, soup in (typical, False), (flagged, True):
        shown = [image.get_attribute("alt") for image in strip.locator("img").all()]
        assert [key.startswith("grey/") and ("soup" in key) == soup for key in shown] == [True] * 4
    page.close()


def test_the_model_needs_no_image_text_model(named, text_model):
    shutil.copytree(text_model.partition("=")[2], "own")
    succeeds("run", *named, "text.model=own")
    shutil.rmtree("own")
    succeeds("export", "run", "--format=onnx", "--out", "export")
    assert predicted("run", CLASSES).mean() > 0.9
    assert "up to date" in succeeds("run", "run").output


def test_other_phrases_embed_no_image_again(named, monkeypatch):
    Path("photos/red").rename("photos/n01")
    succeeds("run", *named, "data.cache_embeddings=false")
    assert not samples().is_issue.filter(like="n01").any()
    monkeypatch.setattr(inference.View, "of", None)
    write_file("words.csv", "Classes\n\nLabel;Description\nN01;red\ngrey;grey\ngrey;soup\n")
    succeeds("run", "run", "text.descriptions=words.csv")
    assert samples().is_issue.sum() <= 2
    assert json.loads(Path("run/audit/summary.json").read_text())["names"]["agreement"] > 0.95
    write_file("words.csv", "label,description\nblue,n02")
    succeeds("run", "run", "text.exclude=[blue,", "a drawing]")
    assert samples().is_issue.filter(like="blue/").sum() == 40 - PROTECTED_ROWS


def test_dropping_the_junk_leaves_the_others_their_scores(named):
    succeeds("run", *named)
    before = samples()
    with reviewing("run") as review:
        dropped = review.cards(kind="outlier")[:20]
        review.decide("drop", dropped)
    succeeds("run", "run", "data.decisions=run/review/decisions.sqlite")
    expected = before.drop([card["key"] for card in dropped])
    pd.testing.assert_series_equal(samples().issue_score, expected.issue_score, atol=1e-4)
    summary = json.loads(Path("run/audit/summary.json").read_text())
    assert summary["noise_rate"] == pytest.approx(expected.issue_score.mean(), abs=0.005)


@pytest.mark.parametrize("trained", [[], ["finetune.freeze_backbone=false", "model.name=convnet6"]])
def test_images_and_class_names_are_enough(named, trained):
    for file in list(Path("photos").glob("*/*")):
        write_file(f"loose/{file.parent.name}-{file.name}", file.read_bytes())
    write_file("classes.txt", "\n".join(CLASSES))
    assert "name their classes with data.classes" in refused("run", *named, "data.train=loose")
    settings = [*named, *trained, "data.train=loose", "data.classes=classes.txt"]
    assert "text.enabled=true" in refused("run", *settings, "text.enabled=false")
    succeeds("run", *settings)
    found = samples()
    good = found[~found.index.str.contains("soup")]
    assert (good.suggested_label == good.index.str.split("-").str[0]).mean() > 0.95
    assert (found.issue.filter(like="soup") == "outlier").mean() > 0.7
    assert predicted("run", CLASSES).mean() > 0.85 and "estimate" not in scores(Path("run"))
    with reviewing("run") as review:
        cards = review.api("images")["cards"]
        assert review.decide("accept", [card for card in cards if card["suggested"] is not None][:5])["count"]
        assert review.api("estimate")["checked"] == 0
    assert "5 relabelled" in succeeds("run", "run", "data.decisions=run/review/decisions.sqlite").output


def test_listed_classes_join_those_that_have_labels(named):
    for number in range(20):
        write_file(f"photos/unlabelled/{number}.png", picture([6, number], KNOWN["mauve"]))
    succeeds("run", *named, f"data.classes={write_file('classes.txt', 'mauve')}")
    assert rcal_dist.load_model("run").classes == ["mauve", "blue", "green", "grey", "red"]
    assert predicted("run", ["mauve", "red", "blue"]).mean() > 0.9


def test_shards_without_labels_take_their_classes_from_the_list(frozen):
    for number in range(2):
        write_tar(f"shards/{number}.tar", labelled_members(range(10 * number, 10 * number + 10))[::2])
    classes = write_file("classes.txt", "red\ngreen")
    settings = "data.train=shards/*.tar", f"data.classes={classes}", "out=run"
    assert "20 images in 2 classes" in succeeds("embed", *frozen, *settings).output


def test_two_ranks_on_mocos_features_embed_as_one_does(tiny, text_model):
    settings = [*tiny, "text.enabled=true", text_model, "data.cache_embeddings=false"]
    Ranks(2, command_line, "run", *settings, f"out={Path('two').absolute()}").succeed()
    succeeds("embed", *settings, "out=one")
    np.testing.assert_array_equal(np.load("two/text/embeddings.npy"), np.load("one/text/embeddings.npy"))
    assert json.loads(Path("two/audit/summary.json").read_text())["names"]["agreement"] > 0.95


def test_mistakes_in_the_settings_are_named(named):
    write_file("words.csv", "label,description\nmauve,purple")
    assert "no class 'mauve'" in refused("run", *named, "text.descriptions=words.csv")
    assert "is not a file" in refused("run", *named, "text.descriptions=missing.csv")
    assert "needs text.enabled=true" in refused("run", *named, "text.enabled=false", "text.exclude=soup")
    assert "a class name on each line" in refused("run", *named, "data.classes=missing.txt")


def test_offline_without_the_weights_the_message_says_how_to_go_on(frozen, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [BIN / "rcal", "run", *frozen, "text.enabled=true", "out=run"]
    ended = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert ended.returncode == 2 and "text.enabled=false" in ended.stderr and "text.model" in ended.stderr
    assert not Path("run/embed").exists()
