"""The two halves of t-SNE's gradient, on points that move among the fixed ones or are those themselves.

With w = 1 / (1 + d² / f) for f degrees of freedom, and q = w ** ((f + 1) / 2), a point's *pull* is Σ p w (y - other),
its *push* is Σ q w (y - other), and its *sum* is Σ q. Each point adds up its own, so threads change nothing.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float32s, Float64s, Int32s, Int64s, Records, Routine, Struct, as_records, invoke
from fastml._core.rows import filled_like, fused, gather_pairs, halves_of, total_of_16, widen
from fastml._core.simd import LANES, floats, load_16, square_root, sum_of
from fastml._core.threads import count_parts, part_bounds, run_parallel
from fastml._core.vector_math import log
from fastml._engines.distances.matrix import all_distances
from fastml._engines.distances.metrics import SQUARED
from fastml._engines.embedding.cells import (
    Cells,
    Masses,
    list_masses,
    measure_inner_nodes,
    measure_leaves,
    new_cells,
    new_masses,
    sort_into_cells,
    squared_leaf_sizes,
)

Singles = NDArray[np.float32]
_STEP = 2 * LANES
_ROWS_WORTH_A_THREAD = 128
_CALLS_PER_SORT, _MOST_GROWTH = 10, 16  # Of the leaves' areas.
_ROWS_WORTH_WATCHING = 1 << 13  # With fewer, some steps over all pairs cost less than watching for that growth.
_LEAVES_AT_ONCE = 8


def with_stride(embedding: NDArray[Any]) -> Singles:
    """Return a copy with zeros for further columns, up to an even number."""
    places = np.zeros((len(embedding), embedding.shape[1] + 1 & -2), np.float32)
    places[:, : embedding.shape[1]] = embedding
    return places


def degrees_of_freedom(n_components: int) -> int:
    return max(n_components - 1, 1)


class Forces:
    """`update` sets the attributes for the present places. `affinities` is CSR, with a row per moving point."""

    def __init__(self, affinities: Any, moving: Singles, fixed: Singles, n_components: int, n_threads: int) -> None:
        self.affinities, self.moving, self.fixed, self.n_threads = affinities, moving, fixed, n_threads
        self.freedom = degrees_of_freedom(n_components)
        self.pulls, self.pushes = np.zeros((2, *moving.shape), np.float32)
        self.sums, self.strains = np.zeros((2, len(moving)))  # A strain is Σ p log(1 / w).

    def update(self, *, needs_strains: bool = False) -> None:
        """Take every pair, by matrix products."""
        for start in range(0, len(self.moving), 256):
            some = slice(start, start + 256)
            points, shares = self.moving[some], self.affinities[some].toarray()
            nearness = 1 / (1 + all_distances(points, self.fixed, SQUARED, 2.0, "f4", self.n_threads) / self.freedom)
            if self.moving is self.fixed:
                np.fill_diagonal(nearness[:, start:], 0)
            similarities = nearness ** np.float32((self.freedom + 1) / 2)
            for forces, weights in ((self.pulls, shares * nearness), (self.pushes, similarities * nearness)):
                forces[some] = points * weights.sum(axis=1, keepdims=True) - weights @ self.fixed
            self.sums[some] = similarities.sum(axis=1)
            if needs_strains:
                self.strains[some] = -xlogy(shares, nearness).sum(axis=1)


class _Job(Struct):
    cells: Cells
    lists: Records[Masses]
    moving: Float32s
    is_own: bool
    row_starts: Int64s
    neighbours: Int32s
    shares: Float32s
    ramp: Float32s  # Ones and then zeros, to cut off what a vector reads past a row's end.
    pulls: Float32s
    pushes: Float32s
    sums: Float64s
    strains: Float64s
    needs_strains: bool
    pull: Routine
    push: Routine


class TreeForces(Forces):
    """For up to three components. Far cells push as one mass (Barnes and Hut, 1986), on a whole leaf at once."""

    def __init__(self, *arguments: Any, angle: float) -> None:
        super().__init__(*arguments)
        n_axes, affinities = self.freedom + 1, self.affinities
        self._n_parts = count_parts(self.n_threads, len(self.moving) // _ROWS_WORTH_A_THREAD)
        self._n_calls, cells = 0, new_cells(self.fixed, n_axes, angle, self._n_parts)
        self._job = job = _Job(cells=cells, moving=self.moving, is_own=self.moving is self.fixed)
        job.lists = as_records([new_masses(cells) for _ in range(self._n_parts)])
        job.pull, job.push = _KERNELS[n_axes]
        job.row_starts, job.ramp = affinities.indptr.astype(np.int64), np.repeat(np.array([1, 0], np.float32), _STEP)
        job.neighbours = np.pad(affinities.indices.astype(np.int32, copy=False), (0, _STEP))
        job.shares = np.pad(affinities.data, (0, _STEP))
        job.pulls, job.pushes, job.sums, job.strains = self.pulls, self.pushes, self.sums, self.strains
        self._watches_growth = job.is_own and len(self.moving) >= _ROWS_WORTH_WATCHING
        del self.affinities

    def update(self, *, needs_strains: bool = False) -> None:
        job, self._n_calls = self._job, self._n_calls + 1
        is_due = job.is_own and self._n_calls % _CALLS_PER_SORT == 0
        if not is_due and (job.is_own or self._n_calls == 1):
            self._measure_cells(are_fresh=self._n_calls == 1)
        # When an embedding first unfolds, the leaves come to overlap within a few steps. Each would list all points.
        if is_due or (self._watches_growth and self._spread() > _MOST_GROWTH * self._fresh_spread):
            sort_into_cells(job.cells, self._n_parts)
            self._measure_cells(are_fresh=True)
        job.needs_strains = needs_strains
        run_parallel(_exert, job, self._n_parts)

    def _measure_cells(self, *, are_fresh: bool) -> None:
        run_parallel(_measure, self._job, self._n_parts)
        measure_inner_nodes(self._job.cells)
        if are_fresh and self._watches_growth:
            squares = squared_leaf_sizes(self._job.cells).astype(np.float64)
            self._leaf_weights = 1 / (squares + np.median(squares) + 1e-30)  # So that wide leaves hide no others.
            self._fresh_spread = self._spread()

    def _spread(self) -> float:
        """It doesn't use BLAS, whose sums depend on its threads."""
        return float(np.einsum("i,i", squared_leaf_sizes(self._job.cells), self._leaf_weights))


@kernel
def _measure(job: _Job, part: int) -> None:
    n_leaves, n_parts = job.cells.n_leaves, len(job.lists)
    measure_leaves(job.cells, *part_bounds(n_leaves, part, n_parts))


@kernel
def _exert(job: _Job, part: int) -> None:
    n_rows, n_parts = len(job.sums), len(job.lists)
    start, stop = part_bounds(n_rows, part, n_parts)
    invoke(job.pull, job, start, stop)
    if not job.is_own:
        invoke(job.push, job, job.lists[part], start, stop)
        return
    for first in range(part * _LEAVES_AT_ONCE, job.cells.n_leaves, n_parts * _LEAVES_AT_ONCE):
        invoke(job.push, job, job.lists[part], first, min(first + _LEAVES_AT_ONCE, job.cells.n_leaves))


def _kernels(n_axes: int) -> tuple[Kernel, Kernel]:
    is_solid, stride = n_axes == 3, n_axes + 1 & -2

    @helper
    def spread(own: Float32s, others: Any) -> Any:
        """Return the gaps along each axis, and 1 / w."""
        x, y = own[0] - others[0], own[1] - others[1]
        z = own[2] - others[2] if is_solid else y
        if is_solid:
            return x, y, z, fused(fused(x, x, fused(y, y, z * z)), 0.5, filled_like(x, 1.0))
        return x, y, z, fused(x, x, fused(y, y, filled_like(x, 1.0)))

    @helper
    def add(totals: Any, gaps: Any, weights: Any) -> Any:
        return (
            fused(gaps[0], weights, totals[0]),
            fused(gaps[1], weights, totals[1]),
            fused(gaps[2], weights, totals[2]),
        )

    @helper
    def keep(forces: Float32s, row: int, totals: Any) -> None:
        forces[row * stride], forces[row * stride + 1] = total_of_16(totals[0]), total_of_16(totals[1])
        if is_solid:
            forces[row * stride + 2] = total_of_16(totals[2])

    def pull(job: _Job, first: int, stop: int) -> None:
        places, zeros = job.cells.places, load_16(job.ramp, _STEP)
        for row in range(first, stop):
            own = job.moving[row * stride :]
            end = job.row_starts[row + 1]
            totals = (zeros, zeros, zeros)
            strains = floats(0.0)
            for entry in range(job.row_starts[row], end, _STEP):
                xs, ys = gather_pairs(places, job.neighbours[entry:], stride)
                zs = gather_pairs(places[2:], job.neighbours[entry:], stride)[0] if is_solid else ys
                gaps = spread(own, (xs, ys, zs))
                shares = load_16(job.shares, entry) * load_16(job.ramp, max(entry + _STEP - end, 0))
                totals = add(totals, gaps, shares / gaps[3])
                if job.needs_strains:
                    spreads, weights = halves_of(widen(gaps[3])), halves_of(widen(shares))
                    strains += log(spreads[0]) * weights[0] + log(spreads[1]) * weights[1]
            keep(job.pulls, row, totals)
            job.strains[row] = sum_of(strains)

    @helper
    def push_row(job: _Job, found: Masses, row: int) -> None:
        own, sums = job.moving[row * stride :], load_16(job.ramp, _STEP)
        totals = (sums, sums, sums)
        xs = found.places
        ys = found.places[found.pitch :]
        zs = found.places[(n_axes - 1) * found.pitch :]
        for i in range(0, found.count, _STEP):
            gaps = spread(own, (load_16(xs, i), load_16(ys, i), load_16(zs, i)))
            nearness = 1.0 / gaps[3]
            similarities = load_16(found.masses, i) * (nearness * square_root(nearness) if is_solid else nearness)
            sums, totals = sums + similarities, add(totals, gaps, similarities * nearness)
        keep(job.pushes, row, totals)
        job.sums[row] = total_of_16(sums) - job.is_own

    def push(job: _Job, found: Masses, first: int, stop: int) -> None:
        """The range is of leaves, or for other points of rows. Those get a list each, so no row depends on another."""
        cells = job.cells
        for group in range(first, stop):
            for axis in range(n_axes):
                if job.is_own:
                    at = axis * cells.node_pitch + cells.n_leaves + group
                    found.box[2 * axis], found.box[2 * axis + 1] = cells.lows[at], cells.highs[at]
                else:
                    found.box[2 * axis] = found.box[2 * axis + 1] = job.moving[group * stride + axis]
            list_masses(cells, found, n_axes)
            start, end = (cells.starts[group], cells.starts[group + 1]) if job.is_own else (group, group + 1)
            for i in range(start, end):
                push_row(job, found, cells.rows[i] if job.is_own else i)

    return Kernel(pull, variant=str(n_axes)), Kernel(push, variant=str(n_axes))


_KERNELS = {n_axes: _kernels(n_axes) for n_axes in (2, 3)}
