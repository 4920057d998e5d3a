"""Splitting one node: stopping rules, the search, and dividing its rows."""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, invoke
from fastml._core.simd import (
    LANES,
    copy,
    count_bits,
    store_packed,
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

    is_sparse = len(grower.row_positions) > 0
    if is_sparse:
        invoke(grower.index_rows, grower, True)
    is_found, has_missing = find_best_split(grower), False
    column = grower.table.columns[best.feature]
    if is_found:
        entries.feature, entries.luck = best.feature, best.luck
        if not best.is_loaded:
            needed_all_rows, entries.needs_all_rows = entries.needs_all_rows, True
            invoke(grower.load_keys, grower)
            entries.needs_all_rows = needed_all_rows
        has_missing = entries.high == column.missing_key
        arrange_keys(grower, best.arrangement)
        refine_best_cut(grower)
    if is_sparse:
        invoke(grower.index_rows, grower, False)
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
    _partition(grower)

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
def _partition(grower: Grower) -> None:
    """Move the left rows to the front. Both sides keep their order, so table reads go forward."""
    sample, start, size = grower.sample, grower.node.start, grower.node.size
    keys, last_left_key = grower.entries.keys, grower.best.last_left_key
    _divide(sample.rows[start:], keys, last_left_key, size, grower.entries.spare)
    for plane in range(1 + sample.n_outputs):
        values = sample.targets[(plane - 1) * sample.pitch :] if plane else sample.weights
        _divide(values[start:], keys, last_left_key, size, grower.spill)


@helper
def _divide(values: Int32s | Float64s, keys: Int32s, last_left_key: int, size: int, spill: Int32s | Float64s) -> None:
    """Partition one array. Nothing past `size` is written, as another thread may be at work there."""
    # Left rows are packed in place, but for the last vector's: those go in front of the spilled ones.
    n_left, n_whole = 0, size - 1 & -LANES
    last, last_goes_left = load(values, n_whole), mask_bits(load(keys, n_whole) <= last_left_key)
    store_packed(spill, 0, last, last_goes_left)
    spilled = spill[count_bits(last_goes_left) :]
    for i in range(0, n_whole, LANES):
        vector, goes_left = load(values, i), mask_bits(load(keys, i) <= last_left_key)
        store_packed(values, n_left, vector, goes_left)
        store_packed(spilled, i - n_left, vector, ~goes_left)
        n_left += count_bits(goes_left)
    store_packed(spilled, n_whole - n_left, last, ~last_goes_left)
    copy(spill, values[n_left:], size - n_left)
