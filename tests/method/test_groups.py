"""Groups, on embeddings whose repeats are known."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import NearestNeighbors

import rcal_dist
from rcal_dist.distributed.world import alone
from rcal_dist.job.neighbors import group_rows, in_order_of
from rcal_dist.method.audit import evidence, space
from rcal_dist.method.audit.shares import group_share
from rcal_dist.method.estimate.unproven import design_effect, hollow_classes
from rcal_dist.method.groups import graph
from rcal_dist.method.groups.grouping import Clues


def shots(things, each, spread, dim=48, classes=5, seed=0):
    """Embeddings, labels and each row's thing. A thing's shots follow each other."""
    random, thing = np.random.default_rng(seed), np.repeat(np.arange(things), each)
    labels = np.arange(things) % classes
    centres = 0.7 * random.normal(size=(classes, dim))[labels] + random.normal(size=(things, dim))
    return centres[thing] + spread * random.normal(size=(len(thing), dim)), labels[thing], thing


def groups_of(embeddings, labels, tmp_path, in_order=False, **clues):
    orders = [np.arange(len(labels))] if in_order else []
    return group_rows(embeddings, Clues(labels, orders, **clues), tmp_path, alone())[0]


def test_the_search_agrees_with_scikit_learn():
    points, rows = np.random.default_rng(0).normal(size=(300, 20)).astype("f4"), np.arange(300)
    distances, ids = NearestNeighbors(n_neighbors=graph.BACKGROUND).fit(points).kneighbors()
    found = graph.search(points, rows, rows)
    assert (found.ids == ids[:, : graph.KEPT]).all()
    np.testing.assert_allclose(found.distances, distances[:, : graph.KEPT] ** 2, rtol=1e-4)
    np.testing.assert_allclose(found.background, distances[:, -1] ** 2, rtol=1e-4)


@pytest.mark.parametrize("largest_search", [20_000, 1500])
def test_shots_of_one_thing_are_joined_in_one_cell_or_many(tmp_path, monkeypatch, largest_search):
    monkeypatch.setattr(graph, "LARGEST_SEARCH", largest_search)
    monkeypatch.setattr(graph, "ROWS_A_CELL", 150)
    embeddings, labels, thing = shots(800, 3, spread=0.35)
    found = groups_of(embeddings, labels, tmp_path)
    assert adjusted_rand_score(thing, found.group) > 0.97
    assert (found.duplicate_of < 0).mean() > 0.99, "shots are no copies"


@pytest.mark.parametrize("dim", [1, 2, 8, 64])
def test_distinct_rows_stay_apart_in_any_number_of_dimensions(tmp_path, dim):
    embeddings, labels, _ = shots(2000, 1, spread=0, dim=dim)
    found = groups_of(embeddings, labels, tmp_path, in_order=True)
    assert len(set(found.group)) > 0.98 * 2000 and np.bincount(found.cluster).max() < 40


def test_a_pair_that_stands_apart_is_joined_from_further_off(tmp_path):
    embeddings, labels, thing = shots(800, 2, spread=0.65)
    assert adjusted_rand_score(thing, groups_of(embeddings, labels, tmp_path).group) > 0.75


def test_the_order_joins_frames_that_are_too_far_apart_alone(tmp_path):
    embeddings, labels, thing = shots(150, 8, spread=0.75)
    alone_, in_order = (groups_of(embeddings, labels, tmp_path, flag).group for flag in (False, True))
    assert adjusted_rand_score(thing, alone_) < 0.5 and adjusted_rand_score(thing, in_order) > 0.85


def test_given_groups_and_equal_files_are_joined_whatever_they_look_like(tmp_path):
    embeddings, labels, _ = shots(100, 1, spread=0)
    given, hashes = np.zeros(100, np.uint64), np.arange(1, 101, dtype=np.uint64)
    given[[3, 50]], hashes[70] = 9, hashes[50]
    found = groups_of(embeddings, labels, tmp_path, given=given, hashes=hashes)
    assert found.group[[3, 50, 70]].tolist() == [3, 3, 3] and found.duplicate_of[[50, 70]].tolist() == [
        -1,
        50,
    ]


def test_names_sort_as_people_number_them():
    assert in_order_of(pa.array(["v2/f_10", "v10/f_1", "v2/f_9", "v2/f_011"])).tolist() == [2, 0, 3, 1]


def test_bursts_under_a_wrong_label_do_not_vouch_for_each_other():
    embeddings, labels, _ = shots(300, 1, spread=0, dim=128)
    bursts = np.repeat(embeddings[:3], 5, 0) + 0.2 * np.random.default_rng(1).normal(size=(15, 128))
    wrong = np.repeat((labels[:3] + 1) % 5, 5)
    found = rcal_dist.audit(np.vstack([bursts, embeddings[3:]]), np.append(wrong, labels[3:]))
    assert found.group[:15].tolist() == np.repeat([0, 5, 10], 5).tolist()
    assert found.is_issue[:15].all() and found.is_issue[15:].mean() < 0.01


def test_evidence_equals_refitting_without_the_group():
    embeddings, labels, thing = shots(30, 3, spread=0.3, dim=8, classes=3)
    fitted, y = space.fit_space(embeddings, torch.arange(90), lambda sums: sums, 0), torch.tensor(labels)
    x, targets = fitted.unit(z := torch.tensor(embeddings).float()), torch.eye(3)[y]
    fit = evidence.Fit(fitted, 90, targets.T @ x, targets.sum(0), torch.arange(90), y, torch.ones(90), None)
    mates = evidence.Mates.of(torch.tensor(thing), x, fitted)
    rows = evidence.Rows(torch.arange(90), z, x, y, torch.ones(90), fitted.measure(z)[1], mates)
    outputs, design = evidence.ridge_regression(fit)(rows), np.column_stack([x, np.ones(90)])
    for own in thing == 0, thing == 17:
        expected = (
            Ridge(space.RIDGE, fit_intercept=False).fit(design[~own], targets[~own]).predict(design[own])
        )
        np.testing.assert_allclose(outputs[own], expected, atol=1e-4)


def test_no_group_outweighs_the_median_one_of_its_label():
    groups = torch.tensor([0] * 50 + [1, 2, 3] + [4] * 3 + [5] * 3 + [6] * 6)
    labels = torch.tensor([0] * 53 + [1] * 12)
    totals = pd.Series(group_share(groups, labels)).groupby(groups.numpy()).sum()
    assert totals.tolist() == pytest.approx([1, 1, 1, 1, 3, 3, 3])


def test_images_that_are_right_or_wrong_together_count_as_one():
    random, clusters = np.random.default_rng(0), np.repeat(np.arange(300), 8)
    together, apart = random.random(300)[clusters] < 0.6, random.random(2400) < 0.6
    effects = [design_effect(right, clusters % 2, clusters, 2) for right in (together, apart)]
    np.testing.assert_allclose(effects, [[8, 8], [1, 1]], atol=0.3)


def test_a_class_of_other_classes_images_is_told_from_one_that_is_swamped():
    embeddings, labels, _ = shots(1500, 1, spread=0, classes=4)
    kept = (labels < 3) | (np.arange(1500) < 40)
    embeddings, labels = embeddings[kept], labels[kept]
    labels[40:190], labels[190:340] = 3, 4
    wrong = rcal_dist.audit(embeddings, labels).issue_score.to_numpy()
    model = LogisticRegression(C=0.01, class_weight="balanced")
    logits = cross_val_predict(
        model, embeddings, labels, method="decision_function", params={"sample_weight": 1 - wrong}
    )
    hollow = hollow_classes(labels, wrong, 0 * wrong, (-logits).argsort(1)[:, :2], 5)
    assert wrong[labels == 3].mean() > 0.9 and hollow.tolist() == [False, False, False, False, True]
