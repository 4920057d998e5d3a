"""Fitting and inspecting a CART tree."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.utils import Bunch, check_random_state, metadata_routing

from fastml._base.estimator import MAX_SEED, Cache, shallow_copy
from fastml._engines.trees import pruning
from fastml._engines.trees.fitting import fit_trees
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import validates_parameters
from fastml._sklearn_trees import to_sklearn_tree
from fastml.tree._single import SingleTree

_NOT_METADATA = {"check_input": metadata_routing.UNUSED}


class BaseDecisionTree(SingleTree):
    """Base of the binary trees. Their methods accept `check_input`, but input is always checked."""

    __metadata_request__fit: ClassVar = _NOT_METADATA
    __metadata_request__predict: ClassVar = _NOT_METADATA
    __metadata_request__predict_proba: ClassVar = _NOT_METADATA
    splitter: str
    max_features_: int

    @validates_parameters
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        check_input: bool = True,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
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
        X_val, y_val, sample_weight_val : like the first three, default=None
            Validation rows. A split is then kept only if it lowers their error, as `prune` counts that. For
            classes, a lower squared error of the probabilities is enough too.

        Returns
        -------
        self
        """
        with self._refitting() as draft:
            problem = draft._read_training(X, y, sample_weight).problem
            validation = draft._read_any_validation(X_val, y_val, sample_weight_val)
            rules = draft._rules(problem, is_random=self.splitter == "random", is_exact=self.splitter == "best")
            # An integer is used as it is, so that a forest's member can be refitted from its own.
            seed = self.random_state
            if not isinstance(seed, Integral):
                seed = check_random_state(seed).randint(MAX_SEED)
            draft._keep_tree(fit_trees(problem, rules, [seed], n_threads=self._n_threads())[0], validation)
            if self.ccp_alpha:
                draft._replace_tree(pruning.prune(draft._tree, self.ccp_alpha))
            draft.max_features_ = draft._resolve_max_features()
        return self

    def _with_tree(self, tree: Tree, **attributes: Any) -> Self:
        """Return a copy that holds `tree`. Constructing and checking an ensemble's members would cost too much."""
        return shallow_copy(self, _tree=tree, _cache=Cache(), **attributes)

    @property
    def tree_(self) -> Any:
        """A read-only copy of the tree, as a `sklearn.tree._tree.Tree`."""
        tree = self._fitted_tree()
        if "tree_" not in self._cache:
            n_classes = self._class_counts() or [1] * self.n_outputs_
            self._cache["tree_"] = to_sklearn_tree(tree, n_classes, self._category_counts())
        return self._cache["tree_"]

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
