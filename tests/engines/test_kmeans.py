"""Assignment, sums and seeding against plain NumPy."""

import functools
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from fastml._engines.distances.codes import FLOATS
from fastml._engines.distances.matrix import all_distances
from fastml._engines.distances.metrics import SQUARED
from fastml._engines.kmeans import screening
from fastml._engines.kmeans.assigning import new_assignment
from fastml._engines.kmeans.lloyd import Clusters, run_lloyd
from fastml._engines.kmeans.predicting import label_rows
from fastml._engines.kmeans.screening import screen_rows, screen_with
from fastml._engines.kmeans.seeding import kmeans_plus_plus
from fastml._engines.kmeans.sums import Sums
from fastml._engines.kmeans.table import Table
from fastml._engines.kmeans.winners import UNCLEAR, winners_of_few
from tests.naive import distances as naive

every_form = pytest.mark.parametrize("form", ["shorts", "floats", "sparse"])
seeds, dtypes, widths = st.integers(0, 10**6), st.sampled_from(["f4", "f8"]), st.sampled_from([1, 2, 3, 8, 9, 17, 40])
without_ties = st.sampled_from(["normal", "groups", "tails", "scales", "sorted", "outliers", "tiny", "timestamps"])


def table_of(X, weights, form, n_threads=2):
    table = Table(scipy.sparse.csr_array(X) if form == "sparse" else X, weights, n_threads)
    if form == "floats":
        table.refine()
    return table


@every_form
@given(seed=seeds, name=st.sampled_from(naive.TABLES), width=widths, dtype=dtypes, k=st.integers(1, 140))
def test_labels_follow_any_moves_of_the_centres(form, seed, name, width, dtype, k):
    X, random = naive.hard_table(name, 500, width, seed, dtype), np.random.default_rng(seed)
    assignment, centres = new_assignment(table_of(X, None, form), k, is_repeated=True), X[:k].astype(float)
    for size in (0, 1e-3, 1e-9, 0.3, 0, 5, 1e-2):
        centres += size * (random.random((k, 1)) < 0.5) * (X[random.integers(500, size=k)] - centres)
        before = assignment.labels.copy()
        assignment.move_to(centres)
        n_moved, every = assignment.update(), all_distances(X, centres, SQUARED, 2.0, np.float64, 1)
        assert n_moved == np.count_nonzero(assignment.labels != before)
        assert_allclose(assignment.squared_distances(), every.min(axis=1), rtol=1e-12)
        assert_allclose(every[np.arange(500), assignment.labels], every.min(axis=1), rtol=1e-14)
        if form != "sparse":  # Sparse rows add their terms in another order, which can turn a tie in the last digit.
            assert_array_equal(assignment.labels, every.argmin(axis=1))


@given(seed=seeds, width=widths, k=st.integers(2, 140))
def test_exact_ties_of_sparse_rows_go_to_the_lower_centre(seed, width, k):
    X = naive.hard_table("grid", 500, width, seed, "f8")
    assignment = new_assignment(table_of(X, None, "sparse"), k)
    assignment.move_to(X[:k] / 4)
    assignment.update()
    assert_array_equal(assignment.labels, np.square(X[:, None] - X[:k] / 4).sum(axis=2).argmin(axis=1))


ROUGH_WAYS = {
    "singles": functools.partial(screen_with, is_coded=False),
    "codes": functools.partial(screen_with, is_coded=True),
    "few": lambda X, centres, n_threads: np.concatenate(
        [winners_of_few(some, centres.astype(X.dtype), n_threads) for some in np.array_split(X, 14)]
    ),
}


@pytest.mark.parametrize("way", ROUGH_WAYS)
@given(seed=seeds, name=st.sampled_from(naive.TABLES), width=widths, dtype=dtypes, k=st.integers(2, 300))
def test_screening_leaves_unclear_what_it_could_get_wrong(way, seed, name, width, dtype, k):
    width += {"singles": 0, "codes": 56 * (seed % 2), "few": 15}[way]
    X, random = naive.hard_table(name, 2001, width, seed, dtype), np.random.default_rng(seed)
    centres, pairs = X[:k].astype(float), random.integers(k, size=(2, 200))
    near_halves = 0.5 + random.normal(size=(200, 1)) * 10.0 ** random.integers(-12, -2, (200, 1))
    X = np.vstack([X, centres[pairs[0]] + near_halves * (centres[pairs[1]] - centres[pairs[0]])], dtype=dtype)
    nearest = all_distances(X, centres, SQUARED, 2.0, np.float64, 1).argmin(axis=1)
    for rows in (np.s_[-150:], np.r_[:2201, :2201]):
        assert_array_equal(label_rows(X[rows], centres.astype(dtype), 2)[0], nearest[rows])
    with mock.patch.object(screening, "_MOST_UNCLEAR", (1, 1)):
        labels = ROUGH_WAYS[way](X, centres, 3)
    assume(labels is not None)
    assert_array_equal(labels[labels != UNCLEAR], nearest[labels != UNCLEAR])
    assert name != "normal" or width < 3 or np.mean(labels[:2001] == UNCLEAR) < 0.05


@pytest.mark.parametrize("n_rows", [150, 5000])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_no_way_labels_a_row_with_a_bad_value(n_rows, value):
    X = naive.hard_table("normal", n_rows, 70, 0, "f4")
    X[-1, -1] = value
    with pytest.raises(ValueError, match="too large"):
        label_rows(X, X[:80], 2)


def test_a_far_centre_leaves_the_other_rows_clear():
    X = naive.hard_table("normal", 2000, 10, 0)
    X[0] = 1e5
    labels = screen_rows(X, X[:20], 2)
    assert np.mean(labels == np.square(X[:, None] - X[:20]).sum(axis=2).argmin(axis=1)) > 0.99


@every_form
@given(seed=seeds, name=without_ties, width=widths, k=st.integers(1, 40), is_weighted=st.booleans())
def test_lloyd_equals_numpy(form, seed, name, width, k, is_weighted):
    assume(name != "timestamps" or width > 1)
    X = naive.hard_table(name, 400, width, seed)
    weights = np.random.default_rng(seed).choice([0, 0.3, 7], 400) if is_weighted else np.ones(400)
    start = X[weights > 0][:k]
    assume(expected := naive.lloyd(X, start, weights, 5))
    found = run_lloyd(Clusters(table_of(X, weights if is_weighted else None, form), start), 5, 0.0, np.float64, None)
    assert_array_equal(found.labels, expected[1])
    assert (np.abs(found.centres - expected[0]) <= 1e-13 * np.abs(X).max(axis=0)).all()
    assert_allclose(found.inertia, weights @ np.square(X - found.centres[found.labels]).sum(axis=1), rtol=1e-12)


@every_form
@given(seed=seeds, name=without_ties, width=widths, k=st.integers(1, 25), is_weighted=st.booleans())
def test_seeds_equal_numpy(form, seed, name, width, k, is_weighted):
    X = naive.hard_table(name, 700, width, seed)
    weights = np.random.default_rng(seed).uniform(-0.2, 1, 700).clip(0) if is_weighted else np.ones(700)
    found = kmeans_plus_plus(table_of(X, weights if is_weighted else None, form), k, np.random.RandomState(seed))
    expected = naive.greedy_seeds(X, k, weights, np.random.RandomState(seed))
    if len(differences := np.flatnonzero(found != expected)):  # Two lone rows gain the same, so rounding decides.
        before = naive.distances(X[found[: differences[0]]], X, "sqeuclidean").min(axis=0)
        rivals = naive.distances(X[[found[differences[0]], expected[differences[0]]]], X, "sqeuclidean")
        gains = (before - np.minimum(rivals, before)) @ weights
        assert not is_weighted
        assert_allclose(gains[0], gains[1], rtol=1e-13)


def test_more_trials_than_one_vector_holds():
    X, weights = naive.hard_table("normal", 4000, 2, 0), np.random.default_rng(0).random(4000)
    found = kmeans_plus_plus(Table(X, weights, 2), 1100, np.random.RandomState(0))
    assert_array_equal(found, naive.greedy_seeds(X, 1100, weights, np.random.RandomState(0)))


def test_a_huge_row_leaves_no_trace_in_a_sum():
    X, centres = np.array([[0.1], [1e15], [0.2], [2e15]]), np.array([[0.0], [3e15]])
    sums = Sums(assignment := new_assignment(Table(X, None, 1), 2))
    for second in (3e15, 1.5e15):
        assignment.move_to(np.array([[0.0], [second]]))
        sums.follow(assignment.update())
    sums.write_means(centres)
    assert_allclose(centres, [[0.15], [1.5e15]], rtol=1e-15)


@pytest.mark.parametrize(("name", "is_refined"), [("normal", False), ("groups", True), ("outliers", True)])
def test_threads_change_no_bit_and_coarse_codes_are_refined(name, is_refined):
    X, outcomes = naive.hard_table(name, 9000, 12, 0), []
    for n_threads in (1, 2, 3):
        table = Table(X, None, n_threads)
        outcomes.append(
            run_lloyd(Clusters(table, X[kmeans_plus_plus(table, 150, np.random.RandomState(0))]), 9, 0.0, float, None)
        )
        assert (table.rows.form.precision == FLOATS) == is_refined
        np.testing.assert_equal(outcomes[-1], outcomes[0])


def test_threads_share_wide_sparse_centres_without_changing_a_bit():
    X, outcomes = scipy.sparse.random_array((600, 6000), density=0.01, format="csr", rng=0), []
    for n_threads in (1, 2, 3):
        found = run_lloyd(Clusters(Table(X, None, n_threads), X[:29].toarray()), 4, 0.0, float, None)
        outcomes.append(found)
        np.testing.assert_equal(found, outcomes[0])
    assert_allclose(found.inertia, cdist(X.toarray(), found.centres, "sqeuclidean").min(axis=1).sum())
