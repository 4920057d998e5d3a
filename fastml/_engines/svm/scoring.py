"""The scores of new rows: sums of the function's values against the support vectors."""

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import Kernel
from fastml._core.memory import Float64s, Int64s, Records, Struct, as_records, invoke
from fastml._core.precision import Values, new_values, span_of
from fastml._core.rows import filled_like, fused, halves_of, load_floats, widen
from fastml._core.simd import LANES, floats, load_16, sum_of
from fastml._core.threads import batches, count_parts, part_between, part_bounds, run_parallel
from fastml._core.tile import BEST_HEIGHT
from fastml._engines.distances.points import Matrix, as_points, in_form
from fastml._engines.svm.functions import Function, Space, fill
from fastml._engines.svm.sides import Side

_GROUP = 48
_CYCLES_WORTH_A_THREAD, _CYCLES_PER_CALL = 1 << 16, 1 << 28


class _Machines(Struct):
    """Support vectors come class by class. Each has a coefficient per *line*, which counts toward some score."""

    function: Function
    right: Side
    coef: Float64s
    n_lines: int
    cuts: Int64s  # Into pieces that lie in one class and in one chunk.


class _Desk(Struct):
    left: Side
    values: Values


class _Job(Struct):
    machines: _Machines
    desks: Records[_Desk]
    starts: Int64s
    scores: Float64s
    n_scores: int
    targets: Int64s  # Per piece and line, the score.
    start: int
    stop: int
    shares_chunks: bool  # Among the parts, in place of the rows.


def _scorer(is_single: bool) -> Kernel:
    span = span_of[is_single]

    def score(job: _Job, part: int) -> None:
        machines, desk, n_parts = job.machines, job.desks[part], len(job.desks)
        function, right = machines.function, machines.right
        start, stop = part_between(job.start, job.stop, part, n_parts)
        first_chunk, stop_chunk = 0, len(machines.cuts)
        if job.shares_chunks:
            start, stop = job.start, job.stop
            first_chunk, stop_chunk = part_bounds(-(-right.size // right.chunk), part, n_parts)
        for first in range(start, stop, len(job.starts)):
            starts = job.starts[: stop - first]
            for i in range(len(starts)):
                desk.left.rows[i] = first + i
            invoke(function.prepare, function.frame, desk.left, 0, len(starts))
            for piece in range(len(machines.cuts) - 1):
                begin, count = machines.cuts[piece], machines.cuts[piece + 1] - machines.cuts[piece]
                if not first_chunk <= begin // right.chunk < stop_chunk:
                    continue
                if begin % right.chunk == 0:
                    fill(function, desk.left, 0, starts, right, begin // right.chunk, desk.values)
                values, whole = span(desk.values)[begin % right.chunk :], count & -2 * LANES
                for line in range(machines.n_lines):
                    coef = machines.coef[line * right.size + begin :]
                    scores = job.scores[job.targets[piece * machines.n_lines + line] :]
                    for i in range(len(starts)):
                        own, sums, rest = values[starts[i] :], filled_like(widen(load_16(values, 0)), 0.0), floats(0.0)
                        for j in range(0, whole, 2 * LANES):
                            sums = fused(widen(load_16(own, j)), load_16(coef, j), sums)
                        for j in range(whole, count, LANES):
                            rest = fused(load_floats(own, j, count - j), load_floats(coef, j, count - j), rest)
                        low, high = halves_of(sums)
                        scores[(first + i) * job.n_scores] += sum_of(low + high + rest)

    return Kernel(score, variant=str(is_single))


_SCORERS = {is_single: _scorer(is_single) for is_single in (False, True)}


def pair_numbers(n_classes: int) -> NDArray[np.int64]:
    """Return for each class the numbers of its pairs with the others, in turn. One class has the one score."""
    firsts, seconds = np.triu_indices(n_classes, 1)
    numbers = np.zeros((n_classes, max(n_classes - 1, 1)), np.int64)
    numbers[firsts, seconds - 1] = numbers[seconds, firsts] = np.arange(len(firsts))
    return numbers


class Scorer:
    """`rows` are the support vectors in the space, and `counts` says how many each class has."""

    def __init__(
        self,
        space: Space,
        rows: NDArray[np.int32],
        coef: NDArray[np.float64],
        counts: NDArray[np.integer],
        is_single: bool,
    ) -> None:
        self._space = space
        self._is_single = is_single
        function = space.function(is_single)
        numbers = pair_numbers(len(counts))
        self._machines = machines = _Machines(function=function, right=space.arranged(function, rows, is_single, 1))
        machines.coef = np.ascontiguousarray(coef)
        machines.n_lines = len(coef)
        self._n_scores = int(numbers.max()) + 1
        ends = np.cumsum(counts, dtype=np.int64)
        machines.cuts = np.union1d(np.arange(0, len(rows) + 1, machines.right.chunk), ends)
        self._targets = numbers[ends.searchsorted(machines.cuts[:-1], "right")]

    def scores(self, X: Matrix, n_threads: int) -> NDArray[np.float64]:
        """Return a column per pair of classes, without the intercepts."""
        scores = np.zeros((X.shape[0], self._n_scores))
        for start, some in in_form(X, self._space.is_dense):
            self._add(some, scores[start : start + some.shape[0]], n_threads)
        return scores

    def _add(self, X: Matrix, scores: NDArray[np.float64], n_threads: int) -> None:
        space, right, points, n_rows = self._space, self._machines.right, as_points(X), len(scores)
        cycles, group = int(right.size * space.cost) + 1, min(_GROUP if right.chunk <= 1024 else LANES, n_rows)
        is_tiled = space.is_dense and not space.is_given  # A tile is never done in part.
        n_parts = count_parts(n_threads, max(n_rows, BEST_HEIGHT * is_tiled) * cycles // _CYCLES_WORTH_A_THREAD)
        # So few rows take no longer than reading the support vectors does. Each piece's sums are then kept apart,
        # to be added in the usual order.
        shares_chunks = n_rows <= BEST_HEIGHT and 1 < n_parts <= right.size // right.chunk
        n_parts = n_parts if shares_chunks else min(n_parts, n_rows)
        desks = [
            _Desk(
                left=space.new_left(points, group, self._is_single),
                values=new_values(group * right.chunk, self._is_single),
            )
            for _ in range(n_parts)
        ]
        job = _Job(machines=self._machines, desks=as_records(desks), starts=np.arange(group) * right.chunk)
        job.scores, job.targets, job.shares_chunks = scores, self._targets, shares_chunks
        if shares_chunks:
            job.scores, job.targets = np.zeros((n_rows, self._targets.size)), np.arange(self._targets.size)
        job.n_scores = job.scores.shape[1]
        for job.start, job.stop in batches(0, n_rows, n_parts * group * max(_CYCLES_PER_CALL // (group * cycles), 1)):
            run_parallel(_SCORERS[self._is_single], job, n_parts)
        if shares_chunks:
            scores[:] = [np.bincount(self._targets.ravel(), sums, self._n_scores) for sums in job.scores]
