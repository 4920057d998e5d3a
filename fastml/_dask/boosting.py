"""Histogram boosting on shards: agreeing on targets, held-out rows and bins, and then the usual rounds."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import is_classifier

from fastml._base.progress import Progress
from fastml._base.tables import check_sides, read_table
from fastml._base.targets import class_weights, rows_with_weight
from fastml._core.sharded_quantiles import sharded_quantiles
from fastml._core.shards import Partition, Shards, fair_shares
from fastml._dask import reading
from fastml._engines.boosting import sharded
from fastml._engines.boosting.state import Rules
from fastml._engines.boosting.summaries import SharedColumns, merge_summaries, summarise
from fastml.ensemble._boosting_rows import Labelled, Split, count_held_out, hold_out


def fit(model: Any, shards: Shards, _dtype: type) -> None:
    continues = model._continues()
    reading.check_weights(shards)
    reading.agree_on_categories(shards, model, continues)
    _agree_on_targets(shards, model, continues)
    sizes = shards.collect(_count_rows_with_weight)
    n_given = sum(sizes.values())
    model._decide_on_early_stopping(n_given, has_more=False)
    if model.do_early_stopping_ and model.scoring != "loss":
        raise ValueError('On Dask, early stopping needs scoring="loss".')
    check_sides(n_given)
    amount = model.validation_fraction if model.do_early_stopping_ else None
    n_held = fair_shares(0 if amount is None else count_held_out(amount, n_given, n_given), sizes)
    n_rows, totals, y, weights = _split(shards, model, n_held)
    has_weights = bool(shards.map(_has_weights))
    if not continues:
        model._begin(_best_constant(shards, model, y, weights, has_weights))
    rules, reader = model._rules(n_rows, totals.training / n_rows), reading.blank(model)
    task = model._task(None, np.empty(0), np.ones(1) if has_weights else None, model.max_bins, model._needs_loss())
    summaries = shards.map(_summarise, reader, n_rows, merge=merge_summaries)
    columns = SharedColumns(summaries, n_rows, task.is_categorical, model.max_bins, rules.min_samples_leaf)
    shards.map(_join, model, columns, sharded.fields_of(rules), continues)
    boosting = sharded.ShardedBoosting(shards, task, columns, rules, totals)
    boosting.start()
    judges = model._loss_judges(boosting, totals.validation > 0) if model.do_early_stopping_ else []
    with Progress(model, shows_bar=bool(model.verbose)) as progress:
        model._run_rounds(lambda: (boosting, judges), continues, progress)


def _agree_on_targets(shards: Shards, model: Any, continues: bool) -> None:
    """The estimator learns from a few targets that stand for all."""
    if not is_classifier(model):
        lowest, highest = np.array(list(shards.collect(_target_range).values())).T
        model._learn_from(np.array([lowest.min(), np.nanmax(highest)]), np.array([0.0, 1.0]), continues)
        return
    model._learn_from(reading.distinct_labels(shards), None, continues)
    classes = model.classes_
    counts = reading.number_classes(shards, classes, np.min_scalar_type(len(classes)))[1]
    if model.class_weight is not None:
        reading.weigh_classes(shards, class_weights(model.class_weight, classes, np.arange(len(classes)), counts))


def _target_range(partition: Partition) -> tuple[float, float]:
    """Return the least, and the largest that has weight, which is NaN if none has."""
    y, weights = partition.y, partition.weights
    return y.min(), np.fmax.reduce(y if weights is None else y[weights > 0], initial=np.nan)


def _has_weights(partition: Partition) -> bool:
    return partition.weights is not None


def _count_rows_with_weight(partition: Partition) -> int | None:
    return partition.n_with_weight or None


def _split(shards: Shards, model: Any, n_held: dict[int, int]) -> tuple[int, sharded.Totals, Any, Any]:
    """Return the count of training rows, the weights' totals, and weighted targets of the same best constant."""
    found = shards.collect(_hold_out, n_held, model._random_seed, is_classifier(model)).values()
    counts, totals, y, weights = zip(*found, strict=True)
    training, validation, lightest, heaviest = np.array(totals).T
    total = sharded.Totals(training.sum(), validation.sum(), lightest.min(), heaviest.max())
    return sum(counts), total, np.concatenate(y), np.concatenate(weights)


def _hold_out(partition: Partition, n_held: dict[int, int], seed: int, has_classes: bool) -> Any:
    """Each partition holds out its share of the rows, but keeps one of each of its classes."""
    if partition.index not in n_held:
        return None
    order: Any = rows_with_weight(partition.weights)
    y = partition.y if order is None else partition.y[order]
    n_eligible = len(y) - (np.count_nonzero(np.bincount(y) == 1) if has_classes else 0)
    n_training, count = len(y), min(n_held[partition.index], int(n_eligible) - 1)
    if count > 0:
        places, n_training = hold_out(len(y), count, y if has_classes else None, (seed + partition.index) % 2**32)
        order = places if order is None else order[places]
    partition.state["split"] = partition.hold(order), n_training
    split = _split_of(partition, None)
    y, weights = split.y[:n_training], np.ones(len(split.y)) if split.weights is None else split.weights
    own = weights[:n_training]
    totals = sharded.Totals(own.sum(), weights[n_training:].sum(), own.min(), own.max())
    if has_classes:
        return n_training, totals, np.arange(int(y.max()) + 1), np.bincount(y, own)
    return n_training, totals, [y[0] + np.average(y - y[0], weights=own)], [totals.training]


def _split_of(partition: Partition, model: Any) -> Split:
    """Without a model, X stays unread."""
    if scipy.sparse.issparse(partition.X):
        raise TypeError("On Dask, histogram boosting needs dense partitions.")
    X = partition.X if model is None else read_table(model, partition.X, model._categories)[0]
    return Split(Labelled(partition.X, X, partition.y, partition.weights), None, *partition.state["split"])


def _best_constant(shards: Shards, model: Any, y: Any, weights: Any, has_weights: bool) -> Any:
    if model._loss.is_smooth:
        return model._best_constant(y, weights)
    return sharded_quantiles(shards, _training_targets, model._quantile(), not has_weights)


def _training_targets(partition: Partition) -> list[Any]:
    return [_split_of(partition, None).training_targets()] if "split" in partition.state else []


def _summarise(partition: Partition, model: Any, n_rows: int) -> Any:
    if "split" not in partition.state:
        return None
    return summarise(_split_of(partition, model).rows, model._category_counts() >= 0, n_rows, partition.index)


def _join(partition: Partition, model: Any, columns: SharedColumns, rules: dict[str, Any], continues: bool) -> None:
    split = _split_of(partition, model) if "split" in partition.state else None
    partition.X = partition.y = partition.weights = None  # The bins take their place.
    partition.state.clear()
    if split:
        task = model._task(split.rows, split.y, split.weights, model.max_bins, model._needs_loss())
        sharded.join(partition, task, columns, Rules(**rules), model._scores_at_start(split, continues))
