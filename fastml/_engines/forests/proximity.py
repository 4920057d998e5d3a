"""How often two rows meet in a leaf."""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.bits import lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Struct
from fastml._core.spans import prefetch
from fastml._core.threads import batches, part_between, part_bounds, run_parallel

MAX_ENTRIES = 1 << 30
_TREES_SAMPLED = 8


class _Meeting(Struct):
    n_trees: int
    leaves: Int64s  # Per row and tree.
    node_starts: Int64s  # Per tree.
    starts: Int32s  # Per node of each tree, and one more: where its others are among the tree's.
    others: Int32s  # Per tree, by leaf.
    n_others: int
    first_row: int
    stop_row: int
    n_parts: int
    counts: Int32s  # Per part and other row; zero between uses, as are
    words: Int64s  # a bit for each other row,
    groups: Int64s  # and a bit for each of those words. They give the rows in order without a sort.
    row_starts: Int64s
    columns: Int32s  # Empty while the rows' sizes are being found.
    shares: Float64s


def proximities(leaves: NDArray[np.int64], other_leaves: NDArray[np.int64], n_nodes: list[int], n_threads: int) -> Any:
    """Return a CSR array. Both tables of leaves have a column per tree."""
    (n_rows, n_trees), n_others = leaves.shape, len(other_leaves)
    job = _Meeting(n_trees=n_trees, leaves=leaves, n_others=n_others, n_parts=min(n_threads, leaves.size // 4096 + 1))
    job.node_starts = np.append(0, np.cumsum(np.add(n_nodes, 1)))
    job.starts, job.others = np.zeros(job.node_starts[-1], np.int32), np.empty(n_trees * n_others, np.int32)
    job.leaves = other_leaves
    run_parallel(_list_by_leaf, job, job.n_parts)
    job.leaves = leaves
    _refuse_over_limit(_least_entries(job))
    pitch = n_others + 4096 & -4096
    job.counts, job.words = np.zeros(job.n_parts * pitch, np.int32), np.zeros(job.n_parts * pitch // 64, np.int64)
    job.groups, job.row_starts = np.zeros(job.n_parts * (pitch // 4096 + 16), np.int64), np.zeros(n_rows + 1, np.int64)
    for job.first_row, job.stop_row in batches(0, n_rows, 64):
        run_parallel(_meet, job, job.n_parts)
        _refuse_over_limit(int(job.row_starts[: job.stop_row + 1].sum()))
    job.row_starts = job.row_starts.cumsum()
    n_entries = job.row_starts[-1]
    job.columns, job.shares = np.empty(n_entries, np.int32), np.empty(n_entries)
    for job.first_row, job.stop_row in batches(0, n_rows if n_entries else 0, 64):
        run_parallel(_meet, job, job.n_parts)
    return scipy.sparse.csr_array((job.shares, job.columns, job.row_starts.astype(np.int32)), (n_rows, n_others))


def _refuse_over_limit(n_entries: int) -> None:
    if n_entries > MAX_ENTRIES:
        raise ValueError(
            f"These proximities have at least {n_entries:,} entries, and the most is {MAX_ENTRIES:,}. "
            "Ask for fewer rows at a time, or grow trees with smaller leaves."
        )


@kernel
def _list_by_leaf(job: _Meeting, part: int) -> None:
    for tree in range(*part_bounds(job.n_trees, part, job.n_parts)):
        starts = job.starts[job.node_starts[tree] : job.node_starts[tree + 1]]
        others = job.others[tree * job.n_others :]
        for row in range(job.n_others):
            starts[job.leaves[row * job.n_trees + tree]] += 1
        for node in range(1, len(starts)):
            starts[node] += starts[node - 1]
        for row in range(job.n_others - 1, -1, -1):
            leaf = job.leaves[row * job.n_trees + tree]
            starts[leaf] -= 1
            others[starts[leaf]] = row


@helper
def _others_with(job: _Meeting, row: int, tree: int) -> Int32s:
    starts = job.starts[job.node_starts[tree] + job.leaves[row * job.n_trees + tree] :]
    return job.others[tree * job.n_others + starts[0] : tree * job.n_others + starts[1]]


@kernel
def _least_entries(job: _Meeting) -> int:
    total = 0
    for row in range(len(job.leaves) // job.n_trees):
        most = 0
        for tree in range(min(job.n_trees, _TREES_SAMPLED)):
            most = max(most, len(_others_with(job, row, tree)))
        total += most
    return total


@kernel
def _meet(job: _Meeting, part: int) -> None:
    n_groups = len(job.groups) // job.n_parts
    counts = job.counts[part * len(job.counts) // job.n_parts :]
    words = job.words[part * len(job.words) // job.n_parts :]
    groups, writes = job.groups[part * n_groups :], len(job.columns) > 0
    for row in range(*part_between(job.first_row, job.stop_row, part, job.n_parts)):
        for tree in range(job.n_trees):
            prefetch(_others_with(job, row, tree), 0)
        for tree in range(job.n_trees):
            others = _others_with(job, row, tree)
            for i in range(len(others)):
                counts[others[i]] += 1
                words[others[i] >> 6] |= 1 << (others[i] & 63)
                groups[others[i] >> 12] |= 1 << (others[i] >> 6 & 63)
        place = job.row_starts[row] if writes else 0
        for group in range(n_groups):
            while groups[group]:
                word = 64 * group + lowest_bit(groups[group])
                bits, words[word], groups[group] = words[word], 0, groups[group] & groups[group] - 1
                while bits:
                    other, bits = 64 * word + lowest_bit(bits), bits & bits - 1
                    if writes:
                        job.columns[place], job.shares[place] = other, counts[other] / job.n_trees
                    counts[other], place = 0, place + 1
        if not writes:
            job.row_starts[row + 1] = place
