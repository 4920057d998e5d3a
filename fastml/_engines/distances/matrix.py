"""All distances between two tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.bits import first_lanes, lowest_bit
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int32s, Records, Routine, Struct, as_records, invoke
from fastml._core.rows import load_floats, round_up, store_some
from fastml._core.simd import (
    LANE_BITS,
    LANES,
    Vector,
    floats,
    lane_numbers,
    lane_of,
    load,
    mask_bits,
    maximum,
    minimum,
    padded,
    square_root,
    store,
    where,
)
from fastml._core.threads import batches, count_parts, part_between, run_parallel
from fastml._core.tile import BEST_HEIGHT, HEIGHT, register_tile
from fastml._core.words import pack_singles
from fastml._engines.distances.collecting import Request
from fastml._engines.distances.metrics import (
    CHEBYSHEV,
    COSINE,
    EUCLIDEAN,
    MINKOWSKI,
    SQUARED,
    WIDE,
    Metric,
    add_narrow_terms,
    add_wide_terms,
    cosines_from_dots,
    gather_column,
    new_metric,
)
from fastml._engines.distances.points import Matrix, Points, as_points, value_at, values_at
from fastml._engines.distances.sparse import SparseIndex

_CELLS_PER_CALL = 1 << 27
_CELLS_WORTH_A_THREAD = 1 << 16
_MOST_QUERIES, _QUERY_CELLS = 240, 1 << 17  # So many queries share the cost of gathering a strip (see `kdtree`).
_CHUNK_CELLS = 4096  # Rows are met this much at a time, to stay in the cache for the next queries.
_FEWEST_QUERIES, _MOST_COLUMNS = 16, 1 << 16  # For strips.
_COLUMNS_WORTH_A_MIRROR = 32  # With fewer, copying a distance takes as long as measuring it.


class _Desk(Struct):
    rows: Int32s
    queries: Float64s
    strips: Float64s
    sums: Float64s


class _Filling(Struct):
    metric: Metric
    queries: Points
    points: Points
    start: int
    stop: int
    n_parts: int
    n_at_once: int  # Queries,
    chunk: int  # and rows.
    is_mirrored: bool  # The queries are the rows, and each pair is measured once.
    has_strips: bool
    desks: Records[_Desk]
    meet: Routine
    float64s: Float64s  # The output is one of these two.
    float32s: Int32s


def _share_out(n_queries: int, X: Matrix, n_threads: int) -> tuple[int, Iterator[tuple[int, int]]]:
    n_cells = X.size + 8 * X.shape[0]
    n_parts = count_parts(n_threads, n_queries, n_queries * n_cells // _CELLS_WORTH_A_THREAD)
    return n_parts, batches(0, n_queries, n_parts * max(_CELLS_PER_CALL // n_cells, 1))


class SparseRows:
    """A sparse table, ready to give its distances from other sparse rows."""

    def __init__(self, X: Matrix, kind: int, p: float, n_threads: int) -> None:
        self._X, self._normalises, self._n_threads = X, kind == COSINE, n_threads
        self._index = SparseIndex(X, as_points(X, self._normalises), new_metric(kind, X.shape[1], p, is_dense=False))

    def distances_from(self, queries: Matrix) -> NDArray[np.float64]:
        n_queries = queries.shape[0]
        n_parts, ranges = _share_out(n_queries, self._X, self._n_threads)
        request = Request(queries=as_points(queries, self._normalises), order=np.arange(n_queries), n_parts=n_parts)
        request.distances, sweep = np.empty((n_queries, self._X.shape[0])), self._index.new_job(request, n_parts, 0)
        for request.start, request.stop in ranges:
            run_parallel(self._index.kernel, sweep, n_parts)
        return request.distances


def all_distances(queries: Matrix, X: Matrix, kind: int, p: float, dtype: Any, n_threads: int) -> NDArray[Any]:
    """Return a row of distances per query, rounded to `dtype` at the end."""
    if not (isinstance(queries, np.ndarray) and isinstance(X, np.ndarray)):
        others = SparseRows(scipy.sparse.csr_array(X), kind, p, n_threads)
        return others.distances_from(scipy.sparse.csr_array(queries)).astype(dtype, copy=False)
    (n_rows, n_columns), n_queries, normalises = X.shape, len(queries), kind == COSINE
    n_parts, ranges = _share_out(n_queries, X, n_threads)
    distances, chunk = np.empty((n_queries, n_rows), dtype), round_up(min(max(_CHUNK_CELLS // n_columns, 1), n_rows))
    n_at_once = min(max(_QUERY_CELLS // (n_columns * BEST_HEIGHT), 2) * BEST_HEIGHT, _MOST_QUERIES, n_queries)
    job = _Filling(metric=new_metric(kind, n_columns, p), n_parts=n_parts, chunk=chunk, n_at_once=n_at_once)
    job.queries, job.points = as_points(queries, normalises), as_points(X, normalises)
    if distances.itemsize == 4:
        job.float32s = distances.view(np.int32)
    else:
        job.float64s = distances
    job.is_mirrored = queries is X and n_columns >= _COLUMNS_WORTH_A_MIRROR
    fills_strips = n_queries >= _FEWEST_QUERIES and 2 * n_rows > LANES
    job.has_strips = fills_strips and kind != MINKOWSKI and n_columns <= _MOST_COLUMNS
    job.meet, width = (_STRIP_MEETERS[kind, n_columns >= WIDE], n_columns) if job.has_strips else (_meet_rows, 0)
    sizes = {
        "queries": (n_at_once + BEST_HEIGHT) * width,
        "strips": chunk * width,
        "sums": chunk + BEST_HEIGHT * LANES * LANES,
    }
    job.desks = as_records(
        [
            _Desk(rows=padded(chunk, np.int32), **{name: padded(size, np.float64) for name, size in sizes.items()})
            for _ in range(n_parts)
        ]
    )
    for job.start, job.stop in ranges:
        run_parallel(_fill, job, n_parts)
    return distances


@kernel
def _fill(job: _Filling, part: int) -> None:
    n_rows, desk = job.points.n_rows, job.desks[part]
    first_query, last = part_between(job.start, job.stop, part, job.n_parts)
    for start in range(first_query, last, job.n_at_once):
        stop = min(start + job.n_at_once, last)
        if job.has_strips:
            _copy_queries(job.queries, start, stop, desk.queries)
        for first in range(0, n_rows, job.chunk):
            size = min(job.chunk, n_rows - first)
            # Around a circle, one row of any pair is at most half way ahead of the other. So all have equal work.
            if job.is_mirrored and (first + size - 1 - start) % n_rows >= stop - start + size + n_rows // 2:
                continue
            for i in range(0, size, LANES):
                store(desk.rows, i, minimum(lane_numbers() + (first + i), n_rows - 1))
            invoke(job.meet, job, desk, start, stop, desk.rows[:size])
            for row in range(first, first + size if job.is_mirrored else 0):
                _mirror(job.float64s, n_rows, row, start, stop)
                _mirror(job.float32s, n_rows, row, start, stop)


@helper
def _mirror(distances: Float64s | Int32s, n_rows: int, row: int, start: int, stop: int) -> None:
    """Another thread may write here too, but only the same bits."""
    for query in range(start, stop if len(distances) else 0):
        distances[row * n_rows + query] = distances[query * n_rows + row]


@helper
def _copy_queries(queries: Points, start: int, stop: int, copies: Float64s) -> None:
    """A wide row's sums take the columns in turn. In these copies and in strips, each sum's columns lie together."""
    width, size, place = queries.n_columns, (stop - start) * queries.n_columns, 0
    if width < WIDE:
        for index in range(0, size, LANES):
            store(copies, index, values_at(queries, start * width + index, size - index))
        return
    depth, n_longer = width >> LANE_BITS, width & LANES - 1
    for query in range(start, stop):
        for step in range(depth):
            values = values_at(queries, query * width + step * LANES, LANES)
            for lane in range(LANES):
                copies[place + lane * depth + min(lane, n_longer) + step] = lane_of(values, lane)
        for lane in range(n_longer):
            copies[place + lane * (depth + 1) + depth] = value_at(queries, (query + 1) * width - n_longer + lane)
        place += width


@kernel
def _meet_rows(job: _Filling, desk: _Desk, start: int, stop: int, rows: Int32s) -> None:
    for query in range(start, stop):
        invoke(job.metric.measure, job.metric, job.queries, query, job.points, rows, desk.sums)
        for i in range(0, len(rows), LANES):
            _keep(job, query, rows[i], load(desk.sums, i))


@helper
def _keep_sums(sums: Float64s, query: int, totals: Vector) -> None:
    store(sums, query * LANES * LANES, totals)


def _strip_meeter(kind: int, is_wide: bool) -> Kernel:
    terms, n_sums = EUCLIDEAN if kind == SQUARED else kind, LANES if is_wide else 1
    add_terms, height = (add_wide_terms, BEST_HEIGHT) if is_wide else (add_narrow_terms, HEIGHT)

    @helper
    def add(values: Vector, own: float, totals: Vector) -> Vector:
        return add_terms(values, own, totals, terms)

    tile = register_tile(LANES, add, _keep_sums, height)

    def meet_strips(job: _Filling, desk: _Desk, start: int, stop: int, rows: Int32s) -> None:
        width, place = job.points.n_columns, 0
        for i in range(0, len(rows), LANES):
            for lane in range(n_sums):
                for column in range(lane, width, n_sums):
                    store(desk.strips, place, gather_column(job.points, desk.rows[i:], column))
                    place += LANES
        for query in range(start, stop, height):
            for i in range(0, len(rows), LANES):
                own, strip = desk.queries[(query - start) * width :], desk.strips[i * width :]
                for lane in range(n_sums):
                    depth = (width - lane + LANES - 1) >> LANE_BITS if is_wide else width
                    tile(desk.sums[lane * LANES :], (own, 1, width), (strip, LANES), depth)
                    own, strip = own[depth:], strip[depth * LANES :]
                for j in range(height):
                    if query + j < stop:
                        sums = desk.sums[j * LANES * LANES :]
                        totals = _folded(sums, terms) if is_wide else load(sums, 0)
                        _keep(job, query + j, rows[i], _finished(job, desk, query + j, i, totals, kind))

    return Kernel(meet_strips, variant=f"{kind}_{is_wide}")


_STRIP_MEETERS = {
    (kind, is_wide): _strip_meeter(kind, is_wide) for kind in range(MINKOWSKI) for is_wide in (False, True)
}


@helper
def _folded(sums: Float64s, kind: int) -> Vector:
    """Combine eight vectors as `total_of` does eight lanes."""
    even = _joined(_pair(sums, 0, kind), _pair(sums, 2, kind), kind)
    return _joined(even, _joined(_pair(sums, 1, kind), _pair(sums, 3, kind), kind), kind)


@helper
def _pair(sums: Float64s, lane: int, kind: int) -> Vector:
    return _joined(load(sums, lane * LANES), load(sums, (lane + 4) * LANES), kind)


@helper
def _joined(left: Vector, right: Vector, kind: int) -> Vector:
    return maximum(left, right) if kind == CHEBYSHEV else left + right


@helper
def _finished(job: _Filling, desk: _Desk, query: int, place: int, totals: Vector, kind: int) -> Vector:
    if kind != COSINE:
        return square_root(totals) if kind == EUCLIDEAN else totals
    factors, first = job.points.factors, desk.rows[place]
    distances = cosines_from_dots(totals, job.queries.factors[query], load_floats(factors, first, len(factors) - first))
    unsound = mask_bits(distances < 0.0) & first_lanes(min(len(factors) - first, LANES))
    while unsound:
        lane, unsound = lowest_bit(unsound), unsound & unsound - 1
        row = desk.rows[place + lane : place + lane + 1]
        invoke(job.metric.measure, job.metric, job.queries, query, job.points, row, desk.sums)
        distances = where(lane_numbers() == lane, floats(desk.sums[0]), distances)
    return distances


@helper
def _keep(job: _Filling, query: int, first: int, distances: Vector) -> None:
    place, count = query * job.points.n_rows + first, job.points.n_rows - first
    if len(job.float64s):
        store_some(job.float64s, place, distances, count)
    else:
        store_some(job.float32s, place, pack_singles(distances), count)
