"""Lloyd's iteration, and its step on a small batch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.reports import Report
from fastml._engines.kmeans.assigning import Assignment, new_assignment
from fastml._engines.kmeans.sums import Sums
from fastml._engines.kmeans.table import Table


class Clustering(NamedTuple):
    centres: NDArray[Any]
    labels: NDArray[np.int32] | None  # None if the rows are elsewhere.
    inertia: float
    n_used: int  # The clusters that have rows.
    n_rounds: int


class Clusters:
    """Centres, and the rows that belong to each."""

    def __init__(self, table: Table, start: NDArray[Any]) -> None:
        self.centres = np.array(start, np.float64, order="C")
        self.assignment = new_assignment(table, len(start), is_repeated=True)
        self.sums = Sums(self.assignment)
        self.assignment.move_to(self.centres)

    def step(self) -> tuple[bool, float]:
        """Move the centres to their rows' means. Return whether any row changed, and the sum of the squared moves."""
        n_moved = self.assignment.update()
        self.sums.follow(n_moved)
        if len(empty := self.sums.empty_clusters()):
            for row, label in zip(farthest_rows(self.assignment, len(empty))[0].tolist(), empty.tolist(), strict=False):
                self.sums.force(row, label)
                n_moved += 1
        self.sums.write_means(self.centres)
        return n_moved > 0, self.assignment.move_to(self.centres)

    def inertia(self) -> float:
        return self.assignment.inertia(self.assignment.table.weights)

    def finish(self, centres: NDArray[np.float64]) -> tuple[NDArray[np.int32], float, int]:
        """Return the labels for these centres, their inertia, and how many of them have rows."""
        self.assignment.move_to(centres)
        self.assignment.update()
        return self.assignment.labels, self.inertia(), int(np.count_nonzero(np.bincount(self.assignment.labels)))


def run_lloyd(clusters: Any, max_rounds: int, tolerance: float, dtype: Any, report: Report | None) -> Clustering:
    """Iterate in float64. The centres are then rounded to `dtype`, and the labels and inertia are for those.

    `clusters` are `Clusters` or their sharded form. A step's state is the centres and the number of rounds.
    """
    n_rounds, is_done = 0, False
    while n_rounds < max_rounds and not is_done:
        (has_changed, shift), n_rounds = clusters.step(), n_rounds + 1
        is_done = not has_changed or shift <= tolerance
        if report:
            is_done |= report(
                is_last=is_done or n_rounds == max_rounds,
                share=1.0 if is_done else n_rounds / max_rounds,
                loss=clusters.inertia,
                state=(clusters.centres, n_rounds),
            )
    rounded = clusters.centres.astype(dtype)
    labels, inertia, n_used = clusters.finish(rounded.astype(np.float64))
    return Clustering(rounded, labels, inertia, n_used, n_rounds)


def farthest_rows(assignment: Assignment, count: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return up to so many that aren't on their centres, to fill empty clusters, and their squared distances."""
    squares, table = assignment.squared_distances(), assignment.table
    rows = np.flatnonzero((squares > 0) & (table.weights is None or table.weights > 0))
    if len(rows) > count:
        rows = rows[squares[rows] >= np.partition(squares[rows], -count)[-count]]
    rows = rows[np.argsort(-squares[rows], kind="stable")][:count]
    return rows, squares[rows]


class BatchStepper:
    """Moves centres toward the means of one batch after another (Sculley, 2010)."""

    def __init__(self, table: Table, n_centres: int) -> None:
        self.table, self._assignment = table, new_assignment(table, n_centres)
        self._sums = Sums(self._assignment)

    def step(self, centres: NDArray[np.float64], counts: NDArray[np.float64]) -> float:
        """Update centres, and the weight that each has seen, by the table's rows; return their inertia before."""
        assignment, sums, means = self._assignment, self._sums, centres.copy()
        assignment.restart()
        assignment.move_to(centres)
        sums.clear()
        sums.follow(assignment.update())
        sums.write_means(means)
        counts += sums.weights
        means -= centres
        means *= (sums.weights / np.where(counts > 0, counts, 1))[:, None]
        centres += means
        return assignment.inertia(self.table.weights)

    def label(self, centres: NDArray[Any]) -> tuple[NDArray[np.int32], float]:
        """Return the nearest centres of the table's rows, and their inertia."""
        self._assignment.move_to(centres.astype(np.float64))
        self._assignment.update()
        return self._assignment.labels.copy(), self._assignment.inertia(self.table.weights)
