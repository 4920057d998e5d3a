"""Scores straight from contiguous rows of floats, for when there are too few of them to pay for blocks."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Float64s, Struct
from fastml._core.rows import fused, load_floats, store_some
from fastml._core.simd import LANES, Vector, floats, lane_of, sum_of, unzip, with_lane
from fastml._core.spans import prefetch
from fastml._core.threads import run_parallel
from fastml._engines.linear.table import Floats, check_finite

_PRODUCTS_WORTH_A_THREAD, _FEW_PRODUCTS = 1 << 16, 1 << 18
_BYTES_AHEAD = 4096


class _Job(Struct):
    float32s: Float32s
    float64s: Float64s
    width: int
    coef: Float64s
    intercepts: Float64s
    shift: Float64s  # Empty for zeros.
    scores: Float64s
    n_parts: int
    has_overflowed: bool


def is_suitable(X: Any, n_scores: int) -> bool:
    is_readable = type(X) is np.ndarray and X.dtype.kind == "f" and X.flags.c_contiguous and X.flags.aligned
    return is_readable and (n_scores == 1 or len(X) < LANES or X.size * n_scores <= _FEW_PRODUCTS)


def direct_product(X: NDArray[Any], coef: Floats, intercepts: Any, shift: Floats | None, n_threads: int) -> Floats:
    """Return `(X - shift) @ coef.T + intercepts`."""
    n_parts = max(min(n_threads, X.size * len(coef) // _PRODUCTS_WORTH_A_THREAD), 1)
    scores = np.empty((len(X), len(coef)))
    job = _Job(width=X.shape[1], coef=np.ascontiguousarray(coef, np.float64), scores=scores, n_parts=n_parts)
    job.intercepts = np.zeros(len(coef)) + intercepts
    setattr(job, "float32s" if X.itemsize == 4 else "float64s", X)
    if shift is not None:
        job.shift = np.ascontiguousarray(shift, np.float64)
    run_parallel(_score_rows, job, n_parts)
    check_finite(math.inf if job.has_overflowed else 0.0)
    return scores


@kernel
def _score_rows(job: _Job, part: int) -> None:
    if len(job.float32s):
        _score_part(job, job.float32s, _BYTES_AHEAD // 4, part)
    else:
        _score_part(job, job.float64s, _BYTES_AHEAD // 8, part)


@helper
def _score_part(job: _Job, values: Any, ahead: int, part: int) -> None:
    """Four scores at a time, whose chains of additions overlap."""
    size, n_scores, totals = len(job.scores), len(job.intercepts), floats(0.0)
    start, stop, zeros = size * part // job.n_parts, size * (part + 1) // job.n_parts, floats(0.0)
    first, ahead = (start // n_scores, start % n_scores), ahead + 3 * job.width * (job.width < ahead)
    for index in range(start, stop, 4):
        second = _next(first, n_scores, index + 1 < stop)
        third = _next(second, n_scores, index + 2 < stop)
        fourth = _next(third, n_scores, index + 3 < stop)
        sums, pairs = (zeros, zeros, zeros, zeros), (first, second, third, fourth)
        for column in range(0, job.width & -LANES, LANES):
            sums = _add_four(job, values, pairs, sums, column, LANES, ahead)
        if job.width % LANES:
            sums = _add_four(job, values, pairs, sums, job.width & -LANES, job.width % LANES, ahead)
        halves = _fold(_fold(sums[0], sums[1]), _fold(sums[2], sums[3]))
        scores = _fold(halves, halves)
        for lane in range(4):
            scores = with_lane(scores, lane, lane_of(scores, lane) + job.intercepts[pairs[lane][1]])
        store_some(job.scores, index, scores, min(stop - index, 4))
        totals, first = fused(scores, 0.0, totals), _next(fourth, n_scores, True)
    if sum_of(totals) != 0:
        job.has_overflowed = True


@helper
def _next(pair: tuple[int, int], n_scores: int, exists: bool) -> tuple[int, int]:
    """Return the row and the score after these, or these again."""
    wraps = exists & (pair[1] + 1 == n_scores)
    return pair[0] + wraps, (pair[1] + exists) * (not wraps)


@helper
def _fold(first: Vector, second: Vector) -> Vector:
    """Return the sums of neighbouring lanes."""
    even, odd = unzip(first, second)
    return even + odd


@helper
def _add_four(job: _Job, values: Any, pairs: Any, sums: Any, column: int, count: int, ahead: int) -> Any:
    shift = load_floats(job.shift, column, count) if len(job.shift) else floats(0.0)
    return (
        _add(job, values, pairs[0], sums[0], shift, column, count, ahead),
        _add(job, values, pairs[1], sums[1], shift, column, count, ahead),
        _add(job, values, pairs[2], sums[2], shift, column, count, ahead),
        _add(job, values, pairs[3], sums[3], shift, column, count, ahead),
    )


@helper
def _add(job: _Job, values: Any, pair: Any, sums: Vector, shift: Vector, column: int, count: int, ahead: int) -> Vector:
    place = pair[0] * job.width + column
    prefetch(values, place + ahead)
    return fused(
        load_floats(values, place, count) - shift, load_floats(job.coef, pair[1] * job.width + column, count), sums
    )
