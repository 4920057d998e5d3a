"""What all models made of trees share: their view of X, and their predictor."""

import math
from abc import abstractmethod
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags

from fastml._base.columns import Categories, columns_of, to_matrix
from fastml._base.estimator import Estimator, require_fitted
from fastml._base.tables import count_categories, read_table, read_training_table
from fastml._core.threads import thread_count
from fastml._engines.trees import inspecting, statistics
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.problem import Matrix
from fastml._engines.trees.store import Tree


class TreeBacked(Estimator):
    """A model that adds up the leaf values of some trees."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]]
    _takes_infinities: ClassVar = False
    _finds_all_categories: ClassVar = False  # Also booleans, and text in arrays.
    categorical_features: Any
    random_state: Any
    n_features_in_: int

    @abstractmethod
    def _fitted_trees(self) -> list[Tree]: ...

    def _declared_categories(self) -> Any:
        return self.categorical_features

    def _read_features(self, X: Any, known: Categories | None) -> Matrix:
        X, categories = read_training_table(self, X, self._declared_categories(), known)
        self._keep_categories(categories)
        return X

    def _keep_categories(self, categories: Categories) -> None:
        self._categories = categories
        self.is_categorical_ = self._category_counts() >= 0 if categories else None

    def _category_counts(self) -> NDArray[np.intp]:
        return count_categories(self)

    def _refuse_monotonic_categories(self, directions: NDArray[Any]) -> None:
        if directions[list(self._categories)].any():
            raise ValueError("Categorical features cannot have monotonic constraints.")

    def _n_threads(self) -> int:
        return thread_count(vars(self).get("n_jobs"))

    def _predictor(self) -> Predictor:
        require_fitted(self, "_categories")
        source, cached = self._predictor_source(), self._cache.get("predictor")
        if cached is None or cached[0] != source:
            cached = self._cache["predictor"] = source, self._new_predictor()
        return cached[1]

    def _predictor_source(self) -> Any:
        """Return all that users could change and that the predictor is built from."""
        return self._fitted_trees()

    def _new_predictor(self) -> Predictor:
        return Predictor(self._fitted_trees(), self._category_counts())

    def _check_members(self, members: Any, n_outputs: int, n_classes: list[int], columns: Any = None) -> None:
        """Raise if the user has put trees into `estimators_` that don't fit this model, or their `columns` of it."""
        if not len(members):
            raise ValueError("estimators_ is empty.")
        for index, member in enumerate(members):
            n_features, categories, fits = self.n_features_in_, self._categories, True
            if columns is not None:
                own = np.asarray(columns[index])
                fits, n_features = own.min() >= 0 and own.max() < n_features, len(own)
                places = np.flatnonzero(np.isin(own, list(categories))).tolist()
                categories = {place: categories[own[place]] for place in places}
            shape = member.n_features_in_, member.n_outputs_, member._class_counts(), member._categories.keys()
            fits = fits and shape == (n_features, n_outputs, n_classes, categories.keys())
            pairs = ((codes, categories[i]) for i, codes in member._categories.items())
            if not (fits and all(codes is known or codes.items() <= known.items() for codes, known in pairs)):
                raise ValueError("estimators_ holds a tree with other features, categories or classes than the model.")

    def _find_leaves(self, X: Any) -> NDArray[np.int64]:
        return self._predictor().find_leaves(*read_table(self, X, self._categories), self._n_threads())

    def _importances_in(self, tree: Tree) -> NDArray[np.float64]:
        return statistics.impurity_decreases(tree, self.n_features_in_)

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """Each feature's share of the impurity decrease."""
        predictor = self._predictor()
        if self._cache.get("importances_of") is not predictor:
            totals = np.zeros(self.n_features_in_)
            for tree in self._fitted_trees():
                totals += self._importances_in(tree)
            self._cache.update(importances=as_shares(totals), importances_of=predictor)
        return self._cache["importances"].copy()

    def _partial_dependences(self, grid: Any, target_features: Any) -> NDArray[np.float64]:
        """Return each tree's, of shape (n_trees, n_values, n_points)."""
        trees, features = self._predictor().trees, np.asarray(target_features).tolist()
        categories = {i: self._categories[each] for i, each in enumerate(features) if each in self._categories}
        points = np.ascontiguousarray(to_matrix(columns_of(np.asarray(grid)), categories, False), np.float64)
        grid_columns = np.full(self.n_features_in_, -1, np.int32)
        grid_columns[features] = range(len(features))
        return np.array([inspecting.partial_dependence(tree, points, grid_columns).T for tree in trees])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def trees_of(members: Any) -> list[Tree]:
    try:
        return [member._tree for member in members]
    except AttributeError as error:
        raise TypeError("estimators_ may hold only fitted fastml trees.") from error


def as_shares(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
    return amounts / (amounts.sum() or 1.0)


def count_rows(amount: float, n_rows: int) -> int:
    """Resolve a count or a share of the rows."""
    return min(int(amount) if isinstance(amount, Integral) else math.ceil(amount * n_rows), n_rows + 1)


def count_drawn_features(wanted: float, n_features: int) -> int:
    """Resolve an ensemble's `max_features`, which unlike a tree's may not exceed them."""
    if (count := count_features(wanted, n_features)) > n_features:
        raise ValueError("max_features must be <= n_features")
    return count


def count_features(wanted: float | str | None, n_features: int) -> int:
    """Resolve `max_features`."""
    if isinstance(wanted, str):
        return max(1, int(math.sqrt(n_features) if wanted == "sqrt" else math.log2(n_features)))
    if wanted is None:
        return n_features
    return int(wanted) if isinstance(wanted, Integral) else max(1, int(wanted * n_features))
