"""Finding a node's best split among the features drawn for it."""

import math

from fastml._core.jit import helper, kernel
from fastml._core.memory import invoke
from fastml._core.random import advance, below
from fastml._core.simd import LANES, ints, load, sum_of, where
from fastml._core.spans import prefetch
from fastml._engines.trees.arranging import MISSING_LEFT, MISSING_RIGHT, count_category_orders
from fastml._engines.trees.binning import (
    FEW_ROWS,
    UNLIMITED,
    bin_at_key,
    bin_budget,
    bin_keys,
    bin_width_at,
    last_key_left_of,
    limit_cuts,
)
from fastml._engines.trees.keys import note_if_constant
from fastml._engines.trees.scoring import gain_to_beat
from fastml._engines.trees.state import Column, Entries, Grower

_FINE_ENOUGH = 4  # A coarse cut is refined while more rows than this lie in the bins beside it.
_MANY_CATEGORIES = 64


@kernel
def try_cuts(grower: Grower, low: int, high: int, budget: int) -> None:
    """Search the loaded keys between `low` and `high`, and update `grower.best`."""
    entries, best = grower.entries, grower.best
    if grower.rules.is_random:
        bin_at_key(entries, low + below(high - low, grower.draws[entries.draw].luck))
    else:
        bin_keys(grower, low, high, budget)
    limit_cuts(grower)
    if entries.first_cut < entries.stop_cut:
        entries.best_cut = -1
        invoke(grower.find_cut, grower)
        if entries.best_cut >= 0:
            best.draw, best.arrangement = entries.draw, entries.arrangement
            best.last_left_key = last_key_left_of(entries, entries.best_cut)
            best.bin_width = bin_width_at(best.last_left_key - low, high - low, budget)


@helper
def search_features(grower: Grower, budget: int) -> None:
    """Try `max_features` random features, or more until one varies in the node."""
    node, order, group = grower.node, grower.feature_order, grower.group
    uses_groups = node.size <= grower.max_group_rows and (
        node.size <= FEW_ROWS or budget < UNLIMITED or grower.rules.is_random
    )
    state, n_drawn, n_wanted, node.has_varied = node.seed, 0, min(grower.rules.max_features, len(order)), False
    while n_drawn < n_wanted and _could_win(grower, n_drawn):
        group.size = group.n_single = 0
        while n_drawn < n_wanted and group.size + group.n_single < LANES:
            draw, state = grower.draws[n_drawn], advance(state)
            draw.place = n_drawn + below(len(order) - n_drawn, state)
            draw.luck = state = advance(state)
            draw.feature, order[draw.place] = order[draw.place], order[n_drawn]
            _enlist(grower, n_drawn, uses_groups)
            n_drawn += 1
        if group.size:
            invoke(grower.search_group, grower, budget)
        for i in range(group.n_single):
            if _could_win(grower, group.single_draws[i]):
                select_draw(grower, group.single_draws[i])
                _search_feature(grower, budget)
        n_wanted += (n_drawn == n_wanted) & (n_wanted < len(order)) & (not node.has_varied)
    # Undo the shuffle, so that a node's draws don't depend on which nodes came before it.
    for i in range(n_drawn):
        order[grower.draws[i].place] = grower.features[grower.draws[i].place]


@helper
def _could_win(grower: Grower, draw: int) -> bool:
    """No cut gains more than the node's whole impurity."""
    return gain_to_beat(grower, draw) < grower.node.impurity and not grower.cancellation.requested


@helper
def _enlist(grower: Grower, draw: int, uses_groups: bool) -> None:
    """Queue a feature for the group or for a search of its own, unless it is known to be constant."""
    node, group, feature = grower.node, grower.group, grower.draws[draw].feature
    if node.stamp and grower.stored_in[feature] != node.stamp:
        return
    constant, column = grower.constant_in[feature], grower.table.columns[feature]
    may_vary = (constant.start > node.start) | (node.start + node.size > constant.stop)
    is_special = column.is_categorical and (count_category_orders(grower) > 1 or _is_doubted(grower, column))
    if uses_groups and not (column.direction or is_special):
        group.draws[group.size] = draw
        group.size += may_vary
    else:
        if len(grower.stored_in):
            prefetch(grower.table.stored_rows, column.start)
        group.single_draws[group.n_single] = draw
        group.n_single += may_vary


@helper
def _is_doubted(grower: Grower, column: Column) -> bool:
    return grower.rules.doubts_categories and column.is_categorical and column.n_distinct > _MANY_CATEGORIES


@helper
def select_draw(grower: Grower, draw: int) -> None:
    grower.entries.draw, grower.entries.feature = draw, grower.draws[draw].feature


@helper
def _search_feature(grower: Grower, budget: int) -> None:
    entries, node, best, had_varied = grower.entries, grower.node, grower.best, grower.node.has_varied
    invoke(grower.load_keys, grower)
    best.is_loaded = False
    note_if_constant(grower, entries.feature, entries.low == entries.high)
    if entries.low == entries.high:
        return
    column, first, stop = grower.table.columns[entries.feature], MISSING_RIGHT, MISSING_RIGHT + 1
    if column.is_categorical:
        stop = count_category_orders(grower)
    elif entries.high == column.missing_key:
        stop = MISSING_LEFT + 1
        if grower.rules.is_random:
            first = below(2, advance(grower.draws[entries.draw].luck))
            stop = first + 1
    for arrangement in range(first, stop):
        if arrangement > first:
            invoke(grower.load_keys, grower)
        arrange_keys(grower, arrangement)
        gain, chance, scale = best.gain, 0.0, 1.0
        if _is_doubted(grower, column):  # Or a column of ids would win every time, and teach nothing.
            chance, scale = _chance_gain(grower)
            best.gain = max(gain * scale, 2 * node.tolerance) + chance
        bar = best.gain
        invoke(grower.try_cuts, grower, entries.low, entries.high, budget)
        if chance:
            had_varied |= best.gain != bar  # If it is no use, another feature is drawn.
            best.gain, node.has_varied = gain if best.gain == bar else (best.gain - chance) / scale, had_varied


@helper
def _chance_gain(grower: Grower) -> tuple[float, float]:
    """Return what a split of the arranged categories gains on noise, and the share of a real gain that shows on top.

    As for an adjusted R², the categories' means explain their share of the degrees of freedom. Cutting those means
    in two keeps 2/π of that if they are normal, and up to all if they are single rows. With several classes or
    outputs a cut serves about one, the best of those tried; that factor was fitted on generated tables.
    """
    node = grower.node
    share = (grower.n_present - 1) / (node.size - 1)
    n_directions = max(node.n_planes - grower.sample.n_outputs * node.has_classes, 1)
    kept = (2 / math.pi * (1 - share) + share) * 2 / (n_directions + 1)
    return node.impurity * share * kept, max(1 - share, 1e-9)


@helper
def arrange_keys(grower: Grower, arrangement: int) -> None:
    """Order the loaded keys' categories or missing values, if there are any."""
    entries = grower.entries
    column, entries.arrangement = grower.table.columns[entries.feature], arrangement
    if column.is_categorical:
        invoke(grower.arrange_categories, grower, entries.keys, 1, grower.draws[entries.draw], arrangement)
        entries.low, entries.high = 0, grower.n_present - 1
    elif entries.high == column.missing_key:
        invoke(grower.arrange_missing, grower)


@helper
def refine_best_cut(grower: Grower) -> None:
    """Zoom in on the bins on either side of a coarse cut. The best feature's keys must be loaded."""
    entries, best, width = grower.entries, grower.best, grower.best.bin_width
    budget = bin_budget(grower.node.size, False)
    while width:
        low, high = max(best.last_left_key - width, entries.low), min(best.last_left_key + width + 1, entries.high)
        if _count_between(entries, low, high) <= _FINE_ENOUGH:
            break
        invoke(grower.try_cuts, grower, low, high, budget)
        width = bin_width_at(best.last_left_key - low, high - low, budget)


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
    best, budget = grower.best, bin_budget(grower.node.size, grower.rules.is_exact or grower.rules.is_random)
    best.gain, best.draw = -math.inf, 0
    while True:
        search_features(grower, budget)
        if best.gain > -math.inf or budget == UNLIMITED or not grower.node.has_varied:
            return best.gain > -math.inf
        budget = UNLIMITED  # The leaf rules may forbid every coarse cut and still allow a finer one.
