"""The audit's findings as tables for people."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rcal_dist.data.csv_output import write_csv
from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.method.audit import Audit
from rcal_dist.storage.layout import CLASSES_TABLE, SAMPLES_TABLE
from rcal_dist.storage.quality_file import KINDS, Quality

Labels = NDArray[np.integer]

MOSTLY_WRONG = "mostly wrong"


class Samples(NamedTuple):
    keys: pa.Array
    labels: Labels
    verified: NDArray[np.bool_]
    lof: NDArray[np.floating]
    quality: Quality | None = None  # Only where there are images.


def samples_table(found: Audit, samples: Samples, names: pa.Array) -> pa.Table:
    mislabelled, outlier, labels = found.mislabelled.numpy(), found.outlier.numpy(), samples.labels
    original, unlabelled = found.duplicate_of.numpy(), labels == UNKNOWN
    suggested = np.where(mislabelled | unlabelled, found.alternative_label.numpy(), labels)
    kinds = pa.array(["", "mislabelled", "outlier", "duplicate"])
    return pa.table(
        {
            "id": np.arange(len(labels)),
            "key": samples.keys,
            "label": names.take(pa.array(labels, mask=unlabelled)),
            "suggested_label": names.take(pa.array(suggested, mask=unlabelled & outlier)),
            "issue_score": found.score.numpy(),
            "is_issue": found.flagged.numpy(),
            "issue": kinds.take(np.select([mislabelled, outlier, original >= 0], [1, 2, 3], 0)),
            "lof": pa.array(samples.lof, mask=unlabelled),
            "outlier_score": found.outlier_score.numpy(),
            "duplicate_of": samples.keys.take(pa.array(original, mask=original < 0)),
            "outlier_probability": found.outlier_probability.numpy(),
            "verified": samples.verified,
        }
        | (
            {"group": found.group.numpy()} | _quality_columns(samples.quality, len(labels))
            if len(found.group)
            else {}
        )
    )


def _quality_columns(quality: Quality | None, count: int) -> dict[str, Any]:
    if quality is None:
        return {"quality": pa.repeat("", count)} | dict.fromkeys(
            ["width", "height"], pa.nulls(count, "int32")
        )
    width, height = quality.size.T
    return {"quality": pa.array(KINDS).take(quality.kind), "width": width, "height": height}


def classes_table(found: Audit, labels: Labels, names: pa.Array) -> pa.Table:
    labelled, size = labels != UNKNOWN, len(names)
    given = np.bincount(labels[labelled], minlength=size)
    noise_rate = (found.flips + found.junk).numpy() / given.clip(min=1)
    columns = {
        "label": names,
        "num_samples": given,
        "num_flagged": np.bincount(labels[found.flagged.numpy() & labelled], minlength=size),
        "noise_rate": noise_rate,
        "corrected_count": found.class_sizes.numpy(),
    }
    confusions = zip(found.confused_count.T.numpy(), found.confused_with.T.numpy(), strict=True)
    for place, (count, true) in enumerate(confusions, 1):
        columns[f"confused_with_{place}"] = names.take(pa.array(true, mask=count < 0.5))
        columns[f"confused_count_{place}"] = np.rint(count).astype(int)
    other = found.overlaps_with.numpy() if len(found.overlaps_with) else np.full(size, -1)
    problems = pa.array(["", MOSTLY_WRONG, "overlaps"])
    columns |= {
        "outlier_rate": found.junk.numpy() / given.clip(min=1),
        "problem": problems.take(np.select([noise_rate > 0.5, other >= 0], [1, 2], 0)),
        "overlaps_with": names.take(pa.array(other, mask=other < 0)),
        "name_weight": found.name_understood.numpy()
        if len(found.name_understood)
        else pa.nulls(size, "float"),
    }
    return pa.table(columns)


def write_tables(folder: Path, found: Audit, samples: Samples, classes: list[str]) -> dict[str, Any]:
    """Write `samples.csv` and `classes.csv`, and return the contents of `summary.json`."""
    names, count = pa.array(classes), int(np.count_nonzero(samples.labels != UNKNOWN))
    _write(folder / SAMPLES_TABLE, samples_table(found, samples, names))
    _write(folder / CLASSES_TABLE, by_class := classes_table(found, samples.labels, names))
    flip_rate, outlier_rate = (float(each.sum()) / max(count, 1) for each in (found.flips, found.junk))
    rows = by_class.sort_by([("noise_rate", "descending")]).to_pylist()
    pairs = (tuple(sorted([row["label"], other])) for row in rows if (other := row["overlaps_with"]))
    summary = {
        "num_samples": len(samples.labels),
        "num_unlabelled": len(samples.labels) - count,
        "num_mislabelled": int(found.mislabelled.sum()),
        "num_outliers": int(found.outlier.sum()),
        "num_duplicates": int((found.duplicate_of >= 0).sum()),
        "num_verified": int(samples.verified.sum()),
        "noise_rate": flip_rate + outlier_rate,
        "flip_rate": flip_rate,
        "outlier_rate": outlier_rate,
        "informative": bool(found.informative),
        "weak_embeddings": bool(found.weak),
        "mostly_wrong": {row["label"]: row["noise_rate"] for row in rows if row["problem"] == MOSTLY_WRONG},
        "overlapping": list(map(list, dict.fromkeys(pairs))),
    }
    if len(found.group):
        summary["num_groups"] = len(found.group.unique())
    if quality := samples.quality:
        summary |= {f"num_{kind}": int(quality.marks(kind).sum()) for kind in KINDS[1:]}
    if count and len(found.name_agrees):
        agreement, weight = found.name_agrees.sum() / count, found.name_understood.mean()
        summary["names"] = {"agreement": float(agreement), "weight": float(weight)}
    return summary


def score_against_truth(found: Audit, labels: Labels, truth: Labels) -> dict[str, float]:
    """How good the audit was, where true labels are known. Nothing else reads them."""
    known = (truth != UNKNOWN) & (labels != UNKNOWN)
    wrong, flagged = (labels != truth)[known], found.flagged.numpy()[known]
    if wrong.all() or not wrong.any():
        return {}
    from scipy import stats  # Slow to import, and most runs have no true labels.

    scores = found.score.double().numpy()[known]
    pairs_in_order = stats.mannwhitneyu(scores[wrong], scores[~wrong], method="asymptotic").statistic
    return {
        "auroc": float(pairs_in_order / (wrong.sum() * (~wrong).sum())),
        "precision": float((wrong & flagged).sum() / max(flagged.sum(), 1)),
        "recall": float(flagged[wrong].mean()),
    }


def _write(path: Path, table: pa.Table) -> None:
    def cells(column: pa.Array) -> list[Any]:
        values = column.to_pylist()
        return (
            [value and float(f"{value:.7g}") for value in values]
            if pa.types.is_floating(column.type)
            else values
        )

    batches = table.to_batches(65536)
    write_csv(
        path, table.column_names, (row for b in batches for row in zip(*map(cells, b.columns), strict=True))
    )
