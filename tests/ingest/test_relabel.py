import csv
import re
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from rcal_dist.data.dataset import Dataset
from rcal_dist.data.decisions.store import Store
from rcal_dist.data.decisions.verdicts import DROPPED, Verdicts
from rcal_dist.data.run_datasets import dataset_at
from rcal_dist.ingest import relabel
from tests.support.commands import refused, succeeds
from tests.support.datasets import contents, summary
from tests.support.images import write_class_folders, write_pictures
from tests.support.runs import read_rows


@pytest.fixture
def source(hostile_run):
    return hostile_run.parent / "dataset"


@pytest.fixture
def rows(hostile_run):
    return read_rows(hostile_run / "audit/samples.csv")


def save(path, rows, columns=None, title=None, encoding="utf-8", **style):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(f"{title}\r\n\r\n" if title else "")
        writer = csv.DictWriter(file, columns or rows[0], extrasaction="ignore", **style)
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.mark.parametrize(
    "style",
    [{}, {"delimiter": ";", "encoding": "utf-8-sig", "title": "Checked"}, {"columns": ["label", "key"]}],
    ids=["as written", "from a spreadsheet", "without ids"],
)
def test_corrected_and_dropped_rows_make_a_dataset_without_new_shards(source, rows, tmp_path, style):
    rows[0]["label"], rows[1]["label"], rows[2]["label"] = "Something new", "", "'=1+1"
    table = save(tmp_path / "edited.csv", rows[-2::-1], **style)
    succeeds("relabel", source, table, tmp_path / "new", "--new-class=something new")
    first, _, third, *rest, _ = contents(source)
    relabelled = [(first[0], "something new", first[2]), (third[0], "=1+1", third[2])]
    assert contents(tmp_path / "new") == relabelled + rest
    assert not list((tmp_path / "new").rglob("*.tar"))


def test_a_table_and_the_review_give_one_dataset_and_one_audit(frozen, tmp_path):
    succeeds("pack", write_class_folders(tmp_path / "photos", (40, 40, 40)), tmp_path / "clean")
    succeeds("derive", tmp_path / "clean", tmp_path / "noisy", "--noise=0.3")
    noisy = Dataset(tmp_path / "noisy")
    ids, truth = np.arange(50), noisy.column("truth")
    decided = np.where(ids % 10, truth[ids], DROPPED)
    with closing(Store(tmp_path / "decisions.db", writable=True)) as store, store.transaction():
        Verdicts(noisy, store, {}).add(ids, decided)
    # A changed label needs no mark to count as checked.
    rows = [
        {"key": key, "label": [*noisy.classes, ""][label], "verified": label == noisy.labels[i]}
        for i, label, (key, *_) in zip(ids, decided, contents(noisy.folder), strict=False)
    ]
    table = save(tmp_path / "t.csv", rows)
    succeeds("relabel", noisy.folder, table, tmp_path / "corrected", "--partial")

    a, b = tmp_path / "a", tmp_path / "b"
    reviewed = f"data.train={noisy.folder}", f"data.decisions={tmp_path / 'decisions.db'}"
    assert re.search(
        r"[1-9]\d* kept, [1-9]\d* relabelled, 5 dropped",
        succeeds("run", *frozen, *reviewed, f"out={a}").output,
    )
    succeeds("run", *frozen, f"data.train={tmp_path / 'corrected'}", f"out={b}")
    assert dataset_at(a).table() == dataset_at(b).table()
    assert read_rows(a / "audit/samples.csv") == read_rows(b / "audit/samples.csv")


def test_the_audits_suggestions_remove_the_noise(hostile_run, source, tmp_path):
    succeeds("relabel", source, hostile_run / "audit/samples.csv", tmp_path, "--label-column=suggested_label")
    assert summary(tmp_path)["known_noise_rate"] < summary(source)["known_noise_rate"] / 2


def test_a_partial_table_keeps_the_other_images(source, rows, tmp_path):
    table = save(tmp_path / "edited.csv", [rows[5] | {"label": ""}])
    succeeds("relabel", source, table, tmp_path / "new", "--partial")
    assert contents(tmp_path / "new") == contents(source)[:5] + contents(source)[6:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "7"}, "not in the list of classes: '7'"),
        ({"key": "another.png"}, "match no image"),
        ({"id": "100000"}, "match no image"),
        ({"id": "Total", "key": ""}, "a row without a key"),
        ({}, "changes nothing"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(source, rows, tmp_path, change, message):
    table = save(tmp_path / "edited.csv", [rows[0] | change, *rows[1:]])
    assert message in refused("relabel", source, table, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_doubled_rows_and_a_spreadsheets_cut_are_refused(source, rows, tmp_path, monkeypatch):
    table = save(tmp_path / "edited.csv", [rows[0], *rows[:9]])
    assert "several rows" in refused("relabel", source, table, tmp_path / "new")
    monkeypatch.setattr(relabel, "SPREADSHEET_ROWS", 10)
    assert "spreadsheet's last row" in refused("relabel", source, table, tmp_path / "new")


@pytest.fixture
def awkward(tmp_path):
    """A dataset whose classes and keys pandas retypes, and its table."""

    def make(names):
        rows = [{"id": n, "key": f"{n:03d}", "label": name} for n, name in enumerate(names * 3)]
        write_pictures(tmp_path, [row["key"] for row in rows])
        succeeds("pack", save(tmp_path / "in.csv", rows), tmp_path / "set", "--path-column=key")
        rows = [{"id": n, "key": row[0], "label": row[1]} for n, row in enumerate(contents(tmp_path / "set"))]
        return save(tmp_path / "samples.csv", rows)

    return make


@pytest.mark.parametrize(
    "names", [["None", "cat", "NA"], ["1.10", "1.1", "2"], ["007", "7", "8"], ["true", "false"]]
)
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_round_trip_through_pandas_changes_only_what_was_edited(tmp_path, awkward, names, suffix):
    frame = pd.read_csv(awkward(names)).astype({"id": float})[1:]
    (frame.to_csv if suffix == "csv" else frame.to_excel)(tmp_path / f"edited.{suffix}")
    said = succeeds("relabel", tmp_path / "set", tmp_path / f"edited.{suffix}", tmp_path / "new").output
    assert contents(tmp_path / "new") == contents(tmp_path / "set")[1:]
    assert [contents(tmp_path / "set")[0][1], "3", "0", "0", "1", "2"] in map(str.split, said.splitlines())


def test_a_retyped_label_with_two_meanings_is_refused(tmp_path, awkward):
    frame = pd.read_csv(awkward(["007", "7", "8"]))
    frame.loc[frame.index[frame.label == 8][0], "label"] = 7
    frame.to_csv(tmp_path / "edited.csv")
    assert "could mean '007', '7'" in refused(
        "relabel", tmp_path / "set", tmp_path / "edited.csv", tmp_path / "new"
    )


@pytest.mark.parametrize(("name", "message"), [("8", "--empty-class"), ("007", "changes nothing")])
def test_emptying_a_class_needs_consent(tmp_path, awkward, name, message):
    table = awkward(["007", "7", "8"])
    save(table, [row | {"label": "7"} if row["label"] == name else row for row in read_rows(table)])
    command = "relabel", tmp_path / "set", table, tmp_path / "new"
    assert message in refused(*command)
    succeeds(*command, f"--empty-class={name}")
    assert summary(tmp_path / "new")["classes"] == {"007": 3, "7": 6, "8": 3} | {name: 0}
