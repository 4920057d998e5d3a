"""Finding a value that about k others don't exceed, and sorting neighbours."""

import math

from fastml._core.bits import count_bits
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s
from fastml._core.simd import (
    LANES,
    lane_of,
    largest,
    load,
    longs,
    mask_bits,
    maximum,
    minimum,
    padded,
    smallest,
    where,
)

_MAX_GUESSES = 12
_MAX_RANKED = 400  # Comparing all pairs, a vector at a time, beats a heap up to here.


@helper
def cut_for(values: Float64s | Int32s, size: int, wanted: int, excess: int) -> tuple[float, int]:
    """Return a cut, and the number of values up to it: at least `wanted`, and if it can at most `excess` more.

    What follows the values, up to a whole vector, must lie within their range.
    """
    lows = highs = load(values, 0)
    for first in range(LANES, size, LANES):
        lows, highs = minimum(lows, load(values, first)), maximum(highs, load(values, first))
    low, high, n_low, n_high, whole = 1.0 * smallest(lows), 1.0 * largest(highs), 0, size, size & -LANES
    for _ in range(_MAX_GUESSES):
        if n_high <= wanted + excess or not high - low < math.inf:
            break
        guess = low + (high - low) * min(max((wanted + excess / 2 - n_low) / (n_high - n_low), 0.2), 0.8)
        count = count_bits(mask_bits(load(values, whole) <= guess) & (1 << size - whole) - 1)
        for first in range(0, whole, LANES):
            count += count_bits(mask_bits(load(values, first) <= guess))
        is_enough = count >= wanted
        low, n_low = where(is_enough, low, guess), where(is_enough, n_low, count)
        high, n_high = where(is_enough, guess, high), where(is_enough, count, n_high)
    return high, n_high


@helper
def sort_pairs(distances: Float64s, rows: Int32s, size: int, spare: Float64s, spare_rows: Int32s) -> None:
    """Sort by distance and then by row. The spare spans need room for one more vector."""
    if size > _MAX_RANKED:
        _sort_by_heap(distances[:size], rows)
        return
    for i in range(size):
        spare[i], spare_rows[i], rows[i] = distances[i], rows[i], -1
    for first in range(0, size, LANES):
        own, ranks = load(spare, first), longs(0)
        for other in range(size):
            ranks = where(own > spare[other], ranks + 1, ranks)
        for lane in range(min(LANES, size - first)):
            # Equal distances share a rank, and fill the places from there on in the order of their rows.
            place, row = lane_of(ranks, lane), spare_rows[first + lane]
            while rows[place] >= 0:
                rows[place], row, place = min(rows[place], row), max(rows[place], row), place + 1
            distances[place], rows[place] = spare[first + lane], row


@helper
def _is_later(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    return (distance > other_distance) | (distance == other_distance) & (row > other_row)


@helper
def _sift_down(distances: Float64s, rows: Int32s, hole: int, distance: float, row: int) -> None:
    """Replace an entry of a heap that has the farthest on top."""
    while 2 * hole + 1 < len(distances):
        child, other = 2 * hole + 1, min(2 * hole + 2, len(distances) - 1)
        child += _is_later(distances[other], rows[other], distances[child], rows[child])
        if not _is_later(distances[child], rows[child], distance, row):
            break
        distances[hole], rows[hole], hole = distances[child], rows[child], child
    distances[hole], rows[hole] = distance, row


@helper
def _sort_by_heap(distances: Float64s, rows: Int32s) -> None:
    for hole in range(len(distances) // 2 - 1, -1, -1):
        _sift_down(distances, rows, hole, distances[hole], rows[hole])
    for last in range(len(distances) - 1, 0, -1):
        distance, row, distances[last], rows[last] = distances[last], rows[last], distances[0], rows[0]
        _sift_down(distances[:last], rows, 0, distance, row)


def sort_stretches(starts: Int64s, distances: Float64s, rows: Int32s) -> None:
    """Sort each query's neighbours."""
    _sort_stretches(starts, distances, rows, padded(_MAX_RANKED, "f8"), padded(_MAX_RANKED, "i4"))


@kernel
def _sort_stretches(starts: Int64s, distances: Float64s, rows: Int32s, spare: Float64s, spare_rows: Int32s) -> None:
    for query in range(len(starts) - 1):
        sort_pairs(
            distances[starts[query] :], rows[starts[query] :], starts[query + 1] - starts[query], spare, spare_rows
        )
