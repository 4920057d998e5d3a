"""From values to keys: integers in the same order, whatever the values' unit or origin."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s
from fastml._core.random import random_bits
from fastml._core.simd import bit_length, float_to_bits, shift_right, where

MAX_KEY = 2**30
_FEW_VALUES = 4096  # Up to here, hashing finds a column's distinct values faster than sorting.
_SIGN = -(2**63)
_NAN_ORDER = 0x7FF8 << 48
_EMPTY = -1


def rank_values(values: NDArray[Any]) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Return each value's index among the distinct values, and those, ascending with NaN last."""
    values = np.ascontiguousarray(values, np.float64)
    ranks = np.empty(len(values), np.int32)
    distinct = np.empty(min(_FEW_VALUES, len(values) // 4))
    n_distinct = _hash_values(values, np.full(4 << len(distinct).bit_length(), _EMPTY, np.int32), ranks, distinct)
    if n_distinct >= 0:
        order = distinct[:n_distinct].argsort()
        return order.argsort().astype(np.int32).take(ranks), distinct[order]

    # Sorting integers that hold both a value's leading bits and its row is faster than argsort.
    row_mask = (1 << len(values).bit_length()) - 1
    order, distinct = np.empty(len(values), np.int64), np.empty(len(values))
    _tag_rows(values, row_mask, order)
    order.sort()
    n_distinct = _number_in_order(values, order, row_mask, ranks, distinct)
    if n_distinct < 0:  # Some values differ only in later bits. They are nearly sorted by now.
        order &= row_mask
        order = order[values[order].argsort(kind="stable")]
        n_distinct = _number_in_order(values, order, row_mask, ranks, distinct)
    return ranks, distinct[:n_distinct]


def spread_by_value(distinct: NDArray[np.float64], starts: NDArray[Any]) -> NDArray[np.int32]:
    """Return keys for columns' distinct values, spaced about as the values are, for random cuts.

    Each key is its rank plus a multiple of its value. The rank keeps values apart even beside a huge
    outlier. Column `j` is `distinct[starts[j]:starts[j + 1]]`, and its NaN gets the top key.
    """
    sizes = np.diff(starts)
    ranks = np.arange(len(distinct)) - starts[:-1].repeat(sizes)
    low, high = distinct[starts[:-1]] / 2, np.fmax.reduceat(distinct, starts[:-1]) / 2
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((distinct / 2 - low.repeat(sizes)) / (high - low).repeat(sizes), nan=1.0)
    extra = np.minimum(250 * (sizes - 1), MAX_KEY - sizes).repeat(sizes)
    # The odd offset keeps evenly spaced values off the rounding edges, where their unit would matter.
    return (ranks + shares * extra + 0.31831).astype(np.int32)


@helper
def _order_of(value: float) -> int:
    """Return an integer that sorts as the float does, with one zero and one NaN."""
    bits = float_to_bits(value)
    return where(value == value, where(bits < 0, _SIGN - bits, bits), _NAN_ORDER)


@kernel
def _hash_values(values: Float64s, slots: Int32s, codes: Int32s, distinct: Float64s) -> int:
    """Number the values by first appearance; return their count, or -1 if they overflow `distinct`."""
    n_distinct, mask = 0, len(slots) - 1
    for row in range(len(values)):
        order = _order_of(values[row])
        slot = random_bits(order, 0) & mask
        while slots[slot] != _EMPTY and _order_of(distinct[slots[slot]]) != order:
            slot = slot + 1 & mask
        if slots[slot] == _EMPTY:
            if n_distinct == len(distinct):
                return -1
            slots[slot], distinct[n_distinct] = n_distinct, values[row]
            n_distinct += 1
        codes[row] = slots[slot]
    return n_distinct


@kernel
def _tag_rows(values: Float64s, row_mask: int, tagged: Int64s) -> None:
    """Put each row's number under those leading bits of its value that vary."""
    varying, first = 0, _order_of(values[0])
    for row in range(len(values)):
        varying |= _order_of(values[row]) ^ first
    n_shared = 64 - bit_length(varying | 1)
    for row in range(len(values)):
        unsigned = (_order_of(values[row]) ^ _SIGN) << n_shared
        tagged[row] = shift_right(unsigned, 1) & ~row_mask | row


@kernel
def _number_in_order(values: Float64s, order: Int64s, row_mask: int, ranks: Int32s, distinct: Float64s) -> int:
    """Rank the values along `order`; return how many are distinct, or -1 if they don't ascend."""
    rank, previous = -1, _SIGN
    for i in range(len(order)):
        row = order[i] & row_mask
        current = _order_of(values[row])
        if current < previous:
            return -1
        rank += current != previous
        ranks[row], distinct[rank], previous = rank, values[row], current
    return rank + 1
