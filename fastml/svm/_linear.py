"""Linear support vector classification."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._base.docstrings import documented
from fastml._base.passes import solving
from fastml._base.progress import Progress, Reporting
from fastml._base.tables import read_matrix
from fastml._base.targets import class_weights, read_labels, read_usable_weights, rows_with_weight
from fastml._base.warning import warn_unless
from fastml._core.density import dense_if_small
from fastml._core.memory import Floats
from fastml._core.reports import Report, map_parts
from fastml._core.threads import Cancellation
from fastml._engines.linear.design import Design, Solution
from fastml._engines.linear.newton import minimise, start_from_sample
from fastml._engines.linear.objectives import Objective
from fastml._engines.linear.table import Table
from fastml._engines.linear.tallying import tally
from fastml._engines.svm.active_rows import solve_small
from fastml._engines.svm.ascending import Outcome, Task, ascend
from fastml._sklearn_bridge import Interval, StrOptions, validates_parameters
from fastml.linear_model._base import POSITIVE, LinearClassifier

_FAR = 20  # Standard deviations.
_HOPELESS = 1e30
_EASY_ASCENT, _TRIED_EPOCHS = 10, 200  # C times a row's mean square, up to which few epochs are needed.
_CELLS_WORTH_THREADS = 1 << 15


@documented()
class LinearSVC(Reporting, LinearClassifier):
    """`C` times the sum of the losses, plus ``|w|₂² / 2`` or ``|w|₁``. Each class stands against the rest.

    Parameters
    ----------
    penalty : {"l2", "l1"}, default="l2"
        "l1" needs the squared hinge.
    loss : {"squared_hinge", "hinge"}, default="squared_hinge"
    tol : float, default=1e-4
    C : float, default=1.0
    multi_class : {"ovr", "crammer_singer"}, default="ovr"
        "crammer_singer" has one hinge for all classes, and ignores `penalty` and `loss`.
    fit_intercept : bool, default=True
    intercept_scaling : float, default=1
        The intercept is penalised as the coefficient of a column of this value. Columns that lie over 20 standard
        deviations from zero are then centred first, or that penalty would ruin the fit.
    class_weight : dict or "balanced", default=None
    max_iter : int, default=1000
    verbose : int, default=0
        Whether to show a progress bar.
    dual, random_state
        Have no effect.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    n_iter_ : int
    {input}
    """

    _parameter_constraints: ClassVar = {
        "penalty": [StrOptions({"l1", "l2"})],
        "loss": [StrOptions({"hinge", "squared_hinge"})],
        "dual": ["boolean", StrOptions({"auto"})],
        "tol": [POSITIVE],
        "C": [POSITIVE],
        "multi_class": [StrOptions({"ovr", "crammer_singer"})],
        "fit_intercept": ["boolean"],
        "intercept_scaling": [POSITIVE],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
    }
    penalty: str
    loss: str
    dual: Any
    tol: float
    C: float
    multi_class: str
    intercept_scaling: float
    class_weight: Any
    max_iter: int

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: Any = "auto",
        tol: float = 1e-4,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        verbose: int = 0,
        random_state: Any = None,
        max_iter: int = 1000,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the coefficients."""
        if (self.penalty, self.loss, self.multi_class) == ("l1", "hinge", "ovr"):
            raise ValueError(f"Unsupported set of arguments: penalty='l1' with loss='hinge' and dual={self.dual!r}.")
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            rows = read_matrix(draft, X, reset=True)
            labels, weights = read_labels(draft, y, rows.shape[0]), read_usable_weights(sample_weight, rows)
            if len(draft.classes_) < 2:
                raise ValueError(
                    f"This solver needs samples of at least 2 classes, but got one class: {draft.classes_[0]}"
                )
            # On a small table, SciPy's calls would take most of the time.
            with solving(draft, dense_if_small(rows)) as table:
                draft._fit(table.canonical(), labels, weights, progress)
        return self

    def _fit(self, table: Table, labels: NDArray[Any], given: Floats | None, progress: Progress) -> None:
        """Rows and classes of weight zero are left out. Such a class then gets a score that always loses."""
        factors = class_weights(self.class_weight, self.classes_, labels, given)
        weights = np.ones(len(labels)) if given is None else given
        if (kept := rows_with_weight(weights * factors[labels])) is not None:
            tally(table, np.zeros(len(labels)), needs_squares=False)  # The other rows must be finite too.
            table, labels, weights = Table(table.X[kept], table.n_threads), labels[kept], weights[kept]
        is_present, (X, origin) = np.bincount(labels, minlength=len(factors)) > 0, self._with_constant(table, weights)
        found = self._machines(
            Table(X, table.n_threads), (is_present.cumsum() - 1)[labels], weights, factors[is_present], progress
        )
        scores, rows = np.zeros((len(factors), X.shape[1])), np.flatnonzero(is_present)
        if found:
            coef = np.vstack([each.coef for each in found])
            scores[rows[len(rows) - len(coef) :]] = coef  # Of two classes, the first may have none.
        levels = scores[:, -1] * self.intercept_scaling * self.fit_intercept - _HOPELESS * ~is_present
        if len(factors) == 2:
            scores, levels = np.diff(scores, axis=0), np.diff(levels)
        self._keep(Solution(scores[:, : table.n_columns], levels, origin), np.float64)
        self.intercept_ = self.intercept_ if self.fit_intercept or not is_present.all() else 0.0
        self.n_iter_ = max((each.n_epochs for each in found), default=0)
        has_converged = all(each.has_converged for each in found)
        warn_unless(has_converged, "LinearSVC failed to converge. Raise max_iter, or scale X.")

    def _machines(
        self, table: Table, labels: NDArray[Any], weights: Floats, factors: Floats, progress: Progress
    ) -> list[Outcome]:
        if len(factors) == 1:
            return []
        if self.multi_class == "ovr":
            return self._against_the_rest(table, labels, weights, factors, progress)
        limits, n_epochs = self.C * weights * factors[labels], 100 * self.max_iter

        def solve(labels: NDArray[np.int32], report: Report | None) -> Outcome:
            return ascend(table.X, Task(labels, limits, self.multi_class, self.tol, n_epochs), Cancellation(), report)

        return map_parts(solve, [labels.astype(np.int32)], [1], 0, None, progress.start(1, "machine"))

    def _with_constant(self, table: Table, weights: Floats) -> tuple[Any, Floats]:
        """Return X with any column for the intercept, and what was taken off the other columns."""
        origin = table.rough_centre(weights)
        counts = tally(table.shifted(origin), weights)
        centres, spreads = origin + counts.means[0], np.sqrt(counts.centred_squares[0] / counts.weights[0])
        origin = centres * (np.abs(centres) > _FAR * np.where(spreads > 0, spreads, 1)) * self.fit_intercept
        if not self.fit_intercept:
            return table.copy(), origin
        constant = np.full((table.n_rows, 1), float(self.intercept_scaling))
        if not table.is_dense:
            parts = [scipy.sparse.csr_array(part, dtype=np.float64) for part in (table.shifted(origin).X, constant)]
            return scipy.sparse.hstack(parts, "csr"), origin
        X = np.empty((table.n_rows, table.n_columns + 1))
        X[:, -1:] = constant
        np.subtract(table.X, origin, out=X[:, :-1])
        return X, origin

    def _against_the_rest(
        self, table: Table, labels: NDArray[Any], weights: Floats, factors: Floats, progress: Progress
    ) -> list[Outcome]:
        """As in liblinear, a class's weight counts only in its own machine, unless there are just two."""
        is_binary, cancellation = len(factors) == 2, Cancellation()
        n_threads = table.n_threads if not is_binary and table.n_cells > _CELLS_WORTH_THREADS else 0

        def solve(label: int, report: Report | None) -> Outcome:
            limits = self.C * weights * np.where(labels == label, factors[label], factors[0] if is_binary else 1.0)
            with np.errstate(over="ignore", invalid="ignore"):
                own = Table(table.X, 1) if n_threads else table
                return self._solve(own, labels == label, limits, cancellation, report)

        owners = range(is_binary, len(factors))
        report = progress.start(len(owners), "machine")
        return map_parts(solve, owners, [1] * len(owners), n_threads, cancellation, report)

    def _solve(
        self, table: Table, is_own: NDArray[np.bool_], limits: Floats, cancellation: Cancellation, report: Report | None
    ) -> Outcome:
        X, l1, point = table.X, float(self.penalty == "l1"), np.zeros((1, table.n_columns + 1))
        is_hinge, is_wide = self.loss == "hinge", table.n_rows < table.n_columns
        if table.is_dense and not (is_hinge or l1) and (exact := solve_small(X, is_own, limits, self.max_iter)):
            return exact
        is_easy = not table.is_dense and limits.mean() * (X.data @ X.data) < _EASY_ASCENT * len(limits)
        if is_hinge or ((is_wide or is_easy) and not l1):
            n_epochs = self.max_iter if is_hinge else min(self.max_iter, _TRIED_EPOCHS)
            found = ascend(
                X, Task(is_own.astype(np.int32), limits, self.loss, self.tol, n_epochs), cancellation, report
            )
            if found.has_converged or is_hinge:
                return found
            point[:, :-1] = found.coef
        objective = Objective(Design(table, limits, False), self.loss, is_own.astype(np.float64), 1, 1 - l1)
        point = point if point.any() or not self.max_iter else start_from_sample(objective, point, l1)
        point, n_rounds, has_converged = minimise(objective, point, l1, self.tol, self.max_iter, report)
        return Outcome(point[:, :-1], n_rounds, has_converged)
