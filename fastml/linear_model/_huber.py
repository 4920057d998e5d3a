"""Regression that outliers in y cannot drag along."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np

from fastml._base.docstrings import documented
from fastml._base.passes import solving
from fastml._base.progress import Progress, Reporting
from fastml._base.warning import warn_unless
from fastml._core.memory import Floats
from fastml._engines.linear.design import Design, Solution
from fastml._engines.linear.huber import HuberObjective
from fastml._sklearn_bridge import Interval, validates_parameters
from fastml.linear_model._base import NOT_NEGATIVE, LinearRegressor


@documented()
class HuberRegressor(Reporting, LinearRegressor):
    """Squared error for small residuals and absolute error for large ones, on a scale that is fitted too.

    Parameters
    ----------
    epsilon : float, default=1.35
        Residuals over this many times the scale count as large.
    max_iter : int, default=100
        The most rounds, of several steps each.
    alpha : float, default=0.0001
        The factor of the sum of the squared coefficients.
    warm_start : bool, default=False
    fit_intercept : bool, default=True
    tol : float, default=1e-5
        Stop once a step would gain under the square of this, as a share of the scale per row.
    verbose : int, default=0
        Whether to show a progress bar.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_, scale_ : float
    outliers_ : ndarray of shape (n_samples,)
        Whether each row's residual is large.
    n_iter_ : int
    {input}
    """

    _parameter_constraints: ClassVar = {
        "epsilon": [Interval(Real, 1.0, None, closed="left")],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "alpha": [NOT_NEGATIVE],
        "warm_start": ["boolean"],
        "fit_intercept": ["boolean"],
        "tol": [NOT_NEGATIVE],
        "verbose": ["verbose"],
    }
    _takes_many_targets = False
    epsilon: float
    max_iter: int
    alpha: float
    warm_start: bool
    tol: float
    scale_: float

    def __init__(
        self,
        *,
        epsilon: float = 1.35,
        max_iter: int = 100,
        alpha: float = 0.0001,
        warm_start: bool = False,
        fit_intercept: bool = True,
        tol: float = 1e-5,
        verbose: int = 0,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the coefficients and the scale together."""
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            rows, y, weights = draft._read(X, y, sample_weight)
            with solving(draft, rows) as table:
                draft._fit(Design(table, weights, self.fit_intercept), y, progress)
        return self

    def _fit(self, design: Design, y: Floats, progress: Progress) -> None:
        counted = y if design.weights is None else y[design.weights > 0]
        level = float(np.median(counted)) * self.fit_intercept
        sizes = np.abs(counted - level)
        scale = float(np.median(sizes)) or float(sizes.mean()) or 1.0
        objective = HuberObjective(design, y - level, 2 * self.alpha, self.epsilon, scale)
        point, known_scale = np.zeros((1, design.table.n_columns + 1)), np.inf
        if self.warm_start and hasattr(self, "coef_"):
            point, known_scale = self._start_point(design.origin, 1), self.scale_
            point[0, -1] -= level

        def keep(model: Self, point: Floats, n_iter: int | None = None) -> None:
            model._keep_for(y, Solution(point[:, :-1], point[:, -1] + level, design.origin), np.float64)
            model.n_iter_, model.scale_ = progress.n_done if n_iter is None else n_iter, objective.residuals.scale
            model.outliers_ = np.abs(objective.residuals.scores[:, 0] - objective.targets) > model.scale_ * self.epsilon

        report = progress.start(self.max_iter, "round", keep)
        point, n_iter, has_converged = objective.minimise(point, self.tol, self.max_iter, known_scale, report)
        warn_unless(has_converged, f"HuberRegressor failed to converge in {n_iter} iterations. Raise max_iter.")
        keep(self, point, n_iter)
