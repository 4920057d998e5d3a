"""A quadratic function of coefficients, in the two forms that coordinate descent can walk.

It is `slopes · Δ + Δ H Δ / 2`, where Δ is the change from a start. H is given outright, or as columns with a curvature
per row. The *state* is what makes a slope cheap to find: HΔ, or each row's change of score. With several scores and
their softmax `shares` p, a row's part of H is diag(h) - h pᵀ, and the state ends with each row's mean change.
"""

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Floats, Int32s, Int64s, Struct
from fastml._core.rows import fused, round_up
from fastml._core.simd import LANES, Vector, floats, load, padded, store, sum_of
from fastml._engines.linear.table import Table
from fastml._engines.linear.transposing import by_columns


class Quadratic(Struct):
    n_columns: int  # Coordinates run by score, and then by column.
    n_scores: int
    max_rank: int  # Of H without a ridge. Zero if it may be full.
    pitch: int  # Of the dense lines in the next four and the state.
    gram: Float64s
    values: Float64s
    curvatures: Float64s  # Per score and row, as is the next. Empty for ones.
    shares: Float64s
    column_starts: Int64s  # For sparse columns, as is the next.
    rows: Int32s
    slopes: Float64s  # Per coordinate, as are the next three.
    diagonal: Float64s
    damping: Float64s  # Is added to H's diagonal.
    start: Float64s
    point: Float64s  # The coefficients in whole vectors, and then the state.
    state: Float64s


def _lines(matrix: Floats) -> Floats:
    pitch = round_up(matrix.shape[1])
    lines = padded(len(matrix) * pitch, np.float64)[:-LANES].reshape(-1, pitch)
    lines[:, : matrix.shape[1]] = matrix
    return lines


def _with_point(model: Quadratic, n_lines: int) -> Quadratic:
    size = model.n_scores * model.n_columns
    model.point = padded(round_up(size) + n_lines * model.pitch, np.float64)[:-LANES]
    model.state, (model.slopes, model.damping, model.start) = model.point[round_up(size) :], np.zeros((3, size))
    return model


def suits_gram(table: Table, n_coordinates: int) -> bool:
    """Whether forming H costs less than the visits that it makes cheap."""
    if table.is_dense:
        return n_coordinates <= max(min(2 * table.n_rows, 4096), 256)
    is_cheap_to_cut = n_coordinates >= table.n_columns or table.n_cells < 1 << 17
    return is_cheap_to_cut and n_coordinates <= 512 and min(n_coordinates, table.n_cells / table.n_rows) <= 256


def from_gram(gram: Floats, n_scores: int = 1) -> Quadratic:
    model = Quadratic(n_columns=len(gram) // n_scores, n_scores=n_scores, pitch=round_up(len(gram)), gram=_lines(gram))
    model.diagonal = np.maximum(gram.diagonal(), 0)
    return _with_point(model, 1)


def from_columns(
    table: Table, columns: NDArray[np.int64], has_ones: bool, curvatures: Floats | None, shares: Floats | None = None
) -> Quadratic:
    """Copy some columns. `curvatures` and `shares` have a column per score."""
    model = Quadratic(n_columns=len(columns) + has_ones, n_scores=1, pitch=round_up(table.n_rows))
    if table.is_dense:
        model.values = _lines(np.broadcast_to(1.0, (model.n_columns, table.n_rows)))
        model.values[: len(columns), : table.n_rows] = table.with_columns(columns).copy().T
    else:
        model.column_starts, model.rows, model.values = by_columns(table, columns, int(has_ones))
    if curvatures is not None:
        model.n_scores, model.curvatures = curvatures.shape[1], _lines(curvatures.T)
    if shares is not None:
        model.shares = _lines(shares.T)
    model.diagonal = np.empty(model.n_scores * model.n_columns)
    _fill_diagonal(model)
    return _with_point(model, model.n_scores + (shares is not None))


@helper
def _weighted(model: Quadratic, place: int, values: Vector) -> Vector:
    return values * load(model.curvatures, place) if len(model.curvatures) else values


@kernel
def _fill_diagonal(model: Quadratic) -> None:
    for coordinate in range(len(model.diagonal)):
        line = coordinate // model.n_columns * model.pitch
        column = coordinate % model.n_columns
        sums = floats(0.0)
        total = 0.0
        if len(model.column_starts):
            entry, stop = model.column_starts[column], model.column_starts[column + 1]
            while entry < stop:
                row, value = model.rows[entry], 0.0
                while entry < stop and model.rows[entry] == row:  # A row may have a column twice.
                    entry, value = entry + 1, value + model.values[entry]
                curvature = model.curvatures[line + row] if len(model.curvatures) else 1.0
                total += value * value * curvature * (1 - model.shares[line + row] if len(model.shares) else 1.0)
        for row in range(0, 0 if len(model.column_starts) else model.pitch, LANES):
            squares = load(model.values, column * model.pitch + row)
            squares = _weighted(model, line + row, squares * squares)
            sums += squares * (1.0 - load(model.shares, line + row)) if len(model.shares) else squares
        model.diagonal[coordinate] = total + sum_of(sums)


@helper
def _pulls(model: Quadratic, line: int, row: int) -> Vector:
    """Return how much some rows' slopes have changed."""
    changes = load(model.state, line + row)
    if len(model.shares):
        changes -= load(model.state, model.n_scores * model.pitch + row)
    return _weighted(model, line + row, changes)


@helper
def _line_and_column(model: Quadratic, coordinate: int) -> tuple[int, int]:
    score = coordinate // model.n_columns if model.n_scores > 1 and not len(model.gram) else 0
    return score * model.pitch, coordinate - score * model.n_columns


@helper
def slope_at(model: Quadratic, coordinate: int) -> float:
    damping = model.damping[coordinate] * (model.point[coordinate] - model.start[coordinate])
    return model.slopes[coordinate] + damping + read_state(model, coordinate)


@helper
def move(model: Quadratic, coordinate: int, to: float) -> None:
    add_to_state(model, coordinate, to - model.point[coordinate])
    model.point[coordinate] = to


@helper
def read_state(model: Quadratic, coordinate: int) -> float:
    """Return a coordinate of HΔ, without the damping."""
    if len(model.gram):
        return model.state[coordinate]
    (line, column), total = _line_and_column(model, coordinate), 0.0
    if not len(model.column_starts):
        values, even, odd = model.values[column * model.pitch :], floats(0.0), floats(0.0)
        for row in range(0, model.pitch, LANES):
            even, odd = odd, fused(load(values, row), _pulls(model, line, row), even)
        return sum_of(even + odd)
    changes, means, other = model.state[line:], model.state[model.n_scores * model.pitch :], 0.0
    for entry in range(model.column_starts[column], model.column_starts[column + 1]):
        row = model.rows[entry]
        pull = changes[row] - means[row] if len(model.shares) else changes[row]
        pull = pull * model.curvatures[line + row] if len(model.curvatures) else pull
        total, other = other, total + model.values[entry] * pull
    return total + other


@helper
def add_to_state(model: Quadratic, coordinate: int, step: float) -> None:
    line, column = _line_and_column(model, coordinate)
    changes, means = model.state[line:], model.state[len(model.shares) :]
    if len(model.column_starts):
        for entry in range(model.column_starts[column], model.column_starts[column + 1]):
            row = model.rows[entry]
            changes[row] += step * model.values[entry]
            if len(model.shares):
                means[row] += step * model.values[entry] * model.shares[line + row]
        return
    values = (model.gram if len(model.gram) else model.values)[column * model.pitch :]
    for row in range(0, model.pitch, LANES):
        store(changes, row, fused(load(values, row), step, load(changes, row)))
    for row in range(0, model.pitch if len(model.shares) else 0, LANES):
        store(means, row, fused(load(values, row) * step, load(model.shares, line + row), load(means, row)))


@helper
def terms_of(model: Quadratic) -> tuple[float, float]:
    """Return `slopes · Δ` and `Δ H Δ`."""
    linear, square, squares = 0.0, 0.0, floats(0.0)
    for coordinate in range(len(model.slopes)):
        change = model.point[coordinate] - model.start[coordinate]
        linear += model.slopes[coordinate] * change
        square += change * (model.damping[coordinate] * change + (model.state[coordinate] if len(model.gram) else 0.0))
    for line in range(0, 0 if len(model.gram) else model.n_scores * model.pitch, model.pitch):
        for row in range(0, model.pitch, LANES):
            squares += load(model.state, line + row) * _pulls(model, line, row)
    return linear, square + sum_of(squares)
