"""Checking y and the weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array, compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from fastml._sklearn_bridge import check_sample_weight

Weights = NDArray[np.float64] | None  # None stands for all ones.


def read_targets(estimator: Any, y: Any, n_rows: int, *, numeric: bool) -> NDArray[Any]:
    """Return y as it was shaped, checked to be finite and as long as X."""
    if y is None:
        raise ValueError(
            f"This {type(estimator).__name__} estimator requires y to be passed, but the target y is None."
        )
    y = check_array(y, ensure_2d=False, dtype=np.float64 if numeric else None, estimator=estimator, input_name="y")
    if len(y) != n_rows:
        raise ValueError(f"Found input variables with inconsistent numbers of samples: X has {n_rows}, y has {len(y)}.")
    return y


def encode_labels(y: NDArray[Any]) -> tuple[NDArray[np.intp], list[NDArray[Any]]]:
    """Return each label's class number, and each output's classes. y has a column per output."""
    if y.dtype.kind not in "biu":
        check_classification_targets(y)
    classes = [np.unique(labels) for labels in y.T]
    return np.array([known.searchsorted(labels) for known, labels in zip(classes, y.T, strict=True)]).T, classes


def read_weights(sample_weight: Any, X: Any) -> Weights:
    if sample_weight is None:
        return None
    return check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)


def listed_class_weights(class_weight: Any, y: NDArray[Any]) -> NDArray[np.float64]:
    factors = compute_sample_weight(class_weight, y)
    if not (np.isfinite(factors).all() and factors.min() >= 0):
        raise ValueError(f"class_weight must be finite and not negative, got {class_weight!r}.")
    return factors
