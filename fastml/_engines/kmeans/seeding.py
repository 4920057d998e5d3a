"""Greedy k-means++ (Arthur and Vassilvitskii, 2007).

Each step draws a few *trials*, with odds by weight times squared distance to the nearest seed, and keeps
the one that lowers the sum of those most. The tile bounds each trial's gain from both sides. Gains are
measured only where the bounds overlap, so the choice is that of float64.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.bits import count_bits, lowest_bit
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Bytes, Float64s, Int32s, Routine, Struct, invoke
from fastml._core.rows import load_floats, round_up
from fastml._core.simd import (
    LANE_BITS,
    LANES,
    floats,
    gather,
    lane_numbers,
    load,
    mask_bits,
    maximum,
    padded,
    store,
    store_packed,
    sum_of,
)
from fastml._core.spans import prefetch
from fastml._core.team import Team, new_team, run_team, share
from fastml._engines.distances.codes import FLOATS, LANE_ENCODERS, SHORTS, Note, lane_error_of, place_lane, squares_of
from fastml._engines.distances.matrix import SparseRows
from fastml._engines.distances.metrics import EUCLIDEAN, ROUNDING, SQUARED, UNDERFLOW
from fastml._engines.distances.points import prefetch_row
from fastml._engines.distances.tile import HEIGHT, new_tile, six_rows
from fastml._engines.kmeans.table import Rows, Table, shard_of, weight_of

_CELLS_PER_CALL = 1 << 29  # Python then gets to see Ctrl-C.
_SIDE = 2 * LANES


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
    owners: Int32s  # and that seed.
    safe_radii: Float64s  # Per seed. No trial is nearer to its rows within this.
    trials: Int32s
    masks: Bytes  # Per vector of trials and row: those that may be nearer.
    panels: Int32s
    words: Int32s
    note: Note
    lane_error: float
    bounds: Float64s  # Per shard and vector of trials: the most, and then the least, that they gain.
    potentials: Float64s  # Per shard, the weighted sum of `squares`,
    gains: Float64s  # and what the current trial takes off that.
    current: int
    commits: bool
    lists: Int32s  # Work space per task, as is the next.
    values: Float64s
    encode: Routine
    screen: Routine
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
    rows, n_rows, n_lanes = table.rows, table.X.shape[0], round_up(draws.shape[1])
    job = _Seeding(rows=rows, seeds=seeds, draws=draws, trials=np.zeros(draws.shape[1], np.int32), note=Note())
    job.team, job.settle = new_team(table.parts_for(n_rows * (table.X.shape[1] + 8)), job), _settle
    job.squares, job.radii, job.owners = np.full(n_rows, np.inf), padded(n_rows, "f8"), padded(n_rows, "i4")
    job.masks, job.safe_radii = np.ones(n_lanes // LANES * round_up(n_rows), np.uint8), np.empty(len(seeds))
    job.bounds, (job.potentials, job.gains) = np.empty(2 * n_lanes * rows.n_shards), np.empty((2, rows.n_shards))
    job.lists = padded(job.team.size * (rows.shard_size + 4 * _SIDE), np.int32)
    job.values = padded(job.team.size * (rows.shard_size + _SIDE) + len(seeds), np.float64)
    while job.n_seeds < len(seeds):
        job.encode, job.screen = LANE_ENCODERS[rows.form.precision], _SCREENS[rows.form.precision]
        job.panels, job.words = padded(n_lanes * (rows.form.n_words + 1), "i4"), padded(rows.form.pitch, "i4")
        job.stop_seed = min(job.n_seeds + math.ceil(_CELLS_PER_CALL / (table.X.size + 8 * n_rows)), len(seeds))
        run_team(job.team, _add_seeds, job)
        if _is_too_coarse(job):
            table.refine()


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
            share(job.team, job.screen, job.team.size)
            winner = _best_trial(job)
        job.current, job.commits, job.seeds[job.n_seeds] = winner, True, job.trials[winner]
        share(job.team, job.settle, job.team.size)
        job.n_seeds += 1


@helper
def _prepare_trials(job: _Seeding) -> None:
    rows, metric, total, job.lane_error = job.rows, job.rows.metric, 0.0, 0.0
    for shard in range(rows.n_shards):
        total += job.potentials[shard]
    for i in range(len(job.trials)):
        row = job.trials[i] = _draw_row(job, job.draws[(job.n_seeds - 1) * len(job.trials) + i] * total)
        invoke(job.encode, rows.form, rows.frame, rows.points, row, job.words, job.note)
        place_lane(rows.form, job.words, job.note, job.panels, i, LANES)
        job.lane_error = max(job.lane_error, lane_error_of(rows.form, job.note))
        invoke(metric.measure, metric, rows.points, row, rows.points, job.seeds[: job.n_seeds], job.values)
        for seed in range(job.n_seeds):
            job.safe_radii[seed] = min(job.values[seed], job.safe_radii[seed] if i else math.inf)
    for seed in range(job.n_seeds):  # Half way to the nearest trial.
        job.safe_radii[seed] = max(math.sqrt(job.safe_radii[seed]) * (1.5 - ROUNDING) - UNDERFLOW, 0.0)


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
    for candidate in range(start, stop if found >= 0 else start):
        part = job.squares[candidate] * weight_of(job.rows, candidate)
        row, remaining = candidate if part > 0 else row, remaining - part
        if remaining <= 0 < part:
            break
    return row


@helper
def _best_trial(job: _Seeding) -> int:
    size, n_trials, least, contenders = 2 * round_up(len(job.trials)), len(job.trials), 0.0, 0
    for shard in range(1, job.rows.n_shards):
        for i in range(0, size, LANES):
            store(job.bounds, i, load(job.bounds, i) + load(job.bounds, shard * size + i))
    for i in range(n_trials):
        least = max(least, job.bounds[(size >> 1) + i])
    for i in range(n_trials):
        is_repeat = False
        for earlier in range(i):
            is_repeat |= job.trials[earlier] == job.trials[i]
        contenders |= (not is_repeat and not job.bounds[i] * ROUNDING < least) << i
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


@helper
def _shards_of(job: _Seeding, task: int, n_tasks: int) -> tuple[int, int]:
    return job.rows.n_shards * task // n_tasks, job.rows.n_shards * (task + 1) // n_tasks


def _screener(precision: int) -> Kernel:
    tile = new_tile(precision, EUCLIDEAN, LANES)

    def screen(job: _Seeding, task: int, n_tasks: int) -> None:
        rows, form, n_lanes = job.rows, job.rows.form, round_up(len(job.trials))
        listed, (first_shard, stop_shard) = (
            job.lists[task * (rows.shard_size + 4 * _SIDE) :],
            _shards_of(job, task, n_tasks),
        )
        for shard in range(first_shard, stop_shard):
            exposed = listed[: _list_exposed(job, shard, listed)]
            for lane in range(0, n_lanes, LANES):
                masks, most, least = _cleared_masks(job, shard, lane), floats(0.0), floats(0.0)
                for first in range(0, len(exposed), HEIGHT):
                    some = exposed[first : first + HEIGHT]
                    for coming in range(first + 2 * HEIGHT, min(first + 3 * HEIGHT, len(exposed))):
                        prefetch(rows.notes, exposed[coming])
                        for word in range(0, min(form.pitch, 128), 16):
                            prefetch(rows.codes, exposed[coming] * form.pitch + word)
                    keys = tile(
                        six_rows(rows.codes, form.pitch, some), job.panels[lane * (form.n_words + 1) :], form.n_words
                    )
                    for i in range(HEIGHT):
                        if i < len(some):
                            most, least = _bound_gains(job, some[i], keys[i], masks, most, least)
                store(job.bounds, 2 * shard * n_lanes + lane, most)
                store(job.bounds, (2 * shard + 1) * n_lanes + lane, least)

    return Kernel(screen, variant=str(precision))


_SCREENS = {precision: _screener(precision) for precision in (SHORTS, FLOATS)}


@helper
def _list_exposed(job: _Seeding, shard: int, listed: Int32s) -> int:
    (start, stop), count = shard_of(job.rows, shard), 0
    for first in range(start, stop, LANES):  # Rows past the end have radius 0.
        is_exposed = mask_bits(load(job.radii, first) > gather(job.safe_radii, job.owners[first:], 1))
        store_packed(listed, count, lane_numbers() + first, is_exposed)
        count += count_bits(is_exposed)
    return count


@helper
def _cleared_masks(job: _Seeding, shard: int, lane: int) -> Bytes:
    masks, (start, stop) = (
        job.masks[(lane >> LANE_BITS) * round_up(job.rows.points.n_rows) :],
        shard_of(job.rows, shard),
    )
    for row in range(start, stop):
        masks[row] = 0
    return masks


@helper
def _bound_gains(job: _Seeding, row: int, keys: Any, masks: Bytes, most: Any, least: Any) -> Any:
    """Bound r² - d², for the row's radius r and its distance d to each trial, both times the scale.

    By claim (1) in `codes`, ((r + e) L)² - D² is no less. By claim (2), (r / L - e)² - D² is no more.
    """
    rows, form, note = job.rows, job.rows.form, job.rows.notes[row]
    radius, error, weight = job.radii[row] * rows.frame.scale, note.error + job.lane_error, weight_of(rows, row)
    outer = (radius * ROUNDING + error + UNDERFLOW * rows.frame.scale) * form.leeway
    inner = max(radius * (3 - ROUNDING - form.leeway) - error - UNDERFLOW * rows.frame.scale, 0.0)
    squares = squares_of(form, keys, note)
    masks[row] = mask_bits(squares <= outer * outer)
    most += maximum(outer * outer - squares, floats(0.0)) * weight
    return most, least + maximum((inner * inner - 1) - squares, floats(0.0)) * weight


@kernel
def _settle(job: _Seeding, task: int, n_tasks: int) -> None:
    """Measure the current trial's gain, and if it `commits`, hand it the rows that it is nearer to."""
    rows, metric, (first_shard, stop_shard) = job.rows, job.rows.metric, _shards_of(job, task, n_tasks)
    listed, values = job.lists[task * (rows.shard_size + 4 * _SIDE) :], job.values[task * (rows.shard_size + _SIDE) :]
    masks = job.masks[(job.current >> LANE_BITS) * round_up(rows.points.n_rows) :]
    for shard in range(first_shard, stop_shard):
        (start, stop), count, gain = shard_of(rows, shard), 0, 0.0
        for first in range(start, stop, LANES):
            is_near = (
                mask_bits(load(masks, first) & 1 << job.current % LANES != 0) & (1 << min(stop - first, LANES)) - 1
            )
            store_packed(listed, count, lane_numbers() + first, is_near)
            count += count_bits(is_near)
        for first in range(0, count, _SIDE):
            for coming in range(first + _SIDE, min(first + 2 * _SIDE, count)):
                prefetch_row(rows.points, listed[coming])
            some = listed[first : min(first + _SIDE, count)]
            invoke(metric.measure, metric, rows.points, job.trials[job.current], rows.points, some, values[first:])
        for i in range(count):
            row = listed[i]
            if values[i] < job.squares[row]:
                gain += (job.squares[row] - values[i]) * weight_of(rows, row)
                if job.commits:
                    job.squares[row], job.radii[row], job.owners[row] = values[i], math.sqrt(values[i]), job.n_seeds
        job.gains[shard] = gain
        if job.commits and count:
            job.potentials[shard] = _potential(job, start, stop)


@helper
def _potential(job: _Seeding, start: int, stop: int) -> float:
    totals, weights = floats(0.0), job.rows.weights
    for first in range(start, stop, LANES):
        squares = load_floats(job.squares, first, stop - first)
        totals += squares * load_floats(weights, first, stop - first) if len(weights) else squares
    return sum_of(totals)
