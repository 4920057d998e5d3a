"""Gains from a histogram, for every criterion that depends only on sums.

With `s` for a plane's sum on one side and `w` for that side's weight, a side scores

    s * s / w                              for Gini impurity, and squared error
    s * log(s / w)                         for entropy
    m * half_deviance(1 + s / m)           for Poisson, with m = w * the node's mean

summed over planes, and a cut gains its two sides' scores less the whole node's. Regression targets
are centred, which makes the node's score zero. The flags that these helpers take are constants in
each kernel, so the branches on them compile away.
"""

import math

from fastml._core.jit import helper
from fastml._core.memory import Float64s
from fastml._core.simd import LANES, Vector, add_pair, floats, lane_of, load, minimum, running_sum, store, unzip, where
from fastml._engines.trees.state import PLANE, Grower, Node
from fastml._engines.trees.summaries import TIE, half_deviance, x_log_x


@helper
def add_to_cell(histogram: Float64s, cell: int, weight: float, amount: float, has_classes: bool) -> None:
    if has_classes:
        histogram[cell] += weight
    else:
        add_pair(histogram, 2 * cell, weight, amount)


@helper
def gain_to_beat(grower: Grower, draw: int) -> float:
    """A tie goes to the feature drawn first, in whatever order features are searched."""
    tolerance = grower.node.tolerance
    return grower.best.gain + where(draw < grower.best.draw, -tolerance, tolerance)


@helper
def start_scan(grower: Grower) -> None:
    for plane in range(grower.node.n_planes + 1):
        store(grower.carried, plane * LANES, floats(0))


@helper
def take_gains(grower: Grower, cell: int, slack: Vector, is_group: bool, has_classes: bool, uses_log: bool) -> Vector:
    """Return the gains at the `LANES` cells from `cell` on, and clear those in every plane.

    The cells are consecutive bins of one feature, or the same bin of a group's features. A cut gains
    minus infinity if its `slack` is negative, or if the weight, Poisson or monotonic rules forbid it.
    """
    node, stride = grower.node, PLANE * (LANES if is_group else 1)
    if has_classes:
        gains, left_weight, left = _take_class_gains(grower, cell, stride, is_group, uses_log)
    else:
        gains, left_weight, left = _take_value_gains(grower, cell, stride, is_group, uses_log)
    right_weight = floats(node.weight) - left_weight
    direction = 0 if is_group else grower.table.columns[grower.entries.feature].direction
    if direction:
        origin, right = 0.0 if has_classes else node.value, floats(node.totals[node.n_planes - 1]) - left
        left_value, right_value = left / left_weight + origin, right / right_weight + origin
        gains = where(keeps_direction(node, direction, left_value, right_value), gains, -math.inf)
    return where(minimum(minimum(left_weight, right_weight) - node.min_weight, slack) >= 0, gains, -math.inf)


@helper
def _take_class_gains(grower: Grower, cell: int, stride: int, is_group: bool, uses_log: bool) -> tuple[Vector, ...]:
    """Return the gains, the weights on the left, and the last plane's sums there."""
    node = grower.node
    left = left_sum = left_score = right_score = floats(0)
    for plane in range(node.n_planes):
        left = _carry(grower.carried, plane, _take(grower.histogram, plane * stride + cell), is_group)
        right = floats(node.totals[plane]) - left
        left_sum += left
        left_score += x_log_x(left) if uses_log else left * left
        right_score += x_log_x(right) if uses_log else right * right
    left_weight = left_sum * (1 / grower.sample.n_outputs)
    right_weight = floats(node.weight) - left_weight
    if uses_log:
        score = left_score + right_score - (x_log_x(left_weight) + x_log_x(right_weight)) * grower.sample.n_outputs
    else:
        score = (left_score * right_weight + right_score * left_weight) / (left_weight * right_weight)
    return score - node.score, left_weight, left


@helper
def _take_value_gains(grower: Grower, cell: int, stride: int, is_group: bool, uses_log: bool) -> tuple[Vector, ...]:
    """As `_take_class_gains`. The sum on the right is minus the sum on the left."""
    node, histogram = grower.node, grower.histogram
    left = left_weight = right_weight = score = floats(0)
    for plane in range(node.n_planes):
        index = 2 * (plane * stride + cell)
        weights, sums = unzip(_take(histogram, index), _take(histogram, index + LANES))
        if plane == 0:
            left_weight = _carry(grower.carried, node.n_planes, weights, is_group)
            right_weight = floats(node.weight) - left_weight
        left = _carry(grower.carried, plane, sums, is_group)
        if uses_log:
            on_left, on_right = left_weight * node.values[plane], right_weight * node.values[plane]
            score += on_left * half_deviance(left / on_left + 1.0) + on_right * half_deviance(
                floats(1) - left / on_right
            )
            # Poisson regression cannot predict zero.
            score = where(
                minimum(on_left + left, on_right - left) > TIE * node.weight * node.values[plane], score, -math.inf
            )
        else:
            score += left * left
    return score if uses_log else score * node.weight / (left_weight * right_weight), left_weight, left


@helper
def _take(histogram: Float64s, index: int) -> Vector:
    cells = load(histogram, index)
    store(histogram, index, floats(0))
    return cells


@helper
def _carry(carried: Float64s, slot: int, cells: Vector, is_group: bool) -> Vector:
    """Return the sums up to and including these cells."""
    if is_group:
        sums = cells + load(carried, slot * LANES)
        store(carried, slot * LANES, sums)
    else:
        sums = running_sum(cells) + carried[slot]
        carried[slot] = lane_of(sums, LANES - 1)
    return sums


@helper
def keeps_direction(node: Node, direction: int, left_value: Vector, right_value: Vector) -> Vector:
    """Whether the children's values obey a monotonic constraint and the node's bounds."""
    lesser, greater = (left_value, right_value) if direction > 0 else (right_value, left_value)
    slack = node.tie * node.spread  # For rounding. Values are clipped to the bounds in the end.
    return (lesser >= node.lower - slack) & (lesser <= greater + slack) & (greater <= node.upper + slack)
