"""Halving a table at the median of its widest column, again and again: a balanced kd-tree over row numbers.

Node 1 is the root, and node n has the children 2n and 2n + 1. Searches trust only the boxes around the
rows, so no choice or rounding here can change an answer.
"""

import math

import numpy as np

from fastml._core.bits import bit_length, count_bits, first_lanes, lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float64s, Int32s, Int64s, Struct
from fastml._core.ordering import partition
from fastml._core.simd import (
    LANE_BITS,
    LANES,
    absolute,
    floats,
    ints,
    largest,
    load,
    mask_bits,
    padded,
    square_root,
    store,
    store_packed,
    where,
)
from fastml._core.threads import count_parts, part_bounds, run_parallel
from fastml._core.words import word_of_single
from fastml._engines.distances.points import Points, coordinate, coordinates

_SPARE = 2 * LANES  # Work space per leaf, for vectors that pass the end of a node's rows.
_CELLS_WORTH_A_THREAD = 1 << 13


class Splits(Struct):
    points: Points
    n_leaves: int
    rows: Int32s  # Leaf by leaf, and ascending in each.
    starts: Int64s  # Per leaf.
    columns: Int32s  # Per inner node, as is the next.
    cuts: Float64s


class _Splitting(Struct):
    splits: Splits
    level: int  # The parts share out this level's nodes, and split each down to
    stop_level: int
    n_parts: int
    keys: Int32s
    spill: Int32s
    bits: Bytes


class _Placing(Struct):
    splits: Splits
    queries: Points
    places: Int64s
    n_parts: int


def parts_for(points: Points, n_threads: int) -> int:
    return count_parts(n_threads, points.n_rows * points.n_columns // _CELLS_WORTH_A_THREAD)


def split(points: Points, leaf_size: int, grain: int, n_threads: int) -> Splits:
    """Leaves start at multiples of `grain`, which is a multiple of `LANES` and at most half of `leaf_size`."""
    n_rows, n_grains = points.n_rows, math.ceil(points.n_rows / grain)
    depth = (math.ceil(n_rows / leaf_size) - 1).bit_length()
    n_leaves, rows = 1 << depth, np.arange(n_grains * grain + LANES, dtype=np.int32)
    rows[n_rows:] = 0
    starts = np.minimum((np.arange(n_leaves + 1) * n_grains >> depth) * grain, n_rows)
    splits = Splits(points=points, n_leaves=n_leaves, rows=rows, starts=starts)
    if depth:
        splits.columns, splits.cuts = np.zeros(n_leaves, np.int32), np.zeros(n_leaves)
        size = n_rows + _SPARE * n_leaves
        job = _Splitting(splits=splits, keys=padded(size, "i4"), spill=padded(size, "i4"))
        job.bits, n_parts = padded(size // LANES, "u1"), parts_for(points, n_threads)
        while job.stop_level < depth:
            job.level, job.n_parts = job.stop_level, min(n_parts, 1 << job.stop_level)
            is_even = (1 << job.level) % n_parts == 0 or 1 << job.level > 8 * n_parts
            job.stop_level = depth if is_even else job.level + 1
            run_parallel(_split_subtrees, job, job.n_parts)
    return splits


def order_by_leaf(splits: Splits, queries: Points, n_threads: int) -> Int64s:
    """Return the queries' numbers sorted by their leaves, whose nodes are in the upper halves."""
    job = _Placing(splits=splits, queries=queries, places=np.empty(queries.n_rows, np.int64))
    job.n_parts = parts_for(queries, n_threads)
    run_parallel(_place, job, job.n_parts)
    job.places.sort()
    return job.places


@helper
def locate(splits: Splits, queries: Points, entry: int) -> tuple[int, int]:
    """Return the query and its leaf's node, for an entry of an order that may lack the node."""
    query, node = entry & 2**32 - 1, max(entry >> 32, 1)
    while node < splits.n_leaves:
        node = 2 * node + (coordinate(queries, query, splits.columns[node]) > splits.cuts[node])
    return query, node


@kernel
def _place(job: _Placing, part: int) -> None:
    splits, n_queries = job.splits, job.queries.n_rows
    own_start, stop = part_bounds(n_queries, part, job.n_parts)
    for start in range(own_start, stop, 64):  # Level by level, so that the loads overlap.
        nodes = job.places[start : min(start + 64, stop)]
        for i in range(len(nodes)):
            nodes[i] = 1
        for _ in range(bit_length(splits.n_leaves) - 1):
            for i in range(len(nodes)):
                node = nodes[i]
                nodes[i] = 2 * node + (coordinate(job.queries, start + i, splits.columns[node]) > splits.cuts[node])
        for i in range(len(nodes)):
            nodes[i] = nodes[i] << 32 | start + i


@kernel
def _split_subtrees(job: _Splitting, part: int) -> None:
    for root in range((1 << job.level) + part, 2 << job.level, job.n_parts):
        node = root
        while True:  # Depth first, so that a node's rows are still in the cache.
            _split_node(job, node)
            if 2 * node < 1 << job.stop_level:
                node *= 2
                continue
            while node != root and node & 1:
                node >>= 1
            if node == root:
                break
            node += 1


@helper
def _split_node(job: _Splitting, node: int) -> None:
    splits, points = job.splits, job.splits.points
    height = bit_length(splits.n_leaves) - bit_length(node)
    leaf = (node << height) - splits.n_leaves
    start, size = splits.starts[leaf], splits.starts[leaf + (1 << height)] - splits.starts[leaf]
    n_left, place = splits.starts[leaf + (1 << height - 1)] - start, start + _SPARE * leaf
    rows, keys, spill, bits = splits.rows[start:], job.keys[place:], job.spill[place:], job.bits[place >> LANE_BITS :]
    column, spread = _widest_column(points, rows[:size])
    origin, scale = coordinate(points, rows[size >> 1], column), 1 / spread if 1e-300 < spread < 1e300 else 1.0
    for i in range(size):
        word = word_of_single((coordinate(points, rows[i], column) - origin) * scale + 0.0)
        keys[i] = word ^ word >> 31 & 0x7FFFFFFF  # Integers in the order of the floats.
    cut, n_ties = _select(keys, size, n_left, spill)
    last = 0
    for i in range(0, size, LANES):
        some, valid = load(keys, i), first_lanes(min(size - i, LANES))
        chosen, tied = mask_bits(some < cut), mask_bits(some == cut) & valid
        while tied and n_ties:
            chosen, last, tied, n_ties = chosen | tied & -tied, i + lowest_bit(tied), tied & tied - 1, n_ties - 1
        bits[i >> LANE_BITS] = chosen
    splits.columns[node], splits.cuts[node] = column, coordinate(points, rows[last], column)
    partition(rows, bits, size, spill)


@helper
def _widest_column(points: Points, rows: Int32s) -> tuple[int, float]:
    """Judge by the gaps between some pairs of rows. Roots keep a column from winning by a few outliers."""
    n_pairs, best, widest = min(max(len(rows) >> 4, 8), 64), 0, -1.0
    step = max(len(rows) // (2 * n_pairs), 1)
    for first in range(0, points.n_columns, LANES):
        spreads = floats(0.0)
        for i in range(0, min(n_pairs * step, len(rows) >> 1), step):
            other = rows[i + (len(rows) >> 1)]
            gaps = absolute(coordinates(points, rows[i], first) - coordinates(points, other, first))
            spreads += square_root(square_root(gaps))
        if largest(spreads) > widest:
            widest = largest(spreads)
            best = first + lowest_bit(mask_bits(spreads == widest))
    return best, (widest / n_pairs) ** 4


@helper
def _select(keys: Int32s, size: int, rank: int, spill: Int32s) -> tuple[int, int]:
    """Return the largest of the `rank` smallest keys, and how many of them equal it."""
    while True:
        first, middle, last = keys[size >> 2], keys[size >> 1], keys[3 * size >> 2]
        pivot, n_below, n_equal = max(min(first, middle), min(max(first, middle), last)), 0, 0
        store(keys, size, ints(0x7FFFFFFF))  # Above every float.
        for i in range(0, size, LANES):
            n_below += count_bits(mask_bits(load(keys, i) < pivot))
            n_equal += count_bits(mask_bits(load(keys, i) == pivot))
        if n_below < rank <= n_below + n_equal:
            return pivot, rank - n_below
        is_below, n_kept = rank <= n_below, 0
        low, high = where(is_below, -(2**31), pivot), where(is_below, pivot, 0x7FFFFFFF)
        for i in range(0, size, LANES):
            some = load(keys, i)
            kept = mask_bits((some > low) & (some < high))
            store_packed(spill, n_kept, some, kept)
            n_kept += count_bits(kept)
        keys, size, rank = spill, n_kept, where(is_below, rank, rank - n_below - n_equal)
