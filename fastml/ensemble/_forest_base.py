"""What all forests share: fitting, members, out-of-bag estimates and proximities."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import MetaEstimatorMixin
from sklearn.exceptions import DataConversionWarning

from fastml._base.progress import Progress, Reporting
from fastml._base.tables import as_float_rows, check_size, read_table
from fastml._base.tree_models import (
    TREE_CONSTRAINTS,
    Training,
    TreeModel,
)
from fastml._base.warning import warn
from fastml._core.threads import map_tasks
from fastml._engines.distances.points import as_points
from fastml._engines.forests.out_of_bag import out_of_bag_means
from fastml._engines.forests.permuting import loss_rises
from fastml._engines.forests.proximity import proximities
from fastml._engines.trees.fitting import fit_trees
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import Interval, RealNotInt, as_configured_sparse, validates_parameters
from fastml.ensemble._members import GrowingEnsemble
from fastml.ensemble._sampling import (
    OOB_ATTRIBUTES,
    bootstrap_of,
    count_draws,
    draw_counts,
    rows_drawn,
    rows_not_drawn,
    rows_to_score,
)

FOREST_CONSTRAINTS = TREE_CONSTRAINTS | {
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


class BaseForest(Reporting, GrowingEnsemble, MetaEstimatorMixin, TreeModel):
    """Base of the forests."""

    estimator_params = ("criterion", *TREE_CONSTRAINTS)
    _member_class: ClassVar[Any]
    _default_metric: ClassVar[Any]
    bootstrap: bool
    oob_score: bool | Callable[..., float]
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
        self._check_sampling()
        n_kept = self._count_kept_members()
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            training = draft._read_training(X, y, sample_weight, self._categories if n_kept else None)
            draft._check_targets_match(self, n_kept)
            if n_kept < self.n_estimators or self.oob_score:
                draft._forget(*OOB_ATTRIBUTES)
            draft._add_members(n_kept, training, progress)
            if self.oob_score:
                draft._score_out_of_bag(training)
        return self

    def _check_sampling(self) -> None:
        if not self.bootstrap and self.max_samples is not None:
            raise ValueError(
                "`max_sample` cannot be set if `bootstrap=False`. "
                "Either switch to `bootstrap=True` or set `max_sample=None`."
            )
        if not self.bootstrap and self.oob_score:
            raise ValueError("Out of bag estimation only available if bootstrap=True")

    def _check_targets_match(self, earlier: Any, n_kept: int) -> None:
        if n_kept and not self._has_targets_of(earlier):
            raise ValueError("warm_start needs y to have the same outputs and classes as in the earlier fit.")

    @property
    def estimator(self) -> Any:
        """An unfitted tree of the members' class."""
        return self._member_class()

    def _accept_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        if y.shape[1:] == (1,):
            warn(
                "A column-vector y was passed when a 1d array was expected. "
                "Please change the shape of y to (n_samples,), for example using ravel().",
                DataConversionWarning,
            )
        return super()._accept_targets(y)

    def _has_targets_of(self, other: Any) -> bool:
        return bool(self.n_outputs_ == other.n_outputs_)

    def _add_members(self, n_kept: int, training: Training, progress: Progress) -> None:
        self.estimator_ = self.estimator
        if not (seeds := self._new_seeds(n_kept)):
            self._learn_from_members(n_kept, training)
            return
        problem = training.problem
        sampling = {
            "n_rows": problem.n_rows,
            "n_draws": count_draws(self.max_samples, problem.n_rows, training.weights) if self.bootstrap else None,
            "weights": training.weights.copy() if self.bootstrap and training.weights is not None else None,
            "kept_rows": training.kept_rows,
            "n_given": len(training.y),
        }
        template, bootstrap = self._member_template(training), bootstrap_of(sampling)

        def keep(model: Self, trees: list[Tree]) -> None:
            pairs = zip(seeds, trees, strict=False)
            members = [template._with_tree(tree, random_state=seed, _sampling=sampling) for seed, tree in pairs]
            model._extend_members(n_kept, estimators_=members)
            model._learn_from_members(n_kept, training)

        trees = fit_trees(
            problem,
            self._rules(problem, is_random=self.estimator_.splitter == "random", is_exact=False),
            seeds,
            n_threads=self._n_threads(),
            bootstrap=bootstrap and bootstrap._replace(balances_classes=self._balances_samples()),
            ccp_alpha=self.ccp_alpha,
            report=progress.start(len(seeds), "tree", keep),
        )
        keep(self, trees)

    @abstractmethod
    def _learn_from_members(self, n_kept: int, training: Training) -> None: ...

    def _member_template(self, training: Training) -> Any:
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
        trees, draws = self._predictor().trees, self._draw_counts()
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

    def _new_predictor(self) -> Predictor:
        self._check_members(self.estimators_, self.n_outputs_, self._class_counts())
        return super()._new_predictor()

    def apply(self, X: Any) -> NDArray[np.int64]:
        """Return the node number of each row's leaf in each tree, of shape (n_samples, n_estimators)."""
        return self._find_leaves(X)

    def decision_path(self, X: Any) -> tuple[Any, NDArray[np.intp]]:
        """Return a sparse matrix that marks the nodes each row passes, and where each tree's columns start."""
        return self._decision_paths(X), np.cumsum([0, *(len(tree.nodes) for tree in self._fitted_trees())])

    def proximity(self, X: Any, Y: Any = None) -> Any:
        """Return the share of the trees in which each row of X is in the same leaf as each row of Y.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
        Y : the same, of shape (n_others, n_features), default=None
            None means X.

        Returns
        -------
        CSR matrix of shape (n_rows, n_others)
            Only pairs that meet are stored. Over 2**30 of those are refused.
        """
        for each in (X, Y):
            check_size(each)
        leaves, n_nodes = self._find_leaves(X), [len(tree.nodes) for tree in self._fitted_trees()]
        other_leaves = leaves if Y is None else self._find_leaves(Y)
        return as_configured_sparse(proximities(leaves, other_leaves, n_nodes, self._n_threads()))

    def oob_permutation_importance(self, X: Any, y: Any, sample_weight: Any = None) -> NDArray[np.float64]:
        """Return how much worse the trees predict the rows that they did not draw when each feature is shuffled.

        Unlike `feature_importances_`, this doesn't favour features with many values. It needs `bootstrap`.
        The shuffles follow from the trees' seeds, so each call gives the same answer.

        Parameters
        ----------
        X, y, sample_weight
            What `fit` was given, in the same order.

        Returns
        -------
        ndarray of shape (n_features,)
            The fall in accuracy, or the rise in mean squared error, as a mean over the trees.
        """
        self._predictor()
        X = as_float_rows(read_table(self, X, self._categories)[0])
        n_rows, has_classes = X.shape[0], bool(self._class_counts())
        y, weights = self._read_scored_rows(X, y, sample_weight, "y")
        y, points = np.ascontiguousarray(self._in_members_terms(y), np.float64), as_points(X)

        def score(member: Any) -> NDArray[np.float64] | None:
            rows = rows_not_drawn(getattr(member, "_sampling", None), member.random_state, n_rows)
            if len(rows := rows[weights[rows] > 0]) < 2:
                return None
            tree = member._tree.with_values(self._decide_alone(member._tree.values))
            return loss_rises(tree, points, y, weights, rows, has_classes, member.random_state)

        rises = [each for each in map_tasks(score, self.estimators_, self._n_threads()) if each is not None]
        if not rises:
            raise ValueError("No tree has two rows that it did not draw.")
        return np.mean(rises, axis=0)

    def _in_members_terms(self, y: NDArray[Any]) -> NDArray[Any]:
        return y

    def _decide_alone(self, values: NDArray[np.float64]) -> NDArray[Any]:
        """As `_decide`, for one tree's values."""
        return values
