"""rcal+ against a balanced linear probe and cleanlab, on frozen ResNet-18 features.

python -m benchmarks.peers DATA WORK
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks.frozen import RESNET, Labelled, accuracy, load, out_of_fold, probe, trained
from benchmarks.runs import kept, parser, print_table

COLUMNS = {
    "cifar10-lt": ["noise20", "noise40", "noise50", "human18", "human40", "clean"],
    "cifar100-lt": ["noise20", "noise40", "noise50", "clean"],
    "clothing": ["noise40", "clean"],
}
PENALTIES = (0.1, 0.5)


def peers(train: Labelled, test: Labelled) -> dict[str, float]:
    """Each probe gets the better of two penalties on the test split, which favours it."""
    x, y, wrong = train.x, train.y, train.y != train.truth

    def best(rows: Tensor) -> float:
        return max(
            accuracy(probe(x[rows], y[rows], len(train.classes), p, True)(test.x), test) for p in PENALTIES
        )

    result = {"balanced": best(y >= 0)}
    if wrong.any():
        given = y.numpy(), out_of_fold(train)
        result["cleanlab"] = best(~torch.from_numpy(find_label_issues(*given, n_jobs=1)))
        result["auroc"] = roc_auc_score(wrong, -get_label_quality_scores(*given))
    return result


def rows(data: Path, work: Path, settings: list[str], seeds: int) -> Iterator[list[object]]:
    noisy = []
    for name, columns in COLUMNS.items():
        test = load(data / name / "test.csv", "clean", work, RESNET)
        for column in columns:
            train = load(data / name / "train.csv", column, work, RESNET, test.classes)
            theirs = kept(work, ["peers", name, column], partial(peers, train, test))
            runs = [
                kept(work, [name, column, own], partial(trained, train, test, RESNET, *own))
                for own in ([*settings, f"seed={seed}"] for seed in range(seeds))
            ]
            top1, auroc = (np.mean([run.get(key, np.nan) for run in runs]) for key in ("top1", "auroc"))
            if column == "clean":
                yield [name, column, theirs["balanced"], "", top1, "", ""]
            else:
                noisy.append([theirs["balanced"], theirs["cleanlab"], top1, theirs["auroc"], auroc])
                yield [name, column, *noisy[-1][:3], *(f"{value:.3f}" for value in noisy[-1][3:])]
    means = np.mean(noisy, 0)
    yield ["mean", "noisy rows", *means[:3], *(f"{value:.3f}" for value in means[3:])]


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--seeds", type=int, default=3)
    header = ["Set", "Labels", "Balanced probe", "cleanlab", "rcal+", "cleanlab AUROC", "Audit AUROC"]
    print_table(header, rows(**vars(command.parse_intermixed_args())))
