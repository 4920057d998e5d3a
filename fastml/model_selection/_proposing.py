"""Where to look next: by the expected improvement under a Gaussian process."""

import warnings
from collections.abc import Hashable

import numpy as np
from scipy.stats import norm, qmc
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from fastml._base.estimator import MAX_SEED
from fastml._core.blas import one_blas_thread
from fastml._core.memory import Floats
from fastml.model_selection._spaces import Space

_N_CANDIDATES, _N_LEADERS = 1000, 3
_STEP_SIZES = 0.2, 0.07, 0.02
_FEWEST_SPREAD = 6
_ALWAYS_REFITTED = 60  # After so many points, the kernel is only fitted again now and then.
_WARP = 0.6  # Gaps below this quantile of all count about in proportion, and larger ones by their logarithm.
_EXPLORES_EVERY, _HOPE = 3, 0.3
# Length scales, in shares of an axis. With longer ones, a plateau of fair scores hides a narrow peak beside it.
_SHORTEST, _LONGEST_PER_PARAMETER = 0.08, 0.15
_NOISE = 1e-4, 0.3


class Proposer:
    """The first points are spread evenly. Higher scores are better, and NaN is a failure."""

    def __init__(self, space: Space, n_points: int, random: np.random.RandomState) -> None:
        self._space, self._random = space, np.random.default_rng(random.randint(MAX_SEED))
        n_spread = max(min(max(2 * space.n_parameters, _FEWEST_SPREAD), n_points // 2), 1)
        self._spread = list(qmc.LatinHypercube(space.n_dimensions, rng=self._random).random(n_spread))
        self._points, self._scores = np.empty((0, space.n_dimensions)), np.empty(0)
        self._kernel = None
        self._seen: set[Hashable] = set()

    def record(self, point: Floats, score: float) -> None:
        self._points, self._scores = np.vstack([self._points, point]), np.append(self._scores, score)
        self._seen.add(self._space.key(point))

    def propose(self) -> Floats | None:
        """Return a point whose parameters are new, or None if none is found."""
        while self._spread:
            if self._space.key(point := self._spread.pop()) not in self._seen:
                return point
        anywhere, merits = self._random.random((_N_CANDIDATES, self._space.n_dimensions)), self._merits()
        leaders = self._points[np.argsort(-merits)[:_N_LEADERS]]
        candidates = np.vstack([anywhere, *(self._around(leaders, size) for size in _STEP_SIZES)])
        features, firsts = np.unique(self._space.features(candidates), axis=0, return_index=True)
        order = firsts[np.argsort(-self._promise(features, merits))] if merits.any() else np.sort(firsts)
        return next((point for point in candidates[order] if self._space.key(point) not in self._seen), None)

    def _promise(self, features: Floats, merits: Floats) -> Floats:
        with one_blas_thread():
            seen = self._space.features(self._points)
            process = self._process(seen, merits)
            best, noise = process.predict(seen).max(), process.kernel_.k2.noise_level
            means, spreads = process.predict(features, return_std=True)
        spreads = np.sqrt(np.maximum(spreads**2 - noise, 1e-12))
        if len(merits) % _EXPLORES_EVERY == 0 and merits.argmax() < len(merits) - 1:
            # Improvement alone keeps polishing a plateau. Now and then, go where least is known and some hope remains.
            return spreads * norm.cdf((means - np.quantile(merits, _HOPE)) / spreads)
        gains = (means - best) / spreads
        return spreads * (gains * norm.cdf(gains) + norm.pdf(gains))

    def _around(self, points: Floats, size: float) -> Floats:
        near = points.repeat(_N_CANDIDATES // 10, axis=0)
        near += self._random.normal(0, size, near.shape)
        is_redrawn = self._random.random(near.shape) < size / 2  # Or a leader's choices would hardly ever change.
        return np.where(is_redrawn, self._random.random(near.shape), near).clip(0, 1)

    def _merits(self) -> Floats:
        """Standardise the scores. A logarithm keeps the worst from hiding what the best differ by."""
        is_sound = np.isfinite(self._scores)
        if not is_sound.any():
            return np.zeros(len(self._scores))
        gaps = self._scores[is_sound].max() - self._scores
        usual = np.quantile(gaps[is_sound & (gaps > 0)], _WARP) if gaps[is_sound].any() else 1.0
        gaps[~is_sound] = 2 * gaps[is_sound].max() or 1.0
        if not gaps.any():
            return gaps
        merits = -np.log(gaps + usual)
        return (merits - merits.mean()) / merits.std()

    def _process(self, features: Floats, merits: Floats) -> GaussianProcessRegressor:
        is_kept = self._kernel is not None and len(merits) > _ALWAYS_REFITTED and len(merits) % 10
        scales = _SHORTEST, _LONGEST_PER_PARAMETER * max(self._space.n_parameters, 2)
        smooth = ConstantKernel(1.0, (0.3, 10.0)) * Matern(np.full(features.shape[1], 0.3), scales, nu=2.5)
        kernel = self._kernel if is_kept else smooth + WhiteKernel(0.01, _NOISE)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # The bounds are meant to bind.
            process = GaussianProcessRegressor(kernel, optimizer=None if is_kept else "fmin_l_bfgs_b").fit(
                features, merits
            )
        self._kernel = process.kernel_
        return process
