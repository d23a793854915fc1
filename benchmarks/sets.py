"""The data sets' tables. The truth stays here: rcal gets a copy with only the paths and the given labels."""

import os
from pathlib import Path

import pandas as pd

from benchmarks.runs import fingerprint

UNSCORED = "?"
SMALL_TEST_SET, SMALLEST_CLASS = 1000, 5


def read(table: Path, column: str) -> pd.DataFrame:
    """`label`, from `column`, and `clean`, by each image's absolute path."""
    rows = pd.read_csv(table, dtype=str, keep_default_na=False)
    rows.index = pd.Index(
        [os.path.normpath(table.parent.resolve() / path) for path in rows.path], name="path"
    )
    return pd.DataFrame({"label": rows[column], "clean": rows.clean})


def small_train(rows: pd.DataFrame) -> pd.DataFrame:
    """The first quarter of each true class, which keeps the long tail, but at least five of its images."""
    classes = rows.groupby("clean").clean
    return rows[classes.cumcount() < (classes.transform("size") / 4).clip(lower=SMALLEST_CLASS)]


def small_test(rows: pd.DataFrame) -> pd.DataFrame:
    """The first images of each class, equally many."""
    return rows[rows.groupby("clean").cumcount() < SMALL_TEST_SET / rows.clean.nunique()]


def without_truth(rows: pd.DataFrame, work: Path) -> Path:
    """The table that rcal reads. It is named by its contents, so other rows make another run."""
    return _table(rows.filter(["label", "group"]).to_csv(), work)


def other_names(rows: pd.DataFrame, how: str, work: Path) -> Path:
    """A table for `text.descriptions` that gives each class a code, or the name of another class."""
    labels = pd.Series(sorted(set(rows.label))).sample(frac=1, random_state=0).tolist()
    names = [f"c{k:03}" for k in range(len(labels))] if how == "codes" else [*labels[1:], labels[0]]
    return _table(pd.DataFrame({"label": labels, "description": names}).to_csv(index=False), work)


def _table(text: str, work: Path) -> Path:
    table = work.resolve() / "tables" / f"{fingerprint(text)}.csv"
    if not table.exists():
        table.parent.mkdir(parents=True, exist_ok=True)
        table.with_suffix(".tmp").write_text(text, encoding="utf-8")
        table.with_suffix(".tmp").replace(table)
    return table


def train_and_test(folder: Path, column: str, work: Path) -> list[str]:
    """The settings that name a whole set, with `column` as its training labels."""
    return [
        f"data.train={without_truth(read(folder / 'train.csv', column), work)}",
        f"data.test={without_truth(read(folder / 'test.csv', 'clean'), work)}",
    ]
