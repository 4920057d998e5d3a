"""When a sparse table is better off dense."""

from typing import Any

import scipy.sparse

LEAST_FILL = 1 / 12  # From here on, a dense copy takes at most eight times the memory, and trees and searches gain.


def is_well_filled(X: Any) -> bool:
    return scipy.sparse.issparse(X) and X.nnz >= LEAST_FILL * X.shape[0] * X.shape[1]
