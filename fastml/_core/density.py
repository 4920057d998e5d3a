"""When a sparse table is better off dense."""

from typing import Any

import scipy.sparse

LEAST_FILL = 1 / 12  # From here on, a dense copy takes at most eight times the memory, and trees and searches gain.
_FEW_CELLS = 1 << 16


def is_well_filled(X: Any, least: float | None = None) -> bool:
    """`least` takes the place of `LEAST_FILL`, for work that gains from another share on."""
    return scipy.sparse.issparse(X) and X.nnz >= (least or LEAST_FILL) * X.shape[0] * X.shape[1]


def is_small(X: Any) -> bool:
    """Whether a dense float64 copy costs less than setting up the ways around one."""
    return X.shape[0] * X.shape[1] <= _FEW_CELLS


def dense_if_small(X: Any) -> Any:
    """Return a small, well filled sparse table as an array, and any other table as it is."""
    return X.toarray() if is_small(X) and is_well_filled(X) else X
