"""ID3 and C4.5 as the books give them, on arrays in which NaN is missing. A node is a dict."""

import numpy as np
import scipy.optimize
import scipy.stats

TIE = 1e-9


def entropy(weights):
    shares = weights[weights > 0] / weights.sum()
    return -(shares * np.log2(shares)).sum()


def gini(weights):
    return 1 - np.square(weights / weights.sum()).sum()


def gain_of(branches, y, weights, impurity=entropy):
    """Times the weight of all the branches."""
    tables = [np.bincount(y[rows], weights[rows], y.max() + 1) for rows in branches]
    return sum(tables).sum() * impurity(sum(tables)) - sum(table.sum() * impurity(table) for table in tables)


def best_split(column, is_categorical, y, weights, least=0.0, impurity=entropy):
    """Return masks for the branches among rows that have a value, and their categories or the threshold."""
    values = np.unique(column[~np.isnan(column)])
    if is_categorical:
        branches = [column == value for value in values]
        return (branches, values) if sum(weights[rows].sum() >= least - TIE for rows in branches) >= 2 else None
    options = [([column <= cut, column > cut], cut) for cut in (values[1:] + values[:-1]) / 2]
    options = [each for each in options if min(weights[rows].sum() for rows in each[0]) >= least - TIE]
    gains = np.array([gain_of(branches, y, weights, impurity) for branches, _ in options])
    return options[np.argmax(gains >= gains.max() - TIE)] if options else None


def grow(X, y, weights, categorical, n_classes, *, is_c45, penalty=False, min_gain=0.0):
    node, total, found = {"counts": np.bincount(y, weights, n_classes)}, weights.sum(), []
    for feature, column in enumerate(X.T if len(set(y)) > 1 else []):
        missing, is_categorical = np.isnan(column), feature in categorical
        is_charged, least = penalty and not is_categorical, 2.0 * is_c45
        if is_charged:
            least = max(least, min(0.1 * weights[~missing].sum() / n_classes, 25))
        split = best_split(column, is_categorical, y, weights, least)
        if not split and not is_c45 and missing.any() and not missing.all():
            split = [~missing], np.unique(column[~missing]) if is_categorical else np.inf
        if split:
            with_missing = split[0] + [missing] * bool(missing.any())
            gain = gain_of(split[0] if is_c45 else with_missing, y, weights)
            gain -= np.log2(len(set(column[~missing])) - 1) if is_charged else 0
            if gain > TIE or not is_charged:
                found.append(
                    (gain / total, entropy(np.array([weights[rows].sum() for rows in with_missing])), feature, split)
                )
    least = max(min_gain, np.mean([each[0] for each in found]) if is_c45 and found else 0)
    if not (found := [each for each in found if each[0] >= least - TIE]):
        return node
    merits = np.array([gain / size if is_c45 else gain for gain, size, *_ in found])
    *_, feature, (branches, test) = found[np.argmax(merits >= merits.max() - TIE)]
    missing, options = np.isnan(X[:, feature]), {"is_c45": is_c45, "penalty": penalty, "min_gain": min_gain}
    node.update(feature=feature, test=test, children=[], has_missing_branch=missing.any() and not is_c45)
    for rows in branches + [missing] * bool(node["has_missing_branch"]):
        own = weights * (rows + is_c45 * missing * weights[rows].sum() / weights[~missing].sum())
        node["children"].append(grow(X[own > 0], y[own > 0], own[own > 0], categorical, n_classes, **options))
    return node


def upper_limit(errors, total, confidence):
    """Solve for the rate under which, by the normal approximation, so few errors have this probability."""
    if errors < 1:
        none = total * (1 - confidence ** (1 / total))
        return none + errors * (upper_limit(1, total, confidence) - none)

    def surprise(rate):
        return (
            scipy.stats.norm.cdf(min(errors + 0.5, total), total * rate, np.sqrt(total * rate * (1 - rate)))
            - confidence
        )

    return total if surprise(1 - 1e-13) > 0 else total * scipy.optimize.brentq(surprise, 1e-13, 1 - 1e-13)


def prune_pessimistically(node, confidence):
    """Return the errors expected of what is left."""
    total, right = node["counts"].sum(), node["counts"].max()
    as_leaf = max(upper_limit(total - right, total, confidence), total - right)
    below = sum(prune_pessimistically(child, confidence) for child in node.get("children", []))
    if "children" in node and as_leaf > below + 0.1:
        return below
    node.pop("children", None)
    return as_leaf


def predict(node, row, is_c45):
    if "children" not in node:
        return node["counts"] / node["counts"].sum()
    value, children, test = row[node["feature"]], node["children"], node["test"]
    weights = [child["counts"].sum() for child in children]
    if np.isnan(value) and is_c45:
        return np.average([predict(child, row, is_c45) for child in children], axis=0, weights=weights)
    if value in test if np.ndim(test) else not np.isnan(value):
        return predict(children[list(test).index(value) if np.ndim(test) else int(value > test)], row, is_c45)
    if node["has_missing_branch"]:
        return predict(children[-1], row, is_c45)
    return (
        node["counts"] / node["counts"].sum()
        if np.ndim(test)
        else predict(children[int(weights[0] <= weights[1])], row, is_c45)
    )


def shape_of(node):
    """Return the depth and the number of leaves."""
    shapes = [shape_of(child) for child in node.get("children", [])]
    return (1 + max(depth for depth, _ in shapes), sum(count for _, count in shapes)) if shapes else (0, 1)
