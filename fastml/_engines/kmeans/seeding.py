"""Greedy k-means++ (Arthur and Vassilvitskii, 2007).

Each step draws a few *trials*, with odds by weight times squared distance to the nearest seed, and keeps
the one that lowers the sum of those most. The tile bounds each trial's gain from both sides. Gains are
measured only where the bounds overlap, so the choice is that of float64.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import count_bits, first_lanes, lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Records, Routine, Struct, as_records, invoke
from fastml._core.rows import load_floats, widen
from fastml._core.simd import (
    LANES,
    bits_to_float,
    floats,
    lane_numbers,
    load,
    mask_bits,
    maximum,
    padded,
    store,
    sum_of,
    to_floats,
    where,
)
from fastml._core.team import Team, new_team, run_team, share
from fastml._core.threads import part_bounds
from fastml._engines.distances.codes import FLOATS, WIDTH
from fastml._engines.distances.matrix import SparseRows
from fastml._engines.distances.metrics import ROUNDING, SQUARED, UNDERFLOW
from fastml._engines.distances.points import prefetch_row
from fastml._engines.kmeans.probes import SCREENS, Probes, code_probe, key_within, new_probes, variant_for
from fastml._engines.kmeans.table import Rows, Table, panel_of, shard_of, weight_of

_CELLS_PER_CALL = 1 << 30  # Python then gets to see Ctrl-C.
_MAX_TRIALS = 24
_AT_ONCE = 16  # Rows are measured so many at a time, while the next are fetched.


class _Desk(Struct):
    masks: Int64s  # Per trial, as are the next two.
    keys: Int32s
    bounds: Float64s
    rows: Int32s
    squares: Float64s


class _Seeding(Struct):
    team: Team
    rows: Rows
    draws: Float64s  # Per step and trial.
    seeds: Int32s
    n_seeds: int
    stop_seed: int
    n_measured: int  # The gains that bounds could not rank.
    squares: Float64s  # Per row: its squared distance to its nearest seed,
    radii: Float64s  # the root of that,
    last_keys: Int32s  # and the largest key of a trial that could be nearer.
    trials: Int32s
    probes: Probes
    masks: Int64s  # Per trial and panel, the rows that it may be nearer to.
    bounds: Float64s  # Per shard and trial: the most, and the least, that it gains.
    potentials: Float64s  # Per shard, the weighted sum of `squares`,
    gains: Float64s  # and what the current trial takes off that.
    current: int
    commits: bool
    desks: Records[_Desk]
    screen: Routine
    bound: Routine
    settle: Routine


def kmeans_plus_plus(table: Table, n_seeds: int, random: np.random.RandomState) -> NDArray[np.int32]:
    """Return rows. The draws are scikit-learn's, so that a seed picks the same rows."""
    n_rows, weights, seeds = table.X.shape[0], table.weights, np.zeros(n_seeds, np.int32)
    if weights is None:
        seeds[0] = random.random_sample() * n_rows
    else:
        seeds[0] = random.choice(n_rows, p=weights / weights.sum())
    draws = random.random_sample((n_seeds - 1, 2 + int(math.log(n_seeds))))
    (_seed_dense if table.is_dense else _seed_sparse)(table, seeds, draws)
    return seeds


def _seed_sparse(table: Table, seeds: NDArray[np.int32], draws: NDArray[np.float64]) -> None:
    X, weights = table.X, 1.0 if table.weights is None else table.weights
    others = SparseRows(X, SQUARED, 2.0, table.n_threads)
    squares = others.distances_from(X[seeds[:1]])[0] * weights
    for step, fractions in enumerate(draws, start=1):
        sums = squares.cumsum()
        trials = sums.searchsorted(fractions * sums[-1]) if sums[-1] else seeds[:1]
        outcomes = np.minimum(others.distances_from(X[trials]) * weights, squares)
        best = outcomes.sum(axis=1).argmin()
        seeds[step], squares = trials[best], outcomes[best]


def _seed_dense(table: Table, seeds: NDArray[np.int32], draws: NDArray[np.float64]) -> None:
    rows, n_rows, n_trials = table.rows, table.X.shape[0], draws.shape[1]
    job = _Seeding(
        rows=rows, seeds=seeds, draws=draws, trials=np.zeros(n_trials, np.int32), settle=_settle, bound=_bound
    )
    job.team, job.squares = new_team(table.parts_for(n_rows * (table.X.shape[1] + 8)), job), np.full(n_rows, np.inf)
    job.radii, job.last_keys = padded(n_rows, np.float64), np.full(n_rows + WIDTH, -2, np.int32)
    job.masks, job.bounds = np.full(n_trials * math.ceil(n_rows / WIDTH), -1), np.empty(2 * n_trials * rows.n_shards)
    job.potentials, job.gains = np.empty((2, rows.n_shards))
    sizes = {
        "masks": (_MAX_TRIALS, "i8"),
        "keys": (_MAX_TRIALS * WIDTH, "i4"),
        "bounds": (_MAX_TRIALS * 2 * LANES, "f8"),
    }
    sizes |= {"rows": (rows.shard_size, "i4"), "squares": (rows.shard_size, "f8")}
    job.desks = as_records(
        [_Desk(**{name: padded(*size) for name, size in sizes.items()}) for _ in range(job.team.size)]
    )
    is_recoded = True
    while job.n_seeds < len(seeds):
        if is_recoded:
            job.probes, job.screen = new_probes(rows, n_trials), SCREENS[variant_for(rows, n_trials)]
            # Trials are rows too.
            job.probes.error = 0.0 if rows.form.precision == FLOATS else float(rows.errors.max())
            if job.n_seeds:
                _renew_last_keys(job)
        job.stop_seed = min(job.n_seeds + math.ceil(_CELLS_PER_CALL / (table.X.size + 8 * n_rows)), len(seeds))
        run_team(job.team, _add_seeds, job)
        is_recoded = _is_too_coarse(job) and table.refine()


@kernel
def _renew_last_keys(job: _Seeding) -> None:
    for row in range(job.rows.points.n_rows):
        job.last_keys[row] = key_within(job.rows, job.radii[row], job.rows.errors[row] + job.probes.error)


@helper
def _is_too_coarse(job: Any) -> bool:
    return job.rows.form.precision != FLOATS and job.n_measured > job.n_seeds + 2 * len(job.trials)


@kernel
def _add_seeds(job: _Seeding) -> None:
    job.trials[0] = job.seeds[0]
    while job.n_seeds < job.stop_seed and not _is_too_coarse(job):
        winner = 0
        if job.n_seeds:
            _prepare_trials(job)
            share(job.team, job.bound, job.team.size)
            winner = _best_trial(job)
        job.current, job.commits, job.seeds[job.n_seeds] = winner, True, job.trials[winner]
        share(job.team, job.settle, job.team.size)
        job.n_seeds += 1


@helper
def _prepare_trials(job: _Seeding) -> None:
    total = 0.0
    for shard in range(job.rows.n_shards):
        total += job.potentials[shard]
    for i in range(len(job.trials)):
        job.trials[i] = _draw_row(job, job.draws[(job.n_seeds - 1) * len(job.trials) + i] * total)
        code_probe(job.rows, job.probes, i, job.rows.points, job.trials[i])


@helper
def _draw_row(job: _Seeding, target: float) -> int:
    """Return the first row at which the running sum reaches the target, or at least the last that adds to it."""
    found, remaining, row = -1, 0.0, job.seeds[0]
    for shard in range(job.rows.n_shards):
        if job.potentials[shard] > 0:
            found, remaining, target = shard, target, target - job.potentials[shard]
            if target <= 0:
                break
    start, stop = shard_of(job.rows, found)
    while found >= 0 and start + 2 * WIDTH < stop:
        skipped = _potential(job, start, start + WIDTH)
        if skipped * ROUNDING >= remaining:
            break
        start, remaining = start + WIDTH, remaining - skipped
    for candidate in range(start, stop if found >= 0 else start):
        part = job.squares[candidate] * weight_of(job.rows, candidate)
        row, remaining = candidate if part > 0 else row, remaining - part
        if remaining <= 0 < part:
            break
    return row


@helper
def _best_trial(job: _Seeding) -> int:
    n_trials, least, contenders = len(job.trials), 0.0, 0
    for shard in range(1, job.rows.n_shards):
        for i in range(2 * n_trials):
            job.bounds[i] += job.bounds[2 * shard * n_trials + i]
    for i in range(n_trials):
        least = max(least, job.bounds[2 * i + 1])
    for i in range(n_trials):
        is_repeat = False
        for earlier in range(i):
            is_repeat |= job.trials[earlier] == job.trials[i]
        contenders |= (not is_repeat and not job.bounds[2 * i] * ROUNDING < least) << i
    winner, best, job.commits = lowest_bit(contenders), -1.0, False
    if count_bits(contenders) == 1:
        return winner
    while contenders:
        job.current, contenders, gain = lowest_bit(contenders), contenders & contenders - 1, 0.0
        job.n_measured += 1
        share(job.team, job.settle, job.team.size)
        for shard in range(job.rows.n_shards):
            gain += job.gains[shard]
        if gain > best:
            winner, best = job.current, gain
    return winner


@kernel
def _bound(job: _Seeding, task: int, n_tasks: int) -> None:
    rows, desk, n_trials = job.rows, job.desks[task], len(job.trials)
    (first_shard, stop_shard), n_panels = part_bounds(job.rows.n_shards, task, n_tasks), len(job.masks) // n_trials
    for turn in range(first_shard, stop_shard):
        shard = first_shard + stop_shard - 1 - turn if job.n_seeds & 1 else turn  # Start with what is still cached.
        for i in range(2 * n_trials):
            store(desk.bounds, i * LANES, floats(0.0))
        start, stop = shard_of(rows, shard)
        for first in range(start, stop, WIDTH):
            invoke(
                job.screen, rows, job.probes, panel_of(rows, first), WIDTH, job.last_keys[first:], desk.masks, desk.keys
            )
            hit = 0
            for i in range(n_trials):
                job.masks[i * n_panels + first // WIDTH] = desk.masks[i]
                hit |= desk.masks[i]
            while hit:
                lane = lowest_bit(hit) & -LANES
                _bound_gains(job, desk, first + lane, lane)
                hit &= ~first_lanes(lane + LANES)
        for i in range(2 * n_trials):
            job.bounds[2 * shard * n_trials + i] = sum_of(load(desk.bounds, i * LANES))


@helper
def _bound_gains(job: _Seeding, desk: _Desk, first: int, lane: int) -> None:
    """Bound r² - d² for a vector of rows: their radii r, and their distances d to each trial, times the scale.

    By claim (1) in `codes`, ((r + e) L)² - D² is no less. By claim (2), (r / L - e)² - D² is no more.
    """
    rows, form, count = job.rows, job.rows.form, job.rows.points.n_rows - first
    weights = (
        load_floats(rows.weights, first, count)
        if len(rows.weights)
        else where(lane_numbers() < count, floats(1.0), 0.0)
    )
    radii = load(job.radii, first) * rows.frame.scale
    errors = widen(load(rows.errors, first)) + (job.probes.error + UNDERFLOW * rows.frame.scale)
    outer = (radii * ROUNDING + errors) * form.leeway
    inner = maximum(radii * (3 - ROUNDING - form.leeway) - errors, floats(0.0))
    near = 0
    for i in range(0, len(job.trials), LANES):
        near |= mask_bits(load(desk.masks, i) >> lane & (1 << LANES) - 1 != 0) << i
    near &= first_lanes(len(job.trials))
    while near:
        i, near = lowest_bit(near), near & near - 1
        some, bounds = load(desk.keys, i * WIDTH + lane), desk.bounds[2 * i * LANES :]
        squares = widen(bits_to_float(some)) if form.precision == FLOATS else to_floats(some) * 2.0
        store(bounds, 0, load(bounds, 0) + maximum(outer * outer - squares, floats(0.0)) * weights)
        store(bounds, LANES, load(bounds, LANES) + maximum((inner * inner - 2.0) - squares, floats(0.0)) * weights)


@kernel
def _settle(job: _Seeding, task: int, n_tasks: int) -> None:
    """Measure the current trial's gain, and if it `commits`, hand it the rows that it is nearer to."""
    rows, desk, (first_shard, stop_shard) = job.rows, job.desks[task], part_bounds(job.rows.n_shards, task, n_tasks)
    for shard in range(first_shard, stop_shard):
        (start, stop), gain = shard_of(rows, shard), 0.0
        count = _measure_near_rows(job, desk, start, stop)
        for i in range(count):
            row, square = desk.rows[i], desk.squares[i]
            if square < job.squares[row]:
                gain += (job.squares[row] - square) * weight_of(rows, row)
                if job.commits:
                    job.squares[row], job.radii[row] = square, math.sqrt(square)
                    job.last_keys[row] = key_within(rows, job.radii[row], rows.errors[row] + job.probes.error)
        job.gains[shard] = gain
        if job.commits:  # Subtracting is cheaper than adding up again, and sound while it takes off little.
            is_small = job.n_seeds % 16 and gain < job.potentials[shard] / 8
            job.potentials[shard] = job.potentials[shard] - gain if is_small else _potential(job, start, stop)


@helper
def _measure_near_rows(job: _Seeding, desk: _Desk, start: int, stop: int) -> int:
    points = job.rows.points
    metric = job.rows.metric
    masks = job.masks[job.current * len(job.masks) // len(job.trials) :]
    count = 0
    for first in range(start, stop, WIDTH):
        near = masks[first // WIDTH] & first_lanes(min(stop - first, WIDTH))
        while near:
            desk.rows[count], count, near = first + lowest_bit(near), count + 1, near & near - 1
    for first in range(0, count, _AT_ONCE):
        for coming in range(first + _AT_ONCE if first else 0, min(first + 2 * _AT_ONCE, count)):
            prefetch_row(points, desk.rows[coming])
        some = desk.rows[first : min(first + _AT_ONCE, count)]
        invoke(metric.measure, metric, points, job.trials[job.current], points, some, desk.squares[first:])
    return count


@helper
def _potential(job: _Seeding, start: int, stop: int) -> float:
    totals, weights = floats(0.0), job.rows.weights
    for first in range(start, stop, LANES):
        squares = load_floats(job.squares, first, stop - first)
        totals += squares * load_floats(weights, first, stop - first) if len(weights) else squares
    return sum_of(totals)
