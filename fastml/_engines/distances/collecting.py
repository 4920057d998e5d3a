"""The reductions: keeping a query's k nearest rows, or all within its radius. Ties go to the lower row."""

import math
from typing import Any

import numpy as np

from fastml._core.bits import count_bits, first_lanes, lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Records, Routine, Struct, invoke
from fastml._core.rows import load_floats, round_up, shift_in
from fastml._core.simd import LANES, floats, ints, load, mask_bits, maximum, minimum, padded, store, store_packed, where
from fastml._core.spans import prefetch
from fastml._engines.distances.points import Points
from fastml._engines.distances.selecting import cut_for, sort_pairs

NO_ROW = 2**31 - 1
MAX_SORTED = 2 * LANES  # Up to this k the best are kept in order. More pile up, and are thinned out now and then.


class Request(Struct):
    """A search, and the batch of it that is being answered."""

    queries: Points
    order: Int64s  # The queries' numbers, in the order to take them. The upper halves may hold their leaves' nodes.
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
    queries: Int64s  # Per slot, as is
    limits: Float64s  # the largest distance that is still of interest,
    last_rows: Int64s  # the row that one at just that distance must come before,
    sizes: Int64s  # and the size of a pile.
    distances: Float64s
    rows: Int32s
    spare_distances: Float64s
    spare_rows: Int32s
    near_distances: Float64s
    near_rows: Int32s
    thin_out: Routine
    n_found: int  # By radius. If it passes the room in the next three, the batch is repeated with more.
    found_queries: Int32s
    found_rows: Int32s
    found_distances: Float64s


def new_collector(request: Request, k: int, n_slots: int) -> Collector:
    pitch = round_up(max(k, 1) if k <= MAX_SORTED else 2 * k + 64)
    collector = Collector(
        request=request,
        k=k,
        pitch=pitch,
        queries=padded(n_slots + LANES, np.int64),
        limits=padded(n_slots + LANES, np.float64),
        last_rows=padded(n_slots + LANES, np.int64),
        sizes=padded(n_slots + LANES, np.int64),
        distances=padded(n_slots * pitch, np.float64),
        rows=padded(n_slots * pitch, np.int32),
        spare_distances=padded(pitch, np.float64),
        spare_rows=padded(pitch, np.int32),
        near_distances=padded(2 * LANES, np.float64),
        near_rows=padded(2 * LANES, np.int32),
    )
    if k > MAX_SORTED:
        collector.thin_out = _thin_out
    return collector


@helper
def open_slot(collector: Collector, slot: int, query: int) -> None:
    collector.queries[slot], collector.last_rows[slot], collector.sizes[slot] = query, NO_ROW, 0
    collector.limits[slot] = math.inf if collector.k else collector.request.radii[query]
    for place in range(slot * collector.pitch, slot * collector.pitch + min(collector.pitch, MAX_SORTED), LANES):
        store(collector.distances, place, floats(math.inf))
        store(collector.rows, place, ints(NO_ROW))
    for place in range(query * collector.k, query * collector.k + min(collector.k + LANES - 1, 256), LANES):
        prefetch(collector.request.distances, place)
        prefetch(collector.request.rows, place)


@helper
def close_slot(collector: Collector, slot: int) -> None:
    k, request, first = collector.k, collector.request, collector.queries[slot] * collector.k
    distances, rows = collector.distances[slot * collector.pitch :], collector.rows[slot * collector.pitch :]
    if k > MAX_SORTED:
        invoke(collector.thin_out, collector, slot, True)
    for i in range(k):
        request.distances[first + i], request.rows[first + i] = distances[i], rows[i]


@helper
def is_wanted(collector: Collector, slot: int, distance: float, row: int) -> bool:
    return (distance < collector.limits[slot]) | (distance == collector.limits[slot]) & (
        row < collector.last_rows[slot]
    )


@helper
def offer(collector: Collector, slot: int, distances: Float64s, rows: Int32s) -> None:
    """Consider some rows, at these distances. Both spans are spoilt."""
    own, count = collector.queries[slot] if collector.request.skips_own else -1, 0
    for i in range(len(rows)):  # Many fail, at random: drop those without a branch.
        distance, row = distances[i], rows[i]
        distances[count], rows[count] = distance, row
        count += is_wanted(collector, slot, distance, row) & (row != own)
    if collector.k > MAX_SORTED:
        _pile_up(collector, slot, distances, rows[:count])
    elif collector.k:
        _insert(collector, slot, distances, rows[:count])
    else:
        for i in range(min(count, len(collector.found_rows) - collector.n_found)):
            place = collector.n_found + i
            collector.found_queries[place], collector.found_rows[place] = collector.queries[slot], rows[i]
            collector.found_distances[place] = distances[i]
        collector.n_found += count


@helper
def _insert(collector: Collector, slot: int, distances: Float64s, rows: Int32s) -> None:
    best, best_rows = collector.distances[slot * collector.pitch :], collector.rows[slot * collector.pitch :]
    nothing, low = (floats(-math.inf), ints(0)), (load(best, 0), load(best_rows, 0))
    if collector.k > LANES:
        high = load(best, LANES), load(best_rows, LANES)
        for i in range(len(rows)):
            low, high = _inserted(nothing, low, distances[i], rows[i]), _inserted(low, high, distances[i], rows[i])
        store(best, LANES, high[0])
        store(best_rows, LANES, high[1])
    else:
        for i in range(len(rows)):
            low = _inserted(nothing, low, distances[i], rows[i])
    store(best, 0, low[0])
    store(best_rows, 0, low[1])
    collector.limits[slot], collector.last_rows[slot] = best[collector.k - 1], best_rows[collector.k - 1]


@helper
def _inserted(before: Any, here: Any, distance: float, row: int) -> Any:
    """Return a vector of a sorted list, as distances and rows, once one more entry is in the list."""
    shifted, shifted_rows = shift_in(before[0], here[0]), shift_in(before[1], here[1])
    gives_way = (here[0] > distance) | (here[0] == distance) & (here[1] > row)
    follows = (shifted > distance) | (shifted == distance) & (shifted_rows > row)
    return minimum(here[0], maximum(shifted, floats(distance))), where(
        gives_way, where(follows, shifted_rows, row), here[1]
    )


@helper
def _pile_up(collector: Collector, slot: int, distances: Float64s, rows: Int32s) -> None:
    k, room, done = collector.k, collector.pitch - LANES, 0
    while done < len(rows):
        size = collector.sizes[slot]
        place, count = slot * collector.pitch + size, min(len(rows) - done, room - size)
        for i in range(count):
            collector.distances[place + i], collector.rows[place + i] = distances[done + i], rows[done + i]
        collector.sizes[slot], done = size + count, done + count
        if size + count >= (k if size < k else k + (k >> 2) + LANES):
            invoke(collector.thin_out, collector, slot, False)


@kernel
def _thin_out(collector: Collector, slot: int, is_last: bool) -> None:
    """Leave little more than the k best of a pile, or in the end just those, in order."""
    k, size, n_kept = collector.k, collector.sizes[slot], 0
    distances, rows = collector.distances[slot * collector.pitch :], collector.rows[slot * collector.pitch :]
    if size < k:  # Only if the rows have changed under the index.
        rows[k - 1] = NO_ROW
        return
    store(distances, size, floats(distances[0]))
    cut, count = cut_for(distances, size, k, k >> 4)
    for first in range(0, size if count < size else 0, LANES):
        some = load(distances, first)
        kept = mask_bits(some <= cut) & first_lanes(min(size - first, LANES))
        store_packed(rows, n_kept, load(rows, first), kept)
        store_packed(distances, n_kept, some, kept)
        n_kept += count_bits(kept)
    if cut < collector.limits[slot]:
        collector.limits[slot], collector.last_rows[slot] = cut, NO_ROW
    if is_last or count > k + (k >> 4):  # Ties, or very uneven distances, left no good cut.
        sort_pairs(distances, rows, count, collector.spare_distances, collector.spare_rows)
        collector.limits[slot], collector.last_rows[slot], count = distances[k - 1], rows[k - 1], k
    collector.sizes[slot] = count


@kernel
def collect_row(collector: Collector, query: int, distances: Float64s, rows: Int32s) -> None:
    """Answer a query from its distances to some rows, or to all if none are named. NaN counts as infinite."""
    open_slot(collector, 0, query)
    near, near_rows, count = collector.near_distances, collector.near_rows, 0
    for first in range(0, len(distances), LANES):
        some = load_floats(distances, first, len(distances) - first)
        bits = ~mask_bits(some > collector.limits[0]) & first_lanes(min(len(distances) - first, LANES))
        while bits:
            i, bits = first + lowest_bit(bits), bits & bits - 1
            near[count] = math.inf if math.isnan(distances[i]) else distances[i]
            near_rows[count] = rows[i] if len(rows) else i
            count += 1
        if count >= LANES or first + LANES >= len(distances):
            offer(collector, 0, near, near_rows[:count])
            count = 0
    close_slot(collector, 0)


class Collection(Struct):
    collectors: Records[Collector]
    collect: Routine


@kernel
def collect_rows(job: Collection, starts: Int64s, distances: Float64s, rows: Int32s) -> None:
    """Answer the request's batch, from a stretch of distances for each query."""
    for i in range(len(starts) - 1):
        named = rows[starts[i] :] if len(rows) else rows
        invoke(
            job.collect,
            job.collectors[0],
            job.collectors[0].request.start + i,
            distances[starts[i] : starts[i + 1]],
            named,
        )
