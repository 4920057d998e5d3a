"""From a metric's name and parameters to the engine's kind, or to a function that fills a block of distances."""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np
import scipy.spatial.distance
import sklearn.metrics
from numpy.typing import NDArray
from sklearn.neighbors import VALID_METRICS

from fastml._engines.distances.metrics import CHEBYSHEV, COSINE, EUCLIDEAN, MANHATTAN, MINKOWSKI, SQUARED
from fastml._engines.distances.points import Matrix, dense_rows

METRIC_NAMES = {name for names in VALID_METRICS.values() for name in names} | {"jensenshannon", "matching"}
_KINDS = {
    **dict.fromkeys(["euclidean", "l2"], EUCLIDEAN),
    **dict.fromkeys(["manhattan", "cityblock", "l1"], MANHATTAN),
    **dict.fromkeys(["chebyshev", "infinity"], CHEBYSHEV),
    "sqeuclidean": SQUARED,
    "cosine": COSINE,
}
_BLOCK_CELLS = 1 << 21

Block = Callable[[Matrix, Matrix], NDArray[Any]]


def native_metric(metric: Any, parameters: dict[str, Any]) -> tuple[int, float] | None:
    """Return the kind and p, if the engine has this metric."""
    given = {name: value for name, value in parameters.items() if value is not None}
    if metric in ("minkowski", "p"):
        p = given.pop("p", 2)
        if not (isinstance(p, Real) and float(p) > 0):
            raise ValueError(f"p must be a number greater than 0, got {p!r}.")
        return None if given else ({1: MANHATTAN, 2: EUCLIDEAN, math.inf: CHEBYSHEV}.get(float(p), MINKOWSKI), float(p))
    if metric in ("euclidean", "l2") and "squared" in given:
        metric = "sqeuclidean" if given.pop("squared") else metric
    return (_KINDS[metric], 2.0) if isinstance(metric, str) and metric in _KINDS and not given else None


def block_function(metric: Any, parameters: dict[str, Any], X: Matrix) -> Block:
    """Return a function for any other metric. Variances that it needs and isn't given are those of X."""
    if isinstance(metric, sklearn.metrics.DistanceMetric):
        return metric.pairwise
    parameters = dict(parameters)
    if metric == "pyfunc":
        metric = parameters.pop("func")
    if callable(metric):
        return lambda rows, others: _call_on_pairs(metric, parameters, rows, others)
    if metric in ("seuclidean", "mahalanobis") and not isinstance(X, np.ndarray):
        raise TypeError(f"Metric {metric!r} is not valid for sparse input.")
    if metric == "seuclidean" and "V" not in parameters:
        parameters["V"] = X.var(axis=0, ddof=1, dtype=np.float64)
    if metric == "mahalanobis" and "VI" not in parameters:
        parameters["VI"] = np.linalg.inv(parameters.pop("V") if "V" in parameters else np.atleast_2d(np.cov(X.T)))
    compute = _DENSE_FUNCTIONS.get(metric) or (
        lambda rows, others, **more: scipy.spatial.distance.cdist(
            rows, others, _SCIPY_NAMES.get(metric, metric), **more
        )
    )
    dtype = bool if metric in sklearn.metrics.pairwise.PAIRWISE_BOOLEAN_FUNCTIONS else np.float64

    def fill(rows: Matrix, others: Matrix) -> NDArray[Any]:
        own = dense_rows(rows, slice(None)).astype(dtype, copy=False)
        parts = (
            dense_rows(others, some).astype(dtype, copy=False) for some in slices(others.shape[0], others.shape[1])
        )
        return np.hstack([compute(own, part, **parameters) for part in parts])

    return fill


def slices(n_rows: int, cells_per_row: int) -> Iterator[slice]:
    """Cut rows into blocks of bounded size."""
    step = max(_BLOCK_CELLS // cells_per_row, 1)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def _call_on_pairs(metric: Any, parameters: dict[str, Any], rows: Matrix, others: Matrix) -> NDArray[Any]:
    left, right = (
        list(each) if isinstance(each, np.ndarray) else [each[[i]] for i in range(each.shape[0])]
        for each in (rows, others)
    )
    distances = np.empty((len(left), len(right)))
    for i, j in np.ndindex(distances.shape):
        distances[i, j] = metric(left[i], right[j], **parameters)
    return distances


def _nan_euclidean(
    rows: NDArray[Any], others: NDArray[Any], *, squared: bool = False, missing_values: Any = np.nan, copy: bool = True
) -> NDArray[Any]:
    """By direct differences, where scikit-learn's function would lose digits far from the origin."""
    rows, others = (np.where(each == missing_values, np.nan, each) for each in (rows, others))
    totals, counts = np.zeros((len(rows), len(others))), (rows == rows).astype("f4") @ (others == others).astype("f4").T
    for left, right in zip(rows.T, others.T, strict=True):
        totals += np.fmax(np.square(left[:, None] - right), 0)
    totals *= rows.shape[1] / np.where(counts > 0, counts, np.nan).astype(np.float64)
    return totals if squared else np.sqrt(totals)


_DENSE_FUNCTIONS: dict[str, Any] = {
    "haversine": sklearn.metrics.pairwise.haversine_distances,
    "nan_euclidean": _nan_euclidean,
}
_SCIPY_NAMES = {
    **dict.fromkeys(["l1", "manhattan"], "cityblock"),
    **{"l2": "euclidean", "p": "minkowski", "infinity": "chebyshev", "sokalmichener": "rogerstanimoto"},
}
