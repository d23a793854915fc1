import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from rcal_dist.distributed.world import alone
from rcal_dist.method.audit import Reviser, revise
from rcal_dist.method.audit.transitions import Transitions
from rcal_dist.stages.audit import audit

SIZES = [500, 400, 300, 30, 0]


@pytest.fixture(scope="module")
def case():
    """A long tail with 30% flips, in embeddings that do not fully tell the classes apart."""
    random = np.random.default_rng(0)
    truth = np.repeat(np.arange(5), SIZES)
    embeddings = 2.5 * np.eye(16)[truth] + random.normal(size=(len(truth), 16))
    labels = np.where(random.random(len(truth)) < 0.3, random.permutation(truth), truth)
    labels[::10] = -1
    verified = np.arange(len(truth)) % 50 == 1
    found = audit(embeddings.astype(np.float32), labels, 5, alone(), verified=verified)
    return found, torch.tensor(labels), torch.tensor(verified), torch.tensor(truth)


def revised_by(classes, case):
    """By trained features that put each image with the others of these classes."""
    found, labels, verified, _ = case
    features = 8 * np.eye(16)[classes] + np.random.default_rng(1).normal(size=(len(labels), 16))
    second = audit(features.astype(np.float32), labels.numpy(), 5, alone(), verified=verified.numpy())
    return revise(found, second, labels, verified)


def test_targets_are_bayes_rule_averaged_with_the_audit(case):
    found, labels, verified, _ = case
    reviser, logits = Reviser(found, labels, verified), torch.randn(60, 5, generator=torch.manual_seed(0))
    matrix = Transitions(*(getattr(reviser, name) for name in Transitions._fields)).likelihood(
        torch.arange(5)
    )
    for i, target in enumerate(reviser(logits, torch.arange(60))):
        p, label = (logits[i].double() + reviser.log_sizes).softmax(0), labels[i]
        junk, doubt = found.outlier_probability[i], found.score[i]
        if label < 0:
            expected = p * (1 - junk)
        elif verified[i]:
            expected = F.one_hot(label, 5)
        else:
            others = p * matrix[label] * (torch.arange(5) != label)
            teachers = max(others.sum() / (p[label] * matrix[label, label]), math.exp(-2))
            first = doubt.clamp(1e-4, 1 - 1e-4)
            odds = math.sqrt(teachers * first / (1 - first))
            flipped = odds * (1 - junk / doubt) * ~found.outlier[i]
            expected = (flipped * others / others.sum() + F.one_hot(label, 5)) / (1 + odds)
        torch.testing.assert_close(target, expected.float(), atol=1e-4, rtol=0)
        assert target[4] == 0, "a class without images"


def test_better_features_give_a_better_audit(case):
    found, labels, verified, truth = case
    revised, rows = revised_by(truth, case), (labels >= 0) & ~verified
    before, after = (roc_auc_score((labels != truth)[rows], each.score[rows]) for each in (found, revised))
    assert 1 - after < (1 - before) / 5
    assert (revised.alternative_label == truth)[labels < 0].all()
    assert not revised.mislabelled[verified | (labels < 0)].any()
    assert not revised.score[verified].any()
    assert (revised.alternative_probability <= revised.score + 1e-6)[labels >= 0].all()
    assert torch.equal(revised.outlier_probability, found.outlier_probability)


def test_features_that_have_learnt_the_labels_by_heart_cannot_clear_the_plain_errors(case):
    found, labels, *_ = case
    revised = revised_by(labels.clamp_min(0), case)
    plain = found.mislabelled & (found.score > 0.9)
    assert plain.sum() > 30
    assert (revised.score[plain] > 0.5).all()
