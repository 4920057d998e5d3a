import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml._engines.svm import probabilities
from fastml._engines.svm.functions import KINDS, Formula, Space
from fastml._engines.svm.scoring import Scorer
from fastml._engines.svm.solving import Problem, Settings, Solver
from tests.naive.pairwise import kernel_values, violation

kernels, forms = st.sampled_from(KINDS), st.sampled_from(["f8", "f4", "sparse"])


def rows_of(n_rows, n_columns, form, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, n_columns * (40 if form == "sparse" else 1))).astype("f4").astype(float)
    X *= random.random(X.shape) < (0.04 if form == "sparse" else 1)
    return X, scipy.sparse.csr_array(X) if form == "sparse" else X.astype(form)


def space_and_values(n_rows, n_columns, form, kernel, seed=0):
    (X, given_X), gamma = rows_of(n_rows, n_columns, form, seed), 0.5 / n_columns
    values = kernel_values(X, X, "rbf" if kernel == "precomputed" else kernel, gamma, 2, 0.3)
    return Space(values if kernel == "precomputed" else given_X, Formula(KINDS.index(kernel), gamma, 2, 0.3)), values


def problem_for(values, regresses, cost):
    random, n_rows = np.random.default_rng(1), len(values)
    signal, limits = (values[:, :9] - values[:, :9].mean(axis=0)).sum(axis=1), cost * random.uniform(0.5, 1, n_rows)
    signal = signal / (signal.std() + 1e-9) + 0.4 * random.normal(size=n_rows)
    rows, is_first = np.arange(n_rows, dtype=np.int32), signal > np.median(signal)
    if regresses:
        return Problem(rows, signal, -limits, limits, 0.2)
    return Problem(rows, 2.0 * is_first - 1, -limits * ~is_first, limits * is_first)


def assert_optimal(values, problem, solution, tol):
    residuals = problem.targets - values @ solution.betas - solution.intercept
    assert solution.has_converged
    assert violation(solution.betas, residuals, problem.lows, problem.highs, problem.epsilon) < 1.2 * tol


@given(st.integers(1, 300), st.integers(1, 20), forms, kernels, st.integers(1, 4), st.booleans())
def test_scores_are_the_sums_of_each_pairs_terms(n_rows, n_columns, form, kernel, n_classes, is_single):
    (space, values), random = space_and_values(n_rows, n_columns, form, kernel), np.random.default_rng(2)
    labels, coef = np.sort(random.integers(n_classes, size=n_rows)), random.normal(size=(max(n_classes - 1, 1), n_rows))
    pairs = list(zip(*np.triu_indices(n_classes, 1), strict=True))
    weights = np.array([coef[b - 1] * (labels == a) + coef[a] * (labels == b) for a, b in pairs]) if pairs else coef
    is_single &= kernel != "precomputed"
    scorer = Scorer(space, np.arange(n_rows, dtype=np.int32), coef, np.bincount(labels, minlength=n_classes), is_single)
    assert_allclose(scorer.scores(space.X, 2), values @ weights.T, rtol=0, atol=1e-3 if is_single else 1e-11)


@given(st.integers(2, 1300), st.integers(1, 9), forms, kernels, st.booleans(), st.sampled_from([1e-3, 1e-8]))
def test_solutions_are_optimal(n_rows, n_columns, form, kernel, regresses, tol):
    space, values = space_and_values(n_rows, n_columns, form, kernel)
    problem = problem_for(values, regresses, 2.0)
    assert_optimal(values, problem, Solver(space, problem, Settings(tol, -1, 1e6, 2)).solve(), tol)


@pytest.mark.parametrize(("n_columns", "form"), [(3, "f8"), (120, "f4"), (30, "sparse")])
@pytest.mark.parametrize("regresses", [False, True])
def test_threads_and_their_shares_of_the_cache_change_nothing(n_columns, form, regresses):
    space, values = space_and_values(2600, n_columns, form, "rbf")
    problem = problem_for(values, regresses, 30.0)
    first, *others = (
        Solver(space, problem, Settings(1e-3, -1, 5e7, *shares)).solve() for shares in [(1, 1), (3, 40), (2, 10**6)]
    )
    assert_optimal(values, problem, first, 1e-3)
    for other in others:
        assert_array_equal(other.betas, first.betas)


@given(st.lists(st.floats(0.01, 1), min_size=2, max_size=6))
def test_coupling_recovers_probabilities_from_their_pairs(sizes):
    shares, (firsts, seconds) = np.array(sizes) / sum(sizes), np.triu_indices(len(sizes), 1)
    scores = np.log(shares[firsts] / shares[seconds])[None]
    assert_allclose(probabilities.couple((scores + 1) / 2, -2.0, 1.0, len(sizes))[0], shares)


def test_the_sigmoid_is_recovered():
    random = np.random.default_rng(0)
    scores = random.normal(size=40_000)
    is_first = random.random(40_000) < 1 / (1 + np.exp(-2 * scores + 0.5))
    assert_allclose(probabilities.fit_sigmoid(scores, is_first, np.ones(40_000)), [-2, 0.5], atol=0.05)
