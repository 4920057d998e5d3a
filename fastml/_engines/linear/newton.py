"""Minimising an objective by Newton's method, with as little of the Hessian as pays.

Each *round* estimates the Hessian anew. Without an L1 penalty, L-BFGS then corrects that estimate for as many steps
as it cost. With one, `proximal` minimises the estimated quadratic. All tests are in units of the objective,
so those of the columns don't matter.
"""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from fastml._core.memory import Floats
from fastml._core.random import GOLDEN_SHARE
from fastml._core.reports import Convergence, Report
from fastml._engines.linear.design import DOUBLE_ERROR, Design, fastest_moments
from fastml._engines.linear.factoring import cholesky
from fastml._engines.linear.gradients import Differentiator
from fastml._engines.linear.lasso import more_columns
from fastml._engines.linear.objectives import Metric, Objective
from fastml._engines.linear.proximal import Stepper
from fastml._engines.linear.table import Table

_MEMORY, _MOST_HALVINGS = 10, 40
_THINNING, _ROWS_PER_PARAMETER = 16, 20
_LEAST_GAIN = 0.1  # Of what a step's slope promises. With less, it may have run far into where a log-loss is flat.
_ROUNDING = 1e-14  # Of an objective's value.
_MOST_SPANNING_ROWS = 1000
_USUAL_ROUNDS = 20
_PASSES_OF_A_DEAR_METRIC = 4
_LOOSE = 1e-4  # As a tolerance.
_WORST_CONDITIONS = 1e7, 1e4  # Of the rows' products, in float64 and in float32.
_NEAR = 3e-3  # After a step that gained less of the value, the Hessian has hardly changed.


class Outcome(NamedTuple):
    point: Floats
    n_rounds: int
    has_converged: bool


class _Trial(NamedTuple):
    point: Floats
    value: float
    gradient: Floats
    length: float  # As a share of the step proposed.


class _Rounds:
    """Reports each round as a step, whose state is the point."""

    def __init__(self, objective: Objective, max_rounds: int, report: Report | None) -> None:
        self._objective, self._max_rounds, self._report = objective, max_rounds, report
        self._convergence = Convergence()

    def approach(self, here: _Trial, gain: float, goal: float) -> None:
        if self._report:
            share = self._convergence.share(gain, goal)
            self._report(is_step=False, share=share, loss=lambda: self._objective.per_weight(here.value))

    def should_stop(self, here: _Trial, n_rounds: int, *, is_last: bool = False) -> bool:
        if not self._report:
            return False
        loss = self._objective.per_weight(here.value)
        return self._report(is_last=is_last, share=n_rounds / self._max_rounds, loss=loss, state=here.point)

    def end(self, here: _Trial, outcome: Outcome) -> Outcome:
        if self._report:
            self.should_stop(here._replace(point=outcome.point), outcome.n_rounds, is_last=True)
        return outcome


def minimise(
    objective: Objective, point: Floats, l1: float, tol: float, max_rounds: int, report: Report | None = None
) -> Outcome:
    """A stop that `report` asks for counts as convergence."""
    rounds = _Rounds(objective, max_rounds, report)
    if l1:
        return _proximal(objective, point, l1, tol, max_rounds, rounds)
    return _quasi_newton(objective, point, tol, max_rounds, rounds)


def better_start(objective: Objective, l1: float, *points: Floats) -> Floats:
    return min(points, key=lambda point: objective.evaluate(point)[0] + l1 * np.abs(point[:, :-1]).sum())


def minimise_by_rows(
    objective: Objective, point: Floats, tol: float, max_rounds: int, report: Report | None
) -> Outcome | None:
    """Under a ridge, a wide table's coefficients lie in the span of its rows. Solve there, if that is cheap and sound.

    The point must have no coefficients yet.
    """
    design, table = objective.design, objective.design.table
    is_wide = 2 * table.n_rows <= min(table.n_columns, 2 * _MOST_SPANNING_ROWS)
    if design.is_sharded or not (table.is_dense and objective.l2 and is_wide):
        return None
    if (root := _root_of_rows(table, tol)) is None:
        return None
    small = Design(Table(np.ascontiguousarray(root.T), table.n_threads), design.weights, design.centres)
    reduced = Objective(small, objective.loss, objective.targets, objective.n_scores, objective.l2)

    def by_columns(found: Floats) -> Floats:
        mixes = scipy.linalg.solve_triangular(root, found[:, :-1].T)
        coef = Differentiator(table, "squared_error", -mixes, None, len(point)).at_zero().by_coef
        return np.column_stack([coef, found[:, -1] - found[:, :-1] @ small.origin])

    def pass_on(*, state: Any = None, **news: Any) -> bool:
        return report is not None and report(state=lambda: by_columns(state), **news)

    found = minimise(reduced, point[:, -1 - table.n_rows :].copy(), 0.0, tol, max_rounds, report and pass_on)
    return found._replace(point=by_columns(found.point))


def _root_of_rows(table: Table, tol: float, may_be_single: bool = True) -> Floats | None:
    """Return R, with RᵀR the rows' products. They are float32's under a loose tolerance, if well conditioned."""
    moments, error = fastest_moments(table.transposed(), None, (None, 0.0), False, may_be_single and tol >= _LOOSE)
    factor = cholesky(moments.products, moments.squares, 0.0, error)
    if factor and factor.rank == table.n_rows and factor.error < error * _WORST_CONDITIONS[error != DOUBLE_ERROR]:
        return factor.root()
    return None if error == DOUBLE_ERROR else _root_of_rows(table, tol, False)


def start_from_sample(objective: Objective, point: Floats, l1: float) -> Floats:
    """Return the minimum for every sixteenth row or so, where that saves the first passes over all."""
    design, size = objective.design, objective.design.table.n_rows // _THINNING
    if size < _ROWS_PER_PARAMETER * point.size or design.table.n_cells < 1 << 20 or design.is_sharded:
        return point
    rows = ((np.arange(size) + np.arange(size) * GOLDEN_SHARE % 1) * _THINNING).astype(np.int64)
    part = objective.on_rows(rows)
    counts = np.bincount(part.targets.astype(np.intp), part.design.weights, max(objective.n_scores, 2))
    if counts.min() * size <= 5 * point.shape[1] * part.design.weight:  # A rare class could be separated by chance.
        return point
    part.l2 += 1e-3 * part.design.weight / size * (part.l2 == 0)
    return minimise(part, point, l1 * part.design.weight / design.weight, 1e-2, 8).point


def _goal(objective: Objective, here: _Trial, tol: float) -> float:
    """Return the gain that is not worth another step. It allows for more parameters, as a limit on each would."""
    return max(tol, 1e-13) ** 2 * max(1, here.point.size / 100) * objective.scale(here.value)


def _search(
    evaluate: Callable[[Floats], tuple[float, Floats]], here: _Trial, step: Floats, gain: float
) -> _Trial | None:
    """Shorten a step until it gains enough of what its slope promises."""
    length = 1.0
    for _ in range(_MOST_HALVINGS):
        point = here.point + length * step
        value, gradient = evaluate(point)
        rise = value - here.value
        if rise <= _ROUNDING * abs(here.value) - _LEAST_GAIN * length * gain:
            return _Trial(point, value, gradient, length)
        length *= min(max(length * gain / (2 * (rise + length * gain)), 0.05), 0.5) if math.isfinite(rise) else 0.05
    return None


def _last_step(evaluate: Callable[[Floats], tuple[float, Floats]], here: _Trial, step: Floats) -> Floats:
    """It promises little, but where the loss is flat it can be long, and run into a wall."""
    is_safe = evaluate(here.point + step)[0] <= here.value + _ROUNDING * abs(here.value)
    return here.point + step if is_safe else here.point


def _corrected(
    gradient: Floats, metric: Metric, history: collections.deque[tuple[Floats, Floats, float]], rescales: bool
) -> Floats:
    """Return L-BFGS's step."""
    step, shares = -gradient, []
    for move, change, curvature in reversed(history):
        shares.append(np.vdot(move, step) / curvature)
        step -= shares[-1] * change
    step = metric(step)
    if history and rescales:
        step *= history[-1][2] / np.vdot(history[-1][1], metric(history[-1][1]))
    for move, change, curvature in history:
        step += (shares.pop() - np.vdot(change, step) / curvature) * move
    return step


def _plan_round(objective: Objective, n_rounds: int, n_passes: float) -> tuple[Metric, float, bool]:
    """Return a metric, the steps to take with it, and whether L-BFGS should rescale it."""
    # A Hessian for each score is bought only once doing without has cost as much.
    if n_passes < objective.metric_cost and (cost := objective.pooled_cost):
        return objective.pooled_metric(), 2 * cost, True
    n_steps = max(2 * objective.metric_cost, 0 if objective.is_exact else 8)
    is_dear = objective.is_factored and objective.metric_cost > _PASSES_OF_A_DEAR_METRIC
    if objective.design.is_sharded or not is_dear:
        n_steps = min(n_steps, 2 ** min(n_rounds, 6))  # The first Hessians are soon out of date.
    return objective.metric(), n_steps, not (objective.is_factored and objective.n_scores > 1)


def _quasi_newton(objective: Objective, point: Floats, tol: float, max_rounds: int, rounds: _Rounds) -> Outcome:
    here = _Trial(point, *objective.evaluate(point), 1.0)
    history: collections.deque[tuple[Floats, Floats, float]] = collections.deque(maxlen=_MEMORY)
    least_gain, n_idle, n_passes = math.inf, 0, 0.0
    for n_rounds in range(1, max_rounds + 1):
        metric, n_steps, rescales = _plan_round(objective, n_rounds, n_passes)
        n_passes, was_misled = n_passes + n_steps, False
        if objective.is_exact:
            history.clear()
        for _ in range(1 if objective.is_exact and n_rounds == 1 else math.ceil(n_steps)):
            step = _corrected(here.gradient, metric, history, rescales)
            gain = -float(np.vdot(step, here.gradient))
            least_gain, n_idle = min(gain, least_gain), 0 if gain < least_gain / 2 else n_idle + 1
            rounds.approach(here, gain, goal := _goal(objective, here, tol))
            if 0 <= gain <= goal or (n_idle > 10 and abs(gain) < _ROUNDING * abs(here.value)):
                return rounds.end(here, Outcome(_last_step(objective.evaluate, here, step), n_rounds, True))
            trial = _search(objective.evaluate, here, step, gain) if gain > 0 else None
            if trial is None:
                if not history:
                    return rounds.end(here, Outcome(here.point, n_rounds, gain < 1e-9 * abs(here.value)))
                history.clear()
                objective.evaluate(here.point)
                break
            move, change, here = trial.point - here.point, trial.gradient - here.gradient, trial
            if (curvature := float(np.vdot(move, change))) > 0:
                history.append((move, change, curvature))
            was_misled |= trial.length < 0.2
        objective.sample_size *= 2 if objective.is_binary and (was_misled or n_rounds > 3) else 1
        if rounds.should_stop(here, n_rounds):
            return Outcome(here.point, n_rounds, True)
    return Outcome(here.point, max_rounds, False)


def _proximal(objective: Objective, point: Floats, l1: float, tol: float, max_rounds: int, rounds: _Rounds) -> Outcome:
    design, stepper = objective.design, Stepper(objective, l1)

    def evaluate(point: Floats) -> tuple[float, Floats]:
        value, gradient = objective.evaluate(point)
        return value + l1 * np.abs(point[:, :-1]).sum(), gradient

    here, lengths, earlier_gain = _Trial(point, *evaluate(point), 1.0), np.sqrt(design.squares), math.inf
    columns, is_settled = np.empty(0, np.int64), False
    for n_rounds in range(1, max_rounds + 1):
        sizes, support = np.abs(here.gradient[:, :-1]).max(axis=0), np.flatnonzero(here.point[:, :-1].any(axis=0))
        if not (is_settled and np.count_nonzero(sizes > l1) == np.count_nonzero(sizes[columns] > l1)):
            columns = more_columns(support, sizes, l1, lengths, design.table.is_dense or design.is_far)
            stepper.forget_model()
        stepper.is_exact |= n_rounds > _USUAL_ROUNDS
        step = stepper.step(here.point, here.gradient, columns)
        sizes[columns], coef = 0, here.point[:, :-1]
        gain = l1 * (np.abs(coef) - np.abs(coef + step[:, :-1])).sum() - float(np.vdot(step, here.gradient))
        rounds.approach(here, gain, goal := max(_goal(objective, here, tol), _ROUNDING**2 * here.value))
        if gain <= goal and sizes.max() <= l1:
            return rounds.end(here, Outcome(_last_step(evaluate, here, step), n_rounds, stepper.was_sound))
        trial = _search(evaluate, here, step, gain)
        is_stuck = trial and trial.length < 1 and trial.value >= here.value  # Rounding hides what is left.
        if trial is None or is_stuck or earlier_gain <= gain < _ROUNDING * here.value:
            return rounds.end(here, Outcome(here.point, n_rounds, stepper.was_sound and gain < 1e-9 * here.value))
        if trial.length < 1 or (n_rounds > 3 and gain > earlier_gain / 10):
            objective.sample_size *= 2
        is_settled = trial.length == 1 and gain < min(_NEAR * here.value, earlier_gain / 10)
        here, earlier_gain = trial, gain
        if rounds.should_stop(here, n_rounds):
            return Outcome(here.point, n_rounds, True)
    return Outcome(here.point, max_rounds, False)
