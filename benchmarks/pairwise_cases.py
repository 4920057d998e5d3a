"""The cases of the methods whose plain form takes every pair of rows: support vectors, t-SNE and linkage."""

import dataclasses
import functools
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks import datasets
from benchmarks.kinds import Case, Data, LinearCase
from fastml._engines.embedding.affinities import conditional, joint
from fastml.metrics import pairwise_distances
from fastml.neighbors import NearestNeighbors

_SAMPLED_ROWS = 2000


@dataclasses.dataclass(frozen=True)
class PairwiseCase(Case):
    """Its ratio is for the fit, beside the fastest peer."""

    def data(self, library: str = "fastml") -> Data:
        return super().data()

    def warm_up(self, data: Data, library: str = "fastml") -> None:
        some = slice(3000 if library == "fastml" else 200)
        model = self.model(data, library).fit(data.X[some], data.y[some])
        if self.predicts:
            self.predict(model, data.X_test[:100])
            self.predict(model, data.X_test[:1])


@dataclasses.dataclass(frozen=True)
class MachineCase(PairwiseCase):
    """A kernel machine."""

    def quality(self, model: Any, data: Data) -> float:
        """The dual objective, which is better if higher. With over two classes, the held-out accuracy."""
        if len(np.ravel(model.intercept_)) > 1:
            return model.score(data.X_test, data.y_test)
        betas = np.ravel(model.dual_coef_.toarray() if scipy.sparse.issparse(model.dual_coef_) else model.dual_coef_)
        scores = getattr(model, "decision_function", model.predict)(data.X[model.support_]) - model.intercept_
        sizes, betas = np.abs(betas).sum(dtype=np.float64), betas.astype(np.float64)
        gain = betas @ data.y[model.support_] - model.epsilon * sizes if self.estimator.endswith("R") else sizes
        return float(gain - betas @ scores / 2)


@dataclasses.dataclass(frozen=True)
class EmbeddingCase(PairwiseCase):
    """t-SNE. Not all peers can place new rows."""

    predicts = False

    def quality(self, model: Any, data: Data) -> float:
        """The divergence from the usual 91 neighbours' affinities, with the similarities' sum taken from a sample."""
        distances, neighbours = NearestNeighbors().fit(data.X).kneighbors(n_neighbors=91)
        places = np.asarray(model.embedding_, np.float64)
        graph = joint(conditional(distances, 30, 1), neighbours).tocoo()
        parts = np.array_split(places[:: max(len(places) // _SAMPLED_ROWS, 1)], 20)
        sums = np.concatenate(
            [(1 / (1 + pairwise_distances(each, places, "sqeuclidean"))).sum(axis=1) - 1 for each in parts]
        )
        spreads = 1 + np.square(places[graph.row] - places[graph.col]).sum(axis=1)
        shares = graph.data.astype(np.float64)
        return float(shares @ np.log(np.maximum(shares, 1e-300) * spreads * sums.mean()) / len(places))

    def agreement(self, model: Any, data: Data) -> float:
        """The share of a row's ten nearest neighbours that stay so."""
        searches = (NearestNeighbors(n_neighbors=10).fit(each) for each in (data.X, np.asarray(model.embedding_)))
        before, after = (search.kneighbors_graph() for search in searches)
        return float(before.multiply(after).sum() / before.sum())


@dataclasses.dataclass(frozen=True)
class LinkageCase(PairwiseCase):
    """Hierarchical clustering."""

    predicts = False

    def quality(self, model: Any, data: Data) -> float:
        """The sum of the merges' heights."""
        return float(model.distances_.sum())


def machine(table: Any, n_rows: int, n_columns: int, n_classes: int, **parameters: Any) -> Case:
    """scikit-learn is far behind on large tables, but intelex would only call it for some kernels."""
    peers = ("intelex", "scikit-learn") if n_rows <= 10_000 else ("intelex",)
    name = "svm.SVC" if n_classes else "svm.SVR"
    return MachineCase(name, table, n_rows, n_columns, n_classes, parameters, peers, min(n_rows, 10_000))


def linear_machine(table: Any, n_rows: int, n_columns: int, n_classes: int, **parameters: Any) -> Case:
    return LinearCase("svm.LinearSVC", table, n_rows, n_columns, n_classes, parameters, ("scikit-learn",))


def embedding(table: Any, n_rows: int, n_columns: int) -> Case:
    peers = "intelex", "opentsne", *["scikit-learn"] * (n_rows <= 5000)
    return EmbeddingCase("manifold.TSNE", table, n_rows, n_columns, 0, {}, peers, 1)


def linkage(table: Any, n_rows: int, n_columns: int, name: str) -> Case:
    """fastcluster has one method that takes a matrix, and for two linkages another that takes the rows."""
    peers = ["fastcluster"] * (n_rows <= 20_000) + ["fastcluster-rows"] * (name in ("ward", "single"))
    parameters = {"linkage": name, "compute_distances": True}
    return LinkageCase("cluster.AgglomerativeClustering", table, n_rows, n_columns, 0, parameters, tuple(peers), 1)


_SCALED = functools.partial(datasets.standardised, datasets.mixed)
_SINGLE = functools.partial(datasets.as_float32, datasets.correlated)
PAIRWISE_CASES = {
    "svc-small": machine(datasets.gaussian, 1_000, 20, 2),
    "svc-4d-50k": machine(datasets.gaussian, 50_000, 4, 2),
    "svc-30d-30k": machine(_SCALED, 30_000, 30, 2),
    "svc-10d-10k-c100": machine(datasets.gaussian, 10_000, 10, 2, C=100),
    "svc-single-100d-20k": machine(_SINGLE, 20_000, 100, 2),
    "svc-784d-20k": machine(datasets.images, 20_000, 784, 2),
    "svc-784d-10k-10-classes": machine(datasets.images, 10_000, 784, 10),
    "svc-poly-30d-10k": machine(_SCALED, 10_000, 30, 2, kernel="poly"),
    "svc-linear-30d-10k": machine(_SCALED, 10_000, 30, 2, kernel="linear"),
    "svc-sparse-10k": machine(datasets.topics, 10_000, 20_000, 2),
    "svr-small": machine(datasets.gaussian, 1_000, 20, 0),
    "svr-8d-50k": machine(datasets.gaussian, 50_000, 8, 0),
    "svr-30d-10k-c10": machine(_SCALED, 10_000, 30, 0, C=10),
    "svr-300d-10k": machine(datasets.correlated, 10_000, 300, 0),
    "linearsvc-small": linear_machine(datasets.correlated, 1_000, 20, 2),
    "linearsvc-tall": linear_machine(datasets.correlated, 300_000, 60, 2),
    "linearsvc-mixed-5-classes": linear_machine(datasets.mixed, 100_000, 30, 5),
    "linearsvc-wide": linear_machine(datasets.correlated, 500, 10_000, 2),
    "linearsvc-sparse": linear_machine(datasets.topics, 50_000, 20_000, 2),
    "linearsvc-sparse-10-classes": linear_machine(datasets.topics, 50_000, 20_000, 10),
    "linearsvc-hinge": linear_machine(datasets.correlated, 50_000, 60, 2, loss="hinge"),
    "linearsvc-l1": linear_machine(datasets.correlated, 50_000, 200, 2, penalty="l1", C=0.01),
    "tsne-small": embedding(datasets.clumps, 1_000, 20),
    "tsne-50d-5k": embedding(datasets.clumps, 5_000, 50),
    "tsne-784d-5k": embedding(datasets.images, 5_000, 784),
    "tsne-50d-70k": embedding(datasets.clumps, 70_000, 50),
    **{
        f"{name}-{shape}": linkage(*table, name)
        for name in ("ward", "single")
        for shape, table in {
            "small": (datasets.gaussian, 1_000, 10),
            "2d-30k": (datasets.clumps, 30_000, 2),
            "20d-20k": (datasets.gaussian, 20_000, 20),
            "100d-10k": (datasets.clumps, 10_000, 100),
            "784d-5k": (datasets.images, 5_000, 784),
            "10d-200k": (datasets.clumps, 200_000, 10),
        }.items()
    },
    "complete-10d-10k": linkage(datasets.clumps, 10_000, 10, "complete"),
    "average-100d-10k": linkage(datasets.clumps, 10_000, 100, "average"),
}
