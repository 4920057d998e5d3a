"""Labelling dense rows by measuring every centre, for when coding them would cost more."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Struct, invoke
from fastml._core.simd import LANES, floats, ints, lane_numbers, mask_bits, minimum, store, where
from fastml._core.threads import count_parts, part_bounds, run_parallel
from fastml._engines.distances.metrics import EUCLIDEAN, SQUARED, WIDE, Metric, gather_strip, new_metric, strip_totals
from fastml._engines.distances.points import Points, as_points
from fastml._engines.kmeans.table import check_size

_CYCLES_WORTH_A_THREAD = 1 << 16
_SET_UP_CYCLES = 1 << 20
_MOST_CYCLES = 1 << 32  # The other way lets Python see Ctrl-C.
_squared_metric = functools.lru_cache(functools.partial(new_metric, SQUARED))


class _Direct(Struct):
    metric: Metric
    points: Points
    centres: Points
    numbers: Int32s
    n_parts: int
    work: Float64s
    labels: Int32s
    squares: Float64s  # Per row, if they are wanted.
    has_overflowed: bool


def _cycles(X: NDArray[np.floating], n_centres: int) -> float:
    return len(X) * n_centres * (X.shape[1] / 7 + (0.3 if X.shape[1] < WIDE else 6))


def is_quick(X: NDArray[np.floating], n_centres: int) -> bool:
    """Whether this takes less than setting up or reading the rows for any other way."""
    return _cycles(X, n_centres) < _SET_UP_CYCLES // 2 + 20 * len(X)


def is_faster(X: NDArray[np.floating], n_centres: int) -> bool:
    coded = _SET_UP_CYCLES + (len(X) + n_centres) * (2 * X.shape[1] + 50) + len(X) * n_centres * (X.shape[1] + 6) / 60
    return _cycles(X, n_centres) < min(coded, _MOST_CYCLES)


def label_directly(
    X: NDArray[np.floating], centres: NDArray[np.float64], n_threads: int, squares: NDArray[np.float64] | None
) -> NDArray[np.int32]:
    """Return each row's nearest centre, and fill in any `squares` with the squared distances to those."""
    n_parts = count_parts(n_threads, int(_cycles(X, len(centres))) // _CYCLES_WORTH_A_THREAD)
    job = _Direct(metric=_squared_metric(X.shape[1]), points=as_points(X), centres=as_points(centres), n_parts=n_parts)
    job.labels = np.empty(len(X), np.int32)
    if squares is not None:
        job.squares = squares
    job.numbers, job.work = np.arange(len(centres), dtype=np.int32), np.empty(n_parts * (len(centres) + WIDE * LANES))
    run_parallel(_label, job, n_parts)
    check_size(math.inf if job.has_overflowed else 0.0)
    return job.labels


@kernel
def _label(job: _Direct, part: int) -> None:
    n_rows, n_centres, work = job.points.n_rows, job.centres.n_rows, job.work[part * len(job.work) // job.n_parts :]
    start, stop = part_bounds(n_rows, part, job.n_parts)
    while job.points.n_columns < WIDE and start + LANES <= stop:
        _label_strip(job, start, work)
        start += LANES
    for row in range(start, stop):
        invoke(job.metric.measure, job.metric, job.points, row, job.centres, job.numbers, work)
        best, nearest = 0, math.inf
        for centre in range(n_centres):
            best, nearest = where(work[centre] < nearest, centre, best), min(nearest, work[centre])
        job.labels[row] = best
        if len(job.squares):
            job.squares[row] = nearest
        if not work[best] < math.inf:
            job.has_overflowed = True


@helper
def _label_strip(job: _Direct, first: int, strip: Float64s) -> None:
    points, width, labels, nearest = job.points, job.points.n_columns, ints(0), floats(math.inf)
    store(job.labels, first, lane_numbers() + first)  # They name the rows until they are known.
    gather_strip(points, job.labels[first:], LANES, strip)
    for centre in range(job.centres.n_rows):
        squares = strip_totals(strip, job.centres.float64s[centre * width : (centre + 1) * width], EUCLIDEAN)
        labels, nearest = where(squares >= nearest, labels, centre), minimum(squares, nearest)
    store(job.labels, first, labels)
    if len(job.squares):
        store(job.squares, first, nearest)
    if mask_bits(nearest == math.inf):
        job.has_overflowed = True
