"""Telling a row's nearest centre in the precision that both come in, where no rounding could change the answer.

This needs no set-up, whereas the faster ways first make several passes over the centres.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Float64s, Int32s, Struct
from fastml._core.rows import fused, load_floats, total_of_16
from fastml._core.simd import LANES, floats, load_16, sum_of, where
from fastml._core.threads import count_parts, part_bounds, run_parallel
from fastml._engines.distances.points import Points, as_points

UNCLEAR = -1
_MOST_ROWS, _LEAST_COLUMNS = 160, 16
_CACHED_BYTES, _MOST_UNCACHED_ROWS = 1 << 22, 8  # Each row reads all centres anew.
_TERMS_WORTH_A_THREAD = 1 << 17


class _Few(Struct):
    points: Points
    centres: Points
    n_parts: int
    labels: Int32s


@helper
def _clear_winner(row: Any, centres: Any) -> int:
    """Return the nearest centre, or `UNCLEAR` if another is about as near or any value is not finite."""
    width, best, nearest, second, total = len(row), 0, math.inf, math.inf, 0.0
    last = len(centres) // width - 1
    for first in range(0, last + 1, 4):
        four = (
            centres[first * width :],
            centres[min(first + 1, last) * width :],
            centres[min(first + 2, last) * width :],
            centres[min(first + 3, last) * width :],
        )
        squares = _four_squares(row, four)
        for i in range(4):
            square = squares[i] if first + i <= last else math.inf
            best, total = where(square < nearest, first + i, best), total + squares[i]
            nearest, second = min(nearest, square), min(second, max(nearest, square))
    # No term is negative, so in float32 a sum is within (width + 3) 2⁻²⁴ of the truth, to first order. This allows
    # both sums four times that, and what underflow takes.
    is_clear = nearest + width * 1e-37 < second * (1 - (width + 8) * 2.0**-21)
    return best if is_clear and total < math.inf else UNCLEAR


@helper
def _four_squares(row: Any, centres: Any) -> Any:
    width, whole, rests = len(row), len(row) & -16, (0.0, 0.0, 0.0, 0.0)
    if whole < width:
        rests = _rest(row, centres[0]), _rest(row, centres[1]), _rest(row, centres[2]), _rest(row, centres[3])
    if not whole:
        return rests
    first = second = third = fourth = load_16(row, 0) * 0.0
    for column in range(0, whole, 16):
        own = load_16(row, column)
        first, second = _add(first, own - load_16(centres[0], column)), _add(second, own - load_16(centres[1], column))
        third, fourth = _add(third, own - load_16(centres[2], column)), _add(fourth, own - load_16(centres[3], column))
    totals = total_of_16(first), total_of_16(second), total_of_16(third), total_of_16(fourth)
    return totals[0] + rests[0], totals[1] + rests[1], totals[2] + rests[2], totals[3] + rests[3]


@helper
def _add(squares: Any, gaps: Any) -> Any:
    return fused(gaps, gaps, squares)


@helper
def _rest(row: Any, centre: Any) -> float:
    squares = floats(0.0)
    for column in range(len(row) & -16, len(row), LANES):
        left = len(row) - column
        squares = _add(squares, load_floats(row, column, left) - load_floats(centre, column, left))
    return sum_of(squares)


def winner_for(row: NDArray[Any], centres: Any) -> int:
    """Do as `_clear_winner` for a checked row. It is also unclear with centres of another shape or type."""
    if getattr(centres, "dtype", None) != row.dtype or centres.shape[1:] != row.shape[1:] or not centres.flags.carray:
        return UNCLEAR
    return (_winner_of_singles if row.itemsize == 4 else _winner_of_doubles)(row, centres) if len(centres) else UNCLEAR


@kernel
def _winner_of_singles(row: Float32s, centres: Float32s) -> int:
    return _clear_winner(row, centres)


@kernel
def _winner_of_doubles(row: Float64s, centres: Float64s) -> int:
    return _clear_winner(row, centres)


def winners_of_few(X: NDArray[Any], centres: NDArray[Any], n_threads: int) -> NDArray[np.int32] | None:
    """Do as `_clear_winner` for each row; or return None if these rows and centres don't suit."""
    most_rows = _MOST_ROWS if centres.nbytes <= _CACHED_BYTES else _MOST_UNCACHED_ROWS
    if len(X) > most_rows or X.shape[1] < _LEAST_COLUMNS or X.dtype != centres.dtype:
        return None
    job = _Few(points=as_points(X), centres=as_points(centres), labels=np.empty(len(X), np.int32))
    job.n_parts = count_parts(n_threads, len(X), len(X) * centres.size // _TERMS_WORTH_A_THREAD)
    run_parallel(_label_few, job, job.n_parts)
    return job.labels


@kernel
def _label_few(job: _Few, part: int) -> None:
    points, width = job.points, job.points.n_columns
    for row in range(*part_bounds(points.n_rows, part, job.n_parts)):
        if len(points.float32s):
            job.labels[row] = _clear_winner(points.float32s[row * width : (row + 1) * width], job.centres.float32s)
        else:
            job.labels[row] = _clear_winner(points.float64s[row * width : (row + 1) * width], job.centres.float64s)
