"""Lazy results for new rows, a partition at a time, and scores that add up over partitions."""

import functools
import math
import operator
import uuid
import warnings
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from dask.delayed import Delayed
from sklearn.base import is_classifier, is_regressor
from sklearn.metrics import accuracy_score
from sklearn.utils import assert_all_finite

from fastml._base.columns import is_frame
from fastml._base.estimator import shallow_copy
from fastml._base.lazy import is_lazy
from fastml._core.threads import most_threads
from fastml._dask.partitions import aligned_pieces, by_whole_rows, example_row
from fastml._engines.distances.points import dense_rows
from fastml._engines.linear.moments import Moments

BY_BLOCK = {
    *("predict", "predict_proba", "predict_log_proba", "predict_joint_log_proba", "predict_quantiles"),
    *("decision_function", "score_samples", "transform", "inverse_transform", "apply", "kneighbors"),
}


def _snapshot(estimator: Any) -> Delayed:
    """A later fit must not change a result that is still lazy. The graph holds the model once.

    Its task is a plain tuple: Dask's frames rename it, and then fail to fuse a task that knows its old name.
    """
    name = f"model-{uuid.uuid4().hex}"
    return Delayed(name, {name: (functools.partial(shallow_copy, shallow_copy(estimator)),)})


def by_block(estimator: Any, kind: type, name: str, X: Any, options: dict[str, Any]) -> Any:
    """Return a Dask array, or a frame if the method gives frames, or a list or tuple of those if it gives several."""
    X = by_whole_rows(X)
    if any(map(is_lazy, options.values())):
        raise TypeError(f"{name} takes only X as a Dask collection.")
    method = functools.partial(getattr(kind, name), **options)
    with warnings.catch_warnings(action="ignore"):
        example = method(estimator, _answerable_row(estimator, X))
    if not isinstance(example, list | tuple):
        return _lazy_result(_snapshot(estimator), method, None, example, X)
    model = _snapshot(estimator)
    return type(example)(_lazy_result(model, method, index, each, X) for index, each in enumerate(example))


def _answerable_row(estimator: Any, X: Any) -> Any:
    """A model of neighbours may refuse a row that has none."""
    row, known = example_row(X), vars(estimator).get("_fit_X")
    if not hasattr(estimator, "radius") or known is None or known.shape[1] != row.shape[1]:
        return row
    values = dense_rows(known, slice(0, 1))
    return type(row)(values, columns=row.columns) if is_frame(row) else values


def _lazy_result(model: Any, method: Any, index: int | None, example: Any, X: Any) -> Any:
    empty = example.head(0) if is_frame(example) else example[:0]
    apply = functools.partial(_apply, method=method, index=index, empty=empty)
    if not isinstance(X, da.Array):
        return X.map_partitions(apply, model, meta=empty, enforce_metadata=False)
    if is_frame(empty):
        import dask.dataframe as dd  # It needs pandas, which arrays don't.

        return dd.from_delayed([dask.delayed(apply)(each, model) for each in X.to_delayed().ravel()], empty)
    axes, sizes = "ikl"[: empty.ndim], dict(zip("kl", empty.shape[1:], strict=False))
    return da.blockwise(apply, axes, X, "ij", model, None, new_axes=sizes, concatenate=True, meta=empty)


def _apply(rows: Any, model: Any, *, method: Any, index: int | None, empty: Any) -> Any:
    if not rows.shape[0]:
        return empty
    with most_threads.set(1):  # Dask runs a task on each thread.
        found = method(model, rows)
    found = found if index is None else found[index]
    return found if is_frame(found) or scipy.sparse.issparse(found) else found.astype(empty.dtype, copy=False)


def score(estimator: Any, kind: Any, X: Any, y: Any, weights: Any) -> float:
    """Return what the method would for all rows. Only sums come back."""
    X, model = by_whole_rows(X), _snapshot(estimator)
    is_supervised = is_classifier(estimator) or is_regressor(estimator)
    if hasattr(estimator, "scorer_") and not (is_supervised and estimator.scoring is None):
        raise TypeError("On Dask, a search scores only by accuracy or R², with scoring=None. Pass X.compute().")
    if is_supervised and y is None:
        raise ValueError("score needs y.")
    measure = _errors if is_regressor(estimator) else _hits if is_supervised else _own_score
    pieces = aligned_pieces(X, y if is_supervised else None, weights)
    found = dask.compute(*(dask.delayed(_measured)(measure, kind, model, each) for each in pieces))
    if not (found := [each for each in found if each is not None]):
        raise ValueError("X has no rows of positive weight to score.")
    if not is_regressor(estimator):
        total, divisor = np.sum(found, axis=0)
        return float(total / (divisor or 1))
    errors = functools.reduce(operator.add, (each[0] for each in found))
    spreads = functools.reduce(Moments.merged, (each[1] for each in found)).products.diagonal()
    return float(np.where(spreads > 0, 1 - errors / np.where(spreads > 0, spreads, math.inf), errors == 0).mean())


def _measured(measure: Any, kind: Any, model: Any, piece: tuple[Any, Any, Any]) -> Any:
    X, y, weights = piece
    weights = np.ones(X.shape[0]) if weights is None else np.asarray(weights, np.float64)
    assert_all_finite(weights, input_name="sample_weight")
    with most_threads.set(1):
        return measure(kind, model, X, y, weights) if weights.any() else None


def _hits(kind: Any, model: Any, X: Any, y: Any, weights: Any) -> tuple[float, float]:
    return accuracy_score(y, kind.predict(model, X), sample_weight=weights, normalize=False), weights.sum()


def _errors(kind: Any, model: Any, X: Any, y: Any, weights: Any) -> tuple[Any, Moments]:
    y, predicted = np.asarray(y, np.float64).reshape(len(weights), -1), kind.predict(model, X).reshape(len(weights), -1)
    if y.shape != predicted.shape or not np.isfinite(y).all():
        raise ValueError(f"y must be finite, and have {predicted.shape[1]} column(s).")
    means = y[0] + np.average(y - y[0], 0, weights)
    spreads = weights @ np.square(y - means)
    return weights @ np.square(y - predicted), Moments(weights.sum(), means, np.diag(spreads), spreads)


def _own_score(kind: Any, model: Any, X: Any, _y: None, weights: Any) -> tuple[float, float]:
    """Return a sum and what to divide it by. K-means's score is the sum itself."""
    if hasattr(model, "cluster_centers_"):
        return kind.score(model, X, sample_weight=weights), 0
    return kind.score(model, X) * len(weights), len(weights)
