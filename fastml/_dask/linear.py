"""Linear models and PCA on shards."""

from typing import Any

import numpy as np

from fastml._base.progress import Progress
from fastml._base.targets import class_weights
from fastml._core.shards import Partition, Shards
from fastml._dask.reading import distinct_labels, number_classes, solving_on, weigh_classes
from fastml._engines.linear.sharded import ShardedDesign, ShardedObjective


def fit_regression(model: Any, shards: Shards, dtype: type) -> None:
    y = np.empty((0, *shards.map(_make_columns, merge=max)))
    with solving_on(shards, model):
        design = ShardedDesign(shards, model.n_features_in_, model.fit_intercept)
        model._solve(design, np.empty((0, y.shape[1] if y.ndim > 1 else 1)), y, dtype)


def _make_columns(partition: Partition) -> tuple[int, ...]:
    """Return the shape that a row's targets had."""
    shape, partition.y = partition.y.shape[1:], partition.y.reshape(partition.n_rows, -1)
    return shape


def fit_logistic(model: Any, shards: Shards, dtype: type) -> None:
    model.classes_ = classes = distinct_labels(shards)
    model._check_classes()
    totals = number_classes(shards, classes, np.float64)[0]
    if model.class_weight is not None:
        factors = class_weights(model.class_weight, classes, np.arange(len(classes)), totals)
        weigh_classes(shards, factors)
        totals = totals * factors
    with solving_on(shards, model), Progress(model, shows_bar=bool(model.verbose)) as progress:
        design = ShardedDesign(shards, model.n_features_in_, model.fit_intercept)
        model._solve(model._objective(ShardedObjective, design, np.empty(0)), totals, dtype, progress)


def fit_components(model: Any, shards: Shards, dtype: type) -> None:
    with solving_on(shards, model):
        model._fit(ShardedDesign(shards, model.n_features_in_, True), dtype)
