"""Split search against brute force, and its paths against each other."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml.ensemble import RandomForestRegressor
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor
from tests.naive import trees as naive
from tests.support import assert_same_trees, every_tree_and_forest, small, table, target_for

CRITERIA = ["gini", "entropy", "squared_error", "poisson", "absolute_error"]
seeds = st.integers(0, 10**6)


def tree_and_target(criterion, random, shape, n_classes=4, **parameters):
    if criterion in ("gini", "entropy"):
        return DecisionTreeClassifier(criterion=criterion, random_state=0, **parameters), random.integers(
            n_classes, size=shape
        )
    y = random.poisson(2, shape) * random.choice([1.0, 0.37], shape)
    y[0] = 1
    return DecisionTreeRegressor(criterion=criterion, random_state=0, **parameters), y


def assert_every_node_is_optimal(model, X, y, weights, **oracle):
    tree, paths = model.tree_, model.decision_path(X).toarray().astype(bool)
    costs = tree.impurity * tree.weighted_n_node_samples
    for node, rows in enumerate(paths.T):
        assert tree.n_node_samples[node] == rows.sum()
        assert_allclose(costs[node], naive.cost(model.criterion, y[rows], weights[rows]), atol=1e-9)
        if tree.children_left[node] >= 0:
            best = naive.least_cost(model.criterion, X[rows], y[rows], weights[rows], **oracle)
            assert_allclose(costs[tree.children_left[node]] + costs[tree.children_right[node]], best, atol=1e-9)
        elif costs[node] > 1e-12 and paths[rows][0].sum() <= (model.max_depth or np.inf):
            assert naive.least_cost(model.criterion, X[rows], y[rows], weights[rows], **oracle) == np.inf


@pytest.mark.parametrize("criterion", CRITERIA)
@given(seeds, st.integers(1, 45), st.integers(1, 2), st.sampled_from([0, 0.3]), st.integers(1, 3), st.booleans())
def test_a_tree_takes_the_best_split_everywhere(criterion, seed, n_rows, n_outputs, missing, min_leaf, is_sparse):
    random, (X, _) = np.random.default_rng(seed), table(n_rows, 3, seed, missing)
    model, y = tree_and_target(criterion, random, (n_rows, n_outputs), min_samples_leaf=min_leaf, max_depth=3)
    weights = random.choice([0.1, 1, 7], n_rows)
    model.fit(scipy.sparse.csr_array(X) if is_sparse else X, y, weights)
    assert_every_node_is_optimal(model, X, y, weights, min_samples_leaf=min_leaf)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_more_distinct_values_than_a_histogram_holds(criterion, is_sparse):
    random, (X, _) = np.random.default_rng(1), table(450, 3, missing=0.05)
    X[::5, 0] = 0
    model, y = tree_and_target(criterion, random, 450, max_depth=1)
    weights = random.random(450)
    model.fit(scipy.sparse.csc_array(X) if is_sparse else X, y, weights)
    assert_every_node_is_optimal(model, X, y, weights)


@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error"])
@given(seeds, st.integers(2, 40), st.sampled_from([0, 0.2]))
def test_categorical_splits_take_the_best_subset(criterion, seed, n_rows, missing):
    random = np.random.default_rng(seed)
    X = np.where(random.random((n_rows, 2)) < missing, np.nan, random.integers(5, size=(n_rows, 2)))
    model, y = tree_and_target(criterion, random, n_rows, n_classes=2, categorical_features=[0, 1], max_depth=2)
    weights = random.choice([0.1, 1, 7], n_rows)
    assert_every_node_is_optimal(model.fit(X, y, weights), X, y, weights, splits=naive.categorical_splits)


@every_tree_and_forest
@pytest.mark.parametrize("parameters", [{}, {"min_samples_leaf": 4, "max_features": 0.7}, {"max_leaf_nodes": 40}])
def test_sparse_and_dense_input_grow_the_same_trees(kind, parameters):
    """Sparse tables are searched a feature at a time and dense ones by groups, so this compares those too."""
    X, signal = table(1500, 13)
    y = target_for(kind(), signal)
    assert_same_trees(small(kind, **parameters).fit(X, y), small(kind, **parameters).fit(scipy.sparse.csr_array(X), y))


@every_tree_and_forest
def test_the_thread_count_changes_nothing(kind, monkeypatch):
    X, signal = table(12_000, missing=0.02)
    y, models = target_for(kind(), signal), []
    for n_threads in (1, 5):
        monkeypatch.setattr("fastml._base.tree_backed.thread_count", lambda _, n=n_threads: n)
        models.append(small(kind).fit(X, y))
        models[-1].predicted = models[-1].predict(X)
    assert_same_trees(*models)
    assert_array_equal(models[0].predicted, models[1].predicted)


@pytest.mark.parametrize("n_rows", [3000, 150_000])
def test_a_coarse_cut_is_refined_to_the_step(n_rows):
    X = np.random.default_rng(0).permutation(n_rows)[:, None]
    y = 1.0 * (X[:, 0] > 0.4137 * n_rows)
    assert_array_equal(RandomForestRegressor(1, max_depth=1, bootstrap=False).fit(X, y).predict(X), y)


def test_a_forest_finds_the_only_cut_that_the_leaf_size_allows():
    X = np.arange(2002.0)[:, None] ** 2
    X[:300] = 0
    model = RandomForestRegressor(1, min_samples_leaf=1001, bootstrap=False).fit(X, X[:, 0])
    assert_array_equal(model[0].tree_.n_node_samples, [2002, 1001, 1001])


@every_tree_and_forest
def test_ties_do_not_depend_on_the_order_of_searching(kind):
    """Each column with gaps ties with its flag, and dense tables search the flags first."""
    random = np.random.default_rng(2)
    is_missing = random.random((3000, 12)) < 0.3
    X = np.c_[np.where(is_missing, np.nan, random.normal(size=is_missing.shape)), is_missing]
    y = target_for(kind(), is_missing @ random.normal(size=12) + 0.1 * random.normal(size=3000))
    assert_same_trees(small(kind).fit(X, y), small(kind).fit(scipy.sparse.csr_array(X), y))


@pytest.mark.parametrize("level", [1e3, 1e6, 1e10])
def test_poisson_sees_small_changes_in_a_large_target(level):
    X, _ = table(2000)
    model = DecisionTreeRegressor(criterion="poisson", max_depth=6).fit(X, level + X[:, 0])
    assert model.score(X, level + X[:, 0]) > 0.99


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_one_heavy_row_does_not_hide_the_others(criterion):
    X, _ = table(3000)
    weights = np.where(X[:, 3] == X[:, 3].max(), 1e13, 1)
    model = DecisionTreeClassifier(criterion=criterion).fit(X, X[:, 0] > 0, weights)
    assert model.get_depth() <= 3
    assert model.score(X, X[:, 0] > 0) == 1
