import numpy as np
import pytest
import scipy.sparse
import sklearn
import sklearn.linear_model
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, ShuffleSplit

from fastml import linear_model
from fastml.linear_model import ElasticNet, Lasso, LassoCV
from tests.naive import linear as naive

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def problem(shape, seed=0, density=1.0):
    random = np.random.default_rng(seed)
    X = (random.normal(1, size=shape) + random.normal(size=(shape[0], 1))) * (random.random(shape) < density)
    return X, X[:, :5] @ random.normal(size=min(shape[1], 5)) + random.normal(3, 0.5, shape[0]), random.random(shape[0])


@given(
    st.sampled_from([(2, 1), (50, 8), (12, 40), (40, 700), (900, 500)]),
    st.integers(0, 99),
    st.sampled_from([1.0, 0.5, 0.02, 0.0]),
    st.sampled_from([0.01, 0.3, 100]),
    st.tuples(*[st.booleans()] * 4),
)
def test_the_conditions_for_a_minimum_hold(shape, seed, ratio, alpha, flags):
    fit_intercept, positive, is_sparse, is_weighted = flags
    X, y, weights = problem(shape, seed, 0.2 if flags[2] else 1)
    weights = weights if is_weighted else np.ones(len(y))
    model = ElasticNet(alpha, l1_ratio=ratio, fit_intercept=fit_intercept, positive=positive, tol=1e-9, max_iter=9999)
    model.fit(scipy.sparse.csr_array(X) if is_sparse else X, y, weights if is_weighted else None)
    errors = (model.predict(X) - y) * weights / weights.sum()
    gradient = errors @ X + alpha * (1 - ratio) * model.coef_
    assert naive.violation(gradient, model.coef_, alpha * ratio, positive).max() < 1e-6
    assert abs(errors.sum()) < 1e-8 if fit_intercept else model.intercept_ == 0
    assert not positive or model.coef_.min() >= 0
    assert 0 <= model.dual_gap_ <= 1e-9 * np.average(y**2, weights=weights)
    assert_array_equal(model.sparse_coef_.toarray()[0], model.coef_)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("shape", [(500, 6), (60, 300)])
def test_units_and_origins_cost_no_digits(shape, form):
    X, y, _ = problem(shape)
    X[:, 0] *= 1e7
    far = X + np.r_[0, 1.7e9, np.zeros(shape[1] - 2)]
    model = Lasso(0.05).fit(form(far), y)
    gradient = (model.predict(far) - y) @ (X - X.mean(axis=0)) / len(y)
    assert (naive.violation(gradient, model.coef_, 0.05) / X.std(axis=0)).max() < 1e-3
    assert model.coef_[0] != 0


def test_targets_are_fitted_each_by_itself_and_warm_starts_save_rounds():
    X, y, _ = problem((40, 200))
    model = Lasso(0.02, warm_start=True, tol=1e-8).fit(X, np.c_[y, -2 * y])
    assert_allclose(model.coef_[1], Lasso(0.02, tol=1e-8).fit(X, -2 * y).coef_, atol=1e-6)
    cold = model.n_iter_
    assert max(model.fit(X, np.c_[y, -2 * y]).n_iter_) <= 2 < min(cold)
    with pytest.raises(ValueError, match="warm start"):
        model.fit(X[:, :9], y)
    with pytest.warns(ConvergenceWarning):
        assert Lasso(0.001, max_iter=1).fit(X, y).n_iter_ == 1


@pytest.mark.parametrize("shape", [(120, 9), (40, 150)])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LassoCV", {}),
        ("LassoCV", {"cv": ShuffleSplit(3, test_size=0.3, random_state=0), "positive": True}),
        ("LassoCV", {"alphas": [0.03, 1, 0.2], "fit_intercept": False, "cv": 3}),
        ("ElasticNetCV", {"l1_ratio": [0.3, 0.9]}),
    ],
)
def test_cross_validation_is_scikit_learns(shape, form, name, options):
    X, y, weights = problem(shape, density=0.5)
    options = {"alphas": 12, "eps": 0.01, "tol": 1e-11, "max_iter": 10**5} | options
    ours, theirs = (
        getattr(each, name)(**options).fit(form(X), y, weights) for each in (linear_model, sklearn.linear_model)
    )
    for attribute in ("alphas_", "mse_path_", "alpha_", "coef_", "intercept_", *["l1_ratio_"] * (name != "LassoCV")):
        assert_allclose(getattr(ours, attribute), getattr(theirs, attribute), rtol=1e-5, atol=1e-6, err_msg=attribute)


@pytest.mark.parametrize("shape", [(60, 9), (30, 200)])
@pytest.mark.parametrize("name", ["lasso_path", "enet_path"])
def test_paths_are_scikit_learns(shape, name):
    X, y, _ = problem(shape)
    options = {"alphas": 20, "eps": 0.02, "tol": 1e-11, "max_iter": 10**5}
    ours, theirs = (getattr(each, name)(X, y, **options) for each in (linear_model, sklearn.linear_model))
    assert_allclose(ours[0], theirs[0])
    assert_allclose(ours[1], theirs[1], atol=1e-6)


def test_groups_reach_the_splitter_and_bad_folds_are_refused():
    X, y, _ = problem((60, 4))
    groups = np.arange(60) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        routed = LassoCV(cv=GroupKFold(3)).fit(X, y, groups=groups)
    assert_allclose(routed.mse_path_, LassoCV(cv=list(GroupKFold(3).split(X, y, groups))).fit(X, y).mse_path_)
    with pytest.raises(IndexError):
        LassoCV(cv=[(np.arange(50), np.arange(50, 70))]).fit(X, y)
    with pytest.raises(ValueError, match="no rows of positive weight"):
        LassoCV().fit(X, y, np.arange(60) > 20)


@pytest.mark.parametrize("shared", [0, 3, 300])
def test_float32_gives_the_coefficients_of_its_values_in_float64(shared):
    X, y, weights = problem((3000, 120))
    X, y = np.float32(X + shared * X[:, :1] + 50), np.c_[y, X[:, 7] - y]
    single, double = (ElasticNet(0.002).fit(rows, y, weights) for rows in (X, X.astype(float)))
    assert_allclose(single.coef_, double.coef_, atol=2e-7 * np.abs(double.coef_).max(), rtol=0)
    assert_array_equal(single.coef_ == 0, double.coef_ == 0)
    assert_allclose(single.predict(X), double.predict(X), atol=1e-4 * (1 + shared))


@pytest.mark.parametrize("shared", [100, 300])
def test_nearly_parallel_columns_reach_the_minimum(shared):
    X, y, _ = problem((3000, 120))
    X = X + shared * X[:, :1]
    model = ElasticNet(0.002).fit(X, y)
    gradient = (model.predict(X) - y) @ X / len(y) + 0.001 * model.coef_
    assert naive.violation(gradient, model.coef_, 0.001).max() < 1e-6


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("n_rows", [1, 30])
def test_a_bad_sparse_value_is_refused_where_its_coefficient_is_zero(value, n_rows):
    X = np.random.default_rng(0).normal(size=(30, 3))
    model, X[0, 2] = Lasso(0.5).fit(X, 3 * X[:, 0]), value
    assert model.coef_[2] == 0
    with pytest.raises(ValueError, match="Input X contains"):
        model.predict(scipy.sparse.csr_array(X[:n_rows]))
