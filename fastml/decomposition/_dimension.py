"""Choosing the number of principal components by their evidence (Minka, 2000)."""

import numpy as np
from scipy.special import gammaln

from fastml._core.memory import Floats


def likeliest_dimension(variances: Floats, n_rows: int) -> int:
    """`variances` are those of all components, largest first."""
    size = len(variances)
    if size == 1 or not variances[0] > 0:
        return 1
    variances = np.maximum(variances / variances[0], 1e-300)  # The choice doesn't depend on the unit.
    ranks, noises = np.arange(1, size), np.maximum(variances[::-1].cumsum()[-2::-1] / np.arange(size - 1, 0, -1), 1e-26)
    halves, n_free = (size - ranks + 1) / 2, size * ranks - ranks * (ranks + 1) / 2
    evidence = (gammaln(halves) - halves * np.log(np.pi) - np.log(2)).cumsum()
    evidence -= n_rows / 2 * (np.log(variances[:-1]).cumsum() + (size - ranks) * np.log(noises))
    evidence += (n_free + ranks) / 2 * np.log(2 * np.pi / n_rows)
    # The Hessian's determinant has a factor for each kept component with each later one.
    total = 0.0
    for rank, noise in zip(ranks.tolist(), noises, strict=True):
        kept, last = variances[:rank], variances[rank - 1]
        total += _log_sum(last - variances[rank:]) + _log_sum(1 / last - 1 / kept[:-1])
        evidence[rank - 1] -= (total + (size - rank) * _log_sum(1 / noise - 1 / kept)) / 2
    return int(np.where(variances[:-1] > 1e-26, evidence, -np.inf).argmax()) + 1


def _log_sum(gaps: Floats) -> float:
    return float(np.log(np.maximum(gaps, 1e-300)).sum())
