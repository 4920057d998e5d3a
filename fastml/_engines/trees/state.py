"""The records that the kernels share while a tree grows."""

from fastml._core.memory import Bytes, Float64s, Int32, Int32s, Int64s, Records, Routine, Struct
from fastml._core.ordering import Heap, Sorter
from fastml._core.threads import Cancellation
from fastml._engines.trees.store import StoredNode

MAX_BINS = 256
PLANE = MAX_BINS + 8  # Cells per histogram plane; the spare ones keep planes off the same cache sets.
PAST_ALL_KEYS = 2**31 - 1
NO_KEY = -1
LEAF = 0  # As a child link. No split lies at position 0.


class Column(Struct):
    """Where one feature's keys are. Keys are small integers in the order of the values."""

    start: int  # First byte in `Table.by_column`, or first stored entry of a sparse table.
    stop: int
    row_offset: int
    width: Int32  # Bytes per key.
    n_distinct: Int32
    top_key: Int32
    missing_key: Int32  # The top key, or NO_KEY.
    zero_key: Int32  # Of the entries that a sparse table leaves out.
    direction: Int32  # The monotonic constraint: -1, 0 or 1.
    is_categorical: bool


class Table(Struct):
    """The training rows as keys."""

    columns: Records[Column]
    by_column: Bytes
    by_row: Bytes  # A second copy, for nodes whose rows lie far apart.
    row_width: int
    by_row_below: int  # Nodes with fewer rows read `by_row`.
    stored_rows: Int32s  # The CSC form, for sparse input.
    stored_keys: Int32s
    row_starts: Int64s  # And the CSR form's pattern.
    row_features: Int32s


class Rules(Struct):
    """When to split, and how to look."""

    max_depth: int
    max_splits: int
    max_features: int
    min_samples_split: int
    min_samples_leaf: int
    min_weight_fraction: float
    min_gain_fraction: float  # Gain per unit of the tree's weight.
    is_random: bool  # One random cut per feature, as in extremely randomised trees.
    is_exact: bool  # Never merge distinct keys into one bin.
    doubts_categories: bool  # Take what chance would gain off splits on columns of many categories.


class Sample(Struct):
    """The rows of one or more trees. Splitting reorders them so that each node is a range."""

    rows: Int32s
    weights: Float64s
    targets: Float64s  # One stretch of `pitch` per output: scaled values, or class numbers.
    n_outputs: int
    pitch: int


class Branch(Struct):
    """A node that waits to be split."""

    start: Int32
    middle: Int32  # Where its rows were divided; set by `split_node`.
    stop: Int32
    depth: Int32
    parent: Int32  # The position of the parent's `Split`.
    is_right: bool
    seed: int
    tree_weight: float
    lower: float  # Monotonic constraints keep the node's value between these.
    upper: float
    boundary: float  # The value between its children, if its split is constrained.


class Split(Struct):
    """A decision, filed under the position where it divides the sample.

    No two splits share a position, so threads can grow one tree without allocating node numbers.
    The record at a tree's first position holds the link to its root, in `left`.
    """

    left: Int32
    right: Int32
    feature: Int32
    low_row: Int32  # The rows on either side of the gap in which the threshold will lie.
    high_row: Int32
    missing_goes_left: bool


class Node(Struct):
    """The node being searched, as the criterion has summarised it.

    A histogram has a *plane* for each class present, whose cells hold weights, or for each output,
    whose cells hold (weight, amount) pairs.
    """

    start: int
    size: int
    seed: int
    stamp: int  # Positive if `Grower.stored_in` lists the features that the node has entries for.
    weight: float
    impurity: float  # Times the weight, summed over outputs. Gains are in the same unit.
    tolerance: float  # Gains closer than this are tied.
    min_weight: float
    lower: float
    upper: float
    values: Float64s  # What the node would predict.
    value: float  # The part of that which monotonic constraints apply to.
    tie: float  # The relative difference below which rounding could decide.
    spread: float  # The scale of the planes' means.
    score: float  # For classes: see `scoring`.
    has_varied: bool  # Whether any feature tried has had two values.
    has_classes: bool
    n_planes: int
    totals: Float64s  # Per plane.
    amounts: Float64s  # Per output and row: weight times the target less its mean.
    cells: Int32s  # Per output and row: where the plane of the row's class starts.


class Draw(Struct):
    """A feature drawn for the current node. Draws are referred to by their number."""

    feature: Int32
    place: Int32  # Where it was in `Grower.feature_order`.
    luck: int  # A random state of its own.


class Entries(Struct):
    """One feature in the current node. `keys` and `bins` are padded with values above the rest."""

    feature: int
    draw: int
    arrangement: int  # Which way missing values or categories were put in order.
    size: int
    keys: Int32s
    low: int
    high: int
    positions: Int32s  # Each entry's row in the node, if `is_indirect`.
    is_indirect: bool
    needs_all_rows: bool  # Asks a sparse table for one entry per row.
    n_zeros: int  # Otherwise one entry stands for this many rows.
    zero_bin: int
    zero_totals: Float64s
    zero_weight: float
    bins: Int32s
    spare: Int32s
    n_bins: int
    is_zoomed: bool  # Nearly all entries are in the first or the last bin.
    first_cut: int  # Cut `c` sends bins up to `c` left. Those from first to stop are allowed.
    stop_cut: int
    best_cut: int  # Set by the criterion when it beats `Candidate.gain`.


class Group(Struct):
    """Up to `LANES` features in the current node, a lane each: `Entries`, side by side."""

    size: int
    draws: Int32s
    n_single: int  # Features drawn with these that must be searched one by one.
    single_draws: Int32s
    offsets: Int32s  # Per lane, as are the next four.
    masks: Int32s
    lows: Int32s
    highs: Int32s
    cuts: Int32s
    keys: Int32s  # A vector per row, as is `bins`.
    bins: Int32s
    counts: Int32s
    n_bins: int
    first_cuts: Float64s
    stop_cuts: Float64s
    best_lane: int
    best_cut: int


class Candidate(Struct):
    """The best split so far."""

    gain: float
    draw: int
    arrangement: int
    last_left_key: int
    is_loaded: bool  # Whether `Entries` still holds its keys, one per row and none missing.
    bin_width: int  # In keys, around the cut; 0 if the search was exact.


class Range(Struct):
    start: Int32
    stop: Int32


class Medians(Struct):
    """Work space of the absolute-error criterion."""

    target_ranks: Int32s  # Per output, for all training rows.
    n_rows: int
    ranks: Int32s  # Per output and row, within the node.
    ordered: Float64s  # Per output, the node's targets less their median, ascending.
    right: Float64s  # Fenwick trees of (weight, weighted target) pairs, over ranks.
    left: Float64s
    by_bin: Int32s
    gains: Float64s


class Grower(Struct):
    """All that one thread needs. The routines are picked for the input and the parameters."""

    table: Table
    rules: Rules
    sample: Sample
    splits: Records[Split]
    cancellation: Cancellation

    load_keys: Routine
    index_rows: Routine
    arrange_missing: Routine
    arrange_categories: Routine
    summarize: Routine
    try_cuts: Routine
    find_cut: Routine
    search_group: Routine
    find_group_cut: Routine
    sort: Routine
    split_node: Routine

    node: Node
    entries: Entries
    group: Group
    max_group_rows: int  # Nodes up to this size are searched by groups.
    best: Candidate
    branches: Records[Branch]
    features: Int32s  # Those that may be drawn,
    feature_order: Int32s  # and the same while they are shuffled.
    constant_in: Records[Range]  # Per feature, rows on which it is known to be constant.
    draws: Records[Draw]
    class_starts: Int32s  # Per output, where its classes start in `Node.values`.
    class_cells: Int32s
    class_weights: Float64s
    pure_rows: Int32s
    histogram: Float64s  # All zero between uses.
    carried: Float64s
    gains: Float64s
    goes_left: Bytes  # A bit per row.
    spill: Float64s
    row_positions: Int32s  # For sparse input: each row's position in the node, or -1.
    n_stamps: int
    stored_in: Int64s  # For sparse input: per feature, the last `Node.stamp` that had an entry for it.
    category_sums: Float64s
    category_places: Int32s
    n_present: int
    sorter: Sorter
    heap: Heap
    category_heap: Heap
    medians: Medians


class Draft(Struct):
    """The trees of one sample, back to back."""

    n_trees: int
    roots: Records[Branch]
    nodes: Records[StoredNode]
    ranges: Records[Range]  # Each node's rows in the sample.
    node_starts: Int64s  # Per tree, and one past the last.
    features: Int32s  # Per split, as are the next two.
    low_rows: Int32s
    high_rows: Int32s
    describes_inner_nodes: bool
    width: int
    values: Float64s
    value_starts: Int64s
    counts: Int32s
    weights: Float64s
    impurities: Float64s
    category_starts: Int64s
