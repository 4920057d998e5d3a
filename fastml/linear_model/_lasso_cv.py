"""The lasso and the elastic net that choose their penalties."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from fastml._base.docstrings import documented
from fastml._base.passes import solving
from fastml._base.progress import Progress, Reporting
from fastml._base.tables import float_type
from fastml._base.warning import warn_unless
from fastml._core.memory import Floats
from fastml._engines.linear.design import Design
from fastml._engines.linear.lasso import held_out_errors, solve_by_coordinates
from fastml._sklearn_bridge import StrOptions, is_routing_enabled, refuse_unrouted, validates_parameters
from fastml.linear_model._base import COUNT, POSITIVE, SHARE
from fastml.linear_model._lasso import (
    DESCENT_CONSTRAINTS,
    DESCENT_PARAMETERS,
    NOT_CONVERGED,
    CoordinateModel,
    alpha_grid,
    enet_path,
    lasso_path,
)

_PARAMETERS = f"""alphas : int or array-like, default=100
    eps : float, default=1e-3
        A count of penalties falls from the least that leaves all coefficients zero, to this share of that.
    cv : int, splitter or iterable, default=None
        None means five folds, in order.
    {DESCENT_PARAMETERS}
    verbose : int, default=0
        Whether to show a progress bar.
    n_jobs : int, default=None
        The most threads to use. None means all cores."""
_ATTRIBUTES = """alpha_ : float
    alphas_ : ndarray of shape (n_alphas,)
    mse_path_ : ndarray of shape (n_alphas, n_folds)
    coef_ : ndarray of shape (n_features,)
    intercept_ : float
    n_iter_ : int
    dual_gap_ : float
    {input}"""


class _PathSearch(Reporting, CoordinateModel):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **DESCENT_CONSTRAINTS,
        "eps": [POSITIVE],
        "alphas": [COUNT, "array-like"],
        "precompute": [StrOptions({"auto"}), "array-like", "boolean"],
        "max_iter": [COUNT],
        "cv": ["cv_object"],
        "verbose": ["verbose"],
        "n_jobs": [Integral, None],
    }
    _takes_many_targets = False
    eps: float
    alphas: Any
    cv: Any

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the penalty of least held-out error, and fit all rows with it. `params` are routed to the splitter."""
        refuse_unrouted(params, self, "fit")
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            rows, y, weights = draft._read(X, y, sample_weight)
            if is_routing_enabled():
                params = process_routing(self, "fit", sample_weight=sample_weight, **params).splitter.split
            folds = [
                tuple(_as_rows(part, len(y)) for part in fold) for fold in check_cv(self.cv).split(rows, y, **params)
            ]
            with solving(draft, rows) as table:
                draft._fit(Design(table, weights, self.fit_intercept), y, folds, float_type(X, rows), progress)
        return self

    def _fit(self, design: Design, y: Floats, folds: list[Any], dtype: type, progress: Progress) -> None:
        ratios, centred = np.asarray(vars(self).get("l1_ratio", 1), np.float64).ravel(), y - design.mean_of(y)
        if not (len(ratios) and 0 <= ratios.min() <= ratios.max() <= 1):
            raise ValueError(f"l1_ratio must be between 0 and 1, got {ratios}.")
        if not folds:
            raise ValueError("cv has no folds.")
        report = progress.start(len(folds), "fold")
        grid = alpha_grid(design, centred, self.alphas, ratios, self.eps, self.positive)
        l1s, l2s = grid * ratios[:, None], grid * (1 - ratios[:, None])
        errors, has_converged, moments = held_out_errors(design, centred, folds, l1s, l2s, self._rules(), report)
        warn_unless(has_converged, NOT_CONVERGED)
        best = np.unravel_index(errors.mean(axis=2).argmin(), grid.shape)
        self.mse_path_, self.alpha_ = errors.squeeze(), float(grid[best])
        self.alphas_ = grid if len(grid) > 1 and isinstance(self.alphas, Integral) else grid[0]
        if "l1_ratio" in vars(self):
            self.l1_ratio_ = float(ratios[best[0]])
        l1, l2 = (np.array([each[best] * design.weight]) for each in (l1s, l2s))
        self._keep_descent(
            y, design, solve_by_coordinates(design, y[:, None], l1, l2, self._rules(), None, moments), dtype
        )

    def _own_routing(self) -> MetadataRouter:
        """Return how `fit` passes its arguments on."""
        mapping = MethodMapping().add(caller="fit", callee="split")
        return MetadataRouter(owner=self).add_self_request(self).add(splitter=check_cv(self.cv), method_mapping=mapping)


def _as_rows(chosen: Any, n_rows: int) -> Any:
    """Return a splitter's indices or mask as row numbers that kernels can trust."""
    rows = np.asarray(chosen)
    is_plain = rows.dtype == np.int64 and rows.ndim == 1 and rows.size and rows.view(np.uint64).max() < n_rows
    return rows if is_plain else np.arange(n_rows)[chosen].ravel()


@documented(parameters=_PARAMETERS, attributes=_ATTRIBUTES)
class LassoCV(_PathSearch):
    """The `Lasso` whose `alpha` has the least squared error under cross-validation.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}
    """

    path = staticmethod(lasso_path)

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: Any = None,
        verbose: int = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self._keep_parameters(locals())


@documented(parameters=_PARAMETERS, attributes=_ATTRIBUTES)
class ElasticNetCV(_PathSearch):
    """The `ElasticNet` whose `alpha` and `l1_ratio` have the least squared error under cross-validation.

    Parameters
    ----------
    l1_ratio : float or list of float, default=0.5
        A list adds a first axis to `mse_path_`, and with a count of `alphas` to `alphas_`.
    {parameters}

    Attributes
    ----------
    l1_ratio_ : float
    {attributes}
    """

    _parameter_constraints: ClassVar = {**_PathSearch._parameter_constraints, "l1_ratio": [SHARE, "array-like"]}
    path = staticmethod(enet_path)

    def __init__(
        self,
        *,
        l1_ratio: Any = 0.5,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        cv: Any = None,
        copy_X: bool = True,
        verbose: int = 0,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self._keep_parameters(locals())
