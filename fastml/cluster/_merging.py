"""Choosing the method for a linkage, and giving it its distances."""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components
from sklearn.utils import check_array

from fastml._base.memory import require_memory
from fastml._base.metrics import block_function, complete_parameters, native_metric
from fastml._base.warning import warn
from fastml._core.memory import Floats
from fastml._core.slicing import slices
from fastml._core.threads import thread_count
from fastml._engines.distances.matrix import all_distances
from fastml._engines.distances.metrics import COSINE, SQUARED
from fastml._engines.distances.points import Matrix, is_finite
from fastml._engines.distances.searching import Searcher
from fastml._engines.linkage.chains import LINKAGES, edges_by_rows, edges_of_matrix
from fastml._engines.linkage.dendrogram import Edges, linkage_matrix
from fastml._engines.linkage.graph import edge_lengths, edges_in_graph
from fastml._engines.linkage.scaling import in_safe_range
from fastml._engines.linkage.spanning import edges_between_points
from fastml._engines.linkage.ward import ward_edges

_SMALL = 1024  # Up to so many rows, all linkages take the matrix, and so settle ties as SciPy does.
_LARGEST = 1e290  # Sums of distances must stay finite.
_BAND = 256
_ROWS_PER_COLUMN, _MOST_IN_MATRIX = 8, 8192  # Up to these, Ward's matrix is at most some times X, and saves time.


class _Distances:
    """Those between the rows of X, in some `unit`."""

    def __init__(self, X: Matrix, metric: Any) -> None:
        self.X, self.metric, self.unit, self.n_threads = X, metric, 1.0, thread_count(None)
        self.native = None if callable(metric) else native_metric(metric, {})
        if self.native and self.native[0] != COSINE:
            self.X, unit = in_safe_range(X)
            self.unit = unit * unit if self.native[0] == SQUARED else unit
        elif metric != "precomputed":
            self._fill = block_function(metric, complete_parameters(metric, {}, X))

    def between(self, rows: Any, others: Any) -> Floats:
        if self.metric == "precomputed":
            return _checked(self.X[rows][:, others])
        if self.native:
            return all_distances(self.X[rows], self.X[others], *self.native, np.float64, self.n_threads)
        return _checked(self._fill(self.X[rows], self.X[others]))

    def from_row(self, row: int) -> Floats:
        if self.metric == "precomputed":  # As in SciPy, only the part above the diagonal counts.
            return _checked(np.append(self.X[:row, row], self.X[row, row:]))
        return self.between([row], slice(None))

    def matrix(self) -> Floats:
        if self.native:
            return all_distances(self.X, self.X, *self.native, np.float64, self.n_threads)
        size = len(self.X)
        matrix = np.empty((size, size))
        for start in range(0, size, _BAND):
            band = slice(start, start + _BAND)
            matrix[band, start:] = self.between(band, slice(start, None))
            matrix[start + _BAND :, band], corner = matrix[band, start + _BAND :].T, np.triu(matrix[band, band], 1)
            matrix[band, band] = corner + corner.T
        return matrix

    def along(self, graph: Any) -> Floats:
        if self.native:
            return edge_lengths(self.X, graph, *self.native)
        if self.metric == "precomputed":
            return _checked(self.X[graph.tocoo().coords])
        parts = enumerate(np.split(graph.indices, graph.indptr[1:-1]))
        return np.concatenate([self.between([row], others)[0] for row, others in parts if len(others)])

    def nearest(self, rows: NDArray[Any], others: NDArray[Any]) -> tuple[Floats, NDArray[Any]]:
        """Return for each row its least distance to the others, and to which."""
        if self.native:
            gaps, found = Searcher(self.X[others], *self.native, self.n_threads).nearest(
                self.X[rows], 1, self.n_threads
            )
            return gaps[:, 0], others[found[:, 0]]
        blocks = (self.between(rows[some], others) for some in slices(len(rows), len(self.X)))
        gaps, found = map(
            np.concatenate, zip(*((each.min(axis=1), each.argmin(axis=1)) for each in blocks), strict=True)
        )
        return gaps, others[found]


def _checked(distances: Any) -> Floats:
    distances = np.ascontiguousarray(distances, np.float64)
    if not (distances.min() > -_LARGEST and distances.max() < _LARGEST):
        raise ValueError(f"The distances must be finite, and below {_LARGEST}. Is the metric defined for all rows?")
    return distances


def merge_all(X: Matrix, linkage: str, metric: Any, connectivity: Any) -> tuple[Floats, int]:
    """Return the linkage matrix, and the number of parts that the connectivity has."""
    n_rows, n_parts = len(X), 1
    if connectivity is None and (linkage in ("complete", "average") or callable(metric)):
        remedy = "Ward and single linkage, and any with a connectivity, need no such matrix."
        n_matrices = 1 + (callable(metric) and linkage != "single")
        require_memory(8 * n_matrices * n_rows**2, f"The distances between {n_rows:,} rows", remedy)
        if callable(metric):
            X, metric = check_array(metric(X), input_name="the metric's result"), "precomputed"
            if X.shape != (n_rows, n_rows):
                raise ValueError(f"The metric must map X to a matrix of shape {(n_rows, n_rows)}, not {X.shape}.")
    distances = _Distances(X, metric)
    if connectivity is None:
        edges = _free_merges(distances, linkage)
    else:
        graph, n_parts = _connected(connectivity, distances)
        lengths = np.zeros(graph.nnz) if linkage == "ward" else distances.along(graph)
        links = Edges(*(each.astype(np.int64) for each in graph.tocoo().coords), lengths)  # type: ignore[call-arg]
        edges = (
            links.by_height() if linkage == "single" else edges_in_graph(distances.X, links, LINKAGES.index(linkage))
        )
    with np.errstate(over="ignore", invalid="ignore"):
        heights = edges.heights * distances.unit
    if not is_finite(heights):
        raise ValueError("The distances between clusters are too large for float64. Rescale X.")
    return linkage_matrix(edges._replace(heights=heights), n_rows), n_parts


def _free_merges(distances: _Distances, linkage: str) -> Edges:
    X, native, is_small = distances.X, distances.native, len(distances.X) <= _SMALL
    if linkage == "single":
        if native and not is_small:
            return edges_between_points(X, native[0], distances.n_threads)
        return edges_by_rows(distances.matrix() if is_small else distances.from_row, len(X))
    if linkage == "ward" and not is_small and len(X) > min(_ROWS_PER_COLUMN * X.shape[1], _MOST_IN_MATRIX):
        return ward_edges(X, distances.n_threads)
    return edges_of_matrix(distances.matrix(), LINKAGES.index(linkage))


def _connected(connectivity: Any, distances: _Distances) -> tuple[Any, int]:
    """Return each link once, with one more between the nearest rows of each two parts, and the number of parts."""
    graph = scipy.sparse.csr_array(check_array(connectivity, accept_sparse="csr", input_name="connectivity"), copy=True)
    if graph.shape != (len(distances.X),) * 2:
        raise ValueError(f"Wrong shape for connectivity matrix: {graph.shape} when X is {distances.X.shape}")
    graph.check_format(full_check=True)
    graph = graph != 0
    n_parts, parts = connected_components(graph, directed=False)
    if n_parts > 1:
        require_memory(64 * n_parts**2, f"Linking {n_parts:,} unconnected parts", "Connect more of the rows.")
        warn(
            f"the number of connected components of the connectivity matrix is {n_parts} > 1. "
            "Completing it to avoid stopping the tree early: each two are linked at their nearest rows."
        )
        order, stops, ends = parts.argsort(kind="stable"), np.bincount(parts).cumsum(), []
        for part in range(1, n_parts):
            earlier = order[: stops[part - 1]]
            gaps, found = distances.nearest(earlier, order[stops[part - 1] : stops[part]])
            best = np.lexsort((gaps, parts[earlier]))[np.append(0, stops[: part - 1])]
            ends.append((earlier[best], found[best]))
        firsts, seconds = np.hstack(ends)
        graph = graph + scipy.sparse.csr_array((np.ones(len(firsts), bool), (firsts, seconds)), graph.shape)
    return scipy.sparse.triu(graph + graph.T, 1, "csr"), n_parts
