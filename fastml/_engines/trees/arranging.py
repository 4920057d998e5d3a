"""Giving missing values and categories a place among the keys, so one search serves all columns."""

import math

from fastml._core.bits import count_bits
from fastml._core.jit import helper, kernel
from fastml._core.ordering import heap_pop, heap_push
from fastml._core.random import below, random_fraction
from fastml._core.simd import LANES, add_pair, floats, ints, largest, load, mask_bits, maximum, store, where
from fastml._engines.trees.state import PLANE, Grower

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
        store(entries.keys, i, where(keys != missing_key, keys, new_key))


@kernel
def arrange_categories(grower: Grower) -> None:
    """Replace each category by its place in order of mean target. Missing counts as a category."""
    entries, sums, means = grower.entries, grower.category_sums, grower.spill
    present, n_present = entries.spare, _sum_by_category(grower)
    for i in range(n_present):
        category = present[i]
        mean = sums[2 * category + 1] / (sums[2 * category] * grower.node.spread) + _ROUNDER
        means[i] = random_fraction(grower.draws[entries.draw].luck, i) if grower.rules.is_random else mean
        sums[2 * category] = sums[2 * category + 1] = 0.0
    if n_present <= _FEW_CATEGORIES:
        store(means, n_present, floats(math.inf))
        for i in range(n_present):
            place = 0
            for j in range(0, n_present, LANES):
                is_earlier = (1 << min(max(i - j, 0), LANES)) - 1  # Breaks ties.
                place += count_bits(
                    mask_bits(load(means, j) < means[i]) | mask_bits(load(means, j) == means[i]) & is_earlier
                )
            grower.category_places[present[i]] = place
    else:
        for i in range(n_present):
            heap_push(grower.category_heap, means[i], present[i])
        for place in range(n_present):
            grower.category_places[heap_pop(grower.category_heap)] = place
    for i in range(entries.size):
        entries.keys[i] = grower.category_places[entries.keys[i]]
    entries.low, entries.high = 0, n_present - 1


@helper
def _sum_by_category(grower: Grower) -> int:
    """Sum the weights and one plane per category. List those present in `spare`; return their count."""
    node, entries, sample, sums = grower.node, grower.entries, grower.sample, grower.category_sums
    choice = (entries.arrangement + below(node.n_planes, grower.draws[entries.draw].luck)) % node.n_planes
    weights, n_present = sample.weights[node.start :], 0
    if node.has_classes:
        amounts = grower.spill
        for i in range(0, entries.size, LANES):
            amount = floats(0)
            for output in range(sample.n_outputs):
                amount += where(load(node.cells, output * sample.pitch + i) == choice * PLANE, load(weights, i), 0)
            store(amounts, i, amount)
    else:
        amounts = node.amounts[choice * sample.pitch :]
    for i in range(entries.size):
        category = entries.spare[n_present] = entries.keys[i]
        n_present += sums[2 * category] == 0
        add_pair(sums, 2 * category, weights[i], amounts[i])
    return n_present
