import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy

from fastml._engines.distances.metrics import CHEBYSHEV, COSINE, EUCLIDEAN, MANHATTAN, SQUARED
from fastml._engines.linkage.dendrogram import linkage_matrix
from fastml._engines.linkage.spanning import edges_between_points
from fastml._engines.linkage.ward import ward_edges
from tests.naive.pairwise import assert_greedy

tied_tables = arrays(float, st.tuples(st.integers(2, 22), st.integers(1, 3)), elements=st.integers(0, 3).map(float))


def groups(n_rows, n_columns):
    random = np.random.default_rng(n_columns)
    return random.normal(size=(n_rows, n_columns)) + 9 * random.normal(size=(12, n_columns))[np.arange(n_rows) % 12]


@given(tied_tables)
def test_merges_are_greedy_whatever_ties_there_are(X):
    assert_greedy(X, linkage_matrix(ward_edges(X, 1), len(X)), "ward")
    assert_greedy(X, linkage_matrix(edges_between_points(X, MANHATTAN, 1), len(X)), "single", "cityblock")


@pytest.mark.parametrize("shape", [(4500, 1), (2500, 3), (1500, 20), (600, 130), (300, 520)])
def test_ward_merges_are_scipys_on_any_number_of_threads(shape):
    X = groups(*shape)
    one, many = (linkage_matrix(ward_edges(X, n_threads), len(X)) for n_threads in (1, 3))
    assert_array_equal(one, many)
    assert_allclose(one, hierarchy.linkage(X, "ward"), rtol=1e-9)


@pytest.mark.parametrize("shape", [(2500, 2), (900, 70)])
@pytest.mark.parametrize(
    ("kind", "metric"),
    {
        EUCLIDEAN: "euclidean",
        MANHATTAN: "cityblock",
        CHEBYSHEV: "chebyshev",
        SQUARED: "sqeuclidean",
        COSINE: "cosine",
    }.items(),
)
def test_single_linkage_heights_are_scipys(shape, kind, metric):
    X = groups(*shape)
    one, many = (linkage_matrix(edges_between_points(X, kind, n_threads), len(X)) for n_threads in (1, 3))
    assert_array_equal(one, many)
    columns = 2 if kind == COSINE else slice(None)  # SciPy's rounding reorders the smallest cosine distances.
    assert_allclose(one[:, columns], hierarchy.linkage(X, "single", metric)[:, columns], rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize(
    "X", [np.zeros((3000, 2)), np.square(np.arange(3000.0))[:, None], np.eye(300)], ids=["equal", "chain", "simplex"]
)
def test_wards_heights_add_up_to_the_variance(X):
    matrix = linkage_matrix(ward_edges(X, 2), len(X))
    assert hierarchy.is_monotonic(matrix)
    assert np.square(matrix[:, 2]).sum() / 2 == pytest.approx(X.var(axis=0).sum() * len(X))
