"""Searching few columns with a kd-tree whose leaves are measured a vector of rows at a time.

The tree has no copy of the rows. Queries come leaf by leaf, so each thread gathers the leaves that it
visits into *strips*, and keeps the latest. A strip is a vector of rows, column by column.
"""

import math
from typing import Any

import numpy as np

from fastml._core.bits import bit_length, count_bits
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Records, Struct, as_records, invoke
from fastml._core.simd import (
    LANES,
    Vector,
    floats,
    lane_of,
    load,
    mask_bits,
    maximum,
    minimum,
    padded,
    smallest,
    square_root,
    store,
    store_packed,
)
from fastml._core.threads import part_bounds, run_parallel
from fastml._engines.distances.collecting import Collector, Request, close_slot, is_wanted, offer, open_slot
from fastml._engines.distances.metrics import (
    CHEBYSHEV,
    EUCLIDEAN,
    WIDE,
    Metric,
    add_gap,
    gather_strip,
    reach_of,
    totals_of_two,
)
from fastml._engines.distances.points import Points, coordinate, coordinates, prefetch_row
from fastml._engines.distances.splitting import Splits, locate, parts_for, split

_MAX_DEPTH = 32
_QUERIES_AT_ONCE = 512
_KEPT_CELLS = 1 << 19  # Of strips, per thread.


class KdTree(Struct):
    metric: Metric
    splits: Splits
    boxes: Float64s  # Per node and column, the least and the greatest value.
    leaf_size: int
    first_rows: Int32s  # Per node, its lowest row number.
    n_parts: int


class _Desk(Struct):
    point: Float64s
    nodes: Int64s  # Still to visit,
    gaps: Float64s  # and how far away each is at least.
    totals: Float64s
    rows: Int32s
    n_measured: int
    leaves: Int64s  # Those whose rows were gathered last, each in the place that its number gives it,
    strips: Float64s  # and their values.


class _Walk(Struct):
    tree: KdTree
    request: Request
    collectors: Records[Collector]
    desks: Records[_Desk]


class TreeIndex:
    """For dense rows of fewer than `WIDE` columns, under any metric but the cosine."""

    n_slots = 1

    def __init__(self, points: Points, metric: Metric, n_threads: int) -> None:
        self._leaf_size = 64 if points.n_columns <= 4 else 128
        self.splits = splits = split(points, self._leaf_size, LANES, n_threads)
        self._tree = tree = KdTree(metric=metric, splits=splits, n_parts=parts_for(points, n_threads))
        tree.boxes = np.empty(4 * splits.n_leaves * points.n_columns)
        tree.leaf_size = self._leaf_size
        tree.first_rows = np.empty(2 * splits.n_leaves, np.int32)
        run_parallel(_fill_leaves, tree, tree.n_parts)
        _fill_inner_nodes(tree)
        self.kernel = _WALKERS[metric.norm]

    def new_job(self, request: Request, n_parts: int, _n_slots: int) -> Any:
        sizes = {"point": (WIDE, "f8"), "nodes": (_MAX_DEPTH, "i8"), "gaps": (_MAX_DEPTH, "f8")}
        sizes |= {"totals": (self._leaf_size, "f8"), "rows": (self._leaf_size, "i4")}
        desks = [_Desk(**{name: padded(*size) for name, size in sizes.items()}) for _ in range(n_parts)]
        leaf_cells = self._leaf_size * self.splits.points.n_columns
        n_kept = min(_KEPT_CELLS // leaf_cells, 1021) | 1  # Odd, as neighbours' numbers differ by powers of two.
        for desk in desks:
            desk.leaves = np.full(min(n_kept, self.splits.n_leaves), -1)
            desk.strips = np.empty(len(desk.leaves) * leaf_cells)
        return _Walk(tree=self._tree, request=request, desks=as_records(desks))


@kernel
def _fill_leaves(tree: KdTree, part: int) -> None:
    splits, points, width = tree.splits, tree.splits.points, tree.splits.points.n_columns
    for leaf in range(*part_bounds(splits.n_leaves, part, tree.n_parts)):
        start, stop, node = splits.starts[leaf], splits.starts[leaf + 1], splits.n_leaves + leaf
        for i in range(stop, min(2 * stop - start, points.n_rows)):
            prefetch_row(points, splits.rows[i])
        tree.first_rows[node] = splits.rows[start]
        for column in range(0, width, LANES):
            lows, highs = floats(math.inf), floats(-math.inf)
            for i in range(start, stop):
                values = coordinates(points, splits.rows[i], column)
                lows, highs = minimum(lows, values), maximum(highs, values)
            for lane in range(min(LANES, width - column)):
                box = tree.boxes[2 * (node * width + column + lane) :]
                box[0], box[1] = lane_of(lows, lane), lane_of(highs, lane)


@kernel
def _fill_inner_nodes(tree: KdTree) -> None:
    size = 2 * tree.splits.points.n_columns
    for node in range(tree.splits.n_leaves - 1, 0, -1):
        box, left, right = tree.boxes[node * size :], tree.boxes[2 * node * size :], tree.boxes[(2 * node + 1) * size :]
        for i in range(0, size, 2):
            box[i], box[i + 1] = min(left[i], right[i]), max(left[i + 1], right[i + 1])
        tree.first_rows[node] = min(tree.first_rows[2 * node], tree.first_rows[2 * node + 1])


def _walker(norm: int) -> Kernel:
    def walk(job: _Walk, part: int) -> None:
        request, collector, desk = job.request, job.collectors[part], job.desks[part]
        size = min((request.stop - request.start) // (4 * request.n_parts) + 1, _QUERIES_AT_ONCE)
        for start in range(request.start + part * size, request.stop, request.n_parts * size):
            for i in range(start, min(start + size, request.stop)):
                prefetch_row(request.queries, request.order[min(i + 4, request.stop - 1)] & 2**32 - 1)
                query, home = locate(job.tree.splits, request.queries, request.order[i])
                open_slot(collector, 0, query)
                _answer(job.tree, collector, desk, home, norm)
                close_slot(collector, 0)

    return Kernel(walk, variant=str(norm))


_WALKERS = [_walker(norm) for norm in range(CHEBYSHEV + 1)]


@helper
def _bound_of(tree: KdTree, collector: Collector, norm: int) -> float:
    """Return the largest total, before any root, that a row of interest can have."""
    reach = reach_of(tree.metric, collector.limits[0])
    return reach * reach if norm == EUCLIDEAN else reach


@helper
def _answer(tree: KdTree, collector: Collector, desk: _Desk, home: int, norm: int) -> None:
    splits, width = tree.splits, tree.splits.points.n_columns
    point = desk.point[:width]
    for column in range(width):
        point[column] = coordinate(collector.request.queries, collector.queries[0], column)
    leaf, n_waiting, bound = home, 0, _bound_of(tree, collector, norm)
    while leaf:
        _scan_leaf(tree, collector, desk, leaf - splits.n_leaves, bound, norm)
        bound = _bound_of(tree, collector, norm)
        if leaf == home:  # The way here needed no choices. What it passed waits only now, if it is near enough.
            for height in range(bit_length(home) - 2, -1, -1):
                n_waiting += _put_aside(tree, desk, n_waiting, home >> height ^ 1, norm) <= bound
        leaf = 0
        while n_waiting and not leaf:
            n_waiting -= 1
            node = desk.nodes[n_waiting]
            if desk.gaps[n_waiting] <= bound and _is_worth_a_visit(tree, collector, point, node, bound, norm):
                while node < splits.n_leaves:
                    node = 2 * node + (point[splits.columns[node]] > splits.cuts[node])
                    n_waiting += _put_aside(tree, desk, n_waiting, node ^ 1, norm) <= bound
                leaf = node


@helper
def _put_aside(tree: KdTree, desk: _Desk, place: int, node: int, norm: int) -> float:
    """Note a node, with its gap in the column that parts it from its sibling; return that gap."""
    column = tree.splits.columns[node >> 1]
    box, value = tree.boxes[2 * (node * tree.splits.points.n_columns + column) :], desk.point[column]
    gap = add_gap(0.0, max(box[0] - value, value - box[1], 0.0), norm)
    desk.nodes[place], desk.gaps[place] = node, gap
    return gap


@helper
def _is_worth_a_visit(tree: KdTree, collector: Collector, point: Float64s, node: int, bound: float, norm: int) -> bool:
    box, total = tree.boxes[2 * node * len(point) :], 0.0
    for column in range(len(point)):
        total = add_gap(total, max(box[2 * column] - point[column], point[column] - box[2 * column + 1], 0.0), norm)
    if total > bound:
        return False
    # Rounding is monotonic, and a row's total takes the same steps on gaps at least as large. So this is an exact
    # lower bound, which can settle ties too, and spares looking at all of many duplicates.
    least = 0.0 if tree.metric.kind != norm else math.sqrt(total) if norm == EUCLIDEAN else total
    return is_wanted(collector, 0, least, tree.first_rows[node])


@helper
def _scan_leaf(tree: KdTree, collector: Collector, desk: _Desk, leaf: int, bound: float, norm: int) -> None:
    splits, metric, width = tree.splits, tree.metric, tree.splits.points.n_columns
    start, size, least = splits.starts[leaf], splits.starts[leaf + 1] - splits.starts[leaf], floats(math.inf)
    place = np.uint32(leaf) % np.uint32(len(desk.leaves))
    strips = desk.strips[place * tree.leaf_size * width :]
    if desk.leaves[place] != leaf:
        desk.leaves[place] = leaf
        for i in range(size):
            prefetch_row(splits.points, splits.rows[start + i])
        for i in range(0, size, LANES):
            gather_strip(splits.points, splits.rows[start + i :], size - i, strips[i * width :])
    for i in range(0, size, 2 * LANES):  # Two strips share each step's overhead. An odd one goes twice.
        other = min(i + LANES, size - 1 & -LANES)
        totals, others = totals_of_two(strips[i * width :], strips[other * width :], desk.point[:width], norm)
        store(desk.totals, i, totals)
        store(desk.totals, other, others)
        least = minimum(others, minimum(totals, least))
    desk.n_measured += size
    if not mask_bits(least <= bound):
        return
    n_needed = collector.k + collector.request.skips_own
    if bound == math.inf and collector.k and n_needed <= LANES and metric.kind == norm:
        bound = (smallest(least) if n_needed == 1 else _smallest_with(least, n_needed)) * metric.stretch
    n_near = 0
    for i in range(0, size, LANES):
        totals = load(desk.totals, i)
        near = mask_bits(totals <= bound)
        store_packed(desk.totals, n_near, totals, near)
        store_packed(desk.rows, n_near, load(splits.rows, start + i), near)
        n_near += count_bits(near)
    if metric.kind != norm:
        queries = collector.request.queries
        invoke(metric.measure, metric, queries, collector.queries[0], splits.points, desk.rows[:n_near], desk.totals)
    for i in range(0, n_near if metric.kind == EUCLIDEAN else 0, LANES):
        store(desk.totals, i, square_root(load(desk.totals, i)))
    offer(collector, 0, desk.totals, desk.rows[:n_near])


@helper
def _smallest_with(values: Vector, count: int) -> float:
    """Return the smallest lane that at least `count` lanes don't exceed."""
    best = math.inf
    for lane in range(LANES):
        value = lane_of(values, lane)
        best = min(best, value if count_bits(mask_bits(values <= value)) >= count else math.inf)
    return best
