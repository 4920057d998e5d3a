"""AdaBoost: SAMME for classes (Zhu et al., 2009), and AdaBoost.R2 for values (Drucker, 1997)."""

import collections
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import has_fit_parameter

from fastml._base.estimator import MAX_SEED
from fastml._base.progress import Progress
from fastml._base.targets import encode_labels, number_labels, read_single_target, read_weights, rows_with_weight
from fastml._base.tree_backed import trees_of
from fastml._base.tree_docs import with_tree_docs
from fastml._core.quantiles import row_medians
from fastml._engines.linear.deciding import logistic, softmax
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.problem import Matrix, by_row
from fastml._engines.trees.sampling import Bootstrap
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import HasMethods, Interval, StrOptions, WithoutRouting, validates_own_parameters
from fastml.ensemble._meta import MetaEnsemble, TreeMaker
from fastml.ensemble._sampling import rows_drawn
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor

_LIGHTEST_ROW = np.finfo(np.float64).eps  # As a share of all weight, so that no row drops out for good.
_HEAVIEST_MEMBER = 1e290  # Sums of members' weights then stay finite.
_PARAMETERS = {
    "estimator": ("estimator or None", "What to fit copies of. None is a fastml tree of depth 1, or 3 for regression."),
    "n_estimators": ("int", "The most members. Boosting ends at one that is perfect, or no better than chance."),
    "learning_rate": ("float", "The factor on each member's weight, and so on how far the rows' weights move."),
    "loss": ('{"linear", "square", "exponential"}', "How a row's error, as a share of the largest, counts."),
    "random_state": ("int, RandomState or None", "Seeds the members, and for regression their draws of rows."),
}
_ATTRIBUTES = """\
estimators_ : list of estimators
    The members.
estimator_ : estimator
    What they are copies of.
estimator_weights_, estimator_errors_ : ndarray of shape (n_estimators,)
    Each member's say and weighted error; 0 and 1 for rounds that were not reached.
feature_importances_ : ndarray of shape (n_features,)
    The weighted mean of the members', if they have any."""


class BaseAdaBoost(WithoutRouting, MetaEnsemble):
    """Base of the ensembles that shift weight to the rows that their last member got wrong."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "estimator": [HasMethods(["fit", "predict"]), None],
        "n_estimators": [Interval(Integral, 1, None, closed="left")],
        "learning_rate": [Interval(Real, 0, None, closed="neither")],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
    }
    _takes_any_shape: ClassVar = True
    learning_rate: float

    @abstractmethod
    def _fit_member(
        self, seed: int, X: Matrix, y: NDArray[Any], weights: NDArray[Any], maker: TreeMaker | None
    ) -> Any: ...

    @abstractmethod
    def _losses(self, predicted: NDArray[Any], y: NDArray[Any], is_weighted: NDArray[np.bool_]) -> NDArray[Any]:
        """Return a loss in [0, 1] per row."""

    @abstractmethod
    def staged_predict(self, X: Any) -> Iterator[NDArray[Any]]: ...

    @validates_own_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit members in turn, each on the weights that the one before has left.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), default=None
            Not negative: the weights to start from. Rows of weight zero have no effect.

        Returns
        -------
        self
        """
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            X = draft._read_for_members(X)
            y = read_single_target(self, y, X.shape[0], numeric=not is_classifier(self))
            weights = read_weights(sample_weight, X)
            draft._learn_targets(y)
            if weights is not None and (kept_rows := rows_with_weight(weights)) is not None and draft._has_trees:
                X, y, weights = X[kept_rows], y[kept_rows], weights[kept_rows]
            draft._boost(X, y, np.ones(len(y)) if weights is None else weights, progress)
        return self

    def _learn_targets(self, y: NDArray[Any]) -> None:
        pass

    def _boost(self, X: Matrix, y: NDArray[Any], weights: NDArray[np.float64], progress: Progress) -> None:
        report = progress.start(self.n_estimators, "member", BaseAdaBoost._own_members, "error")
        # A classifier that just misses the best cut sends all later weights, and its accuracy, elsewhere.
        maker = TreeMaker(self, X, y, self.n_features_in_, is_exact=is_classifier(self)) if self._has_trees else None
        rows = by_row(X)
        random, n_others = check_random_state(self.random_state), max(getattr(self, "n_classes_", 2) - 1, 1)
        truth = number_labels(y, vars(self)["classes_"]) if is_classifier(self) else y
        self.estimators_, self.estimator_weights_ = [], np.zeros(self.n_estimators)
        self.estimator_errors_ = np.ones(self.n_estimators)
        is_weighted = weights > 0
        floors, chance = _LIGHTEST_ROW * is_weighted, n_others / (n_others + 1)  # Regression counts as two classes.
        for index in range(self.n_estimators):
            weights = np.maximum(weights / weights.sum(), floors)
            member = self._fit_member(random.randint(MAX_SEED), X, y, weights, maker)
            losses = self._losses(self._answers_of(member, rows), truth, is_weighted)
            error = float(np.sum(losses * weights) / weights.sum())
            if error >= chance:
                if index == 0 and is_classifier(self):
                    raise ValueError("The first member is worse than random, so AdaBoostClassifier cannot be fitted.")
                self.estimators_ = self.estimators_ or [member]
                return
            say = self.learning_rate * (math.log1p(-error) - math.log(error / n_others)) if error else 1.0
            self.estimators_.append(member)
            self.estimator_weights_[index], self.estimator_errors_[index] = min(say, _HEAVIEST_MEMBER), error
            if (report and report(is_last=not error, loss=error)) or not error:
                return
            # The worst rows keep their weights and the others shrink, which cannot overflow.
            weights *= np.exp((losses - losses.max()) * self.estimator_weights_[index])

    def _own_members(self, _state: None) -> None:
        """Part a shallow copy from the lists that the fit goes on filling."""
        for name in ("estimators_", "estimator_weights_", "estimator_errors_"):
            setattr(self, name, getattr(self, name).copy())

    def _answers_of(self, member: Any, X: Matrix) -> NDArray[Any]:
        """Return a member's values or class numbers, for X as `_read_for_prediction` leaves it."""
        if not self._has_trees:
            return (
                number_labels(member.predict(X), vars(self)["classes_"]) if is_classifier(self) else member.predict(X)
            )
        predictor = Predictor([self._answering_tree(member)], self._category_counts())
        return predictor.sum_values(X, True, n_threads=1)[:, 0]  # OpenMP's would spin on, in the next tree's way.

    def _answering_tree(self, member: Any) -> Tree:
        if not isinstance(self, ClassifierMixin):
            return member._tree
        numbers = member._tree.values.argmax(axis=1)
        if len(member.classes_) < vars(self)["n_classes_"]:  # Some classes had no weight.
            numbers = number_labels(member.classes_, vars(self)["classes_"])[numbers]
        return member._tree.with_values(numbers[:, None])

    def _members_weights(self) -> NDArray[np.float64]:
        return self.estimator_weights_[: len(self.estimators_)]

    def _checked_members(self) -> list[Any]:
        self._check_members(self.estimators_, 1, self.estimators_[0]._class_counts())
        return self.estimators_

    def staged_score(self, X: Any, y: Any, sample_weight: Any = None) -> Iterator[float]:
        """Yield `score` after each member."""
        metric = accuracy_score if is_classifier(self) else r2_score
        return (metric(y, predicted, sample_weight=sample_weight) for predicted in self.staged_predict(X))


@with_tree_docs(_ATTRIBUTES, _PARAMETERS)
class AdaBoostClassifier(ClassifierMixin, BaseAdaBoost):
    """A weighted vote of classifiers, each fitted with more weight on the rows that the last one got wrong.

    Examples
    --------
    >>> from fastml.ensemble import AdaBoostClassifier
    >>> model = AdaBoostClassifier().fit([[0], [1], [8], [9]], ["a", "b", "b", "a"])
    >>> model.predict([[0], [1], [9]]).tolist()
    ['a', 'b', 'a']
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 50,
        learning_rate: float = 1.0,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._keep_parameters(locals())

    def _default_estimator(self) -> Any:
        return DecisionTreeClassifier(max_depth=1)

    def _learn_targets(self, y: NDArray[Any]) -> None:
        if not has_fit_parameter(self.estimator_, "sample_weight"):
            raise ValueError(f"{type(self.estimator_).__name__} doesn't support sample_weight.")
        (self.classes_,) = encode_labels(y[:, None])[1]
        self.n_classes_ = len(self.classes_)

    def _fit_member(self, seed: int, X: Matrix, y: NDArray[Any], weights: NDArray[Any], maker: TreeMaker | None) -> Any:
        if maker:
            return maker.make(seed, weights)
        member = self._new_member(seed)
        member.fit(X, y, sample_weight=weights.copy())
        return member

    def _losses(self, predicted: NDArray[Any], y: NDArray[Any], is_weighted: NDArray[np.bool_]) -> NDArray[Any]:
        return ((predicted != y) & is_weighted).astype(np.float64)

    def _votes(self, numbers: NDArray[Any], weight: float) -> NDArray[np.float64]:
        """Return what choosing these classes adds to the decisions. Two classes have one, for the second."""
        if self.n_classes_ <= 2:
            return (4 * numbers[:, None] - 2.0) * weight * (self.n_classes_ - 1)
        return np.where(numbers[:, None] == np.arange(self.n_classes_), weight, -weight / (self.n_classes_ - 1))

    def _predictor_source(self) -> Any:
        return self._fitted_trees(), self.estimator_weights_.tobytes()

    def _new_predictor(self) -> Predictor:
        pairs = zip(map(self._answering_tree, self._checked_members()), self._members_weights(), strict=True)
        voters = [tree.with_values(self._votes(tree.values[:, 0], weight)) for tree, weight in pairs]
        return Predictor(voters, self._category_counts())

    def _staged_votes(self, X: Matrix, has_missing: bool) -> Iterator[NDArray[np.float64]]:
        if self._has_trees:
            return self._predictor().staged_sums(X, has_missing, self._n_threads(), 0.0)
        answers = (self._answers_of(member, X) for member in self.estimators_)
        return itertools.accumulate(map(self._votes, answers, self._members_weights()))

    def _decisions_of(self, votes: NDArray[np.float64], total: float) -> NDArray[np.float64]:
        return (votes[:, 0] if self.n_classes_ == 2 else votes) / total

    def _labels_of(self, decisions: NDArray[np.float64]) -> NDArray[Any]:
        return self.classes_.take(decisions > 0 if decisions.ndim == 1 else decisions.argmax(axis=1))

    def _probabilities_of(self, decisions: NDArray[np.float64]) -> NDArray[np.float64]:
        if decisions.ndim == 1:
            return logistic(decisions[:, None], self._n_threads())
        return softmax(decisions / max(self.n_classes_ - 1, 1), self._n_threads())

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Return the weighted votes per class, or for two classes the second's lead, of shape (n_samples,)."""
        X, has_missing = self._read_for_prediction(X)
        if self._has_trees:
            votes = self._predictor().sum_values(X, has_missing, self._n_threads())
        else:
            votes = collections.deque(self._staged_votes(X, has_missing), maxlen=1).pop()
        return self._decisions_of(votes, self._members_weights().cumsum()[-1])

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class with the heaviest vote for each row."""
        return self._labels_of(self.decision_function(X))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the softmax of the votes, of shape (n_samples, n_classes)."""
        return self._probabilities_of(self.decision_function(X))

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def staged_decision_function(self, X: Any) -> Iterator[NDArray[np.float64]]:
        """Yield `decision_function` after each member."""
        yield from map(
            self._decisions_of, self._staged_votes(*self._read_for_prediction(X)), self._members_weights().cumsum()
        )

    def staged_predict(self, X: Any) -> Iterator[NDArray[Any]]:
        """Yield `predict` after each member."""
        return map(self._labels_of, self.staged_decision_function(X))

    def staged_predict_proba(self, X: Any) -> Iterator[NDArray[np.float64]]:
        """Yield `predict_proba` after each member."""
        return map(self._probabilities_of, self.staged_decision_function(X))


@with_tree_docs(_ATTRIBUTES, _PARAMETERS)
class AdaBoostRegressor(RegressorMixin, BaseAdaBoost):
    """The weighted median of regressors, each fitted on a draw that favours the rows that the last one missed.

    Examples
    --------
    >>> from fastml.ensemble import AdaBoostRegressor
    >>> model = AdaBoostRegressor(random_state=0).fit([[0], [9]] * 9, [1.0, 5.0] * 9)
    >>> model.predict([[0], [9]]).tolist()
    [1.0, 5.0]
    """

    _parameter_constraints: ClassVar = BaseAdaBoost._parameter_constraints | {
        "loss": [StrOptions({"linear", "square", "exponential"})]
    }
    loss: str

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 50,
        learning_rate: float = 1.0,
        loss: str = "linear",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._keep_parameters(locals())

    def _default_estimator(self) -> Any:
        return DecisionTreeRegressor(max_depth=3)

    def _fit_member(self, seed: int, X: Matrix, y: NDArray[Any], weights: NDArray[Any], maker: TreeMaker | None) -> Any:
        drawable = slice(None) if weights.all() else np.flatnonzero(weights)
        counts, odds = np.zeros(len(y), np.int32), weights[drawable]
        counts[drawable] = Bootstrap.over(len(odds), len(odds), odds).counts(seed)
        if maker:
            return maker.make(seed, counts)
        member, rows = self._new_member(seed), rows_drawn(counts)
        member.fit(X[rows], y[rows])
        return member

    def _losses(self, predicted: NDArray[Any], y: NDArray[Any], is_weighted: NDArray[np.bool_]) -> NDArray[Any]:
        errors = np.abs(np.ravel(predicted) - y) * is_weighted
        errors /= errors.max() or 1.0
        return errors if self.loss == "linear" else np.square(errors) if self.loss == "square" else -np.expm1(-errors)

    def _new_predictor(self) -> Predictor:
        return Predictor(trees_of(self._checked_members()), self._category_counts(), len(self.estimators_))

    def _all_predictions(self, X: Any) -> NDArray[np.float64]:
        X, has_missing = self._read_for_prediction(X)
        if self._has_trees:
            return self._predictor().sum_values(X, has_missing, self._n_threads())
        return np.column_stack([member.predict(X) for member in self.estimators_])

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Return the weighted median of the members' predictions for each row."""
        return row_medians(self._all_predictions(X), self._members_weights(), self._n_threads())

    def staged_predict(self, X: Any) -> Iterator[NDArray[np.float64]]:
        """Yield `predict` after each member."""
        predictions = self._all_predictions(X)
        for count in range(1, len(self.estimators_) + 1):
            yield row_medians(predictions, self.estimator_weights_[:count], self._n_threads())
