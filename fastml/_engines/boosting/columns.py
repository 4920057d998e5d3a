"""From X to each column's bins."""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.threads import map_tasks
from fastml._engines.boosting.edges import Edges, choose_edges, dense_keys, sparse_keys
from fastml._engines.boosting.state import NONE
from fastml._engines.trees.encoding import contiguous_columns
from fastml._engines.trees.problem import Matrix

MOSTLY_CONSTANT = 0.25  # Columns with a smaller share of rows outside their commonest bin may be listed.
MAX_CATEGORIES = 1 << 16  # Rarer ones count as missing.
BYTE_BINS = 256
_CELLS_PER_BLOCK = 1 << 16
_MAX_COPIED_BYTES = 1 << 28  # A copy by column is faster to read than a table by row.


@dataclasses.dataclass
class Rows:
    """The rows to train on, and then those to validate on."""

    X: Matrix
    order: NDArray[Any] | None  # Which rows of X, if not all in turn.
    n_training: int
    more: Matrix | None = None  # Validation rows from another table.

    def __len__(self) -> int:
        n_own = self.X.shape[0] if self.order is None else len(self.order)
        return n_own + (0 if self.more is None else self.more.shape[0])

    def original(self, places: NDArray[Any]) -> NDArray[Any]:
        """Return the rows of X that stand at these places."""
        return places if self.order is None else self.order[places]

    def float_type(self) -> np.dtype[Any]:
        tables = [self.X] if self.more is None else [self.X, self.more]
        return np.dtype("f4" if all(np.can_cast(each.dtype, "f4") for each in tables) else "f8")

    def columns(self, features: slice) -> NDArray[Any]:
        """Return some columns as contiguous rows of floats."""
        block = _dense_columns(self.X, features)
        if self.order is not None:
            block = block.take(self.order, axis=1)
        if self.more is not None:
            block = np.hstack([block, _dense_columns(self.more, features)])
        return np.require(block, self.float_type(), ["C", "A"])


def _dense_columns(X: Matrix, features: slice) -> NDArray[Any]:
    return X[:, features].T.toarray() if scipy.sparse.issparse(X) else contiguous_columns(X, features)


class Columns:
    """Bin all columns. Those that a sparse X mostly leaves out stay sparse; the others become dense.

    `keeps_values` asks for the dense numeric columns' values besides their bins.
    """

    first_used_bins: NDArray[np.int64] | None = None  # For shards: 0 where values are missing, and otherwise 1.

    def __init__(
        self, rows: Rows, is_categorical: NDArray[np.bool_], max_bins: int, min_leaf: int, keeps_values: bool
    ) -> None:
        self.rows, self.is_categorical = rows, is_categorical
        self.n_counted = rows.n_training  # The rows that the bins were chosen from.
        self._max_bins, self._min_leaf, self._keeps_values = max_bins, min_leaf, keeps_values
        n_features = len(is_categorical)
        self.n_bins, self.first_bins, self.commonest_bins, self.n_uncommon = np.zeros((4, n_features), np.int64)
        self.dense_features, self.sparse_features = np.arange(n_features), np.arange(0)
        self.keys_row, self.values_row = np.full((2, n_features), NONE)
        self.value_strides = 1, len(rows)
        self._described: list[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]] = []

    def bin(self, n_threads: int) -> None:
        if scipy.sparse.issparse(self.rows.X):
            self._bin_sparse_columns()
        self._fill_keys(n_threads)
        self._gather_descriptions()

    def _fill_keys(self, n_threads: int) -> None:
        n_dense, n_rows = len(self.dense_features), len(self.rows)
        self.keys_row[self.dense_features] = range(n_dense)
        self.keys = np.empty((n_dense, n_rows), np.uint8)
        self._place_values()
        step = max(min(n_dense // (4 * n_threads), 16), _CELLS_PER_BLOCK // n_rows, 1)
        blocks = [slice(start, start + step) for start in range(0, n_dense, step)]
        map_tasks(self._bin_dense_columns, blocks, n_threads if len(blocks) > 1 else 0)

    def _gather_descriptions(self) -> None:
        features, edges, is_mixed = map(np.concatenate, zip(*self._described, strict=True))
        self.first_bins[features] = np.cumsum(self.n_bins[features]) - self.n_bins[features]
        self.edges, self.is_mixed = edges, is_mixed

    def _place_values(self) -> None:
        """Set `values`, and its steps between rows and between columns."""
        X, dtype, n_rows = self.rows.X, self.rows.float_type(), len(self.rows)
        may_need = self.dense_features[self.is_categorical[self.dense_features] | self._keeps_values]
        self.values_row[may_need] = range(len(may_need))
        is_readable = isinstance(X, np.ndarray) and X.dtype == dtype and X.flags.forc and X.flags.aligned
        self.reads_table = (
            is_readable
            and self._keeps_values
            and self.rows.more is None
            and not self.is_categorical.any()
            and (X.flags.f_contiguous or X.nbytes > _MAX_COPIED_BYTES)
        )
        if self.reads_table:
            self.values, self.value_strides = (X, (X.shape[1], 1)) if X.flags.c_contiguous else (X.T, (1, len(X)))
        else:  # Room for every column that could need it. Pages that stay unused are never touched.
            self.values = np.empty((len(may_need), n_rows), dtype)

    def _bin_sparse_columns(self) -> None:
        X, order, n_training, more = self.rows.X, self.rows.order, self.rows.n_training, self.rows.more
        X = X if order is None else X[order]
        X = scipy.sparse.csc_array(X if more is None else scipy.sparse.vstack([X, scipy.sparse.csr_array(more)]))
        X.sort_indices()
        training = X[:n_training] if n_training < X.shape[0] else X
        n_stored = np.diff(training.indptr)
        is_dense = n_stored > MOSTLY_CONSTANT * n_training
        self.dense_features = np.flatnonzero(is_dense)
        self.sparse_features = np.flatnonzero(~is_dense & (n_stored >= self._min_leaf))
        self.rows = Rows(X[:, self.dense_features], None, n_training)
        self.stored, self.listed = X, training[:, self.sparse_features]
        values, starts = self.listed.data.astype(np.float64), self.listed.indptr
        ordered = values.copy()
        for start, stop in zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True):
            ordered[start:stop].sort()
        edges = choose_edges(ordered, starts, n_training, self._max_bins, self._min_leaf)
        self.listed.data = np.empty(len(values), np.int32)
        sparse_keys(edges, values, self.listed.data)
        self._note(self.sparse_features, edges)

    def _bin_dense_columns(self, some: slice) -> None:
        block, features, n_training = self.rows.columns(some), self.dense_features[some], self.rows.n_training
        is_categorical = self.is_categorical[features]
        for index in np.flatnonzero(is_categorical):
            self._bin_categories(features[index], block[index])
        # Runs of numeric columns are binned together, unless a sorted copy of them would be large.
        step, start = max(1, _CELLS_PER_BLOCK // n_training), 0
        for end in [*np.flatnonzero(is_categorical), len(features)]:
            for first in range(start, end, step):
                run = slice(first, min(first + step, end))
                ordered = np.sort(block[run, :n_training])
                starts = np.arange(len(ordered) + 1) * n_training
                edges = choose_edges(ordered, starts, n_training, self._max_bins, self._min_leaf)
                dense_keys(block[run], edges.edges, edges.bin_starts, self.keys[some][run])
                self._note(features[run], edges)
                if self._keeps_values and not self.reads_table:
                    self.values[some][run] = block[run]
            start = end + 1

    def _bin_categories(self, feature: int, column: NDArray[Any]) -> None:
        shifted = np.nan_to_num(column + 1, nan=0).astype(np.intp)
        kept = self._choose_categories(feature, np.bincount(shifted[: self.rows.n_training])[1:])
        self._key_categories(feature, shifted, kept)

    def _choose_categories(self, feature: int, counts: NDArray[Any]) -> NDArray[np.intp]:
        """Return those that get a bin."""
        kept = np.flatnonzero(counts)
        if len(kept) >= BYTE_BINS:  # Then a category of one row, such as an id, isn't worth its cell.
            kept = np.sort(np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts > 1), MAX_CATEGORIES)])
        sizes = np.append(self.n_counted - counts[kept].sum(), counts[kept])
        self.n_bins[feature], self.commonest_bins[feature] = len(sizes), sizes.argmax()
        self.n_uncommon[feature] = self.n_counted - sizes.max()
        self._described.append((np.array([feature]), np.append(np.nan, kept), np.zeros(len(sizes), np.uint8)))
        return kept

    def _key_categories(self, feature: int, shifted: NDArray[np.intp], kept: NDArray[np.intp]) -> None:
        """`shifted` is each row's category plus 1, or 0 if that is missing."""
        key_of = np.zeros(max(shifted.max(), kept.max(initial=0) + 1) + 1, np.int32)
        key_of[kept + 1] = range(1, len(kept) + 1)
        if len(kept) >= BYTE_BINS:
            self.values[self.values_row[feature]], self.keys_row[feature] = key_of.take(shifted), NONE
        else:
            self.keys[self.keys_row[feature]], self.values_row[feature] = key_of.take(shifted), NONE

    def _note(self, features: NDArray[Any], edges: Edges) -> None:
        self.n_bins[features], self.commonest_bins[features] = np.diff(edges.bin_starts), edges.commonest_bins
        self.n_uncommon[features] = self.n_counted - edges.commonest_counts
        n_used = edges.bin_starts[-1]
        self._described.append((features, edges.edges[:n_used], edges.is_mixed[:n_used]))
