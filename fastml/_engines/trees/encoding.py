"""Building the table of keys that all trees of a fit share."""

import threading
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.simd import load_word, store_word
from fastml._core.memory import Bytes, Int32s
from fastml._core.threads import Cancellation, map_tasks
from fastml._engines.trees.ranking import rank_values, spread_by_value
from fastml._engines.trees.state import NO_KEY, Column, Table

_WORD = 4  # Keys are read and written four bytes at a time, so their buffers end in spare bytes.
_CELLS_WORTH_A_THREAD = 1 << 16


def encode_dense(X: NDArray[Any], is_categorical: NDArray[np.bool_], by_value: bool, n_threads: int) -> Table:
    """Store each column's keys in as few bytes as they need. `by_value` spaces them for random cuts."""
    n_rows, n_features = X.shape
    columns = np.zeros(n_features, Column.dtype())
    columns["is_categorical"] = is_categorical
    # Room for the widest keys. The pages that narrower ones leave unused are never touched.
    data = np.empty(n_features * (n_rows + 1) * _WORD, np.uint8)
    lock, used, cancellation = threading.Lock(), 0, Cancellation()

    def encode_block(features: range) -> None:
        nonlocal used
        for feature, values in zip(features, _contiguous_columns(X, features), strict=True):
            if cancellation.requested:
                return
            keys, top_key, has_missing = _keys_of(values, is_categorical[feature], by_value)
            width = max(1, (top_key.bit_length() + 7) // 8)
            with lock:
                start, used = used, used + n_rows * width + _WORD
            _write_keys(keys, width, data[start:])
            column = columns[feature]
            column["start"], column["width"] = start, width
            column["missing_key"] = top_key if has_missing else NO_KEY

    step = int(np.clip(n_features // (8 * n_threads), 1, 16))
    blocks = [range(start, min(start + step, n_features)) for start in range(0, n_features, step)]
    map_tasks(encode_block, blocks, n_threads if n_rows >= 4096 and X.size >= _CELLS_WORTH_A_THREAD else 0, cancellation)
    return Table(columns=columns, by_column=data[:used])


def _contiguous_columns(X: NDArray[Any], features: range) -> NDArray[Any]:
    block = X[:, features.start : features.stop].T
    if block.strides[1] == block.itemsize or len(features) == 1:
        return block
    # NumPy transposes a row at a time, which is fast only while the piece stays in the cache.
    result, step = np.empty(block.shape, block.dtype), 256
    for start in range(0, len(X), step):
        result[:, start : start + step] = block[:, start : start + step]
    return result


def _keys_of(values: NDArray[Any], is_categorical: bool, by_value: bool) -> tuple[NDArray[np.int32], int, bool]:
    """Return the keys, the top key, and whether that stands for missing values."""
    if is_categorical:  # Category numbers are keys already.
        is_missing = np.isnan(values)
        top_key = int(np.fmax.reduce(values, initial=-1)) + int(is_missing.any())
        return np.where(is_missing, top_key, values).astype(np.int32), top_key, bool(is_missing.any())
    keys, distinct = rank_values(values)
    top_key = len(distinct) - 1
    if by_value:
        spread = spread_by_value(distinct, np.array([0, len(distinct)]))
        keys, top_key = spread.take(keys), int(spread[-1])
    return keys, top_key, bool(np.isnan(distinct[-1]))


def add_row_copy(table: Table, n_rows: int, n_threads: int) -> None:
    """Also lay a dense table out by row, if it is too large for scattered reads to hit the cache."""
    widths = table.columns["width"]
    table.columns["row_offset"] = widths.cumsum() - widths
    table.row_width = int(widths.sum()) + _WORD - int(widths[-1])
    table.by_row = np.empty(n_rows * table.row_width, np.uint8)
    table.by_row_below = n_rows // 32
    step = max(64, (1 << 22) // table.row_width)
    map_tasks(
        lambda start: _copy_by_row(table, len(widths), start, min(start + step, n_rows)),
        range(0, n_rows, step),
        n_threads if n_rows > step else 0,
    )


def encode_sparse(X: scipy.sparse.csc_array, by_value: bool) -> Table:
    """Give the stored entries the keys that they would have in a dense table. X must be canonical."""
    n_rows, n_features = X.shape
    n_stored = np.diff(X.indptr)
    with_zeros = np.flatnonzero(n_stored < n_rows)
    # All columns are ranked at once, as there may be millions: by value, then by (column, value).
    value_ranks, values = rank_values(np.concatenate([X.data, np.zeros(len(with_zeros))]))
    features = np.concatenate([np.arange(n_features).repeat(n_stored), with_zeros])
    pairs, keys = np.unique(features * len(values) + value_ranks, return_inverse=True)
    starts = pairs.searchsorted(np.arange(n_features + 1) * len(values))
    distinct = values[pairs % len(values)]
    if by_value:
        column_keys = spread_by_value(distinct, starts)
    else:
        column_keys = (np.arange(len(pairs)) - starts[:-1].repeat(np.diff(starts))).astype(np.int32)
    columns = np.zeros(n_features, Column.dtype())
    columns["start"], columns["stop"], columns["missing_key"] = X.indptr[:-1], X.indptr[1:], NO_KEY
    columns["missing_key"] = np.where(np.isnan(distinct[starts[1:] - 1]), column_keys[starts[1:] - 1], NO_KEY)
    columns["zero_key"][with_zeros] = column_keys[keys[X.nnz :]]
    return Table(columns=columns, stored_rows=X.indices.astype(np.int32, copy=False), stored_keys=column_keys[keys[: X.nnz]])


@kernel
def _write_keys(keys: Int32s, width: int, data: Bytes) -> None:
    for row in range(len(keys)):
        store_word(data, row * width, keys[row])  # The next key overwrites the excess.


@kernel
def _copy_by_row(table: Table, n_features: int, start: int, stop: int) -> None:
    for first in range(start, stop, 64):
        for feature in range(n_features):
            column = table.columns[feature]
            for row in range(first, min(first + 64, stop)):
                word = load_word(table.by_column, column.start + row * column.width)
                store_word(table.by_row, row * table.row_width + column.row_offset, word)
