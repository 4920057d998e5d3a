"""Blocks of rows through small trees, against walking them a few at a time."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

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
def test_sifting_equals_walking(model, form, monkeypatch):
    monkeypatch.setattr("fastml._engines.trees.predicting._ROWS_WORTH_A_SIEVE", 0)
    X, signal = table(4000, missing=0.05)
    X[:, 4] = np.arange(4000) % 90
    model.fit(X[:3000], target_for(model, signal + X[:, 4] % 3)[:3000])
    X[3000:, 4] += 5
    if form is scipy.sparse.csr_array and model.is_categorical_ is not None:
        pytest.skip("Sparse input has no categories.")
    X = form(X[2700:])
    walked = np.concatenate([output(model, X[start : start + 50]) for start in range(0, 1300, 50)])
    for n_rows in (256, 511, 1025, 1300):
        assert_array_equal(output(model, X[:n_rows]), walked[:n_rows])
    assert model._predictor()._sieve
    assert_array_equal(output(model, X[:1]), walked[:1])
