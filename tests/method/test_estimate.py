"""The estimate from a classifier trained out of fold on noisy labels. True labels only judge it."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold

from rcal_dist.method.estimate.evident_noise import evident_noise
from rcal_dist.method.estimate.imputation import Observed, Witness, examine, impute
from rcal_dist.method.estimate.interval import UNCHECKED, RandomSample, balanced_accuracy
from rcal_dist.method.estimate.paired import Side, paired_difference
from rcal_dist.method.estimate.randomness import looks_random

CLASSES, FOLDS = 6, 3
LEVEL = 0.05  # A test of coverage fails if 90% is this unlikely.
LEAST_HELD = 0.85


class Trial(NamedTuple):
    logits: torch.Tensor  # Out of fold, as if the classes were equally common.
    labels: np.ndarray
    truth: np.ndarray
    features: np.ndarray
    score: float  # Of the folds' classifiers, on 6,000 new rows with right labels.


def trial(seed, count=3000, noise=0.4, separation=2.5, look_alikes=False):
    """Logistic regression on the noisy labels of a long tail of overlapping Gaussians.

    A wrong label is any other class. With `look_alikes` it is the nearest one, and falls on the hardest rows.
    """
    random, sizes = np.random.default_rng(seed), 0.6 ** np.arange(CLASSES)
    truth, new_truth = random.choice(CLASSES, count, p=sizes / sizes.sum()), np.arange(6000) % CLASSES
    features, new = (
        separation * np.eye(16)[y] + random.normal(size=(len(y), 16)) for y in (truth, new_truth)
    )
    if look_alikes:
        others = np.where(np.eye(CLASSES)[truth], -np.inf, features[:, :CLASSES])
        margin = features[range(count), truth] - others.max(1) + random.normal(size=count)
        wrong, instead = margin < np.quantile(margin, noise), others.argmax(1)
    else:
        wrong, instead = random.random(count) < noise, (truth + random.integers(1, CLASSES, count)) % CLASSES
    labels, logits, scores = np.where(wrong, instead, truth), np.zeros((count, CLASSES), np.float32), []
    for train, held_out in StratifiedKFold(FOLDS).split(features, labels):
        model = LogisticRegression(class_weight="balanced").fit(features[train], labels[train])
        logits[held_out] = model.decision_function(features[held_out])
        scores.append(100 * model.score(new, new_truth))
    return Trial(torch.from_numpy(logits), labels, truth, features, np.mean(scores))


def assert_covers(estimates, true):
    _, low, high = np.transpose(estimates)
    held = np.count_nonzero((low <= true) & (true <= high))
    test = stats.binomtest(held, len(estimates), 0.9, alternative="less")
    assert test.pvalue > LEVEL and held >= LEAST_HELD * len(estimates), (
        f"{held} of {len(estimates)} intervals hold the score"
    )


def observed(case):
    labels, features = torch.tensor(case.labels), torch.tensor(case.features).float()
    return Observed(features, case.logits, labels, labels < 0, torch.arange(len(labels)))


def scored(case):
    rows, predicted = observed(case), case.logits.argmax(1)
    found = impute(rows, predicted, [Witness.of(examine(rows))])
    return predicted.numpy(), found.draws.numpy(), np.bincount(case.labels), found.systematic_error.numpy()


def estimate(case):
    return balanced_accuracy(*scored(case)).percent()


def test_the_interval_covers_under_random_noise():
    cases = [trial(seed, 1000, noise=[0, 0.2, 0.4][seed % 3]) for seed in range(30)]
    assert_covers([estimate(case) for case in cases], [case.score for case in cases])


def test_the_interval_covers_when_mistakes_fall_on_hard_rows():
    cases = [trial(seed, 1000, noise=0.2, look_alikes=True) for seed in range(15)]
    assert_covers([estimate(case) for case in cases], [case.score for case in cases])


@pytest.mark.parametrize(("noise", "sharpness"), [(0, 1), (0.4, 1), (0.4, 3), (0.2, 0.4)])
def test_the_estimate_sees_through_noise_and_miscalibration(noise, sharpness):
    errors = []
    for seed in range(4):
        logits, _, truth, *_ = case = trial(seed, noise=noise)
        value, low, high = estimate(case._replace(logits=sharpness * logits))
        errors.append(abs(value - 100 * balanced_accuracy_score(truth, logits.argmax(1))))
        assert high - low < 14
    assert np.mean(errors) < 2.5


def test_a_useless_model_is_not_excused_as_noise():
    case = trial(0)
    assert estimate(case._replace(logits=case.logits.flip(0)))[0] < 25


def noise_found(case):
    return evident_noise(examine(observed(case)), case.logits.argmax(1))


def test_noise_is_evident_only_where_there_is_some():
    assert noise_found(trial(0, noise=0, separation=3)) == 0
    assert noise_found(trial(0, noise=0.2, separation=3)) == pytest.approx(0.2, abs=0.03)


def test_a_models_own_habit_is_not_taken_for_noise():
    case = trial(0, noise=0, separation=3)
    confused = np.flatnonzero(case.labels == 4)[::2]
    case.logits[confused] = case.logits[confused][:, [0, 1, 2, 4, 3, 5]]
    assert noise_found(case) == 0


@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_models_confident_mistakes_are_not_taken_for_noise(noise):
    case = trial(0, noise=noise, separation=3)
    case.logits[::4] = case.logits[::4].flip(0)
    assert noise_found(case) == pytest.approx(noise, abs=0.03)


def test_right_labels_give_the_plain_score():
    logits, _, truth, *_ = trial(0, count=200)
    scores = balanced_accuracy(logits.argmax(1).numpy(), truth[:, None], np.bincount(truth))
    assert scores.value[-1] == pytest.approx(balanced_accuracy_score(truth, logits.argmax(1)))


def checked(arguments, truth, chance, seed):
    chosen = np.random.default_rng([seed, 1]).random(len(truth)) < chance
    sample = RandomSample(chosen, chance, arguments[1])
    return balanced_accuracy(*arguments, truth=np.where(chosen, truth, UNCHECKED), samples=[sample]).percent()


def test_a_random_sample_narrows_the_interval():
    logits, _, truth, *_ = case = trial(1)
    arguments = scored(case)
    scores = [balanced_accuracy(*arguments).percent()]
    scores += [checked(arguments, truth, np.full(len(truth), share), 0) for share in (0.1, 0.5, 1)]
    widths = [high - low for _, low, high in scores]
    assert widths == sorted(widths, reverse=True) and widths[-1] < 0.7 * widths[0]
    assert scores[-1][0] == pytest.approx(100 * balanced_accuracy_score(truth, logits.argmax(1)), abs=0.1)


@functools.cache
def checks_of_a_shared_bias(favours_rare_classes):
    """The true score, the estimate without a check, and the estimates from 200 random samples."""
    logits, _, truth, *_ = case = trial(2, noise=0, separation=1.8)
    labels = logits.argmax(1).numpy()  # The labellers make the model's own mistakes.
    arguments, true = scored(case._replace(labels=labels)), 100 * balanced_accuracy_score(truth, labels)
    chance = 100 / np.bincount(labels)[labels] if favours_rare_classes else np.full(len(truth), 0.2)
    estimates = [checked(arguments, truth, chance, seed) for seed in range(200)]
    return true, balanced_accuracy(*arguments).percent(), estimates


@pytest.mark.parametrize("favours_rare_classes", [False, True])
def test_a_random_sample_removes_a_bias_that_the_labels_cannot_show(favours_rare_classes):
    true, (_, unchecked_low, _), estimates = checks_of_a_shared_bias(favours_rare_classes)
    assert unchecked_low > true + 20
    assert np.mean(estimates, 0)[0] == pytest.approx(true, abs=2)


@pytest.mark.parametrize("favours_rare_classes", [False, True])
def test_the_interval_from_a_random_sample_covers(favours_rare_classes):
    true, _, estimates = checks_of_a_shared_bias(favours_rare_classes)
    assert_covers(estimates, true)


def test_checked_suspects_are_told_from_a_random_sample():
    logits, labels, *_ = trial(0)
    doubt = -logits.log_softmax(1)[range(len(labels)), labels].numpy()
    assert not looks_random(logits, doubt > np.quantile(doubt, 0.95))
    assert looks_random(logits, np.random.default_rng(1).random(len(labels)) < 0.05)


def test_the_paired_test_agrees_with_mcnemars():
    random, truth = np.random.default_rng(0), np.arange(2000) % 4
    first = np.where(random.random(2000) < 0.3, (truth + 1) % 4, truth)
    second = np.where(random.random(2000) < 0.06, (truth + (random.random(2000) < 0.15)) % 4, first)
    gained, lost = np.sum((second == truth) & (first != truth)), np.sum((second != truth) & (first == truth))
    found = paired_difference(
        *(Side(each, truth[:, None], 0, 0) for each in (first, second)), np.bincount(truth)
    )
    assert found.value == pytest.approx((gained - lost) / 2000)
    assert stats.norm.isf(found.p / 2) == pytest.approx(abs(gained - lost) / np.sqrt(gained + lost), rel=0.05)
