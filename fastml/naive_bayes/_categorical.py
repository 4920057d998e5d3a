"""Naive Bayes for numbered categories."""

from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastml._base.docstrings import documented
from fastml._base.passes import as_table, naming_bad_values
from fastml._base.targets import Weights
from fastml._core.memory import Floats
from fastml._engines.linear import bayes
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

MAX_COUNTS = 1 << 27


@documented(parameters=PARAMETERS, attributes=ATTRIBUTES)
class CategoricalNB(CountingBayes):
    """Naive Bayes for columns of categories numbered from 0. One that no training row had is no evidence.

    Parameters
    ----------
    alpha : float, default=1.0
        Is added to each count.
    {parameters}
    min_categories : int or array-like of shape (n_features,), default=None
        The fewest categories to smooth over.

    Attributes
    ----------
    category_count_, feature_log_prob_ : list of ndarray of shape (n_classes, n_categories)
    n_categories_ : ndarray of shape (n_features,)
    {attributes}
    """

    _parameter_constraints: ClassVar = {
        **CountingBayes._parameter_constraints,
        "alpha": [Interval(Real, 0, None, closed="left")],
        "min_categories": [None, "array-like", Interval(Integral, 1, None, closed="left")],
    }
    _takes_sparse = False
    min_categories: Any
    n_categories_: NDArray[np.int64]
    category_count_: list[Floats]

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        force_alpha: bool = True,
        fit_prior: bool = True,
        class_prior: Any = None,
        min_categories: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def _fewest_categories(self) -> NDArray[Any]:
        fewest = np.asarray(1 if self.min_categories is None else self.min_categories)
        if fewest.dtype.kind not in "iu":
            raise ValueError(f"'min_categories' should have integral type. Got {fewest.dtype} instead.")
        if fewest.shape not in ((), (1,), (self.n_features_in_,)):
            raise ValueError(
                f"'min_categories' should have shape ({self.n_features_in_},) when an array-like is provided. "
                f"Got {fewest.shape} instead."
            )
        return fewest

    def _count(self, X: Any, labels: NDArray[Any], weights: Weights) -> Counts:
        table, n_classes, fewest = as_table(self, X), len(self.classes_), self._fewest_categories()
        try:
            sizes = np.maximum(np.floor(bayes.highest_codes(table)) + 1, fewest)
        except bayes.NegativeValuesError:
            self._refuse_negatives()
        if sizes.sum() * n_classes > MAX_COUNTS:
            raise ValueError(
                f"Codes up to {sizes.max() - 1:.0f} need more than {MAX_COUNTS} counts. Number the categories from 0, "
                "for example with OrdinalEncoder."
            )
        return tuple(bayes.count_categories(table, weights, labels, n_classes, sizes.astype(np.int64)))

    @staticmethod
    def _merged(one: Counts, other: Counts) -> Counts:
        totals = []
        for narrow, wide in (sorted(pair, key=np.size) for pair in zip(one, other, strict=True)):
            totals.append(wide.copy())
            totals[-1][:, : narrow.shape[1]] += narrow
        return tuple(totals)

    def _fitted_counts(self) -> Counts:
        return tuple(self.category_count_)

    def _learn(self, counts: Counts) -> None:
        self._learn_priors(counts[0].sum(axis=1))
        self.n_categories_, alpha = np.array([each.shape[1] for each in counts], np.int64), self._check_alpha()
        self.category_count_, self.feature_log_prob_ = list(counts), [log_shares(each + alpha) for each in counts]

    def _log_likelihoods(self, X: Any) -> tuple[Floats, Floats | None]:
        if "lookups" not in self._cache:
            is_seen = np.hstack(self.category_count_).any(axis=0)
            lines = without_infinities(np.where(is_seen, np.hstack(self.feature_log_prob_), 0), self.class_count_)
            self._cache["lookups"] = bayes.arrange_lookups(np.hsplit(lines, self.n_categories_.cumsum()[:-1]))
        lines, starts = self._cache["lookups"]
        try:
            with naming_bad_values(self, X):
                scores = bayes.looked_up_scores(as_table(self, X), lines, starts, self._finite_log_priors())
        except bayes.NegativeValuesError:
            self._refuse_negatives()
        return split_powers(scores, len(self.classes_))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.positive_only = True
        return tags
