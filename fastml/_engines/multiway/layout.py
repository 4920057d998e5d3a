"""Storing a multiway tree as a binary one, so that all which reads trees can read it.

A split on categories starts with a *head*, which tests whether the value is one of those that have a branch. Its
left child bisects their numbers. Its right child is the branch for missing values, or else a leaf of weight zero
with the node's own values. A split on numbers has a head only if missing values have a branch. All of a split's
nodes but the first are *joints*.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float64s, Int32s, Int64s, Records, Struct
from fastml._engines.multiway.state import NO_FEATURE, Fork
from fastml._engines.trees.category_sets import ALWAYS_BITS_UP_TO, write_set
from fastml._engines.trees.problem import Problem
from fastml._engines.trees.store import IS_CATEGORICAL, MISSING_GOES_LEFT, NODE, StoredNode, Tree, box_all
from fastml._engines.trees.thresholds import midpoint


class _Layout(Struct):
    forks: Records[Fork]  # Parents come before their branches.
    is_categorical: Bytes  # Per fork, as are the next five.
    lows: Float64s  # The values on either side of its threshold.
    highs: Float64s
    first_branches: Int64s
    sizes: Int64s  # Its number of stored nodes,
    places: Int64s  # and where they start.
    branches: Int32s  # All forks but the root, by parent and place,
    members: Int32s  # their categories,
    offsets: Int64s  # and the sum of the sizes of those before.
    nodes: Records[StoredNode]
    joints: Bytes
    sources: Int32s  # Per stored leaf, the fork whose values it has.
    categories: Int32s


def lay_out(problem: Problem, forks: NDArray[Any], values: NDArray[np.float64]) -> Tree:
    features, n_branches = forks["feature"], forks["n_branches"]
    is_categorical = problem.is_categorical[features] & (features != NO_FEATURE)
    layout = _Layout(forks=forks, is_categorical=is_categorical.view(np.uint8))
    layout.lows, layout.highs = np.zeros((2, len(forks)))
    numeric = np.flatnonzero(~is_categorical & (features != NO_FEATURE))
    for side, name in ((layout.lows, "low_row"), (layout.highs, "high_row")):
        side[numeric] = problem.values_at(forks[name][numeric], features[numeric])
    layout.first_branches = n_branches.cumsum(dtype=np.int64) - n_branches
    layout.sizes, layout.places, layout.offsets = np.zeros((3, len(forks)), np.int64)
    layout.branches, layout.members = np.empty((2, len(forks)), np.int32)
    _count_nodes(layout)
    n_nodes, n_set_words = layout.sizes[0], (n_branches[is_categorical] + ALWAYS_BITS_UP_TO + 1).sum()
    layout.nodes, layout.joints = np.zeros(n_nodes, NODE), np.zeros(n_nodes, np.uint8)
    layout.sources, layout.categories = np.empty(n_nodes, np.int32), np.empty(n_set_words + 1, np.int32)
    _place_nodes(layout)
    with_sets = np.flatnonzero(
        is_categorical
    )  # The forks' order depends on the threads, and that of the nodes doesn't.
    n_used = _write_sets(layout, with_sets[layout.places[with_sets].argsort()])

    is_leaf = layout.nodes["skip"] == 0
    sources = layout.sources[is_leaf]
    layout.nodes["threshold"][is_leaf] = box_all(np.arange(len(sources)))
    has_rows, weights = features[sources] == NO_FEATURE, forks["weight"][sources]
    return Tree(
        nodes=layout.nodes,
        values=values[sources],
        counts=forks["count"][sources] * has_rows,
        weights=weights * has_rows * problem.weight_unit,
        impurities=forks["impurity"][sources] / weights * problem.impurity_unit,
        categories=layout.categories[:n_used].copy(),
        criterion=problem.criterion.name,
        n_outputs=1,
        needs_float64=False,
        joints=layout.joints.view(bool),
    )


@kernel
def _count_nodes(layout: _Layout) -> None:
    for index in range(len(layout.forks) - 1, -1, -1):
        fork = layout.forks[index]
        has_spare_leaf = layout.is_categorical[index] and not fork.has_missing_branch
        layout.sizes[index] += fork.n_branches - 1 + 2 * has_spare_leaf if fork.n_branches else 1
        if index:
            slot = layout.first_branches[fork.parent] + fork.place
            layout.sizes[fork.parent] += layout.sizes[index]
            layout.branches[slot], layout.members[slot] = index, fork.category
    for slot in range(len(layout.forks) - 1):
        layout.offsets[slot + 1] = layout.offsets[slot] + layout.sizes[layout.branches[slot]]


@kernel
def _place_nodes(layout: _Layout) -> None:
    for index in range(len(layout.forks)):
        fork, place, first = layout.forks[index], layout.places[index], layout.first_branches[index]
        layout.sources[place], stop = index, first + fork.n_branches - fork.has_missing_branch
        has_head = layout.is_categorical[index] or fork.has_missing_branch
        if has_head:
            head = layout.nodes[place]
            head.test, head.threshold, head.skip = fork.feature, math.inf, 1 + _size_of(layout, first, stop)
            layout.sources[place + head.skip] = index
            if fork.has_missing_branch:
                layout.places[layout.branches[stop]] = place + head.skip
        for slot in range(first, stop):
            layout.places[layout.branches[slot]] = _bisect(layout, index, place + has_head, first, stop, slot)


@kernel
def _write_sets(layout: _Layout, indices: Int64s) -> int:
    """Complete the heads of these forks; return how much of `categories` is used."""
    n_used = 0
    for i in range(len(indices)):
        fork, head = layout.forks[indices[i]], layout.nodes[layout.places[indices[i]]]
        members = layout.members[layout.first_branches[indices[i]] :][: fork.n_branches - fork.has_missing_branch]
        head.test |= IS_CATEGORICAL
        n_used = write_set(head, members, layout.categories, n_used, 0)
    return n_used


@helper
def _size_of(layout: _Layout, first: int, stop: int) -> int:
    return layout.offsets[stop] - layout.offsets[first] + stop - first - 1


@helper
def _bisect(layout: _Layout, index: int, place: int, first: int, stop: int, slot: int) -> int:
    """Write the tests on the way to one branch; return its place."""
    while stop - first > 1:
        node, middle = layout.nodes[place], (first + stop) >> 1
        node.test, node.skip = layout.forks[index].feature, 1 + _size_of(layout, first, middle)
        layout.joints[place] = place != layout.places[index]
        if layout.is_categorical[index]:
            node.threshold = layout.members[middle - 1]
        else:
            left, right = layout.forks[layout.branches[first]], layout.forks[layout.branches[middle]]
            node.threshold = midpoint(layout.lows[index], layout.highs[index])
            node.test |= MISSING_GOES_LEFT * (left.weight > right.weight)
        place, first, stop = (place + 1, first, middle) if slot < middle else (place + node.skip, middle, stop)
    return place
