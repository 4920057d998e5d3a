"""Naive Bayes for counts and for flags."""

from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastml._base.docstrings import documented
from fastml._base.passes import as_table, linear_scores
from fastml._base.targets import Weights
from fastml._core.memory import Floats
from fastml._engines.linear.table import Table
from fastml._engines.linear.tallying import Tally, tally
from fastml._sklearn_bridge import Interval
from fastml.naive_bayes._base import (
    ATTRIBUTES,
    PARAMETERS,
    CountingBayes,
    Counts,
    log_shares,
    split_powers,
    without_infinities,
)

_PARAMETERS = f"""alpha : float or array-like of shape (n_features,), default=1.0
        Is added to each count.
    {PARAMETERS}"""
_ATTRIBUTES = f"""feature_count_, feature_log_prob_ : ndarray of shape (n_classes, n_features)
    {ATTRIBUTES}"""


class _ColumnSums(CountingBayes):
    _takes_sparse = True
    feature_count_: Floats
    feature_log_prob_: Floats

    def _tally(self, table: Table, labels: NDArray[Any], weights: Weights) -> Tally:
        return tally(table, weights, labels, len(self.classes_), needs_squares=False)

    def _fitted_counts(self) -> Counts:
        return self.class_count_, self.feature_count_

    def _learn(self, counts: Counts) -> None:
        self._learn_priors(counts[0].copy())
        self.feature_count_ = counts[1].copy()


@documented(parameters=_PARAMETERS, attributes=_ATTRIBUTES)
class MultinomialNB(_ColumnSums):
    """Naive Bayes for counts, such as those of words.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}
    """

    def __init__(
        self, *, alpha: Any = 1.0, force_alpha: bool = True, fit_prior: bool = True, class_prior: Any = None
    ) -> None:
        self._keep_parameters(locals())

    def _count(self, X: Any, labels: NDArray[Any], weights: Weights) -> Counts:
        found = self._tally(as_table(self, X), labels, weights)
        if found.has_negatives:
            self._refuse_negatives()
        return found.weights, found.sums

    def _learn(self, counts: Counts) -> None:
        super()._learn(counts)
        self.feature_log_prob_ = log_shares(self.feature_count_ + self._check_alpha())
        self._has_zeros = bool(self.feature_log_prob_.min() == -np.inf)

    def _log_likelihoods(self, X: Any) -> tuple[Floats, Floats | None]:
        coef, intercepts = self.feature_log_prob_, self._finite_log_priors()
        if self._has_zeros:
            coef = without_infinities(coef, self.feature_count_.sum(axis=1))
            intercepts = np.append(intercepts, np.zeros(len(coef) - len(intercepts)))
        return split_powers(linear_scores(self, X, coef, intercepts), len(self.classes_))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags


@documented(parameters=_PARAMETERS, attributes=_ATTRIBUTES)
class BernoulliNB(_ColumnSums):
    """Naive Bayes for flags. A flag that is off is evidence too.

    Parameters
    ----------
    binarize : float or None, default=0.0
        Values over this are on. With None, X must be between 0 and 1.
    {parameters}

    Attributes
    ----------
    {attributes}
    """

    _parameter_constraints: ClassVar = {
        **CountingBayes._parameter_constraints,
        "binarize": [None, Interval(Real, 0, None, closed="left")],
    }
    binarize: float | None

    def __init__(
        self,
        *,
        alpha: Any = 1.0,
        force_alpha: bool = True,
        binarize: float | None = 0.0,
        fit_prior: bool = True,
        class_prior: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def _threshold(self, X: Any) -> float | None:
        """Like NumPy, compare float32 values in float32."""
        return (
            None
            if self.binarize is None
            else float(X.dtype.type(self.binarize) if X.dtype.kind == "f" else self.binarize)
        )

    def _count(self, X: Any, labels: NDArray[Any], weights: Weights) -> Counts:
        found = self._tally(as_table(self, X, threshold=self._threshold(X)).canonical(), labels, weights)
        if found.has_negatives or (found.sums > found.weights[:, None] * (1 + 1e-9)).any():
            raise ValueError("With binarize=None, X must be between 0 and 1.")
        return found.weights, found.sums

    def _learn(self, counts: Counts) -> None:
        super()._learn(counts)
        self._smoothing = alpha = self._check_alpha()
        self.feature_log_prob_ = self._log_shares(self.feature_count_ + alpha)

    def _log_shares(self, counts: Floats) -> Floats:
        totals = self.class_count_[:, None] + 2 * self._smoothing
        return np.log(
            counts / totals if totals.all() else np.where(totals > 0, counts, 1) / np.where(totals > 0, totals, 2)
        )

    def _log_likelihoods(self, X: Any) -> tuple[Floats, Floats | None]:
        if "terms" not in self._cache:
            absent = (self.class_count_[:, None] - self.feature_count_).clip(0)
            absent[absent < 1e-13 * self.class_count_[:, None]] = 0
            with np.errstate(divide="ignore"):
                both = np.hstack([self.feature_log_prob_, self._log_shares(absent + self._smoothing)])
            on, off = np.hsplit(without_infinities(both, self.class_count_), 2)
            self._cache["terms"] = on - off, off.sum(axis=1)
        coef, intercepts = self._cache["terms"]
        intercepts = intercepts + np.append(self._finite_log_priors(), np.zeros(len(coef) - len(self.classes_)))
        X = X if isinstance(X, np.ndarray) else as_table(self, X).canonical().X
        return split_powers(linear_scores(self, X, coef, intercepts, threshold=self._threshold(X)), len(self.classes_))
