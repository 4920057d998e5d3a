"""Naive Bayes for measurements."""

from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastml._base.docstrings import documented
from fastml._base.passes import as_table, naming_bad_values
from fastml._base.targets import Weights
from fastml._core.memory import Floats
from fastml._engines.linear import bayes
from fastml._sklearn_bridge import Interval
from fastml.naive_bayes._base import Counts, NaiveBayes, checked_priors

_LEAST_VARIANCE = 1e-200


@documented()
class GaussianNB(NaiveBayes):
    """Naive Bayes with a normal distribution for each class and column.

    Parameters
    ----------
    priors : array-like of shape (n_classes,), default=None
        None means the classes' shares of the weight.
    var_smoothing : float, default=1e-9
        This share of the largest variance of any column is added to all variances.

    Attributes
    ----------
    theta_, var_ : ndarray of shape (n_classes, n_features)
        The means and the variances, in float64.
    epsilon_ : float
        What was added to those.
    classes_, class_count_, class_prior_ : ndarray of shape (n_classes,)
    {input}
    """

    _parameter_constraints: ClassVar = {
        "priors": ["array-like", None],
        "var_smoothing": [Interval(Real, 0, None, closed="left")],
    }
    _takes_sparse = False
    priors: Any
    var_smoothing: float
    theta_: Floats
    _squares: Floats

    def __init__(self, *, priors: Any = None, var_smoothing: float = 1e-9) -> None:
        self._keep_parameters(locals())

    def _count(self, X: Any, labels: NDArray[Any], weights: Weights) -> Counts:
        return bayes.class_moments(as_table(self, X), weights, labels, len(self.classes_))

    @staticmethod
    def _merged(one: Counts, other: Counts) -> Counts:
        totals, gaps = one[0] + other[0], other[1] - one[1]
        shares = (other[0] / np.where(totals > 0, totals, 1))[:, None]
        return totals, one[1] + gaps * shares, one[2] + other[2] + gaps * (gaps * shares * one[0][:, None])

    def _fitted_counts(self) -> Counts:
        return self.class_count_, self.theta_, self._squares

    def _learn(self, found: Counts) -> None:
        counts, means, squares = found
        self.class_count_, self.theta_, self._squares, shares = counts, means, squares, counts / counts.sum()
        offsets = means - means[counts.argmax()]
        between = (shares[:, None] * np.square(offsets - (shares[:, None] * offsets).sum(axis=0))).sum(axis=0)
        self.epsilon_ = self.var_smoothing * (between + squares.sum(axis=0) / counts.sum()).max()
        self.var_ = squares / np.where(counts > 0, counts, 1)[:, None] + self.epsilon_
        self.class_prior_ = shares if self.priors is None else checked_priors(self.priors, len(counts))
        if not abs(self.class_prior_.sum() - 1) <= 1e-5:
            raise ValueError("The sum of the priors should be 1.")

    def _log_priors(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.class_prior_)

    def _log_likelihoods(self, X: Any) -> tuple[Floats, Floats | None]:
        means, variances = np.asarray(self.theta_), np.asarray(self.var_)
        floored = np.maximum(variances, _LEAST_VARIANCE)
        factors, logs = -0.5 / floored, np.log(2 * np.pi * floored)
        if not variances.all():  # A column that all classes have at one value would drown the others.
            seen = self.class_count_ > 0
            is_telling = variances[seen].any(axis=0) | (np.ptp(means[seen], axis=0) > 0)
            factors, logs = factors * is_telling, logs * is_telling
        with naming_bad_values(self, X):
            intercepts = self._finite_log_priors() - logs.sum(axis=1) / 2
            return bayes.gaussian_scores(as_table(self, X), means, factors, intercepts), None
