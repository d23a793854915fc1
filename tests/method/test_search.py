"""What stands in for FAISS on macOS, and the labellers' agreement."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from rcal_dist.method import audit, search


def test_numpy_finds_what_faiss_finds(monkeypatch):
    random = np.random.default_rng(0)
    points = (10 * random.normal(size=(4, 16))[np.arange(400) % 4] + random.normal(size=(400, 16))).astype(
        "f4"
    )
    distances, rows = search.knn(points[:50], points, 5)
    monkeypatch.setattr(search, "USES_FAISS", False)
    monkeypatch.setattr(search, "BLOCK_ELEMENTS", 4000)
    ours = search.knn(points[:50], points, 5)
    assert (ours[1] == rows).all() and ours[0] == pytest.approx(distances, abs=0.01)
    assert search.knn(points, search.kmeans(points, 12, steps=10), 1)[0].mean() < 16


@pytest.mark.parametrize("telling", [True, False])
def test_dissent_counts_as_far_as_it_goes_with_wrong_labels(telling):
    random, truth = np.random.default_rng(0), np.arange(1500) % 3
    rows = (random.normal(size=(3, 8))[truth] + 1.5 * random.normal(size=(1500, 8))).astype("f4")
    wrong = random.random(1500) < 0.2
    disputed = random.random(1500) < (np.where(wrong, 0.9, 0.2) if telling else 0.3)
    given = (
        rows,
        torch.tensor((truth + wrong * random.integers(1, 3, 1500)) % 3),
        torch.zeros(1500, dtype=bool),
        3,
    )
    without, with_it = (
        average_precision_score(
            wrong, audit.audit(*given, torch.arange, lambda x: x, 0, agreement=each).score
        )
        for each in (None, torch.tensor(1 + disputed))
    )
    assert with_it > without + 0.03 if telling else with_it == pytest.approx(without, abs=0.01)
