import csv

import pytest

from rcal_dist.data.ingest import relabel
from tests.support.commands import refused, succeeds
from tests.support.datasets import contents, summary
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
