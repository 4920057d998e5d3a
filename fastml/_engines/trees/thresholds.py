"""Placing a threshold between two values, and finding a value's place among thresholds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import count_bits
from fastml._core.jit import helper
from fastml._core.memory import Bytes, Float32s, Float64s, Int8s
from fastml._core.simd import (
    LANES,
    bits_to_float,
    count_where,
    float_to_bits,
    load,
    load_16,
    mask_bits,
    padded,
    store,
    truncated_for,
    where,
    with_lane,
)
from fastml._core.spans import prefetch
from fastml._engines.trees.store import ROUNDED_BIT

MAX_THRESHOLDS = 254  # A byte then tells apart the stretches between them, and missing values.
SEARCH_TABLE = 256 + 32  # The thresholds, and then every eighth again.
ROWS_AHEAD = 32  # `fill_bins` fetches so far ahead.
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@helper
def midpoint(low: float, high: float) -> float:
    if high == math.inf:  # Only infinity itself should go with it.
        return max(low, _LARGEST_FLOAT32)
    middle = low / 2 + high / 2
    # A value halfway goes left in any unit, however its conversion and this sum were rounded.
    nudged = bits_to_float(float_to_bits(middle + max(abs(low), abs(high)) * 2.0**-50) | ROUNDED_BIT)
    is_exact = (np.float32(low) == low) & (np.float32(high) == high)
    return nudged if nudged < high and not is_exact else where(middle < high, middle, low)


@helper
def survives_float32(low: float, threshold: float, high: float) -> bool:
    if float_to_bits(threshold) & ROUNDED_BIT:  # As `store.float32_thresholds` will move it.
        threshold = max(threshold, np.float64(np.float32(threshold)))
    return bool((np.float32(low) <= threshold) & (threshold < np.float32(high)))


def search_tables(thresholds: NDArray[np.float64], sizes: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Lay out ascending runs of thresholds, of these sizes, for `bin_of` values of this type."""
    with np.errstate(over="ignore", under="ignore"):
        rounded = thresholds.astype(dtype)
        np.nextafter(rounded, -np.inf, out=rounded, where=rounded > thresholds)
    tables = padded(len(sizes) * SEARCH_TABLE, dtype)[: len(sizes) * SEARCH_TABLE].reshape(-1, SEARCH_TABLE)
    tables[:] = np.inf
    tables[np.arange(SEARCH_TABLE) < sizes[:, None]] = rounded
    tables[:, 256:] = tables[:, LANES - 1 : 256 : LANES]
    return tables


@helper
def bin_of(table: Float32s | Float64s, value: float) -> int:
    """Return 0 for a missing value, and otherwise 1 more than the number of thresholds below it."""
    eighths = mask_bits(load_16(table, 256) < value) | mask_bits(load_16(table, 272) < value) << 16
    return _bin_from(table, count_bits(eighths), value)


@helper
def _bin_from(table: Float32s | Float64s, n_eighths: int, value: float) -> int:
    return LANES * n_eighths + count_bits(mask_bits(load(table, LANES * n_eighths) < value)) + (value == value)


@helper
def fill_bins(table: Float32s | Float64s, column: Any, stride: int, bins: Bytes | Int8s, offset: int) -> None:
    """Write each row's `bin_of`, plus the offset. Sixteen rows take the first step together."""
    whole = len(bins) & -16
    for first in range(0, whole, 16):
        values, eighth = load_16(table, 0), 256
        for lane in range(16):
            values = with_lane(values, lane, column[(first + lane) * stride])
        counts = float_to_bits(values) & 0
        while table[eighth] < math.inf:
            counts, eighth = count_where(counts, values > table[eighth]), eighth + 1
        store(bins, first, truncated_for(bins, counts))
    for row in range(whole):
        prefetch(column, (row + ROWS_AHEAD) * stride)
        bins[row] = _bin_from(table, bins[row], column[row * stride]) + offset
    for row in range(whole, len(bins)):
        bins[row] = bin_of(table, column[row * stride]) + offset
