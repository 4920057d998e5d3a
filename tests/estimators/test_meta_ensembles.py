"""AdaBoost and bagging, over fastml's trees and over other estimators."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression, Perceptron
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from fastml.ensemble import AdaBoostClassifier, AdaBoostRegressor, BaggingClassifier, BaggingRegressor
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor
from tests.support import META, output, small, table, target_for


class PlainClassifier(DecisionTreeClassifier):
    """A subclass, which ensembles treat like any other estimator."""


class PlainRegressor(DecisionTreeRegressor):
    pass


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("estimator", [None, LogisticRegression(C=1e3)])
def test_adaboost_equals_scikit_learns(n_classes, estimator):
    X, signal = table(800)
    y = np.array(list("abcd"))[target_for(AdaBoostClassifier(), signal, n_classes)]
    weights = np.random.default_rng(0).uniform(0.5, 2, 800)
    ours, theirs = (
        kind(estimator, n_estimators=12, learning_rate=0.7).fit(X, y, weights)
        for kind in (AdaBoostClassifier, sklearn.ensemble.AdaBoostClassifier)
    )
    assert_allclose(ours.estimator_weights_, theirs.estimator_weights_, rtol=1e-6)
    for method in ("decision_function", "predict_proba"):
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-6)
    assert_allclose(list(ours.staged_score(X, y)), list(theirs.staged_score(X, y)))


def test_stumps_on_a_large_table_are_the_exact_best():
    X, signal = table(30_000, 9)
    ours, theirs = (
        kind(n_estimators=6).fit(X, signal > 0.5) for kind in (AdaBoostClassifier, sklearn.ensemble.AdaBoostClassifier)
    )
    assert_allclose(ours.estimator_errors_, theirs.estimator_errors_)


@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
def test_adaboost_regression_takes_the_weighted_median(loss):
    X, y = table(600)
    model = AdaBoostRegressor(n_estimators=15, loss=loss, random_state=0).fit(X, y)
    each = np.array([member.predict(X) for member in model])
    expected = np.quantile(each, 0.5, axis=0, weights=model.estimator_weights_, method="inverted_cdf")
    assert_array_equal(model.predict(X), expected)
    theirs = sklearn.ensemble.AdaBoostRegressor(n_estimators=15, loss=loss, random_state=0).fit(X, y)
    assert model.score(X, y) > theirs.score(X, y) - 0.05
    assert model.estimator_errors_.mean() == pytest.approx(theirs.estimator_errors_.mean(), abs=0.05)


@pytest.mark.parametrize("kind", [AdaBoostClassifier, AdaBoostRegressor])
@pytest.mark.parametrize("rate", [30.0, 1e308])
@pytest.mark.filterwarnings("error")
def test_weights_stay_finite_at_any_learning_rate(kind, rate):
    X, signal = table(300)
    model = kind(learning_rate=rate, random_state=0).fit(X, target_for(kind(), signal))
    assert len(model) > 1
    assert np.isfinite(model.estimator_weights_.sum())
    assert np.isfinite(output(model, X)).all()


@pytest.mark.parametrize(
    ("kind", "tree", "plain", "options"),
    [
        (AdaBoostClassifier, DecisionTreeClassifier, PlainClassifier, {}),
        (AdaBoostRegressor, DecisionTreeRegressor, PlainRegressor, {}),
        (BaggingClassifier, DecisionTreeClassifier, PlainClassifier, {"max_features": 4, "oob_score": True}),
        (BaggingRegressor, DecisionTreeRegressor, PlainRegressor, {"bootstrap_features": True, "oob_score": True}),
        (BaggingRegressor, DecisionTreeRegressor, PlainRegressor, {"bootstrap": False, "max_samples": 150}),
    ],
)
@pytest.mark.usefixtures("_stays_sparse")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.filterwarnings("ignore:Some inputs", "ignore:When fitting")
def test_the_short_cut_for_trees_equals_fitting_each(kind, tree, plain, options, form):
    X, signal = table(250, missing=0.03)
    X, y, weights = form(X), target_for(kind(), signal), np.arange(250) % 9 * np.linspace(1, 2, 250)
    fast, slow = (small(kind, estimator=each(max_depth=1), **options).fit(X, y, weights) for each in (tree, plain))
    assert_allclose(output(fast, X), output(slow, X))
    assert_allclose(fast.feature_importances_, slow.feature_importances_)
    assert getattr(fast, "oob_score_", 0) == pytest.approx(getattr(slow, "oob_score_", 0))


@pytest.mark.parametrize("kind", META)
def test_frames_with_text_and_gaps(kind):
    fruit = np.array(["fig", "kiwi", "lime", None] * 50)
    frame = pd.DataFrame({"noise": np.where(np.arange(200) % 7, np.arange(200) % 3, np.nan), "fruit": fruit})
    y = np.array([1, 0, 1, 0] * 50)
    assert_array_equal(small(kind).fit(frame, y).predict(frame), y)


def test_bagged_members_take_their_own_columns():
    X, y = table(400)
    model = BaggingRegressor(DecisionTreeRegressor(categorical_features=[1, 4]), max_features=3, random_state=0).fit(
        X, y
    )
    pairs = zip(model, model.estimators_features_, strict=True)
    assert_allclose(model.predict(X), np.mean([member.predict(X[:, columns]) for member, columns in pairs], axis=0))
    assert_array_equal(
        clone(model[0]).fit(X[:, model.estimators_features_[0]], y).is_categorical_, model[0].is_categorical_
    )
    model.estimators_features_[0] = np.array([0, 2, 99])
    with pytest.raises(ValueError, match="other features"):
        model.predict(X)


def test_members_were_fitted_on_the_reported_draws():
    X, y = table(100)
    model = BaggingRegressor(LinearRegression(), 3, max_samples=0.5, max_features=0.5, random_state=0).fit(X, y)
    for member, rows, columns in zip(model, model.estimators_samples_, model.estimators_features_, strict=True):
        assert (len(rows), len(columns)) == (50, 3)
        assert_allclose(member.coef_, LinearRegression().fit(X[rows][:, columns], y[rows]).coef_)


@pytest.mark.parametrize("estimator", [None, KNeighborsClassifier(1), Perceptron(), LogisticRegression()])
@pytest.mark.filterwarnings("ignore:Some inputs", "ignore:divide by zero")
def test_a_class_that_some_members_never_draw(estimator):
    y = np.append(0, 1 + np.arange(60) % 2)
    X = np.eye(3)[y] * 9
    model = BaggingClassifier(estimator, oob_score=True, random_state=0).fit(X, y)
    assert any(0 not in rows for rows in model.estimators_samples_)
    assert_array_equal(model.predict(X[1:]), y[1:])
    assert_allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))
    assert model.oob_score_ > 0.97


@pytest.mark.parametrize("estimator", [None, LinearRegression()])
def test_out_of_bag_skips_rows_that_every_member_drew(estimator):
    X = (np.arange(200.0) % 2)[:, None]
    with pytest.warns(UserWarning, match="do not have OOB"):
        model = BaggingRegressor(estimator, 3, oob_score=True, random_state=0).fit(X, 100 + X[:, 0])
    assert model.oob_score_ == pytest.approx(1)
    assert np.isnan(model.oob_prediction_).any()


@pytest.mark.parametrize("estimator", [None, LinearRegression()])
def test_warm_start_and_jobs_change_nothing(estimator):
    X, y = table(3000)
    model = BaggingRegressor(estimator, 6, max_features=0.7, n_jobs=1, random_state=0)
    grown = clone(model).set_params(n_estimators=2, n_jobs=2, warm_start=True).fit(X, y)
    assert_allclose(grown.set_params(n_estimators=6).fit(X, y).predict(X), model.fit(X, y).predict(X), rtol=1e-12)
    assert_array_equal(grown.estimators_samples_, model.estimators_samples_)


@pytest.mark.parametrize("tree", [DecisionTreeRegressor, PlainRegressor])
def test_routed_weights_reach_the_members(tree):
    X, y = table(200)
    with sklearn.config_context(enable_metadata_routing=True):
        model = BaggingRegressor(tree().set_fit_request(sample_weight="trust")).fit(X, y, trust=1.0 * (y > 0))
        assert model.predict(X).min() > 0


def test_other_members_keep_their_rows_of_weight_zero():
    X = table(200)[0]
    model = AdaBoostClassifier(SVC(kernel="precomputed", C=100), n_estimators=3)
    assert model.fit(X @ X.T, X[:, 0] > 0, np.arange(200) < 199).score(X @ X.T, X[:, 0] > 0) > 0.9


@pytest.mark.parametrize("estimator", [None, LinearRegression()])
def test_a_warm_start_refuses_other_outputs(estimator):
    X, y = table(50)
    model = BaggingRegressor(estimator, n_estimators=2, warm_start=True).fit(X, y)
    before = model.predict(X)
    with pytest.raises(ValueError, match="same outputs"):
        model.set_params(n_estimators=3).fit(X, np.c_[y, y])
    assert_array_equal(model.predict(X), before)
