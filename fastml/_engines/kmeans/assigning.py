"""Keeping each row assigned to its nearest centre while the centres move. Ties go to the lower centre."""

import math
from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any, Self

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


class Assignment(ABC):
    """Call `move_to`, then `update`, as often as needed. After the table loads other rows, `restart`."""

    _kernels: ModuleType
    _cells_per_step: int  # So many take as long as one of the cells by which the table counts its parts.

    def __init__(self, table: Table, centres: NDArray[Any], *, keeps_margins: bool) -> None:
        self.table, self.centres, size, n_centres = table, centres, table.capacity, len(centres)
        self.job = job = Labelling(rows=table.rows, n_centres=n_centres, centres=as_points(centres))
        job.shifts, job.drifts = np.zeros(n_centres), np.zeros(n_centres + 1)
        job.labels, job.expiries = padded(size + WIDTH, np.int32), padded(size, "f8") if keeps_margins else np.empty(0)
        job.moved_rows, job.old_labels = np.empty((2, size), np.int32)
        job.n_moved, cells_per_row = np.zeros(table.max_shards, np.int64), _cells_per_row(table, n_centres)
        job.n_parts = table.parts_for(size * cells_per_row // self._cells_per_step)
        self._shards_per_call = job.n_parts * math.ceil(_CELLS_PER_CALL / (cells_per_row * table.rows.shard_size))
        self.restart()

    @property
    def labels(self) -> NDArray[np.int32]:
        return self.job.labels[: self.table.X.shape[0]]

    def restart(self) -> None:
        """Forget all labels."""
        self.job.labels.fill(self.job.n_centres)
        self.job.expiries.fill(0)
        self.job.drifts.fill(0)

    @abstractmethod
    def move_to(self, centres: NDArray[np.float64]) -> float:
        """Return the sum of the centres' squared moves."""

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


class DenseAssignment(Assignment):
    """The centres are coded as the table's rows are, and follow when its coding changes."""

    _kernels, _cells_per_step = dense, 32

    def __init__(self, table: Table, centres: NDArray[np.float64], *, is_repeated: bool) -> None:
        keeps_margins = is_repeated and _cells_per_row(table, len(centres)) >= _CELLS_WORTH_A_MARGIN
        super().__init__(table, centres, keeps_margins=keeps_margins)
        self.job.place, self.job.judge, self.job.resolve = dense.place, dense.judge, dense.resolve
        self._precision = 0

    def restart(self) -> None:
        super().restart()
        self.job.is_stale = True

    def move_to(self, centres: NDArray[np.float64]) -> float:
        job, table = self.job, self.table
        if self._precision != table.rows.form.precision:
            self._prepare_tile()
        total = _move_centres(job, centres)
        if not job.farthest <= table.radius**2:
            table.cover(job.farthest)
            job.is_stale = True
            _move_centres(job, centres)
        return total

    def _prepare_tile(self) -> None:
        job, rows = self.job, self.table.rows
        job.probes, variant = new_probes(rows, job.n_centres), variant_for(rows, job.n_centres)
        job.rank, job.screen, job.is_stale = dense.RANKERS[variant], SCREENS[variant], True
        job.desks = as_records([_new_desk(rows.form.n_words, job.n_centres) for _ in range(job.n_parts)])
        self._precision = rows.form.precision


class SparseAssignment(Assignment):
    """The centres' lengths and transpose are noted after each move."""

    _kernels, _cells_per_step = sparse, 2

    def __init__(self, table: Table, centres: NDArray[Any], *, is_repeated: bool) -> None:
        super().__init__(table, centres, keeps_margins=is_repeated)
        job, (n_centres, n_columns) = self.job, centres.shape
        job.desks = as_records([Desk(values=padded(n_centres + 32, np.float64)) for _ in range(job.n_parts)])
        if table.X.size > n_columns or is_repeated:
            job.by_column = padded(n_columns * round_up(n_centres), np.float64)
        job.n_nonzero = np.zeros(n_centres, np.int64)
        job.lengths, job.length_errors = np.zeros((2, round_up(n_centres)))
        job.lengths[n_centres:], job.n_placing = math.inf, table.parts_for_centres(n_centres, LANES)

    @classmethod
    def fixed(cls, table: Table, centres: NDArray[Any]) -> Self:
        """Return one for centres that will not move. They can be large, and are read where they lie."""
        assignment = cls(table, np.ascontiguousarray(centres), is_repeated=False)
        assignment.job.shifts.fill(math.inf)
        assignment._note_centres()
        return assignment

    def move_to(self, centres: NDArray[np.float64]) -> float:
        total = _move_centres(self.job, centres)
        self._note_centres()
        return total

    def _note_centres(self) -> None:
        run_parallel(sparse.place, self.job, self.job.n_placing)
        self.job.farthest = self.job.lengths[: self.job.n_centres].max()
        check_size(math.sqrt(self.job.farthest))


def new_assignment(table: Table, n_centres: int, *, is_repeated: bool = False) -> Assignment:
    """`is_repeated` says that the same rows will be updated many times."""
    kind = DenseAssignment if table.is_dense else SparseAssignment
    return kind(table, np.zeros((n_centres, table.X.shape[1])), is_repeated=is_repeated)


def _cells_per_row(table: Table, n_centres: int) -> int:
    return (table.X.size // table.X.shape[0] + 8) * n_centres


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
            if job.place:  # Sparse rows' centres are placed afterwards, on all threads.
                invoke(job.place, job, centre)
        shift = job.shifts[centre] = math.sqrt(sum_of(squares)) + UNDERFLOW * has_moved
        total, longest, second = total + sum_of(squares), max(longest, shift), max(second, min(longest, shift))
    for centre in range(job.n_centres):
        loss = job.shifts[centre] + (second if job.shifts[centre] == longest else longest)
        job.drifts[centre] = (job.drifts[centre] + loss * ROUNDING * ROUNDING) * (1 + 2.0**-50)
    job.is_stale = False
    return total
