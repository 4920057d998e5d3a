"""Choosing an index, and putting queries to it in batches."""

import queue
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.memory import as_records
from fastml._core.threads import batches, count_parts, run_parallel
from fastml._core.words import HAS_DOT_PRODUCTS
from fastml._engines.distances.blocks import BLOCK_ROWS
from fastml._engines.distances.codes import BYTES, FLOATS, WIDTH
from fastml._engines.distances.collecting import NO_ROW, Request, new_collector
from fastml._engines.distances.kdtree import TreeIndex
from fastml._engines.distances.metrics import COSINE, MINKOWSKI, WIDE, Metric, new_metric
from fastml._engines.distances.points import Matrix, Points, as_points, in_form
from fastml._engines.distances.scanning import BlockIndex, coarsest_precision
from fastml._engines.distances.selecting import sort_stretches
from fastml._engines.distances.sparse import SparseIndex
from fastml._engines.distances.splitting import order_by_leaf, split
from fastml._engines.distances.tile import HEIGHT

Index = Any  # It has `splits`, `n_slots`, `new_job` and a `kernel` to run that with.
_FIRST_BATCH_CELLS = 1 << 31
_CELLS_WORTH_A_THREAD = 1 << 17
_KEPT_PER_THREAD = 1 << 15  # The neighbours of all open queries should stay in the cache.
_ALWAYS_A_TREE, _A_TREE_IF_SMALL = 4, 8  # Columns. On a small table, a trial costs more than a wrong choice.
_TRIED_ROWS, _TRIED_QUERIES, _TRIED_K = 2048, 32, 5
# The share of a sample at which blocks win, in bytes and (estimated) otherwise.
_MOST_WALKED = 0.28 if HAS_DOT_PRODUCTS else 0.36, 0.45
_PILOT = 8 * HEIGHT
_MOST_MEASURED = 1 / 32  # Measuring a larger share of all pairs costs more than float32 codes would.


class Neighbours(NamedTuple):
    """Each query's stretch of rows and distances, as in a CSR array."""

    starts: NDArray[np.int64]
    distances: NDArray[np.float64]
    rows: NDArray[np.int64]


class Search:
    """The threads' collectors, and all that they have found by radius. k is 0 to search by radius."""

    def __init__(self, k: int, n_parts: int, n_slots: int) -> None:
        self.k, self.request = k, Request(n_parts=n_parts)
        self._collectors = [new_collector(self.request, k, n_slots) for _ in range(n_parts)]
        self._found: list[list[NDArray[Any]]] = []
        self.collectors = as_records(self._collectors)
        if not k:
            self._make_room(1 << 16)

    def begin(self, n_queries: int, radii: NDArray[np.float64] | None, skips_own: bool) -> None:
        request = self.request
        request.skips_own = skips_own
        if radii is None:
            request.distances, request.rows = np.empty((n_queries, self.k)), np.empty((n_queries, self.k), np.int64)
        else:
            request.radii = radii

    def answer(self, start: int, stop: int, work: Callable[[Any], None]) -> None:
        """Have `work` fill the collectors that it is given, as often as it takes for them to have room."""
        self.request.start, self.request.stop = start, stop
        work(self.collectors)
        if self.k:
            return
        if (most := self.collectors["n_found"].max()) > len(self._collectors[0].found_rows):
            self._make_room(4 * most)  # Only the pages that get used take memory.
            work(self.collectors)
        for each, count in zip(self._collectors, self.collectors["n_found"], strict=True):
            self._found.append(
                [part[:count].copy() for part in (each.found_distances, each.found_queries, each.found_rows)]
            )
        self.collectors["n_found"] = 0

    def _make_room(self, size: int) -> None:
        for each in self._collectors:
            each.found_queries, each.found_rows = np.empty((2, size), np.int32)
            each.found_distances = np.empty(size)
        self.collectors = as_records(self._collectors)

    def neighbours(self, n_rows: int, sorts: bool) -> Neighbours:
        """Return what was found by radius, in the order of the rows or, if `sorts`, of the distances."""
        distances, queries, rows = map(np.concatenate, zip(*self._found, strict=True))
        self._found.clear()
        graph = scipy.sparse.csr_array((distances, (queries, rows)), shape=(len(self.request.radii), n_rows))
        starts, rows = graph.indptr.astype(np.int64), graph.indices.astype(np.int32, copy=False)
        if sorts:
            sort_stretches(starts, graph.data, rows)
        return Neighbours(starts, graph.data, rows.astype(np.int64))


class Searcher:
    """An index over X, which it refers to and doesn't copy. `prefers_tree` overrides the choice of its kind."""

    def __init__(self, X: Matrix, kind: int, p: float, n_threads: int, prefers_tree: bool | None = None) -> None:
        n_columns, self._X, self._is_dense = X.shape[1], X, isinstance(X, np.ndarray)
        self._points = as_points(X, kind == COSINE)
        self._metric = new_metric(kind, n_columns, p, is_dense=self._is_dense)
        self._idle: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._normalises = kind == COSINE
        self._index: Index
        precision = coarsest_precision(self._metric, n_columns)
        may_be_tree = self._is_dense and n_columns < WIDE and kind != COSINE
        if not self._is_dense:
            self._index = SparseIndex(X, self._points, self._metric)
        elif may_be_tree and (_suits_a_tree(X, self._metric, precision) if prefers_tree is None else prefers_tree):
            self._index = TreeIndex(self._points, self._metric, n_threads)
        else:
            splits = split(self._points, BLOCK_ROWS, WIDTH, n_threads)
            self._index = BlockIndex(splits, self._metric, precision, n_threads)

    def nearest(self, queries: Matrix | None, k: int, n_threads: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Return distances and rows. Without queries, each indexed row looks for others."""
        if queries is not None and queries.shape[0] == 1:
            distances, rows = self._nearest_to_one(queries, k)
        else:
            searches = [self._search(points, k, None, n_threads).request for _, points in self._readable(queries)]
            distances, rows = _joined([each.distances for each in searches]), _joined([each.rows for each in searches])
        if (rows.item(-1) if len(rows) == 1 else rows[:, -1].max()) == NO_ROW:
            raise ValueError("The fitted rows have been changed since the fit. Fit again.")
        return distances, rows

    def within(self, queries: Matrix | None, radii: NDArray[np.float64], sorts: bool, n_threads: int) -> Neighbours:
        parts = [
            self._search(points, 0, radii[start : start + points.n_rows], n_threads).neighbours(self._X.shape[0], sorts)
            for start, points in self._readable(queries)
        ]
        starts = np.append(0, np.concatenate([np.diff(each.starts) for each in parts]).cumsum())
        return Neighbours(starts, _joined([each.distances for each in parts]), _joined([each.rows for each in parts]))

    def _readable(self, queries: Matrix | None) -> Iterator[tuple[int, Points]]:
        """Yield first queries, and those from there on, dense or sparse as the index is."""
        if queries is None:
            yield 0, self._points
        else:
            yield from ((start, as_points(some, self._normalises)) for start, some in in_form(queries, self._is_dense))

    def _nearest_to_one(self, query: Matrix, k: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Setting up a search costs more than making it, so searches are kept. Each serves one caller at a time."""
        try:
            search, job = self._idle.get_nowait()
        except queue.Empty:
            search = job = None
        if search is None or search.k != k:
            search = Search(k, 1, 1)
            search.begin(1, None, False)
            search.request.order, search.request.stop = np.zeros(1, np.int64), 1
            job = self._index.new_job(search.request, 1, 1)
            job.collectors = search.collectors
            if self._is_dense:
                search.request.queries = as_points(np.empty(query.shape))
        request = search.request
        if self._is_dense and type(query) is np.ndarray and not self._normalises:
            request.queries.float64s[:] = query
        else:
            request.queries = next(self._readable(query.astype(np.float64)))[1]
        self._index.kernel(job, 0)
        found = request.distances.copy(), request.rows.copy()
        self._idle.put((search, job))
        return found

    def _search(self, queries: Points, k: int, radii: NDArray[np.float64] | None, n_threads: int) -> Search:
        index, n_queries, n_cells = self._index, queries.n_rows, max(self._X.size, self._X.shape[0])
        n_parts = count_parts(n_threads, n_queries, n_queries * n_cells // _CELLS_WORTH_A_THREAD)
        n_slots = min(index.n_slots, max(_KEPT_PER_THREAD // max(k, 1), HEIGHT), n_queries)
        search = Search(k, n_parts, n_slots)
        search.begin(n_queries, radii, queries is self._points)
        request, is_split = search.request, index.splits is not None and index.splits.n_leaves > 1
        request.queries = queries
        request.order = order_by_leaf(index.splits, queries, n_threads) if is_split else np.arange(n_queries)
        job = index.new_job(request, n_parts, n_slots)

        def work(collectors: Any) -> None:
            job.collectors = collectors
            run_parallel(index.kernel, job, n_parts)

        first = 0
        if isinstance(index, BlockIndex) and index.precision != FLOATS and n_queries > 3 * _PILOT:
            # Some queries from all over go first, and show whether whole numbers are fine enough.
            chosen, first = np.arange(_PILOT) * n_queries // _PILOT, _PILOT
            request.order = np.concatenate([request.order[chosen], np.delete(request.order, chosen)])
            search.answer(0, _PILOT, work)
            n_wasted = job.desks["n_measured"].sum() / _PILOT - 8 * k
            if n_wasted > _MOST_MEASURED * self._X.shape[0] and self._metric.kind != MINKOWSKI:
                index = BlockIndex(index.splits, self._metric, FLOATS, n_threads)
                job = index.new_job(request, n_parts, n_slots)
        is_slow = not k or self._metric.kind == MINKOWSKI or not self._is_dense
        size = _FIRST_BATCH_CELLS // (n_cells + 1024 * k) // (64 if is_slow else 1)
        for start, stop in batches(first, n_queries, n_parts * max(size, 1 if is_slow else min(n_slots, 8 * HEIGHT))):
            search.answer(start, stop, work)
        return search


def _suits_a_tree(X: Matrix, metric: Metric, precision: int) -> bool:
    """What counts is how many dimensions the rows really fill, so a tree over a sample is tried."""
    most_columns = _ALWAYS_A_TREE if len(X) >= _TRIED_ROWS else _A_TREE_IF_SMALL
    if X.shape[1] <= most_columns or len(X) < _TRIED_ROWS:
        return X.shape[1] <= most_columns
    sample = as_points(X[np.arange(_TRIED_ROWS) * len(X) // _TRIED_ROWS])
    tree, search = TreeIndex(sample, metric, 1), Search(_TRIED_K, 1, 1)
    search.begin(_TRIED_ROWS, None, False)
    request = search.request
    request.queries = sample
    request.order = np.arange(_TRIED_QUERIES) * (_TRIED_ROWS // _TRIED_QUERIES)
    request.stop = _TRIED_QUERIES
    job = tree.new_job(request, 1, 1)
    job.collectors = search.collectors
    tree.kernel(job, 0)
    share = job.desks["n_measured"][0] / (_TRIED_QUERIES * _TRIED_ROWS)
    return share < _MOST_WALKED[precision != BYTES]


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
