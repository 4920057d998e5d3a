"""Moving the points down the gradient of the Kullback-Leibler divergence."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import xlogy

from fastml._core.jit import kernel
from fastml._core.memory import Float32s, Struct
from fastml._core.reports import Report
from fastml._core.rows import load_floats, narrow, store_some
from fastml._core.simd import LANES, floats, maximum, sum_of, where
from fastml._engines.distances.points import as_points
from fastml._engines.distances.splitting import split
from fastml._engines.embedding.cells import LEAF_SIZE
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


class Embedder:
    """The rows of the symmetric `affinities` add up to 1 on average. An `angle` of 0 takes every pair."""

    def __init__(self, affinities: Any, start: Any, angle: float, n_threads: int) -> None:
        self._affinities, self._places, self._angle, self._n_threads = affinities, with_stride(start), angle, n_threads
        (n_rows, self._n_components), self._rows = start.shape, np.arange(len(start))
        self._entropy = math.log(n_rows) - xlogy(affinities.data, affinities.data).sum(dtype=np.float64) / n_rows

    def run(self, schedule: Schedule, report: Report | None) -> Outcome:
        """A step's state is an outcome, with the divergence of the last check."""
        early, self._checked = schedule._replace(n_steps=N_EXAGGERATED, patience=N_EXAGGERATED), math.nan
        step = self._descend(early, _EARLY_MOMENTUM, -1, report)
        if not (report and report(is_step=False)):
            step = self._descend(schedule._replace(exaggeration=1.0), _LATE_MOMENTUM, step, report)
        self._forces.update(needs_strains=True)
        self._checked = self._divergence()
        if report:
            report(is_step=False, loss=self._checked)
        return self._outcome(step)

    def _outcome(self, step: int) -> Outcome:
        embedding = self._places[self._rows.argsort(), : self._n_components]
        return Outcome(np.ascontiguousarray(embedding), self._checked, step, self._total() / len(embedding))

    def _renumber(self) -> None:
        """Give near points near numbers, so that a row finds its neighbours in the processor's cache."""
        order = split(as_points(self._places), LEAF_SIZE, LANES, self._n_threads).rows[: len(self._rows)]
        self._places, self._rows, self._affinities = self._places[order], self._rows[order], self._affinities[order]
        self._affinities.indices = order.argsort().astype(self._affinities.indices.dtype)[self._affinities.indices]

    def _total(self) -> float:
        """Return the sum of all similarities. Below some floor, it would be the rounding of each point's own."""
        if not math.isfinite(total := float(self._forces.sums.sum())):
            raise ValueError("The embedding has outgrown float32. Lower learning_rate, or the values in init.")
        return max(total, 1e-6 * len(self._rows))

    def _divergence(self) -> float:
        strain = (self._forces.freedom + 1) / 2 * float(self._forces.strains.mean())
        return max(strain + math.log(self._total()) - self._entropy, 0.0)

    def _descend(self, schedule: Schedule, momentum: float, last: int, report: Report | None) -> int:
        """Take and return the number of the last step."""
        vars(self).pop("_forces", None)
        self._renumber()
        places, best, best_step = self._places, math.inf, last
        self._forces = forces = _forces(
            self._affinities, places, places, self._n_components, self._angle, self._n_threads
        )
        state = _Descent(places=places, pulls=forces.pulls, pushes=forces.pushes, rate=schedule.rate, momentum=momentum)
        state.moves, state.gains, scale = np.zeros_like(places), np.ones_like(places), 2 + 2 / forces.freedom
        for step in range(last + 1, schedule.n_steps):
            is_checked = (step + 1) % _CHECK_EVERY == 0
            forces.update(needs_strains=is_checked)
            norm = math.sqrt(_step(state, scale * schedule.exaggeration / len(places), scale / self._total()))
            is_done, error = False, None
            if is_checked:
                self._checked = error = self._divergence()
                if error < best:
                    best, best_step = error, step
                else:
                    is_done = step - best_step > schedule.patience
                is_done |= norm <= schedule.least_gradient
            if report:
                is_done |= report(is_last=is_done, loss=error, state=functools.partial(self._outcome, step))
            if is_done:
                return step
        return max(last, schedule.n_steps - 1)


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
    mean_sum = max(mean_sum, 1.0)  # A new point starts on a fitted one, and has at least that similarity.
    for _ in range(_PLACING_STEPS):
        forces.update()
        moves = _LATE_MOMENTUM * moves - 2 * _PLACING_RATE * (forces.pulls - forces.pushes / np.float32(mean_sum))
        places += moves
    return places[:, :n_components].copy()
