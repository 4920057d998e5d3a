"""Which rows each tree trains on, and with what weight."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Records, Struct
from fastml._core.random import random_bits, random_fraction
from fastml._engines.trees.state import LEAF, Branch, Grower

MAX_DRAWS = 2**31 - 1
_BOOTSTRAP_STREAM = -(2**41)  # Apart from the draws of the root node, which shares the tree's seed.


class Bootstrap(NamedTuple):
    """Draws with replacement, each row in proportion to its weight."""

    n_rows: int
    n_draws: int
    cumulative: NDArray[np.float64]  # Weights scaled to a mean of 1 and summed; empty if all equal.
    guide: NDArray[np.int32]  # For each whole number, the first row whose `cumulative` is above it.
    balances_classes: bool = False  # Whether all classes get the same weight within each tree's draw.

    @classmethod
    def over(cls, n_rows: int, n_draws: int, weights: NDArray[np.float64] | None) -> Bootstrap:
        if weights is None or weights.min() == weights.max():
            return cls(n_rows, n_draws, np.empty(0), np.empty(0, np.int32))
        cumulative = np.cumsum(weights / weights.max())
        cumulative *= n_rows / cumulative[-1]
        cumulative[-1] = np.inf
        guide = cumulative.searchsorted(np.arange(n_rows), side="right").astype(np.int32)
        return cls(n_rows, n_draws, cumulative, guide)

    def counts(self, seed: int) -> NDArray[np.int32]:
        """Return how often the tree with this seed draws each row."""
        counts = np.empty(self.n_rows, np.int32)
        _fill_counts(seed, self.n_draws, self.cumulative, self.guide, counts)
        return counts


def balancing_weights(labels: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[np.float64]:
    """Return the factor per row that gives each output's classes the same total weight."""
    factors = np.ones(len(labels))
    for column in labels.T:
        totals = np.bincount(column, weights)
        with np.errstate(over="ignore"):  # Callers check the result.
            factors *= (totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1))[column]
    return factors


class Source(Struct):
    """What samples are drawn from. Spans that don't apply are empty."""

    n_rows: int
    targets: Float64s
    weights: Float64s  # Factors on the counts.
    n_draws: int  # Zero takes every row once.
    cumulative: Float64s
    guide: Int32s


@kernel
def _fill_counts(seed: int, n_draws: int, cumulative: Float64s, guide: Int32s, counts: Int32s) -> None:
    _draw_rows(seed, n_draws, cumulative, guide, counts)


@helper
def _draw_rows(seed: int, n_draws: int, cumulative: Float64s, guide: Int32s, counts: Int32s) -> None:
    for row in range(len(counts)):
        counts[row] = 0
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
def plant_trees(grower: Grower, source: Source, roots: Records[Branch], counts: Int32s) -> None:
    """Fill the grower's sample with the rows for each root's seed, and complete the roots."""
    sample, stop = grower.sample, 0
    for tree in range(len(roots)):
        root, tree_weight = roots[tree], 0.0
        root.start = root.parent = stop
        if source.n_draws:
            _draw_rows(root.seed, source.n_draws, source.cumulative, source.guide, counts)
        for row in range(source.n_rows):
            count = counts[row] if source.n_draws else 1
            weight = count * source.weights[row] if len(source.weights) else float(count)
            sample.rows[stop], sample.weights[stop], tree_weight = row, weight, tree_weight + weight
            stop += weight > 0
        for output in range(sample.n_outputs):
            for i in range(root.start, stop):
                sample.targets[output * sample.pitch + i] = source.targets[output * source.n_rows + sample.rows[i]]
        root.stop, root.tree_weight, root.lower, root.upper = stop, tree_weight, -math.inf, math.inf
        grower.splits[root.start].left = LEAF
    for feature in range(len(grower.constant_in)):
        grower.constant_in[feature].stop = 0
