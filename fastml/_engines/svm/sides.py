"""Rows made ready for products with each other.

The *left* side of a product is rows, one after the other. The *right* side is cut into *chunks*: of panels if it is
dense, and of lists by column if it is sparse. A pair's product is the same from either side and in any chunk.
"""

from typing import Any, NamedTuple

import numpy as np

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Struct
from fastml._core.precision import Values, span_of
from fastml._core.rows import fused, load_floats, narrow, round_up, widen
from fastml._core.simd import LANES, Vector, floats, store, sum_of
from fastml._core.tile import BEST_HEIGHT, register_tile, widths_for
from fastml._engines.distances.points import Points, extent_of, value_at, values_at


class Frame(Struct):
    """Products are of `(row - origin) * scale`."""

    origin: Float64s  # For dense rows.
    scale: float
    numbers: Int32s  # For sparse rows: each column's number among those that the right side has, from 1; or 0.
    n_numbers: int


class Side(Struct):
    points: Points
    rows: Int32s
    size: int
    halves: Values  # Minus half of each row's product with itself.
    values: Values
    chunk: int  # For a right side, as are the rest.
    bases: Int64s  # Sparse only: where each chunk's values start,
    list_starts: Int32s  # where each column's list starts from there,
    places: Int32s  # and each value's row in its chunk.


class Format(NamedTuple):
    """The kernels for one kind of table and one precision."""

    prepare: Kernel  # `(frame, left side, start, stop)`
    arrange: Kernel  # `(frame, right side, chunk)`
    multiply: (
        Kernel  # `(frame, left side, first row, starts, right side, chunk, out)`: row i goes to `out[starts[i]:]`.
    )


@helper
def extent_of_chunk(side: Side, chunk: int) -> tuple[int, int]:
    """Return its first row and their number."""
    return chunk * side.chunk, min(side.chunk, side.size - chunk * side.chunk)


def _dense_format(is_single: bool) -> Format:
    span, panel, rounded = span_of[is_single], widths_for(is_single)[1], narrow if is_single else widen

    @helper
    def framed(frame: Frame, side: Side, i: int, column: int) -> Vector:
        width = side.points.n_columns
        values = values_at(side.points, side.rows[i] * width + column, width - column)
        return rounded((values - load_floats(frame.origin, column, width - column)) * frame.scale)

    @helper
    def set_half(frame: Frame, side: Side, i: int) -> None:
        squares = floats(0.0)
        for column in range(0, side.points.n_columns, LANES):
            values = widen(framed(frame, side, i, column))
            squares = fused(values, values, squares)
        span(side.halves)[i] = sum_of(squares) * -0.5

    def prepare_rows(frame: Frame, side: Side, start: int, stop: int) -> None:
        for i in range(start, stop):
            set_half(frame, side, i)
            for column in range(0, side.points.n_columns, LANES):
                store(span(side.values), i * round_up(side.points.n_columns) + column, framed(frame, side, i, column))

    def arrange_panels(frame: Frame, side: Side, chunk: int) -> None:
        (first, count), width = extent_of_chunk(side, chunk), side.points.n_columns
        for i in range(first, first + count):
            set_half(frame, side, i)
            lanes, start = span(side.values)[(i & -panel) * width + (i & panel - 1) :], side.rows[i] * width
            for column in range(width):
                lanes[column * panel] = (value_at(side.points, start + column) - frame.origin[column]) * frame.scale

    @helper
    def keep(out: tuple[Any, Int64s], row: int, sums: Vector) -> None:
        if row < len(out[1]):
            store(out[0], out[1][row], sums)

    tile = register_tile(panel, fused, keep, BEST_HEIGHT)

    def multiply_panels(_: Frame, left: Side, row: int, starts: Int64s, right: Side, chunk: int, out: Values) -> None:
        (first, count), width = extent_of_chunk(right, chunk), left.points.n_columns
        for i in range(0, len(starts), BEST_HEIGHT):
            rows = span(left.values)[(row + i) * round_up(width) :], 1, round_up(width)
            for j in range(0, count, panel):
                tile((span(out)[j:], starts[i:]), rows, (span(right.values)[(first + j) * width :], panel), width)

    return Format(*(Kernel(each, variant=str(is_single)) for each in (prepare_rows, arrange_panels, multiply_panels)))


def _sparse_format(is_single: bool) -> Format:
    span, rounded = span_of[is_single], np.float32 if is_single else np.float64

    @helper
    def framed(frame: Frame, points: Points, entry: int) -> Any:
        return rounded(value_at(points, entry) * frame.scale)

    @helper
    def set_halves(frame: Frame, side: Side, first: int, end: int) -> None:
        for i in range(first, end):
            (start, stop), squares = extent_of(side.points, side.rows[i]), 0.0
            for entry in range(start, stop):
                squares += np.float64(framed(frame, side.points, entry)) ** 2
            span(side.halves)[i] = squares * -0.5

    def prepare_entries(frame: Frame, side: Side, start: int, stop: int) -> None:
        set_halves(frame, side, start, stop)

    def arrange_lists(frame: Frame, side: Side, chunk: int) -> None:
        (first, count), points, base = extent_of_chunk(side, chunk), side.points, side.bases[chunk]
        ends = side.list_starts[chunk * (frame.n_numbers + 1) : (chunk + 1) * (frame.n_numbers + 1)]
        set_halves(frame, side, first, first + count)
        for number in range(len(ends)):
            ends[number] = 0
        for i in range(first, first + count):
            for entry in range(points.row_starts[side.rows[i]], points.row_starts[side.rows[i] + 1]):
                ends[frame.numbers[points.columns[entry]]] += 1
        for number in range(1, len(ends)):
            ends[number] += ends[number - 1]
        for i in range(first + count - 1, first - 1, -1):  # Each list fills from its end, which leaves its start.
            for entry in range(points.row_starts[side.rows[i]], points.row_starts[side.rows[i] + 1]):
                number = frame.numbers[points.columns[entry]]
                ends[number] -= 1
                side.places[base + ends[number]] = i - first
                span(side.values)[base + ends[number]] = framed(frame, points, entry)

    def multiply_lists(
        frame: Frame, left: Side, row: int, starts: Int64s, right: Side, chunk: int, out: Values
    ) -> None:
        points, lists = left.points, right.list_starts[chunk * (frame.n_numbers + 1) :]
        places, values = right.places[right.bases[chunk] :], span(right.values)[right.bases[chunk] :]
        for i in range(len(starts)):
            sums = span(out)[starts[i] :]
            for j in range(round_up(extent_of_chunk(right, chunk)[1])):
                sums[j] = 0.0
            for entry in range(points.row_starts[left.rows[row + i]], points.row_starts[left.rows[row + i] + 1]):
                number, value = frame.numbers[points.columns[entry]], framed(frame, points, entry)
                for at in range(lists[number], lists[number + 1]):
                    sums[places[at]] += value * values[at]

    return Format(*(Kernel(each, variant=str(is_single)) for each in (prepare_entries, arrange_lists, multiply_lists)))


@kernel
def _prepare_nothing(_frame: Frame, _side: Side, _start: int, _stop: int) -> None:
    pass


@kernel
def _arrange_nothing(_frame: Frame, _side: Side, _chunk: int) -> None:
    pass


@kernel
def _look_up(_: Frame, left: Side, row: int, starts: Int64s, right: Side, chunk: int, out: Values) -> None:
    first, count = extent_of_chunk(right, chunk)
    for i in range(len(starts)):
        start = left.rows[row + i] * left.points.n_columns
        for j in range(count):
            out.doubles[starts[i] + j] = value_at(left.points, start + right.rows[first + j])


DENSE = {is_single: _dense_format(is_single) for is_single in (False, True)}
SPARSE = {is_single: _sparse_format(is_single) for is_single in (False, True)}
GIVEN = Format(_prepare_nothing, _arrange_nothing, _look_up)  # The left side's rows hold the products.
