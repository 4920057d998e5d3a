"""Distances between sparse rows.

A query meets only the rows that share a column with it, through the table's transpose. A distance is
then the two rows' own totals, corrected for the shared columns. Where that cancels more than a few
bits, or the metric is no such sum, the two rows are merged and their differences taken directly.
So are all the rows that a search may return.
"""

import math
from typing import Any

import numpy as np

from fastml._core.bits import first_lanes, lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Float64s, Int32s, Records, Routine, Struct, invoke
from fastml._core.rows import load_floats, round_up
from fastml._core.simd import LANES, floats, load, mask_bits, minimum, padded, square_root, store, where
from fastml._engines.distances.collecting import Collector, Request, collect_row
from fastml._engines.distances.metrics import (
    CHEBYSHEV,
    COSINE,
    EUCLIDEAN,
    MANHATTAN,
    MINKOWSKI,
    SMALL_COSINE_DISTANCE,
    Metric,
    add_gap,
    is_safe_total,
)
from fastml._engines.distances.points import Matrix, Points, as_points, extent_of, factor_of, value_at

MOST_CANCELLED = 2.0**-6  # A difference below this share of its terms is computed another way.


class _Sweep(Struct):
    metric: Metric
    points: Points
    transpose: Points
    own: Float64s  # Per row: its total, or for the cosine its factor if that is of ordinary size.
    request: Request
    collectors: Records[Collector]  # Without any, `request.distances` gets all distances.
    collect: Routine
    distances: Float64s  # Work space per part.


class SparseIndex:
    """For sparse rows under any metric."""

    n_slots, splits = 1, None

    def __init__(self, X: Matrix, points: Points, metric: Metric) -> None:
        self._points, self._metric, self._transpose, self.kernel = points, metric, as_points(X.T.tocsr()), _sweep
        self._own = padded(points.n_rows, np.float64)
        _fill_own(metric, points, self._own)

    def new_job(self, request: Request, n_parts: int, n_slots: int) -> Any:
        job = _Sweep(
            metric=self._metric, points=self._points, transpose=self._transpose, own=self._own, request=request
        )
        job.distances = padded(n_parts * round_up(self._points.n_rows), np.float64)
        if n_slots:
            job.collect = collect_row
        return job


@helper
def _own_of(metric: Metric, points: Points, row: int) -> float:
    if metric.kind == COSINE:
        return points.factors[row] if points.factors[row] == 0 or 1e-100 < points.factors[row] < 1e100 else math.nan
    (start, stop), total = extent_of(points, row), 0.0
    for entry in range(start, stop):
        total = add_gap(total, value_at(points, entry), metric.norm)
    return total


@kernel
def _fill_own(metric: Metric, points: Points, own: Float64s) -> None:
    for row in range(points.n_rows):
        own[row] = _own_of(metric, points, row)


@kernel
def _sweep(job: _Sweep, part: int) -> None:
    request, n_rows = job.request, job.points.n_rows
    distances = job.distances[part * round_up(n_rows) :]
    for i in range(request.start + part, request.stop, request.n_parts):
        query = request.order[i]
        _fill_distances(job, query, distances)
        if len(job.collectors):
            if job.metric.kind != COSINE:  # Its dot products are the direct ones already.
                _settle_near_rows(job, job.collectors[part], query, distances[:n_rows])
            invoke(job.collect, job.collectors[part], query, distances[:n_rows], job.points.columns[:0])
        else:
            for row in range(n_rows):
                request.distances[query * n_rows + row] = distances[row]


@helper
def _settle_near_rows(job: _Sweep, collector: Collector, query: int, distances: Float64s) -> None:
    """Replace the distances that could count by direct ones, whose last bits decide ties."""
    request, k = job.request, collector.k
    if k:
        invoke(job.collect, collector, query, distances, job.points.columns[:0])
    limit = request.distances[(query + 1) * k - 1] if k else request.radii[query]
    limit *= 1 + (job.points.n_columns + 8) * 2.0**-49 / MOST_CANCELLED
    for first in range(0, len(distances), LANES):
        near = mask_bits(load_floats(distances, first, len(distances) - first) <= limit)
        near &= first_lanes(min(len(distances) - first, LANES))
        while near:
            row, near = first + lowest_bit(near), near & near - 1
            distances[row] = _merged_distance(job.metric, request.queries, query, job.points, row)


@helper
def _fill_distances(job: _Sweep, query: int, distances: Float64s) -> None:
    queries, kind, n_rows = job.request.queries, job.metric.kind, job.points.n_rows
    is_sum, own = kind != CHEBYSHEV and kind != MINKOWSKI, _own_of(job.metric, queries, query)
    for row in range(0, n_rows, LANES):
        store(distances, row, floats(0.0 if is_sum else math.nan))
    for entry in range(queries.row_starts[query], queries.row_starts[query + 1] if is_sum else 0):
        (start, stop), value = extent_of(job.transpose, queries.columns[entry]), value_at(queries, entry)
        if len(job.transpose.float32s):
            _add_shared(job.transpose.columns[start:stop], job.transpose.float32s[start:], value, kind, distances)
        else:
            _add_shared(job.transpose.columns[start:stop], job.transpose.float64s[start:], value, kind, distances)
    for row in range(0, n_rows, LANES):
        if kind == COSINE:
            found = 1.0 - load(distances, row) * (load(job.own, row) * own)
            is_sound, found = found >= SMALL_COSINE_DISTANCE, minimum(found, floats(2.0))
        else:
            totals = load(job.own, row) + own
            found = totals - load(distances, row) * 2.0
            is_sound = (found >= totals * MOST_CANCELLED) & (totals < 1e300) & (totals > 1e-280)
        store(distances, row, square_root(found) if kind == EUCLIDEAN else found)
        unsound = ~mask_bits(is_sound) & first_lanes(min(n_rows - row, LANES))
        while unsound:
            other, unsound = row + lowest_bit(unsound), unsound & unsound - 1
            distances[other] = _merged_distance(job.metric, queries, query, job.points, other)


@helper
def _add_shared(rows: Int32s, values: Float32s | Float64s, value: float, kind: int, shared: Float64s) -> None:
    """Add half of what each pair of values in one column takes off their rows' totals."""
    if kind == MANHATTAN:
        sign, size = math.copysign(1.0, value), abs(value)
        for i in range(len(rows)):
            shared[rows[i]] += min(max(sign * values[i], 0.0), size)
    else:
        for i in range(len(rows)):
            shared[rows[i]] += value * values[i]


@helper
def _merged_distance(metric: Metric, queries: Points, query: int, points: Points, row: int) -> float:
    if metric.kind == COSINE and (queries.factors[query] == 0 or points.factors[row] == 0):
        return 1.0
    kind = MINKOWSKI if metric.kind == MINKOWSKI else metric.norm
    total = merged_total(queries, query, points, row, kind, metric.p, 1.0)
    if kind != MINKOWSKI:
        return math.sqrt(total) if metric.kind == EUCLIDEAN else min(total / 2, 2.0) if metric.kind == COSINE else total
    unit = 1.0
    if not is_safe_total(total):
        unit = merged_total(queries, query, points, row, CHEBYSHEV, 0.0, 1.0)
        total = merged_total(queries, query, points, row, MINKOWSKI, metric.p, unit)
    return unit * total ** (1 / metric.p) if 0 < unit < math.inf else unit


@helper
def merged_total(queries: Points, query: int, points: Points, row: int, kind: int, p: float, unit: float) -> float:
    (left, left_stop), (right, right_stop), total = extent_of(queries, query), extent_of(points, row), 0.0
    while left < left_stop or right < right_stop:
        column = queries.columns[left] if left < left_stop else points.n_columns
        other = points.columns[right] if right < right_stop else points.n_columns
        own = value_at(queries, left) * factor_of(queries, query) if left < left_stop else 0.0
        theirs = value_at(points, right) * factor_of(points, row) if right < right_stop else 0.0
        gap = where(column <= other, own, 0.0) - where(other <= column, theirs, 0.0)
        total = total + (abs(gap) / unit) ** p if kind == MINKOWSKI else add_gap(total, gap, kind)
        left, right = left + (column <= other), right + (other <= column)
    return total
