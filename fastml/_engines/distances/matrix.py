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
    LANES,
    Vector,
    floats,
    lane_numbers,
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
    add_terms,
    cosines_from_dots,
    gather_strip,
    new_metric,
)
from fastml._engines.distances.points import Matrix, Points, as_points, values_at
from fastml._engines.distances.sparse import SparseIndex

_CELLS_PER_CALL = 1 << 27
_CELLS_WORTH_A_THREAD = 1 << 16
_MOST_QUERIES, _QUERY_CELLS = 256, 1 << 16  # So many queries share the cost of gathering a strip.
_SEGMENT = 256  # So many columns stay in the cache while they are read once per lane.
_CHUNK_CELLS = 4096  # Rows are met this much at a time, to stay in the cache for the next queries.
_HEIGHT = 4  # So many queries meet a strip (see `kdtree`) at once.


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
    n_at_once = min(max(_QUERY_CELLS // n_columns & -_HEIGHT, 4 * _HEIGHT), _MOST_QUERIES, n_queries)
    job = _Filling(metric=new_metric(kind, n_columns, p), n_parts=n_parts, chunk=chunk, n_at_once=n_at_once)
    job.queries, job.points = as_points(queries, normalises), as_points(X, normalises)
    if distances.itemsize == 4:
        job.float32s = distances.view(np.int32)
    else:
        job.float64s = distances
    has_strips = kind != MINKOWSKI and n_queries >= 4 * _HEIGHT and 2 * n_rows > LANES and n_columns <= _QUERY_CELLS
    job.meet, width = (_STRIP_MEETERS[kind], n_columns) if has_strips else (_meet_rows, 0)
    sizes = {"queries": (n_at_once + _HEIGHT) * width, "strips": chunk * width, "sums": chunk + _HEIGHT * LANES * LANES}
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
    first_query, stop = part_between(job.start, job.stop, part, job.n_parts)
    for start in range(first_query, stop, job.n_at_once):
        for first in range(0, n_rows, job.chunk):
            size = min(job.chunk, n_rows - first)
            for i in range(0, size, LANES):
                store(desk.rows, i, minimum(lane_numbers() + (first + i), n_rows - 1))
            invoke(job.meet, job, desk, start, min(start + job.n_at_once, stop), desk.rows[:size])


@kernel
def _meet_rows(job: _Filling, desk: _Desk, start: int, stop: int, rows: Int32s) -> None:
    for query in range(start, stop):
        invoke(job.metric.measure, job.metric, job.queries, query, job.points, rows, desk.sums)
        for i in range(0, len(rows), LANES):
            _keep(job, query, rows[i], load(desk.sums, i))


def _strip_meeter(kind: int) -> Kernel:
    terms = EUCLIDEAN if kind == SQUARED else kind

    def meet_strips(job: _Filling, desk: _Desk, start: int, stop: int, rows: Int32s) -> None:
        width = job.points.n_columns
        for index in range(0, (stop - start) * width if rows[0] == 0 else 0, LANES):
            store(desk.queries, index, values_at(job.queries, start * width + index, (stop - start) * width - index))
        for i in range(0, len(rows), LANES):
            gather_strip(job.points, desk.rows[i:], LANES, desk.strips[i * width :])
        for query in range(start, stop, _HEIGHT):
            for i in range(0, len(rows), LANES):
                totals = _four_totals(desk, desk.queries[(query - start) * width :], i * width, width, terms)
                for j in range(_HEIGHT):
                    if query + j < stop:
                        _keep(job, query + j, rows[i], _finished(job, desk, query + j, i, totals[j], kind))

    return Kernel(meet_strips, variant=str(kind))


_STRIP_MEETERS = [_strip_meeter(kind) for kind in range(MINKOWSKI)]


@helper
def _four_totals(desk: _Desk, queries: Float64s, place: int, width: int, kind: int) -> Any:
    """Do as `total_between` for four queries and a strip, in the same order of additions."""
    strip, sums, zeros = desk.strips[place:], desk.sums, floats(0.0)
    if width < WIDE:
        return _add_columns((zeros, zeros, zeros, zeros), queries, strip, (0, width, 1), width, kind)
    size = LANES * LANES
    for start in range(0, width, _SEGMENT):
        stop = min(start + _SEGMENT, width)
        for lane in range(min(LANES, stop - start)):
            own, four = sums[lane * LANES :], (zeros, zeros, zeros, zeros)
            if start:
                four = load(own, 0), load(own, size), load(own, 2 * size), load(own, 3 * size)
            four = _add_columns(four, queries, strip, (start + lane, stop, LANES), width, kind)
            for j in range(_HEIGHT):
                store(own, j * size, four[j])
    return (
        _folded(sums, kind),
        _folded(sums[size:], kind),
        _folded(sums[2 * size :], kind),
        _folded(sums[3 * size :], kind),
    )


@helper
def _add_columns(sums: Any, queries: Float64s, strip: Float64s, columns: Any, width: int, kind: int) -> Any:
    (first, second, third, fourth), (column, stop, step) = sums, columns
    while True:  # LLVM would unroll a plain count, at a cost to the short ones.
        values, own = load(strip, column * LANES), queries[column:]
        first, second = add_terms(first, values, own[0], kind), add_terms(second, values, own[width], kind)
        third, fourth = add_terms(third, values, own[2 * width], kind), add_terms(fourth, values, own[3 * width], kind)
        column += step
        if column >= stop:
            return first, second, third, fourth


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
