"""The matrix of all distances."""

from typing import Any

import numpy as np
import scipy.sparse
import sklearn.metrics
from narwhals.dependencies import is_pandas_dataframe
from numpy.typing import NDArray

from fastml._base.estimator import Estimator
from fastml._base.lazy import refuse_lazy
from fastml._base.memory import require_memory
from fastml._base.metrics import METRIC_NAMES, block_function, complete_parameters, native_metric
from fastml._base.tables import read_points, result_type
from fastml._core.slicing import slices
from fastml._core.threads import thread_count
from fastml._engines.distances.matrix import all_distances


class PairwiseDistances(Estimator):
    """Stands where the input checks expect an estimator."""


def _read(X: Any, finite: bool | str) -> Any:
    if is_pandas_dataframe(X):  # Names don't matter here, and mixed ones would be refused.
        X = X.set_axis(range(X.shape[1]), axis=1)
    return read_points(PairwiseDistances(), X, reset=True, finite=finite)


def pairwise_distances(
    X: Any,
    Y: Any = None,
    metric: Any = "euclidean",
    *,
    n_jobs: int | None = None,
    ensure_all_finite: bool | str = True,
    **parameters: Any,
) -> NDArray[Any]:
    """Return the distance from each row of X to each row of Y, from float64 direct differences.

    Parameters
    ----------
    X : array, data frame or sparse matrix of shape (n_rows, n_features)
    Y : the same, of shape (n_others, n_features), default=None
        None means X.
    metric : str or callable, default="euclidean"
        Euclidean, squared Euclidean, Manhattan, Chebyshev, Minkowski and cosine distances are compiled.
        SciPy's other metrics, "haversine", "nan_euclidean", "precomputed" and functions of two rows work too.
    n_jobs : int, default=None
        The most threads to use. None means all cores.
    ensure_all_finite : bool or "allow-nan", default=True
        Otherwise, SciPy computes the distances and passes NaN and infinities on.
    **parameters
        For the metric, such as ``p``.

    Returns
    -------
    ndarray of shape (n_rows, n_others)
        Rounded to float32 if both inputs are float32.
    """
    refuse_lazy(X, Y)
    if not callable(metric) and not (isinstance(metric, str) and metric in METRIC_NAMES):
        raise ValueError(f"The 'metric' parameter must be a callable or one of {sorted(METRIC_NAMES)}, got {metric!r}.")
    if callable(metric) or metric == "precomputed":  # Rows may then be anything, and there is nothing to speed up.
        return sklearn.metrics.pairwise_distances(
            X, Y, metric, n_jobs=n_jobs, ensure_all_finite=ensure_all_finite, **parameters
        )
    if ensure_all_finite not in (True, False, "allow-nan"):
        raise ValueError(f"ensure_all_finite must be a bool or 'allow-nan', got {ensure_all_finite!r}.")
    finite = "allow-nan" if metric == "nan_euclidean" and ensure_all_finite else ensure_all_finite
    rows = _read(X, finite)
    others = rows if Y is None or Y is X else _read(Y, finite)
    if rows.shape[1] != others.shape[1]:
        raise ValueError(
            f"Incompatible dimension for X and Y matrices: X.shape[1] == {rows.shape[1]} "
            f"while Y.shape[1] == {others.shape[1]}"
        )
    dtype = np.result_type(result_type(X), result_type(X if Y is None else Y))
    require_memory(dtype.itemsize * rows.shape[0] * others.shape[0], "The distances", "Pass fewer rows at a time.")
    native = native_metric(metric, parameters)
    if native and (
        finite is True
        or all(np.isfinite(each.data if scipy.sparse.issparse(each) else each).all() for each in (rows, others))
    ):
        distances = all_distances(rows, others, *native, dtype, thread_count(n_jobs))
    else:
        has_scales = any(parameters.get(name) is not None for name in ("V", "VI"))
        if others is not rows and metric in ("seuclidean", "mahalanobis") and not has_scales:
            raise ValueError(f"The 'V' or 'VI' parameter is required for the {metric} metric when Y is passed.")
        fill = block_function(metric, complete_parameters(metric, parameters, rows))
        distances = np.empty((rows.shape[0], others.shape[0]), dtype)
        for some in slices(rows.shape[0], max(others.shape)):
            distances[some] = fill(rows[some], others)
    if others is rows and metric != "nan_euclidean":
        np.fill_diagonal(distances, 0)
    return distances
