"""Linkages that merge only along the edges of a graph. A merged cluster inherits the edges of its two parts."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Struct, invoke
from fastml._core.threads import batches
from fastml._engines.distances.metrics import COSINE, EUCLIDEAN, Metric, new_metric, total_between
from fastml._engines.distances.points import Matrix, Points, as_points
from fastml._engines.linkage.chains import AVERAGE, WARD
from fastml._engines.linkage.dendrogram import Edges, new_edges

_NONE = -1


class _Graph(Struct):
    """A cluster is known by one of its rows. Edge e has the *ends* 2e and 2e + 1."""

    linkage: int
    means: Points  # For Ward's.
    counts: Float64s  # Per cluster, as are the next three.
    nodes: Int64s  # Its number in the dendrogram.
    first_ends: Int64s
    met_by: Int64s  # The edge that leads to it from the cluster being made.
    owners: Int64s  # Per end, as is the next.
    next_ends: Int64s
    costs: Float64s  # Per edge. Infinite once it is gone.
    ranks: Int64s  # Among equal costs, older nodes go first.
    winners: Int64s  # A knockout tournament for the cheapest edge.
    firsts: Int64s
    seconds: Int64s
    heights: Float64s


def edge_lengths(X: Matrix, graph: Any, kind: int, p: float) -> NDArray[np.float64]:
    """Return the distance for each entry of a CSR array."""
    lengths, starts, others = np.empty(graph.nnz), graph.indptr.astype(np.int64), graph.indices.astype(np.int32)
    _measure_edges(new_metric(kind, X.shape[1], p), as_points(X, kind == COSINE), starts, others, lengths)
    return lengths


@kernel
def _measure_edges(metric: Metric, points: Points, starts: Int64s, others: Int32s, lengths: Float64s) -> None:
    for row in range(points.n_rows):
        invoke(
            metric.measure, metric, points, row, points, others[starts[row] : starts[row + 1]], lengths[starts[row] :]
        )


def edges_in_graph(X: Matrix, links: Edges, linkage: int) -> Edges:
    """The links must connect all rows, and name each pair at most once. Ward's linkage finds their heights itself."""
    n_rows, n_links, merges = len(X), len(links.heights), new_edges(len(X) - 1)
    graph = _Graph(linkage=linkage, counts=np.ones(n_rows), nodes=np.arange(n_rows), **merges._asdict())
    graph.means = as_points(X.astype(np.float64)) if linkage == WARD else Points()
    graph.first_ends, graph.met_by = np.full((2, n_rows), _NONE)
    graph.owners, graph.next_ends = np.column_stack(links[:2]).ravel(), np.empty(2 * n_links, np.int64)
    graph.costs, graph.ranks = links.heights.copy(), np.empty(n_links, np.int64)
    graph.winners = np.arange(-n_links, n_links)
    _enter_edges(graph)
    for start, stop in batches(0, n_rows - 1, 64):
        _make_merges(graph, start, stop)
    return merges._replace(heights=np.sqrt(2 * merges.heights)) if linkage == WARD else merges


@helper
def _assess(graph: _Graph, edge: int) -> None:
    one, other = graph.owners[2 * edge], graph.owners[2 * edge + 1]
    graph.ranks[edge] = max(graph.nodes[one], graph.nodes[other]) << 32 | min(graph.nodes[one], graph.nodes[other])
    if graph.linkage == WARD:
        factor = graph.counts[one] * graph.counts[other] / (graph.counts[one] + graph.counts[other])
        graph.costs[edge] = total_between(graph.means, one, graph.means, other, EUCLIDEAN) * factor


@helper
def _play(graph: _Graph, match: int) -> int:
    left, right, costs = graph.winners[2 * match], graph.winners[2 * match + 1], graph.costs
    is_left = costs[left] < costs[right] or (costs[left] == costs[right] and graph.ranks[left] < graph.ranks[right])
    return left if is_left else right


@helper
def _replay(graph: _Graph, edge: int) -> None:
    """Follow a change to one edge up the tournament, for as long as it matters."""
    match = len(graph.costs) + edge >> 1
    while match:
        before, graph.winners[match] = graph.winners[match], _play(graph, match)
        match = match >> 1 if before == edge or graph.winners[match] != before else 0


@kernel
def _enter_edges(graph: _Graph) -> None:
    for end in range(len(graph.owners)):
        graph.next_ends[end], graph.first_ends[graph.owners[end]] = graph.first_ends[graph.owners[end]], end
    for edge in range(len(graph.costs)):
        _assess(graph, edge)
    for match in range(len(graph.costs) - 1, 0, -1):
        graph.winners[match] = _play(graph, match)


@kernel
def _make_merges(graph: _Graph, start: int, stop: int) -> None:
    for merge in range(start, stop):
        edge = graph.winners[1]
        kept, lost = graph.owners[2 * edge], graph.owners[2 * edge + 1]
        graph.firsts[merge], graph.seconds[merge], graph.heights[merge] = kept, lost, graph.costs[edge]
        share = graph.counts[lost] / (graph.counts[kept] + graph.counts[lost])
        means, width = graph.means.float64s, graph.means.n_columns
        for column in range(width):
            means[kept * width + column] += (means[lost * width + column] - means[kept * width + column]) * share
        graph.counts[kept], graph.nodes[kept] = graph.counts[kept] + graph.counts[lost], len(graph.nodes) + merge
        _pool_edges(graph, kept, lost, share)
        end = graph.first_ends[kept]
        while end != _NONE:
            graph.met_by[graph.owners[end ^ 1]] = _NONE
            _assess(graph, end >> 1)
            _replay(graph, end >> 1)
            end = graph.next_ends[end]


@helper
def _pool_edges(graph: _Graph, kept: int, lost: int, share: float) -> None:
    """Leave one edge to each neighbour. Where both parts had one, the linkage combines their costs."""
    costs, heads, graph.first_ends[kept] = graph.costs, (graph.first_ends[kept], graph.first_ends[lost]), _NONE
    for head in heads:
        end = head
        while end != _NONE:
            edge, neighbour, following = end >> 1, graph.owners[end ^ 1], graph.next_ends[end]
            twin, cost = graph.met_by[neighbour], costs[edge]
            if cost < math.inf and twin == _NONE and neighbour != kept and neighbour != lost:
                graph.owners[end], graph.met_by[neighbour] = kept, edge
                graph.next_ends[end], graph.first_ends[kept] = graph.first_ends[kept], end
            elif cost < math.inf:
                costs[edge] = math.inf
                _replay(graph, edge)
                if twin != _NONE and graph.linkage != WARD:
                    mean = costs[twin] + (cost - costs[twin]) * share
                    costs[twin] = mean if graph.linkage == AVERAGE else max(costs[twin], cost)
                    _replay(graph, twin)
            end = following
