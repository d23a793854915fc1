"""`rcal clean`, read back by other people's libraries."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rcal_dist.cleaning import formats, splits
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.reader import Reader
from tests.review.conftest import true_class
from tests.support.commands import refused, succeeds
from tests.support.datasets import contents
from tests.support.images import COLOURS, HOSTILE_CLASSES, picture, write_file
from tests.support.review import reviewing
from tests.support.runs import read_rows, snapshot

CLASSES = ["blue", "green", "grey", "red"]


@pytest.fixture(scope="module")
def reviewed(scraped_run, tmp_path_factory):
    """The run, and the class of each picture that should stay. Half of the errors are decided."""
    run = shutil.copytree(scraped_run, tmp_path_factory.mktemp("clean") / "run")
    rows = read_rows(run / "audit/samples.csv")
    wanted = {row["key"]: row["label"] for row in rows if row["issue"] not in ("mislabelled", "outlier")}
    with reviewing(run) as review:
        for card in review.cards(kind="all")[::2]:
            if (name := true_class(card)) not in CLASSES or "copy" in card["key"]:
                review.decide("drop", [card])
                wanted.pop(card["key"], None)
            elif name != CLASSES[card["label"]]:
                review.decide("relabel", [card], label=CLASSES.index(name))
                wanted[card["key"]] = name
    photos = scraped_run.parent / "photos"
    return run, sorted((Path(key).name, name, (photos / key).read_bytes()) for key, name in wanted.items())


def read_folders(out, split):
    from torchvision.datasets import ImageFolder

    found = ImageFolder(out / split)
    return found.classes, [(Path(path).name, label, Path(path).read_bytes()) for path, label in found.samples]


def read_parquet(out, split):
    import datasets

    found = datasets.load_dataset(str(out), cache_dir=str(out.with_name("cache")))
    found = found[{"val": "validation", "": "train"}.get(split, split)]
    assert isinstance(found[0]["image"], Image.Image)
    rows = found.cast_column("image", datasets.Image(decode=False))
    return found.features["label"].names, [
        (row["image"]["path"], row["label"], row["image"]["bytes"]) for row in rows
    ]


def read_webdataset(out, split):
    import webdataset

    samples = webdataset.WebDataset(sorted(map(str, (out / split).glob("*.tar"))), shardshuffle=False)
    rows = [(json.loads(each["json"])["name"], int(each["cls"]), each["png"]) for each in samples]
    return (out / "classnames.txt").read_text().splitlines(), rows


@pytest.mark.parametrize("parts", [[""], ["train", "val", "test"]])
@pytest.mark.parametrize("kind", ["folders", "parquet", "webdataset"])
def test_each_format_is_read_by_its_library_and_by_rcal(reviewed, tmp_path, monkeypatch, kind, parts):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(formats, "SHARD_IMAGES", 100)
    (run, wanted), out, everything = reviewed, tmp_path / "out", []
    succeeds("clean", run, out, "--format", kind, *(["--val=0.1", "--test=0.2"] if parts[0] else []))
    for part in parts:
        classes, rows = globals()[f"read_{kind}"](out, part)
        assert classes == CLASSES
        everything += [(name, classes[label], data) for name, label, data in rows]
        output = succeeds(
            "pack", out, tmp_path / f"back {part}", *([f"--split={part}"] if part else [])
        ).output
        assert "0 skipped" in output and "warning" not in output
        assert Dataset(tmp_path / f"back {part}").classes == CLASSES
        back = sorted(row[1:] for row in contents(tmp_path / f"back {part}"))
        assert back == sorted((classes[label], data) for _, label, data in rows)
        assert len(rows) == pytest.approx(
            {"": 1, "train": 0.7, "val": 0.1, "test": 0.2}[part] * len(wanted), abs=5
        )
    assert sorted(everything) == wanted


def test_every_source_file_is_accounted_for_and_none_is_changed(own_run, photos, tmp_path):
    write_file(photos / "red/broken.png", "<html>")
    write_file(photos / "loose.png", picture(1, COLOURS["red"]))
    write_file(photos / "red/more/RED-1.PNG", picture(2, COLOURS["red"]))
    write_file(photos / "red/no suffix", picture(3, COLOURS["red"]))
    shutil.copy(photos / "green/green-0.png", photos / "green/twin.png")
    succeeds("run", own_run)
    before, out = snapshot(photos), tmp_path / "out"
    assert "warning" not in succeeds("clean", own_run, out, "--only-decided").output
    rows = {row["key"]: row for row in read_rows(out / "changes.csv")}
    assert snapshot(photos) == before and {photos / key for key in rows} == before.keys()
    written = {out / row["file"]: before[photos / key] for key, row in rows.items() if row["file"]}
    assert written == {path: data for path, data in snapshot(out).items() if path.parent != out}
    assert Counter(row["change"] for row in rows.values()) == {"kept": 234, "left out": 3, "skipped": 1}
    assert (
        rows["blue/red-copy.png"]["copy_of"] == "red/red-0.png" and rows["loose.png"]["reason"] == "no label"
    )
    assert rows["red/no suffix"]["file"] == "red/no suffix.png"
    assert len({str(path).lower() for path in written}) == len(written)

    (photos / "red/red-1.png").unlink()
    assert "have changed since the run" in succeeds("clean", own_run, tmp_path / "later").output


@pytest.mark.parametrize("kind", ["folders", "parquet", "webdataset"])
def test_it_resumes_to_the_same_files(reviewed, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(formats, "SHARD_IMAGES", 50)
    command, read, seen = ("clean", reviewed[0], f"--format={kind}"), Reader.read, []

    def counted(reader, image):
        seen.append(image)
        if len(seen) == 120:
            raise OSError("No space left on device")
        return read(reader, image)

    succeeds(*command, tmp_path / "whole")
    monkeypatch.setattr(Reader, "read", counted)
    refused(*command, out := tmp_path / "resumed")
    times = {path: path.stat().st_mtime_ns for path in snapshot(out) if path.name[0] != "."}
    assert len(times) >= 2 and not (out / "changes.csv").exists()
    succeeds(*command, out)
    assert all(path.stat().st_mtime_ns == time for path, time in times.items())
    whole, resumed = (
        {path.relative_to(each): data for path, data in snapshot(each).items()}
        for each in (tmp_path / "whole", out)
    )
    assert whole == resumed


def test_it_writes_only_into_a_folder_of_its_own(reviewed, scraped_run, tmp_path):
    run, _ = reviewed
    assert "lies inside" in refused("clean", run, scraped_run.parent / "photos/clean")
    assert "not an empty folder" in refused("clean", run, write_file(tmp_path / "mine/a.txt", "a").parent)
    assert "must leave some" in refused("clean", run, tmp_path / "out", "--val=0.5", "--test=0.5")
    succeeds("clean", run, tmp_path / "out")
    before = snapshot(tmp_path)
    assert "other images, decisions or options" in refused("clean", run, tmp_path / "out", "--only-decided")
    succeeds("clean", run, tmp_path / "out")
    assert snapshot(tmp_path) == before


def test_names_stay_inside_the_folder_and_stay_text(hostile_run, tmp_path):
    run = shutil.copytree(hostile_run, tmp_path / "run")
    succeeds("run", run, f"data.class_map={write_file(tmp_path / 'map.csv', 'from,to' + chr(10) + '007,..')}")
    assert "cannot be those of folders" in succeeds("clean", run, tmp_path / "deep/out").output
    rows = read_rows(tmp_path / "deep/out/changes.csv")
    assert {row["label"] for row in rows} == {"", "..", "'=1+1", HOSTILE_CLASSES[0], HOSTILE_CLASSES[2]}
    assert all(
        len(path.relative_to(tmp_path / "deep/out").parts) == 2 for path in (tmp_path / "deep").rglob("*.png")
    )


def test_a_merge_in_the_page_clears_the_flags_between_its_classes(run, tmp_path):
    with reviewing(run) as review:
        review.api("classes", {"label": 0, "name": "red", "merge": True})
    succeeds("clean", run, tmp_path / "out")
    rows = [
        row
        for row in read_rows(tmp_path / "out/changes.csv")
        if row["key"].startswith(("blue/red-", "red/blue-"))
    ]
    assert len(rows) > 5 and {row["label"] for row in rows if not row["copy_of"]} == {"red"}


def test_splits_keep_a_sources_groups_whole(frozen, tmp_path):
    rows = ["path,label,patient"]
    for number in range(126):
        name = "grey" if number >= 120 else CLASSES[number // 6 % 2]
        write_file(tmp_path / f"{number}.png", picture(number, COLOURS[name]))
        rows.append(f"{number}.png,{name},{number // 6}")
    table = write_file(tmp_path / "labels.csv", "\n".join(rows))
    succeeds("run", *frozen, f"data.train={table}", "data.group_column=patient", f"out={tmp_path / 'run'}")
    output = succeeds("clean", tmp_path / "run", tmp_path / "out", "--val=0.2", "--only-decided").output
    assert "to spare any for val: 'grey'" in output and (tmp_path / "out/val/grey").is_dir()
    places = {(int(row["key"][:-4]) // 6, row["split"]) for row in read_rows(tmp_path / "out/changes.csv")}
    assert len(places) == 21 and Counter(split for _, split in places)["val"] == 4


@pytest.mark.parametrize("seed", range(5))
def test_splits_follow_their_shares_and_spare_rare_classes(seed):
    random, sizes = np.random.default_rng(seed), np.array([3000, 300, 30, 8, 5, 1])
    labels = np.repeat(np.arange(6), sizes)
    things = np.where(labels < 2, random.integers(900, size=len(labels)), 900 + np.arange(len(labels)))
    chosen = splits.split(
        labels, things, random.integers(2**64, size=len(labels), dtype=np.uint64), [0.1, 0.2]
    )
    assert len(set(zip(things, chosen, strict=True))) == len(set(things))
    train, val, test = (np.bincount(labels[chosen == number], minlength=6) for number in range(3))
    assert val[:3] / sizes[:3] == pytest.approx([0.1] * 3, abs=0.04)
    assert test[:3] / sizes[:3] == pytest.approx([0.2] * 3, abs=0.06)
    assert train[3:].tolist() == [5, 5, 1] and min(val[3], test[3]) == 1
