"""Each column's sum, variance and least value, per class: the diagonal of the moments, at the speed of memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Floats
from fastml._core.rows import fused, round_up
from fastml._core.simd import LANES, floats, load, minimum, smallest, store
from fastml._engines.linear.blocks import Block, entries_of, fetch, fetch_sparse_row, or_else, sparse_value
from fastml._engines.linear.sweeping import LOSS, Sweep, add_shards, new_sweep, run_sweep
from fastml._engines.linear.table import Table, Weights, check_finite


class Tally(NamedTuple):
    """A row per class."""

    weights: Floats
    sums: Floats
    squares: Floats
    has_negatives: bool

    @property
    def means(self) -> Floats:
        return self.sums / np.where(self.weights > 0, self.weights, 1)[:, None]

    @property
    def centred_squares(self) -> Floats:
        return np.maximum(self.squares - self.sums * self.means, 0)


def tally(
    table: Table,
    weights: Weights,
    labels: NDArray[Any] | None = None,
    n_classes: int = 1,
    origins: Floats | None = None,
    *,
    needs_squares: bool = True,
) -> Tally:
    """`origins` are subtracted from each class's dense rows. Sparse squares are right only in a canonical table."""
    width, n_planes = round_up(table.n_columns), 2 if needs_squares or table.is_dense else 1
    sweep = new_sweep(table, 1, n_planes * n_classes * width + round_up(n_classes))
    sweep.add_rows, sweep.n_scores = _tally_rows if table.is_dense else _tally_entries, n_classes
    if labels is not None:
        sweep.labels = np.ascontiguousarray(labels, np.int64)
    if weights is not None:
        sweep.weights = np.ascontiguousarray(weights)
    if table.is_dense:
        sweep.coef = np.zeros((n_classes, width))
        sweep.coef[:, : table.n_columns] = 0.0 if origins is None else origins
    has_negatives, sums = run_sweep(sweep)[LOSS] < 0, add_shards(sweep.sums)
    planes = sums[round_up(n_classes) :].reshape(n_planes, n_classes, width)[..., : table.n_columns]
    check_finite(planes[-1 if needs_squares else 0])
    return Tally(sums[:n_classes], planes[0], planes[-1], bool(has_negatives))


@kernel
def _tally_rows(sweep: Sweep, block: Block, first: int, count: int) -> None:
    width, lowest = round_up(sweep.source.n_columns), floats(0.0)
    for i in range(count):
        fetch(sweep.source, first + count, count, i, count)
        label, weight = sweep.labels[first + i] if len(sweep.labels) else 0, or_else(sweep.weights, first + i, 1.0)
        row, origin = block.values[i * block.row_pitch :], sweep.coef[label * width :]
        sums = block.sums[round_up(sweep.n_scores) + label * width :]
        squares = sums[sweep.n_scores * width :]
        block.sums[label] += weight
        for column in range(0, width, LANES):
            values = load(row, column) - load(origin, column)
            store(sums, column, fused(values, weight, load(sums, column)))
            store(squares, column, fused(values * weight, values, load(squares, column)))
            lowest = minimum(lowest, values)
    block.totals[LOSS] += smallest(lowest)


@kernel
def _tally_entries(sweep: Sweep, block: Block, first: int, count: int) -> None:
    width, lowest = round_up(sweep.source.n_columns), 0.0
    plane, has_squares = sweep.n_scores * width, len(block.sums) > round_up(sweep.n_scores) + sweep.n_scores * width
    for row in range(first, first + count):
        fetch_sparse_row(sweep.source, row)
        label, weight = sweep.labels[row] if len(sweep.labels) else 0, or_else(sweep.weights, row, 1.0)
        (start, stop), sums = entries_of(sweep.source, row), block.sums[round_up(sweep.n_scores) + label * width :]
        block.sums[label] += weight
        for entry in range(start, stop):
            value, column = sparse_value(sweep.source, entry), sweep.source.columns[entry]
            sums[column] += value * weight
            if has_squares:
                sums[plane + column] += value * weight * value
            if value < 0:
                lowest = value
    block.totals[LOSS] += lowest
