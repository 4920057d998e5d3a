"""What both K-means estimators share: their starts, and all that fitted centres can do."""

from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_array

from fastml._base.estimator import require_fitted
from fastml._base.lazy import is_lazy
from fastml._base.pieces import answer_rows
from fastml._base.progress import Reporting
from fastml._base.tables import is_plain_row, read_matrix, read_points, result_type, to_points
from fastml._base.targets import Weights, read_weights, rows_with_weight
from fastml._base.warning import warn
from fastml._core.threads import thread_count
from fastml._engines.distances.matrix import all_distances
from fastml._engines.distances.metrics import EUCLIDEAN
from fastml._engines.distances.points import Matrix, dense_rows, is_finite
from fastml._engines.kmeans.predicting import label_rows, sparse_distances
from fastml._engines.kmeans.seeding import kmeans_plus_plus
from fastml._engines.kmeans.table import Table
from fastml._engines.kmeans.winners import winner_for
from fastml._sklearn_bridge import Interval, StrOptions


class BaseKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Reporting):
    """A model that is its centres."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_clusters": [Interval(Integral, 1, None, closed="left")],
        "init": [StrOptions({"k-means++", "random"}), callable, "array-like"],
        "n_init": [StrOptions({"auto"}), Interval(Integral, 1, None, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
    }
    n_clusters: int
    init: Any
    n_init: Any
    max_iter: int
    tol: float
    random_state: Any
    cluster_centers_: NDArray[Any]
    labels_: NDArray[np.int32]
    n_features_in_: int

    def _read_training_rows(self, X: Any, sample_weight: Any, *, reset: bool = True) -> tuple[Matrix, Weights]:
        X = read_points(self, X, reset=reset)
        if reset:
            self._check_row_count(X.shape[0])
        weights = read_weights(sample_weight, X)
        rows_with_weight(weights)
        return X, weights

    def _check_row_count(self, n_rows: int) -> None:
        if n_rows < self.n_clusters:
            raise ValueError(f"n_samples={n_rows} should be >= n_clusters={self.n_clusters}.")

    def _plain_state(self) -> dict[str, Any]:
        """After a fit on Dask, `labels_` is a recipe that refers to the rows."""
        return {
            name: value for name, value in super()._plain_state().items() if name != "labels_" or not is_lazy(value)
        }

    def _has_given_start(self) -> bool:
        return not (isinstance(self.init, str) or callable(self.init))

    def _count_starts(self, usual: int) -> int:
        """Resolve `n_init`. `usual` is what "auto" means for starts that vary a lot."""
        is_given = self._has_given_start()
        if self.n_init == "auto":
            return 1 if is_given or self.init == "k-means++" else usual
        if is_given and self.n_init != 1:
            warn(
                f"Explicit initial center position passed: performing only one init in {type(self).__name__} "
                f"instead of n_init={self.n_init}.",
                RuntimeWarning,
            )
        return 1 if is_given else self.n_init

    def _start_from(self, table: Table, random: np.random.RandomState) -> NDArray[np.float64]:
        if not isinstance(self.init, str):
            given = (
                self.init(table.X.copy(), self.n_clusters, random_state=random) if callable(self.init) else self.init
            )
            given = check_array(given, "csr", dtype=np.float64, input_name="init")
            return self._checked_centres(dense_rows(given, slice(None)), "initial centers", self.n_clusters).copy()
        X, weights = table.X, table.weights
        if self.init == "k-means++":
            seeds = kmeans_plus_plus(table, self.n_clusters, random)
        else:
            odds = np.full(X.shape[0], 1 / X.shape[0]) if weights is None else weights / weights.sum()
            seeds = random.choice(
                X.shape[0], self.n_clusters, replace=bool(np.count_nonzero(odds) < self.n_clusters), p=odds
            )
        return dense_rows(X, seeds).astype(np.float64)

    def _checked_centres(self, centres: NDArray[Any], name: str, n_centres: int) -> NDArray[Any]:
        if len(centres) != n_centres or not n_centres:
            raise ValueError(
                f"The shape of the {name} {centres.shape} does not match the number of clusters {n_centres}."
            )
        if centres.shape[1:] != (self.n_features_in_,):
            raise ValueError(
                f"The shape of the {name} {centres.shape} does not match the number of features "
                f"of the data {self.n_features_in_}."
            )
        return centres

    def _centres(self, *, for_sparse: bool = False) -> NDArray[Any]:
        """Return `cluster_centers_`, which users may have changed, as kernels can trust them.

        Sparse rows' centres can be large. Their kernels notice values that are not finite.
        """
        require_fitted(self, "cluster_centers_")
        centres = np.asarray(self.cluster_centers_, result_type(self.cluster_centers_), "C")
        self.__dict__.setdefault("n_features_in_", centres.shape[-1])  # Centres may be all that a user has set.
        if not (for_sparse or is_finite(centres)):
            raise ValueError("cluster_centers_ contains NaN or infinity.")
        return self._checked_centres(centres, "cluster_centers_", len(centres))

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> NDArray[np.int32]:
        """Fit, and return each row's cluster."""
        fitted = self.fit(X, sample_weight=sample_weight)
        return fitted.labels_ if hasattr(fitted, "labels_") else fitted.predict(X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> NDArray[Any]:
        """Fit, and return each row's distance to each centre."""
        return self.fit(X, sample_weight=sample_weight)._distances(X)

    def predict(self, X: Any) -> NDArray[np.int32]:
        """Return each row's nearest centre, and of equally near ones the first."""
        if is_plain_row(self, X) and (winner := winner_for(X, vars(self).get("cluster_centers_"))) >= 0:
            return np.array([winner], np.int32)
        centres = self._centres(for_sparse=issparse(X))
        return answer_rows(self, X, lambda rows: self._label(rows, centres)[0], needs_rows=True)

    def _label(self, matrix: Matrix, centres: NDArray[Any], **options: Any) -> tuple[NDArray[np.int32], float]:
        try:
            return label_rows(to_points(self, matrix, finite=False), centres, thread_count(None), **options)
        except ValueError:  # The engine notices NaN and infinities in passing, but cannot name them.
            self._centres()
            to_points(self, matrix)
            raise

    def transform(self, X: Any) -> NDArray[Any]:
        """Return each row's distance to each centre."""
        return self._distances(X)

    def _distances(self, X: Any) -> NDArray[Any]:
        centres = np.asarray(self._centres(), np.float64)
        dtype = np.result_type(result_type(X), result_type(self.cluster_centers_))

        def measure(matrix: Matrix) -> NDArray[Any]:
            if isinstance(rows := to_points(self, matrix), np.ndarray):
                return all_distances(rows, centres, EUCLIDEAN, 2.0, dtype, thread_count(None))
            return sparse_distances(rows, centres, thread_count(None)).astype(dtype, copy=False)

        return answer_rows(self, X, measure, needs_rows=True)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return minus the weighted sum of the rows' squared distances to their nearest centres."""
        centres, matrix = self._centres(for_sparse=issparse(X)), read_matrix(self, X, reset=False)
        weights = None if sample_weight is None else read_weights(sample_weight, matrix)
        return -self._label(matrix, centres, measures=True, weights=weights)[1]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.transformer_tags.preserves_dtype = True, ["float64", "float32"]
        return tags
