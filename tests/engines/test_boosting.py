"""The boosting engine against brute force, and its layouts against each other."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml._engines.boosting import bundles, columns, layout
from fastml._engines.boosting.edges import choose_edges, dense_keys
from fastml._engines.trees.store import FEATURE_MASK
from fastml.ensemble import GradientBoostingRegressor, HistGradientBoostingClassifier, HistGradientBoostingRegressor
from tests.naive import boosting as naive
from tests.support import table, target_for

both_interfaces = pytest.mark.parametrize(
    "new_model",
    [
        lambda **more: HistGradientBoostingRegressor(max_iter=4, min_samples_leaf=3, random_state=0, **more),
        lambda **more: GradientBoostingRegressor(
            n_estimators=4, max_depth=5, min_samples_leaf=3, random_state=0, **more
        ),
    ],
    ids=["hist", "classic"],
)


@given(
    seed=st.integers(0, 10**6),
    n_rows=st.integers(20, 90),
    n_columns=st.integers(3, 10),
    loss=st.sampled_from(["squared_error", "poisson", "gamma", "binomial", "multinomial"]),
    missing=st.sampled_from([0, 0.2]),
    min_leaf=st.integers(1, 6),
    l2=st.sampled_from([0, 1.5]),
)
def test_scores_equal_brute_force(seed, n_rows, n_columns, loss, missing, min_leaf, l2):
    X, signal = table(n_rows, n_columns, seed, missing)
    weights = np.random.default_rng(seed).uniform(0.5, 2, n_rows)
    options = {"max_iter": 2, "max_leaf_nodes": 4, "min_samples_leaf": min_leaf, "l2_regularization": l2}
    if loss.endswith("nomial"):
        model = HistGradientBoostingClassifier(**options)
        y = target_for(model, signal, 2 if loss == "binomial" else 3)
    else:
        model, y = HistGradientBoostingRegressor(loss, **options), np.exp(signal)
    model.fit(X, y, weights)
    start = np.tile(model._baseline, (n_rows, 1))
    assert_allclose(weights @ naive.derivatives(loss, y, start)[0], 0, atol=1e-9)
    rules = {"min_leaf": min_leaf, "l2": l2, "max_step": np.inf if loss == "squared_error" else 10}
    expected = naive.boost(X, y, weights, start, loss, n_rounds=2, rate=0.1, n_leaves=4, **rules)
    assert_allclose(model._raw_predict(X), expected, atol=1e-9)


@given(st.integers(0, 10**6), st.integers(1, 3000), st.integers(2, 255), st.sampled_from(["f4", "f8"]))
def test_bins(seed, n_rows, max_bins, dtype):
    random = np.random.default_rng(seed)
    values = random.standard_cauchy(n_rows).round(random.integers(4)).astype(dtype)
    odd = random.random(n_rows) < random.random() ** 2
    values[odd] = random.choice([0, np.nan, np.inf, -np.inf], odd.sum(), p=random.dirichlet([0.3] * 4))
    edges, keys = choose_edges(np.sort(values), np.array([0, n_rows]), n_rows, max_bins, 5), np.empty(n_rows, "u1")
    dense_keys(values, edges.edges, edges.bin_starts, keys)
    uppers, present = edges.edges[1 : edges.bin_starts[1]], ~np.isnan(values)
    assert_array_equal(keys, present * (1 + uppers.searchsorted(values)))
    n_distinct = len(np.unique(values[present]))
    assert len(np.unique(keys[present])) == len(uppers) <= max_bins
    assert len(uppers) == n_distinct or n_distinct > max_bins


def wide_table(n_rows):
    X, signal = table(n_rows, 70, missing=0.01)
    X[:, 20:] *= np.random.default_rng(1).random((n_rows, 50)) < 0.05
    return X, signal + 3 * np.nan_to_num(X[:, 30] - X[:, 69])


@both_interfaces
@pytest.mark.parametrize("n_rows", [300, 12_000])
def test_dense_listed_and_sparse_columns_give_the_same_trees(new_model, n_rows, monkeypatch):
    X, y = wide_table(n_rows)
    listed, sparse = (new_model().fit(form, y).predict(X) for form in (X, scipy.sparse.csr_array(X)))
    monkeypatch.setattr("fastml._engines.boosting.layout._COST_OF_A_BAND", np.inf)
    assert_array_equal(listed, new_model().fit(X, y).predict(X))
    assert_array_equal(listed, sparse)


@both_interfaces
@pytest.mark.parametrize("n_threads", [1, 3, 7])
def test_threads_and_the_pool_change_nothing(new_model, n_threads, monkeypatch):
    X, y = wide_table(40_000)
    X[:, 4] = np.arange(len(X)) % 700
    model = new_model(subsample=0.7, categorical_features=[1, 4])
    expected = model.fit(X, y + X[:, 4] % 2).predict(X), model.train_score_
    monkeypatch.setattr("fastml._base.tree_backed.thread_count", lambda _: n_threads)
    monkeypatch.setattr("fastml._engines.boosting.workspace._POOL_BYTES", 0)
    assert_array_equal(model.fit(X, y + X[:, 4] % 2).predict(X), expected[0])
    assert_array_equal(model.train_score_, expected[1])


@pytest.mark.parametrize("share", [0.5, 0.01])
@pytest.mark.parametrize("n_columns", [3, 15, 40])
def test_narrow_words_add_up_to_the_cells_of_listed_rows(share, n_columns, monkeypatch):
    """Listed columns never use narrow words. Rare positives fill their fields early."""
    X, signal = table(150_000, n_columns)
    X, y = X * (np.random.default_rng(0).random(X.shape) < 0.2), signal > np.quantile(signal, 1 - share)
    model = HistGradientBoostingClassifier(max_iter=6, early_stopping=False)
    monkeypatch.setattr("fastml._engines.boosting.layout._COST_OF_A_BAND", np.inf)
    assert_array_equal(*(model.fit(form, y).decision_function(X) for form in (X, scipy.sparse.csr_array(X))))


@pytest.mark.parametrize("share", [0.5, 0.001])
def test_coarse_cells_give_the_steps_of_fine_ones(share, monkeypatch):
    random = np.random.default_rng(0)
    X = random.integers(6, size=(200_000, 1))
    y, model = random.random(len(X)) < share * (X[:, 0] + 1) / 3.5, HistGradientBoostingClassifier(early_stopping=False)
    coarse = model.fit(X, y).decision_function(X[:99])
    monkeypatch.setattr("fastml._engines.boosting.workspace._EVEN_WEIGHTS", 0)
    assert 0 < np.abs(coarse - model.fit(X, y).decision_function(X[:99])).max() < 2e-3


@both_interfaces
@pytest.mark.parametrize("form", [np.asarray, lambda X: X.astype("f4"), scipy.sparse.csc_array])
def test_the_loop_and_the_predictor_route_rows_alike(new_model, form):
    X, y = wide_table(9000)
    X[::50, 0], X[1::50, 3] = np.inf, -np.inf
    model, seen = new_model(n_iter_no_change=9), []
    model.fit(form(X[:6000]), y[:6000], X_val=form(X[6000:]), y_val=y[6000:])
    squares = np.square(model.predict(X) - y)
    if isinstance(model, GradientBoostingRegressor):
        seen = [model.train_score_[-1], squares[6000:].mean()]
    else:
        seen = [-2 * model.train_score_[-1], -2 * model.validation_score_[-1]]
    assert_allclose(seen, [squares[:6000].mean(), squares[6000:].mean()], rtol=1e-12)


@both_interfaces
@pytest.mark.parametrize(("n_rows", "n_flags", "categorical"), [(700, 5, None), (9000, 90, [3, 4]), (9000, 0, None)])
def test_bundles_change_nothing(new_model, n_rows, n_flags, categorical, monkeypatch):
    random = np.random.default_rng(0)
    X, signal = table(n_rows, 3, missing=0.05)
    codes = np.where(random.random((n_rows, 4)) < 0.05, np.nan, random.integers(5, size=(n_rows, 4)))
    X = np.hstack([X, codes, np.eye(30)[random.integers(30, size=n_rows)], random.random((n_rows, n_flags)) < 0.4])
    y = signal + np.nan_to_num(X[:, 3:]) @ random.normal(size=X.shape[1] - 3)
    options = {"categorical_features": categorical, "max_leaf_nodes": 30}
    alone, found = new_model(**options).fit(X, y), []
    monkeypatch.setattr(bundles, "_MIN_ROWS_PER_LEAF", 1)
    monkeypatch.setattr(layout, "find_bundles", lambda *given: found.extend(bundles.find_bundles(*given)) or found)
    assert_array_equal(new_model(**options).fit(X, y).predict(X), alone.predict(X))
    assert max(len(bundle.members) for bundle in found) > 20


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("patience", [None, 9])
def test_values_read_in_place_give_the_same_trees(order, patience, monkeypatch):
    X, signal = table(6000, missing=0.05)
    model = GradientBoostingRegressor(n_estimators=4, n_iter_no_change=patience, random_state=0)
    from_copy = model.fit(X.repeat(2, axis=1)[:, ::2], signal).predict(X)
    monkeypatch.setattr(columns, "_MAX_COPIED_BYTES", 0)
    assert_array_equal(model.fit(X.copy(order), signal).predict(X), from_copy)


@both_interfaces
@given(
    seed=st.integers(0, 10**6),
    groups=st.lists(st.sets(st.integers(0, 5), min_size=1, max_size=4), min_size=1, max_size=4) | st.just("pairwise"),
    share=st.sampled_from([0.2, 1.0]),
)
def test_each_path_stays_in_one_interaction_group(new_model, seed, groups, share):
    X, signal = table(200, 6, seed, missing=0.1)
    model = new_model(interaction_cst=groups, max_features=share).fit(X, signal + np.nansum(X, axis=1) ** 2)
    for tree in model._fitted_trees():
        pending = [(0, set())]
        for index, used in pending:
            skip, feature = tree.nodes["skip"][index], tree.nodes["test"][index] & FEATURE_MASK
            if skip:
                pending += [(index + 1, used | {feature}), (index + skip, used | {feature})]
            elif groups == "pairwise":
                assert len(used) <= 2
            else:
                assert any(used <= group for group in [*groups, set(range(6)).difference(*groups)])
