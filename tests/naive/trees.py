"""Decision trees by brute force."""

import itertools

import numpy as np


def cost(criterion, y, weights):
    """Return a node's impurity times its weight, averaged over y's columns."""
    return np.mean([_column_cost(criterion, column, weights) for column in y.reshape(len(y), -1).T])


def _column_cost(criterion, y, weights):
    total, mean = weights.sum(), np.average(y, weights=weights)
    if criterion == "squared_error":
        return weights @ (y - mean) ** 2
    if criterion == "absolute_error":
        return (np.abs(y[:, None] - y) @ weights).min()
    if criterion == "poisson":
        return (weights * y)[y > 0] @ np.log(y[y > 0] / mean) if mean > 0 else np.inf
    shares = np.array([weights[y == label].sum() for label in np.unique(y)]) / total
    return total * (1 - shares @ shares if criterion == "gini" else -shares @ np.log2(shares))


def numeric_splits(column):
    """Yield every way to split by a threshold, with missing values on either side."""
    for value in np.unique(column[~np.isnan(column)]):
        yield column <= value
        yield ~(column > value)


def categorical_splits(column):
    codes = np.nan_to_num(column, nan=-1)
    categories = np.unique(codes)
    for size in range(1, len(categories)):
        for chosen in itertools.combinations(categories, size):
            yield np.isin(codes, chosen)


def least_cost(criterion, X, y, weights, splits=numeric_splits, min_samples_leaf=1):
    """Return the children's cost under the best allowed split, or infinity."""
    costs = [
        cost(criterion, y[left], weights[left]) + cost(criterion, y[~left], weights[~left])
        for column in X.T
        for left in splits(column)
        if min(left.sum(), (~left).sum()) >= min_samples_leaf
    ]
    return min(costs, default=np.inf)


def leaves(tree, X):
    """Walk a scikit-learn style tree in float64."""
    left, right, features, thresholds = tree.children_left, tree.children_right, tree.feature, tree.threshold
    at = np.zeros(len(X), int)
    while (left[at] >= 0).any():
        values = X[np.arange(len(X)), np.maximum(features[at], 0)]
        goes_left = np.where(np.isnan(values), tree.missing_go_to_left[at], values <= thresholds[at])
        at = np.where(left[at] < 0, at, np.where(goes_left, left[at], right[at]))
    return at


def best_pruning(tree, alpha, node=0):
    """Return the least impurity plus alpha per leaf over all prunings of a subtree."""
    as_leaf = tree.impurity[node] * tree.weighted_n_node_samples[node] / tree.weighted_n_node_samples[0] + alpha
    if tree.children_left[node] < 0:
        return as_leaf
    children = tree.children_left[node], tree.children_right[node]
    return min(as_leaf, sum(best_pruning(tree, alpha, child) for child in children))
