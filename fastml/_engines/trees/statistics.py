"""Every node's statistics, of which a stored tree may keep only the leaves'."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Bytes, Float64s, Int32s, Records, Struct
from fastml._core.spans import copy
from fastml._engines.trees.store import FEATURE_MASK, StoredNode, Tree, unbox


class NodeTable(NamedTuple):
    """One row per node."""

    values: NDArray[np.float64]
    counts: NDArray[np.int32]
    weights: NDArray[np.float64]
    impurities: NDArray[np.float64]


class _Columns(Struct):
    values: Float64s
    counts: Int32s
    weights: Float64s
    impurities: Float64s


def node_table(tree: Tree) -> NodeTable:
    if tree.describes_inner_nodes:
        return NodeTable(tree.values, tree.counts, tree.weights, tree.impurities)
    size, width = len(tree.nodes), tree.values.shape[1]
    table = NodeTable(np.empty((size, width)), np.empty(size, np.int32), np.empty(size), np.empty(size))
    leaves = _Columns(**{name: getattr(tree, name) for name in NodeTable._fields})
    unit = (1 / math.log(2) if tree.criterion == "entropy" else 1) / tree.n_outputs
    _derive(tree.nodes, leaves, _Columns(**table._asdict()), tree.criterion in ("entropy", "poisson"), unit)
    return table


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
def _derive(nodes: Records[StoredNode], leaves: _Columns, table: _Columns, uses_log: bool, unit: float) -> None:
    """A node's impurity is its children's plus the divergence of their means from its own."""
    rank, width = len(leaves.counts), len(table.values) // len(nodes)
    for index in range(len(nodes) - 1, -1, -1):
        means, left, right = table.values[index * width :], index + 1, index + nodes[index].skip
        if right == index:
            rank -= 1
            copy(leaves.values[unbox(nodes[index].threshold) * width :], means, width)
            table.counts[index], table.weights[index] = leaves.counts[rank], leaves.weights[rank]
            table.impurities[index] = leaves.impurities[rank]
            continue
        table.counts[index] = min(table.counts[left] + table.counts[right], 2**31 - 1)
        weight = table.weights[index] = table.weights[left] + table.weights[right]
        shares, impurity = (table.weights[left] / weight, table.weights[right] / weight), 0.0
        for column in range(width):
            sides = table.values[left * width + column], table.values[right * width + column]
            mean = sides[0] if sides[0] == sides[1] else sides[0] * shares[0] + sides[1] * shares[1]
            if 0 < mean < 1 and abs(np.rint(mean * weight) - mean * weight) <= mean * weight * 2.0**-50:
                mean = np.rint(mean * weight) / weight  # A share of a whole count, to the last bit.
            means[column] = mean
            if not uses_log:
                impurity += shares[0] * shares[1] * (sides[0] - sides[1]) ** 2
            for side in range(2 if uses_log else 0):
                if sides[side] * shares[side] > 0:
                    impurity += shares[side] * sides[side] * math.log(sides[side] / mean)
        below = table.impurities[left] * shares[0] + table.impurities[right] * shares[1]
        table.impurities[index] = below + max(impurity, 0.0) * unit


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
