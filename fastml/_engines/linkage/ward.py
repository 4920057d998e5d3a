"""Ward's linkage from the clusters' means, in linear memory.

A merge never brings a cluster nearer to a third, so a cluster's last cost stays a lower *bound* when its partner goes
elsewhere. It can merge as soon as its partner's bound is no lower than its own cost; if not, it waits. Each round
searches for the clusters of lowest bounds that have no partner.
"""

import math

import numpy as np

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int64s, Struct
from fastml._core.ordering import Heap, heap_pop, heap_push, new_heap
from fastml._engines.distances.metrics import EUCLIDEAN
from fastml._engines.distances.points import Matrix
from fastml._engines.linkage.cloud import PANEL, Cloud, Finder, draw_boxes, enclose, new_cloud, values_of
from fastml._engines.linkage.dendrogram import Edges, new_edges

_GONE = -1
_SEARCHES_PER_MERGE, _FEWEST_SEARCHES = 8, 32


class _State(Struct):
    """The cloud's labels are nodes: the rows, and then the merges as they are made. Its shares are 1 / size."""

    cloud: Cloud
    n_rows: int
    n_merged: int
    places: Int64s  # Per node, as are the next five.
    rows: Int64s  # Any one of its own.
    sizes: Float64s
    bounds: Float64s
    first_waiting: Int64s  # The nodes that have it as their partner are a list,
    next_waiting: Int64s  # which ends with _GONE.
    lonely: Heap
    firsts: Int64s
    seconds: Int64s
    heights: Float64s


def ward_edges(X: Matrix, n_threads: int) -> Edges:
    n_rows, n_nodes = len(X), 2 * len(X) - 1
    (cloud, rows), edges = new_cloud(X, 1.0, n_threads), new_edges(n_rows - 1)
    state = _State(cloud=cloud, n_rows=n_rows, rows=np.arange(n_nodes), sizes=np.ones(n_nodes), **edges._asdict())
    state.places, state.first_waiting, state.next_waiting = np.full((3, n_nodes), _GONE)
    state.bounds, state.lonely, state.places[rows] = np.zeros(n_nodes), new_heap(n_nodes), np.arange(n_rows)
    finder, count = Finder(cloud, EUCLIDEAN, n_threads), n_rows
    queries, costs, found = np.arange(n_rows), np.empty(n_rows), np.empty(n_rows, np.int64)
    while state.n_merged < n_rows - 1:
        queries[:count].sort()
        costs[:count], n_before = math.inf, state.n_merged
        finder.find(queries[:count], costs, found)
        _merge_or_wait(state, queries[:count], costs, found)
        if 8 * (n_rows - state.n_merged) < 7 * cloud.size:
            _close_ranks(state)
            draw_boxes(cloud)
        most = min(_SEARCHES_PER_MERGE * (state.n_merged - n_before), cloud.size // 16) + _FEWEST_SEARCHES
        count = _pick(state, queries[:most])
    return edges._replace(heights=np.sqrt(2 * edges.heights)).by_height()


@kernel
def _pick(state: _State, queries: Int64s) -> int:
    count = 0
    while count < len(queries) and state.lonely.size:
        queries[count] = state.places[heap_pop(state.lonely)]
        count += queries[count] != _GONE
    return count


@kernel
def _merge_or_wait(state: _State, queries: Int64s, costs: Float64s, found: Int64s) -> None:
    for i in range(len(queries)):  # Merges will give places to other nodes.
        queries[i], found[i] = int(state.cloud.labels[queries[i]]), int(state.cloud.labels[found[i]])
        state.bounds[queries[i]] = costs[i]
    for i in range(len(queries)):
        node, partner = queries[i], found[i]
        if state.places[node] == _GONE:
            continue
        if state.places[partner] == _GONE:
            heap_push(state.lonely, costs[i], node)
        elif state.bounds[partner] >= costs[i]:
            _merge(state, node, partner, costs[i])
        else:
            state.next_waiting[node], state.first_waiting[partner] = state.first_waiting[partner], node


@helper
def _merge(state: _State, one: int, other: int, cost: float) -> None:
    small, large = (one, other) if state.sizes[one] < state.sizes[other] else (other, one)
    cloud, node, place, height = state.cloud, state.n_rows + state.n_merged, state.places[large], cost
    state.places[node], state.rows[node], state.bounds[node] = place, state.rows[large], cost
    state.sizes[node] = size = state.sizes[small] + state.sizes[large]
    mean, pull = values_of(cloud, place), values_of(cloud, state.places[small])
    for column in range(0, cloud.width * PANEL, PANEL):
        mean[column] += (pull[column] - mean[column]) * (state.sizes[small] / size)
    cloud.shares[place], cloud.labels[place], cloud.shares[state.places[small]] = 1 / size, node, math.nan
    enclose(cloud, place)
    state.places[small] = state.places[large] = _GONE
    heap_push(state.lonely, cost, node)
    for child in (small, large):
        if child >= state.n_rows:  # Rounding must not sort a merge ahead of its parts.
            height = max(height, state.heights[child - state.n_rows])
        waiting = state.first_waiting[child]
        while waiting != _GONE:
            if state.places[waiting] != _GONE:
                heap_push(state.lonely, state.bounds[waiting], waiting)
            waiting = state.next_waiting[waiting]
    state.firsts[state.n_merged], state.seconds[state.n_merged] = state.rows[small], state.rows[large]
    state.heights[state.n_merged] = height
    state.n_merged += 1


@kernel
def _close_ranks(state: _State) -> None:
    cloud, size = state.cloud, 0
    for place in range(cloud.size):
        share, cloud.shares[place] = cloud.shares[place], math.nan
        if share > 0:
            source, target = values_of(cloud, place), values_of(cloud, size)
            for column in range(0, cloud.width * PANEL, PANEL):
                target[column] = source[column]
            cloud.shares[size], cloud.labels[size] = share, cloud.labels[place]
            state.places[int(cloud.labels[size])] = size
            size += 1
    cloud.size = size
