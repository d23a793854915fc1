"""A run's audit for a notebook: its table, and pictures of some rows."""

from html import escape
from pathlib import Path

import pandas as pd

from rcal_dist.config import load_config
from rcal_dist.data.csv_output import as_typed
from rcal_dist.data.run_files import RunFiles
from rcal_dist.errors import UserError
from rcal_dist.report.thumbnails import Thumbnails
from rcal_dist.storage.layout import SAMPLES_TABLE

TEXTS = ["key", "label", "suggested_label", "issue", "duplicate_of", "quality"]
SIDE, MOST_PICTURES = 160, 500
STYLE = f"display: inline-block; width: {SIDE}px; margin: 4px; vertical-align: top; overflow-wrap: anywhere"


class Pictures:
    """A notebook shows it as a grid."""

    def __init__(self, html: str) -> None:
        self.html = html

    def _repr_html_(self) -> str:
        return self.html


def read_findings(run: Path) -> pd.DataFrame:
    if not (path := run / "audit" / SAMPLES_TABLE).is_file():
        raise UserError(f"{run} is not a run with an audit. Give the `out` of one.")
    table = pd.read_csv(path, dtype=dict.fromkeys(TEXTS, str), keep_default_na=False, na_values={"lof": [""]})
    texts = [name for name in TEXTS if name in table]
    table[texts] = table[texts].map(as_typed)
    return table.sort_values("issue_score", ascending=False, kind="stable")


def pictures(run: Path, rows: pd.DataFrame) -> Pictures:
    if len(rows) > MOST_PICTURES:
        raise UserError(
            f"At most {MOST_PICTURES} pictures can be shown, not {len(rows):,}. Take `rows.head(50)`."
        )
    files = RunFiles(load_config(run.absolute()))
    thumbnails, figures = Thumbnails(files.train, files.config.data, SIDE), []
    for row in rows.itertuples():
        if row.id >= len(files.train) or (card := thumbnails.card(row.id))["key"] != row.key:
            raise UserError(f"These rows are not of {run} as it is now. Read them again with `findings`.")
        if thumbnails.problem:
            raise UserError(thumbnails.problem)
        issue = f"looks like {row.suggested_label}" if row.issue == "mislabelled" else row.issue
        lines = card["label"], f"{issue} ({row.issue_score:.0%} wrong)".strip(), row.key
        caption = "<br>".join(map(escape, lines))
        figures.append(
            f'<figure style="{STYLE}"><img src="{card["image"]}"><figcaption>{caption}</figcaption></figure>'
        )
    return Pictures(f'<div class="tex2jax_ignore mathjax_ignore">{"".join(figures)}</div>')
