"""Reduced-error pruning where rows are shared among branches.

A shared row's prediction mixes many leaves, so its mistake belongs to no one subtree. Each cut is therefore tried on
the rows' whole probabilities, as the cuts before it have left them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float64s, Int32s, Int64s, Records, Struct
from fastml._engines.multiway.sharing import Sharer
from fastml._engines.trees.pruning import collapse
from fastml._engines.trees.routing import TreeView, goes_left
from fastml._engines.trees.statistics import node_table
from fastml._engines.trees.store import FEATURE_MASK, Tree

_TIE = 1e-12  # Of a row's weight, which is at most 1.


class _Visit(Struct):
    node: int
    start: int  # Its rows in the pile.
    stop: int
    n_sides_done: int


class _Trial(Struct):
    tree: TreeView  # With values for every node.
    joints: Bytes
    left_shares: Float64s
    is_cut: Bytes
    X: Float64s
    labels: Int64s
    weights: Float64s
    width: int
    probabilities: Float64s
    visits: Records[_Visit]
    rows: Int32s  # The pile: each entry's row,
    parents: Int64s  # its entry in the parent node,
    shares: Float64s
    sums: Float64s  # and what the node's subtree adds to its probabilities.


def prune_with_gaps(
    sharer: Sharer, X: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any], n_threads: int
) -> Tree:
    tree, probabilities, capacity = sharer.tree, sharer.mean_values(X, n_threads), 4 * len(X)
    view = TreeView(nodes=tree.nodes, values=node_table(tree).values, categories=tree.categories)
    trial = _Trial(tree=view, joints=np.asarray(tree.joints).view(np.uint8), left_shares=sharer.left_shares)
    trial.X, trial.labels, trial.weights = np.ascontiguousarray(X, np.float64), labels.astype(np.int64), weights
    trial.width, trial.visits = probabilities.shape[1], np.empty(sharer.depth + 1, _Visit.dtype())
    while True:
        trial.rows, trial.parents = np.arange(capacity, dtype=np.int32), np.empty(capacity, np.int64)
        trial.shares, trial.sums = np.ones(capacity), np.zeros((capacity, trial.width))
        trial.probabilities, trial.is_cut = probabilities.copy(), np.zeros(len(tree.nodes), np.uint8)
        if _try_cuts(trial):
            return collapse(tree, np.flatnonzero(trial.is_cut))
        capacity *= 3


@kernel
def _try_cuts(trial: _Trial) -> bool:
    """Go through the nodes from the leaves up. Return False if the pile is too small."""
    root, depth, width = trial.visits[0], 0, trial.width
    root.node, root.start, root.stop, root.n_sides_done = 0, 0, len(trial.labels), 0
    while depth >= 0:
        visit = trial.visits[depth]
        is_leaf, is_joint = trial.tree.nodes[visit.node].skip == 0, trial.joints[visit.node] != 0
        if not is_leaf and visit.n_sides_done < 2 and (visit.start < visit.stop or is_joint):
            if 2 * visit.stop - visit.start > len(trial.rows):
                return False
            _enter_child(trial, visit, trial.visits[depth + 1])
            depth += 1
            continue
        is_cut = trial.is_cut[visit.node] = not (is_leaf or is_joint) and _extra_mistakes(trial, visit) <= _TIE
        for i in range(visit.start, visit.stop):
            for label in range(width):
                as_leaf = trial.shares[i] * trial.tree.values[visit.node * width + label]
                if is_cut:
                    trial.probabilities[trial.rows[i] * width + label] += as_leaf - trial.sums[i * width + label]
                if depth:
                    added = as_leaf if is_cut or is_leaf else trial.sums[i * width + label]
                    trial.sums[trial.parents[i] * width + label] += added
        depth -= 1
    return True


@helper
def _enter_child(trial: _Trial, visit: _Visit, child: _Visit) -> None:
    node, is_left, n_features = trial.tree.nodes[visit.node], visit.n_sides_done == 0, len(trial.X) // len(trial.labels)
    part, top = trial.left_shares[visit.node] if is_left else 1 - trial.left_shares[visit.node], visit.stop
    for i in range(visit.start, visit.stop):
        value = trial.X[trial.rows[i] * n_features + (node.test & FEATURE_MASK)]
        share = trial.shares[i] * (part if value != value else 1.0 * (goes_left(trial.tree, node, value) == is_left))
        if share > 0:
            trial.rows[top], trial.parents[top], trial.shares[top] = trial.rows[i], i, share
            for cell in range(top * trial.width, (top + 1) * trial.width):
                trial.sums[cell] = 0.0
            top += 1
    child.node = visit.node + (1 if is_left else node.skip)
    child.start = visit.stop
    child.stop = top
    child.n_sides_done = 0
    visit.n_sides_done += 1


@helper
def _extra_mistakes(trial: _Trial, visit: _Visit) -> float:
    """Return the weight of those that a leaf in the node's place would add."""
    extra, width = 0.0, trial.width
    for i in range(visit.start, visit.stop):
        row, before, after, most_before, most_after = trial.rows[i], 0, 0, -1.0, -1.0
        for label in range(width):
            now = trial.probabilities[row * width + label]
            then = now - trial.sums[i * width + label] + trial.shares[i] * trial.tree.values[visit.node * width + label]
            before, most_before = (label, now) if now > most_before + _TIE else (before, most_before)
            after, most_after = (label, then) if then > most_after + _TIE else (after, most_after)
        extra += trial.weights[row] * (int(before == trial.labels[row]) - int(after == trial.labels[row]))
    return extra
