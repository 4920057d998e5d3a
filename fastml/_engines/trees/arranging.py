"""Giving missing values and categories a place among the keys, so one search serves all columns."""

import math

from fastml._core.bits import count_bits, first_lanes
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s
from fastml._core.ordering import heap_pop, heap_push
from fastml._core.random import below, random_fraction
from fastml._core.rows import store_whole
from fastml._core.simd import LANES, add_pair, floats, ints, largest, load, mask_bits, maximum, store, where
from fastml._engines.trees.state import PLANE, Draw, Grower

MISSING_RIGHT, MISSING_LEFT = 0, 1
_MAX_CATEGORY_ORDERS = 8
_ROUNDER = 1.5 * 2**24  # Adding it drops the last bits of a mean, so that equal means compare equal.
_FEW_CATEGORIES = 96  # Up to here, comparing all pairs is the fastest way to order them.


@helper
def count_category_orders(grower: Grower) -> int:
    """One order is optimal for two classes or one output; otherwise several are tried."""
    node = grower.node
    if grower.rules.is_random or node.n_planes == 1 + node.has_classes:
        return 1
    return min(node.n_planes, _MAX_CATEGORY_ORDERS)


@kernel
def arrange_missing(grower: Grower) -> None:
    """Move the missing key to the end that `entries.arrangement` names."""
    entries, missing_key, present = grower.entries, grower.entries.high, ints(0)
    for i in range(0, entries.size, LANES):
        keys = load(entries.keys, i)
        present = maximum(present, where(keys < missing_key, keys, 0))
    entries.high = largest(present)
    gap = 1 + ((entries.high - entries.low) >> 4)  # At least a bin, so that they get their own.
    new_key = entries.low - gap if entries.arrangement == MISSING_LEFT else entries.high + gap
    if entries.low == entries.high or not grower.rules.is_random:  # A random cut falls among real values.
        entries.low, entries.high = min(entries.low, new_key), max(entries.high, new_key)
    for i in range(0, entries.size, LANES):
        keys = load(entries.keys, i)
        store_whole(entries.keys, i, where(keys != missing_key, keys, new_key))


@kernel
def arrange_categories(grower: Grower, keys: Int32s, stride: int, draw: Draw, arrangement: int) -> None:
    """Replace each category by its place in order of mean target, and set `grower.n_present`.

    The node's keys are every `stride`-th of `keys`. Missing counts as a category.
    """
    node, sums, means, present = grower.node, grower.category_sums, grower.spill, grower.entries.spare
    plane = arrangement + below(node.n_planes, draw.luck)
    _sum_by_category(grower, keys, stride, plane - node.n_planes * (plane >= node.n_planes))
    n_present, column = 0, grower.table.columns[draw.feature]
    # Find those present by trying all categories or all rows, whichever are fewer.
    tries_rows = column.n_distinct > max(2 * node.size, _FEW_CATEGORIES)
    for i in range(node.size if tries_rows else column.top_key + 1):
        category = keys[i * stride] if tries_rows else i
        weight, present[n_present] = sums[2 * category], category
        means[n_present] = sums[2 * category + 1] / (weight * node.spread) + _ROUNDER
        sums[2 * category] = sums[2 * category + 1] = 0.0
        n_present += weight > 0
    if grower.rules.is_random:
        for i in range(n_present):
            means[i] = random_fraction(draw.luck, i)
    _place_in_order(grower, means, present, n_present)
    for i in range(0, node.size * stride, stride):
        keys[i] = grower.category_places[keys[i]]
    grower.n_present = n_present


@helper
def _sum_by_category(grower: Grower, keys: Int32s, stride: int, plane: int) -> None:
    node, sample = grower.node, grower.sample
    weights, amounts = sample.weights[node.start :], grower.spill
    if node.has_classes:
        for i in range(0, node.size, LANES):
            amount = floats(0)
            for output in range(sample.n_outputs):
                amount += where(load(node.cells, output * sample.pitch + i) == plane * PLANE, load(weights, i), 0)
            store(amounts, i, amount)
    else:
        amounts = node.amounts[plane * sample.pitch :]
    for i in range(node.size):
        add_pair(grower.category_sums, 2 * keys[i * stride], weights[i], amounts[i])


@helper
def _place_in_order(grower: Grower, means: Float64s, present: Int32s, n_present: int) -> None:
    if n_present > _FEW_CATEGORIES:
        for i in range(n_present):
            heap_push(grower.category_heap, means[i], present[i])
        for place in range(n_present):
            grower.category_places[heap_pop(grower.category_heap)] = place
        return
    store(means, n_present, floats(math.inf))
    for i in range(n_present):
        place = 0
        for j in range(0, n_present, LANES):
            others, is_earlier = load(means, j), first_lanes(min(max(i - j, 0), LANES))
            place += count_bits(mask_bits(others < means[i]) | mask_bits(others == means[i]) & is_earlier)
        grower.category_places[present[i]] = place
