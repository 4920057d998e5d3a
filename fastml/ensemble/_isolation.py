"""Finding anomalies by how few random cuts isolate them."""

import math
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import MetaEstimatorMixin, OutlierMixin

from fastml._base.progress import Progress, Reporting
from fastml._base.tables import as_float_rows, read_table
from fastml._base.targets import Weights, read_weights, rows_with_weight
from fastml._base.tree_backed import TreeBacked, count_drawn_features
from fastml._base.tree_docs import with_tree_docs
from fastml._base.tree_models import TREE_CONSTRAINTS
from fastml._base.warning import warn
from fastml._engines.forests.isolating import anomaly_scores, grow_isolation_trees
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.problem import Matrix, by_row
from fastml._engines.trees.store import Tree
from fastml._sklearn_bridge import Interval, StrOptions, validates_parameters
from fastml.ensemble._members import COUNT_OR_SHARE, GrowingEnsemble
from fastml.ensemble._meta import member_on_columns, tree_over_all_columns
from fastml.ensemble._sampling import row_chooser
from fastml.tree import ExtraTreeRegressor

_USUAL_ROWS = 256
_PARAMETERS = {
    "max_samples": ('"auto", int or float', 'Rows per tree. A float is a share of all, and "auto" is up to 256.'),
    "contamination": (
        '"auto" or float',
        'The share of the training rows to call anomalies. "auto" calls a row one if it is isolated sooner than\n'
        "an ordinary row would be.",
    ),
    "max_features": ("int or float", "Features per tree. A float is a share of all."),
    "bootstrap": ("bool", "Draw rows with replacement."),
    "random_state": ("int, RandomState or None", "Seeds all draws."),
}
_ATTRIBUTES = """\
estimators_ : list of ExtraTreeRegressor
    The trees. Each predicts a row's depth as a share of an ordinary row's, less 1.
estimator_ : ExtraTreeRegressor
    An unfitted one.
estimators_features_, estimators_samples_ : list of ndarray
    The columns and the rows that each tree drew.
max_samples_ : int
    `max_samples` as a count.
offset_ : float
    What `decision_function` subtracts from `score_samples`.
is_categorical_ : ndarray of shape (n_features,) or None
    Which features are categorical; None if none is."""


@with_tree_docs(_ATTRIBUTES, _PARAMETERS)
class IsolationForest(OutlierMixin, Reporting, GrowingEnsemble, MetaEstimatorMixin, TreeBacked):
    """Isolation forest: anomalies are the rows that few random cuts set apart.

    Examples
    --------
    >>> from fastml.ensemble import IsolationForest
    >>> model = IsolationForest(random_state=0).fit([[0.0], [0.1], [0.2], [0.3], [0.4], [50.0]])
    >>> model.predict([[0.2], [60.0]]).tolist()
    [1, -1]
    """

    _parameter_constraints: ClassVar = {
        "n_estimators": [Interval(Integral, 1, None, closed="left")],
        "max_samples": [StrOptions({"auto"}), *COUNT_OR_SHARE],
        "contamination": [StrOptions({"auto"}), Interval(Real, 0, 0.5, closed="right")],
        "max_features": COUNT_OR_SHARE,
        "bootstrap": ["boolean"],
        "n_jobs": [Integral, None],
        "verbose": ["verbose"],
        "warm_start": ["boolean"],
        **{name: TREE_CONSTRAINTS[name] for name in ("random_state", "categorical_features")},
    }
    _takes_infinities = True
    estimator, estimator_params, bootstrap_features, oob_score = None, (), False, False  # As in scikit-learn.
    max_samples: Any
    contamination: Any
    max_features: float
    bootstrap: bool
    estimators_features_: list[NDArray[np.intp]]
    offset_: float

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        max_samples: float | str = "auto",
        contamination: float | str = "auto",
        max_features: float = 1.0,
        bootstrap: bool = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Grow the trees.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            NaN, None and null are missing values.
        y : None
            Not used.
        sample_weight : array-like of shape (n_samples,), default=None
            Not negative: the rows' odds of being drawn. Rows of weight zero have no effect.

        Returns
        -------
        self
        """
        n_kept = self._count_kept_members()
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            X = draft._read_features(X, self._categories if n_kept else None)
            X, weights = by_row(X), read_weights(sample_weight, X)
            kept_rows = rows_with_weight(weights)
            draft.max_samples_ = draft._count_samples(X.shape[0] if kept_rows is None else len(kept_rows))
            draft._add_members(n_kept, X, weights, progress)
        return self

    def _set_offset(self, X: Matrix, weights: Weights) -> None:
        self.offset_ = -0.5
        if self.contamination != "auto":
            kept_rows = rows_with_weight(weights)
            self.offset_ = np.percentile(
                self._scores(X if kept_rows is None else X[kept_rows]), 100 * self.contamination
            )

    def _count_samples(self, n_rows: int) -> int:
        if isinstance(self.max_samples, str):
            return min(_USUAL_ROWS, n_rows)
        if not isinstance(self.max_samples, Integral):
            return max(int(self.max_samples * n_rows), 1)
        if int(self.max_samples) > n_rows:
            warn(
                f"max_samples ({self.max_samples}) is greater than the number of rows ({n_rows}). "
                "max_samples will be set to n_samples for estimation."
            )
        return min(int(self.max_samples), n_rows)

    def _add_members(self, n_kept: int, X: Matrix, weights: Weights, progress: Progress) -> None:
        n_all, n_features = self.n_features_in_, count_drawn_features(self.max_features, self.n_features_in_)
        if not (seeds := self._new_seeds(n_kept)):
            self._set_offset(X, weights)
            return

        def keep(model: Self, trees: list[Tree]) -> None:
            model._keep_members(n_kept, trees, plans=list(zip(seeds, samples, subsets, strict=True))[: len(trees)])
            model._set_offset(X, weights)

        report = progress.start(len(seeds), "tree", keep)
        randoms, draw = list(map(np.random.default_rng, seeds)), row_chooser(X.shape[0], weights, bool(self.bootstrap))
        samples = [np.sort(draw(each, self.max_samples_)) for each in randoms]
        subsets = [None if n_features == n_all else np.sort(each.choice(n_all, n_features, False)) for each in randoms]
        rows, places = X, samples
        is_readable = isinstance(X, np.ndarray) and X.dtype.kind == "f" and X.flags.c_contiguous
        if not is_readable and len(seeds) * self.max_samples_ < X.shape[0]:  # Only the rows drawn are converted.
            rows, places = X[np.concatenate(samples)], np.split(np.arange(len(seeds) * self.max_samples_), len(seeds))
        max_depth = math.ceil(math.log2(max(self.max_samples_, 2)))
        self.estimator_ = ExtraTreeRegressor(max_features=1, max_depth=max_depth)
        plans, counts = list(zip(seeds, places, subsets, strict=True)), self._category_counts()
        keep(self, grow_isolation_trees(as_float_rows(rows), counts, plans, max_depth, self._n_threads(), report))

    def _keep_members(self, n_kept: int, trees: list[Tree], plans: list[tuple[int, Any, Any]]) -> None:
        seeds, samples, subsets = zip(*plans, strict=True)
        n_features = count_drawn_features(self.max_features, self.n_features_in_)
        fitted = {"n_features_in_": n_features, "n_outputs_": 1, "max_features_": 1, "_categories": self._categories}
        template = self.estimator_._with_tree(trees[0], is_categorical_=self.is_categorical_, **fitted)
        every_feature = np.arange(self.n_features_in_)
        self._extend_members(
            n_kept,
            estimators_=[member_on_columns(template, *each) for each in zip(trees, seeds, subsets, strict=True)],
            estimators_features_=[every_feature if each is None else each for each in subsets],
            estimators_samples_=[each.astype(np.int32) for each in samples],
        )

    def _new_predictor(self) -> Predictor:
        self._check_members(self.estimators_, 1, [], self.estimators_features_)
        trees = map(tree_over_all_columns, self._fitted_trees(), self.estimators_features_)
        return Predictor(list(trees), self._category_counts())

    @property
    def feature_importances_(self) -> Any:
        raise AttributeError("An isolation forest has no feature_importances_: its cuts are random.")

    def _scores(self, X: Matrix) -> NDArray[np.float64]:
        predictor = self._predictor()
        return anomaly_scores(predictor.sum_values(X, True, self._n_threads())[:, 0], len(predictor.trees))

    def score_samples(self, X: Any) -> NDArray[np.float64]:
        """Return minus each row's anomaly score: near -1 for an anomaly, and -0.5 or more for an ordinary row."""
        self._predictor()
        return self._scores(read_table(self, X, self._categories)[0])

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Return `score_samples` less `offset_`, which is negative for an anomaly."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> NDArray[np.int64]:
        """Return -1 for each anomaly, and 1 for each ordinary row."""
        return np.where(self.decision_function(X) < 0, -1, 1)
