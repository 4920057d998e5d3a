"""From rows of scores to the winning class, or to probabilities."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Floats, Int64s, Struct
from fastml._core.rows import load_floats, store_some
from fastml._core.simd import LANES, Vector, absolute, floats, lane_of, maximum, where, with_lane, zip_lanes
from fastml._core.threads import count_parts, part_bounds, run_parallel
from fastml._core.vector_math import exp, log

_CELLS_WORTH_A_THREAD = 1 << 14
_LEAST_EXPONENT = -600.0  # Where the vectors' `exp` ends.


class _Job(Struct):
    scores: Float64s
    n_scores: int
    n_parts: int
    winners: Int64s
    outputs: Float64s
    takes_logs: bool


def _run(work: Kernel, scores: Floats, n_threads: int, **fields: Any) -> None:
    n_parts = count_parts(n_threads, scores.size // _CELLS_WORTH_A_THREAD)
    run_parallel(work, _Job(scores=scores, n_scores=scores.shape[1], n_parts=n_parts, **fields), n_parts)


def winners(scores: Floats, n_threads: int) -> NDArray[np.int64]:
    """Return each row's first highest score's place."""
    if scores.size < _CELLS_WORTH_A_THREAD // 4:
        return scores.argmax(axis=1)
    found = np.empty(len(scores), np.int64)
    _run(_find_winners, scores, n_threads, winners=found)
    return found


def softmax(scores: Floats, n_threads: int, *, takes_logs: bool = False) -> Floats:
    """Return probabilities or their logarithms, in place of the scores. Each row needs a finite one."""
    _run(_softmax, scores, n_threads, takes_logs=takes_logs)
    return scores


def logistic(scores: Floats, n_threads: int, *, takes_logs: bool = False) -> Floats:
    """Do as `softmax` for two classes, of which the second has the one column of scores."""
    outputs = np.empty((len(scores), 2))
    _run(_logistic, scores, n_threads, outputs=outputs, takes_logs=takes_logs)
    return outputs


@helper
def _rows_of(job: _Job, part: int) -> tuple[int, int]:
    n_rows = len(job.scores) // job.n_scores
    return part_bounds(n_rows, part, job.n_parts)


@kernel
def _find_winners(job: _Job, part: int) -> None:
    start, stop = _rows_of(job, part)
    for row in range(start, stop):
        scores, best, top = job.scores[row * job.n_scores :], 0, -math.inf
        for index in range(job.n_scores):
            best, top = where(scores[index] > top, index, best), where(scores[index] > top, scores[index], top)
        job.winners[row] = best


@helper
def _power(exponents: Vector) -> Vector:
    return where(exponents > _LEAST_EXPONENT, exp(exponents), 0.0)


@helper
def _log_of_one_plus(values: Vector) -> Vector:
    sums = values + 1.0
    return log(sums) + (values - (sums - 1.0)) / sums


@kernel
def _softmax(job: _Job, part: int) -> None:
    (start, stop), width = _rows_of(job, part), job.n_scores
    for first in range(start, stop, LANES):
        normalise_rows(job.scores[first * width :], (min(LANES, stop - first), width, width), job.takes_logs)


@helper
def normalise_rows(scores: Float64s, shape: tuple[int, int, int], takes_logs: bool) -> tuple[Vector, Vector]:
    """Apply the softmax to up to eight rows, and return what it takes off each: the top score, and then the rest.

    The shape is their number, width and pitch. Each row gets a lane, as classes are often too few to fill a vector.
    """
    (count, width, pitch), tops, sums = shape, floats(-math.inf), floats(0.0)
    for index in range(width):
        tops = maximum(tops, _column(scores[index:], count, pitch))
    for index in range(width):
        gaps = _column(scores[index:], count, pitch) - tops
        powers = _power(gaps)
        sums += powers
        _set_column(scores[index:], count, pitch, gaps if takes_logs else powers)
    logs, inverses = log(sums), 1.0 / sums
    for index in range(width):
        some = _column(scores[index:], count, pitch)
        _set_column(scores[index:], count, pitch, some - logs if takes_logs else some * inverses)
    return tops, logs


@helper
def _column(scores: Float64s, count: int, pitch: int) -> Vector:
    values = floats(0.0)
    for lane in range(LANES):
        values = with_lane(values, lane, scores[min(lane, count - 1) * pitch])
    return values


@helper
def _set_column(scores: Float64s, count: int, pitch: int, values: Vector) -> None:
    for lane in range(LANES):
        scores[min(lane, count - 1) * pitch] = lane_of(values, lane)


@kernel
def _logistic(job: _Job, part: int) -> None:
    start, stop = _rows_of(job, part)
    for first in range(start, stop, LANES):
        scores = load_floats(job.scores, first, stop - first)
        odds = _power(0.0 - absolute(scores))
        high = 0.0 - _log_of_one_plus(odds) if job.takes_logs else 1.0 / (odds + 1.0)
        low = high - absolute(scores) if job.takes_logs else odds * high
        pairs = zip_lanes(where(scores > 0.0, low, high), where(scores > 0.0, high, low))
        for half in range(2):
            if 2 * (stop - first) > half * LANES:
                store_some(job.outputs, 2 * first + half * LANES, pairs[half], 2 * (stop - first) - half * LANES)
