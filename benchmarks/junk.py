"""Finding "junk or mislabelled", beside cleanlab with its outlier score; and what junk costs in accuracy.

python -m benchmarks.junk DATA WORK
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues
from cleanlab.outlier import OutOfDistribution
from cleanlab.rank import get_label_quality_scores
from scipy.stats import rankdata
from sklearn.metrics import average_precision_score, f1_score

import rcal_dist
from benchmarks.frozen import DINO, RESNET, UNSCORED, Labelled, load, out_of_fold, trained
from benchmarks.runs import kept, parser, print_table
from rcal_dist.data.dataset import UNKNOWN

# A table, and the set whose test images have its classes.
JUNK = {
    "flowers/train.csv": None,
    "web-noise/cifar10-junk5.csv": "cifar10-lt",
    "web-noise/cifar10-junk30.csv": "cifar10-lt",
    "web-noise/cifar80-junk15.csv": "cifar100-lt",
}
CLEAN = "cifar10-lt", "cifar100-lt", "clothing"
OUTLIER_THRESHOLD = 0.37  # Of the median score, as in cleanlab's Datalab.


def scored(train: Labelled, score: np.ndarray, flagged: np.ndarray) -> dict[str, str]:
    y, truth = train.y.numpy(), train.truth.numpy()
    known, wrong = truth != UNSCORED, y != truth
    rarest = np.bincount(truth[truth >= 0]).argsort()[: max(len(train.classes) // 3, 1)]
    found = {"flagged": f"{flagged.mean():.1%}", "rare": f"{flagged[np.isin(y, rarest) & ~wrong].mean():.1%}"}
    if wrong.any():
        precision = average_precision_score(wrong[known], score[known])
        found["quality"] = f"{precision:.3f}, {f1_score(wrong[known], flagged[known]):.3f}"
    return found


def ours(train: Labelled) -> dict[str, str]:
    found = rcal_dist.audit(train.x.numpy(), train.y.numpy())
    share = f"{found.outlier_probability.mean():.1%}"
    return scored(train, found.issue_score.to_numpy(), found.is_issue.to_numpy()) | {"junk": share}


def cleanlab(train: Labelled) -> dict[str, dict[str, str]]:
    """Alone, and with the worse rank of its two scores and both kinds of flag."""
    given = train.y.numpy(), out_of_fold(train)
    quality, flagged = get_label_quality_scores(*given), find_label_issues(*given, n_jobs=1)
    typical = OutOfDistribution().fit_score(features=train.x.numpy(), verbose=False)
    worse, outlier = (
        np.minimum(rankdata(quality), rankdata(typical)),
        typical < OUTLIER_THRESHOLD * np.median(typical),
    )
    return {"alone": scored(train, -quality, flagged), "both": scored(train, -worse, flagged | outlier)}


def finding(data: Path, work: Path) -> Iterator[list[object]]:
    for model in DINO, RESNET:
        for table in JUNK:
            train = load(data / table, "label", work, model)
            own = kept(work, ["audit", model, table], partial(ours, train))
            theirs = kept(work, ["cleanlab", model, table], partial(cleanlab, train))
            share = f"{(train.truth == UNKNOWN).sum() / (train.truth != UNSCORED).sum():.1%}"
            qualities = (result["quality"] for result in (*theirs.values(), own))
            yield [model, table, *qualities, own["rare"], f"{own['junk']} ({share})"]


def sparing(data: Path, work: Path) -> Iterator[list[object]]:
    for name in CLEAN:
        trains = {model: load(data / name / "train.csv", "clean", work, model) for model in (DINO, RESNET)}
        yield [
            name,
            *(kept(work, ["audit", m, name], partial(ours, t))["flagged"] for m, t in trains.items()),
        ]


def training(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    for table, tested in JUNK.items():
        if tested:
            train = load(data / table, "label", work, RESNET)
            test = load(data / tested / "test.csv", "clean", work, RESNET, train.classes)
            runs = {
                "no audit": partial(trained, train, test, RESNET, *settings, "parts.audit=false"),
                "rcal+": partial(trained, train, test, RESNET, *settings),
                "removed": partial(trained, train.rows(train.truth != UNKNOWN), test, RESNET, *settings),
            }
            yield [table, *(kept(work, [table, name, settings], run)["top1"] for name, run in runs.items())]


if __name__ == "__main__":
    given = parser(__doc__).parse_intermixed_args()
    header = [
        "cleanlab AP, F1",
        "… with its outlier score",
        "rcal",
        "Good rare images flagged",
        "Junk (truly)",
    ]
    print_table(["Embeddings", "Table", *header], finding(given.data, given.work))
    print_table(["Flagged on clean labels", DINO, RESNET], sparing(given.data, given.work))
    header = ["Table", "No audit", "rcal+", "rcal+, junk removed by its true labels"]
    print_table(header, training(given.data, given.work, given.settings))
