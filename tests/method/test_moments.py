import functools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rcal_dist.method.moments import Moments, factor_of_few


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6))
def test_merged_chunks_of_large_values_equal_numpy(sizes):
    rows = (1e4 + np.random.default_rng(sizes).normal(size=(sum(sizes), 6))).astype(np.float32)
    merged = functools.reduce(Moments.merge, map(Moments.of, torch.from_numpy(rows).split(sizes)))
    np.testing.assert_allclose(merged.mean, rows.mean(0, dtype=np.float64), rtol=1e-14)
    np.testing.assert_allclose(merged.covariance, np.cov(rows.T, dtype=np.float64), atol=1e-10)


@given(st.integers(2, 100))
def test_factor_has_the_covariances_rank_and_product(count):
    rows = np.random.default_rng(count).normal(size=(count, 32))
    factor = Moments.of(torch.from_numpy(rows)).factor()
    assert len(factor) <= min(count + 1, 32)
    np.testing.assert_allclose(factor.T @ factor, np.cov(rows.T), atol=1e-10)
    mean, factor = factor_of_few(torch.from_numpy(rows))
    np.testing.assert_allclose(mean, rows.mean(0), atol=1e-14)
    np.testing.assert_allclose(factor.T @ factor, np.cov(rows.T), atol=1e-10)
