"""The kernels that take rows down to their leaves.

One walk would wait on a cache miss at every level. So a block of walks advances together, a level
at a time and without branches, and the CPU overlaps their misses.
"""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float32s, Float64s, Int32s, Int64s, Records, Struct
from fastml._core.simd import add_pair, where
from fastml._engines.trees.category_sets import contains
from fastml._engines.trees.store import BOX_BITS, FEATURE_MASK, HAS_LARGE_SET, IS_CATEGORICAL, MISSING_GOES_LEFT, StoredNode, unbox

BLOCK = 128
SCRATCH_PER_PART = 3 * BLOCK
FEW_ROWS = 16  # With fewer, a block is one row in many trees, and not many rows in one tree.
_LEVELS_PER_SWEEP = 3

# What a step must be able to handle; each is about a third slower than the one before.
PLAIN_TESTS = 0  # Numbers, none missing, in rows of adjacent cells that this mask can index:
PLAIN_FEATURE_MASK = 0xFFFF
NUMERIC_TESTS = 1  # Numbers.
ANY_TESTS = 2


class TreeView(Struct):
    nodes: Records[StoredNode]
    values: Float64s
    categories: Int32s


class Walk(Struct):
    """Some rows and some trees. Results go to `sums` or to `leaves`, whichever is set."""

    trees: Records[TreeView]
    first_tree: int
    stop_tree: int
    float32s: Float32s
    float64s: Float64s
    row_stride: int
    column_stride: int
    first_row: int
    stop_row: int
    rows_per_pass: int  # How many rows go through a tree before the next tree's turn.
    tests: int
    in_bag: Bytes  # If set, per row and tree: whether to leave the pair out.
    sums: Float64s
    width: int
    leaves: Int64s
    n_parts: int
    scratch: Int64s


@kernel
def walk_float32(walk: Walk, part: int) -> None:
    _walk_part(walk, part, walk.float32s)


@kernel
def walk_float64(walk: Walk, part: int) -> None:
    _walk_part(walk, part, walk.float64s)


@helper
def goes_left(tree: TreeView, node: StoredNode, value: float) -> bool:
    """Decide any split. Never true at a leaf."""
    missing_goes_left = node.test & MISSING_GOES_LEFT != 0
    if node.test & HAS_LARGE_SET:
        category = int(where(value == value, value, -1.0))
        return missing_goes_left != contains(tree.categories, unbox(node.threshold), category)
    is_member = unbox(node.threshold) >> int(where(value < BOX_BITS, value, BOX_BITS)) & 1 != 0
    return where(node.test & IS_CATEGORICAL != 0, missing_goes_left != is_member, _is_below(node, value))


@helper
def _is_below(node: StoredNode, value: float) -> bool:
    return (value <= node.threshold) | (value != value) & (node.test & MISSING_GOES_LEFT != 0)


@helper
def _walk_part(walk: Walk, part: int, X: Float32s | Float64s) -> None:
    scratch, n_rows = walk.scratch[part * SCRATCH_PER_PART :], walk.stop_row - walk.first_row
    start, stop = walk.first_row + n_rows * part // walk.n_parts, walk.first_row + n_rows * (part + 1) // walk.n_parts
    if stop - start < FEW_ROWS:
        for row in range(start, stop):
            for tree in range(walk.first_tree, walk.stop_tree, BLOCK):
                _walk_block(walk, X, row, tree, min(BLOCK, walk.stop_tree - tree), _LEVELS_PER_SWEEP, scratch, True)
        return
    n_levels = _LEVELS_PER_SWEEP
    for first in range(start, stop, walk.rows_per_pass):
        last = min(first + walk.rows_per_pass, stop)
        for tree in range(walk.first_tree, walk.stop_tree):
            for row in range(first, last, BLOCK):
                n_levels = _walk_block(walk, X, row, tree, min(BLOCK, last - row), n_levels, scratch, False)


@helper
def _walk_block(
    walk: Walk, X: Float32s | Float64s, row: int, tree: int, size: int, n_levels: int, scratch: Int64s, across_trees: bool
) -> int:
    """Walk `size` rows from `row` on through one tree, or one row through `size` trees.

    Arrivals are first swept out after `n_levels`. Return a better such number for the next block.
    """
    lanes, at, reached = scratch, scratch[BLOCK:], scratch[2 * BLOCK :]
    trees, X, n_walking = walk.trees[tree:], X[row * walk.row_stride :], 0
    tree_step, row_step = int(across_trees), int(not across_trees)
    for lane in range(size):
        lanes[n_walking], at[n_walking] = lane, 0
        if len(walk.in_bag):
            reached[lane] = -1
            n_walking -= walk.in_bag[(row + lane * row_step) * len(walk.trees) + tree + lane * tree_step]
        n_walking += 1
    n_started, advice = n_walking, 0
    while n_walking:
        for _ in range(_LEVELS_PER_SWEEP if advice else n_levels):
            if across_trees or walk.tests == ANY_TESTS:
                _step(walk, trees, X, scratch, n_walking, across_trees, ANY_TESTS)
            elif walk.tests == NUMERIC_TESTS:
                _step(walk, trees, X, scratch, n_walking, False, NUMERIC_TESTS)
            else:
                _step(walk, trees, X, scratch, n_walking, False, PLAIN_TESTS)
        n_left = 0
        for i in range(n_walking):
            lane, index = lanes[i], at[i]
            reached[lane], lanes[n_left], at[n_left] = index, lane, index
            n_left += trees[lane * tree_step].nodes[index].skip != 0
        n_walking = n_left
        advice = advice or max(1, n_levels + where(4 * n_left > 3 * n_started, 1, -1))
    for lane in range(size):
        _record(walk, row + lane * row_step, tree + lane * tree_step, reached[lane])
    return advice or n_levels


@helper
def _step(
    walk: Walk, trees: Records[TreeView], X: Float32s | Float64s, scratch: Int64s, n_walking: int, across_trees: bool, tests: int
) -> None:
    """Take every walk down one level."""
    lanes, at = scratch, scratch[BLOCK:]
    for i in range(n_walking):
        tree, offset = (trees[lanes[i]], 0) if across_trees else (trees[0], lanes[i] * walk.row_stride)
        node = tree.nodes[at[i]]
        if tests == PLAIN_TESTS:
            is_left = X[offset + (node.test & PLAIN_FEATURE_MASK)] <= node.threshold
        else:
            value = X[offset + (node.test & FEATURE_MASK) * walk.column_stride] * 1.0
            is_left = _is_below(node, value) if tests == NUMERIC_TESTS else goes_left(tree, node, value)
        at[i] += where(is_left, 1, node.skip)


@helper
def _record(walk: Walk, row: int, tree: int, leaf: int) -> None:
    if len(walk.leaves):
        walk.leaves[row * len(walk.trees) + tree] = leaf
    elif leaf >= 0:
        values = walk.trees[tree].values[unbox(walk.trees[tree].nodes[leaf].threshold) * walk.width :]
        sums, column = walk.sums[row * walk.width :], walk.width & 1
        if column:
            sums[0] += values[0]
        while column < walk.width:
            add_pair(sums, column, values[column], values[column + 1])
            column += 2
