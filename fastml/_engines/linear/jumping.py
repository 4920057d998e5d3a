"""Jumps toward the minimum over the coordinates that aren't zero, which single steps near slowly if columns are alike.

While their signs hold, the objective is a quadratic. A few are solved for by Cholesky's method, and many by conjugate
gradients.
"""

import math

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Routine, Struct
from fastml._core.rows import fused, load_floats
from fastml._core.simd import LANES, floats, store, sum_of
from fastml._core.spans import copy
from fastml._engines.linear.quadratic import Quadratic, add_to_state, move, read_state, slope_at, terms_of

_STEPS_PER_ROUND = 15
_ENOUGH = 1e-4  # Of the squared gradient: the signs may still be wrong.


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
    was_solved: bool  # Whether the last jump can be taken as the answer.
    saved: Float64s  # Room for a point,
    vectors: Float64s  # for five values per coordinate,
    triangle: Float64s  # and for a Cholesky factor.
    visit: Routine
    jump: Routine


@helper
def is_penalised(job: Descent, coordinate: int) -> bool:
    return (coordinate % job.model.n_columns if job.model.n_scores > 1 else coordinate) < job.n_penalised


@helper
def penalties_of(job: Descent) -> tuple[float, float]:
    """Return the L1 penalty, and twice the L2 penalty."""
    sizes = squares = 0.0
    for index in range(job.n_active):
        value = job.model.point[job.active[index]] * is_penalised(job, job.active[index])
        sizes, squares = sizes + abs(value), squares + value * value
    return sizes * job.l1s[job.n_done], squares * job.l2s[job.n_done]


@helper
def objective_of(job: Descent) -> float:
    (linear, square), (l1_penalty, l2_penalty) = terms_of(job.model), penalties_of(job)
    return linear + l1_penalty + (square + l2_penalty) / 2


@helper
def is_worth_factoring(job: Descent) -> bool:
    """Compare the cycles per coordinate with those of the steps that this point has had, or is about to."""
    size, n_steps = job.n_active, job.n_rounds[job.n_done] * _STEPS_PER_ROUND
    has_room = size > 0 and size * size <= len(job.triangle)
    return has_room and size * (size / 40 + 6) <= n_steps * (job.model.pitch / LANES + 30)


@kernel
def jump(job: Descent) -> None:
    model, size = job.model, 0
    for i in range(job.n_active):
        job.active[size] = job.active[i]
        size += model.point[job.active[i]] != 0
    job.n_active = size
    steps, pulls, extras = job.vectors[:size], job.vectors[size:], job.vectors[2 * size :]
    for i in range(size):
        own, l1, l2 = job.active[i], job.l1s[job.n_done], job.l2s[job.n_done]
        share, value = 1.0 * is_penalised(job, own), model.point[own]
        pulls[i] = -slope_at(model, own) - share * (math.copysign(l1, value) + l2 * value)
        steps[i], extras[i] = 0.0, model.damping[own] + share * l2 + 1e-12 * model.diagonal[own]
    if not (is_worth_factoring(job) and _by_cholesky(job, steps, pulls, extras)):
        _by_conjugate_gradients(job, steps, pulls, extras)
    _follow(job, steps)


@helper
def _dot(left: Float64s, right: Float64s, size: int) -> float:
    sums = floats(0.0)
    for at in range(0, size, LANES):
        sums = fused(load_floats(left, at, size - at), load_floats(right, at, size - at), sums)
    return sum_of(sums)


@helper
def _by_cholesky(job: Descent, steps: Float64s, pulls: Float64s, extras: Float64s) -> bool:
    """`extras` are added to the diagonal. Return whether it succeeded."""
    model, size = job.model, len(steps)
    for i in range(size):
        own, row = job.active[i], job.triangle[i * size :]
        for j in range(i):  # The diagonal holds inverses.
            other = job.triangle[j * size :]
            row[j] = (model.gram[own * model.pitch + job.active[j]] - _dot(row, other, j)) * other[j]
        pivot = model.diagonal[own] + extras[i] - _dot(row, row, i)
        if not pivot > 0:
            return False
        row[i] = 1 / math.sqrt(pivot)
    for i in range(size):
        steps[i] = (pulls[i] - _dot(job.triangle[i * size :], steps, i)) * job.triangle[i * size + i]
    for i in range(size - 1, -1, -1):
        steps[i] *= job.triangle[i * size + i]
        for j in range(i):
            steps[j] -= job.triangle[i * size + j] * steps[i]
    return True


@helper
def _by_conjugate_gradients(job: Descent, steps: Float64s, pulls: Float64s, extras: Float64s) -> None:
    """Stop early if many signs would change."""
    model, size, state = job.model, len(steps), job.model.state
    directions, images, model.state = job.vectors[3 * size :], job.vectors[4 * size :], job.saved[: len(state)]
    first = earlier = math.inf
    for _ in range(_STEPS_PER_ROUND * min(job.n_rounds[job.n_done] + 1, 3)):
        square = curvature = 0.0
        for i in range(size):
            images[i] = pulls[i] / (model.diagonal[job.active[i]] + extras[i])
            square += images[i] * pulls[i]
        first = square if earlier == math.inf else first
        if not square > max(_ENOUGH, job.tol) * first:
            break
        for place in range(0, len(state), LANES):
            store(model.state, place, floats(0.0))
        for i in range(size):
            directions[i] = images[i] if earlier == math.inf else images[i] + square / earlier * directions[i]
            add_to_state(model, job.active[i], directions[i])
        for i in range(size):
            images[i] = read_state(model, job.active[i]) + extras[i] * directions[i]
            curvature += images[i] * directions[i]
        if not curvature > 0:
            break
        earlier, length, n_crossed = square, square / curvature, 0
        for i in range(size):
            steps[i], pulls[i] = steps[i] + length * directions[i], pulls[i] - length * images[i]
            n_crossed += _crosses(job, i, steps[i])
        if n_crossed > size // 5 + 2:
            break
    model.state = state


@helper
def _crosses(job: Descent, i: int, step: float) -> bool:
    value, has_kink = job.model.point[job.active[i]], job.l1s[job.n_done] > 0 or job.is_positive
    return has_kink and is_penalised(job, job.active[i]) and (value + step) * math.copysign(1.0, value) < 0


@helper
def _follow(job: Descent, steps: Float64s) -> None:
    """Up to the first zero, the way leads down. Going on, and leaving each coordinate at its zero, often does too."""
    model, safe, blocker = job.model, 1.0, -1
    for i in range(len(steps)):
        if _crosses(job, i, safe * steps[i]):
            safe, blocker = -model.point[job.active[i]] / steps[i], i
    job.was_solved = blocker < 0 or not len(model.gram)
    length, before = 1.0, objective_of(job) if blocker >= 0 else 0.0
    copy(model.point, job.saved, len(model.point))
    while True:
        length = length if length > 2 * safe and length > 0.01 else safe
        for i in range(len(steps)):
            stops = i == blocker or _crosses(job, i, length * steps[i])
            move(model, job.active[i], 0.0 if stops else model.point[job.active[i]] + length * steps[i])
        if length == safe or objective_of(job) < before:
            return
        copy(job.saved, model.point, len(model.point))
        length /= 3
