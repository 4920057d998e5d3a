"""Checking y and the weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array, column_or_1d, compute_class_weight, compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, unique_labels

from fastml._base.lazy import refuse_lazy
from fastml._sklearn_bridge import check_sample_weight

Weights = NDArray[np.float64] | None  # None stands for all ones.
_COUNTABLE_LABELS = 1 << 12  # Below this, counting integer labels beats sorting them.


def read_targets(estimator: Any, y: Any, n_rows: int, *, numeric: bool) -> NDArray[Any]:
    """Return y as it was shaped, checked to be finite and as long as X."""
    if y is None:
        raise ValueError(
            f"This {type(estimator).__name__} estimator requires y to be passed, but the target y is None."
        )
    if _is_sound(y):  # scikit-learn's check takes as long as a small linear fit.
        y = y.astype(np.float64, copy=False) if numeric else y
    else:
        refuse_lazy(y)
        y = check_array(y, ensure_2d=False, dtype=np.float64 if numeric else None, estimator=estimator, input_name="y")
    if len(y) != n_rows:
        raise ValueError(f"Found input variables with inconsistent numbers of samples: X has {n_rows}, y has {len(y)}.")
    return y


def _is_sound(y: Any) -> bool:
    if not (type(y) is np.ndarray and y.ndim == 1 and y.size):
        return False
    return y.dtype.kind in "biu" or (y.dtype.kind == "f" and bool(np.isfinite(y).all()))


def read_single_target(estimator: Any, y: Any, n_rows: int, *, numeric: bool) -> NDArray[Any]:
    y = read_targets(estimator, y, n_rows, numeric=numeric)
    return y if y.ndim == 1 else column_or_1d(y, warn=True)


def encode_labels(y: NDArray[Any]) -> tuple[NDArray[np.intp], list[NDArray[Any]]]:
    """Return each label's class number, and each output's classes. y has a column per output."""
    if y.dtype.kind == "f":
        check_classification_targets(y)
    labels, classes = zip(*map(_encode_column, y.T), strict=True)
    return np.array(labels).T, list(classes)


def place_labels(labels: Any, classes: NDArray[Any]) -> NDArray[np.int32]:
    """Return each label's place among known classes, or -1."""
    places, distinct = _encode_column(np.ravel(labels))
    numbers = {label: number for number, label in enumerate(classes.tolist())}
    return np.array([numbers.get(label, -1) for label in distinct.tolist()], np.int32).take(places)


def number_labels(labels: Any, classes: NDArray[Any]) -> NDArray[Any]:
    """Likewise, in the narrowest type, for labels that must all be known."""
    places = place_labels(labels, classes)
    if places.min(initial=0) < 0:
        unseen = np.unique(np.ravel(labels)[places < 0])[:5].tolist()
        raise ValueError(f"These labels are not among the model's classes: {unseen}")
    return places.astype(np.min_scalar_type(len(classes)))


def _encode_column(labels: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[Any]]:
    if labels.dtype.kind in "biu" and labels.size and labels.min() >= 0 and labels.max() < _COUNTABLE_LABELS:
        numbers = labels.astype(np.intp, copy=False)
        is_present = np.bincount(numbers) > 0
        return (is_present.cumsum() - 1).take(numbers), np.flatnonzero(is_present).astype(labels.dtype)
    if labels.dtype.kind != "O":
        classes = np.unique(labels)
        return classes.searchsorted(labels), classes
    # Sorting Python objects is slow, so only the distinct ones are.
    distinct = set(labels)
    if not all(isinstance(label, str) for label in distinct):
        raise ValueError("Unknown label type: y holds Python objects, and not all of them are strings.")
    codes = {label: code for code, label in enumerate(sorted(distinct))}
    return np.fromiter(map(codes.get, labels), np.intp, len(labels)), np.array(list(codes), object)


def read_weights(sample_weight: Any, X: Any) -> Weights:
    if sample_weight is None:
        return None
    refuse_lazy(sample_weight)
    return check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)


def read_labels(estimator: Any, y: Any, n_rows: int) -> NDArray[Any]:
    """Return each row's class number, and set the estimator's `classes_`."""
    labels, (estimator.classes_,) = encode_labels(read_single_target(estimator, y, n_rows, numeric=False)[:, None])
    return labels[:, 0]


def read_more_labels(estimator: Any, y: Any, n_rows: int, classes: Any) -> NDArray[Any]:
    """Do the same for `partial_fit`, whose first call names all classes."""
    keep_named_classes(estimator, classes)
    return number_labels(read_single_target(estimator, y, n_rows, numeric=False), estimator.classes_)


def keep_named_classes(estimator: Any, classes: Any) -> None:
    known = vars(estimator).get("classes_")
    if classes is None and known is None:
        raise ValueError("classes must be passed on the first call to partial_fit.")
    if classes is not None:
        estimator.classes_ = unique_labels(classes) if known is None else known
        if known is not None and not np.array_equal(np.unique(classes), known):
            raise ValueError(f"`classes={classes!r}` is not the same as on last call to partial_fit, was: {known!r}")


def class_weights(class_weight: Any, classes: NDArray[Any], labels: NDArray[Any], weights: Weights) -> NDArray[Any]:
    """Return a weight per class. Balanced ones give each class that has any weight the same total."""
    if class_weight == "balanced":
        totals = np.bincount(labels, weights, len(classes))
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
    return _checked_factors(compute_class_weight(class_weight, classes=classes, y=classes), class_weight)


def listed_class_weights(class_weight: Any, y: NDArray[Any]) -> NDArray[np.float64]:
    return _checked_factors(compute_sample_weight(class_weight, y), class_weight)


def _checked_factors(factors: NDArray[Any], class_weight: Any) -> NDArray[Any]:
    if not (np.isfinite(factors).all() and factors.min() >= 0):
        raise ValueError(f"class_weight must be finite and not negative, got {class_weight!r}.")
    return factors


def rows_with_weight(weights: Weights) -> NDArray[np.intp] | None:
    """Return the rows of positive weight, or None if that is all of them."""
    if weights is None:
        return None
    with np.errstate(over="ignore"):
        if not np.isfinite(weights.sum()):
            raise ValueError("The weights, with any class_weight applied, are too large to add up.")
    if not weights.any():
        raise ValueError("Every row has weight zero once class_weight is applied.")
    return None if weights.all() else np.flatnonzero(weights)


def read_usable_weights(sample_weight: Any, X: Any) -> Weights:
    weights = read_weights(sample_weight, X)
    rows_with_weight(weights)
    return weights
