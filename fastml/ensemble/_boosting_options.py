"""Turning boosting's validation and interaction parameters into arrays."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import train_test_split

_MOST_ROWS_FOR_SKLEARN = 100_000  # Its stratified split takes as long as ten rounds, and a Python object per row.
_PATH_FEATURES = {"no_interactions": 1, "pairwise": 2}


def hold_out(n_rows: int, amount: float, labels: NDArray[Any] | None, seed: int) -> tuple[NDArray[np.int32], int]:
    """Return the training rows followed by the validation rows, and the number of the former.

    The split is scikit-learn's where that has one and is affordable. Every class keeps a row to train on.
    """
    rows, strata = np.arange(n_rows, dtype=np.int32), labels
    if labels is not None and (is_single := np.bincount(labels) == 1).any():
        rows = rows[~is_single[labels]]
        strata = labels[rows]
    n_held = int(amount) if isinstance(amount, Integral) else math.ceil(amount * n_rows)
    if n_held >= len(rows):
        raise ValueError(f"validation_fraction={amount} leaves no rows to train on, with n_samples={n_rows}.")
    if strata is not None and np.count_nonzero(np.bincount(strata)) > min(n_held, len(rows) - n_held):
        strata = None
    is_held = np.zeros(n_rows, bool)
    if strata is None or n_rows <= _MOST_ROWS_FOR_SKLEARN:
        is_held[train_test_split(rows, test_size=n_held, stratify=strata, random_state=seed)[1]] = True
    else:
        random, ends = np.random.default_rng(seed), np.bincount(strata).cumsum()
        quotas = np.diff(ends * n_held // len(rows), prepend=0)
        for members, quota in zip(np.split(rows[strata.argsort(kind="stable")], ends[:-1]), quotas, strict=True):
            is_held[random.choice(members, quota, replace=False, shuffle=False)] = True
    if labels is not None:
        for lost in np.flatnonzero(
            np.bincount(labels[is_held], minlength=int(labels.max()) + 1) == np.bincount(labels)
        ):
            is_held[np.flatnonzero(labels == lost)[:1]] = False
    training = np.flatnonzero(~is_held)
    return np.concatenate([training, np.flatnonzero(is_held)], dtype=np.int32), len(training)


def read_interactions(constraints: Any, n_features: int) -> dict[str, Any]:
    """Return the fields of `Rules` that `interaction_cst` stands for."""
    if constraints is None:
        return {}
    if isinstance(constraints, str):
        return {"max_path_features": _PATH_FEATURES[constraints]}
    try:
        groups = [set(group) for group in constraints]
    except TypeError:
        raise ValueError(
            f"Interaction constraints must be a sequence of tuples or lists, got: {constraints!r}."
        ) from None
    for group in groups:
        if not all(isinstance(feature, Integral) and 0 <= int(feature) < n_features for feature in group):
            raise ValueError(
                "Interaction constraints must consist of integer indices in "
                f"[0, n_features - 1] = [0, {n_features - 1}], specifying the position of features, but got {group!r}."
            )
    groups.append(set(range(n_features)).difference(*groups))
    return {
        "group_starts": np.cumsum([0, *map(len, groups)], dtype=np.int64),
        "group_features": np.array([feature for group in groups for feature in group], np.int32),
    }
