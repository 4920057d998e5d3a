"""The innermost loop: adding rows to the cells of a slab's dense lanes.

It runs at the speed of its stores, and a word is stored faster than a cell. So where a row's gradient,
hessian and count fit one *narrow* word, large nodes add up those. The words are moved into the cells
before any field can overflow, which gives the very same sums.
"""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Int32s, Int64s, Records
from fastml._core.simd import (
    LANES,
    Vector,
    absolute,
    lane_of,
    load,
    load_pair,
    longs,
    mask_bits,
    pair_of,
    store,
    zip_lanes,
)
from fastml._core.spans import prefetch
from fastml._engines.boosting.cells import COUNT_FIELD, HESSIAN_FIELD, cell_of, rounded, rounding_for, scaled_pair
from fastml._engines.boosting.state import BIN_WORDS, SLAB_LANES, Booster, Desk, Scales, Tile

AHEAD = 24  # Rows are prefetched this far ahead.
_MAX_ROWS = (1 << COUNT_FIELD) - 1
_WORDS_PER_UPDATE = 1.5  # Moving this many words costs what a narrow update saves.

Slab = tuple[Bytes, int, Records[Tile], int]  # Keys, their stride, tiles, and the number of lanes.


@kernel
def add_slab(booster: Booster, desk: Desk, first_tile: int, stop_tile: int, rows: Int32s, cells: Int64s) -> None:
    """Add rows to some dense tiles of one slab."""
    bins, first_lane, last = booster.bins, first_tile * LANES, booster.bins.tiles[stop_tile - 1]
    slab_lane, n_lanes = first_lane & -SLAB_LANES, min(stop_tile * LANES, bins.n_dense_lanes) - first_lane
    stride = SLAB_LANES if slab_lane + SLAB_LANES < bins.n_dense_lanes else bins.last_slab_stride
    slab = bins.by_row[slab_lane * bins.n_rows + first_lane - slab_lane :], stride, bins.tiles[first_tile:], n_lanes
    n_words = last.first_word + last.n_words - bins.tiles[first_tile].first_word
    if not booster.scales.is_narrow or len(rows) * n_lanes * _WORDS_PER_UPDATE < n_words:
        pairs, rounding = booster.scores.pairs, rounding_for(booster)
        for i in range(len(rows)):
            _prefetch_row(booster, slab, rows, i)
            _add_row(slab, rows[i], cells, cell_of(pairs, rows[i], rounding), False)
        return
    start = 0
    while start < len(rows):
        start = _add_narrow_rows(booster, slab, rows, start, desk.narrow)
        _move_narrow_words(booster.scales, desk.narrow, cells[:n_words])


@helper
def _prefetch_row(booster: Booster, slab: Slab, rows: Int32s, i: int) -> None:
    coming = rows[min(i + AHEAD, len(rows) - 1)]
    prefetch(slab[0], coming * slab[1])
    prefetch(booster.scores.pairs, coming << booster.scores.pair_shift)


@helper
def _add_narrow_rows(booster: Booster, slab: Slab, rows: Int32s, start: int, words: Int64s) -> int:
    """Add rows for as long as no field could overflow; return where that ends."""
    pairs, rounding, is_coarse = booster.scores.pairs, rounding_for(booster), booster.scales.is_coarse
    sizes, room = pair_of(0.0, 0.0), 2.0**HESSIAN_FIELD - _MAX_ROWS if is_coarse else 2.0**62
    shift, hessian_unit = COUNT_FIELD + HESSIAN_FIELD * is_coarse, is_coarse << COUNT_FIELD
    stop = min(start + _MAX_ROWS, len(rows))
    for i in range(start, stop):
        _prefetch_row(booster, slab, rows, i)
        scaled = scaled_pair(pairs, rows[i], rounding)
        sizes += absolute(scaled)
        if mask_bits(sizes > room) and i > start:
            return i
        both = rounded(scaled)
        word = (lane_of(both, 0) << shift) + lane_of(both, 1) * hessian_unit + 1
        _add_row(slab, rows[i], words, pair_of(word, word), True)
    return stop


@helper
def _add_row(slab: Slab, row: int, target: Int64s, cell: Vector, is_narrow: bool) -> None:
    table, stride, tiles, n_lanes = slab
    keys, origin, n_whole = table[row * stride :], tiles[0].first_word, n_lanes // LANES
    for tile in range(n_whole):
        _add_lanes(keys[tile * LANES :], target[tiles[tile].first_word - origin >> is_narrow :], cell, LANES, is_narrow)
    if n_lanes % LANES:
        keys, target = keys[n_whole * LANES :], target[tiles[n_whole].first_word - origin >> is_narrow :]
        if n_lanes & 4:
            _add_lanes(keys, target, cell, 4, is_narrow)
            keys, target = keys[4:], target[8 >> is_narrow :]
        if n_lanes & 2:
            _add_lanes(keys, target, cell, 2, is_narrow)
            keys, target = keys[2:], target[4 >> is_narrow :]
        if n_lanes & 1:
            _add_lanes(keys, target, cell, 1, is_narrow)


@helper
def _add_lanes(keys: Bytes, target: Int64s, cell: Vector, n_lanes: int, is_narrow: bool) -> None:
    for lane in range(n_lanes):
        if is_narrow:
            target[keys[lane] * LANES + lane] += lane_of(cell, 0)
        else:
            word = keys[lane] * BIN_WORDS + 2 * lane
            store(target, word, load_pair(target, word) + cell)


@helper
def _move_narrow_words(scales: Scales, words: Int64s, cells: Int64s) -> None:
    shift = COUNT_FIELD + HESSIAN_FIELD * scales.is_coarse
    # Without a field of their own, hessians are all one power of two, and so follow from the count.
    start, size = (COUNT_FIELD, HESSIAN_FIELD) if scales.is_coarse else (0, COUNT_FIELD)
    raise_by = scales.count_bits + (0 if scales.is_coarse else scales.hessian_power)
    for word in range(0, len(cells) >> 1, LANES):
        sums = load(words, word)
        store(words, word, longs(0))
        gradients = (sums + -(2**63) >> shift) - (1 << 63 - shift)  # An arithmetic shift.
        low, high = zip_lanes(gradients, ((sums >> start & (1 << size) - 1) << raise_by) + (sums & _MAX_ROWS))
        store(cells, 2 * word, load(cells, 2 * word) + low)
        store(cells, 2 * word + LANES, load(cells, 2 * word + LANES) + high)
