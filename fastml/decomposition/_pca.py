"""Principal component analysis."""

import functools
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from fastml._base.docstrings import documented
from fastml._base.estimator import Estimator, require_fitted
from fastml._base.passes import linear_scores, solving
from fastml._base.pieces import answer_rows
from fastml._base.tables import float_type, read_matrix, read_new_rows
from fastml._core.blas import one_blas_thread
from fastml._core.memory import Floats
from fastml._core.slicing import slices
from fastml._engines.linear.design import Design, scaled_squares
from fastml._engines.linear.spectra import principal_axes
from fastml._sklearn_bridge import Interval, RealNotInt, StrOptions, validates_parameters
from fastml.decomposition._dimension import likeliest_dimension

_MOST_REMEASURED = 1 << 30
_AXES_WORTH_A_PASS, _ROWS_WORTH_A_PASS = 128, 8
_NOISE = 1e-14  # A component that varies less, as a share of the columns that it is made of, is rounding.


@documented()
class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """The orthogonal directions in which the rows vary most. Sparse X is centred without being made dense.

    Parameters
    ----------
    n_components : int, float, "mle" or None, default=None
        A count, the share of the variance to exceed, Minka's choice, or as many as X has rows or columns.
    copy : bool, default=True
        Has no effect: X is never changed.
    whiten : bool, default=False
        Whether `transform` scales each component to variance 1. One without any variance gives 0.
    svd_solver : {"auto", "full", "covariance_eigh", "arpack", "randomized"}, default="auto"
        Results are exact, except that "randomized", and "auto" where scikit-learn would choose that, allow an
        approximation at least as good as its own.
    tol, iterated_power, n_oversamples, power_iteration_normalizer
        Have no effect.
    random_state : int, RandomState or None, default=None
        For the start of an iteration. None always gives the same.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        Each has its largest entry positive.
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray of shape (n_components,)
    mean_ : ndarray of shape (n_features,)
    noise_variance_ : float
        The mean variance of the components that were left out.
    n_components_, n_samples_ : int
    {input}
    """

    _parameter_constraints: ClassVar = {
        "n_components": [
            Interval(Integral, 0, None, closed="left"),
            Interval(RealNotInt, 0, 1, closed="neither"),
            StrOptions({"mle"}),
            None,
        ],
        "copy": ["boolean"],
        "whiten": ["boolean"],
        "svd_solver": [StrOptions({"auto", "full", "covariance_eigh", "arpack", "randomized"})],
        "tol": [Interval(Real, 0, None, closed="left")],
        "iterated_power": [StrOptions({"auto"}), Interval(Integral, 0, None, closed="left")],
        "n_oversamples": [Interval(Integral, 1, None, closed="left")],
        "power_iteration_normalizer": [StrOptions({"auto", "QR", "LU", "none"})],
        "random_state": ["random_state"],
    }
    n_components: Any
    whiten: bool
    svd_solver: str
    random_state: Any
    components_: NDArray[Any]
    n_features_in_: int
    mean_: NDArray[Any]
    explained_variance_: NDArray[Any]
    explained_variance_ratio_: NDArray[Any]
    singular_values_: NDArray[Any]

    def __init__(
        self,
        n_components: Any = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: Any = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components."""
        with self._refitting() as draft:
            rows = read_matrix(draft, X, reset=True)
            with solving(draft, rows) as table:
                draft._fit(Design(table, None, True), float_type(X, rows))
        return self

    def _fit(self, design: Design, dtype: type) -> None:
        n_rows, width, wanted = design.table.n_rows, design.table.n_columns, self.n_components
        most = min(n_rows, width)
        count = int(wanted) if isinstance(wanted, Integral) else most
        if wanted == "mle" and n_rows < width:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features")
        if count > most:
            raise ValueError(f"n_components={wanted} must be between 0 and min(n_samples, n_features)={most}")
        is_large = max(n_rows, width) > 500 and (width > 1000 or n_rows < 10 * width)
        is_rough = self.svd_solver == "randomized" or (self.svd_solver == "auto" and is_large and design.table.is_dense)
        squares, axes, total = principal_axes(design, count, self._new_random, is_rough=is_rough)
        shares, variances = squares / (total or 1), squares / max(n_rows - 1, 1)
        if wanted == "mle":
            count = likeliest_dimension(variances, n_rows)
        elif wanted is not None and not isinstance(wanted, Integral):
            count = min(int(shares.cumsum().searchsorted(wanted, "right")) + 1, most)
        rest = squares[count:].sum() if len(squares) == most else max(total - squares.sum(), 0)
        if (
            len(squares) < most
            and rest < (1e-3 if design.is_float32 else 1e-6) * total
            and n_rows * width <= _MOST_REMEASURED
        ):
            rest = design.distances_off(axes)  # The difference cancelled.
        axes = axes[:count] * np.sign(axes[np.arange(count), np.abs(axes[:count]).argmax(axis=1)])[:, None]
        self.n_samples_, self.n_components_, self._exact_mean = n_rows, count, design.origin + design.means
        self.components_, self.mean_ = axes.astype(dtype, order="C"), self._exact_mean.astype(dtype)
        self.explained_variance_ = variances[:count].astype(dtype)
        self.explained_variance_ratio_ = shares[:count].astype(dtype)
        self.singular_values_ = np.sqrt(squares[:count]).astype(dtype)
        self.noise_variance_ = dtype(rest / max(n_rows - 1, 1) / max(most - count, 1))

    def _new_random(self) -> np.random.RandomState:
        return check_random_state(0 if self.random_state is None else self.random_state)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _mean(self) -> Floats:
        """Far from the origin, float32 has too few digits for it."""
        mean, exact = np.asarray(self.mean_), self._exact_mean
        return np.where(exact.astype(np.float32) == mean, exact, mean) if mean.dtype == np.float32 else mean

    def _deviations(self) -> Floats:
        return np.sqrt(self.explained_variance_, dtype=np.float64)

    def transform(self, X: Any) -> NDArray[Any]:
        """Return the centred rows' coordinates along the components."""
        require_fitted(self, "components_")
        return answer_rows(self, X, lambda rows: self._project(rows, float_type(X, rows)))

    def _project(self, rows: Any, given_type: type) -> NDArray[Any]:
        axes, dtype = self.components_, np.result_type(given_type, self.components_)
        if not len(axes):
            return np.empty((rows.shape[0], 0), dtype)
        deviations = self._deviations()
        if self.whiten:
            axes = axes / np.where(_has_variance(axes, deviations), deviations, np.inf)[:, None]
        if not isinstance(rows, np.ndarray):
            return linear_scores(self, rows, axes, -np.einsum("ij,j->i", axes, self._mean()), dtype)
        project = functools.partial(linear_scores, self, intercepts=0.0, dtype=dtype, shift=self._mean())
        # The rounding of float32 would show along short axes, which come last.
        n_long = np.count_nonzero(deviations > 1e-2 * deviations.max()) if dtype == np.float32 else 0
        if not (_AXES_WORTH_A_PASS <= n_long < len(axes) and len(rows) >= _ROWS_WORTH_A_PASS):
            return project(rows, axes, is_single=n_long == len(axes))
        scores = np.empty((len(rows), len(axes)), dtype)
        for some in slices(len(rows), len(axes)):
            scores[some, :n_long] = project(rows[some], axes[:n_long], is_single=True)
            scores[some, n_long:] = project(rows[some], axes[n_long:])
        return scores

    def inverse_transform(self, X: Any) -> NDArray[Any]:
        """Return the rows that have these coordinates, and none in other directions."""
        check_is_fitted(self, "components_")
        X = check_array(
            X, dtype=[np.float64, np.float32], ensure_min_features=0, ensure_all_finite=False, input_name="X"
        )
        axes, dtype = self.components_, np.result_type(X, self.components_)
        if X.shape[1] == len(axes) == 0:
            return np.tile(self.mean_, (len(X), 1)).astype(dtype)
        return linear_scores(
            self, X, (axes * self._deviations()[:, None] if self.whiten else axes).T, self._mean(), dtype
        )

    def _model(self) -> tuple[Floats, Floats, float]:
        """Return the axes of the probabilistic model, its variances along them, and that in all other directions."""
        check_is_fitted(self, "components_")
        noise = float(self.noise_variance_)
        return self.components_.astype(np.float64), np.maximum(self.explained_variance_, noise, dtype=np.float64), noise

    def get_covariance(self) -> NDArray[Any]:
        """Return the covariance of the probabilistic model: the components' own, and the noise's elsewhere."""
        axes, variances, noise = self._model()
        with one_blas_thread():
            covariance = axes.T * (variances - noise) @ axes + noise * np.eye(axes.shape[1])
        return covariance.astype(self.components_.dtype)

    def get_precision(self) -> NDArray[Any]:
        """Return its inverse, or if it has none its pseudo-inverse."""
        axes, variances, noise = self._model()
        inverses, rest = _inverses(axes, variances, noise)
        with one_blas_thread():
            precision = axes.T * (inverses - rest) @ axes + rest * np.eye(axes.shape[1])
        return precision.astype(self.components_.dtype)

    def score_samples(self, X: Any) -> NDArray[Any]:
        """Return each row's log-likelihood under that model (Tipping and Bishop, 1999), in the space that it spans."""
        rows, (axes, variances, noise) = read_new_rows(self, X, "components_"), self._model()
        inverses, rest = _inverses(axes, variances, noise)
        with solving(self, rows) as table:
            squares = scaled_squares(table, self._mean(), axes, inverses, rest)
        logs = np.log(inverses[inverses > 0] / (2 * np.pi)).sum()
        logs += (rows.shape[1] - len(axes)) * np.log(rest / (2 * np.pi)) if rest else 0.0
        return ((logs - squares) / 2).astype(np.result_type(float_type(X, rows), self.components_))

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean(dtype=np.float64))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.transformer_tags.preserves_dtype = True, ["float64", "float32"]
        return tags


def _has_variance(axes: NDArray[Any], deviations: Floats) -> NDArray[np.bool_]:
    if deviations.min(initial=np.inf) > _NOISE * deviations.max(initial=0):
        return deviations > 0
    squares = np.square(axes, dtype=np.float64)
    return deviations > _NOISE * np.sqrt((squares * (squares * deviations[:, None] ** 2).sum(axis=0)).sum(axis=1))


def _inverses(axes: Floats, variances: Floats, noise: float) -> tuple[Floats, float]:
    inverses = 1 / np.where(_has_variance(axes, np.sqrt(variances)), variances, np.inf)
    return inverses, 1 / noise if inverses.all() and noise > _NOISE**2 * variances[-1:].sum() else 0.0
