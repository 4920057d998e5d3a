"""Taking rows down all branches of the splits at which their value is missing, as C4.5 does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Struct
from fastml._core.simd import where
from fastml._core.threads import batches, part_bounds, run_parallel
from fastml._engines.trees.routing import TreeView, goes_left
from fastml._engines.trees.statistics import family, node_depths, node_weights
from fastml._engines.trees.store import FEATURE_MASK, Tree, unbox

_FIRST_BATCH, _MOST_CELLS = 256, 1 << 22
_SPACING = 16  # Keeps the parts off each other's cache lines.

DECIMALS = 13  # With more, rounding errors would decide between classes that are tied.


class _Sharing(Struct):
    tree: TreeView
    left_shares: Float64s
    X: Float64s
    n_rows: int
    n_parts: int
    width: int
    waiting: Int32s  # A stack per part, as is the next.
    shares: Float64s
    sums: Float64s  # Per row; or if these two are set, per node:
    labels: Int64s
    weights: Float64s


class Sharer:
    """A row's share of a branch is that branch's part of the training weight."""

    def __init__(self, tree: Tree) -> None:
        self.tree, weights, (inner, left, _) = tree, node_weights(tree), family(tree)
        self._view = TreeView(nodes=tree.nodes, values=tree.values, categories=tree.categories)
        self.left_shares, self.depth = np.zeros(len(weights)), int(node_depths(tree).max())
        self.left_shares[inner] = weights[left] / weights[inner]

    def mean_values(self, X: NDArray[Any], n_threads: int) -> NDArray[np.float64]:
        means = np.zeros((len(X), self.tree.values.shape[1]))
        self._run(X, min(n_threads, len(X) // 64 + 1), {"sums": means})
        return means.round(DECIMALS)

    def tally(self, X: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any], tallies: NDArray[Any]) -> None:
        """Add each row's shares to its class in its leaves' rows of `tallies`, which has one per node."""
        self._run(X, 1, {"labels": labels.astype(np.int64), "weights": weights}, sums=tallies)

    def _run(self, X: NDArray[Any], n_parts: int, per_row: dict[str, NDArray[Any]], **outputs: Any) -> None:
        job = _Sharing(tree=self._view, left_shares=self.left_shares, n_parts=n_parts, **outputs)
        job.width, size = self.tree.values.shape[1], n_parts * (self.depth + _SPACING)
        job.waiting, job.shares, step = np.empty(size, np.int32), np.empty(size), _MOST_CELLS // X.shape[1] + 1
        for first in range(0, len(X), step):
            for start, stop in batches(first, min(first + step, len(X)), _FIRST_BATCH):
                job.X, job.n_rows = np.ascontiguousarray(X[start:stop], np.float64), stop - start
                for name, array in per_row.items():
                    setattr(job, name, array[start:stop])
                run_parallel(_share, job, n_parts)


@kernel
def _share(job: _Sharing, part: int) -> None:
    tree, n_features, first = job.tree, len(job.X) // job.n_rows, part * len(job.waiting) // job.n_parts
    waiting, shares = job.waiting[first:], job.shares[first:]
    for row in range(*part_bounds(job.n_rows, part, job.n_parts)):
        waiting[0], shares[0], n_waiting = 0, 1.0, 1
        while n_waiting:
            n_waiting -= 1
            index, share = waiting[n_waiting], shares[n_waiting]
            while tree.nodes[index].skip:
                node = tree.nodes[index]
                value = job.X[row * n_features + (node.test & FEATURE_MASK)]
                if value == value:
                    index += where(goes_left(tree, node, value), 1, node.skip)
                else:
                    waiting[n_waiting], shares[n_waiting] = index + node.skip, share * (1 - job.left_shares[index])
                    n_waiting = n_waiting + (shares[n_waiting] > 0)
                    share = share * job.left_shares[index]
                    index = index + 1
            if len(job.labels):
                job.sums[index * job.width + job.labels[row]] += share * job.weights[row]
            else:
                values = tree.values[unbox(tree.nodes[index].threshold) * job.width :]
                for column in range(job.width):
                    job.sums[row * job.width + column] += share * values[column]
