"""What single trees and forests share: reading a fit's input, and predicting."""

import math
from abc import abstractmethod
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags

from fastml._base.columns import Categories
from fastml._base.tables import read_table
from fastml._base.targets import (
    Weights,
    encode_labels,
    listed_class_weights,
    read_targets,
    read_weights,
    rows_with_weight,
)
from fastml._base.tree_backed import TreeBacked, as_shares, count_features, count_rows
from fastml._engines.trees import inspecting
from fastml._engines.trees.problem import Matrix, Problem
from fastml._engines.trees.sampling import balancing_weights
from fastml._engines.trees.state import MAX_BINS, Rules
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import Interval, RealNotInt, StrOptions, as_configured_sparse

_CRITERION_ALIASES = {"log_loss": "entropy", "friedman_mse": "squared_error"}

TREE_CONSTRAINTS: dict[str, list[Any]] = {
    "max_depth": [Interval(Integral, 1, None, closed="left"), None],
    "min_samples_split": [Interval(Integral, 2, None, closed="left"), Interval(RealNotInt, 0.0, 1.0, closed="right")],
    "min_samples_leaf": [Interval(Integral, 1, None, closed="left"), Interval(RealNotInt, 0.0, 1.0, closed="neither")],
    "min_weight_fraction_leaf": [Interval(Real, 0.0, 0.5, closed="both")],
    "max_features": [
        Interval(Integral, 1, None, closed="left"),
        Interval(RealNotInt, 0.0, 1.0, closed="right"),
        StrOptions({"sqrt", "log2"}),
        None,
    ],
    "max_leaf_nodes": [Interval(Integral, 2, None, closed="left"), None],
    "min_impurity_decrease": [Interval(Real, 0.0, None, closed="left")],
    "ccp_alpha": [Interval(Real, 0.0, None, closed="left")],
    "monotonic_cst": ["array-like", None],
    "categorical_features": ["array-like", StrOptions({"from_dtype"}), None],
    "random_state": ["random_state"],
}
CLASSIFIER_CRITERIA = [StrOptions({"gini", "entropy", "log_loss"})]
REGRESSOR_CRITERIA = [StrOptions({"squared_error", "friedman_mse", "absolute_error", "poisson"})]


class Training(NamedTuple):
    """A fit's input: first as given, then without the rows that end up with weight zero."""

    X: Matrix
    y: NDArray[Any]  # Values or class numbers, a column per output.
    sample_weight: Weights
    problem: Problem
    weights: Weights  # With class weights applied.
    kept_rows: NDArray[np.intp] | None  # None if all are.


class TreeModel(MultiOutputMixin, TreeBacked):
    """A model that averages one or more trees."""

    criterion: str
    max_depth: int | None
    min_samples_split: float
    min_samples_leaf: float
    min_weight_fraction_leaf: float
    max_features: float | str | None
    max_leaf_nodes: int | None
    min_impurity_decrease: float
    ccp_alpha: float
    monotonic_cst: Any

    @abstractmethod
    def _read_targets(self, y: Any, weights: Weights, n_rows: int) -> tuple[NDArray[Any], Weights]:
        """Return y with a column per output, and the weights times any class weights."""

    def _class_counts(self) -> list[int]:
        return []

    def _draws_rows(self) -> bool:
        """Whether weights are the odds in a bootstrap, and not factors in the criterion."""
        return False

    def _accept_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        y = y.reshape(len(y), -1)
        self.n_outputs_ = y.shape[1]
        return y

    def _read_scored_rows(self, X: Matrix, y: Any, sample_weight: Any, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        """After a fit, return y with a column for each of its outputs, and a weight for each row."""
        y = read_targets(self, y, X.shape[0], numeric=not self._class_counts())
        y, weights = y.reshape(len(y), -1), read_weights(sample_weight, X)
        if y.shape[1] != self.n_outputs_:
            raise ValueError(f"{name} has {y.shape[1]} outputs, but the fit had {self.n_outputs_}.")
        return y, np.ones(len(y)) if weights is None else np.ascontiguousarray(weights)

    def _read_training(self, X: Any, y: Any, sample_weight: Any, known: Categories | None = None) -> Training:
        return self._training_on(self._read_features(X, known), y, sample_weight)

    def _training_on(self, X: Matrix, y: Any, sample_weight: Any) -> Training:
        sample_weight = read_weights(sample_weight, X)
        y, weights = self._read_targets(y, sample_weight, X.shape[0])
        kept_X, kept_y, kept_rows = X, y, rows_with_weight(weights)
        if weights is not None and kept_rows is not None:
            kept_X, kept_y, weights = X[kept_rows], y[kept_rows], weights[kept_rows]
        if self.criterion == "poisson":
            self._check_poisson_targets(kept_y)
        problem = Problem(
            kept_X,
            kept_y,
            None if self._draws_rows() else weights,
            criterion=_CRITERION_ALIASES.get(self.criterion, self.criterion),
            n_classes=self._class_counts(),
            n_categories=self._category_counts(),
            directions=self._read_directions(),
        )
        return Training(X, y, sample_weight, problem, weights, kept_rows)

    @staticmethod
    def _check_poisson_targets(y: NDArray[Any]) -> None:
        if y.min() < 0:
            raise ValueError("Some value(s) of y are negative which is not allowed for Poisson regression.")
        if not y.any(axis=0).all():
            raise ValueError("Sum of y is not positive which is necessary for Poisson regression.")

    def _read_directions(self) -> NDArray[Any]:
        if self.monotonic_cst is None:
            return np.zeros(self.n_features_in_, np.int8)
        directions = np.asarray(self.monotonic_cst)
        if self.n_outputs_ > 1:
            raise ValueError("Monotonicity constraints are not supported with multiple outputs.")
        if directions.shape != (self.n_features_in_,):
            raise ValueError(
                f"monotonic_cst has shape {len(directions)} but the input data X has {self.n_features_in_} features."
            )
        if not np.isin(directions, (-1, 0, 1)).all():
            raise ValueError(
                f"monotonic_cst must be None or an array-like of -1, 0 or 1, but got {np.unique(directions)}"
            )
        if sum(self._class_counts()) > 2:
            raise ValueError("Monotonicity constraints are not supported with multiclass classification")
        self._refuse_monotonic_categories(directions)
        return directions

    def _resolve_max_features(self) -> int:
        return count_features(self.max_features, self.n_features_in_)

    def _rules(self, problem: Problem, *, is_random: bool, is_exact: bool) -> Rules:
        n_rows, min_leaf = problem.n_rows, count_rows(self.min_samples_leaf, problem.n_rows)
        min_gain = self.min_impurity_decrease * problem.n_outputs
        return Rules(
            max_depth=min(self.max_depth or n_rows, n_rows),
            max_splits=min(self.max_leaf_nodes - 1, n_rows) if self.max_leaf_nodes else 0,
            max_features=min(self._resolve_max_features(), self.n_features_in_),
            min_samples_split=max(count_rows(self.min_samples_split, n_rows), 2 * min_leaf),
            min_samples_leaf=min_leaf,
            min_weight_fraction=self.min_weight_fraction_leaf,
            min_gain_fraction=min_gain / max(problem.impurity_unit, math.ulp(0)),
            is_random=is_random,
            is_exact=is_exact or (n_rows <= MAX_BINS and not is_random),
            doubts_categories=not (is_exact or is_random),
        )

    def _mean_values(self, X: Any) -> NDArray[np.float64]:
        predictor = self._predictor()
        means = predictor.sum_values(*read_table(self, X, self._categories), self._n_threads())
        means /= len(predictor.trees)
        return means

    def _decision_paths(self, X: Any) -> Any:
        pairs = zip(self._predictor().trees, self._find_leaves(X).T, strict=True)
        return as_configured_sparse(scipy.sparse.hstack([inspecting.decision_paths(*pair) for pair in pairs], "csr"))

    def _importances_in(self, tree: Tree) -> NDArray[np.float64]:
        return as_shares(super()._importances_in(tree))


class TreeClassifier(ClassifierMixin, TreeModel):
    """Labels and probabilities from class shares."""

    class_weight: Any

    def _read_targets(self, y: Any, weights: Weights, n_rows: int) -> tuple[NDArray[Any], Weights]:
        y = self._accept_targets(read_targets(self, y, n_rows, numeric=False))
        labels, classes = encode_labels(y)
        self._set_classes(classes)
        if self.class_weight is None:
            return labels, weights
        if isinstance(self.class_weight, str):
            factors = self._balancing_weights(labels, weights)
        else:
            factors = listed_class_weights(self.class_weight, y)
        return labels, factors if weights is None else factors * weights

    def _balancing_weights(self, labels: NDArray[Any], weights: Weights) -> NDArray[np.float64]:
        return balancing_weights(labels, None if weights is None else weights > 0)

    def _set_classes(self, classes: list[NDArray[Any]]) -> None:
        self.classes_: Any = classes if len(classes) > 1 else classes[0]
        self.n_classes_: Any = np.array([len(each) for each in classes]) if len(classes) > 1 else len(classes[0])

    def _class_lists(self) -> list[NDArray[Any]]:
        return self.classes_ if self.n_outputs_ > 1 else [self.classes_]

    def _class_counts(self) -> list[int]:
        return [len(classes) for classes in self._class_lists()]

    def _by_output(self, shares: NDArray[np.float64]) -> Any:
        return shares if self.n_outputs_ == 1 else np.split(shares, np.cumsum(self.n_classes_)[:-1], axis=1)

    def _winners(self, shares: NDArray[np.float64]) -> NDArray[np.intp]:
        return shares.argmax(axis=1)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class of each row, with a column per output if there are several."""
        shares = self._by_output(self._mean_values(X))
        if self.n_outputs_ == 1:
            return self.classes_.take(self._winners(shares))
        pairs = zip(self.classes_, shares, strict=True)
        return np.column_stack([classes.take(self._winners(each)) for classes, each in pairs])

    def predict_proba(self, X: Any) -> Any:
        """Return probabilities of shape (n_samples, n_classes), or a list of those for several outputs."""
        return self._by_output(self._mean_values(X))

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba`."""
        return self._by_output(np.log(self._mean_values(X)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class TreeRegressor(RegressorMixin, TreeModel):
    """Predictions from leaf values."""

    def _read_targets(self, y: Any, weights: Weights, n_rows: int) -> tuple[NDArray[Any], Weights]:
        return self._accept_targets(read_targets(self, y, n_rows, numeric=True)), weights

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Return a prediction per row, with a column per output if there are several."""
        means = self._mean_values(X)
        return means if self.n_outputs_ > 1 else means[:, 0]

    def _compute_partial_dependence_recursion(self, grid: Any, target_features: Any) -> NDArray[np.float64]:
        """The hook that `sklearn.inspection.partial_dependence` calls."""
        return self._partial_dependences(grid, target_features).mean(axis=0)
