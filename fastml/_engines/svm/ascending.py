"""Linear machines without an intercept, by coordinate ascent on the dual, a row at a time (Hsieh et al., 2008)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Floats, Int32s, Routine, Struct, invoke
from fastml._core.random import advance, below
from fastml._core.reports import Convergence, Report
from fastml._core.rows import fused, round_up
from fastml._core.simd import LANES, floats, load, store, sum_of
from fastml._core.spans import prefetch
from fastml._core.threads import Cancellation
from fastml._engines.distances.points import Matrix, Points, as_points, extent_of, prefetch_row, value_at, values_at

_CELLS_PER_CALL = 1 << 26


class _Ascent(Struct):
    points: Points
    labels: Int32s  # For one score, 1 is the positive class.
    limits: Float64s  # Each row's C.
    squares: Float64s
    is_squared: bool
    n_scores: int
    pitch: int
    coef: Float64s
    alphas: Float64s
    order: Int32s  # The rows still visited come first.
    n_active: int
    random: int
    slack: float  # A row whose alpha is pressed against a limit by more than this is left out for now.
    violation: float  # The largest in this epoch.
    visit: Routine
    is_left_out: bool
    scratch: Float64s
    n_epochs: int
    has_converged: bool


class Outcome(NamedTuple):
    coef: Floats
    n_epochs: int
    has_converged: bool


class Task(NamedTuple):
    labels: NDArray[np.int32]
    limits: Floats  # Each row's C.
    loss: str  # "hinge", "squared_hinge" or, for a score per label, "crammer_singer".
    tol: float
    max_epochs: int


def ascend(X: Matrix, task: Task, cancellation: Cancellation, report: Report | None) -> Outcome:
    labels, limits, loss, tol, max_epochs = task
    n_scores, order = int(labels.max()) + 1 if loss == "crammer_singer" else 1, np.flatnonzero(limits).astype(np.int32)
    job = _Ascent(points=as_points(X), labels=labels, limits=limits, n_scores=n_scores, pitch=round_up(X.shape[1]))
    job.coef = np.zeros((n_scores, job.pitch))
    job.alphas = np.zeros((len(labels), n_scores))
    job.squares = np.empty(len(labels))
    job.order, job.n_active, job.slack, job.scratch = order, len(order), math.inf, np.empty(2 * n_scores)
    job.is_squared, job.visit = loss == "squared_hinge", _visit_many if loss == "crammer_singer" else _visit_one
    _find_squares(job)
    convergence = Convergence()
    while job.n_epochs < max_epochs and not (job.has_converged or cancellation.requested):
        _run_epochs(job, tol, max_epochs, _CELLS_PER_CALL * len(labels) // (n_scores * (X.size + len(labels))))
        if report:
            report(is_step=False, share=max(job.n_epochs / max_epochs, convergence.share(job.violation, tol)))
    return Outcome(job.coef[:, : X.shape[1]], job.n_epochs, job.has_converged)


@kernel
def _find_squares(job: _Ascent) -> None:
    for row in range(job.points.n_rows):
        (start, stop), sums = extent_of(job.points, row), floats(0.0)
        for entry in range(start, stop, LANES):
            sums = fused(values_at(job.points, entry, stop - entry), values_at(job.points, entry, stop - entry), sums)
        job.squares[row] = sum_of(sums)


@helper
def _dot(points: Points, row: int, coef: Float64s) -> float:
    (start, stop), sums, even, odd = extent_of(points, row), floats(0.0), 0.0, 0.0
    if not len(points.row_starts):
        for entry in range(start, stop, LANES):
            sums = fused(values_at(points, entry, stop - entry), load(coef, entry - start), sums)
        return sum_of(sums)
    for entry in range(start, stop - 1, 2):
        even += value_at(points, entry) * coef[points.columns[entry]]
        odd += value_at(points, entry + 1) * coef[points.columns[entry + 1]]
    return even + odd + (value_at(points, stop - 1) * coef[points.columns[stop - 1]] if stop - start & 1 else 0.0)


@helper
def _add(points: Points, row: int, factor: float, coef: Float64s) -> None:
    start, stop = extent_of(points, row)
    if len(points.row_starts):
        for entry in range(start, stop):
            coef[points.columns[entry]] += value_at(points, entry) * factor
    else:
        for entry in range(start, stop, LANES):
            store(coef, entry - start, fused(values_at(points, entry, stop - entry), factor, load(coef, entry - start)))


@helper
def _fetch(job: _Ascent, row: int, later: int) -> None:
    points = job.points
    for span in (job.limits, job.squares):
        prefetch(span, row)
    prefetch(job.alphas, row * job.n_scores)
    prefetch(job.labels, row)
    if len(points.row_starts):
        prefetch(points.row_starts, later)
        for entry in range(points.row_starts[row], min(points.row_starts[row + 1], points.row_starts[row] + 64), 8):
            prefetch(points.columns, entry)
            prefetch(points.float64s, entry)
    else:
        prefetch_row(points, row)


@kernel
def _run_epochs(job: _Ascent, tol: float, max_epochs: int, most_visits: int) -> None:
    order = job.order
    while job.n_epochs < max_epochs and most_visits >= 0 and not job.has_converged:
        size, job.violation, job.n_active = job.n_active, 0.0, 0
        for i in range(size - 1, 0, -1):
            job.random = advance(job.random)
            other = below(i + 1, job.random)
            order[i], order[other] = order[other], order[i]
        for i in range(size):
            _fetch(job, order[min(i + 4, size - 1)], order[min(i + 8, size - 1)])
            invoke(job.visit, job, order[i])
            order[i], order[job.n_active] = order[job.n_active], order[i]
            job.n_active += not job.is_left_out
        job.n_epochs, most_visits, job.slack = job.n_epochs + 1, most_visits - size, job.violation
        if job.violation <= tol:
            job.has_converged, job.n_active, job.slack = size == len(order), len(order), math.inf


@kernel
def _visit_one(job: _Ascent, row: int) -> None:
    sign, alpha, limit = 2.0 * job.labels[row] - 1, job.alphas[row], job.limits[row]
    ridge, limit = (0.5 / limit, math.inf) if job.is_squared else (0.0, limit)
    slope = sign * _dot(job.points, row, job.coef) - 1 + ridge * alpha
    is_stuck = (alpha == 0 and slope >= 0) or (alpha == limit and slope <= 0)
    job.is_left_out = is_stuck and abs(slope) > job.slack
    if not is_stuck and slope != 0:
        job.violation = max(job.violation, abs(slope))
        job.alphas[row] = min(max(alpha - slope / (job.squares[row] + ridge), 0.0), limit)
        _add(job.points, row, sign * (job.alphas[row] - alpha), job.coef)


@kernel
def _visit_many(job: _Ascent, row: int) -> None:
    """A row's alphas add up to 0. Its class's is at most C, and the others' at most 0 (Crammer and Singer, 2001)."""
    count, label, square = job.n_scores, job.labels[row], job.squares[row]
    alphas, slopes, excesses = job.alphas[row * count :], job.scratch, job.scratch[count:]
    top, bottom, second, n_movable = -math.inf, math.inf, math.inf, 0
    for index in range(count):
        slopes[index] = slope = _dot(job.points, row, job.coef[index * job.pitch :]) + (index != label)
        top, limit = max(top, slope), job.limits[row] * (index == label)
        if alphas[index] < limit:
            bottom, n_movable = min(bottom, slope), n_movable + 1
        excesses[index] = slope + square * (limit - alphas[index])
    for index in range(count):
        second = min(second, top - slopes[index] if slopes[index] < top else math.inf)
    job.is_left_out = square == 0 or (n_movable == 1 and bottom == top and second > job.slack)
    if square == 0 or top == bottom:
        return
    job.violation = max(job.violation, top - bottom)
    # Project onto a simplex: raise a level until the excesses above it add up to the budget.
    level, n_above = -math.inf, count + 1
    while True:
        total, n_now = -square * job.limits[row], 0
        for index in range(count):
            total, n_now = total + excesses[index] * (excesses[index] > level), n_now + (excesses[index] > level)
        if n_now >= n_above or not n_now:
            break
        level, n_above = total / n_now, n_now
    for index in range(count):
        alpha = job.limits[row] * (index == label) - max(excesses[index] - level, 0.0) / square
        if alpha != alphas[index]:
            _add(job.points, row, alpha - alphas[index], job.coef[index * job.pitch :])
            alphas[index] = alpha
