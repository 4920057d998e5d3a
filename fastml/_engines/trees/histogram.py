"""The best cut of a binned feature, for every criterion that depends only on sums.

With `s` for a plane's sum on one side and `w` for that side's weight, a side scores

    sum(s * s) / w          for squared error and Gini impurity
    sum(s * log(s / w))     for Poisson deviance and entropy

and a cut gains its two sides' scores less the whole node's.
"""

import math

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s
from fastml._core.simd import (
    LANES,
    Vector,
    floats,
    lane_numbers,
    largest,
    last_lane,
    load,
    log,
    lowest_bit,
    mask_bits,
    maximum,
    running_sum,
    store,
    sum_of,
    where,
)
from fastml._engines.trees.state import MAX_BINS, PLANE, Grower, Node
from fastml._engines.trees.summaries import SMALLEST, TIE, x_log_x

_MAX_MASKED_PLANES = 8  # With more, a pass per plane costs more than scattering.


@kernel
def find_squared_error_cut(grower: Grower) -> None:
    _find_cut(grower, False, False)


@kernel
def find_poisson_cut(grower: Grower) -> None:
    _find_cut(grower, False, True)


@kernel
def find_gini_cut(grower: Grower) -> None:
    _find_cut(grower, True, False)


@kernel
def find_entropy_cut(grower: Grower) -> None:
    _find_cut(grower, True, True)


@helper
def _find_cut(grower: Grower, has_classes: bool, uses_log: bool) -> None:
    """More bins than a histogram holds come sorted, and go through it a stretch at a time."""
    node, entries = grower.node, grower.entries
    for plane in range(node.n_planes):
        grower.carried[plane] = 0.0
    start = first_bin = 0
    while first_bin < entries.n_bins:
        stop, stop_bin = entries.size, min(first_bin + MAX_BINS, entries.n_bins)
        if stop_bin < entries.n_bins:
            stop = start + MAX_BINS
            while entries.bins[stop] < stop_bin:
                stop += 1
        if entries.n_bins == 2 and node.n_planes <= _MAX_MASKED_PLANES and not entries.is_indirect:
            _sum_first_bin(grower, has_classes)
        else:
            _accumulate(grower, start, stop, first_bin, has_classes)
        if entries.n_zeros and first_bin <= entries.zero_bin < stop_bin:
            for plane in range(node.n_planes):
                grower.histogram[plane * PLANE + entries.zero_bin - first_bin] += entries.zero_totals[plane]
        top_gain = _score_cuts(grower, first_bin, stop_bin, has_classes, uses_log)
        keep_best_cut(grower, grower.gains, first_bin, top_gain)
        start, first_bin = stop, stop_bin


@helper
def keep_best_cut(grower: Grower, gains: Float64s, first_bin: int, top_gain: float) -> None:
    """Take the first cut that ties with `top_gain`, if that beats the best so far by more than a tie."""
    tolerance = grower.node.tolerance
    if top_gain > grower.best.gain + tolerance:
        i = tied = 0
        while not tied:
            tied = mask_bits(load(gains, i) >= top_gain - tolerance)
            i += LANES
        grower.best.gain, grower.entries.best_cut = top_gain, first_bin + i - LANES + lowest_bit(tied)


@helper
def _accumulate(grower: Grower, start: int, stop: int, first_bin: int, has_classes: bool) -> None:
    node, entries, sample, histogram = grower.node, grower.entries, grower.sample, grower.histogram
    weights, bins, positions = sample.weights[node.start :], entries.bins, entries.positions
    for output in range(sample.n_outputs):
        cells, amounts = node.cells[output * sample.pitch * has_classes :], node.amounts
        if not has_classes:
            amounts = amounts[output * sample.pitch :]
        if entries.is_indirect:
            for i in range(start, stop):
                _add(histogram, bins[i] - first_bin, positions[i], weights, cells, amounts, output, has_classes)
        else:
            for i in range(stop):
                _add(histogram, bins[i], i, weights, cells, amounts, output, has_classes)


@helper
def _add(
    histogram: Float64s,
    cell: int,
    row: int,
    weights: Float64s,
    cells: Int32s,
    amounts: Float64s,
    output: int,
    has_classes: bool,
) -> None:
    if has_classes:
        histogram[cells[row] + cell] += weights[row]
    else:
        if output == 0:
            histogram[cell] += weights[row]
        histogram[(1 + output) * PLANE + cell] += amounts[row]


@helper
def _sum_first_bin(grower: Grower, has_classes: bool) -> None:
    """Two bins need no scattering, which would also stall on adding to the same cells."""
    node, entries, sample = grower.node, grower.entries, grower.sample
    weights = sample.weights[node.start :]
    for plane in range(node.n_planes):
        total = floats(0)
        if has_classes:
            for output in range(sample.n_outputs):
                cells = node.cells[output * sample.pitch :]
                for i in range(0, entries.size, LANES):
                    total += where(load(cells, i) + load(entries.bins, i) == plane * PLANE, load(weights, i), 0)
        else:
            amounts = node.amounts[(plane - 1) * sample.pitch :] if plane else weights
            for i in range(0, entries.size, LANES):
                total += where(load(entries.bins, i) == 0, load(amounts, i), 0)
        store(grower.histogram, plane * PLANE, where(lane_numbers() == 0, floats(sum_of(total)), 0))


@helper
def _take_left_sums(grower: Grower, plane: int, offset: int) -> Vector:
    """Return one plane's sums left of the next `LANES` cuts, and clear those cells."""
    sums = running_sum(load(grower.histogram, plane * PLANE + offset)) + grower.carried[plane]
    store(grower.histogram, plane * PLANE + offset, floats(0))
    grower.carried[plane] = last_lane(sums)
    return sums


@helper
def _score_cuts(grower: Grower, first_bin: int, stop_bin: int, has_classes: bool, uses_log: bool) -> float:
    """Write each cut's gain, or minus infinity if it is forbidden; return the largest."""
    node, entries = grower.node, grower.entries
    direction, first_plane = grower.table.columns[entries.feature].direction, int(not has_classes)
    whole_score, whole_sum = _score_node(node, first_plane, uses_log)
    top = floats(-math.inf)
    for offset in range(0, stop_bin - first_bin, LANES):
        cuts = lane_numbers() + (first_bin + offset)
        is_allowed = (cuts >= entries.first_cut) & (cuts < entries.stop_cut)
        left = right = left_sum = left_score = right_score = floats(0)
        for plane in range(first_plane, node.n_planes):
            left = _take_left_sums(grower, plane, offset)
            right = floats(node.totals[plane]) - left
            left_sum += left
            left_score += x_log_x(left) if uses_log else left * left
            right_score += x_log_x(right) if uses_log else right * right
            if uses_log and not has_classes:  # Poisson regression cannot predict zero.
                is_allowed &= (left > TIE * node.totals[plane]) & (right > TIE * node.totals[plane])
        left_weight = left_sum * (1 / grower.sample.n_outputs) if has_classes else _take_left_sums(grower, 0, offset)
        right_weight = floats(node.weight) - left_weight
        is_allowed &= (left_weight >= node.min_weight) & (right_weight >= node.min_weight)
        if direction:
            left_value, right_value = left / left_weight + node.origin, right / right_weight + node.origin
            is_allowed &= keeps_direction(node, direction, left_value, right_value)
        if uses_log:
            score = left_score - left_sum * log(maximum(left_weight, floats(SMALLEST))) + right_score
            score -= (floats(whole_sum) - left_sum) * log(maximum(right_weight, floats(SMALLEST)))
        else:
            score = (left_score * right_weight + right_score * left_weight) / (left_weight * right_weight)
        gains = where(is_allowed, score - whole_score, -math.inf)
        store(grower.gains, offset, gains)
        top = maximum(gains, top)
    return largest(top)


@helper
def _score_node(node: Node, first_plane: int, uses_log: bool) -> tuple[float, float]:
    score = total = 0.0
    for plane in range(first_plane, node.n_planes):
        amount = node.totals[plane]
        score += amount * (math.log(max(amount / node.weight, SMALLEST)) if uses_log else amount)
        total += amount
    return (score if uses_log else score / node.weight), total


@helper
def keeps_direction(node: Node, direction: int, left_value: Vector, right_value: Vector) -> Vector:
    """Whether the children's values obey a monotonic constraint and the node's bounds."""
    lesser, greater = (left_value, right_value) if direction > 0 else (right_value, left_value)
    return (lesser >= node.lower) & (lesser <= greater) & (greater <= node.upper)
