import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.neighbors import LocalOutlierFactor

from rcal_dist.config.schema import Calibrate, Runtime
from rcal_dist.data.classes import class_members
from rcal_dist.distributed.world import join
from rcal_dist.method.lof import inliers
from rcal_dist.stages.calibrate import calibrate
from rcal_dist.stages.lof import lof_by_class


def test_classes_of_any_size_give_finite_samples_around_their_inliers(tmp_path):
    random = np.random.default_rng(0)
    labels = random.permutation(np.repeat(np.arange(5), [0, 1, 2, 5, 500]))
    embeddings = (random.normal(size=(508, 64)) + 3 * labels[:, None]).astype(np.float16)
    settings = Calibrate(gamma=0, samples_per_class=4000)
    with join(Runtime(device="cpu")) as world:
        members = class_members(labels, 5)
        scores = lof_by_class(embeddings, members, tmp_path, world)
        kept = [ids[inliers(scores[ids], 0.1)] for ids in members]
        calibrate(embeddings, kept, np.bincount(labels), list("abcde"), settings, 0, tmp_path, world)

    samples = np.load(tmp_path / "samples.npy").reshape(5, 4000, 64).astype(float)
    statistics = load_file(tmp_path / "statistics.safetensors")
    assert np.isfinite(samples).all()
    for label in 1, 2, 3:
        assert samples[label].mean(0) == pytest.approx(embeddings[labels == label].mean(0, float), abs=0.15)

    largest = embeddings[labels == 4].astype(float)
    lof = -LocalOutlierFactor(20).fit(largest).negative_outlier_factor_
    kept = largest[np.argsort(lof)[:450]]
    np.testing.assert_allclose(scores[labels == 4], lof, rtol=1e-5)
    np.testing.assert_allclose(statistics["means"][4], kept.mean(0), rtol=1e-12)
    np.testing.assert_allclose(np.cov(samples[4].T), np.cov(kept.T), atol=0.1)
