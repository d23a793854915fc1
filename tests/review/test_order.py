"""What is shown first, what looks alike, and what the random check draws."""

import numpy as np
import pytest

from rcal_dist.distributed.world import alone
from rcal_dist.job.neighbors import group_rows
from rcal_dist.method.estimate.sample_order import SampleOrder, rates_by_label
from rcal_dist.method.groups.grouping import Clues
from rcal_dist.review.likeness import Likeness
from rcal_dist.review.priority import in_order
from rcal_dist.storage.tensor_file import save_arrays


def test_of_two_equal_suspects_the_rare_classs_comes_first():
    labels, score = np.repeat([0, 1, 2], [500, 20, 500]), np.zeros(1020, np.float32)
    score[[0, 500]] = 0.6
    found = {"score": score, "weight": (1 - score) ** 2, "alternative_probability": score}
    assert in_order(labels, found | {"alternative_label": np.full(1020, 2)}, 3)[:2].tolist() == [500, 0]


def test_the_cells_find_what_an_exact_search_finds(tmp_path, monkeypatch):
    monkeypatch.setattr("rcal_dist.method.groups.graph.LARGEST_SEARCH", 10_000)
    random = np.random.default_rng(0)
    rows = (
        random.normal(size=(50, 64))[random.integers(50, size=20_000)] + random.normal(size=(20_000, 64))
    ).astype("f2")
    np.save(tmp_path / "embeddings.npy", rows)
    _, cells = group_rows(rows, Clues(np.zeros(20_000, int), []), tmp_path, alone())
    save_arrays(tmp_path / "groups", {"cells": cells})
    likeness = Likeness(tmp_path / "embeddings.npy", tmp_path / "groups")
    assert len(np.unique(cells)) > 10
    units = rows.astype(float) / np.linalg.norm(rows.astype(float), axis=1, keepdims=True)
    assert set(likeness.nearest(5, np.ones(20_000, bool))[:100]) == set(np.argsort(-units @ units[5])[:100])


def test_the_random_checks_chances_are_those_that_it_states():
    random, labels = np.random.default_rng(0), np.repeat([0, 1], [1900, 100])
    totals, rare = [], []
    for _ in range(200):
        sample_order = SampleOrder(
            random.integers(2**64, size=2000, dtype=np.uint64), rates_by_label(labels, np.bincount(labels))
        )
        sampled = sample_order.keys.argsort().argsort() < 100
        chosen, chance, _ = sample_order.sample(sampled, labels[:, None])
        totals.append(np.bincount(labels, chosen / chance))
        rare.append(labels[chosen].mean())
    assert np.mean(totals, 0) == pytest.approx([1900, 100], rel=0.03)
    assert np.mean(rare) > 0.25
