"""Accuracy overall, by class, and from head to tail. Tallies add up over batches and ranks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Percentiles of the classes by training size. They give the paper's groups for 10 and 100 classes.
MANY_END, MEDIUM_END = 36, 71


def tally(logits: Tensor, labels: Tensor) -> Tensor:
    """logits [B, K] and labels [B] → [3, K]: each class's samples, top-1 hits and top-5 hits."""
    top1 = logits.argmax(1) == labels
    top5 = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1)
    rows = torch.stack([torch.ones_like(top1), top1, top5]).long()
    return rows.new_zeros(3, logits.shape[1]).index_add_(1, labels, rows)


def size_groups(train_counts: NDArray[np.integer]) -> dict[str, NDArray[np.intp]]:
    by_size = np.argsort(-train_counts, kind="stable")
    ends = [max(len(by_size) * percent // 100, 1) for percent in (MANY_END, MEDIUM_END)]
    return dict(zip(("many", "medium", "few"), np.split(by_size, ends), strict=True))


def group_of(train_counts: NDArray[np.integer]) -> dict[int, str]:
    return {label: name for name, members in size_groups(train_counts).items() for label in members}


def scores(tallies: NDArray[np.integer], train_counts: NDArray[np.integer]) -> dict[str, float | None]:
    """In percent. Classes with no test images count nowhere, and a group of only those has no score."""
    samples, top1, top5 = tallies

    def mean_recall(classes: NDArray[np.intp]) -> float | None:
        tested = classes[samples[classes] > 0]
        return float(100 * np.mean(top1[tested] / samples[tested])) if len(tested) else None

    return {
        "top1": float(100 * top1.sum() / samples.sum()),
        "top5": float(100 * top5.sum() / samples.sum()),
        "balanced_top1": mean_recall(np.arange(len(samples))),
        **{name: mean_recall(classes) for name, classes in size_groups(train_counts).items()},
    }
