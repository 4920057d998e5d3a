"""Finding a node's best split among the features drawn for it."""

import math

from fastml._core.jit import helper, kernel
from fastml._core.memory import invoke
from fastml._core.random import random_below
from fastml._core.simd import LANES, ints, load, sum_of, where
from fastml._engines.trees.arranging import MISSING_LEFT, MISSING_RIGHT, count_category_orders, feature_seed
from fastml._engines.trees.binning import bin_at_key, bin_keys, last_key_left_of, limit_cuts
from fastml._engines.trees.state import Entries, Grower

FIRST_FEATURE_DRAW = 2  # Draws 0 and 1 of a node's stream seed its children.
_FINE_ENOUGH = 16  # A coarse cut is refined while more rows than this lie in the bins beside it.


@kernel
def try_cuts(grower: Grower, low: int, high: int, is_exact: bool) -> None:
    """Search the loaded keys between `low` and `high`, and update `grower.best`."""
    entries, best = grower.entries, grower.best
    if grower.rules.is_random:
        bin_at_key(entries, low + random_below(high - low, feature_seed(grower, entries.feature), 0))
    else:
        bin_keys(grower, low, high, is_exact)
    limit_cuts(grower)
    if entries.first_cut < entries.stop_cut:
        entries.best_cut = -1
        invoke(grower.find_cut, grower)
        if entries.best_cut >= 0:
            best.feature, best.arrangement, best.shift = entries.feature, entries.arrangement, entries.shift
            best.last_left_key = last_key_left_of(entries, entries.best_cut)


@helper
def search_features(grower: Grower, is_exact: bool) -> bool:
    """Try `max_features` random features, or more until one varies. Return whether any was coarse."""
    node, order, entries = grower.node, grower.feature_order, grower.entries
    n_drawn, any_varies, any_coarse = 0, False, False
    while n_drawn < len(order) and (n_drawn < grower.rules.max_features or not any_varies):
        place = n_drawn + random_below(len(order) - n_drawn, node.seed, FIRST_FEATURE_DRAW + n_drawn)
        feature = order[place]
        order[place], grower.drawn[n_drawn] = order[n_drawn], place
        n_drawn += 1
        constant = grower.constant_in[feature]
        if (constant.start <= node.start) & (node.start + node.size <= constant.stop):
            continue
        entries.feature = feature
        invoke(grower.load_keys, grower)
        if entries.low == entries.high:
            constant.start, constant.stop = node.start, node.start + node.size
            continue
        _search_arrangements(grower, is_exact)
        any_varies, any_coarse = True, any_coarse | (entries.shift > 0)
        if grower.best.gain >= node.impurity - node.tolerance or grower.cancellation.requested:
            break
    # Undo the shuffle, so that a node's draws don't depend on which nodes came before it.
    for i in range(n_drawn):
        order[grower.drawn[i]] = grower.drawn[i]
    return any_coarse


@helper
def _search_arrangements(grower: Grower, is_exact: bool) -> None:
    entries = grower.entries
    column, first, stop = grower.table.columns[entries.feature], MISSING_RIGHT, MISSING_RIGHT + 1
    if column.is_categorical:
        stop = count_category_orders(grower)
    elif entries.high == column.missing_key:
        stop = MISSING_LEFT + 1
        if grower.rules.is_random:
            first = random_below(2, feature_seed(grower, entries.feature), 1)
            stop = first + 1
    for arrangement in range(first, stop):
        if arrangement > first:
            invoke(grower.load_keys, grower)
        arrange_keys(grower, arrangement)
        invoke(grower.try_cuts, grower, entries.low, entries.high, is_exact)


@helper
def arrange_keys(grower: Grower, arrangement: int) -> None:
    """Order the loaded keys' categories or missing values, if there are any."""
    entries = grower.entries
    column, entries.arrangement = grower.table.columns[entries.feature], arrangement
    if column.is_categorical:
        invoke(grower.arrange_categories, grower)
    elif entries.high == column.missing_key:
        invoke(grower.arrange_missing, grower)


@helper
def refine_best_cut(grower: Grower) -> None:
    """Zoom in on the bins on either side of a coarse cut. The best feature's keys must be loaded."""
    entries, best, shift = grower.entries, grower.best, grower.best.shift
    while shift > 0:
        low = max(best.last_left_key - (1 << shift), entries.low)
        high = min(best.last_left_key + (2 << shift), entries.high)
        if _count_between(entries, low, high) <= _FINE_ENOUGH:
            break
        invoke(grower.try_cuts, grower, low, high, False)
        shift = entries.shift


@helper
def _count_between(entries: Entries, low: int, high: int) -> int:
    count = ints(0)
    for i in range(0, entries.size, LANES):
        keys = load(entries.keys, i)
        count -= where((keys > low) & (keys < high), ints(-1), 0)
    return sum_of(count)


@helper
def find_best_split(grower: Grower) -> bool:
    """Fill `grower.best` for the summarised node; return whether any split is allowed."""
    grower.best.gain, is_exact = -math.inf, grower.rules.is_exact
    # The leaf rules may forbid every coarse cut and still allow a finer one.
    while search_features(grower, is_exact) and grower.best.gain == -math.inf and not is_exact:
        is_exact = True
    return grower.best.gain > -math.inf
