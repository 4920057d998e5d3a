"""Filling one column's gaps from the rows that are near in a forest grown on the other columns.

Row j's *proximity* to row i is the mean, over the trees in which they meet, of one over their leaf's size. For numbers,
the mean that it weights is therefore the mean of the leaves' values, and no pair of rows is ever listed.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._engines.trees.fitting import fit_trees
from fastml._engines.trees.packing import pack_tree, unpack_tree
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.problem import Problem, unit_of
from fastml._engines.trees.state import Rules
from fastml._engines.trees.store import Tree

# After a short parallel region, its threads would spin against those that grow the next trees.
ROWS_WORTH_A_THREAD = 10_000
_MOST_CLASSES = 32  # More categories share the classes that trees are grown on.


class Guide(NamedTuple):
    """A second target, which the trees should separate too."""

    numbers: NDArray[np.float64]  # Columns whose variances add up to about 1.
    classes: NDArray[np.intp]


class Growth(NamedTuple):
    """What all groves of a fit share."""

    n_categories: NDArray[np.intp]  # Per column.
    max_features: int
    min_samples_leaf: int
    n_threads: int


class Grove:
    """One column's trees. For categories, `votes` has a row per node of each tree, with the shares in it."""

    def __init__(self, trees: list[Tree], n_categories: NDArray[np.intp], votes: Any = None) -> None:
        self._predictor, self._votes = Predictor(trees, n_categories), votes
        self._node_starts = np.cumsum([0, *(len(tree.nodes) for tree in trees)])

    def refill(self, X: NDArray[np.float64], earlier: Any, n_threads: int) -> tuple[Any, NDArray[Any]]:
        """Return the rows' means or votes, averaged with any `earlier` ones, and the values that those give.

        Rows with several gaps would drift if each guess were built on the last alone.
        """
        n_trees = len(self._predictor.trees)
        if self._votes is None:
            means = self._predictor.sum_values(X, False, n_threads)[:, 0] / n_trees
            means = means if earlier is None else means / 2 + earlier / 2
            return means, means
        nodes = self._nodes_of(X, n_threads)
        reached = np.ones(nodes.size), nodes.ravel(), np.arange(len(X) + 1) * n_trees
        votes = scipy.sparse.csr_array(reached, (len(X), self._node_starts[-1])) @ self._votes
        votes = votes if earlier is None else (votes + earlier) / 2
        votes.sort_indices()
        most = np.maximum.reduceat(votes.data, votes.indptr[:-1]).repeat(np.diff(votes.indptr))
        best = np.flatnonzero(votes.data == most)
        return votes, votes.indices[best[best.searchsorted(votes.indptr[:-1])]]

    def count_votes(self, X: NDArray[np.float64], categories: NDArray[np.intp], n_threads: int) -> None:
        nodes = self._nodes_of(X, n_threads)
        index_type = scipy.sparse.get_index_dtype(maxval=self._node_starts[-1])
        places = nodes.ravel().astype(index_type), categories.astype(index_type).repeat(nodes.shape[1])
        votes = scipy.sparse.csr_array(
            (np.ones(nodes.size, np.float32), places), (self._node_starts[-1], categories.max() + 1)
        )
        votes.data /= votes.sum(axis=1).repeat(np.diff(votes.indptr))
        self._votes = votes.copy()  # Frees the room that duplicates took.

    def _nodes_of(self, X: NDArray[np.float64], n_threads: int) -> NDArray[np.int64]:
        return self._predictor.find_leaves(X, False, n_threads) + self._node_starts[:-1]

    def votes_only_for(self, n_categories: int) -> bool:
        """Whether each leaf has a vote, and all are for categories below this number."""
        votes, is_leaf = self._votes, np.concatenate([tree.is_leaf for tree in self._predictor.trees])
        return (
            votes.shape[0] == len(is_leaf) and votes.shape[1] <= n_categories and np.diff(votes.indptr)[is_leaf].all()
        )

    def packed(self) -> dict[str, Any]:
        votes = self._votes
        parts = None if votes is None else (votes.data, votes.indices, votes.indptr)
        return {"trees": list(map(pack_tree, self._predictor.trees)), "votes": parts}

    @classmethod
    def unpacked(cls, packed: dict[str, Any], n_categories: NDArray[np.intp]) -> Grove:
        votes = packed["votes"] and scipy.sparse.csr_array(packed["votes"])
        return cls(list(map(unpack_tree, packed["trees"])), n_categories, votes)


def grow_grove(X: NDArray[np.float64], column: int, guide: Guide | None, seeds: list[int], growth: Growth) -> Grove:
    """Grow extremely randomised trees on the rows that have a value in the column. X has no gaps, and other columns."""
    n_categories, max_features, min_samples_leaf, n_threads = growth
    others, target, is_categorical = np.delete(np.arange(X.shape[1]), column), X[:, column], n_categories[column] >= 0
    if is_categorical:
        categories = target.astype(np.intp)
        ranks = np.argsort(np.argsort(-np.bincount(categories), kind="stable"))
        y = np.column_stack([ranks[categories] % _MOST_CLASSES, *([guide.classes] if guide else [])])
    else:
        unit = unit_of(target)  # Keeps the squares in range.
        y = np.column_stack([target, *([guide.numbers * ((target / unit).std() * unit / 2)] if guide else [])])
    problem = Problem(
        X.T[others].T,
        y,
        None,
        criterion="gini" if is_categorical else "squared_error",
        n_classes=(y.max(axis=0) + 1).tolist() if is_categorical else [],
        n_categories=n_categories[others],
        directions=np.zeros(len(others), np.int8),
    )
    sizes = {"min_samples_leaf": min(min_samples_leaf, len(X)), "min_samples_split": 2 * min(min_samples_leaf, len(X))}
    rules = Rules(max_depth=len(X), max_features=min(max_features, len(others)), is_random=True, **sizes)
    trees = fit_trees(problem, rules, seeds, n_threads=n_threads)
    grove = Grove([_lean(tree.with_features(others), is_categorical) for tree in trees], n_categories)
    if is_categorical:
        grove.count_votes(X, categories, min(n_threads, len(X) // ROWS_WORTH_A_THREAD + 1))
    return grove


def _lean(tree: Tree, is_categorical: bool) -> Tree:
    """Keep only what filling needs, and nothing that shares memory with the rest."""
    nothing: Any = {"counts": np.empty(0, np.int32), "weights": np.empty(0), "impurities": np.empty(0)}
    return dataclasses.replace(tree, values=tree.values[:, : int(not is_categorical)].copy(), **nothing)
