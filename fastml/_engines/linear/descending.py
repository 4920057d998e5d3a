"""Gradient descent, epoch by epoch, on batches of any size."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.density import dense_if_small, is_small
from fastml._core.memory import Floats, as_records
from fastml._core.rows import round_up
from fastml._core.simd import padded
from fastml._core.threads import run_parallel
from fastml._engines.linear.gradients import Differentiator
from fastml._engines.linear.stepping import (
    DOUBLES,
    N_PREPARED,
    NARROW,
    ROWS_AT_ONCE,
    RUNNERS,
    SCHEDULES,
    SINGLES,
    SPARSE,
    WIDE,
    Epoch,
    Learner,
    shuffle,
)
from fastml._engines.linear.table import Table, Weights

_MARGIN_LOSSES = {"hinge", "squared_hinge", "perceptron", "binomial", "modified_huber"}  # Their targets are 0 and 1.
_CURVATURES = {"squared_error": 1.0, "absolute_error": 1.0, "squared_hinge": 2.0, "squared_epsilon_insensitive": 2.0}
_SPARSE_INTERCEPT_SHARE = 0.01  # Every row moves the intercept, but few move any one coefficient.
_WIDE, _WORTH_NO_COPY = 512, 128  # Columns.
_SAMPLED_ROWS, _POWER_STEPS, _MOST_HALVINGS = 1024, 4, 30


class Settings(NamedTuple):
    loss: str
    epsilon: float
    alpha: float
    l1: float
    l2: float
    schedule: str
    rate: float
    power: float
    batch_size: int | None
    fits_intercept: bool
    average_from: float  # The first row to count, from 1.


class Problem(NamedTuple):
    """Targets and weights are per row of the table, and `rows` are those to learn from."""

    table: Table
    rows: NDArray[np.int64]
    targets: Floats
    weights: Weights
    sides: Floats | None  # For a classifier, per score: its class, that class's weight, and the others'.


class Stochastic:
    """Updates copies of the coefficients. `rates` may be changed between epochs."""

    def __init__(self, problem: Problem, settings: Settings, coef: Floats, intercepts: Floats, n_seen: float) -> None:
        n_scores, width = coef.shape
        self._table = table = _quickest_form(problem.table, settings).with_rows(problem.rows)
        self._job = job = _new_epoch(problem, table, settings)
        self._waiting: list[int] = []
        self._runner = RUNNERS[settings.loss, settings.batch_size == 1 and not settings.l1, _layout_of(table)]
        self._arrays, learners = padded(3 * n_scores * round_up(width), np.float64), []
        self._arrays = self._arrays[: 3 * n_scores * round_up(width)].reshape(3, n_scores, -1)
        self.coef, self.coef_sums = self._arrays[:2, :, :width]
        self.coef[:] = coef
        for index, (own, lag, paid) in enumerate(self._arrays.swapaxes(0, 1)):
            learner = Learner(coef=own, lag=lag, paid=paid, scale=1, intercept=intercepts[index], n_seen=n_seen)
            if problem.sides is not None:
                learner.label, learner.own_weight, learner.other_weight = problem.sides[index]
            learners += [learner, Learner()]  # The blank keeps threads from writing to one cache line.
        job.learners = as_records(learners)
        records = np.asarray(job.learners)[::2]
        self.intercepts, self.intercept_sums = records["intercept"], records["intercept_sum"]
        self.rates, self.objectives, self.n_seen = records["rate"], records["objective"], records["n_seen"]
        self.rates[:] = settings.rate
        job.blocks = table.new_blocks(min(table.n_threads, n_scores) if table.n_cells > 1 << 12 else 1, ROWS_AT_ONCE)
        for block in job.blocks.originals:
            block.scores, block.sums = padded(2 * job.batch_size + 16, np.float64), padded(N_PREPARED, np.float64)
        job.blocks = as_records(job.blocks.originals)

    def run_epoch(self, waiting: list[int], seed: int | None) -> None:
        """Train some of the scores. A seed shuffles the rows."""
        if seed is not None:
            shuffle(self._table.source.rows, seed)
        if waiting != self._waiting:
            self._waiting, self._job.waiting = waiting, 2 * np.array(waiting)
        run_parallel(self._runner, self._job, len(self._job.blocks))


def _quickest_form(table: Table, settings: Settings) -> Table:
    """Return the table, or a copy that is quicker to read in any order, epoch after epoch."""
    # Short sparse rows end at places that the CPU can't foresee. But they pay an L1 penalty at other times.
    X = table.X if settings.l1 else dense_if_small(table.X)
    if isinstance(X, np.ndarray) and is_small(X):
        return Table(np.ascontiguousarray(X, np.float64), table.n_threads)
    if table.is_dense and X.strides[1] != X.itemsize:  # Each row would take a cache miss per value.
        return Table(np.ascontiguousarray(X), table.n_threads)
    return table.canonical() if settings.schedule in ("pa1", "pa2") else table


def _layout_of(table: Table) -> int:
    """The table comes from `_quickest_form`, so its values are those of X, and a row's are adjacent."""
    if not table.is_dense:
        return SPARSE
    if table.X.dtype.kind == "f" and table.n_columns >= _WORTH_NO_COPY:
        return SINGLES if table.X.itemsize == 4 else DOUBLES
    return WIDE if table.n_columns > _WIDE else NARROW


def _new_epoch(problem: Problem, table: Table, settings: Settings) -> Epoch:
    job = Epoch(source=table.source, targets=problem.targets, is_classifier=problem.sides is not None)
    job.other_target = _other_target(settings)
    for name in ("epsilon", "l1", "l2", "alpha", "power", "average_from"):
        setattr(job, name, getattr(settings, name))
    if problem.weights is not None:
        job.weights = problem.weights
    job.schedule = SCHEDULES.index(settings.schedule)
    job.batch_size = min(settings.batch_size or table.n_rows, table.n_rows)
    job.intercept_share = settings.fits_intercept * (
        1 if problem.table.is_dense or job.batch_size > 1 else _SPARSE_INTERCEPT_SHARE
    )
    if settings.schedule == "optimal":  # The first step is then as long as the coefficients are expected to be.
        job.head_start = settings.alpha**-0.75
    if settings.schedule in ("optimal", "invscaling"):
        job.curvature, job.is_absolute = _CURVATURES.get(settings.loss, 0.0), settings.loss == "absolute_error"
        job.spread = 0.0 if settings.batch_size == 1 else _spread_of(problem, settings, job.batch_size)
    return job


def _other_target(settings: Settings) -> float:
    return 0.0 if settings.loss in _MARGIN_LOSSES else -1.0


def _spread_of(problem: Problem, settings: Settings, batch_size: int) -> float:
    """Estimate the largest eigenvalue of a batch's mean products, from that of a sample's and from their trace."""
    rows = problem.rows[:: math.ceil(len(problem.rows) / _SAMPLED_ROWS)]
    sample = problem.table.with_rows(rows).copy()
    weights = np.ones(len(rows)) if problem.weights is None else problem.weights[rows]
    weights = weights * (1.0 if problem.sides is None else problem.sides[:, 1:].max()) / len(rows)
    squares = (sample * sample).sum(axis=1) + settings.fits_intercept
    scores, largest = np.sqrt(squares) * np.cos(np.arange(len(rows))), 0.0
    for _ in range(2 * _POWER_STEPS):
        scores = weights * scores / max(math.sqrt(weights @ scores**2), 1e-150)
        scores = sample @ (scores @ sample) + settings.fits_intercept * scores.sum()
        largest = math.sqrt(weights @ scores**2)
    return max(largest + weights @ squares / batch_size, 1e-150)


class FullBatch:
    """Like `Stochastic`, with a step per epoch on all threads.

    A fixed rate is taken as it is. In place of a falling one, each step is sized by the curvature along the last
    (Barzilai and Borwein, 1988), and halved until the objective falls.
    """

    def __init__(self, problem: Problem, settings: Settings, coef: Floats, intercepts: Floats, n_seen: float) -> None:
        self._settings, self._n_rows, self._points = settings, len(problem.rows), np.column_stack([coef, intercepts])
        self._sums = np.zeros_like(self._points)
        self.coef, self.intercepts = self._points[:, :-1], self._points[:, -1]
        self.coef_sums, self.intercept_sums = self._sums[:, :-1], self._sums[:, -1]
        self._searches = settings.schedule in ("optimal", "invscaling")
        self.rates = np.full(len(coef), 1.0 if self._searches else settings.rate)
        self.n_seen = np.full(len(coef), n_seen)
        self._functions = [MeanObjective(problem, settings, index) for index in range(len(coef))]
        self.objectives, self._gradients = np.empty(len(coef)), np.empty_like(self._points)
        for index, point in enumerate(self._points):
            self.objectives[index], self._gradients[index] = self._functions[index].at(point)

    def run_epoch(self, waiting: list[int], _seed: int | None) -> None:
        for index in waiting:
            with np.errstate(all="ignore"):
                self._step(index)
            self.n_seen[index] += self._n_rows
            self._sums[index] += self._points[index] * min(
                max(self.n_seen[index] - self._settings.average_from, 0), self._n_rows
            )

    def _step(self, index: int) -> None:
        before, slopes, rate = self._points[index], self._gradients[index], self.rates[index]
        for _ in range(_MOST_HALVINGS):
            point = before - rate * slopes
            point[:-1] -= point[:-1].clip(-rate * self._settings.l1, rate * self._settings.l1)
            value, gradient = self._functions[index].at(point)
            if value <= self.objectives[index] or not self._searches:
                break
            rate /= 2 if value < 10 * self.objectives[index] else 16
        if self._searches:
            move, change = point - before, gradient - slopes
            curvature = move @ change
            # The long and the short form of the step in turn get along a valley faster than either.
            is_long = self.n_seen[index] // self._n_rows % 2
            rate = (
                4 * rate if not curvature > 0 else move @ move / curvature if is_long else curvature / (change @ change)
            )
            self.rates[index] = min(rate, 1e100)
        self._points[index], self.objectives[index], self._gradients[index] = point, value, gradient


class MeanObjective:
    """One score's mean loss plus its penalty."""

    def __init__(self, problem: Problem, settings: Settings, index: int) -> None:
        self._settings = settings
        self._n_rows = len(problem.rows)
        rows = np.sort(problem.rows) if len(problem.rows) < problem.table.n_rows else None
        table, targets, weights = problem.table, problem.targets, problem.weights
        if rows is not None:
            table, targets, weights = table.with_rows(rows), targets[rows], None if weights is None else weights[rows]
        if problem.sides is not None:
            label, own, other = problem.sides[index]
            if own != 1 or other != 1:
                weights = np.where(targets == label, own, other) * (1 if weights is None else weights)
            targets = np.where(targets == label, 1.0, _other_target(settings))
        self._differentiator = Differentiator(table, settings.loss, targets, weights)

    def at(self, point: Floats) -> tuple[float, Floats]:
        """Return its value, and its gradient but for the L1 penalty's. The intercept ends the point."""
        settings, coef = self._settings, point[:-1]
        found = self._differentiator.at(coef[None], point[-1], settings.epsilon)
        gradient = np.append(found.by_coef[0], found.by_intercept * settings.fits_intercept) / self._n_rows
        gradient[:-1] += settings.l2 * coef
        return found.loss / self._n_rows + settings.l1 * np.abs(coef).sum() + settings.l2 * (coef @ coef) / 2, gradient
