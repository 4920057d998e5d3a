import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml._engines.multiway import growing, sharing
from fastml._engines.multiway.state import Policy
from fastml._engines.trees.error_pruning import upper_error_limits
from fastml._engines.trees.problem import Problem
from fastml._engines.trees.statistics import node_table
from fastml.tree import C45Classifier, ID3Classifier, split_scores
from tests.naive import multiway as naive

CATEGORICAL = [1, 3, 4]
tables = st.tuples(st.integers(0, 10**6), st.integers(2, 90), st.sampled_from([0, 0.05, 0.3]), st.integers(2, 4))


def make_table(seed, n_rows, missing, n_classes, most_categories=9):
    random = np.random.default_rng(seed)
    columns = [random.normal(size=n_rows), *(random.integers(size, size=n_rows) for size in (3, 6, most_categories, 2))]
    X = np.column_stack(columns).astype("f4").astype(float)
    y = (X[:, 1] + (X[:, 0] > 0) + X[:, 3] % 2 * X[:, 4] + (random.random(n_rows) < 0.2)).astype(int) % n_classes
    X[random.random(X.shape) < missing] = np.nan
    weights = random.uniform(1, 3, n_rows) if seed % 2 else np.ones(n_rows)
    return X, np.unique(y, return_inverse=True)[1], weights


def assert_same_model(model, expected, X, seed):
    queries = np.vstack([X, np.random.default_rng(seed).permuted(X, axis=0), np.full(5, np.nan)])
    is_c45 = isinstance(model, C45Classifier)
    assert (model.get_depth(), model.get_n_leaves()) == naive.shape_of(expected)
    assert_allclose(model.predict_proba(queries), [naive.predict(expected, row, is_c45) for row in queries], atol=1e-9)


@given(tables, st.sampled_from([0, 0.2]), st.sampled_from([9, 500]))
def test_id3_equals_the_textbook(table, min_gain, most_categories):
    X, y, weights = make_table(*table, most_categories)
    model = ID3Classifier(categorical_features=CATEGORICAL, min_gain=min_gain).fit(X, y, weights)
    assert_same_model(model, naive.grow(X, y, weights, CATEGORICAL, y.max() + 1, is_c45=False, min_gain=min_gain), X, 0)


@given(tables, st.booleans(), st.sampled_from([None, 0.1, 0.25, 0.9]))
def test_c45_equals_the_textbook(table, penalty, confidence):
    X, y, weights = make_table(*table)
    model = C45Classifier(categorical_features=CATEGORICAL, threshold_penalty=penalty, confidence=confidence)
    expected = naive.grow(X, y, weights, CATEGORICAL, y.max() + 1, is_c45=True, penalty=penalty)
    if confidence:
        naive.prune_pessimistically(expected, confidence)
    assert_same_model(model.fit(X, y, weights), expected, X, 0)


@pytest.mark.parametrize("n_categories", [9, 150])
def test_c45_gives_a_row_the_same_answer_in_any_company(n_categories, monkeypatch):
    X, y, weights = make_table(1, 3000, 0.15, 3, n_categories)
    model = C45Classifier(categorical_features=CATEGORICAL, confidence=None).fit(X, y, weights)
    X[1000:2000] = np.nan  # These fill the lists.
    together, is_whole = model.predict_proba(X), ~np.isnan(X).any(axis=1)
    assert_array_equal(together[~is_whole], together[~is_whole].round(sharing.DECIMALS))
    assert_array_equal(together[is_whole], model.predict_proba(X[is_whole]))
    mostly_whole = is_whole | (np.arange(len(X)) < 100)
    assert_array_equal(together[mostly_whole], model.predict_proba(X[mostly_whole]))
    assert_array_equal(together[:200], [model.predict_proba(row[None])[0] for row in X[:200]])
    for name, value in {"_ROWS_PER_PASS": 36, "_MOST_CELLS": 5000, "_SURE_STEPS": 10**5}.items():
        monkeypatch.setattr(sharing, name, value)
    assert_array_equal(model._sharer().mean_values(X, 3), together)


@given(tables, st.sampled_from([1, 8]))
def test_split_scores_equal_their_definitions(table, factor):
    X, y, weights = make_table(table[0], table[1] * factor, *table[2:], 200)
    scores, total = split_scores(X, y, weights, categorical_features=CATEGORICAL), weights.sum()
    for feature, column in enumerate(X.T):
        gain, ratio, gini = 0, 0, naive.gini(np.bincount(y, weights))
        if split := naive.best_split(column, feature in CATEGORICAL, y, weights):
            gain = naive.gain_of(split[0], y, weights) / total
            ratio = gain / naive.entropy(np.array([weights[rows].sum() for rows in [*split[0], np.isnan(column)]]))
            branches, _ = naive.best_split(column, feature in CATEGORICAL, y, weights, impurity=naive.gini)
            gini -= naive.gain_of(branches, y, weights, naive.gini) / total
        found = [scores[name][feature] for name in ("information_gain", "gain_ratio", "gini")]
        assert_allclose(found, [gain, ratio, gini], atol=1e-9)


def grown(X, y, n_threads, **policy):
    counts = np.array([-1, 3, -1, int(np.nanmax(X[:, 3])) + 1, 2])
    problem = Problem(
        X, y[:, None], None, criterion="entropy", n_classes=[3], n_categories=counts, directions=np.zeros(5)
    )
    return growing.grow_tree(problem, Policy(case_weight=1, **{"max_depth": 99} | policy), n_threads)


SHARING = {"uses_ratio": True, "shares_missing": True, "min_weight": 2, "many_categories": 10**6}


@pytest.mark.parametrize("policy", [{}, SHARING | {"least_fragment": 0.05}])
@pytest.mark.parametrize("most_categories", [9, 700])
def test_threads_change_nothing(policy, most_categories):
    X, y, _ = make_table(0, 14_000, 0.2, 3, most_categories)
    first, *others = (grown(X, y, n_threads, **policy) for n_threads in (1, 2, 5))
    assert len(first.nodes) > 1000
    for other in others:
        assert other.nodes.tobytes() == first.nodes.tobytes()
        assert_array_equal(other.values, first.values)


def test_merged_fragments_keep_each_branchs_class_weights():
    X, y, _ = make_table(0, 3000, 0.3, 3)
    whole, merged = (grown(X, y, 1, **SHARING, max_depth=1, least_fragment=least) for least in (1e-12, 2))
    assert merged.counts.sum() < 0.8 * whole.counts.sum()
    assert_allclose(merged.weights, whole.weights)
    assert_allclose(merged.values, whole.values)
    assert_allclose(node_table(merged).weights[0], 3000)


def test_error_limits_are_those_in_quinlans_book():
    errors, cases = np.array([0, 0, 0, 1.0]), np.array([6, 9, 1, 16.0])
    assert_allclose(upper_error_limits(errors, cases, 0.25) / cases, [0.206, 0.143, 0.750, 0.157], atol=0.003)
