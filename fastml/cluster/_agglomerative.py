"""Hierarchical clustering."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_memory

from fastml._base.docstrings import documented
from fastml._base.estimator import Estimator
from fastml._base.metrics import METRIC_NAMES
from fastml._base.tables import read_points
from fastml._engines.linkage.dendrogram import labels_under, top_nodes
from fastml._sklearn_bridge import HasMethods, Interval, StrOptions, validates_parameters
from fastml.cluster._merging import merge_all


@documented()
class AgglomerativeClustering(ClusterMixin, Estimator):
    """Merges the two nearest clusters, again and again.

    Ward and single linkage take memory in proportion to X. Complete and average linkage need all distances at once,
    unless there is a `connectivity`, and raise `MemoryError` if those would not fit.

    Parameters
    ----------
    n_clusters : int or None, default=2
        None if there is a `distance_threshold`.
    metric : str or callable, default="euclidean"
        Any name that `fastml.metrics.pairwise_distances` takes; Ward's linkage must be Euclidean. With "precomputed",
        X is the matrix of distances. A callable maps X to that matrix or, with `connectivity`, two rows to a distance.
    memory : str or joblib.Memory, default=None
        Where to keep the tree, for later fits that only cut it elsewhere.
    connectivity : matrix of shape (n_samples, n_samples) or callable, default=None
        Only clusters with an entry between them can merge. A callable gets X and returns the matrix.
    compute_full_tree : "auto" or bool, default="auto"
        Whether, with `connectivity`, `children_` goes on past `n_clusters`. "auto" means it does if those are few.
    linkage : {"ward", "complete", "average", "single"}, default="ward"
        Clusters are as far apart as merging them adds to the variance, or as their rows' largest, mean or
        least distance.
    distance_threshold : float, default=None
        Clusters at least this far apart stay apart.
    compute_distances : bool, default=False
        Whether to set `distances_` even without a threshold.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
    n_clusters_ : int
    children_ : ndarray of shape (n_samples - 1, 2)
        What each merge joins. Rows are numbered first, so merge i makes cluster ``n_samples + i``.
    distances_ : ndarray of shape (n_samples - 1,)
    linkage_matrix_ : ndarray of shape (n_samples - 1, 4)
        The whole tree, for `scipy.cluster.hierarchy.dendrogram`: each merge's children, distance and size.
    n_leaves_ : int
    n_connected_components_ : int
    {input}

    Examples
    --------
    >>> AgglomerativeClustering(linkage="single").fit([[0], [1], [5]]).linkage_matrix_.tolist()
    [[0.0, 1.0, 1.0, 2.0], [2.0, 3.0, 4.0, 3.0]]
    """

    _parameter_constraints: ClassVar = {
        "n_clusters": [Interval(Integral, 1, None, closed="left"), None],
        "metric": [StrOptions(METRIC_NAMES), callable],
        "memory": [str, HasMethods("cache"), None],
        "connectivity": ["array-like", "sparse matrix", callable, None],
        "compute_full_tree": [StrOptions({"auto"}), "boolean"],
        "linkage": [StrOptions({"ward", "complete", "average", "single"})],
        "distance_threshold": [Interval(Real, 0, None, closed="left"), None],
        "compute_distances": ["boolean"],
    }
    n_clusters: Any
    metric: Any
    memory: Any
    connectivity: Any
    compute_full_tree: Any
    linkage: str
    distance_threshold: float | None
    compute_distances: bool
    n_connected_components_: int

    def __init__(
        self,
        n_clusters: int | None = 2,
        *,
        metric: Any = "euclidean",
        memory: Any = None,
        connectivity: Any = None,
        compute_full_tree: Any = "auto",
        linkage: str = "ward",
        distance_threshold: float | None = None,
        compute_distances: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any = None) -> Self:
        """Build the tree, and cut it."""
        with self._refitting() as draft:
            draft._fit(X)
        return self

    def _fit(self, given: Any) -> None:
        X = read_points(self, given, reset=True)
        self._check(X)
        connectivity = self.connectivity(X) if callable(self.connectivity) else self.connectivity
        merge = merge_all if self.memory is None else check_memory(self.memory).cache(merge_all)
        matrix, self.n_connected_components_ = merge(X, self.linkage, self.metric, connectivity)
        self.linkage_matrix_, self.n_leaves_, threshold = matrix, len(X), self.distance_threshold
        self.n_clusters_ = self.n_clusters if threshold is None else int((matrix[:, 2] >= threshold).sum()) + 1
        children, is_whole = matrix[:, :2].astype(np.int64), self._keeps_whole_tree(len(X))
        nodes = top_nodes(children, self.n_clusters_)
        self.labels_ = labels_under(children, nodes if is_whole else np.sort(nodes))
        self.children_ = children if is_whole or self.linkage == "single" else children[: len(X) - self.n_clusters_]
        self._forget("distances_")
        if self.compute_distances or threshold is not None:
            self.distances_ = matrix[: len(self.children_), 2].copy()

    def _check(self, X: Any) -> None:
        if not isinstance(X, np.ndarray):
            raise TypeError("Sparse data was passed for X, but dense data is required. Use '.toarray()' to convert it.")
        if len(X) < 2:
            raise ValueError(
                "Found array with 1 sample(s) while a minimum of 2 is required by AgglomerativeClustering."
            )
        if (self.n_clusters is None) == (self.distance_threshold is None):
            raise ValueError(
                "Exactly one of n_clusters and distance_threshold has to be set, and the other must be None."
            )
        if self.distance_threshold is not None and not self.compute_full_tree:
            raise ValueError("compute_full_tree must be True if distance_threshold is set.")
        if (self.n_clusters or 0) > len(X):
            raise ValueError(f"Cannot extract more clusters than samples: {self.n_clusters} for {len(X)} rows.")
        if self.linkage == "ward" and self.metric not in ("euclidean", "l2"):
            raise ValueError(f"The metric is {self.metric!r}, but Ward can only work with euclidean distances.")
        if self.metric == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"Distance matrix should be square, got matrix of shape {X.shape}")
        if self.metric == "cosine" and not (np.abs(X).max(axis=1).astype(np.float64) > 1e-300).all():
            raise ValueError("Cosine affinity cannot be used when X contains zero vectors")

    def _keeps_whole_tree(self, n_rows: int) -> bool:
        if self.connectivity is None or self.distance_threshold is not None:
            return True
        return self.n_clusters < max(100, 0.02 * n_rows) if self.compute_full_tree == "auto" else self.compute_full_tree

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags
