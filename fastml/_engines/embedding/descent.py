"""Moving the points down the gradient of the Kullback-Leibler divergence."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import xlogy

from fastml._core.jit import kernel
from fastml._core.memory import Float32s, Struct
from fastml._core.rows import load_floats, narrow, store_some
from fastml._core.simd import LANES, floats, maximum, sum_of, where
from fastml._engines.embedding.forces import Forces, Singles, TreeForces, with_stride

N_EXAGGERATED = 250
_CHECK_EVERY = 50
_EARLY_MOMENTUM, _LATE_MOMENTUM = 0.5, 0.8
_LEAST_GAIN = 0.01
_PLACING_STEPS, _PLACING_RATE = 40, 0.25


class Schedule(NamedTuple):
    exaggeration: float
    rate: float
    n_steps: int
    patience: int
    least_gradient: float


class Outcome(NamedTuple):
    embedding: Singles
    divergence: float
    last_step: int
    mean_sum: float  # Of a point's similarities to all others.


class _Descent(Struct):
    places: Float32s
    pulls: Float32s
    pushes: Float32s
    moves: Float32s
    gains: Float32s
    momentum: float
    rate: float


def _forces(
    affinities: Any, moving: Singles, fixed: Singles, n_components: int, angle: float, n_threads: int
) -> Forces:
    arguments = affinities, moving, fixed, n_components, n_threads
    return TreeForces(*arguments, angle=angle) if n_components <= 3 else Forces(*arguments)


def embed(
    affinities: Any, start: Any, schedule: Schedule, angle: float, n_threads: int, report: Callable[[str], None]
) -> Outcome:
    """The rows of the symmetric `affinities` add up to 1 on average. An `angle` of 0 takes every pair."""
    (n_rows, n_components), places = start.shape, with_stride(start)
    entropy = math.log(n_rows) - xlogy(affinities.data, affinities.data).sum(dtype=np.float64) / n_rows
    forces = _forces(affinities, places, places, n_components, angle, n_threads)
    state = _Descent(places=places, pulls=forces.pulls, pushes=forces.pushes, rate=schedule.rate)
    power, step = (forces.freedom + 1) / 2, -1
    scale = 4 * power / forces.freedom

    def total() -> float:
        if not math.isfinite(value := float(forces.sums.sum())):
            raise ValueError("The embedding has outgrown float32. Lower learning_rate, or the values in init.")
        return max(value, 1e-6 * n_rows)  # Below that, a sum is the rounding of a point's similarity to itself.

    def divergence() -> float:
        return max(power * float(forces.strains.mean()) + math.log(total()) - entropy, 0.0)

    phases = (schedule.exaggeration, _EARLY_MOMENTUM, N_EXAGGERATED), (1.0, _LATE_MOMENTUM, schedule.n_steps)
    for exaggeration, state.momentum, stop in phases:
        state.moves, state.gains, best, best_step = np.zeros_like(places), np.ones_like(places), math.inf, step
        for step in range(step + 1, stop):  # noqa: B020
            is_checked = (step + 1) % _CHECK_EVERY == 0
            forces.update(needs_strains=is_checked)
            norm = math.sqrt(_step(state, scale * exaggeration / n_rows, scale / total()))
            if is_checked:
                error = divergence()
                report(f"Iteration {step + 1}: error = {error:.7f}, gradient norm = {norm:.7f}")
                best, best_step = (error, step) if error < best else (best, best_step)
                if stop > N_EXAGGERATED and best_step < step > best_step + schedule.patience:
                    report(f"Iteration {step + 1}: did not make any progress in the last {schedule.patience}.")
                    break
                if norm <= schedule.least_gradient:
                    report(f"Iteration {step + 1}: gradient norm {norm:f}. Finished.")
                    break
    forces.update(needs_strains=True)
    return Outcome(places[:, :n_components].copy(), divergence(), step, total() / n_rows)


@kernel
def _step(state: _Descent, pull_factor: float, push_factor: float) -> float:
    """Each coordinate has a gain, which grows while it keeps its direction. Return the squares of the gradient."""
    squares = floats(0.0)
    for i in range(0, len(state.places), LANES):
        count = len(state.places) - i
        slopes = load_floats(state.pulls, i, count) * pull_factor - load_floats(state.pushes, i, count) * push_factor
        moves, gains = load_floats(state.moves, i, count), load_floats(state.gains, i, count)
        gains = maximum(where(moves * slopes < 0.0, gains + 0.2, gains * 0.8), _LEAST_GAIN)
        moves = moves * state.momentum - slopes * gains * state.rate
        squares += slopes * gains * (slopes * gains)
        store_some(state.gains, i, narrow(gains), count)
        store_some(state.moves, i, narrow(moves), count)
        store_some(state.places, i, narrow(load_floats(state.places, i, count) + moves), count)
    return sum_of(squares)


def place(affinities: Any, start: Any, embedding: Any, mean_sum: float, angle: float, n_threads: int) -> Singles:
    """Let each new point settle, by itself, under the forces that a fitted one would feel."""
    places, n_components = with_stride(start), embedding.shape[1]
    forces, moves = _forces(affinities, places, with_stride(embedding), n_components, angle, n_threads), np.float32(0)
    for _ in range(_PLACING_STEPS):
        forces.update()
        moves = _LATE_MOMENTUM * moves - 2 * _PLACING_RATE * (forces.pulls - forces.pushes / np.float32(mean_sum))
        places += moves
    return places[:, :n_components].copy()
