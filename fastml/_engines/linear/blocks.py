"""Reading a few rows of any dense array into a *block* in the cache: as floats, shifted, and scaled by row.

Passes work on blocks alone, so they serve every type and layout without a copy of the table.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastml._core.jit import Kernel, helper
from fastml._core.memory import Bytes, Float32s, Float64s, Int32s, Int64s, Routine, Struct
from fastml._core.rows import fused, load_floats, narrow, widen
from fastml._core.simd import LANES, Vector, floats, gather, lane_numbers, load, store, sum_of, where, with_lane
from fastml._core.spans import prefetch

ONE_PANEL = 40  # As `panel_bits`: rows then lie whole, one after the other.
_LINE, LONGEST_FETCHED = 64, 1 << 14  # The hardware follows a longer row by itself.
_ROWS_AHEAD = 4


class Source(Struct):
    """Some rows and columns of an array, or some rows of a CSR array."""

    n_rows: int
    n_columns: int
    float32s: Float32s  # The values are in one of these five,
    float64s: Float64s
    int32s: Int32s
    int64s: Int64s
    uint8s: Bytes
    memory: Bytes  # and here too, to prefetch.
    item_size: int
    rows: Int64s  # Empty for all.
    row_step: int
    column_offsets: Int64s  # Empty if a row's values are adjacent.
    row_bytes: int  # What a row spans, or 0 if it is the columns that are compact.
    shift: Float64s  # Per column.
    row_shifts: Float64s  # Per row, or empty.
    is_binary: bool  # Whether a value reads as 1 if it is over the threshold, and otherwise as 0.
    threshold: float
    row_starts: Int64s  # For sparse rows, as is the next.
    columns: Int32s


class Block(Struct):
    """One thread's rows. They are cut into *panels* of 2 ** `panel_bits` columns."""

    read: Routine  # `(source, block, first_row, n_rows)`
    values: Float64s
    singles: Float32s  # In place of those, where float32 is enough.
    row_pitch: int
    panel_bits: int
    panel_pitch: int
    row_scales: Float64s  # Per row of the source, or empty.
    scores: Float64s  # The rest is for the pass's own use.
    sums: Float64s
    totals: Float64s


@helper
def row_of(source: Source, index: int) -> int:
    return source.rows[index] if len(source.rows) else index


@helper
def entries_of(source: Source, index: int) -> tuple[int, int]:
    """Return where a sparse row starts and stops."""
    return source.row_starts[row_of(source, index)], source.row_starts[row_of(source, index) + 1]


@helper
def entry_at(source: Source, entry: int) -> float:
    return np.float64(source.float32s[entry]) if len(source.float32s) else source.float64s[entry]


@helper
def sparse_dot(source: Source, index: int, coef: Float64s) -> float:
    """Return a sparse row times a dense one."""
    start, stop = entries_of(source, index)
    if len(source.float32s):
        return _gathered_dot(source, source.float32s[start:stop], source.columns[start:], coef)
    return _gathered_dot(source, source.float64s[start:stop], source.columns[start:], coef)


@helper
def _gathered_dot(source: Source, values: Any, columns: Int32s, coef: Float64s) -> float:
    sums, whole = floats(0.0), len(values) & -LANES
    for entry in range(0, whole, LANES):
        sums = fused(_as_read(source, widen(load(values, entry))), gather(coef, columns[entry:], 1), sums)
    if whole < len(values):  # One more vector costs less than a short loop's mispredicted end.
        factors, count = floats(0.0), len(values) - whole
        for lane in range(LANES):
            factors = with_lane(factors, lane, coef[columns[whole + min(lane, count - 1)]])
        factors = where(lane_numbers() < count, factors, 0.0)
        sums = fused(_as_read(source, load_floats(values, whole, count)), factors, sums)
    return sum_of(sums)


@helper
def _as_read(source: Source, values: Vector) -> Vector:
    """Apply any threshold. NaN stays. Takes scalars too."""
    zeros = values * 0.0 + 0.0
    return where(values > source.threshold, zeros + 1.0, zeros) if source.is_binary else values


@helper
def sparse_value(source: Source, entry: int) -> float:
    return _as_read(source, entry_at(source, entry))


@helper
def or_else(values: Float64s, index: int, default: float) -> float:
    """Read a span that is empty if all its values are the default."""
    return values[index] if len(values) else default


@helper
def place_of(block: Block, column: int) -> int:
    """Return where the first row has a column."""
    return (column >> block.panel_bits) * block.panel_pitch + (column & (1 << block.panel_bits) - 1)


@helper
def fetch(source: Source, first: int, count: int, share: int, n_shares: int) -> None:
    """Start loading a share of some dense rows. Between pieces of arithmetic, this keeps memory busy too."""
    count, step = min(count, source.n_rows - first), source.row_step * source.item_size
    if source.row_bytes > LONGEST_FETCHED:
        return
    if source.row_bytes:
        for index in range(first + count * share // n_shares, first + count * (share + 1) // n_shares):
            start = row_of(source, index) * step
            for offset in range(start, start + source.row_bytes + (_LINE - 1) * (len(source.rows) > 0), _LINE):
                prefetch(source.memory, offset)
    elif not len(source.rows):
        for column in range(source.n_columns * share // n_shares, source.n_columns * (share + 1) // n_shares):
            start = source.column_offsets[column] * source.item_size + first * step
            for offset in range(start, start + count * step, max(step, _LINE)):
                prefetch(source.memory, offset)


@helper
def fetch_sparse_row(source: Source, i: int) -> None:
    """Start loading a row that comes soon after the i-th, if rows are chosen. Of a larger burst, CPUs drop some."""
    if not len(source.rows):
        return
    prefetch(source.row_starts, source.rows[min(i + 3 * _ROWS_AHEAD, source.n_rows - 1)])
    start, stop = entries_of(source, min(i + _ROWS_AHEAD, source.n_rows - 1))
    for entry in range(start, min(stop + 15, start + 256), 16):
        prefetch(source.columns, entry)
        if len(source.float32s):
            prefetch(source.float32s, entry)
        else:
            prefetch(source.float64s, entry)
            prefetch(source.float64s, entry + 8)


def _reader(name: str, values_of: Callable[[Source], Any], is_single: bool = False) -> Kernel:
    def read(source: Source, block: Block, first: int, count: int) -> None:
        values, width, shift = values_of(source), source.n_columns, source.shift
        whole = width & -LANES
        for column in range(0, width if len(source.column_offsets) else 0, LANES):
            offsets, shifts, place = source.column_offsets[column:], load(shift, column), place_of(block, column)
            for i in range(count):
                some, row = floats(0.0), values[row_of(source, first + i) * source.row_step :]
                for lane in range(LANES):
                    some = with_lane(some, lane, np.float64(row[offsets[lane]]))
                some = some - shifts - or_else(source.row_shifts, first + i, 0.0)
                _put(block, place + i * block.row_pitch, some * or_else(block.row_scales, first + i, 1.0), is_single)
        for i in range(0 if len(source.column_offsets) else count):
            row, place = values[row_of(source, first + i) * source.row_step :], i * block.row_pitch
            row_shift, scale = or_else(source.row_shifts, first + i, 0.0), or_else(block.row_scales, first + i, 1.0)
            for column in range(0, whole, LANES):
                some = widen(load(row, column)) - load(shift, column) - row_shift
                _put(block, place + place_of(block, column), some * scale, is_single)
            if whole < width:
                some = load_floats(row, whole, width - whole) - load(shift, whole) - row_shift
                _put(block, place + place_of(block, whole), some * scale, is_single)
        for place in range(0, count * block.row_pitch if source.is_binary else 0, LANES):
            store(block.values, place, _as_read(source, load(block.values, place)))

    return Kernel(read, variant=f"{name}_{is_single}")


@helper
def _put(block: Block, place: int, values: Vector, is_single: bool) -> None:
    if is_single:
        store(block.singles, place, narrow(values))
    else:
        store(block.values, place, values)


def _float32s(source: Source) -> Any:
    return source.float32s


def _float64s(source: Source) -> Any:
    return source.float64s


def _int32s(source: Source) -> Any:
    return source.int32s


def _int64s(source: Source) -> Any:
    return source.int64s


def _uint8s(source: Source) -> Any:
    return source.uint8s


READERS = {
    (np.dtype(each.__name__[1:-1]), False): _reader(each.__name__, each)
    for each in map(helper, (_float32s, _float64s, _int32s, _int64s, _uint8s))
} | {(np.dtype(each.__name__[1:-1]), True): _reader(each.__name__, each, True) for each in (_float32s, _float64s)}
