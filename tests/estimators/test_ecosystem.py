"""scikit-learn's and shap's tools take the models unchanged."""

import warnings

import numpy as np
import pandas as pd
import pytest
import shap
import sklearn.ensemble
import sklearn.tree
from matplotlib.backends.backend_agg import FigureCanvasAgg
from numpy.testing import assert_allclose
from sklearn.inspection import partial_dependence
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastml.tree
from fastml.ensemble import RandomForestClassifier, RandomForestRegressor
from fastml.tree import DecisionTreeRegressor
from tests.support import BOOSTERS, every_tree_and_forest, output, small, table, target_for


def drawn(model):
    return [
        box.get_text() for box in sklearn.tree.plot_tree(model, ax=FigureCanvasAgg().figure.subplots(), filled=True)
    ]


@pytest.mark.parametrize("name", ["DecisionTreeClassifier", "DecisionTreeRegressor"])
@pytest.mark.parametrize("export", [sklearn.tree.export_text, sklearn.tree.export_graphviz, drawn])
def test_exports_match_scikit_learns_own(name, export):
    X, signal = table(500)
    ours, theirs = (getattr(module, name)(max_depth=2) for module in (fastml.tree, sklearn.tree))
    y = target_for(ours, signal)
    assert export(ours.fit(X, y)) == export(theirs.fit(X, y))


@every_tree_and_forest
def test_shap_values_add_up_to_the_prediction(kind):
    X, signal = table(300, missing=0.05)
    model = small(kind, max_depth=6).fit(X, target_for(kind(), signal))
    explainer = shap.TreeExplainer(model)
    assert_allclose(
        explainer.shap_values(X[:30]).sum(axis=1) + explainer.expected_value, output(model, X[:30]), atol=1e-9
    )


@every_tree_and_forest
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_shap_routes_halfway_decimals_as_the_model_does(kind, dtype):
    X, signal = table(400)
    X = X.round(1).astype(dtype)
    model = small(kind).fit(X[:100], target_for(kind(), signal)[:100])
    explainer = shap.TreeExplainer(model)
    assert_allclose(explainer.shap_values(X).sum(axis=1) + explainer.expected_value, output(model, X), atol=1e-9)


def test_partial_dependence_by_recursion_matches_scikit_learns():
    X, y = table(800)
    ours, theirs = (
        kind(min_samples_leaf=30).fit(X, y) for kind in (DecisionTreeRegressor, sklearn.tree.DecisionTreeRegressor)
    )
    first, second = (
        partial_dependence(model, X, [0, 2], grid_resolution=6, method="recursion") for model in (ours, theirs)
    )
    assert_allclose(first.average, second.average)


@pytest.mark.parametrize("kind", [RandomForestRegressor, RandomForestClassifier])
def test_partial_dependence_on_categories_and_timestamps(kind):
    frame = pd.DataFrame({"fruit": ["fig", "kiwi", "lime"] * 40, "time": 1.7e9 + np.arange(120) % 2})
    y = (frame.fruit == "kiwi") & (frame.time > 1.7e9)
    model = kind(3, bootstrap=False).fit(frame, y)
    assert_allclose(partial_dependence(model, frame, ["fruit"], categorical_features=["fruit"]).average, [[0, 0.5, 0]])
    assert_allclose(partial_dependence(model, frame, ["time"]).average, [[0, 1 / 3]])


def test_a_search_over_a_pipeline():
    X, y = table(400)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), small(RandomForestRegressor)), {"randomforestregressor__max_depth": [1, 6]}
    )
    assert search.fit(X, y).best_params_ == {"randomforestregressor__max_depth": 6}


def test_tools_are_warned_only_where_float32_would_change_a_prediction():
    X = np.arange(20.0)[:, None] / 3
    with warnings.catch_warnings(action="error"):
        shap.TreeExplainer(DecisionTreeRegressor().fit(X, range(20)))
    with pytest.warns(UserWarning, match="float32"):
        shap.TreeExplainer(DecisionTreeRegressor().fit(X + 1.7e9, range(20)))


@pytest.mark.parametrize("tool", [shap.TreeExplainer, sklearn.tree.export_text])
def test_tools_that_would_misread_categorical_splits_are_refused(tool):
    X = np.arange(20)[:, None] % 4
    with pytest.raises(ValueError, match="categorical splits"):
        tool(DecisionTreeRegressor(categorical_features=[0]).fit(X, X[:, 0] % 2))


def test_edits_to_the_tree_copy_are_refused():
    with pytest.raises(ValueError, match="read-only"):
        DecisionTreeRegressor().fit([[0], [1]], [0, 1]).tree_.children_left[0] = -1


@pytest.mark.parametrize("kind", BOOSTERS)
def test_shap_values_add_up_to_boosted_scores(kind):
    X, signal = table(400, missing=0.05)
    model = small(kind).fit(X, target_for(kind(), signal, 3 if "Hist" in kind.__name__ else 2))
    explainer, scores = shap.TreeExplainer(model), getattr(model, "decision_function", model.predict)(X)
    assert_allclose(explainer.shap_values(X).sum(axis=1) + explainer.expected_value, scores, atol=1e-9)


@pytest.mark.parametrize("kind", BOOSTERS)
@pytest.mark.parametrize("method", ["auto", "brute"])
def test_boosted_partial_dependence_matches_scikit_learns(kind, method):
    X, signal = table(1500)
    X, y = np.round(X * 8), target_for(kind(), signal)
    ours, theirs = (
        partial_dependence(small(each, max_depth=2).fit(X, y), X, [0, 2], grid_resolution=5, method=method)
        for each in (kind, getattr(sklearn.ensemble, kind.__name__))
    )
    assert_allclose(ours.average, theirs.average, atol=1e-6)
