"""Fitting Friedman's gradient boosting, whose trees are CART regressors."""

import collections
import math
from abc import abstractmethod
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import MetaEstimatorMixin, clone

from fastml._base.progress import Progress
from fastml._base.tree_backed import count_features, count_rows, trees_of
from fastml._base.tree_models import TREE_CONSTRAINTS
from fastml._base.warning import warn
from fastml._engines.boosting.fitting import Boosting
from fastml._engines.boosting.state import Rules
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import Interval, StrOptions, take_rows, validates_own_parameters
from fastml.ensemble._boosting_base import BOOSTING_CONSTRAINTS, MAX_VALUE_BINS, BaseBoosting
from fastml.ensemble._boosting_rows import Split
from fastml.ensemble._members import MemberSequence
from fastml.tree import DecisionTreeRegressor

CLASSIC_CONSTRAINTS = {
    **TREE_CONSTRAINTS,
    **BOOSTING_CONSTRAINTS,
    "learning_rate": [Interval(Real, 0.0, None, closed="left")],
    "n_estimators": [Interval(Integral, 1, None, closed="left")],
    "criterion": [StrOptions({"deprecated", "friedman_mse", "squared_error"})],
    "validation_fraction": [Interval(Real, 0.0, 1.0, closed="neither")],
    "n_iter_no_change": [Interval(Integral, 1, None, closed="left"), None],
}
_OOB_ATTRIBUTES = ("oob_scores_", "oob_improvement_", "oob_score_")
Monitor = Callable[[int, Any, dict[str, Any]], bool]


class BaseClassicBoosting(MemberSequence, MetaEstimatorMixin, BaseBoosting):
    """Base of the classic interface. Its trees leave the learning rate to the model."""

    n_estimators: int
    min_samples_split: float
    min_samples_leaf: float
    min_weight_fraction_leaf: float
    min_impurity_decrease: float
    max_features: float | str | None
    ccp_alpha: float
    init: Any
    n_iter_no_change: int | None
    train_score_: NDArray[np.float64]
    _init: Any  # The fitted `init`.

    @abstractmethod
    def _scores_from(self, estimator: Any, X: Any) -> NDArray[np.float64]: ...

    @abstractmethod
    def _constant_estimator(self) -> Any: ...

    @validates_own_parameters
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        monitor: Monitor | None = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Add trees until `n_estimators` rounds are done, or early stopping ends them.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            NaN, None and null are missing values. Infinities are values like any other.
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), default=None
            Not negative. Rows of weight zero have no effect.
        monitor : callable, default=None
            Called after round `i` as `monitor(i, model, state)`; True stops the fit. `state` holds
            the training rows' `y`, `sample_weight` and `raw_predictions`.
        X_val, y_val, sample_weight_val : like the first three, default=None
            Rows for early stopping, in place of a share of X. They need `n_iter_no_change`.

        Returns
        -------
        self
        """
        continues = self.warm_start and len(getattr(self, "estimators_", ())) > 0
        if continues and self.n_estimators < len(self.estimators_):
            raise ValueError(
                f"n_estimators={self.n_estimators} must be larger or equal to "
                f"estimators_.shape[0]={len(self.estimators_)} when warm_start==True"
            )
        validation = {"X_val": X_val, "y_val": y_val, "sample_weight_val": sample_weight_val}
        with self._refitting_in_steps(X, y, sample_weight=sample_weight, **validation) as (draft, progress):
            own = draft._read_fit(X, y, sample_weight, continues)
            more = draft._read_validation(X_val, y_val, sample_weight_val)
            if more and self.n_iter_no_change is None:
                raise ValueError("X_val and y_val are for early stopping, which needs n_iter_no_change to be set.")
            draft._boost(draft._split(own, more, self.n_iter_no_change is not None), monitor, continues, progress)
        return self

    def _boost(self, split: Split, monitor: Monitor | None, continues: bool, progress: Progress) -> None:
        self.max_features_ = count_features(self.max_features, self.n_features_in_)
        if not continues:
            self._begin(split)

        def keep(model: Self, _state: None = None) -> None:
            model.estimators_ = np.fromiter(members, object).reshape(-1, self.n_trees_per_iteration_)
            model.n_estimators_, model.train_score_ = len(losses), np.array(losses)
            if self.subsample < 1 or "oob_score_" in vars(self):
                model.oob_scores_, model.oob_improvement_ = np.array(out_of_bag), np.array(improvements)
                model.oob_score_ = out_of_bag[-1]

        report = progress.start(self.n_estimators - len(self.estimators_), "round", keep)
        rules = self._rules(split.n_training)
        boosting = self._start(split, rules, MAX_VALUE_BINS, True, continues)
        template, n_kept = self._member_template(), len(self.estimators_)
        members, losses = list(self.estimators_.flat), self.train_score_[:n_kept].tolist()
        # scikit-learn reports these two losses whole, and the others halved.
        factor = 2 if self._loss_name in ("squared_error", "binomial") else 1
        out_of_bag, improvements = (
            getattr(self, name, np.zeros(n_kept))[:n_kept].tolist() for name in _OOB_ATTRIBUTES[:2]
        )
        last_left_out = out_of_bag[-1] if n_kept and "oob_score_" in vars(self) else factor * boosting.training_loss()
        recent: collections.deque[float] = collections.deque(maxlen=self.n_iter_no_change)
        for index in range(n_kept, self.n_estimators):
            members += map(template._with_tree, boosting.add_round(self._round_seed(index)))
            losses.append(factor * boosting.training_loss())
            out_of_bag.append(factor * boosting.left_out_loss() if self.subsample < 1 else 0.0)
            improvements.append(last_left_out - out_of_bag[-1] if self.subsample < 1 else 0.0)
            last_left_out = out_of_bag[-1]
            is_done = False
            if monitor:
                keep(self)
                is_done = bool(monitor(index, self, _state_of(split, boosting)))
                rules.learning_rate = self.learning_rate  # A monitor may change it.
            if split.has_validation:
                loss = factor * boosting.validation_loss()
                is_done |= len(recent) == self.n_iter_no_change and not loss + self.tol < max(recent)
                recent.append(loss)
            if report:
                is_done |= report(is_last=is_done, loss=losses[-1])
            if is_done:
                break
        keep(self)

    def _draw_seed(self) -> int:
        return int(self.random_state) if isinstance(self.random_state, Integral) else super()._draw_seed()

    def _begin(self, split: Split) -> None:
        self._forget(*_OOB_ATTRIBUTES)
        self.estimators_, self.train_score_ = np.empty((0, self.n_trees_per_iteration_), object), np.empty(0)
        self._init, self._baseline = self.init, np.zeros(self.n_trees_per_iteration_)
        if self.init is None:
            self._baseline = self._best_constant(*split.training_targets())
        elif not isinstance(self.init, str):
            self._init, (X, _, y, weights) = clone(self.init, safe=False), split.own
            if split.has_validation and not split.more:
                rows = np.delete(np.arange(len(y)), split.rows.original(np.arange(split.n_training, len(split.y))))
                X, y, weights = take_rows(X, rows), y[rows], None if weights is None else weights[rows]
            try:
                self._init.fit(X, y.astype(np.float64), **({} if weights is None else {"sample_weight": weights}))
            except (TypeError, ValueError) as error:
                if weights is None or "sample_weight" not in str(error):
                    raise
                name = type(self.init).__name__
                raise ValueError(f"The initial estimator {name} does not support sample weights.") from error

    def _rules(self, n_rows: int) -> Rules:
        min_leaf = count_rows(self.min_samples_leaf, n_rows)
        return self._new_rules(
            n_rows,
            min_leaf,
            min_samples_split=max(count_rows(self.min_samples_split, n_rows), 2 * min_leaf),
            min_hessian_fraction=self.min_weight_fraction_leaf,
            min_gain_fraction=self.min_impurity_decrease,
            ccp_alpha=self.ccp_alpha,
            max_features=min(self.max_features_, self.n_features_in_),
            feature_fraction=1.0,
            max_step=math.inf,
            is_classic=True,
        )

    def _member_template(self) -> Any:
        names = TREE_CONSTRAINTS.keys() - {"monotonic_cst", "random_state"}
        template = DecisionTreeRegressor(**{name: getattr(self, name) for name in sorted(names)})
        inherited = ("n_features_in_", "max_features_", "is_categorical_", "_categories")
        template.__dict__.update({name: getattr(self, name) for name in inherited}, n_outputs_=1)
        return template

    @property
    def init_(self) -> Any:
        """What gives the predictions to start from."""
        self._predictor()
        return self._constant_estimator() if self._init is None else self._init

    def _initial_scores(self, X: Any) -> NDArray[np.float64]:
        if self._init is None or isinstance(self._init, str):
            return self._baseline
        scores = self._scores_from(self._init, X)
        if scores.shape[1:] != self._baseline.shape or not np.isfinite(scores).all():
            raise ValueError(f"init must give finite predictions with {len(self._baseline)} score(s) per row.")
        return scores

    def _fitted_trees(self) -> list[Tree]:
        return trees_of(np.ravel(self.estimators_).tolist())

    def _predictor_source(self) -> Any:
        return self._fitted_trees(), self.learning_rate

    def _new_predictor(self) -> Predictor:
        if np.shape(self.estimators_)[1:] != (self.n_trees_per_iteration_,):
            raise ValueError(f"estimators_ must have {self.n_trees_per_iteration_} column(s).")
        self._check_members(np.ravel(self.estimators_), 1, [])
        shrunk = [tree.with_values(tree.values * self.learning_rate) for tree in self._fitted_trees()]
        return Predictor(shrunk, self._category_counts(), self.n_trees_per_iteration_)

    def _compute_partial_dependence_recursion(self, grid: Any, target_features: Any) -> NDArray[np.float64]:
        if self.init is not None:
            warn("Using recursion method with a non-constant init predictor leaves out that predictor's part.")
        return super()._compute_partial_dependence_recursion(grid, target_features)


def _state_of(split: Split, boosting: Boosting) -> dict[str, Any]:
    y, weights = split.training_targets()
    return {"y": y, "sample_weight": weights, "raw_predictions": boosting.raw.T[: split.n_training].copy()}
