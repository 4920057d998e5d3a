"""Products of so few rows that they are done before a pass would be set up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import Kernel
from fastml._core.memory import Float32s, Float64s, Floats, Int64s
from fastml._engines.distances.points import is_finite, parts_agree

_FEW_PRODUCTS = 1 << 13  # BLAS then keeps to one thread.
_FEW_SPARSE_PRODUCTS = 1 << 16


def few_scores(X: Any, coef: NDArray[Any], intercepts: Any, dtype: Any, shift: Floats | None = None) -> Any:
    """Return `(X - shift) @ coef.T + intercepts`.

    Too many products give None. So do bad values, and bad indices in a CSR array, which the long way then names.
    """
    if type(X) is np.ndarray:
        scores = _dense_products(X, coef, shift)
    else:
        scores = _sparse_products(X, coef) if shift is None else None
    if scores is None:
        return None
    scores += intercepts
    return scores.astype(dtype, copy=False)


def _dense_products(X: NDArray[Any], coef: NDArray[Any], shift: Floats | None) -> Floats | None:
    if X.size * len(coef) > _FEW_PRODUCTS or not is_finite(X):
        return None
    rows = X.astype(np.float64, copy=False) if shift is None else np.subtract(X, shift, dtype=np.float64)
    return np.dot(rows, coef.T)


def _sparse_products(X: Any, coef: NDArray[Any]) -> Floats | None:
    n_rows = X.shape[0]  # A pass would first lay out all coefficients.
    if max(X.data.size, n_rows) * len(coef) > _FEW_SPARSE_PRODUCTS + coef.size or not parts_agree(X):
        return None
    if not (coef.shape[1:] == X.shape[1:] and coef.dtype in _KERNELS and coef.flags.forc and coef.flags.aligned):
        return None
    parts = map(np.ascontiguousarray, (X.indptr, X.indices, X.data), (np.int64, np.int64, np.float64))
    products = np.empty((n_rows, len(coef)))
    flat, step = (coef, 1) if coef.flags.c_contiguous else (coef.T, len(coef))
    return products if _KERNELS[coef.dtype](*parts, flat, step, products) else None


def _multiplier(span: Any, name: str) -> Kernel:
    def multiply(starts: Int64s, columns: Int64s, values: Float64s, coef: span, step: int, products: Float64s) -> bool:
        """`step` leads from one column's coefficient to the next's.

        Return whether the indices were sound and the products finite. No product is skipped, so any bad value shows.
        """
        n_scores = len(products) // (len(starts) - 1)
        n_columns, zero = len(coef) // n_scores, 0.0
        for row in range(len(starts) - 1):
            if not starts[row] <= starts[row + 1] <= len(values) or starts[0] != 0:
                return False
            for score in range(n_scores):
                factors, total = coef[score * (n_columns if step == 1 else 1) :], 0.0
                for entry in range(starts[row], starts[row + 1]):
                    if not 0 <= columns[entry] < n_columns:
                        return False
                    total += values[entry] * factors[columns[entry] * step]
                products[row * n_scores + score] = total
                zero += total * 0.0
        return zero == 0

    return Kernel(multiply, variant=name)


_KERNELS = {np.dtype(name): _multiplier(span, name) for name, span in {"f4": Float32s, "f8": Float64s}.items()}
