"""Weighted quantiles by selection, in linear time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Struct
from fastml._core.random import advance, below
from fastml._core.simd import where
from fastml._core.spans import copy
from fastml._core.threads import count_parts, part_bounds, run_parallel

# A share that the weights reach exactly counts as reached, however their sums were rounded.
SLACK = 1 - 2.0**-44
_VALUES_PER_CALL = 1 << 24  # Python then gets to see Ctrl-C.


def quantile_of(values: NDArray[Any], weights: NDArray[np.float64] | None, share: float, interpolates: bool) -> float:
    """`select_quantile` on copies. None stands for weights of 1."""
    weights = np.ones(len(values)) if weights is None else weights.copy()
    return _quantile_in_place(np.array(values, np.float64), weights, share, interpolates)


@kernel
def _quantile_in_place(values: Float64s, weights: Float64s, share: float, interpolates: bool) -> float:
    return select_quantile(values, weights, share, interpolates)


class _Medians(Struct):
    values: Float64s
    pitch: int
    weights: Float64s
    results: Float64s
    n_parts: int
    scratch: Float64s


def row_medians(values: NDArray[Any], weights: NDArray[np.float64], n_threads: int) -> NDArray[np.float64]:
    """Return the weighted median of each row's first `len(weights)` values."""
    n_parts, results = count_parts(n_threads, values.size >> 12), np.empty(len(values))
    job = _Medians(pitch=values.shape[1], weights=np.array(weights[: values.shape[1]], np.float64), n_parts=n_parts)
    job.scratch, step = np.empty(n_parts * (2 * len(weights) + 16)), max(1, _VALUES_PER_CALL // job.pitch)
    for start in range(0, len(values), step):
        job.values = np.ascontiguousarray(values[start : start + step], float)
        job.results = results[start : start + step]
        run_parallel(_take_medians, job, n_parts)
    return results


@kernel
def _take_medians(job: _Medians, part: int) -> None:
    size, n_rows = len(job.weights), len(job.results)
    scratch = job.scratch[part * (len(job.scratch) // job.n_parts) :]
    for row in range(*part_bounds(n_rows, part, job.n_parts)):
        copy(job.values[row * job.pitch :], scratch, size)
        copy(job.weights, scratch[size:], size)
        job.results[row] = select_quantile(scratch[:size], scratch[size:], 0.5, False)


@helper
def select_quantile(values: Float64s, weights: Float64s, share: float, interpolates: bool) -> float:
    """Return the least value with this share of the weight at or below it. Reorders both spans.

    With `interpolates`, weights must be 1, and the result is NumPy's default quantile.
    """
    total = 0.0
    for i in range(len(values)):
        total += weights[i]
    position = share * (len(values) - 1)
    value = _select(values, weights, int(position) + 1.0 if interpolates else share * total * SLACK)
    if not interpolates or position == int(position):
        return value
    following, n_up_to = float("inf"), 0
    for i in range(len(values)):
        n_up_to += values[i] <= value
        following = where((values[i] > value) & (values[i] < following), values[i], following)
    return value if n_up_to > int(position) + 1 else value + (following - value) * (position - int(position))


@helper
def _select(values: Float64s, weights: Float64s, wanted: float) -> float:
    start, stop, state = 0, len(values), len(values)
    while True:
        state = advance(state)
        pivot = values[start + below(stop - start, state)]
        middle, weight = _move_to_front(values, weights, start, stop, pivot, False)
        if weight >= wanted and middle > start:
            stop = middle
            continue
        wanted -= weight
        if 8 * (middle - start) < stop - start:  # Many may equal the pivot.
            middle, weight = _move_to_front(values, weights, middle, stop, pivot, True)
            if weight >= wanted or middle == stop:
                return pivot
            wanted -= weight
        start = middle


@helper
def _move_to_front(
    values: Float64s, weights: Float64s, start: int, stop: int, pivot: float, takes_equal: bool
) -> tuple[int, float]:
    """Partition without branches; return where the front ends, and its weight. NaN counts as equal."""
    front = 0.0
    for i in range(start, stop):
        value, weight = values[i], weights[i]
        moves = not value > pivot if takes_equal else value < pivot
        values[i], weights[i] = values[start], weights[start]
        values[start], weights[start] = value, weight
        start, front = start + moves, front + weight * moves
    return start, front
