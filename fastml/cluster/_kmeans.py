"""K-means by Lloyd's iteration."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from fastml._base.progress import Keep, Progress
from fastml._base.tables import result_type
from fastml._base.warning import warn
from fastml._core.density import is_well_filled
from fastml._core.reports import divided
from fastml._core.threads import thread_count
from fastml._engines.distances.points import Matrix
from fastml._engines.kmeans.lloyd import Clusters, run_lloyd
from fastml._engines.kmeans.predicting import label_rows
from fastml._engines.kmeans.table import Table
from fastml._sklearn_bridge import StrOptions, validates_parameters
from fastml.cluster._base import BaseKMeans

_MOST_COPIED_CELLS = 1 << 27


class KMeans(BaseKMeans):
    """K-means clustering, with the decisions that float64 direct differences give.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"k-means++", "random"}, array of shape (n_clusters, n_features) or callable, default="k-means++"
        The starting centres. A callable gets X, the number of clusters and ``random_state=``.
    n_init : "auto" or int, default="auto"
        The number of starts, of which the best outcome is kept. "auto" is 10 for "random" and callables,
        and otherwise 1.
    max_iter : int, default=300
    tol : float, default=1e-4
        Stop once the centres' squared moves add up to at most this times the columns' mean variance.
    verbose : int, default=0
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
    copy_x : bool, default=True
        Has no effect: X is never changed.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        Has no effect.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
    labels_ : ndarray of shape (n_samples,)
    inertia_ : float
        The weighted sum of the rows' squared distances to their centres.
    n_iter_ : int
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> KMeans(2, init=[[0], [1]]).fit([[0], [1], [10], [12]]).cluster_centers_.tolist()
    [[0.5], [11.0]]
    """

    _parameter_constraints: ClassVar = {
        **BaseKMeans._parameter_constraints,
        "copy_x": ["boolean"],
        "algorithm": [StrOptions({"lloyd", "elkan"})],
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: Any = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the centres."""
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            draft._fit(X, sample_weight, progress)
        return self

    def _fit(self, X: Any, sample_weight: Any, progress: Progress) -> None:
        rows, weights = self._read_training_rows(X, sample_weight)
        is_copied = _is_faster_dense(rows) and not callable(self.init)
        table = Table(rows.toarray() if is_copied else rows, weights, thread_count(None))
        random = check_random_state(self.random_state)

        def keep(model: Self, state: tuple[NDArray[np.float64], int]) -> None:
            model.cluster_centers_, model.n_iter_ = state[0].astype(result_type(X)), state[1]
            model.labels_, model.inertia_ = label_rows(
                rows, model.cluster_centers_, table.n_threads, measures=True, weights=weights
            )

        tolerance = self.tol * table.mean_variance()
        self._run_starts(
            lambda: Clusters(table, self._start_from(table, random)), tolerance, result_type(X), progress, keep
        )
        if is_copied:  # The labels must be those that `predict` gives, which rounds sparse rows' ties in its own way.
            self.labels_ = label_rows(rows, self.cluster_centers_, table.n_threads)[0]

    def _run_starts(
        self, new_clusters: Callable[[], Any], tolerance: float, dtype: type, progress: Progress, keep: Keep | None
    ) -> None:
        n_starts, best = self._count_starts(10), None
        report = progress.start(n_starts * self.max_iter, "iteration", keep, "inertia")
        for own in divided(report, [1] * n_starts):
            found = run_lloyd(new_clusters(), self.max_iter, tolerance, dtype, own)
            if best is None or (found.inertia < best.inertia and not _is_renaming(found.labels, best.labels)):
                best = found
            if report and report(is_step=False, loss=best.inertia):
                break
        self.cluster_centers_, self.labels_, self.inertia_, n_used, self.n_iter_ = best  # type: ignore[assignment, misc]
        if n_used < self.n_clusters:
            warn(
                f"Number of distinct clusters ({n_used}) found smaller than n_clusters ({self.n_clusters}). "
                "Possibly due to duplicate points in X.",
                ConvergenceWarning,
            )


def _is_faster_dense(X: Matrix) -> bool:
    """Such sparse tables take two to five times as long as their dense copies."""
    is_affordable = X.shape[0] * X.shape[1] <= _MOST_COPIED_CELLS
    return is_affordable and is_well_filled(X) and (X.shape[1] <= 32 or is_well_filled(X, 1 / 4))


def _is_renaming(labels: NDArray[np.int32] | None, others: Any) -> bool:
    if labels is None:
        return False
    names = np.empty(labels.max() + 1, np.int32)
    names[labels] = others
    return np.array_equal(names[labels], others)
