"""Building the table of keys that all trees of a fit share."""

import threading
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Bytes, Int32s, Records
from fastml._core.spans import load_word, store_word
from fastml._core.threads import Cancellation, map_tasks
from fastml._engines.trees.ranking import rank_columns, rank_values, spread_by_value
from fastml._engines.trees.state import NO_KEY, Column, Table

_ROW_SHARE = 32  # A node with less than one in this many rows reads the copy by row.
_WORD = 4  # Keys are read and written four bytes at a time, so their buffers end in spare bytes.
_MOST_SPARSE_VALUES = 2**31  # Their ranks are int32.
_LONG_COLUMN = 1 << 13
_CELLS_PER_BLOCK = 1 << 16


def encode_dense(X: NDArray[Any], is_categorical: NDArray[np.bool_], by_value: bool, n_threads: int) -> Table:
    """Store each column's keys in as few bytes as they need. `by_value` spaces them for random cuts."""
    n_rows, n_features = X.shape
    columns = np.zeros(n_features, Column.dtype())
    columns["is_categorical"] = is_categorical
    # Room for the widest keys. The pages that narrower ones leave unused are never touched.
    data = np.empty(n_features * (n_rows + 1) * _WORD, np.uint8)
    lock, used, cancellation = threading.Lock(), 0, Cancellation()

    def encode_block(features: slice) -> None:
        nonlocal used
        block, step = contiguous_columns(X, features), 1 if is_long else n_features
        for first in range(0, len(block), step):
            if cancellation.requested:
                return
            some = columns[features][first : first + step]
            keys = _keys_of(block[first : first + step], some, by_value)
            sizes = n_rows * some["width"].astype(np.int64) + _WORD
            with lock:
                start, used = used, used + int(sizes.sum())
            some["start"] = start + sizes.cumsum() - sizes
            _write_keys(keys, some, data)

    # Short columns are ranked many at a time, to spread Python's cost. Long ones are only transposed so.
    is_long = n_rows >= _LONG_COLUMN
    step = min(max(n_features // (8 * n_threads), 1), 16) if is_long else _CELLS_PER_BLOCK // n_rows
    blocks = [slice(start, start + step) for start in range(0, n_features, step)]
    map_tasks(encode_block, blocks, n_threads if X.size > _CELLS_PER_BLOCK else 0, cancellation)
    return Table(columns=columns, by_column=data[:used])


def contiguous_columns(X: NDArray[Any], features: slice) -> NDArray[Any]:
    """Return some columns as rows."""
    block = X[:, features].T
    if block.strides[1] == block.itemsize or len(block) == 1:
        return block
    # NumPy transposes a row at a time, which is fast only while the piece stays in the cache.
    result, step = np.empty(block.shape, block.dtype), max(256, (1 << 18) // X[0].nbytes)
    for start in range(0, len(X), step):
        result[:, start : start + step] = block[:, start : start + step]
    return result


def _keys_of(block: NDArray[Any], columns: NDArray[Any], by_value: bool) -> NDArray[np.int32]:
    """Return the keys of a block with a row per column, and note their widths and missing keys."""
    keys, distinct, starts = rank_values(block[0]) if block.shape[1] >= _LONG_COLUMN else rank_columns(block)
    top_keys, has_missing = np.diff(starts) - 1, np.isnan(distinct[starts[1:] - 1])
    if by_value:
        spread = spread_by_value(distinct, starts)
        keys, top_keys = spread.take(keys + starts[:-1, None] if len(keys) > 1 else keys), spread[starts[1:] - 1]
    for index in np.flatnonzero(columns["is_categorical"]):  # Category numbers are keys as they are.
        top_keys[index] = np.fmax.reduce(block[index], initial=-1) + has_missing[index]
        keys[index] = np.nan_to_num(block[index], nan=top_keys[index])
    columns["n_distinct"], columns["top_key"] = np.diff(starts), top_keys
    columns["width"] = 1 + np.searchsorted([2**8, 2**16, 2**24], top_keys, side="right")
    columns["missing_key"] = np.where(has_missing, top_keys, NO_KEY)
    return keys


def add_row_copy(table: Table, n_rows: int, n_threads: int) -> None:
    """Also lay a dense table out by row, for the scattered reads of small nodes."""
    widths = table.columns["width"]
    table.columns["row_offset"] = widths.cumsum() - widths
    table.row_width = int(widths.sum()) + _WORD - int(widths[-1])
    table.by_row = np.empty(n_rows * table.row_width, np.uint8)
    table.by_row_below = n_rows // _ROW_SHARE
    step = max(64, (1 << 22) // table.row_width)
    map_tasks(
        lambda start: _copy_by_row(table, len(widths), start, min(start + step, n_rows)),
        range(0, n_rows, step),
        n_threads if n_rows > step else 0,
    )


def encode_sparse(X: scipy.sparse.csc_array, by_row: scipy.sparse.csr_array, by_value: bool) -> Table:
    """Give the stored entries the keys that they would have in a dense table. X must be canonical."""
    n_rows, n_features = X.shape
    n_stored = np.diff(X.indptr)
    with_zeros = np.flatnonzero(n_stored < n_rows)
    # All columns are ranked at once, as there may be millions: by value, then by (column, value).
    (value_ranks,), values, _ = rank_values(np.concatenate([X.data, np.zeros(len(with_zeros))]))
    if len(values) > _MOST_SPARSE_VALUES:
        raise ValueError("A sparse X may hold at most 2**31 distinct values.")
    features = np.concatenate([np.arange(n_features).repeat(n_stored), with_zeros])
    pairs, keys = np.unique(features * len(values) + value_ranks, return_inverse=True)
    starts = pairs.searchsorted(np.arange(n_features + 1) * len(values))
    distinct = values[pairs % len(values)]
    if by_value:
        column_keys = spread_by_value(distinct, starts)
    else:
        column_keys = (np.arange(len(pairs)) - starts[:-1].repeat(np.diff(starts))).astype(np.int32)
    columns = np.zeros(n_features, Column.dtype())
    columns["start"], columns["stop"] = X.indptr[:-1], X.indptr[1:]
    columns["missing_key"] = np.where(np.isnan(distinct[starts[1:] - 1]), column_keys[starts[1:] - 1], NO_KEY)
    columns["zero_key"][with_zeros] = column_keys[keys[X.nnz :]]
    return Table(
        columns=columns,
        stored_rows=X.indices.astype(np.int32, copy=False),
        stored_keys=column_keys[keys[: X.nnz]],
        row_starts=by_row.indptr.astype(np.int64),
        row_features=by_row.indices.astype(np.int32, copy=False),
    )


@kernel
def _write_keys(keys: Int32s, columns: Records[Column], data: Bytes) -> None:
    n_rows = len(keys) // len(columns)
    for index in range(len(columns)):
        column = columns[index]
        for row in range(n_rows):  # The next key overwrites each one's excess bytes.
            store_word(data, column.start + row * column.width, keys[index * n_rows + row])


@kernel
def _copy_by_row(table: Table, n_features: int, start: int, stop: int) -> None:
    for first in range(start, stop, 64):
        for feature in range(n_features):
            column = table.columns[feature]
            for row in range(first, min(first + 64, stop)):
                word = load_word(table.by_column, column.start + row * column.width)
                store_word(table.by_row, row * table.row_width + column.row_offset, word)
