import csv

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rcal_dist.data.classes import number_classes
from rcal_dist.data.csv_output import as_typed, write_csv
from rcal_dist.data.tables import read_table
from rcal_dist.errors import UserError
from tests.support.images import write_file

CLEAN = "path,label\na.jpg,NA\nb.jpg,007\nc.jpg,été\n"
EXPECTED = {"path": ["a.jpg", "b.jpg", "c.jpg"], "label": ["NA", "007", "été"]}


def read_columns(path, headings):
    table = read_table(path, headings)
    return {heading: table.cells(table.place(heading)) for heading in headings}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("path,label", "Path,LABEL"),
        CLEAN.replace("\n", "\n\n,\n"),
        "Labels, as of May\n\n" + CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";").rstrip(),
        CLEAN.replace("\n", ",,\n"),
    ],
)
def test_ways_of_saving_give_the_clean_result(tmp_path, text):
    assert read_columns(write_file(tmp_path / "t.csv", text), ["path", "label"]) == EXPECTED


def test_parquet(tmp_path):
    pq.write_table(pa.table(EXPECTED | {"Number": [1.0, float("nan"), 3.0]}), tmp_path / "t.parquet")
    assert read_columns(tmp_path / "t.parquet", ["path", "label", "number"]) == EXPECTED | {
        "number": ["1", "", "3"]
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,label\na,b", "no column 'path'. Its columns are: 'file', 'label'"),
        ("path,label,Label\na,b,c", "2 columns called 'label'"),
        ("path,label\na,b\nc,1.jpg,d", "line 3: 3 cells under 2 headings"),
        ('path,label\na,"b\nc,d', "cannot be read as a table"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
        ("", "no column 'path'"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        read_columns(write_file(tmp_path / "t.csv", content), ["path", "label"])


@given(st.text("'=+-@a1,\"", min_size=1, max_size=5))
def test_written_text_is_never_a_formula_and_reads_back(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_csv(path, ["name", "number"], [[text, -1.5]])
    cell, number = list(csv.reader(path.read_text().splitlines()))[1]
    assert cell[0] not in "=+-@"
    assert (as_typed(cell), number) == (text, "-1.5")


def test_class_numbering():
    assert number_classes(["10", "9", "007", "7"], None)[0] == ["007", "7", "9", "10"]
    assert number_classes(["Cat", "1", "cow"], ["cat", "dog"])[1] == {"Cat": 0, "1": 1}
    assert number_classes(["1"], ["1", "2"])[1] == {"1": 0}
    assert number_classes(["1"], ["1", "2"], positions=True)[1] == {"1": 1}
    with pytest.raises(UserError, match="differ only in letter case"):
        number_classes(["Cat", "cat"], None)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["3", "4", "3.0", "4.00"], ["3", "4", "3", "4"]),
        (["caf\u00e9", "cafe\u0301"], ["café", "café"]),
        (["1.1", "1.10", "007", "7"], ["1.1", "1.10", "007", "7"]),
        (["0", "1", "-1", "-1.0", "", "NaN"], ["0", "1", None, None, None, None]),
        (["cat", "None", "nan", "-1"], ["cat", "None", "nan", None]),
        (["-1", "1"], ["-1", "1"]),
        (["-2", "-1", "0"], ["-2", "-1", "0"]),
    ],
)
def test_one_class_for_one_name(given, expected):
    names, numbers = number_classes(given, None)
    assert [[*names, None][numbers[label]] for label in given] == expected
    assert len(names) == len(set(expected) - {None})
