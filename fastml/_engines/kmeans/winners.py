"""Telling a row's nearest centre in the precision that both come in, where no rounding could change the answer."""

import math
from typing import Any

from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Float64s
from fastml._core.rows import fused, load_floats, total_of_16
from fastml._core.simd import LANES, floats, load_16, sum_of, where


@helper
def _clear_winner(row: Any, centres: Any) -> int:
    """Return the nearest centre, or -1 if another is about as near or any value is not finite."""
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
    return best if is_clear and total < math.inf else -1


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
    """Do as `_clear_winner` for a checked row. Centres of another shape or type, as users may set, also give -1."""
    if getattr(centres, "dtype", None) != row.dtype or centres.shape[1:] != row.shape[1:] or not centres.flags.carray:
        return -1
    return (_winner_of_singles if row.itemsize == 4 else _winner_of_doubles)(row, centres) if len(centres) else -1


@kernel
def _winner_of_singles(row: Float32s, centres: Float32s) -> int:
    return _clear_winner(row, centres)


@kernel
def _winner_of_doubles(row: Float64s, centres: Float64s) -> int:
    return _clear_winner(row, centres)
