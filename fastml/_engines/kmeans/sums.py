"""The clusters' sums, kept up to date by the rows that change cluster.

Each sum is two floats, so a row that leaves takes out what it brought, however large it was. A cluster
belongs to one thread, which takes its rows in order.
"""

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Struct
from fastml._core.rows import add_exactly, round_up
from fastml._core.simd import LANES, load, padded, store
from fastml._core.threads import run_parallel
from fastml._engines.distances.points import extent_of, prefetch_row, value_at, values_at
from fastml._engines.kmeans.assigning import Assignment
from fastml._engines.kmeans.state import Labelling
from fastml._engines.kmeans.table import weight_of

_AHEAD = 6
_SIDE = LANES  # Per cluster: its weight in two parts, its rows of positive weight, and whether it has changed.


class _Sums(Struct):
    job: Labelling
    pitch: int
    high: Float64s
    low: Float64s
    sides: Float64s
    n_parts: int
    own: Int32s  # Work space per part: the moves of a shard that concern it.


class Sums:
    """Call `follow` after each update of the assignment."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, (n_centres, n_columns) = assignment, assignment.centres.shape
        self._sums = sums = _Sums(job=assignment.job, pitch=round_up(n_columns))
        sums.high, sums.low = (padded(n_centres * sums.pitch, np.float64) for _ in range(2))
        sums.sides = padded(n_centres * _SIDE, np.float64)
        sums.own = np.empty(assignment.table.n_threads * assignment.table.rows.shard_size, np.int32)
        self._sides = sums.sides[: n_centres * _SIDE].reshape(-1, _SIDE)

    @property
    def weights(self) -> NDArray[np.float64]:
        return self._sides[:, 2] if self._assignment.table.weights is None else self._sides[:, 0] + self._sides[:, 1]

    def empty_clusters(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._sides[:, 2] == 0)

    def clear(self) -> None:
        for each in (self._sums.high, self._sums.low, self._sums.sides):
            each.fill(0)

    def follow(self, n_moved: int) -> None:
        table = self._assignment.table
        self._sums.n_parts = table.parts_for(n_moved * (table.X.size // table.X.shape[0] + 8) // 4)
        run_parallel(_follow, self._sums, self._sums.n_parts)

    def force(self, row: int, label: int) -> None:
        """Move a row to another cluster, until its next judgement."""
        _force(self._sums, row, label)

    def write_means(self, centres: NDArray[np.float64]) -> None:
        """Update the centres of the clusters that have changed, and aren't empty."""
        _write_means(self._sums, centres)


@helper
def _add_row(sums: _Sums, row: int, label: int, sign: float) -> None:
    points, weight = sums.job.rows.points, sign * weight_of(sums.job.rows, row)
    high, low, side = sums.high[label * sums.pitch :], sums.low[label * sums.pitch :], sums.sides[label * _SIDE :]
    if len(sums.job.rows.weights):
        side[0], side[1] = add_exactly(side[0], side[1], weight)
    side[2], side[3] = side[2] + sign * (weight != 0), 1.0
    start, stop = extent_of(points, row)
    if len(points.row_starts):
        for entry in range(start, stop):
            column = points.columns[entry]
            high[column], low[column] = add_exactly(high[column], low[column], value_at(points, entry) * weight)
    else:
        for column in range(0, stop - start, LANES):
            more = values_at(points, start + column, stop - start - column) * weight
            total, error = add_exactly(load(high, column), load(low, column), more)
            store(high, column, total)
            store(low, column, error)


@kernel
def _follow(sums: _Sums, part: int) -> None:
    job, rows = sums.job, sums.job.rows
    first, stop = job.n_centres * part // sums.n_parts, job.n_centres * (part + 1) // sums.n_parts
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
                _add_row(sums, row, old_labels[own[i]] if is_leaving else job.labels[row], -1.0 if is_leaving else 1.0)


@kernel
def _force(sums: _Sums, row: int, label: int) -> None:
    for is_leaving in range(2):
        _add_row(sums, row, sums.job.labels[row] if is_leaving else label, -1.0 if is_leaving else 1.0)
    sums.job.labels[row] = label
    if len(sums.job.expiries):
        sums.job.expiries[row] = 0.0


@kernel
def _write_means(sums: _Sums, centres: Float64s) -> None:
    width = sums.job.centres.n_columns
    for label in range(sums.job.n_centres):
        high, low, side = sums.high[label * sums.pitch :], sums.low[label * sums.pitch :], sums.sides[label * _SIDE :]
        if side[2] and side[3]:
            weight, side[3] = side[0] + side[1] if len(sums.job.rows.weights) else side[2], 0.0
            for column in range(0, width & -LANES, LANES):
                store(centres, label * width + column, (load(high, column) + load(low, column)) / weight)
            for column in range(width & -LANES, width):
                centres[label * width + column] = (high[column] + low[column]) / weight
