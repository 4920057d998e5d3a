"""Logistic and Huber regression."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import huber
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning

from fastml._engines.linear import newton, objectives
from fastml.linear_model import HuberRegressor, LogisticRegression
from tests.naive import linear as naive

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def problem(shape, n_classes, seed=0, density=1.0):
    random = np.random.default_rng(seed)
    X = (random.normal(1, size=shape) + random.normal(size=(shape[0], 1))) * (random.random(shape) < density)
    scores = (X - X.mean(axis=0))[:, :6] @ random.normal(size=(min(shape[1], 6), n_classes))
    y = (scores + random.gumbel(size=scores.shape)).argmax(axis=1)
    y[:n_classes] = range(n_classes)
    return X, y, random.random(shape[0]) + 0.1


def objective(model, X, y, l1=0.0, l2=1.0):
    losses = -model.predict_log_proba(X)[np.arange(len(y)), model.classes_.searchsorted(y)]
    return losses.sum() + l1 * abs(model.coef_).sum() + l2 * (model.coef_**2).sum() / 2


@given(
    st.sampled_from([(6, 1), (80, 7), (15, 40), (40, 400)]),
    st.integers(2, 4),
    st.integers(0, 99),
    st.sampled_from([0.0, 0.5, 1.0]),
    st.sampled_from([0.1, 2.0]),
    st.tuples(*[st.booleans()] * 2),
)
def test_the_conditions_for_a_minimum_hold(shape, n_classes, seed, ratio, alpha, flags):
    (fit_intercept, is_sparse), (X, y, weights) = flags, problem(shape, n_classes, seed, 0.3 if flags[1] else 1)
    model = LogisticRegression(alpha=alpha, l1_ratio=ratio, fit_intercept=fit_intercept, tol=1e-9)
    model.fit(scipy.sparse.csr_array(X) if is_sparse else X, y, weights)
    by_coef, by_intercept = naive.logistic_gradient(model, X, y, weights, alpha * (1 - ratio))
    assert naive.violation(by_coef, model.coef_, alpha * ratio).max() < 1e-5
    assert abs(by_intercept).max() < 1e-5
    assert n_classes == 2 or abs(model.intercept_.sum()) < 1e-9


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine, load_digits])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("ratio", [0, 1])
def test_defaults_reach_the_minimum_on_unscaled_columns(load, form, ratio):
    X, y = (part[:600] for part in load(return_X_y=True))
    X = np.c_[X, 1.7e9 + 1e6 * np.sin(np.arange(len(X)))]
    model = LogisticRegression(l1_ratio=ratio).fit(form(X), y)
    reached = objective(model, X, y, ratio, 1 - ratio)
    polished = model.set_params(tol=1e-7, warm_start=True, max_iter=1000).fit(X, y)
    assert reached == pytest.approx(objective(polished, X, y, ratio, 1 - ratio), rel=1e-5)
    gradient = naive.logistic_gradient(polished, X, y, np.ones(len(y)), 1 - ratio)[0]
    assert naive.violation(gradient, polished.coef_, ratio)[:, :-1].max() < 1e-2


@pytest.mark.parametrize("units", [1.0, 1e-30, 1e25, np.r_[1e2, np.ones(899)], np.r_[1e5, 1e3, np.ones(898)]])
def test_defaults_reach_the_minimum_on_a_wide_table_whose_products_may_be_float32(units, monkeypatch):
    monkeypatch.setattr(newton, "cholesky", spy := mock.Mock(wraps=newton.cholesky))
    X, y, _ = problem((150, 900), 2)
    X, alpha = X * units, np.min(units) ** 2
    found, exact = (LogisticRegression(alpha=alpha, tol=tol).fit(X, y) for tol in (1e-4, 1e-9))
    assert objective(found, X, y, 0, alpha) == pytest.approx(objective(exact, X, y, 0, alpha), rel=1e-6)
    assert_allclose(found.predict_proba(X), exact.predict_proba(X), atol=1e-4)
    if np.all(units == 1):  # One factor for each fit, the first of float32's errors.
        assert [call.args[3] > 1e-8 for call in spy.call_args_list] == [True, False]


@pytest.mark.parametrize(("n_classes", "ratio"), [(2, 0), (2, 1), (3, 0), (3, 0.5)])
def test_sampled_curvatures_still_find_rare_columns_and_heavy_rows(n_classes, ratio):
    X, y, weights = problem((70_000, 16), n_classes)
    X[:, -1], X[:, -2], weights[::5000] = 0, 0, 300
    X[np.flatnonzero(y == 1)[1:40:3], -1] = 50
    model = LogisticRegression(l1_ratio=ratio, tol=1e-7).fit(X, y, weights)
    gradient = naive.logistic_gradient(model, X, y, weights, 1 - ratio)[0]
    assert naive.violation(gradient, model.coef_, ratio).max() < 0.02
    assert_allclose(LogisticRegression(l1_ratio=ratio).fit(X, y, weights).coef_[:, :-1], model.coef_[:, :-1], atol=1e-3)


def test_every_spelling_of_the_penalty():
    X, y, _ = problem((90, 5), 2)
    for spelt, plain in (
        ({"C": 0.25}, {"alpha": 4}),
        ({"penalty": "l1", "solver": "liblinear"}, {"l1_ratio": 1}),
        ({"penalty": "l2", "l1_ratio": 0.3}, {}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3}, {"l1_ratio": 0.3}),
        ({"penalty": None}, {"alpha": 0}),
        ({"C": np.inf}, {"alpha": 0}),
        ({"class_weight": "balanced"}, {"class_weight": dict(enumerate(45 / np.bincount(y)))}),
    ):
        assert_allclose(*(LogisticRegression(**each).fit(X, y).coef_ for each in (spelt, plain)), rtol=1e-12)
    weighted = LogisticRegression(class_weight={1: 3}).fit(X, y)
    assert_array_equal(weighted.coef_, LogisticRegression().fit(X, y, 1 + 2 * y).coef_)
    with pytest.raises(ValueError, match="not both"):
        LogisticRegression(C=2, alpha=2).fit(X, y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_without_a_penalty_collinear_columns_get_the_least_norm(n_classes):
    X, y, _ = problem((400, 3), n_classes)
    plain, doubled = (LogisticRegression(alpha=0, tol=1e-8).fit(each, y) for each in (X, np.c_[X, 2 * X[:, 0] + 5]))
    assert_allclose(doubled.coef_[:, [0, 3]], plain.coef_[:, :1] * [0.2, 0.4], rtol=1e-6)
    assert_allclose(doubled.predict_proba(np.c_[X, 2 * X[:, 0] + 5]), plain.predict_proba(X), atol=1e-7)


def test_separable_classes_stop_and_limits_warn():
    X, y = np.arange(20.0)[:, None], np.array(["a", "b"]).repeat(10)
    model = LogisticRegression(penalty=None).fit(X, y)
    assert_array_equal(model.sparsify().predict(X), y)
    assert np.isfinite(model.densify().predict_log_proba(1000 * X)).all()
    with pytest.warns(ConvergenceWarning):
        assert LogisticRegression(max_iter=1).fit(X, y).n_iter_.tolist() == [1]


def test_float32_far_from_the_origin():
    X, y, _ = problem((2000, 3), 2)
    far = (X + 1e6).astype("f4")
    found, exact = (LogisticRegression().fit(each, y).predict_proba(each) for each in (far, far.astype(float) - 1e6))
    assert found.dtype == np.float32
    assert_allclose(found, exact, atol=1e-5)


def huber_objective(model, X, y, weights):
    losses = model.scale_ + 2 * huber(model.epsilon * model.scale_, model.predict(X) - y) / model.scale_
    return weights @ losses + model.alpha * model.coef_ @ model.coef_


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("options", [{}, {"epsilon": 2, "alpha": 30}, {"fit_intercept": False}, {"epsilon": 1.05}])
def test_huber_is_at_least_as_good_as_scikit_learns(form, options):
    X, _, weights = problem((400, 6), 2, density=0.6)
    y = X @ np.arange(6) + 4 + np.random.default_rng(0).standard_t(1.5, 400)
    ours, theirs = (
        each(max_iter=1000, **options).fit(form(X), y, weights)
        for each in (HuberRegressor, sklearn.linear_model.HuberRegressor)
    )
    assert huber_objective(ours, X, y, weights) <= huber_objective(theirs, X, y, weights) * (1 + 1e-9)
    assert_allclose(
        np.r_[ours.coef_, ours.intercept_, ours.scale_],
        np.r_[theirs.coef_, theirs.intercept_, theirs.scale_],
        atol=2e-3,
    )
    assert_array_equal(ours.outliers_, abs(ours.predict(X) - y) > ours.epsilon * ours.scale_)
    assert ours.set_params(warm_start=True).fit(form(X), y, weights).n_iter_ == 1


@pytest.mark.parametrize("n_rows", [300, 30_000])
@pytest.mark.parametrize("noise", [1, 1e-4, 0])
def test_huber_ignores_gross_outliers_in_any_units(n_rows, noise):
    random, units = np.random.default_rng(0), np.array([1e7, 1, 1e-2])
    Z = random.normal(size=(n_rows, 3))
    y = Z @ [1, 2, 3] + 1e4 + noise * random.normal(size=n_rows) + 1e9 * (np.arange(n_rows) % 20 == 0)
    model = HuberRegressor(alpha=0).fit(Z * units + [1.7e9, 0, 0], y)
    assert_allclose(model.coef_ * units, [1, 2, 3], atol=0.2 * noise + 1e-5)
    assert model.outliers_[::20].all()


@pytest.mark.parametrize("seed", [3, 19])
def test_the_last_step_does_not_spoil_a_separable_fit(seed):
    random = np.random.default_rng(seed)
    X, y = random.normal(size=(600, 250)), random.integers(5, size=600)
    assert LogisticRegression(penalty=None).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_least_norm_keeps_the_scores_of_a_wide_table_in_mixed_units(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(40, 150))
    X, y = X * 10 ** random.uniform(-3, 4, 150), X[:, :2].argmax(axis=1)
    assert LogisticRegression(penalty=None).fit(X, y).score(X, y) == 1


def test_a_harmful_warm_start_is_dropped():
    X, y = load_breast_cancer(return_X_y=True)
    warm = LogisticRegression(l1_ratio=1, C=100, warm_start=True).fit(X / X.std(axis=0), y).fit(X, y)
    assert_allclose(warm.coef_, LogisticRegression(l1_ratio=1, C=100).fit(X, y).coef_)


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_hubers_scale_waits_for_rare_columns(noise):
    random, n_rows = np.random.default_rng(1), 12_000
    X = random.normal(size=(n_rows, 8))
    X[:, :4] *= random.random((n_rows, 4)) < 5 / n_rows
    coef = random.normal(size=8) / X.std(axis=0)
    y = X @ coef + 100 * (random.random(n_rows) < 0.1) + noise * random.normal(size=n_rows)
    model = HuberRegressor().fit(X, y)
    assert_allclose(model.coef_[2], coef[2], rtol=1e-4)
    assert noise / 2 < model.scale_ < noise + 1e-7


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("ratio", [0, 0.5, 1])
@pytest.mark.parametrize("offset", [1e3, 1e6])
def test_far_columns_without_an_intercept_reach_the_minimum(n_classes, ratio, offset):
    X, y, _ = problem((300, 12), n_classes)
    X[:, :8] += offset * np.arange(1, 9)
    model = LogisticRegression(l1_ratio=ratio, fit_intercept=False).fit(X, y)
    # The farthest column can stand in for an intercept at almost no cost, so the others' model is a bound.
    bound = LogisticRegression(l1_ratio=ratio).fit(np.delete(X, 7, axis=1), y)
    bound.coef_, bound.intercept_ = np.insert(bound.coef_, 7, bound.intercept_ / X[:, 7].mean(), axis=1), 0.0
    bound.n_features_in_ = 12
    reached = objective(model, X, y, ratio, 1 - ratio)
    assert reached < objective(bound, X, y, ratio, 1 - ratio)
    polished = model.set_params(tol=1e-6, warm_start=True).fit(X, y)
    assert reached == pytest.approx(objective(polished, X, y, ratio, 1 - ratio), rel=1e-6)
    gradient = naive.logistic_gradient(polished, X, y, np.ones(len(y)), 1 - ratio)[0]
    assert naive.violation(gradient, polished.coef_, ratio)[:, 8:].max() < 1e-2


def test_far_columns_of_a_wide_sparse_table():
    X, y, _ = problem((100, 900), 3)
    X[:, :8] += 1e6 * np.arange(1, 9)
    dense, sparse = (
        objective(LogisticRegression(l1_ratio=0.5, fit_intercept=False).fit(each, y), X, y, 0.5, 0.5)
        for each in (X, scipy.sparse.csr_array(X))
    )
    assert sparse == pytest.approx(dense, rel=1e-6)


@pytest.mark.parametrize("trouble", ["none", "rare classes", "a class without weight", "far columns"])
def test_many_classes_of_a_wide_table_share_their_first_hessians(trouble, monkeypatch):
    monkeypatch.setattr(objectives, "moments_of", spy := mock.Mock(wraps=objectives.moments_of))
    X, y, weights = problem((2500, 240), 12)
    if trouble == "rare classes":
        y[12:] %= 6
    weights[y == 3] *= trouble != "a class without weight"
    X += 300 * (trouble == "far columns")
    model = LogisticRegression(fit_intercept=trouble != "far columns").fit(X, y, weights)
    assert spy.call_count <= 11 * (model.n_iter_[0] - 1)

    def value():
        losses = -model.predict_log_proba(X)[np.arange(len(y)), y]
        return weights[weights > 0] @ losses[weights > 0] + (model.coef_**2).sum() / 2

    reached = value()
    model.set_params(tol=1e-8, warm_start=True).fit(X, y, weights)
    assert reached == pytest.approx(value(), rel=2e-5)
    assert abs(naive.logistic_gradient(model, X, y, weights, 1.0)[0]).max() < 1e-2
