"""Keeping each row assigned to its nearest centre while the centres move. Ties go to the lower centre."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import count_bits
from fastml._core.jit import kernel
from fastml._core.memory import Float64s, as_records, invoke
from fastml._core.rows import load_floats, round_up
from fastml._core.simd import LANES, floats, gather, lane_numbers, load, mask_bits, padded, store_packed, sum_of
from fastml._core.spans import copy
from fastml._core.threads import batches, run_parallel
from fastml._engines.distances.codes import FLOATS, LANE_ENCODERS, MAX_KEY, Note
from fastml._engines.distances.metrics import ROUNDING, UNDERFLOW
from fastml._engines.distances.points import as_points
from fastml._engines.distances.tile import HEIGHT, WIDTH
from fastml._engines.kmeans import dense, sparse
from fastml._engines.kmeans.state import Desk, Labelling
from fastml._engines.kmeans.table import Table, shard_of

_CELLS_PER_CALL = 1 << 33  # Python then gets to see Ctrl-C.
_INFINITE_FLOAT_KEY = 0x7F800000


class Assignment:
    """Call `move_to`, then `update`, as often as needed. After the table loads other rows, `restart`."""

    def __init__(self, table: Table, n_centres: int) -> None:
        self.table, size, n_columns = table, table.capacity, table.X.shape[1]
        self.centres, self._kernels = np.zeros((n_centres, n_columns)), dense if table.is_dense else sparse
        self.job = job = Labelling(rows=table.rows, n_centres=n_centres, centres=as_points(self.centres))
        job.shifts, job.drifts, job.place = np.zeros(n_centres), np.zeros(n_centres + 1), self._kernels.place
        job.labels, job.expiries = padded(size, np.int32), padded(size, np.float64)
        job.moved_rows, job.old_labels = np.empty((2, size), np.int32)
        job.n_moved, job.n_parts = np.zeros(table.max_shards, np.int64), table.parts_for(table.X.size * n_centres // 4)
        desks = [
            Desk(
                due=padded(table.rows.shard_size, np.int32),
                keys=padded(HEIGHT * (n_centres + WIDTH), np.int32),
                rivals=padded(n_centres + 32, np.int32),
                values=padded(n_centres + 32, np.float64),
            )
            for _ in range(job.n_parts)
        ]
        job.desks, self._precision = as_records(desks), 0
        if not table.is_dense:
            job.judge, job.by_column = sparse.judge, padded(n_columns * round_up(n_centres), np.float64)
            job.lengths, job.length_errors = np.zeros((2, round_up(n_centres)))
        self.restart()

    @property
    def labels(self) -> NDArray[np.int32]:
        return self.job.labels[: self.table.X.shape[0]]

    def restart(self) -> None:
        """Forget all labels."""
        self.job.labels.fill(self.job.n_centres)
        self.job.expiries.fill(0)
        self.job.drifts.fill(0)
        self.job.is_stale = self.table.is_dense or self.job.farthest == 0

    def move_to(self, centres: NDArray[np.float64]) -> float:
        """Return the sum of the centres' squared moves."""
        job, table = self.job, self.table
        if table.is_dense and self._precision != table.rows.form.precision:
            self._make_panels()
        total = _move_centres(job, centres)
        if not job.farthest <= table.radius**2:
            table.cover(job.farthest)
            job.is_stale = table.is_dense
            _move_centres(job, centres)
        return total

    def update(self) -> int:
        """Return the number of rows whose label changes."""
        job, table, rows = self.job, self.table, self.table.rows
        job.desks["n_measured"] = 0
        cells_per_shard = max(table.X.size // rows.n_shards, rows.shard_size) * (job.n_centres + 16)
        for job.first_shard, job.stop_shard in batches(
            0, rows.n_shards, job.n_parts * math.ceil(_CELLS_PER_CALL / cells_per_shard)
        ):
            run_parallel(_update, job, job.n_parts)
        # Measuring a pair costs about as much as ten keys in float32.
        if job.desks["n_measured"].sum() > table.X.shape[0] * (0.25 + job.n_centres / 32) and table.refine():
            self.move_to(self.centres.copy())
        return int(job.n_moved[: rows.n_shards].sum())

    def squared_distances(self) -> NDArray[np.float64]:
        """Return each row's, to its own centre."""
        self.job.distances = distances = np.empty(self.table.X.shape[0])
        run_parallel(self._kernels.measure_own, self.job, self.job.n_parts)
        return distances

    def inertia(self, weights: Any) -> float:
        squares = self.squared_distances()
        return float((squares if weights is None else np.multiply(squares, weights, out=squares)).sum())

    def _make_panels(self) -> None:
        job, form = self.job, self.table.rows.form
        job.width = width = dense.NARROW if job.n_centres <= 2 * dense.NARROW else WIDTH
        n_panels, self._precision = math.ceil(job.n_centres / width), form.precision
        job.panels, job.words = padded(n_panels * width * (form.n_words + 1), np.int32), padded(form.pitch, np.int32)
        # The last panel's unused lanes must never win.
        job.panels[(n_panels - 1) * width * (form.n_words + 1) :][:width] = (
            _INFINITE_FLOAT_KEY if form.precision == FLOATS else MAX_KEY
        )
        job.encode, job.judge = LANE_ENCODERS[form.precision], dense.JUDGES[form.precision, width]
        job.note, job.is_stale = Note(), True


@kernel
def _move_centres(job: Labelling, centres: Float64s) -> float:
    width, current = job.centres.n_columns, job.centres.float64s
    total = longest = second = 0.0
    if job.is_stale:
        job.farthest = job.lane_error = 0.0
    for centre in range(job.n_centres):
        squares, has_moved, stop = floats(0.0), False, (centre + 1) * width
        for index in range(centre * width, stop, LANES):
            gaps = load_floats(centres, index, stop - index) - load_floats(current, index, stop - index)
            squares, has_moved = squares + gaps * gaps, has_moved | (mask_bits(gaps != 0.0) != 0)
        if has_moved or job.is_stale:
            copy(centres[centre * width :], current[centre * width :], width)
            invoke(job.place, job, centre)
        shift = job.shifts[centre] = math.sqrt(sum_of(squares)) + UNDERFLOW * has_moved
        total, longest, second = total + sum_of(squares), max(longest, shift), max(second, min(longest, shift))
    for centre in range(job.n_centres):
        loss = job.shifts[centre] + (second if job.shifts[centre] == longest else longest)
        job.drifts[centre] = (job.drifts[centre] + loss * ROUNDING * ROUNDING) * (1 + 2.0**-50)
    job.is_stale = False
    return total


@kernel
def _update(job: Labelling, part: int) -> None:
    desk = job.desks[part]
    for shard in range(job.first_shard + part, job.stop_shard, job.n_parts):
        (start, stop), n_due = shard_of(job.rows, shard), 0
        for first in range(start, stop, LANES):
            is_due = mask_bits(load(job.expiries, first) <= gather(job.drifts, job.labels[first:], 1))
            is_due &= (1 << min(stop - first, LANES)) - 1
            store_packed(desk.due, n_due, lane_numbers() + first, is_due)
            n_due += count_bits(is_due)
        desk.next_move = start
        invoke(job.judge, job, desk, desk.due[:n_due])
        job.n_moved[shard] = desk.next_move - start
