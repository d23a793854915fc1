"""rcal+ against a balanced linear probe and cleanlab, on frozen ResNet-18 features.

python -m benchmarks.peers DATA WORK
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from safetensors.torch import load_file
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import Tensor

from benchmarks.runs import kept, packed, parser, print_table
from rcal_dist.config import Config, load_config
from rcal_dist.data.dataset import Dataset
from rcal_dist.models.classifier import Head
from rcal_dist.pipeline import runner

COLUMNS = {
    "cifar10-lt": ["noise20", "noise40", "noise50", "human18", "human40", "clean"],
    "cifar100-lt": ["noise20", "noise40", "noise50", "clean"],
    "clothing": ["noise40", "clean"],
}
PENALTIES = (0.1, 0.5)
FOLDS = 5


def embedded(config: Config) -> tuple[Tensor, Tensor]:
    runner.run(config, last="embed")
    features = torch.from_numpy(np.load(config.out / "embed" / "embeddings.npy")).float()
    return features, torch.from_numpy(Dataset(config.data.train).labels).long()


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * balanced_accuracy_score(labels, logits.argmax(1))


def probe(x: Tensor, y: Tensor, num_classes: int, penalty: float, balanced: bool) -> torch.nn.Linear:
    """Logistic regression by L-BFGS. The balanced one trains with the log class prior added."""
    linear, centre = torch.nn.Linear(x.shape[1], num_classes), x.mean(0)
    prior = (torch.bincount(y, minlength=num_classes) + 1e-3).log()
    centred = x - centre
    optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        fit = F.cross_entropy(linear(10 * centred) + prior, y, reduction="sum")
        value = (fit + penalty / 2 * (10 * linear.weight).square().sum()) / len(y)
        value.backward()
        return value

    torch.nn.init.zeros_(linear.weight)
    torch.nn.init.zeros_(linear.bias)
    optimizer.step(loss)
    linear.requires_grad_(False).weight *= 10
    linear.bias += (0 if balanced else prior) - linear.weight @ centre
    return linear


def peers(config: Config, test: tuple[Tensor, Tensor]) -> dict[str, float]:
    """Each probe gets the better of two penalties on the test split, which favours it."""
    (x, y), train = embedded(config), Dataset(config.data.train)
    classes, wrong = len(train.classes), train.labels != train.column("truth")

    def best(rows: Tensor) -> float:
        return max(accuracy(probe(x[rows], y[rows], classes, p, True)(test[0]), test[1]) for p in PENALTIES)

    result = {"balanced": best(y >= 0)}
    if wrong.any():
        fold, probabilities = y.argsort(stable=True).argsort() % FOLDS, torch.zeros(len(y), classes)
        for held in (fold == number for number in range(FOLDS)):
            probabilities[held] = probe(x[~held], y[~held], classes, 0.25, False)(x[held]).softmax(1)
        given = y.numpy(), probabilities.double().numpy()
        result["cleanlab"] = best(~torch.from_numpy(find_label_issues(*given, n_jobs=1)))
        result["auroc"] = roc_auc_score(wrong, -get_label_quality_scores(*given))
    return result


def ours(config: Config, test: tuple[Tensor, Tensor]) -> dict[str, float]:
    """The pipeline's own head, on test features that are made once."""
    runner.run(config, last="finetune")
    weights = load_file(config.out / "model" / "model.safetensors")
    head = Head(*reversed(weights["head.weight"].shape))
    head.load_state_dict({name: weights[f"head.{name}"] for name in head.state_dict()})
    return json.loads((config.out / "audit" / "summary.json").read_bytes()) | {
        "top1": accuracy(head(test[0]), test[1])
    }


def rows(data: Path, work: Path, settings: list[str], seeds: int) -> Iterator[list[object]]:
    noisy = []
    for name, columns in COLUMNS.items():
        for column in columns:
            size = f"data.image_size={160 if name == 'clothing' else 128}"
            own = (
                *packed(data, work, name, column),
                size,
                f"out={work / 'frozen' / name}",
                "tracking.enabled=false",
            )
            config = load_config("quickstart", own)
            test = embedded(load_config(config, [f"data.train={config.data.test}", f"out={config.out}-test"]))
            theirs = kept(work, config, peers, test)
            runs = [
                kept(work, load_config(config, [*settings, f"seed={s}"]), ours, test) for s in range(seeds)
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
