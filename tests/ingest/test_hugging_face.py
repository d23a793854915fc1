"""Parquet files as the Hub stores them."""

import json
import os
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tenacity
import yaml

from rcal_dist.data import remote
from tests.support.commands import BIN, refused, succeeds
from tests.support.datasets import contents, labels, skipped, summary
from tests.support.images import names_in, picture
from tests.support.servers import file_server, hub_server

pytestmark = pytest.mark.usefixtures("in_tmp_path")
NAMES = ["dog", "cat", "1"]


def hub_table(numbers, label="label", **others):
    features = {"img": {"_type": "Image"}, label: {"_type": "ClassLabel", "names": NAMES}}
    images = [{"bytes": picture(n), "path": f"{n}.png"} for n in numbers]
    table = pa.table({"img": images, label: [n % 3 for n in numbers], **others})
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def write_parquet(path, table):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=3)
    return path


def write_repository(root, pattern="data/{split}-0000{n}-of-00002.parquet"):
    for split, parts in ("train", [range(7), range(7, 12)]), ("validation", [range(12, 14)]):
        for n, numbers in enumerate(parts):
            write_parquet(f"{root}/{pattern.format(split=split, n=n)}", hub_table(numbers))


def expected(numbers):
    return sorted((f"{n}.png", NAMES[n % 3], picture(n)) for n in numbers)


@pytest.mark.parametrize(
    "pattern", ["data/{split}-0000{n}-of-00002.parquet", "default/{split}/000{n}.parquet"]
)
def test_splits_and_class_names(pattern):
    write_repository("in", pattern)
    assert "--split" in refused("pack", "in", "set")
    succeeds("pack", "in", "set", "--split=train", "--shard-size=5")
    succeeds("pack", "in", "val", "--split=val")
    assert (sorted(contents("set")), sorted(contents("val"))) == (expected(range(12)), expected([12, 13]))
    assert list(summary("set")["classes"]) == NAMES
    assert names_in("set") == [
        ".rcal-files",
        "index.parquet",
        "manifest.json",
        "shards",
        "skipped.parquet",
    ]


def test_a_lone_test_split_is_not_taken_for_training_data():
    write_parquet("in/data/test-00000-of-00001.parquet", hub_table(range(3)))
    assert "no split 'train'" in refused("pack", "in", "set", "--split=train")
    succeeds("pack", "in", "set", "--split=test")


def test_configurations_are_not_mixed():
    for config in "full", "cropped":
        write_repository("in", config + "/{split}-0000{n}-of-00002.parquet")
    assert "'cropped', 'full'" in refused("pack", "in", "set", "--split=train")
    succeeds("pack", "in/full", "set", "--split=train")


def test_one_file_with_gaps_and_other_columns():
    table = hub_table(range(4), "kind", width=[24] * 4, boxes=[[1.0]] * 4)
    images = [{"bytes": data, "path": None} for data in (picture(0), picture(1), None, picture(3))]
    table = table.set_column(0, "img", [images]).set_column(1, "kind", [[0, -1, 1, 1]])
    succeeds("pack", write_parquet("one.parquet", table), "set")
    assert labels("set") == {"one/0": "dog", "one/1": None, "one/3": "cat"}
    assert skipped("set") == {"one/2": "the row holds no image"}


def test_plain_bytes_with_a_split_column():
    columns = {"jpg": [picture(n) for n in range(3)], "mask": [b""] * 3, "pet": list("aba")}
    write_parquet("t.parquet", pa.table(columns | {"split": ["train", "train", "test"]}))
    assert "--path-column" in refused("pack", "t.parquet", "set")
    assert "--split" in refused("pack", "t.parquet", "set", "--path-column=jpg")
    succeeds("pack", "t.parquet", "set", "--path-column=jpg", "--split=train")
    assert labels("set") == {"t/0": "a", "t/1": "b"}


def test_what_save_to_disk_writes():
    for split, table in ("train", hub_table(range(5))), ("test", hub_table([5])):
        Path(f"in/{split}").mkdir(parents=True)
        with pa.ipc.new_stream(f"in/{split}/data-00000-of-00001.arrow", table.schema) as file:
            file.write_table(table, 2)
    succeeds("pack", "in", "set", "--split=train")
    assert sorted(contents("set")) == expected(range(5))


def test_a_damaged_file_is_named():
    write_repository("in")
    os.truncate("in/data/train-00001-of-00002.parquet", 900)
    assert "00001-of-00002.parquet is damaged" in refused("pack", "in", "set", "--split=train")


def test_a_url_with_dropped_connections(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PAUSE", tenacity.wait_none())
    write_parquet("in/train.parquet", hub_table(range(7)))
    with file_server(tmp_path / "in", drop_every=10) as server:
        succeeds("pack", f"{server.url}/train.parquet?download=true", "set")
    assert sorted(contents("set")) == expected(range(7))


def test_the_hub(tmp_path):
    write_repository("in")
    with hub_server(tmp_path / "in", "people/pets") as server:
        environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": "home", "HF_HUB_OFFLINE": "0"}

        def pack(source, *options):
            command = [BIN / "rcal", "pack", source, "set", *options]
            return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

        missing, done = pack("hf://datasets/people/none"), pack("hf://datasets/people/pets", "--split=train")
    assert (missing.returncode, done.returncode) == (2, 0), missing.stderr + done.stderr
    assert sorted(contents("set")) == expected(range(12))


def test_the_readme_declares_the_splits_and_names_as_it_does_for_datasets(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    for part, numbers in ("a", range(5)), ("b", range(5, 8)):
        write_parquet(f"in/part-{part}.parquet", hub_table(numbers).replace_schema_metadata())
    files = [{"split": "train", "path": "part-a*"}, {"split": "test", "path": ["part-b.parquet"]}]
    label = {"name": "label", "dtype": {"class_label": {"names": dict(zip("012", NAMES, strict=True))}}}
    header = {
        "configs": [{"config_name": "default", "data_files": files}],
        "dataset_info": {"features": [{"name": "img", "dtype": "image"}, label]},
    }
    Path("in/README.md").write_text(f"---\n{yaml.safe_dump(header)}---\n# Pets")
    assert "--split" in refused("pack", "in", "set")
    for split, rows in datasets.load_dataset("in", cache_dir="cache").items():
        succeeds("pack", "in", split, f"--split={split}")
        rows = rows.cast_column("img", datasets.Image(decode=False))
        assert labels(split) == {
            row["img"]["path"]: rows.features["label"].int2str(row["label"]) for row in rows
        }
