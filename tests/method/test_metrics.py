import numpy as np
import pytest
import torch
from sklearn import metrics as reference

from rcal_dist.method import metrics


def test_scores_equal_scikit_learns():
    torch.manual_seed(0)
    labels = torch.multinomial(torch.arange(1.0, 11), 500, replacement=True)
    logits = torch.randn(500, 10) + torch.eye(10)[labels]
    found = metrics.scores(metrics.tally(logits, labels).numpy(), np.arange(10, 0, -1))
    recall = 100 * reference.recall_score(labels, logits.argmax(1), average=None)
    assert found == pytest.approx(
        {
            "top1": 100 * reference.accuracy_score(labels, logits.argmax(1)),
            "top5": 100 * reference.top_k_accuracy_score(labels, logits, k=5),
            "balanced_top1": 100 * reference.balanced_accuracy_score(labels, logits.argmax(1)),
            "many": recall[:3].mean(),
            "medium": recall[3:7].mean(),
            "few": recall[7:].mean(),
        }
    )


def test_groups_are_the_papers_for_a_hundred_classes():
    groups = metrics.size_groups(np.arange(100, 0, -1))
    assert [(group[0], group[-1]) for group in groups.values()] == [(0, 35), (36, 70), (71, 99)]
