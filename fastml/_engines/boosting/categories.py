"""Finding the best subset of a categorical lane, without fitting its noise.

Categories are put in the order of their smoothed steps, and that order is cut like a number. The
order is itself fitted, so with many categories chance alone gives a large gain. The gain is therefore
scaled by the share of the variance between categories that chance does not explain.
"""

import math

from fastml._core.jit import helper, kernel
from fastml._core.memory import Int64s, invoke
from fastml._core.simd import LANES
from fastml._engines.boosting.cells import BOUNDED, PENALISED, count_in, gain_of, hessian_in, newton_step
from fastml._engines.boosting.state import BIN_WORDS, Booster, Desk, Node

_SMOOTHING_ROWS = 10.0
_MIN_SUPPORT = 3  # Categories with fewer rows, or than a leaf needs if that is less, go with missing values.
_FREE_CATEGORIES = 8  # This many overfit no more than a numeric feature does.
_KEY_RANGE = 1 << 21


@kernel
def search_categories(booster: Booster, desk: Desk, node: Node, side: int, tile: int, cells: Int64s) -> None:
    bins, step = booster.bins, 2 if booster.bins.tiles[tile].is_wide else BIN_WORDS
    for lane in range(tile * LANES, (tile + 1) * LANES):
        if bins.lanes[lane].is_categorical:
            _search_lane(booster, desk, node, side, lane, cells[2 * (lane % LANES) :], step)


@helper
def _search_lane(booster: Booster, desk: Desk, node: Node, side: int, lane: int, cells: Int64s, step: int) -> None:
    bins, findings, sorter, place = booster.bins, booster.findings, desk.sorter, side * len(booster.bins.lanes) + lane
    findings.gains[place] = -math.inf
    rest_gradient, rest_packed, trust = _order_categories(booster, desk, node, bins.lanes[lane].n_bins, cells, step)
    if trust <= 0:
        return
    invoke(booster.sort, sorter)
    best_gain, n_left, gradient, packed = -math.inf, 0, 0, 0
    form = BOUNDED if node.lower > -math.inf or node.upper < math.inf else PENALISED
    for i in range(sorter.size - 1):
        key = sorter.items[i]
        gradient += cells[key * step] if key else rest_gradient
        packed += cells[key * step + 1] if key else rest_packed
        gain = gain_of(booster, node, gradient, packed, 0.0, form)
        if gain > best_gain:
            best_gain, n_left, findings.gradients[place], findings.packed[place] = gain, i + 1, gradient, packed
    missing_goes_left = False
    for i in range(n_left):
        missing_goes_left |= sorter.items[i] == 0
    if rest_packed == 0:
        missing_goes_left = 2 * count_in(booster.scales, findings.packed[place]) > node.count
    sides = findings.sides[side * len(bins.edges) + bins.lanes[lane].first_bin :]
    for key in range(bins.lanes[lane].n_bins):
        sides[key] = missing_goes_left
    for i in range(sorter.size):
        sides[sorter.items[i]] = i < n_left
    findings.gains[place], findings.cuts[place] = best_gain * trust, missing_goes_left


@helper
def _order_categories(
    booster: Booster, desk: Desk, node: Node, n_bins: int, cells: Int64s, step: int
) -> tuple[int, int, float]:
    """Fill the sorter. Bin 0 stands for all the rest; return its sums, and the factor on the gain."""
    scales, sorter, ratios = booster.scales, desk.sorter, desk.values
    support, rest_gradient, rest_packed = min(_MIN_SUPPORT, booster.rules.min_samples_leaf), node.gradient, node.packed
    size = 0
    for key in range(1, n_bins):
        sorter.items[size] = key
        size += count_in(scales, cells[key * step + 1]) >= support
    mean, smoothing = newton_step(scales, node), _SMOOTHING_ROWS * hessian_in(scales, node.packed) / node.count
    spread, largest, sorter.items[size] = 0.0, 0.0, 0
    for i in range(size + 1):
        key = sorter.items[i]
        gradient, packed = (cells[key * step], cells[key * step + 1]) if key else (rest_gradient, rest_packed)
        if key:
            rest_gradient, rest_packed = rest_gradient - gradient, rest_packed - packed
        hessian = max(hessian_in(scales, packed), 1.0) if packed else 0.0
        excess = gradient + mean * hessian
        ratios[i] = excess / (hessian + smoothing + 1.0)
        spread, largest = spread + excess * excess / max(hessian, 1.0), max(largest, abs(ratios[i]))
    sorter.size, sorter.largest_key = size + (rest_packed != 0), 2 * _KEY_RANGE - 1
    for i in range(sorter.size):
        sorter.keys[i] = int(ratios[i] / (largest or 1.0) * (_KEY_RANGE - 1)) + _KEY_RANGE
    by_chance = (sorter.size - _FREE_CATEGORIES) * scales.noise
    return rest_gradient, rest_packed, 1 - by_chance / spread if by_chance > 0 else 1.0
