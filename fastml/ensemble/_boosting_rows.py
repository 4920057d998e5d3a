"""The rows that boosting trains on and validates on."""

import dataclasses
import math
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import train_test_split

from fastml._base.targets import Weights
from fastml._engines.boosting.columns import Rows
from fastml._engines.trees.problem import Matrix

_MOST_ROWS_FOR_SKLEARN = 100_000  # Its stratified split takes as long as ten rounds, and a Python object per row.


class Labelled(NamedTuple):
    """A table as the user gave it and as numbers, with its encoded targets."""

    given: Any
    X: Matrix
    y: NDArray[Any]
    weights: Weights


@dataclasses.dataclass
class Split:
    """A fit's rows: first those to train on, then those to validate on, which may be another table's."""

    own: Labelled
    more: Labelled | None
    order: NDArray[Any] | None  # Of the own rows in use, if not all in turn.
    n_training: int

    def arrange(self, own: NDArray[Any], more: NDArray[Any] | None) -> NDArray[Any]:
        """Put values per row of the two tables in this order."""
        own = own if self.order is None else own[self.order]
        return own if more is None else np.concatenate([own, more])

    def __post_init__(self) -> None:
        own, more = self.own, self.more
        self.rows = Rows(own.X, self.order, self.n_training, more and more.X)
        self.y = self.arrange(own.y, None if more is None else more.y)
        self.has_validation, self.weights = len(self.y) > self.n_training, None
        if own.weights is not None or (more and more.weights is not None):
            self.weights = self.arrange(_weights_or_ones(own), None if more is None else _weights_or_ones(more))

    def training_targets(self) -> tuple[NDArray[Any], Weights]:
        return self.y[: self.n_training], None if self.weights is None else self.weights[: self.n_training]


def _weights_or_ones(table: Labelled) -> NDArray[np.float64]:
    return np.ones(len(table.y)) if table.weights is None else table.weights


def count_held_out(amount: float, n_rows: int, n_eligible: int) -> int:
    """Resolve `validation_fraction`, which must leave one of the rows that may be held out."""
    n_held = int(amount) if isinstance(amount, Integral) else math.ceil(amount * n_rows)
    if n_held >= n_eligible:
        raise ValueError(f"validation_fraction={amount} leaves no rows to train on, with n_samples={n_rows}.")
    return n_held


def hold_out(n_rows: int, amount: float, labels: NDArray[Any] | None, seed: int) -> tuple[NDArray[np.int32], int]:
    """Return the training rows followed by the validation rows, and the number of the former.

    The split is scikit-learn's where that has one and is affordable. Every class keeps a row to train on.
    """
    rows, strata = np.arange(n_rows, dtype=np.int32), labels
    if labels is not None and (is_single := np.bincount(labels) == 1).any():
        rows = rows[~is_single[labels]]
        strata = labels[rows]
    n_held = count_held_out(amount, n_rows, len(rows))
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
        for lost in np.flatnonzero(np.bincount(labels, ~is_held) == 0):
            is_held[np.flatnonzero(labels == lost)[:1]] = False
    training = np.flatnonzero(~is_held)
    return np.concatenate([training, np.flatnonzero(is_held)], dtype=np.int32), len(training)
