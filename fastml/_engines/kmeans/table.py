"""The rows to cluster, in fixed shards, and coded in one frame (see `distances.codes`)."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float32s, Float64s, Int32s, Records, Routine, Struct, invoke
from fastml._core.rows import round_up
from fastml._core.simd import LANES, floats, lane_numbers, load, padded, store, sum_of
from fastml._core.threads import count_parts, part_bounds, run_parallel
from fastml._engines.distances.codes import (
    FLOAT_LIMIT,
    FLOATS,
    MAX_COLUMNS,
    SHORTS,
    WIDTH,
    Format,
    Frame,
    Workshop,
    code_lanes,
    new_format,
    new_workshops,
)
from fastml._engines.distances.metrics import EUCLIDEAN, ROUNDING, SQUARED, UNDERFLOW, Metric, new_metric
from fastml._engines.distances.points import Matrix, Points, as_points, values_at

_SHARDS, _SHARD_ROWS = 8, (128, 4096)  # So many shards, if their size is then in this range.
_LENGTHS = {SHORTS: 32000.0, FLOATS: 2.0**40}  # Of the longest code.
_LIMITS = {SHORTS: 32767.0, FLOATS: FLOAT_LIMIT}
_CELLS_WORTH_A_THREAD = 1 << 15
_SAMPLE = 31
_SPACING = 32  # Keeps the parts off each other's cache lines.


class Rows(Struct):
    points: Points
    metric: Metric  # Squared distances.
    weights: Float64s  # Empty if all are 1.
    shard_size: int
    n_shards: int
    n_parts: int
    form: Format  # The rest is for dense rows.
    frame: Frame
    code_lanes: Routine
    panels: Int32s
    errors: Float32s  # Per row, rounded up.
    workshops: Records[Workshop]  # Per part, as is the next.
    numbers: Int32s
    sums: Float64s  # Per shard, about the frame's centre: of the rows,
    squares: Float64s  # of their squared lengths,
    longest: Float64s  # and the largest of those.


class Table:
    """`load` replaces the rows by as many others or fewer. No row, and no centre once `cover`ed, is clipped."""

    def __init__(self, X: Matrix, weights: NDArray[np.float64] | None, n_threads: int) -> None:
        (self.capacity, n_columns), self.is_dense = X.shape, isinstance(X, np.ndarray)
        size = min(max(self.capacity // _SHARDS + 63 & -64, _SHARD_ROWS[0]), _SHARD_ROWS[1])
        self.n_threads, self.max_shards = n_threads, math.ceil(self.capacity / size)
        self.rows = rows = Rows(shard_size=size, metric=new_metric(SQUARED, n_columns, is_dense=self.is_dense))
        self.weights, self.radius = weights, 0.0
        if weights is not None:
            rows.weights = weights
        if self.is_dense:
            rows.frame = Frame(centre=padded(round_up(n_columns), np.float64))
            sample = X[:: math.ceil(len(X) / _SAMPLE)]
            rows.frame.centre[:n_columns] = np.sort(sample, axis=0)[len(sample) // 2]
            check_size(np.abs(rows.frame.centre).max())
            rows.sums = np.empty((self.max_shards, round_up(n_columns)))
            rows.squares, rows.longest = np.empty((2, self.max_shards))
            rows.numbers, rows.errors = padded(n_threads * _SPACING, "i4"), padded(self.capacity + WIDTH, "f4")
            self._use_precision(SHORTS if n_columns <= MAX_COLUMNS[SHORTS] else FLOATS, n_columns)
        self.load(X)

    def load(self, X: Matrix) -> None:
        rows, self.X = self.rows, X
        rows.points, rows.n_shards = as_points(X), math.ceil(X.shape[0] / rows.shard_size)
        rows.n_parts = self.parts_for(X.size)
        if self.is_dense:
            run_parallel(_survey, rows, rows.n_parts)
            self.cover(rows.longest[: rows.n_shards].max())
        else:
            check_size(float(max(X.data.max(initial=0), -X.data.min(initial=0))) * math.sqrt(X.shape[1]))

    def parts_for(self, n_cells: int) -> int:
        return count_parts(self.n_threads, self.rows.n_shards, n_cells // _CELLS_WORTH_A_THREAD)

    def parts_for_centres(self, n_centres: int, least: int = 1) -> int:
        """A part gets at least `least` of them."""
        return count_parts(self.n_threads, n_centres // least, n_centres * self.X.shape[1] // _CELLS_WORTH_A_THREAD)

    def cover(self, squared_radius: float) -> None:
        """Code dense rows, in a frame that reaches at least this far from its centre."""
        self.radius = max(self.radius, check_size(math.sqrt(squared_radius)) * ROUNDING + UNDERFLOW)
        self.rows.frame.scale = _LENGTHS[self.rows.form.precision] / self.radius
        run_parallel(_encode, self.rows, self.rows.n_parts)

    def refine(self) -> bool:
        """Go over to float32 codes, as when outliers have made whole numbers too coarse; return whether it did."""
        is_coarse = self.is_dense and self.rows.form.precision != FLOATS
        if is_coarse:
            self._use_precision(FLOATS, self.X.shape[1])
            self.cover(0.0)
        return is_coarse

    def _use_precision(self, precision: int, n_columns: int) -> None:
        rows = self.rows
        rows.form, rows.code_lanes = new_format(precision, EUCLIDEAN, n_columns, _LIMITS[precision]), code_lanes
        rows.panels = padded((self.capacity + WIDTH - 1 & -WIDTH) * (rows.form.n_words + 1), np.int32)
        rows.workshops = new_workshops(rows.form, self.n_threads)

    def mean(self) -> NDArray[np.float64]:
        """Return the mean row, without weights."""
        X, rows = self.X, self.rows
        if not self.is_dense:
            return np.bincount(X.indices, X.data, X.shape[1]) / X.shape[0]
        return rows.frame.centre[: X.shape[1]] + rows.sums[: rows.n_shards, : X.shape[1]].sum(axis=0) / X.shape[0]

    def mean_variance(self) -> float:
        """Return the mean of the columns' variances, without weights."""
        X, rows, n_rows = self.X, self.rows, self.X.shape[0]
        if self.is_dense:
            mean = rows.sums[: rows.n_shards].sum(axis=0) / n_rows
            return max((rows.squares[: rows.n_shards] / n_rows).sum() - np.square(mean).sum(), 0) / X.shape[1]
        means = self.mean()
        n_zeros = n_rows - np.bincount(X.indices, minlength=X.shape[1])
        gaps = X.data - means[X.indices]
        errors = (np.bincount(X.indices, gaps, X.shape[1]) - n_zeros * means) / n_rows  # Of the means.
        return (
            max((np.square(gaps).sum() + (n_zeros * means**2).sum()) / n_rows - np.square(errors).sum(), 0) / X.shape[1]
        )


def check_size(radius: Any) -> Any:
    if not radius < 1e140:
        raise ValueError("X or the centres have values too large for their squared distances to be added up.")
    return radius


@helper
def shard_of(rows: Rows, shard: int) -> tuple[int, int]:
    return shard * rows.shard_size, min((shard + 1) * rows.shard_size, rows.points.n_rows)


@helper
def panel_of(rows: Rows, first_row: int) -> Int32s:
    return rows.panels[first_row * (rows.form.n_words + 1) :]


@helper
def weight_of(rows: Rows, row: int) -> float:
    return rows.weights[row] if len(rows.weights) else 1.0


@kernel
def _survey(rows: Rows, part: int) -> None:
    points, width = rows.points, rows.points.n_columns
    for shard in range(*part_bounds(rows.n_shards, part, rows.n_parts)):
        (start, stop), sums, total, longest = shard_of(rows, shard), rows.sums[shard * round_up(width) :], 0.0, 0.0
        for column in range(0, width, LANES):
            store(sums, column, floats(0.0))
        for row in range(start, stop):
            squares = floats(0.0)
            for column in range(0, width, LANES):
                gaps = values_at(points, row * width + column, width - column) - load(rows.frame.centre, column)
                store(sums, column, load(sums, column) + gaps)
                squares += gaps * gaps
            total, longest = total + sum_of(squares), max(longest, sum_of(squares))
        rows.squares[shard], rows.longest[shard] = total, longest if total == total else math.inf


@kernel
def _encode(rows: Rows, part: int) -> None:
    workshop, numbers = rows.workshops[part], rows.numbers[part * _SPACING :]
    for shard in range(*part_bounds(rows.n_shards, part, rows.n_parts)):
        start, stop = shard_of(rows, shard)
        for first in range(start, stop, LANES):
            store(numbers, 0, lane_numbers() + first)
            invoke(
                rows.code_lanes,
                workshop,
                rows.frame,
                rows.points,
                numbers[: min(LANES, stop - first)],
                rows.panels,
                first,
            )
            for i in range(min(LANES, stop - first)):
                rows.errors[first + i] = workshop.notes[i].error * (1 + 2.0**-22)
