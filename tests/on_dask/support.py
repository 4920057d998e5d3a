"""Awkward partitions, and comparing a model from those with one from memory."""

import dask.array as da
import numpy as np
from numpy.testing import assert_allclose
from sklearn.base import clone

from tests.support import target_for


def awkward(values):
    """Return a Dask array whose partitions are uneven, and among them empty ones and a single row."""
    ends = [0, 1, 1, len(values) // 10, len(values) // 2, len(values), len(values)]
    return da.from_array(values, chunks=(tuple(np.diff(ends, prepend=0).tolist()), *values.shape[1:]))


def sorted_rows(model, n_rows=3000, n_classes=3):
    """Return X, y and weights in the order of y, so that partitions lack classes. One partition has no weight."""
    random = np.random.default_rng(0)
    X = (random.normal(size=(n_rows, 6)) * 3).round(1) + 20
    X[:, 4:] = random.integers(4, size=(n_rows, 2))
    signal = np.sin(X[:, 0]) + 0.2 * X[:, 1] + X[:, 4] % 2 + 0.5 * random.normal(size=n_rows)
    order, weights = signal.argsort(), random.integers(1, 4, n_rows) * 0.5
    weights[0] = weights[::7] = 0
    return X[order], target_for(model, signal[order], n_classes), weights


def fit_both(model, X, y=None, weights=None, spread=awkward):
    options = {} if weights is None else {"sample_weight": weights}
    lazy = clone(model).fit(spread(X), y if y is None else spread(y), **{k: spread(v) for k, v in options.items()})
    return lazy, clone(model).fit(X, y, **options)


def assert_same_fit(found, wanted, names, tolerance=1e-9):
    assert set(vars(found)) == set(vars(wanted))
    for name in names.split():
        one, other = getattr(found, name), getattr(wanted, name)
        assert np.shape(one) == np.shape(other), name
        assert_allclose(one, other, rtol=tolerance, atol=tolerance, err_msg=name)
