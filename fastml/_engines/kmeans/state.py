"""The records that the kernels of an assignment share."""

from typing import Any

from fastml._core.jit import helper
from fastml._core.memory import Float32s, Float64s, Int32s, Int64s, Records, Routine, Struct
from fastml._core.simd import Vector, maximum, minimum, where
from fastml._engines.distances.points import Points
from fastml._engines.kmeans.probes import Probes
from fastml._engines.kmeans.table import Rows


class Tray(Struct):
    """Rows gathered from several panels, to fill one."""

    size: int
    rows: Int32s
    panel: Int32s


class Desk(Struct):
    """One thread's work space."""

    due: Tray  # Rows whose labels have expired,
    doubtful: Tray  # and those for which the tile found no clear winner.
    rows: Int32s  # Per lane, as are the next six.
    labels: Int32s
    best_keys: Int32s
    second_keys: Int32s
    near_rows: Int32s
    errors: Float32s
    margins: Float32s
    last_keys: Int32s  # Per doubtful row: the largest key that could win.
    nearest: Float64s
    rivals: Int64s  # Per centre, the lanes that it could win.
    values: Float64s
    next_move: int
    n_measured: int


class Labelling(Struct):
    """Each row's nearest centre. Before its first judgement, a row has the label `n_centres`.

    A label holds until the centres have moved enough to use up its *margin*, the least by which the second
    nearest centre is farther (Hamerly, 2010). Each move adds to every centre's *drift* the most that it
    can take off the margins of that centre's rows, so a row needs no update until its label expires.
    """

    rows: Rows
    n_parts: int
    first_shard: int  # Those that the parts share out.
    stop_shard: int
    n_centres: int
    centres: Points  # As float64, unless they are fixed.
    shifts: Float64s  # Per centre: its last move,
    drifts: Float64s
    is_stale: bool  # For dense rows: whether `place` must treat even those that didn't move.
    is_too_coarse: bool  # Whether finer codes would pay.
    farthest: float  # The largest squared distance of a centre from the frame's.
    labels: Int32s
    expiries: Float64s  # Per row, its centre's drift at which its margin is gone. Empty if judging is as cheap.
    moved_rows: Int32s  # Those whose label has just changed, from each shard's first row on,
    old_labels: Int32s
    n_moved: Int64s  # Per shard.
    desks: Records[Desk]
    distances: Float64s

    probes: Probes  # For dense rows: the centres' codes.
    place: Routine
    rank: Routine
    screen: Routine
    judge: Routine
    resolve: Routine
    by_column: Float64s  # For sparse rows: the centres' transpose in whole vectors, unless the rows are few,
    lengths: Float64s  # and their squared lengths, as `add_exactly` gives them. Infinite past the last.
    length_errors: Float64s
    n_nonzero: Int64s
    n_placing: int  # The parts that fill these in.


@helper
def give_label(job: Labelling, desk: Desk, row: int, label: int, margin: float) -> None:
    if len(job.expiries):
        job.expiries[row] = (job.drifts[label] + margin) * (1 - 2.0**-50)
    job.moved_rows[desk.next_move], job.old_labels[desk.next_move] = row, job.labels[row]
    desk.next_move += label != job.labels[row]
    job.labels[row] = label


@helper
def keep_two(state: Any, keys: Vector, centre: int) -> Any:
    """The state is each lane's lowest key, its second lowest, and the centre of the lowest."""
    best, second, labels = state
    return minimum(best, keys), minimum(second, maximum(best, keys)), where(keys >= best, labels, centre)
