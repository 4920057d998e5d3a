import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from fastml.linear_model import LinearRegression, Ridge, RidgeCV
from tests.naive import linear as naive

shapes = st.sampled_from([(1, 1), (2, 5), (9, 9), (10, 9), (30, 4), (200, 17), (20, 70)])


@given(
    shapes,
    st.integers(0, 999),
    st.sampled_from([0, 1e-3, 5]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_any_shape_rank_and_weights(shape, seed, alpha, fit_intercept, is_weighted, is_degenerate, is_sparse):
    random = np.random.default_rng(seed)
    X, y = random.normal(1, size=shape), random.normal(size=(shape[0], 2))
    weights = np.r_[1, random.integers(3, size=shape[0] - 1)] * 0.7 if is_weighted else None
    if is_degenerate:
        X[-1], X[:, -1] = X[0], 3.3
        X[:, 0] = 2 * X[:, shape[1] // 2]
    model = Ridge(alpha, fit_intercept=fit_intercept) if alpha else LinearRegression(fit_intercept=fit_intercept)
    model.fit(scipy.sparse.csr_array(X) if is_sparse else X, y, weights)
    coef, intercept = naive.ridge(X, y, alpha, weights, fit_intercept)
    assert_allclose(model.coef_, coef, rtol=1e-8, atol=1e-9)
    assert_allclose(model.intercept_, intercept, rtol=1e-8, atol=1e-9)
    if not alpha:
        values = np.linalg.svd(naive.centred(X, y, weights, fit_intercept)[0], compute_uv=False)
        assert model.rank_ == np.count_nonzero(values > 1e-9)
        assert_allclose(model.singular_, values, atol=1e-9)


def hard_table(name, random):
    Z = random.normal(size=(120, 4))
    return {
        "units": Z * [1e7, 1, 1e-7, 1],
        "timestamps": Z * [3e4, 1, 1, 60] + [1.7e9, 0, 0, 1.7e12],
        "start and end": np.c_[1.7e9 + 1e7 * Z[:, 0], 1.7e9 + 1e7 * Z[:, 0] + Z[:, 1], Z[:, 2]],
        "trend": np.c_[1947 + np.arange(120) / 8, 1e5 + 3e3 * np.arange(120) + 900 * Z[:, 0], np.arange(120) + Z[:, 1]],
        "powers": random.uniform(3, 9, (120, 1)) ** np.arange(1, 9),
        "outlier": np.r_[Z[1:], 1e8 * Z[:1] * [1, 0, 0, 0]],
    }[name]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("name", "rtol"),
    [
        ("units", 1e-12),
        ("timestamps", 1e-12),
        ("trend", 1e-11),
        ("outlier", 1e-11),
        ("start and end", 1e-7),
        ("powers", 1e-6),
    ],
)
def test_hard_tables_keep_the_digits_that_qr_would(name, rtol, form):
    random = np.random.default_rng(0)
    X = hard_table(name, random)
    y = (X - X.mean(axis=0)) @ (1 / X.std(axis=0)) + random.normal(size=len(X))
    model = LinearRegression().fit(form(X), y)
    assert_allclose(np.append(model.coef_, model.intercept_), naive.exact_least_squares(X, y), rtol=rtol)


@pytest.mark.parametrize("width", [3, 120])
@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("likeness", [0, 30, 3000])
def test_float32_is_solved_as_the_float64_of_its_values(width, offset, likeness):
    random = np.random.default_rng(0)
    X = (random.normal(size=(3000, width)) + likeness * random.normal(size=(3000, 1)) + offset).astype("f4")
    y = (X - offset) @ random.normal(size=width) + random.normal(size=3000)
    model, (coef, intercept) = LinearRegression().fit(X, y), naive.ridge(X.astype(float), y, 0)
    assert model.coef_.dtype == model.intercept_.dtype == model.predict(X).dtype == np.float32
    assert_allclose(model.coef_, coef, atol=1e-6)
    assert_allclose(model.predict(X), X @ coef + intercept, atol=1e-6 * (y.std() + likeness * width**0.5))


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_float32_whose_squares_leave_its_range(scale):
    X = np.random.default_rng(0).normal(size=(500, 100))
    assert_allclose(LinearRegression().fit((X * scale).astype("f4"), X.sum(axis=1)).coef_, 1 / scale, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "dtype"), [(LinearRegression(), "f4"), (LinearRegression(), "f8"), (Ridge(1e-20), "f8")]
)
def test_collinear_columns_get_the_least_norm_beside_tiny_ones(model, dtype):
    a, b, c, noise = np.random.default_rng(0).normal(size=(4, 5000))
    X, y = np.c_[a, b, a + b, 1e-7 * c].astype(dtype), a + 2 * b + c + noise
    first, second, third, _ = naive.exact_least_squares(X[:300, [0, 1, 3]], y[:300])
    shared = (first + second) / 3
    assert_allclose(
        model.fit(X[:300], y[:300]).coef_, [first - shared, second - shared, shared, third], atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("size", [1e8, 1e16])
def test_a_wide_table_with_one_huge_column(size):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(30, 90)) * np.r_[size, np.ones(89)], random.normal(size=30)
    assert_allclose(LinearRegression().fit(X, y).predict(X), y, atol=1e-10)


@pytest.mark.parametrize("shape", [(6000, 3000), (800, 3000)])
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_large_sparse_tables_are_solved_by_iteration(shape, alpha):
    random = np.random.default_rng(0)
    X = scipy.sparse.random_array(shape, density=0.005, format="lil", rng=random)
    X[:, 0] = 1.7e9 + 1e3 * random.normal(size=(shape[0], 1))
    X, y = X.tocsr(), random.normal(size=(shape[0], 2))
    model = (Ridge(alpha, tol=1e-10) if alpha else LinearRegression(tol=1e-10)).fit(X, y)
    residuals = model.predict(X) - y
    assert_allclose(residuals.mean(axis=0), 0, atol=1e-8)
    assert_allclose((X.T @ residuals + alpha * model.coef_.T)[1:], 0, atol=1e-6)
    with pytest.warns(ConvergenceWarning):
        assert Ridge(max_iter=2).fit(X, y).n_iter_.tolist() == [2, 2]


def test_a_penalty_per_target():
    X, y = np.random.default_rng(0).normal(size=(2, 40, 3))
    expected = [naive.ridge(X, column, alpha)[0] for column, alpha in zip(y.T, [0, 9, 0], strict=True)]
    assert_allclose(Ridge([0, 9, 0]).fit(X, y).coef_, expected)
    for alpha in ([1, 2], [1, -1, 1]):
        with pytest.raises(ValueError, match=r"correspond|negative"):
            Ridge(alpha).fit(X, y)


@pytest.mark.parametrize("shape", [(60, 8), (10, 30), (30, 2100)])
@pytest.mark.parametrize("alpha", [0, 2])
def test_positive_coefficients(shape, alpha):
    random = np.random.default_rng(0)
    X, y, weights = random.normal(size=shape), random.normal(size=shape[0]), random.random(shape[0])
    model = (Ridge(alpha, tol=1e-10) if alpha else LinearRegression()).set_params(positive=True).fit(X, y, weights)
    gradient = (model.predict(X) - y) * weights @ X + alpha * model.coef_
    assert model.coef_.min() == 0
    assert naive.violation(gradient, model.coef_, 0, positive=True).max() < 1e-6


@given(shapes.filter(lambda shape: 2 < shape[0] < 100), st.integers(0, 99), st.booleans(), st.booleans(), st.booleans())
def test_leaving_one_out_is_as_refitting(shape, seed, fit_intercept, is_weighted, is_sparse):
    random, alphas = np.random.default_rng(seed), [1e-3, 1, 30]
    X, y = random.normal(2, size=shape), random.normal(size=(shape[0], 2))
    X[1] = X[seed % 2]
    weights = np.r_[1, 2, random.integers(3, size=shape[0] - 2)] if is_weighted else np.ones(shape[0])
    expected = np.empty((*y.shape, 3))
    for row, index in np.ndindex(len(X), 3):
        coef, intercept = naive.ridge(X, y, alphas[index], weights * (np.arange(len(X)) != row), fit_intercept)
        expected[row, :, index] = coef @ X[row] + intercept
    squares = (expected - y[..., None]) ** 2 * weights[:, None, None]
    for scoring, results in ((None, squares), ("neg_mean_squared_error", expected)):
        model = RidgeCV(
            alphas, fit_intercept=fit_intercept, scoring=scoring, store_cv_results=True, alpha_per_target=True
        )
        model.fit(scipy.sparse.csr_array(X) if is_sparse else X, y, weights if is_weighted else None)
        assert_allclose(model.cv_results_, results, rtol=1e-6, atol=1e-7)
        assert_allclose(model.alpha_, np.take(alphas, squares.sum(axis=0).argmin(axis=1)))
        assert_allclose(model.coef_[1], naive.ridge(X, y[:, 1], model.alpha_[1], weights, fit_intercept)[0], atol=1e-8)


@pytest.mark.parametrize("options", [{}, {"cv": 3}, {"cv": 4, "scoring": "neg_mean_absolute_error"}])
def test_ridge_cv_chooses_as_scikit_learn(options):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(9000, 40)), random.normal(size=9000)
    y += X[:, 0] / 10
    ours, theirs = (
        each(np.geomspace(1, 1e6, 7), **options).fit(X, y) for each in (RidgeCV, sklearn.linear_model.RidgeCV)
    )
    for name in ("alpha_", "best_score_", "coef_", "intercept_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name))


def test_coefficients_set_by_hand_count():
    X = np.arange(6, dtype="f4").reshape(3, 2)
    model = LinearRegression().fit(X + 1e6, [0, 1, 2])
    for each in (model, LinearRegression()):
        each.coef_, each.intercept_ = np.array([1, 2], "f4"), np.float32(5)
        assert_allclose(each.predict(X), X @ [1, 2] + 5)


@pytest.mark.parametrize("kind", [LinearRegression, Ridge, RidgeCV])
def test_a_few_float32_steps_between_columns_are_signal(kind):
    start, duration = np.random.default_rng(0).uniform(0, [[3e7], [900]], (2, 5000))
    X = (1.7e9 + np.c_[start, start + duration]).astype("f4")
    assert kind().fit(X, X[:, 1] - X[:, 0]).score(X, X[:, 1] - X[:, 0]) > 0.999


def test_leaving_out_the_only_row_that_has_a_column():
    random = np.random.default_rng(0)
    X, y = np.c_[random.normal(size=(100, 4)), 1e6 * np.eye(100)[0]], random.normal(size=100)
    expected = (Ridge().fit(X[1:], y[1:]).predict(X[:1]) - y[0]) ** 2
    assert_allclose(RidgeCV([1.0], store_cv_results=True).fit(X, y).cv_results_[0], expected)


def test_large_sparse_columns_in_all_units():
    random = np.random.default_rng(0)
    X = scipy.sparse.random_array((6000, 2500), density=0.003, format="csr", rng=random)
    y, scaled = random.normal(size=6000), X @ scipy.sparse.diags_array(10 ** random.uniform(-3.5, 3.5, 2500))
    assert_allclose(
        LinearRegression().fit(scaled, y).predict(scaled), LinearRegression().fit(X, y).predict(X), atol=1e-3
    )


def test_positive_coefficients_of_opposite_columns_do_not_fit_rounding():
    for seed in range(300):
        random = np.random.default_rng(seed)
        X, y = random.normal(size=(30, 10)), random.normal(size=30)
        X[:, 1] = -0.3 * X[:, 0]
        assert LinearRegression(positive=True).fit(X, y).coef_.max() < 100
