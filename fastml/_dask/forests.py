"""Forests on shards. A tree needs its rows in one place, so hosts get samples of all partitions, as large as fit."""

import copy
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.utils import check_random_state

from fastml._base.estimator import MAX_SEED, shallow_copy
from fastml._base.progress import UNWATCHED
from fastml._base.tables import check_sides, read_table
from fastml._base.targets import Weights, encode_labels
from fastml._base.tree_backed import count_rows
from fastml._core.density import is_well_filled
from fastml._core.shards import Host, Partition, Shards, fair_shares
from fastml._dask import reading
from fastml._engines.trees.problem import MAX_SIDE
from fastml._sklearn_bridge import take_rows
from fastml.ensemble._sampling import OOB_ATTRIBUTES, count_draws

_MEMORY_SHARE = 0.3  # Of the least limit, for a sample, its keys and all trees.
_COPIES_OF_A_ROW, _BYTES_PER_LEAF = 3, 64
_TREES_PER_SAMPLE_AND_HOST = 4
_ROWS_FOR_AN_OFFSET = 1 << 20
_OF_ANY_PART = "estimator_", "_calibration"


class _Sample(NamedTuple):
    X: Any
    y: Any
    weights: Weights
    rows: NDArray[np.int64]  # Their places among all.


class _Sampler:
    def __init__(self, shards: Shards, model: Any, continues: bool) -> None:
        reading.check_weights(shards)
        reading.agree_on_categories(shards, model, continues)
        self._shards, self._reader, found = shards, reading.blank(model), shards.collect(_describe)
        lengths, counts, weights, sizes = zip(*found.values(), strict=True)
        self.n_given, self.n_rows, self.weight = sum(lengths), sum(counts), sum(weights)
        check_sides(self.n_given)
        self._starts = dict(zip(found, np.cumsum([0, *lengths]).tolist(), strict=False))
        self._counts, self._row_bytes = dict(zip(found, counts, strict=True)), sum(sizes) / self.n_given
        self._memory = shards.on_hosts(_usable_bytes, merge=min)
        self._seed = int(copy.deepcopy(check_random_state(model.random_state)).randint(MAX_SEED))
        firsts = shards.map(_first_of_each_class, self._starts, merge=_earlier) if is_classifier(model) else {}
        self._examples, self.n_classes = np.array(list(firsts.values()), np.int64), len(firsts)

    def most_rows(self, bytes_per_row: float = 0.0, most_bytes: float = math.inf) -> int:
        """Return those of a sample whose trees take so many bytes per row, up to a most."""
        own = _COPIES_OF_A_ROW * self._row_bytes
        return max(int(max(self._memory / (own + bytes_per_row), (self._memory - most_bytes) / own)), 1)

    def draw(self, size: int, number: int) -> _Sample:
        """Return all rows in order, or about so many of those with weight. Every class is among them."""
        quotas = None if size >= self.n_given else fair_shares(min(size, self.n_rows), self._counts)
        drawn = self._shards.collect(_draw, self._reader, quotas, self._starts, self._examples, [self._seed, number])
        X, *others = zip(*drawn.values(), strict=True)
        y, weights, rows = (None if each[0] is None else np.concatenate(each) for each in others)
        return _Sample(scipy.sparse.vstack(X, "csr") if scipy.sparse.issparse(X[0]) else np.vstack(X), y, weights, rows)  # type: ignore[arg-type]


def _usable_bytes(host: Host) -> float:
    """A host that has filled its room with partitions is well past that, by what reading them left behind."""
    return _MEMORY_SHARE * host.resources.memory_limit / (1 if host.resources.has_room() else 2)


def _describe(partition: Partition) -> tuple[int, int, float, int]:
    X, n_rows = partition.X, partition.n_rows
    stays_sparse = scipy.sparse.issparse(X) and not is_well_filled(X)
    n_bytes = 12 * X.nnz + 16 * n_rows if stays_sparse else 8 * (X.shape[1] + 2) * n_rows
    return n_rows, partition.n_with_weight, partition.weight, n_bytes


def _first_of_each_class(partition: Partition, starts: dict[int, int]) -> dict[Any, int]:
    labels, classes = encode_labels(partition.y.reshape(partition.n_rows, -1))
    return {
        (output, label): starts[partition.index] + row
        for output, own in enumerate(classes)
        for label, row in zip(own.tolist(), np.unique(labels[:, output], return_index=True)[1].tolist(), strict=True)
    }


def _earlier(one: dict[Any, int], other: dict[Any, int]) -> dict[Any, int]:
    return other | {key: min(row, other.get(key, row)) for key, row in one.items()}


def _draw(partition: Partition, model: Any, quotas: Any, starts: dict[int, int], examples: Any, seed: list[int]) -> Any:
    X, rows, start = partition.X, np.arange(partition.n_rows), starts[partition.index]
    if quotas is not None:
        eligible = rows if partition.weights is None else np.flatnonzero(partition.weights)
        drawn = np.random.default_rng([*seed, partition.index]).choice(eligible, quotas[partition.index], replace=False)
        rows = np.union1d(drawn, examples[(start <= examples) & (examples < start + partition.n_rows)] - start)
        X = take_rows(X, rows)
    if not len(rows):
        return None
    y, weights = (None if each is None else each[rows] for each in (partition.y, partition.weights))
    return read_table(model, X, model._categories)[0], y, weights, rows + start


def fit_forest(model: Any, shards: Shards, _dtype: type) -> None:
    model._check_sampling()
    n_kept, before = model._count_kept_members(), shallow_copy(model)
    sampler = _Sampler(shards, model, n_kept > 0)
    size = _rows_per_sample(model, sampler)
    if model.oob_score and size < sampler.n_given:
        raise ValueError(f"On Dask, oob_score needs all rows to fit on each worker, but only {size} do.")
    parts, sample = _grow_parts(model, shards, sampler, size, n_kept)
    for name in OOB_ATTRIBUTES if parts or model.oob_score else ():
        vars(model).pop(name, None)
    training = model._training_on(_by_column(sample.X), sample.y, sample.weights)  # Every sample has all classes.
    model._check_targets_match(before, n_kept)
    if parts:
        vars(model).update({key: value for key, value in vars(parts[0]).items() if key in _OF_ANY_PART})
    else:
        model._new_seeds(n_kept)  # It warns.
    model._extend_members(n_kept, estimators_=[member for part in parts for member in part.estimators_])
    if model.oob_score:
        model._score_out_of_bag(training)


def _rows_per_sample(model: Any, sampler: _Sampler) -> int:
    leaf_bytes = model.n_estimators * (_BYTES_PER_LEAF + 8 * sampler.n_classes)
    most_leaves = min(model.max_leaf_nodes or MAX_SIDE, 2 ** min(model.max_depth or 31, 31))
    return sampler.most_rows(leaf_bytes / count_rows(model.min_samples_leaf, sampler.n_rows), leaf_bytes * most_leaves)


def _grow_parts(model: Any, shards: Shards, sampler: _Sampler, size: int, n_kept: int) -> tuple[list[Any], _Sample]:
    """Return forests that hold the new trees in order, and the last sample."""
    grower, n_trees = reading.blank(model), model.n_estimators - n_kept
    if size < sampler.n_given and model.max_samples is not None:
        grower.max_samples = min(count_draws(model.max_samples, sampler.n_rows, np.array([sampler.weight])), size)
    grower.random_state, grower.is_categorical_ = check_random_state(model.random_state), model.is_categorical_
    n_samples = min(math.ceil(sampler.n_given / size), max(n_trees // (shards.n_hosts * _TREES_PER_SAMPLE_AND_HOST), 1))
    ends = n_kept + np.arange(n_samples * shards.n_hosts + 1) * n_trees // (n_samples * shards.n_hosts)
    parts: dict[int, Any] = {}
    for number in range(n_samples):
        sample, own_ends = sampler.draw(size, number), ends[number * shards.n_hosts :].tolist()
        parts |= shards.on_hosts(_grow, grower, sample, own_ends, sampler.n_given, merge=operator.or_)
    return [parts[first] for first in sorted(parts)], sample


def _by_column(X: Any) -> Any:
    return scipy.sparse.csc_array(X) if scipy.sparse.issparse(X) else X


def _grow(host: Host, grower: Any, sample: _Sample, ends: list[int], n_given: int) -> dict[int, Any]:
    """Grow this host's share of the trees, from the seeds that they would have in memory."""
    (first, stop), model = ends[host.rank : host.rank + 2], copy.deepcopy(grower)
    if first == stop:
        return {}
    model.random_state.randint(MAX_SEED, size=first)
    model.n_estimators = stop - first
    model._add_members(0, model._training_on(_by_column(sample.X), sample.y, sample.weights), UNWATCHED)
    sampling = model.estimators_[0]._sampling  # All members share it.
    if len(sample.rows) < n_given:
        kept_rows = sampling["kept_rows"]
        sampling.update(kept_rows=sample.rows if kept_rows is None else sample.rows[kept_rows], n_given=n_given)
    return {first: model}


def fit_isolation(model: Any, shards: Shards, _dtype: type) -> None:
    """Its trees are small, so one host grows all."""
    n_kept = model._count_kept_members()
    sampler = _Sampler(shards, model, n_kept > 0)
    n_each = model._count_samples(sampler.n_rows)
    sample = sampler.draw(min(max(_ROWS_FOR_AN_OFFSET, model.n_estimators * n_each), sampler.most_rows()), 0)
    model.max_samples_ = min(n_each, len(sample.rows) if sample.weights is None else np.count_nonzero(sample.weights))
    model._add_members(n_kept, sample.X, sample.weights, UNWATCHED)
    model.estimators_samples_[n_kept:] = [
        sample.rows[each].astype(np.int32) for each in model.estimators_samples_[n_kept:]
    ]
