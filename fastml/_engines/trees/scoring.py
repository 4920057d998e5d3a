"""Gains from a histogram, for every criterion that depends only on sums.

With `s` for a plane's sum on one side and `w` for that side's weight, a side scores

    sum(s * s) / w          for squared error and Gini impurity
    sum(s * log(s / w))     for Poisson deviance and entropy

and a cut gains its two sides' scores less the whole node's. The flags that these helpers take are
constants in each kernel, so the branches on them compile away.
"""

import math

from fastml._core.jit import helper
from fastml._core.memory import Float64s
from fastml._core.simd import (
    LANES,
    Vector,
    add_pair,
    floats,
    lane_of,
    load,
    log,
    maximum,
    minimum,
    running_sum,
    store,
    unzip,
    where,
)
from fastml._engines.trees.state import PLANE, Grower, Node
from fastml._engines.trees.summaries import SMALLEST, TIE, x_log_x


@helper
def add_to_cell(histogram: Float64s, cell: int, weight: float, amount: float, has_classes: bool) -> None:
    if has_classes:
        histogram[cell] += weight
    else:
        add_pair(histogram, 2 * cell, weight, amount)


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
    node, histogram = grower.node, grower.histogram
    left = right = weights = left_sum = right_sum = left_score = right_score = floats(0)
    for plane in range(node.n_planes):
        index = plane * PLANE * (LANES if is_group else 1) + cell
        if has_classes:
            sums = _take(histogram, index)
        else:
            weights, sums = unzip(_take(histogram, 2 * index), _take(histogram, 2 * index + LANES))
        left = _carry(grower.carried, plane, sums, is_group)
        right = floats(node.totals[plane]) - left
        left_sum, right_sum = left_sum + left, right_sum + right
        left_score += x_log_x(left) if uses_log else left * left
        right_score += x_log_x(right) if uses_log else right * right
        if uses_log and not has_classes:  # Poisson regression cannot predict zero.
            left_score = where(minimum(left, right) > TIE * node.totals[plane], left_score, -math.inf)
    if has_classes:
        left_weight = left_sum * (1 / grower.sample.n_outputs)
    else:
        left_weight = _carry(grower.carried, node.n_planes, weights, is_group)
    right_weight = floats(node.weight) - left_weight
    if uses_log:
        left_score -= left_sum * log(maximum(left_weight, floats(SMALLEST)))
        right_score -= right_sum * log(maximum(right_weight, floats(SMALLEST)))
        gains = left_score + right_score - node.score
    elif has_classes:
        gains = (left_score * right_weight + right_score * left_weight) / (left_weight * right_weight) - node.score
    else:  # Centred targets sum to zero, so both sides have the same squared sum.
        gains = left_score * node.weight / (left_weight * right_weight)
    direction = 0 if is_group else grower.table.columns[grower.entries.feature].direction
    if direction:
        left_value, right_value = left / left_weight + node.origin, right / right_weight + node.origin
        gains = where(keeps_direction(node, direction, left_value, right_value), gains, -math.inf)
    return where(minimum(minimum(left_weight, right_weight) - node.min_weight, slack) >= 0, gains, -math.inf)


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
    return (lesser >= node.lower) & (lesser <= greater) & (greater <= node.upper)
