"""What every model of one tree can do: measure itself, be pruned on validation rows, and be saved."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastml._base.estimator import Cache
from fastml._base.tables import check_size, read_table
from fastml._base.targets import listed_class_weights, place_labels, rows_with_weight
from fastml._base.tree_models import TreeModel
from fastml._engines.trees import error_pruning
from fastml._engines.trees.packing import pack_tree, unpack_tree
from fastml._engines.trees.problem import Matrix
from fastml._engines.trees.sampling import balancing_weights
from fastml._engines.trees.statistics import node_depths
from fastml._engines.trees.store import Tree


class SingleTree(TreeModel):
    """Base of CART, ID3 and C4.5."""

    _tree: Tree

    def _fitted_trees(self) -> list[Tree]:
        return [self._tree]

    def _fitted_tree(self) -> Tree:
        return self._predictor().trees[0]

    def _replace_tree(self, tree: Tree) -> None:
        self.__dict__.update(_tree=tree, _cache=Cache())

    def get_depth(self) -> int:
        """Return the number of splits on the longest path."""
        return int(node_depths(self._fitted_tree(), counts_joints=False).max())

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        tree = self._fitted_tree()
        return (len(tree.nodes) + 1) // 2 if tree.joints is None else int(np.count_nonzero(tree.counts))

    def prune(self, X_val: Any, y_val: Any, sample_weight: Any = None) -> Self:
        """Replace, in place, each subtree that does no better on these rows than a leaf would.

        This is reduced-error pruning. Classifiers count mistakes, with any `class_weight`. Regressors add up
        squared errors, or absolute ones under that criterion. A new leaf predicts from its training rows.

        Parameters
        ----------
        X_val : array-like or data frame of shape (n_samples, n_features)
            Rows that the tree was not fitted on.
        y_val : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), default=None

        Returns
        -------
        self
        """
        self._fitted_tree()
        self._replace_tree(self._pruned(*self._read_validation(X_val, y_val, sample_weight)))
        return self

    def _pruned(self, X: Matrix, has_missing: bool, y: NDArray[Any], weights: NDArray[Any]) -> Tree:
        return error_pruning.prune_by_errors(self._tree, self._losses(X, has_missing, y, weights))

    def _read_any_validation(self, *parts: Any) -> Any:
        return None if all(part is None for part in parts) else self._read_validation(*parts)

    def _read_validation(self, X: Any, y: Any, sample_weight: Any) -> Any:
        """Return the arguments for `_losses`."""
        if X is None or y is None:
            raise ValueError("Pruning needs both X_val and y_val.")
        check_size(X)
        X, has_missing = read_table(self, X, self._categories)
        y, weights = self._read_scored_rows(X, y, sample_weight, "y_val")
        if self._class_counts():
            y, weights = self._weigh_labels(y, weights)
        rows_with_weight(weights)
        return X, has_missing, y, weights / weights.max()

    def _weigh_labels(self: Any, y: NDArray[Any], weights: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """A label that the fit didn't see is a mistake wherever it goes, so its row can be left out."""
        labels = np.column_stack(list(map(place_labels, y.T, self._class_lists())))
        is_known = (labels >= 0).all(axis=1)
        if not is_known.any():
            raise ValueError(f"No label in y_val is among the model's classes: {y[:3].ravel().tolist()}")
        labels, weights = np.maximum(labels, 0), weights * is_known
        if isinstance(self.class_weight, str):
            return labels, weights * balancing_weights(labels, weights > 0)
        listed = (
            self.class_weight if isinstance(self.class_weight, list) else [self.class_weight] * bool(self.class_weight)
        )
        for column, classes, factors in zip(labels.T, self._class_lists(), listed, strict=False):
            weights = weights * listed_class_weights(factors, classes)[column]
        return labels, weights

    def _losses(self, X: Matrix, has_missing: bool, y: NDArray[Any], weights: NDArray[Any]) -> error_pruning.Losses:
        if n_classes := self._class_counts():
            return error_pruning.class_losses(self._tree, self._tally(X, has_missing, y, weights), n_classes)
        leaves = self._predictor().find_leaves(X, has_missing, self._n_threads())
        return error_pruning.value_losses(self._tree, leaves, y, weights)

    def _tally(self, X: Matrix, has_missing: bool, labels: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
        """Return the weight of each class that ends in each node."""
        leaves, n_classes = self._predictor().find_leaves(X, has_missing, self._n_threads()), self._class_counts()
        cells, size = leaves * sum(n_classes) + labels + np.cumsum([0, *n_classes[:-1]]), len(self._tree.nodes)
        return np.bincount(cells.ravel(), weights.repeat(len(n_classes)), size * sum(n_classes)).reshape(size, -1)

    def _keep_tree(self, tree: Tree, validation: Any) -> None:
        """Which splits help on validation rows doesn't depend on those below, so the tree is grown whole first."""
        self._replace_tree(tree)
        if validation:
            self._replace_tree(error_pruning.keep_helpful_splits(tree, self._losses(*validation)))

    def _plain_state(self) -> dict[str, Any]:
        state = super()._plain_state()
        return state | {"_tree": pack_tree(state["_tree"])} if "_tree" in state else state

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state | {"_tree": unpack_tree(state["_tree"])} if "_tree" in state else state)
