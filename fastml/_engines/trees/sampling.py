"""Which rows each tree trains on, and with what weight."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Int32s
from fastml._core.random import random_bits, random_fraction
from fastml._engines.trees.state import Sample

MAX_DRAWS = 2**31 - 1
_BOOTSTRAP_STREAM = -(2**41)  # Apart from the draws of the root node, which shares the tree's seed.


class Bootstrap(NamedTuple):
    """Draws with replacement, each row in proportion to its weight."""

    n_rows: int
    n_draws: int
    cumulative: NDArray[np.float64]  # Weights scaled to a mean of 1 and summed; empty if all equal.
    guide: NDArray[np.int32]  # For each whole number, the first row whose `cumulative` is above it.

    @classmethod
    def over(cls, n_rows: int, n_draws: int, weights: NDArray[np.float64] | None) -> "Bootstrap":
        if weights is None or weights.min() == weights.max():
            return cls(n_rows, n_draws, np.empty(0), np.empty(0, np.int32))
        cumulative = np.cumsum(weights / weights.max())
        cumulative *= n_rows / cumulative[-1]
        cumulative[-1] = np.inf
        guide = cumulative.searchsorted(np.arange(n_rows), side="right").astype(np.int32)
        return cls(n_rows, n_draws, cumulative, guide)

    def counts(self, seed: int) -> NDArray[np.int32]:
        """Return how often the tree with this seed draws each row."""
        counts = np.zeros(self.n_rows, np.int32)
        draw_rows(seed, self.n_draws, self.cumulative, self.guide, counts)
        return counts


def balancing_weights(labels: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[np.float64]:
    """Return the factor per row that gives each output's classes the same total weight."""
    factors = np.ones(len(labels))
    for column in labels.T:
        totals = np.bincount(column, weights)
        factors *= (totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1))[column]
    return factors


@kernel
def draw_rows(seed: int, n_draws: int, cumulative: Float64s, guide: Int32s, counts: Int32s) -> None:
    stream = random_bits(seed, _BOOTSTRAP_STREAM)
    for draw in range(n_draws):
        point = random_fraction(stream, draw) * len(counts)
        row = int(point)
        if len(cumulative):
            row = guide[row]
            while cumulative[row] <= point:
                row += 1
        counts[row] += 1


@kernel
def add_rows(sample: Sample, start: int, counts: Int32s, weights: Float64s, targets: Float64s, n_rows: int) -> int:
    """Append the rows drawn, weighing count times weight; either span may be empty. Return the end."""
    stop = start
    for row in range(n_rows):
        count = counts[row] if len(counts) else 1
        sample.rows[stop], sample.weights[stop] = row, count * weights[row] if len(weights) else float(count)
        stop += count > 0
    for output in range(sample.n_outputs):
        for i in range(start, stop):
            sample.targets[output * sample.pitch + i] = targets[output * n_rows + sample.rows[i]]
    return stop
