"""Splitting one node: stopping rules, the search, and dividing its rows."""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, invoke
from fastml._core.simd import (
    LANES,
    copy,
    ints,
    load,
    lowest_bit,
    mask_bits,
    minimum,
    smallest,
    sum_of,
    where,
)
from fastml._engines.trees.arranging import MISSING_LEFT
from fastml._engines.trees.search import arrange_keys, find_best_split, refine_best_cut
from fastml._engines.trees.state import LEAF, PAST_ALL_KEYS, Branch, Entries, Grower
from fastml._engines.trees.summaries import SMALLEST

_ABSENT = -1


@kernel
def split_node(grower: Grower, branch: Branch) -> None:
    """Divide the branch's rows and file the `Split` under `branch.middle`, or set that to LEAF."""
    rules, node, entries, best = grower.rules, grower.node, grower.entries, grower.best
    branch.middle = LEAF
    if branch.stop - branch.start < rules.min_samples_split or branch.depth >= rules.max_depth:
        return
    summarize(grower, branch.start, branch.stop)
    node.seed, node.lower, node.upper = branch.seed, branch.lower, branch.upper
    node.min_weight = max(rules.min_weight_fraction * branch.tree_weight, SMALLEST)
    if node.impurity == 0 or node.weight < 2 * node.min_weight:
        return

    _index_rows(grower, True)
    is_found, has_missing = find_best_split(grower), False
    column = grower.table.columns[best.feature]
    if is_found:
        needed_all_rows, entries.needs_all_rows, entries.feature = entries.needs_all_rows, True, best.feature
        entries.luck = best.luck
        invoke(grower.load_keys, grower)
        entries.needs_all_rows, has_missing = needed_all_rows, entries.high == column.missing_key
        arrange_keys(grower, best.arrangement)
        refine_best_cut(grower)
    _index_rows(grower, False)
    if not is_found or best.gain + node.tolerance < rules.min_gain_fraction * branch.tree_weight:
        return

    n_left, first_right_key = _measure_cut(entries, best.last_left_key)
    branch.middle, rows = branch.start + n_left, grower.sample.rows[branch.start :]
    split = grower.splits[branch.middle]
    split.left, split.right, split.feature = LEAF, LEAF, best.feature
    split.low_row = rows[_position_of(entries, best.last_left_key)]
    split.high_row = rows[_position_of(entries, first_right_key)]
    if not has_missing:
        split.missing_goes_left = 2 * n_left > node.size
    elif column.is_categorical:
        split.missing_goes_left = grower.category_places[column.missing_key] <= best.last_left_key
    else:
        split.missing_goes_left = best.arrangement == MISSING_LEFT
    _partition(grower, n_left)

    if column.direction:
        summarize(grower, branch.start, branch.middle)
        left_value = node.value
        summarize(grower, branch.middle, branch.stop)
        branch.boundary = boundary_between(left_value, node.value, branch.lower, branch.upper)


@helper
def summarize(grower: Grower, start: int, stop: int) -> None:
    """Make these rows the current node."""
    grower.node.start, grower.node.size = start, stop - start
    invoke(grower.summarize, grower)


@helper
def boundary_between(left_value: float, right_value: float, lower: float, upper: float) -> float:
    """Return the value that neither side of a monotonic split may cross."""
    return min(max(left_value / 2 + right_value / 2, lower), upper)


@helper
def _index_rows(grower: Grower, is_present: bool) -> None:
    """Set or clear each row's position in the node, which only sparse tables look up."""
    if len(grower.row_positions):
        rows = grower.sample.rows[grower.node.start :]
        for position in range(grower.node.size):
            grower.row_positions[rows[position]] = where(is_present, position, _ABSENT)


@helper
def _measure_cut(entries: Entries, last_left_key: int) -> tuple[int, int]:
    """Return how many keys go left, and the smallest that goes right."""
    n_left, first_right = ints(0), ints(PAST_ALL_KEYS)
    for i in range(0, entries.size, LANES):
        keys = load(entries.keys, i)
        n_left -= where(keys <= last_left_key, ints(-1), 0)
        first_right = minimum(first_right, where(keys > last_left_key, keys, PAST_ALL_KEYS))
    return sum_of(n_left), smallest(first_right)


@helper
def _position_of(entries: Entries, key: int) -> int:
    i = found = 0
    while not found:
        found = mask_bits(load(entries.keys, i) == key)
        i += LANES
    return i - LANES + lowest_bit(found)


@helper
def _partition(grower: Grower, n_left: int) -> None:
    """Move the left rows to the front. Both sides keep their order, so table reads go forward."""
    node, sample, entries, places = grower.node, grower.sample, grower.entries, grower.entries.bins
    rows, weights, targets = sample.rows[node.start :], sample.weights[node.start :], sample.targets[node.start :]
    spare_weights, spare_targets = grower.spill, grower.spill[node.size :]
    left, right = 0, n_left
    for i in range(node.size):
        goes_left = entries.keys[i] <= grower.best.last_left_key
        place = where(goes_left, left, right)
        places[i], entries.spare[place], spare_weights[place], spare_targets[place] = place, rows[i], weights[i], targets[i]
        left += goes_left
        right += not goes_left
    copy(entries.spare, rows, node.size)
    copy(spare_weights, weights, node.size)
    copy(spare_targets, targets, node.size)
    for output in range(1, sample.n_outputs):
        for i in range(node.size):
            spare_targets[places[i]] = targets[output * sample.pitch + i]
        copy(spare_targets, targets[output * sample.pitch :], node.size)
