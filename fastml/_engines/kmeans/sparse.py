"""Finding sparse rows' nearest centres, in time that grows with their entries and not with the columns."""

import math

from fastml._core.bits import count_bits, lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s
from fastml._core.rows import add_exactly, round_up
from fastml._core.simd import (
    LANES,
    floats,
    lane_numbers,
    lane_of,
    load,
    mask_bits,
    smallest,
    store,
    sum_of,
    where,
    with_lane,
)
from fastml._core.spans import prefetch
from fastml._core.threads import part_bounds
from fastml._engines.distances.metrics import ROUNDING, UNDERFLOW
from fastml._engines.distances.points import extent_of, value_at, values_at
from fastml._engines.distances.sparse import MOST_CANCELLED
from fastml._engines.kmeans.state import Desk, Labelling, give_label, keep_two
from fastml._engines.kmeans.table import shard_of

_AHEAD = 6


@kernel
def place(job: Labelling, part: int) -> None:
    """Note the lengths and the transpose of the centres that have moved."""
    width, pitch = job.centres.n_columns, round_up(job.n_centres)
    for first in range(part * LANES, pitch, job.n_placing * LANES):
        last, has_moved = min(first + LANES, job.n_centres) - 1, False
        for centre in range(first, last + 1):
            if job.shifts[centre]:
                _measure_centre(job, centre)
                has_moved = True
        for column in range(width if has_moved and len(job.by_column) else 0):
            values = floats(0.0)
            for lane in range(LANES):
                values = with_lane(values, lane, value_at(job.centres, min(first + lane, last) * width + column))
            store(job.by_column, column * pitch + first, values)


@helper
def _measure_centre(job: Labelling, centre: int) -> None:
    width, highs, lows, count = job.centres.n_columns, floats(0.0), floats(0.0), 0
    for column in range(0, width, LANES):
        some = values_at(job.centres, centre * width + column, width - column)
        (highs, lows), count = add_exactly(highs, lows, some * some), count + count_bits(mask_bits(some != 0.0))
    high, low = 0.0, sum_of(lows)
    for lane in range(LANES):
        high, low = add_exactly(high, low, lane_of(highs, lane))
    job.lengths[centre], job.length_errors[centre], job.n_nonzero[centre] = high, low, count


@helper
def _squared_distance(job: Labelling, row: int, centre: int) -> float:
    """Take direct differences in the row's columns. The centre's other squares are what is left of an exact sum."""
    points, first = job.rows.points, centre * job.centres.n_columns
    (start, stop), total, high, low = extent_of(points, row), 0.0, 0.0, 0.0
    n_others = job.n_nonzero[centre]
    for entry in range(start, stop):
        value = value_at(job.centres, first + points.columns[entry])
        total += (value_at(points, entry) - value) * (value_at(points, entry) - value)
        high, low = add_exactly(high, low, value * value)
        n_others -= value != 0
    others = (job.lengths[centre] - high) + (job.length_errors[centre] - low) if n_others else 0.0
    if n_others and total + others < job.lengths[centre] * 2.0**-50:  # Then even that has lost digits.
        others = 0.0
        for column in range(job.centres.n_columns):
            is_own = start < stop and points.columns[start] == column
            value = 0.0 if is_own else value_at(job.centres, first + column)
            others, start = others + value * value, start + is_own
    return total + max(others, 0.0)


@kernel
def update(job: Labelling, part: int) -> None:
    desk = job.desks[part]
    for shard in range(job.first_shard + part, job.stop_shard, job.n_parts):
        start, stop = shard_of(job.rows, shard)
        desk.next_move = start
        for row in range(start, stop):
            if not len(job.expiries) or job.expiries[row] <= job.drifts[job.labels[row]]:
                _judge(job, desk, row, desk.values)
        job.n_moved[shard] = desk.next_move - start


@helper
def _judge(job: Labelling, desk: Desk, row: int, squares: Float64s) -> None:
    (start, stop), own = extent_of(job.rows.points, row), _estimate_squares(job, row, squares)
    state = load(squares, 0), floats(math.inf), floats(0.0)
    for first in range(LANES, job.n_centres, LANES):
        state = keep_two(state, load(squares, first), first)
    best = smallest(state[0])
    lane = lowest_bit(mask_bits(state[0] == best))
    label, second = int(lane_of(state[2], lane)) + lane, smallest(where(lane_numbers() == lane, state[1], state[0]))
    error = ((stop - start + 8) * 2.0**-51 + job.centres.n_columns * 2.0**-54) * (own + job.farthest)
    margin = second - best - 4 * error - UNDERFLOW  # Only its sign counts, unless labels expire.
    if len(job.expiries):
        margin = math.sqrt(max(second - error, 0.0)) * (2 - ROUNDING) - math.sqrt(best + error) * ROUNDING - UNDERFLOW
    if not margin > 0:
        last, best, margin = best + 2 * error + UNDERFLOW * UNDERFLOW, math.inf, 0.0
        for centre in range(job.n_centres):
            square = _squared_distance(job, row, centre) if squares[centre] <= last else math.inf
            label, best = where(square < best, centre, label), min(best, square)
    give_label(job, desk, row, label, margin)


@helper
def _estimate_squares(job: Labelling, row: int, squares: Float64s) -> float:
    """Fill in the squared distances to all centres, by dot products; return the row's squared length."""
    points, pitch, own, sums = job.rows.points, round_up(job.n_centres), 0.0, floats(0.0)
    for first in range(0, pitch, LANES):
        store(squares, first, sums)
    for entry in range(points.row_starts[row], points.row_starts[row + 1]):
        value, column = value_at(points, entry), points.columns[entry]
        own += value * value
        if len(job.by_column):
            sums += load(job.by_column, column * pitch) * value  # The first centres stay in a register.
            coming = points.columns[min(entry + _AHEAD, len(points.columns) - 1)] * pitch
            prefetch(job.by_column, coming)
            for first in range(LANES, pitch, LANES):
                prefetch(job.by_column, coming + first)
                store(squares, first, load(squares, first) + load(job.by_column, column * pitch + first) * value)
        else:
            for centre in range(job.n_centres):
                squares[centre] += value_at(job.centres, centre * points.n_columns + column) * value
    sums = sums if len(job.by_column) else load(squares, 0)
    for first in range(0, pitch, LANES):
        store(squares, first, (load(job.lengths, first) + own) - (load(squares, first) if first else sums) * 2.0)
    return own


@kernel
def measure_all(job: Labelling, part: int) -> None:
    n_rows, squares = job.rows.points.n_rows, job.desks[part].values
    for row in range(*part_bounds(n_rows, part, job.n_parts)):
        own = _estimate_squares(job, row, squares)
        for centre in range(job.n_centres):
            is_sound = squares[centre] >= (own + job.lengths[centre]) * MOST_CANCELLED
            square = squares[centre] if is_sound else _squared_distance(job, row, centre)
            job.distances[row * job.n_centres + centre] = math.sqrt(square)


@kernel
def measure_own(job: Labelling, part: int) -> None:
    n_rows = job.rows.points.n_rows
    for row in range(*part_bounds(n_rows, part, job.n_parts)):
        job.distances[row] = _squared_distance(job, row, job.labels[row])
