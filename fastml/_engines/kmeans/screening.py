"""Labelling new dense rows in one pass of float32 products, but for those where rounding could decide.

Rows x and centres c are taken about an origin among the centres. The nearest has the lowest *key* |c|² / 2 - x·c. With
n columns and ε = (n + 8) 2⁻²², a key is off by under ε (|x|² / 8 + |c|² / 4). Each is lowered by ε |c|² / 2, so that a
far centre's error cannot hide it. A winner c is then clear if it leads by ε (|x|² + |c|²), which leaves room for the
rounding of measured distances.
"""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Float64s, Floats, Int32s, Struct
from fastml._core.rows import filled_like, fused, narrow, round_up, store_some, transposed
from fastml._core.simd import LANES, Vector, load, loader, padded, store, to_ints, where, with_lane
from fastml._core.threads import batches, count_parts, part_between, run_parallel
from fastml._core.tile import BEST_HEIGHT, register_tile, widths_for
from fastml._engines.distances.points import Points, as_points, prefetch_row, values_at
from fastml._engines.kmeans.state import keep_two

UNCLEAR = -1
_PILOT = 256  # So many rows go first, and show whether float32 is fine enough.
_UNDERFLOW = 1e-25  # Smaller squares would lose digits in float32.
_WIDTH = widths_for(True)[1]  # Rows in a strip, a lane each.
_MOST_CENTRES, _MOST_COLUMNS = 256, 4096  # With more centres, coding the rows pays.
_PRODUCTS_WORTH_A_THREAD, _PRODUCTS_PER_CALL = 1 << 18, 1 << 31
_load_lanes = loader(_WIDTH)


class _Screen(Struct):
    points: Points
    origin: Float64s
    single_origin: Float32s  # The same, for float32 rows.
    scale: float  # A power of two that makes each |c| at most 1.
    epsilon: float
    centres: Float32s  # Negated, with rows of zeros up to a whole tile,
    halves: Float32s  # whose halves of squares are infinite.
    start: int
    stop: int
    n_parts: int
    work: Float32s
    labels: Int32s


def screen_rows(X: NDArray[np.floating], centres: Floats, n_threads: int) -> NDArray[np.int32] | None:
    """Return each row's nearest centre or `UNCLEAR`; or None if these rows and centres don't suit."""
    if len(centres) > _MOST_CENTRES or X.shape[1] > _MOST_COLUMNS:
        return None
    with np.errstate(all="ignore"):
        gaps = centres - centres.mean(axis=0)
        inner = np.vecdot(gaps, gaps).argsort()[: len(centres) // 2 + 1]  # Far centres have few rows.
        origin = centres[inner].mean(axis=0).astype(X.dtype)
        squares = np.vecdot(np.subtract(origin, centres, out=gaps), gaps)
        radius = math.sqrt(squares.max())
    if not 1e-30 < radius < 1e30:
        return None
    job = _Screen(points=as_points(X), origin=np.append(origin, np.zeros(LANES)), scale=2.0 ** -math.frexp(radius)[1])
    if X.itemsize == 4:
        job.single_origin = origin
    job.epsilon, n_extra = (X.shape[1] + 8) * 2.0**-22, -len(centres) % BEST_HEIGHT
    job.centres = np.concatenate([gaps * job.scale, np.zeros((n_extra, X.shape[1]))], dtype=np.float32)
    halves = squares * (job.scale**2 * (1 - job.epsilon) / 2)
    job.halves = np.concatenate([halves, np.full(n_extra, np.inf)], dtype=np.float32)
    row_cost = (X.shape[1] + 6) * (len(centres) + 40)
    job.labels = np.empty(len(X), np.int32)
    job.n_parts = count_parts(n_threads, len(X) * row_cost // _PRODUCTS_WORTH_A_THREAD)
    job.work = padded(job.n_parts * (_WIDTH + LANES) * (round_up(X.shape[1]) + 2 * LANES), np.float32)[:-LANES]
    n_tried = _PILOT if len(X) > 16 * _PILOT else 0
    pilot = [(0, n_tried)] if n_tried else []
    for job.start, job.stop in itertools.chain(pilot, batches(n_tried, len(X), _PRODUCTS_PER_CALL // row_cost)):
        run_parallel(_screen, job, job.n_parts)
        if 2 * np.count_nonzero(job.labels[job.start : job.stop] == UNCLEAR) > job.stop - job.start:
            return None
    return job.labels


@helper
def _meet_centre(out: tuple[Float32s, Float32s, int], row: int, products: Vector) -> None:
    """The state of `keep_two` waits in memory, as the tile needs the registers."""
    state, halves, first = out
    before = _load_lanes(state, 0), _load_lanes(state, _WIDTH), _load_lanes(state, 2 * _WIDTH)
    after = keep_two(before, products + halves[first + row], first + row)
    for i in range(3):
        store(state, i * _WIDTH, after[i])


_tile = register_tile(_WIDTH, fused, _meet_centre, BEST_HEIGHT)


@kernel
def _screen(job: _Screen, part: int) -> None:
    width, (start, stop) = job.points.n_columns, part_between(job.start, job.stop, part, job.n_parts)
    state = job.work[len(job.work) // job.n_parts * part :]
    lengths, strip = state[3 * _WIDTH :], state[4 * _WIDTH :]
    for first in range(start, stop, _WIDTH):
        count = min(_WIDTH, stop - first)
        for lane in range(0, _WIDTH, LANES):
            squares = _read_rows(job, first + lane, strip[lane:], strip[_WIDTH * round_up(width) :])
            store(lengths, lane, squares)
        for place in range(0, 2 * _WIDTH, _WIDTH):
            store(state, place, filled_like(_load_lanes(state, 0), math.inf))
        for centre in range(0, len(job.halves), BEST_HEIGHT):
            _tile((state, job.halves, centre), (job.centres[centre * width :], 1, width), (strip, _WIDTH), width)
        for lane in range(0, count, LANES):
            halves = load(state, 0)
            for i in range(LANES):
                halves = with_lane(halves, i, job.halves[int(state[2 * _WIDTH + lane + i])])
            margins = (load(lengths, lane) + halves * 2.0 + _UNDERFLOW) * job.epsilon
            is_clear = load(state, _WIDTH + lane) - load(state, lane) > margins
            labels = where(is_clear, to_ints(load(state, 2 * _WIDTH + lane)), UNCLEAR)
            store_some(job.labels, first + lane, labels, count - lane)


@helper
def _read_rows(job: _Screen, first: int, strip: Float32s, rows: Float32s) -> Any:
    """Give eight rows a lane each, and return their squared lengths. The table's last row repeats."""
    points, width, pitch = job.points, job.points.n_columns, round_up(job.points.n_columns)
    for i in range(LANES):
        row = min(first + i, points.n_rows - 1)
        prefetch_row(points, min(row + 2 * _WIDTH, points.n_rows - 1))
        n_single = width & -LANES if len(points.float32s) else 0  # These need not be widened first.
        for column in range(0, n_single, LANES):
            singles = load(points.float32s, row * width + column) - load(job.single_origin, column)
            store(rows, i * pitch + column, singles * job.scale)
        for column in range(n_single, width, LANES):
            gaps = values_at(points, row * width + column, width - column) - load(job.origin, column)
            store(rows, i * pitch + column, narrow(gaps * job.scale))
    squares = filled_like(load(rows, 0), 0.0)
    for column in range(0, width, LANES):
        block = transposed(rows[column:], pitch)
        for i in range(LANES):
            store(strip, (column + i) * _WIDTH, block[i])
            squares = fused(block[i], block[i], squares)
    return squares
