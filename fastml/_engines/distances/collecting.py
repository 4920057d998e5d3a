"""The reductions: keeping a query's k nearest rows, or all within its radius. Ties go to the lower row."""

import math

import numpy as np

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Records, Struct
from fastml._core.rows import round_up, shift_in
from fastml._core.simd import LANES, floats, load, longs, maximum, minimum, padded, store, where
from fastml._engines.distances.points import Points

_NO_ROW = 2**31 - 1
_MAX_SORTED = 192  # Up to this k the best are kept in order, and beyond it in a heap.


class Request(Struct):
    """A search, and the batch of it that is being answered."""

    queries: Points
    order: Int64s  # The queries' numbers, in the order to take them.
    start: int  # In `order`.
    stop: int
    n_parts: int
    skips_own: bool  # The queries are the indexed rows, and none is its own neighbour.
    radii: Float64s  # Per query, if there is no k.
    distances: Float64s  # The k nearest, per query.
    rows: Int64s


class Collector(Struct):
    """One thread's open queries, each in a *slot*."""

    request: Request
    k: int  # Zero to search by radius.
    pitch: int
    worst: int  # The place in a slot of the last row that is kept.
    queries: Int64s  # Per slot, as is
    limits: Float64s  # the largest distance that is still of interest.
    distances: Float64s
    rows: Int64s
    n_found: int  # By radius. If it passes the room in the next three, the batch is repeated with more.
    found_queries: Int32s
    found_rows: Int32s
    found_distances: Float64s


def new_collector(request: Request, k: int, n_slots: int) -> Collector:
    pitch = round_up(max(k, 1))
    return Collector(
        request=request,
        k=k,
        pitch=pitch,
        worst=k - 1 if 0 < k <= _MAX_SORTED else 0,
        queries=padded(n_slots + LANES, np.int64),
        limits=padded(n_slots + LANES, np.float64),
        distances=padded(n_slots * pitch, np.float64),
        rows=padded(n_slots * pitch, np.int64),
    )


@helper
def open_slot(collector: Collector, slot: int, query: int) -> None:
    collector.queries[slot] = query
    collector.limits[slot] = math.inf if collector.k else collector.request.radii[query]
    for place in range(slot * collector.pitch, (slot + 1) * collector.pitch, LANES):
        store(collector.distances, place, floats(math.inf))
        store(collector.rows, place, longs(_NO_ROW))


@helper
def close_slot(collector: Collector, slot: int) -> None:
    k, request, first = collector.k, collector.request, collector.queries[slot] * collector.k
    distances, rows = collector.distances[slot * collector.pitch :], collector.rows[slot * collector.pitch :]
    if k > _MAX_SORTED:
        _empty_heap(distances[:k], rows)
    for i in range(k):
        request.distances[first + i], request.rows[first + i] = distances[i], rows[i]


@helper
def is_wanted(collector: Collector, slot: int, distance: float, row: int) -> bool:
    limit, worst_row = collector.limits[slot], collector.rows[slot * collector.pitch + collector.worst]
    return (distance < limit) | (distance == limit) & (row < worst_row)


@helper
def offer(collector: Collector, slot: int, distance: float, row: int) -> None:
    if not is_wanted(collector, slot, distance, row) or (
        collector.request.skips_own and row == collector.queries[slot]
    ):
        return
    if collector.k == 0:
        n_found = collector.n_found
        if n_found < len(collector.found_rows):
            collector.found_queries[n_found], collector.found_rows[n_found] = collector.queries[slot], row
            collector.found_distances[n_found] = distance
        collector.n_found = n_found + 1
        return
    distances, rows = collector.distances[slot * collector.pitch :], collector.rows[slot * collector.pitch :]
    if collector.k <= _MAX_SORTED:
        _insert(distances, rows, collector.pitch - LANES, distance, row)
    else:
        _sift_down(distances[: collector.k], rows, 0, distance, row)
    collector.limits[slot] = distances[collector.worst]


@helper
def _insert(distances: Float64s, rows: Int64s, start: int, distance: float, row: int) -> None:
    """Move the later entries up by one, a vector at a time from `start` down, and fill the gap."""
    here, rows_here = load(distances, start), load(rows, start)
    while True:
        before, rows_before = floats(-math.inf), rows_here
        if start:
            before, rows_before = load(distances, start - LANES), load(rows, start - LANES)
        shifted, shifted_rows = shift_in(before, here), shift_in(rows_before, rows_here)
        gives_way = (here > distance) | (here == distance) & (rows_here > row)
        follows = (shifted > distance) | (shifted == distance) & (shifted_rows > row)
        store(distances, start, minimum(here, maximum(shifted, floats(distance))))
        store(rows, start, where(gives_way, where(follows, shifted_rows, row), rows_here))
        # One vector too many is cheaper than a mispredicted branch.
        if start == 0 or (start > LANES and distances[start - 1] < distance):
            return
        here, rows_here, start = before, rows_before, start - LANES


@helper
def _is_later(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    return (distance > other_distance) | (distance == other_distance) & (row > other_row)


@helper
def _sift_down(distances: Float64s, rows: Int64s, hole: int, distance: float, row: int) -> None:
    """Replace an entry of a heap that has the farthest on top."""
    while 2 * hole + 1 < len(distances):
        child, other = 2 * hole + 1, min(2 * hole + 2, len(distances) - 1)
        child += _is_later(distances[other], rows[other], distances[child], rows[child])
        if not _is_later(distances[child], rows[child], distance, row):
            break
        distances[hole], rows[hole], hole = distances[child], rows[child], child
    distances[hole], rows[hole] = distance, row


@helper
def _empty_heap(distances: Float64s, rows: Int64s) -> None:
    for last in range(len(distances) - 1, 0, -1):
        distance, row, distances[last], rows[last] = distances[last], rows[last], distances[0], rows[0]
        _sift_down(distances[:last], rows, 0, distance, row)


@kernel
def sort_by_distance(starts: Int64s, distances: Float64s, rows: Int64s) -> None:
    """Sort each stretch of neighbours."""
    for query in range(len(starts) - 1):
        own, own_rows = distances[starts[query] : starts[query + 1]], rows[starts[query] :]
        for hole in range(len(own) // 2 - 1, -1, -1):
            _sift_down(own, own_rows, hole, own[hole], own_rows[hole])
        _empty_heap(own, own_rows)


@helper
def collect_row(collector: Collector, query: int, distances: Float64s, rows: Int32s) -> None:
    """Answer a query from its distances to some rows, or to all if none are named. NaN counts as infinite."""
    open_slot(collector, 0, query)
    for i in range(len(distances)):
        if not distances[i] > collector.limits[0]:
            offer(collector, 0, math.inf if math.isnan(distances[i]) else distances[i], rows[i] if len(rows) else i)
    close_slot(collector, 0)


@kernel
def collect_rows(collectors: Records[Collector], starts: Int64s, distances: Float64s, rows: Int32s) -> None:
    """Answer the request's batch, from a stretch of distances for each query."""
    for i in range(len(starts) - 1):
        named = rows[starts[i] :] if len(rows) else rows
        collect_row(collectors[0], collectors[0].request.start + i, distances[starts[i] : starts[i + 1]], named)
