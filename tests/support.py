"""Tables and helpers that several test modules use."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier

import fastml
from fastml import (
    cluster,
    decomposition,
    ensemble,
    impute,
    linear_model,
    manifold,
    naive_bayes,
    neighbors,
    neural_network,
    semi_supervised,
    svm,
    tree,
)
from fastml.ensemble import ExtraTreesClassifier, ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor

TREES = [DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor]
FORESTS = [RandomForestClassifier, RandomForestRegressor, ExtraTreesClassifier, ExtraTreesRegressor]
BOOSTERS = [getattr(ensemble, name) for name in ensemble.__all__ if "GradientBoosting" in name]
META = [getattr(ensemble, name) for name in ensemble.__all__ if name.startswith(("AdaBoost", "Bagging"))]
ESTIMATORS = TREES + FORESTS + BOOSTERS + META
NEIGHBORS = [getattr(neighbors, name) for name in neighbors.__all__ if name[0].isupper()]
MULTIWAY = [tree.ID3Classifier, tree.C45Classifier]
UNSUPERVISED_FORESTS = [ensemble.IsolationForest, impute.ProximityImputer]
CLUSTERERS = [cluster.KMeans, cluster.MiniBatchKMeans]
LINEAR = [getattr(linear_model, name) for name in linear_model.__all__ if name[0].isupper()]
BAYES = [getattr(naive_bayes, name) for name in naive_bayes.__all__]
BY_PASSES = [*LINEAR, *BAYES, decomposition.PCA]
BY_PAIRS = [svm.SVC, svm.SVR, svm.LinearSVC, manifold.TSNE, cluster.AgglomerativeClustering]
NETWORKS = [neural_network.MLPClassifier, neural_network.MLPRegressor, semi_supervised.ConsistencyClassifier]
EVERY_KIND = [*ESTIMATORS, *MULTIWAY, *UNSUPERVISED_FORESTS, *NEIGHBORS, *CLUSTERERS, *BY_PASSES, *BY_PAIRS, *NETWORKS]
every_tree_and_forest = pytest.mark.parametrize("kind", TREES + FORESTS)
every_estimator = pytest.mark.parametrize("kind", ESTIMATORS)


def small(kind, **parameters):
    usual = {"n_estimators": 5, "max_iter": 5, "random_state": 0}
    return kind(**{name: usual[name] for name in usual.keys() & kind().get_params().keys()} | parameters)


def table(n_rows, n_columns=6, seed=0, missing=0.0):
    """Return continuous, coded and mostly zero columns in turn, and a noisy signal."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, n_columns)).astype(np.float32).astype(float)
    X[:, 1::3] = random.integers(6, size=X[:, 1::3].shape)
    X[:, 2::3] *= random.random(X[:, 2::3].shape) < 0.3
    signal = np.sin(2 * X[:, 0]) + X[:, 1] % 2 + X[:, 2] + 0.3 * random.normal(size=n_rows)
    X[random.random(X.shape) < missing] = np.nan
    return X, signal


def target_for(model, signal, n_classes=3):
    edges = np.quantile(signal, np.arange(1, n_classes) / n_classes)
    return edges.searchsorted(signal) if is_classifier(model) else signal


def output(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def members(model):
    return getattr(model, "estimators_", [model])


def assert_same_trees(first, second):
    for one, other in zip(members(first), members(second), strict=True):
        for name in ("children_right", "feature", "threshold", "n_node_samples", "missing_go_to_left"):
            assert_array_equal(getattr(one.tree_, name), getattr(other.tree_, name), err_msg=name)
        assert_allclose(one.tree_.value, other.tree_.value, rtol=1e-12, atol=1e-12)


def python_command(code, **environment):
    """Return the arguments for `subprocess` that run `code` on the fastml under test."""
    path = os.pathsep.join([str(Path(fastml.__file__).parents[1]), str(Path(__file__).parents[1])])
    variables = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()}
    return {"args": [sys.executable, "-P", "-c", textwrap.dedent(code)], "env": variables, "text": True}


def run_python(code, **environment):
    """Run `code` in a new process and return what it prints. Only a hang reaches the time limit."""
    result = subprocess.run(**python_command(code, **environment), capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
