"""K-means on small random batches."""

import functools
import math
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from fastml._base.progress import Progress
from fastml._base.tables import result_type
from fastml._base.targets import Weights
from fastml._base.warning import warn
from fastml._core.reports import Report
from fastml._core.threads import thread_count
from fastml._engines.distances.points import Matrix, dense_rows
from fastml._engines.kmeans.lloyd import BatchStepper
from fastml._engines.kmeans.predicting import label_rows
from fastml._engines.kmeans.table import Table
from fastml._sklearn_bridge import Interval, validates_parameters
from fastml.cluster._base import BaseKMeans

_ROWS_PER_CENTRE_BETWEEN_REVIVALS = 10
_MAX_KEPT_CELLS = 1 << 18


class MiniBatchKMeans(BaseKMeans):
    """K-means that moves each centre toward the mean of its rows in one batch after another.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"k-means++", "random"}, array of shape (n_clusters, n_features) or callable, default="k-means++"
        As in `KMeans`, on a sample of `init_size` rows.
    max_iter : int, default=100
        The most passes' worth of rows to draw.
    batch_size : int, default=1024
    verbose : int, default=0
        Whether to show a progress bar.
    compute_labels : bool, default=True
        Whether to label all rows at the end.
    random_state : int, RandomState or None, default=None
    tol : float, default=0.0
        If positive, stop once a step's squared moves add up to at most this times the columns' mean variance.
    max_no_improvement : int or None, default=10
        Stop after this many steps without a new low in the smoothed inertia.
    init_size : int, default=None
        None means three batches, or if that is too few, three rows per cluster.
    n_init : "auto" or int, default="auto"
        The number of starts, of which the best is run. "auto" is 3 for "random" and callables, and otherwise 1.
    reassignment_ratio : float, default=0.01
        Centres with less than this share of the largest one's weight are moved to random rows.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
    labels_ : ndarray of shape (n_samples,)
        Only with `compute_labels`.
    inertia_ : float
        Without `compute_labels`, an estimate from the batches.
    n_iter_ : int
        The passes' worth of rows drawn, rounded up.
    n_steps_ : int
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.
    """

    _parameter_constraints: ClassVar = {
        **BaseKMeans._parameter_constraints,
        "batch_size": [Interval(Integral, 1, None, closed="left")],
        "compute_labels": ["boolean"],
        "max_no_improvement": [Interval(Integral, 0, None, closed="left"), None],
        "init_size": [Interval(Integral, 1, None, closed="left"), None],
        "reassignment_ratio": [Interval(Real, 0, None, closed="left")],
    }
    batch_size: int
    compute_labels: bool
    max_no_improvement: int | None
    init_size: int | None
    reassignment_ratio: float
    _counts: NDArray[np.float64]

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: Any = "auto",
        reassignment_ratio: float = 0.01,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the centres. Rows are drawn with odds by their weights."""
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            draft._fit(*draft._read_training_rows(X, sample_weight), result_type(X), progress)
        return self

    @validates_parameters
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step, with all of X as its batch."""
        with self._refitting() as draft:
            rows, weights = draft._read_training_rows(X, sample_weight, reset=not hasattr(self, "cluster_centers_"))
            draft._step_on(
                rows, weights, result_type(getattr(self, "cluster_centers_", X)), vars(self).get("_cache", {})
            )
        return self

    def _fit(self, X: Matrix, weights: Weights, dtype: type, progress: Progress) -> None:
        n_rows, random, size = X.shape[0], check_random_state(self.random_state), self._sample_size(X.shape[0])
        checked = random.randint(0, n_rows, size)
        starts = [self._start_from_sample(X, weights, size, random) for _ in range(self._count_starts(3))]
        if len(starts) > 1:
            options: dict[str, Any] = {"measures": True, "weights": None if weights is None else weights[checked]}
            starts.sort(key=lambda start: label_rows(X[checked], start, thread_count(None), **options)[1])
        centres, batch_size = starts[0], min(self.batch_size, n_rows)
        self._begin()
        self._forget("_stream")
        label = functools.partial(label_rows, X, n_threads=thread_count(None), measures=True, weights=weights)

        def keep(model: Self, smoothed: float) -> None:
            model.n_iter_, model._counts = math.ceil(self.n_steps_ * batch_size / n_rows), self._counts.copy()
            model.inertia_ = smoothed * (n_rows if weights is None else weights.sum())
            model._finish(centres.copy(), dtype, label)

        max_steps = self.max_iter * n_rows // batch_size
        report = progress.start(max_steps, "batch", keep)
        keep(self, self._run(_batches(X, weights, batch_size, random), centres, random, X, max_steps, report))

    def _run(
        self,
        batches: Iterator[Matrix],
        centres: NDArray[Any],
        random: Any,
        X: Matrix,
        max_steps: int,
        report: Report | None,
    ) -> float:
        """Step until converged; return the smoothed inertia per row, which is also each step's state."""
        table = Table(next(batches), None, thread_count(None))
        stepper, size, n_rows = BatchStepper(table, len(centres)), table.capacity, X.shape[0]
        rate = min(2 * size / (n_rows + 1), 1)
        tolerance = self.tol * Table(X, None, thread_count(None)).mean_variance() if self.tol else 0.0
        smoothed, lowest, n_idle = 0.0, math.inf, 0
        while True:
            before = centres.copy() if tolerance else centres
            inertia = self._step(stepper, centres, random.choice, size) / size
            # The first step's inertia is that of the start, and says little.
            smoothed = inertia if self.n_steps_ <= 2 else smoothed * (1 - rate) + inertia * rate
            is_done = self.n_steps_ == max_steps
            if self.n_steps_ > 1:
                lowest, n_idle = min(lowest, smoothed), 0 if smoothed < lowest else n_idle + 1
                is_done |= tolerance > 0 and np.square(centres - before).sum() <= tolerance
                is_done |= self.max_no_improvement is not None and n_idle >= self.max_no_improvement
            if report:
                is_done |= report(is_last=is_done, loss=smoothed, state=smoothed)
            if is_done:
                return smoothed
            table.load(next(batches))

    def _step_on(self, X: Matrix, weights: Weights, dtype: type, kept: dict[str, Any]) -> None:
        """`kept` may hold the last step's tools, which cost more to make than a small step does."""
        random = None if "_stream" in vars(self) else check_random_state(self.random_state)
        if "_counts" in vars(self):
            centres = self._checked_centres(np.asarray(self._centres(), np.float64), "centers", len(self._counts))
            self._counts = self._counts.copy()
            # Steps may be smaller than float32 resolves.
            centres = np.where(self._exact_centres.astype(dtype) == centres, self._exact_centres, centres)
        else:
            self._count_starts(1)
            centres = self._start_from_sample(X, weights, self._sample_size(X.shape[0]), random)
            self._begin()
        stepper, is_plain = kept.pop("stepper", None), weights is None and isinstance(X, np.ndarray)
        if is_plain and stepper and len(X) <= stepper.table.capacity:
            stepper.table.load(X)
        else:
            stepper = BatchStepper(Table(X, weights, thread_count(None)), len(centres))
        if is_plain and X.size <= _MAX_KEPT_CELLS:
            self._cache["stepper"] = stepper
        if random is not None:
            self._stream: Any = random.get_state()
        self._step(stepper, centres, self._choose_from_stream, X.shape[0])
        self._finish(centres, dtype, stepper.label)

    def _choose_from_stream(self, *arguments: Any, **options: Any) -> NDArray[np.intp]:
        """Few steps draw, and restoring the stream costs as much as a small step."""
        random = np.random.RandomState(0)
        random.set_state(self._stream)
        chosen, self._stream = random.choice(*arguments, **options), random.get_state()
        return chosen

    def _begin(self) -> None:
        self._counts, self._n_since_revival, self.n_steps_ = np.zeros(self.n_clusters), 0, 0

    def _finish(self, centres: NDArray[np.float64], dtype: type, label: Callable[[NDArray[Any]], Any]) -> None:
        self._exact_centres, self.cluster_centers_ = centres, centres.astype(dtype)
        self._forget("labels_")
        if self.compute_labels:
            self.labels_, self.inertia_ = label(self.cluster_centers_)

    def _sample_size(self, n_rows: int) -> int:
        size = 3 * min(self.batch_size, n_rows) if self.init_size is None else self.init_size
        if self.init_size is not None and size < self.n_clusters:
            warn(
                f"init_size={size} should be larger than n_clusters={self.n_clusters}. "
                "Setting it to min(3*n_clusters, n_samples)",
                RuntimeWarning,
            )
        return min(3 * self.n_clusters if size < self.n_clusters else size, n_rows)

    def _start_from_sample(self, X: Matrix, weights: Weights, size: int, random: Any) -> NDArray[np.float64]:
        if size < X.shape[0]:
            drawn = random.randint(0, X.shape[0], size)
            if weights is not None and np.count_nonzero(weights[drawn]) < self.n_clusters:
                drawn = random.choice(np.flatnonzero(weights), size)
            X, weights = X[drawn], None if weights is None else weights[drawn]
        return self._start_from(Table(X, weights, thread_count(None)), random)

    def _step(self, stepper: BatchStepper, centres: NDArray[np.float64], choose: Any, size: int) -> float:
        self.n_steps_, self._n_since_revival = self.n_steps_ + 1, self._n_since_revival + size
        is_due = not self._counts.all() or self._n_since_revival >= _ROWS_PER_CENTRE_BETWEEN_REVIVALS * len(centres)
        inertia = stepper.step(centres, self._counts)
        if is_due:
            self._n_since_revival = 0
            self._revive(stepper.table, centres, choose)
        return inertia

    def _revive(self, table: Table, centres: NDArray[np.float64], choose: Any) -> None:
        """Move the centres that have seen too little to random rows, of which at most half are used."""
        counts = self._counts
        starved = np.flatnonzero(counts < min(self.reassignment_ratio, 1) * counts.max())
        rows = np.arange(table.X.shape[0]) if table.weights is None else np.flatnonzero(table.weights)
        starved = np.sort(starved[np.argsort(counts[starved], kind="stable")[: len(rows) // 2]])
        if len(starved):
            centres[starved] = dense_rows(table.X, choose(rows, len(starved), replace=False))
            counts[starved] = np.delete(counts, starved).min()


def _batches(X: Matrix, weights: Weights, size: int, random: Any) -> Iterator[Matrix]:
    """Draw as `random.choice` would, without adding up the odds for each batch."""
    sums = None if weights is None else weights.cumsum()
    while True:
        fractions = random.random_sample(size)
        rows = (
            (fractions * X.shape[0]).astype(np.intp)
            if sums is None
            else sums.searchsorted(fractions * sums[-1], "right")
        )
        yield X.take(rows, axis=0) if isinstance(X, np.ndarray) else X[rows]
