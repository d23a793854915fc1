import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import rcal_dist
from rcal_dist.data.ingest.derive import add_noise
from rcal_dist.method.audit import space
from rcal_dist.method.audit.evidence import Classifiers

COUNTS = [800, 400, 200, 100, 50, 25]


def clusters(counts=COUNTS, dim=48, seed=0):
    random = np.random.default_rng(seed)
    truth = random.permutation(np.repeat(np.arange(len(counts)), counts))
    return 0.7 * random.normal(size=(len(counts), dim))[truth] + random.normal(size=(len(truth), dim)), truth


@pytest.mark.parametrize("kind", ["prior", "uniform", "pair"])
def test_finds_and_corrects_any_kind_of_noise(kind):
    embeddings, truth = clusters()
    labels = add_noise(truth, len(COUNTS), 0.25, kind, np.random.default_rng(1))
    found, wrong = rcal_dist.audit(embeddings, labels), labels != truth
    assert roc_auc_score(wrong, found.issue_score) > 0.98
    assert (found.suggested_label == truth).mean() > 0.95
    assert (found.is_issue == wrong).mean() > 0.95
    for row in found.attrs["classes"][:4]:
        own = labels == row["label"]
        assert row["noise_rate"] == pytest.approx(wrong[own].mean(), abs=0.05)
        assert row["corrected_count"] == pytest.approx(COUNTS[row["label"]], rel=0.1)
        if kind == "pair" and row["label"]:
            assert row["confused_with_1"] == row["label"] - 1


def test_clean_labels_are_left_alone_at_any_scale():
    embeddings, truth = clusters()
    found = rcal_dist.audit(embeddings, truth)
    assert found.is_issue.mean() < 0.01
    np.testing.assert_allclose(
        rcal_dist.audit(1e4 * embeddings + 7, truth).issue_score, found.issue_score, atol=1e-3
    )


def test_outliers_and_duplicates_are_told_from_wrong_labels():
    embeddings, labels = clusters()
    embeddings[:10] = 2.5 * np.random.default_rng(2).normal(size=(10, 48))
    labels[10:20] = (labels[10:20] + 1) % len(COUNTS)
    embeddings[-5:], labels[-5:] = embeddings[20:25] + 0.01, labels[20:25]
    found = rcal_dist.audit(embeddings, labels)
    assert found.issue[:10].tolist() == ["outlier"] * 10
    assert (found.issue[10:20] == "mislabelled").sum() >= 8
    assert found.duplicate_of.dropna().tolist() == list(range(20, 25))


def test_a_tight_class_is_not_taken_for_duplicates_but_many_copies_are():
    embeddings, labels = clusters()
    random, tight = np.random.default_rng(3), np.flatnonzero(labels == labels[0])[:100]
    embeddings[tight] = embeddings[0] + 0.2 * random.normal(size=(100, 48))
    copies = np.setdiff1d(np.arange(len(labels)), tight)[-20:]
    embeddings[copies] = embeddings[copies[0]] + 0.01 * random.normal(size=(20, 48))
    found = rcal_dist.audit(embeddings, labels)
    assert found.duplicate_of.dropna().index.tolist() == copies[1:].tolist()


def test_rare_classes_are_never_emptied():
    embeddings, labels = clusters([500, 300])
    labels[:7] = [2, 3, 3, 4, 4, 4, 4]
    found = rcal_dist.audit(embeddings, labels)
    assert np.isfinite(found[["issue_score", "lof", "outlier_score"]]).all(axis=None)
    assert (np.bincount(labels[~found.is_issue]) >= [3, 3, 1, 2, 3]).all()


@pytest.mark.parametrize("labels", [["a"], ["a"] * 30, ["a", "b"] * 15])
def test_identical_embeddings_flag_no_label(labels):
    found = rcal_dist.audit(np.ones((len(labels), 4)), labels)
    assert found.suggested_label.tolist() == labels
    assert np.isfinite(found.issue_score).all()


def test_evidence_equals_refitting_without_the_row():
    embeddings, labels = clusters([30, 20, 10], dim=8)
    fitted, y, z = (
        space.fit_space(embeddings, torch.arange(len(embeddings)), lambda tensor: tensor, 0),
        torch.from_numpy(labels),
        torch.from_numpy(embeddings).float(),
    )
    length, leverage = fitted.measure(z)
    x, targets = fitted.centre(z) / length[:, None], torch.eye(3)[y]
    cosine, ridge = Classifiers(fitted, targets.T @ x, targets.sum(0), 60).evidence(
        x, y, torch.ones(60), leverage
    )

    units = x @ fitted.whiten
    design = np.column_stack([units, np.ones(60)])
    for row in range(0, 60, 7):
        others = np.arange(60) != row
        expected = (
            Ridge(space.RIDGE, fit_intercept=False)
            .fit(design[others], targets[others])
            .predict(design[[row]])
        )
        np.testing.assert_allclose(ridge[row], expected[0], atol=1e-4)
        prototypes = torch.nn.functional.normalize(targets[others].T @ units[others])
        np.testing.assert_allclose(cosine[row], prototypes @ units[row], atol=1e-3)
