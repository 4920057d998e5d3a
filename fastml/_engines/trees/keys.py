"""Fetching one feature's keys for the rows of a node, from a dense table."""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Int32s
from fastml._core.simd import (
    LANES,
    Vector,
    ints,
    lane_numbers,
    largest,
    maximum,
    minimum,
    smallest,
    store,
    where,
    with_lane,
)
from fastml._core.spans import load_word
from fastml._engines.trees.state import PAST_ALL_KEYS, Grower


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


@helper
def note_if_constant(grower: Grower, feature: int, is_constant: bool) -> None:
    """Remember a constant feature, so that the node's descendants need not load it."""
    node, constant = grower.node, grower.constant_in[feature]
    constant.start, constant.stop = node.start, node.start + node.size * is_constant
    node.has_varied |= not is_constant
