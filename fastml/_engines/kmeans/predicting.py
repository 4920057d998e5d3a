"""Labelling and measuring new rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.threads import run_parallel
from fastml._engines.distances.points import Matrix
from fastml._engines.kmeans import direct, sparse
from fastml._engines.kmeans.assigning import SparseAssignment, add_up, new_assignment
from fastml._engines.kmeans.screening import screen_rows
from fastml._engines.kmeans.table import Table
from fastml._engines.kmeans.winners import UNCLEAR, winners_of_few

_BATCH_CELLS, _BATCH_ROWS = 1 << 21, 1 << 16  # New rows are coded this much at a time.


def label_rows(
    X: Matrix, centres: NDArray[Any], n_threads: int, *, measures: bool = False, weights: Any = None
) -> tuple[NDArray[np.int32], float]:
    """Return each row's nearest centre and, if `measures`, the inertia."""
    if not isinstance(X, np.ndarray):
        assignment = SparseAssignment.fixed(Table(X, None, n_threads), centres)
        assignment.update()
        return assignment.labels, assignment.inertia(weights) if measures else 0.0
    if measures or direct.is_quick(X, len(centres)) or (labels := _screened(X, centres, n_threads)) is None:
        return _label_exactly(X, centres, n_threads, measures, weights)
    if len(unclear := np.flatnonzero(labels == UNCLEAR)):
        labels[unclear] = _label_exactly(X[unclear], centres, n_threads, False, None)[0]
    return labels, 0.0


def _screened(X: NDArray[Any], centres: NDArray[Any], n_threads: int) -> NDArray[np.int32] | None:
    labels = winners_of_few(X, np.ascontiguousarray(centres), n_threads)
    return screen_rows(X, centres, n_threads) if labels is None else labels


def _label_exactly(
    X: Matrix, centres: NDArray[Any], n_threads: int, measures: bool, weights: Any
) -> tuple[NDArray[np.int32], float]:
    n_rows, centres = len(X), np.ascontiguousarray(centres, np.float64)
    if direct.is_faster(X, len(centres)):
        squares = np.empty(n_rows) if measures else None
        labels = direct.label_directly(X, centres, n_threads, squares)
        return labels, 0.0 if squares is None else add_up(squares, weights)
    step = min(max(_BATCH_CELLS // X.shape[1], 4 * len(centres), 1024), _BATCH_ROWS)
    table, labels, inertia = Table(X[:step], None, n_threads), np.empty(n_rows, np.int32), 0.0
    assignment = new_assignment(table, len(centres))
    for start in range(0, n_rows, step):
        if start:
            table.load(X[start : start + step])
            assignment.restart()
        assignment.move_to(centres)
        assignment.update()
        labels[start : start + step] = assignment.labels
        if measures:
            inertia += assignment.inertia(None if weights is None else weights[start : start + step])
    return labels, inertia


def sparse_distances(X: Matrix, centres: NDArray[Any], n_threads: int) -> NDArray[np.float64]:
    """Return each sparse row's distance to each centre."""
    assignment = SparseAssignment.fixed(Table(X, None, n_threads), centres)
    assignment.job.distances = distances = np.empty((X.shape[0], len(centres)))
    run_parallel(sparse.measure_all, assignment.job, assignment.job.n_parts)
    return distances
