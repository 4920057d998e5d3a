"""Finding dense rows' nearest centres with the tile. Only rivals that it cannot tell apart are measured."""

import math

from fastml._core.bits import count_bits, first_lanes, lowest_bit
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Int32s, invoke
from fastml._core.simd import (
    LANES,
    Vector,
    bits_to_float,
    floats,
    gather,
    ints,
    lane_numbers,
    load,
    mask_bits,
    maximum,
    square_root,
    store,
    store_packed,
    sum_of,
    to_singles,
    where,
)
from fastml._core.threads import part_bounds
from fastml._core.words import single_of_word
from fastml._engines.distances.codes import FLOATS, MAX_KEY, SHORTS, WIDTH
from fastml._engines.distances.metrics import EUCLIDEAN, UNDERFLOW, total_between
from fastml._engines.distances.points import coordinates, prefetch_row
from fastml._engines.distances.tile import load_lanes
from fastml._engines.kmeans.probes import HEIGHTS, code_probe, key_within, new_meeting
from fastml._engines.kmeans.state import Desk, Labelling, Tray, give_label, keep_two
from fastml._engines.kmeans.table import panel_of, shard_of

TRAY_PITCH = 2 * WIDTH + 16
_GATHERING = 12  # Gathering a panel's rows costs as much as meeting this many centres.
_SINGLE_ROUNDING = 1e-6  # More than the margin's own float32 steps lose, and than `ROUNDING`.


@kernel
def place(job: Labelling, centre: int) -> None:
    squares = floats(0.0)
    for column in range(0, job.centres.n_columns, LANES):
        gaps = coordinates(job.centres, centre, column) - load(job.rows.frame.centre, column)
        squares += gaps * gaps
    job.farthest = max(job.farthest, sum_of(squares))
    code_probe(job.rows, job.probes, centre, job.centres, centre)


@kernel
def update(job: Labelling, part: int) -> None:
    desk = job.desks[part]
    for shard in range(job.first_shard + part, job.stop_shard, job.n_parts):
        start, stop = shard_of(job.rows, shard)
        desk.next_move = start
        for first in range(start, stop, WIDTH):
            size, panel = min(WIDTH, stop - first), panel_of(job.rows, first)
            due = _due_lanes(job, first, size)
            for lane in range(0, WIDTH if due else 0, LANES):
                store(desk.rows, lane, lane_numbers() + (first + lane))
            if (size - count_bits(due)) * job.n_centres > _GATHERING * WIDTH:
                _gather(desk.due, panel, WIDTH, desk.rows, due, job.rows.form.n_words)
                _serve_due(job, desk, WIDTH)
            elif due:
                invoke(job.judge, job, desk, panel, WIDTH, desk.rows[:size])
        _serve_due(job, desk, 1)
        if desk.doubtful.size:
            invoke(job.resolve, job, desk)
        job.n_moved[shard] = desk.next_move - start


@helper
def _due_lanes(job: Labelling, first: int, size: int) -> int:
    due = 0 if len(job.expiries) else -1
    for lane in range(0, size if len(job.expiries) else 0, LANES):
        due |= mask_bits(load(job.expiries, first + lane) <= gather(job.drifts, job.labels[first + lane :], 1)) << lane
    return due & first_lanes(size)


@helper
def _gather(tray: Tray, panel: Int32s, pitch: int, rows: Int32s, chosen: int, n_words: int) -> None:
    _pack(rows, chosen, tray.rows[tray.size :])
    for word in range(n_words + 1 if chosen else 0):
        _pack(panel[word * pitch :], chosen, tray.panel[word * TRAY_PITCH + tray.size :])
    tray.size += count_bits(chosen)


@helper
def _pack(lanes: Int32s, chosen: int, target: Int32s) -> None:
    size = 0
    for lane in range(0, WIDTH, LANES):
        bits = chosen >> lane & (1 << LANES) - 1
        if bits:
            store_packed(target, size, load(lanes, lane), bits)
            size += count_bits(bits)


@helper
def _drop_served(tray: Tray, n_words: int) -> None:
    tray.size = max(tray.size - WIDTH, 0)
    store(tray.rows, 0, load_lanes(tray.rows, WIDTH))
    for word in range(n_words + 1 if tray.size else 0):
        store(tray.panel, word * TRAY_PITCH, load_lanes(tray.panel, word * TRAY_PITCH + WIDTH))


@helper
def _serve_due(job: Labelling, desk: Desk, fewest: int) -> None:
    if desk.due.size >= fewest:
        invoke(job.judge, job, desk, desk.due.panel, TRAY_PITCH, desk.due.rows[: min(desk.due.size, WIDTH)])
        _drop_served(desk.due, job.rows.form.n_words)


@kernel
def judge(job: Labelling, desk: Desk, panel: Int32s, pitch: int, rows: Int32s) -> None:
    """Label the rows of a panel, or put them aside as doubtful. The pitch tells a tray's panel from the table's."""
    invoke(job.rank, job, desk, panel, pitch)
    is_tray, changed = pitch != WIDTH, -1
    for lane in range(len(rows) if is_tray else 0):
        desk.errors[lane] = job.rows.errors[rows[lane]]
    errors, clear = desk.errors if is_tray else job.rows.errors[rows[0] :], 0
    for lane in range(0, WIDTH, LANES):
        margins = _margins(job, load(desk.best_keys, lane), load(desk.second_keys, lane), load(errors, lane))
        store(desk.margins, lane, margins)
        clear |= mask_bits(margins > 0.0) << lane
    if not len(job.expiries):
        changed = mask_bits(load_lanes(desk.labels, 0) != load_lanes(job.labels, rows[0]))
    pending, step = clear & changed & first_lanes(len(rows)), 1 / job.rows.frame.scale
    while pending:
        lane, pending = lowest_bit(pending), pending & pending - 1
        give_label(job, desk, rows[lane], desk.labels[lane], desk.margins[lane] * step)
    pending = doubtful = ~clear & first_lanes(len(rows))
    size = desk.doubtful.size
    while pending:
        lane, pending = lowest_bit(pending), pending & pending - 1
        error = errors[lane] + job.probes.error
        desk.last_keys[size] = key_within(job.rows, _farthest_at(job, desk.best_keys[lane], error), error)
        size += 1
        prefetch_row(job.rows.points, rows[lane])
    if doubtful:
        _gather(desk.doubtful, panel, pitch, desk.due.rows if is_tray else desk.rows, doubtful, job.rows.form.n_words)
        if size >= WIDTH:
            invoke(job.resolve, job, desk)


@helper
def _margins(job: Labelling, best: Vector, second: Vector, errors: Vector) -> Vector:
    """Return a lower bound on the gap between two distances, times the scale, by claims (1) and (2) in `codes`."""
    form, slack = job.rows.form, job.rows.form.leeway - 1 + _SINGLE_ROUNDING
    if form.precision == FLOATS:
        nearest, next_nearest = bits_to_float(best), bits_to_float(second)
    else:
        nearest, next_nearest = to_singles(best) * 2.0 + 2.0, to_singles(maximum(second, second & 0)) * 2.0
    errors = (errors + job.probes.error) * 2.0 + UNDERFLOW * job.rows.frame.scale
    return square_root(next_nearest) * (1 - slack) - (square_root(nearest) + errors) * (1 + slack)


@helper
def _farthest_at(job: Labelling, key: int, error: float) -> float:
    """Return the most that the distance for a key can be, by claim (2)."""
    square = single_of_word(key) if job.rows.form.precision == FLOATS else 2.0 * key + 2
    return (math.sqrt(square) + error) * job.rows.form.leeway / job.rows.frame.scale


@kernel
def resolve(job: Labelling, desk: Desk) -> None:
    """Label a panel of doubtful rows, by measuring every centre that could be the nearest."""
    tray, metric, size = desk.doubtful, job.rows.metric, min(desk.doubtful.size, WIDTH)
    invoke(job.screen, job.rows, job.probes, tray.panel, TRAY_PITCH, desk.last_keys, desk.rivals, tray.rows[:0])
    for lane in range(size):
        desk.nearest[lane] = math.inf
    for centre in range(job.n_centres):
        pending = rivals = desk.rivals[centre] & first_lanes(size)
        if rivals:
            for i in range(count_bits(rivals)):
                desk.near_rows[i], pending = tray.rows[lowest_bit(pending)], pending & pending - 1
            rows = desk.near_rows[: count_bits(rivals)]
            invoke(metric.measure, metric, job.centres, centre, job.rows.points, rows, desk.values)
            desk.n_measured += len(rows)
            for i in range(len(rows)):
                lane, rivals = lowest_bit(rivals), rivals & rivals - 1
                desk.labels[lane] = where(desk.values[i] < desk.nearest[lane], centre, desk.labels[lane])
                desk.nearest[lane] = min(desk.nearest[lane], desk.values[i])
    for lane in range(size):
        give_label(job, desk, tray.rows[lane], desk.labels[lane], 0.0)
    store(desk.last_keys, 0, load_lanes(desk.last_keys, WIDTH))
    _drop_served(tray, job.rows.form.n_words)


def _ranker(precision: int, height: int) -> Kernel:
    meet = new_meeting(precision)

    def rank(job: Labelling, desk: Desk, panel: Int32s, pitch: int) -> None:
        """Find each lane's two lowest keys, and the centre of the lowest."""
        for lane in range(0, WIDTH, LANES):
            store(desk.best_keys, lane, ints(MAX_KEY))
            store(desk.second_keys, lane, ints(MAX_KEY))
        for first in range(0, job.n_centres, height):
            keys = meet(job.rows, job.probes, first, panel, pitch)
            # The state waits in memory, as the tile needs the registers.
            state = load_lanes(desk.best_keys, 0), load_lanes(desk.second_keys, 0), load_lanes(desk.labels, 0)
            for i in range(height):
                if first + i < job.n_centres:
                    state = keep_two(state, keys[i] + job.probes.halves[first + i], first + i)
            store(desk.best_keys, 0, state[0])
            store(desk.second_keys, 0, state[1])
            store(desk.labels, 0, state[2])

    return Kernel(rank, variant=f"{precision}_{height}")


RANKERS = {(precision, height): _ranker(precision, height) for precision in (SHORTS, FLOATS) for height in HEIGHTS}


@kernel
def measure_own(job: Labelling, part: int) -> None:
    points = job.rows.points
    for row in range(*part_bounds(points.n_rows, part, job.n_parts)):
        job.distances[row] = total_between(points, row, job.centres, job.labels[row], EUCLIDEAN)
