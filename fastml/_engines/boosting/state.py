"""The records that the boosting kernels share.

A histogram *cell* is two int64 words: a sum of gradients, and a sum of hessians with a count of rows
packed below it. Integer sums are exact in any order, so neither threads nor subtraction change them.
Bin 0 of every feature holds its missing values.
"""

from fastml._core.memory import Bytes, Float32s, Float64s, Int32, Int32s, Int64s, Records, Routine, Struct
from fastml._core.ordering import Heap, Sorter
from fastml._core.simd import LANES
from fastml._core.team import Team
from fastml._engines.trees.store import StoredNode

NONE = -1
BIN_WORDS = 2 * LANES  # One bin of a tile.
SLAB_LANES = 32
SLAB_TILES = SLAB_LANES // LANES
FEW_ROWS = 4096  # Threads share out the features of a node this small, and the rows of a larger one.
GATHERED_ROWS = 32768  # Lists are joined until they have this many rows.


class Lane(Struct):
    """A feature that can be split on."""

    feature: int  # Its column of X, or NONE for padding and for a bundle.
    n_bins: int
    first_bin: int  # In `Bins.edges`.
    first_word: int  # In a histogram.
    default_bin: int  # Of the rows that a band leaves out.
    keys_start: int  # In `Bins.keys`, or NONE if rows are divided by their values.
    values_start: int
    values_stop: int
    is_sparse: bool
    is_categorical: bool


class Tile(Struct):
    """`LANES` lanes whose cells lie side by side, bin after bin, to be scanned together."""

    first_word: int
    n_words: int
    is_wide: bool  # It holds only its first lane, whose categories are too many for a byte.
    has_categories: bool
    first_member: int  # The tiles that hold the members of its bundles,
    stop_member: int
    first_link: int  # and how their cells come from its own.
    stop_link: int


class Link(Struct):
    """A pattern's cell, and a member's that it adds to. Each is counted from the first of its tiles."""

    source: Int32
    target: Int32


class Band(Struct):
    """Tiles of mostly constant features. Each row lists just its cells outside the default bins."""

    first_tile: int
    stop_tile: int
    row_starts: Int64s
    words: Int32s  # Counted from the first tile's first.


class Bins(Struct):
    """The table. Training rows come first, then validation rows, which histograms don't need."""

    n_rows: int
    n_features: int
    lanes: Records[Lane]
    lane_of: Int32s  # Per feature, or NONE.
    directions: Float64s  # Per lane, the monotonic constraint.
    tiles: Records[Tile]
    bands: Records[Band]
    links: Records[Link]
    n_words: int
    cells_per_row: float
    edges: Float64s  # Per bin: its upper threshold, or its category.
    is_mixed: Bytes  # Per bin: whether it holds several values.

    n_dense_lanes: int  # These come first, then the bundles' members, and then the bands' lanes.
    by_row: Bytes  # Their bins: all rows of `SLAB_LANES` lanes, then of the next.
    last_slab_stride: int

    keys: Bytes  # Bins again, a column at a time.
    float32s: Float32s  # Values, likewise, in one of these two.
    float64s: Float64s
    value_stride: int  # If they are X itself: the step between its rows,
    order: Int32s  # and which rows are in use, if not all.
    stored_rows: Int32s  # The sparse columns, as CSC.
    stored_values: Float64s


class Rules(Struct):
    """How trees grow, in the loss's own units."""

    max_leaves: int
    is_best_first: bool
    max_depth: int
    min_samples_split: int
    min_samples_leaf: int
    min_hessian: float
    min_hessian_fraction: float
    min_gain_fraction: float  # Gain per unit of the root's hessian, as is the next.
    ccp_alpha: float
    l2: float
    max_step: float
    learning_rate: float
    is_classic: bool  # Friedman's trees: split on weights in place of hessians, and on exact values.
    feature_fraction: float  # Of the allowed features, or else
    max_features: int  # this many, if positive.
    max_path_features: int  # If positive, the most distinct features on a path.
    group_starts: Int64s  # If set, a path's features must all be in one of these groups.
    group_features: Int32s


class Scales(Struct):
    """One tree's conversion to integers, and its rules in those units."""

    gradient: float
    hessian: float
    hessian_power: int  # Of two, unless coarse.
    is_coarse: bool
    is_narrow: bool
    count_bits: int
    min_hessian: float
    min_gain: float
    l2: float
    noise: float  # The gain that chance gives a split of one degree of freedom.


class Node(Struct):
    """A node and its best split. Gains, bounds and values are in integer units until the tree is finished."""

    parent: int
    left: int  # The right child follows it. NONE at a leaf.
    depth: int
    seed: int
    slot: int  # Of its histogram in the pool, or NONE.
    gradient: int
    packed: int
    count: int
    lower: float
    upper: float
    value: float

    gain: float
    lane: int
    cut: int  # The last bin that goes left.
    missing_goes_left: bool
    left_gradient: int
    left_packed: int
    threshold: float

    weight: float
    impurity: float  # Times the weight.
    position: int  # In pre-order.


class Stretch(Struct):
    start: Int32
    stop: Int32


class Shard(Struct):
    """A fixed block of rows. Floats are summed per shard and then in order, whatever the threads."""

    start: int
    stop: int
    n_drawn: int  # For each tree.
    gradient: int  # The drawn rows' cell.
    packed: int
    gradient_size: float  # Sums over all rows: of |g|,
    gradient_square: float
    hessian: float
    loss: float
    left_out_loss: float  # and over the rows not drawn.
    left_out_weight: float


class Scores(Struct):
    """Per row: the target, the model so far, and the derivatives for the next tree."""

    targets: Float64s
    weights: Float64s  # Empty if all are 1.
    raw: Float64s  # A stretch of `pitch` per column.
    pitch: int
    n_columns: int
    column: int  # The one that the derivatives are for.
    parameter: float  # Of the loss.
    needs_loss: bool
    normalisers: Float64s  # For many classes: log-sum-exp at the start of the round.
    pairs: Float64s  # Weighted gradient, and what splits take for the hessian,
    pair_shift: int  # unless this is 0: then that is 1, and left out.
    bound: float  # If positive, cells may be coarse: no |gradient| is above it, and no hessian above a quarter.
    hessians: Float64s  # The true ones, if they are not that.
    total: Shard  # Over the training shards.
    validation_loss: float


class Desk(Struct):
    """One task's work space."""

    cells: Int64s  # For one slab or band, and all zero between uses, as is
    member_cells: Int64s  # that for one tile's members,
    partial: Int64s  # this whole histogram,
    narrow: Int64s  # and a word for each cell of a slab.
    rows: Int32s
    bits: Bytes
    values: Float64s
    scattered: Float64s
    sorter: Sorter
    n_found: int  # See `refining`.
    found_rows: Int32s
    found_values: Float64s
    below: float
    above: float
    n_above: int
    n_missing: int


class Findings(Struct):
    """Each lane's best cut, for the two nodes of a survey in turn."""

    gains: Float64s
    cuts: Int64s  # Twice the bin, plus 1 if missing values go left.
    gradients: Int64s
    packed: Int64s
    sides: Bytes  # Per bin of a categorical lane: whether it goes left.


class Output(Struct):
    """The finished tree, as `store.Tree` holds it."""

    n_nodes: int
    nodes: Records[StoredNode]
    values: Float64s
    counts: Int32s
    weights: Float64s
    impurities: Float64s
    n_category_words: int
    categories: Int32s
    needs_float64: bool


class Booster(Struct):
    """All the state of a fit. Routines that don't apply are unset."""

    team: Team
    bins: Bins
    rules: Rules
    scales: Scales
    scores: Scores
    desks: Records[Desk]
    output: Output
    is_sharded: bool  # The rows are then elsewhere, and the routines for them are callbacks.

    update: Routine
    plant: Routine
    examine: Routine
    add_rows: Routine
    add_slab: Routine
    add_band: Routine
    search: Routine
    search_tile: Routine
    scan: Routine
    search_categories: Routine
    sort: Routine
    restrict: Routine
    divide: Routine
    load_values: Routine
    collect: Routine
    refine: Routine
    measure_leaves: Routine
    fit_quantile: Routine
    store_categories: Routine
    finish: Routine

    # Each *list* of rows is reordered by splitting, so that a node has a stretch of each. There is one for
    # each shard, training shards first; then with subsampling one for each training shard's undrawn rows.
    shards: Records[Shard]
    n_training_shards: int
    n_lists: int
    rows: Int32s
    stretches: Records[Stretch]  # Per list and node.

    seed: int
    nodes: Records[Node]
    n_nodes: int  # Zero between trees.
    heap: Heap
    effort: float  # Cells touched since Python last had control.
    category_sets: Int64s  # Per node, `set_words` of bits: the bins that go left.
    set_words: int
    goes_left: Bytes  # Per bin, for the node being divided.
    current: int  # The node being divided, or built from its rows.
    derived: int  # Its sibling, if that gets its histogram by subtraction.
    n_partials: int
    findings: Findings
    pool: Int64s
    free_slots: Int32s
    n_free: int
    pool_rows: int  # Only nodes this large keep their histograms.
    is_allowed: Bytes  # Per feature.
    window: Heap
    leaves: Int32s
    n_leaves: int
    leaf_sums: Float64s  # For shards: what `leaves.add_up_leaves` finds.
    quantile: float
    residuals: Float64s
    residual_weights: Float64s
    is_huber: bool
    leaf_factor: float
