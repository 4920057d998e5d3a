"""Finding dense rows' nearest centres with the tile. Only rivals that it cannot tell apart are measured."""

import math

from fastml._core.bits import lowest_bit
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Int32s, invoke
from fastml._core.simd import (
    LANES,
    floats,
    lane_of,
    load,
    load_16,
    mask_bits,
    maximum,
    minimum,
    smallest,
    store,
    sum_of,
    where,
)
from fastml._core.spans import prefetch
from fastml._engines.distances.codes import FLOATS, SHORTS, lane_error_of, last_key_within, place_lane, square_of
from fastml._engines.distances.metrics import EUCLIDEAN, ROUNDING, UNDERFLOW, total_between
from fastml._engines.distances.points import coordinates
from fastml._engines.distances.tile import HEIGHT, WIDTH, new_tile, six_rows
from fastml._engines.kmeans.state import Desk, Labelling, give_label, margin_between

NARROW = 16  # The tile's width for few centres.


@kernel
def place(job: Labelling, centre: int) -> None:
    rows, squares = job.rows, floats(0.0)
    for column in range(0, job.centres.n_columns, LANES):
        gaps = coordinates(job.centres, centre, column) - load(rows.frame.centre, column)
        squares += gaps * gaps
    invoke(job.encode, rows.form, rows.frame, job.centres, centre, job.words, job.note)
    place_lane(rows.form, job.words, job.note, job.panels, centre, job.width)
    job.farthest = max(job.farthest, sum_of(squares))
    job.lane_error = max(job.lane_error, lane_error_of(rows.form, job.note))


def _judge(precision: int, width: int) -> Kernel:
    tile = new_tile(precision, EUCLIDEAN, width)

    def judge(job: Labelling, desk: Desk, due: Int32s) -> None:
        rows, form, pitch = job.rows, job.rows.form, job.n_centres + width - 1 & -width
        for first in range(0, len(due), HEIGHT):
            some = due[first : first + HEIGHT]
            for coming in range(first + 2 * HEIGHT, min(first + 3 * HEIGHT, len(due))):
                prefetch(rows.notes, due[coming])
                for word in range(0, min(form.pitch, 128), 16):
                    prefetch(rows.codes, due[coming] * form.pitch + word)
            codes = six_rows(rows.codes, form.pitch, some)
            for lane in range(0, pitch, width):
                keys = tile(codes, job.panels[lane * (form.n_words + 1) :], form.n_words)
                for i in range(HEIGHT):
                    store(desk.keys, i * pitch + lane, keys[i])
            for i in range(len(some)):
                _decide(job, desk, some[i], desk.keys[i * pitch :])

    return Kernel(judge, variant=f"{precision}_{width}")


JUDGES = {(precision, width): _judge(precision, width) for precision in (SHORTS, FLOATS) for width in {NARROW, WIDTH}}


@helper
def _decide(job: Labelling, desk: Desk, row: int, keys: Int32s) -> None:
    form, note, best = job.rows.form, job.rows.notes[row], load_16(keys, 0)
    firsts = best & 0
    seconds = firsts + (2**31 - 1)
    for first in range(16, job.n_centres, 16):
        more = load_16(keys, first)
        firsts, seconds = where(more >= best, firsts, first), minimum(seconds, maximum(best, more))
        best = minimum(best, more)
    is_best = best == smallest(best)
    lane, tied = lowest_bit(mask_bits(is_best)), mask_bits(is_best) & mask_bits(is_best) - 1
    second_key = where(tied != 0, smallest(best), smallest(where(is_best, seconds, best)))
    # By claims (2) and (1) in `codes`.
    error = note.error + job.lane_error
    nearest = (math.sqrt(square_of(form, smallest(best), note) + 1) + error) * form.leeway
    second = math.sqrt(max(square_of(form, second_key, note), 0.0)) * (2 - form.leeway) - error
    step, label = 1 / job.rows.frame.scale, lane_of(firsts, lane) + lane
    margin = margin_between(nearest * step, second * step)
    if not margin > 0:
        reach = (nearest * ROUNDING + UNDERFLOW * job.rows.frame.scale) * ROUNDING
        label, margin = _measure_rivals(job, desk, row, keys, last_key_within(form, reach, note, job.lane_error)), 0.0
    give_label(job, desk, row, label, margin)


@helper
def _measure_rivals(job: Labelling, desk: Desk, row: int, keys: Int32s, last_key: int) -> int:
    metric, n_rivals, best = job.rows.metric, 0, 0
    for first in range(0, job.n_centres, 16):
        near = mask_bits(load_16(keys, first) <= last_key) & (1 << min(job.n_centres - first, 16)) - 1
        while near:
            desk.rivals[n_rivals] = first + lowest_bit(near)
            n_rivals, near = n_rivals + 1, near & near - 1
    invoke(metric.measure, metric, job.rows.points, row, job.centres, desk.rivals[:n_rivals], desk.values)
    for i in range(1, n_rivals):
        best = where(desk.values[i] < desk.values[best], i, best)
    desk.n_measured += n_rivals
    return desk.rivals[best]


@kernel
def measure_own(job: Labelling, part: int) -> None:
    points = job.rows.points
    for row in range(points.n_rows * part // job.n_parts, points.n_rows * (part + 1) // job.n_parts):
        job.distances[row] = total_between(points, row, job.centres, job.labels[row], EUCLIDEAN)
