"""Fitting a forest, and its members and out-of-bag estimates."""

import sys
import threading
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import MetaEstimatorMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state

from fastml._base.targets import Weights
from fastml._base.tree_backed import MAX_SEED, trees_of
from fastml._base.tree_models import (
    CLASSIFIER_CRITERIA,
    REGRESSOR_CRITERIA,
    TREE_CONSTRAINTS,
    Training,
    TreeClassifier,
    TreeModel,
    TreeRegressor,
)
from fastml._engines.trees.fitting import fit_trees
from fastml._engines.trees.out_of_bag import out_of_bag_means
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.sampling import balancing_weights
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import Interval, RealNotInt, StrOptions, validates_parameters
from fastml.ensemble._members import MemberSequence
from fastml.ensemble._sampling import OOB_ATTRIBUTES, bootstrap_of, count_draws, draw_counts, rows_drawn, rows_to_score

_CONSTRAINTS = TREE_CONSTRAINTS | {
    "n_estimators": [Interval(Integral, 1, None, closed="left")],
    "bootstrap": ["boolean"],
    "oob_score": ["boolean", callable],
    "n_jobs": [Integral, None],
    "verbose": ["verbose"],
    "warm_start": ["boolean"],
    "max_samples": [
        None,
        Interval(RealNotInt, 0.0, None, closed="neither"),
        Interval(Integral, 1, None, closed="left"),
    ],
}


class BaseForest(MemberSequence, MetaEstimatorMixin, TreeModel):
    """Base of the forests."""

    estimator_params = ("criterion", *TREE_CONSTRAINTS)
    _member_class: ClassVar[Any]
    _default_metric: ClassVar[Any]
    n_estimators: int
    bootstrap: bool
    oob_score: bool | Callable[..., float]
    verbose: int
    warm_start: bool
    max_samples: float | None
    estimators_: list[Any]

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the trees, in parallel.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            NaN, None and null are missing values.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), default=None
            Not negative. With `bootstrap`, the rows' odds of being drawn. Rows of weight zero have no effect.

        Returns
        -------
        self
        """
        if scipy.sparse.issparse(y):
            raise ValueError("sparse multilabel-indicator for y is not supported.")
        if not self.bootstrap and self.max_samples is not None:
            raise ValueError(
                "`max_sample` cannot be set if `bootstrap=False`. "
                "Either switch to `bootstrap=True` or set `max_sample=None`."
            )
        if not self.bootstrap and self.oob_score:
            raise ValueError("Out of bag estimation only available if bootstrap=True")
        kept = list(getattr(self, "estimators_", [])) if self.warm_start else []
        if self.n_estimators < len(kept):
            raise ValueError(
                f"n_estimators={self.n_estimators} must be larger or equal to "
                f"len(estimators_)={len(kept)} when warm_start==True"
            )
        with self._refitting() as draft:
            training = draft._read_training(X, y, sample_weight, self._categories if kept else None)
            if kept and not draft._has_targets_of(self):
                raise ValueError("warm_start needs y to have the same outputs and classes as in the earlier fit.")
            draft._add_members(kept, training)
            if len(kept) < self.n_estimators:
                for name in OOB_ATTRIBUTES:
                    draft.__dict__.pop(name, None)
            if self.oob_score and not hasattr(draft, "oob_score_"):
                draft._score_out_of_bag(training)
        return self

    @property
    def estimator(self) -> Any:
        """An unfitted tree of the members' class."""
        return self._member_class()

    def _accept_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        if y.shape[1:] == (1,):
            warnings.warn(
                "A column-vector y was passed when a 1d array was expected. "
                "Please change the shape of y to (n_samples,), for example using ravel().",
                DataConversionWarning,
                stacklevel=6,
            )
        return super()._accept_targets(y)

    def _has_targets_of(self, other: Any) -> bool:
        return bool(self.n_outputs_ == other.n_outputs_)

    def _add_members(self, kept: list[Any], training: Training) -> None:
        self.estimator_, self.estimators_ = self.estimator, list(kept)
        # Each tree gets the seed that it would have had without a warm start.
        seeds = check_random_state(self.random_state).randint(MAX_SEED, size=self.n_estimators)[len(kept) :].tolist()
        if not seeds:
            warnings.warn("Warm-start fitting without increasing n_estimators does not fit new trees.", stacklevel=4)
            return
        problem = training.problem
        sampling = {
            "n_rows": problem.n_rows,
            "n_draws": count_draws(self.max_samples, problem.n_rows, training.weights) if self.bootstrap else None,
            "weights": training.weights.copy() if self.bootstrap and training.weights is not None else None,
            "kept_rows": training.kept_rows,
        }
        trees = fit_trees(
            problem,
            self._rules(problem, is_random=self.estimator_.splitter == "random", is_exact=False),
            seeds,
            n_threads=self._n_threads(),
            bootstrap=bootstrap_of(sampling),
            balances_samples=self._balances_samples(),
            ccp_alpha=self.ccp_alpha,
            report=_progress_reporter(len(seeds)) if self.verbose else None,
        )
        template = self._member_template()
        for seed, tree in zip(seeds, trees, strict=True):
            self.estimators_.append(template._with_tree(tree, random_state=seed, _sampling=sampling))

    def _member_template(self) -> Any:
        template = self.estimator
        inherited = (*self.estimator_params, "n_features_in_", "n_outputs_", "is_categorical_", "_categories")
        vars(template).update({name: getattr(self, name) for name in inherited})
        template.max_features_ = self._resolve_max_features()
        return template

    def _draws_rows(self) -> bool:
        return self.bootstrap

    def _balances_samples(self) -> bool:
        return False

    @property
    def estimators_samples_(self) -> list[NDArray[np.int32]]:
        """The rows that each tree drew."""
        self._predictor()
        return list(map(rows_drawn, self._draw_counts()))

    def _draw_counts(self) -> Iterator[NDArray[np.int32]]:
        if not all(hasattr(member, "_sampling") for member in self.estimators_):
            raise ValueError("estimators_ holds a tree that no forest grew, so the rows that it saw are unknown.")
        return draw_counts((member._sampling, member.random_state) for member in self.estimators_)

    def _score_out_of_bag(self, training: Training) -> None:
        trees, draws = self._fitted_trees(), self._draw_counts()
        means = out_of_bag_means(trees, draws, training.X, self._category_counts(), self._n_threads())
        self._keep_out_of_bag(means)
        self.oob_score_, is_scored = np.nan, rows_to_score(means, training.sample_weight)
        if is_scored.any():
            y, predicted = training.y[is_scored], self._decide(means[is_scored])
            metric = self.oob_score if callable(self.oob_score) else self._default_metric
            self.oob_score_ = metric(y[:, 0], predicted[:, 0]) if self.n_outputs_ == 1 else metric(y, predicted)

    @abstractmethod
    def _keep_out_of_bag(self, means: NDArray[np.float64]) -> None: ...

    def _decide(self, means: NDArray[np.float64]) -> NDArray[Any]:
        """Return values or class numbers, a column per output."""
        return means

    def _fitted_trees(self) -> list[Tree]:
        return trees_of(self.estimators_)

    def _new_predictor(self) -> Predictor:
        self._check_members(self.estimators_, self.n_outputs_, self._class_counts())
        return super()._new_predictor()

    def apply(self, X: Any) -> NDArray[np.int64]:
        """Return the node number of each row's leaf in each tree, of shape (n_samples, n_estimators)."""
        return self._find_leaves(X)

    def decision_path(self, X: Any) -> tuple[Any, NDArray[np.intp]]:
        """Return a sparse matrix that marks the nodes each row passes, and where each tree's columns start."""
        return self._decision_paths(X), np.cumsum([0, *(len(tree.nodes) for tree in self._fitted_trees())])


class ForestClassifier(TreeClassifier, BaseForest):
    """Base of the forests that classify."""

    _parameter_constraints: ClassVar = _CONSTRAINTS | {
        "criterion": CLASSIFIER_CRITERIA,
        "class_weight": [StrOptions({"balanced_subsample", "balanced"}), dict, list, None],
    }
    _default_metric = staticmethod(accuracy_score)

    def _set_classes(self, classes: list[NDArray[Any]]) -> None:
        if self.oob_score and len(classes) > 1 and {len(each) for each in classes} != {2}:
            raise ValueError(
                "The type of target cannot be used to compute OOB estimates: several outputs need two classes each."
            )
        super()._set_classes(classes)

    def _has_targets_of(self, other: Any) -> bool:
        return super()._has_targets_of(other) and all(map(np.array_equal, self._class_lists(), other._class_lists()))

    def _balances_samples(self) -> bool:
        return self.bootstrap and self.class_weight == "balanced_subsample"

    def _balancing_weights(self, labels: NDArray[Any], weights: Weights) -> NDArray[np.float64]:
        return np.ones(len(labels)) if self._balances_samples() else balancing_weights(labels, weights)

    def _member_template(self) -> Any:
        template = super()._member_template()
        # As in scikit-learn, members predict class numbers.
        template._set_classes([np.arange(count, dtype=np.float64) for count in self._class_counts()])
        return template

    def _keep_out_of_bag(self, means: NDArray[np.float64]) -> None:
        self.oob_decision_function_ = means if self.n_outputs_ == 1 else np.stack(self._by_output(means), axis=-1)

    def _decide(self, means: NDArray[np.float64]) -> NDArray[Any]:
        return means.reshape(len(means), self.n_outputs_, -1).argmax(axis=2)


class ForestRegressor(TreeRegressor, BaseForest):
    """Base of the forests that regress."""

    _parameter_constraints: ClassVar = _CONSTRAINTS | {"criterion": REGRESSOR_CRITERIA}
    _default_metric = staticmethod(r2_score)

    def _keep_out_of_bag(self, means: NDArray[np.float64]) -> None:
        self.oob_prediction_ = means if self.n_outputs_ > 1 else means[:, 0]


def _progress_reporter(n_trees: int) -> Callable[[int], None]:
    lock, n_done = threading.Lock(), 0

    def report(n_more: int) -> None:
        nonlocal n_done
        with lock:
            n_done += n_more
            print(f"fastml: built {n_done} of {n_trees} trees", file=sys.stderr)

    return report
