"""Coordinate descent on a quadratic with L1 and L2 penalties, along a path of those.

A *round* visits every coordinate once, and then only those that aren't zero. Every few visits, Anderson's
extrapolation jumps to where they were heading (Bertrand and Massias, 2021). Where it costs no more than that, the
non-zero coordinates are solved for outright, which makes the result exact.
"""

import math
from typing import NamedTuple

import numpy as np

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Routine, Struct, invoke
from fastml._core.rows import fused, load_floats
from fastml._core.simd import LANES, floats, load, store, sum_of
from fastml._core.spans import copy
from fastml._core.threads import batches
from fastml._engines.linear.quadratic import Quadratic, move, slope_at, terms_of
from fastml._engines.linear.table import Floats

_MEMORY, _JUMPS_PER_ROUND = 5, 3
_MOST_SOLVED = 1024
_FIRST_CALL_CELLS = 1 << 23
_NOISE = 1e-13  # Of a slope, as a share of the most that it could be.


class Rules(NamedTuple):
    tol: float
    max_rounds: int
    is_positive: bool = False


class Descent(Struct):
    """A point is done when no step is over `tol` of the largest change, for columns of length 1.

    If the quadratic is a squared error about zero, its duality gap must also be within `tol` of the `target_squares`.
    """

    model: Quadratic
    n_penalised: int  # Of the columns.
    tol: float
    max_rounds: int
    is_positive: bool
    target_squares: float
    l1s: Float64s  # Per point of the path, as are the next four.
    l2s: Float64s
    path: Float64s
    gaps: Float64s
    n_rounds: Int64s
    n_done: int
    n_failed: int
    active: Int32s
    n_active: int
    is_still: bool
    was_solved: bool  # For this point.
    history: Float64s
    triangle: Float64s
    work: Float64s
    visit: Routine


def descend(
    model: Quadratic, n_penalised: int, l1s: Floats, l2s: Floats, rules: Rules, target_squares: float = 0.0
) -> Descent:
    """Go on from the model's point."""
    size = len(model.slopes)
    job = Descent(model=model, n_penalised=n_penalised, target_squares=target_squares, visit=_visit, **rules._asdict())
    job.l1s, job.l2s, job.active = np.array(l1s, np.float64), np.array(l2s, np.float64), np.empty(size, np.int32)
    job.path, job.gaps, job.n_rounds = np.empty((len(l1s), size)), np.zeros(len(l1s)), np.zeros(len(l1s), np.int64)
    job.history, job.work = np.empty((_MEMORY + 1) * len(model.point)), np.empty(_MEMORY * (_MEMORY + 1))
    job.triangle = np.empty((min(size, _MOST_SOLVED) + 1) ** 2 if "gram" in vars(model) else 0)
    n_cells = vars(model).get("gram", vars(model).get("values")).size * model.n_scores  # type: ignore[union-attr]
    for start, stop in batches(0, len(l1s) * rules.max_rounds, _FIRST_CALL_CELLS // (n_cells + 1) + 1):
        if _run_rounds(job, stop - start):
            break
    return job


@kernel
def move_to(model: Quadratic, coef: Float64s) -> None:
    for coordinate in range(len(coef)):
        if coef[coordinate] != model.point[coordinate]:
            move(model, coordinate, coef[coordinate])


@kernel
def _run_rounds(job: Descent, count: int) -> bool:
    """Return whether the path is done."""
    model, size = job.model, len(job.model.point)
    for _ in range(count):
        at = job.n_done
        invoke(job.visit, job, True)
        job.n_rounds[at] += 1
        is_last = job.n_rounds[at] == job.max_rounds
        solves = _is_worth_solving(job)
        if (job.is_still and (job.was_solved or not solves)) or is_last:
            job.gaps[at] = _gap(job) if job.target_squares else 0.0
            is_good = job.gaps[at] <= max(job.tol, 1e-14) * job.target_squares
            if is_good or is_last:
                copy(model.point, job.path[at * len(model.slopes) :], len(model.slopes))
                job.n_done, job.n_failed = at + 1, job.n_failed + (not is_good)
                job.was_solved = False
                if job.n_done == len(job.l1s):
                    return True
                continue
        job.was_solved |= solves
        if solves and _solve_active(job):
            continue
        was_still = job.is_still  # Then only the gap is left to close.
        for visit in range(_JUMPS_PER_ROUND * _MEMORY):
            copy(model.point, job.history[visit % _MEMORY * size :], size)
            invoke(job.visit, job, False)
            if job.is_still and not was_still:
                break
            if visit % _MEMORY == _MEMORY - 1:
                _extrapolate(job)
    return False


@helper
def _is_worth_solving(job: Descent) -> bool:
    """Compare the cycles per coordinate with those of the visits that this point has had, or is about to."""
    size, visits = job.n_active, job.n_rounds[job.n_done] * _JUMPS_PER_ROUND * _MEMORY
    has_room = size > 0 and size * (size + 1) <= len(job.triangle)
    return has_room and size * (size / 40 + 6) <= visits * (job.model.pitch / LANES + 30)


@helper
def _dot(left: Float64s, right: Float64s, size: int) -> float:
    sums = floats(0.0)
    for at in range(0, size, LANES):
        sums = fused(load_floats(left, at, size - at), load_floats(right, at, size - at), sums)
    return sum_of(sums)


@helper
def _solve_active(job: Descent) -> bool:
    """Head for the minimum for the present signs, by Cholesky's method; return whether no zero was in the way."""
    model, size, l1, l2 = job.model, job.n_active, job.l1s[job.n_done], job.l2s[job.n_done]
    steps = job.triangle[size * size :]
    for i in range(size):
        own, row = job.active[i], job.triangle[i * size :]
        share, value = 1.0 * _is_penalised(job, own), model.point[own]
        for j in range(i):  # The diagonal holds inverses.
            other = job.triangle[j * size :]
            row[j] = (model.gram[own * model.pitch + job.active[j]] - _dot(row, other, j)) * other[j]
        pivot = model.diagonal[own] * (1 + 1e-12) + model.damping[own] + share * l2 - _dot(row, row, i)
        if not pivot > 0:
            return False
        row[i] = 1 / math.sqrt(pivot)
        pull = -slope_at(model, own) - share * (math.copysign(l1, value) + l2 * value)
        steps[i] = (pull - _dot(row, steps, i)) * row[i]
    length, blocker = 1.0, -1
    for i in range(size - 1, -1, -1):
        steps[i] *= job.triangle[i * size + i]
        for j in range(i):
            steps[j] -= job.triangle[i * size + j] * steps[i]
        value, has_kink = model.point[job.active[i]], (l1 > 0 or job.is_positive) and _is_penalised(job, job.active[i])
        if has_kink and (value + length * steps[i]) * math.copysign(1.0, value) < 0:
            length, blocker = -value / steps[i], i
    # Going on past the first zero, and leaving all that arrive at theirs, often settles many signs at once.
    reach, before = 1.0, _objective(job) if blocker >= 0 else 0.0
    copy(model.point, job.history, len(model.point))
    while True:
        reach = reach if reach > 2 * length and reach > 0.01 else length
        for i in range(size):
            value = model.point[job.active[i]]
            stops = (value + reach * steps[i]) * math.copysign(1.0, value) < 0 or i == blocker
            stops = stops and blocker >= 0 and _is_penalised(job, job.active[i])
            move(model, job.active[i], 0.0 if stops else value + reach * steps[i])
        if reach == length or _objective(job) < before:
            return blocker < 0
        copy(job.history, model.point, len(model.point))
        reach /= 4


@helper
def _is_penalised(job: Descent, coordinate: int) -> bool:
    return (coordinate % job.model.n_columns if job.model.n_scores > 1 else coordinate) < job.n_penalised


@kernel
def _visit(job: Descent, is_whole: bool) -> None:
    model, n_active, longest, farthest = job.model, 0, 0.0, 0.0
    for index in range(len(model.slopes) if is_whole else job.n_active):
        coordinate = index if is_whole else job.active[index]
        share, old = 1.0 * _is_penalised(job, coordinate), model.point[coordinate]
        own = model.diagonal[coordinate] + model.damping[coordinate]
        pull, curvature = own * old - slope_at(model, coordinate), own + share * job.l2s[job.n_done]
        excess = (pull if job.is_positive and share else abs(pull)) - share * job.l1s[job.n_done]
        new = math.copysign(excess, pull) / curvature if excess > 0 and curvature > 0 else 0.0
        if new != old:
            move(model, coordinate, new)
        change = new - model.start[coordinate]
        longest, farthest = max(longest, (new - old) * (new - old) * own), max(farthest, change * change * own)
        job.active[n_active] = coordinate
        n_active += new != 0 or not is_whole
    job.n_active, job.is_still = n_active, longest <= job.tol * job.tol * farthest


@helper
def _penalty(job: Descent) -> tuple[float, float]:
    """Return the L1 penalty, and twice the L2 penalty."""
    sizes = squares = 0.0
    for index in range(job.n_active):
        value = job.model.point[job.active[index]] * _is_penalised(job, job.active[index])
        sizes, squares = sizes + abs(value), squares + value * value
    return sizes * job.l1s[job.n_done], squares * job.l2s[job.n_done]


@helper
def _objective(job: Descent) -> float:
    (linear, square), (l1_penalty, l2_penalty) = terms_of(job.model), _penalty(job)
    return linear + l1_penalty + (square + l2_penalty) / 2


@helper
def _gap(job: Descent) -> float:
    """Return the lower of two duality gaps: for residuals scaled until they suit the L1 penalty, and as they are."""
    model, l1, l2 = job.model, job.l1s[job.n_done], job.l2s[job.n_done]
    (linear, square), (l1_penalty, l2_penalty) = terms_of(model), _penalty(job)
    strongest, unscaled = 0.0, l1_penalty + l2_penalty / 2
    for column in range(job.n_penalised):
        slope, value, own = slope_at(model, column), model.point[column], model.diagonal[column]
        noise, pull = _NOISE * math.sqrt(own * job.target_squares), -slope - l2 * value
        strongest = max(strongest, (pull if job.is_positive else abs(pull)) - noise)
        excess = max((-slope if job.is_positive else abs(slope)) - l1, 0.0)
        # Without penalties there is no dual, and this is what the next steps would gain.
        unscaled += slope * value * (l1 + l2 > 0) + (excess * excess / (2 * (l2 or own)) if excess and own else 0.0)
    scale = l1 / strongest if strongest > l1 else 1.0
    residual = job.target_squares + 2 * linear + square + l2_penalty
    scaled = residual * (1 + scale * scale) / 2 + l1_penalty - scale * (job.target_squares + linear)
    return max(scaled if l1 and not l2 else min(scaled, abs(unscaled)), 0.0)


@helper
def _extrapolate(job: Descent) -> None:
    """Mix the last points so that their steps cancel best, and stay there if that is lower."""
    model, size, n_coordinates, work = job.model, len(job.model.point), len(job.model.slopes), job.work
    copy(model.point, job.history[_MEMORY * size :], size)
    for i in range(_MEMORY):
        for j in range(i + 1):
            sums = floats(0.0)
            for at in range(0, n_coordinates, LANES):
                one = load(job.history, (i + 1) * size + at) - load(job.history, i * size + at)
                other = load(job.history, (j + 1) * size + at) - load(job.history, j * size + at)
                sums += one * other * load_floats(model.diagonal, at, n_coordinates - at)
            work[i * _MEMORY + j] = work[j * _MEMORY + i] = sum_of(sums) * (1 + 1e-12 * (i == j))
    mix, total, before = work[_MEMORY * _MEMORY :], 0.0, _objective(job)
    _solve_for_ones(work, mix)
    for i in range(_MEMORY):
        total += mix[i]
    for i in range(_MEMORY):
        mix[i] /= total
        if not abs(mix[i]) < 1e4:  # The state would lose digits.
            return
    last = job.history[_MEMORY * size :]
    for at in range(0, size, LANES):
        sums = floats(0.0)
        for i in range(_MEMORY - 1):
            sums = fused(load(job.history, (i + 1) * size + at) - load(last, at), mix[i], sums)
        store(model.point, at, load(last, at) + sums)
    is_allowed = True
    for column in range(job.n_penalised if job.is_positive else 0):
        is_allowed &= model.point[column] >= 0
    if not (is_allowed and _objective(job) < before):
        copy(last, model.point, size)


@helper
def _solve_for_ones(matrix: Float64s, solution: Float64s) -> None:
    for i in range(_MEMORY):
        solution[i] = 1.0
    for i in range(_MEMORY):
        for j in range(_MEMORY):
            factor = matrix[j * _MEMORY + i] / matrix[i * _MEMORY + i] if j != i else 0.0
            solution[j] -= factor * solution[i]
            for k in range(_MEMORY):
                matrix[j * _MEMORY + k] -= factor * matrix[i * _MEMORY + k]
    for i in range(_MEMORY):
        solution[i] /= matrix[i * _MEMORY + i]
