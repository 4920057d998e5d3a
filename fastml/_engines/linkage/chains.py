"""Linkages on a square matrix of distances: by chains of nearest neighbours, or single linkage by Prim's method.

Ties and roundings are as SciPy's. A merge writes only the new cluster's row. Other rows fetch their entries
from there when they are next read, by when most of the clusters in between are gone again.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int64s, Struct
from fastml._core.rows import load_floats, round_up, store_some
from fastml._core.simd import LANES, Vector, floats, load, mask_bits, maximum, minimum, smallest, square_root, store
from fastml._core.threads import batches
from fastml._engines.linkage.dendrogram import Edges, new_edges

LINKAGES = "ward", "complete", "average"
WARD, COMPLETE, AVERAGE = range(3)


class _Chains(Struct):
    """A cluster lies in the row of its last member."""

    linkage: int
    size: int
    matrix: Float64s
    counts: Float64s
    barriers: Float64s  # Infinite where there is no cluster, and otherwise minus infinity.
    gaps: Float64s
    births: Int64s  # The merge that made each, or -1.
    n_seen: Int64s  # The merges that each row knows of.
    chain: Int64s
    length: int
    first_alive: int
    firsts: Int64s
    seconds: Int64s
    heights: Float64s


def edges_of_matrix(matrix: NDArray[np.float64], linkage: int) -> Edges:
    """The matrix must be symmetric and finite, and is overwritten."""
    size, edges = len(matrix), new_edges(len(matrix) - 1)
    state = _Chains(linkage=linkage, size=size, matrix=matrix, births=np.full(size, -1), **edges._asdict())
    state.counts, state.barriers, state.gaps = np.ones((3, round_up(size))) * [[1], [math.inf], [0]]
    state.barriers[:size], (state.n_seen, state.chain) = -math.inf, np.zeros((2, size), np.int64)
    for start, stop in batches(0, size - 1, 1024):
        _make_merges(state, start, stop)
    return edges.by_height()


@helper
def _current_row(state: _Chains, own: int, n_merged: int) -> Float64s:
    row, n_due = state.matrix[own * state.size :], 0
    for merge in range(state.n_seen[own], n_merged):  # Listed first, so that the loads from all over overlap.
        state.gaps[n_due] = state.seconds[merge]
        n_due += state.births[state.seconds[merge]] == merge
    for i in range(n_due):
        row[int(state.gaps[i])] = state.matrix[int(state.gaps[i]) * state.size + own]
    state.n_seen[own] = n_merged
    return row


@kernel
def _make_merges(state: _Chains, start: int, stop: int) -> None:
    chain, size = state.chain, state.size
    for merge in range(start, stop):
        if not state.length:
            while state.barriers[state.first_alive] > 0:
                state.first_alive += 1
            chain[0], state.length = state.first_alive, 1
        while True:
            top, least = chain[state.length - 1], floats(math.inf)
            row, state.barriers[top] = _current_row(state, top, merge), math.inf
            for i in range(0, size, LANES):
                gaps = maximum(load_floats(row, i, size - i), load(state.barriers, i))
                store(state.gaps, i, gaps)
                least = minimum(gaps, least)
            state.barriers[top] = -math.inf
            if state.length > 1 and not smallest(least) < row[chain[state.length - 2]]:
                break
            chain[state.length] = _first_equal(state.gaps, smallest(least))
            state.length += 1
        state.length -= 2
        _merge(state, min(top, chain[state.length]), max(top, chain[state.length]), merge)


@helper
def _merge(state: _Chains, first: int, second: int, merge: int) -> None:
    lefts, rights, size = _current_row(state, first, merge), _current_row(state, second, merge), state.size
    height, sizes = lefts[second], (state.counts[first], state.counts[second])
    for i in range(0, size, LANES):
        left, right = load_floats(lefts, i, size - i), load_floats(rights, i, size - i)
        store_some(rights, i, _combined(state.linkage, left, right, height, sizes, load(state.counts, i)), size - i)
    state.firsts[merge], state.seconds[merge], state.heights[merge] = first, second, height
    state.barriers[first], state.counts[second] = math.inf, sizes[0] + sizes[1]
    state.births[first], state.births[second], state.n_seen[second] = -1, merge, merge + 1


@helper
def _combined(linkage: int, left: Vector, right: Vector, height: float, sizes: tuple, others: Vector) -> Vector:
    """The updates of Lance and Williams (1967)."""
    if linkage == COMPLETE:
        return maximum(left, right)
    if linkage == AVERAGE:
        return (left * sizes[0] + right * sizes[1]) / (sizes[0] + sizes[1])
    share = 1.0 / (others + (sizes[0] + sizes[1]))
    outer = (others + sizes[0]) * share * left * left + (others + sizes[1]) * share * right * right
    return square_root(maximum(outer - others * share * height * height, 0.0))


class _Tree(Struct):
    """Prim's method. Its order settles ties as SciPy's does."""

    gaps: Float64s  # From the tree to each row.
    barriers: Float64s  # Infinite for its own rows and past the last, and otherwise minus infinity.
    last: int
    firsts: Int64s
    seconds: Int64s
    heights: Float64s


def edges_by_rows(distances: NDArray[np.float64] | Callable[[int], NDArray[np.float64]], n_rows: int) -> Edges:
    """Take a matrix of finite distances, or a function that gives one row of it."""
    edges, size = new_edges(n_rows - 1), round_up(n_rows)
    tree = _Tree(gaps=np.full(size, math.inf), barriers=np.full(size, math.inf), **edges._asdict())
    tree.barriers[1:n_rows] = -math.inf
    if callable(distances):
        for step in range(n_rows - 1):
            _grow(tree, distances(tree.last), 0, step, step + 1)
    else:
        _grow(tree, distances, n_rows, 0, n_rows - 1)
    return edges.by_height()


@kernel
def _grow(tree: _Tree, distances: Float64s, pitch: int, start: int, stop: int) -> None:
    n_rows = len(tree.heights) + 1
    for step in range(start, stop):
        row, least = distances[tree.last * pitch :], floats(math.inf)
        for i in range(0, n_rows, LANES):
            gaps = maximum(minimum(load_floats(row, i, n_rows - i), load(tree.gaps, i)), load(tree.barriers, i))
            store(tree.gaps, i, gaps)
            least = minimum(gaps, least)
        tree.firsts[step], tree.heights[step] = tree.last, smallest(least)
        tree.seconds[step] = tree.last = _first_equal(tree.gaps, tree.heights[step])
        tree.barriers[tree.last] = math.inf


@helper
def _first_equal(values: Float64s, value: float) -> int:
    """There must be one, in whole vectors."""
    i = 0
    while not mask_bits(load(values, i) == value):
        i += LANES
    return i + lowest_bit(mask_bits(load(values, i) == value))
