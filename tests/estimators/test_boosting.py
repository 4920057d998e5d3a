"""Both interfaces to gradient boosting."""

import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss

from fastml.ensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from fastml.ensemble._boosting_rows import hold_out
from tests.support import BOOSTERS, output, small, table, target_for

every_booster = pytest.mark.parametrize("kind", BOOSTERS)
regressors = pytest.mark.parametrize("kind", [HistGradientBoostingRegressor, GradientBoostingRegressor])
classifiers = pytest.mark.parametrize("kind", [HistGradientBoostingClassifier, GradientBoostingClassifier])


def rounds(kind, count):
    return {"max_iter" if "Hist" in kind.__name__ else "n_estimators": count}


def one_step(kind, **parameters):
    """Each leaf then predicts its rows' mean."""
    whole = {"early_stopping": False} if "Hist" in kind.__name__ else {"max_depth": None}
    return kind(learning_rate=1.0, min_samples_leaf=1, **rounds(kind, 1), **whole, **parameters)


@regressors
def test_textbook_ages(kind):
    X, ages = [[0, 0], [0, 1], [1, 0], [1, 1]], [14, 16, 24, 26]
    model = kind(learning_rate=1.0, max_depth=1, min_samples_leaf=1, **rounds(kind, 2)).fit(X, ages)
    assert_allclose(list(model.staged_predict(X)), [[15, 15, 25, 25], ages])


@pytest.mark.parametrize(
    ("kind", "n_classes", "parameters"),
    [
        (GradientBoostingRegressor, 0, {}),
        (GradientBoostingRegressor, 0, {"loss": "absolute_error"}),
        (GradientBoostingRegressor, 0, {"loss": "huber", "alpha": 0.8}),
        (GradientBoostingRegressor, 0, {"loss": "quantile", "alpha": 0.3}),
        (GradientBoostingRegressor, 0, {"max_leaf_nodes": 5, "min_weight_fraction_leaf": 0.1}),
        (GradientBoostingRegressor, 0, {"ccp_alpha": 0.01, "min_samples_split": 0.3}),
        (GradientBoostingRegressor, 0, {"min_impurity_decrease": 0.02, "criterion": "squared_error"}),
        (GradientBoostingRegressor, 0, {"init": LinearRegression()}),
        (GradientBoostingClassifier, 2, {"init": "zero"}),
        (GradientBoostingClassifier, 2, {"loss": "exponential"}),
        (GradientBoostingClassifier, 4, {}),
        (GradientBoostingClassifier, 2, {"n_iter_no_change": 2, "tol": 0.1, "random_state": 3, "max_depth": 1}),
        (HistGradientBoostingClassifier, 2, {"early_stopping": True, "random_state": 3, "max_depth": 1}),
        (HistGradientBoostingRegressor, 0, {"loss": "poisson", "l2_regularization": 2.0}),
        (HistGradientBoostingRegressor, 0, {"interaction_cst": [[0, 1], [1, 2]]}),
        (HistGradientBoostingClassifier, 3, {"class_weight": "balanced", "max_depth": 3}),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_equals_scikit_learn_where_columns_have_few_values(kind, n_classes, parameters):
    X, signal = table(1500)
    X, y = np.round(X * 8), target_for(kind(), np.exp(signal / 2), n_classes)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    ours, theirs = (
        each(**rounds(kind, 8), **parameters).fit(X, y, weights)
        for each in (kind, getattr(sklearn.ensemble, kind.__name__))
    )
    assert_allclose(output(ours, X), output(theirs, X), atol=1e-6)
    assert_allclose(ours.train_score_, theirs.train_score_, rtol=1e-6)
    if "Hist" not in kind.__name__:
        assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-6)


def test_classic_thresholds_are_exact_among_many_values():
    x = np.random.default_rng(0).permutation(50_000) * 1.0
    model = GradientBoostingRegressor(n_estimators=1, max_depth=1).fit(x[:, None], x > 31_234)
    assert model.estimators_[0, 0].tree_.threshold[0] == 31_234.5


@regressors
def test_a_flag_in_one_row_of_a_million(kind):
    X = np.zeros((1_000_000, 2), "f4")
    X[123_456, 0] = X[999_999, 1] = 1
    assert_allclose(one_step(kind).fit(X, X @ [3, 7]).predict([[0, 0], [1, 0], [0, 1]]), [0, 3, 7], atol=1e-4)


@regressors
def test_infinities_and_missing_values_each_get_a_leaf(kind):
    X, y = np.repeat([-np.inf, 2, 3, np.inf, np.nan], 20)[:, None], np.repeat([4.0, 0, 2, 9, 6], 20)
    model = one_step(kind).fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-9)
    assert_allclose(model.predict([[1e30], [np.inf]]), [2, 9])


@regressors
def test_huge_targets_and_weights_leave_the_others_their_precision(kind):
    group = np.arange(20_000) % 50
    y = np.where(group == 0, 1e6, np.sin(group))
    weights = 10.0 ** (group % 7 - 3)
    model = one_step(kind, max_leaf_nodes=50).fit(group[:, None], y, weights)
    assert_allclose(model.predict(group[:, None]), y, atol=1e-2, rtol=1e-6)


@regressors
@pytest.mark.parametrize(("unit", "origin"), [(2.0**-40, 0), (2.0**60, 0), (1, 1.7e9)])
def test_the_targets_unit_and_origin_dont_matter(kind, unit, origin):
    X, y = table(11_000)
    plain, moved = (small(kind, **rounds(kind, 30)).fit(X, each).predict(X) for each in (y, y * unit + origin))
    assert_allclose((moved - origin) / unit, plain, atol=1e-4)


@every_booster
def test_rows_of_weight_zero_and_the_unit_of_weights_dont_matter(kind):
    X, signal = table(900)
    y, weights = target_for(kind(), signal), (np.arange(900) >= 300) * 2.0**-30
    model = small(
        kind, n_iter_no_change=3, subsample=0.8, **({"early_stopping": True} if "Hist" in kind.__name__ else {})
    )
    assert_allclose(output(clone(model).fit(X, y, weights), X), output(model.fit(X[300:], y[300:]), X), atol=1e-9)


@classifiers
def test_rare_positives_are_predicted_better_than_by_their_share(kind):
    X, signal = table(120_000)
    y = signal > np.quantile(signal, 0.999)
    model = kind(l2_regularization=float("Hist" not in kind.__name__), random_state=0).fit(X[:60_000], y[:60_000])
    constant = log_loss(y[60_000:], np.full(60_000, 0.001))
    assert log_loss(y[60_000:], model.predict_proba(X[60_000:])) < 0.5 * constant


@regressors
def test_thousands_of_categories_are_learnt_and_their_noise_is_not(kind):
    random = np.random.default_rng(0)
    X = np.column_stack([random.integers(3000, size=(120_000, 2)), random.normal(size=120_000)])
    y = random.normal(size=3000)[X[:, 0].astype(int)] + X[:, 2] + random.normal(size=len(X))
    model = kind(categorical_features=[0, 1], random_state=0).fit(X[:90_000], y[:90_000])
    assert np.mean(np.square(model.predict(X[90_000:]) - y[90_000:])) < 1.12  # The noise alone gives 1.
    assert model.feature_importances_[1] < 0.02


@regressors
def test_categories_match_by_value(kind):
    price = {"fig": 1.0, "kiwi": 9.0, "lime": 4.0}
    fruit = ["fig", "kiwi", "lime", "lime"] * 30
    model = one_step(kind).fit(pd.DataFrame({"f": fruit}), [price[each] for each in fruit])
    asked = pd.DataFrame({"f": pd.Categorical(["kiwi", "fig", "date", None], ["kiwi", "date", "fig"])})
    assert_allclose(model.predict(asked), [9, 1, 4, 4])


@every_booster
def test_monotonic_constraints(kind):
    X, signal = table(2000, missing=0.02)
    options = {"loss": "absolute_error"} if "Regressor" in kind.__name__ else {}
    model = small(kind, monotonic_cst=[1, -1, 0, 0, 0, 0], **rounds(kind, 30), **options)
    model.fit(X, target_for(model, signal, 2))
    for feature, direction in ((0, 1), (1, -1)):
        grid = X[:50].repeat(40, axis=0)
        grid[:, feature] = np.tile(np.linspace(-3, 6, 40), 50)
        steps = direction * np.diff(output(model, grid).reshape(50, 40, -1)[..., -1])
        assert steps.min() >= 0 < steps.max()


@regressors
@pytest.mark.parametrize(
    ("groups", "interacts"), [("no_interactions", False), ([[0, 2], [1]], False), ("pairwise", True)]
)
def test_interaction_constraints(kind, groups, interacts):
    X = table(2000)[0]
    model = small(kind, interaction_cst=groups).fit(X, X[:, 0] * X[:, 1])
    corners = model.predict([[a, b, 0, 0, 0, 0] for a in (-1, 1) for b in (0, 5)])
    assert (abs(corners @ [1, -1, -1, 1]) > 1e-9) == interacts


@every_booster
def test_warm_start_and_stages_equal_fits_of_that_length(kind):
    X, signal = table(500, missing=0.05)
    y, options = target_for(kind(), signal), {"subsample": 0.7, "max_features": 0.5}
    short, long = (small(kind, **rounds(kind, count), **options).fit(X, y) for count in (3, 7))
    stages = list((long.staged_predict_proba if hasattr(long, "classes_") else long.staged_predict)(X))
    assert len(stages) == 7
    assert_array_equal(stages[2], output(short, X))
    assert_array_equal(stages[6], output(long, X))
    short.set_params(warm_start=True, **rounds(kind, 7)).fit(X, y)
    assert_array_equal(output(short, X), stages[6])
    assert_allclose(short.train_score_, long.train_score_)
    assert not np.array_equal(output(clone(long).set_params(random_state=1).fit(X, y), X), stages[6])


@every_booster
def test_early_stopping_follows_the_given_rows(kind):
    X, signal = table(3000)
    y = target_for(kind(), signal)
    model = small(kind, n_iter_no_change=3, **rounds(kind, 40))
    lengths = [len(list(model.fit(X, y, X_val=X, y_val=each).staged_predict(X[:2]))) for each in (y, y[::-1])]
    assert lengths[0] == 40
    assert lengths[1] < 8


@pytest.mark.parametrize("scoring", ["neg_log_loss", lambda model, X, y: -log_loss(y, model.predict_proba(X.copy()))])
def test_scorers_see_the_users_rows_and_labels(scoring):
    X, signal = table(600)
    frame, y = pd.DataFrame(X).add_prefix("x").astype({"x1": "category"}), np.where(signal > 0.5, "yes", "no")
    by_loss, by_scorer = (
        small(HistGradientBoostingClassifier, early_stopping=True, scoring=each).fit(frame, y)
        for each in ("loss", scoring)
    )
    assert_allclose(by_scorer.validation_score_, by_loss.validation_score_)
    assert_allclose(by_scorer.train_score_, by_loss.train_score_)


@classifiers
def test_a_class_of_one_row_stays_in_training(kind):
    y = np.append(2, np.arange(11_000) % 2)
    model = small(kind, n_iter_no_change=5, min_samples_leaf=1, learning_rate=1.0).fit(y[:, None], y)
    assert model.predict([[0], [1], [2]]).tolist() == [0, 1, 2]


def test_left_out_scores_track_held_out_loss():
    X, y = table(8000)
    model = GradientBoostingRegressor(n_estimators=30, subsample=0.5, random_state=0).fit(X[:4000], y[:4000])
    held_out = [np.mean(np.square(each - y[4000:])) for each in model.staged_predict(X[4000:])]
    assert_allclose(model.oob_scores_, held_out, rtol=0.15)
    assert_allclose(model.oob_improvement_[1:], -np.diff(model.oob_scores_))


def test_monitor_and_edits_to_the_members():
    X, y = table(200)
    model = GradientBoostingRegressor().fit(X, y, monitor=lambda i, fitted, _: len(fitted.train_score_) == 5)
    stages = list(model.staged_predict(X))
    assert model.n_estimators_ == len(stages) == 5
    by_hand = model.init_.predict(X) + 0.1 * sum(tree.predict(X) for tree in model.estimators_[:, 0])
    assert_allclose(by_hand, stages[-1])
    model.estimators_ = model.estimators_[:2]
    assert_array_equal(model.predict(X), stages[1])


@every_booster
@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"interaction_cst": [[0, 9]]}, {}, "integer indices"),
        ({"monotonic_cst": [1] * 6, "categorical_features": [1]}, {}, "Categorical"),
        ({}, {"X_val": np.ones((3, 6))}, "y_val was not provided"),
        ({"n_iter_no_change": 2}, {"X_val": np.ones((3, 5)), "y_val": [0, 1, 1]}, "features"),
    ],
)
def test_refusals(kind, parameters, arguments, message):
    X, model = table(50)[0], kind(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(X, X[:, 0] > 0, **arguments)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize("seed", range(8))
def test_gains_that_round_below_zero_keep_cuts_inside_their_feature(seed):
    random = np.random.default_rng(seed)
    X = np.column_stack([random.normal(size=1000), np.where(random.random(1000) < 0.5, 1, np.nan)])
    y = np.sin(2 * X[:, 0]) + random.normal(size=1000)
    model = GradientBoostingRegressor(max_depth=6, monotonic_cst=[1, 0], random_state=0).fit(X, y)
    for member in model.estimators_[:, 0]:
        reached = np.bincount(member.apply(X), minlength=member.tree_.node_count)
        assert_array_equal(reached, member.tree_.n_node_samples * (member.tree_.children_left < 0))


def test_wide_categories_with_no_limit_on_the_leaves():
    X = np.column_stack([np.arange(200_000) % 40_000, np.arange(200_000) < 500])
    model = one_step(GradientBoostingRegressor, categorical_features=[0]).fit(X, X[:, 1])
    assert_allclose(model.predict(X), X[:, 1], atol=1e-9)


def test_a_probability_scorer_with_a_class_of_one_row():
    y = np.append(np.arange(599) % 3, 3)
    model = small(HistGradientBoostingClassifier, early_stopping=True, scoring="neg_log_loss").fit(y[:, None], y)
    assert (np.diff(model.validation_score_) > 0).all()


@pytest.mark.parametrize(("loss", "share"), [("quantile", 0.8), ("absolute_error", 0.5)])
def test_histogram_leaves_take_their_rows_quantile(loss, share):
    group = np.arange(2002) % 2
    y = np.random.default_rng(0).exponential(size=2002) + 3 * group
    model = one_step(HistGradientBoostingRegressor, loss=loss, quantile=share).fit(group[:, None], y)
    assert_allclose(model.predict([[0], [1]]), [np.quantile(y[group == each], share) for each in (0, 1)])


@regressors
def test_max_features_makes_nodes_do_without_the_best_feature(kind):
    X = np.random.default_rng(0).normal(size=(1000, 4))
    whole, part = (small(kind, max_features=share).fit(X, X[:, 0] > 0) for share in (1.0, 0.25))
    assert np.count_nonzero(part.feature_importances_) == 4
    assert part.feature_importances_[0] < whole.feature_importances_[0]


@regressors
@pytest.mark.parametrize(("groups", "interacts"), [("pairwise", False), (None, True)])
def test_pairwise_keeps_three_features_apart(kind, groups, interacts):
    X = np.random.default_rng(0).integers(2, size=(2000, 3))
    model = small(kind, interaction_cst=groups).fit(X, X.prod(axis=1))
    corners = np.indices((2, 2, 2)).reshape(3, -1).T
    assert (abs(model.predict(corners) @ (-1.0) ** corners.sum(axis=1)) > 1e-9) == interacts


@pytest.mark.parametrize("n_rows", [5_000, 150_000])
def test_held_out_rows_follow_the_classes(n_rows):
    labels = np.repeat(np.arange(4, dtype="u1"), [1, 999, 1000, n_rows - 2000])
    order, n_training = hold_out(n_rows, 0.1, labels, 0)
    assert_array_equal(np.sort(order), np.arange(n_rows))
    assert 0 in order[:n_training]
    assert_allclose(np.bincount(labels[order[n_training:]]), np.bincount(labels) / 10, atol=1)


@pytest.mark.parametrize(("loss", "factor"), [("log_loss", 1), ("exponential", 2)])
def test_log_probabilities_stay_finite(loss, factor):
    X, y = np.arange(40.0)[:, None], np.arange(40) // 20
    model = GradientBoostingClassifier(loss=loss, n_estimators=1, learning_rate=1000).fit(X, y)
    log_odds = factor * model.decision_function(X)
    assert np.abs(log_odds).min() > 800
    assert_allclose(model.predict_log_proba(X), -np.logaddexp(0, log_odds[:, None] * [1, -1]))
