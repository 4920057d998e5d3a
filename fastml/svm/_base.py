"""What the two kernel machines share: their kernel, their support vectors, and scoring."""

import contextlib
import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils import assert_all_finite, check_array
from sklearn.utils.validation import check_is_fitted

from fastml._base.docstrings import documented
from fastml._base.estimator import Cache, require_fitted
from fastml._base.passes import linear_scores
from fastml._base.progress import Reporting
from fastml._base.tables import as_float_rows, read_new_rows, read_points
from fastml._base.warning import warn_unless
from fastml._core.blas import one_blas_thread
from fastml._core.memory import Floats
from fastml._core.threads import thread_count
from fastml._engines.distances.points import Matrix, is_finite
from fastml._engines.linear.table import Table
from fastml._engines.linear.tallying import tally
from fastml._engines.svm.functions import KINDS, LINEAR, PRECOMPUTED, Formula, Space
from fastml._engines.svm.machines import Machines, dense_product
from fastml._engines.svm.scoring import Scorer
from fastml._engines.svm.solving import Settings
from fastml._sklearn_bridge import Interval, StrOptions, as_configured_sparse

_DENSE_COEF_CELLS = 1 << 22

with_shared_docs = documented(
    kernel="""C : float, default=1.0
        The cost of a unit of error, beside half the squared length of the coefficients. Weights multiply it.
    kernel : {"rbf", "linear", "poly", "sigmoid", "precomputed"} or callable, default="rbf"
        With "precomputed", X holds the kernel's values against the training rows. A callable gets two
        tables and returns that matrix.
    degree : int, default=3
    gamma : {"scale", "auto"} or float, default="scale"
        "auto" is ``1 / n_features``, and "scale" divides that by the variance of all values in X.
    coef0 : float, default=0.0
    tol : float, default=1e-3
        How far the conditions of optimality may be from holding, in units of the score.
    cache_size : float, default=200
        The most MB of kernel values to keep.
    max_iter : int, default=-1
        The most steps, each on two rows. -1 means 2²⁸.
    verbose : bool, default=False
        Whether to show a progress bar.
    shrinking : bool, default=True
        Has no effect.""",
    attributes="""support_ : ndarray of shape (n_support,)
        The support vectors' rows in X.
    support_vectors_ : ndarray or sparse matrix of shape (n_support, n_features)
        Empty for a precomputed or callable kernel.
    fit_status_ : int
        1 if `max_iter` stopped the fit, and otherwise 0.
    shape_fit_ : tuple""",
)


class KernelMachine(Reporting):
    """`dual_coef_` and `intercept_` give a score per pair of classes. A regressor counts as one class."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "kernel": [StrOptions(set(KINDS)), callable],
        "degree": [Interval(Integral, 0, None, closed="left")],
        "gamma": [StrOptions({"scale", "auto"}), Interval(Real, 0, None, closed="left")],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "tol": [Interval(Real, 0, None, closed="neither")],
        "C": [Interval(Real, 0, None, closed="right")],
        "shrinking": ["boolean"],
        "cache_size": [Interval(Real, 0, None, closed="neither")],
        "verbose": ["verbose"],
        "max_iter": [Interval(Integral, -1, None, closed="left")],
    }
    _sparse_state = "support_vectors_", "dual_coef_", "_coef"
    kernel: Any
    degree: int
    gamma: Any
    coef0: float
    tol: float
    C: float
    cache_size: float
    max_iter: int
    dual_coef_: Any
    _coef: Any
    shape_fit_: tuple[int, ...]

    def _read_training_rows(self, given: Any) -> Matrix:
        """A callable's rows may be anything, so they are kept as given, and its values stand in for them."""
        if callable(self.kernel):
            self._fit_X = given.copy() if hasattr(given, "copy") else given
            self._forget("n_features_in_")
            X, self.shape_fit_ = self._call_kernel(given), getattr(given, "shape", None) or (len(given),)
        elif self.kernel == "precomputed" and scipy.sparse.issparse(given):
            raise TypeError("Sparse precomputed kernels are not supported.")
        else:
            X, self._fit_X = read_points(self, given, reset=True), None
            self.shape_fit_ = X.shape
        if (self.kernel == "precomputed" or callable(self.kernel)) and X.shape != (self.shape_fit_[0],) * 2:
            raise ValueError(
                f"Precomputed matrix must be a square matrix. Input is a {X.shape[0]}x{X.shape[1]} matrix."
            )
        return X

    def _call_kernel(self, X: Any) -> Matrix:
        values = self.kernel(X, self._fit_X)
        values = values.toarray() if scipy.sparse.issparse(values) else values
        return as_float_rows(check_array(values, input_name="the kernel's result"))

    def _limits(self, weights: Floats) -> Floats:
        return np.where(weights > 0, float(self.C), 0.0) * weights

    @contextlib.contextmanager
    def _training(self, X: Matrix, weights: Floats) -> Iterator[tuple[Space, Settings]]:
        kind, n_threads = PRECOMPUTED if callable(self.kernel) else KINDS.index(self.kernel), thread_count(None)
        table = Table(X, n_threads)
        self._gamma = 0.0 if kind in (LINEAR, PRECOMPUTED) else self._resolve_gamma(table, weights)
        self._formula = KINDS[kind], int(self.degree), float(self.coef0)
        with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
            yield self._space_on(X), Settings(self.tol, self.max_iter, self.cache_size * 2**20, n_threads)

    def _space_on(self, X: Matrix) -> Space:
        name, degree, coef0 = self._formula
        return Space(X, Formula(KINDS.index(name), self._gamma, degree, coef0))

    def _resolve_gamma(self, table: Table, weights: Floats) -> float:
        if self.gamma != "scale":
            return 1 / table.n_columns if self.gamma == "auto" else float(self.gamma)
        table = table if weights.all() else table.with_rows(np.flatnonzero(weights))
        origin = table.rough_centre(None)
        counts = tally(table.shifted(origin), None)
        variance = counts.centred_squares.mean() / table.n_rows + ((origin - origin[0]) + counts.means[0]).var()
        return float(1 / (table.n_columns * variance)) if variance > 1e-300 else 1.0

    def _keep(self, X: Matrix, machines: Machines, sign: float) -> None:
        self.support_, self.n_support_ = machines.support, machines.counts
        is_given, coef = self._formula[0] == "precomputed", sign * machines.coef + 0.0
        vectors = np.empty((0, 0)) if is_given else X[machines.support].astype(np.float64, copy=False)
        self.support_vectors_ = as_configured_sparse(vectors)
        self.dual_coef_ = coef if isinstance(X, np.ndarray) else as_configured_sparse(scipy.sparse.csr_array(coef))
        self.intercept_ = sign * np.array([each.intercept for each in machines.solutions])
        self._coef = None
        if self._formula[0] == "linear":
            rows = scipy.sparse.vstack([scipy.sparse.csr_array(sign * each.coef) for each in machines.solutions], "csr")
            self._coef = rows.toarray() if isinstance(X, np.ndarray) else rows
        self.fit_status_ = int(not all(each.has_converged for each in machines.solutions))
        advice = "Consider pre-processing your data with StandardScaler or MinMaxScaler."
        warn_unless(not self.fit_status_, f"Solver terminated early (max_iter={self.max_iter}).  {advice}")

    def _checked_coef(self) -> Floats:
        """Users can set the attributes, and kernels trust their shapes."""
        coef, counts = self.dual_coef_, self.n_support_
        coef = np.asarray(coef.toarray() if scipy.sparse.issparse(coef) else coef, np.float64)
        if self._formula[0] == "precomputed":
            n_vectors = int(((self.support_ >= 0) & (self.support_ < self.shape_fit_[0])).sum())
        else:
            n_vectors = self.support_vectors_.shape[0] if self.support_vectors_.shape[1] == self.shape_fit_[1] else -1
        if (
            coef.shape != (max(len(counts) - 1, 1), n_vectors)
            or not counts.sum() == n_vectors == len(self.support_)
            or counts.min() < 0
        ):
            raise ValueError(f"The internal representation of {type(self).__name__} was altered")
        return coef

    @property
    def coef_(self) -> Any:
        """Under the linear kernel, a row of coefficients per score. It is read-only."""
        if self.kernel == "linear":
            check_is_fitted(self, "support_")
        if self.kernel != "linear" or self._coef is None:
            raise AttributeError("coef_ is only available when using a linear kernel")
        coef = as_configured_sparse(self._coef.copy())
        (coef if isinstance(coef, np.ndarray) else coef.data).flags.writeable = False
        return coef

    def _linear_scores(self, X: Matrix) -> NDArray[np.float64]:
        if "coef" not in self._cache:
            is_small = scipy.sparse.issparse(self._coef) and math.prod(self._coef.shape) <= _DENSE_COEF_CELLS
            self._cache["coef"] = self._coef.toarray() if is_small else self._coef
        if isinstance(coef := self._cache["coef"], np.ndarray):
            return linear_scores(self, X, coef, self.intercept_)
        assert_all_finite(X, input_name="X")
        return dense_product(X, coef) + self.intercept_

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("dual_coef_", "support_vectors_", "support_", "n_support_") and "_cache" in vars(self):
            self.__dict__["_cache"] = Cache()
        super().__setattr__(name, value)

    def _read(self, given: Any) -> Matrix:
        require_fitted(self, "support_")
        if self._formula[0] == "linear":
            return read_new_rows(self, given, "support_")
        X = read_points(self, given, reset=False) if self._fit_X is None else self._call_kernel(given)
        if self._formula[0] == "precomputed" and X.shape[1] != self.shape_fit_[0]:
            raise ValueError(f"The kernel has {X.shape[1]} columns, but there were {self.shape_fit_[0]} training rows.")
        return X

    def _scorer(self, is_single: bool) -> Scorer:
        if f"scorer {is_single}" not in self._cache:
            coef, is_given = self._checked_coef(), self._formula[0] == "precomputed"
            rows = np.array(self.support_ if is_given else np.arange(coef.shape[1]), np.int32)
            self._cache[f"scorer {is_single}"] = Scorer(self._own_space(), rows, coef, self.n_support_, is_single)
        return self._cache[f"scorer {is_single}"]

    def _own_space(self) -> Space:
        if "space" not in self._cache:
            vectors = self.support_vectors_
            self._cache["space"] = self._space_on(
                as_float_rows(vectors if isinstance(vectors, np.ndarray) else scipy.sparse.csr_array(vectors))
            )
        return self._cache["space"]

    def _scores(self, X: Matrix, *, is_single: bool = False) -> NDArray[np.float64]:
        if self._formula[0] == "linear":
            return self._linear_scores(X)
        scores = self._scorer(is_single).scores(X, thread_count(None))
        scores += self.intercept_
        if not (is_single or is_finite(scores)):
            raise ValueError("The kernel's values overflow on these rows.")
        return scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise, tags.input_tags.sparse = self.kernel == "precomputed", self.kernel != "precomputed"
        return tags
