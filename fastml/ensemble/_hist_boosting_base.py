"""Fitting histogram gradient boosting, with its early stopping."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.utils import resample
from sklearn.utils.validation import check_is_fitted

from fastml._base.progress import Progress
from fastml._engines.boosting.fitting import Boosting
from fastml._engines.boosting.state import Rules
from fastml._engines.trees.packing import pack_tree, unpack_tree
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import Interval, RealNotInt, StrOptions, take_rows, validates_parameters
from fastml._sklearn_trees import to_histogram_predictor
from fastml.ensemble._boosting_base import BOOSTING_CONSTRAINTS, MAX_VALUE_BINS, BaseBoosting
from fastml.ensemble._boosting_rows import Labelled, Split

HIST_CONSTRAINTS = BOOSTING_CONSTRAINTS | {
    "learning_rate": [Interval(Real, 0, None, closed="neither")],
    "max_iter": [Interval(Integral, 1, None, closed="left")],
    "min_samples_leaf": [Interval(Integral, 1, None, closed="left")],
    "max_features": [Interval(RealNotInt, 0, 1, closed="right")],
    "max_bins": [Interval(Integral, 2, MAX_VALUE_BINS, closed="both")],
    "early_stopping": [StrOptions({"auto"}), "boolean"],
    "scoring": [str, callable, None],
    "n_iter_no_change": [Interval(Integral, 1, None, closed="left")],
    "validation_fraction": [
        Interval(RealNotInt, 0, 1, closed="neither"),
        Interval(Integral, 1, None, closed="left"),
        None,
    ],
}
type Judge = Callable[[], float]
_MANY_ROWS = 10_000  # With more, early stopping is on by default, and a scorer sees only this many training rows.
_MIN_HESSIAN = 1e-3
_MAX_STEP = (4.0, 10.0)  # In log-odds or logarithms, before the learning rate: 1 after it, within this range.


class BaseHistBoosting(BaseBoosting):
    """Base of the histogram interface. Trees are kept round by round, with the learning rate in their values."""

    max_iter: int
    min_samples_leaf: int
    max_features: float
    max_bins: int
    early_stopping: bool | str
    scoring: Any
    n_iter_no_change: int
    _trees: list[Tree]

    @validates_parameters
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Add trees until `max_iter` rounds are done, or early stopping ends them.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            NaN, None and null are missing values. Infinities are values like any other.
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), default=None
            Not negative. Rows of weight zero have no effect.
        X_val, y_val, sample_weight_val : like the above, default=None
            Rows for early stopping, in place of a share of X.

        Returns
        -------
        self
        """
        continues = self._continues()
        validation = {"X_val": X_val, "y_val": y_val, "sample_weight_val": sample_weight_val}
        with self._refitting_in_steps(X, y, sample_weight=sample_weight, **validation) as (draft, progress):
            own = draft._read_fit(X, y, sample_weight, continues)
            more = draft._read_validation(X_val, y_val, sample_weight_val)
            draft._boost(own, more, continues, progress)
        return self

    def _continues(self) -> bool:
        continues = self.warm_start and "_trees" in vars(self)
        if continues and self.max_iter < self.n_iter_:
            raise ValueError(
                f"max_iter={self.max_iter} must be larger than or equal to n_iter_={self.n_iter_} when warm_start==True"
            )
        return continues

    def _boost(self, own: Labelled, more: Labelled | None, continues: bool, progress: Progress) -> None:
        if more and not self.early_stopping:
            raise ValueError("X_val and y_val are passed to fit while at the same time early_stopping is False.")
        n_rows = len(own.y) if own.weights is None else int(np.count_nonzero(own.weights))
        self._decide_on_early_stopping(n_rows, has_more=bool(more))
        split = self._split(own, more, self.do_early_stopping_)
        y, weights = split.training_targets()
        if not continues:
            self._begin(self._best_constant(y, weights))

        def start() -> tuple[Boosting, list[Judge]]:
            rules = self._rules(split.n_training, 1.0 if weights is None else weights.mean())
            boosting = self._start(split, rules, self.max_bins, self._needs_loss(), continues)
            return boosting, self._judges(split, boosting) if self.do_early_stopping_ else []

        self._run_rounds(start, continues, progress)

    def _decide_on_early_stopping(self, n_rows: int, *, has_more: bool) -> None:
        is_automatic = self.early_stopping == "auto"
        self.do_early_stopping_ = (n_rows > _MANY_ROWS or has_more) if is_automatic else bool(self.early_stopping)

    def _begin(self, baseline: NDArray[np.float64]) -> None:
        self._trees, self._baseline = [], baseline
        self.train_score_ = self.validation_score_ = np.empty(0)

    def _needs_loss(self) -> bool:
        return (self.do_early_stopping_ and self.scoring == "loss") or bool(self.verbose)

    def _run_rounds(
        self, start: Callable[[], tuple[Boosting, list[Judge]]], continues: bool, progress: Progress
    ) -> None:
        def keep(model: Self, _state: None = None) -> None:
            model._trees = list(self._trees)
            model.train_score_, model.validation_score_ = map(np.array, histories)

        rounds = range(len(self._trees) // self.n_trees_per_iteration_, self.max_iter)
        report = progress.start(len(rounds), "round", keep)
        uses_loss = self.do_early_stopping_ and self.scoring == "loss"
        boosting, judges = start()
        self._trees, histories = list(self._trees), [self.train_score_.tolist(), self.validation_score_.tolist()]

        # A target in small units must not look converged from the start.
        has_units = uses_loss and self._loss_name in ("squared_error", "absolute_error", "quantile")

        def take_scores() -> None:
            for history, judge in zip(histories, judges, strict=False):
                history.append(judge())

        if not continues:
            take_scores()
        for index in rounds:
            self._trees += boosting.add_round(self._round_seed(index))
            take_scores()
            unit = min(-histories[0][0], 1.0) if has_units else 1.0
            is_done = bool(judges) and self._should_stop(histories[len(judges) - 1], unit)
            if report:
                is_done |= report(is_last=is_done, loss=boosting.training_loss() if self.verbose else None)
            if is_done:
                break
        keep(self)
        self._cache.clear()

    def _rules(self, n_training: int, mean_weight: float) -> Rules:
        min_leaf = min(self.min_samples_leaf, n_training)
        # Light weights or small counts would otherwise forbid every split.
        unit = mean_weight * (math.exp(self._baseline[0]) if self._loss_name == "poisson" else 1.0)
        # For a rare class or a huge count, a Newton step overshoots by orders of magnitude and never recovers.
        max_step = min(max(1 / self.learning_rate, _MAX_STEP[0]), _MAX_STEP[1])
        return self._new_rules(
            n_training,
            min_leaf,
            min_samples_split=2 * min_leaf,
            min_hessian=_MIN_HESSIAN * min(unit, 1.0),
            feature_fraction=self.max_features,
            max_step=max_step if self._loss.has_curvature else math.inf,
        )

    @staticmethod
    def _loss_judges(boosting: Boosting, has_validation: bool) -> list[Judge]:
        return [lambda: -boosting.training_loss(), lambda: -boosting.validation_loss()][: 1 + has_validation]

    def _judges(self, split: Split, boosting: Boosting) -> list[Judge]:
        """Return what gives the current training score, and the validation score if there is one."""
        if self.scoring == "loss":
            return self._loss_judges(boosting, split.has_validation)
        scorer, n_training = check_scoring(self, self.scoring), split.n_training

        def judge_on(places: NDArray[np.intp], table: Labelled) -> Judge:
            if is_classifier(self) and table is split.own:  # Many metrics refuse labels that lack a class.
                labels, examples = np.unique(split.y[:n_training], return_index=True)
                places = np.append(places, examples[~np.isin(labels, split.y[places])])
            X = table.given if table is split.more else take_rows(table.given, split.rows.original(places))
            y = vars(self)["classes_"][split.y[places]] if is_classifier(self) else split.y[places]
            options = {} if split.weights is None else {"sample_weight": split.weights[places]}

            def judge() -> float:
                self._cache["known_scores"] = X, boosting.raw.T[places]
                return scorer(self, X, y, **options)

            return judge

        shown = np.arange(n_training)
        if n_training > _MANY_ROWS:
            labels = split.y[:n_training] if is_classifier(self) else None
            shown = resample(
                shown, n_samples=_MANY_ROWS, replace=False, stratify=labels, random_state=self._random_seed
            )
        judges = [judge_on(shown, split.own)]
        if split.has_validation:
            judges.append(judge_on(np.arange(n_training, len(split.y)), split.more or split.own))
        return judges

    def _should_stop(self, scores: list[float], unit: float = 1.0) -> bool:
        if len(scores) <= self.n_iter_no_change:
            return False
        to_beat = scores[-self.n_iter_no_change - 1] + self.tol * unit
        return not max(scores[-self.n_iter_no_change :]) > to_beat

    def _raw_predict(self, X: Any) -> NDArray[np.float64]:
        # While fitting, a scorer asks for rows whose scores the loop already has.
        known = vars(self).get("_cache", {}).get("known_scores")
        if known and known[0] is X:
            return known[1].copy()
        return np.tile(self._baseline, (np.shape(X)[0], 1)) if known and not self._trees else super()._raw_predict(X)

    def _fitted_trees(self) -> list[Tree]:
        return self._trees

    def _predictor_source(self) -> Any:
        return len(self._trees)

    def _new_predictor(self) -> Predictor:
        return Predictor(self._trees, self._category_counts(), self.n_trees_per_iteration_)

    @property
    def n_iter_(self) -> int:
        """The number of rounds."""
        check_is_fitted(self, "_trees")
        return len(self._trees) // self.n_trees_per_iteration_

    @property
    def _predictors(self) -> list[list[Any]]:
        """What shap reads, as is the next."""
        copies, step = list(map(to_histogram_predictor, self._predictor().trees)), self.n_trees_per_iteration_
        return [copies[first : first + step] for first in range(0, len(copies), step)]

    @property
    def _baseline_prediction(self) -> NDArray[np.float64]:
        return self._baseline[None].copy()

    def _own_routing(self) -> Any:
        requests = super()._own_routing()
        requests.fit.add_auto_request("X_val", "y_val", "sample_weight_val")
        return requests

    def _plain_state(self) -> dict[str, Any]:
        state = super()._plain_state()
        return state | {"_trees": list(map(pack_tree, state["_trees"]))} if "_trees" in state else state

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state | {"_trees": list(map(unpack_tree, state["_trees"]))} if "_trees" in state else state)
