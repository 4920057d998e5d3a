"""The lists of rows: filling them for a new tree, and dividing them at a split."""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float32s, Float64s, Int32s, invoke
from fastml._core.ordering import partition
from fastml._core.random import advance, below, random_bits
from fastml._core.simd import LANE_BITS, LANES, lane_numbers, lane_of, load, mask_bits, pair_of, store, where
from fastml._engines.boosting.cells import cell_of, rounding_for
from fastml._engines.boosting.state import NONE, Bins, Booster, Desk, Lane, Node, Shard, Stretch

_ROWS_WORTH_SHARING = 4096
_BAG_STREAM = 2**40


@helper
def stretch_of(booster: Booster, index: int, node: int) -> Stretch:
    return booster.stretches[index * len(booster.nodes) + node]


@helper
def rows_of(booster: Booster, index: int, node: int) -> Int32s:
    """Return a node's rows in one list."""
    stretch = stretch_of(booster, index, node)
    return booster.rows[stretch.start : stretch.stop]


@helper
def tasks_for_rows(booster: Booster, n_rows: int) -> int:
    return min(booster.team.size, booster.n_training_shards) if n_rows >= _ROWS_WORTH_SHARING else 1


@kernel
def plant(booster: Booster, task: int, n_tasks: int) -> None:
    """Give the root its rows, and add up their cells."""
    rounding = rounding_for(booster)
    for index in range(task, len(booster.shards), n_tasks):
        shard, stretch = booster.shards[index], stretch_of(booster, index, 0)
        stretch.start, stretch.stop = shard.start, shard.start + shard.n_drawn
        _draw_rows(shard, booster.rows, random_bits(booster.seed, _BAG_STREAM + index))
        if index < booster.n_training_shards:
            if booster.n_lists > len(booster.shards):
                left_out = stretch_of(booster, len(booster.shards) + index, 0)
                left_out.start, left_out.stop = stretch.stop, shard.stop
            rows, total = rows_of(booster, index, 0), pair_of(0, 0)
            for i in range(len(rows)):
                total += cell_of(booster.scores.pairs, rows[i], rounding)
            shard.gradient, shard.packed = lane_of(total, 0), lane_of(total, 1)


@helper
def _draw_rows(shard: Shard, rows: Int32s, state: int) -> None:
    """List the drawn rows and then the others, both ascending."""
    drawn, end = shard.start, shard.start + shard.n_drawn
    while end == shard.stop and drawn + LANES <= end:
        store(rows, drawn, lane_numbers() + drawn)
        drawn += LANES
    left_out = end
    for row in range(drawn, shard.stop):
        state = advance(state)
        is_drawn = below(shard.stop - row, state) < end - drawn
        rows[where(is_drawn, drawn, left_out)] = row
        drawn, left_out = drawn + is_drawn, left_out + (not is_drawn)


@kernel
def divide(booster: Booster, task: int, n_tasks: int) -> None:
    """Split the current node's stretches between its children."""
    node, desk = booster.nodes[booster.current], booster.desks[task]
    lane = booster.bins.lanes[node.lane]
    for index in range(task, booster.n_lists, n_tasks):
        whole = stretch_of(booster, index, booster.current)
        rows, size, middle = booster.rows[whole.start :], whole.stop - whole.start, whole.start
        if size:
            if lane.keys_start != NONE:
                _test_keys(booster.bins.keys[lane.keys_start :], booster.goes_left, rows, size, desk.bits)
            else:
                invoke(booster.load_values, booster, lane, rows[:size], desk)
                _test_values(booster, node, lane, size, desk)
            middle += partition(rows, desk.bits, size, desk.rows)
        left, right = stretch_of(booster, index, node.left), stretch_of(booster, index, node.left + 1)
        left.start, left.stop, right.start, right.stop = whole.start, middle, middle, whole.stop


@helper
def _test_keys(keys: Bytes, goes_left: Bytes, rows: Int32s, size: int, bits: Bytes) -> None:
    for i in range(0, size, LANES):  # What lies past the end is other rows, which do no harm.
        found = 0
        for lane in range(LANES - 1, -1, -1):
            found = 2 * found + goes_left[keys[rows[i + lane]]]
        bits[i >> LANE_BITS] = found


@helper
def _test_values(booster: Booster, node: Node, lane: Lane, size: int, desk: Desk) -> None:
    missing_bits = where(node.missing_goes_left, -1, 0)
    for i in range(0, size, LANES):
        if lane.is_categorical:
            found = 0
            for offset in range(min(LANES, size - i)):
                found |= booster.goes_left[int(desk.values[i + offset])] << offset
        else:
            values = load(desk.values, i)
            found = mask_bits(values <= node.threshold) | ~mask_bits(values == values) & missing_bits
        desk.bits[i >> LANE_BITS] = found


@kernel
def load_values(booster: Booster, lane: Lane, rows: Int32s, desk: Desk) -> None:
    """Put a lane's values for some ascending rows of one shard in `desk.values`."""
    bins, values = booster.bins, desk.values
    if lane.is_sparse:
        first = _first_entry_from(bins.stored_rows, lane.values_start, lane.values_stop, rows[0])
        stop = _first_entry_from(bins.stored_rows, first, lane.values_stop, rows[len(rows) - 1] + 1)
        for entry in range(first, stop):
            desk.scattered[bins.stored_rows[entry] - rows[0]] = bins.stored_values[entry]
        for i in range(len(rows)):
            values[i] = desk.scattered[rows[i] - rows[0]]
        for entry in range(first, stop):
            desk.scattered[bins.stored_rows[entry] - rows[0]] = 0.0
    elif len(bins.float32s):
        _gather_values(bins, bins.float32s[lane.values_start :], rows, values)
    else:
        _gather_values(bins, bins.float64s[lane.values_start :], rows, values)


@helper
def _gather_values(bins: Bins, column: Float32s | Float64s, rows: Int32s, values: Float64s) -> None:
    for i in range(len(rows)):
        values[i] = column[(bins.order[rows[i]] if len(bins.order) else rows[i]) * bins.value_stride]


@helper
def _first_entry_from(stored_rows: Int32s, start: int, stop: int, row: int) -> int:
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if stored_rows[middle] < row else (start, middle)
    return start
