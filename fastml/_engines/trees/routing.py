"""What the ways of taking rows to their leaves share: the job, the decisions, and the output."""

from fastml._core.jit import helper
from fastml._core.memory import Bytes, Float32s, Float64s, Int32s, Int64s, Records, Struct
from fastml._core.simd import LANES, Vector, add_pair, lane_of, mask_bits, where
from fastml._core.threads import part_bounds
from fastml._engines.trees.category_sets import contains
from fastml._engines.trees.store import BOX_BITS, HAS_LARGE_SET, IS_CATEGORICAL, MISSING_GOES_LEFT, StoredNode, unbox

Cells = Float32s | Float64s


class TreeView(Struct):
    nodes: Records[StoredNode]
    values: Float64s
    categories: Int32s
    first_column: int  # Of the sums that its values add to.


class Walk(Struct):
    """Some rows and some trees. Results go to `sums` or to `leaves`, whichever is set."""

    trees: Records[TreeView]
    first_tree: int
    stop_tree: int
    first_row: int
    stop_row: int
    n_parts: int  # Threads share out the rows.
    in_bag: Bytes  # If set, per row and tree: whether to leave the pair out.
    sums: Float64s
    n_sums: int  # Per row.
    width: int  # Values per leaf.
    leaves: Int64s

    float32s: Float32s  # Dense input, in one of these two.
    float64s: Float64s
    row_stride: int
    column_stride: int
    rows_per_pass: int  # How many rows go through a tree before the next tree's turn.
    is_sorted: bool  # Whether rows that are alike lie together, so that a pass reaches only some of a tree.
    tests: int  # Which kinds of decision can arise.
    lanes: Int64s  # Work space per part, as are the next two, which are unset for few rows.
    lists: Int32s
    bits: Bytes

    row_starts: Int64s  # Sparse input, as CSR.
    stored_features: Int32s
    stored_values: Float64s
    dense_rows: Float64s  # Per part, a row of zeros.


@helper
def rows_of_part(walk: Walk, part: int) -> tuple[int, int]:
    start, stop = part_bounds(walk.stop_row - walk.first_row, part, walk.n_parts)
    return walk.first_row + start, walk.first_row + stop


@helper
def is_wanted(walk: Walk, row: int, tree: int) -> bool:
    return not (len(walk.in_bag) and walk.in_bag[row * len(walk.trees) + tree])


@helper
def goes_left(tree: TreeView, node: StoredNode, value: float) -> bool:
    """Decide any split. Never true at a leaf."""
    missing_goes_left = node.test & MISSING_GOES_LEFT != 0
    if node.test & HAS_LARGE_SET:
        category = int(where(value == value, value, -1.0))
        return missing_goes_left != contains(tree.categories, unbox(node.threshold), category)
    is_categorical = node.test & IS_CATEGORICAL != 0
    category = int(where(is_categorical & (value < BOX_BITS), value, BOX_BITS))
    is_member = unbox(node.threshold) >> category & 1 != 0
    return where(is_categorical, missing_goes_left != is_member, number_goes_left(node, value))


@helper
def number_goes_left(node: StoredNode, value: float) -> bool:
    return (value <= node.threshold) | (value != value) & (node.test & MISSING_GOES_LEFT != 0)


@helper
def lanes_going_left(tree: TreeView, node: StoredNode, values: Vector) -> int:
    """Return a bit for each value."""
    if node.test & IS_CATEGORICAL:
        found = 0
        for lane in range(LANES):
            found |= goes_left(tree, node, lane_of(values, lane)) << lane
        return found
    missing_bits = where(node.test & MISSING_GOES_LEFT != 0, -1, 0)
    return mask_bits(values <= node.threshold) | ~mask_bits(values == values) & missing_bits


@helper
def record(walk: Walk, row: int, tree: int, leaf: int) -> None:
    if len(walk.leaves):
        walk.leaves[row * len(walk.trees) + tree] = leaf
        return
    values = walk.trees[tree].values[unbox(walk.trees[tree].nodes[leaf].threshold) * walk.width :]
    add_values(walk.sums[row * walk.n_sums + walk.trees[tree].first_column :], values, walk.width, 1.0)


@helper
def add_values(sums: Float64s, values: Float64s, width: int, share: float) -> None:
    column = width & 1
    if column:
        sums[0] += share * values[0]
    while column < width:
        add_pair(sums, column, share * values[column], share * values[column + 1])
        column += 2
