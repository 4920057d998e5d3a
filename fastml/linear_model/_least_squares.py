"""Least squares, with and without a ridge."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from fastml._base.docstrings import documented
from fastml._base.passes import solving
from fastml._base.tables import float_type
from fastml._base.targets import Weights
from fastml._base.warning import warn_unless
from fastml._core.blas import one_blas_thread
from fastml._core.memory import Floats
from fastml._engines.linear import least_squares
from fastml._engines.linear.coordinates import Rules
from fastml._engines.linear.design import Design, Solution
from fastml._engines.linear.lasso import solve_by_coordinates
from fastml._engines.linear.least_squares import Spectrum
from fastml._engines.linear.table import Table
from fastml._sklearn_bridge import StrOptions, validates_parameters
from fastml.linear_model._base import COUNT, NOT_NEGATIVE, LinearRegressor

_WIDEST_POSITIVE = 2048  # For the method that is exact, and keeps a dense matrix.


def design_without_idle_rows(table: Table, y: Floats, weights: Weights, centres: bool) -> tuple[Design, Floats]:
    """Rows of weight zero would make a wide design singular. Return the design, and y as columns."""
    targets = y.reshape(len(y), -1)
    if weights is not None and not weights.all() and np.count_nonzero(weights) <= table.n_columns + 1:
        Design(table, None, False).squares  # noqa: B018  Those rows must be finite too.
        rows = np.flatnonzero(weights)
        table, targets, weights = table.with_rows(rows), targets[rows], weights[rows]
    return Design(table, weights, centres), targets


def solve_ridge(
    design: Design, targets: Floats, ridges: Floats, tol: float, max_iter: int | None, *, is_positive: bool = False
) -> tuple[Solution, Spectrum | None]:
    table, spectrum = design.table, None
    if is_positive and (table.n_columns <= _WIDEST_POSITIVE or (table.is_dense and not ridges.any())):
        solution = least_squares.solve_positive(design, targets, ridges)
    elif is_positive:
        solution = solve_by_coordinates(design, targets, 0 * ridges, ridges, Rules(tol, max_iter or 1000, True))[0]
    elif least_squares.is_direct(design):
        solution, spectrum = least_squares.solve_directly(design, targets, ridges)
    else:
        solution = least_squares.solve_iteratively(design, targets, ridges, tol, max_iter)
    warn_unless(solution.has_converged, f"The solver did not converge in {solution.n_iter} iterations.")
    return solution, spectrum


@documented()
class LinearRegression(LinearRegressor):
    """Ordinary least squares. Of several equally good coefficients, it finds those of least norm.

    Parameters
    ----------
    fit_intercept : bool, default=True
    copy_X : bool, default=True
        Has no effect: X is never changed.
    tol : float, default=1e-6
        For large sparse X, which is solved by iteration: the share of its first size that the gradient must shrink to.
    n_jobs : int, default=None
        The most threads to use. None means all cores.
    positive : bool, default=False
        Whether to keep the coefficients from being negative.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    rank_ : int
        That of the centred X, whatever the columns' units. Only after a direct solution without `positive`.
    singular_ : ndarray of shape (min(n_samples, n_features),)
        Its singular values, likewise.
    {input}
    """

    _parameter_constraints: ClassVar = {
        "fit_intercept": ["boolean"],
        "copy_X": ["boolean"],
        "tol": [NOT_NEGATIVE],
        "n_jobs": [None, Integral],
        "positive": ["boolean"],
    }
    tol: float
    positive: bool

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the weighted squared error, for each column of y."""
        with self._refitting() as draft:
            rows, y, weights = draft._read(X, y, sample_weight)
            with solving(draft, rows) as table:
                design, targets = design_without_idle_rows(table, y, weights, self.fit_intercept)
                draft._solve(design, targets, y, float_type(X, rows), min(rows.shape))
        return self

    def _solve(self, design: Design, targets: Floats, y: Floats, dtype: type, size: int | None = None) -> None:
        """`size` counts the singular values, if the design has lost rows."""
        ridges, size = np.zeros(targets.shape[1]), size or min(design.table.n_rows, design.table.n_columns)
        solution, spectrum = solve_ridge(design, targets, ridges, self.tol, None, is_positive=self.positive)
        self._keep_for(y, solution, dtype, keeps_one_row=True)
        self._forget("rank_")
        self._cache.pop("singular_", None)
        if spectrum:
            self.rank_, find_values = spectrum
            self._cache["singular_"] = lambda: np.append(find_values(), np.zeros(size))[:size]

    @property
    def singular_(self) -> Floats:
        """They can take longer than the fit, so they wait to be asked for."""
        found = vars(self).get("_cache", {}).get("singular_")
        if found is None:
            raise AttributeError("singular_ exists only after a direct solution.")
        if callable(found):
            with one_blas_thread():
                self._cache["singular_"] = found = found()
        return found

    def _plain_state(self) -> dict[str, Any]:
        return super()._plain_state() | ({"singular_": self.singular_} if hasattr(self, "singular_") else {})

    def _restore(self, state: dict[str, Any]) -> None:
        singular = state.pop("singular_", None)
        super()._restore(state)
        self._cache["singular_"] = singular


@documented()
class Ridge(LinearRegressor):
    """Least squares plus `alpha` times the sum of the squared coefficients.

    Parameters
    ----------
    alpha : float or array of shape (n_targets,), default=1.0
    fit_intercept : bool, default=True
        The intercept is not penalised.
    copy_X : bool, default=True
        Has no effect: X is never changed.
    max_iter : int, default=None
    tol : float, default=1e-4
        These two are for large sparse X, which is solved by iteration: the gradient must shrink to this share.
    solver : str, default="auto"
        Any of scikit-learn's names. It has no effect.
    positive : bool, default=False
        Whether to keep the coefficients from being negative.
    random_state : int, RandomState or None, default=None
        Has no effect.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    n_iter_ : ndarray of shape (n_targets,)
        1 after a direct solution.
    solver_ : str
        The `solver` given, or for "auto" scikit-learn's name for the nearest thing to the method used.
    {input}
    """

    _parameter_constraints: ClassVar = {
        "alpha": [NOT_NEGATIVE, "array-like"],
        "fit_intercept": ["boolean"],
        "copy_X": ["boolean"],
        "max_iter": [COUNT, None],
        "tol": [NOT_NEGATIVE],
        "solver": [StrOptions({"auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"})],
        "positive": ["boolean"],
        "random_state": ["random_state"],
    }
    alpha: Any
    solver: str
    max_iter: int | None
    tol: float
    positive: bool

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the weighted squared error plus the penalty, for each column of y."""
        with self._refitting() as draft:
            rows, y, weights = draft._read(X, y, sample_weight)
            with solving(draft, rows) as table:
                design, targets = design_without_idle_rows(table, y, weights, self.fit_intercept)
                draft._solve(design, targets, y, float_type(X, rows))
        return self

    def _solve(self, design: Design, targets: Floats, y: Floats, dtype: type) -> None:
        ridges = self._ridges(targets.shape[1])
        solution, spectrum = solve_ridge(design, targets, ridges, self.tol, self.max_iter, is_positive=self.positive)
        self._keep_for(y, solution, dtype)
        self.n_iter_ = np.full(len(ridges), max(solution.n_iter, 1), np.int32)
        nearest = "lbfgs" if self.positive else "cholesky" if spectrum else "sparse_cg"
        self.solver_ = nearest if self.solver == "auto" else self.solver

    def _ridges(self, n_targets: int) -> Floats:
        ridges = np.asarray(self.alpha, np.float64).ravel()
        if len(ridges) not in (1, n_targets):
            raise ValueError(
                f"Number of targets and number of penalties do not correspond: {len(ridges)} != {n_targets}"
            )
        if not 0 <= ridges.min() <= ridges.max() < np.inf:
            raise ValueError(f"alpha must be finite and not negative, got {self.alpha!r}.")
        return np.full(n_targets, ridges)
