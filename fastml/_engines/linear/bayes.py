"""Naive Bayes's passes that are no matrix product: Gaussian distances, and counting and looking up categories."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Floats
from fastml._core.rows import fused, round_up
from fastml._core.simd import LANES, floats, load, maximum, minimum, smallest, store, sum_of
from fastml._engines.linear.blocks import Block, fetch, or_else
from fastml._engines.linear.products import write_scores
from fastml._engines.linear.sweeping import LOSS, N_NEGATIVE, Sweep, add_shards, new_sweep, run_sweep
from fastml._engines.linear.table import Table, Weights, check_finite
from fastml._engines.linear.tallying import tally

_MOST_CANCELLED = 1e-4
_FEW_TERMS = 1 << 14  # NumPy is then done before a pass is set up.


def class_moments(
    table: Table, weights: Weights, labels: NDArray[Any], n_classes: int
) -> tuple[Floats, Floats, Floats]:
    """Return each class's weight, means, and centred sums of squares."""
    members = np.zeros(n_classes, np.int64)
    for step in (max(len(labels) // (64 * n_classes), 1), 1):  # A row of each class is a good enough origin.
        rows = np.arange(0, len(labels), step)
        rows = rows if weights is None else rows[weights[rows] > 0]
        members[labels[rows]] = rows
        if (labels[members] == np.arange(n_classes)).all():
            break
    origins = table.with_rows(members).copy()
    counts = tally(table, weights, labels, n_classes, origins)
    if (counts.centred_squares < _MOST_CANCELLED * counts.squares).any():
        origins = origins + counts.means
        counts = tally(table, weights, labels, n_classes, origins)
    return counts.weights, (origins + counts.means) * (counts.weights > 0)[:, None], counts.centred_squares


def gaussian_scores(table: Table, means: Floats, factors: Floats, intercepts: Floats) -> Floats:
    """Return `intercepts + Σ factors * (row - means)²`, for each class."""
    if table.n_rows == 1 or table.n_rows * means.size <= _FEW_TERMS:
        with np.errstate(all="ignore"):
            gaps = table.copy()[:, None] - means
            scores = np.einsum("rkc,rkc,kc->rk", gaps, gaps, factors) + intercepts
        check_finite(scores)
        return scores
    sweep, width = new_sweep(table, len(means)), table.n_columns
    sweep.coef = coef = np.zeros((len(means), 2, round_up(width)))
    coef[:, 0, :width] = means
    coef[:, 1, :width] = factors
    sweep.intercepts[: len(means)] = intercepts
    sweep.score = _gaussian
    return write_scores(sweep, np.float64)


@kernel
def _gaussian(sweep: Sweep, block: Block, first: int, count: int) -> None:
    width = round_up(sweep.source.n_columns)
    for i in range(0, count, 2):
        fetch(sweep.source, first + count, count, i >> 1, count + 1 >> 1)
        row, other = block.values[i * block.row_pitch :], block.values[min(i + 1, count - 1) * block.row_pitch :]
        for label in range(sweep.n_scores):
            coef, sums, others = sweep.coef[2 * label * width :], floats(0.0), floats(0.0)
            for column in range(0, width, LANES):
                means, factors = load(coef, column), load(coef, width + column)
                gaps, other_gaps = load(row, column) - means, load(other, column) - means
                sums, others = fused(gaps * factors, gaps, sums), fused(other_gaps * factors, other_gaps, others)
            block.scores[i * sweep.pitch + label] = sweep.intercepts[label] + sum_of(sums)
            block.scores[(i + 1) * sweep.pitch + label] = sweep.intercepts[label] + sum_of(others)


class NegativeValuesError(ValueError):
    """A pass over counts or codes met a negative one."""


def highest_codes(table: Table) -> Floats:
    """Return each column's, which may not be whole."""
    sweep = new_sweep(table, 1, round_up(table.n_columns))
    sweep.add_rows = _find_highest
    _check_codes(run_sweep(sweep))
    return sweep.sums.max(axis=0)[: table.n_columns]


def _check_codes(totals: Floats) -> None:
    check_finite(totals[LOSS])
    if totals[N_NEGATIVE]:
        raise NegativeValuesError


@helper
def _note_bad_codes(sweep: Sweep, block: Block, count: int) -> None:
    """Codes are cut to whole numbers, so those above -1 are fine."""
    zeros = lowest = floats(0.0)
    for i in range(count):
        for column in range(0, sweep.source.n_columns, LANES):
            values = load(block.values, i * block.row_pitch + column)
            zeros, lowest = zeros + values * 0.0, minimum(lowest, values)
    block.totals[LOSS] += sum_of(zeros)
    block.totals[N_NEGATIVE] += smallest(lowest) <= -1


@kernel
def _find_highest(sweep: Sweep, block: Block, first: int, count: int) -> None:
    fetch(sweep.source, first + count, count, 0, 1)
    _note_bad_codes(sweep, block, count)
    for column in range(0, sweep.source.n_columns, LANES):
        highest = load(block.sums, column)
        for i in range(count):
            highest = maximum(load(block.values, i * block.row_pitch + column), highest)
        store(block.sums, column, highest)


def count_categories(
    table: Table, weights: Weights, labels: NDArray[Any], n_classes: int, sizes: NDArray[np.int64]
) -> list[Floats]:
    """Return each column's weights by class and code. All codes must be below the columns' `sizes`."""
    starts = np.append(0, sizes.cumsum())
    sweep = new_sweep(table, 1, round_up(n_classes * int(starts[-1])))
    sweep.add_rows, sweep.labels, sweep.places = _count, np.ascontiguousarray(labels, np.int64), starts
    if weights is not None:
        sweep.weights = np.ascontiguousarray(weights)
    run_sweep(sweep)
    return np.split(add_shards(sweep.sums)[: n_classes * starts[-1]].reshape(n_classes, -1), starts[1:-1], axis=1)


@helper
def _place_of(sweep: Sweep, column: int, value: float) -> int:
    """Return a code's place among all columns'. Codes out of range get the column's last."""
    start, last = sweep.places[column], sweep.places[column + 1] - 1
    return min(start + int(value), last) if 0 < value < 1e15 else start if value < 1 else last


@kernel
def _count(sweep: Sweep, block: Block, first: int, count: int) -> None:
    fetch(sweep.source, first + count, count, 0, 1)
    for i in range(count):
        row, weight = block.values[i * block.row_pitch :], or_else(sweep.weights, first + i, 1.0)
        sums = block.sums[sweep.labels[first + i] * sweep.places[sweep.source.n_columns] :]
        for column in range(sweep.source.n_columns):
            sums[_place_of(sweep, column, row[column])] += weight


def arrange_lookups(tables: list[Floats]) -> tuple[Floats, NDArray[np.int64]]:
    """Lay out each column's scores by class and code. A line of zeros follows each column's, for unseen codes."""
    n_scores, starts = len(tables[0]), np.append(0, np.cumsum([each.shape[1] + 1 for each in tables]))
    lines = np.zeros((starts[-1] + LANES, n_scores))
    for start, each in zip(starts.tolist(), tables, strict=False):
        lines[start : start + each.shape[1]] = each.T
    return lines, starts


def looked_up_scores(table: Table, lines: Floats, starts: NDArray[np.int64], intercepts: Floats) -> Floats:
    """Return the sums of the lines that each row's codes name. The first of them have intercepts."""
    sweep = new_sweep(table, lines.shape[1])
    sweep.coef, sweep.places, sweep.score = lines, starts, _look_up
    sweep.intercepts[: len(intercepts)] = intercepts
    scores = write_scores(sweep, np.float64)
    _check_codes(add_shards(sweep.totals))
    return scores


@kernel
def _look_up(sweep: Sweep, block: Block, first: int, count: int) -> None:
    fetch(sweep.source, first + count, count, 0, 1)
    _note_bad_codes(sweep, block, count)
    for i in range(count):
        row = block.values[i * block.row_pitch :]
        for index in range(0, sweep.n_scores, LANES):
            even, odd = load(sweep.intercepts, index), floats(0.0)
            for column in range(sweep.source.n_columns):
                even, odd = odd, even + load(sweep.coef, _place_of(sweep, column, row[column]) * sweep.n_scores + index)
            store(block.scores, i * sweep.pitch + index, even + odd)
