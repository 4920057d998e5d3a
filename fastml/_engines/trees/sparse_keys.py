"""Fetching one feature's keys for the rows of a node, from a sparse table."""

from fastml._core.bits import bit_length
from fastml._core.jit import helper, kernel
from fastml._core.ordering import last_up_to
from fastml._core.simd import LANES, ints, largest, load, maximum, minimum, smallest, store, where
from fastml._engines.trees.state import PAST_ALL_KEYS, PLANE, Entries, Grower

ABSENT = -1
_ENTRIES_PER_LOOKUP = 32  # Stamping this many entries costs about as much as finding a feature absent.


@kernel
def index_rows(grower: Grower, is_entering: bool) -> None:
    """Prepare the look-ups for the current node, or clear them."""
    table, node = grower.table, grower.node
    rows, node.stamp = grower.sample.rows[node.start :], 0
    for position in range(node.size):
        grower.row_positions[rows[position]] = where(is_entering, position, ABSENT)
    expected_entries = node.size * (len(table.row_features) / len(grower.row_positions))
    if is_entering and expected_entries < _ENTRIES_PER_LOOKUP * grower.rules.max_features:
        node.stamp = grower.n_stamps = grower.n_stamps + 1
        for position in range(node.size):
            for entry in range(table.row_starts[rows[position]], table.row_starts[rows[position] + 1]):
                grower.stored_in[table.row_features[entry]] = node.stamp


@kernel
def load_sparse_keys(grower: Grower) -> None:
    """List the stored entries, plus one for all the zeros, so that the work follows the former."""
    node, entries = grower.node, grower.entries
    zero_key = grower.table.columns[entries.feature].zero_key
    n_stored = _find_stored(grower)
    if n_stored == 0:
        entries.low = entries.high = zero_key
        return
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
        _sum_zeros(grower)
    store(entries.keys, entries.size, ints(PAST_ALL_KEYS))
    _measure_keys(entries)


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
        i = last_up_to(stored_rows, 0, n_stored, rows[position])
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
def _measure_keys(entries: Entries) -> None:
    """Set `low` and `high`."""
    low, high = ints(PAST_ALL_KEYS), ints(0)
    for i in range(0, entries.size, LANES):
        keys = load(entries.keys, i)
        low, high = minimum(low, keys), maximum(high, where(keys < PAST_ALL_KEYS, keys, 0))
    entries.low, entries.high = smallest(low), largest(high)
