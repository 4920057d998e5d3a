"""The weighted, centred matrix that a model is fitted to. It is never formed."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.memory import Floats
from fastml._core.slicing import slices
from fastml._engines.linear.gradients import Differentiator, Gradient
from fastml._engines.linear.moments import Moments, moments_of
from fastml._engines.linear.products import product
from fastml._engines.linear.table import (
    NotFiniteError,
    Table,
    Weights,
    check_finite,
    rough_median,
    typical_rows,
)
from fastml._engines.linear.tallying import Tally, tally

DOUBLE_ERROR, _SINGLE_ERROR = 4e-16, 1e-7
_MOST_CANCELLED = 1e-3  # If centring leaves less of a sum of squares, the origin was badly chosen.
_CELLS_AT_ONCE = 1 << 18
_WIDEST_COMPLETED = 100  # Up to here, a product with all directions costs less than subtracting those of the axes.
_SINGLES_FROM = 96  # Columns. With fewer, float32 products save less than mending their errors costs.


class Solution(NamedTuple):
    """Scores are `(X - origin) @ coef.T + levels`, which stays accurate however far X is from zero."""

    coef: Floats
    levels: Floats
    origin: Floats
    n_iter: int = 0
    has_converged: bool = True


class Design:
    """`table` is X less an `origin` among its rows. `means` are what is left to centre, once a pass has found them."""

    is_sharded = False  # Solvers must then keep to `moments`, `squares` and the gradients.
    is_far: bool  # Whether several columns are far from zero and stay uncentred, which makes them nearly parallel.

    def __init__(self, table: Table, weights: Weights, centres: bool) -> None:
        self.weights, self.centres = weights, centres
        self.origin = table.rough_centre(weights) if centres else np.zeros(table.n_columns)
        self.table, self.means = table.shifted(self.origin) if centres else table, np.zeros(table.n_columns)
        self.weight = float(table.n_rows if weights is None else weights.sum())
        self.is_tall, self.is_float32 = table.n_rows >= table.n_columns, table.X.dtype == np.float32
        self._differentiators: dict[int, Differentiator] = {}
        self._moments: tuple[Floats | None, Moments] | None = None
        self._row_products: tuple[Floats, Floats, float] | None = None

    def mean_of(self, values: Floats) -> Floats:
        """Return the means of values per row, or zeros if nothing is centred."""
        if not self.centres:
            return np.zeros(values.shape[1:])
        return values.mean(axis=0) if self.weights is None else self.weights @ values / self.weight

    def levels_of(self, targets: Floats) -> Floats:
        """Return an origin for columns of targets, without a pass over them."""
        return rough_median(targets[typical_rows(len(targets), self.weights)]) * self.centres

    def moments(self, targets: Floats | None = None, *, may_be_single: bool = False) -> tuple[Moments, float]:
        """Return those of the columns and of any targets less their levels, and the size of their rounding errors."""
        table, width = self.table, self.table.n_columns
        if self._moments and (targets is None or targets is self._moments[0]):
            return self._moments[1], DOUBLE_ERROR
        moments, error = self._add_up_moments(targets, may_be_single)
        if table.is_dense and (moments.products.diagonal() < _MOST_CANCELLED * moments.squares)[:width].any():
            self._move_origin((self.origin + moments.means[:width]) - self.origin)
            moments, error = self._add_up_moments(targets, False)
        self.means, self._differentiators = moments.means[:width], {}
        self._moments = (targets, moments) if error == DOUBLE_ERROR else None
        return moments, error

    def _add_up_moments(self, targets: Floats | None, may_be_single: bool) -> tuple[Moments, float]:
        extras = (None, 0.0) if targets is None else (targets, self.levels_of(targets))
        return fastest_moments(self.table, self.weights, extras, self.centres, may_be_single and self.is_float32)

    def _move_origin(self, shift: Floats) -> None:
        self.origin, self.table = self.origin + shift, self.table.shifted(shift)

    def row_products(self, *, may_be_single: bool = False) -> tuple[Floats, Floats, float]:
        """Return the design times its transpose, the table's own such products, and the size of their errors."""
        if self._row_products and self._row_products[2] == DOUBLE_ERROR:
            return self._row_products
        may_be_single &= self.is_float32
        moments, error = fastest_moments(self.table.transposed(), None, (None, 0.0), False, may_be_single)
        means = self.mean_of(moments.products)
        products = moments.products - means - (means - self.mean_of(means))[:, None]
        if self.weights is not None:
            products *= np.outer(self.root_weights, self.root_weights)
        self._row_products = products, moments.products, error
        return self._row_products

    @functools.cached_property
    def root_weights(self) -> Floats:
        return np.ones(self.table.n_rows) if self.weights is None else np.sqrt(self.weights)

    @functools.cached_property
    def squares(self) -> Floats:
        """Each column's sum of squares. Finding them sets `means` and `is_far`."""
        counts = self._tally()
        self.is_far = not self.centres and int((counts.centred_squares < _MOST_CANCELLED * counts.squares).sum()) > 1
        if self.centres:
            self.means = counts.means[0]
        return (counts.centred_squares if self.centres else counts.squares)[0]

    def _tally(self) -> Tally:
        return tally(self.table, self.weights)

    def gradient(self, coef: Floats, targets: Floats | None = None) -> Floats:
        """Return that of half the squared error, for rows of coefficients and a column of targets each."""
        return self._centred(self._derive(coef, targets))

    def error_gradient(self, coef: Floats, targets: Floats, chosen: NDArray[np.bool_], levels: Floats) -> Floats:
        """Likewise, for some of the targets less their levels."""
        return self.gradient(coef, targets[:, chosen] - levels)

    def _derive(self, coef: Floats, targets: Floats | None) -> Gradient:
        differentiator = self._differentiators.get(len(coef)) if targets is None else None
        if differentiator is None:
            differentiator = Differentiator(self.table, "squared_error", targets, self.weights, len(coef))
        if targets is None:
            self._differentiators = {len(coef): differentiator}
        return differentiator.at(coef, -(coef @ self.means))

    def _centred(self, found: Gradient) -> Floats:
        return found.by_coef - found.by_intercept[:, None] * self.means

    def distances_off(self, axes: Floats) -> float:
        """Return the sum of the rows' squared distances from the span of orthonormal axes."""
        return scaled_squares(self.table, self.means, axes, np.zeros(len(axes)), 1.0).sum()

    def add_rows(self, factors: Floats) -> Floats:
        """Return the transposed design times each column of factors, as rows."""
        factors = factors * self.root_weights[:, None]
        if self.centres:
            factors -= np.outer(self.root_weights**2 / self.weight, factors.sum(axis=0))
        if factors.shape[1] == 1 and self.table.is_dense and not self.is_tall:  # Long rows would overflow a block.
            return product(self.table.transposed(), factors.T, 0.0).T
        return Differentiator(self.table, "squared_error", -factors, None, factors.shape[1]).at_zero().by_coef

    def copy(self) -> Floats:
        """Form the matrix after all, and set `means`."""
        matrix = self.table.dense_copy()
        self.means = self.mean_of(matrix)
        matrix -= self.means
        matrix *= self.root_weights[:, None]
        return matrix


def scaled_squares(table: Table, mean: Floats, axes: Floats, factors: Floats, rest: float) -> Floats:
    """Return each row's squared coordinates along orthonormal axes times their factors, added up.

    All other directions count by `rest`.
    """
    if rest and table.is_dense and table.n_columns <= _WIDEST_COMPLETED:
        axes = np.vstack([axes, np.linalg.qr(axes.T, "complete")[0].T[len(axes) :]])
        factors, rest = np.append(factors, np.full(len(axes) - len(factors), rest)), 0.0
    if table.is_dense and len(axes) and not rest:
        return _squares_along(table, mean, axes * np.sqrt(factors)[:, None])
    totals = np.empty(table.n_rows)
    for rows in slices(table.n_rows, table.n_columns, _CELLS_AT_ONCE):
        check_finite(some := table.piece(rows).dense_copy() - mean)
        along = some @ axes.T
        some -= along @ axes
        totals[rows] = np.square(along) @ factors + rest * np.vecdot(some, some)
    return totals


def _squares_along(table: Table, mean: Floats, axes: Floats) -> Floats:
    # What is left of a mean beside a shift is small, and adding the two would round it.
    table, offsets = (table.shifted(mean), 0.0) if table.shift is None else (table, -(axes @ mean))
    totals = np.empty(table.n_rows)
    for rows in slices(table.n_rows, len(axes), _CELLS_AT_ONCE):
        along = product(table.piece(rows), axes, offsets)
        np.einsum("ij,ij->i", along, along, out=totals[rows])
    return totals


def fastest_moments(
    table: Table, weights: Weights, targets: tuple[Any, Any], centres: bool, may_be_single: bool
) -> tuple[Moments, float]:
    """Also return the size of their rounding errors."""
    if may_be_single and table.is_dense and table.X.dtype.kind == "f" and table.n_columns >= _SINGLES_FROM:
        try:
            moments = moments_of(table, weights, *targets, centres=centres, is_single=True)
        except NotFiniteError:
            pass  # It may be only float32 that overflowed.
        else:
            is_constant = (moments.squares == 0) & (moments.means == 0) & centres
            if (is_constant | (moments.squares > 1e-25 * table.n_rows)).all():
                return moments, _SINGLE_ERROR
    return moments_of(table, weights, *targets, centres=centres), DOUBLE_ERROR
