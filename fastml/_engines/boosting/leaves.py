"""Giving a grown tree its values, and storing it."""

import math

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, invoke
from fastml._core.quantiles import select_quantile
from fastml._core.team import share
from fastml._engines.boosting.cells import hessian_in, pair_at
from fastml._engines.boosting.lists import rows_of, tasks_for_rows
from fastml._engines.boosting.state import NONE, Booster, Node
from fastml._engines.trees.category_sets import write_set
from fastml._engines.trees.splitting import boundary_between
from fastml._engines.trees.store import IS_CATEGORICAL, MISSING_GOES_LEFT, StoredNode, box

N_SUMS = 4


@helper
def bound_children(booster: Booster, node: Node) -> None:
    """Keep the children on their own sides of a monotonic split, and within the node's bounds."""
    left, right, direction = booster.nodes[node.left], booster.nodes[node.left + 1], booster.bins.directions[node.lane]
    boundary = boundary_between(left.value, right.value, node.lower, node.upper)
    for side in range(2):
        child, rise = booster.nodes[node.left + side], direction if side else -direction
        child.lower, child.upper = boundary if rise > 0 else node.lower, boundary if rise < 0 else node.upper
        child.value = min(max(child.value, child.lower), child.upper)


@kernel
def finish(booster: Booster) -> None:
    """Take values, bounds and gains out of integer units, complete the tree, and write it to the output."""
    nodes, rules, unit = booster.nodes, booster.rules, booster.scales.hessian / booster.scales.gradient
    for index in range(booster.n_nodes):
        node = nodes[index]
        node.lower, node.upper = max(node.lower * unit, -rules.max_step), min(node.upper * unit, rules.max_step)
        node.value = min(max(node.value * unit, node.lower), node.upper)
        node.gain = max(node.gain, 0.0) * unit / booster.scales.gradient
        node.weight, node.impurity = node.count, 0.0
    if rules.ccp_alpha:
        _prune(booster)
    _number_nodes(booster)
    if booster.measure_leaves:
        share(booster.team, booster.measure_leaves, tasks_for_rows(booster, nodes[0].count))
    _sum_up_subtrees(booster)
    booster.output.n_category_words = 0
    for index in range(booster.n_nodes):
        if nodes[index].position != NONE:
            if nodes[index].left != NONE and (booster.fit_quantile or rules.is_classic):  # The values are new.
                bound_children(booster, nodes[index])
            _store(booster, index)


@helper
def _prune(booster: Booster) -> None:
    """Keep the subtrees that gain more than `ccp_alpha` per split. `impurity` holds that surplus meanwhile."""
    nodes = booster.nodes
    price = booster.rules.ccp_alpha * hessian_in(booster.scales, nodes[0].packed) / booster.scales.hessian
    for index in range(booster.n_nodes - 1, -1, -1):
        node = nodes[index]
        if node.left != NONE:
            node.impurity = max(node.gain - price + nodes[node.left].impurity + nodes[node.left + 1].impurity, 0.0)
            node.left = node.left if node.impurity else NONE


@helper
def _number_nodes(booster: Booster) -> None:
    """Number the nodes that remain in pre-order, and list the leaves."""
    nodes, stack, depth, position = booster.nodes, booster.heap.items, 1, 0
    for index in range(booster.n_nodes):
        nodes[index].position = NONE
    stack[0] = 0
    while depth:
        index = stack[depth - 1]
        nodes[index].position, position = position, position + 1
        if nodes[index].left == NONE:
            booster.leaves[booster.n_leaves], depth = index, depth - 1
            booster.n_leaves += 1
        else:
            stack[depth - 1], stack[depth], depth = nodes[index].left + 1, nodes[index].left, depth + 1
    booster.output.n_nodes = position


@kernel
def measure_leaves(booster: Booster, task: int, n_tasks: int) -> None:
    """Take what the integer sums don't tell from the leaves' rows. Tasks get about equal numbers of those."""
    start = 0
    for leaf in range(booster.n_leaves):
        node = booster.nodes[booster.leaves[leaf]]
        if (start + node.count // 2) * n_tasks // booster.nodes[0].count == task:
            _settle(booster, node, _sums_of(booster, booster.leaves[leaf]))
            if booster.fit_quantile:
                invoke(booster.fit_quantile, booster, booster.leaves[leaf], start)
        start += node.count


@kernel
def add_up_leaves(booster: Booster) -> None:
    """Do the first half of that, for one partition's rows."""
    for leaf in range(booster.n_leaves):
        sums = _sums_of(booster, booster.leaves[leaf])
        for index in range(N_SUMS):
            booster.leaf_sums[leaf * N_SUMS + index] = sums[index]


@kernel
def settle_leaves(booster: Booster) -> None:
    """Do the second half, from the sums over all partitions."""
    for leaf in range(booster.n_leaves):
        sums = booster.leaf_sums[leaf * N_SUMS :]
        _settle(booster, booster.nodes[booster.leaves[leaf]], (sums[0], sums[1], sums[2], sums[3]))


@helper
def _sums_of(booster: Booster, leaf: int) -> tuple[float, float, float, float]:
    scores, weight, gradient, hessian, squares = booster.scores, 0.0, 0.0, 0.0, 0.0
    for index in range(booster.n_training_shards):
        rows = rows_of(booster, index, leaf)
        for i in range(len(rows)):
            row = rows[i]
            row_weight = scores.weights[row] if len(scores.weights) else 1.0
            slope, curvature = pair_at(scores, row)
            weight = weight + row_weight
            gradient = gradient + slope
            squares = squares + slope / row_weight * slope
            hessian += scores.hessians[row] if len(scores.hessians) else curvature
    return weight, gradient, hessian, squares


@helper
def _settle(booster: Booster, node: Node, sums: tuple[float, float, float, float]) -> None:
    weight, gradient, hessian, squares = sums
    node.weight, hessian = weight, hessian + booster.rules.l2
    step = -gradient / hessian if hessian > 1e-150 * weight else 0.0
    if booster.rules.is_classic:
        node.impurity = max(squares - gradient / weight * gradient, 0.0)
        node.value = booster.leaf_factor * step
    else:  # The lightest rows' cells are rounded coarsely.
        node.value = min(max(step, node.lower), node.upper)


@kernel
def list_residuals(booster: Booster, leaf: int) -> int:
    """Put a leaf's residuals and their weights at the start of the work space; return their count."""
    return _list_residuals(booster, leaf, booster.residuals, booster.residual_weights)


@helper
def _list_residuals(booster: Booster, leaf: int, residuals: Float64s, weights: Float64s) -> int:
    scores, n_rows = booster.scores, 0
    for index in range(booster.n_training_shards):
        rows = rows_of(booster, index, leaf)
        for i in range(len(rows)):
            residuals[n_rows + i] = scores.targets[rows[i]] - scores.raw[rows[i]]
            weights[n_rows + i] = scores.weights[rows[i]] if len(scores.weights) else 1.0
        n_rows += len(rows)
    return n_rows


@kernel
def fit_quantile(booster: Booster, leaf: int, start: int) -> None:
    """Set a leaf to a quantile of its residuals, using the work space from `start` on."""
    scores, node = booster.scores, booster.nodes[leaf]
    residuals, weights = booster.residuals[start : start + node.count], booster.residual_weights[start:]
    n_rows = _list_residuals(booster, leaf, residuals, weights)
    interpolates = not (len(scores.weights) or booster.rules.is_classic)
    node.value = centre = select_quantile(residuals, weights, booster.quantile, interpolates)
    if booster.is_huber:  # One step from the median toward the optimum (Friedman, 2001).
        pull = 0.0
        for i in range(n_rows):
            pull += weights[i] * min(max(residuals[i] - centre, -scores.parameter), scores.parameter)
        node.value += pull / node.weight


@helper
def _sum_up_subtrees(booster: Booster) -> None:
    """Describe inner nodes by their children, and clear the bounds so that they can be set from those values."""
    for index in range(booster.n_nodes - 1, -1, -1):
        node = booster.nodes[index]
        node.lower, node.upper = -math.inf, math.inf
        if node.left != NONE:
            left, right = booster.nodes[node.left], booster.nodes[node.left + 1]
            node.weight, node.impurity = left.weight + right.weight, left.impurity + right.impurity + node.gain
            node.value = left.value + (right.value - left.value) * (right.weight / node.weight)


@helper
def _store(booster: Booster, index: int) -> None:
    node, output = booster.nodes[index], booster.output
    at, stored = node.position, output.nodes[node.position]
    # Classic trees keep their own values, and leave the learning rate to the model.
    output.values[at] = node.value if booster.rules.is_classic else node.value * booster.rules.learning_rate
    output.counts[at], output.weights[at], output.impurities[at] = node.count, node.weight, node.impurity / node.weight
    stored.test, stored.skip, stored.threshold = 0, 0, box(at)
    if node.left != NONE:
        lane = booster.bins.lanes[node.lane]
        stored.test = lane.feature | MISSING_GOES_LEFT * node.missing_goes_left | IS_CATEGORICAL * lane.is_categorical
        stored.skip, stored.threshold = booster.nodes[node.left + 1].position - at, node.threshold
        if lane.is_categorical:
            invoke(booster.store_categories, booster, index, stored)


@kernel
def store_categories(booster: Booster, index: int, stored: StoredNode) -> None:
    node, output, members, size = booster.nodes[index], booster.output, booster.desks[0].sorter.items, 0
    lane, goes_left = booster.bins.lanes[node.lane], booster.category_sets[index * booster.set_words :]
    for key in range(1, lane.n_bins):
        members[size] = int(booster.bins.edges[lane.first_bin + key])
        size += (goes_left[key >> 6] >> (key & 63) & 1 != 0) != node.missing_goes_left
    output.n_category_words = write_set(stored, members[:size], output.categories, output.n_category_words, 0)
