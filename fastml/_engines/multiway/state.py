"""The records that the kernels share while a multiway tree grows."""

from fastml._core.memory import Float64s, Int32, Int32s, Records, Struct
from fastml._engines.trees.state import Grower

NO_FEATURE = -1


class Policy(Struct):
    """What tells ID3 from C4.5. Weights are in the sample's unit."""

    max_depth: int
    min_samples_split: int
    min_gain: float  # In nats.
    min_weight: float  # That two branches must reach.
    case_weight: float  # That of one row of weight 1.
    uses_ratio: bool
    shares_missing: bool  # Otherwise missing values get a branch.
    charges_thresholds: bool
    least_fragment: float  # Lighter shares of missing rows are merged.
    many_categories: int  # Columns with more are left out of the average gain.


class Score(Struct):
    """One feature's split of the current node. Both amounts are times the node's weight."""

    gain: float  # Minus infinity if there is no split.
    information: float  # The entropy of the branches' own sizes.
    last_left_key: int


class Shoot(Struct):
    """A node that waits to be visited. Its rows are a stretch of the pile."""

    start: int
    stop: int
    seed: int
    spent: int  # A bit for each of the first features that cannot split it.
    depth: Int32
    parent: Int32  # A fork of the same job, or else -1 less its number in the whole tree.
    place: Int32  # Among its siblings.
    category: Int32


class Fork(Struct):
    """A visited node."""

    parent: Int32  # These three are its shoot's.
    place: Int32
    category: Int32
    feature: Int32
    n_branches: Int32  # With the last for missing values, if
    has_missing_branch: bool
    low_row: Int32  # The rows on either side of a threshold.
    high_row: Int32
    count: Int32
    weight: float
    impurity: float


class Job(Struct):
    """One thread's work. The node in hand is copied to the grower's sample, as a row can be in many shoots."""

    grower: Grower
    policy: Policy
    uses_log: bool
    scores: Records[Score]
    table: Float64s  # All zero between uses.
    slots: Int32s  # Per category or bin; all zero between uses.
    missing: Float64s  # Per plane, as is the next.
    totals: Float64s

    rows: Int32s  # The pile, which is a stack like `shoots`.
    labels: Int32s
    weights: Float64s
    shoots: Records[Shoot]
    n_shoots: int
    forks: Records[Fork]
    values: Float64s  # Per fork and class.
    n_forks: int
    needed_rows: int  # Set when the kernel returns for lack of room.
    needed_shoots: int
