"""From a metric's name and parameters to the engine's kind, or to a function that fills a block of distances."""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import scipy.spatial.distance
import sklearn.metrics
from numpy.typing import NDArray
from sklearn.neighbors import VALID_METRICS

from fastml._core.slicing import slices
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

Block = Callable[[Matrix, Matrix], NDArray[Any]]


def native_metric(metric: Any, parameters: dict[str, Any]) -> tuple[int, float] | None:
    """Return the kind and p, if the engine has this metric."""
    given = {
        name: value for name, value in parameters.items() if value is not None and not name.endswith("_norm_squared")
    }
    if metric in ("minkowski", "p"):
        p = given.pop("p", 2)
        if not (isinstance(p, Real) and float(p) > 0):
            raise ValueError(f"p must be a number greater than 0, got {p!r}.")
        return None if given else ({1: MANHATTAN, 2: EUCLIDEAN, math.inf: CHEBYSHEV}.get(float(p), MINKOWSKI), float(p))
    if metric in ("euclidean", "l2") and "squared" in given:
        metric = "sqeuclidean" if given.pop("squared") else metric
    return (_KINDS[metric], 2.0) if isinstance(metric, str) and metric in _KINDS and not given else None


def complete_parameters(metric: Any, parameters: dict[str, Any], X: Matrix) -> dict[str, Any]:
    """Check the arrays that SciPy would trust. Variances that a metric needs and isn't given are those of X."""
    if not isinstance(metric, str):
        return parameters
    given, width = {name: value for name, value in parameters.items() if value is not None}, X.shape[1]
    if metric in ("seuclidean", "mahalanobis", "haversine") and not isinstance(X, np.ndarray):
        raise ValueError(f"Metric {metric!r} not valid for sparse input.")
    if metric == "haversine" and width != 2:
        raise ValueError("Haversine distance only valid in 2 dimensions")
    if metric == "pyfunc" and "func" not in given:
        raise ValueError("The metric 'pyfunc' needs a function, as the parameter 'func'.")
    for name in given.keys() & {"V", "VI", "w"} if metric != "pyfunc" else ():
        given[name], shape = np.asarray(given[name], np.float64), (width,) * (1 + (metric == "mahalanobis"))
        if given[name].shape != shape:
            raise ValueError(f"The metric's parameter {name} has shape {given[name].shape}, but X needs {shape}.")
        sizes = given[name].diagonal() if given[name].ndim == 2 else given[name]
        if not (np.isfinite(given[name]).all() and ((sizes > 0) if name == "V" else (sizes >= 0)).all()):
            raise ValueError(f"The metric's parameter {name} must be finite, and give each column a positive scale.")
    if metric == "seuclidean" and "V" not in given:
        # A constant column is as far from a query in every row, so it is left out.
        variances = X.var(axis=0, ddof=min(len(X) - 1, 1), dtype=np.float64)
        given["V"] = np.where((variances > 0) & (np.ptp(X, axis=0) > 0), variances, np.inf)
    if metric == "mahalanobis" and "VI" not in given:
        given["VI"] = np.linalg.inv(given.pop("V") if "V" in given else np.atleast_2d(np.cov(X.T)))
    return given


def block_function(metric: Any, parameters: dict[str, Any], row_form: str = "floats") -> Block:
    """Return a function for a metric that the engine lacks. A callable gets "floats", "bools" or sparse "matrices"."""
    if isinstance(metric, sklearn.metrics.DistanceMetric):
        return metric.pairwise
    if callable(metric) or metric == "pyfunc":
        parameters = dict(parameters)
        function = functools.partial(metric if callable(metric) else parameters.pop("func"), **parameters)
        return lambda rows, others: _call_on_pairs(function, _listed(rows, row_form), _listed(others, row_form))
    compute = _DENSE_FUNCTIONS.get(metric) or functools.partial(_by_scipy, _SCIPY_NAMES.get(metric, metric))
    dtype = bool if metric in sklearn.metrics.pairwise.PAIRWISE_BOOLEAN_FUNCTIONS else np.float64

    def fill(rows: Matrix, others: Matrix) -> NDArray[Any]:
        own = dense_rows(rows, slice(None)).astype(dtype, copy=False)
        parts = (dense_rows(others, some).astype(dtype, copy=False) for some in slices(*others.shape))
        return np.hstack([compute(own, part, **parameters) for part in parts])

    return fill


def _by_scipy(name: str, rows: NDArray[Any], others: NDArray[Any], **parameters: Any) -> NDArray[Any]:
    """Equal rows get 0, where SciPy would give a rounding error or 0 / 0."""
    distances = scipy.spatial.distance.cdist(rows, others, name, **parameters)
    is_suspect = ~(distances > 1e-7) & (distances != 0)
    for row in np.flatnonzero(is_suspect.any(axis=1)):
        suspects = np.flatnonzero(is_suspect[row])
        distances[row, suspects[(others[suspects] == rows[row]).all(axis=1)]] = 0
    return distances


def haversine(left: NDArray[Any], right: NDArray[Any]) -> NDArray[np.float64]:
    """Return the angles between places, whose latitude and longitude lie along the last axis."""
    squares = np.square(np.sin((left - right) / 2))
    cosines = np.cos(left[..., 0], dtype=np.float64) * np.cos(right[..., 0], dtype=np.float64)
    return 2 * np.arcsin(np.sqrt(np.clip(squares[..., 0] + cosines * squares[..., 1], 0, 1)))


def _listed(X: Matrix, form: str) -> list[Any]:
    if isinstance(X, np.ndarray):
        return list(X.astype(bool if form == "bools" else np.float64, copy=False))
    X = scipy.sparse.csr_matrix(X) if form == "matrices" else X
    return [X[[row]] for row in range(X.shape[0])]


def _call_on_pairs(function: Any, rows: list[Any], others: list[Any]) -> NDArray[Any]:
    distances = np.empty((len(rows), len(others)))
    for i, j in np.ndindex(distances.shape):
        distances[i, j] = function(rows[i], others[j])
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
    "haversine": lambda rows, others: haversine(rows[:, None], others),
    "nan_euclidean": _nan_euclidean,
}
_SCIPY_NAMES = {
    **dict.fromkeys(["l1", "manhattan"], "cityblock"),
    **{"l2": "euclidean", "p": "minkowski", "infinity": "chebyshev", "sokalmichener": "rogerstanimoto"},
}
