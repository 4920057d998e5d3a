"""Choosing bins for rows that lie in shards, from a summary of each column: some values, and how many rows each has."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.random import GOLDEN_SHARE
from fastml._engines.boosting.columns import BYTE_BINS, Columns, Rows
from fastml._engines.boosting.edges import choose_edges, dense_keys

_MOST_VALUES, _VALUES_PER_COLUMN = 1 << 22, (1 << 11, 1 << 15)  # Over all partitions.
_MOST_UNFOLDED = 1 << 20

type Summary = tuple[NDArray[np.float64], NDArray[np.int64]]


def summarise(rows: Rows, is_categorical: NDArray[np.bool_], n_all: int, index: int) -> list[Summary]:
    """Summarise a partition's training rows, out of `n_all`. Columns with few distinct values are listed exactly."""
    n_values = min(max(_MOST_VALUES // len(is_categorical), _VALUES_PER_COLUMN[0]), _VALUES_PER_COLUMN[1])
    size, summaries = math.ceil(n_values * rows.n_training / n_all), []
    values = np.empty(rows.n_training, rows.float_type())  # Dask's workers would hand each copy back to the system.
    for first in range(0, len(is_categorical), 16):
        for feature, column in enumerate(rows.columns(slice(first, first + 16)), first):
            values[:] = column[: rows.n_training]
            values.sort()
            ordered = values[: values.searchsorted(values.dtype.type(np.nan))]
            is_last = np.append(ordered[1:] != ordered[:-1], True)[: len(ordered)]
            if is_categorical[feature] or np.count_nonzero(is_last) <= max(size, BYTE_BINS):
                ends = np.flatnonzero(is_last) + 1
                picks = ends - 1
            else:
                ends = _group_ends(len(ordered), size)
                # If all partitions took the middle of each group, their values would bunch.
                picks = ends - 1 - (np.diff(ends, prepend=0) * ((0.5 + index * GOLDEN_SHARE) % 1)).astype(np.intp)
            summaries.append((ordered[picks].astype(np.float64), np.diff(ends, prepend=0)))
    return summaries


@functools.lru_cache(1)
def _group_ends(n_rows: int, n_groups: int) -> NDArray[np.intp]:
    """Groups halve toward both ends, as bins do."""
    tails = 1 << np.arange((n_rows // n_groups).bit_length())
    ends = np.unique(np.concatenate([np.arange(1, n_groups + 1) * n_rows // n_groups, tails, n_rows - tails]))
    return ends[ends > 0]


def merge_summaries(one: list[Summary], other: list[Summary]) -> list[Summary]:
    """Their order has no effect on the bins, so neither has the placing of the partitions."""
    return [_merged(*pair) for pair in zip(one, other, strict=True)]


def _merged(one: Summary, other: Summary) -> Summary:
    values, counts = np.concatenate([one[0], other[0]]), np.concatenate([one[1], other[1]])
    order = values.argsort(kind="stable")
    firsts = np.flatnonzero(np.append(True, values[order[1:]] != values[order[:-1]])[: len(order)])
    return values[order[firsts]], np.add.reduceat(counts[order], firsts)


class SharedColumns(Columns):
    """Bins that all partitions use. `for_rows` returns a copy with keys."""

    def __init__(
        self, summaries: list[Summary], n_rows: int, is_categorical: NDArray[np.bool_], max_bins: int, min_leaf: int
    ) -> None:
        super().__init__(Rows(np.empty((0, len(summaries))), None, 0), is_categorical, max_bins, min_leaf, False)
        self.n_counted = n_rows
        self.first_used_bins = np.array([counts.sum() == n_rows for _, counts in summaries], np.int64)
        for feature, (values, counts) in enumerate(summaries):
            if is_categorical[feature]:
                kept = self._choose_categories(feature, np.bincount(values.astype(np.intp), counts).astype(np.int64))
                self.first_used_bins[feature] *= len(kept) == len(values)
            else:
                self._choose_edges(feature, values, counts)
        self._gather_descriptions()

    def _choose_edges(self, feature: int, values: NDArray[np.float64], counts: NDArray[np.int64]) -> None:
        scale = min(_MOST_UNFOLDED / self.n_counted, 1.0)
        ordered = values.repeat(np.rint(counts * scale).astype(np.intp).clip(1))
        starts, min_leaf = np.array([0, len(ordered)]), math.ceil(self._min_leaf * scale)
        edges = choose_edges(ordered, starts, len(ordered), self._max_bins, min_leaf)
        sizes = np.bincount(edges.edges[1 : edges.bin_starts[1]].searchsorted(values) + 1, counts, 1)
        sizes[0] = self.n_counted - counts.sum()
        edges.commonest_bins[0], edges.commonest_counts[0] = sizes.argmax(), sizes.max()
        self._note(np.array([feature]), edges)

    def for_rows(self, rows: Rows, n_threads: int) -> Columns:
        columns: Any = object.__new__(SharedColumns)
        vars(columns).update(vars(self), rows=rows, keys_row=self.keys_row.copy(), values_row=self.values_row.copy())
        columns.value_strides = 1, len(rows)
        columns._fill_keys(n_threads)
        return columns

    def _bin_dense_columns(self, some: slice) -> None:
        for feature, column in zip(self.dense_features[some], self.rows.columns(some), strict=True):
            edges = self.edges[self.first_bins[feature] :][: self.n_bins[feature]]
            if self.is_categorical[feature]:
                self._key_categories(
                    feature, np.nan_to_num(column + 1, nan=0).astype(np.intp), edges[1:].astype(np.intp)
                )
            else:
                dense_keys(column[None], edges, np.array([0, len(edges)]), self.keys[feature])
