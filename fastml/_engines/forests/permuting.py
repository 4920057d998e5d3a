"""How much worse a tree predicts the rows that it did not draw when one feature is shuffled among them.

Only the features on a row's path can change its leaf, and only from the first node at which they decide otherwise.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Struct
from fastml._core.random import below, random_bits
from fastml._core.simd import where
from fastml._core.spans import prefetch
from fastml._engines.distances.points import Points, cell_of, prefetch_row
from fastml._engines.trees.routing import TreeView, goes_left
from fastml._engines.trees.store import FEATURE_MASK, Tree, unbox

_AHEAD = 4
_BLOCK = 64  # Rows. Their detours then advance together, so that the CPU overlaps their cache misses.


class _Shuffle(Struct):
    tree: TreeView  # Its values are predictions: numbers, or class numbers.
    points: Points
    y: Float64s
    n_outputs: int
    has_classes: bool
    weights: Float64s
    seed: int
    rows: Int64s  # In a random order. Each feature takes its values from a number of places further on.
    left_in: Int64s  # Per feature, the last row that it made leave its path.
    rises: Float64s  # Per feature.
    owners: Int32s  # Per detour, as are the next three.
    features: Int32s
    places: Int32s
    values: Float64s
    losses: Float64s  # Per row of the block.


def loss_rises(
    tree: Tree, points: Points, y: NDArray[Any], weights: NDArray[Any], rows: NDArray[Any], has_classes: bool, seed: int
) -> NDArray[np.float64]:
    """Return the rise in the mean loss for each feature. The tree's values must be in y's terms."""
    job = _Shuffle(points=points, y=y, n_outputs=y.shape[1], has_classes=has_classes, weights=weights, seed=seed)
    job.tree = TreeView(nodes=tree.nodes, values=tree.values, categories=tree.categories)
    job.rows, job.rises = np.random.default_rng(seed).permutation(rows), np.zeros(points.n_columns)
    job.left_in, size = np.full(points.n_columns, -1), _BLOCK * min(points.n_columns, len(tree.nodes))
    job.owners, job.features, job.places = np.empty((3, size), np.int32)
    job.values, job.losses = np.empty(size), np.empty(_BLOCK)
    _shuffle_features(job)
    return job.rises / (weights[rows].sum() * y.shape[1])


@kernel
def _shuffle_features(job: _Shuffle) -> None:
    for first in range(0, len(job.rows), _BLOCK):
        n_detours = 0
        for i in range(first, min(first + _BLOCK, len(job.rows))):
            if not len(job.points.row_starts):
                prefetch_row(job.points, job.rows[min(i + _AHEAD, len(job.rows) - 1)])
            n_detours = _walk_own_path(job, i, n_detours)
        while n_detours:
            n_detours = _advance_detours(job, first, n_detours)


@helper
def _walk_own_path(job: _Shuffle, i: int, n_detours: int) -> int:
    tree, row, index, n_rows = job.tree, job.rows[i], 0, len(job.rows)
    while tree.nodes[index].skip:
        node = tree.nodes[index]
        feature = node.test & FEATURE_MASK
        prefetch(tree.nodes, index + node.skip)
        donor = i + 1 + below(n_rows - 1, random_bits(job.seed, feature))
        other = cell_of(job.points, job.rows[donor - n_rows * (donor >= n_rows)], feature)
        is_left = goes_left(tree, node, cell_of(job.points, row, feature))
        leaves = (goes_left(tree, node, other) != is_left) & (job.left_in[feature] != i)
        if leaves:
            job.owners[n_detours], job.features[n_detours], job.values[n_detours] = i, feature, other
            job.places[n_detours], job.left_in[feature] = index + where(is_left, node.skip, 1), i
            n_detours += 1
        index += where(is_left, 1, node.skip)
    job.losses[i % _BLOCK] = _loss(job, row, index)
    return n_detours


@helper
def _advance_detours(job: _Shuffle, first: int, n_detours: int) -> int:
    n_kept = 0
    for each in range(n_detours):
        owner, shuffled, index, other = job.owners[each], job.features[each], job.places[each], job.values[each]
        node, row = job.tree.nodes[index], job.rows[owner]
        if not node.skip:
            job.rises[shuffled] += (_loss(job, row, index) - job.losses[owner - first]) * job.weights[row]
            continue
        feature = node.test & FEATURE_MASK
        value = where(feature == shuffled, other, cell_of(job.points, row, feature))
        job.places[n_kept] = index + where(goes_left(job.tree, node, value), 1, node.skip)
        job.owners[n_kept], job.features[n_kept], job.values[n_kept] = owner, shuffled, other
        n_kept += 1
    return n_kept


@helper
def _loss(job: _Shuffle, row: int, leaf: int) -> float:
    predicted, total = job.tree.values[unbox(job.tree.nodes[leaf].threshold) * job.n_outputs :], 0.0
    for output in range(job.n_outputs):
        gap = predicted[output] - job.y[row * job.n_outputs + output]
        total += 1.0 * (gap != 0) if job.has_classes else gap * gap
    return total
