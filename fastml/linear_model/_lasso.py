"""Least squares with an L1 penalty, alone or beside a ridge."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.utils import check_scalar, metadata_routing

from fastml._base.docstrings import documented
from fastml._base.passes import solving
from fastml._base.tables import float_type
from fastml._base.warning import warn_unless
from fastml._core.memory import Floats
from fastml._engines.linear import lasso
from fastml._engines.linear.coordinates import Rules
from fastml._engines.linear.design import Design, Solution
from fastml._sklearn_bridge import StrOptions, as_configured_sparse, validates_parameters
from fastml.linear_model._base import COUNT, NOT_NEGATIVE, SHARE, LinearRegressor

NOT_CONVERGED = "Objective did not converge. Raise max_iter, tol or alpha."
DESCENT_CONSTRAINTS: dict[str, list[Any]] = {
    "fit_intercept": ["boolean"],
    "precompute": ["boolean", "array-like"],
    "max_iter": [COUNT, None],
    "copy_X": ["boolean"],
    "tol": [NOT_NEGATIVE],
    "positive": ["boolean"],
    "random_state": ["random_state"],
    "selection": [StrOptions({"cyclic", "random"})],
}
DESCENT_PARAMETERS = """fit_intercept : bool, default=True
    max_iter : int, default=1000
        The most rounds. Each visits all coefficients once, and then those that aren't zero several times.
    tol : float, default=1e-4
        Stop once the duality gap is this share of y's sum of squares, and steps this share of the coefficients.
    positive : bool, default=False
        Whether to keep the coefficients from being negative.
    precompute, copy_X, selection, random_state
        Have no effect."""
_PARAMETERS = f"""{DESCENT_PARAMETERS}
    warm_start : bool, default=False
        Whether to start from the fitted coefficients."""
_ATTRIBUTES = """coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    sparse_coef_ : CSR matrix of shape (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    n_iter_ : int or list of int
    dual_gap_ : float or ndarray of shape (n_targets,)
        The most by which the objective can be above its minimum.
    {input}"""


def alpha_grid(design: Design, y: Floats, alphas: Any, l1_ratios: Floats, eps: float, positive: bool) -> Floats:
    """Return a falling row per ratio. Given a count, it starts where the first coefficient leaves zero."""
    if not isinstance(alphas, Integral):
        for index, alpha in enumerate(alphas):
            check_scalar(alpha, f"alphas[{index}]", Real, min_val=0.0, include_boundaries="left")
        if not (len(alphas) and np.isfinite(alphas).all()):
            raise ValueError("alphas must be finite, and not empty.")
        return np.tile(np.sort(np.asarray(alphas, np.float64))[::-1], (len(l1_ratios), 1))
    check_scalar(alphas, "alphas", Integral, min_val=1)
    if not l1_ratios.all():
        raise ValueError(
            "Automatic alpha grid generation is not supported for l1_ratio=0. Please supply a grid as `alphas=`."
        )
    pulls = lasso.pulls_at_zero(design, y)
    tops = max((pulls if positive else np.abs(pulls)).max(), 0) / (design.weight * l1_ratios)
    if not tops.all():
        return np.full((len(tops), int(alphas)), np.finfo(np.float64).resolution)
    return np.geomspace(tops, tops * eps, int(alphas), axis=1)


def enet_path(
    X: Any,
    y: Any,
    *,
    l1_ratio: float = 0.5,
    eps: float = 1e-3,
    alphas: Any = 100,
    precompute: Any = "auto",
    Xy: Any = None,
    copy_X: bool = True,
    coef_init: Any = None,
    verbose: int = False,
    return_n_iter: bool = False,
    positive: bool = False,
    check_input: bool = True,
    **params: Any,
) -> tuple[Any, ...]:
    """Fit `ElasticNet` to one target, without an intercept, at one penalty after another.

    Parameters
    ----------
    X, y, l1_ratio, positive, **params
        As for `ElasticNet`. `params` may be `tol`, `max_iter`, `sample_weight`, and `n_alphas` for a count.
    alphas : int or array-like, default=100
    eps : float, default=1e-3
        A count of penalties falls from the least that leaves all coefficients zero, to this share of that.
    coef_init : array-like of shape (n_features,), default=None
    return_n_iter : bool, default=False
    precompute, Xy, copy_X, verbose, check_input
        Have no effect.

    Returns
    -------
    alphas : ndarray of shape (n_alphas,)
    coefs : ndarray of shape (n_features, n_alphas)
    dual_gaps : ndarray of shape (n_alphas,)
    n_iters : list of int
        Only with `return_n_iter`.
    """
    sample_weight, count = params.pop("sample_weight", None), params.pop("n_alphas", 100)
    alphas = count if alphas is None or (isinstance(alphas, Integral) and alphas == 100) else alphas
    model: Any = ElasticNet(l1_ratio=l1_ratio, positive=positive, fit_intercept=False, **params)
    model._validate_params()
    model._takes_many_targets, model.coef_, model.intercept_ = False, coef_init, 0.0
    rows, y, weights = model._read(X, y, sample_weight)
    with solving(model, rows) as table:
        design, width = Design(table, weights, False), table.n_columns
        grid = alpha_grid(design, y, alphas, np.array([l1_ratio]), eps, positive)[0]
        start = None if coef_init is None else model._start_point(design.origin, 1)[0, :-1]
        l1s, l2s = model._penalties(grid * design.weight)
        course = lasso.Course(l1s, l2s, model._rules(), start)
        if lasso.suits_one_gram(design, len(grid)):
            path = lasso.path_from_moments(design.moments(y[:, None])[0], width, width, course)
        else:
            path = lasso.path_by_passes(design, y, course)
    warn_unless(path.has_converged, NOT_CONVERGED)
    coefs = np.zeros((width, len(grid)), float_type(X, rows))
    coefs[path.columns] = path.coef.T
    return (grid, coefs, path.gaps / design.weight, path.n_rounds.tolist())[: 3 + return_n_iter]


def lasso_path(X: Any, y: Any, **options: Any) -> tuple[Any, ...]:
    """Do as `enet_path` with ``l1_ratio=1``."""
    return enet_path(X, y, l1_ratio=1.0, **options)


class CoordinateModel(LinearRegressor):
    """A model that coordinate descent fits."""

    max_iter: int | None
    tol: float
    positive: bool
    n_iter_: Any
    dual_gap_: Any

    def _rules(self) -> Rules:
        return Rules(self.tol, min(self.max_iter or 1000, 1 << 40), self.positive)

    def _keep_descent(self, y: Floats, design: Design, found: tuple[Solution, list[lasso.Path]], dtype: type) -> None:
        solution, paths = found
        warn_unless(solution.has_converged, NOT_CONVERGED)
        self._keep_for(y, solution, dtype)
        n_iter = [int(path.n_rounds[0]) for path in paths]
        gaps = np.array([path.gaps[0] for path in paths]) / design.weight
        self.n_iter_, self.dual_gap_ = (n_iter, gaps) if len(paths) > 1 else (n_iter[0], gaps[0])


@documented(parameters=_PARAMETERS, attributes=_ATTRIBUTES)
class ElasticNet(CoordinateModel):
    """Half the mean squared error, plus ``alpha * (l1_ratio * |w|₁ + (1 - l1_ratio) * |w|₂² / 2)``.

    Parameters
    ----------
    alpha : float, default=1.0
    l1_ratio : float, default=0.5
    {parameters}

    Attributes
    ----------
    {attributes}
    """

    __metadata_request__fit: ClassVar = {"check_input": metadata_routing.UNUSED}
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **DESCENT_CONSTRAINTS,
        "alpha": [NOT_NEGATIVE],
        "l1_ratio": [SHARE],
        "warm_start": ["boolean"],
    }
    path = staticmethod(enet_path)
    alpha: float
    l1_ratio: float
    warm_start: bool

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit each column of y by itself. Input is always checked."""
        with self._refitting() as draft:
            rows, y, weights = draft._read(X, y, sample_weight)
            with solving(draft, rows) as table:
                draft._solve(Design(table, weights, self.fit_intercept), y.reshape(len(y), -1), y, float_type(X, rows))
        return self

    def _solve(self, design: Design, targets: Floats, y: Floats, dtype: type) -> None:
        is_warm = self.warm_start and hasattr(self, "coef_")
        self.__dict__.setdefault("intercept_", 0.0)
        starts = self._start_point(design.origin, targets.shape[1])[:, :-1] if is_warm else None
        penalties = self._penalties(np.full(targets.shape[1], self.alpha * design.weight))
        self._keep_descent(
            y, design, lasso.solve_by_coordinates(design, targets, *penalties, self._rules(), starts), dtype
        )

    def _penalties(self, strengths: Floats) -> tuple[Floats, Floats]:
        return strengths * self.l1_ratio, strengths * (1 - self.l1_ratio)

    @property
    def sparse_coef_(self) -> Any:
        return as_configured_sparse(scipy.sparse.csr_array(self._dense_coef()))


@documented(parameters=_PARAMETERS, attributes=_ATTRIBUTES)
class Lasso(ElasticNet):
    """Half the mean squared error, plus `alpha` times the sum of the coefficients' sizes. Many come out exactly zero.

    Parameters
    ----------
    alpha : float, default=1.0
    {parameters}

    Attributes
    ----------
    {attributes}
    """

    _parameter_constraints: ClassVar = {**DESCENT_CONSTRAINTS, "alpha": [NOT_NEGATIVE], "warm_start": ["boolean"]}
    l1_ratio = 1.0

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        copy_X: bool = True,
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self._keep_parameters(locals())
