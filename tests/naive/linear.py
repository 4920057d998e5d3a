"""Linear models by the textbook."""

from fractions import Fraction

import numpy as np
from scipy.special import log_softmax


def centred(X, y, weights=None, fit_intercept=True):
    """Return the weighted, centred X and y, and their means."""
    weights = np.ones(len(X)) if weights is None else weights
    means = [np.average(each, 0, weights) * fit_intercept for each in (X, y)]
    return (X - means[0]) * np.sqrt(weights)[:, None], ((y - means[1]).T * np.sqrt(weights)).T, *means


def ridge(X, y, alpha, weights=None, fit_intercept=True):
    """Of least norm."""
    A, b, x_mean, y_mean = centred(X, y, weights, fit_intercept)
    left, values, right = np.linalg.svd(A, full_matrices=False)
    kept = values > 1e-10 * max(values[0], 1e-3)
    coef = (left[:, kept].T @ b).T * (values[kept] / (values[kept] ** 2 + alpha)) @ right[kept]
    return coef, y_mean - coef @ x_mean


def exact_least_squares(X, y):
    """In fractions. The intercept comes last."""
    A = np.vectorize(Fraction, otypes=[object])(np.c_[X, np.ones(len(X)), y].astype(float))
    system = A[:, :-1].T @ A
    for i in range(len(system)):
        system[i] = system[i] / system[i, i]
        for j in set(range(len(system))) - {i}:
            system[j] = system[j] - system[j, i] * system[i]
    return system[:, -1].astype(float)


def violation(gradient, coef, l1, positive=False):
    """By how much each coefficient misses the conditions for a minimum, given the smooth part's gradient."""
    at_zero = np.maximum((-gradient if positive else abs(gradient)) - l1, 0)
    return np.where(coef == 0, at_zero, abs(gradient + l1 * np.sign(coef)))


def logistic_gradient(model, X, y, weights, l2):
    """Return that of the summed loss and the ridge, by the coefficients and by the intercepts."""
    scores = X @ model.coef_.T + model.intercept_
    logs = log_softmax(scores if len(model.coef_) > 1 else np.c_[0 * scores, scores], axis=1)
    slopes = ((np.exp(logs) - (y[:, None] == model.classes_)) * weights[:, None])[:, -len(model.coef_) :]
    return slopes.T @ X + l2 * model.coef_, slopes.sum(axis=0) * model.fit_intercept


def gradient_descent(X, y, slope, rate, alpha, batch_size, n_epochs):
    """Return every step's coefficients and intercept, at a fixed rate."""
    point, points = np.zeros(X.shape[1] + 1), []
    for start in list(range(0, len(X), batch_size)) * n_epochs:
        rows = np.c_[X, np.ones(len(X))][start : start + batch_size]
        gradient = slope(y[start : start + batch_size], rows @ point) @ rows / len(rows)
        point = point - rate * (gradient + alpha * np.append(point[:-1], 0))
        points.append(point)
    return np.array(points)
