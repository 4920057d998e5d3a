"""Searching blocks: the tile rules out most rows, and the rest are measured.

A group of queries that lie together goes through the blocks as one. Each query starts in its own
block, where the rows that it meets soon make its limit tight.
"""

from typing import Any

import numpy as np

from fastml._core import words
from fastml._core.bits import count_bits, lowest_bit
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Records, Routine, Struct, as_records, invoke
from fastml._core.simd import LANES, floats, lane_numbers, load, mask_bits, maximum, padded, store_packed
from fastml._engines.distances.blocks import BLOCK_ROWS, Blocks, box_of, code_blocks
from fastml._engines.distances.codes import BYTES, FLOATS, MAX_COLUMNS, ROW_ENCODERS, SHORTS, Note, last_key_within
from fastml._engines.distances.collecting import Collector, Request, close_slot, is_wanted, offer, open_slot
from fastml._engines.distances.metrics import EUCLIDEAN, Metric, add_gaps, reach_of, total_of
from fastml._engines.distances.points import coordinates, prefetch_row
from fastml._engines.distances.splitting import Splits, leaf_of
from fastml._engines.distances.tile import HEIGHT, OPERATIONS, WIDTH, new_tile, six_rows

_CHUNK_WORDS = 1 << 15  # Panels are met this much at a time, to stay in the cache for the next six queries.
_MAX_PANELS = BLOCK_ROWS // WIDTH


class _Desk(Struct):
    homes: Int32s  # Per slot: its own block,
    codes: Int32s  # and the query in the current block's frame.
    notes: Records[Note]
    active: Int32s  # The slots that the current block may serve.
    last_keys: Int32s  # For six of those: the largest key of interest,
    masks: Int64s  # the lanes of each panel that pass,
    rows: Int32s  # and their rows.
    stops: Int64s
    panels: Int32s  # Those with any lane that passes.
    distances: Float64s
    n_measured: int


class _Scan(Struct):
    index: Blocks
    metric: Metric
    request: Request
    collectors: Records[Collector]
    desks: Records[_Desk]
    encode: Routine
    screen: Routine
    visit: Routine


def coarsest_precision(metric: Metric, n_columns: int) -> int:
    whole = BYTES if words.HAS_BYTE_PRODUCTS else SHORTS
    return whole if metric.norm == EUCLIDEAN and n_columns <= MAX_COLUMNS[whole] else FLOATS


class BlockIndex:
    """For dense rows under any metric."""

    n_slots = 40 * HEIGHT

    def __init__(self, splits: Splits, metric: Metric, precision: int, n_threads: int) -> None:
        self.splits, self.metric, self.precision, self.kernel = splits, metric, precision, _scan
        self._blocks = code_blocks(splits, precision, metric.norm, n_threads)

    def new_job(self, request: Request, n_parts: int, n_slots: int) -> Any:
        form = self._blocks.form
        desks = [
            _Desk(
                homes=padded(n_slots, "i4"),
                codes=padded(n_slots * form.pitch, "i4"),
                notes=np.zeros(n_slots + LANES, Note.dtype()),
                active=padded(n_slots, "i4"),
                last_keys=padded(HEIGHT, "i4"),
                masks=padded(HEIGHT * _MAX_PANELS, "i8"),
                rows=np.empty(HEIGHT * BLOCK_ROWS, "i4"),
                stops=padded(HEIGHT + 1, "i8"),
                panels=padded(_MAX_PANELS, "i4"),
                distances=np.empty(BLOCK_ROWS),
            )
            for _ in range(n_parts)
        ]
        job = _Scan(index=self._blocks, metric=self.metric, request=request, desks=as_records(desks), visit=_visit)
        job.encode, job.screen = ROW_ENCODERS[form.precision], _SCREENS[form.precision, form.norm]
        return job


@kernel
def _scan(job: _Scan, part: int) -> None:
    request, collector, desk, splits = job.request, job.collectors[part], job.desks[part], job.index.splits
    n_queries, capacity = request.stop - request.start, len(desk.notes) - LANES
    n_groups = -(-n_queries // (capacity * request.n_parts)) * request.n_parts
    for group in range(part, n_groups, request.n_parts):
        start = n_queries * group // n_groups
        size = n_queries * (group + 1) // n_groups - start
        for slot in range(size):
            open_slot(collector, slot, request.order[request.start + start + slot])
            desk.homes[slot] = leaf_of(splits, request.queries, collector.queries[slot])
        first = 0
        for slot in range(size):
            if slot + 1 == size or desk.homes[slot + 1] != desk.homes[slot]:
                invoke(job.visit, job, part, desk.homes[slot], first, slot + 1, True)
                first = slot + 1
        for turn in range(splits.n_leaves if size else 0):  # The nearest relatives come first.
            invoke(job.visit, job, part, desk.homes[size >> 1] ^ turn, 0, size, False)
        for slot in range(size):
            close_slot(collector, slot)


@kernel
def _visit(job: _Scan, part: int, block: int, first_slot: int, stop_slot: int, is_home: bool) -> None:
    index, collector, desk, n_active = job.index, job.collectors[part], job.desks[part], 0
    for slot in range(first_slot, stop_slot):
        if (desk.homes[slot] == block) == is_home and _is_within_reach(job, collector, slot, block):
            code, query = desk.codes[slot * index.form.pitch :], collector.queries[slot]
            invoke(job.encode, index.form, index.frames[block], job.request.queries, query, code, desk.notes[slot])
            desk.active[n_active], n_active = slot, n_active + 1
    start, end = index.splits.starts[block], index.splits.starts[block + 1]
    most = max(_CHUNK_WORDS // index.form.n_words & -WIDTH, WIDTH)
    while start < end and n_active:
        # While few rows have been met, limits still fall quickly.
        n_met = start - index.splits.starts[block] if is_home and collector.k else most
        stop = min(start + min(max(n_met, WIDTH), most), end)
        for first in range(0, n_active, HEIGHT):
            _search_chunk(job, collector, desk, desk.active[first : min(first + HEIGHT, n_active)], block, start, stop)
        start = stop


@helper
def _is_within_reach(job: _Scan, collector: Collector, slot: int, block: int) -> bool:
    (lows, highs), queries, norm, totals = box_of(job.index, block), job.request.queries, job.metric.norm, floats(0.0)
    for column in range(0, queries.n_columns, LANES):
        values = coordinates(queries, collector.queries[slot], column)
        gaps = maximum(maximum(load(lows, column) - values, values - load(highs, column)), floats(0.0))
        totals = add_gaps(totals, gaps, norm)
    reach = reach_of(job.metric, collector.limits[slot])
    is_near = total_of(totals, norm) <= (reach * reach if norm == EUCLIDEAN else reach)
    return is_near and is_wanted(collector, slot, 0.0, job.index.blocks[block].first_row)


@helper
def _search_chunk(
    job: _Scan, collector: Collector, desk: _Desk, slots: Int32s, block: int, start: int, stop: int
) -> None:
    index, metric, points, n_panels = (
        job.index,
        job.metric,
        job.index.splits.points,
        (stop - start + WIDTH - 1) // WIDTH,
    )
    for i in range(len(slots)):
        reach = reach_of(metric, collector.limits[slots[i]]) * index.frames[block].scale
        desk.last_keys[i] = last_key_within(index.form, reach, desk.notes[slots[i]], index.blocks[block].error)
    invoke(job.screen, job, desk, slots, index.panels[start * (index.form.n_words + 1) :], n_panels)
    for i in range(len(slots)):
        masks = desk.masks[i * _MAX_PANELS :]
        if stop % WIDTH:
            masks[n_panels - 1] &= (1 << stop % WIDTH) - 1
        desk.stops[i + 1] = _list_rows(desk, masks, n_panels, index.rows[start:], desk.stops[i])
    for i in range(min(desk.stops[len(slots)], 32)):
        prefetch_row(points, desk.rows[i])
    for i in range(len(slots)):
        slot, rows = slots[i], desk.rows[desk.stops[i] : desk.stops[i + 1]]
        if len(rows):
            invoke(metric.measure, metric, job.request.queries, collector.queries[slot], points, rows, desk.distances)
            _offer_all(collector, slot, desk.distances, rows)
            desk.n_measured += len(rows)


@helper
def _offer_all(collector: Collector, slot: int, distances: Float64s, rows: Int32s) -> None:
    n_near, limit = 0, collector.limits[slot]
    for i in range(len(rows)):  # Many fail, at random: drop those without a branch.
        distance = distances[i]
        distances[n_near], rows[n_near] = distance, rows[i]
        n_near += distance <= limit
    for i in range(n_near):
        offer(collector, slot, distances[i], rows[i])


@helper
def _list_rows(desk: _Desk, masks: Int64s, n_panels: int, rows: Int32s, n_listed: int) -> int:
    n_hit = 0
    for first in range(0, n_panels, LANES):
        hit = mask_bits(load(masks, first) != 0) & (1 << min(n_panels - first, LANES)) - 1
        store_packed(desk.panels, n_hit, lane_numbers() + first, hit)
        n_hit += count_bits(hit)
    for i in range(n_hit):
        mask = masks[desk.panels[i]]
        while mask:
            desk.rows[n_listed] = rows[desk.panels[i] * WIDTH + lowest_bit(mask)]
            n_listed, mask = n_listed + 1, mask & mask - 1
    return n_listed


def _screener(precision: int, norm: int) -> Kernel:
    tile = new_tile(precision, norm, WIDTH)

    def screen(job: _Scan, desk: _Desk, slots: Int32s, panels: Int32s, n_panels: int) -> None:
        n_words, last_keys = job.index.form.n_words, desk.last_keys
        rows = six_rows(desk.codes, job.index.form.pitch, slots)
        for panel in range(n_panels):
            keys, masks = tile(rows, panels[panel * WIDTH * (n_words + 1) :], n_words), desk.masks[panel:]
            for i in range(HEIGHT):
                masks[i * _MAX_PANELS] = mask_bits(keys[i] <= last_keys[i])

    return Kernel(screen, variant=f"{precision}_{norm}")


_SCREENS = {key: _screener(*key) for key in OPERATIONS}
