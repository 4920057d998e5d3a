"""The functions that a support vector machine calls kernels, a block of values at a time."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.density import is_well_filled
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Int64s, Routine, Struct, invoke
from fastml._core.precision import Values, new_values, span_of
from fastml._core.rows import filled_like, round_up
from fastml._core.simd import LANES, Vector, load_16, store
from fastml._core.threads import count_parts, run_parallel
from fastml._core.tile import BEST_HEIGHT
from fastml._core.vector_math import new_decay, new_tanh
from fastml._engines.distances.metrics import EUCLIDEAN, total_between
from fastml._engines.distances.points import Matrix, Points, as_points
from fastml._engines.distances.sparse import merged_total
from fastml._engines.linear.table import Table
from fastml._engines.svm.sides import DENSE, GIVEN, SPARSE, Frame, Side, extent_of_chunk

KINDS = "linear", "poly", "rbf", "sigmoid", "precomputed"
LINEAR, POLYNOMIAL, RBF, SIGMOID, PRECOMPUTED = range(5)
GRAIN = 64  # Chunks are a multiple of this, and so of any vector or panel.
_FAR = 1e5  # From a product of rows this long, a small distance would lose too many digits.
_DENSE_CHUNK, _MOST_SPARSE_CHUNKS, _LEAST_SPARSE_CHUNK = 128, 16, 1024
_MOST_PER_CHUNK = 2**31 - 1  # Of stored values, which `list_starts` count in int32.
_DENSE_ENOUGH = 1 / 16
_CELLS_WORTH_A_THREAD = 1 << 15


class Formula(NamedTuple):
    kind: int
    gamma: float
    degree: int
    coef0: float


class Function(Struct):
    frame: Frame
    degree: int
    coef0: float
    prepare: Routine  # As in `Format`.
    arrange: Routine
    multiply: Routine
    finish: Routine  # Turns products into values, with the arguments of `fill`.


@helper
def fill(function: Function, left: Side, row: int, starts: Int64s, right: Side, chunk: int, out: Values) -> None:
    """Write the values between a chunk and some rows from `row` on, each from its start."""
    invoke(function.multiply, function.frame, left, row, starts, right, chunk, out)
    if function.finish:
        invoke(function.finish, function, left, row, starts, right, chunk, out)


def _finishers(is_single: bool) -> dict[int, Kernel]:
    span, decay = span_of[is_single], new_decay(is_single)

    @helper
    def raised(function: Function, products: Vector) -> Vector:
        bases, powers = products + function.coef0, filled_like(products, 1.0)
        for _ in range(function.degree):
            powers *= bases
        return powers

    tanh = new_tanh(is_single)

    @helper
    def squashed(function: Function, products: Vector) -> Vector:
        return tanh(products + function.coef0)

    def of_products(apply: Any) -> Kernel:
        def finish(
            function: Function, _left: Side, _row: int, starts: Int64s, right: Side, chunk: int, out: Values
        ) -> None:
            for i in range(len(starts)):
                for at in range(starts[i], starts[i] + extent_of_chunk(right, chunk)[1], 2 * LANES):
                    store(span(out), at, apply(function, load_16(span(out), at)))

        return Kernel(finish, variant=f"{apply.__name__}_{is_single}")

    def decayed(function: Function, left: Side, row: int, starts: Int64s, right: Side, chunk: int, out: Values) -> None:
        first, count = extent_of_chunk(right, chunk)
        for i in range(len(starts)):
            values, own, halves = span(out)[starts[i] :], span(left.halves)[row + i], span(right.halves)[first:]
            is_far = not own > -_FAR
            for j in range(count if is_far else 0):
                values[j] += own + halves[j]
                if not values[j] < own * 1e-10 - 100:
                    squares = _squared_distance(left.points, left.rows[row + i], right.points, right.rows[first + j])
                    values[j] = squares * (function.frame.scale**2 * -0.5)
            for j in range(0, count, 2 * LANES):
                store(
                    values, j, decay(load_16(values, j) if is_far else load_16(values, j) + (load_16(halves, j) + own))
                )

    return {
        POLYNOMIAL: of_products(raised),
        SIGMOID: of_products(squashed),
        RBF: Kernel(decayed, variant=str(is_single)),
    }


_FINISHERS = {is_single: _finishers(is_single) for is_single in (False, True)}


@helper
def _squared_distance(lefts: Points, left: int, rights: Points, right: int) -> float:
    if len(lefts.row_starts):
        return merged_total(lefts, left, rights, right, EUCLIDEAN, 2.0, 1.0)
    return total_between(lefts, left, rights, right, EUCLIDEAN)


class _Arranging(Struct):
    function: Function
    side: Side
    n_parts: int


@kernel
def _arrange_chunks(job: _Arranging, part: int) -> None:
    for chunk in range(part, -(-job.side.size // job.side.chunk), job.n_parts):
        invoke(job.function.arrange, job.function.frame, job.side, chunk)


class Space:
    """A formula on the rows of a table. `cost` is about the cycles that a value in float32 takes."""

    def __init__(self, X: Matrix, formula: Formula) -> None:
        if is_well_filled(X, _DENSE_ENOUGH):
            X = X.toarray()
        self.X, self.formula, self.points, self.is_dense = X, formula, as_points(X), isinstance(X, np.ndarray)
        self.is_given, kind = formula.kind == PRECOMPUTED, formula.kind
        self.frame = frame = Frame(scale=1.0 if kind == LINEAR else math.sqrt(min(formula.gamma, 1e300)))
        frame.scale *= math.sqrt(2 / math.log(2)) if kind == RBF else 1.0  # So that the power is of 2.
        if self.is_dense:
            frame.origin = Table(X, 1).rough_centre(None) if kind == RBF and len(X) else np.zeros(X.shape[1])
            self.cost = 1.0 if self.is_given else X.shape[1] / 32 + 0.5
        else:
            used, counts = np.unique(X.indices, return_counts=True)
            frame.numbers, frame.n_numbers = np.zeros(X.shape[1], np.int32), len(used) + 1
            frame.numbers[used] = np.arange(1, len(used) + 1)
            self.cost = 2 + 1.5 * float(np.square(counts / max(X.shape[0], 1)).sum())

    def function(self, is_single: bool) -> Function:
        kernels = GIVEN if self.is_given else (DENSE if self.is_dense else SPARSE)[is_single]
        function = Function(frame=self.frame, degree=self.formula.degree, coef0=self.formula.coef0, **kernels._asdict())
        if self.formula.kind in _FINISHERS[is_single]:
            function.finish = _FINISHERS[is_single][self.formula.kind]
        return function

    def new_left(self, points: Points, capacity: int, is_single: bool) -> Side:
        side = Side(points=points, rows=np.zeros(capacity, np.int32), halves=new_values(capacity, is_single))
        if self.is_dense and not self.is_given:
            side.values = new_values((capacity + BEST_HEIGHT) * round_up(points.n_columns), is_single)
        return side

    def new_right(self, rows: NDArray[np.int32], is_single: bool, *, may_change: bool = False) -> Side:
        """Return a side that has yet to be arranged. If it `may_change`, it has room for as many of any rows."""
        chunk = _DENSE_CHUNK
        if self.is_given or not self.is_dense:
            chunk = len(rows) // 2 if may_change else max(len(rows) // _MOST_SPARSE_CHUNKS, _LEAST_SPARSE_CHUNK)
            chunk = min(chunk, len(rows)) + GRAIN & -GRAIN
        n_chunks = -(-len(rows) // chunk)
        side = Side(points=self.points, rows=rows, size=len(rows), chunk=chunk)
        side.halves = new_values(n_chunks * chunk, is_single)
        if not self.is_dense:
            lengths = np.diff(self.X.indptr)
            sizes = np.pad(lengths[rows], (0, -len(rows) % chunk)).reshape(-1, chunk).sum(axis=1)
            side.bases = np.append(0, np.cumsum([np.sort(lengths)[-chunk:].sum()] * n_chunks if may_change else sizes))
            if np.diff(side.bases).max(initial=0) > _MOST_PER_CHUNK:
                raise ValueError("X has too many stored values for a kernel machine. Use LinearSVC.")
            side.values, side.places = new_values(side.bases[-1], is_single), np.empty(side.bases[-1], np.int32)
            side.list_starts = np.empty(n_chunks * (self.frame.n_numbers + 1), np.int32)
        elif not self.is_given:
            side.values = new_values((len(rows) + GRAIN & -GRAIN) * self.points.n_columns, is_single)
        return side

    def arranged(self, function: Function, rows: NDArray[np.int32], is_single: bool, n_threads: int) -> Side:
        job = _Arranging(function=function, side=self.new_right(rows, is_single))
        job.n_parts = count_parts(n_threads, int(32 * self.cost) * len(rows) // _CELLS_WORTH_A_THREAD)
        run_parallel(_arrange_chunks, job, job.n_parts)
        return job.side

    @functools.cached_property
    def single_errors(self) -> NDArray[np.float64] | None:
        """Per row, the usual error of its values in float32, or None if that precision is of no use."""
        (kind, _, degree, coef0), n_rows = self.formula, self.X.shape[0]
        if kind in (LINEAR, PRECOMPUTED):
            return None
        function, side = self.function(False), self.new_left(self.points, min(n_rows, 256), False)
        squares, n_terms = np.empty(n_rows), self.X.size / n_rows
        for start in range(0, n_rows, len(side.rows)):
            side.rows[:], count = np.arange(start, start + len(side.rows)), min(len(side.rows), n_rows - start)
            function.prepare(self.frame, side, 0, count)
            squares[start : start + count] = -2 * side.halves.doubles[:count]
        if not squares.max() < _FAR / 10:
            return None
        sizes = squares if kind == RBF else abs(coef0) + np.maximum(squares, np.sqrt(squares * squares.mean()))
        if kind == POLYNOMIAL and degree * math.log(max(sizes.max(), 1)) > 30:
            return None
        return 6e-8 * (1 + math.sqrt(n_terms) / 4) * (degree * sizes**degree if kind == POLYNOMIAL else 1 + sizes)
