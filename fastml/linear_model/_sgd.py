"""Linear models by stochastic, mini-batch or full-batch gradient descent."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit
from sklearn.utils.metaestimators import available_if

from fastml._base.docstrings import documented
from fastml._base.passes import solving
from fastml._base.progress import UNWATCHED, Progress
from fastml._base.tables import float_type, read_matrix
from fastml._base.targets import class_weights, read_labels, read_more_labels, read_single_target, read_usable_weights
from fastml._engines.linear import deciding
from fastml._engines.linear.descending import Problem
from fastml._sklearn_bridge import StrOptions, validates_parameters
from fastml.linear_model._base import LinearClassifier, LinearRegressor
from fastml.linear_model._sgd_base import ATTRIBUTES, PARAMETERS, REGRESSION_LOSSES, BaseSGD

_SCHEDULES = """learning_rate : {"constant", "optimal", "invscaling", "adaptive", "pa1", "pa2"}, default=DEFAULT
        For the t-th row: `eta0`; ``1 / (alpha * (t + t0))``; ``eta0 / t ** power_t``; `eta0`, divided by 5 whenever
        progress stops; or the two passive-aggressive rules. The falling ones never let a step overshoot."""


@documented(parameters=PARAMETERS, attributes=ATTRIBUTES, schedules=_SCHEDULES.replace("DEFAULT", '"optimal"'))
class SGDClassifier(LinearClassifier, BaseSGD):
    """A linear classifier by gradient descent. More than two classes are each told from the rest.

    Parameters
    ----------
    loss : str, default="hinge"
        "hinge", "log_loss", "modified_huber", "squared_hinge", "perceptron", or a regression loss, for ±1.
    {parameters}
    {schedules}
    power_t : float, default=0.5
    class_weight : dict or "balanced", default=None
    n_jobs : int, default=None
        The most threads to use. None means all cores.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    {attributes}
    """

    _parameter_constraints: ClassVar = {
        **BaseSGD._parameter_constraints,
        "loss": [
            StrOptions({"hinge", "log_loss", "modified_huber", "squared_hinge", "perceptron"} | REGRESSION_LOSSES)
        ],
        "n_jobs": [Integral, None],
        "class_weight": [StrOptions({"balanced"}), dict, None],
    }
    _passive_aggressive_loss = "hinge"
    class_weight: Any

    def __init__(
        self,
        loss: str = "hinge",
        *,
        penalty: str | None = "l2",
        alpha: float = 0.0001,
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        shuffle: bool = True,
        verbose: int = 0,
        epsilon: float = 0.1,
        n_jobs: int | None = None,
        random_state: Any = None,
        learning_rate: str = "optimal",
        eta0: float = 0.01,
        power_t: float = 0.5,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        class_weight: Any = None,
        warm_start: bool = False,
        average: int = False,
        batch_size: int | None = 1,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, coef_init: Any = None, intercept_init: Any = None, sample_weight: Any = None) -> Self:
        """Run epochs until they stop helping."""
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            rows = read_matrix(draft, X, reset=True)
            labels = read_labels(draft, y, rows.shape[0])
            draft._begin(draft._count_scores(), coef_init, intercept_init)
            draft._learn(rows, labels, sample_weight, float_type(X, rows), progress, is_partial=False)
            draft._warn_if_cut_short(progress)
        return self

    @validates_parameters
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Run one epoch on these rows. The first call must name all `classes`."""
        self._settings(is_partial=True)
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight 'balanced' is not supported for partial_fit, which sees only some rows. "
                "Pass a dict, for example from compute_class_weight."
            )
        with self._refitting() as draft:
            rows = read_matrix(draft, X, reset="t_" not in vars(self))
            labels = read_more_labels(draft, y, rows.shape[0], classes)
            if "t_" not in vars(self):
                draft._begin(draft._count_scores())
            draft._learn(rows, labels, sample_weight, float_type(X, rows), UNWATCHED, is_partial=True)
        return self

    def _count_scores(self) -> int:
        if len(self.classes_) < 2:
            raise ValueError(f"The number of classes has to be greater than one; got {len(self.classes_)} class")
        return 1 if len(self.classes_) == 2 else len(self.classes_)

    def _learn(
        self, X: Any, labels: NDArray[Any], sample_weight: Any, dtype: type, progress: Progress, *, is_partial: bool
    ) -> None:
        n_classes, weights = len(self.classes_), read_usable_weights(sample_weight, X)
        factors = (
            np.ones(n_classes)
            if self.class_weight is None
            else class_weights(self.class_weight, self.classes_, labels, None)
        )
        sides = np.array(
            [[1, factors[1], factors[0]]] if n_classes == 2 else [[*each, 1] for each in enumerate(factors)]
        )
        with solving(self, X) as table:
            problem = Problem(table, np.arange(len(labels)), labels.astype(np.float64), weights, sides)
            self._descend(problem, dtype, progress, is_partial=is_partial)

    def _has_probabilities(self) -> bool:
        if self.loss not in ("log_loss", "modified_huber"):
            raise AttributeError(f"probability estimates are not available for loss={self.loss!r}")
        return True

    def _probabilities(self, X: Any, *, takes_logs: bool) -> NDArray[Any]:
        scores, n_threads = self._scores(X), self._n_threads()
        if self.loss == "log_loss" and scores.shape[1] == 1:
            return self._in_own_type(deciding.logistic(scores, n_threads, takes_logs=takes_logs), X)
        if self.loss == "log_loss":
            return self._in_own_type(deciding.softmax(log_expit(scores), n_threads, takes_logs=takes_logs), X)
        shares = (scores * [-1, 1] if scores.shape[1] == 1 else scores).clip(-1, 1) + 1
        shares[~shares.any(axis=1)] = 1
        shares /= shares.sum(axis=1, keepdims=True)
        with np.errstate(divide="ignore"):
            return self._in_own_type(np.log(shares) if takes_logs else shares, X)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return each class's probability against the rest, scaled to add up to 1. Only for two of the losses."""
        return self._probabilities(X, takes_logs=False)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithms of `predict_proba`."""
        return self._probabilities(X, takes_logs=True)


@documented(parameters=PARAMETERS, attributes=ATTRIBUTES, schedules=_SCHEDULES.replace("DEFAULT", '"invscaling"'))
class SGDRegressor(LinearRegressor, BaseSGD):
    """Linear regression by gradient descent.

    Parameters
    ----------
    loss : str, default="squared_error"
        "squared_error", "absolute_error", "huber", "epsilon_insensitive" or "squared_epsilon_insensitive".
    {parameters}
    {schedules}
    power_t : float, default=0.25

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_ : ndarray of shape (1,)
    {attributes}
    """

    _parameter_constraints: ClassVar = {**BaseSGD._parameter_constraints, "loss": [StrOptions(REGRESSION_LOSSES)]}
    _passive_aggressive_loss = "epsilon_insensitive"
    _takes_many_targets = False

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        penalty: str | None = "l2",
        alpha: float = 0.0001,
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        shuffle: bool = True,
        verbose: int = 0,
        epsilon: float = 0.1,
        random_state: Any = None,
        learning_rate: str = "invscaling",
        eta0: float = 0.01,
        power_t: float = 0.25,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        warm_start: bool = False,
        average: int = False,
        batch_size: int | None = 1,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, coef_init: Any = None, intercept_init: Any = None, sample_weight: Any = None) -> Self:
        """Run epochs until they stop helping."""
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            rows = read_matrix(draft, X, reset=True)
            draft._begin(1, coef_init, intercept_init)
            draft._learn(rows, y, sample_weight, float_type(X, rows), progress, is_partial=False)
            draft._warn_if_cut_short(progress)
        return self

    @validates_parameters
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Run one epoch on these rows."""
        with self._refitting() as draft:
            rows = read_matrix(draft, X, reset="t_" not in vars(self))
            if "t_" not in vars(self):
                draft._begin(1)
            draft._learn(rows, y, sample_weight, float_type(X, rows), UNWATCHED, is_partial=True)
        return self

    def _learn(self, X: Any, y: Any, sample_weight: Any, dtype: type, progress: Progress, *, is_partial: bool) -> None:
        y, weights = read_single_target(self, y, X.shape[0], numeric=True), read_usable_weights(sample_weight, X)
        with solving(self, X) as table:
            problem = Problem(table, np.arange(len(y)), np.ascontiguousarray(y), weights, None)
            self._descend(problem, dtype, progress, is_partial=is_partial)
