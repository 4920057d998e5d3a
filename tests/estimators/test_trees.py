import numpy as np
import pytest
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier

import fastml.tree
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeRegressor
from tests.support import every_tree_and_forest, output, small, table, target_for


@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error", "poisson", "absolute_error"])
@pytest.mark.parametrize(
    "rule",
    [
        {"max_depth": 3},
        {"min_samples_leaf": 80},
        {"min_samples_split": 0.15},
        {"min_weight_fraction_leaf": 0.04},
        {"max_leaf_nodes": 9},
        {"min_impurity_decrease": 0.01},
        {"ccp_alpha": 0.01},
    ],
    ids=lambda rule: next(iter(rule)),
)
def test_a_tree_equals_scikit_learns_where_no_splits_tie(criterion, rule):
    X, signal = table(2000, missing=0.02)
    name = "DecisionTreeClassifier" if criterion in ("gini", "entropy") else "DecisionTreeRegressor"
    ours, theirs = (
        getattr(module, name)(criterion=criterion, random_state=0, **rule) for module in (fastml.tree, sklearn.tree)
    )
    y, weights = target_for(ours, signal - signal.min()), np.random.default_rng(0).lognormal(0, 0.5, 2000)
    for model in (ours, theirs):
        model.fit(X, y, weights)
    assert_allclose(output(ours, X), output(theirs, X))
    assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-9)
    assert (ours.get_depth(), ours.get_n_leaves()) == (theirs.get_depth(), theirs.get_n_leaves())
    if "max_leaf_nodes" not in rule:  # There scikit-learn numbers nodes in the order of their creation.
        assert_array_equal(ours.apply(X), theirs.apply(X))
        assert_array_equal(ours.decision_path(X).toarray(), theirs.decision_path(X).toarray())
        for field in (
            "threshold",
            "value",
            "impurity",
            "n_node_samples",
            "weighted_n_node_samples",
            "missing_go_to_left",
        ):
            is_compared = ours.tree_.children_left >= 0 if field == "missing_go_to_left" else slice(None)
            assert_allclose(
                getattr(ours.tree_, field)[is_compared], getattr(theirs.tree_, field)[is_compared], atol=1e-9
            )


@every_tree_and_forest
@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize("options", [{}, {"max_leaf_nodes": 50}, {"ccp_alpha": 1e-4}, {"criterion": None}])
def test_monotonic_constraints(kind, direction, options):
    X, signal = table(1200, missing=0.03)
    if "criterion" in options:
        options = {"criterion": "entropy" if is_classifier(kind()) else "absolute_error"}
    model = small(kind, monotonic_cst=[direction, 0, 0, 0, 0, 0], **options).fit(X, target_for(kind(), signal, 2))
    grid = np.repeat(X[:60], 40, axis=0)
    grid[:, 0] = np.tile(np.linspace(-3, 3, 40), 60)
    steps = np.diff(output(model, grid).reshape(60, 40, -1)[..., -1]) * direction
    assert steps.min() >= -1e-12
    assert steps.max() > 0


@every_tree_and_forest
def test_several_outputs(kind):
    X, _ = table(300)
    y = np.column_stack([X[:, 1] % 2, X[:, 1] % 3, X[:, 1] > 3]).astype(int)
    model = small(kind, max_features=None).fit(X, y)
    assert_allclose(model.predict(X), y, atol=0.21)
    if is_classifier(model):
        assert [each.shape for each in model.predict_proba(X)] == [(300, 2), (300, 3), (300, 2)]
        assert_array_equal(model.n_classes_, [2, 3, 2])


def test_many_classes():
    X = np.random.default_rng(0).permutation(3000)[:, None]
    assert_array_equal(DecisionTreeClassifier().fit(X, X[:, 0] // 10).predict(X), X[:, 0] // 10)


def test_a_tree_as_deep_as_it_has_rows():
    X, y = np.arange(3000.0)[:, None], np.arange(3000) % 2
    model = DecisionTreeClassifier().fit(X, y)
    assert model.get_depth() == 2999
    assert_array_equal(model.predict(X), y)


def test_splits_without_gain_are_taken_so_that_xor_is_learnt():
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 5)
    for categorical in (None, [0, 1]):
        assert (
            DecisionTreeClassifier(categorical_features=categorical)
            .fit(X, X[:, 0] ^ X[:, 1])
            .score(X, X[:, 0] ^ X[:, 1])
            == 1
        )


def test_random_thresholds_are_uniform_in_value_and_not_in_rank():
    X = np.geomspace(1, 1001, 200)[:, None]
    thresholds = [
        ExtraTreeRegressor(max_depth=1, random_state=seed).fit(X, X[:, 0]).tree_.threshold[0] for seed in range(400)
    ]
    assert_allclose(np.quantile(thresholds, [0.25, 0.5, 0.75]), [251, 501, 751], atol=60)


def test_class_weights_multiply_sample_weights():
    model = DecisionTreeClassifier(class_weight={"a": 3, "b": 1}).fit([[0]] * 3, ["a", "b", "b"], [2, 1, 1])
    assert_allclose(model.predict_proba([[0]]), [[0.75, 0.25]])


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"criterion": "poisson"}, [1, -1], "negative"),
        ({"criterion": "poisson"}, [0, 0], "not positive"),
        ({"monotonic_cst": [1, 1]}, [0, 1], "has 1 features"),
        ({"monotonic_cst": [2]}, [0, 1], "-1, 0 or 1"),
        ({"monotonic_cst": [1]}, [[0, 1], [1, 0]], "multiple outputs"),
        ({"monotonic_cst": [1], "categorical_features": [0]}, [0, 1], "cannot have monotonic"),
        ({"max_depth": 0}, [0, 1], "max_depth"),
    ],
)
def test_errors_name_their_cause(parameters, y, message):
    with pytest.raises(ValueError, match=message):
        DecisionTreeRegressor(**parameters).fit([[0], [1]], y)
