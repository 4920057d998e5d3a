import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.metrics import mean_absolute_error

from fastml.ensemble import ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor
from tests.support import FORESTS, assert_same_trees, output, small, table, target_for

every_forest = pytest.mark.parametrize("kind", FORESTS)


def smooth(random, n_rows):
    X = random.random((n_rows, 3))
    return X, np.sin(6 * X[:, 0]) + X[:, 1] * X[:, 2]


def heavy_tailed(random, n_rows):
    X = random.lognormal(0, 2, (n_rows, 3))
    return X, np.log(X[:, 0]) + 3 * (X[:, 1] > 100) + random.normal(0, 0.1, n_rows)


def mixed(random, n_rows):
    return table(n_rows, missing=0.05)


@every_forest
@pytest.mark.parametrize("make", [smooth, heavy_tailed, mixed])
def test_as_accurate_as_scikit_learn(kind, make):
    X, signal = make(np.random.default_rng(0), 12_000)
    y, errors = target_for(kind(), signal), []
    for each in (kind, getattr(sklearn.ensemble, kind.__name__)):
        predicted = output(each(40, random_state=0, n_jobs=-1).fit(X[:4000], y[:4000]), X[4000:])
        errors.append(np.sqrt(np.mean((predicted - (np.eye(3)[y] if is_classifier(kind()) else y)[4000:]) ** 2)))
    assert errors[0] < 1.05 * errors[1]


def test_the_last_thousandth_of_a_heavy_tail_is_resolved():
    X, y = np.sort(np.random.default_rng(0).lognormal(0, 2, 30_000))[:, None], 1.0 * (np.arange(30_000) >= 29_987)
    assert_array_equal(RandomForestRegressor(2, bootstrap=False).fit(X, y).predict(X), y)


@every_forest
@pytest.mark.usefixtures("_stays_sparse")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_out_of_bag_estimates_use_the_trees_that_did_not_draw_the_row(kind, form):
    X, signal = table(700)
    y, weights = target_for(kind(), signal), 1.0 * (np.arange(700) % 7 < 6)
    model = small(kind, n_estimators=40, bootstrap=True, oob_score=True).fit(form(X), y, weights)
    is_out = np.array([~np.isin(np.arange(700), drawn) for drawn in model.estimators_samples_])
    assert is_out[:, weights == 0].all()
    outputs = np.array([output(member, X).reshape(700, -1) for member in model])
    expected = (outputs * is_out[..., None]).sum(axis=0) / is_out.sum(axis=0)[:, None]
    if is_classifier(model):
        assert_allclose(model.oob_decision_function_, expected)
        assert model.oob_score_ == pytest.approx(
            np.average(model.oob_decision_function_.argmax(axis=1) == y, weights=weights)
        )
    else:
        assert_allclose(model.oob_prediction_, expected[:, 0])
        assert model.oob_score_ == pytest.approx(sklearn.metrics.r2_score(y, expected, sample_weight=weights))


def test_rows_that_every_tree_drew_are_left_out_of_the_score():
    X = np.arange(300.0)[:, None] % 2
    with pytest.warns(UserWarning, match="do not have OOB scores"):
        model = RandomForestRegressor(2, oob_score=mean_absolute_error, random_state=0).fit(X, 50 + X[:, 0])
    assert model.oob_score_ == 0
    assert_array_equal(np.flatnonzero(np.isnan(model.oob_prediction_)), np.intersect1d(*model.estimators_samples_))


def test_a_refit_drops_out_of_bag_attributes():
    X, y = table(100)
    model = RandomForestRegressor(30, oob_score=True, random_state=0).fit(X, y).set_params(oob_score=False).fit(X, y)
    assert not hasattr(model, "oob_score_")


def test_weights_are_the_odds_of_being_drawn():
    weights = np.array([1, 0, 5, 0.5, 3.5])
    model = RandomForestRegressor(2, max_samples=50_000, random_state=0).fit(np.eye(5), range(5), weights)
    assert_allclose(np.bincount(model.estimators_samples_[0]) / 5000, weights, rtol=0.05)
    assert model[0].tree_.weighted_n_node_samples[0] == 50_000


@every_forest
def test_a_member_can_be_refitted_from_its_sample(kind):
    X, signal = table(200)
    y = target_for(kind(), signal)
    model = small(kind, bootstrap=kind.__name__.startswith("Random")).fit(X, y)
    drawn = model.estimators_samples_[2]
    assert_array_equal(clone(model[2]).fit(X[drawn], y[drawn]).apply(X[drawn]), model[2].apply(X[drawn]))


@pytest.mark.parametrize("class_weight", ["balanced", "balanced_subsample"])
def test_balanced_classes(class_weight):
    X, y = np.zeros((4000, 1)), np.arange(4000) % 10 == 0
    assert_allclose(
        RandomForestClassifier(20, class_weight=class_weight, random_state=0).fit(X, y).predict_proba(X[:1]),
        0.5,
        atol=0.01,
    )


@every_forest
def test_a_warm_start_gives_the_same_forest(kind):
    X, signal = table(400)
    y = target_for(kind(), signal)
    model = small(kind, n_estimators=2, warm_start=True).fit(X, y)
    model.predict(X)
    assert_same_trees(model.set_params(n_estimators=5).fit(X, y), small(kind).fit(X, y))
    assert_array_equal(output(model, X), output(small(kind).fit(X, y), X))


def test_a_warm_start_takes_new_categories_but_not_new_classes_or_columns():
    first, second = pd.DataFrame({"c": ["m", "z"] * 9}), pd.DataFrame({"c": ["a", "z", "m"] * 6})
    model = RandomForestClassifier(1, bootstrap=False, warm_start=True).fit(first, first.c == "m")
    model.set_params(n_estimators=4).fit(second, second.c != "z")
    assert_array_equal(model.predict(second), second.c != "z")
    with pytest.raises(ValueError, match="same outputs and classes"):
        model.set_params(n_estimators=6).fit(second, second.c)
    with pytest.raises(ValueError, match="feature names"):
        model.fit(second.assign(d=1), second.c != "z")


def test_editing_the_members_changes_the_predictions():
    X, y = table(200)
    first, second = (RandomForestRegressor(4, random_state=seed).fit(X, y) for seed in (0, 1))
    expected = (first.predict(X) + second.predict(X)) / 2
    first.estimators_ += second.estimators_
    assert_allclose(first.predict(X), expected)
    del first.estimators_[:4]
    assert_array_equal(first.predict(X), second.predict(X))
    assert_array_equal(first.feature_importances_, second.feature_importances_)
    first.estimators_ += RandomForestRegressor(1).fit(np.c_[X, X], y).estimators_
    with pytest.raises(ValueError, match="other features"):
        first.predict(X)


def test_decision_path_joins_the_members():
    X, y = table(60)
    model = RandomForestRegressor(3).fit(X, y)
    paths, starts = model.decision_path(X)
    for index, member in enumerate(model):
        assert_array_equal(paths[:, starts[index] : starts[index + 1]].toarray(), member.decision_path(X).toarray())


def test_a_huge_sparse_table_stays_sparse():
    n_rows, n_columns = 20_000, 2_000_000  # 160 GB if dense.
    y = np.arange(n_rows) % 2
    X = scipy.sparse.csr_array((np.ones(n_rows), (np.arange(n_rows), y * (n_columns - 1))), (n_rows, n_columns))
    assert_array_equal(RandomForestClassifier(2, random_state=0).fit(X, y).predict(X), y)


def test_a_class_of_weight_zero_still_counts_in_the_out_of_bag_score():
    X, y = np.arange(100.0)[:, None], np.arange(100) < 30
    assert (
        RandomForestClassifier(40, class_weight={0: 1, 1: 0}, oob_score=True, random_state=0).fit(X, y).oob_score_
        == 0.7
    )


def test_weights_that_overflow_are_refused():
    with pytest.raises(ValueError, match="too large"):
        RandomForestClassifier(class_weight="balanced").fit([[0], [1]], [[0] * 4, [1] * 4], [1, 1e-100])


@pytest.mark.parametrize("kind", [RandomForestClassifier, ExtraTreesRegressor])
@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_a_dense_copy_of_a_well_filled_matrix_changes_nothing(kind, dtype, monkeypatch):
    X, signal = table(5000)
    X, y = scipy.sparse.csr_array((30 * X).astype(dtype)), target_for(kind(), signal)
    monkeypatch.setattr("fastml._core.slicing._CONVERTED_CELLS", 7000)
    model = kind(4, random_state=0).fit(X, y)
    found = output(model, X)
    monkeypatch.setattr("fastml._core.density.LEAST_FILL", 2)
    assert_same_trees(model, kind(4, random_state=0).fit(X, y))
    assert_array_equal(found, output(model, X))
