"""Training a network on targets: epoch by epoch, or by L-BFGS."""

import copy
import math
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.optimize
from numpy.typing import NDArray
from scipy.special import xlogy
from sklearn.base import is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state

from fastml._base.estimator import MAX_SEED
from fastml._base.progress import Progress
from fastml._base.tables import float_type, read_points
from fastml._base.targets import Weights, read_usable_weights, rows_with_weight
from fastml._base.warning import warn, warn_unless
from fastml._core.blas import one_blas_thread
from fastml._core.threads import thread_count
from fastml._engines.networks.training import Parameters, Recipe, Trainer
from fastml._sklearn_bridge import Interval, Options, StrOptions, validates_parameters
from fastml.neural_network._network import LOSS_NAMES, BaseNetwork

Rows = NDArray[np.int32]
_USUAL_BATCH, _LEAST_RATE = 200, 1e-6
_BELOW_ONE, _NOT_NEGATIVE = Interval(Real, 0, 1, closed="left"), Interval(Real, 0, None, closed="left")
_COUNT = Interval(Integral, 1, None, closed="left")


def takes_steps(model: Any) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit is only available for stochastic optimizers. lbfgs is not stochastic.")
    return True


class SupervisedNetwork(BaseNetwork):
    """With the same `random_state`, it starts and shuffles as scikit-learn does."""

    _parameter_constraints: ClassVar = {
        **BaseNetwork._parameter_constraints,
        "solver": [StrOptions({"lbfgs", "sgd", "adam"})],
        "batch_size": [StrOptions({"auto"}), _COUNT],
        "learning_rate": [StrOptions({"constant", "invscaling", "adaptive"})],
        "momentum": [Interval(Real, 0, 1, closed="both")],
        "epsilon": [Interval(Real, 0, None, closed="neither")],
        "n_iter_no_change": [_COUNT, Options(Real, {np.inf})],
        "max_fun": [_COUNT],
        **{name: [_NOT_NEGATIVE] for name in ("power_t", "tol", "input_noise")},
        **{name: [_BELOW_ONE] for name in ("validation_fraction", "beta_1", "beta_2")},
        **{name: ["boolean"] for name in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping")},
    }
    solver: str
    batch_size: Any
    learning_rate: str
    momentum: float
    epsilon: float
    n_iter_no_change: float
    max_fun: int
    power_t: float
    tol: float
    input_noise: float
    validation_fraction: float
    beta_1: float
    beta_2: float
    shuffle: bool
    warm_start: bool
    nesterovs_momentum: bool
    early_stopping: bool
    loss_curve_: list[float]
    validation_scores_: Any
    best_validation_score_: Any
    best_loss_: Any
    _steps: dict[str, Any] | None

    def _read_targets(self, y: Any, n_rows: int, is_new: bool, classes: Any) -> NDArray[Any]:
        """Return them as `Trainer` takes them. For a new model, set `n_outputs_` and `out_activation_`."""
        raise NotImplementedError

    def _validation_score(self, scores: NDArray[np.float64], y: NDArray[Any], weights: Weights) -> float:
        raise NotImplementedError

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train until the loss, or the score on held-out rows, stops improving."""
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            draft._fit(X, y, sample_weight, None, progress, is_partial=False)
        return self

    def _fit(
        self, given: Any, y: Any, sample_weight: Any, classes: Any, progress: Progress, *, is_partial: bool
    ) -> None:
        if is_partial and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        if self.solver == "lbfgs" and (self.dropout or self.input_noise):
            raise ValueError('dropout and input_noise need a solver that takes batches, not "lbfgs".')
        is_new = "coefs_" not in vars(self) or not (self.warm_start or is_partial)
        X = read_points(self, given, reset=is_new)
        y, weights = self._read_targets(y, X.shape[0], is_new, classes), read_usable_weights(sample_weight, X)
        kept, random = rows_with_weight(weights), check_random_state(self.random_state)
        rows = (np.arange(len(y)) if kept is None else kept).astype(np.int32)
        if is_new:
            self._start(random, float_type(given, X))
            self._forget("loss_curve_", "validation_scores_", "best_validation_score_", "best_loss_")
            self.t_, self._steps = 0, None
        parameters, recipe = self._parameters(), self._recipe(len(rows))
        trainer = Trainer(parameters, recipe, not isinstance(X, np.ndarray), thread_count(None))
        trainer.set_rows(X, y, weights)
        if self.solver == "lbfgs":
            self._minimise(trainer, parameters, rows, y, weights, progress)
            return
        held_out = None
        if self.early_stopping:
            rows, others = self._split(rows, y, random)
            held_out = X[others], y[others], None if weights is None else weights[others]
        self._descend(trainer, rows, held_out, self._constant_loss(y, rows, weights), random, is_partial, progress)

    def _recipe(self, n_rows: int) -> Recipe:
        size = _USUAL_BATCH if self.batch_size == "auto" or self.solver == "lbfgs" else self.batch_size
        if size > n_rows and self.batch_size != "auto" and self.solver != "lbfgs":
            warn("Got `batch_size` larger than the sample size, so it is clipped.")
        methods = {"adam": "adam", "sgd": "nesterov" if self.nesterovs_momentum else "momentum", "lbfgs": "gradient"}
        method = methods[self.solver]
        recipe = Recipe(self.activation, LOSS_NAMES[self.out_activation_], method, self.alpha, min(size, n_rows))
        decays = {"first_decay": self.beta_1 if method == "adam" else self.momentum, "second_decay": self.beta_2}
        return recipe._replace(**decays, epsilon=self.epsilon, dropout=self.dropout, input_noise=self.input_noise)  # type: ignore[arg-type]

    def _constant_loss(self, y: NDArray[Any], rows: Rows, weights: Weights) -> float:
        """Return what makes Poisson's loss a deviance."""
        if self.out_activation_ != "exp":
            return 0.0
        return float(
            np.average((xlogy(y, y) - y).sum(axis=1)[rows], weights=None if weights is None else weights[rows])
        )

    def _split(self, rows: Rows, y: NDArray[Any], random: np.random.RandomState) -> list[Rows]:
        strata = y[rows] if is_classifier(self) and self.n_outputs_ == 1 else None
        parts = train_test_split(rows, random_state=random, test_size=self.validation_fraction, stratify=strata)
        if len(parts[1]) < 2:
            raise ValueError("The validation set is too small. Increase 'validation_fraction' or the size of X.")
        return parts

    def _minimise(
        self, trainer: Trainer, start: Parameters, rows: Rows, y: NDArray[Any], weights: Weights, progress: Progress
    ) -> None:
        arrays, total = start[0] + start[1], len(rows) if weights is None else weights.sum()
        ends, n_layers = np.cumsum([each.size for each in arrays]), len(start[0])

        def shaped(point: NDArray[np.float64]) -> Parameters:
            parts = [
                part.reshape(each.shape).astype(arrays[0].dtype)
                for part, each in zip(np.split(point, ends[:-1]), arrays, strict=True)
            ]
            return parts[:n_layers], parts[n_layers:]

        def evaluate(point: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            loss, (by_coef, by_intercept) = trainer.gradient(shaped(point), rows)
            gradient = np.concatenate([each.ravel() for each in by_coef + by_intercept], dtype=float)
            coefs = point[: ends[n_layers - 1]]
            gradient[: len(coefs)] += self.alpha * coefs
            return float((loss + self.alpha * (coefs @ coefs) / 2) / total + constant), gradient / total

        def keep(model: Self, found: scipy.optimize.OptimizeResult) -> None:
            penalty = self.alpha * np.square(found.x[: ends[n_layers - 1]]).sum() / 2 / total
            model.n_iter_, model._steps = min(found.get("nit", progress.n_done), self.max_iter), None
            model.loss_ = self._reported(found.fun - penalty, found.fun)
            model._keep(shaped(found.x))

        def pass_on(intermediate_result: scipy.optimize.OptimizeResult) -> None:  # SciPy goes by this name.
            if report and report(loss=intermediate_result.fun, state=intermediate_result):
                raise StopIteration

        constant, report = self._constant_loss(y, rows, weights), progress.start(self.max_iter, "iteration", keep)
        point = np.concatenate([each.ravel() for each in arrays], dtype=float)
        options = {"maxfun": self.max_fun, "maxiter": self.max_iter, "gtol": self.tol}
        with one_blas_thread(), np.errstate(all="ignore"):
            found = scipy.optimize.minimize(
                evaluate, point, method="L-BFGS-B", jac=True, options=options, callback=report and pass_on
            )
        message = f"lbfgs failed to converge after {found.nit} iterations: {found.message}"
        warn_unless(found.success or progress.is_stopped, message)
        keep(self, found)

    def _reported(self, loss: float, objective: float) -> float:
        """scikit-learn descends on the sum of several targets' squared errors, but reports their mean."""
        return float(objective - loss * (1 - 1 / self.n_outputs_) * (self.out_activation_ == "identity"))

    def _descend(
        self,
        trainer: Trainer,
        rows: Rows,
        held_out: Any,
        constant: float,
        random: np.random.RandomState,
        is_partial: bool,
        progress: Progress,
    ) -> None:
        self._resume(trainer, is_partial)

        def keep(model: Self, best: Parameters | None) -> None:
            model.loss_curve_, model.validation_scores_ = map(copy.copy, (self.loss_curve_, self.validation_scores_))
            model._keep_training(trainer, best)

        best, n_given, report = None, len(rows), progress.start(self.max_iter, "epoch", keep)
        try:
            for epoch in range(1, 2 if is_partial else self.max_iter + 1):
                self.n_iter_ = epoch
                rows = rows[random.permutation(n_given)] if self.shuffle else rows
                if self.dropout or self.input_noise:  # `partial_fit` gets the same stream every time.
                    trainer.draw(random.randint(MAX_SEED) + (self.t_ << 31) % 2**62, n_given)
                loss, penalty = trainer.run(rows)
                self.loss_ = self._reported(loss / n_given, (loss + penalty) / n_given) + constant
                self.t_ += n_given
                self.loss_curve_.append(self.loss_)
                best = trainer.parameters() if self._review(trainer, held_out) and held_out else best
                is_done = self._should_stop(trainer)
                if (report and report(is_last=is_done, loss=self.loss_, state=best)) or is_done:
                    break
            else:
                message = f"Maximum iterations ({self.max_iter}) reached and the optimization hasn't converged yet."
                warn_unless(is_partial, f"Stochastic Optimizer: {message}")
        except KeyboardInterrupt:
            warn("Training interrupted by user.")
        self._keep_training(trainer, best)

    def _keep_training(self, trainer: Trainer, best: Parameters | None) -> None:
        job = trainer.job
        self._steps = {"solver": self.solver, "count": job.n_steps, "rate": job.rate, "moments": trainer.moments()}
        self._keep(best or trainer.parameters())

    def _resume(self, trainer: Trainer, is_partial: bool) -> None:
        """Copy the lists that will grow, or start them. Only `partial_fit` continues the optimiser's state."""
        trainer.job.rate, steps = self.learning_rate_init, vars(self).get("_steps")
        shapes = [np.shape(each) for each in self.coefs_]
        is_same = steps and steps["solver"] == self.solver and list(map(np.shape, steps["moments"][0][0])) == shapes
        if is_partial and steps and is_same:
            trainer.job.rate, trainer.job.n_steps = steps["rate"], steps["count"]
            trainer.set_moments(steps["moments"])
        self.loss_curve_, earlier = list(vars(self).get("loss_curve_", [])), vars(self).get("validation_scores_")
        # Each fit holds out rows of its own, so an earlier one's best score says nothing.
        if self.early_stopping or vars(self).get("best_loss_") is None:
            self._no_improvement_count = 0
            self.best_loss_, self.best_validation_score_ = (None, -np.inf) if self.early_stopping else (np.inf, None)
        self.validation_scores_ = list(earlier or []) if self.early_stopping else None

    def _review(self, trainer: Trainer, held_out: Any) -> bool:
        """Count the epochs without a real gain, and return whether this one was the best so far."""
        if held_out:
            scores = trainer.scores(held_out[0])
            with np.errstate(all="ignore"):
                score = self._validation_score(scores, *held_out[1:]) if np.isfinite(scores).all() else math.nan
            self.validation_scores_.append(score)
            gain = score - self.best_validation_score_
            self.best_validation_score_ = max(self.best_validation_score_, score)
        else:
            gain, self.best_loss_ = self.best_loss_ - self.loss_, min(self.best_loss_, self.loss_)
        self._no_improvement_count = 0 if gain >= self.tol else self._no_improvement_count + 1
        return gain > 0

    def _should_stop(self, trainer: Trainer) -> bool:
        job, schedule = trainer.job, self.learning_rate if self.solver == "sgd" else "constant"
        if schedule == "invscaling":
            job.rate = self.learning_rate_init / (self.t_ + 1) ** self.power_t
        if self._no_improvement_count <= self.n_iter_no_change:
            return False
        if schedule != "adaptive" or job.rate <= _LEAST_RATE:
            return True
        job.rate, self._no_improvement_count = job.rate / 5, 0
        return False
