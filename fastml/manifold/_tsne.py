"""t-distributed stochastic neighbour embedding."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, check_non_negative

from fastml._base.docstrings import documented
from fastml._base.memory import require_memory
from fastml._base.metrics import METRIC_NAMES
from fastml._base.progress import Progress, Reporting
from fastml._base.tables import read_points
from fastml._base.warning import warn
from fastml._core.blas import one_blas_thread
from fastml._core.threads import thread_count
from fastml._engines.embedding.affinities import as_graph, conditional, joint
from fastml._engines.embedding.descent import N_EXAGGERATED, Embedder, Outcome, Schedule, place
from fastml._sklearn_bridge import Interval, StrOptions, validates_own_parameters
from fastml.decomposition import PCA
from fastml.neighbors import NearestNeighbors

_START_SPREAD = 1e-4
_BYTES_PER_NEIGHBOUR = 56
_PLACING_PERPLEXITY = 5.0  # A new point can't pull its neighbours together, so with more it would lie between groups.


@documented()
class TSNE(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Reporting):
    """Places the rows in few dimensions, so that neighbours stay neighbours.

    Parameters
    ----------
    n_components : int, default=2
        More than 3 need ``method="exact"``.
    perplexity : float, default=30.0
        About how many neighbours each row heeds.
    early_exaggeration : float, default=12.0
        The factor on attraction in the first 250 steps, in which groups form.
    learning_rate : float or "auto", default="auto"
        "auto" is ``max(n_samples / early_exaggeration / 4, 50)``.
    max_iter : int, default=1000
    n_iter_without_progress : int, default=300
        Stop after so many steps that don't lower the divergence. It is checked every 50.
    min_grad_norm : float, default=1e-7
        End a phase once the gradient's length is at most this.
    metric : str or callable, default="euclidean"
        Any that `fastml.neighbors.NearestNeighbors` takes. With "precomputed", X holds distances.
    metric_params : dict, default=None
    init : {"pca", "random"} or ndarray of shape (n_samples, n_components), default="pca"
    verbose : int, default=0
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
    method : {"barnes_hut", "exact"}, default="barnes_hut"
        "exact" takes every pair, so its time and memory grow with the square of the rows.
    angle : float, default=0.5
        A cell repels as one point if its size is less than this times its distance.
    n_jobs : int, default=None
        The most threads to use. None means all cores.

    Attributes
    ----------
    embedding_ : ndarray of float32, of shape (n_samples, n_components)
    kl_divergence_ : float
    learning_rate_ : float
    n_iter_ : int
        The number of the last step, counting from 0.
    {input}
    """

    _parameter_constraints: ClassVar = {
        "n_components": [Interval(Integral, 1, None, closed="left")],
        "perplexity": [Interval(Real, 0, None, closed="neither")],
        "early_exaggeration": [Interval(Real, 1, None, closed="left")],
        "learning_rate": [StrOptions({"auto"}), Interval(Real, 0, None, closed="neither")],
        "max_iter": [Interval(Integral, N_EXAGGERATED, None, closed="left")],
        "n_iter_without_progress": [Interval(Integral, -1, None, closed="left")],
        "min_grad_norm": [Interval(Real, 0, None, closed="left")],
        "metric": [StrOptions(METRIC_NAMES), callable],
        "metric_params": [dict, None],
        "init": [StrOptions({"pca", "random"}), np.ndarray],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
        "method": [StrOptions({"barnes_hut", "exact"})],
        "angle": [Interval(Real, 0, 1, closed="both")],
        "n_jobs": [None, Integral],
    }
    n_components: int
    perplexity: float
    early_exaggeration: float
    learning_rate: Any
    max_iter: int
    n_iter_without_progress: int
    min_grad_norm: float
    metric: Any
    metric_params: dict[str, Any] | None
    init: Any
    random_state: Any
    method: str
    angle: float
    n_jobs: int | None

    def __init__(
        self,
        n_components: int = 2,
        *,
        perplexity: float = 30.0,
        early_exaggeration: float = 12.0,
        learning_rate: Any = "auto",
        max_iter: int = 1000,
        n_iter_without_progress: int = 300,
        min_grad_norm: float = 1e-7,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        init: Any = "pca",
        verbose: int = 0,
        random_state: Any = None,
        method: str = "barnes_hut",
        angle: float = 0.5,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_parameters(locals())

    @validates_own_parameters
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the embedding."""
        with self._refitting_in_steps(X, y) as (draft, progress):
            draft._fit(draft._read(X, reset=True), progress)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> NDArray[np.float32]:
        """Find the embedding, and return a copy of it."""
        return self.fit(X).embedding_.copy()

    def transform(self, X: Any) -> NDArray[np.float32]:
        """Place new rows among the fitted ones, which stay where they are.

        Rows don't act on each other. One at distance 0 from fitted rows gets the place of the first.
        With ``metric="precomputed"``, X holds the distances to the fitted rows.
        """
        check_is_fitted(self, "embedding_")
        perplexity = min(self.perplexity, _PLACING_PERPLEXITY)
        n_threads = thread_count(self.n_jobs)
        fitted = self.embedding_
        distances, neighbours = self._neighbours_of(
            self._read(X, reset=False), min(int(3 * perplexity + 1), len(fitted))
        )
        places, is_new = fitted[neighbours[:, 0]], distances[:, 0] > 0
        if is_new.any():
            affinities = as_graph(
                conditional(distances[is_new], perplexity, n_threads), neighbours[is_new], len(fitted)
            )
            with one_blas_thread():
                places[is_new] = place(affinities, places[is_new], fitted, self._mean_sum, self._angle(), n_threads)
        return places

    def _read(self, X: Any, *, reset: bool) -> Any:
        return read_points(self, X, reset=reset, finite="allow-nan" if self.metric == "nan_euclidean" else True)

    def _angle(self) -> float:
        return 0.0 if self.method == "exact" else self.angle

    def _fit(self, X: Any, progress: Progress) -> None:
        self._check(X)
        n_rows, n_threads = X.shape[0], thread_count(self.n_jobs)
        n_neighbours = n_rows - 1 if self.method == "exact" else min(n_rows - 1, int(3 * self.perplexity + 1))
        remedy = 'Use method="barnes_hut", with a lower perplexity if need be.'
        require_memory(_BYTES_PER_NEIGHBOUR * n_rows * n_neighbours, f"{n_neighbours:,} neighbours per row", remedy)
        start = self._start(X)
        report = progress.start(self.max_iter, "iteration", TSNE._keep, "divergence")
        parameters = dict(self.metric_params or {})
        index = NearestNeighbors(metric=self.metric, p=parameters.pop("p", 2), n_jobs=self.n_jobs)
        self._index = index.set_params(metric_params=parameters or None).fit(
            X if self.metric == "precomputed" else X.copy()
        )
        embedder = Embedder(self._affinities(n_neighbours, n_threads), start, self._angle(), n_threads)
        if self.metric == "precomputed":  # New rows bring their own distances.
            self._index = None
        rate = max(n_rows / self.early_exaggeration / 4, 50.0) if self.learning_rate == "auto" else self.learning_rate
        schedule = Schedule(
            self.early_exaggeration, rate, self.max_iter, self.n_iter_without_progress, self.min_grad_norm
        )
        self.learning_rate_ = rate
        with one_blas_thread():
            self._keep(embedder.run(schedule, report))

    def _keep(self, found: Outcome) -> None:
        self.embedding_, self.kl_divergence_, self.n_iter_, self._mean_sum = found

    def _affinities(self, n_neighbours: int, n_threads: int) -> Any:
        distances, neighbours = self._neighbours_of(None, n_neighbours)
        return joint(conditional(distances, self.perplexity, n_threads), neighbours)

    def _neighbours_of(self, X: Any, count: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        index = self._index
        if index is None:
            empty = scipy.sparse.csr_array((len(self.embedding_),) * 2)
            index = NearestNeighbors(metric="precomputed").fit(empty)
        distances, neighbours = index.kneighbors(X, count)
        if not (distances.min() >= 0 and distances.max() < np.inf):
            raise ValueError(
                "All distances should be positive and finite. Is X too large, or the metric given unsuited?"
            )
        return distances, neighbours

    def _check(self, X: Any) -> None:
        if X.shape[0] < 2:
            raise ValueError("Found array with 1 sample(s) while a minimum of 2 is required by TSNE.")
        if self.perplexity >= X.shape[0]:
            raise ValueError(f"perplexity ({self.perplexity}) must be less than n_samples ({X.shape[0]})")
        if self.method == "barnes_hut" and self.n_components > 3:
            raise ValueError("'n_components' should be inferior to 4 for the barnes_hut method. Use method='exact'.")
        if isinstance(self.init, str) and self.init == "pca":
            if self.metric == "precomputed":
                raise ValueError('The parameter init="pca" cannot be used with metric="precomputed".')
            if self.metric == "nan_euclidean" and np.isnan(X.sum()):
                raise ValueError('init="pca" cannot take missing values. Use init="random".')
        if self.metric != "precomputed":
            return
        if X.shape[0] != X.shape[1]:
            raise ValueError("X should be a square distance matrix")
        check_non_negative(X, "TSNE.fit(). With metric='precomputed', X should contain positive distances.")
        if self.method == "exact" and not isinstance(X, np.ndarray):
            raise TypeError('TSNE with method="exact" does not accept sparse distances. Use method="barnes_hut".')

    def _start(self, X: Any) -> NDArray[Any]:
        shape, random = (X.shape[0], self.n_components), check_random_state(self.random_state)
        if isinstance(self.init, np.ndarray):
            if self.init.shape != shape:
                raise ValueError(f"init has shape {self.init.shape}, but the embedding has {shape}.")
            return check_array(self.init, dtype=np.float32, input_name="init")
        noise = _START_SPREAD * random.standard_normal(shape)
        if self.init == "random":
            return noise
        pca = PCA(min(self.n_components, *X.shape), random_state=random).set_output(transform="default")
        with np.errstate(invalid="ignore"):
            scores = pca.fit_transform(X).astype(np.float64)
        spreads = scores.std(axis=0)
        if not spreads[0] > 0:
            warn("X is constant, so PCA initialization is not meaningful.", RuntimeWarning)
            return noise
        # Points that start in a line would never leave it.
        n_sound = np.count_nonzero(spreads > 1e-6 * spreads[0])
        return np.hstack([scores[:, :n_sound] * (_START_SPREAD / spreads[0]), noise[:, n_sound:] * 1e-2])

    @property
    def _n_features_out(self) -> int:
        return self.embedding_.shape[1]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.pairwise = True, self.metric == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
