"""The absolute-error criterion, which needs each side's weighted median and not just its sums."""

import math

from fastml._core.bits import bit_length
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, invoke
from fastml._core.simd import where
from fastml._engines.trees.histogram import keep_best_cut
from fastml._engines.trees.scoring import keeps_direction
from fastml._engines.trees.state import Grower
from fastml._engines.trees.summaries import TIE, summarize_values


@kernel
def summarize_absolute_error(grower: Grower) -> None:
    summarize_values(grower)  # Categories are still ordered by their means.
    node, sample, medians, sorter = grower.node, grower.sample, grower.medians, grower.sorter
    rows, weights, impurity = sample.rows[node.start :], sample.weights[node.start :], 0.0
    for output in range(sample.n_outputs):
        stretch = output * sample.pitch
        targets = sample.targets[stretch + node.start :]
        for i in range(node.size):
            sorter.keys[i], sorter.items[i] = medians.target_ranks[output * medians.n_rows + rows[i]], i
        sorter.size, sorter.largest_key = node.size, medians.n_rows
        invoke(grower.sort, sorter)
        order, middle, below, half = sorter.items, -1, 0.0, node.weight / 2
        while below < half * (1 - TIE):
            middle += 1
            below += weights[order[middle]]
        median = targets[order[middle]]
        if below <= half * (1 + TIE):
            median = (median + targets[order[middle + 1]]) / 2
        for rank in range(node.size):
            deviation = targets[order[rank]] - median
            medians.ranks[stretch + order[rank]], medians.ordered[stretch + rank] = rank, deviation
            impurity += weights[order[rank]] * abs(deviation)
        node.values[output] = median
    node.value = node.values[0]
    node.impurity, node.tolerance = impurity, node.tie * impurity


@kernel
def find_absolute_error_cut(grower: Grower) -> None:
    entries, gains = grower.entries, grower.medians.gains
    _order_by_bin(grower)
    for cut in range(entries.n_bins):
        gains[cut] = grower.node.impurity if entries.first_cut <= cut < entries.stop_cut else -math.inf
    for output in range(grower.sample.n_outputs):
        _subtract_errors(grower, output)
    top_gain = -math.inf
    for cut in range(entries.n_bins):
        top_gain = max(top_gain, gains[cut])
    keep_best_cut(grower, gains, 0, top_gain)


@helper
def _order_by_bin(grower: Grower) -> None:
    """List the node's rows bin by bin, and leave in `spare` where each bin ends."""
    entries, ends = grower.entries, grower.entries.spare
    for i in range(entries.n_bins + 1):
        ends[i] = 0
    for i in range(entries.size):
        ends[entries.bins[i] + 1] += 1
    for i in range(entries.n_bins):
        ends[i + 1] += ends[i]
    for i in range(entries.size):
        grower.medians.by_bin[ends[entries.bins[i]]] = entries.positions[i] if entries.is_indirect else i
        ends[entries.bins[i]] += 1


@helper
def _subtract_errors(grower: Grower, output: int) -> None:
    """Move the bins to the left side one by one, charging each cut with one output's errors."""
    node, entries, medians = grower.node, grower.entries, grower.medians
    weights, ranks = grower.sample.weights[node.start :], medians.ranks[output * grower.sample.pitch :]
    ordered = medians.ordered[output * grower.sample.pitch :][: node.size]
    left, right = medians.left[: 2 * node.size + 2], medians.right[: 2 * node.size + 2]
    total = _fill_fenwick_trees(grower, ranks, ordered)
    direction = grower.table.columns[entries.feature].direction
    moved, left_weight, left_total = 0, 0.0, 0.0
    for cut in range(entries.stop_cut):
        if moved == entries.spare[cut]:  # An empty bin repeats the cut before it.
            medians.gains[cut] = -math.inf
        while moved < entries.spare[cut]:
            row = medians.by_bin[moved]
            weight, amount, slot = weights[row], weights[row] * ordered[ranks[row]], ranks[row] + 1
            while slot <= node.size:
                left[2 * slot] += weight
                left[2 * slot + 1] += amount
                right[2 * slot] -= weight
                right[2 * slot + 1] -= amount
                slot += slot & -slot
            moved, left_weight, left_total = moved + 1, left_weight + weight, left_total + amount
        if min(left_weight, node.weight - left_weight) < node.min_weight:
            medians.gains[cut] = -math.inf
        if medians.gains[cut] == -math.inf:
            continue
        right_weight = node.weight - left_weight
        medians.gains[cut] -= _least_error(left, ordered, left_weight, left_total)
        medians.gains[cut] -= _least_error(right, ordered, right_weight, total - left_total)
        if direction:
            left_value = _median(left, ordered, left_weight) + node.value
            if not keeps_direction(node, direction, left_value, _median(right, ordered, right_weight) + node.value):
                medians.gains[cut] = -math.inf


@helper
def _fill_fenwick_trees(grower: Grower, ranks: Int32s, ordered: Float64s) -> float:
    """Put all rows on the right, in linear time; return their weighted sum."""
    size, left, right = grower.node.size, grower.medians.left, grower.medians.right
    weights, total = grower.sample.weights[grower.node.start :], 0.0
    for row in range(size):
        slot, amount = ranks[row] + 1, weights[row] * ordered[ranks[row]]
        right[2 * slot], right[2 * slot + 1] = weights[row], amount
        left[2 * slot] = left[2 * slot + 1] = 0.0
        total += amount
    for slot in range(1, size + 1):
        above = slot + (slot & -slot)
        if above <= size:
            right[2 * above] += right[2 * slot]
            right[2 * above + 1] += right[2 * slot + 1]
    return total


@helper
def _least_error(tree: Float64s, ordered: Float64s, weight: float, total: float) -> float:
    """Return the absolute error of a Fenwick tree's rows about their median."""
    rank, weight_below, total_below = _descend(tree, len(ordered), weight / 2)
    return total - 2 * total_below - ordered[rank] * (weight - 2 * weight_below)


@helper
def _median(tree: Float64s, ordered: Float64s, weight: float) -> float:
    low, _, _ = _descend(tree, len(ordered), weight / 2 * (1 - TIE))
    high, _, _ = _descend(tree, len(ordered), weight / 2 * (1 + TIE))
    return (ordered[low] + ordered[high]) / 2


@helper
def _descend(tree: Float64s, size: int, wanted_weight: float) -> tuple[int, float, float]:
    """Find the rank at which the weight reaches `wanted_weight`; return it and the sums below it."""
    rank, weight_below, total_below = 0, 0.0, 0.0
    step = 1 << bit_length(size) - 1
    while step:
        slot = min(rank + step, size)
        is_below = (rank + step < size) & (weight_below + tree[2 * slot] < wanted_weight)
        weight_below = where(is_below, weight_below + tree[2 * slot], weight_below)
        total_below = where(is_below, total_below + tree[2 * slot + 1], total_below)
        rank, step = where(is_below, slot, rank), step >> 1
    return rank, weight_below, total_below
