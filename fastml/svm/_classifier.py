"""Support vector classification."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

from fastml._base.progress import Progress
from fastml._base.targets import class_weights, read_labels, read_usable_weights, rows_with_weight
from fastml._core.blas import one_blas_thread
from fastml._core.reports import divided
from fastml._core.slicing import slices
from fastml._engines.svm import probabilities
from fastml._engines.svm.machines import N_FOLDS, calibrate, fit_pairs, pair_problems
from fastml._engines.svm.scoring import pair_numbers
from fastml._sklearn_bridge import StrOptions, validates_parameters
from fastml.svm._base import KernelMachine, with_shared_docs

_UNSET = "deprecated"  # scikit-learn's default.
_ROWS_WORTH_SCREENING = 64
_CELLS_WORTH_SCREENING = 1 << 19  # Of support vectors. Even one row then gains from reading half the bytes.


def _has_probabilities(model: Any) -> bool:
    if model.probability == _UNSET or not model.probability:
        raise AttributeError("predict_proba is not available when probability=False")
    return True


@with_shared_docs
class SVC(ClassifierMixin, KernelMachine):
    """The widest margin between each pair of classes, in a kernel's space. The pairs vote.

    Parameters
    ----------
    {kernel}
    probability : bool, default=False
        Whether to calibrate `predict_proba`, on five more fits. It doesn't change `predict`.
    class_weight : dict or "balanced", default=None
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        A score per class, or per pair of classes.
    break_ties : bool, default=False
        Whether tied votes go to the class of the higher score, and not to the first.
    random_state : int, RandomState or None, default=None
        For the folds that calibrate probabilities.

    Attributes
    ----------
    classes_, class_weight_ : ndarray of shape (n_classes,)
    dual_coef_ : ndarray or sparse matrix of shape (n_classes - 1, n_support)
        Each support vector's coefficient against each other class, in turn.
    intercept_, n_iter_ : ndarray of shape (n_pairs,)
    n_support_ : ndarray of shape (n_classes,)
    probA_, probB_ : ndarray of shape (n_pairs,)
        Of each pair's sigmoid. Empty without `probability`.
    {attributes}
    {input}

    Examples
    --------
    >>> SVC(kernel="linear").fit([[0], [1], [3], [4]], [0, 0, 1, 1]).decision_function([[2], [3]]).tolist()
    [0.0, 1.0]
    """

    _parameter_constraints: ClassVar = {
        **KernelMachine._parameter_constraints,
        "probability": ["boolean", StrOptions({_UNSET})],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "decision_function_shape": [StrOptions({"ovr", "ovo"})],
        "break_ties": ["boolean"],
        "random_state": ["random_state"],
    }
    probability: Any
    class_weight: Any
    decision_function_shape: str
    break_ties: bool
    random_state: Any
    classes_: NDArray[Any]

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: Any = _UNSET,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the support vectors and their coefficients."""
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            draft._fit(draft._read_training_rows(X), y, sample_weight, progress)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, progress: Progress) -> None:
        labels, weights = read_labels(self, y, X.shape[0]), read_usable_weights(sample_weight, X)
        n_classes, weights = len(self.classes_), np.ones(len(labels)) if weights is None else weights
        if n_classes < 2:
            raise ValueError("The number of classes has to be greater than one; got 1 class")
        self.class_weight_ = class_weights(self.class_weight, self.classes_, labels, np.sign(weights))
        rows_with_weight(costs := weights * self.class_weight_[labels])
        problems = pair_problems(labels, self._limits(costs), n_classes)
        self.probA_ = self.probB_ = np.empty(0)
        n_folds = N_FOLDS if hasattr(self, "predict_proba") else 0
        report = progress.start(len(problems) * (1 + n_folds), "machine")
        # A machine's time goes with the square of its rows.
        fitting, calibrating = divided(report, [1, n_folds * (1 - 1 / N_FOLDS) ** 2])
        with self._training(X, costs) as (space, settings):
            machines = fit_pairs(space, problems, labels, n_classes, settings._replace(report=fitting))
            if n_folds:
                random = check_random_state(self.random_state)
                self.probA_, self.probB_ = calibrate(
                    space, problems, weights, settings._replace(report=calibrating), random
                )
        self._keep(X, machines, self._sign())
        self.n_iter_ = np.array([min(each.n_steps, 2**31 - 1) for each in machines.solutions], np.int32)

    def _sign(self) -> float:
        """Of two classes, the second has the positive scores. Otherwise it is the first of each pair."""
        return -1.0 if len(self.classes_) == 2 else 1.0

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Return the second class's score if there are two, and otherwise as `decision_function_shape` says."""
        X, n_classes = self._read(X), len(self.classes_)
        if n_classes == 2:
            return self._scores(X)[:, 0]
        if self.decision_function_shape == "ovo":
            return self._scores(X)
        return self._in_blocks(X, lambda rows: probabilities.class_scores(self._scores(rows), n_classes))

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class of the most votes."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        X, score = self._read(X), self._scores if self.break_ties else self._rough_scores
        return self.classes_.take(self._in_blocks(X, lambda rows: self._winners(score(rows))))

    def _in_blocks(self, X: Any, answer: Callable[[Any], NDArray[Any]]) -> NDArray[Any]:
        """The scores of all pairs of many classes would take far more room than the answers."""
        blocks = list(slices(X.shape[0], len(self.intercept_)))
        return answer(X) if len(blocks) == 1 else np.concatenate([answer(X[some]) for some in blocks])

    def _margins(self) -> NDArray[np.float64] | None:
        """Return for each pair more than float32 changes its scores by, or None if that precision is of no use."""
        if "margins" not in self._cache:
            coef, errors, margins = self._checked_coef(), self._own_space().single_errors, None
            if errors is not None:
                pairs = pair_numbers(len(self.classes_)).repeat(self.n_support_, axis=0).T
                margins = 2 * np.bincount(pairs.ravel(), np.abs(coef * errors).ravel(), len(self.intercept_))
            self._cache["margins"] = margins
        return self._cache["margins"]

    def _rough_scores(self, X: Any) -> NDArray[np.float64]:
        """Return scores with the right signs: in float32, but for the rows where one is too close to call."""
        is_worth_it = (
            self._formula[0] == "rbf"
            and len(self.support_)
            and (X.shape[0] >= _ROWS_WORTH_SCREENING or self.support_vectors_.size >= _CELLS_WORTH_SCREENING)
        )
        if not is_worth_it or (margins := self._margins()) is None:
            return self._scores(X)
        scores = self._scores(X, is_single=True)
        close = np.flatnonzero(~(np.abs(scores) > margins).all(axis=1))
        if len(close):
            scores[close] = self._scores(X[close])
        return scores

    def _winners(self, scores: NDArray[np.float64]) -> NDArray[np.intp]:
        if len(self.classes_) == 2:
            return (scores[:, 0] >= 0).astype(np.intp)
        count = probabilities.class_scores if self.break_ties else probabilities.votes
        return count(scores, len(self.classes_)).argmax(axis=1)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return a column for each of `classes_`. The likeliest class is the one that `predict` gives."""
        X = self._read(X)
        if not len(self.probA_):
            raise NotFittedError("predict_proba is not available when fitted with probability=False")
        return self._in_blocks(X, lambda rows: self._probabilities(self._scores(rows)))

    def _probabilities(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        is_present, shares = self.n_support_ > 0, np.zeros((len(scores), len(self.classes_)))
        if is_present.any():  # A class of weight zero has no support vectors, and gets no share.
            pairs = is_present[np.array(np.triu_indices(len(is_present), 1))].all(axis=0)
            contests = self._sign() * scores[:, pairs], self.probA_[pairs], self.probB_[pairs]
            with one_blas_thread():
                shares[:, is_present] = probabilities.couple(*contests, int(is_present.sum()))
        else:
            shares[:, self._winners(scores)[0]] = 1
        return probabilities.favour(shares, self._winners(scores))

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the logarithms of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))
