"""Every node's statistics, of which a stored tree may keep only the leaves'."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

from fastml._core.jit import kernel
from fastml._core.memory import Bytes, Float64s, Int32s, Records
from fastml._engines.trees.store import FEATURE_MASK, StoredNode, Tree, unbox_all


class NodeTable(NamedTuple):
    """One row per node."""

    values: NDArray[np.float64]
    counts: NDArray[np.int32]
    weights: NDArray[np.float64]
    impurities: NDArray[np.float64]


def node_table(tree: Tree) -> NodeTable:
    if tree.describes_inner_nodes:
        return NodeTable(tree.values, tree.counts, tree.weights, tree.impurities)
    is_leaf, (inner, left, right) = tree.is_leaf, family(tree)
    leaf_values = tree.values[unbox_all(tree.nodes["threshold"][is_leaf])]
    origin = leaf_values[0] if tree.criterion == "squared_error" else 0
    sums = np.zeros((len(tree.nodes), 2 + leaf_values.shape[1]))
    sums[is_leaf] = np.column_stack([tree.counts, tree.weights, (leaf_values - origin) * tree.weights[:, None]])
    add_up_subtrees(tree.nodes, sums, sums.shape[1])
    weights = sums[:, 1].copy()
    divisors = np.where(weights > 0, weights, 1)  # A multiway tree has leaves that no row reached.
    means = sums[:, 2:] / divisors[:, None]

    # A node's impurity is its children's plus the divergence of their means from its own.
    weighted = np.zeros(len(tree.nodes))
    weighted[is_leaf] = tree.impurities * tree.weights
    for child in (left, right):
        if tree.criterion in ("gini", "squared_error"):
            divergence = np.square(means[child] - means[inner])
        else:
            divergence = rel_entr(means[child], means[inner]) / (np.log(2) if tree.criterion == "entropy" else 1)
        weighted[inner] += weights[child] * divergence.sum(axis=1) / tree.n_outputs
    add_up_subtrees(tree.nodes, weighted, 1)
    values, impurities = means + origin, np.maximum(weighted / divisors, 0)
    values[is_leaf], impurities[is_leaf] = leaf_values, tree.impurities
    return NodeTable(values, sums[:, 0].astype(np.int32), weights, impurities)


def family(tree: Tree) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the inner nodes, their left children and their right children."""
    inner = np.flatnonzero(tree.nodes["skip"])
    return inner, inner + 1, inner + tree.nodes["skip"][inner]


def node_weights(tree: Tree) -> NDArray[np.float64]:
    if tree.describes_inner_nodes:
        return tree.weights
    weights = np.zeros(len(tree.nodes))
    weights[tree.is_leaf] = tree.weights
    add_up_subtrees(tree.nodes, weights, 1)
    return weights


def node_depths(tree: Tree, *, counts_joints: bool = True) -> NDArray[np.int32]:
    depths, joints = np.zeros(len(tree.nodes), np.int32), None if counts_joints else tree.joints
    _count_levels(tree.nodes, np.empty(0, np.uint8) if joints is None else joints.view(np.uint8), depths)
    return depths


def impurity_decreases(tree: Tree, n_features: int) -> NDArray[np.float64]:
    """Return how much each feature's splits lower the tree's weighted mean impurity."""
    table, (inner, left, right) = node_table(tree), family(tree)
    weighted = table.impurities * (table.weights / table.weights[0])
    decreases = np.maximum(weighted[inner] - weighted[left] - weighted[right], 0)
    return np.bincount(tree.nodes["test"][inner] & FEATURE_MASK, decreases, minlength=n_features).astype(np.float64)


@kernel
def add_up_subtrees(nodes: Records[StoredNode], table: Float64s, width: int) -> None:
    for index in range(len(nodes) - 1, -1, -1):
        if nodes[index].skip:
            for cell in range(index * width, (index + 1) * width):
                table[cell] += table[cell + width] + table[cell + nodes[index].skip * width]


@kernel
def _count_levels(nodes: Records[StoredNode], joints: Bytes, depths: Int32s) -> None:
    for index in range(len(nodes)):
        if nodes[index].skip:
            depths[index + 1] = depths[index + nodes[index].skip] = depths[index] + (
                not (len(joints) and joints[index])
            )
