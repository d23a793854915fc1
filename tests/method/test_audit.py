import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import rcal_dist
from rcal_dist.distributed.world import alone
from rcal_dist.ingest.derive import add_noise
from rcal_dist.method.audit import labelled, space
from rcal_dist.method.audit.evidence import SATURATION, Fit, Rows, nearest_mean, ridge_regression
from rcal_dist.method.audit.noise import NoiseModel
from rcal_dist.method.audit.random_errors import RandomErrors
from rcal_dist.method.audit.transitions import PRIOR_ROWS, Transitions
from rcal_dist.stages.audit import audit
from tests.support.commands import succeeds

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


def excess_noise(classes, separation, noise):
    """Of the estimated rate over the true one, on overlapping classes with random errors."""
    random, sizes = np.random.default_rng(0), 0.02 ** np.linspace(0, 1, classes)
    truth, others = random.choice(classes, (2, 5000), p=sizes / sizes.sum())
    embeddings = separation * random.normal(size=(classes, 64))[truth] + random.normal(size=(5000, 64))
    labels = np.where(random.random(5000) < noise, others, truth)
    return float(audit(embeddings, labels, classes, alone()).score.mean()) - (labels != truth).mean()


def test_weak_features_are_not_taken_for_peoples_mistakes():
    assert abs(excess_noise(60, separation=0.3, noise=0.5)) < 0.06


def barely_apart(separation):
    random = np.random.default_rng(0)
    truth = random.integers(7, size=3000)
    causes = separation * random.normal(size=(7, 16))[truth] + random.normal(size=(3000, 16))
    return causes @ random.normal(size=(16, 32)) + 0.3 * random.normal(size=(3000, 32)), truth


@pytest.mark.parametrize("separation", [0.2, 0.3])
def test_right_labels_survive_embeddings_that_barely_tell_the_classes_apart(separation):
    embeddings, truth = barely_apart(separation)
    found = audit(embeddings, truth, 7, alone())
    assert found.informative and found.weak
    assert found.flagged.float().mean() < 0.1
    assert found.class_sizes.min() > 0.7 * np.bincount(truth).min()


def test_the_command_says_when_the_embeddings_are_weak(tmp_path):
    for name, (embeddings, labels) in {"weak": barely_apart(0.2), "good": clusters()}.items():
        np.savez(file := tmp_path / f"{name}.npz", embeddings=embeddings, labels=labels)
        said = succeeds("audit", file, "--out", tmp_path / name).output
        assert ("barely tell the classes apart" in said) == (name == "weak")


def test_the_model_of_random_errors_recovers_what_made_the_labels():
    torch.manual_seed(0)
    evidence, sizes, weights = torch.randn(2, 20_000, 4), torch.tensor([8.0, 4, 2, 1]), torch.tensor([3.0, 1])
    truth = (torch.tensordot(weights, evidence, 1) + sizes.log()).softmax(1).multinomial(1)[:, 0]
    labels = truth.where(torch.rand(len(truth)) > 0.4, truth[torch.randperm(len(truth))])
    model = NoiseModel(
        labels.bincount().float(), torch.ones(4), torch.ones(2), torch.zeros(2), torch.full([2], 9)
    )
    found = RandomErrors.fit(model, evidence, labels, torch.ones(len(labels)), sizes=True)
    assert found.rate == pytest.approx(0.4, abs=0.02)
    torch.testing.assert_close(found.weights, weights, rtol=0.1, atol=0)
    torch.testing.assert_close(found.log_counts.softmax(0), sizes / sizes.sum(), rtol=0.15, atol=0)


@pytest.mark.parametrize("sampled_rows", [5000, 1024])
def test_em_reaches_a_noise_rate_far_from_its_first_guess(monkeypatch, sampled_rows):
    monkeypatch.setattr(labelled, "CELLS", 10 * sampled_rows)
    assert abs(excess_noise(10, separation=0.4, noise=0.7)) < 0.05


def test_clean_labels_are_left_alone_at_any_scale():
    embeddings, truth = clusters()
    found = rcal_dist.audit(embeddings, truth)
    assert found.is_issue.mean() < 0.01
    np.testing.assert_allclose(
        rcal_dist.audit(1e4 * embeddings, truth).issue_score, found.issue_score, atol=1e-3
    )
    assert (rcal_dist.audit(1e4 * (embeddings + 7), truth).is_issue == found.is_issue).mean() > 0.995


@pytest.mark.xfail(
    raises=AssertionError,
    strict=True,
    reason="Junk is judged on rows of unit length, since on a ResNet's features the raw distances miss it.",
)
def test_the_scores_do_not_depend_on_the_origin():
    embeddings, truth = clusters()
    before, after = (rcal_dist.audit(embeddings + shift, truth).issue_score for shift in (0, 7))
    np.testing.assert_allclose(after, before, atol=1e-3)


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
    units, targets = fitted.unit(z), torch.eye(3)[y]
    fit = Fit(fitted, 60, targets.T @ units, targets.sum(0), torch.arange(60), y, torch.ones(60), None)
    rows = Rows(torch.arange(60), z, units, y, torch.ones(60), fitted.measure(z)[1])
    cosine, outputs = nearest_mean(fit)(rows), ridge_regression(fit)(rows)

    design = np.column_stack([units, np.ones(60)])
    for row in range(0, 60, 7):
        others = np.arange(60) != row
        expected = (
            Ridge(space.RIDGE, fit_intercept=False)
            .fit(design[others], targets[others])
            .predict(design[[row]])
        )
        np.testing.assert_allclose(outputs[row], expected[0], atol=1e-4)
        prototypes = torch.nn.functional.normalize(targets[others].T @ units[others])
        limit = SATURATION * (targets.T @ units).norm(dim=1).sum() / 60
        np.testing.assert_allclose(cosine[row], limit * (prototypes @ units[row] / limit).tanh(), atol=1e-3)


def test_the_transition_matrix_and_the_posteriors_follow_their_equations():
    random = np.random.default_rng(0)
    terms, labels, wrong = random.normal(size=(2, 900, 3)), random.integers(3, size=900), random.random(900)
    alternatives, counts = (labels + random.choice([1, 1, 2], 900)) % 3, np.array([30.0, 15, 5])

    joint = np.zeros((3, 3))
    np.add.at(joint, (labels, labels), 1 - wrong)
    np.add.at(joint, (alternatives, labels), wrong)
    rate, landing = (wrong.sum() + 0.5) / 901, (np.bincount(labels, wrong) + 1) * (1 - np.eye(3))
    transitions = joint + 3 * PRIOR_ROWS * (
        (1 - rate) * np.eye(3) + rate * landing / landing.sum(1, keepdims=True)
    )
    transitions /= transitions.sum(1, keepdims=True)

    y, doubt = torch.tensor(labels), torch.tensor(wrong).float()
    model = NoiseModel(
        torch.tensor(counts).float(), torch.ones(3), torch.tensor([2.0, 0.5]), *torch.ones(2, 2)
    )
    model.transitions = Transitions.fit(y, torch.tensor(alternatives), 1 - doubt, doubt, torch.ones(3))
    np.testing.assert_allclose(model.transitions.likelihood(torch.arange(3)).T, transitions, atol=1e-5)

    _, q, of_label = model.posterior(model.logits(torch.tensor(terms).float()), y, y < 0)
    for row, given in enumerate(labels):
        prior = counts * np.exp(2 * terms[0, row] + 0.5 * terms[1, row])
        both = prior / prior.sum() * transitions[:, given]
        np.testing.assert_allclose([*q[row], of_label[row]], [*both / both.sum(), both.sum()], atol=1e-5)


def test_the_estimated_noise_is_the_noise_that_was_drawn():
    """Lopsided, so that a transposed matrix fails. The classes overlap, so that the estimate matters."""
    transitions, random = np.array([[0.6, 0.4, 0], [0, 0.9, 0.1], [0.25, 0, 0.75]]), np.random.default_rng(0)
    embeddings, truth = clusters([6000, 4000, 2000], dim=12)
    labels = np.array([random.choice(3, p=transitions[true]) for true in truth])
    drawn = np.array([np.bincount(labels[truth == true], minlength=3) for true in range(3)])
    found, joint = audit(embeddings, labels, 3, alone()), np.zeros((3, 3))
    np.add.at(joint, (found.confused_with.numpy(), np.arange(3)[:, None]), found.confused_count.numpy())
    joint += np.diag(np.bincount(labels) - found.flips.numpy() - found.junk.numpy())
    np.testing.assert_allclose(joint, drawn, atol=0.015 * len(labels))


def overlapping_classes():
    random, truth = np.random.default_rng(0), np.arange(6000) % 6
    return 3.5 * np.eye(24)[truth] + random.normal(size=(6000, 24)), truth, random


def test_the_scores_are_probabilities():
    embeddings, truth, random = overlapping_classes()
    labels = add_noise(truth, 6, 0.3, "uniform", random)
    score, wrong = rcal_dist.audit(embeddings, labels).issue_score, labels != truth
    for low, high, tolerance in (0, 1, 0.01), (0, 0.1, 0.01), (0.1, 0.9, 0.08), (0.9, 1, 0.01):
        rows = score.between(low, high)
        assert score[rows].mean() == pytest.approx(wrong[rows].mean(), abs=tolerance)


def test_most_mistakes_are_found_although_they_fall_on_hard_rows():
    """The worst case: the labels are drawn from a softmax of the features, so a model explains them all."""
    embeddings, truth, random = overlapping_classes()
    labels = (embeddings[:, :6] + 1.3 * random.gumbel(size=(6000, 6))).argmax(1)
    flagged, wrong = rcal_dist.audit(embeddings, labels).is_issue, labels != truth
    assert flagged[wrong].mean() > 0.6 and wrong[flagged].mean() > 0.95


def test_two_labels_for_one_thing_overlap_and_wrong_labels_do_not():
    embeddings, truth = clusters([200, 200, 200, 200])
    labels = add_noise(truth, 4, 0.25, "pair", np.random.default_rng(0))
    labels[(labels == 0) & (np.arange(800) % 2 == 0)] = 4
    classes = pd.DataFrame(rcal_dist.audit(embeddings, np.array([*"abcde"])[labels]).attrs["classes"])
    assert classes.overlaps_with.dropna().to_dict() == {0: "e", 4: "a"}
