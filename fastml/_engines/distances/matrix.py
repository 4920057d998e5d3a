"""All distances between two tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Struct, invoke
from fastml._core.rows import round_up
from fastml._core.simd import LANES, load, padded, square_root, store
from fastml._core.spans import copy
from fastml._core.threads import batches, run_parallel
from fastml._core.words import pack_singles, word_of_single
from fastml._engines.distances.collecting import Request
from fastml._engines.distances.kdtree import strip_totals
from fastml._engines.distances.metrics import CHEBYSHEV, COSINE, EUCLIDEAN, MANHATTAN, SQUARED, WIDE, Metric, new_metric
from fastml._engines.distances.points import Matrix, Points, as_points, coordinate
from fastml._engines.distances.sparse import SparseIndex

_CELLS_PER_CALL = 1 << 27
_CELLS_WORTH_A_THREAD = 1 << 16
_QUERIES_AT_ONCE = 64
_CHUNK_CELLS = 4096  # Rows are met this much at a time, to stay in the cache for the next query.


class _Filling(Struct):
    metric: Metric
    queries: Points
    points: Points
    strips: Float64s  # Narrow rows again, in strips (see `kdtree`).
    rows: Int32s
    start: int
    stop: int
    n_parts: int
    chunk: int
    work: Float64s  # Per part, a query and a chunk of its distances.
    float64s: Float64s  # The output is one of these two.
    float32s: Int32s


def _share_out(n_queries: int, X: Matrix, n_threads: int) -> tuple[int, Iterator[tuple[int, int]]]:
    n_cells = X.size + 8 * X.shape[0]
    n_parts = max(1, min(n_threads, n_queries, n_queries * n_cells // _CELLS_WORTH_A_THREAD))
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
    job = _Filling(metric=new_metric(kind, n_columns, p), n_parts=n_parts, chunk=chunk)
    job.queries, job.points = as_points(queries, normalises), as_points(X, normalises)
    job.work = padded(n_parts * (WIDE + chunk + LANES), np.float64)
    if distances.itemsize == 4:
        job.float32s = distances.view(np.int32)
    else:
        job.float64s = distances
    if n_columns < WIDE and kind <= SQUARED and n_queries >= LANES:
        whole = np.concatenate([X, np.zeros((-n_rows % LANES, n_columns))])
        job.strips = whole.reshape(-1, LANES, n_columns).transpose(0, 2, 1).copy()
    else:
        job.rows = np.arange(n_rows, dtype=np.int32)
    for job.start, job.stop in ranges:
        run_parallel(_fill, job, n_parts)
    return distances


@kernel
def _fill(job: _Filling, part: int) -> None:
    n_rows, n_queries, point = job.points.n_rows, job.stop - job.start, job.work[part * (WIDE + job.chunk + LANES) :]
    found, stop = point[WIDE:], job.start + n_queries * (part + 1) // job.n_parts
    for start in range(job.start + n_queries * part // job.n_parts, stop, _QUERIES_AT_ONCE):
        for first in range(0, n_rows, job.chunk):
            size = min(job.chunk, n_rows - first)
            for query in range(start, min(start + _QUERIES_AT_ONCE, stop)):
                if len(job.strips):
                    _measure_strips(job, query, first, point[: job.points.n_columns], found[: round_up(size)])
                else:
                    rows = job.rows[first : first + size]
                    invoke(job.metric.measure, job.metric, job.queries, query, job.points, rows, found)
                _keep(job, found, query * n_rows + first, size)


@helper
def _measure_strips(job: _Filling, query: int, first: int, point: Float64s, found: Float64s) -> None:
    for column in range(len(point)):
        point[column] = coordinate(job.queries, query, column)
    for i in range(0, len(found), LANES):
        strip = job.strips[(first + i) * len(point) :]
        if job.metric.norm == EUCLIDEAN:
            totals = strip_totals(strip, point, EUCLIDEAN)
        else:
            totals = strip_totals(strip, point, MANHATTAN if job.metric.norm == MANHATTAN else CHEBYSHEV)
        store(found, i, square_root(totals) if job.metric.kind == EUCLIDEAN else totals)


@helper
def _keep(job: _Filling, found: Float64s, place: int, size: int) -> None:
    if len(job.float64s):
        copy(found, job.float64s[place:], size)
        return
    for i in range(0, size & -LANES, LANES):
        store(job.float32s, place + i, pack_singles(load(found, i)))
    for i in range(size & -LANES, size):
        job.float32s[place + i] = word_of_single(found[i])
