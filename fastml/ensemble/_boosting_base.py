"""What both interfaces to gradient boosting share: preparing a fit, and turning scores into predictions."""

from abc import abstractmethod
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import check_random_state

from fastml._base.columns import is_frame
from fastml._base.progress import Reporting
from fastml._base.tables import check_size, read_table
from fastml._base.targets import (
    Weights,
    encode_labels,
    number_labels,
    read_single_target,
    read_weights,
    rows_with_weight,
)
from fastml._base.tree_backed import TreeBacked
from fastml._core.losses import LOSSES, Loss, probabilities_to_scores
from fastml._core.quantiles import quantile_of
from fastml._engines.boosting.columns import Rows
from fastml._engines.boosting.fitting import Boosting
from fastml._engines.boosting.state import Rules
from fastml._engines.boosting.workspace import Task
from fastml._engines.linear.deciding import logistic, softmax
from fastml._engines.trees.problem import Matrix, by_row
from fastml._sklearn_bridge import Interval, StrOptions, check_monotonic_constraints
from fastml.ensemble._boosting_rows import Labelled, Split, hold_out

BOOSTING_CONSTRAINTS: dict[str, list[Any]] = {
    "max_depth": [Interval(Integral, 1, None, closed="left"), None],
    "max_leaf_nodes": [Interval(Integral, 2, None, closed="left"), None],
    "subsample": [Interval(Real, 0, 1, closed="right")],
    "l2_regularization": [Interval(Real, 0, None, closed="left")],
    "monotonic_cst": ["array-like", dict, None],
    "interaction_cst": [list, tuple, StrOptions({"pairwise", "no_interactions"}), None],
    "categorical_features": ["array-like", StrOptions({"from_dtype"}), None],
    "tol": [Interval(Real, 0, None, closed="left")],
    "warm_start": ["boolean"],
    "verbose": ["verbose"],
    "random_state": ["random_state"],
}
MAX_VALUE_BINS = 255
_PATH_FEATURES = {"no_interactions": 1, "pairwise": 2}
_NEEDS_COUNTS = "loss='poisson' requires non-negative y and sum(y) > 0."


class BaseBoosting(Reporting, TreeBacked):
    """Base of the gradient-boosted models. A row has `n_trees_per_iteration_` raw scores."""

    _takes_infinities: ClassVar = True
    loss: str
    learning_rate: float
    max_depth: int | None
    max_leaf_nodes: int | None
    subsample: float
    l2_regularization: float
    monotonic_cst: Any
    interaction_cst: Any
    validation_fraction: float | None
    tol: float
    warm_start: bool
    n_trees_per_iteration_: int
    _loss_name: str
    _baseline: NDArray[np.float64]
    _random_seed: int

    @abstractmethod
    def _learn_targets(self, y: NDArray[Any], weights: Weights, continues: bool) -> tuple[NDArray[Any], Weights]:
        """Set the loss's name and the number of scores. Return y encoded, and the weights with any class weights."""

    @abstractmethod
    def _encode_targets(self, y: NDArray[Any]) -> NDArray[Any]: ...

    @abstractmethod
    def _best_constant(self, y: NDArray[Any], weights: Weights) -> NDArray[np.float64]: ...

    def _quantile(self) -> float:
        return 0.5

    @property
    def _loss(self) -> Loss:
        return LOSSES[self._loss_name]

    def _read_fit(self, X: Any, y: Any, sample_weight: Any, continues: bool) -> Labelled:
        matrix = self._read_features(X, self._categories if continues else None)
        y = read_single_target(self, y, matrix.shape[0], numeric=not is_classifier(self))
        y, weights = self._learn_from(y, read_weights(sample_weight, matrix), continues)
        return Labelled(self._as_given(X, matrix), matrix, y, weights)

    def _learn_from(self, y: NDArray[Any], weights: Weights, continues: bool) -> tuple[NDArray[Any], Weights]:
        """Do as `_learn_targets`, and draw the fit's seed."""
        earlier_loss = vars(self).get("_loss_name")
        y, weights = self._learn_targets(y, weights, continues)
        if not continues:
            self._random_seed = self._draw_seed()
        elif LOSSES[str(earlier_loss)].link is not self._loss.link:
            raise ValueError(f"warm_start cannot change to loss={self.loss!r}, whose scores have another meaning.")
        return y, weights

    def _draw_seed(self) -> int:
        """Draw as scikit-learn does, so that the same rows are held out."""
        return int(check_random_state(self.random_state).randint(2**32 - 1, dtype=np.uint64))

    def _read_validation(self, X: Any, y: Any, sample_weight: Any) -> Labelled | None:
        if X is None and y is None:
            return None
        if X is None or y is None:
            given, lacking = ("X_val", "y_val") if y is None else ("y_val", "X_val")
            raise ValueError(f"{given} is provided, but {lacking} was not provided.")
        check_size(X)
        matrix = read_table(self, X, self._categories)[0]
        y = self._encode_targets(read_single_target(self, y, matrix.shape[0], numeric=not is_classifier(self)))
        return Labelled(self._as_given(X, matrix), matrix, y, read_weights(sample_weight, matrix))

    def _as_given(self, X: Any, matrix: Matrix) -> Any:
        """Return X in a form that other estimators take, and whose rows can be picked."""
        if is_frame(X) or self._categories:
            return X
        return X if scipy.sparse.issparse(X) and X.format in ("csr", "csc") else matrix

    def _split(self, own: Labelled, more: Labelled | None, stops_early: bool) -> Split:
        order: NDArray[Any] | None = rows_with_weight(own.weights)
        n_training = len(own.y if order is None else order)
        if stops_early and more is None and self.validation_fraction is not None:
            labels = (own.y if order is None else own.y[order]) if is_classifier(self) else None
            places, n_training = hold_out(n_training, self.validation_fraction, labels, self._random_seed)
            order = places if order is None else order[places]
        return Split(own, more, order, n_training)

    def _new_rules(self, n_rows: int, min_samples_leaf: int, **more: Any) -> Rules:
        max_depth = min(self.max_depth or n_rows, n_rows)
        return Rules(
            max_leaves=max(1, min(self.max_leaf_nodes or n_rows, n_rows // min_samples_leaf, 2 ** min(max_depth, 31))),
            is_best_first=self.max_leaf_nodes is not None,
            max_depth=max_depth,
            min_samples_leaf=min_samples_leaf,
            l2=self.l2_regularization,
            learning_rate=self.learning_rate,
            **_read_interactions(self.interaction_cst, self.n_features_in_),
            **more,
        )

    def _read_directions(self) -> NDArray[Any]:
        if self.monotonic_cst is not None and self.n_trees_per_iteration_ > 1:
            raise ValueError("monotonic constraints are not supported for multiclass classification.")
        directions = check_monotonic_constraints(self, self.monotonic_cst)
        if directions.ndim != 1:
            raise ValueError(f"monotonic_cst must have one entry per feature, but has shape {directions.shape}.")
        self._refuse_monotonic_categories(directions)
        return directions

    def _start(self, split: Split, rules: Rules, max_bins: int, needs_loss: bool, continues: bool) -> Boosting:
        task = self._task(split.rows, split.y, split.weights, max_bins, needs_loss)
        boosting = Boosting(task, rules, self._n_threads())
        boosting.raw.T[:] = self._scores_at_start(split, continues)
        boosting.start()
        return boosting

    def _task(self, rows: Rows, y: NDArray[Any], weights: Weights, max_bins: int, needs_loss: bool) -> Task:
        return Task(
            rows=rows,
            targets=y,
            weights=weights,
            is_categorical=self._category_counts() >= 0,
            directions=self._read_directions(),
            loss=self._loss,
            quantile=self._quantile(),
            n_columns=self.n_trees_per_iteration_,
            max_bins=max_bins,
            subsample=self.subsample,
            needs_loss=needs_loss,
        )

    def _scores_at_start(self, split: Split, continues: bool) -> NDArray[np.float64]:
        def scores_of(table: Labelled) -> NDArray[np.float64]:
            start = self._initial_scores(table.given)
            if not continues:
                return start
            rows = by_row(table.X)
            return self._predictor().sum_values(rows, True, self._n_threads(), start)

        scores = scores_of(split.own)
        if scores.ndim > 1:
            scores = split.arrange(scores, None if split.more is None else scores_of(split.more))
        return scores

    def _round_seed(self, index: int) -> int:
        return self._random_seed << 30 | index

    def _initial_scores(self, X: Any) -> NDArray[np.float64]:
        """Return a row of scores for all rows, or one for each."""
        return self._baseline

    def _raw_predict(self, X: Any) -> NDArray[np.float64]:
        predictor = self._predictor()
        return predictor.sum_values(*read_table(self, X, self._categories), self._n_threads(), self._initial_scores(X))

    def _staged_scores(self, X: Any) -> Iterator[NDArray[np.float64]]:
        predictor = self._predictor()
        rows = read_table(self, X, self._categories)
        yield from predictor.staged_sums(*rows, self._n_threads(), self._initial_scores(X))

    def _compute_partial_dependence_recursion(self, grid: Any, target_features: Any) -> NDArray[np.float64]:
        """The hook that `sklearn.inspection.partial_dependence` calls. It expects no initial score."""
        each = self._partial_dependences(grid, target_features)
        return each.reshape(-1, self.n_trees_per_iteration_, each.shape[-1]).sum(axis=0)


class BoostedRegressor(RegressorMixin, BaseBoosting):
    """Predictions from one score."""

    def _learn_targets(self, y: NDArray[Any], weights: Weights, continues: bool) -> tuple[NDArray[Any], Weights]:
        self._loss_name, self.n_trees_per_iteration_ = self.loss, 1
        if self.loss == "poisson" and not (y if weights is None else y[weights > 0]).any():
            raise ValueError(_NEEDS_COUNTS)
        return self._encode_targets(y), weights

    def _encode_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        if self.loss == "gamma" and y.min() <= 0:
            raise ValueError("loss='gamma' requires strictly positive y.")
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(_NEEDS_COUNTS)
        return y

    def _best_constant(self, y: NDArray[Any], weights: Weights) -> NDArray[np.float64]:
        if not self._loss.is_smooth:
            share = self._quantile() if self.loss == "quantile" else 0.5
            return np.array([quantile_of(y, weights, share, interpolates=weights is None)])
        # Around one of the values, so that a constant target is met exactly.
        mean = (
            y[0] + np.average(y - y[0], weights=weights)
            if self.loss == "squared_error"
            else np.average(y, None, weights)
        )
        return self._loss.link(np.array([mean or (np.finfo(float).tiny if self.loss == "poisson" else 0.0)]))

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Return a prediction per row."""
        scores = self._raw_predict(X)
        return self._loss.inverse_link(scores[:, 0])

    def staged_predict(self, X: Any) -> Iterator[NDArray[np.float64]]:
        """Yield the predictions after each round."""
        return (self._loss.inverse_link(scores[:, 0]) for scores in self._staged_scores(X))


class BoostedClassifier(ClassifierMixin, BaseBoosting):
    """Labels and probabilities from a score per class, or from one for the second of two."""

    classes_: NDArray[Any]

    def _learn_targets(self, y: NDArray[Any], weights: Weights, continues: bool) -> tuple[NDArray[Any], Weights]:
        if not continues:
            labels, (self.classes_,) = encode_labels(y[:, None])
        self.n_classes_ = n_classes = len(self.classes_)
        if self.loss == "exponential" and n_classes > 2:
            raise ValueError(
                "loss='exponential' is only suitable for a binary classification problem, "
                f"but y has {n_classes} classes. Use loss='log_loss'."
            )
        self.n_trees_per_iteration_ = n_classes if n_classes > 2 else 1
        self._loss_name = "multinomial" if n_classes > 2 else "binomial" if self.loss == "log_loss" else self.loss
        return self._encode_targets(y) if continues else labels[:, 0].astype(np.min_scalar_type(n_classes)), weights

    def _encode_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        return number_labels(y, self.classes_)

    def _best_constant(self, y: NDArray[Any], weights: Weights) -> NDArray[np.float64]:
        totals = np.bincount(y, weights, max(self.n_classes_, 2))
        return probabilities_to_scores(self._loss, totals / totals.sum())

    def _labels_of(self, scores: NDArray[np.float64]) -> NDArray[Any]:
        return self.classes_.take(scores.argmax(axis=1) if self.n_classes_ > 2 else scores[:, 0] > 0, mode="clip")

    def _probabilities_of(self, scores: NDArray[np.float64], *, takes_logs: bool = False) -> NDArray[np.float64]:
        """The scores are spoilt."""
        if self._loss.odds_factor != 1:
            scores *= self._loss.odds_factor
        return (logistic if self.n_classes_ == 2 else softmax)(scores, self._n_threads(), takes_logs=takes_logs)

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Return raw scores of shape (n_samples, n_classes), or for two classes the second's, of shape (n_samples,)."""
        scores = self._raw_predict(X)
        return scores if self.n_classes_ > 2 else scores[:, 0]

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class of each row."""
        return self._labels_of(self._raw_predict(X))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return probabilities of shape (n_samples, n_classes)."""
        return self._probabilities_of(self._raw_predict(X))

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the logarithms of `predict_proba`, which stay finite where that is zero."""
        return self._probabilities_of(self._raw_predict(X), takes_logs=True)

    def staged_predict(self, X: Any) -> Iterator[NDArray[Any]]:
        """Yield `predict` after each round."""
        return map(self._labels_of, self._staged_scores(X))

    def staged_predict_proba(self, X: Any) -> Iterator[NDArray[np.float64]]:
        """Yield `predict_proba` after each round."""
        return map(self._probabilities_of, self._staged_scores(X))


def _read_interactions(constraints: Any, n_features: int) -> dict[str, Any]:
    """Return the fields of `Rules` that `interaction_cst` stands for."""
    if constraints is None:
        return {}
    if isinstance(constraints, str):
        return {"max_path_features": _PATH_FEATURES[constraints]}
    try:
        groups = [set(group) for group in constraints]
    except TypeError:
        raise ValueError(
            f"Interaction constraints must be a sequence of tuples or lists, got: {constraints!r}."
        ) from None
    for group in groups:
        if not all(isinstance(feature, Integral) and 0 <= int(feature) < n_features for feature in group):
            raise ValueError(
                "Interaction constraints must consist of integer indices in "
                f"[0, n_features - 1] = [0, {n_features - 1}], specifying the position of features, but got {group!r}."
            )
    groups.append(set(range(n_features)).difference(*groups))
    return {
        "group_starts": np.cumsum([0, *map(len, groups)], dtype=np.int64),
        "group_features": np.array([feature for group in groups for feature in group], np.int32),
    }
