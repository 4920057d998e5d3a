"""Coordinate descent on a quadratic with L1 and L2 penalties, along a path of those.

A *round* visits every coordinate, then twice those that aren't zero, and then makes a jump (see `jumping`).
"""

import math
from typing import NamedTuple

import numpy as np

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Floats, invoke
from fastml._core.reports import Report
from fastml._core.spans import copy
from fastml._core.threads import batches
from fastml._engines.linear.jumping import Descent, is_penalised, is_worth_factoring, jump, penalties_of
from fastml._engines.linear.quadratic import Quadratic, move, slope_at, terms_of

_MOST_FACTORED, _MOST_VISITS, _FIRST_JUMPS, _PATIENCE = 1024, 30, 8, 8
_FIRST_CALL_CELLS = 1 << 23
_NOISE = 1e-13  # Of a slope, as a share of the most that it could be.


class Rules(NamedTuple):
    tol: float
    max_rounds: int
    is_positive: bool = False


def descend(
    model: Quadratic,
    n_penalised: int,
    l1s: Floats,
    l2s: Floats,
    rules: Rules,
    target_squares: float = 0.0,
    report: Report | None = None,
) -> Descent:
    """Go on from the model's point."""
    size = len(model.slopes)
    job = Descent(model=model, n_penalised=n_penalised, target_squares=target_squares, visit=_visit, **rules._asdict())
    job.l1s, job.l2s, job.active = np.array(l1s, np.float64), np.array(l2s, np.float64), np.empty(size, np.int32)
    job.path, job.gaps, job.n_rounds = np.empty((len(l1s), size)), np.zeros(len(l1s)), np.zeros(len(l1s), np.int64)
    job.saved, job.vectors, job.jump = np.empty(len(model.point)), np.empty(5 * size), jump
    job.triangle = np.empty(min(size, _MOST_FACTORED) ** 2 if "gram" in vars(model) else 0)
    n_cells = vars(model).get("gram", vars(model).get("values")).size * model.n_scores  # type: ignore[union-attr]
    for start, stop in batches(0, len(l1s) * rules.max_rounds, _FIRST_CALL_CELLS // (n_cells + 1) + 1):
        if _run_rounds(job, stop - start):
            break
        if report:
            report(is_step=False, share=job.n_done / len(l1s))
    return job


@kernel
def move_to(model: Quadratic, coef: Float64s) -> None:
    for coordinate in range(len(coef)):
        if coef[coordinate] != model.point[coordinate]:
            move(model, coordinate, coef[coordinate])


@kernel
def _run_rounds(job: Descent, count: int) -> bool:
    """Return whether the path is done."""
    model = job.model
    for _ in range(count):
        at = job.n_done
        invoke(job.visit, job, True)
        job.n_rounds[at] += 1
        is_last = job.n_rounds[at] == job.max_rounds
        # Small steps alone prove little. It takes the gap too, or a jump: where H is at hand, one with the final signs.
        has_proof = job.target_squares > 0 and (job.n_rounds[at] > _PATIENCE or not is_worth_factoring(job))
        is_calm = job.is_still or (
            has_proof and job.n_rounds[at] > 4 * _PATIENCE
        )  # Steps may wander along a flat floor.
        if (is_calm and (has_proof or job.was_solved or not job.n_active)) or is_last:
            job.gaps[at] = _gap(job) if job.target_squares else 0.0
            is_good = job.gaps[at] <= max(job.tol, 1e-14) * job.target_squares
            if is_good or is_last:
                copy(model.point, job.path[at * len(model.slopes) :], len(model.slopes))
                job.n_done, job.n_failed = at + 1, job.n_failed + (not is_good)
                job.was_solved = False
                if job.n_done == len(job.l1s):
                    return True
                continue
        for n_visits in range(_MOST_VISITS):
            if n_visits >= 2 and not _is_singular(job):
                break
            invoke(job.visit, job, False)
        # After a jump that a zero cut short, a visit would only bring that coordinate back.
        for _ in range(max(_FIRST_JUMPS, job.n_rounds[at]) if not _is_singular(job) else job.n_rounds[at] % 4 == 0):
            invoke(job.jump, job)
            if job.was_solved or not is_worth_factoring(job):
                break
    return False


@helper
def _is_singular(job: Descent) -> bool:
    """A jump then gets rid of just one coordinate, and visits of many."""
    return 0 < job.model.max_rank < job.n_active and job.l2s[job.n_done] == 0 and job.l1s[job.n_done] > 0


@kernel
def _visit(job: Descent, is_whole: bool) -> None:
    model, n_active, longest, farthest = job.model, 0, 0.0, 0.0
    for index in range(len(model.slopes) if is_whole else job.n_active):
        coordinate = index if is_whole else job.active[index]
        share, old = 1.0 * is_penalised(job, coordinate), model.point[coordinate]
        own = model.diagonal[coordinate] + model.damping[coordinate]
        pull, curvature = own * old - slope_at(model, coordinate), own + share * job.l2s[job.n_done]
        excess = (pull if job.is_positive and share else abs(pull)) - share * job.l1s[job.n_done]
        new = math.copysign(excess, pull) / curvature if excess > 0 and curvature > 0 else 0.0
        if new != old:
            move(model, coordinate, new)
            job.was_solved &= old != 0 or not len(model.gram)
        change = new - model.start[coordinate]
        longest, farthest = max(longest, (new - old) * (new - old) * own), max(farthest, change * change * own)
        job.active[n_active] = coordinate
        n_active += new != 0
    job.n_active, job.is_still = n_active, longest <= job.tol * job.tol * farthest


@helper
def _gap(job: Descent) -> float:
    """Return the lower of two duality gaps: for residuals scaled until they suit the L1 penalty, and as they are."""
    model, l1, l2 = job.model, job.l1s[job.n_done], job.l2s[job.n_done]
    (linear, square), (l1_penalty, l2_penalty) = terms_of(model), penalties_of(job)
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
