"""Ridge regression that chooses its penalty."""

from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring, get_scorer, get_scorer_names
from sklearn.model_selection import GridSearchCV
from sklearn.utils import check_scalar
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from fastml._base.docstrings import documented
from fastml._base.passes import solving
from fastml._base.tables import float_type
from fastml._base.targets import Weights
from fastml._core.memory import Floats
from fastml._engines.linear.leaving_out import leave_one_out_errors
from fastml._engines.linear.products import product
from fastml._sklearn_bridge import StrOptions, is_routing_enabled, refuse_unrouted, validates_parameters
from fastml.linear_model._base import POSITIVE, LinearRegressor
from fastml.linear_model._least_squares import Ridge, design_without_idle_rows, solve_ridge

_TOL = 1e-8  # Where the final fit iterates.


class _Echo(RegressorMixin, BaseEstimator):
    """Lets a scorer judge predictions that are already made."""

    def predict(self, predictions: Floats) -> Floats:
        return predictions

    decision_function = predict


@documented()
class RidgeCV(LinearRegressor):
    """Ridge regression with the best of several penalties, by default from leave-one-out errors in closed form.

    Parameters
    ----------
    alphas : array-like, default=(0.1, 1.0, 10.0)
    fit_intercept : bool, default=True
    scoring : str or callable, default=None
        None means the negative mean squared error, or with `cv` the R².
    cv : int, splitter or iterable, default=None
        None leaves out one row at a time.
    gcv_mode : {"auto", "svd", "eigen"}, default=None
        Has no effect.
    store_cv_results : bool, default=False
    alpha_per_target : bool, default=False
        These two need ``cv=None``.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    alpha_, best_score_ : float or ndarray of shape (n_targets,)
    cv_results_ : ndarray of shape (n_samples, n_alphas) or (n_samples, n_targets, n_alphas)
        With `store_cv_results`: each row's weighted squared error, or with `scoring` its prediction.
    {input}
    """

    _parameter_constraints: ClassVar = {
        "alphas": ["array-like", POSITIVE],
        "fit_intercept": ["boolean"],
        "scoring": [StrOptions(set(get_scorer_names())), callable, None],
        "cv": ["cv_object"],
        "gcv_mode": [StrOptions({"auto", "svd", "eigen"}), None],
        "store_cv_results": ["boolean"],
        "alpha_per_target": ["boolean"],
    }
    alphas: Any
    scoring: Any
    cv: Any
    store_cv_results: bool
    alpha_per_target: bool
    alpha_: Any
    best_score_: Any

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the penalty and fit all rows with it. `params` are routed to the splitter and the scorer."""
        refuse_unrouted(params, self, "fit")
        ridges, params = self._ridges(), params if sample_weight is None else params | {"sample_weight": sample_weight}
        with self._refitting() as draft:
            rows, y, weights = draft._read(X, y, sample_weight)
            draft._forget("cv_results_")
            if self.cv is not None:
                draft._search(rows, y, ridges, params)
            with solving(draft, rows) as table:
                design, targets = design_without_idle_rows(table, y, weights, self.fit_intercept)
                if self.cv is None:
                    errors = draft._errors(design, table, y, targets, weights, ridges)
                    draft._choose(errors, y, weights, ridges, params)
                solution, _ = solve_ridge(design, targets, np.full(targets.shape[1], draft.alpha_), _TOL, None)
                draft._keep_for(y, solution, float_type(X, rows))
        return self

    def _ridges(self) -> Floats:
        listed = list(self.alphas) if np.ndim(self.alphas) else [self.alphas]
        bounds = "neither" if self.cv is None else "left"
        if not listed:
            raise ValueError("alphas is empty.")
        for index, alpha in enumerate(listed):
            name = f"alphas[{index}]" if len(listed) > 1 else "alphas"
            check_scalar(
                alpha.item() if isinstance(alpha, np.ndarray) else alpha,
                name,
                Real,
                min_val=0.0,
                include_boundaries=bounds,
            )
        if not np.isfinite(listed).all():
            raise ValueError(f"alphas must be finite, got {self.alphas!r}.")
        return np.array(listed, np.float64)

    def _search(self, X: Any, y: Floats, ridges: Floats, params: dict[str, Any]) -> None:
        for name in ("store_cv_results", "alpha_per_target"):
            if getattr(self, name):
                raise ValueError(f"cv!=None and {name}=True are incompatible")
        model: Any = Ridge(fit_intercept=self.fit_intercept)
        if is_routing_enabled():
            model.set_fit_request(sample_weight=True)
        options = {"cv": self.cv, "scoring": self._scorer(), "refit": False, "error_score": "raise"}
        search = GridSearchCV(model, {"alpha": ridges.tolist()}, **options).fit(X, y, **params)
        self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_

    def _errors(self, design: Any, table: Any, y: Floats, targets: Floats, weights: Weights, ridges: Floats) -> Floats:
        if design.table.n_rows < 1 + self.fit_intercept:
            raise ValueError("Leaving out one row needs more than 1 sample.")
        errors = leave_one_out_errors(design, targets, ridges)
        if weights is None or len(targets) == len(y):
            return errors
        every = np.zeros((len(ridges), len(y), targets.shape[1]))
        for each, ridge in zip(every, ridges, strict=True) if self.scoring is not None else ():
            # A row of weight zero is left out already.
            found, _ = solve_ridge(design, targets, np.full(targets.shape[1], ridge), _TOL, None)
            each[:] = y.reshape(each.shape) - product(table, found.coef, found.levels - found.coef @ found.origin)
        every[:, weights > 0] = errors
        return every

    def _choose(self, errors: Floats, y: Floats, weights: Weights, ridges: Floats, params: dict[str, Any]) -> None:
        is_separate = self.alpha_per_target and errors.shape[2] > 1
        scores: Any
        if self.scoring is None:
            results = np.square(errors, out=errors) if weights is None else np.square(errors) * weights[:, None]
            scores = -results.mean(axis=1 if is_separate else (1, 2))
        else:
            results, scorer = y.reshape(errors.shape[1:]) - errors, self._scorer()
            params = process_routing(self, "fit", **params).scorer.score if is_routing_enabled() else params
            if is_separate:
                scores = [
                    [scorer(_Echo(), *pair, **params) for pair in zip(each.T, y.T, strict=True)] for each in results
                ]
            else:
                scores = [scorer(_Echo(), each.reshape(y.shape), y, **params) for each in results]
        best = np.nan_to_num(scores, nan=-np.inf).argmax(axis=0)
        self.alpha_, self.best_score_ = ridges[best] if is_separate else float(ridges[best]), np.fmax.reduce(scores)
        if self.store_cv_results:
            self.cv_results_ = np.moveaxis(results, 0, -1).reshape(*y.shape, len(ridges))

    def _scorer(self) -> Any:
        if is_routing_enabled() and self.scoring is None:
            return get_scorer("r2").set_score_request(sample_weight=True)
        return self.scoring and check_scoring(self, self.scoring)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return how `fit` passes its arguments on."""
        router = MetadataRouter(owner=self).add_self_request(self)
        router.add(scorer=self._scorer(), method_mapping=MethodMapping().add(caller="fit", callee="score"))
        return router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
