"""Tables of points as kernels see them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Float64s, Int32s, Int64s, Struct
from fastml._core.ordering import last_up_to
from fastml._core.rows import load_floats
from fastml._core.simd import LANES, Vector, absolute, floats, largest, maximum, sum_of
from fastml._core.slicing import converted
from fastml._core.spans import prefetch
from fastml._core.threads import part_bounds, run_parallel, thread_count

Matrix = Any  # A C-contiguous array of finite float32 or float64, or a canonical CSR array of those.
_FEW_VALUES, _VALUES_WORTH_THREADS = 64, 1 << 18
_PREFETCHED_LINES = 8  # The hardware follows a longer row by itself.


class Points(Struct):
    """Rows, one after the other."""

    n_rows: int
    n_columns: int
    float32s: Float32s  # The values are in one of these two.
    float64s: Float64s
    row_starts: Int64s  # For sparse rows, as is the next.
    columns: Int32s
    factors: Float64s  # If set, what scales each row to length 1, or 0 for a row of zeros.


def as_points(X: Matrix, normalises: bool = False) -> Points:
    points, values = Points(n_rows=X.shape[0], n_columns=X.shape[1]), X
    if not isinstance(X, np.ndarray):
        values = np.ascontiguousarray(X.data)
        points.row_starts = np.ascontiguousarray(X.indptr, np.int64)
        points.columns = np.ascontiguousarray(X.indices, np.int32)
    setattr(points, "float32s" if values.itemsize == 4 else "float64s", values)
    if normalises:
        points.factors = np.empty(X.shape[0])
        _find_factors(points)
    return points


class _Check(Struct):
    points: Points
    totals: Float64s


def is_finite(values: NDArray[Any], n_jobs: int | None = None) -> bool:
    """Whether contiguous floats are all finite."""
    if values.size <= _FEW_VALUES and math.isfinite(sum(values.ravel().tolist())):
        return True
    if values.size >= _VALUES_WORTH_THREADS:
        job = _Check(points=as_points(values.reshape(1, -1)), totals=np.empty(thread_count(n_jobs)))
        run_parallel(_add_up, job, len(job.totals))
        if np.isfinite(job.totals).all():
            return True
    return bool(np.isfinite(values).all())  # A sum may only have overflowed.


@kernel
def _add_up(job: _Check, part: int) -> None:
    size, totals = job.points.n_columns, floats(0.0)
    start, stop = part_bounds(size, part, len(job.totals))
    for index in range(start, stop, LANES):
        totals += values_at(job.points, index, stop - index)
    job.totals[part] = sum_of(totals)


def dense_rows(X: Matrix, rows: Any) -> NDArray[Any]:
    return X[rows] if isinstance(X, np.ndarray) else X[rows].toarray()


@helper
def value_at(points: Points, index: int) -> float:
    return np.float64(points.float32s[index]) if len(points.float32s) else points.float64s[index]


@helper
def values_at(points: Points, index: int, count: int) -> Vector:
    if len(points.float32s):
        return load_floats(points.float32s, index, count)
    return load_floats(points.float64s, index, count)


@helper
def factor_of(points: Points, row: int) -> float:
    return points.factors[row] if len(points.factors) else 1.0


@helper
def coordinate(points: Points, row: int, column: int) -> float:
    """Return a value of a dense row, scaled by its factor."""
    return value_at(points, row * points.n_columns + column) * factor_of(points, row)


@helper
def coordinates(points: Points, row: int, column: int) -> Vector:
    """Like `coordinate`, for a vector of columns. Those past the last are zero."""
    return values_at(points, row * points.n_columns + column, points.n_columns - column) * factor_of(points, row)


@helper
def prefetch_row(points: Points, row: int) -> None:
    start = row * points.n_columns
    if len(points.float32s):
        for offset in range(0, min(points.n_columns + 15, 16 * _PREFETCHED_LINES), 16):
            prefetch(points.float32s, start + min(offset, points.n_columns - 1))
    else:
        for offset in range(0, min(points.n_columns + 7, 8 * _PREFETCHED_LINES), 8):
            prefetch(points.float64s, start + min(offset, points.n_columns - 1))


@helper
def extent_of(points: Points, row: int) -> tuple[int, int]:
    """Return where a row's values start and stop."""
    if len(points.row_starts):
        return points.row_starts[row], points.row_starts[row + 1]
    return row * points.n_columns, (row + 1) * points.n_columns


@kernel
def _find_factors(points: Points) -> None:
    for row in range(points.n_rows):
        (start, stop), sizes, squares = extent_of(points, row), floats(0.0), floats(0.0)
        for index in range(start, stop, LANES):
            sizes = maximum(sizes, absolute(values_at(points, index, stop - index)))
        size = largest(sizes)
        scale = 1.0 if 1e-100 < size < 1e100 else 1 / size
        for index in range(start, stop, LANES):
            values = values_at(points, index, stop - index) * scale
            squares += values * values
        points.factors[row] = scale / math.sqrt(sum_of(squares)) if size > 1e-300 else 0.0


@helper
def cell_of(points: Points, row: int, column: int) -> float:
    """Return a value of a dense or a sparse row."""
    if not len(points.row_starts):
        return value_at(points, row * points.n_columns + column)
    count = points.row_starts[row + 1] - points.row_starts[row]
    entry = last_up_to(points.columns, points.row_starts[row], count, column)
    return value_at(points, entry) if count and points.columns[entry] == column else 0.0


def in_form(X: Matrix, is_dense: bool) -> Iterable[tuple[int, Matrix]]:
    """Return first rows and the rows from there on, converted a piece at a time if X has the other form."""
    if isinstance(X, np.ndarray) == is_dense:
        return [(0, X)]
    return converted(X, lambda rows: rows.toarray() if is_dense else scipy.sparse.csr_array(rows))


def parts_agree(X: Matrix) -> bool:
    """Whether a CSR array's three parts have fitting lengths and types. The indices go unread."""
    starts, columns = X.indptr, X.indices
    return (
        starts.dtype.kind == columns.dtype.kind == "i"
        and starts.shape == (X.shape[0] + 1,)
        and columns.shape == X.data.shape == (starts[-1],)
    )
