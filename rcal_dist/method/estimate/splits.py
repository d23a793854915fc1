"""What the choice of folds does to a score, measured on a ridge classifier, which is quick to fit again.

Folds that split groups raise the score. If it falls far when they are kept whole, some leak may be left, or
the clusters may be too loose. And a fold's model lacks some of the data, which lowers the score.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.shares import first_of_each
from rcal_dist.method.audit.space import fit_space
from rcal_dist.method.audit.transitions import sum_by
from rcal_dist.method.groups.graph import project

FOLDS, REPEATS, RIDGE = 5, 3, 3.0
# Standard errors, as shares of the score's fall from images to groups and from groups to clusters, and of the
# gain that is expected from the rest of the data.
GROUP_ERROR, CLUSTER_ERROR, GAIN_ERROR = 0.05, 0.3, 0.5


class Splits(NamedTuple):
    """In recall, from 0 to 1."""

    leak: float  # By which folds that ignore groups would be too high.
    grouping_error: float
    slope: Tensor  # [K] What each class gains when the log of the data's amount rises by 1.


def measure_splits(features: Tensor, classes: Tensor, size: int, groups: Tensor, clusters: Tensor) -> Splits:
    """`classes` [N] is a draw of the true ones."""
    known = classes >= 0
    if known.sum() < FOLDS:
        return Splits(0, 0, torch.zeros(size))
    features, classes, groups, clusters = (each[known] for each in (features, classes, groups, clusters))
    space = fit_space(features.numpy(), torch.arange(len(features)), lambda sums: sums, seed=0)
    x, counts = F.pad(project(space, features), (0, 1), value=1), count_sets(clusters, classes, size)
    singly, by_group, by_cluster, halves = (
        _recalls(x, classes, size, sets, folds)
        for sets, folds in [(torch.arange(len(x)), FOLDS), (groups, FOLDS), (clusters, FOLDS), (clusters, 2)]
    )

    def mean(each: Tensor) -> float:
        return float(each[counts > 1].mean().nan_to_num())

    error = max(GROUP_ERROR * mean(singly - by_group), CLUSTER_ERROR * mean(by_group - by_cluster), 0)
    # One class's own difference is too noisy, so the mean slope is shared out by the room to improve.
    further = mean(shortfall(counts, 1 / 2) - shortfall(counts, 1 / FOLDS))
    slope, room = max(mean(by_cluster - halves), 0) / max(further, 0.2), 1 - by_cluster
    return Splits(mean(singly - by_cluster), error, slope * room / max(mean(room), 1e-6))


def count_sets(sets: Tensor, classes: Tensor, size: int) -> Tensor:
    """[K]: in how many of these sets each class lies."""
    return sum_by(classes, first_of_each(sets * size + classes) == torch.arange(len(sets)), size)


def shortfall(clusters: Tensor, held_out: float) -> Tensor:
    """[K]: minus the log of the share of a class's clusters that its fold's model trains on."""
    return -(1 - (1 / clusters.clamp_min(2)).clamp_min(held_out)).log()


def _recalls(x: Tensor, classes: Tensor, size: int, sets: Tensor, folds: int) -> Tensor:
    """[K], by cross-validation with these sets kept whole."""
    counts, hits = classes.bincount(minlength=size).clamp_min(1), torch.zeros(size)
    weight, first = 1 / counts[classes], first_of_each(sets)
    weighted, random = x * (weight / weight.mean())[:, None], torch.Generator().manual_seed(0)
    for _ in range(REPEATS):
        order = torch.randperm(len(x), generator=random)
        order = order[first[order] == order]
        fold = torch.zeros_like(classes)
        fold[order[classes[order].argsort(stable=True)]] = torch.arange(len(order)) % folds
        for held in (fold[first] == number for number in range(folds)):
            gram = weighted[~held].T @ x[~held] + RIDGE * torch.eye(x.shape[1])
            sums = torch.zeros(size, x.shape[1]).index_add_(0, classes[~held], weighted[~held])
            predicted = (x[held] @ torch.linalg.solve(gram, sums.T)).argmax(1)
            hits += sum_by(classes[held], predicted == classes[held], size)
    return hits / counts / REPEATS
