"""An objective's Hessian over some columns, and then any intercept, in the forms that `proximal` needs."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.memory import Floats
from fastml._engines.linear import quadratic
from fastml._engines.linear.moments import moments_of
from fastml._engines.linear.table import Table

_WIDEST_SOFTMAX_GRAM = 1024  # In coordinates.


class Neighbourhood(NamedTuple):
    """Of a sample of rows. `curvatures` and `shares` are as `Quadratic` has them."""

    table: Table
    columns: NDArray[np.int64]
    curvatures: Floats
    shares: Floats | None
    damping: Floats | float  # Per column of the table.

    def rough_centre(self) -> Floats:
        return self.table.with_columns(self.columns).rough_centre(None)

    def hessian(self, has_ones: bool, centre: Floats | None = None) -> tuple[Floats, Floats | float]:
        """Also return the damping."""
        table, curvatures, shares = self.table.with_columns(self.columns), self.curvatures, self.shares
        table = table if centre is None else table.shifted(centre)
        ones, size = np.ones((table.n_rows, 1)) if has_ones else None, table.n_columns + has_ones
        if shares is None:
            return moments_of(table, curvatures[:, 0], ones, centres=False).products, self.damping
        n_scores = shares.shape[1]
        blocks = np.zeros((n_scores, size, n_scores, size))
        for one, other in itertools.combinations(range(n_scores), 2):
            block = moments_of(table, curvatures[:, one] * shares[:, other], ones, centres=False).products
            blocks[one, :, other] = blocks[other, :, one] = -block
            blocks[one, :, one] += block
            blocks[other, :, other] += block
        return blocks.reshape(n_scores * size, -1), self.damping

    def model(self, has_ones: bool) -> tuple[quadratic.Quadratic, Floats | float]:
        """Likewise. Its `max_rank` is that without a ridge."""
        size, n_scores = len(self.columns) + has_ones, self.curvatures.shape[1]
        if quadratic.suits_gram(self.table, size) and (n_scores == 1 or size * n_scores <= _WIDEST_SOFTMAX_GRAM):
            model = quadratic.from_gram(self.hessian(has_ones)[0], n_scores)
        else:
            model = quadratic.from_columns(self.table, self.columns, has_ones, self.curvatures, self.shares)
        model.max_rank = self.table.n_rows * n_scores
        return model, self.damping
