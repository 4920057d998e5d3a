"""What all naive Bayes models share, and those among them that count."""

from abc import abstractmethod
from numbers import Real
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin

from fastml._base.estimator import Estimator, require_fitted
from fastml._base.passes import naming_bad_values
from fastml._base.pieces import answer_rows
from fastml._base.tables import read_matrix
from fastml._base.targets import Weights, read_labels, read_more_labels, read_usable_weights
from fastml._base.warning import warn
from fastml._core.memory import Floats
from fastml._core.shards import add_fields
from fastml._core.threads import thread_count
from fastml._engines.linear import deciding
from fastml._sklearn_bridge import Interval, validates_parameters

type Counts = tuple[Any, ...]
_LEAST_ALPHA = 1e-10
PARAMETERS = """force_alpha : bool, default=True
        If False, `alpha` is at least 1e-10. With ``alpha=0``, probabilities are the limits as it goes to zero.
    fit_prior : bool, default=True
        Whether the classes' priors are their shares of the weight, and not equal.
    class_prior : array-like of shape (n_classes,), default=None
        Overrides those."""
ATTRIBUTES = """classes_, class_count_, class_log_prior_ : ndarray of shape (n_classes,)
    {input}"""


class NaiveBayes(ClassifierMixin, Estimator):
    """A model of sums per class, to which `partial_fit` adds."""

    _takes_sparse: ClassVar[bool]
    classes_: NDArray[Any]
    class_count_: Floats
    n_features_in_: int

    @abstractmethod
    def _count(self, X: Any, labels: NDArray[Any], weights: Weights) -> Counts:
        """Return some rows' statistics."""

    @staticmethod
    def _merged(one: Counts, other: Counts) -> Counts:
        """Return those of both sets of rows together, without changing any array in place."""
        return add_fields(one, other)

    @abstractmethod
    def _fitted_counts(self) -> Counts: ...

    @abstractmethod
    def _learn(self, counts: Counts) -> None:
        """Set the fitted attributes."""

    @abstractmethod
    def _log_likelihoods(self, X: Any) -> tuple[Floats, Floats | None]:
        """Return those of rows and classes together, as a finite part and any powers of a vanishing `alpha`."""

    @abstractmethod
    def _log_priors(self) -> Floats:
        """They may be -inf."""

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Gather each class's statistics."""
        with self._refitting() as draft:
            rows = read_matrix(draft, X, reset=True)
            draft._add(rows, read_labels(draft, y, rows.shape[0]), sample_weight, is_first=True)
        return self

    @validates_parameters
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add more rows, with the same result as one fit to all. The first call must name all `classes`."""
        with self._refitting() as draft:
            is_first = "classes_" not in vars(self)
            rows = read_matrix(draft, X, reset=is_first)
            draft._add(rows, read_more_labels(draft, y, rows.shape[0], classes), sample_weight, is_first=is_first)
        return self

    def _add(self, X: Any, labels: NDArray[Any], sample_weight: Any, *, is_first: bool) -> None:
        self._absorb(self._checked_counts(X, labels, read_usable_weights(sample_weight, X)), is_first=is_first)

    def _checked_counts(self, X: Any, labels: NDArray[Any], weights: Weights) -> Counts:
        self._check_density(X)
        with naming_bad_values(self, X):
            return self._count(X, labels, weights)

    def _absorb(self, counts: Counts, *, is_first: bool) -> None:
        with np.errstate(divide="ignore"):
            self._learn(counts if is_first else self._merged(self._fitted_counts(), counts))

    def _check_density(self, X: Any) -> None:
        if not (self._takes_sparse or isinstance(X, np.ndarray)):
            raise TypeError("Sparse data was passed for X, but dense data is required. Use '.toarray()' to convert it.")

    def _scores(self, given: Any, *, are_relative: bool) -> Floats:
        """Relative scores leave out any powers of a vanishing `alpha` that all possible classes of a row share."""
        require_fitted(self, "classes_")
        return answer_rows(self, given, lambda X: self._scores_of(X, are_relative))

    def _scores_of(self, X: Any, are_relative: bool) -> Floats:
        self._check_density(X)
        (scores, powers), log_priors = self._log_likelihoods(X), self._log_priors()
        if log_priors.min() == -np.inf:
            scores[:, log_priors == -np.inf] = -np.inf
        if powers is not None:
            least = np.where(log_priors > -np.inf, powers, np.inf).min(axis=1, keepdims=True) if are_relative else 0.0
            scores[powers > least + 1e-9 * np.abs(least)] = -np.inf
        return scores

    def _finite_log_priors(self) -> Floats:
        log_priors = self._log_priors()
        return np.where(log_priors > -np.inf, log_priors, 0.0)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the likeliest class."""
        found = deciding.winners(self._scores(X, are_relative=True), thread_count(None))
        return self.classes_.take(found)

    def predict_proba(self, X: Any) -> Floats:
        """Return a column for each of `classes_`."""
        return deciding.softmax(self._scores(X, are_relative=True), thread_count(None))

    def predict_log_proba(self, X: Any) -> Floats:
        """Return the logarithms of `predict_proba`."""
        return deciding.softmax(self._scores(X, are_relative=True), thread_count(None), takes_logs=True)

    def predict_joint_log_proba(self, X: Any) -> Floats:
        """Return the logarithm of each row's probability together with each class."""
        return self._scores(X, are_relative=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._takes_sparse
        return tags


def checked_priors(priors: Any, n_classes: int) -> Floats:
    priors = np.array(priors, np.float64)
    if priors.shape != (n_classes,):
        raise ValueError("Number of priors must match number of classes.")
    if not (priors.min() >= 0 and 0 < priors.sum() < np.inf):
        raise ValueError("Priors must be non-negative, finite, and not all zero.")
    return priors


class CountingBayes(NaiveBayes):
    """Probabilities are smoothed shares of counts."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "alpha": [Interval(Real, 0, None, closed="left"), "array-like"],
        "fit_prior": ["boolean"],
        "class_prior": ["array-like", None],
        "force_alpha": ["boolean"],
    }
    alpha: Any
    force_alpha: bool
    fit_prior: bool
    class_prior: Any

    def _check_alpha(self) -> Any:
        alpha = np.asarray(self.alpha, np.float64)
        if alpha.ndim and alpha.shape != (self.n_features_in_,):
            raise ValueError(
                f"When alpha is an array, it should contains `n_features`. Got {len(alpha)} elements "
                f"instead of {self.n_features_in_}."
            )
        if not 0 <= alpha.min() <= alpha.max() < np.inf:
            raise ValueError("All values in alpha must be greater than 0, or equal to it, and finite.")
        if alpha.min() < _LEAST_ALPHA and not self.force_alpha:
            warn(
                f"alpha too small will result in numeric errors, setting alpha = {_LEAST_ALPHA:.1e}. "
                "Use `force_alpha=True` to keep alpha unchanged."
            )
            return np.maximum(alpha, _LEAST_ALPHA)
        return alpha

    def _learn_priors(self, counts: Floats) -> None:
        self.class_count_ = counts
        if self.class_prior is not None:
            self.class_log_prior_ = np.log(checked_priors(self.class_prior, len(counts)))
        else:
            self.class_log_prior_ = np.log(
                counts / counts.sum() if self.fit_prior else np.full(len(counts), 1 / len(counts))
            )

    def _log_priors(self) -> Floats:
        return self.class_log_prior_

    def _refuse_negatives(self) -> NoReturn:
        raise ValueError(f"Negative values in data passed to {type(self).__name__} (input X).")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True
        return tags


def log_shares(counts: Floats) -> Floats:
    """Return the logarithms of each row's shares. A row without counts has equal ones."""
    totals = counts.sum(axis=1, keepdims=True)
    return np.log((counts if totals.all() else counts + (totals == 0)) / np.where(totals > 0, totals, counts.shape[1]))


def without_infinities(log_probabilities: Floats, totals: Floats) -> Floats:
    """A probability of 0 is the limit of `alpha / total`. Stack the finite parts on any powers of `alpha`."""
    if log_probabilities.min() > -np.inf:
        return log_probabilities
    is_zero = log_probabilities == -np.inf
    return np.vstack([np.where(is_zero, -np.log(np.where(totals > 0, totals, 1))[:, None], log_probabilities), is_zero])


def split_powers(scores: Floats, n_classes: int) -> tuple[Floats, Floats | None]:
    """Undo that stacking, for columns of scores."""
    return (scores, None) if scores.shape[1] == n_classes else (scores[:, :n_classes].copy(), scores[:, n_classes:])
