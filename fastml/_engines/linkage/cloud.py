"""Points that move, vanish and change labels, and for any of them the cheapest point of another label.

A pair costs its sum of float64 terms over the sum of its two *shares*. A box's bound takes the same steps on gaps
that are no larger, so skipping a block never changes a cost, and a pair costs the same from either side.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import first_lanes, lowest_bit
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int64s, Records, Routine, Struct, as_records, invoke
from fastml._core.rows import fused
from fastml._core.simd import (
    LANES,
    Vector,
    absolute,
    floats,
    load,
    mask_bits,
    maximum,
    minimum,
    padded,
    smallest,
    store,
    where,
)
from fastml._core.spans import copy
from fastml._core.threads import batches, count_parts, run_parallel
from fastml._core.tile import HEIGHT, register_tile, widths_for
from fastml._engines.distances.metrics import CHEBYSHEV, EUCLIDEAN, MANHATTAN
from fastml._engines.distances.points import Matrix, Points, as_points, coordinate
from fastml._engines.distances.splitting import split

PANEL = widths_for(False)[1]
_BATCH = 64  # So many queries meet a block while it is in the cache.
_FAN = 32  # Blocks per region, which has a box too.
_BOXED_COLUMNS = 64
_MIXED, _UNSEEN = -1.0, -2.0  # Labels of boxes.
_CELLS_WORTH_A_THREAD, _CELLS_PER_CALL = 1 << 17, 1 << 31


class Cloud(Struct):
    """All is by *place*. Points that are near each other have near places."""

    width: int
    size: int
    block: int  # Places per box.
    panels: Float64s
    shares: Float64s  # NaN where there is no point.
    labels: Float64s
    n_boxed: int  # Columns.
    n_blocks: int
    boxes: Float64s  # Per block and then per region: the largest share, the label, and each column's range.


class _Desk(Struct):
    rows: Float64s  # Per query,
    columns: Float64s  # and transposed.
    shares: Float64s
    labels: Float64s
    limits: Float64s
    chosen: Float64s  # The rows of the queries in the tile,
    lanes: Int64s  # and which those are.
    totals: Float64s


class _Search(Struct):
    cloud: Cloud
    meet: Routine
    queries: Int64s
    costs: Float64s
    found: Int64s
    start: int
    stop: int
    n_parts: int
    desks: Records[_Desk]


def new_cloud(X: Matrix, share: float, n_threads: int) -> tuple[Cloud, NDArray[np.int32]]:
    """Return a cloud whose labels are the rows' numbers, and the row in each place."""
    (size, width), points = X.shape, as_points(X)
    block = 128 if 4 < width <= 128 else 64 if width <= 512 else 32
    rows, n_blocks = split(points, block, block // 2, n_threads).rows[:size], -(-size // block)
    cloud = Cloud(width=width, size=size, block=block, n_boxed=min(width, _BOXED_COLUMNS))
    cloud.panels, cloud.labels = padded(n_blocks * block * width, "f8"), padded(n_blocks * block, "f8")
    cloud.shares, cloud.boxes = padded(n_blocks * block, "f8"), np.empty(4 * n_blocks * (cloud.n_boxed + 1))
    cloud.shares[:size], cloud.shares[size:], cloud.labels[:size] = share, math.nan, rows
    _fill_panels(cloud, points)
    draw_boxes(cloud)
    return cloud, rows


@helper
def values_of(cloud: Cloud, place: int) -> Float64s:
    """Return a span in which a point's values lie `PANEL` apart."""
    return cloud.panels[(place & -PANEL) * cloud.width + (place & PANEL - 1) :]


@kernel
def _fill_panels(cloud: Cloud, points: Points) -> None:
    for place in range(cloud.size):
        values, row = values_of(cloud, place), int(cloud.labels[place])
        for column in range(cloud.width):
            values[column * PANEL] = coordinate(points, row, column)


@helper
def _box(cloud: Cloud, number: int) -> Float64s:
    return cloud.boxes[2 * number * (cloud.n_boxed + 1) :]


@kernel
def draw_boxes(cloud: Cloud) -> None:
    cloud.n_blocks = -(-cloud.size // cloud.block)
    for number in range(cloud.n_blocks + (cloud.n_blocks + _FAN - 1) // _FAN):
        box = _box(cloud, number)
        box[0], box[1] = 0.0, _UNSEEN
        for column in range(cloud.n_boxed):
            box[2 * column + 2], box[2 * column + 3] = math.inf, -math.inf
    for place in range(cloud.size):
        enclose(cloud, place)


@helper
def enclose(cloud: Cloud, place: int) -> None:
    """Widen the boxes around a point that has changed."""
    block, values, label = place // cloud.block, values_of(cloud, place), cloud.labels[place]
    for number in (block, cloud.n_blocks + block // _FAN):
        box = _box(cloud, number)
        box[0], box[1] = max(box[0], cloud.shares[place]), label if box[1] == _UNSEEN or box[1] == label else _MIXED
        for column in range(cloud.n_boxed):
            box[2 * column + 2] = minimum(box[2 * column + 2], values[column * PANEL])
            box[2 * column + 3] = maximum(box[2 * column + 3], values[column * PANEL])


class Finder:
    """Puts queries to a cloud, under one of the three norms. Euclidean totals are squares."""

    def __init__(self, cloud: Cloud, norm: int, n_threads: int) -> None:
        self._cloud, (self._kernel, meet), self._n_threads = cloud, _SEARCHERS[norm], n_threads
        sizes = dict.fromkeys(["shares", "labels", "limits"], _BATCH) | {"columns": _BATCH * cloud.n_boxed}
        sizes |= {"rows": _BATCH * cloud.width, "chosen": HEIGHT * cloud.width, "totals": HEIGHT * cloud.block}
        desks = [
            _Desk(lanes=padded(HEIGHT, "i8"), **{name: padded(size, "f8") for name, size in sizes.items()})
            for _ in range(n_threads)
        ]
        self._job = _Search(cloud=cloud, meet=meet, desks=as_records(desks))

    def find(self, queries: NDArray[np.int64], costs: NDArray[np.float64], found: NDArray[np.int64]) -> None:
        """For each place, in ascending order, set the cost and the place of the cheapest point under its cost."""
        job, n_cells = self._job, self._cloud.size * (self._cloud.width + 4)
        job.queries, job.costs, job.found = queries, costs, found
        job.n_parts = n_parts = count_parts(self._n_threads, len(queries) * n_cells // _CELLS_WORTH_A_THREAD)
        for job.start, job.stop in batches(0, len(queries), n_parts * max(_CELLS_PER_CALL // n_cells, _BATCH)):
            run_parallel(self._kernel, job, n_parts)


@helper
def _add_square(gaps: Vector, totals: Vector) -> Vector:
    return fused(gaps, gaps, totals)


@helper
def _add_size(gaps: Vector, totals: Vector) -> Vector:
    return totals + absolute(gaps)


@helper
def _keep_size(gaps: Vector, totals: Vector) -> Vector:
    return maximum(totals, absolute(gaps))


@helper
def _keep_totals(out: tuple[Float64s, int], row: int, totals: Vector) -> None:
    store(out[0], row * out[1], totals)


def _searcher(norm: int, add: Any) -> tuple[Kernel, Kernel]:
    @helper
    def add_gap(lanes: Vector, value: float, totals: Vector) -> Vector:
        return add(lanes - value, totals)

    tile = register_tile(PANEL, add_gap, _keep_totals)

    @helper
    def tempted_by(cloud: Cloud, desk: _Desk, count: int, number: int) -> int:
        """Return the mask of the queries for which a box could hold a cheaper point."""
        box, bits = _box(cloud, number), 0
        for i in range(0, count, LANES):
            totals = floats(0.0)
            for column in range(cloud.n_boxed):
                values = load(desk.columns, column * _BATCH + i)
                totals = add(maximum(maximum(box[2 * column + 2] - values, values - box[2 * column + 3]), 0.0), totals)
            is_near = totals / (load(desk.shares, i) + box[0]) < load(desk.limits, i)
            bits |= mask_bits(is_near & (load(desk.labels, i) != box[1])) << i
        return bits & first_lanes(count)

    def meet(job: _Search, desk: _Desk, start: int, block: int, bits: int) -> None:
        cloud, width, first = job.cloud, job.cloud.width, block * job.cloud.block
        while bits:
            count = 0
            while bits and count < HEIGHT:
                desk.lanes[count] = lane = lowest_bit(bits)
                copy(desk.rows[lane * width :], desk.chosen[count * width :], width)
                bits, count = bits & ~(1 << lane), count + 1
            for i in range(0, cloud.block, PANEL):
                panel = cloud.panels[(first + i) * width :]
                tile((desk.totals[i:], cloud.block), (desk.chosen, 1, width), (panel, PANEL), width)
            for i in range(count):
                _take_cheapest(job, desk, start, desk.lanes[i], first, desk.totals[i * cloud.block :])

    def search(job: _Search, part: int) -> None:
        cloud, desk = job.cloud, job.desks[part]
        size = min((job.stop - job.start + job.n_parts - 1) // job.n_parts, _BATCH)
        for start in range(job.start + part * size, job.stop, job.n_parts * size):
            queries, i = job.queries[start : min(start + size, job.stop)], 0
            _take_queries(cloud, desk, queries, job.costs[start:])
            while i < len(queries):  # A query's own block gives it a limit that few others pass.
                home, bits = queries[i] // cloud.block, 0
                while i < len(queries) and queries[i] < (home + 1) * cloud.block:
                    bits, i = bits | 1 << i, i + 1
                invoke(job.meet, job, desk, start, home, bits & tempted_by(cloud, desk, len(queries), home))
            i = 0
            for first in range(0, cloud.n_blocks, _FAN):
                if tempted_by(cloud, desk, len(queries), cloud.n_blocks + first // _FAN):
                    for block in range(first, min(first + _FAN, cloud.n_blocks)):
                        bits = tempted_by(cloud, desk, len(queries), block)
                        while i < len(queries) and queries[i] < (block + 1) * cloud.block:
                            bits, i = bits & ~((queries[i] >= block * cloud.block) << i), i + 1
                        if bits:
                            invoke(job.meet, job, desk, start, block, bits)
            copy(desk.limits, job.costs[start:], len(queries))

    return Kernel(search, variant=str(norm)), Kernel(meet, variant=str(norm))


_SEARCHERS = {
    norm: _searcher(norm, add)
    for norm, add in {EUCLIDEAN: _add_square, MANHATTAN: _add_size, CHEBYSHEV: _keep_size}.items()
}


@helper
def _take_queries(cloud: Cloud, desk: _Desk, queries: Int64s, limits: Float64s) -> None:
    for i in range(len(queries)):
        values = values_of(cloud, queries[i])
        for column in range(cloud.width):
            desk.rows[i * cloud.width + column] = values[column * PANEL]
        for column in range(cloud.n_boxed):
            desk.columns[column * _BATCH + i] = values[column * PANEL]
        desk.shares[i], desk.labels[i], desk.limits[i] = cloud.shares[queries[i]], cloud.labels[queries[i]], limits[i]


@helper
def _take_cheapest(job: _Search, desk: _Desk, start: int, lane: int, first: int, totals: Float64s) -> None:
    cloud, least = job.cloud, floats(math.inf)
    for i in range(0, cloud.block, LANES):
        costs = load(totals, i) / (load(cloud.shares, first + i) + desk.shares[lane])
        costs = where(load(cloud.labels, first + i) != desk.labels[lane], costs, math.inf)
        store(totals, i, costs)
        least = minimum(costs, least)
    cost = smallest(least)
    if cost < desk.limits[lane]:
        # Ties go to the next after the query's own place, or all of many duplicates would want the same partner.
        own, last = job.queries[start + lane] & cloud.block - 1, cloud.block - 1
        i = own & -LANES
        bits = mask_bits(load(totals, i) == cost) & -1 << own - i
        while not bits:
            i = i + LANES & last
            bits = mask_bits(load(totals, i) == cost)
        desk.limits[lane], job.found[start + lane] = cost, first + i + lowest_bit(bits)
