"""A loss of linear scores, with its gradient, from one sweep."""

from typing import NamedTuple

import numpy as np

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.losses import LINEAR_LOSSES, Loss
from fastml._core.memory import Floats
from fastml._core.rows import load_floats, store_some
from fastml._core.simd import LANES, Vector, floats, lane_numbers, load, store, sum_of, where, with_lane
from fastml._engines.linear.blocks import Block, or_else
from fastml._engines.linear.deciding import normalise_rows
from fastml._engines.linear.products import clear_scores, gradient_of, new_gradient_sweep, set_coefficients
from fastml._engines.linear.sweeping import LOSS, SLOPES, Sweep, run_sweep
from fastml._engines.linear.table import Table, Weights


class Gradient(NamedTuple):
    """Sums over the weighted rows."""

    loss: float
    by_coef: Floats  # A row per score.
    by_intercept: Floats


class Differentiator:
    """Several scores take the squared error, with a column of targets each, or the multinomial loss of class numbers.

    With `keeps_curvatures`, each call leaves the rows' weighted second derivatives in `curvatures`. For a loss
    with kinks they are those of the parabola that lies above it and touches it.
    """

    def __init__(
        self,
        table: Table,
        loss: str,
        targets: Floats | None,
        weights: Weights,
        n_scores: int = 1,
        *,
        keeps_curvatures: bool = False,
    ) -> None:
        self.table, self._sweep = table, new_gradient_sweep(table, n_scores)
        sweep = self._sweep
        sweep.derive = _DERIVERS[loss] if n_scores == 1 else _softmax if loss == "multinomial" else _residuals
        if targets is not None:
            sweep.targets = np.ascontiguousarray(targets, np.float64)
        if weights is not None:
            sweep.weights = np.ascontiguousarray(weights)
        if keeps_curvatures:
            sweep.curvatures = self.curvatures = np.empty((table.n_rows, n_scores))

    def at(self, coef: Floats, intercepts: Floats | float, parameter: float = 0.0) -> Gradient:
        set_coefficients(self._sweep, self.table, coef, intercepts)
        self._sweep.parameter = parameter
        return self._run()

    def at_zero(self) -> Gradient:
        """This saves the products, but must be the only call."""
        self._sweep.score = clear_scores
        return self._run()

    def _run(self) -> Gradient:
        sweep, totals = self._sweep, run_sweep(self._sweep)
        return Gradient(totals[LOSS], gradient_of(sweep, self.table), totals[SLOPES:][: sweep.n_scores])


def _deriver(loss: Loss) -> Kernel:
    terms, is_smooth = loss.terms, loss.is_smooth

    def derive(sweep: Sweep, block: Block, first: int, count: int) -> None:
        losses = sums = floats(0.0)
        for i in range(0, count, LANES):
            is_row = lane_numbers() < count - i
            scores = where(is_row, load(block.scores, i), 0.0)
            targets = load_floats(sweep.targets, first + i, count - i) if len(sweep.targets) else floats(0.0)
            weights = load_floats(sweep.weights, first + i, count - i) if len(sweep.weights) else floats(1.0)
            weights, (values, slopes, curvatures) = where(is_row, weights, 0.0), terms(targets, scores, sweep.parameter)
            store(block.scores, i, slopes * weights)
            losses, sums = losses + values * weights, sums + slopes * weights
            if len(sweep.curvatures):
                curvatures = curvatures if is_smooth else where(scores != targets, slopes / (scores - targets), 1.0)
                store_some(sweep.curvatures, first + i, curvatures * weights, count - i)
        block.totals[LOSS] += sum_of(losses)
        block.totals[SLOPES] += sum_of(sums)

    return Kernel(derive, variant=loss.name)


_DERIVERS = {name: _deriver(loss) for name, loss in LINEAR_LOSSES.items()}


@helper
def _leave_slopes(sweep: Sweep, block: Block, i: int, index: int, slopes: Vector) -> None:
    store(block.scores, i * sweep.pitch + index, slopes)
    store(block.totals, SLOPES + index, load(block.totals, SLOPES + index) + slopes)


@kernel
def _residuals(sweep: Sweep, block: Block, first: int, count: int) -> None:
    losses, n_scores = floats(0.0), sweep.n_scores
    for i in range(count):
        weight = or_else(sweep.weights, first + i, 1.0)
        for index in range(0, n_scores, LANES):
            errors = load(block.scores, i * sweep.pitch + index)
            if len(sweep.targets):
                errors -= load_floats(sweep.targets, (first + i) * n_scores + index, n_scores - index)
            losses += errors * errors * weight
            _leave_slopes(sweep, block, i, index, errors * weight)
    block.totals[LOSS] += sum_of(losses) / 2


@kernel
def _softmax(sweep: Sweep, block: Block, first: int, count: int) -> None:
    losses, n_scores, pitch = floats(0.0), sweep.n_scores, sweep.pitch
    for start in range(0, count, LANES):
        n_rows, scores, owns = min(LANES, count - start), block.scores[start * pitch :], floats(0.0)
        for lane in range(LANES):
            i = min(lane, n_rows - 1)
            owns = with_lane(owns, lane, scores[i * pitch + int(sweep.targets[first + start + i])])
        levels = normalise_rows(scores, (n_rows, n_scores, pitch), False)
        weights = load_floats(sweep.weights, first + start, n_rows) if len(sweep.weights) else floats(1.0)
        losses += where(lane_numbers() < n_rows, (levels[0] - owns + levels[1]) * weights, 0.0)
    for i in range(count):
        label, weight = int(sweep.targets[first + i]), or_else(sweep.weights, first + i, 1.0)
        for index in range(0, n_scores, LANES):
            shares = load(block.scores, i * pitch + index)
            _leave_slopes(sweep, block, i, index, where(lane_numbers() == label - index, shares - 1.0, shares) * weight)
            if len(sweep.curvatures):
                curvatures = shares * (1.0 - shares) * weight
                store_some(sweep.curvatures, (first + i) * n_scores + index, curvatures, n_scores - index)
    block.totals[LOSS] += sum_of(losses)
