"""Images of no class, verified labels, and embeddings too weak to judge by."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score

import rcal_dist
from rcal_dist.distributed.world import alone
from rcal_dist.ingest.derive import add_noise
from rcal_dist.method.audit.chance import beats_chance
from rcal_dist.method.audit.class_means import ClassMeans, Own
from rcal_dist.stages.audit import audit
from tests.method.test_audit import clusters

COUNTS = [800, 400, 200, 100, 50, 25, 12, 8]
JUNK = -1


def scrape(share, flips=0.15, landing=None):
    """Junk is drawn from 60 other classes."""
    random, each = np.random.default_rng(1), round(sum(COUNTS) * share / (1 - share) / 60)
    embeddings, truth = clusters(COUNTS + [each] * 60, dim=128)
    truth[truth >= len(COUNTS)] = JUNK
    labels, junk = truth.copy(), truth == JUNK
    labels[~junk] = add_noise(truth[~junk], len(COUNTS), flips, "prior", random)
    labels[junk] = random.choice(landing or labels[~junk], junk.sum())
    return embeddings, labels, truth


@pytest.mark.parametrize("share", [0, 0.04, 0.3])
def test_junk_and_flips_are_told_apart_at_any_share(share):
    embeddings, labels, truth = scrape(share)
    found, junk = rcal_dist.audit(embeddings, labels), truth == JUNK
    assert found.outlier_probability.mean() == pytest.approx(junk.mean(), abs=0.015)
    assert (found.outlier_probability <= found.issue_score + 1e-6).all()
    assert average_precision_score(labels != truth, found.issue_score) > 0.98
    assert f1_score(labels != truth, found.is_issue) > 0.95
    assert ((found.issue == "outlier") == junk).mean() > 0.98
    assert (found.suggested_label == labels)[found.issue == "outlier"].all()
    assert found.is_issue[(truth >= 5) & (labels == truth)].mean() < 0.08, "rare is not junk"
    for row in found.attrs["classes"][:4]:
        assert row["corrected_count"] == pytest.approx(COUNTS[row["label"]], rel=0.1)


def test_hard_rows_among_many_overlapping_classes_are_not_junk():
    random, truth = np.random.default_rng(0), np.repeat(np.arange(100), 60)
    embeddings = 0.22 * random.normal(size=(100, 256))[truth] + random.normal(size=(len(truth), 256))
    labels = add_noise(truth, 100, 0.2, "prior", random)
    found = rcal_dist.audit(embeddings, labels)
    assert (found.issue == "outlier").mean() < 0.04
    assert found.is_issue[labels == truth].mean() < 0.06


def test_many_classes_that_a_few_directions_of_noise_hide_are_not_junk():
    """As in the features of a short MoCo run, where brightness and colour outweigh the class."""
    random, truth = np.random.default_rng(0), np.repeat(np.arange(200), 20)
    classes, scales = random.normal(size=(200, 64)), np.r_[[6] * 4, [0.6] * 60]
    spread = scales * random.lognormal(0, 0.3, (200, 1))
    embeddings = (
        3
        + (classes * np.r_[[4] * 4, [0.6] * 60])[truth]
        + spread[truth] * random.normal(size=(len(truth), 64)) / 2
    )
    labels = add_noise(truth, 200, 0.2, "prior", random)
    assert rcal_dist.audit(embeddings, labels).is_issue[labels == truth].mean() < 0.1


def test_a_loose_class_among_tight_ones_is_not_junk():
    random, truth = np.random.default_rng(0), np.repeat(np.arange(200), 30)
    spread = 0.6 * random.lognormal(0, 0.3, (200, 1))
    embeddings = random.normal(size=(200, 32))[truth] + spread[truth] * random.normal(size=(len(truth), 32))
    labels = add_noise(truth, 200, 0.2, "prior", random)
    found = rcal_dist.audit(embeddings, labels)
    assert found.is_issue[labels == truth].mean() < 0.004
    assert max(row["noise_rate"] for row in found.attrs["classes"]) < 0.5


def test_each_label_has_its_own_share_of_junk():
    embeddings, labels, truth = scrape(0.1, landing=[1, 2])
    for row in rcal_dist.audit(embeddings, labels).attrs["classes"][:5]:
        assert row["outlier_rate"] == pytest.approx((truth[labels == row["label"]] == JUNK).mean(), abs=0.04)


@pytest.mark.parametrize(("value", "count"), [(0.0, 5), (1.0, 100)], ids=["zeros", "placeholders"])
def test_one_odd_group_changes_little_for_the_others(value, count, capsys):
    embeddings, labels, _ = scrape(0.04)
    before = rcal_dist.audit(embeddings, labels)
    odd = np.full((count, embeddings.shape[1]), value)
    after = rcal_dist.audit(np.r_[embeddings, odd], np.r_[labels, labels[:count]])
    assert (after.issue[len(labels) :] == "outlier").all()
    assert (after.is_issue[: len(labels)] == before.is_issue).mean() > 0.995
    assert (f"count as outliers: {len(labels)}, " in capsys.readouterr().err) == (value == 0)


def test_a_valid_minority_stays():
    embeddings, truth = clusters([80, 16, 96, 96, 96], dim=128)
    embeddings[truth == 1] += embeddings[truth == 0].mean(0) / 2
    assert not rcal_dist.audit(embeddings, truth.clip(1)).is_issue[truth == 1].any()


def test_junk_has_no_weight():
    embeddings, labels, truth = scrape(0.3)
    found = audit(embeddings, labels, len(COUNTS), alone())
    assert not found.weight[found.outlier].any() and not (found.outlier & found.mislabelled).any()
    assert found.weight[truth == JUNK].mean() < 0.03 < 0.95 < found.weight[truth == labels].mean()


def test_a_mean_of_few_rows_gives_the_cosine_that_many_would():
    torch.manual_seed(0)
    units = torch.nn.functional.normalize(0.5 + torch.randn(4000, 256))

    def mean_fit(size):
        labels, ones = torch.arange(4000) // size, torch.ones(4000)
        sizes = labels.bincount().float()
        return (
            ClassMeans(units.view(-1, size, 256).sum(1), sizes, sizes)
            .fit(units, labels, Own(labels, ones, ones))
            .mean()
        )

    expected = torch.cosine_similarity(units, torch.ones(1, 256)).mean()
    torch.testing.assert_close([mean_fit(4), mean_fit(1000)], [expected, expected], atol=0.01, rtol=0)


def test_verified_rows_are_never_flagged_and_settle_what_a_label_means():
    """Classes 1 and 2 have mostly swapped their labels, which no audit could know unaided."""
    embeddings, truth = clusters([300, 300, 300], dim=128)
    verified = np.arange(900) < 120
    labels = np.where((np.arange(900) >= 250) & (truth > 0), 3 - truth, truth)
    assert (rcal_dist.audit(embeddings, labels).suggested_label == truth).mean() < 0.5
    assert (rcal_dist.audit(embeddings, labels, verified).suggested_label == truth).mean() > 0.95

    labels[0] = (truth[0] + 1) % 3
    found = audit(embeddings, labels, 3, alone(), verified=verified)
    assert not found.score[verified].any() and (found.weight[verified] == 1).all()


def test_verified_rows_that_fit_their_label_change_little_for_the_others():
    embeddings, truth = clusters([1500, 500, 60], dim=64)
    labels = add_noise(truth, 3, 0.3, "prior", np.random.default_rng(0))
    verified = (np.arange(len(truth)) % 10 == 0) & (labels == truth)
    before, after = (
        rcal_dist.audit(embeddings, labels, each).issue_score[~verified] for each in (None, verified)
    )
    assert (before - after).abs().mean() < 0.02


@pytest.mark.parametrize(("classes", "each", "dim"), [(2, 300, 4), (3, 30, 64), (10, 100, 64), (500, 6, 64)])
def test_shuffled_labels_are_chance_and_heavy_noise_is_not(classes, each, dim):
    for seed in range(10):
        embeddings, truth = clusters([each] * classes, dim, seed)
        x, random = torch.tensor(embeddings).float(), np.random.default_rng(seed)
        noisy = add_noise(truth, classes, 0.5 if classes > 3 else 0.25, "uniform", random)
        assert not beats_chance(x, torch.tensor(random.permutation(truth)), seed)
        assert beats_chance(x + 3 * torch.eye(dim)[truth % dim], torch.tensor(noisy), seed)


def test_weak_embeddings_flag_nothing_and_say_so(capsys):
    embeddings, labels = clusters()
    assert not rcal_dist.audit(embeddings, np.random.default_rng(0).permutation(labels)).is_issue.any()
    assert "do not predict the labels" in capsys.readouterr().err
