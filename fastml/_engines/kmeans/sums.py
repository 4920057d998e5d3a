"""The clusters' sums, kept up to date by the rows that change cluster.

Each sum is two floats, so its mean is right to the last bit, and rows that leave take out what they brought.
If they were vastly larger than those that stay, all is added up again. A cluster belongs to one thread,
which takes its rows in order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Records, Struct
from fastml._core.rows import add_exactly, product_error, round_up, store_some
from fastml._core.simd import LANES, Vector, absolute, floats, largest, load, maximum, padded, store
from fastml._core.threads import part_bounds, run_parallel
from fastml._engines.distances.points import extent_of, prefetch_row, value_at, values_at
from fastml._engines.kmeans.assigning import Assignment
from fastml._engines.kmeans.state import Labelling
from fastml._engines.kmeans.table import weight_of

_AHEAD = 6
_MOST_CANCELLED = 2.0**-30


class _Total(Struct):
    """What a cluster has besides its columns' sums."""

    weight: float  # In two parts. Unused if all weights are 1.
    weight_error: float
    count: int  # Of its rows of positive weight.
    is_changed: bool
    largest_gone: float  # The largest term that has left.


class _Sums(Struct):
    job: Labelling
    pitch: int
    high: Float64s
    low: Float64s
    totals: Records[_Total]
    n_parts: int
    own: Int32s  # Work space per part: the moves of a shard that concern it.
    means: Float64s
    is_sound: bool  # Whether the sums behind those can be trusted.


class Sums:
    """Call `follow` after each update of the assignment."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, (n_centres, n_columns) = assignment, assignment.centres.shape
        self._sums = sums = _Sums(job=assignment.job, pitch=round_up(n_columns))
        sums.high, sums.low = (padded(n_centres * sums.pitch, np.float64) for _ in range(2))
        sums.totals = np.zeros(n_centres, _Total.dtype())
        sums.own = np.empty(assignment.table.n_threads * assignment.table.rows.shard_size, np.int32)
        self._counts = sums.totals["count"]

    @property
    def weights(self) -> NDArray[Any]:
        totals = self._sums.totals
        return self._counts if self._assignment.table.weights is None else totals["weight"] + totals["weight_error"]

    def empty_clusters(self) -> NDArray[np.intp]:
        return np.logical_not(self._counts).nonzero()[0]

    def clear(self) -> None:
        for each in (self._sums.high, self._sums.low, self._sums.totals.view(np.uint8)):
            each.fill(0)

    def follow(self, n_moved: int) -> None:
        table = self._assignment.table
        self._sums.n_parts = n_parts = table.parts_for(n_moved * (table.X.size // table.X.shape[0] + 8) // 4)
        run_parallel(_follow, self._sums, n_parts)

    def force(self, row: int, label: int) -> None:
        """Move a row to another cluster, until its next judgement."""
        _force(self._sums, row, label)

    def write_means(self, centres: NDArray[np.float64]) -> None:
        """Update the centres of the clusters that have changed, and aren't empty."""
        if self._try_means(centres):
            return
        job, n_rows = self._assignment.job, len(self._assignment.labels)
        job.moved_rows[:n_rows], job.old_labels[:] = np.arange(n_rows), job.n_centres
        job.n_moved[:] = np.clip(n_rows - np.arange(len(job.n_moved)) * job.rows.shard_size, 0, job.rows.shard_size)
        self.clear()
        self.follow(n_rows)
        self._try_means(centres)

    def _try_means(self, centres: NDArray[np.float64]) -> bool:
        sums = self._sums
        sums.means, sums.is_sound, sums.n_parts = centres, True, self._assignment.table.parts_for_centres(len(centres))
        run_parallel(_write_means, sums, sums.n_parts)
        return sums.is_sound


@helper
def _add_row(sums: _Sums, row: int, label: int, is_leaving: int) -> None:
    points, is_weighted, sign = sums.job.rows.points, len(sums.job.rows.weights) > 0, 1 - 2 * is_leaving
    high, low, total = sums.high[label * sums.pitch :], sums.low[label * sums.pitch :], sums.totals[label]
    (start, stop), weight, sizes = extent_of(points, row), sign * weight_of(sums.job.rows, row), floats(0.0)
    if is_weighted:
        total.weight, total.weight_error = add_exactly(total.weight, total.weight_error, weight)
    total.count, total.is_changed = total.count + sign * (weight != 0), True
    if len(points.row_starts):
        for entry in range(start, stop):
            column, value = points.columns[entry], value_at(points, entry)
            high[column], low[column] = _add_term(high[column], low[column], value, weight, is_weighted)
            sizes = maximum(sizes, floats(abs(value)))
    else:
        for column in range(0, stop - start, LANES):
            values = values_at(points, start + column, stop - start - column)
            both = _add_term(load(high, column), load(low, column), values, weight, is_weighted)
            store(high, column, both[0])
            store(low, column, both[1])
            sizes = maximum(sizes, absolute(values))
    if is_leaving:
        total.largest_gone = max(total.largest_gone, largest(sizes) * -weight)


@helper
def _add_term(high: Vector, low: Vector, values: Vector, weight: float, is_weighted: bool) -> tuple[Vector, Vector]:
    return add_exactly(high, low + product_error(values, weight) if is_weighted else low, values * weight)


@kernel
def _follow(sums: _Sums, part: int) -> None:
    job, rows = sums.job, sums.job.rows
    first, stop = part_bounds(job.n_centres, part, sums.n_parts)
    own, is_dense = sums.own[part * rows.shard_size :], len(rows.points.row_starts) == 0
    for shard in range(rows.n_shards):
        moved, old_labels = job.moved_rows[shard * rows.shard_size :], job.old_labels[shard * rows.shard_size :]
        for is_leaving in range(2):
            n_own = 0
            for i in range(job.n_moved[shard]):
                label, own[n_own] = old_labels[i] if is_leaving else job.labels[moved[i]], i
                n_own += (first <= label) & (label < stop)
            for i in range(n_own):
                if is_dense and rows.points.n_columns > LANES:
                    prefetch_row(rows.points, moved[own[min(i + _AHEAD, n_own - 1)]])
                row = moved[own[i]]
                _add_row(sums, row, old_labels[own[i]] if is_leaving else job.labels[row], is_leaving)


@kernel
def _force(sums: _Sums, row: int, label: int) -> None:
    for is_leaving in range(2):
        _add_row(sums, row, sums.job.labels[row] if is_leaving else label, is_leaving)
    sums.job.labels[row] = label
    if len(sums.job.expiries):
        sums.job.expiries[row] = 0.0


@kernel
def _write_means(sums: _Sums, part: int) -> None:
    width = sums.job.centres.n_columns
    for label in range(*part_bounds(sums.job.n_centres, part, sums.n_parts)):
        high, low, total = sums.high[label * sums.pitch :], sums.low[label * sums.pitch :], sums.totals[label]
        if total.count and total.is_changed:
            weight, error = add_exactly(total.weight, 0.0, total.weight_error)
            weight = weight if len(sums.job.rows.weights) else 1.0 * total.count
            sizes = floats(0.0)
            total.is_changed = False
            for column in range(0, width, LANES):
                upper, lower = load(high, column), load(low, column)
                means = (upper + lower) * (1 / weight)
                means += ((((upper - means * weight) + lower) - product_error(means, weight)) - means * error) * (
                    1 / weight
                )
                sizes = maximum(sizes, absolute(means))
                store_some(sums.means, label * width + column, means, width - column)
            if not largest(sizes) * weight >= total.largest_gone * _MOST_CANCELLED:
                sums.is_sound = False
