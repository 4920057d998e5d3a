"""The public classes of classic gradient boosting."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastml._base.targets import Weights
from fastml._base.tree_docs import with_tree_docs
from fastml._core.losses import probabilities_to_scores
from fastml._sklearn_bridge import HasMethods, Interval, StrOptions
from fastml._sklearn_trees import constant_classifier, constant_regressor
from fastml.ensemble._boosting_base import BoostedClassifier, BoostedRegressor
from fastml.ensemble._boosting_docs import CLASSIC_ATTRIBUTES, CLASSIC_PARAMETERS
from fastml.ensemble._gradient_boosting_base import CLASSIC_CONSTRAINTS, BaseClassicBoosting

_REGRESSION_LOSS = (
    '{"squared_error", "absolute_error", "huber", "quantile"}',
    'What to minimise. "huber" is squared for small errors and absolute for large ones.',
)
_CLASSIFICATION_LOSS = (
    '{"log_loss", "exponential"}',
    'What to minimise. "exponential", AdaBoost\'s, needs two classes.',
)


@with_tree_docs(CLASSIC_ATTRIBUTES, CLASSIC_PARAMETERS | {"loss": _REGRESSION_LOSS})
class GradientBoostingRegressor(BoostedRegressor, BaseClassicBoosting):
    """Friedman's gradient boosting: each CART tree is fitted to the negative gradients of the loss so far.

    Examples
    --------
    >>> from fastml.ensemble import GradientBoostingRegressor
    >>> model = GradientBoostingRegressor().fit([[0], [1], [8], [9]], [1.0, 1.0, 5.0, 5.0])
    >>> model.predict([[0], [9]]).round(2).tolist()
    [1.0, 5.0]
    """

    _parameter_constraints: ClassVar = CLASSIC_CONSTRAINTS | {
        "loss": [StrOptions({"squared_error", "absolute_error", "huber", "quantile"})],
        "init": [StrOptions({"zero"}), None, HasMethods(["fit", "predict"])],
        "alpha": [Interval(Real, 0.0, 1.0, closed="neither")],
    }
    alpha: float

    def __init__(
        self,
        *,
        loss: str = "squared_error",
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample: float = 1.0,
        criterion: str = "deprecated",
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_depth: int | None = 3,
        min_impurity_decrease: float = 0.0,
        init: Any = None,
        random_state: Any = None,
        max_features: float | str | None = None,
        alpha: float = 0.9,
        verbose: int = 0,
        max_leaf_nodes: int | None = None,
        warm_start: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        ccp_alpha: float = 0.0,
        l2_regularization: float = 0.0,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def _quantile(self) -> float:
        return self.alpha

    def _scores_from(self, estimator: Any, X: Any) -> NDArray[np.float64]:
        predictions = np.asarray(estimator.predict(X), np.float64)
        return predictions.reshape(len(predictions), -1)

    def _constant_estimator(self) -> Any:
        share = {"squared_error": None, "quantile": self.alpha}.get(self._loss_name, 0.5)
        return constant_regressor(self._baseline[0], share)

    def apply(self, X: Any) -> NDArray[np.int64]:
        """Return the node number of each row's leaf in each tree, of shape (n_samples, n_estimators)."""
        return self._find_leaves(X)


@with_tree_docs(CLASSIC_ATTRIBUTES, CLASSIC_PARAMETERS | {"loss": _CLASSIFICATION_LOSS})
class GradientBoostingClassifier(BoostedClassifier, BaseClassicBoosting):
    """Friedman's gradient boosting: CART trees fitted to the negative gradients, with a Newton step in each leaf.

    Examples
    --------
    >>> from fastml.ensemble import GradientBoostingClassifier
    >>> model = GradientBoostingClassifier().fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
    >>> model.predict([[0], [9]]).tolist()
    ['a', 'b']
    """

    _parameter_constraints: ClassVar = CLASSIC_CONSTRAINTS | {
        "loss": [StrOptions({"log_loss", "exponential"})],
        "init": [StrOptions({"zero"}), None, HasMethods(["fit", "predict_proba"])],
    }

    def __init__(
        self,
        *,
        loss: str = "log_loss",
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample: float = 1.0,
        criterion: str = "deprecated",
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_depth: int | None = 3,
        min_impurity_decrease: float = 0.0,
        init: Any = None,
        random_state: Any = None,
        max_features: float | str | None = None,
        verbose: int = 0,
        max_leaf_nodes: int | None = None,
        warm_start: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        ccp_alpha: float = 0.0,
        l2_regularization: float = 0.0,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def _learn_targets(self, y: NDArray[Any], weights: Weights, continues: bool) -> tuple[NDArray[Any], Weights]:
        labels, weights = super()._learn_targets(y, weights, continues)
        if not continues and np.count_nonzero(np.bincount(labels, weights)) < 2:
            raise ValueError(
                "y contains 1 class after sample_weight trimmed classes with zero weights, "
                "while a minimum of 2 classes are required."
            )
        return labels, weights

    def _scores_from(self, estimator: Any, X: Any) -> NDArray[np.float64]:
        return probabilities_to_scores(self._loss, np.asarray(estimator.predict_proba(X)))

    def _constant_estimator(self) -> Any:
        return constant_classifier(self._probabilities_of(self._baseline[None].copy())[0])

    def staged_decision_function(self, X: Any) -> Iterator[NDArray[np.float64]]:
        """Yield the raw scores after each round, of shape (n_samples, n_trees_per_iteration_)."""
        return self._staged_scores(X)

    def apply(self, X: Any) -> NDArray[np.int64]:
        """Return each row's leaf in each tree, of shape (n_samples, n_estimators, n_trees_per_iteration_)."""
        leaves = self._find_leaves(X)
        return leaves.reshape(len(leaves), -1, self.n_trees_per_iteration_)
