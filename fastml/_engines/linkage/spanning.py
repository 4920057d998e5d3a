"""Single linkage, which is a minimum spanning tree, in linear memory."""

import math

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Int64s
from fastml._core.random import GOLDEN_SHARE
from fastml._engines.distances.metrics import CHEBYSHEV, COSINE, EUCLIDEAN, SQUARED
from fastml._engines.distances.points import Matrix, as_points
from fastml._engines.distances.searching import Searcher
from fastml._engines.linkage.cloud import Finder, draw_boxes, new_cloud
from fastml._engines.linkage.dendrogram import Edges

_KNOWN_NEIGHBOURS = 8
_WAVES = 1 / 256, 1 / 16, 1 / 4  # The likeliest rows search first, and the others need only beat what they found.


def edges_between_points(X: Matrix, kind: int, n_threads: int) -> Edges:
    """Borůvka's method, for any native metric but Minkowski's: each round, each cluster takes its shortest edge out."""
    if kind == COSINE:
        X = X * as_points(X, normalises=True).factors[:, None]
    norm, n_rows = kind if kind <= CHEBYSHEV else EUCLIDEAN, len(X)
    cloud, rows = new_cloud(X, 0.5, n_threads)
    searcher = Searcher(X, norm if norm != EUCLIDEAN else SQUARED, 2.0, n_threads)
    gaps, neighbours = searcher.nearest(None, min(_KNOWN_NEIGHBOURS, n_rows - 1), n_threads)
    del searcher
    labels, finder, parts, n_clusters = np.arange(n_rows), Finder(cloud, norm, n_threads), [], n_rows
    gaps, neighbours, places = gaps[rows], rows.argsort()[neighbours[rows]], np.arange(n_rows)
    partners, bounds = neighbours[:, 0].copy(), gaps[:, 0].copy()
    while n_clusters > 1:
        cloud.labels[:n_rows], shortest = labels, np.full(n_clusters, math.inf)
        draw_boxes(cloud)
        _renew_partners(neighbours, gaps, labels, partners, bounds, shortest)
        shortest[np.bincount(labels).argmax()] = -1.0  # The largest costs the most, and others will find it.
        lonely = np.flatnonzero((partners < 0) & (bounds < shortest[labels]))
        shares = bounds[lonely] / np.minimum(shortest[labels[lonely]], 1e300)
        lonely = lonely[(shares + lonely * GOLDEN_SHARE % 1).argsort()]
        for wave in np.split(lonely, [math.ceil(share * len(lonely)) for share in _WAVES]):
            wave = np.sort(wave[bounds[wave] < shortest[labels[wave]]])
            costs, found = shortest[labels[wave]], partners[wave]
            finder.find(wave, costs, found)
            bounds[wave], partners[wave] = costs, found
            np.minimum.at(shortest, labels[wave], costs)
        chosen, is_best = np.full(n_clusters, -1), (partners >= 0) & (bounds == shortest[labels])
        chosen[labels[is_best]] = places[is_best]
        chosen = chosen[chosen >= 0]
        parts.append((rows[chosen], rows[partners[chosen]], bounds[chosen]))
        links = np.ones(len(chosen), bool), (labels[chosen], labels[partners[chosen]])
        n_clusters, merged = connected_components(scipy.sparse.coo_array(links, (n_clusters,) * 2), directed=False)
        labels = merged.astype(np.int64)[labels]
    firsts, seconds, totals = map(np.concatenate, zip(*parts, strict=True))
    heights = np.sqrt(totals) if kind == EUCLIDEAN else totals / 2 if kind == COSINE else totals
    return Edges(firsts.astype(np.int64), seconds.astype(np.int64), heights).by_height()


@kernel
def _renew_partners(
    neighbours: Int64s, gaps: Float64s, labels: Int64s, partners: Int64s, bounds: Float64s, shortest: Float64s
) -> None:
    """A row's partner is its nearest of another label, or -1 if only a bound on that distance is known."""
    count = len(neighbours) // len(labels)
    for row in range(len(labels)):
        if partners[row] >= 0 and labels[partners[row]] == labels[row]:
            partners[row] = -1
            for i in range(row * count, (row + 1) * count):
                bounds[row] = max(bounds[row], gaps[i])
                if labels[neighbours[i]] != labels[row]:
                    partners[row] = neighbours[i]
                    break
        if partners[row] >= 0:
            shortest[labels[row]] = min(shortest[labels[row]], bounds[row])
