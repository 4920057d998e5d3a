"""Pruning by errors: those on validation rows, or those that C4.5 expects from the training rows.

A node's *loss* is what the rows that reach it would lose if it were a leaf.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from fastml._core.jit import kernel
from fastml._core.memory import Bytes, Float64s, Int64s, Records
from fastml._core.simd import where
from fastml._engines.trees.problem import unit_of
from fastml._engines.trees.pruning import collapse
from fastml._engines.trees.statistics import add_up_subtrees, node_table
from fastml._engines.trees.store import StoredNode, Tree

_TIE = 1e-10  # Of a loss, or for classes of the weight that reaches the node.
_PESSIMISTIC_SLACK = 0.1  # C4.5 prefers a leaf unless its subtree saves more cases than this.


class Losses(NamedTuple):
    errors: NDArray[np.float64]
    tolerances: NDArray[np.float64]
    squares: NDArray[np.float64] | None = None  # For classes: the Brier score, less a constant per row.


def class_losses(tree: Tree, tallies: NDArray[np.float64], n_classes: list[int]) -> Losses:
    """`tallies` has the weight of each class in each leaf, in a row per node. It is spoilt."""
    add_up_subtrees(tree.nodes, tallies, tallies.shape[1])
    errors = tallies.sum(axis=1)
    squares = np.zeros(len(tallies))
    ends = np.cumsum(n_classes)[:-1]
    values = node_table(tree).values
    tolerances = _TIE * errors
    for counts, shares in zip(np.split(tallies, ends, axis=1), np.split(values, ends, axis=1), strict=True):
        errors -= counts[np.arange(len(counts)), shares.argmax(axis=1)]
        squares += counts.sum(axis=1) * np.einsum("ij,ij->i", shares, shares) - 2 * np.einsum(
            "ij,ij->i", counts, shares
        )
    return Losses(errors, tolerances, squares)


def value_losses(tree: Tree, leaves: NDArray[np.int64], y: NDArray[Any], weights: NDArray[np.float64]) -> Losses:
    """Absolute errors for a tree that was grown on those, and otherwise squared ones."""
    errors, values = np.zeros(len(tree.nodes)), node_table(tree).values
    unit = unit_of(
        np.array([np.abs(y).max(), np.abs(values).max()])
    )  # Keeps the squares in range, and changes no digit.
    is_absolute = tree.criterion == "absolute_error"
    _add_path_losses(tree.nodes, values / unit, leaves, np.divide(y, unit, order="C"), weights, is_absolute, errors)
    return Losses(errors, _TIE * errors)


def keep_helpful_splits(tree: Tree, losses: Losses) -> Tree:
    """Pre-prune: keep a split if its branches, as leaves, err less by either measure.

    Mistakes alone would stop at the first split that only makes a node purer, though the next could part the classes.
    """
    kinds = [each for each in (losses.errors, losses.squares) if each is not None]
    return _cut(tree, np.all([each <= _below(tree, each, None) + losses.tolerances for each in kinds], axis=0))


def prune_by_errors(tree: Tree, losses: Losses) -> Tree:
    """From the leaves up, replace each subtree that errs no less than a leaf would (Quinlan, 1987)."""
    return _cut(tree, losses.errors <= _below(tree, losses.errors, losses.tolerances) + losses.tolerances)


def prune_pessimistically(tree: Tree, confidence: float, case_weight: float) -> Tree:
    """Take each node's errors to be the upper confidence limit of those seen in training."""
    errors = _expected_errors(tree, confidence, case_weight)
    return prune_by_errors(tree, Losses(errors, np.full(len(errors), _PESSIMISTIC_SLACK)))


def _expected_errors(tree: Tree, confidence: float, case_weight: float) -> NDArray[np.float64]:
    table, errors = node_table(tree), np.zeros(len(tree.nodes))
    is_real = np.flatnonzero((table.weights > 0) & (tree.joints is None or ~tree.joints))
    cases = table.weights[is_real] / case_weight
    seen = cases * (1 - functools.reduce(np.maximum, table.values.T)[is_real])
    errors[is_real] = np.maximum(upper_error_limits(seen, cases, confidence), seen)
    return errors


def upper_error_limits(errors: NDArray[np.float64], cases: NDArray[np.float64], confidence: float) -> NDArray[Any]:
    """C4.5's limit: exact for no error, Wilson's with a continuity correction from 1 on, and linear between."""
    z, corrected = -ndtri(min(confidence, 1 - 1e-9)), np.minimum(np.maximum(errors, 1) + 0.5, cases)
    wilson = (corrected + z * z / 2 + z * np.sqrt(corrected * (1 - corrected / cases) + z * z / 4)) / (
        1 + z * z / cases
    )
    none = -cases * np.expm1(math.log(confidence) / cases)
    return none + np.minimum(errors, 1) * (wilson - none)


def _cut(tree: Tree, is_cut: NDArray[np.bool_]) -> Tree:
    return collapse(tree, np.flatnonzero(is_cut & ~tree.is_leaf & (tree.joints is None or ~tree.joints)))


def _below(tree: Tree, losses: NDArray[np.float64], tolerances: NDArray[np.float64] | None) -> NDArray[np.float64]:
    """Return the loss of each node's branches: as leaves, or with `tolerances` as pruned subtrees."""
    below, joints = np.zeros(len(losses)), np.zeros(len(losses), bool) if tree.joints is None else tree.joints
    _add_up_branches(
        tree.nodes, joints.view(np.uint8), losses, np.empty(0) if tolerances is None else tolerances, below
    )
    return below


@kernel
def _add_up_branches(
    nodes: Records[StoredNode], joints: Bytes, losses: Float64s, tolerances: Float64s, below: Float64s
) -> None:
    for index in range(len(nodes) - 1, -1, -1):
        for side in range(2 if nodes[index].skip else 0):
            child = index + (nodes[index].skip if side else 1)
            is_kept = len(tolerances) > 0 and nodes[child].skip > 0 and losses[child] > below[child] + tolerances[child]
            below[index] += below[child] if joints[child] or is_kept else losses[child]


@kernel
def _add_path_losses(
    nodes: Records[StoredNode],
    values: Float64s,
    leaves: Int64s,
    y: Float64s,
    weights: Float64s,
    is_absolute: bool,
    losses: Float64s,
) -> None:
    width = len(values) // len(nodes)
    for row in range(len(leaves)):
        index = 0
        while True:
            for output in range(width):
                gap = y[row * width + output] - values[index * width + output]
                losses[index] += weights[row] * (abs(gap) if is_absolute else gap * gap)
            if index == leaves[row]:
                break
            index += where(leaves[row] < index + nodes[index].skip, 1, nodes[index].skip)
