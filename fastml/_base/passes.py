"""What the estimators that work in passes over X share. Those find bad values in passing, and here they are named."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import assert_all_finite

from fastml._core.blas import one_blas_thread
from fastml._core.threads import thread_count
from fastml._engines.linear.few_rows import few_scores
from fastml._engines.linear.products import product
from fastml._engines.linear.table import NotFiniteError, Table


def as_table(estimator: Any, X: Any, **options: Any) -> Table:
    return Table(X, thread_count(vars(estimator).get("n_jobs")), **options)


@contextlib.contextmanager
def naming_bad_values(estimator: Any, X: Any) -> Iterator[None]:
    try:
        yield
    except NotFiniteError:
        values = X if isinstance(X, np.ndarray) else X.data
        assert_all_finite(values, estimator_name=type(estimator).__name__, input_name="X")
        raise


@contextlib.contextmanager
def solving(estimator: Any, X: Any) -> Iterator[Table]:
    """Yield the table for a checked X."""
    with naming_bad_values(estimator, X), one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
        yield as_table(estimator, X)


def linear_scores(
    estimator: Any, X: Any, coef: NDArray[Any], intercepts: Any, dtype: Any = np.float64, **options: Any
) -> NDArray[Any]:
    """Return `X @ coef.T + intercepts`. The options are `Table`'s, and `is_single` for `product`."""
    if coef.ndim != 2 or coef.shape[1] != X.shape[1]:
        raise ValueError(f"X has {X.shape[1]} features, but the coefficients have shape {coef.shape}.")
    is_single = bool(options.pop("is_single", False))
    is_plain = options.get("threshold") is None
    if is_plain and (scores := few_scores(X, coef, intercepts, dtype, options.get("shift"))) is not None:
        return scores
    with naming_bad_values(estimator, X):
        return product(as_table(estimator, X, **options), coef, intercepts, dtype, is_single=is_single)
