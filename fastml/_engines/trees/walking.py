"""The kernels that take rows down to their leaves.

One walk would wait on a cache miss at every level. So a block of walks advances together, a level
at a time and without branches, and the CPU overlaps their misses.
"""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float32s, Float64s, Int32s, Int64s, Records, Struct
from fastml._core.simd import add_pair, where
from fastml._engines.trees.category_sets import contains
from fastml._engines.trees.store import FEATURE_MASK, IS_CATEGORICAL, MISSING_GOES_LEFT, StoredNode, unbox

BLOCK = 128
SCRATCH_PER_PART = 4 * BLOCK
FEW_ROWS = 16  # With fewer, a block is one row in many trees, and not many rows in one tree.
_LEVELS_BETWEEN_SWEEPS = 4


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
    is_plain: bool  # No value is missing and no split is categorical.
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
    is_missing, missing_goes_left = value != value, node.test & MISSING_GOES_LEFT != 0
    if node.test & IS_CATEGORICAL:
        return missing_goes_left != contains(tree.categories, unbox(node.threshold), int(where(is_missing, -1.0, value)))
    return (value <= node.threshold) | (is_missing & missing_goes_left)


@helper
def _walk_part(walk: Walk, part: int, X: Float32s | Float64s) -> None:
    scratch, n_rows = walk.scratch[part * SCRATCH_PER_PART :], walk.stop_row - walk.first_row
    start, stop = walk.first_row + n_rows * part // walk.n_parts, walk.first_row + n_rows * (part + 1) // walk.n_parts
    if stop - start < FEW_ROWS:
        for row in range(start, stop):
            for tree in range(walk.first_tree, walk.stop_tree, BLOCK):
                _walk_block(walk, X, row, tree, min(BLOCK, walk.stop_tree - tree), scratch, True)
        return
    for first in range(start, stop, walk.rows_per_pass):
        last = min(first + walk.rows_per_pass, stop)
        for tree in range(walk.first_tree, walk.stop_tree):
            for row in range(first, last, BLOCK):
                _walk_block(walk, X, row, tree, min(BLOCK, last - row), scratch, False)


@helper
def _walk_block(
    walk: Walk, X: Float32s | Float64s, row: int, tree: int, size: int, scratch: Int64s, across_trees: bool
) -> None:
    """Walk `size` rows from `row` on through one tree, or one row through `size` trees."""
    lanes, offsets, at, reached = scratch, scratch[BLOCK:], scratch[2 * BLOCK :], scratch[3 * BLOCK :]
    trees, X, n_walking = walk.trees[tree:], X[row * walk.row_stride :], 0
    tree_step, row_step = int(across_trees), int(not across_trees)
    for lane in range(size):
        lanes[n_walking], offsets[n_walking], at[n_walking] = lane, lane * row_step * walk.row_stride, 0
        reached[lane] = -1
        pair = (row + lane * row_step) * len(walk.trees) + tree + lane * tree_step
        n_walking += not (len(walk.in_bag) and walk.in_bag[pair])
    while n_walking:
        for _ in range(_LEVELS_BETWEEN_SWEEPS):
            if walk.is_plain:
                for i in range(n_walking):
                    at[i] = _step(walk, trees[lanes[i] * tree_step], at[i], X, offsets[i], True)
            else:
                for i in range(n_walking):
                    at[i] = _step(walk, trees[lanes[i] * tree_step], at[i], X, offsets[i], False)
        n_left = 0
        for i in range(n_walking):
            lane, index = lanes[i], at[i]
            reached[lane], lanes[n_left], offsets[n_left], at[n_left] = index, lane, offsets[i], index
            n_left += trees[lane * tree_step].nodes[index].skip != 0
        n_walking = n_left
    for lane in range(size):
        _record(walk, row + lane * row_step, tree + lane * tree_step, reached[lane])


@helper
def _step(walk: Walk, tree: TreeView, index: int, X: Float32s | Float64s, offset: int, is_plain: bool) -> int:
    node = tree.nodes[index]
    value = X[offset + (node.test & FEATURE_MASK) * walk.column_stride]
    is_left = value <= node.threshold if is_plain else goes_left(tree, node, value)
    return index + where(is_left, 1, node.skip)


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
