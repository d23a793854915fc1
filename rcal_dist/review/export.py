"""The decisions as a table that names the user's own files."""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from rcal_dist.console import warn
from rcal_dist.data.csv_output import write_csv
from rcal_dist.data.decisions.in_words import announce
from rcal_dist.data.decisions.store import Store
from rcal_dist.data.decisions.verdicts import DROPPED, UNDECIDED, Verdicts
from rcal_dist.errors import UserError, some_of
from rcal_dist.review.review_data import ReviewData
from rcal_dist.review.source_files import find_files
from rcal_dist.storage.ledger import OwnedFolder

COLUMNS = "path", "decision", "label", "label_before", "time", "hash"


def export_table(review: ReviewData, out: Path) -> int:
    if out.suffix.lower() != ".csv":
        raise UserError(f"--export must name a .csv file, not {out}.")
    with closing(Store(review.decisions)) as store:
        verdicts = Verdicts(review.dataset, store, review.class_table)
    announce(verdicts)
    rows = table(review, verdicts)
    with OwnedFolder(out.parent).writing(out.name) as temporary:
        write_csv(temporary, COLUMNS, rows)
    return len(rows)


def table(review: ReviewData, verdicts: Verdicts) -> list[list[object]]:
    """The rows under COLUMNS, oldest first."""
    ids = np.flatnonzero(verdicts.decided != UNDECIDED)
    ids = ids[np.lexsort((verdicts.hashes[ids].view(np.int64), verdicts.time[ids]))]
    paths, rows = find_files(review, verdicts, ids), list[list[object]]()
    before, after = [*review.dataset.classes, None], [*verdicts.classes, None]
    for image, path in paths.items():
        label = verdicts.decided[image]
        verdict = "drop" if label == DROPPED else "keep" if label == verdicts.given[image] else "relabel"
        time = datetime.fromtimestamp(verdicts.time[image], UTC).isoformat(timespec="seconds")
        was = before[review.dataset.labels[image]]
        rows.append([path, verdict, after[label], was, time, f"{verdicts.hashes[image]:016x}"])
    if lacking := [verdicts.keys[image].as_py() for image in ids.tolist() if image not in paths]:
        warn(f"These files have changed since the run, so the table leaves them out: {some_of(lacking)}.")
    return rows
