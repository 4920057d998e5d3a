"""The graphs of linear models."""

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastml._onnx.graph import Graph
from fastml._onnx.inputs import Layout, read_features
from fastml._onnx.outputs import softmax, winner, write_labels, write_values
from fastml.linear_model import SGDClassifier
from fastml.linear_model._base import LinearClassifier, LinearModel, LinearRegressor


def write_regressor(graph: Graph, model: LinearRegressor, layout: Layout) -> None:
    scores, width = _scores(graph, model, layout)
    keeps_column = model._takes_many_targets and np.ndim(model.coef_) == 2
    write_values(graph, "predict", scores, width, keeps_column=keeps_column)


def write_classifier(graph: Graph, model: LinearClassifier, layout: Layout) -> None:
    (scores, width), n_classes = _scores(graph, model, layout), len(model.classes_)
    # A label cannot be NaN. So a row that `predict` refuses gets a class that doesn't exist, which stops the run.
    is_bad = graph.add("IsNaN", graph.add("ReduceSum", graph.add("Sub", scores, scores), [1]))
    winners = graph.add("Where", is_bad, n_classes, winner(graph, scores, n_classes))
    write_labels(graph, [winners], [np.asarray(model.classes_)], "X must not contain NaN or infinity")
    if hasattr(model, "predict_proba"):
        write_values(graph, "predict_proba", _probabilities(graph, model, scores), n_classes)
    write_values(graph, "decision_function", scores, width)


def _scores(graph: Graph, model: LinearModel, layout: Layout) -> tuple[str, int]:
    """Return them and their number. ONNX's own linear operators would round all to float32."""
    check_is_fitted(model, "coef_")
    coef = model._dense_coef().astype(np.float64)
    X = read_features(graph, model, coef.shape[1], layout)
    return graph.add("Gemm", X, coef.T, np.zeros(len(coef)) + model._intercepts()), len(coef)


def _probabilities(graph: Graph, model: LinearClassifier, scores: str) -> str:
    n_classes = len(model.classes_)
    if isinstance(model, SGDClassifier) and model.loss == "modified_huber":
        return _clipped_shares(graph, graph.add("Mul", scores, [-1.0, 1.0]) if n_classes == 2 else scores)
    if isinstance(model, SGDClassifier) and n_classes > 2:
        scores = _log_sigmoid(graph, scores)
    return softmax(graph, scores, n_classes)


def _clipped_shares(graph: Graph, scores: str) -> str:
    """If all are zero, the classes share alike."""
    shares = graph.add("Add", graph.add("Clip", scores, -1.0, 1.0), 1.0)
    is_empty = graph.add("Equal", graph.add("ReduceSum", shares, [1]), 0.0)
    shares = graph.add("Where", is_empty, 1.0, shares)
    return graph.add("Div", shares, graph.add("ReduceSum", shares, [1]))


def _log_sigmoid(graph: Graph, scores: str) -> str:
    """In a form that stays finite."""
    odds = graph.add("Exp", graph.add("Neg", graph.add("Abs", scores)))
    return graph.add("Sub", graph.add("Min", scores, 0.0), graph.add("Log", graph.add("Add", odds, 1.0)))
