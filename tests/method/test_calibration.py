import numpy as np
import pytest
import torch

from rcal_dist.method import calibration
from rcal_dist.method.moments import Moments


def transcription(features, q, gamma, alpha):
    """The paper's formulas, a loop for each sum."""
    n = [len(rows) for rows in features]
    mu, sigma = [rows.mean(0) for rows in features], [np.cov(rows.T) for rows in features]
    heads = []
    for k in sorted(range(len(n)), key=lambda k: -n[k]):
        if sum(n[c] for c in heads) < sum(n) / 2:
            heads.append(k)
    for k in range(len(n)):
        if k in heads:
            yield mu[k], sigma[k]
            continue
        C = sorted(heads, key=lambda c: np.sum((mu[c] - mu[k]) ** 2))[:q]
        total = sum(n[j] * np.sum((mu[j] - mu[k]) ** 2) for j in C)
        omega = {c: n[c] * np.sum((mu[c] - mu[k]) ** 2) / total for c in C}
        yield (
            gamma * sum(omega[c] * mu[c] for c in C) + (1 - gamma) * mu[k],
            gamma * sum(omega[c] * sigma[c] for c in C)
            + (1 - gamma) * sigma[k]
            + alpha * np.ones_like(sigma[k]),
        )


@pytest.mark.parametrize("counts", [[500, 300, 180, 100, 60, 40, 5], [30, 50, 48, 46, 44, 42, 40, 38, 36, 3]])
def test_calibrated_gaussians_and_their_samples_follow_the_formulas(counts):
    random = np.random.default_rng(0)
    features = [
        random.normal(size=(n, 4)) @ random.normal(size=(4, 4)) / 2 + random.normal(size=4) for n in counts
    ]
    moments = [Moments.of(torch.from_numpy(rows)) for rows in features]
    means = torch.stack([each.mean for each in moments])
    blends = calibration.calibrate(means.numpy(), np.array(counts), 3, 0.3, 0.2, "distance")

    for k, (mean, covariance) in enumerate(transcription(features, 3, 0.3, 0.2)):
        weights = blends[k].weights.items()
        np.testing.assert_allclose(sum(w * means[c] for c, w in weights), mean, atol=1e-12)
        np.testing.assert_allclose(
            sum(w * moments[c].covariance for c, w in weights) + blends[k].alpha, covariance
        )
        generator = torch.Generator().manual_seed(k)
        draws = calibration.sample(
            blends[k], means, lambda c: moments[c].factor(), 200_000, generator
        ).numpy()
        np.testing.assert_allclose(draws.mean(0), mean, atol=0.02)
        np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.04)


@pytest.mark.parametrize(("by", "nearer"), [("distance", 0.2), ("inverse_distance", 0.8), ("uniform", 0.5)])
def test_weightings(by, nearer):
    blends = calibration.calibrate(np.array([[1.0], [2], [0], [9]]), np.array([10, 10, 9, 9]), 3, 1, 0, by)
    assert blends[2].weights == pytest.approx({2: 0, 0: nearer, 1: 1 - nearer})


def test_sampled_features_balance_the_classes():
    counts = np.array([100, 10, 0, 1])
    assert counts + calibration.top_up(counts) == pytest.approx([110, 110, 0, 110])
