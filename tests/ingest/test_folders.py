"""Folders and archives as people keep them: each file is used, or listed with a reason."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.commands import refused, succeeds
from tests.support.datasets import contents, labels, skipped, summary
from tests.support.images import labelled_members, picture, write_file, write_pictures, write_tar

pytestmark = pytest.mark.usefixtures("in_tmp_path")
FOUR = ["cat/0.jpg", "cat/1.jpg", "dog/2.jpg", "dog/3.jpg"]


def classes():
    return summary("set")["classes"]


def test_images_are_known_by_content_and_the_rest_is_listed(finished_run):
    kinds = {
        "cat/0.jpg": "JPEG",
        "cat/1.ppm": "PPM",
        "cat/bare": "PNG",
        "owl/0.avif": "AVIF",
        "owl/x.php": "GIF",
    }
    for name, kind in kinds.items():
        write_file(f"in/{name}", picture(0, kind=kind))
    for name in "cat/notes.txt", "cat/.secret.jpg", "cat/.DS_Store", "__MACOSX/cat/0.jpg", ".git/a.png":
        write_file(f"in/{name}", "text")
    os.mkfifo("in/cat/pipe")
    said = succeeds("pack", "in", "set").stdout
    assert labels("set").keys() == kinds.keys()
    assert skipped("set") == {
        "cat/notes.txt": "not an image",
        "cat/pipe": "not an image",
        "cat/.secret.jpg": "hidden",
        ".git": "hidden",
    }
    for words in "5 images in 2 classes, 4 skipped", "class folders", "cat (3), owl (2)", "2 system files":
        assert words in said
    predicted = succeeds("predict", finished_run, "in", "--out=found.csv").output
    assert "5 " in predicted and "Left out" in predicted


def test_a_class_that_loses_all_its_images_is_named():
    write_pictures("in", FOUR)
    write_file("in/owl/0.jpg", "<html>")
    assert "no usable image with a label: 'owl'" in succeeds("pack", "in", "set").output


@pytest.mark.parametrize(
    "layout",
    ["{split}/{label}", "data/{split}/{label}", "{label}/{split}", "seg_{split}/seg_{split}/{label}"],
)
@pytest.mark.parametrize("held_out", ["valid", "Test"])
def test_splits_are_chosen_and_never_mixed(layout, held_out):
    splits = {"train": ["cat", "dog", "dog"], held_out: ["cat", "dog"]}
    names = [
        f"{layout.format(split=split, label=label)}/{n}.jpg"
        for split in splits
        for n, label in enumerate(splits[split])
    ]
    write_pictures("in", names)
    assert "--split" in refused("pack", "in", "set")
    assert "has no split 'other'" in refused("pack", "in", "set", "--split=other")
    assert "left out" in succeeds("pack", "in", "set", "--split=train").stdout
    assert classes() == {"cat": 1, "dog": 2}
    succeeds("pack", "in", "both", f"--split=train+{'val' if held_out == 'valid' else 'test'}")
    assert summary("both")["classes"] == {"cat": 2, "dog": 3}


def test_classes_may_be_named_like_splits():
    write_pictures("in", ["train/0.jpg", "bullet train/0.jpg", "test tube/0.jpg"])
    succeeds("pack", "in", "set")
    assert len(classes()) == 3
    write_pictures("in", ["test/0.jpg"])
    succeeds("pack", "in", "four", "--class-depth=1")
    assert len(summary("four")["classes"]) == 4


def test_nested_folders_warn_and_can_be_classes():
    write_pictures("in", ["mammals/fox/0.jpg", "mammals/other/0.jpg", "birds/owl/0.jpg", "birds/other/0.jpg"])
    assert "--class-depth 2, those are 4 classes" in succeeds("pack", "in", "set").output
    assert classes() == {"birds": 2, "mammals": 2}
    succeeds("pack", "in", "deep", "--class-depth=2")
    assert list(summary("deep")["classes"]) == ["birds/other", "fox", "mammals/other", "owl"]


def test_links_are_followed_once():
    write_pictures("in", FOUR)
    write_pictures("elsewhere", ["0.jpg"])
    for link, target in ("cat/again", ".."), ("cat/up", "../.."), ("alias", "dog"), ("owl", "../elsewhere"):
        Path("in", link).symlink_to(target)
    succeeds("pack", "in", "set")
    assert classes() == {"cat": 2, "dog": 2, "owl": 1}
    assert skipped("set").keys() == {"cat/again/", "cat/up/", "alias/"}


def test_loose_images_have_no_label():
    write_pictures("in", [*FOUR, "loose.jpg", "Unlabeled/batch/0.jpg"])
    assert "2 images, which count in no class" in succeeds("pack", "in", "set").stdout
    assert classes() == {"cat": 2, "dog": 2}
    assert "no labelled images" in refused("pack", "in/cat", "flat")


def test_a_dataset_inside_its_source_is_no_source():
    write_pictures("in", FOUR)
    for _ in range(2):
        succeeds("pack", "in", "in/set")
    assert len(labels("in/set")) == 4


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_archives_equal_their_folders(kind):
    write_pictures("in/photos", FOUR)
    write_file("in/photos/cat/bare", picture(9))
    write_file("in/photos/README", "text")
    archive = shutil.make_archive("archives/photos", kind, "in")
    succeeds("pack", "in", "plain")
    for source, name in (archive, "set"), ("archives", "other"):
        succeeds("pack", source, name)
        assert (contents(name), skipped(name)) == (contents("plain"), {"photos/README": "not an image"})
    os.truncate(archive, 700)
    assert "cannot be read" in refused("pack", archive, "cut")


def test_each_command_names_the_other():
    write_tar("shard.tar", labelled_members(range(4)))
    write_tar("folders.tar", [(name, picture(0)) for name in FOUR])
    assert "`rcal index`" in refused("pack", "shard.tar", "set", "--short-side=16")
    assert "`rcal pack`" in refused("index", "folders.tar", "set")
