"""`python -m fastml demo`: the core estimators beside scikit-learn's, on a generated table."""

import time
from typing import Any

import numpy as np
import sklearn.cluster
import sklearn.ensemble
import sklearn.linear_model
import sklearn.neighbors
import sklearn.tree
from numpy.typing import NDArray
from sklearn.base import clone, is_classifier, is_clusterer

import fastml.cluster
import fastml.ensemble
import fastml.linear_model
import fastml.neighbors
import fastml.tree
from fastml._core.threads import thread_count

_N_COLUMNS = 20
_WARM_UP_ROWS = 40_000  # Smaller tables leave some kernels unused.
_FOREST = {"n_estimators": 20, "n_jobs": -1}
_CONTESTS: list[tuple[Any, Any, str, dict[str, Any]]] = [
    (fastml.tree, sklearn.tree, "DecisionTreeClassifier", {}),
    (fastml.tree, sklearn.tree, "DecisionTreeRegressor", {}),
    (fastml.ensemble, sklearn.ensemble, "RandomForestClassifier", _FOREST),
    (fastml.ensemble, sklearn.ensemble, "RandomForestRegressor", _FOREST),
    (fastml.ensemble, sklearn.ensemble, "ExtraTreesClassifier", _FOREST),
    (fastml.ensemble, sklearn.ensemble, "ExtraTreesRegressor", _FOREST),
    (fastml.ensemble, sklearn.ensemble, "HistGradientBoostingClassifier", {}),
    (fastml.ensemble, sklearn.ensemble, "HistGradientBoostingRegressor", {}),
    (fastml.ensemble, sklearn.ensemble, "GradientBoostingClassifier", {"n_estimators": 20}),
    (fastml.ensemble, sklearn.ensemble, "AdaBoostClassifier", {"n_estimators": 20}),
    (fastml.neighbors, sklearn.neighbors, "KNeighborsClassifier", {"n_jobs": -1}),
    (fastml.cluster, sklearn.cluster, "KMeans", {"n_clusters": 10}),
    (fastml.linear_model, sklearn.linear_model, "Ridge", {}),
    (fastml.linear_model, sklearn.linear_model, "LogisticRegression", {"max_iter": 2000}),
]


def make_table(n_rows: int, n_columns: int) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return columns of five kinds in turn, at least ten, and a noisy function of the first ten."""
    random = np.random.default_rng(0)
    X = np.empty((n_rows, n_columns), np.float32)
    for first in range(0, n_columns, 5):
        kinds = (
            random.normal(size=n_rows),  # A measurement,
            random.lognormal(3, 1, n_rows).round(2),  # a price,
            (random.random(n_rows) ** 2 * 30).astype(int),  # a code,
            random.poisson(3, n_rows),  # a count
            random.random(n_rows) < 0.2,  # and a flag.
        )
        X[:, first : first + 5] = np.column_stack(kinds)[:, : n_columns - first]
    signal = np.sin(2 * X[:, 0]) + 0.5 * np.log1p(X[:, 1]) + 0.7 * np.cos(7 * X[:, 2]) + 0.3 * X[:, 3] * X[:, 5]
    return X, signal + X[:, 4] * (1 - 2 * X[:, 9]) + random.normal(0, 0.5, n_rows)


def run_demo(n_rows: int) -> None:
    X, signal = make_table(n_rows + n_rows // 2, _N_COLUMNS)
    print(
        f"{n_rows:,} training rows of {_N_COLUMNS} columns, 20 trees (Hist: up to 100), "
        f"{thread_count(None)} threads. Times are fastml / scikit-learn, in seconds.\n"
    )
    print(f"{'':31}{'fit':>14}{'speed-up':>10}{'predict':>16}{'speed-up':>10}{'test score':>16}")
    for ours, theirs, name, parameters in _CONTESTS:
        seed = {} if ours is fastml.neighbors else {"random_state": 0}
        models = [getattr(module, name)(**seed, **parameters) for module in (ours, theirs)]
        y = signal > np.median(signal) if is_classifier(models[0]) else signal
        clone(models[0]).fit(X[:_WARM_UP_ROWS], y[:_WARM_UP_ROWS]).predict(X)  # Keeps compiling out of the times.
        fit, predict, score = np.transpose([_measure(model, X, y, n_rows) for model in models])
        print(
            f"{name:31}{fit[0]:6.2f} /{fit[1]:6.2f}{fit[1] / fit[0]:9.1f}x"
            f"{predict[0]:8.3f} /{predict[1]:6.3f}{predict[1] / predict[0]:9.1f}x{score[0]:8.3f} /{score[1]:6.3f}",
            flush=True,
        )


def _measure(model: Any, X: NDArray[Any], y: NDArray[Any], n_training: int) -> tuple[float, float, float]:
    started = time.perf_counter()
    model.fit(X[:n_training], y[:n_training])
    fitted = time.perf_counter()
    model.predict(X[n_training:])
    predicted = time.perf_counter()
    score = model.score(X[n_training:], y[n_training:])
    if is_clusterer(model):  # The share of the variance that the clusters explain.
        score = 1 + score / (X[n_training:].var(axis=0, dtype=np.float64).sum() * (len(X) - n_training))
    return fitted - started, predicted - fitted, score
