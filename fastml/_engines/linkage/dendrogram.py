"""From merges to SciPy's linkage matrix, and from that to labels."""

import heapq
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int64s


class Edges(NamedTuple):
    """Merges, or candidates for them, each named by any one row of either cluster."""

    firsts: NDArray[np.int64]
    seconds: NDArray[np.int64]
    heights: NDArray[np.float64]

    def by_height(self) -> Edges:
        order = self.heights.argsort(kind="stable")
        return Edges(self.firsts[order], self.seconds[order], self.heights[order])


def new_edges(count: int) -> Edges:
    return Edges(np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(count))


def linkage_matrix(edges: Edges, n_rows: int) -> NDArray[np.float64]:
    """Merge in the order given, skipping edges within a cluster. The edges must connect all rows."""
    matrix = np.zeros((n_rows - 1, 4))
    _join(*edges, np.arange(2 * n_rows - 1), matrix)
    return matrix


@helper
def _root_of(parents: Int64s, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def _join(firsts: Int64s, seconds: Int64s, heights: Float64s, parents: Int64s, matrix: Float64s) -> None:
    n_rows = node = len(parents) + 1 >> 1
    for edge in range(len(heights)):
        first, second = _root_of(parents, firsts[edge]), _root_of(parents, seconds[edge])
        if first != second:
            line = matrix[4 * (node - n_rows) :]
            line[0], line[1], line[2] = min(first, second), max(first, second), heights[edge]
            for child in (first, second):
                line[3] += 1.0 if child < n_rows else matrix[4 * (child - n_rows) + 3]
                parents[child] = node
            node += 1


def top_nodes(children: NDArray[Any], n_clusters: int) -> NDArray[np.int64]:
    """Return the clusters that undoing the last merges leaves. scikit-learn numbers them as they lie in this heap."""
    n_rows = len(children) + 1
    heap = [2 - 2 * n_rows]
    for first, second in children[:-n_clusters:-1].tolist():
        heapq.heappush(heap, -first)
        heapq.heappushpop(heap, -second)
    return -np.array(heap)


def labels_under(children: NDArray[np.int64], nodes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return for each row the place of the one of these nodes that it lies under."""
    labels = np.full(2 * len(children) + 1, -1)
    labels[nodes] = np.arange(len(nodes))
    _hand_down(children, labels)
    return labels[: len(children) + 1].copy()


@kernel
def _hand_down(children: Int64s, labels: Int64s) -> None:
    n_rows = len(labels) + 1 >> 1
    for i in range(len(children) - 1, -1, -1):
        labels[children[i]] = max(labels[children[i]], labels[n_rows + (i >> 1)])
