"""Placing a threshold between two values, and finding a value's place among thresholds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import count_bits
from fastml._core.jit import helper
from fastml._core.memory import Float32s, Float64s
from fastml._core.simd import bits_to_float, float_to_bits, load_16, mask_bits, padded, where
from fastml._engines.trees.store import ROUNDED_BIT

MAX_THRESHOLDS = 254  # A byte then tells apart the stretches between them, and missing values.
SEARCH_TABLE = 256 + 16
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
    tables[:, 256:] = tables[:, 15:256:16]
    return tables


@helper
def bin_of(table: Float32s | Float64s, value: float) -> int:
    """Return 0 for a missing value, and otherwise 1 more than the number of thresholds below it."""
    below = 16 * count_bits(mask_bits(load_16(table, 256) < value))
    return below + count_bits(mask_bits(load_16(table, below) < value)) + (value == value)
