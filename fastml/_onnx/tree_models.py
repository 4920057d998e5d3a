"""The graphs of models that are made of trees."""

import sys
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastml._core.quantiles import SLACK
from fastml._engines.forests.isolating import anomaly_scores
from fastml._engines.trees.predicting import Predictor
from fastml._onnx.graph import Graph
from fastml._onnx.inputs import Layout, read_features
from fastml._onnx.outputs import first_highest, softmax, winner, write_labels, write_values
from fastml._onnx.sharing import share_gaps
from fastml._onnx.sums import sum_values
from fastml.ensemble import AdaBoostClassifier, AdaBoostRegressor, IsolationForest
from fastml.ensemble._boosting_base import BaseBoosting, BoostedClassifier, BoostedRegressor
from fastml.tree import C45Classifier


def write_mean_regressor(graph: Graph, model: Any, layout: Layout) -> None:
    X, predictor = _read(graph, model, layout)
    write_values(graph, "predict", _means(graph, X, predictor), predictor.width)


def write_mean_classifier(graph: Graph, model: Any, layout: Layout) -> None:
    X, predictor = _read(graph, model, layout)
    means = _means(graph, X, predictor)
    if isinstance(model, C45Classifier):
        means = share_gaps(graph, X, model._sharer(), means)
    classes = model.classes_ if isinstance(model.classes_, list) else [model.classes_]
    counts = list(map(len, classes))
    by_output = graph.add_many(len(counts), "Split", means, counts, axis=1)
    decide = _unless_vetoed if vars(model).get("voting") == "veto" else first_highest
    write_labels(graph, [decide(graph, shares) for shares in by_output], classes)
    for index, (shares, count) in enumerate(zip(by_output, counts, strict=True)):
        name = f"predict_proba_{index}" if len(counts) > 1 else "predict_proba"
        write_values(graph, name, shares, count, keeps_column=True)


def _unless_vetoed(graph: Graph, shares: str) -> str:
    return graph.cast(graph.add("Equal", graph.add("Gather", shares, [0], axis=1), 0.0), np.int64)


def write_boosted_regressor(graph: Graph, model: BoostedRegressor, layout: Layout) -> None:
    scores = _boosted_scores(graph, model, layout)
    write_values(graph, "predict", graph.add("Exp", scores) if model._loss.inverse_link is np.exp else scores, 1)


def write_boosted_classifier(graph: Graph, model: BoostedClassifier, layout: Layout) -> None:
    scores, n_classes = _boosted_scores(graph, model, layout), len(model.classes_)
    write_labels(graph, [winner(graph, scores, n_classes)], [model.classes_])
    log_odds = scores if model._loss.odds_factor == 1 else graph.add("Mul", scores, model._loss.odds_factor)
    write_values(graph, "predict_proba", softmax(graph, log_odds, n_classes), n_classes, keeps_column=True)
    write_values(graph, "decision_function", scores, model.n_trees_per_iteration_)


def _boosted_scores(graph: Graph, model: BaseBoosting, layout: Layout) -> str:
    if (init := vars(model).get("_init")) not in (None, "zero"):
        raise ValueError(f"Boosting from init={type(init).__name__}() cannot be exported to ONNX.")
    X, predictor = _read(graph, model, layout)
    return sum_values(graph, X, predictor.trees, model._baseline)


def write_adaboost_classifier(graph: Graph, model: AdaBoostClassifier, layout: Layout) -> None:
    (X, predictor), n_classes = _read(graph, model, layout), model.n_classes_
    # Negated twice, as onnxruntime drops a division by any constant that float32 rounds to 1.
    decisions = graph.add("Neg", graph.add("Div", _sums(graph, X, predictor), -model._members_weights().cumsum()[-1]))
    write_labels(graph, [winner(graph, decisions, n_classes)], [model.classes_])
    probabilities = softmax(graph, graph.add("Div", decisions, max(n_classes - 1.0, 1.0)), n_classes)
    write_values(graph, "predict_proba", probabilities, n_classes, keeps_column=True)
    write_values(graph, "decision_function", decisions, predictor.width, keeps_column=n_classes == 1)


def write_adaboost_regressor(graph: Graph, model: AdaBoostRegressor, layout: Layout) -> None:
    """The weighted median is the least prediction with half of the weight at or below it."""
    (X, predictor), weights = _read(graph, model, layout), model._members_weights()
    predictions = sum_values(graph, X, predictor.trees, np.zeros(len(weights)))
    ascending, order = graph.add_many(2, "TopK", predictions, [len(weights)], axis=1, largest=0)
    weight_up_to = graph.add("CumSum", graph.add("Gather", weights, order), 1)
    is_short = graph.add("Less", weight_up_to, 0.5 * weights.cumsum()[-1] * SLACK)
    place = graph.add("ReduceSum", graph.cast(is_short, np.int64), [1])
    write_values(graph, "predict", graph.add("GatherElements", ascending, place, axis=1), 1)


def write_isolation_forest(graph: Graph, model: IsolationForest, layout: Layout) -> None:
    X, predictor = _read(graph, model, layout)
    depths, n_trees = _sums(graph, X, predictor), len(predictor.trees)
    scores = graph.add("Mul", graph.add("Pow", 2.0, graph.add("Div", depths, -float(n_trees))), -0.5)
    is_anomaly = graph.add("Less", depths, _least_ordinary_depth(n_trees, model.offset_))
    graph.output("predict", graph.add("Squeeze", graph.add("Where", is_anomaly, -1, 1), [1]), np.int64)
    write_values(graph, "decision_function", graph.add("Sub", scores, float(model.offset_)), 1)
    write_values(graph, "score_samples", scores, 1)


def _least_ordinary_depth(n_trees: int, offset: float) -> float:
    """The offset is often some rows' very score, so their label must not hang on how a runtime rounds a power."""
    low, high = -sys.float_info.max, sys.float_info.max
    with np.errstate(over="ignore", under="ignore"):
        while low < (middle := low / 2 + high / 2) < high:
            low, high = (middle, high) if anomaly_scores(middle, n_trees) < offset else (low, middle)
    return high


def _read(graph: Graph, model: Any, layout: Layout) -> tuple[str, Predictor]:
    check_is_fitted(model, "_categories")
    if not vars(model).get("_has_trees", True):
        raise ValueError(
            f"{type(model).__name__} can be exported to ONNX only over fastml's decision trees and extra trees, "
            f"and not over {type(model.estimator_).__module__}.{type(model.estimator_).__name__}."
        )
    return read_features(graph, model, model.n_features_in_, layout), model._predictor()


def _sums(graph: Graph, X: str, predictor: Predictor) -> str:
    return sum_values(graph, X, predictor.trees, np.zeros(predictor.width))


def _means(graph: Graph, X: str, predictor: Predictor) -> str:
    return graph.add("Div", _sums(graph, X, predictor), float(len(predictor.trees)))
