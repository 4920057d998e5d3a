"""Arranging binned columns into the lanes, tiles and bands that histograms are built from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Bytes, Int32s, Int64s, as_records
from fastml._core.simd import LANES, padded
from fastml._core.threads import map_tasks
from fastml._engines.boosting.columns import BYTE_BINS, MOSTLY_CONSTANT, Columns
from fastml._engines.boosting.state import BIN_WORDS, NONE, SLAB_LANES, Band, Bins, Lane, Tile

# In units of one dense lane's cost per row.
_COST_OF_A_BAND = 10
_COST_OF_AN_ENTRY = 3
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_BAND_WORDS = 1 << 15  # So that a band's cells stay in the cache.
_ENTRIES_PER_BAND = 12  # Per row. A band with fewer is mostly overhead.


def lay_out(columns: Columns, directions: NDArray[Any], min_leaf: int, n_threads: int) -> tuple[Bins, list[Band]]:
    """Return the table, and the bands that must outlive it."""
    n_rows, (dense, listed, wide) = columns.rows.n_training, _group_features(columns, min_leaf)
    groups = [dense, listed, *wide[:, None]]
    features = np.concatenate([np.pad(each, (0, -len(each) % LANES), constant_values=NONE) for each in groups])
    lanes, tiles = _describe_lanes(columns, features)
    lane_of = np.full(len(directions), NONE, np.int32)
    lane_of[features[features != NONE]] = np.flatnonzero(features != NONE)
    bins = Bins(
        n_rows=n_rows,
        n_features=len(directions),
        lanes=lanes,
        lane_of=lane_of,
        directions=directions[features].astype(np.float64),
        tiles=tiles,
        n_words=int(tiles["n_words"].sum()),
        cells_per_row=len(dense) + _COST_OF_AN_ENTRY * (len(wide) + columns.n_uncommon[listed].sum() / n_rows),
        edges=columns.edges,
        is_mixed=columns.is_mixed,
        n_dense_lanes=len(dense),
        keys=columns.keys,
        **{f"{columns.values.dtype}s": columns.values},
    )
    if len(columns.sparse_features):
        bins.stored_rows = columns.stored.indices.astype(np.int32, copy=False)
        bins.stored_values = np.ascontiguousarray(columns.stored.data, np.float64)
    if n_rows * len(features) < 1 << 18:
        n_threads = 0
    _add_row_copy(bins, columns.keys_row[dense] * len(columns.rows), n_threads)
    spans = list(_band_spans(columns, bins, n_threads))
    bands = map_tasks(lambda span: _fill_band(columns, bins, *span), spans, n_threads)
    if bands:
        bins.bands = as_records(bands)
    return bins, bands


def _group_features(columns: Columns, min_leaf: int) -> tuple[NDArray[Any], ...]:
    """Return the dense, listed and wide features, each with like numbers of bins side by side."""
    shares, features = columns.n_uncommon / columns.rows.n_training, np.argsort(-columns.n_bins, kind="stable")
    features = features[columns.n_uncommon[features] >= min_leaf]
    is_wide = columns.n_bins[features] > BYTE_BINS
    is_listed = (shares[features] <= MOSTLY_CONSTANT) & ~is_wide
    saving = (1 - _COST_OF_AN_ENTRY * shares[features[is_listed]]).sum()
    if saving < _COST_OF_A_BAND and not len(columns.sparse_features):
        is_listed[:] = False
    return _spread_tiles(features[~is_listed & ~is_wide]), features[is_listed], features[is_wide]


def _spread_tiles(features: NDArray[Any]) -> NDArray[Any]:
    """Mix large tiles and small ones, so that each thread's stretch of them takes about as long."""
    n_whole = len(features) // LANES
    order = np.argsort(np.arange(n_whole) * _GOLDEN_RATIO % 1).argsort()
    return np.concatenate([features[: n_whole * LANES].reshape(-1, LANES)[order].ravel(), features[n_whole * LANES :]])


def _describe_lanes(columns: Columns, features: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    lanes, tiles = np.zeros(len(features), Lane.dtype()), np.zeros(len(features) // LANES, Tile.dtype())
    is_used, n_all_rows = features != NONE, len(columns.rows)
    lanes["feature"], lanes["first_bin"] = features, columns.first_bins[features]
    lanes["n_bins"] = np.where(is_used, columns.n_bins[features], 1)
    lanes["default_bin"] = is_used * columns.commonest_bins[features]
    lanes["is_categorical"] = is_used & columns.is_categorical[features]
    keys_rows, values_rows = columns.keys_row[features], columns.values_row[features]
    lanes["keys_start"] = np.where((keys_rows != NONE) & (values_rows == NONE), keys_rows * n_all_rows, NONE)
    lanes["values_start"] = values_rows * n_all_rows
    lanes["is_sparse"] = is_sparse = is_used & (keys_rows == NONE) & (values_rows == NONE)
    if is_sparse.any():
        lanes["values_start"][is_sparse] = columns.stored.indptr[features[is_sparse]]
        lanes["values_stop"][is_sparse] = columns.stored.indptr[features[is_sparse] + 1]
    n_bins = lanes["n_bins"][::LANES]
    tiles["is_wide"] = n_bins > BYTE_BINS
    tiles["n_words"] = np.where(tiles["is_wide"], -(-n_bins // LANES), n_bins) * BIN_WORDS
    tiles["first_word"] = tiles["n_words"].cumsum() - tiles["n_words"]
    tiles["has_categories"] = lanes["is_categorical"].reshape(-1, LANES).any(axis=1)
    lanes["first_word"] = (tiles["first_word"][:, None] + 2 * np.arange(LANES)).ravel()
    return lanes, tiles


def _add_row_copy(bins: Bins, key_starts: NDArray[Any], n_threads: int) -> None:
    n_whole, n_last = divmod(max(len(key_starts) - 1, 0), SLAB_LANES)
    bins.last_slab_stride = max(4, 1 << n_last.bit_length())  # So that no row straddles a cache line.
    bins.by_row = padded(bins.n_rows * (n_whole * SLAB_LANES + bins.last_slab_stride), np.uint8)
    step = 1 << 16

    def copy(corner: tuple[int, int]) -> None:
        lane, row = corner
        stride = SLAB_LANES if lane + SLAB_LANES < len(key_starts) else bins.last_slab_stride
        target = bins.by_row[lane * bins.n_rows :][row * stride : min(row + step, bins.n_rows) * stride]
        _transpose(bins.keys, key_starts[lane : lane + SLAB_LANES] + row, stride, target)

    corners = [(lane, row) for lane in range(0, len(key_starts), SLAB_LANES) for row in range(0, bins.n_rows, step)]
    map_tasks(copy, corners, n_threads)


@kernel
def _transpose(keys: Bytes, starts: Int64s, stride: int, target: Bytes) -> None:
    n_rows = len(target) // stride
    for first in range(0, n_rows, 256):
        for lane in range(len(starts)):
            for row in range(first, min(first + 256, n_rows)):
                target[row * stride + lane] = keys[starts[lane] + row]


def _band_spans(columns: Columns, bins: Bins, n_threads: int) -> Iterator[tuple[int, int]]:
    """Yield each band's first and stop tile."""
    features, first = bins.lanes["feature"], -(-bins.n_dense_lanes // LANES)
    entries = ((features != NONE) * columns.n_uncommon[features]).reshape(-1, LANES).sum(axis=1) / bins.n_rows
    tiles = list(zip(entries.tolist(), bins.tiles["n_words"].tolist(), bins.tiles["is_wide"].tolist(), strict=True))
    n_entries = n_words = 0
    fair_share = bins.tiles["n_words"][first:].sum() / max(n_threads, 1)
    for tile in range(first, len(tiles)):
        n_entries, n_words = n_entries + tiles[tile][0], n_words + tiles[tile][1]
        is_full = n_words >= min(_BAND_WORDS, fair_share) and (n_entries >= _ENTRIES_PER_BAND or n_words >= fair_share)
        if is_full or tile + 1 == len(tiles) or tiles[tile + 1][2]:
            yield first, tile + 1
            first, n_entries, n_words = tile + 1, 0, 0


def _fill_band(columns: Columns, bins: Bins, first_tile: int, stop_tile: int) -> Band:
    lanes, n_rows = bins.lanes[first_tile * LANES : stop_tile * LANES], bins.n_rows
    if bins.tiles["is_wide"][first_tile]:
        keys = columns.values[columns.values_row[lanes["feature"][0]], :n_rows].astype(np.int32)
        return Band(first_tile=first_tile, stop_tile=stop_tile, row_starts=np.arange(n_rows + 1), words=2 * keys)
    # A counting sort by row: the first pass counts, and the second moves each row's cursor to its end.
    cursors = np.zeros(n_rows + 2, np.int64)
    for rows, words in _entries(columns, lanes):
        _deal(rows, words, cursors[2:], words[:0])
    placed = np.empty(np.cumsum(cursors, out=cursors)[-1], np.int32)
    for rows, words in _entries(columns, lanes):
        _deal(rows, words, cursors[1:], placed)
    return Band(first_tile=first_tile, stop_tile=stop_tile, row_starts=cursors, words=placed)


def _entries(columns: Columns, lanes: NDArray[Any]) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int32]]]:
    """Yield rows, and the words that they add to."""
    first_words, is_sparse = (lanes["first_word"] - lanes["first_word"][0]).astype(np.int32), lanes["is_sparse"]
    for lane in np.flatnonzero(~is_sparse & (lanes["feature"] != NONE)):
        keys = columns.keys[columns.keys_row[lanes["feature"][lane]], : columns.rows.n_training]
        rows = np.flatnonzero(keys != int(lanes["default_bin"][lane]))
        yield rows.astype(np.int32), first_words[lane] + keys.take(rows) * np.int32(BIN_WORDS)
    if is_sparse.any():
        some = columns.listed[:, columns.sparse_features.searchsorted(lanes["feature"][is_sparse])]
        yield some.indices.astype(np.int32), first_words[is_sparse].repeat(np.diff(some.indptr)) + some.data * BIN_WORDS


@kernel
def _deal(rows: Int32s, words: Int32s, cursors: Int64s, placed: Int32s) -> None:
    for i in range(len(rows)):
        if len(placed):
            placed[cursors[rows[i]]] = words[i]
        cursors[rows[i]] += 1
