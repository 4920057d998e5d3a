"""Three ways of taking rows to their leaves. Each adds a row's trees in order, so all agree exactly.

- Many rows for the tree's size: visit each node once, and divide its list of rows with vectors.
- Fewer: one walk would wait on a cache miss at every level, so a block of walks advances together,
  a level at a time and without branches, and the CPU overlaps their misses.
- Sparse rows: walk one at a time. They mostly hold zeros, so the CPU predicts the branches.
"""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Int32s, Int64s, Records
from fastml._core.ordering import partition
from fastml._core.simd import LANE_BITS, LANES, gather, ints, store, where
from fastml._engines.trees.routing import (
    Cells,
    TreeView,
    Walk,
    goes_left,
    is_wanted,
    lanes_going_left,
    number_goes_left,
    record,
    rows_of_part,
)
from fastml._engines.trees.store import FEATURE_MASK, StoredNode

BLOCK = 128
LANES_PER_PART = 3 * BLOCK
LIST_PADDING = 2 * LANES
LISTS_PER_PART = 4
_FEW_ROWS = 16  # With fewer, a block is one row in many trees, and not many rows in one tree.
_NODES_PER_LISTED_ROW = 3  # With more, lists get too short to pay for visiting their nodes.
_NODES_PER_SORTED_ROW = 16  # Sorted rows reach fewer of them.
_LEVELS_PER_SWEEP = 3

# What a block's steps must handle; each is slower than the one before.
PLAIN_TESTS = 0  # Numbers, none missing, in rows of adjacent cells that this mask can index:
PLAIN_FEATURE_MASK = 0xFFFF
NUMERIC_TESTS = 1
ANY_TESTS = 2


@kernel
def walk_float32(walk: Walk, part: int) -> None:
    _walk_dense(walk, part, walk.float32s)


@kernel
def walk_float64(walk: Walk, part: int) -> None:
    _walk_dense(walk, part, walk.float64s)


@kernel
def walk_sparse(walk: Walk, part: int) -> None:
    start, stop = rows_of_part(walk, part)
    cells = walk.dense_rows[part * walk.row_stride :]
    for row in range(start, stop):
        for entry in range(walk.row_starts[row], walk.row_starts[row + 1]):
            cells[walk.stored_features[entry]] = walk.stored_values[entry]
        for tree in range(walk.first_tree, walk.stop_tree):
            if is_wanted(walk, row, tree):
                nodes, index = walk.trees[tree].nodes, 0
                while nodes[index].skip:
                    while cells[nodes[index].test & FEATURE_MASK] <= nodes[index].threshold:
                        index += 1
                    node = nodes[index]
                    index += where(number_goes_left(node, cells[node.test & FEATURE_MASK]), 1, node.skip)
                record(walk, row, tree, index)
        for entry in range(walk.row_starts[row], walk.row_starts[row + 1]):
            cells[walk.stored_features[entry]] = 0.0


@helper
def _walk_dense(walk: Walk, part: int, X: Cells) -> None:
    (start, stop), lanes, n_levels = rows_of_part(walk, part), walk.lanes[part * LANES_PER_PART :], _LEVELS_PER_SWEEP
    if stop - start < _FEW_ROWS:
        for row in range(start, stop):
            for tree in range(walk.first_tree, walk.stop_tree, BLOCK):
                _walk_block(walk, X, (row, tree), min(BLOCK, walk.stop_tree - tree), n_levels, lanes, True)
        return
    for first in range(start, stop, walk.rows_per_pass):
        last = min(first + walk.rows_per_pass, stop)
        most_nodes = (last - first) * (_NODES_PER_SORTED_ROW if walk.is_sorted else _NODES_PER_LISTED_ROW)
        for tree in range(walk.first_tree, walk.stop_tree):
            if len(walk.lists) and len(walk.trees[tree].nodes) <= most_nodes:
                _divide_rows(walk, X, first, last, tree, part)
            else:
                for row in range(first, last, BLOCK):
                    n_levels = _walk_block(walk, X, (row, tree), min(BLOCK, last - row), n_levels, lanes, False)


@helper
def _walk_block(
    walk: Walk, X: Cells, first: tuple[int, int], size: int, n_levels: int, lanes: Int64s, across_trees: bool
) -> int:
    """From the first row and tree on, walk `size` rows through one tree, or one row through `size` trees.

    Arrivals are first swept out after `n_levels`. Return a better such number for the next block.
    """
    row, tree = first
    at, reached, trees, X = lanes[BLOCK:], lanes[2 * BLOCK :], walk.trees[tree:], X[row * walk.row_stride :]
    tree_step, row_step, n_walking = int(across_trees), int(not across_trees), 0
    for lane in range(size):
        lanes[n_walking], at[n_walking], reached[lane] = lane, 0, -1
        n_walking += is_wanted(walk, row + lane * row_step, tree + lane * tree_step)
    n_started, advice = n_walking, 0
    while n_walking:
        for _ in range(_LEVELS_PER_SWEEP if advice else n_levels):
            if walk.tests == ANY_TESTS:
                _step(walk, trees, X, lanes, n_walking, across_trees, ANY_TESTS)
            elif walk.tests == NUMERIC_TESTS:
                _step(walk, trees, X, lanes, n_walking, across_trees, NUMERIC_TESTS)
            else:
                _step(walk, trees, X, lanes, n_walking, across_trees, PLAIN_TESTS)
        n_left = 0
        for i in range(n_walking):
            lane, index = lanes[i], at[i]
            reached[lane], lanes[n_left], at[n_left] = index, lane, index
            n_left += trees[lane * tree_step].nodes[index].skip != 0
        n_walking = n_left
        advice = advice or max(1, n_levels + where(4 * n_left > 3 * n_started, 1, -1))
    for lane in range(size):
        if reached[lane] >= 0:
            record(walk, row + lane * row_step, tree + lane * tree_step, reached[lane])
    return advice or n_levels


@helper
def _step(
    walk: Walk, trees: Records[TreeView], X: Cells, lanes: Int64s, n_walking: int, across_trees: bool, tests: int
) -> None:
    """Take every walk down one level."""
    at = lanes[BLOCK:]
    for i in range(n_walking):
        tree, offset = (trees[lanes[i]], 0) if across_trees else (trees[0], lanes[i] * walk.row_stride)
        node = tree.nodes[at[i]]
        if tests == PLAIN_TESTS:
            is_left = X[offset + (node.test & PLAIN_FEATURE_MASK)] <= node.threshold
        else:
            value = X[offset + (node.test & FEATURE_MASK) * walk.column_stride] * 1.0
            is_left = number_goes_left(node, value) if tests == NUMERIC_TESTS else goes_left(tree, node, value)
        at[i] += where(is_left, 1, node.skip)


@helper
def _divide_rows(walk: Walk, X: Cells, first: int, last: int, tree: int, part: int) -> None:
    """Visit the nodes in order, each with the stretch of `rows` that reaches it."""
    pitch, view = walk.rows_per_pass + LIST_PADDING, walk.trees[tree]
    rows, bits = walk.lists[part * LISTS_PER_PART * pitch :], walk.bits[part * pitch :]
    spill, waiting, stop = rows[pitch:], rows[2 * pitch :], 0
    for row in range(first, last):
        rows[stop] = row - first
        stop += is_wanted(walk, row, tree)
    store(rows, stop, ints(0))  # Gathers run past the end.
    X, index, start, n_waiting = X[first * walk.row_stride :], 0, 0, 0
    while start < stop:
        node, listed = view.nodes[index], rows[start:]
        if node.skip:
            column = X[(node.test & FEATURE_MASK) * walk.column_stride :]
            _test_rows(view, node, column, walk.row_stride, listed, stop - start, bits)
            middle = start + partition(listed, bits, stop - start, spill)
            waiting[n_waiting], waiting[n_waiting + 1] = index + node.skip, stop
            n_waiting += 2 * ((start < middle) & (middle < stop))
            index, stop = index + where(start < middle, 1, node.skip), where(start < middle, middle, stop)
        else:
            for i in range(stop - start):
                record(walk, first + listed[i], tree, index)
            start = stop
            if n_waiting:
                n_waiting -= 2
                index, stop = waiting[n_waiting], waiting[n_waiting + 1]


@helper
def _test_rows(
    tree: TreeView, node: StoredNode, column: Cells, stride: int, rows: Int32s, size: int, bits: Bytes
) -> None:
    """Set the bits of the rows that go left."""
    for i in range(0, size, LANES):
        bits[i >> LANE_BITS] = lanes_going_left(tree, node, gather(column, rows[i:], stride))
