"""Peers that have an interface of their own, dressed in scikit-learn's. Each converts input as its users must."""

import importlib
from typing import Any, Self

import numpy as np
import scipy.spatial


class Adapter:
    def __init__(self, **parameters: Any) -> None:
        self.parameters = parameters

    def get_params(self) -> dict[str, Any]:
        return self.parameters

    def __reduce__(self) -> Any:
        return dict, ()  # Not all of them pickle.


class FaissNeighbors(Adapter):
    def fit(self, X: Any, _y: Any = None) -> Self:
        faiss, p = importlib.import_module("faiss"), self.parameters.get("p", 2)
        self.is_cosine = self.parameters.get("metric") == "cosine"
        metric = {1: faiss.METRIC_L1, 2: faiss.METRIC_L2, np.inf: faiss.METRIC_Linf}.get(p, faiss.METRIC_Lp)
        self.index = faiss.IndexFlat(X.shape[1], faiss.METRIC_INNER_PRODUCT if self.is_cosine else metric)
        self.index.metric_arg = p
        self.index.add(self._readable(X))
        return self

    def kneighbors(self, X: Any) -> Any:
        return self.index.search(self._readable(X), self.parameters["n_neighbors"])

    def _readable(self, X: Any) -> Any:
        X = np.ascontiguousarray(X, np.float32)
        return X / np.linalg.norm(X, axis=1, keepdims=True) if self.is_cosine else X


class SciPyNeighbors(Adapter):
    def fit(self, X: Any, _y: Any = None) -> Self:
        self.tree = scipy.spatial.KDTree(X, balanced_tree=False, compact_nodes=False)
        return self

    def kneighbors(self, X: Any) -> Any:
        workers = -1 if len(X) > 1 else 1
        return self.tree.query(X, self.parameters["n_neighbors"], p=self.parameters.get("p", 2), workers=workers)


class PyKdTreeNeighbors(Adapter):
    def fit(self, X: Any, _y: Any = None) -> Self:
        self.tree = importlib.import_module("pykdtree.kdtree").KDTree(np.ascontiguousarray(X))
        return self

    def kneighbors(self, X: Any) -> Any:
        return self.tree.query(np.ascontiguousarray(X), self.parameters["n_neighbors"])


class FaissKMeans(Adapter):
    """From random rows, which is its default and its fastest, and on all rows in place of a sample."""

    def fit(self, X: Any, _y: Any = None) -> Self:
        options = {
            "niter": self.parameters["max_iter"],
            "max_points_per_centroid": len(X),
            "min_points_per_centroid": 1,
        }
        self.model = importlib.import_module("faiss").Kmeans(X.shape[1], self.parameters["n_clusters"], **options)
        self.model.train(np.ascontiguousarray(X, np.float32))
        self.cluster_centers_, self.labels_ = self.model.centroids, self.predict(X)
        return self

    def predict(self, X: Any) -> Any:
        return self.model.assign(np.ascontiguousarray(X, np.float32))[1]


class SuperKMeans(Adapter):
    """Likewise."""

    def fit(self, X: Any, _y: Any = None) -> Self:
        options = {"iters": self.parameters["max_iter"], "sampling_fraction": 1.0, "max_points_per_cluster": len(X)}
        self.model = importlib.import_module("superkmeans").SuperKMeans(
            self.parameters["n_clusters"], X.shape[1], hierarchical=False, early_termination=False, **options
        )
        X = np.ascontiguousarray(X, np.float32)
        self.cluster_centers_ = self.model.train(X)
        self.labels_ = self.model.assign_training_points(X, self.cluster_centers_)
        return self

    def predict(self, X: Any) -> Any:
        return self.model.assign(np.ascontiguousarray(X, np.float32), self.cluster_centers_)


class SkglmLogistic(Adapter):
    """With an L1 penalty, which it weighs against the mean loss."""

    def fit(self, X: Any, y: Any) -> Self:
        alpha = 1 / (self.parameters["C"] * len(y))
        model = importlib.import_module("skglm").SparseLogisticRegression(alpha).fit(X, y)
        self.coef_, self.intercept_, self.predict = model.coef_, model.intercept_, model.predict
        return self


class OpenTSNE(Adapter):
    def fit(self, X: Any, _y: Any = None) -> Self:
        self.embedding_ = np.array(importlib.import_module("openTSNE").TSNE(n_jobs=-1, random_state=0).fit(X))
        return self


class FastCluster(Adapter):
    """Only the tree, without cutting it."""

    function = "linkage"

    def fit(self, X: Any, _y: Any = None) -> Self:
        link = getattr(importlib.import_module("fastcluster"), self.function)
        self.distances_ = link(X, self.parameters["linkage"])[:, 2]
        return self


class FastClusterOnRows(FastCluster):
    function = "linkage_vector"


ADAPTERS = {
    ("opentsne", "manifold"): OpenTSNE,
    ("fastcluster", "cluster"): FastCluster,
    ("fastcluster-rows", "cluster"): FastClusterOnRows,
    ("skglm", "LogisticRegression"): SkglmLogistic,
    ("faiss", "neighbors"): FaissNeighbors,
    ("scipy", "neighbors"): SciPyNeighbors,
    ("pykdtree", "neighbors"): PyKdTreeNeighbors,
    ("faiss", "cluster"): FaissKMeans,
    ("superkmeans", "cluster"): SuperKMeans,
}
