"""The report's section on the data: wrong labels, images that fit no class, duplicates and skipped files."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.run_files import RunFiles
from rcal_dist.report.thumbnails import Thumbnails
from rcal_dist.storage.layout import SUMMARY_FILE
from rcal_dist.storage.quality_file import KINDS

WRONG_LABELS, OUTLIERS, DUPLICATE_GROUPS, PAIRS, SKIPPED = 32, 16, 8, 8, 100
EXAMPLES = 4

Ids = NDArray[np.intp]


def data_issues(run: RunFiles) -> dict[str, Any]:
    thumbnails, found = Thumbnails(run.train, run.config.data), run.findings
    skipped = run.train.skipped()
    reasons = Counter(reason.partition(":")[0] for reason in skipped["reason"].to_pylist())
    return {
        "audit": _audit(run, thumbnails) if found else None,
        "duplicates": _duplicates(run, thumbnails),
        "poor": _poor(run, thumbnails),
        "skipped": {"reasons": reasons.most_common(EXAMPLES), "rows": skipped[:SKIPPED].to_pylist()},
        "unreadable": thumbnails.problem,
    }


def _audit(run: RunFiles, thumbnails: Thumbnails) -> dict[str, Any]:
    found, classes, labelled = run.findings, run.train.classes, max(len(run.train.labelled), 1)
    wrong = _highest_first(found["mislabelled"], found["alternative_probability"])
    outliers = _highest_first(found["outlier"], found["outlier_probability"])
    pair_of = run.train.labels[wrong].astype(np.int64) * len(classes) + found["alternative_label"][wrong]
    pairs, counts = np.unique(pair_of, return_counts=True)
    return {
        "summary": run.json("audit", SUMMARY_FILE),
        "rates": {kind: float(found[kind].sum()) / labelled for kind in ("flips", "junk")},
        "informative": bool(found["informative"]),
        "wrong": [
            thumbnails.card(i)
            | {
                "suggested": classes[found["alternative_label"][i]],
                "sure": found["alternative_probability"][i],
            }
            for i in _varied(wrong, found["alternative_label"][wrong])
        ],
        "outliers": [thumbnails.card(i) for i in outliers[:OUTLIERS]],
        "num_pairs": len(pairs),
        "pairs": [
            {
                "label": classes[pairs[place] // len(classes)],
                "suggested": classes[pairs[place] % len(classes)],
                "count": counts[place],
                "share": counts[place] / run.train.class_counts[pairs[place] // len(classes)],
                "examples": [thumbnails.card(i) for i in wrong[pair_of == pairs[place]][:EXAMPLES]],
            }
            for place in np.argsort(-counts, kind="stable")[:PAIRS]
        ],
    }


def _poor(run: RunFiles, thumbnails: Thumbnails) -> list[dict[str, Any]]:
    """Some images of each kind: blank, tiny and blurry."""
    if not (quality := run.quality):
        return []
    return [
        {"kind": kind, "count": len(ids), "examples": list(map(thumbnails.card, ids[:EXAMPLES]))}
        for kind in KINDS[1:]
        if len(ids := np.flatnonzero(quality.marks(kind)))
    ]


def _highest_first(flags: NDArray[np.bool_], scores: NDArray[np.floating]) -> Ids:
    ids = np.flatnonzero(flags)
    return ids[np.argsort(-scores[ids], kind="stable")]


def _varied(wrong: Ids, suggested: NDArray[np.int64]) -> Ids:
    """Pick from each suggested class in turn, so that one easy class does not fill the page."""
    by_class = np.argsort(suggested, kind="stable")
    turn = np.arange(len(wrong)) - np.searchsorted(suggested[by_class], suggested[by_class])
    return wrong[np.sort(by_class[np.lexsort((by_class, turn))[:WRONG_LABELS]])]


def _duplicates(run: RunFiles, thumbnails: Thumbnails) -> dict[str, Any]:
    """Groups of identical files, joined with the near-duplicates that the audit found."""
    _, firsts, group = np.unique(run.train.column("hash"), return_index=True, return_inverse=True)
    first, labels = firsts[group], run.train.labels
    if run.findings:
        repeated = run.findings["duplicate_of"][first]
        first = np.where(repeated >= 0, repeated, first)
    sizes = np.bincount(first)
    conflicts = np.bincount(first, (labels != labels[first]) & (np.minimum(labels, labels[first]) >= 0)) > 0
    shown = np.lexsort((~conflicts, -sizes))[:DUPLICATE_GROUPS]
    groups = [np.flatnonzero(first == leader) for leader in shown if sizes[leader] > 1]
    return {
        "count": len(first) - np.count_nonzero(sizes),
        "total": np.count_nonzero(sizes > 1),
        "conflicts": np.count_nonzero(conflicts),
        "groups": [
            {
                "size": len(ids),
                "labels": len(np.unique(labels[ids])),
                "examples": [thumbnails.card(i) for i in ids[:EXAMPLES]],
            }
            for ids in groups
        ],
    }
