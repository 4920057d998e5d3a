"""Some columns of a sparse table, one after the other."""

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Floats, Int32s, Int64s, Struct
from fastml._core.threads import part_bounds, run_parallel
from fastml._engines.linear.blocks import Source, entries_of, entry_at, fetch_sparse_row
from fastml._engines.linear.table import Table


class _Job(Struct):
    source: Source
    numbers: Int32s  # Per column of the table: its place among those chosen, or else their count.
    n_chosen: int
    n_parts: int
    cursors: Int64s  # Per part and place: first a count, and then where the next entry goes.
    rows: Int32s
    values: Float64s


def by_columns(
    table: Table, columns: NDArray[np.int64], n_ones: int
) -> tuple[NDArray[np.int64], NDArray[np.int32], Floats]:
    """Return CSC's starts, rows and values. `n_ones`, which is 0 or 1, adds a column of ones."""
    count, n_parts = len(columns), min(table.n_threads, table.count_shards(4, table.n_cells / (len(columns) + 1)))
    job = _Job(source=table.source, n_chosen=count, n_parts=n_parts, numbers=np.full(table.n_columns, count, np.int32))
    job.numbers[columns], job.cursors = np.arange(count), np.zeros((n_parts, count + 16), np.int64)
    run_parallel(_count, job, n_parts)
    counts = job.cursors[:, :count].T
    stops = counts.cumsum().reshape(counts.shape)
    starts = np.concatenate([[0], stops[:, -1], np.full(n_ones, counts.sum() + table.n_rows)])
    counts[:] = stops - counts
    job.rows, job.values = np.empty(starts[-1], np.int32), np.empty(starts[-1])
    run_parallel(_scatter, job, n_parts)
    if n_ones:
        job.rows[starts[-2] :], job.values[starts[-2] :] = np.arange(table.n_rows), 1
    return starts, job.rows, job.values


@kernel
def _count(job: _Job, part: int) -> None:
    source, counts = job.source, job.cursors[part * len(job.cursors) // job.n_parts :]
    for row in range(*part_bounds(source.n_rows, part, job.n_parts)):
        fetch_sparse_row(source, row)
        start, stop = entries_of(source, row)
        for entry in range(start, stop):
            place = job.numbers[source.columns[entry]]
            counts[place + (entry & 7) * (place == job.n_chosen)] += 1  # One counter for the rest would be a chain.


@kernel
def _scatter(job: _Job, part: int) -> None:
    source, cursors = job.source, job.cursors[part * len(job.cursors) // job.n_parts :]
    for row in range(*part_bounds(source.n_rows, part, job.n_parts)):
        fetch_sparse_row(source, row)
        start, stop = entries_of(source, row)
        for entry in range(start, stop):
            place = job.numbers[source.columns[entry]]
            if place < job.n_chosen:
                job.rows[cursors[place]], job.values[cursors[place]] = row, entry_at(source, entry)
                cursors[place] += 1
