"""The audit's findings as tables for people."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.tables import write_csv
from rcal_dist.layout import CLASSES_TABLE, SAMPLES_TABLE
from rcal_dist.method.audit import Audit

CONFUSIONS_LISTED = 3

Labels = NDArray[np.integer]


def samples_table(
    found: Audit, lof: NDArray[np.floating], keys: pa.Array, labels: Labels, names: pa.Array
) -> pa.Table:
    mislabelled, outlier = found.mislabelled.numpy(), found.outlier.numpy()
    original = found.duplicate_of.numpy()
    kinds = pa.array(["", "mislabelled", "outlier", "duplicate"])
    return pa.table(
        {
            "id": np.arange(len(labels)),
            "key": keys,
            "label": names.take(labels),
            "suggested_label": names.take(np.where(mislabelled, found.alternative_label.numpy(), labels)),
            "issue_score": found.score.numpy(),
            "is_issue": mislabelled | outlier,
            "issue": kinds.take(np.select([mislabelled, outlier, original >= 0], [1, 2, 3], 0)),
            "lof": lof,
            "outlier_score": found.outlier_score.numpy(),
            "duplicate_of": keys.take(pa.array(original, mask=original < 0)),
        }
    )


def classes_table(found: Audit, labels: Labels, names: pa.Array) -> pa.Table:
    """`noise_rate` is the share of a label's images that belong elsewhere, mostly to `confused_with_1`."""
    given, joint = np.bincount(labels, minlength=len(names)), found.joint
    columns = {
        "label": names,
        "num_samples": given,
        "num_flagged": np.bincount(labels[(found.mislabelled | found.outlier).numpy()], minlength=len(names)),
        "noise_rate": (given - joint.diag().numpy()).clip(min=0) / given.clip(min=1),
        "corrected_count": joint.sum(1).numpy(),
    }
    images, classes = joint.T.clone().fill_diagonal_(0).topk(min(CONFUSIONS_LISTED, len(names)))
    for place, (count, true) in enumerate(zip(images.T.numpy(), classes.T.numpy(), strict=True), 1):
        columns[f"confused_with_{place}"] = names.take(pa.array(true, mask=count < 0.5))
        columns[f"confused_count_{place}"] = np.rint(count).astype(int)
    return pa.table(columns)


def write_tables(
    folder: Path, found: Audit, lof: NDArray[np.floating], keys: pa.Array, labels: Labels, classes: list[str]
) -> dict[str, Any]:
    """Returns a summary."""
    names = pa.array(classes)
    _write(folder / SAMPLES_TABLE, samples_table(found, lof, keys, labels, names))
    _write(folder / CLASSES_TABLE, classes_table(found, labels, names))
    return {
        "num_samples": len(labels),
        "num_mislabelled": int(found.mislabelled.sum()),
        "num_outliers": int(found.outlier.sum()),
        "num_duplicates": int((found.duplicate_of >= 0).sum()),
        "noise_rate": max(1 - float(found.joint.trace()) / len(labels), 0),
    }


def in_words(summary: dict[str, Any]) -> str:
    return (
        "{num_samples:,} samples: {num_mislabelled:,} likely mislabelled, {num_outliers:,} fitting no class, "
        "{num_duplicates:,} duplicated"
    ).format(**summary)


def score_against_truth(found: Audit, labels: Labels, truth: Labels) -> dict[str, float]:
    """How good the audit was, where true labels are known. Nothing else reads them."""
    known = truth != UNKNOWN
    wrong, flagged = (labels != truth)[known], found.mislabelled.numpy()[known]
    if wrong.all() or not wrong.any():
        return {}
    scores = found.score.numpy()[known]
    of_right = np.sort(scores[~wrong])
    pairs_in_order = sum(of_right.searchsorted(scores[wrong], side).sum() for side in ("left", "right")) / 2
    return {
        "auroc": float(pairs_in_order / (wrong.sum() * (~wrong).sum())),
        "precision": float((wrong & flagged).sum() / max(flagged.sum(), 1)),
        "recall": float(flagged[wrong].mean()),
    }


def _write(path: Path, table: pa.Table) -> None:
    def cells(column: pa.Array) -> list[Any]:
        values = column.to_pylist()
        return [float(f"{value:.7g}") for value in values] if pa.types.is_floating(column.type) else values

    batches = table.to_batches(65536)
    write_csv(
        path, table.column_names, (row for b in batches for row in zip(*map(cells, b.columns), strict=True))
    )
