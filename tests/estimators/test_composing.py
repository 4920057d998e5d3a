"""scikit-learn's wrappers, output containers and metadata routing, on every estimator that they apply to."""

import importlib

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import StackingClassifier, StackingRegressor, VotingClassifier, VotingRegressor
from sklearn.exceptions import NotFittedError, UnsetMetadataPassedError
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import has_fit_parameter

from fastml.linear_model import ElasticNetCV, LassoCV, LogisticRegression, Ridge, RidgeCV
from fastml.model_selection import BayesSearchCV
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

KINDS = [
    *support.ESTIMATORS,
    *support.MULTIWAY,
    *support.UNSUPERVISED_FORESTS,
    *support.NEIGHBORS,
    *support.CLUSTERERS,
    *support.BY_PASSES,
    *support.BY_PAIRS,
    *support.NETWORKS,
]
CLASSIFIERS = [kind for kind in KINDS if is_classifier(kind())]
REGRESSORS = [kind for kind in KINDS if is_regressor(kind())]
TRANSFORMERS = [kind for kind in KINDS if hasattr(kind, "transform")]
WEIGHTED = [kind for kind in KINDS if has_fit_parameter(kind, "sample_weight")]
FOLDS = KFold(2)

# Counts, which every estimator takes. The first column decides, and the last two tell nothing.
_random = np.random.default_rng(0)
X = pd.DataFrame(_random.integers(4, size=(200, 3)).astype(float), columns=["signal", "noise", "more"])
SIGNAL = np.minimum(X.signal.to_numpy(), 2) + _random.normal(0, 0.2, len(X))
WEIGHTS = _random.uniform(0.1, 1, len(X)) * np.where(X.noise > 1, 10, 1)


def new(kind):
    wanted = {"n_estimators": 10, "random_state": 0, "radius": 1.5, "hidden_layer_sizes": (8,), "n_clusters": 4}
    wanted |= {"learning_rate_init": 0.05, "max_iter": 250 if kind.__name__ == "TSNE" else 30}
    wanted |= {"max_iter": -1} if kind.__name__ in ("SVC", "SVR") else {}
    wanted |= {"alpha": 0.01} if kind.__name__ in ("Lasso", "ElasticNet") else {}
    return kind(**{name: wanted[name] for name in wanted.keys() & kind().get_params().keys()})


def target(model):
    return np.array(["none", "one", "many"])[SIGNAL.round().clip(0, 2).astype(int)] if is_classifier(model) else SIGNAL


def first_method(model, *names):
    return next(name for name in names if hasattr(model, name))


def answers(model):
    return getattr(model, first_method(model, "predict_proba", "decision_function", "transform", "predict"))(X)


def namesake(kind):
    return getattr(importlib.import_module(kind.__module__.replace("fastml", "sklearn")), kind.__name__, None)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_names_of_the_output(kind):
    with pytest.raises(NotFittedError):
        new(kind).get_feature_names_out()
    model = new(kind)
    width = model.fit_transform(X).shape[1]
    numbered = [f"{kind.__name__.lower()}{i}" for i in range(width)]
    assert model.get_feature_names_out().tolist() == (numbered if namesake(kind) else list(X))
    with pytest.raises(ValueError, match="input_features"):
        model.get_feature_names_out(["a", "b", "c"])


@pytest.mark.parametrize("kind", TRANSFORMERS)
@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("is_global", [False, True])
def test_set_output(kind, library, is_global):
    rows, plain = X[:60].set_axis(range(500, 560)), new(kind)
    expected = plain.fit_transform(rows.to_numpy()), plain.transform(rows.to_numpy())
    model = new(kind) if is_global else clone(new(kind).set_output(transform=library.__name__))
    with sklearn.config_context(transform_output=library.__name__ if is_global else "default"):
        found = model.fit_transform(rows), model.transform(rows)
    for frame, array in zip(found, expected, strict=True):
        assert isinstance(frame, library.DataFrame)
        assert list(frame.columns) == list(model.get_feature_names_out())
        assert library is pl or frame.index.equals(rows.index)
        assert_allclose(frame.to_numpy(), array, atol=1e-9)


@pytest.mark.parametrize("kind", CLASSIFIERS + REGRESSORS + support.CLUSTERERS)
def test_frames_as_the_global_output_change_no_prediction(kind):
    model = new(kind)
    expected = model.fit(X, target(model)).predict(X)
    with sklearn.config_context(transform_output="polars"):
        assert_array_equal(model.fit(X, target(model)).predict(X), expected, strict=True)


@pytest.mark.parametrize("kind", WEIGHTED)
def test_weights_are_routed_only_as_requested(kind):
    y = target(kind())
    settings = {"max_samples": 50} if kind.__name__ == "IsolationForest" else {}
    model = new(kind).set_params(**settings)
    weighted, plain = (answers(clone(model).fit(X, y, sample_weight=each)) for each in (WEIGHTS, None))
    assert not np.array_equal(weighted, plain)
    with sklearn.config_context(enable_metadata_routing=True):
        if kind.__name__.startswith("AdaBoost"):  # As in scikit-learn.
            with pytest.raises(NotImplementedError, match="routing"):
                make_pipeline(model).fit(X, y, sample_weight=WEIGHTS)
            return
        with pytest.raises(UnsetMetadataPassedError):
            make_pipeline(model).fit(X, y, sample_weight=WEIGHTS)
        pipeline = clone(make_pipeline(model.set_fit_request(sample_weight="importance")))
        assert_array_equal(answers(pipeline.fit(X, y, importance=WEIGHTS)[0]), weighted)


@pytest.mark.parametrize("kind", list(filter(namesake, KINDS)))
def test_all_that_scikit_learn_can_request_can_be_requested(kind):
    for method in (name for name in dir(namesake(kind)) if name.startswith("set_") and name.endswith("_request")):
        ours, theirs = (set(getattr(each(), method).__signature__.parameters) for each in (kind, namesake(kind)))
        assert ours >= theirs, method


@pytest.mark.parametrize("kind", [LassoCV, ElasticNetCV, RidgeCV, BayesSearchCV])
def test_groups_reach_the_splitter(kind):
    def score(cv, **metadata):
        search = {"estimator": Ridge(), "param_distributions": {"alpha": [1.0]}, "n_iter": 1}
        model = kind(cv=cv, **search if kind is BayesSearchCV else {})
        make_pipeline(model).fit(X, SIGNAL, **metadata)
        return getattr(model, first_method(model, "mse_path_", "best_score_"))

    with sklearn.config_context(enable_metadata_routing=True):
        assert_allclose(score(GroupKFold(2), groups=X.noise), score(list(GroupKFold(2).split(X, groups=X.noise))))


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
def test_calibration(kind, method):
    y = target(kind())
    calibrated = CalibratedClassifierCV(new(kind), method=method, cv=FOLDS).fit(X, y)
    first_half = FrozenEstimator(new(kind).fit(X[:100], y[:100]))
    by_hand = CalibratedClassifierCV(first_half, method=method, cv=FOLDS).fit(X[100:], y[100:])
    assert_allclose(calibrated.calibrated_classifiers_[1].predict_proba(X), by_hand.predict_proba(X), atol=1e-6)
    assert log_loss(y, calibrated.predict_proba(X)) < 0.9 * log_loss(y, DummyClassifier().fit(X, y).predict_proba(X))


@pytest.mark.parametrize("kind", CLASSIFIERS + REGRESSORS)
def test_permutation_importance_finds_the_signal(kind):
    y = target(kind())
    found = permutation_importance(new(kind).fit(X, y), X, y, n_repeats=2, random_state=0).importances_mean
    assert found[0] > max(0.1, 2 * found[1:].max())


@pytest.mark.parametrize("kind", CLASSIFIERS + REGRESSORS)
def test_voting_is_the_weighted_mean_of_the_members(kind):
    model, y = new(kind), target(kind())
    if is_regressor(model):
        other, method, vote = DummyRegressor(), "predict", VotingRegressor([])
    elif hasattr(model, "predict_proba"):
        other, method, vote = DummyClassifier(), "predict_proba", VotingClassifier([], voting="soft")
    else:
        other, method, vote = DummyClassifier(), "predict", VotingClassifier([])
    vote.set_params(estimators=[("ours", model), ("other", other)], weights=[3, 1])
    found, ours, others = (getattr(each.fit(X, y), method)(X) for each in (vote, model, other))
    if found.dtype.kind == "f":
        assert_allclose(found, 0.75 * ours + 0.25 * others)
    else:
        assert_array_equal(found, ours)


@pytest.mark.parametrize("kind", CLASSIFIERS + REGRESSORS)
def test_stacking_learns_from_held_out_answers(kind):
    model, y = new(kind), target(kind())
    stacking, final = (
        (StackingClassifier, LogisticRegression()) if is_classifier(model) else (StackingRegressor, Ridge())
    )
    stack = stacking([("ours", model)], final, cv=FOLDS).fit(X, y)
    method = first_method(model, "predict_proba", "decision_function", "predict")
    final.fit(cross_val_predict(model, X, y, cv=FOLDS, method=method).reshape(len(X), -1), y)
    assert_allclose(stack.final_estimator_.coef_, final.coef_)
    assert_array_equal(stack.predict(X), final.predict(getattr(model.fit(X, y), method)(X).reshape(len(X), -1)))
