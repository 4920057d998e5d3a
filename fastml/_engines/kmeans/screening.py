"""Labelling new dense rows in one pass of rough products, but for those where rounding could decide.

Rows x and centres c are taken about an origin among the centres. The nearest has the lowest *key* |c|² / 2 - x·c. With
n columns and ε = (n + 8) 2⁻²², a key is off by under ε (|x|² / 8 + |c|² / 4). Each is lowered by ε |c|² / 2, so that a
far centre's error cannot hide it. A winner c is then clear if it leads by ε (|x|² + |c|²), which leaves room for the
rounding of measured distances.

Products are in float32, or twice as fast between *codes*: vectors stretched to length L and rounded to int16. That
moves each by at most √n / 2L of its length, and a key by a little over √n (|x|² + |c|²) / 2L. So ε grows by √n / L.
"""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float32s, Float64s, Int32s, Struct
from fastml._core.rows import filled_like, fused, halves_of, narrow, store_some, total_of_16, transposed
from fastml._core.simd import (
    LANES,
    Vector,
    bits_to_float,
    float_to_bits,
    load,
    load_16,
    loader,
    padded,
    store,
    to_ints,
    to_singles,
    where,
    with_lane,
)
from fastml._core.threads import batches, count_parts, part_between, run_parallel
from fastml._core.tile import BEST_HEIGHT, register_tile, widths_for
from fastml._core.words import HAS_BYTE_PRODUCTS, add_short_products
from fastml._engines.distances.points import Points, as_points, prefetch_row, values_at
from fastml._engines.kmeans.state import keep_two
from fastml._engines.kmeans.winners import UNCLEAR

_PILOT = 256  # So many rows go first, and show whether the products are fine enough.
_PILOTED_ROWS, _MOST_UNCLEAR = (16 * _PILOT, 2 * _PILOT), (1 / 2, 1 / 8)  # In float32, and with codes.
_SAMPLE = 32  # So many centres are enough to find an origin among them.
_UNDERFLOW = 1e-25  # Smaller squares would lose digits in float32.
_WIDTH = widths_for(True)[1]  # Rows in a strip, a lane each.
_MOST_CENTRES, _MOST_COLUMNS = 256, 4096  # With more centres, the exact way beats float32 products.
_CODED_CENTRES, _CODED_COLUMNS = range(64, 1 << 16), 64  # With fewer of either, coding costs what it saves.
_LENGTH, _ROUNDER = 32000.0, 1.5 * 2.0**23  # Added to that, a float32 has its whole part in the low bits.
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
    units: Float32s  # Per centre, if they are coded: what 1 stands for.
    pitch: int  # Of a row that has been read.
    depth: int  # Its values, or its words.
    start: int
    stop: int
    n_parts: int
    work: Float32s
    labels: Int32s


def screen_rows(X: NDArray[np.floating], centres: NDArray[Any], n_threads: int) -> NDArray[np.int32] | None:
    """Return each row's nearest centre or `UNCLEAR`; or None if these rows and centres don't suit."""
    if X.shape[1] > _MOST_COLUMNS:
        return None
    pays_to_code = HAS_BYTE_PRODUCTS and X.shape[1] >= _CODED_COLUMNS and len(centres) in _CODED_CENTRES
    labels = screen_with(X, centres, n_threads, is_coded=True) if pays_to_code else None
    if labels is None and len(centres) <= _MOST_CENTRES:
        return screen_with(X, centres, n_threads, is_coded=False)
    return labels


def screen_with(X: NDArray[np.floating], centres: NDArray[Any], n_threads: int, *, is_coded: bool) -> Any:
    """Do so with one kind of products."""
    with np.errstate(all="ignore"):
        sample = centres[:: len(centres) // _SAMPLE + 1].astype(np.float64)
        gaps = sample - sample.mean(axis=0)
        inner = np.vecdot(gaps, gaps).argsort()[: len(sample) // 2 + 1]  # Far centres have few rows.
        origin = sample[inner].mean(axis=0).astype(X.dtype)
        gaps = np.subtract(origin, centres, dtype=np.float64)
        squares = np.vecdot(gaps, gaps)
        radius = math.sqrt(squares.max())
    if not 1e-30 < radius < 1e30:
        return None
    job = _Screen(points=as_points(X), origin=np.append(origin, np.zeros(LANES)), scale=2.0 ** -math.frexp(radius)[1])
    if X.itemsize == 4:
        job.single_origin = origin
    job.epsilon = (X.shape[1] + 8) * 2.0**-22 + is_coded * 1.01 * math.sqrt(X.shape[1]) / _LENGTH
    n_extra, job.pitch = -len(centres) % BEST_HEIGHT, X.shape[1] + 2 * LANES - 1 & -2 * LANES
    rows = np.zeros((len(centres) + n_extra, job.pitch), np.float32)
    np.multiply(gaps, job.scale, out=rows[: len(centres), : X.shape[1]], casting="same_kind")
    job.depth = job.pitch // 2 if is_coded else X.shape[1]
    if is_coded:
        job.units = np.empty(len(rows), np.float32)
        _code_rows(rows, job.units)
    # A tile's centres take turns, so that it needs only one pointer.
    job.centres = rows[:, : job.depth].reshape(-1, BEST_HEIGHT, job.depth).swapaxes(1, 2).copy()
    halves = squares * (job.scale**2 * (1 - job.epsilon) / 2)
    job.halves = np.concatenate([halves, np.full(n_extra, np.inf)], dtype=np.float32)
    row_cost = (X.shape[1] + 6) * (len(centres) + 40)
    job.labels = np.empty(len(X), np.int32)
    job.n_parts = count_parts(n_threads, len(X) * row_cost // _PRODUCTS_WORTH_A_THREAD)
    job.work = padded(job.n_parts * (_WIDTH + LANES) * (job.pitch + 2 * LANES), np.float32)[:-LANES]
    n_tried, n_unclear = _PILOT if len(X) > _PILOTED_ROWS[is_coded] else 0, 0
    pilot = [(0, n_tried)] if n_tried else []
    for job.start, job.stop in itertools.chain(pilot, batches(n_tried, len(X), _PRODUCTS_PER_CALL // row_cost)):
        run_parallel(_SCREENS[is_coded], job, job.n_parts)
        n_unclear += int(np.count_nonzero(job.labels[job.start : job.stop] == UNCLEAR))
        if n_unclear > _MOST_UNCLEAR[is_coded] * job.stop:
            return None
    return job.labels


@kernel
def _code_rows(rows: Float32s, units: Float32s) -> None:
    pitch = len(rows) // len(units)
    for i in range(len(units)):
        units[i] = _code(rows[i * pitch : (i + 1) * pitch])


@helper
def _code(row: Float32s) -> float:
    """Put a row's code in its first half, two values to a word, and return the unit."""
    squares = filled_like(load_16(row, 0), 0.0)
    for column in range(0, len(row), 2 * LANES):
        squares = fused(load_16(row, column), load_16(row, column), squares)
    unit = math.sqrt(total_of_16(squares) + _UNDERFLOW) / _LENGTH
    for column in range(0, len(row), 2 * LANES):
        low, high = halves_of(float_to_bits(load_16(row, column) * (1 / unit) + _ROUNDER))
        store(row, column >> 1, bits_to_float(low & 0xFFFF | high << 16))
    return unit


@helper
def _add_codes(lanes: Vector, word: float, sums: Vector) -> Vector:
    """Words pass for float32, so that both kinds of products share their arrays."""
    return bits_to_float(add_short_products(float_to_bits(sums), float_to_bits(word), float_to_bits(lanes)))


def _screener(is_coded: bool) -> Kernel:
    @helper
    def meet_centre(out: tuple[Float32s, Float32s, Float32s, int], row: int, products: Vector) -> None:
        """The state of `keep_two` waits in memory, as the tile needs the registers."""
        state, halves, units, first = out
        if is_coded:
            products = to_singles(float_to_bits(products)) * _load_lanes(state, 4 * _WIDTH) * units[first + row]
        before = _load_lanes(state, 0), _load_lanes(state, _WIDTH), _load_lanes(state, 2 * _WIDTH)
        after = keep_two(before, products + halves[first + row], first + row)
        for i in range(3):
            store(state, i * _WIDTH, after[i])

    tile = register_tile(_WIDTH, _add_codes if is_coded else fused, meet_centre, BEST_HEIGHT)

    def screen(job: _Screen, part: int) -> None:
        pitch, (start, stop) = job.pitch, part_between(job.start, job.stop, part, job.n_parts)
        state = job.work[len(job.work) // job.n_parts * part :]
        lengths, units, strip = state[3 * _WIDTH :], state[4 * _WIDTH :], state[5 * _WIDTH :]
        rows = strip[_WIDTH * pitch :]
        for first in range(start, stop, _WIDTH):
            for lane in range(0, _WIDTH, LANES):
                _read_rows(job, first + lane, rows)
                for i in range(LANES if is_coded else 0):
                    units[lane + i] = _code(rows[i * pitch : (i + 1) * pitch])
                squares = _give_lanes(rows, pitch, job.depth, strip[lane:])
                store(lengths, lane, load(units, lane) * load(units, lane) * _LENGTH**2 if is_coded else squares)
            for place in range(0, 2 * _WIDTH, _WIDTH):
                store(state, place, filled_like(_load_lanes(state, 0), math.inf))
            for centre in range(0, len(job.halves), BEST_HEIGHT):
                out = state, job.halves, job.units, centre
                tile(out, (job.centres[centre * job.depth :], BEST_HEIGHT, 1), (strip, _WIDTH), job.depth)
            _label_clear_rows(job, state, first, min(_WIDTH, stop - first))

    return Kernel(screen, variant=str(is_coded))


_SCREENS = {is_coded: _screener(is_coded) for is_coded in (False, True)}


@helper
def _label_clear_rows(job: _Screen, state: Float32s, first: int, count: int) -> None:
    for lane in range(0, count, LANES):
        halves = load(state, 0)
        for i in range(LANES):
            halves = with_lane(halves, i, job.halves[int(state[2 * _WIDTH + lane + i])])
        margins = (load(state, 3 * _WIDTH + lane) + halves * 2.0 + _UNDERFLOW) * job.epsilon
        is_clear = load(state, _WIDTH + lane) - load(state, lane) > margins
        labels = where(is_clear, to_ints(load(state, 2 * _WIDTH + lane)), UNCLEAR)
        store_some(job.labels, first + lane, labels, count - lane)


@helper
def _read_rows(job: _Screen, first: int, rows: Float32s) -> None:
    """Read eight. The table's last row repeats."""
    points, width, pitch = job.points, job.points.n_columns, job.pitch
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


@helper
def _give_lanes(rows: Float32s, pitch: int, depth: int, strip: Float32s) -> Any:
    """Give eight rows a lane each, and return their squared lengths."""
    squares = filled_like(load(rows, 0), 0.0)
    for column in range(0, depth, LANES):
        block = transposed(rows[column:], pitch)
        for i in range(LANES):
            store(strip, (column + i) * _WIDTH, block[i])
            squares = fused(block[i], block[i], squares)
    return squares
