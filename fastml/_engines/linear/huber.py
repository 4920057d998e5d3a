"""Huber's loss with a fitted scale (Owen, 2007), as a function of the coefficients alone."""

import math

import numpy as np

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Floats, Struct
from fastml._core.reports import Report
from fastml._core.rows import load_floats
from fastml._core.simd import LANES, Vector, absolute, floats, lane_numbers, sum_of, where
from fastml._engines.linear.design import Design
from fastml._engines.linear.newton import Outcome, minimise
from fastml._engines.linear.objectives import Metric, Objective
from fastml._engines.linear.products import product

_MOST_STEPS = 200
_FLOORS = 3e-2, 1e-3, 3e-5, 1e-6, 3e-8, 1e-9  # As shares of the first scale.


class _Residuals(Struct):
    targets: Float64s
    scores: Float64s
    weights: Float64s  # Empty for ones.
    weight: float
    epsilon: float
    least_scale: float
    scale: float


class HuberObjective(Objective):
    """Each evaluation first finds the best scale for its residuals.

    As a parameter among the others, the scale could fall far below them, where the loss is all kinks.
    """

    def __init__(self, design: Design, targets: Floats, l2: float, epsilon: float, first_scale: float) -> None:
        super().__init__(design, "huber", targets, 1, l2)
        self.residuals = _Residuals(targets=targets, weight=design.weight, epsilon=epsilon, scale=first_scale)
        self._first_scale = first_scale
        if design.weights is not None:
            self.residuals.weights = design.weights

    def evaluate(self, point: Floats, parameter: float = 0.0, factor: float = 1.0) -> tuple[float, Floats]:
        residuals, coef = self.residuals, point[:, :-1]
        residuals.scores = product(self.design.table, coef, point[:, -1])
        value = _fit_scale(residuals) + self.l2 * float(coef[0] @ coef[0]) / 2
        return value, super().evaluate(point, residuals.epsilon * residuals.scale, 2 / residuals.scale)[1]

    def minimise(
        self, point: Floats, tol: float, max_rounds: int, known_scale: float, report: Report | None
    ) -> Outcome:
        """Where most rows fit exactly, the scale goes to zero. A floor, lowered in stages, keeps the loss smooth."""
        n_rounds = 0
        for floor in [each for each in _FLOORS[:-1] if each * self._first_scale < known_scale] + [_FLOORS[-1]]:
            self.residuals.least_scale = floor * self._first_scale
            point, n_more, has_converged = minimise(self, point, 0.0, tol, max_rounds - n_rounds, report)
            n_rounds += n_more
            self.evaluate(point)
            is_stopped = report and report(is_step=False)
            if is_stopped or self.residuals.scale > self.residuals.least_scale or n_rounds == max_rounds:
                break
        return Outcome(point, n_rounds, has_converged)

    def per_weight(self, value: float) -> float:
        """Add the constant that `evaluate` leaves out."""
        sizes = np.average(np.abs(self.targets), weights=self.design.weights)
        return super().per_weight(value) + 2 * self.residuals.epsilon * float(sizes)

    def scale(self, _value: float) -> float:
        return self.design.weight * self.residuals.scale

    def metric(self, factor: float = 1.0) -> Metric:
        return super().metric(2 / self.residuals.scale)


@helper
def _rows_at(job: _Residuals, first: int) -> tuple[Vector, Vector, Vector]:
    """Return targets, scores and weights."""
    count = len(job.targets) - first
    weights = (
        load_floats(job.weights, first, count) if len(job.weights) else where(lane_numbers() < count, floats(1.0), 0.0)
    )
    return load_floats(job.targets, first, count), load_floats(job.scores, first, count), weights


@kernel
def _fit_scale(job: _Residuals) -> float:
    """Return the loss at the best scale, less a constant. There, its square is the mean of the clipped residuals'."""
    epsilon, earlier, job.scale = job.epsilon, -1.0, max(job.scale, job.least_scale)
    for _ in range(_MOST_STEPS):
        squares = outliers = floats(0.0)
        for first in range(0, len(job.targets), LANES):
            targets, scores, weights = _rows_at(job, first)
            is_small = absolute(targets - scores) <= epsilon * job.scale
            squares += where(is_small, (targets - scores) * (targets - scores) * weights, 0.0)
            outliers += where(is_small, floats(0.0), weights)
        room = job.weight - epsilon * epsilon * sum_of(outliers)
        if room == earlier and room > 0:
            break
        earlier = room
        job.scale = max(math.sqrt(sum_of(squares) / room), job.least_scale) if room > 0 else job.scale * 4
        if epsilon == 1 and not room > 0:  # Then any scale below all residuals is as good.
            job.scale /= 4
            break
    totals = floats(0.0)
    for first in range(0, len(job.targets), LANES):
        targets, scores, weights = _rows_at(job, first)
        sizes = absolute(targets - scores)
        # The constant is the targets' own loss as outliers. Left in, gross ones would drown all changes.
        large = (
            scores * ((scores - 2.0 * targets) / (sizes + absolute(targets))) * (2 * epsilon) - epsilon**2 * job.scale
        )
        small = sizes * sizes / job.scale - absolute(targets) * (2 * epsilon)
        totals += where(sizes <= epsilon * job.scale, small, large) * weights
    return sum_of(totals) + job.weight * job.scale
