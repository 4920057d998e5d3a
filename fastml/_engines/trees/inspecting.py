"""Decision paths and partial dependence."""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Records
from fastml._core.simd import where
from fastml._engines.trees.routing import TreeView, goes_left
from fastml._engines.trees.statistics import node_depths, node_table
from fastml._engines.trees.store import FEATURE_MASK, StoredNode, Tree


def decision_paths(tree: Tree, leaves: NDArray[np.int64]) -> scipy.sparse.csr_array:
    """Mark the nodes on the way to each leaf."""
    starts = np.append(0, np.cumsum(node_depths(tree)[leaves] + 1, dtype=np.int64))
    visited = np.empty(starts[-1], np.int32)
    _list_ancestors(tree.nodes, np.ascontiguousarray(leaves), visited)
    starts = starts.astype(scipy.sparse.get_index_dtype(maxval=starts[-1]))
    return scipy.sparse.csr_array((np.ones(len(visited), np.intp), visited, starts), (len(leaves), len(tree.nodes)))


@kernel
def _list_ancestors(nodes: Records[StoredNode], leaves: Int64s, visited: Int32s) -> None:
    n_visited = 0
    for row in range(len(leaves)):
        index = visited[n_visited] = 0
        n_visited += 1
        while index != leaves[row]:
            index += where(leaves[row] < index + nodes[index].skip, 1, nodes[index].skip)
            visited[n_visited] = index
            n_visited += 1


def partial_dependence(tree: Tree, grid: NDArray[np.float64], grid_columns: NDArray[np.int32]) -> NDArray[np.float64]:
    """Average over the features that are off the grid, by the training weight on each side.

    `grid_columns` gives each feature's column of the grid, or -1.
    """
    table, view = node_table(tree), TreeView(nodes=tree.nodes, categories=tree.categories)
    view.values = table.values
    averages = np.zeros((len(grid), table.values.shape[1]))
    shares, stack = np.empty(len(tree.nodes)), np.empty(len(tree.nodes), np.int32)
    for point, average in zip(grid, averages, strict=True):
        _average_leaves(view, table.weights, point, grid_columns, shares, stack, average)
    return averages


@kernel
def _average_leaves(
    tree: TreeView,
    weights: Float64s,
    point: Float64s,
    grid_columns: Int32s,
    shares: Float64s,
    stack: Int32s,
    average: Float64s,
) -> None:
    stack[0], shares[0], n_waiting = 0, 1.0, 1
    while n_waiting:
        n_waiting -= 1
        index, share = stack[n_waiting], shares[n_waiting]
        node = tree.nodes[index]
        column = grid_columns[node.test & FEATURE_MASK]
        if node.skip == 0:
            for output in range(len(average)):
                average[output] += share * tree.values[index * len(average) + output]
        elif column >= 0:
            stack[n_waiting] = index + where(goes_left(tree, node, point[column]), 1, node.skip)
            n_waiting += 1
        else:
            for side in range(2):
                child = index + where(side == 0, node.skip, 1)
                stack[n_waiting], shares[n_waiting] = child, share * weights[child] / weights[index]
                n_waiting += 1
