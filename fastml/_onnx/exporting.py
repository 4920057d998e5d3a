"""Choosing how to write a model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from fastml._base.tree_models import TreeClassifier, TreeRegressor
from fastml._onnx import linear_models, tree_models
from fastml._onnx.graph import Graph
from fastml._onnx.inputs import Layout
from fastml.ensemble import AdaBoostClassifier, AdaBoostRegressor, BaggingClassifier, BaggingRegressor, IsolationForest
from fastml.ensemble._boosting_base import BoostedClassifier, BoostedRegressor
from fastml.linear_model._base import LinearClassifier, LinearRegressor

_WRITERS: dict[type, Callable[[Graph, Any, Layout], None]] = {
    TreeClassifier: tree_models.write_mean_classifier,
    BaggingClassifier: tree_models.write_mean_classifier,
    TreeRegressor: tree_models.write_mean_regressor,
    BaggingRegressor: tree_models.write_mean_regressor,
    BoostedClassifier: tree_models.write_boosted_classifier,
    BoostedRegressor: tree_models.write_boosted_regressor,
    AdaBoostClassifier: tree_models.write_adaboost_classifier,
    AdaBoostRegressor: tree_models.write_adaboost_regressor,
    IsolationForest: tree_models.write_isolation_forest,
    LinearClassifier: linear_models.write_classifier,
    LinearRegressor: linear_models.write_regressor,
}


def to_onnx(model: Any, *, dtype: DTypeLike = np.float64, by_column: bool = False) -> onnx.ModelProto:
    """Return an ONNX model that gives a fitted model's answers.

    Its outputs are named and shaped after the model's methods: `predict`, and where they exist
    `predict_proba`, `decision_function` and `score_samples`. All arithmetic is in float64.

    Parameters
    ----------
    model : fitted estimator
        One of fastml's trees, ensembles of trees or linear models, or a `LinearSVC`.
    dtype : numpy.float64 or numpy.float32, default=numpy.float64
        The type in which numbers will be passed. NaN is a missing value.
    by_column : bool, default=False
        Take an input of shape (n_samples,) per column, under the column's name, and not one matrix `X`. A model
        whose categories are text, or integers that `dtype` cannot hold, always does.

    Returns
    -------
    onnx.ModelProto
        Write it with `onnx.save`.

    Raises
    ------
    TypeError
        If the model is of another class, or of a user's subclass.
    ValueError
        If ONNX cannot express some part of it, or it would take over 2 GB.

    Examples
    --------
    >>> from fastml.tree import DecisionTreeClassifier
    >>> exported = to_onnx(DecisionTreeClassifier().fit([[0.0], [1.0]], ["no", "yes"]))
    >>> [output.name for output in exported.graph.output]
    ['predict', 'predict_proba']
    """
    kind = type(model)
    write = next((_WRITERS[base] for base in kind.__mro__ if base in _WRITERS), None)
    if write is None or not kind.__module__.startswith("fastml."):  # A subclass may predict in another way.
        raise TypeError(
            f"{kind.__module__}.{kind.__name__} cannot be exported to ONNX. Only fastml's trees, ensembles of trees, "
            "linear models and LinearSVC can, and not their subclasses."
        )
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, got {np.dtype(dtype)}.")
    graph = Graph(kind.__name__)
    write(graph, model, Layout(np.dtype(dtype), by_column))
    return graph.checked_model()
