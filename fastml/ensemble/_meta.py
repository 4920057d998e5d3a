"""The base of ensembles over any estimator, and their short cut over fastml's trees."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import MetaEstimatorMixin, clone, is_classifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from fastml._base.columns import Categories
from fastml._base.estimator import MAX_SEED, require_fitted
from fastml._base.progress import Reporting
from fastml._base.tables import check_size, read_table
from fastml._base.tree_backed import TreeBacked
from fastml._engines.trees.nursery import Nursery
from fastml._engines.trees.problem import Matrix
from fastml._engines.trees.store import Tree
from fastml.ensemble._members import MemberSequence
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor

_TREES = DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor


class MetaEnsemble(Reporting, MemberSequence, MetaEstimatorMixin, TreeBacked):
    """Over fastml's trees, X is read once and all members predict together. Other members are just called."""

    estimator_params = ()
    _takes_any_shape: ClassVar = False
    estimator: Any
    n_estimators: int
    _has_trees: bool

    @abstractmethod
    def _default_estimator(self) -> Any: ...

    def _template(self) -> Any:
        return self._default_estimator() if self.estimator is None else self.estimator

    def _declared_categories(self) -> Any:
        return self.estimator_.categorical_features

    def _read_for_members(self, X: Any, known: Categories | None = None) -> Matrix:
        """To continue a fit, pass its categories."""
        self.estimator_ = self._template()
        has_trees = type(self.estimator_) in _TREES and is_classifier(self.estimator_) == is_classifier(self)
        if known is not None and has_trees != self._has_trees:
            raise ValueError("warm_start cannot mix fastml's trees with other estimators.")
        self._has_trees = has_trees
        if has_trees:
            self.estimator_._validate_params()
            return self._read_features(X, known)
        self._categories, self.is_categorical_ = {}, None
        check_size(X)
        return self._validate(X, reset=known is None)

    def _validate(self, X: Any, reset: bool) -> Matrix:
        """Check what members can't: they decide about types and missing values."""
        formats, options = ["csr", "csc"], {"dtype": None, "ensure_all_finite": False}
        return validate_data(self, X, reset=reset, accept_sparse=formats, allow_nd=self._takes_any_shape, **options)

    def _read_for_prediction(self, X: Any) -> tuple[Matrix, bool]:
        """Return X, and whether it may have missing values."""
        require_fitted(self, "_has_trees")
        return read_table(self, X, self._categories) if self._has_trees else (self._validate(X, reset=False), True)

    def _new_member(self, seed: int) -> Any:
        member, random = clone(self.estimator_), np.random.RandomState(seed)
        names = sorted(name for name in member.get_params() if name.rpartition("__")[2] == "random_state")
        return member.set_params(**{name: random.randint(MAX_SEED) for name in names}) if names else member

    def _members_columns(self) -> list[Any]:
        return [slice(None)] * len(self.estimators_)

    def _members_weights(self) -> NDArray[np.float64]:
        return np.ones(len(self.estimators_))

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """The weighted mean of the members' importances, if they have any."""
        check_is_fitted(self, "_has_trees")
        totals, weights = np.zeros(self.n_features_in_), self._members_weights()
        for member, columns, weight in zip(self.estimators_, self._members_columns(), weights, strict=True):
            np.add.at(totals, columns, weight * member.feature_importances_)
        return totals / (weights.sum() or 1.0)

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), self._template()
        if hasattr(inner, "__sklearn_tags__"):
            theirs = get_tags(inner).input_tags
            tags.input_tags.sparse, tags.input_tags.allow_nan = theirs.sparse, theirs.allow_nan
        return tags


class TreeMaker:
    """Makes fitted members that are fastml trees, from one encoding of X."""

    def __init__(
        self,
        ensemble: MetaEnsemble,
        X: Matrix,
        y: NDArray[Any],
        n_features: int,
        *,
        is_exact: bool,
        factors: Any = None,
    ) -> None:
        """Members will get `n_features` columns, and `factors` on their weights."""
        self._template = template = clone(ensemble.estimator_)
        shared = ("n_features_in_", "_categories", "is_categorical_")
        vars(template).update({name: getattr(ensemble, name) for name in shared})
        training = template._training_on(X, y, factors)
        self._kept_rows, self._n_rows = training.kept_rows, len(y)
        template.n_features_in_ = n_features
        template.max_features_ = template._resolve_max_features()
        is_random = template.splitter == "random"
        rules = template._rules(training.problem, is_random=is_random, is_exact=is_exact and not is_random)
        self.nursery = Nursery(training.problem, rules, ensemble._n_threads(), template.ccp_alpha)

    def make(self, seed: int, weights: NDArray[Any], features: NDArray[Any] | None = None) -> Any:
        """Fit a member on X[:, features]. Weights may end early, and are then zero."""
        weights = np.pad(weights, (0, self._n_rows - len(weights))) if len(weights) < self._n_rows else weights
        weights = weights if self._kept_rows is None else weights[self._kept_rows]
        if not weights.any():
            raise ValueError("A member drew only rows whose class_weight, or routed weight, is zero.")
        tree = self.nursery.grow(seed, weights, features)
        return tree and member_on_columns(self._template, tree, seed, features)


def member_on_columns(template: Any, tree: Tree, seed: int, features: NDArray[Any] | None) -> Any:
    """Dress up a tree over all columns as an estimator fitted on X[:, features]."""
    if features is None:
        return template._with_tree(tree, random_state=seed)
    known = template._categories
    categories = {place: known[feature] for place, feature in enumerate(features.tolist()) if feature in known}
    places = np.zeros(features.max() + 1, np.int32)
    places[features] = range(len(features))
    return template._with_tree(
        tree.with_features(places),
        random_state=seed,
        _categories=categories,
        categorical_features=list(categories) or None,
        monotonic_cst=None if template.monotonic_cst is None else np.take(template.monotonic_cst, features),
        is_categorical_=template.is_categorical_[features] if categories else None,
    )


def tree_over_all_columns(tree: Tree, features: NDArray[Any]) -> Tree:
    return tree if np.array_equal(features, np.arange(len(features))) else tree.with_features(features)
