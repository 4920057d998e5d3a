"""Losses and quantiles against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml._core.jit import Kernel
from fastml._core.losses import LINEAR_LOSSES, LOSSES
from fastml._core.memory import Float64s
from fastml._core.quantiles import quantile_of, row_medians
from fastml._core.simd import LANES, load, store

FORMULAS = {
    "squared_error": lambda y, raw: (raw - y) ** 2 / 2,
    "absolute_error": lambda y, raw: abs(raw - y),
    "quantile": lambda y, raw: np.maximum(0.3 * (y - raw), 0.7 * (raw - y)),
    "huber": lambda y, raw: np.where(abs(raw - y) < 0.3, (raw - y) ** 2 / 2, 0.3 * (abs(raw - y) - 0.15)),
    "poisson": lambda y, raw: np.exp(raw) - y * raw,
    "gamma": lambda y, raw: raw + y * np.exp(-raw),
    "binomial": lambda y, raw: np.logaddexp(0, (1 - 2 * y) * raw),
    "exponential": lambda y, raw: np.exp((1 - 2 * y) * raw),
    "hinge": lambda y, raw: np.maximum(1 + (1 - 2 * y) * raw, 0),
    "perceptron": lambda y, raw: np.maximum((1 - 2 * y) * raw, 0),
    "squared_hinge": lambda y, raw: np.maximum(1 + (1 - 2 * y) * raw, 0) ** 2,
    "modified_huber": lambda y, raw: np.where((z := (2 * y - 1) * raw) < -1, -4 * z, np.maximum(1 - z, 0) ** 2),
    "epsilon_insensitive": lambda y, raw: np.maximum(abs(raw - y) - 0.3, 0),
    "squared_epsilon_insensitive": lambda y, raw: np.maximum(abs(raw - y) - 0.3, 0) ** 2,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_losses_and_their_derivatives(name, monkeypatch):
    loss, formula = (LOSSES | LINEAR_LOSSES)[name], FORMULAS[name]
    terms = loss.terms

    def evaluate(y: Float64s, raw: Float64s, results: Float64s):
        for i in range(0, len(y), LANES):
            loss, gradient, hessian = terms(load(y, i), load(raw, i), 0.3)
            store(results, i, loss)
            store(results, len(y) + i, gradient)
            store(results, 2 * len(y) + i, hessian)

    monkeypatch.setattr("fastml._core.cache.load", lambda _: None)  # The cache's key doesn't cover this file.
    y, raw, results, step = np.arange(400) % 2.0, np.linspace(-30, 30, 400) + 0.004, np.empty((3, 400)), 1e-3
    Kernel(evaluate, variant=name)(y, raw, results)
    below, at, above = (formula(y, raw + shift) for shift in (-step, 0, step))
    assert_allclose(results[0], at, rtol=1e-14, atol=1e-15)
    assert_allclose(results[1], (above - below) / (2 * step), rtol=1e-5, atol=1e-9)
    curvature = (above - 2 * at + below) / step**2 if loss.is_smooth else 1
    assert_allclose(results[2], curvature, rtol=1e-5, atol=1e-6)


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(1, 5)), min_size=1, max_size=200), st.integers(1, 15))
def test_quantiles(pairs, sixteenths):
    (values, weights), share = np.array(pairs, float).T, sixteenths / 16
    expected = np.quantile(values.repeat(weights.astype(int)), share, method="inverted_cdf")
    assert quantile_of(values, weights / 3, share, interpolates=False) == expected
    assert quantile_of(values, None, share, interpolates=True) == pytest.approx(np.quantile(values, share))


def test_row_medians():
    values, weights = np.random.default_rng(0).integers(9, size=(3000, 12)) * 1.0, np.arange(1.0, 11)
    expected = np.quantile(values[:, :10], 0.5, axis=1, weights=weights, method="inverted_cdf")
    assert_array_equal(row_medians(values, weights, 2), expected)
