"""Blocks of rows through small trees, against walking them a few at a time."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fastml._engines.boosting.edges import dense_keys
from fastml._engines.trees.thresholds import MAX_THRESHOLDS
from fastml.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, HistGradientBoostingRegressor
from tests.support import output, table, target_for


@pytest.mark.parametrize(
    "model",
    [
        HistGradientBoostingRegressor(max_iter=10, max_leaf_nodes=256, min_samples_leaf=2),
        HistGradientBoostingClassifier(max_iter=10, categorical_features=[1, 4]),
        ExtraTreesClassifier(30, max_depth=8, random_state=0),  # Has more thresholds than a plane holds.
    ],
    ids=["most leaves", "categories", "forest"],
)
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda X: X.astype("f4"), scipy.sparse.csr_array])
@pytest.mark.parametrize("complete", [slice(0), slice(2700, 3723)], ids=["gaps", "gaps in one block"])
def test_sifting_equals_walking(model, form, complete, monkeypatch):
    monkeypatch.setattr("fastml._engines.trees.predicting._ROWS_WORTH_A_SIEVE", 0)
    X, signal = table(4000, missing=0.05)
    X[:, 4] = np.arange(4000) % 90
    model.fit(X[:3000], target_for(model, signal + X[:, 4] % 3)[:3000])
    X[3000:, 4] += 5
    X[complete] = np.nan_to_num(X[complete])
    if form is scipy.sparse.csr_array and model.is_categorical_ is not None:
        pytest.skip("Sparse input has no categories.")
    X = form(X[2700:])
    walked = np.concatenate([output(model, X[start : start + 50]) for start in range(0, 1300, 50)])
    for n_rows in (256, 511, 1025, 1300):
        assert_array_equal(output(model, X[:n_rows]), walked[:n_rows])
    assert model._predictor()._sieve
    assert_array_equal(output(model, X[:1]), walked[:1])


@given(
    seed=st.integers(0, 10**6),
    n_edges=st.sampled_from([0, 1, 7, 8, 9, 127, 128, 247, 248, MAX_THRESHOLDS]),
    n_rows=st.sampled_from([1, 15, 16, 17, 600]),
    dtype=st.sampled_from(["f4", "f8"]),
)
def test_bins_equal_searchsorted(seed, n_edges, n_rows, dtype):
    random = np.random.default_rng(seed)
    edges = np.r_[np.nan, np.sort(random.normal(size=n_edges)), np.inf]
    near = edges[1:-1].astype(dtype)
    pool = np.r_[near, np.nextafter(near, np.inf), np.nextafter(near, -np.inf), np.nan, np.inf, -np.inf, 0]
    column, keys = random.choice(pool, (1, n_rows)).astype(dtype), np.empty((1, n_rows), np.uint8)
    dense_keys(column, edges, np.array([0, len(edges)]), keys)
    assert_array_equal(keys, np.where(np.isnan(column), 0, 1 + edges[1:-1].searchsorted(column)))
