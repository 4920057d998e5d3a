"""Votes, importances, proximities, quantiles and isolation."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import shap
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.metrics import roc_auc_score

from fastml._engines.forests import proximity
from fastml.ensemble import ExtraTreesRegressor, IsolationForest, RandomForestClassifier, RandomForestRegressor
from tests.support import FORESTS, small, table, target_for

every_forest = pytest.mark.parametrize("kind", FORESTS)


@pytest.mark.parametrize("voting", ["hard", "weighted", "veto"])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_votes_are_counted_as_by_hand(voting, n_outputs):
    X, signal = table(400)
    y = np.column_stack([signal > 0.5, X[:, 3] > 0])[:, :n_outputs].squeeze()
    model = RandomForestClassifier(41, max_depth=4, voting=voting, oob_score=True, random_state=0).fit(X, y)
    votes = np.array([tree.predict(X) for tree in model]).reshape(41, 400, -1)
    is_out = np.array([~np.isin(np.arange(400), rows) for rows in model.estimators_samples_])
    accuracies = np.array([(each == y.reshape(400, -1))[rows].mean() for each, rows in zip(votes, is_out, strict=True)])
    weights = accuracies if voting == "weighted" else np.ones(41)
    if voting == "weighted":
        assert_allclose(model.estimator_weights_, accuracies)
    shares, least = np.average(votes, axis=0, weights=weights), 0.999 if voting == "veto" else 0.5
    assert_allclose(np.array(model.predict_proba(X))[..., 1].T, shares.squeeze())
    assert_array_equal(model.predict(X), shares.squeeze() > least)
    out_shares = np.einsum("t,tr,tro->ro", weights, is_out, votes) / (weights @ is_out)[:, None]
    assert_allclose(model.oob_decision_function_[:, 1], out_shares.squeeze())
    assert model.oob_score_ == pytest.approx(((out_shares > least) == y.reshape(400, -1)).all(axis=1).mean())


def test_voting_can_change_after_the_fit_where_it_needs_nothing_more():
    X, signal = table(200)
    model = small(RandomForestClassifier, max_depth=2).fit(X, target_for(RandomForestClassifier(), signal))
    soft = model.predict_proba(X)
    assert (
        set(model.set_params(voting="hard").predict_proba(X).ravel())
        <= set(np.arange(6) / 5)
        < set(np.r_[soft.ravel(), np.arange(6) / 5])
    )
    for voting, message in {"weighted": "Fit again", "veto": "two classes", "loud": "one of"}.items():
        with pytest.raises(ValueError, match=message):
            model.set_params(voting=voting).predict(X)
    with pytest.raises(ValueError, match="bootstrap"):
        RandomForestClassifier(voting="weighted", bootstrap=False).fit(X, signal > 0)


@every_forest
def test_permutation_importance_equals_shuffling_by_hand_and_ignores_row_ids(kind):
    X, signal = table(1500, missing=0.03)
    X[:, 5], model = np.arange(1500), small(kind, n_estimators=30, bootstrap=True, categorical_features=[1])
    y, random, rises = target_for(model, signal), np.random.default_rng(0), np.zeros(6)
    found = model.fit(X, y).oob_permutation_importance(X, y)
    for tree, drawn in zip(model, model.estimators_samples_, strict=True):
        rows = np.setdiff1d(np.arange(1500), drawn)
        for feature in range(6):
            shuffled = X[rows]
            shuffled[:, feature] = random.permutation(shuffled[:, feature])
            gaps = np.array([tree.predict(each) - y[rows] for each in (X[rows], shuffled)])
            rises[feature] += np.diff((gaps != 0 if is_classifier(model) else gaps**2).mean(axis=1))[0] / 30
    assert_allclose(found, rises, atol=0.05 * rises.max())
    assert abs(found[5]) / found.sum() < model.feature_importances_[5] / 3


def test_permutation_importance_takes_the_fits_own_input_only():
    (X, y), weights = table(300), np.arange(300) % 3 * 1.0
    model = small(RandomForestRegressor).fit(X, y, weights)
    found = model.oob_permutation_importance(X, y, weights)
    y[weights == 0] = 99
    assert_array_equal(
        model.set_params(n_jobs=1).oob_permutation_importance(scipy.sparse.csc_array(X), y, weights), found
    )
    assert not np.array_equal(model.oob_permutation_importance(X, y), found)
    with pytest.raises(ValueError, match="another number"):
        model.oob_permutation_importance(np.r_[X, X], np.r_[y, y])
    with pytest.raises(ValueError, match="bootstrap"):
        small(ExtraTreesRegressor).fit(X, y).oob_permutation_importance(X, y)


@every_forest
@pytest.mark.parametrize("n_others", [1, 70, 4200])
def test_proximity_is_the_share_of_common_leaves(kind, n_others, monkeypatch):
    X, signal = table(4200)
    model = small(kind, min_samples_leaf=3).fit(X[:900], target_for(kind(), signal)[:900])
    leaves, found = model.apply(X), model.proximity(X[:900], X[-n_others:])
    assert found.has_sorted_indices
    assert found.data.min() > 0
    assert_array_equal(found.toarray(), (leaves[:900, None] == leaves[-n_others:]).mean(axis=2))
    assert_array_equal(model.proximity(X[:50]).diagonal(), 1)
    monkeypatch.setattr(proximity, "MAX_ENTRIES", found.nnz - 1)
    with pytest.raises(ValueError, match="entries"):
        model.proximity(X[:900], X[-n_others:])


@pytest.mark.parametrize("kind", [RandomForestRegressor, ExtraTreesRegressor])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_samples_leaf": 30},
        {"max_depth": 5, "criterion": "poisson"},
        {"max_depth": 4, "criterion": "absolute_error"},
    ],
)
@pytest.mark.parametrize("n_columns", [1, 6])
def test_quantiles_hold_their_levels_under_skewed_and_uneven_noise(kind, options, n_columns):
    random, levels = np.random.default_rng(0), np.array([0.05, 0.5, 0.95])
    X = random.random((7000, n_columns))
    y = 3 * X[:, 0] + (0.2 + X[:, 0]) * random.exponential(size=7000)
    model = kind(60, random_state=0, **options).fit(X[:3000], y[:3000])
    found = model.predict_quantiles(X[3000:], levels)
    assert_allclose((y[3000:, None] <= found).mean(axis=0), levels, atol=0.04)
    widths = found[:, 2] - found[:, 0]
    assert widths[X[3000:, 0] > 0.8].mean() > 1.8 * widths[X[3000:, 0] < 0.2].mean()


def test_quantiles_are_ordered_and_keep_to_the_targets_range_and_whole_numbers():
    X, signal = table(2000, missing=0.05)
    y = np.maximum(signal * 3, 0).round()
    model = small(RandomForestRegressor, min_samples_leaf=9).fit(X, y)
    found = model.predict_quantiles(X, np.linspace(0, 1, 21))
    assert (np.diff(found) >= 0).all()
    assert set(found.ravel()) <= set(range(int(y.max()) + 1))
    assert_array_equal(
        model.set_params(n_jobs=1).predict_quantiles(scipy.sparse.csr_array(X), [1, 0.5]), found[:, [20, 10]]
    )
    assert len(pickle.dumps(model._calibration)) < 3000
    for bad in (1.1, [np.nan], [[0.5]]):
        with pytest.raises(ValueError, match="from 0 to 1"):
            model.predict_quantiles(X, bad)


def with_anomalies(n_rows=2000):
    X = np.random.default_rng(0).normal(size=(n_rows, 5))
    X[:40] *= 3
    return X, np.arange(n_rows) < 40


@pytest.mark.parametrize(
    "options", [{}, {"max_samples": 0.5}, {"max_samples": 16}, {"max_features": 2}, {"contamination": 0.1}]
)
def test_isolation_scores_are_scikit_learns_up_to_chance(options):
    X, _ = with_anomalies()
    X[::7, 1] = np.nan
    ours, theirs = (
        kind(n_estimators=400, random_state=0, **options).fit(X)
        for kind in (IsolationForest, sklearn.ensemble.IsolationForest)
    )
    assert np.abs(ours.score_samples(X) - theirs.score_samples(X)).mean() < 0.008
    assert ours.offset_ == pytest.approx(theirs.offset_, abs=0.01)
    assert ours.get_params() == theirs.get_params() | {"categorical_features": None}


@pytest.mark.parametrize("n_rows", [1, 2, 10, 300])
@pytest.mark.parametrize("options", [{}, {"bootstrap": True}, {"contamination": 0.2}])
def test_identical_rows_are_not_anomalies(n_rows, options):
    X = np.full((n_rows, 3), 2.5)
    model = IsolationForest(random_state=0, **options).fit(X)
    assert_array_equal(model.score_samples(X), -0.5)
    assert_array_equal(model.predict(X), 1)


def test_isolation_reads_any_table():
    X, is_odd = with_anomalies()
    for each in (X + 1.7e12, X * 1e-200, np.where(np.abs(X) > 4, X * np.inf, X), np.c_[X, np.zeros((2000, 300))]):
        assert roc_auc_score(is_odd, -IsolationForest(random_state=0).fit(each).score_samples(each)) > 0.93
    thin = scipy.sparse.random_array((400, 300), density=0.01, rng=0)
    dense, sparse = (
        IsolationForest(max_features=0.7, random_state=0).fit(each).score_samples(each)
        for each in (thin.toarray(), thin)
    )
    assert_array_equal(dense, sparse)
    frame = pd.DataFrame({"kind": np.where(is_odd, "rare", "usual"), "shop": [f"s{i % 90}" for i in range(2000)]})
    model = IsolationForest(random_state=0).fit(frame)
    assert roc_auc_score(is_odd, -model.score_samples(frame)) > 0.99
    assert model.predict(frame[-5:].assign(kind="new")).tolist() == [-1] * 5


def test_isolation_draws():
    X, is_odd = with_anomalies()
    model = IsolationForest(n_estimators=6, max_features=3, random_state=0).fit(X, sample_weight=~is_odd)
    assert all(len(set(rows)) == 256 and rows.min() >= 40 for rows in model.estimators_samples_)
    depths = [tree.predict(X[:, columns]) for tree, columns in zip(model, model.estimators_features_, strict=True)]
    assert_allclose(model.score_samples(X), -(2.0 ** -(1 + np.mean(depths, axis=0))))
    grown = IsolationForest(n_estimators=2, max_features=3, random_state=0, warm_start=True)
    grown.fit(X, sample_weight=~is_odd).set_params(n_estimators=6).fit(X, sample_weight=~is_odd)
    assert_array_equal(grown.score_samples(X), model.score_samples(X))
    assert len(set(IsolationForest(bootstrap=True).fit(X[:256]).estimators_samples_[0])) < 200


def test_shap_explains_an_isolation_forests_depths():
    X = with_anomalies()[0].astype("f4")
    model = IsolationForest(n_estimators=10, max_features=4, random_state=0).fit(X)
    explainer = shap.TreeExplainer(model)
    depths = explainer.shap_values(X[:50]).sum(axis=1) + explainer.expected_value
    assert np.ptp(depths / np.log2(-model.score_samples(X[:50]))) < 1e-6


@pytest.mark.parametrize("kind", [RandomForestRegressor, RandomForestClassifier])
@pytest.mark.parametrize("rows_per_id", [1, 3])
def test_a_column_of_text_ids_does_no_harm(kind, rows_per_id):
    X, signal = table(3000)
    X, y = pd.DataFrame(X).add_prefix("x"), target_for(kind(), signal, 2)
    with_ids = X.assign(id=[f"u{i // rows_per_id}" for i in range(3000)])
    plain, model = (kind(30, random_state=0).fit(each[:2000], y[:2000]) for each in (X, with_ids))
    assert model.score(with_ids[2000:], y[2000:]) > plain.score(X[2000:], y[2000:]) - 0.02
    importances = model.oob_permutation_importance(with_ids[:2000], y[:2000])
    assert abs(importances[-1]) < 0.03 * importances[0]


@pytest.mark.parametrize(
    ("model", "spread"),
    [
        (RandomForestRegressor(monotonic_cst=[1, 0, 0, 0]), 0),
        (RandomForestRegressor(max_samples=10.0), 0),
        (RandomForestRegressor(bootstrap=False), 0),
        (ExtraTreesRegressor(), 2),
    ],
)
def test_intervals_where_leaves_flatter_their_rows(model, spread):
    random = np.random.default_rng(0)
    X = random.normal(size=(5000, 4))
    y = 2 * X[:, 0] + random.normal(size=5000)
    model.set_params(random_state=0).fit(
        X[:2000], y[:2000], np.exp(spread * random.normal(size=2000)) if spread else None
    )
    low, high = model.predict_quantiles(X[2000:], [0.05, 0.95]).T
    assert ((low <= y[2000:]) & (y[2000:] <= high)).mean() == pytest.approx(0.9, abs=0.06)


def test_quantiles_follow_trees_that_were_grown_on_other_targets():
    X, y = table(500)
    model = RandomForestRegressor(70, warm_start=True, min_samples_leaf=5, random_state=0).fit(X, y.round())
    low, high = model.set_params(n_estimators=140).fit(X, y + 100).predict_quantiles(X, [0.2, 0.8]).T
    assert low.max() < 10
    assert high.min() > 90
    assert (high != high.round()).any()


def test_large_groups_of_identical_rows_and_ids_make_no_anomalies():
    for n_groups in (2, 4):
        assert_array_equal(IsolationForest(random_state=0).fit_predict(np.arange(1000)[:, None] % n_groups), 1)
    X = pd.DataFrame({"x": with_anomalies()[0][:, 0], "id": [f"u{i}" for i in range(2000)]})
    assert (IsolationForest(random_state=0).fit_predict(X) < 0).mean() < 0.3


@pytest.mark.parametrize("kind", [RandomForestRegressor, RandomForestClassifier])
def test_many_categories_that_matter_are_still_used(kind):
    codes = np.random.default_rng(0).integers(300, size=(3000, 1))
    model = kind(30, categorical_features=[0], random_state=0).fit(codes[:2000], codes[:2000, 0] % 40)
    assert model.score(codes[2000:], codes[2000:, 0] % 40) > 0.98


@pytest.mark.parametrize(("size", "bootstrap"), [(2, False), (5, False), (4, True)])
def test_isolation_trees_draw_rows_as_numpy_would(size, bootstrap):
    weights, random = np.array([30, 0, 1, 2, 0.5, 8, 1, 0]), np.random.default_rng(0)
    model = IsolationForest(n_estimators=3000, max_samples=size, bootstrap=bootstrap, random_state=0)
    samples = np.array(model.fit(table(8)[0], sample_weight=weights).estimators_samples_)
    wanted = np.array([random.choice(8, size, bootstrap, weights / weights.sum()) for _ in range(10_000)])
    assert_allclose(np.bincount(samples.ravel()) / 3000, np.bincount(wanted.ravel()) / 10_000, atol=0.05)
    assert weights[samples].all()
    assert bootstrap or np.diff(samples).all()
