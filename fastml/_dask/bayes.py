"""Naive Bayes on shards: partitions' counts merge as those of `partial_fit` do."""

from typing import Any

import numpy as np

from fastml._base.targets import keep_named_classes
from fastml._core.shards import Partition, Shards
from fastml._dask.reading import blank, check_weights, distinct_labels, number_classes


def fit(model: Any, shards: Shards, _dtype: type, *, classes: Any = None, is_partial: bool = False) -> None:
    is_first = not (is_partial and "classes_" in vars(model))
    if is_partial:
        keep_named_classes(model, classes)
    else:
        model.classes_ = distinct_labels(shards)
    check_weights(shards)
    number_classes(shards, model.classes_, np.int64)
    counter = blank(model)
    counter.classes_ = model.classes_
    model._absorb(shards.map(_count, counter, merge=type(model)._merged), is_first=is_first)


def _count(partition: Partition, model: Any) -> Any:
    return model._checked_counts(partition.X, partition.y, partition.weights)
