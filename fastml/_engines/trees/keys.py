"""Fetching one feature's keys for the rows of a node."""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Int32s
from fastml._core.simd import (
    LANES,
    Vector,
    bit_length,
    ints,
    lane_numbers,
    largest,
    load,
    load_word,
    maximum,
    minimum,
    smallest,
    store,
    where,
    with_lane,
)
from fastml._engines.trees.state import PAST_ALL_KEYS, PLANE, Entries, Grower


@kernel
def load_dense_keys(grower: Grower) -> None:
    table, node, entries = grower.table, grower.node, grower.entries
    column, rows, size = table.columns[entries.feature], grower.sample.rows[node.start :], node.size
    # A small node's rows are scattered, and by row one cache line serves many features.
    if size < table.by_row_below:
        data, stride = table.by_row[column.row_offset :], table.row_width
    else:
        data, stride = table.by_column[column.start :], column.width
    mask = (1 << 8 * column.width) - 1
    low, high = ints(PAST_ALL_KEYS), ints(0)
    n_whole = size - 1 & -LANES
    for i in range(0, n_whole, LANES):
        keys = _gather(data, stride, rows[i:]) & mask
        low, high = minimum(low, keys), maximum(high, keys)
        store(entries.keys, i, keys)
    keys, is_live = _gather(data, stride, rows[n_whole:]) & mask, lane_numbers() < size - n_whole
    store(entries.keys, n_whole, where(is_live, keys, PAST_ALL_KEYS))
    entries.low = smallest(minimum(low, where(is_live, keys, PAST_ALL_KEYS)))
    entries.high = largest(maximum(high, where(is_live, keys, 0)))
    entries.size, entries.is_indirect = size, False


@helper
def _gather(data: Bytes, stride: int, rows: Int32s) -> Vector:
    words = ints(0)
    for lane in range(LANES):
        words = with_lane(words, lane, load_word(data, rows[lane] * stride))
    return words


@kernel
def load_sparse_keys(grower: Grower) -> None:
    """List the stored entries, plus one for all the zeros, so that the work follows the former."""
    node, entries = grower.node, grower.entries
    zero_key = grower.table.columns[entries.feature].zero_key
    n_stored = _find_stored(grower)
    entries.size, entries.is_indirect, entries.n_zeros = n_stored, True, node.size - n_stored
    if entries.needs_all_rows:
        for i in range(node.size):
            entries.spare[i] = zero_key
        for i in range(n_stored):
            entries.spare[entries.positions[i]] = entries.keys[i]
        entries.keys, entries.spare = entries.spare, entries.keys
        entries.size, entries.is_indirect, entries.n_zeros = node.size, False, 0
    elif entries.n_zeros:
        # It borrows row 0, whose share `zero_totals` then takes back.
        entries.keys[n_stored], entries.positions[n_stored] = zero_key, 0
        entries.size += 1
        if n_stored:
            _sum_zeros(grower)
    store(entries.keys, entries.size, ints(PAST_ALL_KEYS))
    measure_keys(entries)


@helper
def _find_stored(grower: Grower) -> int:
    """Intersect the column's rows with the node's; both ascend. Return how many they share."""
    table, node, entries = grower.table, grower.node, grower.entries
    column, rows = table.columns[entries.feature], grower.sample.rows[node.start :]
    stored_rows, stored_keys = table.stored_rows[column.start : column.stop], table.stored_keys[column.start :]
    n_stored, n_found = len(stored_rows), 0
    if n_stored <= node.size * bit_length(n_stored):
        for i in range(n_stored):
            position = grower.row_positions[stored_rows[i]]
            entries.keys[n_found], entries.positions[n_found] = stored_keys[i], position
            n_found += position >= 0
        return n_found
    for position in range(node.size):
        i, remaining = 0, n_stored
        while remaining > 1:
            half = remaining >> 1
            i = where(stored_rows[i + half] <= rows[position], i + half, i)
            remaining -= half
        entries.keys[n_found], entries.positions[n_found] = stored_keys[i], position
        n_found += stored_rows[i] == rows[position]
    return n_found


@helper
def _sum_zeros(grower: Grower) -> None:
    node, entries, sample = grower.node, grower.entries, grower.sample
    weights, totals = sample.weights[node.start :], entries.zero_totals
    for plane in range(node.n_planes):
        totals[plane] = node.totals[plane]
    for output in range(sample.n_outputs):
        for i in range(entries.size):
            position = entries.positions[i]
            if node.has_classes:
                totals[node.cells[output * sample.pitch + position] // PLANE] -= weights[position]
            else:
                totals[output] -= node.amounts[output * sample.pitch + position]
    entries.zero_weight = node.weight
    for i in range(entries.size):
        entries.zero_weight -= weights[entries.positions[i]]


@helper
def note_if_constant(grower: Grower, feature: int, is_constant: bool) -> None:
    """Remember a constant feature, so that the node's descendants need not load it."""
    node, constant = grower.node, grower.constant_in[feature]
    constant.start, constant.stop = node.start, node.start + node.size * is_constant
    node.has_varied |= not is_constant


@helper
def measure_keys(entries: Entries) -> None:
    """Set `low` and `high`."""
    low, high = ints(PAST_ALL_KEYS), ints(0)
    for i in range(0, entries.size, LANES):
        keys = load(entries.keys, i)
        low, high = minimum(low, keys), maximum(high, where(keys < PAST_ALL_KEYS, keys, 0))
    entries.low, entries.high = smallest(low), largest(high)
