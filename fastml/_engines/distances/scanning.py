"""Searching blocks: the tile rules out most rows, and the rest are measured.

A group of queries that lie together goes through the blocks as one. Each query starts in its own
block, where the rows that it meets soon make its limit tight.
"""

import math
from typing import Any

import numpy as np

from fastml._core import words
from fastml._core.bits import count_bits, first_lanes, lowest_bit
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Records, Routine, Struct, as_records, invoke
from fastml._core.simd import LANES, floats, ints, lane_numbers, load, mask_bits, maximum, padded, store, store_packed
from fastml._engines.distances.blocks import BLOCK_ROWS, Blocks, box_of, code_blocks
from fastml._engines.distances.codes import (
    BYTES,
    FLOATS,
    MAX_COLUMNS,
    ROW_ENCODERS,
    SHORTS,
    WIDTH,
    Note,
    distance_of,
    last_key_within,
)
from fastml._engines.distances.collecting import Collector, Request, close_slot, is_wanted, offer, open_slot
from fastml._engines.distances.metrics import CHEBYSHEV, EUCLIDEAN, Metric, add_gaps, reach_of, total_of
from fastml._engines.distances.points import coordinates, prefetch_row
from fastml._engines.distances.selecting import cut_for
from fastml._engines.distances.splitting import Splits, locate
from fastml._engines.distances.tile import HEIGHT, OPERATIONS, load_lanes, new_tile, six_rows

_CHUNK_WORDS = 1 << 15  # Panels are met this much at a time, to stay in the cache for the next six queries.
_MAX_PANELS = BLOCK_ROWS // WIDTH
_KEY_PITCH = BLOCK_ROWS + 16
_FIRST_CHUNK = 1024
_OFFERED_AT_ONCE = 32  # The limit that these leave can then rule out the next.
_MAX_DEFERRED, _WORTH_DEFERRING = 1024, 100  # Rows per query, and columns.


class _Desk(Struct):
    homes: Int32s  # Per slot: its own block,
    codes: Int32s  # and the query in the current block's frame.
    notes: Records[Note]
    active: Int32s  # The slots that the current block may serve.
    last_keys: Int32s  # For six of those: the largest key of interest,
    masks: Int64s  # the lanes of each panel that pass,
    keys: Int32s  # and if asked, all keys.
    rows: Int32s
    stops: Int64s
    n_deferred: Int32s  # Per slot: rows that only the codes' error lets pass,
    deferred_rows: Int32s
    deferred_bounds: Float64s  # and how near each could be.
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
    measure: Routine


def coarsest_precision(metric: Metric, n_columns: int) -> int:
    whole = BYTES if words.HAS_BYTE_PRODUCTS and metric.norm != CHEBYSHEV else SHORTS
    return whole if n_columns <= MAX_COLUMNS[whole] else FLOATS


class BlockIndex:
    """For dense rows under any metric."""

    n_slots = 40 * HEIGHT

    def __init__(self, splits: Splits, metric: Metric, precision: int, n_threads: int) -> None:
        self.splits, self.metric, self.precision, self.kernel = splits, metric, precision, _scan
        self._blocks = code_blocks(splits, precision, metric.norm, n_threads)

    def new_job(self, request: Request, n_parts: int, n_slots: int) -> Any:
        form = self._blocks.form
        n_deferrable = (
            _MAX_DEFERRED if self.precision == BYTES and self.splits.points.n_columns >= _WORTH_DEFERRING else 0
        )
        desks = [
            _Desk(
                homes=padded(n_slots, "i4"),
                codes=padded(n_slots * form.pitch, "i4"),
                notes=np.zeros(n_slots + LANES, Note.dtype()),
                active=padded(n_slots, "i4"),
                last_keys=padded(HEIGHT, "i4"),
                masks=padded(HEIGHT * _MAX_PANELS, "i8"),
                rows=np.empty(HEIGHT * BLOCK_ROWS, "i4"),
                keys=padded(HEIGHT * _KEY_PITCH, "i4"),
                stops=padded(HEIGHT + 1, "i8"),
                n_deferred=padded(n_slots, "i4"),
                deferred_rows=np.empty(n_slots * n_deferrable, "i4"),
                deferred_bounds=np.empty(n_slots * n_deferrable),
                panels=padded(_MAX_PANELS, "i4"),
                distances=padded(BLOCK_ROWS, "f8"),
            )
            for _ in range(n_parts)
        ]
        job = _Scan(
            index=self._blocks,
            metric=self.metric,
            request=request,
            desks=as_records(desks),
            visit=_visit,
            measure=_measure,
        )
        job.encode, job.screen = ROW_ENCODERS[form.precision, form.norm], _SCREENS[form.precision, form.norm]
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
            query, node = locate(splits, request.queries, request.order[request.start + start + slot])
            open_slot(collector, slot, query)
            desk.homes[slot], desk.n_deferred[slot] = node - splits.n_leaves, 0
        first = 0
        for slot in range(size):
            if slot + 1 == size or desk.homes[slot + 1] != desk.homes[slot]:
                invoke(job.visit, job, part, desk.homes[slot], first, slot + 1, True)
                first = slot + 1
        for turn in range(splits.n_leaves if size else 0):  # The nearest relatives come first.
            invoke(job.visit, job, part, desk.homes[size >> 1] ^ turn, 0, size, False)
        for slot in range(size):
            _measure_deferred(job, collector, desk, slot)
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
        stop = min(start + (min(n_met, most) or max(_FIRST_CHUNK, 16 * collector.k & -WIDTH)), end)
        for first in range(0, n_active, HEIGHT):
            _search_chunk(job, part, desk.active[first : min(first + HEIGHT, n_active)], block, start, stop)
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
def _search_chunk(job: _Scan, part: int, slots: Int32s, block: int, start: int, stop: int) -> None:
    collector, desk = job.collectors[part], job.desks[part]
    index, size, n_needed = job.index, stop - start, collector.k + job.request.skips_own
    is_first = collector.k > 0 and collector.limits[slots[0]] == math.inf and size > 2 * n_needed
    defers, rows = collector.k > 0 and len(desk.deferred_rows) > 0, index.rows[start:stop]
    for i in range(len(slots)):
        desk.last_keys[i] = _last_key(job, collector, desk, slots[i], block)
    panels = index.panels[start * (index.form.n_words + 1) :]
    invoke(job.screen, job, desk, slots, panels, (size + WIDTH - 1) // WIDTH, is_first or defers)
    for i in range(len(slots)):
        masks, keys, first = desk.masks[i * _MAX_PANELS :], desk.keys[i * _KEY_PITCH :], desk.stops[i]
        if is_first:  # The rows with the lowest keys give a limit, which few of the others can then pass.
            store(keys, size, ints(keys[0]))
            cut = int(cut_for(keys, size, n_needed, 4 + (n_needed >> 2))[0])
            _mask_between(keys, size, -(2**31), cut, masks)
            invoke(
                job.measure,
                job,
                collector,
                desk,
                slots[i],
                desk.rows[first : _list_lanes(desk, masks, size, first)],
                rows,
            )
            _mask_between(keys, size, cut, _last_key(job, collector, desk, slots[i], block), masks)
        if collector.limits[slots[i]] == 0:  # Among many duplicates, only lower rows can still count.
            for lane in range(0, size, WIDTH):
                masks[lane // WIDTH] &= mask_bits(load_lanes(index.rows, start + lane) < collector.last_rows[slots[i]])
        last = _list_lanes(desk, masks, size, first)
        if defers:
            last = first + _defer(job, part, slots[i], block, desk.rows[first:last], keys, rows)
        for listed in range(first, min(last, first + 8)):
            prefetch_row(index.splits.points, rows[desk.rows[listed]])
        desk.stops[i + 1] = last
    for i in range(len(slots)):
        if desk.stops[i] < desk.stops[i + 1]:
            invoke(job.measure, job, collector, desk, slots[i], desk.rows[desk.stops[i] : desk.stops[i + 1]], rows)


@helper
def _last_key(job: _Scan, collector: Collector, desk: _Desk, slot: int, block: int) -> int:
    reach = reach_of(job.metric, collector.limits[slot]) * job.index.frames[block].scale
    return last_key_within(job.index.form, reach, desk.notes[slot], job.index.blocks[block].error)


@helper
def _mask_between(keys: Int32s, size: int, above: int, last: int, masks: Int64s) -> None:
    for first in range(0, size, WIDTH):
        masks[first // WIDTH] = mask_bits((load_lanes(keys, first) > above) & (load_lanes(keys, first) <= last))


@helper
def _list_lanes(desk: _Desk, masks: Int64s, size: int, n_listed: int) -> int:
    """Append the places in the chunk that pass to `desk.rows`; return its new length."""
    n_hit, n_panels = 0, (size + WIDTH - 1) // WIDTH
    masks[n_panels - 1] &= first_lanes(size - (n_panels - 1) * WIDTH)
    for first in range(0, n_panels, LANES):
        hit = mask_bits(load(masks, first) != 0) & first_lanes(min(n_panels - first, LANES))
        store_packed(desk.panels, n_hit, lane_numbers() + first, hit)
        n_hit += count_bits(hit)
    for i in range(n_hit):
        mask = masks[desk.panels[i]]
        while mask:
            desk.rows[n_listed] = desk.panels[i] * WIDTH + lowest_bit(mask)
            n_listed, mask = n_listed + 1, mask & mask - 1
    return n_listed


@kernel
def _measure(job: _Scan, collector: Collector, desk: _Desk, slot: int, places: Int32s, rows: Int32s) -> None:
    """Offer the rows at some places, which are spoilt."""
    for i in range(len(places)):
        places[i] = rows[places[i]]
    query, points = collector.queries[slot], job.index.splits.points
    invoke(job.metric.measure, job.metric, job.request.queries, query, points, places, desk.distances)
    for first in range(0, len(places), _OFFERED_AT_ONCE):
        offer(collector, slot, desk.distances[first:], places[first : first + _OFFERED_AT_ONCE])
    desk.n_measured += len(places)


@helper
def _defer(job: _Scan, part: int, slot: int, block: int, places: Int32s, keys: Int32s, rows: Int32s) -> int:
    """Keep the places that are likely to count, and return their number. The final limit will rule out most others."""
    collector, desk = job.collectors[part], job.desks[part]
    form, note, scale, n_kept = job.index.form, desk.notes[slot], job.index.frames[block].scale, 0
    reach, error = reach_of(job.metric, collector.limits[slot]) * scale, note.error + job.index.blocks[block].error
    for i in range(len(places)):
        place, count = places[i], desk.n_deferred[slot]
        distance, entry = distance_of(form, keys[place], note), slot * _MAX_DEFERRED + count
        is_deferred = (distance > reach) & (count + 1 < _MAX_DEFERRED)  # The last entry takes the unwanted writes.
        desk.deferred_rows[entry] = rows[place]
        desk.deferred_bounds[entry] = (distance * (2 - form.leeway) - error) / scale
        places[n_kept], n_kept, desk.n_deferred[slot] = place, n_kept + (not is_deferred), count + is_deferred
    return n_kept


@helper
def _measure_deferred(job: _Scan, collector: Collector, desk: _Desk, slot: int) -> None:
    reach, count = reach_of(job.metric, collector.limits[slot]), 0
    for entry in range(slot * _MAX_DEFERRED, slot * _MAX_DEFERRED + desk.n_deferred[slot]):
        desk.rows[count] = entry
        count += desk.deferred_bounds[entry] <= reach
    if count:
        invoke(job.measure, job, collector, desk, slot, desk.rows[:count], desk.deferred_rows)


def _screener(precision: int, norm: int) -> Kernel:
    tile = new_tile(precision, norm)

    def screen(job: _Scan, desk: _Desk, slots: Int32s, panels: Int32s, n_panels: int, keeps_keys: bool) -> None:
        n_words, rows = job.index.form.n_words, six_rows(desk.codes, job.index.form.pitch, slots)
        for panel in range(n_panels):
            lanes = panels[panel * WIDTH * (n_words + 1) :]
            if len(slots) == 1:  # The compiler drops the rows that go unused.
                _note_keys(desk, 0, panel, tile(rows, lanes, WIDTH, n_words, 0)[0], keeps_keys)
            else:
                keys = tile(rows, lanes, WIDTH, n_words, 0)
                for i in range(HEIGHT):
                    _note_keys(desk, i, panel, keys[i], keeps_keys)

    return Kernel(screen, variant=f"{precision}_{norm}")


@helper
def _note_keys(desk: _Desk, i: int, panel: int, keys: Any, keeps_keys: bool) -> None:
    desk.masks[i * _MAX_PANELS + panel] = mask_bits(keys <= desk.last_keys[i])
    if keeps_keys:
        store(desk.keys, i * _KEY_PITCH + panel * WIDTH, keys)


_SCREENS = {key: _screener(*key) for key in OPERATIONS}
