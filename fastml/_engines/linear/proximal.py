"""Newton's step under an L1 penalty: the minimum of a quadratic model plus that penalty, over some columns."""

import numpy as np
import scipy.linalg
import scipy.optimize
from numpy.typing import NDArray

from fastml._core.memory import Floats
from fastml._engines.linear.coordinates import Rules, descend
from fastml._engines.linear.objectives import Objective
from fastml._engines.linear.quadratic import Quadratic

_RULES = Rules(tol=0.1, max_rounds=20)
_MOST_EXACT = 1200  # In coordinates.
_DAMPING = 1e-12


class Stepper:
    """Uses coordinate descent. That crawls if columns are nearly parallel, and an exact method then takes over."""

    def __init__(self, objective: Objective, l1: float) -> None:
        self._objective, self._l1, self._design = objective, l1, objective.design
        self.is_exact = objective.design.is_far
        self.was_sound = True  # Whether a small last step means that the minimum is near.
        self._model: tuple[Quadratic, Floats | float] | None = None

    def forget_model(self) -> None:
        """Until this is called, steps keep the last Hessian, and must get the same columns."""
        self._model = None

    def step(self, point: Floats, gradient: Floats, columns: NDArray[np.int64]) -> Floats:
        """The objective must last have been evaluated at this point."""
        chosen = np.append(columns, -1) if self._design.centres else columns
        is_exact = self.is_exact and 0 < len(point) * len(chosen) <= _MOST_EXACT
        self.was_sound = is_exact or not (self._design.is_far and len(chosen))
        solve, step = self._by_active_set if is_exact else self._by_descent, np.zeros_like(point)
        found = solve(point, columns, point[:, chosen], gradient[:, chosen])
        step[:, chosen] = found.reshape(len(point), -1) - point[:, chosen]
        return step

    def _by_descent(self, point: Floats, columns: NDArray[np.int64], start: Floats, slopes: Floats) -> Floats:
        """`start` and `slopes` have a row per score."""
        design, l2 = self._design, self._objective.l2
        model, sampling = self._model = self._model or self._objective.near(point, columns).model(design.centres)
        model.state[:] = 0
        # The L2 penalty is in the slopes already, and its curvature goes in with the damping.
        damping = np.append((l2 + sampling + _DAMPING * design.squares)[columns], _DAMPING * design.weight)
        model.damping[:], model.slopes[:] = np.tile(damping[: start.shape[1]], len(start)), slopes.ravel()
        model.start[:] = model.point[: start.size] = start.ravel()
        model.max_rank *= not l2
        descent = descend(model, len(columns), np.array([self._l1]), np.zeros(1), _RULES)
        self.is_exact |= descent.n_rounds[0] == _RULES.max_rounds and start.size <= _MOST_EXACT // 4
        return descent.path[0]

    def _by_active_set(self, point: Floats, columns: NDArray[np.int64], start: Floats, slopes: Floats) -> Floats:
        design, near, (n_scores, size) = self._design, self._objective.near(point, columns), start.shape
        # Products are taken about a centre even without an intercept, or they would lose the columns' variation.
        centre = np.zeros(len(columns)) if design.centres else near.rough_centre()
        hessian, sampling = near.hessian(True, centre)
        units = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1)).reshape(n_scores, -1)
        values, vectors = scipy.linalg.eigh(hessian / np.outer(units, units), driver="evd", check_finite=False)
        root = (np.sqrt(values.clip(0))[:, None] * vectors.T)[values > _DAMPING / 100].reshape(-1, *units.shape) * units
        if n_scores > 1:  # A softmax ignores what its scores share, and no rounding may say otherwise.
            root -= root.mean(axis=1, keepdims=True)
        root[..., :-1] += root[..., -1:] * centre
        ridge = np.append(np.broadcast_to(self._objective.l2 + sampling, design.origin.shape)[columns], 0)
        damping = np.diag(np.sqrt(ridge + _DAMPING * units**2)[:, :size].ravel())
        root = np.linalg.qr(np.vstack([root[..., :size].reshape(-1, start.size), damping]), "r")
        penalties = np.tile(np.where(np.arange(size) < len(columns), self._l1, 0.0), n_scores)
        return _least_with_l1(root, start.ravel(), slopes.ravel(), penalties)


def _least_with_l1(root: Floats, start: Floats, slopes: Floats, penalties: Floats) -> Floats:
    """Minimise `slopes · Δ + |root Δ|² / 2 + penalties · |start + Δ|`, and return `start + Δ`.

    The dual asks for the point of a polyhedron that is nearest to zero, which non-negative least squares finds
    (Lawson and Hanson, 1974). Its multipliers are the coordinates' positive and negative parts.
    """
    scores, lengths = root @ start, np.linalg.norm(root, axis=0)
    at_zero = slopes - scores @ root
    unit = max(np.linalg.norm(scores), np.abs(at_zero / lengths).max()) or 1.0
    bounds = np.concatenate([-at_zero - penalties, at_zero - penalties]) / unit
    matrix = np.vstack([np.hstack([root, -root]), bounds])
    lengths = np.linalg.norm(matrix, axis=0)
    parts = scipy.optimize.nnls(matrix / lengths, np.arange(len(matrix)) == len(root), maxiter=50 * len(root))[0]
    parts /= lengths
    return (parts[: len(start)] - parts[len(start) :]) * (unit / (1 - bounds @ parts))
