"""Predicting each training row with the trees that did not draw it."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.problem import Matrix, by_row
from fastml._engines.trees.store import Tree

_TREES_AT_ONCE = 32  # Each takes a byte per row.


def out_of_bag_means(
    trees: list[Tree], draws: Iterator[NDArray[np.int32]], X: Matrix, n_categories: NDArray[np.intp], n_threads: int
) -> NDArray[np.float64]:
    """`draws` yields each tree's count per row; later rows were not drawn. NaN where all drew a row."""
    X, n_rows = by_row(X), X.shape[0]
    sums, n_votes = np.zeros((n_rows, trees[0].values.shape[1])), np.full(n_rows, len(trees))
    for start in range(0, len(trees), _TREES_AT_ONCE):
        some = trees[start : start + _TREES_AT_ONCE]
        in_bag = np.zeros((len(some), n_rows), bool)
        for is_drawn, counts in zip(in_bag, draws, strict=False):
            is_drawn[: len(counts)] = counts[:n_rows] > 0
        sums += Predictor(some, n_categories).sum_values(X, True, n_threads, in_bag=np.ascontiguousarray(in_bag.T))
        n_votes -= in_bag.sum(axis=0, dtype=np.int32)
    with np.errstate(invalid="ignore"):
        return sums / n_votes[:, None]
