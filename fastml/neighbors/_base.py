"""What all neighbour models share: the fitted rows, their index, and the two kinds of query."""

from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import MultiOutputMixin
from sklearn.metrics import DistanceMetric
from sklearn.neighbors import BallTree, KDTree
from sklearn.utils.validation import check_non_negative

from fastml._base.docstrings import documented
from fastml._base.estimator import Estimator, require_fitted
from fastml._base.memory import require_memory
from fastml._base.metrics import METRIC_NAMES, block_function, complete_parameters, native_metric
from fastml._base.tables import is_plain_row, read_points
from fastml._base.warning import warn
from fastml._core.density import is_well_filled
from fastml._core.threads import thread_count
from fastml._engines.distances.points import Matrix, is_finite
from fastml._engines.distances.searching import Neighbours, Searcher
from fastml._sklearn_bridge import Interval, KNeighborsMixin, RadiusNeighborsMixin, StrOptions, as_configured_sparse
from fastml.neighbors._mapped import MappedSearcher, mapping_for
from fastml.neighbors._other_metrics import BlockSearcher

SEARCH_CONSTRAINTS: dict[str, list[Any]] = {
    "algorithm": [StrOptions({"auto", "ball_tree", "kd_tree", "brute"})],
    "leaf_size": [Interval(Integral, 1, None, closed="left")],
    "p": [Interval(Real, 0, None, closed="right"), None],
    "metric": [StrOptions(METRIC_NAMES), callable, DistanceMetric],
    "metric_params": [dict, None],
    "n_jobs": [Integral, None],
}
K_CONSTRAINT = {"n_neighbors": [Interval(Integral, 1, None, closed="left"), None]}
RADIUS_CONSTRAINT = {"radius": [Interval(Real, 0, None, closed="both"), None]}

SEARCH_PARAMETERS = """algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        A hint: the answer is the same. "kd_tree" is followed for up to 15 columns.
    leaf_size : int, default=30
        Has no effect.
    metric : str or callable, default="minkowski"
        Any that `fastml.metrics.pairwise_distances` takes. With "precomputed", X holds distances to the
        fitted rows; if it is sparse, only its stored entries can be neighbours.
    p : float, default=2
        The power of the Minkowski metric.
    metric_params : dict, default=None
        Further arguments of the metric.
    n_jobs : int, default=None
        The most threads to use. None means all cores."""
SEARCH_ATTRIBUTES = """effective_metric_ : str or callable
        The metric, with Minkowski's special cases under their own names.
    effective_metric_params_ : dict
    n_samples_fit_ : int
    {input}"""
with_search_docs = documented(parameters=SEARCH_PARAMETERS, attributes=SEARCH_ATTRIBUTES)


def is_index(X: Any) -> bool:
    return isinstance(X, KDTree | BallTree | KNeighborsMixin | RadiusNeighborsMixin)


def rows_of(index: Any) -> Any:
    return np.asarray(index.data) if isinstance(index, KDTree | BallTree) else index._fit_X


class BaseNeighbors(MultiOutputMixin, Estimator):
    """An index over the fitted rows."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]]
    _sparse_state = ("_fit_X",)
    algorithm: str
    metric: Any
    metric_params: dict[str, Any] | None
    p: Any
    n_jobs: int | None
    _fit_X: Matrix

    def _index_rows(self, X: Any) -> None:
        if is_index(X):
            self._index_rows(rows_of(X))
            self._check_same_metric(X)
            return
        self._resolve_metric()
        # What scikit-learn would show a callable: its trees convert booleans, and its scan doesn't.
        has_bools = getattr(X, "dtype", None) == np.dtype(bool) and (self.algorithm == "brute" or X.shape[-1] > 15)
        self._row_form = "matrices" if scipy.sparse.isspmatrix(X) else "bools" if has_bools else "floats"
        self._fit_X = X = self._read_rows(X, reset=True)
        if self.metric == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"Precomputed matrix must be square. Input is a {X.shape[0]}x{X.shape[1]} matrix.")
        self.n_samples_fit_ = X.shape[0]
        self._searcher()

    def _check_same_metric(self, index: Any) -> None:
        """Trees don't tell their metric, so compare some answers."""
        if isinstance(index, KDTree | BallTree):
            some, k = self._fit_X[:5], min(self.n_samples_fit_, 3)
            is_same = np.allclose(self._searcher().nearest(some, k, 1)[0], index.query(some, k)[0], atol=0)
        else:
            is_same = (index.effective_metric_, index.p) == (self.effective_metric_, self.p)
        if not is_same:
            raise ValueError(f"X was built with another metric than {self.metric!r}. Pass the same metric to both.")

    def _resolve_metric(self) -> None:
        metric, parameters = self.metric, dict(self.metric_params or {})
        if "p" in parameters and self.p is not None:
            message = "Parameter p is found in metric_params. The corresponding parameter from __init__ is ignored."
            warn(message, SyntaxWarning)
        if metric in ("minkowski", "p"):
            p, w = parameters.pop("p", self.p), parameters.pop("w", None)
            if p is None:
                raise ValueError("The Minkowski metric needs p.")
            metric = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}.get(p, metric) if w is None else metric
            if metric == self.metric:
                parameters |= {"p": p, "w": w}
        self.effective_metric_, self.effective_metric_params_ = metric, parameters

    def _read_rows(self, X: Any, *, reset: bool) -> Matrix:
        metric = self.effective_metric_
        if metric == "precomputed" and scipy.sparse.issparse(X) and X.format not in ("csr", "csc", "coo", "lil"):
            raise TypeError(
                f"Sparse matrix in {X.format!r} format is not supported due to its handling of explicit zeros"
            )
        X = read_points(self, X, reset=reset, finite="allow-nan" if metric == "nan_euclidean" else True)
        if metric == "precomputed":
            check_non_negative(X, "precomputed distance matrix")
        return X

    def _searcher(self) -> Searcher | MappedSearcher | BlockSearcher:
        if "searcher" not in self._cache:
            self._cache["searcher"] = self._new_searcher(self._fit_X, self.effective_metric_, thread_count(self.n_jobs))
        return self._cache["searcher"]

    def _new_searcher(self, X: Matrix, metric: Any, n_threads: int) -> Searcher | MappedSearcher | BlockSearcher:
        if native := native_metric(metric, self.effective_metric_params_):
            X = X.toarray() if is_well_filled(X) else X
            return Searcher(X, *native, n_threads, {"kd_tree": True, "brute": False}.get(self.algorithm))
        if metric == "precomputed":
            return BlockSearcher(X, None)
        parameters = complete_parameters(metric, self.effective_metric_params_, X)
        fill = block_function(metric, parameters, self._row_form)
        if isinstance(metric, str):  # Wrong parameters should fail now.
            fill(X[:1], X[:1])
        mapping = mapping_for(metric, parameters, X)
        return MappedSearcher(X, mapping, n_threads) if mapping else BlockSearcher(X, fill)

    def _read_queries(self, X: Any) -> Matrix | None:
        require_fitted(self, "_fit_X")
        return None if X is None else self._read_rows(X, reset=False)

    def _graph(self, found: Neighbours, mode: str) -> Any:
        values = found.distances if mode == "distance" else np.ones(len(found.rows))
        shape = len(found.starts) - 1, self.n_samples_fit_
        return as_configured_sparse(scipy.sparse.csr_array((values, found.rows, found.starts), shape))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.metric == "nan_euclidean"
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        return tags


def _check_mode(mode: str) -> None:
    if mode not in ("connectivity", "distance"):
        raise ValueError(f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}" instead')


class KNeighborsQueries(BaseNeighbors, KNeighborsMixin):
    """Queries for a number of neighbours. Other libraries know such models by the mixin, whose methods go unused."""

    n_neighbors: Any

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Return the distances and the indices of each row's nearest fitted rows, or the indices alone.

        Both have shape (n_queries, n_neighbors), nearest first, with ties in the order of the indices.
        Without X, each fitted row gets its neighbours among the others.
        """
        is_checked = is_plain_row(self, X) and self.metric != "precomputed" and is_finite(X)
        queries = X if is_checked else self._read_queries(X)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if not isinstance(k, (int, np.integer)):
            raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
        if k <= 0:
            raise ValueError(f"Expected n_neighbors > 0. Got {k}")
        n_queries = (self._fit_X if queries is None else queries).shape[0]
        if k > self.n_samples_fit_ - (X is None):
            raise ValueError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {self.n_samples_fit_}, n_samples = {n_queries}"
            )
        require_memory(16 * n_queries * int(k), "The neighbours", "Pass fewer rows at a time.")
        found = self._searcher().nearest(queries, int(k), thread_count(self.n_jobs) if n_queries > 1 else 1)
        return found if return_distance else found[1]

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """Return `kneighbors` as a CSR matrix of ones, or with ``mode="distance"`` of distances."""
        _check_mode(mode)
        distances, rows = self.kneighbors(X, n_neighbors)
        return self._graph(Neighbours(np.arange(len(rows) + 1) * rows.shape[1], distances.ravel(), rows.ravel()), mode)


class RadiusQueries(BaseNeighbors, RadiusNeighborsMixin):
    """Queries for all neighbours within a distance."""

    radius: Any

    def _within(self, X: Any, radius: Any, sorts: bool) -> Neighbours:
        queries, radii = self._read_queries(X), np.asarray(self.radius if radius is None else radius, np.float64)
        n_queries = (self._fit_X if queries is None else queries).shape[0]
        if radii.size not in (1, n_queries) or not (radii >= 0).all():
            raise ValueError("radius must be a number, or one for each row, and must not be negative or NaN.")
        return self._searcher().within(queries, np.full(n_queries, radii.ravel()), sorts, thread_count(self.n_jobs))

    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """Return the distances and the indices of the fitted rows within `radius` of each row, or the indices alone.

        Each is an array of arrays, in the order of the indices or, with `sort_results`, of the distances.
        The boundary is included. Without X, each fitted row gets its neighbours among the others.
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        found = self._within(X, radius, sort_results)
        rows = ragged(found.rows, found.starts)
        return (ragged(found.distances, found.starts), rows) if return_distance else rows

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """Return `radius_neighbors` as a CSR matrix of ones, or with ``mode="distance"`` of distances."""
        _check_mode(mode)
        return self._graph(self._within(X, radius, sort_results), mode)


def ragged(values: NDArray[Any], starts: NDArray[np.int64]) -> NDArray[np.object_]:
    bounds = starts.tolist()
    return np.fromiter(map(values.__getitem__, map(slice, bounds, bounds[1:])), object, len(bounds) - 1)
