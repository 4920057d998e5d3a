"""An index for many columns: blocks of rows that lie together, each coded in a frame of its own.

A local frame keeps the codes fine when groups lie far apart, and a block's box lets queries pass it by.
Outliers are clipped, so they don't make the other rows' codes coarse.
"""

import math

import numpy as np

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Records, Routine, Struct, invoke
from fastml._core.random import below, random_bits
from fastml._core.rows import round_up, store_whole
from fastml._core.simd import LANES, Vector, absolute, floats, largest, load, maximum, minimum, padded, store
from fastml._core.threads import run_parallel
from fastml._engines.distances.codes import (
    FLOAT_LIMIT,
    FLOATS,
    WIDTH,
    Format,
    Frame,
    Workshop,
    code_lanes,
    lane_error_of,
    new_format,
    new_workshops,
    whole_limit,
)
from fastml._engines.distances.points import Points, coordinates, prefetch_row
from fastml._engines.distances.splitting import Splits, parts_for

BLOCK_ROWS = 4096
_SAMPLE, _SAMPLED_OUTLIERS = 32, 3
_FLOAT_RANGE = 2.0**10  # What the ordinary rows span in float32 codes.


class Block(Struct):
    error: float  # The largest of its rows'.
    first_row: int  # Its lowest row number.


class Blocks(Struct):
    splits: Splits  # A block per leaf.
    form: Format
    blocks: Records[Block]
    frames: Records[Frame]
    geometry: Float64s  # Per block, whole vectors of its box's lows, of its highs, and of its frame's centre.
    rows: Int32s  # Shuffled within blocks: if sorted rows came ever nearer, each would have to be measured.
    panels: Int32s


class _Coding(Struct):
    index: Blocks
    code_lanes: Routine
    n_parts: int
    workshops: Records[Workshop]  # Per part, as is the next.
    sizes: Float64s


def code_blocks(splits: Splits, precision: int, norm: int, n_threads: int) -> Blocks:
    points, n_blocks = splits.points, splits.n_leaves
    limit = FLOAT_LIMIT if precision == FLOATS else whole_limit(precision, norm, points.n_columns)
    form = new_format(precision, norm, points.n_columns, limit)
    index = Blocks(splits=splits, form=form, rows=splits.rows.copy(), blocks=np.zeros(n_blocks, Block.dtype()))
    index.frames = np.zeros(n_blocks, Frame.dtype())
    index.geometry = padded(3 * n_blocks * round_up(points.n_columns), "f8")
    index.panels = padded((points.n_rows + -points.n_rows % WIDTH) * (form.n_words + 1), np.int32)
    n_parts = min(parts_for(points, n_threads), n_blocks)
    job = _Coding(index=index, code_lanes=code_lanes, n_parts=n_parts, sizes=np.empty(n_parts * _SAMPLE))
    job.workshops = new_workshops(form, n_parts)
    run_parallel(_code_blocks, job, n_parts)
    return index


@helper
def box_of(index: Blocks, block: int) -> tuple[Float64s, Float64s]:
    width = round_up(index.splits.points.n_columns)
    return index.geometry[3 * block * width :], index.geometry[(3 * block + 1) * width :]


@kernel
def _code_blocks(job: _Coding, part: int) -> None:
    index, points, form = job.index, job.index.splits.points, job.index.form
    workshop = job.workshops[part]
    for number in range(part, len(index.blocks), job.n_parts):
        start, block, frame = index.splits.starts[number], index.blocks[number], index.frames[number]
        rows = index.rows[start : index.splits.starts[number + 1]]
        block.first_row, frame.centre = rows[0], index.geometry[(3 * number + 2) * round_up(points.n_columns) :]
        lows, highs = box_of(index, number)
        _fill_box(points, rows, lows, highs)
        for i in range(1, len(rows)):
            other = below(i + 1, random_bits(number, i))
            rows[i], rows[other] = rows[other], rows[i]
        half_width = _choose_centre(points, rows, lows, highs, frame.centre, job.sizes[part * _SAMPLE :])
        frame.scale = (_FLOAT_RANGE if form.precision == FLOATS else form.limit) / min(max(half_width, 1e-140), 1e300)
        for first in range(0, len(rows), LANES):
            for coming in range(first + LANES, min(first + 2 * LANES, len(rows))):
                prefetch_row(points, rows[coming])
            invoke(job.code_lanes, workshop, frame, points, rows[first : first + LANES], index.panels, start + first)
            for i in range(min(LANES, len(rows) - first)):
                block.error = max(block.error, lane_error_of(form, workshop.notes[i]))


@helper
def _fill_box(points: Points, rows: Int32s, lows: Float64s, highs: Float64s) -> None:
    for column in range(0, points.n_columns, LANES):
        store(lows, column, floats(math.inf))
        store(highs, column, floats(-math.inf))
    for i in range(len(rows)):
        prefetch_row(points, rows[min(i + 8, len(rows) - 1)])
        for column in range(0, points.n_columns, LANES):
            values = coordinates(points, rows[i], column)
            store_whole(lows, column, minimum(values, load(lows, column)))
            store_whole(highs, column, maximum(values, load(highs, column)))


@helper
def _choose_centre(
    points: Points, rows: Int32s, lows: Float64s, highs: Float64s, centre: Float64s, sizes: Float64s
) -> float:
    """Centre on the part of the box within twice the ordinary rows' reach; return half its widest side."""
    for column in range(0, points.n_columns, LANES):
        first, second = _median_of_rows(points, rows, 0, column), _median_of_rows(points, rows, 3, column)
        store(centre, column, _median(first, second, _median_of_rows(points, rows, 6, column)))
    for i in range(_SAMPLE):
        gaps = floats(0.0)
        for column in range(0, points.n_columns, LANES):
            gaps = maximum(gaps, absolute(coordinates(points, rows[i % len(rows)], column) - load(centre, column)))
        sizes[i] = largest(gaps)
    reach = 0.0
    for i in range(_SAMPLE):
        n_as_large = 0
        for other in range(_SAMPLE):
            n_as_large += sizes[other] >= sizes[i]
        reach = max(reach, 2 * sizes[i] if n_as_large > _SAMPLED_OUTLIERS else 0.0)
    reach, half_widths = reach or math.inf, floats(0.0)
    for column in range(0, points.n_columns, LANES):
        low = maximum(load(lows, column), load(centre, column) - reach) * 0.5
        high = minimum(load(highs, column), load(centre, column) + reach) * 0.5
        store(centre, column, low + high)
        half_widths = maximum(half_widths, high - low)
    return largest(half_widths)


@helper
def _median_of_rows(points: Points, rows: Int32s, first: int, column: int) -> Vector:
    one = coordinates(points, rows[first % len(rows)], column)
    other = coordinates(points, rows[(first + 1) % len(rows)], column)
    return _median(one, other, coordinates(points, rows[(first + 2) % len(rows)], column))


@helper
def _median(first: Vector, second: Vector, third: Vector) -> Vector:
    return maximum(minimum(first, second), minimum(maximum(first, second), third))
