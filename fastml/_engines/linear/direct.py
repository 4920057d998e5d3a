"""Scores straight from contiguous floats, which spares a sweep's set-up and its trips through blocks."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Float64s, Floats, Struct
from fastml._core.rows import fused, load_floats, round_up, store_some
from fastml._core.simd import LANES, Vector, floats, padded, store, sum_of, unzip
from fastml._core.spans import prefetch
from fastml._core.threads import count_parts, part_bounds, run_parallel
from fastml._core.tile import BEST_HEIGHT, register_tile
from fastml._engines.linear.blocks import or_else
from fastml._engines.linear.table import Table, check_finite, spanned_values

_PRODUCTS_WORTH_A_THREAD, _FEW_PRODUCTS = 1 << 16, 1 << 21
_MOST_CACHED = 1 << 14  # Coefficients, which every few rows meet anew. Wider tables are taken in bands.
_LEAST_BAND = 256
_BYTES_AHEAD, _VALUES_AHEAD = 4096, 128
_CACHED_SCORES = 1 << 13


class _Job(Struct):
    float32s: Float32s  # The matrix is in one of these two.
    float64s: Float64s
    width: int
    column_step: int  # If it lies by column.
    n_rows: int
    n_scores: int
    band: int  # The columns that a tile meets.
    coef: Float64s
    intercepts: Float64s
    shift: Float64s  # Empty for zeros, as is the next.
    row_shifts: Float64s
    scratch: Float64s  # For tiles.
    scores: Float64s
    n_parts: int
    has_overflowed: bool


def is_suitable(X: Any, n_scores: int) -> bool:
    if not (type(X) is np.ndarray and X.dtype.kind == "f" and X.flags.aligned):
        return False
    if not X.flags.c_contiguous:
        return n_scores == 1 and X.strides[0] == X.itemsize
    is_cached = min(X.shape[1], _LEAST_BAND) * round_up(n_scores) <= 4 * _MOST_CACHED
    return n_scores == 1 or len(X) < LANES or (is_cached and (X.itemsize == 8 or X.size * n_scores <= _FEW_PRODUCTS))


def goes_by_column(X: NDArray[Any]) -> bool:
    return len(X) >= LANES and not X.flags.c_contiguous


def direct_product(X: NDArray[Any], coef: Floats, intercepts: Any, table: Table) -> Floats:
    """Return `(X - shifts) @ coef.T + intercepts`, with the table's shifts. Those of rows need X to go by column."""
    shift, n_threads = table.shift, table.n_threads
    n_parts = count_parts(n_threads, X.size * len(coef) // _PRODUCTS_WORTH_A_THREAD)
    scores, coef = np.empty((len(X), len(coef))), np.ascontiguousarray(coef, np.float64)
    job, work = _Job(width=X.shape[1], scores=scores, n_parts=n_parts), _add_up_rows
    job.shift = np.ascontiguousarray(() if shift is None else shift, np.float64)
    if has_few_rows := len(X) < LANES:  # The coefficients then stream past them.
        X, coef = coef, np.subtract(X, 0.0 if shift is None else shift, dtype=np.float64, order="C")
    elif goes_by_column(X):
        work, job.column_step = _add_up_columns, X.strides[1] // X.itemsize
        job.row_shifts = np.ascontiguousarray(() if table.row_shifts is None else table.row_shifts)
    elif len(coef) > 1 or shift is not None:
        job.band = min(max(_MOST_CACHED // round_up(len(coef)) & -LANES, _LEAST_BAND), round_up(X.shape[1]))
        share = job.band * (round_up(len(coef)) + BEST_HEIGHT) + 2 * LANES
        job.scratch, work = padded(n_parts * share, np.float64)[:-LANES], _tile_rows
    job.n_rows, job.n_scores, job.coef = len(X), len(coef), coef
    job.intercepts = np.zeros(len(coef)) + (0.0 if has_few_rows else intercepts)
    setattr(job, "float32s" if X.itemsize == 4 else "float64s", spanned_values(X))
    run_parallel(work, job, n_parts)
    check_finite(math.inf if job.has_overflowed else 0.0)
    return scores + intercepts if has_few_rows else scores


@kernel
def _add_up_rows(job: _Job, part: int) -> None:
    """Write a line of scores for each row of coefficients."""
    if len(job.float32s):
        _add_up_part(job, job.float32s, _BYTES_AHEAD // 4, part)
    else:
        _add_up_part(job, job.float64s, _BYTES_AHEAD // 8, part)


@helper
def _add_up_part(job: _Job, values: Any, ahead: int, part: int) -> None:
    (start, stop), totals = part_bounds(job.n_rows, part, job.n_parts), floats(0.0)
    ahead = ahead + 3 * job.width * (job.width < ahead)
    for row in range(start, stop, LANES):
        for index in range(job.n_scores):
            coef = job.coef[index * job.width :]
            upper, lower = _four(job, values, coef, row, stop, ahead), _four(job, values, coef, row + 4, stop, ahead)
            scores = _fold(upper, lower) + job.intercepts[index]
            store_some(job.scores, index * job.n_rows + row, scores, stop - row)
            totals = fused(scores, 0.0, totals)
    if sum_of(totals) != 0:
        job.has_overflowed = True


@helper
def _four(job: _Job, values: Any, coef: Float64s, row: int, stop: int, ahead: int) -> Vector:
    """Return two partial sums for each of four rows, whose chains of additions overlap. The last row repeats."""
    width, last, zeros = job.width, stop - 1, floats(0.0)
    rows = min(row, last) * width, min(row + 1, last) * width, min(row + 2, last) * width, min(row + 3, last) * width
    sums = zeros, zeros, zeros, zeros
    for column in range(0, width & -LANES, LANES):
        sums = _add_four(values, coef, rows, sums, column, LANES, ahead)
    if width % LANES:
        sums = _add_four(values, coef, rows, sums, width & -LANES, width % LANES, ahead)
    return _fold(_fold(sums[0], sums[1]), _fold(sums[2], sums[3]))


@helper
def _fold(first: Vector, second: Vector) -> Vector:
    """Return the sums of neighbouring lanes."""
    even, odd = unzip(first, second)
    return even + odd


@helper
def _add_four(values: Any, coef: Float64s, rows: Any, sums: Any, column: int, count: int, ahead: int) -> Any:
    factors = load_floats(coef, column, count)
    return (
        fused(_streamed(values, rows[0] + column, count, ahead), factors, sums[0]),
        fused(_streamed(values, rows[1] + column, count, ahead), factors, sums[1]),
        fused(_streamed(values, rows[2] + column, count, ahead), factors, sums[2]),
        fused(_streamed(values, rows[3] + column, count, ahead), factors, sums[3]),
    )


@helper
def _streamed(values: Any, place: int, count: int, ahead: int) -> Vector:
    prefetch(values, place + ahead)
    return load_floats(values, place, count)


@kernel
def _add_up_columns(job: _Job, part: int) -> None:
    """Write the one score of each row of a matrix that lies by column, as a frame's does."""
    (first, stop), totals = part_bounds(job.n_rows, part, job.n_parts), floats(0.0)
    for start in range(first, stop, _CACHED_SCORES):
        scores = job.scores[start : min(start + _CACHED_SCORES, stop)]
        for column in range(0, job.width, 4):
            if len(job.float32s):
                totals += _add_four_columns(job, job.float32s, column, start, scores)
            else:
                totals += _add_four_columns(job, job.float64s, column, start, scores)
    if sum_of(totals) != 0:
        job.has_overflowed = True


@helper
def _add_four_columns(job: _Job, values: Any, first: int, start: int, scores: Float64s) -> Vector:
    """Return zeros if the scores stay finite."""
    totals, stop = floats(0.0), min(first + 4, job.width)
    for row in range(0, len(scores), LANES):
        count = len(scores) - row
        sums = load_floats(scores, row, count) if first else floats(job.intercepts[0])
        shifts = load_floats(job.row_shifts, start + row, count) if len(job.row_shifts) else floats(0.0)
        for column in range(first, stop):
            some = _streamed(values, column * job.column_step + start + row, count, _VALUES_AHEAD) - shifts
            sums = fused(some - or_else(job.shift, column, 0.0), job.coef[column], sums)
        store_some(scores, row, sums, count)
        totals += sums * 0.0
    return totals


@helper
def _keep_scores(out: tuple[Float64s, int, Vector, int], row: int, sums: Vector) -> None:
    """With a `count` of scores to add to, leave all others as they are."""
    scores, pitch, intercepts, count = out
    if row * pitch < len(scores):
        before = load_floats(scores, row * pitch, count) if count else intercepts
        store_some(scores, row * pitch, sums + before, count or len(scores) - row * pitch)


_tile = register_tile(LANES, fused, _keep_scores, BEST_HEIGHT)


@kernel
def _tile_rows(job: _Job, part: int) -> None:
    """Write a line of scores for each row. Each part lays out the coefficients for itself, in panels."""
    n_scores, totals = job.n_scores, floats(0.0)
    rows = job.scratch[len(job.scratch) // job.n_parts * part :]
    panels, (start, stop) = rows[BEST_HEIGHT * job.band :], part_bounds(job.n_rows, part, job.n_parts)
    for left in range(0, job.width, job.band):
        depth = min(job.band, job.width - left)
        for index in range(n_scores):
            for at in range(depth):
                panels[(index & -LANES) * depth + at * LANES + index % LANES] = job.coef[index * job.width + left + at]
        for first in range(start, stop, BEST_HEIGHT):
            if len(job.float32s):
                _read_rows(job, job.float32s, rows, (first, stop), left)
            else:
                _read_rows(job, job.float64s, rows, (first, stop), left)
            # Whole vectors are quicker to store. What they spill into the next row is overwritten, in this order.
            for index in range(n_scores - 1 & -LANES, -1, -LANES):
                scores, count = job.scores[first * n_scores + index : stop * n_scores], n_scores - index
                out = scores, n_scores, load_floats(job.intercepts, index, count), count if left else 0
                _tile(out, (rows, 1, job.band), (panels[index * depth :], LANES), depth)
            last = min(first + BEST_HEIGHT, stop) * n_scores
            for place in range(first * n_scores, last, LANES):
                totals = totals + load_floats(job.scores, place, last - place) * 0.0
    if sum_of(totals) != 0:
        job.has_overflowed = True


@helper
def _read_rows(job: _Job, values: Any, rows: Float64s, bounds: tuple[int, int], left: int) -> None:
    (first, stop), width, ahead = bounds, job.width, max(BEST_HEIGHT * job.width, _BYTES_AHEAD // 8)
    for column in range(left, min(left + job.band, width), LANES):
        shift = load_floats(job.shift, column, width - column) if len(job.shift) else floats(0.0)
        for i in range(min(BEST_HEIGHT, stop - first)):
            some = _streamed(values, (first + i) * width + column, width - column, ahead)
            store(rows, i * job.band + column - left, some - shift)
