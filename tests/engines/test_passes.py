"""The passes over a table against plain NumPy, for every type, layout and choice of rows and columns."""

import numpy as np
import pytest
import scipy.sparse
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from fastml._core.blas import one_blas_thread
from fastml._engines.linear import deciding
from fastml._engines.linear.direct import direct_product
from fastml._engines.linear.few_rows import few_scores
from fastml._engines.linear.gradients import Differentiator
from fastml._engines.linear.moments import moments_of
from fastml._engines.linear.products import product
from fastml._engines.linear.table import NotFiniteError, Table
from fastml._engines.linear.tallying import tally
from fastml._engines.linear.transposing import by_columns

FORMS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "cut": lambda X: np.c_[X, X][:, : X.shape[1]],
    "cut columns": lambda X: np.asfortranarray(np.r_[X, X])[: len(X)],
    "strided": lambda X: X.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "sparse": scipy.sparse.csr_array,
}
score_counts = st.sampled_from([1, 2, 8, 9, 17, 35])


@st.composite
def tables(draw, forms=tuple(FORMS), dtypes=("f8", "f4", "i8", "i4", "i2", "u1", "?")):
    """Return a table, its values, weights, and a generator."""
    random, form = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.sampled_from(forms))
    shape = draw(st.sampled_from([1, 7, 8, 65, 300, 3001])), draw(st.sampled_from([1, 2, 7, 8, 15, 16, 33, 130]))
    X = (random.random(shape) * 9 * (random.random(shape) < 0.5)).astype(draw(st.sampled_from(dtypes)))
    table, values = Table(FORMS[form](X), draw(st.integers(1, 3))), X.astype(float)
    if draw(st.booleans()):
        rows = random.integers(len(X), size=len(X))
        table, values = table.with_rows(rows), values[rows]
    if draw(st.booleans()):
        shift = random.normal(size=shape[1])
        table, values = table.shifted(shift), values - shift
    if draw(st.booleans()):
        columns = np.sort(random.permutation(shape[1])[: shape[1] // 2 + 1])
        table, values = table.with_columns(columns), values[:, columns]
    return table, values, random.random(len(X)) + 0.1 if draw(st.booleans()) else None, random


@given(tables(), score_counts, st.booleans())
def test_products(drawn, n_scores, is_single):
    table, X, _, random = drawn
    coef, intercepts = random.normal(size=(n_scores, X.shape[1])), random.normal(size=n_scores)
    found = product(table, coef, intercepts, "f4" if is_single else "f8", is_single=is_single)
    assert_allclose(found, X @ coef.T + intercepts, atol=1e-4 if is_single else 1e-12)
    assert_array_equal(table.dense_copy(), X)
    assert_allclose(product(table.with_rows(np.arange(len(X))), coef, intercepts), found, atol=1e-4)
    rows, shift = X.astype("f4" if is_single else "f8", order="C"), random.normal(size=X.shape[1])
    plain, shifted = Table(rows, 3), Table(rows, 3, shift=shift)
    assert_allclose(direct_product(rows, coef, intercepts, shifted), (rows - shift) @ coef.T + intercepts, atol=1e-12)
    assert_allclose(direct_product(rows, coef, intercepts, plain), rows @ coef.T + intercepts, atol=1e-12)
    found = direct_product(FORMS["cut columns"](rows), coef[:1], intercepts[:1], shifted)
    assert_allclose(found, (rows - shift) @ coef[:1].T + intercepts[0], atol=1e-12)
    rows[random.integers(len(rows)), -1] = np.nan
    for bad, count in ((rows, n_scores), (np.asfortranarray(rows), 1)):
        with pytest.raises(NotFiniteError):
            direct_product(bad, coef[:count], intercepts[:count], plain)


@given(st.integers(0, 10**6), st.integers(1, 30), score_counts, *map(st.sampled_from, (["f4", "f8"], ["i4", "i8"])))
def test_products_of_a_few_sparse_rows(seed, n_rows, n_scores, dtype, index_type):
    random = np.random.default_rng(seed)
    X = scipy.sparse.random_array((n_rows, 50), density=0.03, format="csr", dtype=random.choice(["f4", "f8"]), rng=seed)
    X.indices, X.indptr = X.indices.astype(index_type), X.indptr.astype(index_type)
    coef, intercepts = random.normal(size=(n_scores, 50)).astype(dtype), random.normal(size=n_scores)
    coef = np.asarray(coef, order=random.choice(["C", "F"]))
    coef.flags.writeable = False
    assert_allclose(few_scores(X, coef, intercepts, float), X.toarray().astype(float) @ coef.T + intercepts, atol=1e-12)


@pytest.mark.parametrize(
    ("part", "place", "value"),
    [
        *(("indices", 4, value) for value in (-1, 3, 2**32)),
        *(("indptr", *each) for each in ((0, -1), (0, 1), (1, -1), (1, 7), (1, 10), (3, 8), (3, 10))),
        *(("data", 4, value) for value in (np.nan, np.inf)),
    ],
)
def test_a_few_sparse_rows_with_a_fault_get_no_scores(part, place, value):
    X, coef = scipy.sparse.csr_array((np.ones(9), np.arange(9) % 3, np.arange(4) * 3)), np.zeros((2, 3))
    assert_array_equal(few_scores(X, coef, 1.0, float), np.ones((3, 2)))
    getattr(X, part)[place] = value
    assert few_scores(X, coef, 1.0, float) is None


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("n_columns", "n_scores"), [(2049, 1), (2100, 3), (3100, 10), (700, 77)])
def test_products_of_wide_tables_both_ways(n_columns, n_scores, dtype):
    random = np.random.default_rng(0)
    X, shift = random.normal(size=(41, n_columns)).astype(dtype), random.normal(size=n_columns)
    table, coef = Table(X, 3, shift=shift), random.normal(size=(n_scores, n_columns))
    found = direct_product(X, coef, np.arange(n_scores), table)
    assert_allclose(found, (X - shift) @ coef.T + np.arange(n_scores), atol=1e-11)
    assert_allclose(product(table.transposed(), found.T[:1], 0.0), (X - shift).T @ found[:, :1], atol=1e-9)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(9, 70, 60), (100, 300, 1201), (301, 900, 300), (601, 3500, 301)])
def test_products_with_many_coefficients(shape, dtype):
    (n_rows, n_columns, n_scores), random = shape, np.random.default_rng(0)
    X, coef = (random.normal(size=(size, n_columns)).astype(dtype) for size in (n_rows, n_scores))
    shift, intercepts, options = X[0].astype(float), np.arange(n_scores), {"dtype": dtype, "is_single": dtype == "f4"}
    found, on_three = (product(Table(X, count, shift=shift), coef, intercepts, **options) for count in (1, 3))
    assert_allclose(found, (X - shift) @ coef.T + intercepts, atol=1e-11 if dtype == "f8" else 2e-3)
    assert_array_equal(found, on_three)
    X[-1, -1] = np.inf
    with pytest.raises(NotFiniteError):
        product(Table(X, 2), coef, intercepts, **options)


@given(tables(), st.integers(0, 3), st.booleans())
def test_moments(drawn, n_targets, centres):
    table, X, weights, random = drawn
    targets, each = random.normal(size=(len(X), n_targets)), np.ones(len(X)) if weights is None else weights
    is_single = table.is_dense and table.X.dtype == np.float32
    found, A = moments_of(table, weights, targets, centres=centres, is_single=is_single), np.c_[X, targets]
    means, tolerance = np.average(A, 0, each) * centres, 1e-5 if is_single else 1e-12
    assert found.weight == pytest.approx(each.sum(), rel=tolerance)
    assert_allclose(found.means, means, atol=10 * tolerance)
    assert_allclose(found.products, (A - means).T * each @ (A - means), atol=tolerance * 30 * len(X))
    rows = moments_of(table.with_rows(np.arange(min(len(X), 70))).transposed(), None, centres=False)
    assert_allclose(rows.products, X[:70] @ X[:70].T, atol=1e-9)


@pytest.mark.parametrize(("width", "is_single"), [(191, False), (403, False), (403, True), (1030, False)])
def test_moments_of_columns_in_several_bands(width, is_single):
    X = np.random.default_rng(0).normal(size=(300, width))
    found = moments_of(Table(X, 3), None, is_single=is_single).products
    assert_allclose(found, np.cov(X.T) * 299, atol=1e-3 if is_single else 1e-11)


def test_merged_moments_are_those_of_all_rows():
    X = np.random.default_rng(0).normal(size=(90, 4)).cumsum(axis=0)
    first, second, whole = (moments_of(Table(part, 1), None) for part in (X[:20], X[20:], X))
    for merged, expected in zip(first.merged(second), whole, strict=True):
        assert_allclose(merged, expected, rtol=1e-12)


@given(tables(), score_counts, st.booleans())
def test_gradients(drawn, n_scores, classifies):
    table, X, weights, random = drawn
    coef, intercepts = random.normal(size=(n_scores, X.shape[1])) / 9, random.normal(size=n_scores)
    scores, each = X @ coef.T + intercepts, np.ones((len(X), 1)) if weights is None else weights[:, None]
    if classifies:
        targets, loss = random.integers(max(n_scores, 2), size=len(X)), "multinomial" if n_scores > 1 else "binomial"
        logs = log_softmax(scores if n_scores > 1 else np.c_[0 * scores, scores], axis=1)
        is_own, shares = targets[:, None] == np.arange(logs.shape[1]), np.exp(logs)[:, -n_scores:]
        losses, slopes = -logs * is_own, shares - is_own[:, -n_scores:]
    else:
        targets, loss = random.normal(size=scores.shape), "squared_error"
        losses, slopes = (scores - targets) ** 2 / 2, scores - targets
    differentiator = Differentiator(table, loss, targets, weights, n_scores, keeps_curvatures=classifies)
    found = differentiator.at(coef, intercepts)
    assert found.loss == pytest.approx((losses * each).sum(), rel=1e-11, abs=1e-13)
    assert_allclose(found.by_coef, (slopes * each).T @ X, atol=1e-9)
    assert_allclose(found.by_intercept, (slopes * each).sum(axis=0), atol=1e-9)
    if classifies:
        assert_allclose(differentiator.curvatures, shares * (1 - shares) * each, atol=1e-13)


@given(tables(), st.integers(1, 9))
def test_tallies(drawn, n_classes):
    table, X, weights, random = drawn
    labels = random.integers(n_classes, size=len(X))
    members = (labels == np.arange(n_classes)[:, None]) * (1.0 if weights is None else weights)
    found = tally(table, weights, labels, n_classes)
    for each, expected in zip(found, (members.sum(axis=1), members @ X, members @ X**2, X.min() < 0), strict=True):
        assert_allclose(each, expected, rtol=1e-12, atol=1e-10)


@given(tables(["sparse"]), st.integers(0, 1))
def test_sparse_columns(drawn, n_ones):
    table, X, _, _ = drawn
    starts, rows, values = by_columns(table, np.arange(0, X.shape[1], 2), n_ones)
    expected = np.c_[X[:, ::2], np.ones((len(X), n_ones))]
    assert_array_equal(scipy.sparse.csc_array((values, rows, starts), expected.shape).toarray(), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_every_pass_notices_a_bad_value_even_of_weight_zero(form, value):
    X = np.ones((70, 11))
    X[69, 10] = value
    table, weights = Table(FORMS[form](X), 2), np.arange(69.0, -1, -1)
    for work in (moments_of, tally, lambda table, _: product(table, np.zeros((3, 11)), 0.0)):
        with pytest.raises(NotFiniteError):
            work(table, weights)


@pytest.mark.parametrize("form", ["rows", "sparse"])
@pytest.mark.parametrize("shape", [(40_000, 20), (300, 700)])
def test_threads_change_no_bit(form, shape):
    X = FORMS[form](np.random.default_rng(0).normal(size=shape))

    def results(n_threads):
        table = Table(X, n_threads)
        gradient = Differentiator(table, "squared_error", None, None, 3).at(np.ones((3, shape[1])), 0.0)
        return moments_of(table, None).products, gradient.by_coef, tally(table, None).squares

    for one, many in zip(results(1), results(5), strict=True):
        assert_array_equal(one, many)


@given(st.integers(1, 3000), st.integers(2, 11), st.sampled_from([1.0, 1000.0]))
def test_winners_and_probabilities(n_rows, n_scores, scale):
    scores = np.random.default_rng(n_rows).normal(size=(n_rows, n_scores)).round(1) * scale
    assert_array_equal(deciding.winners(scores, 2), scores.argmax(axis=1))
    for link, given_scores, full in (
        (deciding.softmax, scores, scores),
        (deciding.logistic, scores[:, :1], scores[:, :1] * [0, 1]),
    ):
        logs = log_softmax(full, axis=1)
        assert_allclose(link(given_scores.copy(), 2, takes_logs=True), logs, rtol=1e-13, atol=1e-15)
        assert_allclose(link(given_scores.copy(), 2), np.exp(logs), rtol=1e-12, atol=1e-250)


def test_blas_gets_its_threads_back_when_the_last_holder_leaves():
    def counts():
        return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}

    with threadpoolctl.threadpool_limits(2, "blas"):
        first, second = one_blas_thread(), one_blas_thread()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert counts() == {1}
        second.__exit__(None, None, None)
        assert counts() == {2}
