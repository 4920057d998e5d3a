"""Newton boosting by trying every cut of every leaf, and the losses by their formulas."""

import numpy as np
from scipy.special import expit, softmax


def derivatives(loss, y, raw):
    """Take and return a column per score."""
    if loss == "multinomial":
        p = softmax(raw, axis=1)
        return p - (y[:, None] == np.arange(raw.shape[1])), p * (1 - p)
    y = y[:, None]
    return {
        "squared_error": lambda: (raw - y, np.ones_like(raw)),
        "poisson": lambda: (np.exp(raw) - y, np.exp(raw)),
        "gamma": lambda: (1 - y * np.exp(-raw), y * np.exp(-raw)),
        "binomial": lambda: (expit(raw) - y, expit(raw) * expit(-raw)),
    }[loss]()


def best_cut(X, rows, gradients, hessians, min_leaf, l2):
    """Return the highest gain, and the rows that it sends left and right."""

    def merit(some):
        return gradients[some].sum() ** 2 / (hessians[some].sum() + l2)

    best = 1e-9, None
    for column in X[rows].T:
        for value in np.unique(column[~np.isnan(column)]):
            for goes_left in (column <= value, ~(column > value)):
                sides = rows[goes_left], rows[~goes_left]
                if min(map(len, sides)) >= min_leaf and sum(map(merit, sides)) - merit(rows) > best[0]:
                    best = sum(map(merit, sides)) - merit(rows), sides
    return best


def boost(X, y, weights, raw, loss, *, n_rounds, rate, n_leaves, min_leaf, l2, max_step):
    """Return the training rows' scores, starting from `raw`."""
    raw = raw.copy()
    for _ in range(n_rounds):
        for column, (g, h) in enumerate(zip(*(each.T * weights for each in derivatives(loss, y, raw)), strict=True)):
            leaves = [np.arange(len(X))]
            while len(leaves) < n_leaves:
                cuts = [best_cut(X, rows, g, h, min_leaf, l2) for rows in leaves]
                chosen = int(np.argmax([gain for gain, _ in cuts]))
                if cuts[chosen][1] is None:
                    break
                leaves[chosen : chosen + 1] = cuts[chosen][1]
            for rows in leaves:
                raw[rows, column] -= rate * np.clip(g[rows].sum() / (h[rows].sum() + l2), -max_step, max_step)
    return raw
