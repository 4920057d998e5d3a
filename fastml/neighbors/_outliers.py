"""Outliers by local density (Breunig, Kriegel, Ng and Sander, 2000)."""

from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import OutlierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastml._base.tables import result_type
from fastml._base.warning import warn
from fastml._sklearn_bridge import Interval, StrOptions, validates_own_parameters
from fastml.neighbors._base import K_CONSTRAINT, SEARCH_CONSTRAINTS, KNeighborsQueries, with_search_docs

_FLOOR = 1e-10  # Under a mean reach, so that duplicates have a finite density.


def _needs_novelty(method: str, novelty: bool) -> Any:
    def check(model: LocalOutlierFactor) -> bool:
        if model.novelty != novelty:
            raise AttributeError(
                f"{method} is not available when novelty={model.novelty}. Use novelty=True to judge new rows, and "
                "novelty=False with fit_predict and negative_outlier_factor_ to judge the fitted ones."
            )
        return True

    return available_if(check)


@with_search_docs
class LocalOutlierFactor(OutlierMixin, KNeighborsQueries):
    """Scores each row by how much denser its neighbours' surroundings are than its own.

    Parameters
    ----------
    n_neighbors : int, default=20
    contamination : "auto" or float, default="auto"
        The share of fitted rows to call outliers, up to 0.5. "auto" takes those with a factor above 1.5.
    novelty : bool, default=False
        Whether to judge new rows with `predict`, in place of the fitted ones with `fit_predict`.
    {parameters}

    Attributes
    ----------
    negative_outlier_factor_ : ndarray of shape (n_samples,)
        About -1 for ordinary rows, and lower for outliers.
    n_neighbors_ : int
        At most one less than the number of rows.
    offset_ : float
        Rows that score below it are outliers.
    {attributes}
    """

    _parameter_constraints: ClassVar = {
        **SEARCH_CONSTRAINTS,
        "n_neighbors": K_CONSTRAINT["n_neighbors"][:1],
        "contamination": [StrOptions({"auto"}), Interval(Real, 0, 0.5, closed="right")],
        "novelty": ["boolean"],
    }
    contamination: Any
    novelty: bool

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        contamination: Any = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_parameters(locals())

    @validates_own_parameters
    def fit(self, X: Any, y: Any = None) -> Self:
        """Score the rows of X."""
        with self._refitting() as draft:
            draft._fit(X)
        return self

    def _fit(self, X: Any) -> None:
        self._index_rows(X)
        if self.n_neighbors > self.n_samples_fit_:
            warn(
                f"n_neighbors ({self.n_neighbors}) is greater than the total number of samples "
                f"({self.n_samples_fit_}). n_neighbors will be set to (n_samples - 1) for estimation."
            )
        self.n_neighbors_ = max(1, min(self.n_neighbors, self.n_samples_fit_ - 1))
        distances, rows = self.kneighbors(n_neighbors=self.n_neighbors_)
        if np.isinf(distances[:, -1]).any():
            raise ValueError("Some rows' distances to their neighbours are undefined, or too large for float64.")
        self._last_distances = distances[:, -1].copy()
        # The floor shrinks with data in tiny units, which it would otherwise drown.
        apart = self._last_distances[self._last_distances > 0]
        self._floor = _FLOOR * min(1.0, 1e4 * float(np.median(apart))) if len(apart) else _FLOOR
        self._densities = self._density_of(distances, rows)
        scores = -self._densities.take(rows).mean(axis=1) / self._densities
        self.negative_outlier_factor_ = scores = scores.astype(result_type(X))
        self.offset_ = -1.5 if self.contamination == "auto" else np.percentile(scores, 100.0 * self.contamination)
        if scores.min() < -1e7 and not self.novelty:
            warn(
                "Duplicate values are leading to incorrect results. "
                "Increase the number of neighbors for more accurate results."
            )

    def _density_of(self, distances: NDArray[np.float64], rows: NDArray[np.int64]) -> NDArray[np.float64]:
        return 1 / (np.maximum(distances, self._last_distances.take(rows), out=distances).mean(axis=1) + self._floor)

    def _fitted_labels(self) -> NDArray[Any]:
        return np.where(self.negative_outlier_factor_ < self.offset_, -1, 1)

    @_needs_novelty("fit_predict", False)
    def fit_predict(self, X: Any, y: Any = None) -> NDArray[Any]:
        """Fit, and return -1 for outliers and 1 for the other rows."""
        return self.fit(X)._fitted_labels()

    @_needs_novelty("predict", True)
    def predict(self, X: Any = None) -> NDArray[Any]:
        """Return -1 for outliers among new rows, and 1 for the others. Without X, for the fitted rows."""
        check_is_fitted(self)
        return self._fitted_labels() if X is None else np.where(self.decision_function(X) < 0, -1, 1)

    @_needs_novelty("decision_function", True)
    def decision_function(self, X: Any) -> NDArray[Any]:
        """Return `score_samples` less `offset_`, which is negative for outliers."""
        return self.score_samples(X) - self.offset_

    @_needs_novelty("score_samples", True)
    def score_samples(self, X: Any) -> NDArray[Any]:
        """Return the negative outlier factors of new rows."""
        check_is_fitted(self)
        if X is None:
            raise ValueError("X must hold new rows. The fitted rows' scores are in negative_outlier_factor_.")
        distances, rows = self.kneighbors(X, self.n_neighbors_)
        scores = -self._densities.take(rows).mean(axis=1) / self._density_of(distances, rows)
        return scores.astype(np.result_type(result_type(X), self.negative_outlier_factor_.dtype))
