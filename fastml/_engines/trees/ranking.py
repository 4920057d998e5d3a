"""From values to keys: integers in the same order, whatever the values' unit or origin."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import bit_length, shift_right, wrapping_multiply
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s
from fastml._core.random import random_bits
from fastml._core.simd import float_to_bits, where

MAX_KEY = 2**30
_FEW_VALUES = 4096  # Up to here, hashing finds a column's distinct values faster than sorting.
_SIGN = -(2**63)
_NAN_ORDER = 0x7FF8 << 48


class Ranking(NamedTuple):
    """Columns as indices into their distinct values, which ascend with NaN last."""

    ranks: NDArray[np.int32]  # A row per column.
    distinct: NDArray[np.float64]  # Column `j`'s are `distinct[starts[j] : starts[j + 1]]`.
    starts: NDArray[np.int64]


def rank_values(values: NDArray[Any]) -> Ranking:
    """Rank one long column. Most have few distinct values, and then only those need sorting."""
    values = np.ascontiguousarray(values, np.float64)
    codes, firsts = number_distinct(values, _FEW_VALUES)
    if not len(firsts):
        return rank_columns(values[None])
    ranking = rank_columns(values[None, firsts])
    return ranking._replace(ranks=ranking.ranks.take(codes[None]))


def number_distinct(values: NDArray[np.float64], most: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Number contiguous values by their bits. Also return where each number first stands, or nothing if over `most`."""
    codes, firsts = np.empty(values.shape, np.int32), np.empty(most, np.int64)
    slots = np.full(4 << most.bit_length(), -1, np.int32)
    return codes, firsts[: _number_distinct(values.view(np.int64), slots, firsts, codes)]


def rank_columns(columns: NDArray[Any]) -> Ranking:
    """Rank each row of a 2-D array by sorting."""
    columns, n_values = np.ascontiguousarray(columns, np.float64), columns.shape[1]
    ranks, distinct = np.empty(columns.shape, np.int32), np.empty(columns.size)
    order, starts = np.empty(columns.shape, np.int64), np.zeros(len(columns) + 1, np.int64)
    # Sorting integers that hold both a value's leading bits and its row is faster than argsort.
    _tag_rows(columns, n_values, order)
    order.sort()
    order &= (1 << n_values.bit_length()) - 1
    n_done = 0
    while (n_done := _number_in_order(columns, order, n_values, n_done, ranks, distinct, starts)) < len(columns):
        # Some values differ only in later bits. They are nearly sorted by now.
        order[n_done] = order[n_done, columns[n_done, order[n_done]].argsort(kind="stable")]
    return Ranking(ranks, distinct[: starts[-1]], starts)


def spread_by_value(distinct: NDArray[np.float64], starts: NDArray[Any]) -> NDArray[np.int32]:
    """Return keys for columns' distinct values, spaced about as the values are, for random cuts.

    Each key is its rank plus a multiple of its value. The rank keeps values apart even beside a huge
    outlier. Column `j` is `distinct[starts[j]:starts[j + 1]]`, and its NaN gets the top key.
    """
    keys = np.empty(len(distinct), np.int32)
    _spread(distinct, np.ascontiguousarray(starts, np.int64), keys)
    return keys


@kernel
def _spread(distinct: Float64s, starts: Int64s, keys: Int32s) -> None:
    for column in range(len(starts) - 1):
        values = distinct[starts[column] : starts[column + 1]]
        last, extra = len(values) - 1, min(250 * (len(values) - 1), MAX_KEY - len(values))
        low, high = values[0] / 2, values[last - (last > 0 and math.isnan(values[last]))] / 2
        for rank in range(len(values)):
            share = (values[rank] / 2 - low) / (high - low)
            # The odd offset keeps evenly spaced values off the rounding edges, where their unit would matter.
            keys[starts[column] + rank] = int(rank + where(share == share, share, 1.0) * extra + 0.31831)


@helper
def _order_of(value: float) -> int:
    """Return an integer that sorts as the float does, with one zero and one NaN."""
    bits = float_to_bits(value)
    return where(value == value, where(bits < 0, _SIGN - bits, bits), _NAN_ORDER)


@kernel
def _tag_rows(columns: Float64s, n_values: int, tagged: Int64s) -> None:
    """Put each row's number under those leading bits of its value that vary in the column."""
    row_mask = (1 << bit_length(n_values)) - 1
    for start in range(0, len(columns), n_values):
        values, varying = columns[start:], 0
        for row in range(n_values):
            varying |= _order_of(values[row]) ^ _order_of(values[0])
        n_shared = 64 - bit_length(varying | 1)
        for row in range(n_values):
            unsigned = wrapping_multiply(_order_of(values[row]) ^ _SIGN, 1 << n_shared)
            tagged[start + row] = shift_right(unsigned, 1) & ~row_mask | row


@kernel
def _number_in_order(
    columns: Float64s, order: Int64s, n_values: int, first: int, ranks: Int32s, distinct: Float64s, starts: Int64s
) -> int:
    """Rank the columns from `first` on along `order`; stop at one that doesn't ascend, and return it."""
    for column in range(first, len(starts) - 1):
        values, rank, previous, start = columns[column * n_values :], -1, _SIGN, column * n_values
        for i in range(n_values):
            row = order[start + i]
            current = _order_of(values[row])
            if current < previous:
                return column
            rank += current != previous
            ranks[start + row], distinct[starts[column] + rank], previous = rank, values[row], current
        starts[column + 1] = starts[column] + rank + 1
    return len(starts) - 1


@kernel
def _number_distinct(bits: Int64s, slots: Int32s, firsts: Int64s, codes: Int32s) -> int:
    """Number the values as they first appear. Return their count, or 0 if `firsts` has no room for all."""
    count, mask = 0, len(slots) - 1
    for index in range(len(bits)):
        slot = random_bits(0, bits[index]) & mask
        while slots[slot] >= 0 and bits[firsts[slots[slot]]] != bits[index]:
            slot = slot + 1 & mask
        if slots[slot] < 0:
            if count == len(firsts):
                return 0
            slots[slot], firsts[count], count = count, index, count + 1
        codes[index] = slots[slot]
    return count
