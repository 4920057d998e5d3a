"""Keeping each row assigned to its nearest centre while the centres move. Ties go to the lower centre."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, as_records, invoke
from fastml._core.rows import load_floats, round_up
from fastml._core.simd import LANES, floats, mask_bits, padded, sum_of
from fastml._core.spans import copy
from fastml._core.threads import batches, run_parallel
from fastml._engines.distances.codes import WIDTH
from fastml._engines.distances.metrics import ROUNDING, UNDERFLOW
from fastml._engines.distances.points import as_points
from fastml._engines.distances.tile import HEIGHT
from fastml._engines.kmeans import dense, sparse
from fastml._engines.kmeans.probes import SCREENS, new_probes, variant_for
from fastml._engines.kmeans.state import Desk, Labelling, Tray
from fastml._engines.kmeans.table import Table, check_size

_CELLS_PER_CALL = 1 << 33  # Python then gets to see Ctrl-C.
_CELLS_WORTH_A_MARGIN = 600  # Per row, over all centres.


class Assignment:
    """Call `move_to`, then `update`, as often as needed. After the table loads other rows, `restart`.

    `is_repeated` says that the same rows will be updated many times. For sparse rows, centres that will not move
    can be given as `fixed` in place of `move_to`, and are then read where they lie.
    """

    def __init__(self, table: Table, n_centres: int, *, is_repeated: bool = False, fixed: Any = None) -> None:
        self.table, size, n_columns = table, table.capacity, table.X.shape[1]
        self.centres = np.zeros((n_centres, n_columns)) if fixed is None else fixed
        self._kernels = dense if table.is_dense else sparse
        self.job = job = Labelling(rows=table.rows, n_centres=n_centres, centres=as_points(self.centres))
        job.shifts, job.drifts = np.zeros(n_centres), np.zeros(n_centres + 1)
        cells_per_row = (table.X.size // table.X.shape[0] + 8) * n_centres
        keeps_margins = is_repeated and (cells_per_row >= _CELLS_WORTH_A_MARGIN or not table.is_dense)
        job.labels, job.expiries = padded(size + WIDTH, np.int32), padded(size, "f8") if keeps_margins else np.empty(0)
        job.moved_rows, job.old_labels = np.empty((2, size), np.int32)
        job.n_moved, self._precision = np.zeros(table.max_shards, np.int64), 0
        job.n_parts = table.parts_for(size * cells_per_row // (32 if table.is_dense else 2))
        self._shards_per_call = job.n_parts * math.ceil(_CELLS_PER_CALL / (cells_per_row * table.rows.shard_size))
        if table.is_dense:
            job.place, job.judge, job.resolve = dense.place, dense.judge, dense.resolve
        else:
            job.desks = as_records([Desk(values=padded(n_centres + 32, np.float64)) for _ in range(job.n_parts)])
            if table.X.size * LANES > n_columns or is_repeated:
                job.by_column = padded(n_columns * round_up(n_centres), np.float64)
            job.n_nonzero = np.zeros(n_centres, np.int64)
            job.lengths, job.length_errors = np.zeros((2, round_up(n_centres)))
            job.lengths[n_centres:], job.n_placing = math.inf, table.parts_for_centres(n_centres, LANES)
        self.restart()
        if fixed is not None:
            job.shifts.fill(math.inf)
            self._place_for_sparse_rows()

    @property
    def labels(self) -> NDArray[np.int32]:
        return self.job.labels[: self.table.X.shape[0]]

    def restart(self) -> None:
        """Forget all labels."""
        self.job.labels.fill(self.job.n_centres)
        self.job.expiries.fill(0)
        self.job.drifts.fill(0)
        self.job.is_stale = self.table.is_dense

    def move_to(self, centres: NDArray[np.float64]) -> float:
        """Return the sum of the centres' squared moves."""
        job, table = self.job, self.table
        if table.is_dense and self._precision != table.rows.form.precision:
            self._prepare_tile()
        total = _move_centres(job, centres)
        if not table.is_dense:
            self._place_for_sparse_rows()
        elif not job.farthest <= table.radius**2:
            table.cover(job.farthest)
            job.is_stale = True
            _move_centres(job, centres)
        return total

    def update(self) -> int:
        """Return the number of rows whose label changes."""
        job, table = self.job, self.table
        for job.first_shard, job.stop_shard in batches(0, table.rows.n_shards, self._shards_per_call):
            run_parallel(self._kernels.update, job, job.n_parts)
        n_moved = _tally(job)
        if job.is_too_coarse and table.refine():
            self.move_to(self.centres.copy())
        return n_moved

    def squared_distances(self) -> NDArray[np.float64]:
        """Return each row's, to its own centre."""
        self.job.distances = distances = np.empty(self.table.X.shape[0])
        run_parallel(self._kernels.measure_own, self.job, self.job.n_parts)
        return distances

    def inertia(self, weights: Any) -> float:
        return add_up(self.squared_distances(), weights)

    def _place_for_sparse_rows(self) -> None:
        run_parallel(sparse.place, self.job, self.job.n_placing)
        self.job.farthest = self.job.lengths[: self.job.n_centres].max()
        check_size(math.sqrt(self.job.farthest))

    def _prepare_tile(self) -> None:
        job, rows = self.job, self.table.rows
        job.probes, variant = new_probes(rows, job.n_centres), variant_for(rows, job.n_centres)
        job.rank, job.screen, job.is_stale = dense.RANKERS[variant], SCREENS[variant], True
        job.desks = as_records([_new_desk(rows.form.n_words, job.n_centres) for _ in range(job.n_parts)])
        self._precision = rows.form.precision


def add_up(squares: NDArray[np.float64], weights: Any) -> float:
    """Return the weighted sum. It overwrites `squares`."""
    return float((squares if weights is None else np.multiply(squares, weights, out=squares)).sum())


def _new_desk(n_words: int, n_centres: int) -> Desk:
    desk, pitch = Desk(rivals=padded(n_centres + HEIGHT, np.int64)), dense.TRAY_PITCH
    desk.rows, desk.labels, desk.best_keys, desk.second_keys, desk.near_rows, desk.last_keys = _lines(6, np.int32)
    desk.errors, desk.margins = _lines(2, np.float32)
    desk.nearest, desk.values = _lines(2, np.float64)
    desk.due, desk.doubtful = (
        Tray(rows=padded(pitch, np.int32), panel=_lines(n_words + 1, np.int32)) for _ in range(2)
    )
    return desk


def _lines(count: int, dtype: Any) -> NDArray[Any]:
    return padded(count * dense.TRAY_PITCH, dtype)[:-LANES].reshape(count, -1)


@kernel
def _tally(job: Labelling) -> int:
    """Note whether an update measured too much; return the number of rows that it moved."""
    n_measured = n_moved = 0
    for part in range(job.n_parts):
        n_measured, job.desks[part].n_measured = n_measured + job.desks[part].n_measured, 0
    # Measuring a pair costs about as much as ten keys in float32.
    job.is_too_coarse = n_measured > job.rows.points.n_rows * (0.5 + job.n_centres / 32)
    for shard in range(job.rows.n_shards):
        n_moved += job.n_moved[shard]
    return n_moved


@kernel
def _move_centres(job: Labelling, centres: Float64s) -> float:
    width, current = job.centres.n_columns, job.centres.float64s
    total = longest = second = 0.0
    if job.is_stale:
        job.farthest = 0.0
    for centre in range(job.n_centres):
        squares, has_moved, stop = floats(0.0), False, (centre + 1) * width
        for index in range(centre * width, stop, LANES):
            gaps = load_floats(centres, index, stop - index) - load_floats(current, index, stop - index)
            squares, has_moved = squares + gaps * gaps, has_moved | (mask_bits(gaps != 0.0) != 0)
        if has_moved or job.is_stale:
            copy(centres[centre * width :], current[centre * width :], width)
            if job.place:
                invoke(job.place, job, centre)
        shift = job.shifts[centre] = math.sqrt(sum_of(squares)) + UNDERFLOW * has_moved
        total, longest, second = total + sum_of(squares), max(longest, shift), max(second, min(longest, shift))
    for centre in range(job.n_centres):
        loss = job.shifts[centre] + (second if job.shifts[centre] == longest else longest)
        job.drifts[centre] = (job.drifts[centre] + loss * ROUNDING * ROUNDING) * (1 + 2.0**-50)
    job.is_stale = False
    return total
