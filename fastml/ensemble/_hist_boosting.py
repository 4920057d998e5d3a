"""The public histogram gradient boosting classes."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastml._base.targets import Weights, listed_class_weights
from fastml._base.tree_docs import with_tree_docs
from fastml._engines.trees.sampling import balancing_weights
from fastml._sklearn_bridge import Interval, StrOptions
from fastml.ensemble._boosting_base import BoostedClassifier, BoostedRegressor
from fastml.ensemble._boosting_docs import HIST_ATTRIBUTES, HIST_PARAMETERS
from fastml.ensemble._hist_boosting_base import HIST_CONSTRAINTS, BaseHistBoosting

_REGRESSION_LOSS = (
    '{"squared_error", "absolute_error", "quantile", "poisson", "gamma"}',
    'What to minimise. "poisson" takes counts and "gamma" positive amounts; both model the logarithm of the mean.',
)


@with_tree_docs(HIST_ATTRIBUTES, HIST_PARAMETERS | {"loss": _REGRESSION_LOSS})
class HistGradientBoostingRegressor(BoostedRegressor, BaseHistBoosting):
    """Gradient-boosted regression trees on binned features, with Newton steps.

    Examples
    --------
    >>> from fastml.ensemble import HistGradientBoostingRegressor
    >>> model = HistGradientBoostingRegressor().fit([[0], [9]] * 20, [1.0, 5.0] * 20)
    >>> model.predict([[0], [9]]).round(2).tolist()
    [1.0, 5.0]
    """

    _parameter_constraints: ClassVar = HIST_CONSTRAINTS | {
        "loss": [StrOptions({"squared_error", "absolute_error", "poisson", "gamma", "quantile"})],
        "quantile": [Interval(Real, 0, 1, closed="both"), None],
    }
    quantile: float | None

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        quantile: float | None = None,
        learning_rate: float = 0.1,
        max_iter: int = 100,
        max_leaf_nodes: int | None = 31,
        max_depth: int | None = None,
        min_samples_leaf: int = 20,
        l2_regularization: float = 0.0,
        max_features: float = 1.0,
        max_bins: int = 255,
        categorical_features: Any = "from_dtype",
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        warm_start: bool = False,
        early_stopping: bool | str = "auto",
        scoring: Any = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: Any = None,
        subsample: float = 1.0,
    ) -> None:
        self._keep_parameters(locals())

    def _quantile(self) -> float:
        if self.loss != "quantile":
            return 0.5
        if self.quantile is None or not 0 < self.quantile < 1:
            raise ValueError(f"loss='quantile' needs a quantile strictly between 0 and 1, got {self.quantile}.")
        return self.quantile


@with_tree_docs(HIST_ATTRIBUTES, HIST_PARAMETERS | {"loss": ('{"log_loss"}', "What to minimise.")})
class HistGradientBoostingClassifier(BoostedClassifier, BaseHistBoosting):
    """Gradient-boosted classification trees on binned features, with Newton steps.

    Examples
    --------
    >>> from fastml.ensemble import HistGradientBoostingClassifier
    >>> model = HistGradientBoostingClassifier().fit([[0], [9]] * 20, ["a", "b"] * 20)
    >>> model.predict([[0], [9]]).tolist()
    ['a', 'b']
    """

    _parameter_constraints: ClassVar = HIST_CONSTRAINTS | {
        "loss": [StrOptions({"log_loss"})],
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }
    class_weight: Any

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        learning_rate: float = 0.1,
        max_iter: int = 100,
        max_leaf_nodes: int | None = 31,
        max_depth: int | None = None,
        min_samples_leaf: int = 20,
        l2_regularization: float = 0.0,
        max_features: float = 1.0,
        max_bins: int = 255,
        categorical_features: Any = "from_dtype",
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        warm_start: bool = False,
        early_stopping: bool | str = "auto",
        scoring: Any = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: Any = None,
        class_weight: Any = None,
        subsample: float = 1.0,
    ) -> None:
        self._keep_parameters(locals())

    def _learn_targets(self, y: NDArray[Any], weights: Weights, continues: bool) -> tuple[NDArray[Any], Weights]:
        labels, weights = super()._learn_targets(y, weights, continues)
        if self.class_weight is None:
            return labels, weights
        if self.class_weight == "balanced":
            factors = balancing_weights(labels[:, None], None if weights is None else weights > 0)
        else:
            factors = listed_class_weights(self.class_weight, y)
        return labels, factors if weights is None else factors * weights

    def staged_decision_function(self, X: Any) -> Iterator[NDArray[np.float64]]:
        """Yield `decision_function` after each round."""
        return (scores if self.n_classes_ > 2 else scores[:, 0] for scores in self._staged_scores(X))
