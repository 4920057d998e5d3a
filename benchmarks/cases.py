"""The one table of work and peers."""

import functools
from typing import Any

from benchmarks import datasets
from benchmarks.kinds import AnomalyCase, Case, ClusterCase, FillingCase, SearchCase
from benchmarks.linear_cases import LINEAR_CASES
from benchmarks.pairwise_cases import PAIRWISE_CASES
from benchmarks.peers import BOOSTERS

FOREST_CLASSIFIER, FOREST_REGRESSOR = "ensemble.RandomForestClassifier", "ensemble.RandomForestRegressor"
EXTRA_CLASSIFIER, EXTRA_REGRESSOR = "ensemble.ExtraTreesClassifier", "ensemble.ExtraTreesRegressor"
TREE_CLASSIFIER, TREE_REGRESSOR = "tree.DecisionTreeClassifier", "tree.DecisionTreeRegressor"
ISOLATION, IMPUTER = "ensemble.IsolationForest", "impute.ProximityImputer"
SKLEARN = ("scikit-learn",)  # intelex has no single trees, and hands these inputs and options to it.
FIFTY, TWENTY = {"n_estimators": 50}, {"n_estimators": 20}
HIST_CLASSIFIER, HIST_REGRESSOR = "ensemble.HistGradientBoostingClassifier", "ensemble.HistGradientBoostingRegressor"


def boosted(table: Any, n_rows: int, n_columns: int, n_classes: int = 0, n_leaves: int = 31) -> Case:
    """Exactly 100 rounds of histogram boosting."""
    peers = BOOSTERS if table is datasets.words else ("scikit-learn", *BOOSTERS)
    parameters = {"early_stopping": False, "max_leaf_nodes": n_leaves}
    return Case(
        HIST_CLASSIFIER if n_classes else HIST_REGRESSOR, table, n_rows, n_columns, n_classes, parameters, peers
    )


def beside_sklearn(name: str, table: Any, n_rows: int, n_columns: int, n_classes: int = 0) -> Case:
    return Case(
        f"ensemble.{name}{'Classifier' if n_classes else 'Regressor'}", table, n_rows, n_columns, n_classes, {}, SKLEARN
    )


def single(table: Any) -> Any:
    return functools.partial(datasets.as_float32, table)


def search(table: Any, n_rows: int, n_columns: int, n_queries: int, k: int, **metric: Any) -> Case:
    """Peers sit out where they lack the metric, or are far behind: trees in many columns, and scans in few."""
    trees = ("scipy", *(() if metric else ("pykdtree",))) if n_columns <= 16 else ()
    scans = ("faiss",) if n_columns >= 8 or n_rows <= 2000 else ()
    peers = SKLEARN if table is datasets.words else ("scikit-learn", "intelex", *scans, *trees)
    return SearchCase(
        "neighbors.NearestNeighbors", table, n_rows, n_columns, 0, {"n_neighbors": k, **metric}, peers, n_queries
    )


def clustering(table: Any, n_rows: int, n_columns: int, k: int) -> Case:
    """Seeding and 30 iterations, which none of these converges in."""
    peers = ("scikit-learn", "intelex", "faiss", *(("superkmeans",) if n_columns >= 128 else ()))
    parameters = {"n_clusters": k, "max_iter": 30, "tol": 0, "n_init": 1}
    return ClusterCase(
        "cluster.KMeans", table, n_rows, n_columns, 0, parameters, SKLEARN if table is datasets.words else peers
    )


def network(table: Any, n_rows: int, n_columns: int, n_classes: int, **parameters: Any) -> Case:
    """Ten epochs, of the same steps from the same start."""
    name = f"neural_network.MLP{'Classifier' if n_classes else 'Regressor'}"
    return Case(name, table, n_rows, n_columns, n_classes, {"max_iter": 10, **parameters}, SKLEARN)


_PIXELS = functools.partial(datasets.standardised, datasets.images)
CASES = {
    "forest-binary-1k": Case(FOREST_CLASSIFIER, datasets.mixed, 1_000, 20, 2),
    "forest-regression-1k": Case(FOREST_REGRESSOR, datasets.mixed, 1_000, 20),
    "forest-images-1k": Case(FOREST_CLASSIFIER, datasets.images, 1_000, 784, 10),
    "extra-binary-1k": Case(EXTRA_CLASSIFIER, datasets.gaussian, 1_000, 20, 2),
    "forest-7-classes-10k": Case(FOREST_CLASSIFIER, datasets.mixed, 10_000, 50, 7),
    "forest-wide-10k": Case(FOREST_CLASSIFIER, datasets.gaussian, 10_000, 784, 10),
    "forest-binary-100k": Case(FOREST_CLASSIFIER, datasets.mixed, 100_000, 30, 2),
    "forest-regression-100k": Case(FOREST_REGRESSOR, datasets.mixed, 100_000, 20, 0, FIFTY),
    "forest-smooth-200k": Case(FOREST_REGRESSOR, datasets.gaussian, 200_000, 10, 0, FIFTY),
    "forest-images-100k": Case(FOREST_CLASSIFIER, datasets.images, 100_000, 784, 10, FIFTY),
    "forest-frame-100k": Case(FOREST_CLASSIFIER, datasets.frame, 100_000, 20, 2),
    "forest-depth-8-200k": Case(FOREST_CLASSIFIER, datasets.gaussian, 200_000, 30, 2, {"max_depth": 8}),
    "forest-leaf-5-100k": Case(FOREST_REGRESSOR, datasets.mixed, 100_000, 20, 0, FIFTY | {"min_samples_leaf": 5}),
    "forest-binary-1m": Case(FOREST_CLASSIFIER, datasets.mixed, 1_000_000, 30, 2, TWENTY),
    "extra-binary-100k": Case(EXTRA_CLASSIFIER, datasets.mixed, 100_000, 30, 2),
    "extra-regression-100k": Case(EXTRA_REGRESSOR, datasets.gaussian, 100_000, 20, 0, FIFTY),
    "forest-gaps-100k": Case(FOREST_CLASSIFIER, datasets.gaps, 100_000, 30, 2, FIFTY, SKLEARN),
    "forest-entropy-100k": Case(
        FOREST_CLASSIFIER, datasets.mixed, 100_000, 30, 5, TWENTY | {"criterion": "entropy"}, SKLEARN
    ),
    "forest-absolute-10k": Case(
        FOREST_REGRESSOR, datasets.mixed, 10_000, 10, 0, TWENTY | {"criterion": "absolute_error"}, SKLEARN
    ),
    "forest-sparse-20k": Case(FOREST_CLASSIFIER, datasets.words, 20_000, 20_000, 2, TWENTY, SKLEARN),
    "tree-binary-1k": Case(TREE_CLASSIFIER, datasets.mixed, 1_000, 20, 2, peers=SKLEARN),
    "tree-binary-100k": Case(TREE_CLASSIFIER, datasets.mixed, 100_000, 30, 2, peers=SKLEARN),
    "tree-regression-200k": Case(TREE_REGRESSOR, datasets.gaussian, 200_000, 20, peers=SKLEARN),
    "tree-images-20k": Case(TREE_CLASSIFIER, datasets.images, 20_000, 784, 10, peers=SKLEARN),
    **{
        f"{name}-{size}": Case(f"tree.{name.upper()}Classifier", *work, peers=SKLEARN)
        for name in ("id3", "c45")
        for size, work in {
            "frame-1k": (datasets.frame, 1_000, 20, 2),
            "gaps-200k": (datasets.gaps, 200_000, 20, 5),
            "smooth-200k": (datasets.gaussian, 200_000, 10, 2),
            "frame-1m": (datasets.frame, 1_000_000, 20, 2),
            "answers-1m": (datasets.answers, 1_000_000, 10),
            "skipped-1m": (functools.partial(datasets.answers, missing=0.1), 1_000_000, 10),
        }.items()
    },
    "isolation-1k": AnomalyCase(ISOLATION, datasets.mixed, 1_000, 20, peers=SKLEARN),
    "isolation-narrow-100k": AnomalyCase(ISOLATION, datasets.gaussian, 100_000, 3, peers=SKLEARN),
    "isolation-wide-50k": AnomalyCase(ISOLATION, datasets.images, 50_000, 784, peers=SKLEARN),
    "isolation-1m": AnomalyCase(ISOLATION, datasets.mixed, 1_000_000, 30, peers=SKLEARN),
    "isolation-deep-100k": AnomalyCase(ISOLATION, datasets.mixed, 100_000, 20, 0, {"max_samples": 0.2}, SKLEARN),
    "impute-1k": FillingCase(IMPUTER, datasets.factors, 1_000, 10, peers=SKLEARN),
    "impute-20k": FillingCase(IMPUTER, datasets.factors, 20_000, 10, peers=SKLEARN, n_test_rows=5_000),
    "impute-200k": FillingCase(IMPUTER, datasets.factors, 200_000, 10, peers=()),
    "hist-binary-1k": boosted(datasets.mixed, 1_000, 20, 2),
    "hist-regression-3k": boosted(datasets.gaussian, 3_000, 10),
    "hist-7-classes-10k": boosted(datasets.mixed, 10_000, 50, 7),
    "hist-binary-20k": boosted(datasets.gaussian, 20_000, 20, 2),
    "hist-sparse-20k": boosted(datasets.words, 20_000, 20_000, 2),
    "hist-binary-100k": boosted(datasets.mixed, 100_000, 30, 2),
    "hist-gaps-100k": boosted(datasets.gaps, 100_000, 30, 2),
    "hist-frame-100k": boosted(datasets.frame, 100_000, 20, 2),
    "hist-255-leaves-100k": boosted(datasets.gaussian, 100_000, 20, 0, 255),
    "hist-5-classes-100k": boosted(datasets.mixed, 100_000, 30, 5),
    "hist-wide-100k": boosted(datasets.mixed, 100_000, 300),
    "hist-images-100k": boosted(datasets.images, 100_000, 784, 2),
    "hist-binary-1m": boosted(datasets.mixed, 1_000_000, 28, 2),
    "hist-regression-1m": boosted(datasets.gaussian, 1_000_000, 10),
    "hist-255-leaves-1m": boosted(datasets.gaussian, 1_000_000, 28, 2, 255),
    "classic-binary-2k": beside_sklearn("GradientBoosting", datasets.mixed, 2_000, 20, 2),
    "classic-binary-50k": beside_sklearn("GradientBoosting", datasets.mixed, 50_000, 20, 2),
    "classic-regression-30k": beside_sklearn("GradientBoosting", datasets.gaussian, 30_000, 10),
    "ada-binary-2k": beside_sklearn("AdaBoost", datasets.mixed, 2_000, 20, 2),
    "ada-binary-100k": beside_sklearn("AdaBoost", datasets.mixed, 100_000, 20, 2),
    "ada-regression-50k": beside_sklearn("AdaBoost", datasets.gaussian, 50_000, 10),
    "bagging-binary-2k": beside_sklearn("Bagging", datasets.mixed, 2_000, 20, 2),
    "bagging-binary-100k": beside_sklearn("Bagging", datasets.mixed, 100_000, 20, 2),
    "bagging-regression-100k": beside_sklearn("Bagging", datasets.gaussian, 100_000, 10),
    "knn-2d-1m-k1": search(single(datasets.gaussian), 1_000_000, 2, 1_000_000, 1),
    "knn-2d-200k-k100": search(datasets.clumps, 200_000, 2, 50_000, 100),
    "knn-3d-1m-k10": search(datasets.gaussian, 1_000_000, 3, 200_000, 10),
    "knn-5d-200k-k5": search(single(datasets.clumps), 200_000, 5, 100_000, 5),
    "knn-8d-100k-k10": search(datasets.gaussian, 100_000, 8, 20_000, 10),
    "knn-16d-100k-k5": search(single(datasets.gaussian), 100_000, 16, 5_000, 5),
    "knn-30d-100k-k5": search(datasets.mixed, 100_000, 30, 5_000, 5),
    "knn-32d-100k-k100": search(single(datasets.gaussian), 100_000, 32, 5_000, 100),
    "knn-64d-500k-k10": search(single(datasets.clumps), 500_000, 64, 2_000, 10),
    "knn-128d-100k-k1": search(datasets.gaussian, 100_000, 128, 3_000, 1),
    "knn-128d-100k-k100": search(single(datasets.clumps), 100_000, 128, 3_000, 100),
    "knn-784d-60k-k5": search(datasets.images, 60_000, 784, 2_000, 5),
    "knn-784d-20k-k10": search(single(datasets.gaussian), 20_000, 784, 2_000, 10),
    "near-small-1k": search(datasets.gaussian, 1_000, 20, 1_000, 5),
    "near-cosine-256d": search(single(datasets.clumps), 50_000, 256, 2_000, 10, metric="cosine"),
    "near-manhattan-3d": search(datasets.gaussian, 200_000, 3, 100_000, 5, p=1),
    "near-manhattan-64d": search(single(datasets.gaussian), 50_000, 64, 1_000, 5, p=1),
    "near-chebyshev-32d": search(single(datasets.gaussian), 50_000, 32, 1_000, 5, p=float("inf")),
    "near-minkowski-32d": search(datasets.gaussian, 20_000, 32, 300, 5, p=2.5),
    "near-sparse-cosine": search(datasets.words, 50_000, 20_000, 1_000, 10, metric="cosine"),
    "near-sparse-manhattan": search(datasets.words, 20_000, 20_000, 300, 10, p=1),
    "near-outliers-32d": search(single(datasets.outliers), 100_000, 32, 3_000, 10),
    "near-tails-32d": search(single(datasets.tails), 100_000, 32, 3_000, 10),
    "near-groups-32d": search(datasets.far_groups, 100_000, 32, 3_000, 10),
    "near-sorted-32d": search(datasets.drifting, 100_000, 32, 3_000, 10),
    "kmeans-2d-1m-k8": clustering(datasets.gaussian, 1_000_000, 2, 8),
    "kmeans-2d-200k-k1000": clustering(single(datasets.clumps), 200_000, 2, 1000),
    "kmeans-3d-500k-k64": clustering(single(datasets.gaussian), 500_000, 3, 64),
    "kmeans-10d-300k-k16": clustering(datasets.gaussian, 300_000, 10, 16),
    "kmeans-30d-200k-k50": clustering(datasets.mixed, 200_000, 30, 50),
    "kmeans-32d-200k-k256": clustering(single(datasets.gaussian), 200_000, 32, 256),
    "kmeans-128d-100k-k8": clustering(single(datasets.gaussian), 100_000, 128, 8),
    "kmeans-128d-100k-k1000": clustering(single(datasets.clumps), 100_000, 128, 1000),
    "kmeans-784d-60k-k10": clustering(datasets.images, 60_000, 784, 10),
    "kmeans-784d-30k-k200": clustering(datasets.images, 30_000, 784, 200),
    "means-small-2k": clustering(datasets.gaussian, 2_000, 20, 8),
    "means-sparse-20k": clustering(datasets.words, 20_000, 20_000, 50),
    "means-outliers-32d": clustering(single(datasets.outliers), 100_000, 32, 100),
    "means-groups-32d": clustering(datasets.far_groups, 100_000, 32, 100),
    "means-sorted-32d": clustering(datasets.drifting, 100_000, 32, 100),
    "means-batches-200k": ClusterCase(
        "cluster.MiniBatchKMeans", datasets.clumps, 200_000, 32, 0, {"n_clusters": 100}, SKLEARN
    ),
    "mlp-small": network(datasets.correlated, 1_000, 20, 2),
    "mlp-20d-100k": network(datasets.correlated, 100_000, 20, 2),
    "mlp-single-50d-100k": network(single(datasets.correlated), 100_000, 50, 0, hidden_layer_sizes=(64, 32)),
    "mlp-784d-20k": network(_PIXELS, 20_000, 784, 10),
    "mlp-single-784d-20k": network(single(_PIXELS), 20_000, 784, 10),
    "mlp-deep-10k": network(datasets.correlated, 10_000, 100, 5, hidden_layer_sizes=(512, 512, 256)),
    "mlp-tanh-batch-32": network(datasets.correlated, 30_000, 40, 0, activation="tanh", batch_size=32, solver="sgd"),
    "mlp-sparse-10k": network(datasets.topics, 10_000, 20_000, 2),
    "mlp-lbfgs-20k": network(datasets.correlated, 20_000, 30, 3, solver="lbfgs"),
    **LINEAR_CASES,
    **PAIRWISE_CASES,
}
QUICK_CASES = [name for name, case in CASES.items() if case.n_rows <= 10_000]
