"""The smooth objectives of logistic regression and the squared hinge, and estimates of their curvature.

A *point* has a row per score: the coefficients, and then the score at the design's origin.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Floats, Int64s
from fastml._core.random import GOLDEN_SHARE
from fastml._engines.linear.design import Design
from fastml._engines.linear.factoring import cholesky
from fastml._engines.linear.gradients import Differentiator, Gradient
from fastml._engines.linear.moments import Moments, moments_of
from fastml._engines.linear.neighbourhood import Neighbourhood
from fastml._engines.linear.products import product
from fastml._engines.linear.table import Table, check_finite
from fastml._engines.linear.tallying import tally

_WIDEST_FACTORED = 2048
_ROWS_PER_COLUMN = 8, 200  # The range for a sample.
_FEWEST_SAMPLED = 4096
_DRAWING_COST = 6e6  # The Hessian of all rows of a small table costs less.
_PASSES_WORTH_POOLING = 8
_JITTER = 1e-12

Metric = Callable[[Floats], Floats]  # Divides a gradient by an estimate of the Hessian.


class Sample(NamedTuple):
    """Rows whose weighted products stand for those of all rows, but for the `damping` of each column."""

    table: Table
    rows: NDArray[np.int64] | slice
    factors: Floats | float  # How many rows each stands for.
    damping: Floats | float


class Curvature(NamedTuple):
    """What one score's Hessian is estimated from."""

    total: float  # Of the rows' curvatures.
    damping: Floats | float
    sums: Any  # `Moments` if the metric is factored, and otherwise a `Tally`.


class Objective:
    """The weighted sum of a loss, plus `l2` times half the coefficients' squares."""

    def __init__(self, design: Design, loss: str, targets: Floats, n_scores: int, l2: float) -> None:
        self.design, self.loss, self.targets, self.n_scores, self.l2 = design, loss, targets, n_scores, l2
        table, width = design.table, design.table.n_columns
        self.origin, self.is_binary = design.origin, loss in ("binomial", "squared_hinge")
        check_finite(design.squares)
        self._differentiator = self._new_differentiator()
        cells_per_row = table.n_cells / table.n_rows
        # In passes. One takes about as long per value as 20 products in the tile, or per sparse entry as 3 outside it.
        self._pass_cost = table.n_cells * (20 + 2 * n_scores * (n_scores > 1)) + 2e6
        self._row_cost = n_scores * cells_per_row**2 * (0.5 if table.is_dense else 4)
        self._factor_cost = n_scores * (width**3 / 2 + 2e6)
        self.is_factored = width <= _WIDEST_FACTORED and self._factor_cost < 30 * self._pass_cost
        self.is_factored &= table.n_rows >= width or width <= 200
        fewest, most = (count * width for count in _ROWS_PER_COLUMN)
        self.sample_size = max(min(max(self._pass_cost / self._row_cost, fewest), most), _FEWEST_SAMPLED)
        if table.n_rows * (self._row_cost + 20 * cells_per_row) < _DRAWING_COST:
            self.sample_size = table.n_rows

    def _new_differentiator(self) -> Differentiator:
        table, weights = self.design.table, self.design.weights
        return Differentiator(table, self.loss, self.targets, weights, self.n_scores, keeps_curvatures=True)

    def _derive(self, point: Floats, parameter: float) -> Gradient:
        return self._differentiator.at(point[:, :-1], point[:, -1], parameter)

    @property
    def is_exact(self) -> bool:
        """Whether the metric is the Hessian."""
        return self.is_binary and self.is_factored and 2 * self.sample_size > self.design.table.n_rows

    @property
    def metric_cost(self) -> float:
        """In passes."""
        n_rows = min(self.sample_size, self.design.table.n_rows)
        return (
            (n_rows * self._row_cost + self._factor_cost) / self._pass_cost if self.is_factored else 4 + self.n_scores
        )

    @property
    def pooled_cost(self) -> float | None:
        """That of `pooled_metric`, or None if it would save too little. Passes over shards are worth more."""
        n_rows = min(self.sample_size, self.design.table.n_rows)
        cost = (n_rows * self._row_cost / self.n_scores + self._factor_cost) / self._pass_cost
        pays = self.is_factored and self.metric_cost - cost > _PASSES_WORTH_POOLING and not self.design.is_sharded
        return cost if pays else None

    @property
    def curvatures(self) -> Floats:
        """By row and score, where the objective was last evaluated."""
        return self._differentiator.curvatures

    def on_rows(self, rows: NDArray[np.int64]) -> Self:
        """Return the objective for a sample, at the same origin."""
        whole, design = self.design, copy.copy(self.design)
        design.table = whole.table.with_rows(rows)
        design.weights = None if whole.weights is None else whole.weights[rows]
        design.weight = len(rows) if design.weights is None else float(design.weights.sum())
        share = design.weight / whole.weight
        design.squares = whole.squares * share
        return type(self)(design, self.loss, self.targets[rows], self.n_scores, self.l2 * share)

    def evaluate(self, point: Floats, parameter: float = 0.0, factor: float = 1.0) -> tuple[float, Floats]:
        """Return the value and the gradient. `factor` multiplies the loss."""
        coef, found = point[:, :-1], self._derive(point, parameter)
        gradient = np.empty_like(point)
        gradient[:, :-1] = factor * found.by_coef + self.l2 * coef
        gradient[:, -1] = factor * found.by_intercept * self.design.centres
        return factor * found.loss + self.l2 * float(np.vdot(coef, coef)) / 2, gradient

    def per_weight(self, value: float) -> float:
        """Return the mean loss and penalty that a value stands for."""
        return value / self.design.weight

    def scale(self, value: float) -> float:
        """Return what tolerances are shares of."""
        return max(value, 1e-4 * self.design.weight)

    def sample(self, curvatures: Floats, share: float = 1.0) -> Sample:
        """Draw rows evenly, with odds by their curvatures. Fewer will do for a `share` of the columns."""
        design, total = self.design, curvatures.sum()
        size = int(max(self.sample_size * min(2 * share, 1), _FEWEST_SAMPLED))
        if 2 * size > len(curvatures) or not total > 0:
            return Sample(design.table, slice(None), 1.0, 0.0)
        rows, factors = np.empty(size, np.int64), np.empty(size)
        count = _draw(curvatures, total / size, rows, factors)
        table, factors, rows = design.table.with_rows(rows[:count]), factors[:count], rows[:count]
        # A rare column may be all but missing from the sample, and would then seem to have no curvature.
        seen = tally(table, None)
        seen_variances = (seen.centred_squares if design.centres else seen.squares)[0] / len(rows)
        missing = np.maximum(design.squares / design.weight - 4 * seen_variances, 0)
        return Sample(table, rows, factors, missing * total)

    def near(self, point: Floats, columns: NDArray[np.int64]) -> Neighbourhood:
        """The objective must last have been evaluated at this point."""
        sample = self.sample(self.curvatures.mean(axis=1), len(columns) / self.design.table.n_columns)
        if len(point) == 1:
            curvatures = (self.curvatures[sample.rows, 0] * sample.factors)[:, None]
            return Neighbourhood(sample.table, columns, curvatures, None, sample.damping)
        shares, weights = softmax(product(sample.table, point[:, :-1], point[:, -1]), axis=1), self.design.weights
        factors = sample.factors * (np.ones(len(shares)) if weights is None else weights[sample.rows])
        return Neighbourhood(sample.table, columns, shares * factors[:, None], shares, sample.damping)

    def curvature_by_score(self, centre: Floats | None) -> Iterator[Curvature]:
        """A far design's are taken about a centre."""
        return (self._curvature_of(np.ascontiguousarray(each), centre) for each in self.curvatures.T)

    def _pooled_curvatures(self, centre: Floats | None) -> Iterator[Curvature]:
        """Give each score a multiple of their mean's."""
        total, damping, (weight, means, products, squares) = self._curvature_of(self.curvatures.mean(axis=1), centre)
        totals = self.curvatures.sum(axis=0) + _JITTER * (total + _JITTER)
        for share in totals / totals.mean():
            sums = Moments(weight * share, means, products * share, squares * share)
            yield Curvature(total * share, damping * share, sums)

    def _curvature_of(self, curvatures: Floats, centre: Floats | None) -> Curvature:
        if centre is not None:
            curvatures = curvatures + _JITTER * (curvatures.mean() + _JITTER)
        sample = self.sample(curvatures) if self.is_factored else Sample(self.design.table, slice(None), 1.0, 0.0)
        table = sample.table if centre is None else sample.table.shifted(centre)
        if self.is_factored:
            centres = self.design.centres or centre is not None
            sums: Any = moments_of(table, curvatures[sample.rows] * sample.factors, centres=centres)
        else:
            sums = tally(table, curvatures)
        return Curvature(curvatures.sum(), sample.damping, sums)

    def metric(self, factor: float = 1.0) -> Metric:
        """Return one for where the objective was last evaluated. It treats each score by itself."""
        return self._metric_from(self.curvature_by_score, factor)

    def pooled_metric(self) -> Metric:
        """Return a rougher one, for which all scores share one product of the columns."""
        return self._metric_from(self._pooled_curvatures, 1.0)

    def _metric_from(self, curvatures_about: Callable[[Floats | None], Iterator[Curvature]], factor: float) -> Metric:
        centre = self.design.table.rough_centre(self.design.weights) if self.design.is_far else None
        solvers = [
            self._solver(each, factor) if centre is None else self._far_solver(each, factor, centre)
            for each in curvatures_about(centre)
        ]

        def divide(gradient: Floats) -> Floats:
            step = np.array([solve(row) for solve, row in zip(solvers, gradient, strict=True)])
            return step - step.mean(axis=0) if self.n_scores > 1 else step  # A softmax ignores what its scores share.

        return divide

    def _solver(self, curvature: Curvature, factor: float) -> Metric:
        design, centres, l2 = self.design, self.design.centres, self.l2 / factor
        floor = l2 + _JITTER * design.squares * (curvature.total / design.weight + _JITTER)
        if self.is_factored:
            weight, means, products, squares = curvature.sums
            solve = _factored(products, squares, floor + curvature.damping)
        else:
            counts = curvature.sums
            weight, means = counts.weights[0], counts.means[0] * centres
            squares = (counts.centred_squares if centres else counts.squares)[0] + floor
            solve = ((design.squares > 0) / np.where(squares > 0, squares, 1)).__mul__
        weight = max(weight, _JITTER * design.weight)

        def divide(gradient: Floats) -> Floats:
            step = np.empty_like(gradient)
            step[:-1] = solve((gradient[:-1] - means * gradient[-1])[None])[0]
            step[-1] = gradient[-1] / weight - means @ step[:-1]
            return step / factor

        return divide

    def _far_solver(self, curvature: Curvature, factor: float, centre: Floats) -> Metric:
        """Let the farthest column stand in for an intercept. Multiples of it centre the others."""
        design = self.design
        if self.is_factored:
            moments = curvature.sums
            weight, means, products = moments.weight, centre + moments.means, moments.products.copy()
            products.flat[:: len(centre) + 1] += self.l2 / factor + curvature.damping
            squares = products.diagonal().clip(0)
        else:
            counts = curvature.sums
            weight, means = counts.weights[0], centre + counts.means[0]
            squares = counts.centred_squares[0].clip(0) + self.l2 / factor
        pivot = int(np.argmax(means**2 / (squares + 1e-30 * means**2 + 1e-300)))
        is_pivot = np.arange(len(means)) == pivot
        shares = ~is_pivot * means / means[pivot]
        squares = squares + shares**2 * squares[pivot] + is_pivot * weight * means**2
        if self.is_factored:
            products = products - np.outer(shares, products[pivot])
            products -= np.outer(products[:, pivot], shares)
            products[pivot, pivot] = squares[pivot]
            solve = _factored(products, squares, _JITTER**2 * design.squares)
        else:
            solve = (1 / np.where(squares > 0, squares, np.inf)).__mul__

        def divide(gradient: Floats) -> Floats:
            step = solve((gradient[:-1] - shares * gradient[pivot])[None])[0]
            return np.append(step - is_pivot * (shares @ step), 0) / factor

        return divide


@kernel
def _draw(odds: Float64s, spacing: float, rows: Int64s, factors: Float64s) -> int:
    """Lay the odds end to end and mark one place in each stretch. Return how many rows have a mark."""
    end, mark, n_marks, count = 0.0, 0.0, 0, 0
    for row in range(len(odds)):
        end, before = end + odds[row], n_marks
        while mark < end and n_marks < len(rows):
            n_marks += 1
            mark = (n_marks + n_marks * GOLDEN_SHARE - int(n_marks * GOLDEN_SHARE)) * spacing
        if n_marks > before:
            rows[count], factors[count] = row, (n_marks - before) * spacing / odds[row]
            count += 1
    return count


def _factored(products: Floats, squares: Floats, ridge: Floats) -> Metric:
    ridge = ridge + _JITTER * squares
    while not (found := cholesky(products, squares, ridge, 0.0)):
        ridge = 1000 * ridge
    return found.solve
