"""Logistic regression."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from fastml._base.docstrings import documented
from fastml._base.passes import solving
from fastml._base.progress import Progress, Reporting
from fastml._base.tables import float_type, read_matrix
from fastml._base.targets import class_weights, read_labels, read_usable_weights, rows_with_weight
from fastml._base.warning import warn_unless
from fastml._core.losses import LOSSES, probabilities_to_scores
from fastml._core.memory import Floats
from fastml._engines.linear import deciding
from fastml._engines.linear.design import Design, Solution
from fastml._engines.linear.factoring import shortest_equivalent
from fastml._engines.linear.newton import better_start, minimise, minimise_by_rows, start_from_sample
from fastml._engines.linear.objectives import Objective
from fastml._sklearn_bridge import Interval, StrOptions, refuse_unrouted, validates_parameters
from fastml.linear_model._base import NOT_NEGATIVE, POSITIVE, SHARE, LinearClassifier

_UNSET = "deprecated"  # scikit-learn's default for the older spellings.
_SOLVERS = {"auto", "lbfgs", "liblinear", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky", "sag", "saga"}


@documented()
class LogisticRegression(Reporting, LinearClassifier):
    """The sum of the log-losses, plus ``alpha * (l1_ratio * |w|₁ + (1 - l1_ratio) * |w|₂² / 2)``.

    More than two classes share a softmax. Columns need no scaling for the fit to reach the minimum.

    Parameters
    ----------
    penalty : {"l2", "l1", "elasticnet", None}, optional
        Another way to say ``l1_ratio=0``, ``l1_ratio=1``, the `l1_ratio` given, or ``alpha=0``.
    alpha : float, default=1.0
    C : float, optional
        Another way to say ``alpha=1 / C``.
    l1_ratio : float, default=0.0
    tol : float, default=1e-4
        Stop once a step would gain under the square of this, as a share of the objective.
    fit_intercept : bool, default=True
        The intercept is not penalised.
    class_weight : dict or "balanced", default=None
    max_iter : int, default=100
        The most rounds. Each estimates the Hessian anew, and may take several steps.
    warm_start : bool, default=False
        Whether to start from the fitted coefficients, unless they do worse than none.
    n_jobs : int, default=None
        The most threads to use. None means all cores.
    verbose : int, default=0
        Whether to show a progress bar.
    solver, dual, intercept_scaling, random_state
        Have no effect.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    n_iter_ : ndarray of shape (1,)
    solver_ : str
        The `solver` given, or for "auto" scikit-learn's name for the nearest thing to the method used.
    {input}
    """

    _parameter_constraints: ClassVar = {
        "penalty": [StrOptions({"l1", "l2", "elasticnet", _UNSET}), None],
        "alpha": [NOT_NEGATIVE],
        "C": [Interval(Real, 0, None, closed="right"), StrOptions({_UNSET})],
        "l1_ratio": [SHARE, None],
        "dual": ["boolean", StrOptions({_UNSET})],
        "tol": [NOT_NEGATIVE],
        "fit_intercept": ["boolean"],
        "intercept_scaling": [POSITIVE, StrOptions({_UNSET})],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "random_state": ["random_state"],
        "solver": [StrOptions(_SOLVERS)],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "verbose": ["verbose"],
        "warm_start": ["boolean"],
        "n_jobs": [Integral, None],
    }
    penalty: str | None
    alpha: float
    C: Any
    l1_ratio: float | None
    solver: str
    tol: float
    class_weight: Any
    max_iter: int
    warm_start: bool

    def __init__(
        self,
        penalty: str | None = _UNSET,
        *,
        alpha: float = 1.0,
        C: Any = _UNSET,
        l1_ratio: float | None = 0.0,
        dual: Any = _UNSET,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: Any = _UNSET,
        class_weight: Any = None,
        random_state: Any = None,
        solver: str = "auto",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Find the coefficients of the highest penalised likelihood. `params` are routed to the callbacks."""
        if params:
            refuse_unrouted(params, self, "fit")
            self._callback_metadata(params)  # Refuses those that no callback takes.
        with self._refitting_in_steps(X, y, sample_weight=sample_weight, **params) as (draft, progress):
            rows = read_matrix(draft, X, reset=True)
            labels, weights = read_labels(draft, y, rows.shape[0]), read_usable_weights(sample_weight, rows)
            draft._check_classes()
            if self.class_weight is not None:
                factors = class_weights(self.class_weight, draft.classes_, labels, weights)[labels]
                rows_with_weight(weights := factors if weights is None else factors * weights)
            with solving(draft, rows) as table:
                objective = draft._objective(Objective, Design(table, weights, self.fit_intercept), labels)
                draft._solve(objective, np.bincount(labels, weights), float_type(X, rows), progress)
        return self

    def _check_classes(self) -> None:
        if len(self.classes_) < 2:
            raise ValueError(
                "This solver needs samples of at least 2 classes in the data, "
                f"but the data contains only one class: {self.classes_[0]}"
            )

    def _penalties(self) -> tuple[float, float]:
        if self.C != _UNSET and self.alpha != 1:
            raise ValueError("You must set either 'alpha' or the deprecated 'C', but not both.")
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be specified when penalty is elasticnet.")
        alpha = 0.0 if self.penalty is None else float(self.alpha if self.C == _UNSET else 1 / self.C)
        ratio = {"l1": 1.0, "l2": 0.0}.get(str(self.penalty), float(self.l1_ratio or 0))
        return alpha * ratio, alpha * (1 - ratio)

    def _objective(self, kind: type[Objective], design: Design, labels: NDArray[Any]) -> Objective:
        loss, n_scores = ("binomial", 1) if len(self.classes_) == 2 else ("multinomial", len(self.classes_))
        return kind(design, loss, labels.astype(np.float64), n_scores, self._penalties()[1])

    def _solve(self, objective: Objective, class_totals: NDArray[Any], dtype: type, progress: Progress) -> None:
        (l1, l2), design, loss, n_scores = self._penalties(), objective.design, objective.loss, objective.n_scores
        self.solver_ = self.solver if self.solver != "auto" else "newton-cd" if l1 else "lbfgs"

        def keep(model: Self, point: Floats, n_iter: int | None = None) -> None:
            model.n_iter_ = np.array([progress.n_done if n_iter is None else n_iter], np.int32)
            model._keep(_solution_at(point, objective, is_penalised=bool(l1 + l2)), dtype)

        report = progress.start(self.max_iter, "round", keep)
        point, found = np.zeros((n_scores, design.table.n_columns + 1)), None
        shares = class_totals / design.weight
        point[:, -1] = probabilities_to_scores(LOSSES[loss], shares) * (self.fit_intercept and self.max_iter > 0)
        if self.warm_start and hasattr(self, "coef_"):
            warm = self._start_point(design.origin, n_scores)
            warm -= warm.mean(axis=0) * (n_scores > 1 and not l1)
            point = better_start(objective, l1, warm, point) if self.max_iter else warm
        elif self.max_iter:
            found = None if l1 else minimise_by_rows(objective, point, self.tol, self.max_iter, report)
            point = start_from_sample(objective, point, l1)
        point, n_iter, has_converged = found or minimise(objective, point, l1, self.tol, self.max_iter, report)
        remedy = "Raise tol or alpha." if self.fit_intercept else "Centre the columns, or fit an intercept."
        advice = "Raise max_iter." if n_iter == self.max_iter else remedy
        warn_unless(has_converged, f"LogisticRegression failed to converge in {n_iter} iterations. {advice}")
        keep(self, point, n_iter)

    def _probabilities(self, X: Any, *, takes_logs: bool) -> NDArray[Any]:
        scores = self._scores(X)
        link = deciding.logistic if scores.shape[1] == 1 else deciding.softmax
        return self._in_own_type(link(scores, self._n_threads(), takes_logs=takes_logs), X)

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return a column for each of `classes_`."""
        return self._probabilities(X, takes_logs=False)

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithms of `predict_proba`, which stay finite where that is zero."""
        return self._probabilities(X, takes_logs=True)


def _solution_at(point: Floats, objective: Objective, *, is_penalised: bool) -> Solution:
    design, coef, levels = objective.design, point[:, :-1], point[:, -1]
    if not is_penalised and objective.is_factored:
        coef = shortest_equivalent(design, point[:, :-1])
        levels = levels + (point[:, :-1] - coef) @ design.means + point[:, :-1] @ (design.origin - objective.origin)
    return Solution(coef, levels - (levels - coef @ design.origin).mean() * (len(point) > 1), design.origin)
