"""The best cut of one binned feature."""

import math

from fastml._core.bits import lowest_bit
from fastml._core.jit import helper
from fastml._core.memory import Float64s
from fastml._core.simd import (
    LANES,
    floats,
    lane_numbers,
    largest,
    load,
    mask_bits,
    maximum,
    minimum,
    store,
    sum_of,
    to_floats,
    where,
)
from fastml._engines.trees.scoring import add_to_cell, gain_to_beat, start_scan, take_gains
from fastml._engines.trees.state import MAX_BINS, PLANE, Grower

_MAX_MASKED_PLANES = 6  # With more, a masked pass per plane costs more than scattering.


@helper
def find_cut(grower: Grower, has_classes: bool, uses_log: bool) -> None:
    """More bins than a histogram holds come sorted, and go through it a stretch at a time."""
    entries = grower.entries
    start_scan(grower)
    start = first_bin = 0
    while first_bin < entries.n_bins:
        stop, stop_bin = entries.size, min(first_bin + MAX_BINS, entries.n_bins)
        if stop_bin < entries.n_bins:
            stop = start + MAX_BINS
            while entries.bins[stop] < stop_bin:
                stop += 1
        _fill_histogram(grower, start, stop, first_bin, has_classes)
        top, cuts = floats(-math.inf), to_floats(lane_numbers() + first_bin)
        for cell in range(0, stop_bin - first_bin, LANES):
            slack = minimum(cuts - entries.first_cut, floats(entries.stop_cut - 1) - cuts)
            gains = take_gains(grower, cell, slack, False, has_classes, uses_log)
            store(grower.gains, cell, gains)
            top, cuts = maximum(gains, top), cuts + LANES
        keep_best_cut(grower, grower.gains, first_bin, largest(top))
        start, first_bin = stop, stop_bin


@helper
def keep_best_cut(grower: Grower, gains: Float64s, first_bin: int, top_gain: float) -> None:
    """Take the first cut that ties with `top_gain`, if that beats the best so far."""
    tolerance = grower.node.tolerance
    if top_gain > gain_to_beat(grower, grower.entries.draw):
        i = tied = 0
        while not tied:
            tied = mask_bits(load(gains, i) >= top_gain - tolerance)
            i += LANES
        grower.best.gain, grower.entries.best_cut = top_gain, first_bin + i - LANES + lowest_bit(tied)


@helper
def _fill_histogram(grower: Grower, start: int, stop: int, first_bin: int, has_classes: bool) -> None:
    node, entries, bins = grower.node, grower.entries, grower.entries.bins
    # Rows that crowd one cell would each wait for the addition before theirs. The last bin is never
    # left of a cut, so it needs no sums at all.
    masks_first_bin = (entries.n_bins == 2 or entries.is_zoomed) and node.n_planes <= _MAX_MASKED_PLANES
    masks_first_bin &= not entries.is_indirect
    if masks_first_bin:
        for plane in range(node.n_planes):
            _sum_first_bin(grower, plane, has_classes)
    for output in range(grower.sample.n_outputs):
        if entries.is_indirect:
            for i in range(start, stop):
                _add_row(grower, output, entries.positions[i], bins[i] - first_bin, has_classes)
        elif not masks_first_bin:
            for row in range(stop):
                _add_row(grower, output, row, bins[row], has_classes)
        elif entries.n_bins > 2:
            for i in range(0, stop, LANES):
                inside = mask_bits((load(bins, i) > 0) & (load(bins, i) < entries.n_bins - 1))
                while inside:
                    row, inside = i + lowest_bit(inside), inside & inside - 1
                    _add_row(grower, output, row, bins[row], has_classes)
    if entries.n_zeros and 0 <= entries.zero_bin - first_bin < MAX_BINS:
        for plane in range(node.n_planes):
            cell, total = plane * PLANE + entries.zero_bin - first_bin, entries.zero_totals[plane]
            add_to_cell(grower.histogram, cell, total if has_classes else entries.zero_weight, total, has_classes)


@helper
def _add_row(grower: Grower, output: int, row: int, bin_number: int, has_classes: bool) -> None:
    node, entry = grower.node, output * grower.sample.pitch + row
    cell = bin_number + (node.cells[entry] if has_classes else output * PLANE)
    amount = 0.0 if has_classes else node.amounts[entry]
    add_to_cell(grower.histogram, cell, grower.sample.weights[node.start + row], amount, has_classes)


@helper
def _sum_first_bin(grower: Grower, plane: int, has_classes: bool) -> None:
    node, bins, sample = grower.node, grower.entries.bins, grower.sample
    weights, weight, amount = sample.weights[node.start :], floats(0), floats(0)
    for output in range(sample.n_outputs if has_classes else 1):
        for i in range(0, node.size, LANES):
            if has_classes:
                is_counted = load(node.cells, output * sample.pitch + i) + load(bins, i) == plane * PLANE
            else:
                is_counted = load(bins, i) == 0
                amount += where(is_counted, load(node.amounts, plane * sample.pitch + i), 0)
            weight += where(is_counted, load(weights, i), 0)
    add_to_cell(grower.histogram, plane * PLANE, sum_of(weight), sum_of(amount), has_classes)
