"""The class names as a witness, on generated features of a backbone and of an image-text model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score

from rcal_dist.config.schema import Runtime
from rcal_dist.distributed.world import alone, join
from rcal_dist.ingest.derive import add_noise
from rcal_dist.method import distillation
from rcal_dist.method.audit import Names
from rcal_dist.method.audit.class_means import Labelled, class_means
from rcal_dist.method.phrases import EXCLUDED, GENERAL, as_words
from rcal_dist.stages.audit import audit
from tests.support.commands import Ranks

RANDOM, SIZE, PACKET = np.random.default_rng(0), 8, 8
# Class 0 has 15 images. The other 85 under its label are packets, which look alike.
TRUTH = RANDOM.permutation(np.repeat(np.arange(SIZE + 1), [15, *[100] * (SIZE - 1), 85]))
LABELS = np.where(TRUTH == PACKET, 0, add_noise(TRUTH % SIZE, SIZE, 0.1, "uniform", RANDOM))
EMBEDDINGS = 0.6 * RANDOM.normal(size=(SIZE + 1, 64))[TRUTH] + RANDOM.normal(size=(len(TRUTH), 64))
WORDS = torch.eye(96)  # A direction for each class, for a packet, and for words that mean nothing.
# A packet has the class's name printed on it, so no other name fits it better.
SEEN = 6 * WORDS[TRUTH] + 2 * WORDS[0] * torch.tensor(TRUTH == PACKET)[:, None]
IMAGES = F.normalize(SEEN + torch.tensor(RANDOM.normal(size=SEEN.shape)).float()).numpy()


def audited(words=range(SIZE), labels=LABELS, exclude=(), world=None):
    owners = torch.tensor([*range(SIZE), *[EXCLUDED] * len(exclude), GENERAL])
    names = None if words is None else Names(IMAGES, 17 * WORDS[[*words, *exclude, 90]], owners)
    return audit(EMBEDDINGS, labels, SIZE, world or alone(), names=names)


def test_junk_that_is_most_of_a_class_is_found_by_its_name_alone():
    without, found = audited(None), audited()
    assert without.flagged[TRUTH == PACKET].float().mean() < 0.1
    assert found.outlier[TRUTH == PACKET].float().mean() > 0.9
    assert f1_score(LABELS != TRUTH, found.flagged) > 0.95
    assert not found.flagged[(TRUTH == 0) & (LABELS == 0)].any()
    assert found.name_understood.min() > 0.8


@pytest.mark.parametrize("words", [range(20, 28), [1, 2, 3, 4, 5, 6, 7, 0]], ids=["codes", "shuffled"])
def test_names_that_mean_nothing_or_something_else_do_no_harm(words):
    found, rest = audited(words), (TRUTH != PACKET) & (TRUTH != 0)
    assert found.name_understood.max() < 0.1
    assert (found.flagged == audited(None).flagged)[rest].float().mean() > 0.99


def test_one_unknown_name_does_not_make_its_class_junk():
    found = audited([0, 1, 2, 30, 4, 5, 6, 7])
    assert not found.flagged[(TRUTH == 3) & (LABELS == 3)].any()
    assert found.outlier[TRUTH == PACKET].float().mean() > 0.9


def test_what_is_excluded_is_junk():
    found = audited([0, 1, 2, 30, 4, 5, 6, 7], exclude=[3])
    assert found.outlier[TRUTH == 3].float().mean() > 0.9
    assert found.outlier[(TRUTH != PACKET) & (TRUTH != 3)].float().mean() < 0.02


def test_a_class_takes_the_best_of_its_descriptions():
    names = Names(IMAGES, WORDS[[0, 1, 2]], torch.tensor([0, 1, 0]))
    expected = np.stack([IMAGES[:, [0, 2]].max(1), IMAGES[:, 1]], 1)
    np.testing.assert_allclose(names.logits(torch.from_numpy(IMAGES)), expected)


@pytest.mark.parametrize("hidden", [TRUTH >= 0, (TRUTH == 3) | (LABELS == 3)], ids=["all", "one class"])
def test_a_class_without_labels_gets_suggestions(hidden):
    found, members = audited(labels=np.where(hidden, -1, LABELS)), hidden & (TRUTH != PACKET)
    assert (found.alternative_label.numpy() == TRUTH)[members].mean() > 0.97
    assert not found.weight[hidden].any() and found.flips[3] == found.junk[3] == 0


def agrees_with_one_rank():
    labels = np.where(LABELS == 3, -1, LABELS)
    with join(Runtime(device="cpu")) as world:
        found = audited(labels=labels, world=world)
    torch.testing.assert_close(found.score, audited(labels=labels).score, atol=5e-3, rtol=0)


def test_two_ranks():
    Ranks(2, agrees_with_one_rank).succeed()


def test_the_names_classifier_is_ridge_regression_on_their_logits():
    units, ids = F.normalize(torch.tensor(EMBEDDINGS).float()), torch.arange(600)
    rows = Labelled(EMBEDDINGS, torch.tensor(LABELS), torch.ones(len(LABELS)), SIZE)
    means, names = class_means(rows, ids, lambda sums: sums), Names(IMAGES, WORDS[:SIZE], torch.arange(SIZE))
    understood = torch.tensor([1.0] * (SIZE - 1) + [0])
    matrix, bias = distillation.name_classifier(EMBEDDINGS, ids, means, names, understood)

    penalty = distillation.RIDGE * float(units[ids].var(0, correction=0).sum()) * 600 / 65
    targets = IMAGES[:600, :SIZE] - IMAGES[:600, :SIZE].mean(1, keepdims=True)
    expected = Ridge(penalty).fit(units[ids], targets).coef_
    np.testing.assert_allclose(F.normalize(matrix)[:-1], F.normalize(torch.tensor(expected))[:-1], atol=1e-3)
    assert not matrix[-1].any() and bias[-1] == 0
    unseen = (np.arange(len(TRUTH)) >= 600) & (TRUTH < SIZE - 1)
    assert ((units @ matrix.T + bias).argmax(1).numpy() == TRUTH)[unseen].mean() > 0.9


def test_a_folders_name_is_read_as_words():
    assert [as_words(name) for name in ("pickup_truck", "PickupTruck", "t-shirt", "BMW")] == [
        *("pickup truck", "Pickup Truck", "t-shirt", "BMW")
    ]
