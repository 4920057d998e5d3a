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
    if y.dtype.kind == "f":
        check_classification_targets(y)
    labels, classes = zip(*map(_encode_column, y.T), strict=True)
    return np.array(labels).T, list(classes)


def _encode_column(labels: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[Any]]:
    if labels.dtype.kind != "O":
        classes = np.unique(labels)
        return classes.searchsorted(labels), classes
    # Sorting Python objects is slow, so only the distinct ones are.
    distinct = set(labels)
    if not all(isinstance(label, str) for label in distinct):
        raise ValueError("Unknown label type: y holds Python objects, and not all of them are strings.")
    numbers = {label: number for number, label in enumerate(sorted(distinct))}
    return np.fromiter(map(numbers.get, labels), np.intp, len(labels)), np.array(list(numbers), object)


def read_weights(sample_weight: Any, X: Any) -> Weights:
    if sample_weight is None:
        return None
    return check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)


def listed_class_weights(class_weight: Any, y: NDArray[Any]) -> NDArray[np.float64]:
    factors = compute_sample_weight(class_weight, y)
    if not (np.isfinite(factors).all() and factors.min() >= 0):
        raise ValueError(f"class_weight must be finite and not negative, got {class_weight!r}.")
    return factors
