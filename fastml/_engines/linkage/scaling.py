"""Bringing rows to an origin and a unit in which they can be merged without loss."""

import math

import numpy as np

from fastml._engines.distances.points import Matrix

_LARGEST = 1e140


def in_safe_range(X: Matrix) -> tuple[Matrix, float]:
    """Return rows whose squares stay in range and whose means keep their digits, and the unit that they are in.

    Both changes are exact: a column is shifted only if its values are within a factor of two of each other.
    """
    lows, highs = X.min(axis=0).astype(np.float64), X.max(axis=0).astype(np.float64)
    shift = np.where(highs / 2 <= lows, lows, np.where(lows / 2 >= highs, highs, 0.0))
    size = max((highs - shift).max(), (shift - lows).max())
    X = X - shift if shift.any() else X
    if 1e-50 < size < _LARGEST or size == 0:
        return X, 1.0
    unit = 2.0 ** (math.frexp(size / _LARGEST if size > 1 else size)[1])
    if size > 1 and np.abs(X[X != 0]).min() < unit / _LARGEST:
        raise ValueError(f"X has values of size {size:.0e}, which are too large to measure its smallest ones beside.")
    return X / unit, unit
