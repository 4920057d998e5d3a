"""From keys to bins: the candidate cuts of one feature in one node, whatever the criterion."""

import math

from fastml._core.bits import count_bits
from fastml._core.jit import helper
from fastml._core.memory import invoke
from fastml._core.simd import (
    LANES,
    Vector,
    ints,
    lane_numbers,
    largest,
    load,
    mask_bits,
    maximum,
    minimum,
    square_root,
    store,
    to_ints,
    to_singles,
    where,
)
from fastml._engines.trees.state import MAX_BINS, PAST_ALL_KEYS, Entries, Grower

UNLIMITED = PAST_ALL_KEYS  # As a budget of bins.
FEW_ROWS = 32  # Up to here, comparing all pairs is the fastest way to rank keys.


@helper
def bin_budget(n_rows: int, is_exact: bool) -> int:
    """Return the even number of bins that a feature may use; keys spread wider than that share bins."""
    if is_exact or n_rows <= FEW_ROWS:
        return UNLIMITED
    return min(2 * int(2 * math.sqrt(n_rows)), MAX_BINS)


@helper
def bin_scales(spreads: Vector, budget: int) -> Vector:
    """Return the factors under which `coarse_bins` takes just under half the budget to reach the middle."""
    return to_singles(ints(1)) * ((budget / 2 - 0.01) ** 2 * 2) / to_singles(spreads | 1)


@helper
def coarse_bins(offsets: Vector, spreads: Vector, scales: Vector, budget: int) -> Vector:
    """Bin keys, given as offsets from the lowest, ever more finely toward both ends.

    An exact search often cuts off just a few rows, above all on a feature that is noise. That
    costs the tree little, whereas even bins would make it cut such a node in half.
    """
    from_top = spreads - offsets
    steps = to_ints(square_root(to_singles(minimum(offsets, from_top)) * scales))
    return where(offsets <= from_top, steps, ints(budget - 1) - steps)


@helper
def bin_width_at(offset: int, spread: int, budget: int) -> int:
    """Return about how many keys a bin there spans, or 0 if each key has its own."""
    if spread < budget:
        return 0
    first_width = 2 * spread / budget**2
    return 1 + int(2 * math.sqrt(max(min(offset, spread - offset), 0) * first_width) + first_width)


@helper
def bin_keys(grower: Grower, low: int, high: int, budget: int) -> None:
    """Bin the keys, clipped to [low, high]. The first and last bins are never empty."""
    entries, spreads = grower.entries, ints(high - low)
    entries.is_zoomed = (low > entries.low) | (high < entries.high)
    is_coarse, scales = high - low >= budget, bin_scales(spreads, budget)
    for i in range(0, entries.size, LANES):
        offsets = minimum(maximum(load(entries.keys, i), ints(low)), ints(high)) - low
        store(entries.bins, i, coarse_bins(offsets, spreads, scales, budget) if is_coarse else offsets)
    entries.n_bins = min(high - low + 1, budget)
    if entries.size <= FEW_ROWS and entries.n_bins > 2 * entries.size + LANES:
        _rank_by_counting(entries)
    elif entries.n_bins > MAX_BINS:
        _rank_by_sorting(grower)


@helper
def bin_at_key(entries: Entries, last_left_key: int) -> None:
    """Make two bins, which leaves one cut."""
    for i in range(0, entries.size, LANES):
        store(entries.bins, i, where(load(entries.keys, i) > last_left_key, ints(1), 0))
    entries.n_bins = 2


@helper
def _rank_by_counting(entries: Entries) -> None:
    """Renumber each bin as the count of entries below it."""
    bins, size, highest = entries.bins, entries.size, ints(0)
    for i in range(0, size, LANES):
        own, n_below = load(bins, i), ints(0)
        for j in range(size):
            n_below -= where(own > bins[j], ints(-1), 0)
        store(entries.spare, i, n_below)
        highest = maximum(highest, n_below)
    entries.bins, entries.spare, entries.n_bins = entries.spare, bins, largest(highest) + 1


@helper
def _rank_by_sorting(grower: Grower) -> None:
    """Sort the entries, and number their distinct keys."""
    entries, sorter = grower.entries, grower.sorter
    sorter.keys, entries.bins = entries.bins, sorter.keys
    if entries.is_indirect:
        sorter.items, entries.positions = entries.positions, sorter.items
    else:
        for i in range(0, entries.size, LANES):
            store(sorter.items, i, lane_numbers() + i)
    sorter.size, sorter.largest_key = entries.size, entries.n_bins - 1
    invoke(grower.sort, sorter)
    sorter.items, entries.positions, entries.is_indirect = entries.positions, sorter.items, True
    last_bin = previous = 0
    for i in range(entries.size):
        offset = sorter.keys[i]
        last_bin += offset != previous
        entries.bins[i], entries.keys[i], previous = last_bin, offset + entries.low, offset
    entries.n_bins = last_bin + 1


@helper
def limit_cuts(grower: Grower) -> None:
    """Allow only the cuts that leave `min_samples_leaf` rows on either side."""
    entries, minimum_rows = grower.entries, grower.rules.min_samples_leaf
    first, last = 0, entries.n_bins - 1
    if entries.n_zeros:
        zero_key, found = grower.table.columns[entries.feature].zero_key, ints(0)
        for i in range(0, entries.size, LANES):
            found = maximum(found, where(load(entries.keys, i) == zero_key, load(entries.bins, i), 0))
        entries.zero_bin = largest(found)
    if minimum_rows > 1:
        first, last = _bin_reaching(entries, minimum_rows, 1), _bin_reaching(entries, minimum_rows, -1)
    entries.first_cut, entries.stop_cut = first, last


@helper
def _bin_reaching(entries: Entries, n_wanted: int, direction: int) -> int:
    """Bisect for the bin that holds the `n_wanted`-th row from the bottom (1) or the top (-1)."""
    low, high, origin = 0, entries.n_bins - 1, 0 if direction > 0 else entries.n_bins - 1
    while low < high:
        middle, i = (low + high) >> 1, 0
        count = entries.n_zeros - 1 if entries.n_zeros and (entries.zero_bin - origin) * direction <= middle else 0
        while i < entries.size and count < n_wanted:
            bins = load(entries.bins, i)
            is_inside = bins <= middle if direction > 0 else bins >= origin - middle
            count, i = count + count_bits(mask_bits(is_inside & (lane_numbers() < entries.size - i))), i + LANES
        low, high = (low, middle) if count >= n_wanted else (middle + 1, high)
    return origin + low * direction


@helper
def last_key_left_of(entries: Entries, cut: int) -> int:
    """Return the largest key in the bins up to `cut`."""
    found = ints(-PAST_ALL_KEYS)
    for i in range(0, entries.size, LANES):
        keys = load(entries.keys, i)
        goes_left = (load(entries.bins, i) <= cut) & (keys < PAST_ALL_KEYS)
        found = maximum(found, where(goes_left, keys, -PAST_ALL_KEYS))
    return largest(found)
