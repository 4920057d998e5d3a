"""Turning grown splits and reordered rows into stored trees."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Int32s, Records
from fastml._core.random import random_fraction
from fastml._core.simd import bits_to_float, float_to_bits, where
from fastml._core.spans import copy
from fastml._engines.trees import store
from fastml._engines.trees.category_sets import collect_categories
from fastml._engines.trees.problem import Problem
from fastml._engines.trees.splitting import boundary_between, summarize
from fastml._engines.trees.state import LEAF, Branch, Draft, Grower, Range
from fastml._engines.trees.store import FEATURE_MASK, IS_CATEGORICAL, MISSING_GOES_LEFT, ROUNDED_BIT, Tree
from fastml._engines.trees.thresholds import midpoint, survives_float32


def finish_trees(grower: Grower, problem: Problem, roots: NDArray[Any]) -> list[Tree]:
    """Store the trees grown from `roots`."""
    n_splits = _count_splits(grower, roots, len(roots), grower.entries.spare)
    n_trees, n_nodes = len(roots), 2 * n_splits + len(roots)
    n_described = n_nodes if problem.describes_inner_nodes else n_splits + n_trees
    draft = Draft(
        n_trees=n_trees,
        roots=roots,
        nodes=np.empty(n_nodes, store.NODE),
        ranges=np.empty(n_nodes, Range.dtype()),
        describes_inner_nodes=problem.describes_inner_nodes,
        width=problem.width,
        values=np.empty((n_described, problem.width)),
        counts=np.empty(n_described, np.int32),
        weights=np.empty(n_described),
        impurities=np.empty(n_described),
        **{name: np.empty(n_splits, np.int32) for name in ("features", "low_rows", "high_rows")},
        **{name: np.zeros(n_trees + 1, np.int64) for name in ("node_starts", "value_starts", "category_starts")},
    )
    _lay_out(grower, draft)
    needs_float64 = np.zeros(n_trees, np.int32)
    low, high = problem.values_at(draft.low_rows, draft.features), problem.values_at(draft.high_rows, draft.features)
    _place_thresholds(draft, low, high, grower.rules.is_random, needs_float64)
    _describe_nodes(grower, draft)
    if problem.is_monotonic:
        _clip_values(grower, draft, np.empty(2 * n_nodes))
    categories = collect_categories(grower, draft) if problem.n_categories else np.empty(0, np.int32)

    # Back from the scaled targets and weights, with impurities per unit of weight and per output.
    values = draft.values[: draft.value_starts[-1]] * problem.target_unit
    draft.impurities /= draft.weights
    draft.impurities *= problem.impurity_unit
    draft.impurities /= problem.n_outputs
    draft.weights *= problem.weight_unit
    node_starts, value_starts = draft.node_starts.tolist(), draft.value_starts.tolist()
    category_starts, trees = draft.category_starts.tolist(), []
    for i in range(n_trees):
        nodes = slice(node_starts[i], node_starts[i + 1])
        leaves = slice((nodes.start + i) // 2, (nodes.stop + i + 1) // 2)
        described = nodes if problem.describes_inner_nodes else leaves
        tree = Tree(
            nodes=draft.nodes[nodes],
            values=values[value_starts[i] : value_starts[i + 1]],
            counts=draft.counts[described],
            weights=draft.weights[described],
            impurities=draft.impurities[described],
            categories=categories[category_starts[i] : category_starts[i + 1]],
            criterion=problem.criterion.name,
            n_outputs=problem.n_outputs,
            needs_float64=bool(needs_float64[i]),
        )
        trees.append(tree)
    return trees


@kernel
def _count_splits(grower: Grower, roots: Records[Branch], n_trees: int, queue: Int32s) -> int:
    n_splits = 0
    for tree in range(n_trees):
        queue[n_splits] = grower.splits[roots[tree].start].left
        n_found = n_splits + (queue[n_splits] != LEAF)
        while n_splits < n_found:
            split, n_splits = grower.splits[queue[n_splits]], n_splits + 1
            queue[n_found] = split.left
            n_found += split.left != LEAF
            queue[n_found] = split.right
            n_found += split.right != LEAF
    return n_splits


@kernel
def _lay_out(grower: Grower, draft: Draft) -> None:
    """Number the nodes in pre-order."""
    stack, n_nodes, n_splits = grower.branches, 0, 0
    for tree in range(draft.n_trees):
        start, stop, depth = draft.roots[tree].start, draft.roots[tree].stop, 0
        middle = grower.splits[start].left
        while depth >= 0:
            node, rows = draft.nodes[n_nodes], draft.ranges[n_nodes]
            node.test, node.skip, rows.start, rows.stop = 0, 0, start, stop
            if middle != LEAF:
                split, right = grower.splits[middle], stack[depth]
                node.test = split.feature | MISSING_GOES_LEFT * split.missing_goes_left
                node.test |= IS_CATEGORICAL * grower.table.columns[split.feature].is_categorical
                draft.features[n_splits] = split.feature
                draft.low_rows[n_splits], draft.high_rows[n_splits] = split.low_row, split.high_row
                right.start, right.middle, right.stop, right.parent = middle, split.right, stop, n_nodes
                stop, middle, depth, n_splits = middle, split.left, depth + 1, n_splits + 1
            else:
                depth -= 1
                if depth >= 0:
                    right = stack[depth]
                    start, middle, stop = right.start, right.middle, right.stop
                    draft.nodes[right.parent].skip = n_nodes + 1 - right.parent
            n_nodes += 1
        draft.node_starts[tree + 1] = n_nodes


@kernel
def _place_thresholds(draft: Draft, lows: Float64s, highs: Float64s, is_random: bool, needs_float64: Int32s) -> None:
    """Put each threshold in the gap between the two sides' values."""
    split = 0
    for tree in range(draft.n_trees):
        for index in range(draft.node_starts[tree], draft.node_starts[tree + 1]):
            node = draft.nodes[index]
            if node.skip == 0:
                continue
            low, high, split = lows[split], highs[split], split + 1
            if math.isnan(low) or math.isnan(high):  # Missing values on one side, all else on the other.
                node.threshold = where(math.isnan(low), -math.inf, math.inf)
                continue
            threshold = midpoint(low, high)
            if is_random:
                share = random_fraction(draft.roots[tree].seed, draft.node_starts[tree] - index - 2**40)
                anywhere = bits_to_float(float_to_bits(low * (1 - share) + high * share) & ~ROUNDED_BIT)
                if low <= anywhere < high:
                    threshold = anywhere
            node.threshold = threshold
            needs_float64[tree] |= not (node.test & IS_CATEGORICAL or survives_float32(low, threshold, high))


@kernel
def _describe_nodes(grower: Grower, draft: Draft) -> None:
    """Record values and statistics. Pure leaves of one class share a row of values."""
    node, n_described, n_rows, pure_rows = grower.node, 0, 0, grower.pure_rows
    shares_rows = node.has_classes and grower.sample.n_outputs == 1 and not draft.describes_inner_nodes
    for tree in range(draft.n_trees):
        for label in range(len(pure_rows)):
            pure_rows[label] = -1
        for index in range(draft.node_starts[tree], draft.node_starts[tree + 1]):
            stored, rows = draft.nodes[index], draft.ranges[index]
            if stored.skip and not draft.describes_inner_nodes:
                continue
            summarize(grower, rows.start, rows.stop)
            draft.counts[n_described], draft.weights[n_described] = node.size, node.weight
            draft.impurities[n_described] = node.impurity
            n_described += 1
            row = n_rows
            if shares_rows and node.n_planes == 1:
                label = int(grower.sample.targets[rows.start])
                if pure_rows[label] < 0:
                    pure_rows[label] = row
                row = pure_rows[label]
            if row == n_rows:
                copy(node.values, draft.values[row * draft.width :], draft.width)
                n_rows += 1
            if stored.skip == 0:
                stored.threshold = store.box(row - draft.value_starts[tree])
        draft.value_starts[tree + 1] = n_rows


@kernel
def _clip_values(grower: Grower, draft: Draft, bounds: Float64s) -> None:
    """Hold each node's value within the bounds that monotonic splits above it have set."""
    width, values = draft.width, draft.values
    constrained = values[width - 1 :]  # The only output, or the second of two classes.
    for tree in range(draft.n_trees):
        root = draft.node_starts[tree]
        bounds[2 * root], bounds[2 * root + 1] = -math.inf, math.inf
        for index in range(root, draft.node_starts[tree + 1]):
            node, lower, upper = draft.nodes[index], bounds[2 * index], bounds[2 * index + 1]
            if node.skip:
                left, right = index + 1, index + node.skip
                boundary = boundary_between(constrained[left * width], constrained[right * width], lower, upper)
                direction = grower.table.columns[node.test & FEATURE_MASK].direction
                bounds[2 * left] = where(direction < 0, boundary, lower)
                bounds[2 * left + 1] = where(direction > 0, boundary, upper)
                bounds[2 * right] = where(direction > 0, boundary, lower)
                bounds[2 * right + 1] = where(direction < 0, boundary, upper)
            constrained[index * width] = min(max(constrained[index * width], lower), upper)
            if width == 2:
                values[index * width] = 1 - constrained[index * width]
