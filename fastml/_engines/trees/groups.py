"""Searching `LANES` features of a small node at once, a lane each.

It tries the same cuts as the search of single features, and breaks ties the same way. But a small
node's time goes into what each feature costs regardless of rows, and here eight share that.
"""

import math

from fastml._core.bits import lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import invoke
from fastml._core.random import below
from fastml._core.simd import (
    LANES,
    Vector,
    floats,
    ints,
    lane_of,
    largest,
    load,
    mask_bits,
    maximum,
    minimum,
    store,
    to_floats,
    where,
    with_lane,
    zip_lanes,
)
from fastml._core.spans import load_word, prefetch
from fastml._engines.trees.binning import FEW_ROWS, bin_scales, bin_width_at, coarse_bins
from fastml._engines.trees.keys import note_if_constant
from fastml._engines.trees.scoring import add_to_cell, gain_to_beat, start_scan, take_gains
from fastml._engines.trees.state import PAST_ALL_KEYS, PLANE, Grower

_HALF = LANES // 2
_PREFETCH_ROWS = 16


@kernel
def search_group(grower: Grower, budget: int) -> None:
    """Update `grower.best`. Features with missing values here join those to be searched singly."""
    group = grower.group
    _load_keys(grower)
    for lane in range(group.size):
        draw, low, high = grower.draws[group.draws[lane]], group.lows[lane], group.highs[lane]
        note_if_constant(grower, draw.feature, low == high)
        column = grower.table.columns[draw.feature]
        if high == column.missing_key and low < high:
            group.single_draws[group.n_single] = group.draws[lane]
            group.n_single += 1
            high = group.highs[lane] = low
        elif column.is_categorical and low < high:
            invoke(grower.arrange_categories, grower, group.keys[lane:], LANES, draw, 0)
            low, high = group.lows[lane], group.highs[lane] = 0, grower.n_present - 1
        group.cuts[lane] = low + below(high - low, draw.luck)
    last_bins = _bin_keys(grower, budget)
    group.n_bins = largest(last_bins) + 1
    if group.n_bins == 1:
        return
    _limit_cuts(grower, last_bins)
    group.best_lane = -1
    invoke(grower.find_group_cut, grower)
    if group.best_lane >= 0:
        _keep_lane(grower, group.best_lane, budget)


@helper
def _keep_lane(grower: Grower, lane: int, budget: int) -> None:
    """Make a lane the best candidate, and copy its keys out for the split."""
    group, entries, best, n_rows = grower.group, grower.entries, grower.best, grower.node.size
    keys, bins, last_left_key = group.keys[lane:], group.bins[lane:], 0
    for row in range(n_rows):
        entries.keys[row] = keys[row * LANES]
        last_left_key = max(last_left_key, where(bins[row * LANES] <= group.best_cut, keys[row * LANES], 0))
    store(entries.keys, n_rows, ints(PAST_ALL_KEYS))
    entries.size, entries.is_indirect, entries.low, entries.high = n_rows, False, group.lows[lane], group.highs[lane]
    best.draw, best.last_left_key, best.is_loaded = group.draws[lane], last_left_key, True
    best.arrangement = 0
    best.bin_width = bin_width_at(last_left_key - entries.low, entries.high - entries.low, budget)


@helper
def _load_keys(grower: Grower) -> None:
    """Lanes without a feature get zeros."""
    group, table, rows = grower.group, grower.table, grower.sample.rows[grower.node.start :]
    store(group.masks, 0, ints(0))
    for lane in range(group.size):
        column = table.columns[grower.draws[group.draws[lane]].feature]
        group.offsets[lane], group.masks[lane] = column.row_offset, (1 << 8 * column.width) - 1
    offsets, masks = load(group.offsets, 0), load(group.masks, 0)
    low, high, is_full = ints(PAST_ALL_KEYS), ints(0), group.size > _HALF
    # Small tables are in the cache, and so are the rows of small nodes, which their parents read.
    n_prefetched = grower.node.size - _PREFETCH_ROWS if grower.node.size > 128 and len(table.by_row) > 1 << 20 else 0
    for i in range(grower.node.size):
        if i < n_prefetched:
            ahead = rows[i + _PREFETCH_ROWS] * table.row_width
            prefetch(table.by_row, ahead + lane_of(offsets, 0))
            prefetch(table.by_row, ahead + lane_of(offsets, 1))
        row, words = table.by_row[rows[i] * table.row_width :], ints(0)
        for lane in range(_HALF):
            words = with_lane(words, lane, load_word(row, lane_of(offsets, lane)))
        if is_full:
            for lane in range(_HALF, LANES):
                words = with_lane(words, lane, load_word(row, lane_of(offsets, lane)))
        keys = words & masks
        low, high = minimum(low, keys), maximum(high, keys)
        store(group.keys, i * LANES, keys)
    store(group.lows, 0, low)
    store(group.highs, 0, high)


@helper
def _bin_keys(grower: Grower, budget: int) -> Vector:
    """Return each lane's last bin: zero if it has no cut."""
    group, stop = grower.group, grower.node.size * LANES
    keys, low, high = group.keys, load(group.lows, 0), load(group.highs, 0)
    if grower.rules.is_random:
        cuts = where(low < high, load(group.cuts, 0), PAST_ALL_KEYS)
        for i in range(0, stop, LANES):
            store(group.bins, i, where(load(keys, i) > cuts, ints(1), 0))
        return where(low < high, ints(1), 0)
    if grower.node.size <= FEW_ROWS and largest(high - low) >= grower.node.size:
        last_bins = ints(0)
        for i in range(0, stop, LANES):
            own, n_below = minimum(load(keys, i), high), ints(0)
            for j in range(0, stop, LANES):
                n_below -= where(own > load(keys, j), ints(-1), 0)
            store(group.bins, i, n_below)
            last_bins = maximum(last_bins, n_below)
        return last_bins
    spreads = high - low
    any_coarse, scales = largest(spreads) >= budget, bin_scales(spreads, budget)
    for i in range(0, stop, LANES):
        bins = minimum(load(keys, i), high) - low
        if any_coarse:
            bins = where(spreads >= budget, coarse_bins(bins, spreads, scales, budget), bins)
        store(group.bins, i, bins)
    return minimum(spreads, ints(budget - 1))


@helper
def _limit_cuts(grower: Grower, last_bins: Vector) -> None:
    """Allow only the cuts that leave `min_samples_leaf` rows on either side."""
    group, n_rows, minimum_rows = grower.group, grower.node.size, grower.rules.min_samples_leaf
    first, stop = ints(0), last_bins
    if minimum_rows > 1:
        for i in range(n_rows * LANES):
            group.counts[group.bins[i] * LANES + (i & LANES - 1)] += 1
        n_left, stop = ints(0), ints(0)
        for cell in range(0, group.n_bins * LANES, LANES):
            n_left += load(group.counts, cell)
            store(group.counts, cell, ints(0))
            first += where(n_left < minimum_rows, ints(1), 0)
            stop += where(n_left <= n_rows - minimum_rows, ints(1), 0)
    store(group.first_cuts, 0, to_floats(first))
    store(group.stop_cuts, 0, to_floats(stop))


@helper
def find_group_cut(grower: Grower, has_classes: bool, uses_log: bool) -> None:
    """Set `best_lane` and `best_cut` if any cut beats the best so far."""
    group, node = grower.group, grower.node
    if group.n_bins == 2 and node.n_planes <= 2:
        for plane in range(node.n_planes):
            _sum_first_bins(grower, plane, has_classes)
    else:
        for output in range(grower.sample.n_outputs):
            _add_rows(grower, output, has_classes)
        for plane in range(node.n_planes):  # The scan stops short of the last bin.
            for half in range(1 if has_classes else 2):
                cell = (plane * PLANE + group.n_bins - 1) * (1 if has_classes else 2) + half
                store(grower.histogram, cell * LANES, floats(0))
    start_scan(grower)
    top, first, stop = floats(-math.inf), load(group.first_cuts, 0), load(group.stop_cuts, 0)
    for cut in range(group.n_bins - 1):
        slack = minimum(floats(cut) - first, stop - (cut + 1.0))
        gains = take_gains(grower, cut * LANES, slack, True, has_classes, uses_log)
        store(grower.gains, cut * LANES, gains)
        top = maximum(gains, top)
    top_gain = largest(top)
    if top_gain > gain_to_beat(grower, group.draws[0]):
        lane, cut = lowest_bit(mask_bits(top >= top_gain - node.tolerance)), 0
        while grower.gains[cut * LANES + lane] < top_gain - node.tolerance:
            cut += 1
        grower.best.gain, group.best_lane, group.best_cut = top_gain, lane, cut


@helper
def _add_rows(grower: Grower, output: int, has_classes: bool) -> None:
    node, group, stretch = grower.node, grower.group, output * grower.sample.pitch
    for row in range(node.size):
        weight, bins = grower.sample.weights[node.start + row], group.bins[row * LANES :]
        amount = 0.0 if has_classes else node.amounts[stretch + row]
        plane = grower.histogram[(node.cells[stretch + row] if has_classes else 2 * output * PLANE) * LANES :]
        for lane in range(LANES):  # Not up to `size`, so that it unrolls.
            if lane == group.size:
                break
            add_to_cell(plane, bins[lane] * LANES + lane, weight, amount, has_classes)


@helper
def _sum_first_bins(grower: Grower, plane: int, has_classes: bool) -> None:
    node, bins, sample = grower.node, grower.group.bins, grower.sample
    weights, weight, amount = sample.weights[node.start :], floats(0), floats(0)
    for output in range(sample.n_outputs if has_classes else 1):
        for row in range(node.size):
            if has_classes:
                is_counted = load(bins, row * LANES) == ints(plane * PLANE - node.cells[output * sample.pitch + row])
            else:
                is_counted = load(bins, row * LANES) == 0
                amount += where(is_counted, floats(node.amounts[plane * sample.pitch + row]), 0)
            weight += where(is_counted, floats(weights[row]), 0)
    if has_classes:
        store(grower.histogram, plane * PLANE * LANES, weight)
    else:
        first, second = zip_lanes(weight, amount)
        store(grower.histogram, 2 * plane * PLANE * LANES, first)
        store(grower.histogram, (2 * plane * PLANE + 1) * LANES, second)
