"""The public bagged ensembles."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import column_or_1d
from sklearn.utils.metaestimators import available_if

from fastml._base.targets import encode_labels, number_labels, read_single_target, read_targets
from fastml._base.tree_docs import with_tree_docs
from fastml._engines.trees.problem import Matrix
from fastml.ensemble._bagging_base import BaseBagging
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor

_PARAMETERS = {
    "estimator": ("estimator or None", "What to fit copies of. None is a fastml decision tree."),
    "n_estimators": ("int", "The number of members."),
    "max_samples": (
        "int, float or None",
        "Rows per member. A float is a share of the total weight; None is one per row of positive weight.",
    ),
    "max_features": ("int or float", "Features per member. A float is a share of all."),
    "bootstrap": ("bool", "Draw rows with replacement."),
    "bootstrap_features": ("bool", "Draw features with replacement."),
    "oob_score": ("bool", "Score each row with the members that did not draw it."),
    "warm_start": ("bool", "Keep the fitted members and add to them, up to `n_estimators`."),
    "n_jobs": (
        "int or None",
        "Over fastml trees, the most threads; None is all cores. Otherwise joblib's number of jobs.\n"
        "Results don't depend on it.",
    ),
    "random_state": ("int, RandomState or None", "Seeds the draws and the members."),
}
_ATTRIBUTES = """\
estimators_ : list of estimators
    The members. Each takes its own columns of X, and a classifier predicts class numbers.
estimator_ : estimator
    What they are copies of.
estimators_features_, estimators_samples_ : list of ndarray
    The columns and the rows that each member drew, ascending.
feature_importances_ : ndarray of shape (n_features,)
    The mean of the members', if they have any.
oob_score_ : float
    With `oob_score`: the score over the rows that some member did not draw.
{} : ndarray
    With `oob_score`: out-of-bag {}; NaN for a row that every member drew."""


@with_tree_docs(_ATTRIBUTES.format("oob_decision_function_", "probabilities"), _PARAMETERS)
class BaggingClassifier(ClassifierMixin, BaseBagging):
    """The mean of classifiers, each fitted on a random draw of rows and features.

    Examples
    --------
    >>> from fastml.ensemble import BaggingClassifier
    >>> model = BaggingClassifier(random_state=0).fit([[0], [9]] * 9, ["a", "b"] * 9)
    >>> model.predict([[0], [9]]).tolist()
    ['a', 'b']
    """

    def _default_estimator(self) -> Any:
        return DecisionTreeClassifier()

    def _learn_targets(self, y: Any, n_rows: int, continues: bool) -> NDArray[Any]:
        labels, (classes,) = encode_labels(read_single_target(self, y, n_rows, numeric=False)[:, None])
        if continues and not np.array_equal(classes, self.classes_):
            raise ValueError("warm_start needs y to have the same classes as in the earlier fit.")
        self.classes_: NDArray[Any] = classes
        self.n_classes_ = len(classes)
        return labels[:, 0]

    def _spread(self, member: Any, columns: NDArray[np.float64], absent: float) -> NDArray[np.float64]:
        """Add columns for the classes that the member did not draw."""
        spread = np.full((len(columns), self.n_classes_), absent)
        spread[:, number_labels(member.classes_, np.arange(self.n_classes_))] = columns[:, : len(member.classes_)]
        return spread

    def _output_of(self, member: Any, X: Matrix, **parameters: Any) -> NDArray[np.float64]:
        if hasattr(member, "predict_proba"):
            return self._spread(member, member.predict_proba(X, **parameters), 0.0)
        return 1.0 * (np.asarray(member.predict(X, **parameters))[:, None] == np.arange(self.n_classes_))

    def _score_out_of_bag(self, means: NDArray[np.float64], y: NDArray[Any], is_scored: NDArray[np.bool_]) -> None:
        self.oob_decision_function_ = means
        self.oob_score_ = float(np.mean((means.argmax(axis=1) == y)[is_scored])) if is_scored.any() else np.nan

    def predict(self, X: Any, **params: Any) -> NDArray[Any]:
        """Return the most probable class of each row. With metadata routing, `params` go to the members."""
        probabilities = self._mean_outputs(X, "predict", params)
        return self.classes_.take(probabilities.argmax(axis=1))

    def predict_proba(self, X: Any, **params: Any) -> NDArray[np.float64]:
        """Return the members' mean probabilities, or the shares of their votes if they give none."""
        return self._mean_outputs(X, "predict_proba", params)

    def predict_log_proba(self, X: Any, **params: Any) -> NDArray[np.float64]:
        """Return the logarithm of `predict_proba`."""
        if vars(self).get("_has_trees", True) or not hasattr(self.estimator_, "predict_log_proba"):
            return np.log(self._mean_outputs(X, "predict_log_proba", params))
        X, routed = self._read_for_prediction(X)[0], self._routed("predict_log_proba", "predict_log_proba", params)
        logs = self._ask_members(
            X, lambda each, part: self._spread(each, each.predict_log_proba(part, **routed), -np.inf)
        )
        return functools.reduce(np.logaddexp, logs) - np.log(len(self.estimators_))

    @available_if(lambda self: hasattr(getattr(self, "estimators_", [self._template()])[0], "decision_function"))
    def decision_function(self, X: Any, **params: Any) -> NDArray[np.float64]:
        """Return the mean of the members' decision functions."""
        X, routed = self._read_for_prediction(X)[0], self._routed("decision_function", "decision_function", params)
        if any(len(getattr(member, "classes_", self.classes_)) != self.n_classes_ for member in self.estimators_):
            raise ValueError("Some member drew no row of some class, so their decision functions cannot be averaged.")
        decisions = self._ask_members(X, lambda member, part: member.decision_function(part, **routed))
        return functools.reduce(np.add, decisions) / len(self.estimators_)


@with_tree_docs(_ATTRIBUTES.format("oob_prediction_", "predictions"), _PARAMETERS)
class BaggingRegressor(RegressorMixin, BaseBagging):
    """The mean of regressors, each fitted on a random draw of rows and features.

    Examples
    --------
    >>> from fastml.ensemble import BaggingRegressor
    >>> model = BaggingRegressor(random_state=0).fit([[0], [9]] * 9, [1.0, 5.0] * 9)
    >>> model.predict([[0], [9]]).tolist()
    [1.0, 5.0]
    """

    def _default_estimator(self) -> Any:
        return DecisionTreeRegressor()

    def _learn_targets(self, y: Any, n_rows: int, continues: bool) -> NDArray[Any]:
        y = read_targets(self, y, n_rows, numeric=True)
        return column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y

    def _output_of(self, member: Any, X: Matrix, **parameters: Any) -> NDArray[np.float64]:
        return np.reshape(member.predict(X, **parameters), (X.shape[0], -1))

    def _score_out_of_bag(self, means: NDArray[np.float64], y: NDArray[Any], is_scored: NDArray[np.bool_]) -> None:
        self.oob_prediction_ = means.reshape(y.shape)
        self.oob_score_ = r2_score(y[is_scored], means[is_scored]) if is_scored.any() else np.nan

    def predict(self, X: Any, **params: Any) -> NDArray[np.float64]:
        """Return the members' mean prediction. With metadata routing, `params` go to the members."""
        means = self._mean_outputs(X, "predict", params)
        return means if means.shape[1] > 1 else means[:, 0]
