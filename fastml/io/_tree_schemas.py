"""The declared state of trees and of all that is made of them."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from fastml._core.losses import LOSSES
from fastml._engines.trees.problem import MAX_SIDE
from fastml.io import _tree_rules
from fastml.io._rules import (
    COUNT,
    FINITE,
    FLAG,
    NUMBER,
    NUMBERS,
    TEXT,
    Rule,
    Sizes,
    agree,
    array,
    either,
    labels,
    list_of,
    maybe,
    number,
    of_type,
    one_of,
    record,
    require,
    size,
    tuple_of,
    whole,
)
from fastml.io._schema import CLASSES, ESTIMATOR, INPUT, Schema, fitted_estimator

_TABLE = INPUT | {"_categories": _tree_rules.categories, "is_categorical_": maybe(array("features", "b"))}
_OUT_OF_BAG = {"oob_score_?": NUMBERS, "oob_decision_function_?": NUMBERS, "oob_prediction_?": NUMBERS}
_CLASSIFIERS, _REGRESSORS = ((f"DecisionTree{ending}", f"ExtraTree{ending}") for ending in ("Classifier", "Regressor"))


def _class_lists(value: Any, sizes: Sizes) -> None:
    (labels("any") if sizes["outputs"] == 1 else list_of(labels("any"), "outputs"))(value, sizes)
    sizes["class_counts"] = [len(value)] if sizes["outputs"] == 1 else list(map(len, value))
    sizes["columns"] = sum(sizes["class_counts"])


def _class_counts(value: Any, sizes: Sizes) -> None:
    (COUNT if sizes["outputs"] == 1 else array("outputs", "i"))(value, sizes)
    require(np.ravel(value).tolist() == sizes["class_counts"], "disagrees with classes_")


def _regression_outputs(value: Any, sizes: Sizes) -> None:
    size("outputs")(value, sizes)
    sizes["columns"] = sizes["outputs"]


_CLASS_TARGETS = {"n_outputs_": size("outputs"), "classes_": _class_lists, "n_classes_": _class_counts}
_NUMBER_TARGETS = {"n_outputs_": _regression_outputs}
_CART = {"_tree": _tree_rules.check_tree, "max_features_": COUNT, "_sampling?": _tree_rules.sampling}
_TARGETS = {"low": number(*FINITE), "high": number(*FINITE), "mean": NUMBER, "is_whole": FLAG, "is_clipped": FLAG}


def _multiway_tree(value: Any, sizes: Sizes) -> None:
    agree(sizes, "outputs", 1)
    _tree_rules.check_tree(value, sizes | {"is_multiway": True})


def _members(names: tuple[str, ...] | None) -> Rule:
    return list_of(fitted_estimator(names), "members")


def _members_fit(model: Any) -> None:
    members, columns = model.estimators_, getattr(model, "estimators_features_", None)
    members = members.ravel() if isinstance(members, np.ndarray) else members
    require(len(members), "has no members")
    require(columns is None or (len(columns) >= len(members) and all(map(len, columns))), "lacks its members' columns")
    if "_has_trees" in vars(model):
        if not model._has_trees:
            return
        _members(_CLASSIFIERS if is_classifier(model) else _REGRESSORS)(members, {})
    like = model if hasattr(model, "n_outputs_") else members[0]
    may_have_outputs = like is model or type(model).__name__ == "BaggingRegressor"
    model._check_members(members, like.n_outputs_ if may_have_outputs else 1, like._class_counts(), columns)


def _leaves_give_quantiles(model: Any) -> None:
    for member in model.estimators_:
        tree = member._tree
        require(len(tree.values) == len(tree.counts) and tree.counts.all(), "has a tree with leaves that lack rows")


_FOREST = {"estimator_": ESTIMATOR} | _OUT_OF_BAG
_CALIBRATION = {
    "neighbours": whole(1, 4096),
    "residuals": array("128", "f", FINITE),
    "levels": array("any", "f", (0, 1)),
}

_BOOSTING = _TABLE | {
    "n_trees_per_iteration_": size("scores"),
    "_loss_name": one_of(LOSSES),
    "_baseline": array("scores", "f"),
    "_random_seed": whole(0, 2**32),
    "train_score_": array("any", "f"),
}
_TASKS = {"multinomial": "classes", "binomial": "two classes", "exponential": "two classes"}
_BOOSTED_CLASSES = CLASSES | {"n_classes_": size("classes")}


def _boosted_trees(value: Any, sizes: Sizes) -> None:
    list_of(_tree_rules.check_tree)(value, sizes | {"columns": 1})
    require(value and len(value) % sizes["scores"] == 0, "ends within a round")


def _rounds(value: Any, sizes: Sizes) -> None:
    array("rounds scores", "O")(value, sizes)
    _members(_REGRESSORS)(value.ravel().tolist(), sizes)


def _loss_suits_the_task(model: Any) -> None:
    n_classes = getattr(model, "n_classes_", 0)
    require(model.n_trees_per_iteration_ == (n_classes if n_classes > 2 else 1), "has other scores than classes")
    task = "classes" if n_classes > 2 else "two classes" if n_classes else "numbers"
    require(_TASKS.get(model._loss_name, "numbers") == task, "has a loss for another task")


_HISTOGRAMS = _BOOSTING | {"_trees": _boosted_trees, "do_early_stopping_": FLAG, "validation_score_": array("any", "f")}
_CLASSIC = _BOOSTING | {
    "estimators_": _rounds,
    "n_estimators_": COUNT,
    "max_features_": COUNT,
    "_init": maybe(either(fitted_estimator(None), one_of({"zero"}))),
    "oob_score_?": NUMBER,
    "oob_scores_?": array("any", "f"),
    "oob_improvement_?": array("any", "f"),
}
_META = _TABLE | {"estimator_": ESTIMATOR, "_has_trees": of_type(bool), "estimators_": _members(None)}
_ADABOOST = _META | {"estimator_weights_": array("rounds", "f", FINITE), "estimator_errors_": array("rounds", "f")}
_SUBSETS = {"estimators_features_": list_of(array("any", "i", below="features"))}
_BAGGING = _META | _SUBSETS | _OUT_OF_BAG | {"_draws": list_of(tuple_of(_tree_rules.sampling, whole(0, 2**32)))}


def _has_all_weights(model: Any) -> None:
    require(len(model.estimator_weights_) >= len(model.estimators_), "lacks some members' weights")


def _groves_fit(model: Any) -> None:
    require(model.n_iter_ <= max(map(len, model._groves.values()), default=1), "declares more rounds than it has")
    for column, codes in model._categories.items():
        start = model._starts[column]
        require(np.isnan(start) or 0 <= start < max(len(codes), 1), "starts from a category that it lacks")
        require(all(grove.votes_only_for(len(codes)) for grove in model._groves.get(column, ())), "has corrupt votes")


_ISOLATION = (
    _TABLE
    | _SUBSETS
    | {
        "estimator_": ESTIMATOR,
        "estimators_": _members(_REGRESSORS),
        "estimators_samples_": list_of(array("any", "i", (0, MAX_SIDE))),
        "max_samples_": COUNT,
        "offset_": NUMBER,
    }
)
_IMPUTER = INPUT | {
    "_categories": _tree_rules.categories,
    "_starts": array("features", "f"),
    "_kinds": list_of(TEXT, "features"),
    "_groves": _tree_rules.groves,
    "n_iter_": COUNT,
}

SCHEMAS = {
    "tree": {
        # A fitted tree reads none of its parameters, and checking those of each member would be most of a load.
        " ".join(_CLASSIFIERS): Schema(
            _TABLE | _CLASS_TARGETS | _CART | {"_oob_accuracy?": number(0, 1)}, checks_parameters=False
        ),
        " ".join(_REGRESSORS): Schema(
            _TABLE | _NUMBER_TARGETS | _CART | {"_targets?": record(_TARGETS)}, checks_parameters=False
        ),
        "ID3Classifier C45Classifier": Schema(_TABLE | _CLASS_TARGETS | {"_tree": _multiway_tree}),
    },
    "ensemble": {
        "RandomForestClassifier ExtraTreesClassifier": Schema(
            _TABLE | _CLASS_TARGETS | _FOREST | {"estimators_": _members(_CLASSIFIERS)}, _members_fit
        ),
        "RandomForestRegressor ExtraTreesRegressor": Schema(
            _TABLE
            | _NUMBER_TARGETS
            | _FOREST
            | {"estimators_": _members(_REGRESSORS), "_calibration": record(_CALIBRATION)},
            _members_fit,
            _leaves_give_quantiles,
        ),
        "HistGradientBoostingClassifier": Schema(_HISTOGRAMS | _BOOSTED_CLASSES, _loss_suits_the_task),
        "HistGradientBoostingRegressor": Schema(_HISTOGRAMS, _loss_suits_the_task),
        "GradientBoostingClassifier": Schema(_CLASSIC | _BOOSTED_CLASSES, _loss_suits_the_task, _members_fit),
        "GradientBoostingRegressor": Schema(_CLASSIC, _loss_suits_the_task, _members_fit),
        "AdaBoostClassifier": Schema(_ADABOOST | _BOOSTED_CLASSES, _members_fit, _has_all_weights),
        "AdaBoostRegressor": Schema(_ADABOOST, _members_fit, _has_all_weights),
        "BaggingClassifier": Schema(_BAGGING | _BOOSTED_CLASSES, _members_fit),
        "BaggingRegressor": Schema(_BAGGING, _members_fit),
        "IsolationForest": Schema(_ISOLATION, _members_fit),
    },
    "impute": {"ProximityImputer": Schema(_IMPUTER, _groves_fit)},
}
