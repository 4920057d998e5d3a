"""Models that are their coefficients and intercepts."""

from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from fastml._base.estimator import Estimator, require_fitted
from fastml._base.passes import linear_scores
from fastml._base.pieces import answer_rows
from fastml._base.tables import float_type, is_plain_csr, read_matrix, result_type
from fastml._base.targets import Weights, read_single_target, read_targets, read_usable_weights
from fastml._core.memory import Floats
from fastml._core.threads import thread_count
from fastml._engines.linear.deciding import winners
from fastml._engines.linear.design import Solution
from fastml._engines.linear.few_rows import few_scores
from fastml._sklearn_bridge import Interval, as_configured_sparse

NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
POSITIVE = Interval(Real, 0, None, closed="neither")
SHARE = Interval(Real, 0, 1, closed="both")
COUNT = Interval(Integral, 1, None, closed="left")


class LinearModel(Estimator):
    """Users may read and set `coef_` and `intercept_`."""

    _sparse_state = ("coef_",)
    fit_intercept: bool
    coef_: Any
    intercept_: Any
    n_features_in_: int

    def _keep(self, solution: Solution, dtype: type) -> None:
        """Set a row of coefficients and an intercept per score.

        Far from the origin, an intercept must make up for the coefficients' rounding, and needs more digits.
        """
        self.coef_ = solution.coef.astype(dtype, order="C")
        self._exact_intercept = solution.levels - self.coef_ @ solution.origin
        self.intercept_ = self._exact_intercept.astype(dtype)
        if not (np.isfinite(self.coef_).all() and np.isfinite(self.intercept_).all()):
            raise ValueError(f"The coefficients are too large for {np.dtype(dtype)}. Rescale X or y.")

    def _dense_coef(self) -> NDArray[Any]:
        coef = self.coef_ if type(self.coef_) is np.ndarray else _as_array(self.coef_)
        return coef[None] if coef.ndim == 1 else coef

    def _intercepts(self) -> Any:
        intercept, exact = self.intercept_, vars(self).get("_exact_intercept")
        if exact is None or getattr(intercept, "dtype", None) != np.float32 or intercept.size != exact.size:
            return intercept
        return np.where(exact.astype(np.float32) == intercept, exact, intercept)

    def _scores(self, given: Any, *, keeps_type: bool = False) -> NDArray[Any]:
        """Return a column per score."""
        if "n_features_in_" not in vars(self) and "coef_" in vars(self):  # Coefficients may be all that a user has set.
            self.n_features_in_ = self._dense_coef().shape[1]
        require_fitted(self, "coef_")
        coef, intercepts = self._dense_coef(), self._intercepts()

        def type_for(X: Any) -> type:
            return float_type(given, X) if keeps_type and coef.dtype == np.float32 else np.float64

        # Checking the indices beforehand would take longer than the product.
        if is_plain_csr(self, given) and (scores := few_scores(given, coef, intercepts, type_for(given))) is not None:
            return scores
        return answer_rows(self, given, lambda X: linear_scores(self, X, coef, intercepts, type_for(X)))

    def _start_point(self, origin: Floats, n_scores: int) -> Floats:
        """Return the fitted model as a row per score, of coefficients and then the score at an origin."""
        coef = self._dense_coef().astype(np.float64)
        if coef.shape != (n_scores, len(origin)) or not np.isfinite(coef).all():
            raise ValueError(
                f"A warm start needs finite coefficients of shape {(n_scores, len(origin))}, not {coef.shape}."
            )
        return np.column_stack([coef, (coef @ origin + self._intercepts()) * self.fit_intercept])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _as_array(coef: Any) -> NDArray[Any]:
    return coef.toarray() if scipy.sparse.issparse(coef) else np.asarray(coef)


class SparseCoefficients:
    """For models that an L1 penalty can leave mostly zero."""

    coef_: Any

    def densify(self) -> Self:
        """Make `coef_` an array."""
        check_is_fitted(self, "coef_", msg="Estimator, %(name)s, must be fitted before densifying.")
        self.coef_ = _as_array(self.coef_)
        return self

    def sparsify(self) -> Self:
        """Make `coef_` a CSR matrix, which takes less room if most are zero."""
        check_is_fitted(self, "coef_", msg="Estimator, %(name)s, must be fitted before sparsifying.")
        self.coef_ = as_configured_sparse(scipy.sparse.csr_array(np.atleast_2d(_as_array(self.coef_))))
        return self


class LinearRegressor(RegressorMixin, LinearModel):
    """A score per target."""

    _takes_many_targets = True

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Floats, Weights]:
        X = read_matrix(self, X, reset=True)
        y = (read_targets if self._takes_many_targets else read_single_target)(self, y, X.shape[0], numeric=True)
        return X, y, read_usable_weights(sample_weight, X)

    def _keep_for(self, y: Floats, solution: Solution, dtype: type, *, keeps_one_row: bool = False) -> None:
        """Shape the attributes after y, as scikit-learn does."""
        self._keep(solution, dtype)
        if len(self.coef_) == 1 and not (keeps_one_row and y.ndim == 2):
            self.coef_ = self.coef_[0]
        self.intercept_ = 0.0 if not self.fit_intercept else self.intercept_[0] if y.ndim == 1 else self.intercept_

    def predict(self, X: Any) -> NDArray[Any]:
        """Return `X @ coef_.T + intercept_`."""
        scores = self._scores(X, keeps_type=True)
        return scores if self._takes_many_targets and np.ndim(self.coef_) == 2 else scores[:, 0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._takes_many_targets
        return tags


class LinearClassifier(ClassifierMixin, SparseCoefficients, LinearModel):
    """A score per class, or one for the second of two."""

    classes_: NDArray[Any]

    def decision_function(self, X: Any) -> NDArray[Any]:
        """Return each class's score, or for two classes just that of the second."""
        scores = self._scores(X, keeps_type=True)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class of the highest score."""
        scores = self._scores(X)
        found = (scores[:, 0] > 0).view(np.uint8) if scores.shape[1] == 1 else winners(scores, self._n_threads())
        return np.asarray(self.classes_).take(found)

    def _n_threads(self) -> int:
        return thread_count(vars(self).get("n_jobs"))

    def _in_own_type(self, values: Floats, X: Any) -> NDArray[Any]:
        """Return results in float32 if X and the coefficients are."""
        return values.astype(result_type(X), copy=False) if result_type(self.coef_) == np.float32 else values
