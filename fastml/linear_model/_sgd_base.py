"""What the two gradient descent estimators share: settings, epochs, and when to stop."""

import math
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import ShuffleSplit, StratifiedShuffleSplit
from sklearn.utils import check_random_state

from fastml._base.estimator import MAX_SEED
from fastml._base.progress import Progress, Reporting
from fastml._base.warning import warn
from fastml._core.memory import Floats
from fastml._core.reports import Report
from fastml._engines.linear.descending import FullBatch, MeanObjective, Problem, Settings, Stochastic
from fastml._engines.linear.products import product
from fastml._engines.linear.stepping import SCHEDULES
from fastml._engines.linear.table import NotFiniteError
from fastml._sklearn_bridge import Interval, StrOptions
from fastml.linear_model._base import COUNT, NOT_NEGATIVE, POSITIVE, SHARE, LinearModel, SparseCoefficients

REGRESSION_LOSSES = {"squared_error", "absolute_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive"}
_STEPS_FOR_FULL_TOL, _LEAST_TOL_SHARE, _LEAST_RATE = 300, 0.1, 1e-6
type _Epochs = tuple[list[float], dict[int, Floats]]

PARAMETERS = """penalty : {"l2", "l1", "elasticnet", None}, default="l2"
    alpha : float, default=0.0001
        The penalty's factor, beside the mean loss.
    l1_ratio : float, default=0.15
        For "elasticnet".
    fit_intercept : bool, default=True
    max_iter : int, default=1000
        The most epochs of `fit`.
    tol : float or None, default=1e-3
    n_iter_no_change : int, default=5
        Stop after so many epochs in a row that don't beat the best by `tol`. Where batches leave an epoch fewer than
        300 steps, `tol` shrinks: at most tenfold, or for a full batch 300-fold.
    shuffle : bool, default=True
        After shuffled epochs without an L1 penalty, `fit` takes the mean of the last ones' results if that is better.
    verbose : int, default=0
        Whether `fit` shows a progress bar.
    epsilon : float, default=0.1
        For "huber" and the two insensitive losses.
    random_state : int, RandomState or None, default=None
    eta0 : float, default=0.01
    early_stopping : bool, default=False
    validation_fraction : float, default=0.1
        Whether to judge epochs by the score on this share of the rows, and not by the objective.
    warm_start : bool, default=False
    average : bool or int, default=False
        Whether the result is the mean over all steps, or over those from this many rows on.
    batch_size : int or None, default=1
        The rows whose mean gradient makes a step: 1 is stochastic descent, and None takes all. "constant" and
        "adaptive" multiply that by `eta0`. The falling schedules add up the rows' rates, but keep to what the loss's
        curvature allows. For a full batch, `fit` searches for each step's size instead."""
ATTRIBUTES = """n_iter_ : int
        The epochs run.
    t_ : float
        One more than the rows seen.
    loss_curve_ : list of float
        Each epoch's mean weighted loss plus the penalty. `partial_fit` adds to it.
    {input}"""


class BaseSGD(Reporting, SparseCoefficients, LinearModel):
    """With `average`, the last step's coefficients are kept beside the mean ones."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "penalty": [StrOptions({"l2", "l1", "elasticnet"}), None],
        "l1_ratio": [SHARE, None],
        "tol": [NOT_NEGATIVE, None],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
        "learning_rate": [StrOptions(set(SCHEDULES))],
        "eta0": [POSITIVE],
        "validation_fraction": [Interval(Real, 0, 1, closed="neither")],
        "average": [Interval(Integral, 0, None, closed="neither"), "boolean"],
        "batch_size": [COUNT, None],
        **{name: ["boolean"] for name in ("fit_intercept", "shuffle", "early_stopping", "warm_start")},
        **{name: [NOT_NEGATIVE] for name in ("alpha", "epsilon", "power_t")},
        **{name: [COUNT] for name in ("max_iter", "n_iter_no_change")},
    }
    _passive_aggressive_loss: ClassVar[str]
    loss: str
    penalty: str | None
    alpha: float
    l1_ratio: float | None
    max_iter: int
    tol: float | None
    shuffle: bool
    epsilon: float
    random_state: Any
    learning_rate: str
    eta0: float
    power_t: float
    early_stopping: bool
    validation_fraction: float
    n_iter_no_change: int
    warm_start: bool
    average: int
    batch_size: int | None
    _standard_coef: Floats
    _standard_intercept: Floats
    t_: float
    loss_curve_: list[float]

    def _settings(self, *, is_partial: bool) -> Settings:
        if self.early_stopping and is_partial:
            raise ValueError("early_stopping should be False with partial_fit")
        if self.learning_rate == "optimal" and self.alpha == 0:
            raise ValueError("alpha must be > 0 since learning_rate is 'optimal', which is computed from it.")
        if self.learning_rate in ("pa1", "pa2") and (self.loss, self.batch_size) != (self._passive_aggressive_loss, 1):
            raise ValueError(
                f"Learning rate '{self.learning_rate}' only works with loss '{self._passive_aggressive_loss}', "
                "and with batch_size=1."
            )
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be set when penalty is 'elasticnet'")
        ratio = {"l1": 1.0, "elasticnet": self.l1_ratio}.get(str(self.penalty)) or 0.0
        strength = self.alpha * bool(self.penalty)
        return Settings(
            loss="binomial" if self.loss == "log_loss" else self.loss,
            epsilon=self.epsilon,
            alpha=self.alpha,
            l1=strength * ratio,
            l2=strength * (1 - ratio),
            schedule=self.learning_rate,
            rate=self.eta0,
            power=self.power_t,
            batch_size=self.batch_size,
            fits_intercept=bool(self.fit_intercept),
            average_from=float(self.average) or math.inf,
        )

    def _begin(self, n_scores: int, coef_init: Any = None, intercept_init: Any = None) -> None:
        """Set the state from which `_descend` starts."""
        is_warm, shape = self.warm_start and "coef_" in vars(self), (n_scores, self.n_features_in_)
        if coef_init is None:
            coef_init = self._dense_coef() if is_warm else np.zeros(shape)
        if intercept_init is None:
            intercept_init = self.intercept_ if is_warm else np.zeros(n_scores)
        coef, intercepts = np.asarray(coef_init, np.float64), np.asarray(intercept_init, np.float64)
        if coef.shape != shape and (n_scores > 1 or coef.size != shape[1]):
            raise ValueError("Provided coef_init does not match dataset.")
        if intercepts.shape != (n_scores,) and (n_scores > 1 or intercepts.ndim):
            raise ValueError("Provided intercept_init does not match dataset.")
        self.coef_, self.intercept_, self.t_, self.loss_curve_ = coef.reshape(shape), intercepts.ravel(), 1.0, []
        self._n_averaged = np.zeros(n_scores)

    def _descend(self, problem: Problem, dtype: type, progress: Progress, *, is_partial: bool) -> None:
        settings = self._settings(is_partial=is_partial)
        coef = self._dense_coef()
        intercepts = np.ravel(self.intercept_)
        if coef.shape != (len(self._n_averaged), problem.table.n_columns) or len(intercepts) != len(coef):
            raise ValueError(f"coef_ has shape {coef.shape}, which does not match the data.")
        start = (self._standard_coef, self._standard_intercept) if self._n_averaged.any() else (coef, intercepts)
        held_out = self._held_out_rows(problem) if self.early_stopping else None
        if held_out is not None:
            problem = problem._replace(rows=np.delete(problem.rows, held_out))
        is_full = (
            (self.batch_size or math.inf) >= max(len(problem.rows), 2) and not is_partial and self.loss != "perceptron"
        )
        descent = (FullBatch if is_full else Stochastic)(problem, settings, start[0], start[1], self.t_)
        # Shuffled steps end up jittering around the minimum, and a mean of the last epochs' ends is nearer to it.
        settles = self.shuffle and self.tol is not None and not (is_partial or is_full or self.average or settings.l1)
        settles &= self.loss != "perceptron" and not (self.early_stopping or self.learning_rate.startswith("pa"))
        max_epochs = 1 if is_partial else self.max_iter

        def keep(model: Self, state: _Epochs) -> None:
            model.loss_curve_ = list(self.loss_curve_)
            model._keep_epochs(descent, problem, settings, state, dtype)

        report = progress.start(max_epochs, "epoch", keep)
        epochs = self._run_epochs(descent, problem, held_out, max_epochs, settles, report)
        self._keep_epochs(descent, problem, settings, epochs, dtype)

    def _keep_epochs(self, descent: Any, problem: Problem, settings: Settings, epochs: _Epochs, dtype: type) -> None:
        (curve, tails), coef, intercepts = epochs, descent.coef.copy(), descent.intercepts.copy()
        for index, tail in tails.items():
            function = MeanObjective(problem, settings, index)
            if function.at(tail)[0] < function.at(np.append(coef[index], intercepts[index]))[0]:
                coef[index], intercepts[index] = tail[:-1], tail[-1]
        n_new = (descent.n_seen - max(settings.average_from, self.t_)).clip(0)
        self.n_iter_, self.t_ = len(curve), self.t_ + len(curve) * problem.table.n_rows
        found = coef, intercepts
        if n_new.any():
            self._standard_coef, self._standard_intercept = found
            count, old = self._n_averaged + n_new, self._n_averaged
            means = (self._dense_coef() * old[:, None] + descent.coef_sums) / count.clip(1)[:, None]
            levels = (np.ravel(self.intercept_) * old + descent.intercept_sums) / count.clip(1)
            found = np.where(count[:, None] > 0, means, coef), np.where(count > 0, levels, intercepts)
        self._n_averaged = (self._n_averaged + n_new) * n_new.any()
        self.coef_, self.intercept_ = (np.asarray(each, dtype, order="C") for each in found)
        if dtype is np.float32 and not np.isfinite(self.coef_).all():
            raise _overflow(len(curve))
        self.coef_ = self.coef_[0] if problem.sides is None else self.coef_
        self.loss_curve_.extend(curve)  # In place, so that many small calls stay cheap. Nothing can fail after this.

    def _held_out_rows(self, problem: Problem) -> NDArray[np.int64]:
        kind = ShuffleSplit if problem.sides is None else StratifiedShuffleSplit
        splitter = kind(test_size=self.validation_fraction, random_state=self.random_state)
        rows = np.sort(next(splitter.split(problem.rows, problem.targets))[1])
        if problem.weights is not None and not problem.weights[rows].any():
            raise ValueError(
                "The sample weights for validation set are all zero, consider using a different random state."
            )
        return rows

    def _run_epochs(
        self, descent: Any, problem: Problem, held_out: Any, max_epochs: int, settles: bool, report: Report | None
    ) -> _Epochs:
        """Each score stops by itself. Return the sum of their objectives after each epoch.

        If it `settles`, also return the mean point since each score's last real gain.
        """
        n_scores, curve, state = len(descent.coef), [], self.random_state
        waiting, best, n_idle = list(range(n_scores)), [math.inf] * n_scores, [0] * n_scores
        seed = int(state if isinstance(state, int | np.integer) else check_random_state(state).randint(MAX_SEED))
        tails: dict[int, Floats] = {}
        tol = -math.inf if self.tol is None else self.tol
        if isinstance(descent, FullBatch):
            tol /= _STEPS_FOR_FULL_TOL
        elif self.batch_size != 1:
            tol *= min(
                max(len(problem.rows) / (self.batch_size or math.inf) / _STEPS_FOR_FULL_TOL, _LEAST_TOL_SHARE), 1
            )
        if problem.weights is not None and held_out is None:
            tol *= float(problem.weights.mean())  # The objective is in their unit.
        for epoch in range(1, max_epochs + 1):
            descent.run_epoch(waiting, seed << 31 | epoch if self.shuffle else None)
            objectives = descent.objectives.tolist()
            curve.append(sum(objectives))
            if not math.isfinite(curve[-1]):
                raise _overflow(epoch)
            costs = objectives if held_out is None else _held_out_costs(descent, problem, held_out)
            for index in waiting:
                n_idle[index] = n_idle[index] + 1 if costs[index] > best[index] - tol else 0
                if settles and n_idle[index]:
                    point = np.concatenate([descent.coef[index], descent.intercepts[index : index + 1]])
                    tails[index] = (
                        point if n_idle[index] == 1 else tails[index] + (point - tails[index]) / n_idle[index]
                    )
                best[index] = min(best[index], costs[index])
                is_stuck = n_idle[index] >= self.n_iter_no_change
                if is_stuck and self.learning_rate == "adaptive" and descent.rates[index] > _LEAST_RATE:
                    descent.rates[index], n_idle[index] = descent.rates[index] / 5, 0
            waiting = [index for index in waiting if n_idle[index] < self.n_iter_no_change]
            if (report and report(is_last=not waiting, loss=curve[-1], state=(curve, tails))) or not waiting:
                break
        return curve, tails

    def _warn_if_cut_short(self, progress: Progress) -> None:
        if self.tol is not None and self.n_iter_ == self.max_iter and not progress.is_stopped:
            warn(
                "Maximum number of iteration reached before convergence. "
                "Consider increasing max_iter to improve the fit.",
                ConvergenceWarning,
            )


def _overflow(epoch: int) -> NotFiniteError:
    return NotFiniteError(
        f"Floating-point under-/overflow occurred at epoch #{epoch}. "
        "Scaling input data with StandardScaler or MinMaxScaler might help."
    )


def _held_out_costs(descent: Any, problem: Problem, rows: NDArray[np.int64]) -> list[float]:
    """Return one less each score's accuracy, or R²."""
    scores = product(problem.table.with_rows(rows), descent.coef, descent.intercepts)
    targets = problem.targets[rows, None]
    weights: Floats | None = None if problem.weights is None else problem.weights[rows]
    if problem.sides is not None:
        return np.average((scores > 0) != (targets == problem.sides[:, 0]), 0, weights).tolist()
    variance = np.average(np.square(targets - np.average(targets, 0, weights)), 0, weights)[0]
    return (np.average(np.square(scores - targets), 0, weights) / (variance or 1)).tolist()
