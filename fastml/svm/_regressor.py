"""Support vector regression."""

from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin

from fastml._base.progress import Progress
from fastml._base.targets import read_single_target, read_usable_weights
from fastml._engines.svm.machines import Machines, solve_all
from fastml._engines.svm.solving import Problem
from fastml._sklearn_bridge import Interval, validates_parameters
from fastml.svm._base import KernelMachine, with_shared_docs


@with_shared_docs
class SVR(RegressorMixin, KernelMachine):
    """A kernel regression that pays only for the part of each error beyond `epsilon`.

    Parameters
    ----------
    epsilon : float, default=0.1
    {kernel}

    Attributes
    ----------
    dual_coef_ : ndarray or sparse matrix of shape (1, n_support)
    intercept_ : ndarray of shape (1,)
    n_support_ : ndarray of shape (1,)
    n_iter_ : int
    {attributes}
    {input}
    """

    _parameter_constraints: ClassVar = {
        **KernelMachine._parameter_constraints,
        "epsilon": [Interval(Real, 0, None, closed="left")],
    }
    epsilon: float

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
    ) -> None:
        self._keep_parameters(locals())

    @validates_parameters
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the support vectors and their coefficients."""
        with self._refitting_in_steps(X, y, sample_weight=sample_weight) as (draft, progress):
            draft._fit(draft._read_training_rows(X), y, sample_weight, progress)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, progress: Progress) -> None:
        y, weights = read_single_target(self, y, X.shape[0], numeric=True), read_usable_weights(sample_weight, X)
        weights = np.ones(len(y)) if weights is None else weights
        rows = np.flatnonzero(weights).astype(np.int32)
        limits, level = self._limits(weights[rows]), np.median(y[rows])
        problem = Problem(rows, y[rows] - level, -limits, limits, self.epsilon)
        report = progress.start(1, "machine")
        with self._training(X, weights) as (space, settings):
            (found,) = solve_all(space, [problem], settings._replace(report=report))
        support, found = np.flatnonzero(found.betas), found._replace(intercept=found.intercept + level)
        self._keep(
            X, Machines(rows[support], np.array([len(support)], np.int32), found.betas[None, support], [found]), 1
        )
        self.n_iter_ = found.n_steps

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Return the kernel's values against the support vectors, times `dual_coef_`, plus `intercept_`."""
        return self._scores(self._read(X))[:, 0]
