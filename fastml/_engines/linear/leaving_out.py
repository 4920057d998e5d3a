"""Ridge regression's leave-one-out errors, in closed form: a row's residual over one less its leverage."""

import math
from typing import Any

import numpy as np

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Floats, Struct
from fastml._core.rows import fused, load_floats, round_up
from fastml._core.simd import LANES, floats, load, sum_of
from fastml._core.threads import part_bounds, run_parallel
from fastml._engines.linear.design import Design
from fastml._engines.linear.least_squares import solve_directly
from fastml._engines.linear.products import product
from fastml._engines.linear.spectra import by_columns, by_rows

_CELLS_AT_ONCE = 1 << 18
_MOST_LEVERAGE = 1 - 1e-7  # Above it too few digits are left, and the row is really left out.


def leave_one_out_errors(design: Design, targets: Floats, ridges: Floats) -> Floats:
    """Return each target less its prediction, by ridge, row and target."""
    return (_for_tall if design.table.n_rows > design.table.n_columns + 1 else _for_wide)(design, targets, ridges)


def _for_wide(design: Design, targets: Floats, ridges: Floats) -> Floats:
    """Rows of weight zero must have been dropped."""
    values, left, _, _ = by_rows(design, len(targets), ridges.min())
    roots, targets = design.root_weights, targets - design.mean_of(targets)
    spanned = np.vstack([left, roots[None] / np.sqrt(design.weight)]) if design.centres else left
    if len(spanned) < len(roots):  # No ridge shrinks the residuals in the other directions.
        left = np.vstack([left, np.linalg.qr(spanned.T, "complete")[0].T[len(spanned) :]])
    shares = ridges[:, None] / (np.concatenate([values, np.zeros(len(left) - len(values))]) + ridges[:, None])
    residuals = left.T @ (shares[:, :, None] * (left @ (targets * roots[:, None])))
    return residuals / (shares @ np.square(left) * roots)[:, :, None]


class _Job(Struct):
    scores: Float64s  # Rows of the design, along its axes.
    width: int
    inverses: Float64s  # Per ridge, in whole vectors,
    coef: Float64s  # and per ridge and target.
    targets: Float64s
    weights: Float64s
    mean_share: float  # The intercept's part in a leverage, per unit of weight.
    first_row: int
    errors: Float64s
    n_parts: int


def _for_tall(design: Design, targets: Floats, ridges: Floats) -> Floats:
    width, (n_rows, n_targets) = design.table.n_columns, targets.shape
    pulls, targets = design.moments(targets)[0].products[width:, :width], targets - design.mean_of(targets)
    values, axes, _ = by_columns(design, width, ridges.min())
    inverses, coef = np.zeros((len(ridges), round_up(width))), np.zeros((len(ridges), n_targets, round_up(width)))
    inverses[:, :width] = (values > 0) / (values + ridges[:, None])
    coef[..., :width] = pulls @ axes.T * inverses[:, None, :width]
    job = _Job(width=width, inverses=inverses, coef=coef, targets=np.ascontiguousarray(targets))
    job.weights, job.mean_share = design.root_weights**2, design.centres / design.weight
    job.errors = errors = np.empty((len(ridges), n_rows, n_targets))
    step, offsets = max(_CELLS_AT_ONCE // width, 512), -(axes @ design.means)
    job.n_parts = design.table.n_threads if n_rows > step else 1
    for job.first_row in range(0, n_rows, step):
        rows: Any = np.arange(job.first_row, min(job.first_row + step, n_rows))
        job.scores = product(design.table.with_rows(rows), axes, offsets)
        run_parallel(_find_errors, job, job.n_parts)
    for index, row in np.argwhere(np.isnan(errors[..., 0])).tolist():
        others = Design(design.table, job.weights * (np.arange(n_rows) != row), design.centres)
        found, _ = solve_directly(others, targets, np.full(n_targets, ridges[index]))
        own = design.table.with_rows([row]).dense_copy()[0]
        errors[index, row] = targets[row] - found.coef @ (own - found.origin) - found.levels
    return errors


@kernel
def _find_errors(job: _Job, part: int) -> None:
    width, pitch, n_rows = job.width, round_up(job.width), len(job.weights)
    count, n_targets = len(job.scores) // width, len(job.targets) // n_rows
    for i in range(*part_bounds(count, part, job.n_parts)):
        row, scores = job.first_row + i, job.scores[i * width :]
        for ridge in range(len(job.inverses) // pitch):
            for target in range(n_targets):
                inverses, coef = job.inverses[ridge * pitch :], job.coef[(ridge * n_targets + target) * pitch :]
                squares = sums = floats(0.0)
                for column in range(0, width, LANES):
                    some = load_floats(scores, column, width - column)
                    squares = fused(some * some, load(inverses, column), squares)
                    sums = fused(some, load(coef, column), sums)
                leverage = job.weights[row] * (sum_of(squares) + job.mean_share)
                residual = job.targets[row * n_targets + target] - sum_of(sums)
                job.errors[(ridge * n_rows + row) * n_targets + target] = (
                    residual / (1 - leverage) if leverage < _MOST_LEVERAGE else math.nan
                )
