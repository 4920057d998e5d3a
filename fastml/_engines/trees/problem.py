"""What a fit is given, in the form that the kernels want."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.density import is_well_filled
from fastml._engines.trees.criteria import CRITERIA

Matrix = Any  # A 2-D array of any real type, or a SciPy sparse array.
MAX_SIDE = 2**28  # Rows or columns. Keys, node numbers and features with their flags must fit int32.


class Problem:
    """Training data of positive weight.

    Parameters
    ----------
    X : array or canonical CSC array
        Categorical columns hold category numbers. NaN is missing.
    y : array of shape (n_rows, n_outputs)
        Values, or class numbers.
    weights : array or None
    criterion : str
        A key of `CRITERIA`.
    n_classes : list of int
        Per output; empty for regression.
    n_categories : array of int
        Per feature; -1 for a numeric one.
    directions : array of int
        Per feature, the monotonic constraint.
    """

    def __init__(
        self,
        X: Matrix,
        y: NDArray[Any],
        weights: NDArray[np.float64] | None,
        *,
        criterion: str,
        n_classes: list[int],
        n_categories: NDArray[np.intp],
        directions: NDArray[Any],
    ) -> None:
        X = X.toarray(order="F") if is_well_filled(X) else X
        self.X, self.directions, self.n_classes = X, directions, n_classes
        self.criterion = CRITERIA[criterion]
        self.n_rows, self.n_outputs = y.shape
        self.width = sum(n_classes) or self.n_outputs
        self.is_sparse = scipy.sparse.issparse(X)
        self.X_by_row = by_row(X)
        self.is_categorical = n_categories >= 0
        self.n_categories = int(n_categories.max()) + 1  # The most in any column, counting missing.
        self.is_monotonic = bool(directions.any())
        self.describes_inner_nodes = self.is_monotonic or criterion == "absolute_error"

        # Scaling by a power of two changes no digit, and keeps squares from overflowing.
        self.target_unit = 1.0 if n_classes else unit_of(y)
        self.targets = np.divide(y.T, self.target_unit, order="C", dtype=np.float64)
        self.weight_unit = 1.0 if weights is None else unit_of(weights)
        self.weights = np.empty(0) if weights is None else np.maximum(weights / self.weight_unit, 1e-100)
        self.impurity_unit = math.prod([self.target_unit] * self.criterion.target_power, start=1.0)
        if criterion == "entropy":  # Reported in bits.
            self.impurity_unit = 1 / math.log(2)

    def values_at(self, rows: NDArray[np.int32], features: NDArray[np.int32]) -> NDArray[np.float64]:
        return np.asarray(self.X_by_row[rows, features], np.float64) if len(rows) else np.empty(0)


def unit_of(values: NDArray[Any]) -> float:
    """Return the power of two just below the largest size."""
    return math.ldexp(0.5, math.frexp(max(float(values.max()), -float(values.min())))[1])


def by_row(X: Matrix) -> Matrix:
    """Return a table for training as prediction takes it."""
    return X.tocsr() if scipy.sparse.issparse(X) else X
