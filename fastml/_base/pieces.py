"""Answering for the rows of a large table without first converting it whole.

Copying a table takes longer than a linear model or K-means needs to read it. So each thread converts
a piece that stays in its cache, and answers for that.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from numpy.typing import NDArray
from sklearn import config_context, get_config

from fastml._base.columns import columns_of
from fastml._base.tables import check_size, is_float_rows, is_plain_array, plain_type, read_matrix
from fastml._core.slicing import slices
from fastml._core.threads import map_tasks, most_threads, thread_count

_PIECE_CELLS, _LEAST_PIECE_ROWS = 1 << 20, 1 << 12
_LEAST_ROWS, _LEAST_CELLS = 1 << 16, 1 << 23  # A smaller table's copy stays in the cache, or has too short columns.


def answer_rows(estimator: Any, X: Any, answer: Callable[[Any], NDArray[Any]], *, needs_rows: bool = False) -> Any:
    """Return `answer(read_matrix(estimator, X))`, which must have a row that depends on each row alone.

    `needs_rows` says that `answer` copies whatever is not floats in C order.
    """
    shape: Any = getattr(X, "shape", ())
    n_rows, n_columns = shape if len(shape) == 2 else (0, 0)
    is_large = n_rows >= _LEAST_ROWS and n_rows * n_columns >= _LEAST_CELLS
    if not (is_large and (piece_of := _cutter(X, needs_rows))):
        return answer(read_matrix(estimator, X, reset=False))
    check_size(X)
    read_matrix(estimator, X[:1] if isinstance(X, np.ndarray) else X.head(1), reset=False)  # Checks the columns.
    sample = answer(piece_of(slice(1)))
    if 2 * sample.size > n_columns:  # Copying the answers would then cost what the pieces save.
        return answer(piece_of(slice(None)))
    answers, settings = np.empty((n_rows, *sample.shape[1:]), sample.dtype), get_config()

    def fill(rows: slice) -> None:
        with most_threads.set(1), config_context(**settings):
            answers[rows] = answer(piece_of(rows))

    pieces = slices(n_rows, n_columns, max(_PIECE_CELLS, _LEAST_PIECE_ROWS * n_columns))
    map_tasks(fill, list(pieces), thread_count(vars(estimator).get("n_jobs")))
    return answers


def _cutter(X: Any, needs_rows: bool) -> Callable[[slice], NDArray[Any]] | None:
    """Return what gives some rows as an array, if X holds plain numbers that would be copied."""
    if is_plain_array(X):
        return X.__getitem__ if needs_rows and not is_float_rows(X) else None
    if (dtype := plain_type(X)) is None:
        return None
    if is_pandas_dataframe(X) and _is_one_array(X):
        return _cutter(X.to_numpy(), needs_rows)
    columns = [column.numbers() for column in columns_of(X)]
    return lambda rows: np.array([column[rows] for column in columns], dtype).T


def _is_one_array(frame: Any) -> bool:
    """Only then does pandas convert a row without copying it."""
    return np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:, 0].to_numpy())
