"""Checking each partition as its estimator would, and agreeing on classes, categories and weights across them."""

import contextlib
import copy
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.utils import assert_all_finite

from fastml._base.columns import Categories, columns_of, is_frame, learn_categories
from fastml._base.passes import solving
from fastml._base.tables import find_categorical, read_matrix, read_points
from fastml._base.targets import (
    Weights,
    encode_labels,
    number_labels,
    read_single_target,
    read_targets,
    read_weights,
    rows_with_weight,
)
from fastml._core.shards import Partition, Shards
from fastml._engines.linear.table import NotFiniteError, Table

type Piece = tuple[Any, Any, Weights]


def blank(model: Any) -> Any:
    """Return a copy that knows its parameters and its columns, and so is cheap to send."""
    kept = {*model._get_param_names(), "n_features_in_", "feature_names_in_", "_categories"}
    bare = object.__new__(type(model))
    bare._restore({name: value for name, value in vars(model).items() if name in kept})
    return bare


def _weights(weights: Any, X: Any) -> Weights:
    """One partition's may all be zero."""
    if weights is not None and not np.any(weights := np.asarray(weights)) and weights.ndim == 1:
        return np.zeros(len(weights))
    return read_weights(weights, X)


def _matrix(model: Any, X: Any) -> Any:
    X = read_matrix(model, X, reset=False)
    if scipy.sparse.issparse(X):
        return Table(X, 1).canonical().X
    return X if X.flags.forc else np.ascontiguousarray(X)  # Or it could not be moved to a file.


def for_columns(model: Any, X: Any, _y: None, _weights: None) -> Piece:
    return _matrix(model, X), None, None


def for_regression(model: Any, X: Any, y: Any, weights: Any) -> Piece:
    X = _matrix(model, X)
    return X, np.ascontiguousarray(read_targets(model, y, X.shape[0], numeric=True)), _weights(weights, X)


def for_classes(model: Any, X: Any, y: Any, weights: Any) -> Piece:
    X = _matrix(model, X)
    return X, read_single_target(model, y, X.shape[0], numeric=False), _weights(weights, X)


def for_points(model: Any, X: Any, _y: None, weights: Any) -> Piece:
    X = read_points(model, X, reset=False)
    return X, None, _weights(weights, X)


def for_trees(model: Any, X: Any, y: Any, weights: Any) -> Piece:
    """X stays as it is, until all have agreed on the categories."""
    if y is not None:
        read = read_targets if model.__sklearn_tags__().target_tags.multi_output else read_single_target
        y = read(model, y, X.shape[0], numeric=not is_classifier(model))
    return scipy.sparse.csr_array(X) if scipy.sparse.issparse(X) else X, y, _weights(weights, X)


def check_weights(shards: Shards) -> None:
    rows_with_weight(np.array([shards.map(operator.attrgetter("weight"))]))


@contextlib.contextmanager
def solving_on(shards: Shards, model: Any) -> Iterator[None]:
    """As `solving`. If a pass meets a bad value, the partition that has it names it."""
    check_weights(shards)
    try:
        with solving(model, np.zeros((1, 1))):
            yield
    except NotFiniteError:
        shards.map(_check_finite, type(model).__name__)
        raise


def _check_finite(partition: Partition, name: str) -> None:
    assert_all_finite(partition.X, estimator_name=name, input_name="X")


def distinct_labels(shards: Shards) -> NDArray[Any]:
    return shards.map(_distinct_labels, merge=np.union1d)


def _distinct_labels(partition: Partition) -> NDArray[Any]:
    return encode_labels(partition.y[:, None])[1][0]


def number_classes(shards: Shards, classes: NDArray[Any], dtype: Any) -> NDArray[np.float64]:
    """Replace the labels by their numbers. Return each class's weight, and its count of rows that have any."""
    return shards.map(_number_classes, classes, dtype)


def _number_classes(partition: Partition, classes: NDArray[Any], dtype: Any) -> NDArray[np.float64]:
    labels, weights = number_labels(partition.y, classes), partition.weights
    partition.y = partition.hold(labels.astype(dtype))
    counted = labels if weights is None else labels[weights > 0]
    return np.array([np.bincount(labels, weights, len(classes)), np.bincount(counted, None, len(classes))], np.float64)


def weigh_classes(shards: Shards, factors: NDArray[np.float64]) -> None:
    shards.map(_weigh_classes, factors)
    check_weights(shards)


def _weigh_classes(partition: Partition, factors: NDArray[np.float64]) -> None:
    own = factors[partition.y.astype(np.intp)]
    partition.weights = partition.hold(own if partition.weights is None else own * partition.weights)


def agree_on_categories(shards: Shards, model: Any, continues: bool) -> None:
    """Give the model the categories that it would find in all rows together."""
    known = copy.deepcopy(model._categories) if continues else None
    if known is None:
        known = {index: {} for index in sorted(shards.map(_find_categorical, blank(model), merge=operator.or_))}
    found = shards.map(_distinct_values, list(known), merge=_merge_values) if known else {}
    for index, values in found.items():
        learn_categories(known[index], values)
    model._keep_categories(known)


def _find_categorical(partition: Partition, model: Any) -> set[int]:
    return find_categorical(model, partition.X, model._declared_categories())


def _distinct_values(partition: Partition, indices: list[int]) -> Categories:
    if not (is_frame(partition.X) or isinstance(partition.X, np.ndarray)):
        raise NotImplementedError("Categorical features not supported with sparse inputs")
    columns, found = columns_of(partition.X), {index: {} for index in indices}  # type: ignore[var-annotated]
    for index, codes in found.items():
        learn_categories(codes, columns[index].factorize()[1])
    return found


def _merge_values(one: Categories, other: Categories) -> Categories:
    return {index: one[index] | other[index] for index in one}
