"""Neighbours and K-means by float64 direct differences, and tables that are hard for anything else."""

import numpy as np

TABLES = [
    "normal",
    "timestamps",
    "far",
    "groups",
    "tails",
    "scales",
    "duplicates",
    "grid",
    "sorted",
    "outliers",
    "tiny",
]


def hard_table(name, n_rows, n_columns, seed, dtype="f8"):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, n_columns))
    if name == "timestamps":
        X[:, 0] = 1.7e9 + random.integers(n_rows, size=n_rows)
    elif name == "far":
        X += 3000
    elif name == "groups":
        X += 1e6 * random.integers(3, size=(n_rows, 1))
    elif name == "tails":
        X = random.standard_cauchy(X.shape)
    elif name == "scales":
        X *= 10 ** random.uniform(-6, 6, n_columns)
    elif name == "duplicates":
        X = X[random.integers(n_rows // 20 + 1, size=n_rows)]
    elif name == "grid":
        X = np.round(X * 0.7)
    elif name == "sorted":
        X = np.sort(X, axis=0)
    elif name == "outliers":
        X[random.random(n_rows) < 0.01] *= 1e9
    elif name == "tiny":
        X *= 1e-30
    return X.astype(dtype)


def distances(queries, X, metric="euclidean", p=2):
    queries, X = np.asarray(queries, float), np.asarray(X, float)
    if metric == "cosine":
        sizes = [np.linalg.norm(each, axis=1, keepdims=True) for each in (queries, X)]
        units = [each / np.where(size > 0, size, 1) for each, size in zip((queries, X), sizes, strict=True)]
        return np.where((sizes[0] > 0) & (sizes[1].T > 0), distances(*units, "sqeuclidean") / 2, 1)
    gaps = (np.abs(X - query) for query in queries)
    if metric == "chebyshev":
        return np.array([each.max(axis=1) for each in gaps])
    p = {"manhattan": 1, "minkowski": p}.get(metric, 2)
    totals = np.array([(each**p).sum(axis=1) for each in gaps])
    return totals if metric == "sqeuclidean" else totals ** (1 / p)


def lloyd(X, centres, weights, n_rounds):
    """Return the centres and labels, or None if a cluster falls empty."""
    X, centres = np.asarray(X, float), np.array(centres, float)
    for _ in range(n_rounds):
        labels = distances(centres, X, "sqeuclidean").argmin(axis=0)
        if not np.bincount(labels, weights, len(centres)).all():
            return None
        for label in range(len(centres)):
            centres[label] = np.average(X[labels == label].astype(np.longdouble), 0, weights[labels == label])
    return centres, distances(centres, X, "sqeuclidean").argmin(axis=0)


def greedy_seeds(X, n_seeds, weights, random):
    seeds = [random.choice(len(X), p=weights / weights.sum())]
    squares = distances(X[seeds], X, "sqeuclidean")[0]
    for _ in range(n_seeds - 1):
        sums = (squares * weights).cumsum()
        trials = sums.searchsorted(random.uniform(size=2 + int(np.log(n_seeds))) * sums[-1])
        outcomes = np.minimum(distances(X[trials], X, "sqeuclidean"), squares)
        best = ((squares - outcomes) * weights).sum(axis=1).argmax()
        squares = outcomes[best]
        seeds.append(trials[best])
    return np.array(seeds)
