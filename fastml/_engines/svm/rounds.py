"""One round on a large problem: choose a working set, find its square, and pass its changes on to all residuals.

Only rows whose β changed get their values against all others. If those are dear they are kept, in *slots*. A sum
takes its terms in the same order whether they were kept or not, so the cache changes no result.
"""

from fastml._core import cpu
from fastml._core.bits import lowest_bit
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Struct, invoke
from fastml._core.ordering import Heap, heap_pop, heap_push
from fastml._core.precision import Values, span_of
from fastml._core.rows import fused, widen
from fastml._core.simd import LANES, load, loader, mask_bits, store
from fastml._core.spans import prefetch
from fastml._core.threads import part_bounds
from fastml._engines.svm.functions import Function, fill
from fastml._engines.svm.sides import Side, extent_of_chunk
from fastml._engines.svm.steps import Dual, Square, find_gap, refresh_rates, set_beta

GROUP = 48  # So many rows' fresh values stay in the processor's cache until they are added up.
_STRIDE = cpu.REGISTER_BYTES  # The residuals that fill eight registers.
_load_stride = loader(_STRIDE)


class Spreading(Struct):
    """Subtracts some rows' values, each times its change, from the residuals of a right side."""

    function: Function
    right: Side
    residuals: Float64s
    n_changed: int
    changes: Float64s
    slots: Int32s  # Per change, or -1.
    is_missing: Int32s
    left: Side  # The missing rows.
    store: Values  # Each part's group, and then the slots.
    first_slot: int
    pitch: int
    n_parts: int
    starts: Int64s  # Work space per part.


class Round(Struct):
    dual: Dual
    spreading: Spreading
    number: int
    stamps: Int64s  # Per row, the last round in whose working set it was.
    slot_of: Int32s
    owners: Int32s  # Per slot.
    n_used: int
    hand: int  # The slot to look at next, for a row that has reached a limit.
    n_changes: int
    heap: Heap
    members: Int32s  # The working set, oldest first,
    inner: Dual  # as a problem,
    side: Side  # as a right side,
    square: Square
    missing_starts: Int64s  # and where the square's rows start for those that have no slot.


@helper
def _is_free(dual: Dual, i: int) -> bool:
    return dual.ups[i] == dual.downs[i]


@helper
def _take_extremes(job: Round, count: int, offsets: Float64s, sign: float, limit: float) -> None:
    """Add up to so many rows with the highest rates, times the sign, above the limit."""
    dual, heap, inner = job.dual, job.heap, job.inner
    for i in range(0, dual.size if count else 0, LANES):
        bits = mask_bits((load(dual.residuals, i) + load(offsets, i)) * sign > limit)
        while bits:
            row, bits = i + lowest_bit(bits), bits & bits - 1
            if job.stamps[row] != job.number:
                heap_push(heap, (dual.residuals[row] + offsets[row]) * sign, row)
                if heap.size > count:
                    heap_pop(heap)
                    limit = heap.priorities[0]
    for i in range(heap.size):
        job.members[inner.size + i], job.stamps[heap.items[i]] = heap.items[i], job.number
    inner.size, heap.size = inner.size + heap.size, 0


@kernel
def choose(job: Round, n_kept: int) -> None:
    """Keep the newest free members, as dropping all makes rounds undo each other, and add the worst violators."""
    dual, inner, members, left = job.dual, job.inner, job.members, job.spreading.left
    job.number, count = job.number + 1, 0
    for i in range(inner.size):
        members[count] = members[i]
        count += job.number == 1 or _is_free(dual, members[i])
    inner.size = min(count, n_kept)
    for i in range(inner.size):
        members[i] = members[count - inner.size + i]
        job.stamps[members[i]] = job.number
    _take_extremes(job, len(members) - inner.size >> 1, dual.ups, 1.0, dual.bottom)
    _take_extremes(job, len(members) - inner.size, dual.downs, -1.0, -dual.top)
    job.side.size, left.size = inner.size, 0
    for i in range(inner.size):
        row = members[i]
        inner.betas[i], inner.residuals[i], job.side.rows[i] = dual.betas[row], dual.residuals[row], dual.rows[row]
        inner.lows[i], inner.highs[i] = dual.lows[row], dual.highs[row]
        left.rows[left.size], job.missing_starts[left.size] = dual.rows[row], i * job.square.pitch
        left.size += job.slot_of[row] < 0
    refresh_rates(inner)


@kernel
def prepare_left(job: Spreading, part: int) -> None:
    start, stop = part_bounds(job.left.size, part, job.n_parts)
    invoke(job.function.prepare, job.function.frame, job.left, start, stop)


@helper
def _free_slot(job: Round) -> int:
    """Rows are not evicted just for being old: the free ones take turns, so the oldest is the next to be needed."""
    if job.n_used < len(job.owners):
        job.n_used += 1
        return job.n_used - 1
    for _ in range(min(job.n_used, 16)):
        job.hand = job.hand + 1 if job.hand + 1 < job.n_used else 0
        owner = job.owners[job.hand]
        if job.stamps[owner] != job.number and not _is_free(job.dual, owner):
            job.slot_of[owner] = -1
            return job.hand
    return -1


@kernel
def settle(job: Round) -> None:
    """Take over the working set's βs, and list the changes."""
    dual, spreading, left = job.dual, job.spreading, job.spreading.left
    spreading.n_changed = left.size = 0
    for i in range(job.inner.size):
        row, beta, count = job.members[i], job.inner.betas[i], spreading.n_changed
        if beta != dual.betas[row]:
            spreading.changes[count], spreading.is_missing[count] = beta - dual.betas[row], job.slot_of[row] < 0
            set_beta(dual, row, beta)
            if job.slot_of[row] < 0:
                left.rows[left.size], left.size = dual.rows[row], left.size + 1
                job.slot_of[row] = _free_slot(job) if _is_free(dual, row) else -1
                if job.slot_of[row] >= 0:
                    job.owners[job.slot_of[row]] = row
            spreading.slots[count], spreading.n_changed = job.slot_of[row], count + 1
    job.n_changes += spreading.n_changed


@kernel
def review(dual: Dual) -> None:
    find_gap(dual)


def _kernels(is_single: bool) -> tuple[Kernel, Kernel]:
    span = span_of[is_single]

    def fill_square(job: Round, part: int) -> None:
        spreading, side, square = job.spreading, job.side, job.square
        function, starts = spreading.function, spreading.starts[2 * part * len(job.members) :]
        for chunk in range(part, -(-side.size // side.chunk), spreading.n_parts):
            first, count = extent_of_chunk(side, chunk)
            invoke(function.arrange, function.frame, side, chunk)
            for row in range(0, spreading.left.size, GROUP):
                size = min(GROUP, spreading.left.size - row)
                for i in range(size):
                    starts[i] = job.missing_starts[row + i] + first
                fill(function, spreading.left, row, starts[:size], side, chunk, square.values)
            for i in range(side.size):
                if job.slot_of[job.members[i]] >= 0:
                    kept = span(spreading.store)[spreading.first_slot + job.slot_of[job.members[i]] * spreading.pitch :]
                    for j in range(first, first + count):
                        span(square.values)[i * square.pitch + j] = kept[job.members[j]]

    def spread(job: Spreading, part: int) -> None:
        right, capacity, n_chunks = job.right, len(job.changes), -(-job.right.size // job.right.chunk)
        starts = job.starts[2 * part * capacity :]
        fresh = job.starts[(2 * part + 1) * capacity :]
        values = span(job.store)
        for chunk in range(*part_bounds(n_chunks, part, job.n_parts)):
            (first, count), done, n_filled = extent_of_chunk(right, chunk), 0, 0
            while done < job.n_changed:
                stop, n_fresh = done, 0
                while stop < job.n_changed and n_fresh + job.is_missing[stop] <= GROUP:
                    in_slot = job.first_slot + job.slots[stop] * job.pitch + first
                    starts[stop] = in_slot if job.slots[stop] >= 0 else (part * GROUP + n_fresh) * right.chunk
                    fresh[n_fresh], n_fresh, stop = starts[stop], n_fresh + job.is_missing[stop], stop + 1
                fill(job.function, job.left, n_filled, fresh[:n_fresh], right, chunk, job.store)
                for j in range(0, count, _STRIDE):
                    residuals = _load_stride(job.residuals, first + j)
                    for i in range(done, stop):
                        for line in range(0, _STRIDE if job.slots[i] >= 0 else 0, 16 if is_single else 8):
                            prefetch(values, starts[i] + j + 128 + line)
                        residuals = fused(widen(_load_stride(values, starts[i] + j)), -job.changes[i], residuals)
                    store(job.residuals, first + j, residuals)
                done, n_filled = stop, n_filled + n_fresh

    return Kernel(fill_square, variant=str(is_single)), Kernel(spread, variant=str(is_single))


KERNELS = {is_single: _kernels(is_single) for is_single in (False, True)}
