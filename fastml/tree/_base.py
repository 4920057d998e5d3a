"""Fitting and inspecting a single tree."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.utils import Bunch, check_random_state, metadata_routing

from fastml._base.estimator import Cache
from fastml._base.tree_backed import MAX_SEED
from fastml._base.tree_models import TreeModel
from fastml._engines.trees import pruning
from fastml._engines.trees.fitting import fit_trees
from fastml._engines.trees.packing import pack_tree, unpack_tree
from fastml._engines.trees.statistics import node_depths
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import to_sklearn_tree, validates_parameters

_NOT_METADATA = {"check_input": metadata_routing.UNUSED}


class BaseDecisionTree(TreeModel):
    """Base of the single trees. Their methods accept `check_input`, but input is always checked."""

    __metadata_request__fit: ClassVar = _NOT_METADATA
    __metadata_request__predict: ClassVar = _NOT_METADATA
    __metadata_request__predict_proba: ClassVar = _NOT_METADATA
    splitter: str
    _tree: Tree
    max_features_: int

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Grow the tree.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            NaN, None and null are missing values.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), default=None
            Not negative. Rows of weight zero have no effect.
        check_input : bool, default=True
            Has no effect.

        Returns
        -------
        self
        """
        with self._refitting() as draft:
            problem = draft._read_training(X, y, sample_weight).problem
            rules = draft._rules(problem, is_random=self.splitter == "random", is_exact=self.splitter == "best")
            # An integer is used as it is, so that a forest's member can be refitted from its own.
            seed = self.random_state
            if not isinstance(seed, Integral):
                seed = check_random_state(seed).randint(MAX_SEED)
            (draft._tree,) = fit_trees(problem, rules, [seed], n_threads=self._n_threads(), ccp_alpha=self.ccp_alpha)
            draft.max_features_ = draft._resolve_max_features()
        return self

    def _with_tree(self, tree: Tree, **attributes: Any) -> Self:
        """Return a copy that holds `tree`. Constructing and checking an ensemble's members would cost too much."""
        member = object.__new__(type(self))
        member.__dict__.update(vars(self), _tree=tree, _cache=Cache(), **attributes)
        return member

    def _fitted_trees(self) -> list[Tree]:
        return [self._tree]

    @property
    def tree_(self) -> Any:
        """A read-only copy of the tree, as a `sklearn.tree._tree.Tree`."""
        (tree,) = self._predictor().trees
        if "tree_" not in self._cache:
            n_classes = self._class_counts() or [1] * self.n_outputs_
            self._cache["tree_"] = to_sklearn_tree(tree, n_classes, self._category_counts())
        return self._cache["tree_"]

    def get_depth(self) -> int:
        """Return the number of splits on the longest path."""
        return int(node_depths(self._predictor().trees[0]).max())

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        return (len(self._predictor().trees[0].nodes) + 1) // 2

    def apply(self, X: Any, check_input: bool = True) -> NDArray[np.int64]:
        """Return the node number of each row's leaf."""
        return self._find_leaves(X)[:, 0]

    def decision_path(self, X: Any, check_input: bool = True) -> Any:
        """Return a sparse (n_samples, n_nodes) matrix that marks the nodes each row passes."""
        return self._decision_paths(X)

    def cost_complexity_pruning_path(self, X: Any, y: Any, sample_weight: Any = None) -> Bunch:
        """Grow an unpruned copy; return the `ccp_alphas` at which it shrinks, and its `impurities` then."""
        path = pruning.pruning_path(clone(self).set_params(ccp_alpha=0.0).fit(X, y, sample_weight)._tree)
        return Bunch(ccp_alphas=path.alphas, impurities=path.impurities)

    def _plain_state(self) -> dict[str, Any]:
        state = super()._plain_state()
        return state | {"_tree": pack_tree(state["_tree"])} if "_tree" in state else state

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state | {"_tree": unpack_tree(state["_tree"])} if "_tree" in state else state)
