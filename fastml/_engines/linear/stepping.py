"""An epoch of stochastic or mini-batch gradient descent, for one *learner* per score.

A learner's coefficients are `scale * coef`, so that the L2 penalty costs one product per step. Their sum over the
averaged steps is `scale_sum * coef + lag`. The L1 penalty is cumulative (Tsuruoka, Tsujii and Ananiadou, 2009).
A step thus touches only the columns that its rows have.
"""

import itertools
import math
from typing import Any

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.losses import LINEAR_LOSSES, Loss
from fastml._core.memory import Float64s, Int64s, Records, Struct, invoke
from fastml._core.random import below, random_bits
from fastml._core.rows import fused, load_floats, round_up, widen
from fastml._core.simd import (
    LANES,
    Vector,
    absolute,
    floats,
    lane_numbers,
    lane_of,
    load,
    maximum,
    minimum,
    store,
    sum_of,
    to_floats,
    where,
    with_lane,
)
from fastml._core.spans import prefetch
from fastml._core.vector_math import exp, log
from fastml._engines.linear.blocks import (
    LONGEST_FETCHED,
    Block,
    Source,
    entries_of,
    entry_at,
    fetch,
    fetch_sparse_row,
    or_else,
    sparse_dot,
)

SCHEDULES = ["constant", "adaptive", "optimal", "invscaling", "pa1", "pa2"]
_ADAPTIVE, _OPTIMAL, _PA1 = (SCHEDULES.index(name) for name in ("adaptive", "optimal", "pa1"))
# Layouts. Narrow rows are read into a block several at a time, and wide ones singly. Floats can be used where they lie.
SPARSE, NARROW, WIDE, SINGLES, DOUBLES = LAYOUTS = range(5)
ROWS_AT_ONCE = LANES
_RATES, _TARGETS, _WEIGHTS, N_PREPARED = range(0, 4 * LANES, LANES)  # Places in a block's `sums`.
_LEAST_SCALE = 1e-4
_STEPS_BEFORE_DECAY = 100


class Learner(Struct):
    coef: Float64s  # In whole vectors, as are the next two.
    lag: Float64s
    paid: Float64s  # The L1 penalty that each has had,
    owed: float  # and that it would have had without stopping at zero.
    scale: float
    scale_sum: float
    intercept: float
    intercept_sum: float
    n_seen: float  # Rows so far, from 1.
    rate: float  # `eta0`
    label: float  # For a classifier: the class that it tells from the others,
    own_weight: float  # and the weights of the two sides.
    other_weight: float
    objective: float  # The last epoch's.


class Epoch(Struct):
    source: Source  # Its rows are in the order to take them.
    targets: Float64s  # Per row of X, as is the next.
    weights: Float64s
    is_classifier: bool
    other_target: float  # For rows of other classes. The own class's is 1.
    epsilon: float
    l1: float
    l2: float
    schedule: int
    alpha: float
    head_start: float  # The rows that the optimal schedule counts as seen.
    power: float
    batch_size: int
    spread: float  # If set, a batch's step is held to what the largest eigenvalue of its products allows.
    curvature: float  # Of a quadratic loss, if rows are to be kept from overshooting.
    is_absolute: bool  # Then that is divided by the error.
    intercept_share: float  # Of the rate.
    average_from: float
    learners: Records[Learner]
    waiting: Int64s
    blocks: Records[Block]  # Per part. `scores` are a batch's slopes and reaches, and `sums` are `_prepare`'s.


@kernel
def shuffle(rows: Int64s, seed: int) -> None:
    for i in range(1, len(rows)):
        other = below(i + 1, random_bits(seed, i))
        rows[i], rows[other] = rows[other], rows[i]


def _runner(loss: Loss, is_plain: bool, layout: int) -> Kernel:
    """A *plain* epoch takes rows one by one, without an L1 penalty. Knowing that drops most branches."""
    terms = loss.terms

    def run_epoch(job: Epoch, part: int) -> None:
        n_rows, block, loaded = job.source.n_rows, job.blocks[part], -1
        # The learners take turns on rows that are read once for all of them.
        stretch = ROWS_AT_ONCE if is_plain and layout not in (SPARSE, WIDE) else n_rows
        for start in range(0, n_rows, stretch):
            for index in range(part, len(job.waiting), len(job.blocks)):
                learner, rows = job.learners[job.waiting[index]], (start, min(start + stretch, n_rows))
                loaded = _learn(job, learner, block, rows, loaded, terms, (is_plain, layout))
        for index in range(part, len(job.waiting), len(job.blocks)):
            _end_epoch(job, job.learners[job.waiting[index]])

    return Kernel(run_epoch, variant=f"{loss.name}_{is_plain}_{layout}")


RUNNERS = {
    (name, *form): _runner(loss, *form)
    for name, loss in LINEAR_LOSSES.items()
    for form in itertools.product((False, True), LAYOUTS)
}


@helper
def _learn(
    job: Epoch, learner: Learner, block: Block, rows: tuple[int, int], loaded: int, terms: Any, form: tuple[bool, int]
) -> int:
    """Step through a range of rows. `loaded` numbers the rows at hand, before and as returned."""
    (start, stop), (is_plain, layout), first_seen = rows, form, learner.n_seen - rows[0]
    batch_size = 1 if is_plain else job.batch_size
    total = learner.objective if start else 0.0
    fetches = layout == NARROW and not (is_plain and loaded == start // ROWS_AT_ONCE)  # Once for all.
    for first in range(start, stop, batch_size):
        count = 1 if is_plain else min(batch_size, stop - first)
        losses = squares = rates = slope = reach = 0.0
        for i in range(first, first + count):
            loaded = _load(job, block, i, layout) if i // ROWS_AT_ONCE != loaded else loaded
            if fetches:
                fetch(job.source, i + 2 * ROWS_AT_ONCE, 1, 0, 1)
            if i % ROWS_AT_ONCE == 0:
                _prepare(job, learner, block, i, first_seen + i)
            weight, loss, slope, reach = _derive(job, learner, block, i, terms, layout)
            losses, squares, slope = losses + weight * loss, squares + weight * slope * slope, weight * slope
            rates += block.sums[_RATES + i % ROWS_AT_ONCE]
            if not is_plain:
                block.scores[2 * (i - first)], block.scores[2 * (i - first) + 1] = slope, reach
        total = total + losses
        rate = rates if is_plain else _batch_rate(job, learner, rates, count, losses / squares if job.spread else 0.0)
        learner.scale *= max(1 - job.l2 * rate, 0.0)
        if learner.scale < _LEAST_SCALE:
            _fold(learner)
        share = -1.0 if job.schedule >= _PA1 else -rate / count if count > 1 else -rate
        for i in range(first, first + count):
            if not is_plain:
                loaded = _load(job, block, i, layout) if i // ROWS_AT_ONCE != loaded else loaded
                slope, reach = block.scores[2 * (i - first)], block.scores[2 * (i - first) + 1]
            if -share * reach > 2 - (count > 1):  # The row would end up worse off, and such steps feed each other.
                slope /= -share * reach
            if slope:
                _add_row(job, learner, block, i, share * slope, layout)
        if not is_plain and job.l1:
            learner.owed += job.l1 * rate
            for i in range(first + count - 1 if layout != SPARSE else first, first + count):
                _pay_l1(job, learner, i, layout)
        learner.n_seen += count
        n_averaged = min(learner.n_seen - job.average_from, count)
        if n_averaged > 0:
            learner.scale_sum += learner.scale * n_averaged
            learner.intercept_sum += learner.intercept * n_averaged
    learner.objective = total
    return loaded


@helper
def _end_epoch(job: Epoch, learner: Learner) -> None:
    """Turn the sum of the losses into the objective."""
    _fold(learner)
    sizes = squared = floats(0.0)
    for column in range(0, job.source.n_columns, LANES):
        values = load(learner.coef, column)
        sizes, squared = sizes + absolute(values), squared + values * values
    penalty = (job.l1 * sum_of(sizes) + job.l2 * sum_of(squared) / 2) * (job.schedule < _PA1)
    learner.objective = learner.objective / job.source.n_rows + penalty


@helper
def _load(job: Epoch, block: Block, i: int, layout: int) -> int:
    """Read the rows around the i-th, and start to fetch the next ones' targets; return their number."""
    source, first = job.source, i & -ROWS_AT_ONCE
    if layout == NARROW:
        invoke(block.read, source, block, first, min(ROWS_AT_ONCE, source.n_rows - first))
    for coming in range(first + ROWS_AT_ONCE, min(first + 2 * ROWS_AT_ONCE, source.n_rows)):
        prefetch(job.targets, source.rows[coming])
        prefetch(job.weights, source.rows[coming] * (len(job.weights) > 0))
    return i // ROWS_AT_ONCE


@helper
def _doubles_of(job: Epoch, block: Block, i: int, layout: int, is_at_hand: bool) -> tuple[Float64s, int]:
    """Return a dense row's values, and how many to read."""
    if layout == DOUBLES:
        return _own_row(job.source, job.source.float64s, i)
    if layout == WIDE and not is_at_hand:
        invoke(block.read, job.source, block, i, 1)
    return block.values[0 if layout == WIDE else i % ROWS_AT_ONCE * block.row_pitch :], round_up(job.source.n_columns)


@helper
def _own_row(source: Source, values: Any, i: int) -> tuple[Any, int]:
    return values[source.rows[i] * source.row_step :], source.n_columns


@helper
def _dense_products(source: Source, row: Any, coef: Float64s, coming: int, needs_square: bool) -> tuple[float, float]:
    """Return a row's with the coefficients and with itself. Meanwhile the `coming` row is fetched, unless it is -1."""
    (values, size), even, odd, squares = row, floats(0.0), floats(0.0), floats(0.0)
    for column in range(0, size & -LANES, LANES):
        if coming >= 0:
            prefetch(source.memory, (coming * source.row_step + column) * source.item_size)
        even, odd = odd, fused(widen(load(values, column)), load(coef, column), even)
    if size & LANES - 1:
        even = fused(load_floats(values, size & -LANES, size & LANES - 1), load(coef, size & -LANES), even)
    for column in range(0, source.n_columns if needs_square else 0, LANES):
        some = load_floats(values, column, source.n_columns - column)
        squares = fused(some, some, squares)
    return sum_of(even + odd), sum_of(squares)


@helper
def _add_dense(row: Any, learner: Learner, factor: float) -> None:
    _add_multiple(row, factor, learner.coef)
    if learner.scale_sum:
        _add_multiple(row, -factor * learner.scale_sum, learner.lag)


@helper
def _add_multiple(row: Any, factor: float, sums: Float64s) -> None:
    (values, size), whole = row, row[1] & -LANES
    for column in range(0, whole, LANES):
        store(sums, column, fused(widen(load(values, column)), factor, load(sums, column)))
    if whole < size:
        store(sums, whole, fused(load_floats(values, whole, size - whole), factor, load(sums, whole)))


@helper
def _prepare(job: Epoch, learner: Learner, block: Block, first: int, n_seen: float) -> None:
    """Leave the next rows' rates, targets and weights in the block. Row by row, the class would take a branch."""
    targets = weights = floats(1.0)
    for lane in range(ROWS_AT_ONCE):
        row = job.source.rows[min(first + lane, job.source.n_rows - 1)]
        targets = with_lane(targets, lane, job.targets[row])
        weights = with_lane(weights, lane, or_else(job.weights, row, 1.0))
    if job.is_classifier:
        weights = weights * where(targets == learner.label, floats(learner.own_weight), learner.other_weight)
        targets = where(targets == learner.label, floats(1.0), job.other_target)
    store(block.sums, _RATES, _rates(job, learner, n_seen))
    store(block.sums, _TARGETS, targets)
    store(block.sums, _WEIGHTS, weights)


@helper
def _rates(job: Epoch, learner: Learner, n_seen: float) -> Vector:
    """Return the learning rates of the next rows."""
    counts = to_floats(lane_numbers()) + n_seen
    if job.schedule == _OPTIMAL:
        return 1.0 / ((counts + (job.head_start - 1)) * job.alpha)
    return exp(log(counts) * -job.power) * learner.rate if job.schedule == _OPTIMAL + 1 else floats(learner.rate)


@helper
def _batch_rate(job: Epoch, learner: Learner, rates: float, count: int, loss_per_square: float) -> float:
    """Return what the batch's mean gradient is multiplied by.

    A fixed rate is taken as it is. A falling one is the sum of the rows' own, but at most what the loss's curvature
    allows. As in Polyak's step, that is judged by the losses and the slopes, and so holds for losses with kinks too.
    """
    if job.schedule <= _ADAPTIVE:
        return learner.rate
    if not 0 < loss_per_square < math.inf:
        return min(rates, 1 / job.spread) if job.spread else rates
    decay = math.sqrt(1 + learner.n_seen / (_STEPS_BEFORE_DECAY * job.batch_size))
    return min(rates, 2 * loss_per_square * count / (job.spread * decay * job.batch_size))


@helper
def _derive(job: Epoch, learner: Learner, block: Block, i: int, terms: Any, layout: int) -> tuple[float, ...]:
    """Return a row's weight, loss and slope, and its *reach*: how much of its error a step at rate 1 takes away."""
    source, lane = job.source, i % ROWS_AT_ONCE
    target, weight = block.sums[_TARGETS + lane], block.sums[_WEIGHTS + lane]
    total = square = 0.0
    needs_square = job.schedule >= _PA1 or job.curvature > 0
    fetches = layout >= WIDE and source.row_bytes <= LONGEST_FETCHED
    coming = source.rows[min(i + 1, source.n_rows - 1)] if fetches else -1
    if layout == SINGLES:
        singles = _own_row(source, source.float32s, i)
        total, square = _dense_products(source, singles, learner.coef, coming, needs_square)
    elif layout != SPARSE:
        doubles = _doubles_of(job, block, i, layout, False)
        total, square = _dense_products(source, doubles, learner.coef, coming, needs_square)
    else:
        fetch_sparse_row(source, i)
        total, (start, stop) = sparse_dot(source, i, learner.coef), entries_of(source, i)
        for entry in range(start, stop if needs_square else 0):
            square += entry_at(source, entry) * entry_at(source, entry)
    score = total * learner.scale + learner.intercept
    losses, slopes, _ = terms(floats(target), floats(score), job.epsilon)
    loss, slope = lane_of(losses, 0) + (score + square) * 0.0, lane_of(slopes, 0)  # Some losses would hide NaN.
    reach = job.curvature * weight * (square + job.intercept_share)
    if job.schedule == _PA1:  # Passive-aggressive steps (Crammer et al., 2006) go in place of the slope.
        slope *= min(learner.rate, loss / square) if square else 0.0
    elif job.schedule > _PA1:
        slope *= loss / (square + 0.5 / learner.rate)
    return weight, loss, slope, reach / loss if job.is_absolute else reach


@helper
def _add_row(job: Epoch, learner: Learner, block: Block, i: int, step: float, layout: int) -> None:
    source, factor = job.source, step * (1 / learner.scale)
    learner.intercept += step * job.intercept_share
    if layout != SPARSE:
        if layout == SINGLES:
            _add_dense(_own_row(source, source.float32s, i), learner, factor)
        else:
            _add_dense(_doubles_of(job, block, i, layout, job.batch_size == 1), learner, factor)
        return
    start, stop = entries_of(source, i)
    for entry in range(start, stop):
        learner.coef[source.columns[entry]] += factor * entry_at(source, entry)
    for entry in range(start, stop if learner.scale_sum else 0):
        learner.lag[source.columns[entry]] -= factor * learner.scale_sum * entry_at(source, entry)


@helper
def _after_l1(values: Vector, paid: Vector, zeros: Vector, owed: float, inverse: float) -> Vector:
    """Takes scalars too."""
    lowered, raised = maximum(values - (paid + owed) * inverse, zeros), minimum(values - (paid - owed) * inverse, zeros)
    return where(values > zeros, lowered, where(values < zeros, raised, zeros))


@helper
def _pay_l1(job: Epoch, learner: Learner, i: int, layout: int) -> None:
    coef, paid, lag, inverse = learner.coef, learner.paid, learner.lag, 1 / learner.scale
    for column in range(0, job.source.n_columns if layout != SPARSE else 0, LANES):
        after = _after_l1(load(coef, column), load(paid, column), floats(0.0), learner.owed, inverse)
        changes = after - load(coef, column)
        store(coef, column, after)
        store(paid, column, fused(changes, learner.scale, load(paid, column)))
        if learner.scale_sum:
            store(lag, column, fused(changes, -learner.scale_sum, load(lag, column)))
    start, stop = (0, 0) if layout != SPARSE else entries_of(job.source, i)
    for entry in range(start, stop):
        column = job.source.columns[entry]
        value = _after_l1(coef[column], paid[column], 0.0, learner.owed, inverse)
        coef[column], change = value, value - coef[column]
        paid[column] += change * learner.scale
        if learner.scale_sum:
            lag[column] -= change * learner.scale_sum


@helper
def _fold(learner: Learner) -> None:
    """Bring the scale back to 1."""
    for column in range(0, len(learner.coef), LANES):
        values = load(learner.coef, column)
        if learner.scale_sum:
            store(learner.lag, column, fused(values, learner.scale_sum, load(learner.lag, column)))
        store(learner.coef, column, values * learner.scale)
    learner.scale, learner.scale_sum = 1.0, 0.0
