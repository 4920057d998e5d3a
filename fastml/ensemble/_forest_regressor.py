"""Forests that regress, and their quantiles."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import r2_score

from fastml._base.tables import read_table
from fastml._base.targets import Weights
from fastml._base.tree_backed import trees_of
from fastml._base.tree_models import REGRESSOR_CRITERIA, Training, TreeRegressor
from fastml._engines.forests.quantiles import (
    ANY_TARGETS,
    Calibration,
    QuantileReader,
    default_calibration,
    describe_targets,
)
from fastml._engines.trees.predicting import Predictor
from fastml._engines.trees.problem import Problem
from fastml.ensemble._forest_base import FOREST_CONSTRAINTS, BaseForest
from fastml.ensemble._sampling import draw_counts

_CALIBRATING_ROWS, _CALIBRATING_TREES = (200, 1000), 64  # A third of the rows, within these bounds.
_NEIGHBOURS = 16
_TOO_FEW_OUT_OF_BAG = 0.95  # Drawn.
_PAIRS_AT_ONCE = 1 << 20  # Of rows and trees.


class ForestRegressor(TreeRegressor, BaseForest):
    """Base of the forests that regress."""

    _parameter_constraints: ClassVar = FOREST_CONSTRAINTS | {"criterion": REGRESSOR_CRITERIA}
    _default_metric = staticmethod(r2_score)
    _calibration: Calibration

    def _keep_out_of_bag(self, means: NDArray[np.float64]) -> None:
        self.oob_prediction_ = means if self.n_outputs_ > 1 else means[:, 0]

    def _member_template(self, training: Training) -> Any:
        template = super()._member_template(training)
        template._targets = describe_targets(training.problem)
        return template

    def _learn_from_members(self, n_kept: int, training: Training) -> None:
        """Calibrate the quantiles. That takes the same small room and little time, whatever the size of the fit."""
        problem, targets = training.problem, getattr(self.estimators_[-1], "_targets", None)
        own = [i for i, member in enumerate(self.estimators_) if getattr(member, "_targets", None) == targets]
        own = own[:_CALIBRATING_TREES]  # Of the trees that were grown on these targets.
        if own[-1] < n_kept:
            return
        self._calibration = default_calibration(_NEIGHBOURS)
        if self.n_outputs_ > 1:
            return
        rows, members = _spread_rows(problem.n_rows, training.weights), [self.estimators_[i] for i in own]
        in_bag = np.ones((len(rows), len(own)), bool)
        given_rows = rows if training.kept_rows is None else training.kept_rows[rows]
        draws = draw_counts((member._sampling, member.random_state) for member in members)
        for is_drawn, counts in zip(in_bag.T, draws if self.bootstrap else (), strict=False):
            is_drawn[:] = counts.take(given_rows, mode="clip")
        if in_bag.mean() > _TOO_FEW_OUT_OF_BAG:
            in_bag[:] = True
            self._calibration["neighbours"] = self._neighbours_in_bag(problem)
        predictor = Predictor(trees_of(members), self._category_counts())
        leaves = predictor.find_leaves(problem.X_by_row[rows], True, self._n_threads())
        y = problem.targets[0, rows] * problem.target_unit
        self._new_reader(members).calibrate(leaves, y, in_bag, self._n_threads())

    def _neighbours_in_bag(self, problem: Problem) -> int:
        """Rows look too alike where cuts were searched to fit them, or where a few have most of the weight."""
        unevenness = np.square(problem.weights / problem.weights.mean()).mean() if len(problem.weights) else 1
        return int(_NEIGHBOURS * min(unevenness, 16) * (4 if self.estimator_.splitter == "best" else 1))

    def _new_reader(self, members: list[Any]) -> QuantileReader:
        targets = [getattr(member, "_targets", ANY_TARGETS) for member in members]
        return QuantileReader(trees_of(members), targets, self._calibration)

    def predict_quantiles(self, X: Any, quantiles: Any) -> NDArray[np.float64]:
        """Return quantiles of each row's target, such as the ends of an interval that holds it nine times in ten.

        They come from the leaves around the row in each tree. The fit has corrected their levels on some
        training rows, which works best with `bootstrap`. They stay within the range of the training targets.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        quantiles : float or array-like of shape (n_quantiles,)
            Levels from 0 to 1, such as ``[0.05, 0.5, 0.95]``.

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles)
        """
        predictor, levels = self._predictor(), np.array(quantiles, np.float64, ndmin=1)
        if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"quantiles must be a list of numbers from 0 to 1, got {quantiles!r}.")
        if self.n_outputs_ > 1:
            raise ValueError("predict_quantiles needs a forest with one output.")
        if self._cache.get("reader_of") is not predictor:
            self._cache.update(reader=self._new_reader(self.estimators_), reader_of=predictor)
        (X, has_missing), n_threads = read_table(self, X, self._categories), self._n_threads()
        results, step = np.empty((X.shape[0], len(levels))), _PAIRS_AT_ONCE // len(predictor.trees) + 1
        for start in range(0, len(results), step):
            leaves = predictor.find_leaves(X[start : start + step], has_missing, n_threads)
            results[start : start + step] = self._cache["reader"].quantiles(leaves, levels, n_threads)
        return results

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        return (
            state | {"_calibration": default_calibration(_NEIGHBOURS)}
            if version < 2 and "estimators_" in state
            else state
        )


def _spread_rows(n_rows: int, weights: Weights) -> NDArray[np.intp]:
    """Draw a row from each of some stretches of equal weight."""
    count = min(n_rows, max(n_rows // 3, _CALIBRATING_ROWS[0]), _CALIBRATING_ROWS[1])
    shares = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    if weights is None:
        return (shares * n_rows).astype(np.intp)
    sums = weights.cumsum()
    return sums.searchsorted(shares * sums[-1])
