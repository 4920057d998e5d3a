"""Taking rows down all branches of the splits at which their value is missing, as C4.5 does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import count_bits
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Records, Struct
from fastml._core.rows import load_floats
from fastml._core.simd import LANES, gather, ints, load, mask_bits, store, store_packed, where
from fastml._core.threads import batches, part_bounds, run_parallel
from fastml._engines.trees.routing import TreeView, add_values, lanes_going_left
from fastml._engines.trees.statistics import family, node_depths, node_weights
from fastml._engines.trees.store import FEATURE_MASK, Tree, unbox

_MOST_CELLS, _MOST_ENTRIES = 1 << 22, 1 << 23  # Of converted rows, and in all lists.
_ROWS_PER_PASS = 1 << 14  # With fewer, the nodes' lists get too short. With more, the rows leave the cache.
_SURE_STEPS = 1 << 28  # Of a row at a node. So many leave Python time to see Ctrl-C.
_PADDING = 2 * LANES

DECIMALS = 13  # With more, rounding errors would decide between classes that are tied.


class _Visit(Struct):
    index: int  # A node, and the stretch of the list that reaches it.
    start: int
    size: int


class _Sharing(Struct):
    tree: TreeView
    left_shares: Float64s
    X: Float64s
    n_rows: int
    n_features: int
    n_parts: int
    width: int
    rows_per_pass: int
    waiting: Records[_Visit]  # A stack per part.
    rows: Int32s  # A list per part, with room for a pass on each level,
    shares: Float64s  # and how much of each row is there.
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
        """Those of rows with a gap are rounded."""
        means = np.zeros((len(X), self.tree.values.shape[1]))
        self._run(X, min(n_threads, len(X) // 64 + 1), {"sums": means})
        return means

    def tally(self, X: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any], tallies: NDArray[Any]) -> None:
        """Add each row's shares to its class in its leaves' rows of `tallies`, which has one per node."""
        self._run(X, 1, {"labels": labels.astype(np.int64), "weights": weights}, sums=tallies)

    def _run(self, X: NDArray[Any], n_parts: int, per_row: dict[str, NDArray[Any]], **outputs: Any) -> None:
        job = _Sharing(tree=self._view, left_shares=self.left_shares, n_features=X.shape[1], n_parts=n_parts, **outputs)
        job.width, n_levels, step = self.tree.values.shape[1], self.depth + 1, _MOST_CELLS // X.shape[1] + 1
        job.rows_per_pass = min(_ROWS_PER_PASS, min(len(X), step, _MOST_ENTRIES // n_levels) // n_parts) + 1
        size = n_parts * n_levels * (job.rows_per_pass + _PADDING)
        job.rows, job.shares = np.empty(size, np.int32), np.empty(size)
        job.waiting = np.empty(n_parts * (n_levels + _PADDING), _Visit.dtype())
        for first in range(0, len(X), step):
            for start, stop in batches(first, min(first + step, len(X)), _SURE_STEPS // len(self.left_shares) + 1):
                job.X, job.n_rows = np.ascontiguousarray(X[start:stop], np.float64), stop - start
                for name, array in per_row.items():
                    setattr(job, name, array[start:stop])
                run_parallel(_share, job, n_parts)


@kernel
def _share(job: _Sharing, part: int) -> None:
    """Visit each node once, with all rows that reach it. A row's leaves then add up in order, whatever the others."""
    waiting, base = job.waiting[part * len(job.waiting) // job.n_parts :], part * len(job.rows) // job.n_parts
    first, last = part_bounds(job.n_rows, part, job.n_parts)
    for first_row in range(first, last, job.rows_per_pass):
        n_rows = min(job.rows_per_pass, last - first_row)
        for i in range(n_rows):
            job.rows[base + i], job.shares[base + i] = first_row + i, 1.0
        n_waiting = _wait(waiting, 0, 0, base, n_rows)
        while n_waiting:
            n_waiting -= 1
            index, start, size = waiting[n_waiting].index, waiting[n_waiting].start, waiting[n_waiting].size
            if job.tree.nodes[index].skip:
                n_left, n_right = _divide(job, index, start, size)
                n_waiting = _wait(waiting, n_waiting, index + job.tree.nodes[index].skip, start, n_right)
                n_waiting = _wait(waiting, n_waiting, index + 1, start + size + LANES, n_left)
            else:
                _add_up(job, index, start, size)
        for row in range(first_row, first_row if len(job.labels) else first_row + n_rows):
            _round_if_gap(job, row)


@helper
def _wait(waiting: Records[_Visit], n_waiting: int, index: int, start: int, size: int) -> int:
    waiting[n_waiting].index, waiting[n_waiting].start, waiting[n_waiting].size = index, start, size
    return n_waiting + (size > 0)


@helper
def _divide(job: _Sharing, index: int, start: int, size: int) -> tuple[int, int]:
    """Rows that go right stay at the start, and those that go left begin a vector past the end. Return both counts."""
    node, left_share, rows, shares = job.tree.nodes[index], job.left_shares[index], job.rows[start:], job.shares[start:]
    column, n_left, n_right = job.X[node.test & FEATURE_MASK :], 0, 0
    store(rows, size, ints(0))  # Gathers run past the end.
    for i in range(0, size, LANES):
        values, some_rows, some_shares = gather(column, rows[i:], job.n_features), load(rows, i), load(shares, i)
        is_known, listed = values == values, (1 << min(size - i, LANES)) - 1
        gaps, known_lefts = ~mask_bits(is_known), lanes_going_left(job.tree, node, values)
        lefts = where(left_share > 0, known_lefts | gaps, known_lefts & ~gaps) & listed
        rights = where(left_share < 1, ~known_lefts | gaps, ~known_lefts & ~gaps) & listed
        store_packed(rows, size + LANES + n_left, some_rows, lefts)
        store_packed(shares, size + LANES + n_left, where(is_known, some_shares, some_shares * left_share), lefts)
        store_packed(rows, n_right, some_rows, rights)
        store_packed(shares, n_right, where(is_known, some_shares, some_shares * (1 - left_share)), rights)
        n_left, n_right = n_left + count_bits(lefts), n_right + count_bits(rights)
    return n_left, n_right


@helper
def _add_up(job: _Sharing, leaf: int, start: int, size: int) -> None:
    values = job.tree.values[unbox(job.tree.nodes[leaf].threshold) * job.width :]
    for i in range(start, start + size):
        row, share = job.rows[i], job.shares[i]
        if len(job.labels):
            job.sums[leaf * job.width + job.labels[row]] += share * job.weights[row]
        else:
            add_values(job.sums[row * job.width :], values, job.width, share)


@helper
def _round_if_gap(job: _Sharing, row: int) -> None:
    gaps, sums = 0, job.sums[row * job.width :]
    for column in range(0, job.n_features, LANES):
        values = load_floats(job.X, row * job.n_features + column, job.n_features - column)
        gaps |= mask_bits(values == values) ^ (1 << LANES) - 1
    for column in range(job.width if gaps else 0):
        sums[column] = np.rint(sums[column] * 10.0**DECIMALS) / 10.0**DECIMALS
