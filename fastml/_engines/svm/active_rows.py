"""The squared hinge on a small table, where setting up passes would cost more than the whole solution."""

import numpy as np
from numpy.typing import NDArray

from fastml._core.memory import Floats
from fastml._engines.svm.ascending import Outcome

_MOST_PRODUCTS, _MOST_STEPS = 1 << 21, 15
_WORST_CONDITION = 1e9


def solve_small(X: Floats, is_own: NDArray[np.bool_], limits: Floats, max_steps: int) -> Outcome | None:
    """Fit a ridge to the rows inside the margin, until those stay the same. That is then the exact minimum.

    Return None if the table is too large or ill conditioned for this, or if the rows don't settle.
    """
    if X.size * X.shape[1] > _MOST_PRODUCTS:
        return None
    roots = np.sqrt(2 * limits)
    rows, is_inside = X * np.where(is_own, roots, -roots)[:, None], np.ones(len(X), bool)
    if not np.vdot(rows, rows) < _WORST_CONDITION:
        return None
    for step in range(1, min(max_steps, _MOST_STEPS) + 1):
        inside = rows.compress(is_inside, axis=0)
        coef = np.linalg.solve(inside.T @ inside + np.eye(X.shape[1]), roots[is_inside] @ inside)
        was_inside, is_inside = is_inside, rows @ coef < roots
        if np.array_equal(was_inside, is_inside):
            return Outcome(coef[None], step, True)
    return None
