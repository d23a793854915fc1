import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import LocalOutlierFactor

from rcal_dist import lof_scores
from rcal_dist.method import ivf_search, neighbors
from rcal_dist.method.lof import inliers


def reference(vectors, k=20):
    return -LocalOutlierFactor(k).fit(vectors).negative_outlier_factor_


@given(st.integers(3, 300), st.integers(2, 40), st.integers(1, 30), st.sampled_from([0, 1e4]))
def test_exact_scores_equal_scikit_learns(count, dim, k, offset):
    vectors = np.random.default_rng([count, dim]).normal(size=(count, dim))
    expected = reference(vectors, min(k, count - 1))
    np.testing.assert_allclose(lof_scores(vectors + offset, k, exact=True), expected, rtol=1e-6)


def test_approximate_scores_find_the_same_outliers():
    random = np.random.default_rng(0)
    vectors = 3 * random.normal(size=(30, 32))[random.integers(30, size=20000)] + random.normal(
        size=(20000, 32)
    )
    found, expected = (
        set(np.argsort(scores)[-2000:]) for scores in (lof_scores(vectors), reference(vectors))
    )
    assert len(found & expected) >= 0.95 * 2000


def test_strays_do_not_widen_the_search_and_are_still_found(monkeypatch):
    random = np.random.default_rng(0)
    clusters = 3 * random.normal(size=(30, 32))[random.integers(30, size=9000)]
    vectors = np.concatenate([3 * random.normal(size=(1000, 32)), clusters]) + random.normal(size=(10000, 32))

    def widest_search():
        points = torch.from_numpy(vectors).float()
        return max(len(searched) for _, searched in ivf_search._neighborhoods(points, 29))

    assert widest_search() > 8000
    monkeypatch.setattr(ivf_search, "MOST_SEARCHED_ELEMENTS", 4000 * 32)
    assert widest_search() < 5000
    found, expected = (set(np.argsort(s)[-1000:]) for s in (lof_scores(vectors), reference(vectors)))
    assert len(found & expected) >= 950


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_fewer_points_than_neighbors(count):
    scores = lof_scores(np.random.default_rng(0).normal(size=(count, 64)), neighbors=20)
    assert scores.shape == (count,)
    assert np.isfinite(scores).all()
    assert len(inliers(scores, 0.99)) >= min(count, 1)


def test_missing_candidates_are_never_neighbors():
    vectors = np.arange(4.0)[:, None]
    distances, ids = neighbors._measure(
        vectors, np.array([[0, 1, -1], [1, 0, -1], [-1, 2, 1], [3, -1, 0]]), 1
    )
    assert ids[:, 0].tolist() == [1, 0, 1, 0]
    assert distances[:, 0].tolist() == [1, 1, 1, 3]


def test_identical_rows_are_not_their_own_neighbors():
    distances, ids = neighbors.nearest_neighbors(np.full((30, 8), 0.1, np.float32), 20, exact=True)
    assert (ids != np.arange(30)[:, None]).all()
    assert (ids >= 0).all()
    assert (distances == 0).all()
    assert lof_scores(np.ones((30, 8))).tolist() == [1] * 30


def test_copies_do_not_make_outliers_of_their_neighbors():
    random = np.random.default_rng(0)
    blob, far = random.normal(size=(300, 8)), 15 * random.normal(size=(5, 8))
    central = blob[np.linalg.norm(blob, axis=1).argmin()]
    scores = lof_scores(np.concatenate([far, blob, np.tile(central, (50, 1))]))
    assert set(np.argsort(scores)[-5:]) == set(range(5))
    np.testing.assert_allclose(scores[:305], reference(np.concatenate([far, blob])), rtol=1e-6)


def test_a_nan_row_and_too_many_gpu_neighbors_are_named():
    vectors = np.random.default_rng(0).normal(size=(3000, 2))
    with pytest.raises(ValueError, match=r"2,048 neighbors on a GPU.*not 2,500"):
        neighbors.nearest_neighbors(vectors, 2500, exact=True, gpu=0)
    vectors[7, 1] = np.nan
    with pytest.raises(ValueError, match="Row 7"):
        lof_scores(vectors)
