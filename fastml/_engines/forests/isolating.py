"""Isolation trees (Liu, Ting and Zhou, 2008). They see few rows and search nothing, so they cut X's own values."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import count_bits
from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float64s, Int32, Int32s, Int64s, Records, Routine, Struct, invoke
from fastml._core.ordering import Sorter, new_sorter, partition, radix_sort
from fastml._core.random import below, random_bits, random_fraction
from fastml._core.reports import Report, collect_batches
from fastml._core.simd import (
    LANE_BITS,
    LANES,
    bits_to_float,
    float_to_bits,
    floats,
    largest,
    load,
    mask_bits,
    maximum,
    minimum,
    padded,
    smallest,
    store,
    where,
)
from fastml._core.threads import map_tasks
from fastml._engines.distances.points import Matrix, Points, as_points, cell_of, extent_of
from fastml._engines.trees.category_sets import ALWAYS_BITS_UP_TO, write_set
from fastml._engines.trees.store import (
    IS_CATEGORICAL,
    MISSING_GOES_LEFT,
    NODE,
    ROUNDED_BIT,
    StoredNode,
    Tree,
    box,
    joined_nodes,
)
from fastml._engines.trees.thresholds import survives_float32

_TRIES = 8  # Then a node looks through all features for those that vary.
_ORDINARY_SHARE = 0.1  # So many identical rows are no anomaly, however soon a cut parts them from the rest.
_FEW_CATEGORIES = 16
_ROWS_PER_TASK = 1 << 16
_LARGEST = sys.float_info.max


class _Branch(Struct):
    start: Int32
    stop: Int32
    depth: Int32
    parent: Int32  # For a right child; otherwise -1.


class _Isolation(Struct):
    points: Points
    n_categories: Int64s
    seed: int
    max_depth: int
    rows: Int32s
    features: Int64s  # Those that this tree may use.
    tried_in: Int64s  # Per feature, the last node that tried it; for those not to be used, more than any.
    n_visits: int
    values: Float64s
    goes_left: Bytes  # A bit per row.
    spill: Int32s
    branches: Records[_Branch]
    sorter: Sorter
    sort: Routine
    nodes: Records[StoredNode]
    counts: Int32s  # Per leaf, as is the next.
    depths: Int32s
    categories: Int32s
    n_words: int
    needs_float64: bool


def expected_depths(n_rows: Any) -> NDArray[np.float64]:
    """Return the mean depth of a leaf in a random binary search tree of so many."""
    n = np.maximum(n_rows, 3.0)
    return np.where(n_rows > 2, 2 * (np.log(n - 1) + np.euler_gamma) - 2 * (n - 1) / n, n_rows > 1)


def anomaly_scores(sums: Any, n_trees: int) -> Any:
    """Return them from the sums of the trees' leaf values."""
    return -0.5 * np.exp2(sums / -n_trees)


def grow_isolation_trees(
    X: Matrix,
    n_categories: NDArray[np.intp],
    plans: Sequence[tuple[int, Any, Any]],
    max_depth: int,
    n_threads: int,
    report: Report | None,
) -> list[Tree]:
    """Each plan is a seed, as many rows as in the others, and features or None. Each tree is a step.

    A leaf's value is its rows' expected depth as a share of an ordinary row's, less 1. So rows that
    cannot be told apart add up to exactly zero.
    """
    points, n_rows, n_features = as_points(X), len(plans[0][1]), X.shape[1]
    expected = expected_depths(np.arange(n_rows + 1))

    def grow_some(some: Sequence[tuple[int, Any, Any]]) -> list[Tree]:
        job = _Isolation(points=points, n_categories=n_categories.astype(np.int64), max_depth=max_depth)
        job.rows = padded(n_rows, "i4")
        job.spill = padded(n_rows + LANES, "i4")
        job.goes_left = padded(n_rows // LANES, "u1")
        job.values, job.branches = padded(n_rows, "f8"), np.empty(max_depth + 2, _Branch.dtype())
        job.nodes, (job.counts, job.depths) = np.empty(2 * n_rows, NODE), np.empty((2, n_rows), np.int32)
        job.features = np.arange(n_features)
        job.tried_in = np.zeros(n_features, np.int64)
        job.categories = np.empty(0, np.int32)
        if n_categories.max() >= 0:
            job.sorter, job.sort = new_sorter(n_rows), radix_sort
            job.categories = np.empty(n_rows * (max_depth + ALWAYS_BITS_UP_TO + 2), np.int32)
        return [grow(job, *plan) for plan in some]

    def grow(job: _Isolation, seed: int, rows: NDArray[Any], features: NDArray[Any] | None) -> Tree:
        job.seed, job.rows[:n_rows] = seed, rows
        if features is not None:
            job.tried_in[:] = sys.maxsize
            job.features, job.tried_in[features] = features.astype(np.int64), 0
        n_leaves = _isolate(job)
        counts = job.counts[:n_leaves].copy()
        depths = (job.depths[:n_leaves] + expected[counts] - expected[-1]) / (expected[-1] or 1)
        np.maximum(depths, 0, out=depths, where=counts >= max(_ORDINARY_SHARE * n_rows, 3))
        return Tree(
            nodes=joined_nodes(job.nodes[: 2 * n_leaves - 1]),
            values=depths[:, None],
            counts=counts,
            weights=counts.astype(np.float64),
            impurities=np.zeros(n_leaves),
            categories=job.categories[: job.n_words].copy(),
            criterion="squared_error",
            n_outputs=1,
            needs_float64=job.needs_float64,
        )

    step = _ROWS_PER_TASK // n_rows + 1
    tasks = [plans[start : start + step] for start in range(0, len(plans), step)]
    return map_tasks(
        grow_some, tasks, n_threads * (len(tasks) > 1), gather=lambda found: collect_batches(found, report)
    )


@kernel
def _isolate(job: _Isolation) -> int:
    """Return the number of leaves."""
    root, n_waiting, n_nodes, n_leaves = job.branches[0], 1, 0, 0
    root.start, root.stop, root.depth, root.parent, job.n_words, job.needs_float64 = 0, len(job.counts), 0, -1, 0, False
    while n_waiting:
        branch, node, seed = job.branches[n_waiting - 1], job.nodes[n_nodes], random_bits(job.seed, n_nodes)
        if branch.parent >= 0:
            job.nodes[branch.parent].skip = n_nodes - branch.parent
        rows = job.rows[branch.start : branch.stop]
        feature = _draw_feature(job, rows, seed) if len(rows) > 1 and branch.depth < job.max_depth else -1
        if feature < 0:
            node.threshold, node.test, node.skip = box(n_leaves), 0, 0
            job.counts[n_leaves], job.depths[n_leaves] = len(rows), branch.depth
            n_leaves, n_waiting = n_leaves + 1, n_waiting - 1
        else:
            node.test, values = feature, job.values[: len(rows)]
            if job.n_categories[feature] >= 0:
                _part_categories(job, node, values, seed)
            else:
                _cut_numbers(job, node, values, seed)
            middle = branch.start + partition(job.rows[branch.start :], job.goes_left, len(rows), job.spill)
            left = job.branches[n_waiting]
            left.start, left.stop, left.depth, left.parent = branch.start, middle, branch.depth + 1, -1
            branch.start, branch.depth, branch.parent, n_waiting = middle, branch.depth + 1, n_nodes, n_waiting + 1
        n_nodes += 1
    return n_leaves


@helper
def _draw_feature(job: _Isolation, rows: Int32s, seed: int) -> int:
    """Return one that varies, with its values loaded, or -1. Dense and sparse rows draw the same."""
    job.n_visits += 1
    for attempt in range(_TRIES):
        feature = job.features[below(len(job.features), random_bits(seed, -1 - attempt))]
        if _try_feature(job, rows, feature):
            return feature
    best, lowest, is_sparse = -1, math.inf, len(job.points.row_starts) > 0
    for i in range(len(rows) if is_sparse else 1):
        start, stop = extent_of(job.points, rows[i]) if is_sparse else (0, len(job.features))
        for entry in range(start, stop):
            feature = job.points.columns[entry] if is_sparse else job.features[entry]
            if random_fraction(seed, feature) < lowest and _try_feature(job, rows, feature):
                best, lowest = feature, random_fraction(seed, feature)
    job.n_visits += 1
    return best if best >= 0 and _try_feature(job, rows, best) else -1


@helper
def _try_feature(job: _Isolation, rows: Int32s, feature: int) -> bool:
    if job.tried_in[feature] >= job.n_visits:
        return False
    job.tried_in[feature], first, varies = job.n_visits, cell_of(job.points, rows[0], feature), False
    for i in range(len(rows)):
        value = job.values[i] = cell_of(job.points, rows[i], feature)
        varies |= (value != first) & ((value == value) | (first == first))
    return varies


@helper
def _cut_numbers(job: _Isolation, node: StoredNode, values: Float64s, seed: int) -> None:
    """Set the node's test, and mark the rows that go left."""
    lows, highs = floats(math.inf), floats(-math.inf)
    store(job.values, len(values), floats(math.nan))
    for i in range(0, len(values), LANES):
        lows, highs = minimum(load(job.values, i), lows), maximum(load(job.values, i), highs)
    low, high, share = smallest(lows), largest(highs), random_fraction(seed, -_TRIES - 1)
    cut = bits_to_float(float_to_bits(max(low, -_LARGEST) * (1 - share) + min(high, _LARGEST) * share) & ~ROUNDED_BIT)
    node.threshold = math.inf if low == high else cut if low <= cut < high else low
    missing_goes_left = low < high and random_bits(seed, -_TRIES - 2) < 0
    lows, highs, n_left, n_missing = floats(-math.inf), floats(math.inf), 0, len(values)
    for i in range(0, len(values), LANES):
        some = load(job.values, i)
        is_left, is_right = some <= node.threshold, some > node.threshold
        lows, highs = where(is_left, maximum(some, lows), lows), where(is_right, minimum(some, highs), highs)
        job.goes_left[i >> LANE_BITS] = ~mask_bits(is_right) if missing_goes_left else mask_bits(is_left)
        n_left, n_missing = n_left + count_bits(mask_bits(is_left)), n_missing - count_bits(mask_bits(some == some))
    node.test |= MISSING_GOES_LEFT * (missing_goes_left if n_missing else 2 * n_left > len(values))
    low, high = largest(lows), smallest(highs)
    job.needs_float64 |= high < math.inf and not survives_float32(low, node.threshold, high)


@helper
def _part_categories(job: _Isolation, node: StoredNode, values: Float64s, seed: int) -> None:
    """Cut the categories, in a random order, at a random place.

    Those unseen go with the missing values, or else with the fewer rows. Where a sample must leave most
    categories unseen, that is nothing odd, and they go with a random row.
    """
    sorter, missing, n_heads, has_missing = job.sorter, job.n_categories[node.test], 0, False
    for i in range(len(values)):
        sorter.keys[i] = int(values[i]) if values[i] == values[i] else missing
        has_missing |= sorter.keys[i] == missing
    while n_heads == 0 or n_heads == len(values):
        seed, n_heads = random_bits(seed, -_TRIES - 1), 0
        for i in range(len(values)):
            n_heads += _is_heads(seed, sorter.keys[i])
    heads_go_left = 2 * n_heads > len(values)
    if has_missing or missing > max(len(job.counts) // 2, _FEW_CATEGORIES):
        companion = missing if has_missing else sorter.keys[below(len(values), random_bits(seed, -2))]
        heads_go_left = not _is_heads(seed, companion)
    sorter.size, sorter.largest_key = 0, missing
    for i in range(len(values)):
        goes_left = _is_heads(seed, sorter.keys[i]) == heads_go_left
        job.goes_left[i >> LANE_BITS] = job.goes_left[i >> LANE_BITS] * (i % LANES > 0) | goes_left << i % LANES
        sorter.keys[sorter.size] = sorter.keys[i]
        sorter.size += goes_left
    invoke(job.sort, sorter)
    n_members = 1
    for i in range(1, sorter.size):
        sorter.keys[n_members] = sorter.keys[i]
        n_members += sorter.keys[i] != sorter.keys[n_members - 1]
    node.test |= IS_CATEGORICAL
    job.n_words = write_set(node, sorter.keys[:n_members], job.categories, job.n_words, 0)


@helper
def _is_heads(seed: int, category: int) -> bool:
    return random_fraction(seed, category) < random_fraction(seed, -1)
