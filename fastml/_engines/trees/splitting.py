"""Splitting one node: stopping rules, the search, and dividing its rows."""

from fastml._core.bits import count_bits, lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import invoke
from fastml._core.ordering import partition
from fastml._core.simd import LANE_BITS, LANES, ints, load, mask_bits, minimum, smallest, where
from fastml._engines.trees.arranging import MISSING_LEFT
from fastml._engines.trees.search import arrange_keys, find_best_split, refine_best_cut, select_draw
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
    if node.impurity <= node.tolerance or node.weight < 2 * node.min_weight:
        return

    is_sparse = len(grower.row_positions) > 0
    if is_sparse:
        invoke(grower.index_rows, grower, True)
    is_found, has_missing = find_best_split(grower), False
    if is_found:
        has_missing = _load_best_feature(grower)
        refine_best_cut(grower)
    if is_sparse:
        invoke(grower.index_rows, grower, False)
    if not is_found or best.gain + node.tolerance < rules.min_gain_fraction * branch.tree_weight:
        return

    n_left, first_right_key = _mark_left_rows(grower)
    branch.middle, rows = branch.start + n_left, grower.sample.rows[branch.start :]
    split, column = grower.splits[branch.middle], grower.table.columns[entries.feature]
    split.left, split.right, split.feature = LEAF, LEAF, entries.feature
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
def _load_best_feature(grower: Grower) -> bool:
    """Get one key per row, arranged as for the best cut. Return whether any is missing."""
    entries, best = grower.entries, grower.best
    select_draw(grower, best.draw)
    if best.is_loaded:
        return False
    needed_all_rows, entries.needs_all_rows = entries.needs_all_rows, True
    invoke(grower.load_keys, grower)
    entries.needs_all_rows = needed_all_rows
    has_missing = entries.high == grower.table.columns[entries.feature].missing_key
    arrange_keys(grower, best.arrangement)
    return has_missing


@helper
def _mark_left_rows(grower: Grower) -> tuple[int, int]:
    """Fill `goes_left`; return how many rows do, and the smallest key that doesn't."""
    entries, last_left_key, n_left, first_right = grower.entries, grower.best.last_left_key, 0, ints(PAST_ALL_KEYS)
    for i in range(0, entries.size, LANES):
        keys = load(entries.keys, i)
        bits = grower.goes_left[i >> LANE_BITS] = mask_bits(keys <= last_left_key)
        n_left += count_bits(bits)
        first_right = minimum(first_right, where(keys > last_left_key, keys, PAST_ALL_KEYS))
    return n_left, smallest(first_right)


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
    partition(sample.rows[start:], grower.goes_left, size, grower.entries.spare)
    for plane in range(1 + sample.n_outputs):
        values = sample.targets[(plane - 1) * sample.pitch :] if plane else sample.weights
        partition(values[start:], grower.goes_left, size, grower.spill)
