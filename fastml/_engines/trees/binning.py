"""From keys to bins: the candidate cuts of one feature in one node, whatever the criterion."""

from fastml._core.jit import helper
from fastml._core.memory import invoke
from fastml._core.simd import (
    LANES,
    bit_length,
    ints,
    lane_numbers,
    largest,
    load,
    maximum,
    minimum,
    store,
    where,
)
from fastml._engines.trees.state import MAX_BINS, PAST_ALL_KEYS, Entries, Grower

FEW_ROWS = 32  # Up to here, comparing all pairs is the fastest way to rank keys.


@helper
def bin_shift(spread: int, n_rows: int, is_exact: bool) -> int:
    """Return how many low bits of the keys to ignore. Bins grow with the square root of the rows."""
    kept_bits = min(bit_length(MAX_BINS - 1), (bit_length(n_rows) + 4) >> 1)
    return 0 if is_exact or n_rows <= FEW_ROWS else max(0, bit_length(spread) - kept_bits)


@helper
def bin_keys(grower: Grower, low: int, high: int, is_exact: bool) -> None:
    """Bin the keys, clipped to [low, high]. The first and last bins are never empty."""
    entries, shift = grower.entries, bin_shift(high - low, grower.node.size, is_exact)
    entries.is_zoomed = (low > entries.low) | (high < entries.high)
    for i in range(0, entries.size, LANES):
        keys = minimum(maximum(load(entries.keys, i), ints(low)), ints(high))
        store(entries.bins, i, (keys - low) >> shift)
    entries.n_bins, entries.shift = ((high - low) >> shift) + 1, shift
    if entries.size <= FEW_ROWS and entries.n_bins > 2 * entries.size + LANES:
        _rank_by_counting(entries)
    elif entries.n_bins > MAX_BINS:
        _rank_by_sorting(grower)


@helper
def bin_at_key(entries: Entries, last_left_key: int) -> None:
    """Make two bins, which leaves one cut."""
    for i in range(0, entries.size, LANES):
        store(entries.bins, i, where(load(entries.keys, i) > last_left_key, ints(1), 0))
    entries.n_bins, entries.shift = 2, 0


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
        counts = entries.spare
        for i in range(0, entries.n_bins, LANES):
            store(counts, i, ints(0))
        for i in range(entries.size):
            counts[entries.bins[i]] += 1
        if entries.n_zeros:
            counts[entries.zero_bin] += entries.n_zeros - 1
        n_left, n_right = counts[first], counts[last]
        while n_left < minimum_rows:
            first += 1
            n_left += counts[first]
        while n_right < minimum_rows:
            last -= 1
            n_right += counts[last]
    entries.first_cut, entries.stop_cut = first, last


@helper
def last_key_left_of(entries: Entries, cut: int) -> int:
    """Return the largest key in the bins up to `cut`."""
    found = ints(-PAST_ALL_KEYS)
    for i in range(0, entries.size, LANES):
        keys = load(entries.keys, i)
        goes_left = (load(entries.bins, i) <= cut) & (keys < PAST_ALL_KEYS)
        found = maximum(found, where(goes_left, keys, -PAST_ALL_KEYS))
    return largest(found)
