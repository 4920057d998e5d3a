"""Moving a cut from between two bins to the best place among their rows' exact values."""

import math

from fastml._core.bits import count_bits, lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import invoke
from fastml._core.ordering import heap_pop, heap_push
from fastml._core.simd import LANES, floats, lane_of, largest, load, mask_bits, maximum, minimum, smallest, store, where
from fastml._core.team import share
from fastml._engines.boosting.cells import PENALISED, TIE_FACTOR, cell_of, count_in, gain_of, rounding_for
from fastml._engines.boosting.lists import rows_of, tasks_for_rows
from fastml._engines.boosting.state import Booster, Node
from fastml._engines.trees.thresholds import midpoint, survives_float32


@kernel
def collect(booster: Booster, task: int, n_tasks: int) -> None:
    """Find the current node's rows in the window, and the nearest values on either side of it."""
    node, desk = booster.nodes[booster.current], booster.desks[task]
    (low, high), below, above = _window_of(booster, node), floats(-math.inf), floats(math.inf)
    n_found = n_above = n_missing = 0
    for index in range(task, booster.n_training_shards, n_tasks):
        rows = rows_of(booster, index, booster.current)
        if len(rows):
            invoke(booster.load_values, booster, booster.bins.lanes[node.lane], rows, desk)
        store(desk.values, len(rows), floats(math.nan))
        n_missing += len(rows)
        for i in range(0, len(rows), LANES):
            values = load(desk.values, i)
            below = maximum(below, where(values <= low, values, -math.inf))
            above = minimum(above, where(values > high, values, math.inf))
            n_above += count_bits(mask_bits(values > high))
            n_missing -= count_bits(mask_bits(values == values))
            inside = mask_bits(values <= high) & ~mask_bits(values <= low)
            while inside:
                desk.found_rows[n_found] = rows[i + lowest_bit(inside)]
                desk.found_values[n_found] = desk.values[i + lowest_bit(inside)]
                n_found, inside = n_found + 1, inside & inside - 1
    desk.n_found, desk.n_above, desk.n_missing = n_found, n_above, n_missing
    desk.below, desk.above = largest(below), smallest(above)


@helper
def _window_of(booster: Booster, node: Node) -> tuple[float, float]:
    """Return the thresholds around those of the two bins that hold several values. Nothing is below NaN."""
    bins, lane = booster.bins, booster.bins.lanes[node.lane]
    last = lane.first_bin + node.cut
    low = bins.edges[last] if not bins.is_mixed[last] else bins.edges[last - 1] if node.cut > 1 else math.nan
    return low, bins.edges[last + (node.cut + 1 < lane.n_bins and bins.is_mixed[last + 1] != 0)]


@kernel
def refine(booster: Booster) -> None:
    """Set the current node's threshold, and update its gain and its left sums."""
    node, heap, rounding = booster.nodes[booster.current], booster.window, rounding_for(booster)
    n_tasks = tasks_for_rows(booster, node.count)
    share(booster.team, booster.collect, n_tasks)
    gradient, packed = node.left_gradient, node.left_packed
    previous, above, n_above, n_missing = -math.inf, math.inf, 0, 0
    for task in range(n_tasks):
        desk = booster.desks[task]
        previous, above = max(previous, desk.below), min(above, desk.above)
        n_above, n_missing = n_above + desk.n_above, n_missing + desk.n_missing
        for i in range(desk.n_found):
            heap_push(heap, desk.found_values[i], desk.found_rows[i])
            if desk.found_values[i] <= node.threshold:
                cell = cell_of(booster.scores.pairs, desk.found_rows[i], rounding)
                gradient, packed = gradient - lane_of(cell, 0), packed - lane_of(cell, 1)
    node.gain, low, high = -math.inf, 0.0, 0.0
    while True:
        value = heap.priorities[0] if heap.size else above if n_above else math.nan
        gain = gain_of(booster, node, gradient, packed, 0.0, PENALISED)
        if value != previous and gain > node.gain * TIE_FACTOR:
            node.gain, node.left_gradient, node.left_packed, low, high = gain, gradient, packed, previous, value
        if not heap.size:
            break
        cell = cell_of(booster.scores.pairs, heap_pop(heap), rounding)
        gradient, packed, previous = gradient + lane_of(cell, 0), packed + lane_of(cell, 1), value
    node.threshold = math.inf if math.isnan(high) else midpoint(low, high)
    booster.output.needs_float64 |= not (math.isnan(high) or survives_float32(low, node.threshold, high))
    if not n_missing:
        node.missing_goes_left = 2 * count_in(booster.scales, node.left_packed) > node.count
