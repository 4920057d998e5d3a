"""Brute-force checks for support vector machines, t-SNE and linkage."""

import numpy as np
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.special import softmax, xlogy


def kernel_values(left, right, kernel, gamma, degree=3, coef0=0.0):
    if kernel == "rbf":
        return np.exp(-gamma * cdist(left, right, "sqeuclidean"))
    products = left @ right.T
    if kernel == "linear":
        return products
    return (gamma * products + coef0) ** degree if kernel == "poly" else np.tanh(gamma * products + coef0)


def violation(betas, residuals, lows, highs, epsilon=0.0):
    """Return by how much the conditions of optimality fail, for residuals from which the intercept is taken too."""
    assert ((lows <= betas) & (betas <= highs)).all()
    assert abs(betas.sum()) < 1e-9 * (1 + np.abs(betas).sum())
    gains = (residuals - np.where(betas >= 0, epsilon, -epsilon))[betas < highs]
    losses = (residuals + np.where(betas <= 0, epsilon, -epsilon))[betas > lows]
    return max(gains.max(initial=0), -losses.min(initial=0))


def conditional_affinities(distances, perplexity):
    def shares(row, log_rate):
        return softmax(-np.exp(log_rate) * np.square(row / row.max()))

    def excess(log_rate, row):
        return -xlogy(shares(row, log_rate), shares(row, log_rate)).sum() - np.log(perplexity)

    return np.array([shares(row, brentq(excess, -20, 60, (row,))) for row in distances])


def forces(affinities, moving, fixed, freedom):
    """Return the pulls, the pushes and the sums of similarities."""
    gaps = moving[:, None].astype(float) - fixed
    nearness = 1 / (1 + np.square(gaps).sum(axis=2) / freedom)
    similarities = nearness ** ((freedom + 1) / 2) * (1 - np.eye(len(fixed)) if moving is fixed else 1)
    pulls, pushes = (np.einsum("ij,ijk->ik", each * nearness, gaps) for each in (affinities, similarities))
    return pulls, pushes, similarities.sum(axis=1)


def divergence(X, embedding, perplexity, n_neighbours):
    distances, n_rows, freedom = cdist(X, X), len(X), max(embedding.shape[1] - 1, 1)
    nearest, shares = distances.argsort(axis=1)[:, 1 : n_neighbours + 1], np.zeros((n_rows, n_rows))
    np.put_along_axis(shares, nearest, conditional_affinities(np.take_along_axis(distances, nearest, 1), perplexity), 1)
    joint = (shares + shares.T) / (2 * n_rows)
    similarities = (1 + cdist(embedding, embedding, "sqeuclidean") / freedom) ** (-(freedom + 1) / 2)
    return xlogy(joint, joint / similarities * (similarities.sum() - n_rows)).sum()


def assert_greedy(X, matrix, linkage, metric="euclidean"):
    """Check that each merge joins two of the nearest clusters, at their distance. Any order of ties passes."""
    distances, clusters = cdist(X, X, metric), {row: [row] for row in range(len(X))}

    def between(one, other):
        if linkage != "ward":
            return {"single": np.min, "complete": np.max, "average": np.mean}[linkage](distances[np.ix_(one, other)])
        factor = 2 * len(one) * len(other) / (len(one) + len(other))
        return np.sqrt(factor) * np.linalg.norm(X[one].mean(axis=0) - X[other].mean(axis=0))

    for node, (first, second, height, size) in enumerate(matrix, len(X)):
        least = min(between(clusters[one], clusters[other]) for one in clusters for other in clusters if one < other)
        clusters[node] = (one := clusters.pop(first)) + (other := clusters.pop(second))
        np.testing.assert_allclose([between(one, other), least, len(clusters[node])], [height, height, size], atol=1e-9)
