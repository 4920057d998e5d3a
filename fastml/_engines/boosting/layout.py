"""Arranging binned columns into the lanes, tiles and bands that histograms are built from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Bytes, Int32s, Int64s, Records, Struct, as_records
from fastml._core.random import GOLDEN_SHARE
from fastml._core.simd import LANES, padded
from fastml._core.threads import map_tasks
from fastml._engines.boosting.bundles import Bundle, find_bundles
from fastml._engines.boosting.columns import BYTE_BINS, MOSTLY_CONSTANT, Columns
from fastml._engines.boosting.state import BIN_WORDS, NONE, SLAB_LANES, Band, Bins, Lane, Link, Rules, Tile

# In units of one dense lane's cost per row.
_COST_OF_A_BAND = 10
_COST_OF_A_BAND_PER_LEAF = 8000  # Threads share small nodes less evenly by bands than by tiles.
_COST_OF_AN_ENTRY = 3
_BAND_WORDS = 1 << 15  # So that a band's cells stay in the cache.
_ENTRIES_PER_BAND = 12  # Per row. A band with fewer is mostly overhead.

Bundles = dict[int, Bundle]  # By a number below NONE, which stands in for a feature's.


def lay_out(columns: Columns, directions: NDArray[Any], rules: Rules, n_threads: int) -> Bins:
    n_rows, (dense, bundles, listed, wide) = columns.rows.n_training, _group_features(columns, rules)
    members = [_members_of(dense[first : first + LANES], bundles, columns) for first in range(0, len(dense), LANES)]
    groups = [np.pad(each, (0, -len(each) % LANES), constant_values=NONE) for each in (dense, *members, listed)]
    groups += [np.append(feature, [NONE] * (LANES - 1)) for feature in wide]
    features, group_stops = np.concatenate(groups), np.cumsum([len(each) // LANES for each in groups])
    lanes, tiles = _describe_lanes(columns, features, bundles)
    tiles["first_member"][: len(members)] = group_stops[: len(members)]
    tiles["stop_member"][: len(members)] = group_stops[1 : len(members) + 1]
    features = lanes["feature"]
    lane_of = np.full(len(directions), NONE, np.int32)
    lane_of[features[features != NONE]] = np.flatnonzero(features != NONE)
    bins = Bins(
        n_rows=n_rows,
        n_features=len(directions),
        lanes=lanes,
        lane_of=lane_of,
        directions=directions[features].astype(np.float64),
        tiles=tiles,
        links=_link_members(columns, bundles, dense, lanes, lane_of, tiles),
        n_words=int(tiles["n_words"].sum()),
        cells_per_row=len(dense)
        + _COST_OF_AN_ENTRY * (len(wide) + columns.n_uncommon[listed].sum() / columns.n_counted),
        edges=columns.edges,
        is_mixed=columns.is_mixed,
        n_dense_lanes=len(dense),
        keys=columns.keys,
        value_stride=columns.value_strides[0],
        **{f"{columns.values.dtype}s": columns.values},
    )
    if columns.reads_table and columns.rows.order is not None:
        bins.order = columns.rows.order.astype(np.int32, copy=False)
    if len(columns.sparse_features):
        bins.stored_rows = columns.stored.indices.astype(np.int32, copy=False)
        bins.stored_values = np.ascontiguousarray(columns.stored.data, np.float64)
    if n_rows * len(features) < 1 << 18:
        n_threads = 0
    dense_keys = [bundles[each].keys if each in bundles else columns.keys[columns.keys_row[each]] for each in dense]
    _add_row_copy(bins, dense_keys, n_threads)
    spans = list(_band_spans(columns, bins, group_stops[len(members)], n_threads))
    bands = map_tasks(lambda span: _fill_band(columns, bins, *span), spans, n_threads)
    if bands:
        bins.bands = as_records(bands)
    return bins


def _group_features(columns: Columns, rules: Rules) -> tuple[NDArray[Any], Bundles, NDArray[Any], NDArray[Any]]:
    """Return the dense features, the bundles among them, and the listed and the wide features.

    Each kind has like numbers of bins side by side.
    """
    shares, features = columns.n_uncommon / columns.n_counted, np.argsort(-columns.n_bins, kind="stable")
    features = features[columns.n_uncommon[features] >= rules.min_samples_leaf]
    found = find_bundles(columns, features, np.minimum(_COST_OF_AN_ENTRY * shares, 1), rules.max_leaves)
    bundles = {NONE - 1 - number: bundle for number, bundle in enumerate(found)}
    features = features[~np.isin(features, [member for bundle in found for member in bundle.members])]
    is_wide = columns.n_bins[features] > BYTE_BINS
    is_listed = (shares[features] <= MOSTLY_CONSTANT) & ~is_wide
    saving = (1 - _COST_OF_AN_ENTRY * shares[features[is_listed]]).sum()
    least = max(_COST_OF_A_BAND, _COST_OF_A_BAND_PER_LEAF * rules.max_leaves / columns.n_counted)
    if saving < least and not len(columns.sparse_features):
        is_listed[:] = False
    alone = features[~is_listed & ~is_wide]
    n_bins = np.array([*columns.n_bins[alone], *(len(bundle.patterns) for bundle in found)])
    dense = np.array([*alone, *bundles], np.intp)[np.argsort(-n_bins, kind="stable")]
    return _spread_tiles(dense), bundles, features[is_listed], features[is_wide]


def _spread_tiles(features: NDArray[Any]) -> NDArray[Any]:
    """Mix large tiles and small ones, so that each thread's stretch of them takes about as long."""
    n_whole = len(features) // LANES
    order = np.argsort(np.arange(n_whole) * GOLDEN_SHARE % 1).argsort()
    return np.concatenate([features[: n_whole * LANES].reshape(-1, LANES)[order].ravel(), features[n_whole * LANES :]])


def _members_of(tile: NDArray[Any], bundles: Bundles, columns: Columns) -> NDArray[Any]:
    members = np.array([member for each in tile if each in bundles for member in bundles[each].members], np.intp)
    return members[np.argsort(-columns.n_bins[members], kind="stable")]


def _link_members(
    columns: Columns, bundles: Bundles, dense: NDArray[Any], lanes: Any, lane_of: NDArray[Any], tiles: Any
) -> NDArray[Any]:
    """Return the links, and give each tile its stretch of them. Default bins are filled by subtraction."""
    found, counts = [np.empty((0, 2))], np.zeros(len(tiles), np.int64)
    for lane in np.flatnonzero(dense < NONE):
        bundle, tile = bundles[dense[lane]], lane // LANES
        members = lanes[lane_of[bundle.members]]
        keys = bundle.patterns
        patterns, which = np.nonzero(keys != members["default_bin"])
        targets = members["first_word"][which] - tiles["first_word"][tiles["first_member"][tile]]
        found.append(np.c_[patterns * BIN_WORDS + 2 * (lane % LANES), targets + keys[patterns, which] * BIN_WORDS])
        counts[tile] += len(patterns)
    tiles["first_link"], tiles["stop_link"] = counts.cumsum() - counts, counts.cumsum()
    return np.concatenate(found).astype(np.int32).view(Link.dtype())


def _describe_lanes(columns: Columns, places: NDArray[Any], bundles: Bundles) -> tuple[NDArray[Any], NDArray[Any]]:
    features = np.maximum(places, NONE)
    lanes, tiles = np.zeros(len(features), Lane.dtype()), np.zeros(len(features) // LANES, Tile.dtype())
    is_used, n_all_rows = features != NONE, len(columns.rows)
    lanes["feature"], lanes["first_bin"] = features, columns.first_bins[features]
    lanes["n_bins"] = np.where(is_used, columns.n_bins[features], 1)
    lanes["n_bins"][places < NONE] = [len(bundles[each].patterns) for each in places[places < NONE]]
    lanes["default_bin"] = is_used * columns.commonest_bins[features]
    lanes["is_categorical"] = is_used & columns.is_categorical[features]
    keys_rows, values_rows = columns.keys_row[features], columns.values_row[features]
    lanes["keys_start"] = np.where((keys_rows != NONE) & (values_rows == NONE), keys_rows * n_all_rows, NONE)
    lanes["values_start"] = values_rows * columns.value_strides[1]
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


class _Column(Struct):
    keys: Bytes


def _add_row_copy(bins: Bins, keys: list[NDArray[np.uint8]], n_threads: int) -> None:
    n_whole, n_last = divmod(max(len(keys) - 1, 0), SLAB_LANES)
    bins.last_slab_stride = max(4, 1 << n_last.bit_length())  # So that no row straddles a cache line.
    bins.by_row = padded(bins.n_rows * (n_whole * SLAB_LANES + bins.last_slab_stride), np.uint8)
    step, columns = 1 << 16, [_Column(keys=each) for each in keys]

    def copy(corner: tuple[int, int]) -> None:
        lane, row = corner
        stride = SLAB_LANES if lane + SLAB_LANES < len(keys) else bins.last_slab_stride
        target = bins.by_row[lane * bins.n_rows :][row * stride : min(row + step, bins.n_rows) * stride]
        _transpose(as_records(columns[lane : lane + SLAB_LANES]), row, stride, target)

    corners = [(lane, row) for lane in range(0, len(keys), SLAB_LANES) for row in range(0, bins.n_rows, step)]
    map_tasks(copy, corners, n_threads)


@kernel
def _transpose(columns: Records[_Column], first_row: int, stride: int, target: Bytes) -> None:
    n_rows = len(target) // stride
    for first in range(0, n_rows, 256):
        for lane in range(len(columns)):
            keys = columns[lane].keys[first_row:]
            for row in range(first, min(first + 256, n_rows)):
                target[row * stride + lane] = keys[row]


def _band_spans(columns: Columns, bins: Bins, first: int, n_threads: int) -> Iterator[tuple[int, int]]:
    """Yield each band's first and stop tile."""
    features = bins.lanes["feature"]
    entries = ((features != NONE) * columns.n_uncommon[features]).reshape(-1, LANES).sum(axis=1) / columns.n_counted
    entries, words, is_wide = entries.tolist(), bins.tiles["n_words"].tolist(), bins.tiles["is_wide"].tolist()
    n_entries = n_words = 0
    fair_share = min(sum(words[first:]) / max(n_threads, 1), 2**30)  # A band numbers its words in int32.
    for tile in range(first, len(words)):
        n_entries, n_words = n_entries + entries[tile], n_words + words[tile]
        is_full = n_words >= min(_BAND_WORDS, fair_share) and (n_entries >= _ENTRIES_PER_BAND or n_words >= fair_share)
        if is_full or tile + 1 == len(words) or is_wide[tile + 1]:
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
