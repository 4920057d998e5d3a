"""What each criterion makes of a node: its weight, value, impurity and histogram inputs."""

import math

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s
from fastml._core.simd import LANES, Vector, floats, lane_numbers, load, maximum, store, sum_of, to_ints, where
from fastml._core.vector_math import log
from fastml._engines.trees.state import PLANE, Grower

TIE = 1e-12  # Gains are tied within this share of the node's impurity, plus what rounding adds.
_ROUNDING = 2.0**-50
_WIDEST_TIE = 1e-6
SMALLEST = 1e-300


@helper
def x_log_x(values: Vector) -> Vector:
    """Count zero, and rounding errors below it, as contributing nothing."""
    positive = maximum(values, floats(SMALLEST))
    return positive * log(positive)


@helper
def half_deviance(ratios: Vector) -> Vector:
    """Return the Poisson loss of values at these ratios to the prediction, per unit of that."""
    return x_log_x(ratios) - (ratios - 1.0)


@helper
def summarize_values(grower: Grower) -> None:
    """Centre the targets on the node's own mean, so that their origin costs no digits."""
    node, sample = grower.node, grower.sample
    weights, size, impurity, magnitude = sample.weights[node.start :], node.size, 0.0, 0.0
    for output in range(sample.n_outputs):
        targets = sample.targets[output * sample.pitch + node.start :]
        # Deviations from one of the targets are exactly zero in a pure node.
        pivot, weight, offset = targets[0], floats(0), floats(0)
        for i in range(0, size, LANES):
            live_weights = where(lane_numbers() < size - i, load(weights, i), 0)
            weight += live_weights
            offset += live_weights * (load(targets, i) - pivot)
        node.weight = sum_of(weight)
        mean_offset, squares = sum_of(offset) / node.weight, floats(0)
        for i in range(0, size, LANES):
            deviations = load(targets, i) - pivot - mean_offset
            amounts = where(lane_numbers() < size - i, load(weights, i), 0) * deviations
            store(node.amounts, output * sample.pitch + i, amounts)
            squares += amounts * deviations
        node.values[output], node.totals[output] = pivot + mean_offset, 0.0
        magnitude = max(magnitude, abs(pivot))
        impurity += sum_of(squares)
    node.n_planes, node.value, node.spread = sample.n_outputs, node.values[0], math.sqrt(impurity / node.weight)
    # Decimal targets far from zero were rounded on the way in, which must not decide between cuts.
    node.tie = TIE + min(_ROUNDING * magnitude / max(node.spread, SMALLEST), _WIDEST_TIE)
    node.impurity, node.tolerance = impurity, node.tie * impurity


@kernel
def summarize_squared_error(grower: Grower) -> None:
    summarize_values(grower)


@kernel
def summarize_poisson(grower: Grower) -> None:
    """The impurity is half the Poisson deviance."""
    summarize_values(grower)
    node, sample = grower.node, grower.sample
    weights, deviance = sample.weights[node.start :], floats(0)
    for output in range(sample.n_outputs):
        targets, mean = sample.targets[output * sample.pitch + node.start :], max(node.values[output], SMALLEST)
        for i in range(0, node.size, LANES):
            losses = half_deviance(load(targets, i) / mean) * load(weights, i) * mean
            deviance += where(lane_numbers() < node.size - i, losses, 0)
    if node.impurity > 0:
        node.impurity = max(sum_of(deviance), SMALLEST)
    node.tolerance = node.tie * node.impurity


@helper
def _summarize_classes(grower: Grower, uses_entropy: bool) -> None:
    """Give a plane only to the classes present: deep nodes have few."""
    node, sample, partial = grower.node, grower.sample, grower.class_weights
    weights, n_planes, impurity = sample.weights[node.start :], 0, 0.0
    for output in range(sample.n_outputs):
        labels = sample.targets[output * sample.pitch + node.start :]
        values = node.values[grower.class_starts[output] : grower.class_starts[output + 1]]
        _weigh_classes(labels, weights, node.size, partial[: len(values) * LANES])
        first_plane, weight = n_planes, 0.0
        for label in range(len(values)):
            values[label] = node.totals[n_planes] = sum_of(load(partial, label * LANES))
            store(partial, label * LANES, floats(0))
            grower.class_cells[label] = n_planes * PLANE
            n_planes += values[label] > 0
            weight += values[label]
        for label in range(len(values)):
            values[label] /= weight
            if uses_entropy:
                impurity -= weight * values[label] * math.log(max(values[label], SMALLEST))
            else:
                impurity += weight * values[label] * (1 - values[label])
        cells = node.cells[output * sample.pitch :]
        if n_planes - first_plane == len(values):
            for i in range(0, node.size, LANES):
                store(cells, i, (to_ints(load(labels, i)) + first_plane) * PLANE)
        elif n_planes - first_plane > 1 or sample.n_outputs > 1:
            for i in range(node.size):
                cells[i] = grower.class_cells[int(labels[i])]
        node.weight, node.value = weight, values[len(values) - 1]
    node.n_planes, node.impurity, node.spread, node.tie = n_planes, impurity, 1.0, TIE
    node.tolerance = TIE * impurity + _ROUNDING * node.weight
    node.score = -impurity if uses_entropy else sample.n_outputs * node.weight - impurity


@helper
def _weigh_classes(labels: Float64s, weights: Float64s, size: int, partial: Float64s) -> None:
    """Keep a vector of partial sums per class, or each addition would wait for the one before."""
    if len(partial) != 2 * LANES:
        for i in range(size):
            partial[int(labels[i]) * LANES + (i & LANES - 1)] += weights[i]
        return
    first = second = floats(0)
    for i in range(0, size, LANES):
        live_weights = where(lane_numbers() < size - i, load(weights, i), 0)
        in_second = live_weights * load(labels, i)
        first, second = first + (live_weights - in_second), second + in_second
    store(partial, 0, first)
    store(partial, LANES, second)


@kernel
def summarize_gini(grower: Grower) -> None:
    _summarize_classes(grower, False)


@kernel
def summarize_entropy(grower: Grower) -> None:
    _summarize_classes(grower, True)
