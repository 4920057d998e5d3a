"""The dual problem, and sequential minimal optimisation on a *working set* whose values of the function are at hand.

Both machines minimise ½ βᵀKβ - yᵀβ + ε |β|₁, with each β in a range around 0 and their sum 0. A row's *residual* is
y - Kβ. Raising its β gains at the rate of the residual plus its `up`, and lowering it loses at that plus its `down`.
At the optimum, the intercept lies between the top gain and the bottom loss; how far they overlap is the *gap*.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import lowest_bit
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int32s, Struct
from fastml._core.precision import Values, span_of
from fastml._core.rows import fused, round_up, widen
from fastml._core.simd import (
    LANES,
    Vector,
    floats,
    lane_of,
    largest,
    load,
    mask_bits,
    maximum,
    minimum,
    padded,
    smallest,
    store,
    where,
)
from fastml._engines.svm.functions import GRAIN

_LEAST_CURVATURE = 1e-12
_FIELDS = "betas", "residuals", "lows", "highs"


class Dual(Struct):
    size: int
    rows: Int32s
    epsilon: float
    betas: Float64s
    residuals: Float64s
    lows: Float64s
    highs: Float64s
    ups: Float64s  # Minus infinity where β is at its highest, and past the last row.
    downs: Float64s
    top: float
    bottom: float


def new_dual(rows: NDArray[np.int32], epsilon: float, **columns: Any) -> Dual:
    dual = Dual(size=len(rows), rows=rows, epsilon=epsilon)
    memory = padded(6 * (len(rows) + GRAIN & -GRAIN), np.float64)[:-LANES].reshape(6, -1)
    for name, line in zip((*_FIELDS, "ups", "downs"), memory, strict=True):
        line[: len(rows)] = columns.get(name, 0.0)
        setattr(dual, name, line)
    refresh(dual)
    return dual


def part_of(dual: Dual, places: NDArray[np.intp]) -> Dual:
    return new_dual(dual.rows[places], dual.epsilon, **{name: getattr(dual, name)[places] for name in _FIELDS})


@helper
def gap_of(dual: Dual) -> float:
    """Return the part of the gap that is more than rounding."""
    return dual.top - dual.bottom - 1e-15 * (abs(dual.top) + abs(dual.bottom))


@helper
def set_beta(dual: Dual, i: int, beta: float) -> None:
    dual.betas[i] = beta
    dual.ups[i] = where(beta < dual.highs[i], where(beta < 0, dual.epsilon, -dual.epsilon), -math.inf)
    dual.downs[i] = where(beta > dual.lows[i], where(beta > 0, -dual.epsilon, dual.epsilon), math.inf)


@helper
def find_gap(dual: Dual) -> None:
    """Any residual that is not finite makes the gap NaN."""
    tops, bottoms, checks = floats(-math.inf), floats(math.inf), floats(0.0)
    for i in range(0, dual.size, LANES):
        residuals = load(dual.residuals, i)
        tops, bottoms = maximum(residuals + load(dual.ups, i), tops), minimum(residuals + load(dual.downs, i), bottoms)
        checks += where(load(dual.highs, i) > load(dual.lows, i), residuals * 0.0, 0.0)
    dual.top, dual.bottom = largest(tops) if mask_bits(checks == 0.0) == 255 else math.nan, smallest(bottoms)


@helper
def refresh_rates(dual: Dual) -> None:
    for i in range(dual.size):
        set_beta(dual, i, dual.betas[i])
    for i in range(dual.size, round_up(dual.size)):
        dual.ups[i], dual.downs[i], dual.lows[i], dual.highs[i] = -math.inf, math.inf, 0.0, 0.0
    find_gap(dual)


@kernel
def refresh(dual: Dual) -> None:
    """Set all that follows from the βs and the residuals."""
    refresh_rates(dual)


class Square(Struct):
    """The function's values among a working set."""

    values: Values
    pitch: int
    diagonal: Float64s
    n_steps: int


@helper
def _keep_best(best: tuple, values: Vector, i: int) -> tuple[Vector, Vector]:
    return maximum(values, best[0]), where(values > best[0], floats(i), best[1])


@helper
def _winner(best: tuple) -> tuple[float, int]:
    value = largest(best[0])
    lane = lowest_bit(mask_bits(best[0] == value) | 1 << LANES - 1)
    return value, int(lane_of(best[1], lane)) + lane


@helper
def _room(dual: Dual, i: int, direction: float) -> tuple[float, float]:
    """Return where a β must stop, at its range's end or at the kink of |β|, and how far that is."""
    end = dual.highs[i] if direction > 0 else dual.lows[i]
    end = where(dual.betas[i] * direction < 0, 0.0, end)
    return end, (end - dual.betas[i]) * direction


def _stepper(is_single: bool) -> Kernel:
    span = span_of[is_single]

    def take_steps(dual: Dual, square: Square, goal: float, most_steps: int) -> None:
        """Raise the β of the top gain, and lower the one with which that gains most (Fan, Chen and Lin, 2005)."""
        values, residuals, diagonal = span(square.values), dual.residuals, square.diagonal
        for i in range(dual.size):
            diagonal[i] = values[i * square.pitch + i]
        raised, lowered, length, square.n_steps = values, values, 0.0, 0
        while True:
            tops, bottoms = (floats(-math.inf), floats(0.0)), floats(math.inf)
            for i in range(0, dual.size, LANES):
                moved = fused(widen(load(lowered, i)) - widen(load(raised, i)), length, load(residuals, i))
                store(residuals, i, moved)
                tops = _keep_best(tops, moved + load(dual.ups, i), i)
                bottoms = minimum(moved + load(dual.downs, i), bottoms)
            (dual.top, one), dual.bottom = _winner(tops), smallest(bottoms)
            if not gap_of(dual) > goal or square.n_steps >= most_steps:
                return
            raised, best = values[one * square.pitch :], (floats(-1.0), floats(0.0))
            for i in range(0, dual.size, LANES):
                slopes = dual.top - (load(residuals, i) + load(dual.downs, i))
                curvatures = fused(widen(load(raised, i)), -2.0, load(diagonal, i) + diagonal[one])
                best = _keep_best(
                    best, where(slopes > 0.0, slopes * slopes / maximum(curvatures, _LEAST_CURVATURE), -1.0), i
                )
            other = _winner(best)[1]
            (high, upward), (low, downward) = _room(dual, one, 1.0), _room(dual, other, -1.0)
            curvature = max(diagonal[one] + diagonal[other] - 2.0 * raised[other], _LEAST_CURVATURE)
            length = min((dual.top - (residuals[other] + dual.downs[other])) / curvature, upward, downward)
            set_beta(dual, one, high if length >= upward else dual.betas[one] + length)
            set_beta(dual, other, low if length >= downward else dual.betas[other] - length)
            lowered = values[other * square.pitch :]
            square.n_steps += 1

    return Kernel(take_steps, variant=str(is_single))


STEPPERS = {is_single: _stepper(is_single) for is_single in (False, True)}
