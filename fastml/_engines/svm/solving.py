"""Solving a dual problem: in rounds, on ever fewer rows, and in float32 for as long as that is accurate enough."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.ordering import new_heap
from fastml._core.precision import new_values
from fastml._core.reports import Convergence, Report
from fastml._core.simd import padded
from fastml._core.threads import Cancellation, count_parts, run_parallel
from fastml._engines.svm import rounds
from fastml._engines.svm.functions import GRAIN, LINEAR, Space
from fastml._engines.svm.rounds import GROUP, Round, Spreading
from fastml._engines.svm.steps import STEPPERS, Dual, Square, gap_of, new_dual, part_of, refresh

_SOLVED_WHOLE = 512
_SMALL_SET, _LARGE_SET = 256, 512  # A large one saves rounds, which pays if they meet
_MANY_ROWS = 3000  # so many rows.
_KEPT = 0.4  # The share of a working set that may come from the last.
_INNER_GAIN, _PART_GAIN = 0.1, 0.03  # The share of its gap that a working set is left with, and a part.
_SHRUNK = 0.6  # The largest share of the rows that makes a part.
_ROUNDS_PER_CHECK = 4
_WORTH_KEEPING = 3.0  # Cycles per value.
_CYCLES_WORTH_A_THREAD = 1 << 14
_MEANINGLESS = 1e14  # Rounding then decides the scores.
_MOST_STEPS = 1 << 28
_STEPS_PER_CALL = 1 << 15
_FEW_STEPS, _POLISH = 500, 1e-6


class Problem(NamedTuple):
    rows: NDArray[np.int32]
    targets: NDArray[np.float64]
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    epsilon: float = 0.0


class Settings(NamedTuple):
    tol: float
    max_iter: int  # -1 for no limit.
    cache_bytes: float
    n_threads: int
    n_sharing: int = 1  # The problems that are solved at once, and share the cache.
    cancellation: Cancellation | None = None
    report: Report | None = None


class Solution(NamedTuple):
    betas: NDArray[np.float64]
    intercept: float
    n_steps: int
    has_converged: bool
    coef: Any = None  # Under the linear kernel, a dense or sparse row.


class Solver:
    def __init__(self, space: Space, problem: Problem, settings: Settings) -> None:
        self._space, self._problem, self._settings, self._n_steps = space, problem, settings, 0
        self._most_steps = settings.max_iter if settings.max_iter >= 0 else _MOST_STEPS
        self._tol = max(settings.tol, 1e-14 * np.sort(np.abs(problem.targets))[len(problem.rows) // 2])
        self._is_unbounded = np.isinf(problem.highs).any()
        self._is_linear = space.formula.kind == LINEAR
        self._errors = space.single_errors if len(problem.rows) > _SOLVED_WHOLE else None
        self._is_single = self._errors is not None
        self._function, self._convergence = space.function(self._is_single), Convergence()

    def solve(self) -> Solution:
        rows, targets, lows, highs, epsilon = self._problem
        dual = new_dual(rows, epsilon, residuals=targets, lows=lows, highs=highs)
        self._descend(dual, self._tol)
        if self._noise(dual) > self._tol / 2 and self._may_go_on():
            self._is_single, self._function, support = False, self._space.function(False), np.flatnonzero(dual.betas)
            dual.residuals[: dual.size] = self._less_values(targets, rows, rows[support], dual.betas[support])
            refresh(dual)
            self._descend(dual, self._tol)
        is_free = (dual.ups == dual.downs)[: dual.size]
        ends = [end for end in (dual.top, dual.bottom) if abs(end) != math.inf]
        intercept = np.mean((dual.residuals + dual.ups)[: dual.size][is_free] if is_free.any() else ends)
        if not math.isfinite(intercept + sum(ends)):
            raise ValueError("The dual coefficients or intercepts are not finite. Rescale X, or lower C or the degree.")
        return Solution(dual.betas[: dual.size], float(intercept), self._n_steps, gap_of(dual) <= self._tol)

    def _may_go_on(self) -> bool:
        cancellation = self._settings.cancellation
        return self._n_steps < self._most_steps and not (cancellation is not None and cancellation.requested)

    def _must_go_on(self, dual: Dual, goal: float) -> bool:
        if report := self._settings.report:
            report(is_step=False, share=max(self._share_done(dual), self._n_steps / (self._most_steps or 1)))
        return gap_of(dual) > goal and self._may_go_on()

    def _share_done(self, dual: Dual) -> float:
        """The gap hardly narrows until most support vectors are found, so that counts as half of the work."""
        is_unused, level = dual.betas[: dual.size] == 0, (dual.top + dual.bottom) / 2
        rises, falls = (dual.residuals + dual.ups)[: dual.size], (dual.residuals + dual.downs)[: dual.size]
        is_wanted = ~is_unused | (rises > level) | (falls < level)
        found = np.count_nonzero(~is_unused) / (np.count_nonzero(is_wanted) or 1)
        return (float(found) + self._convergence.share(gap_of(dual), self._tol)) / 2

    def _noise(self, dual: Dual) -> float:
        """Return about how far float32 has taken the residuals from their true values."""
        if self._errors is None or not self._is_single:
            return 0.0
        return float(np.linalg.norm(dual.betas[: dual.size] * self._errors[dual.rows]))

    def _descend(self, dual: Dual, goal: float) -> None:
        """Narrow the gap to the goal, or to the noise."""
        if dual.size <= _SOLVED_WHOLE:
            self._solve_whole(dual, goal)
            return
        job, has_shrunk = None, False
        while self._must_go_on(dual, goal := max(goal, self._noise(dual))):
            kept = self._worth_keeping(dual, math.inf if has_shrunk else job.n_changes if job else 0)
            if kept is None:
                job, has_shrunk = job or self._new_round(dual), False
                for _ in range(_ROUNDS_PER_CHECK):
                    if self._must_go_on(dual, goal):
                        self._run_round(job, goal)
            else:
                job, has_shrunk = None, True  # Its memory goes to the part.
                nearer = gap_of(dual) * _PART_GAIN
                self._solve_part(dual, kept, nearer if nearer > 4 * goal else goal)

    def _worth_keeping(self, dual: Dual, n_changes: float) -> NDArray[np.intp] | None:
        """Return the rows that could move, once passing changes to the others has cost more than catching up will."""
        n_free, cost = np.count_nonzero(dual.ups[: dual.size] == dual.downs[: dual.size]), self._space.cost
        is_cached = (
            cost > _WORTH_KEEPING and n_free * dual.size * (4 if self._is_single else 8) < self._settings.cache_bytes
        )
        if not n_changes > 2 * n_free * (cost if is_cached else 1):
            return None
        rises, falls = (dual.residuals + dual.ups)[: dual.size], (dual.residuals + dual.downs)[: dual.size]
        kept = np.flatnonzero((rises >= dual.bottom) | (falls <= dual.top))
        return kept if len(kept) < _SHRUNK * dual.size else None

    def _solve_part(self, dual: Dual, kept: NDArray[np.intp], goal: float) -> None:
        part, others = part_of(dual, kept), np.delete(np.arange(dual.size), kept)
        self._descend(part, goal)
        changes = part.betas[: part.size] - dual.betas[kept]
        moved = part.rows[changes != 0], changes[changes != 0]
        dual.betas[kept], dual.residuals[kept] = part.betas[: part.size], part.residuals[: part.size]
        dual.residuals[others] = self._less_values(dual.residuals[others], dual.rows[others], *moved)
        refresh(dual)

    def _less_values(self, residuals: Any, rows: NDArray[np.int32], changed: Any, changes: Any) -> NDArray[np.float64]:
        if self._is_linear:
            return residuals - self._space.X[rows] @ (changes @ self._space.X[changed])
        job = self._new_spreading(rows, np.pad(residuals, (0, GRAIN)), _LARGE_SET, 0)
        job.slots[:], job.is_missing[:] = -1, True
        for start in range(0, len(changed), _LARGE_SET):
            job.left.size = job.n_changed = count = min(_LARGE_SET, len(changed) - start)
            job.left.rows[:count], job.changes[:count] = changed[start : start + count], changes[start : start + count]
            self._spread(job)
        return job.residuals[: len(rows)]

    def _new_spreading(self, rows: NDArray[np.int32], residuals: Any, capacity: int, n_slots: int) -> Spreading:
        space, n_threads, is_single = self._space, self._settings.n_threads, self._is_single
        job = Spreading(
            function=self._function, left=space.new_left(space.points, capacity, is_single), residuals=residuals
        )
        job.changes, job.starts = np.empty(capacity), np.empty(2 * n_threads * capacity, np.int64)
        job.slots, job.is_missing = np.empty((2, capacity), np.int32)
        if len(rows):
            job.right = space.arranged(self._function, rows, is_single, n_threads)
            job.first_slot, job.pitch = n_threads * GROUP * job.right.chunk, _pitch(len(rows))
        job.store = new_values(job.first_slot + n_slots * job.pitch, is_single)
        return job

    def _new_round(self, dual: Dual) -> Round:
        space, is_whole, is_single = self._space, dual.size <= _SOLVED_WHOLE, self._is_single
        n_slots, is_spread = 0, not (is_whole or self._is_linear)
        size = dual.size if is_whole else _LARGE_SET if is_spread and dual.size > _MANY_ROWS else _SMALL_SET
        if is_spread and space.cost * (2 - is_single) > _WORTH_KEEPING:
            n_bytes = self._settings.cache_bytes / self._settings.n_sharing
            n_slots = int(min(n_bytes // (_pitch(dual.size) * (4 if is_single else 8)), dual.size))
        spreading = self._new_spreading(dual.rows[: dual.size * is_spread], dual.residuals, size, n_slots)
        job = Round(dual=dual, spreading=spreading, slot_of=np.full(dual.size, -1, np.int32))
        job.members, job.missing_starts = np.arange(size, dtype=np.int32), np.arange(size) * _pitch(size)
        job.side = space.new_right(dual.rows[:size].copy(), is_single, may_change=not is_whole)
        job.square = Square(
            values=new_values(size * _pitch(size), is_single), pitch=_pitch(size), diagonal=padded(size, "f8")
        )
        if not is_whole:
            job.owners = np.empty(n_slots, np.int32)
            job.stamps = np.zeros(dual.size, np.int64)
            job.heap = new_heap(size)
            # All rates tie at first, so the first set has rows from all over.
            job.inner, count = new_dual(job.side.rows, dual.epsilon), int(_KEPT * size)
            job.members[:count], job.inner.size = np.arange(count) * dual.size // count, count
            self._rows = space.X[dual.rows] if self._is_linear else None
        return job

    def _run(self, work: Any, job: Any, spreading: Spreading, n_values: float) -> None:
        n_worth = int(n_values * self._space.cost) // _CYCLES_WORTH_A_THREAD
        spreading.n_parts = count_parts(self._settings.n_threads, n_worth)
        run_parallel(work, job, spreading.n_parts)

    def _fill_square(self, job: Round) -> None:
        self._run(rounds.prepare_left, job.spreading, job.spreading, 16 * job.spreading.left.size)
        self._run(rounds.KERNELS[self._is_single][0], job, job.spreading, job.side.size**2)

    def _spread(self, job: Spreading) -> None:
        self._run(rounds.prepare_left, job, job, 16 * job.left.size)
        self._run(rounds.KERNELS[self._is_single][1], job, job, job.n_changed * job.right.size)

    def _step(self, dual: Dual, square: Square, goal: float, most_steps: int) -> None:
        STEPPERS[self._is_single](dual, square, goal, min(most_steps, self._most_steps - self._n_steps))
        self._n_steps += square.n_steps
        if self._is_unbounded and np.abs(dual.betas).max() * square.diagonal.max() > _MEANINGLESS:
            raise ValueError("The dual coefficients grow without end, as no exact fit exists. Use a finite C.")

    def _solve_whole(self, dual: Dual, goal: float) -> None:
        job = self._new_round(dual)
        job.spreading.left.rows[:], job.spreading.left.size = dual.rows, dual.size
        self._fill_square(job)
        while self._must_go_on(dual, goal := max(goal, self._noise(dual))):
            self._step(dual, job.square, goal, _STEPS_PER_CALL)
        if dual.size == len(self._problem.rows) and self._settings.max_iter < 0 and self._n_steps < _FEW_STEPS:
            # A few more steps cost next to nothing, and leave a result that doesn't depend on the way there.
            self._step(dual, job.square, goal * _POLISH, 5 * self._n_steps)
            self._step(dual, job.square, goal, _MOST_STEPS)
        refresh(dual)

    def _run_round(self, job: Round, goal: float) -> None:
        dual, spreading = job.dual, job.spreading
        rounds.choose(job, int(_KEPT * len(job.members)))
        self._fill_square(job)
        self._step(job.inner, job.square, max(goal / 2, _INNER_GAIN * gap_of(dual)), 16 * len(job.members))
        rounds.settle(job)
        if self._is_linear:  # The changes add up to one row.
            changed = self._space.X[spreading.left.rows[: spreading.n_changed]]
            dual.residuals[: dual.size] -= self._rows @ (spreading.changes[: spreading.n_changed] @ changed)
        else:
            self._spread(spreading)
        rounds.review(dual)


def _pitch(length: int) -> int:
    """An odd number of grains, so that rows don't compete for the same sets of the processor's cache."""
    return length + GRAIN - 1 & -GRAIN | GRAIN
