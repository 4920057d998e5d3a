"""Distributions of parameters, as points in a unit cube and as a Gaussian process's features."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import scipy.stats
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_TAIL = 1e-3  # Of a distribution without end, no more is left out.
_DRAWS = 512


class _Quantiles:
    """A SciPy distribution. Searching its quantiles makes a log-uniform one even in the logarithm."""

    n_features = 1

    def __init__(self, distribution: Any) -> None:
        self._distribution = distribution
        self._is_discrete = isinstance(getattr(distribution, "dist", distribution), scipy.stats.rv_discrete)

    def values(self, shares: Floats) -> list[Any]:
        values = self._distribution.ppf(shares.clip(_TAIL, 1 - _TAIL))
        return (values.astype(np.int64) if self._is_discrete and not (values % 1).any() else values).tolist()

    def features(self, shares: Floats) -> Floats:
        shares = shares.clip(_TAIL, 1 - _TAIL)
        if self._is_discrete:  # All shares that give one value are one point.
            values = self._distribution.ppf(shares)
            shares = self._distribution.cdf(values) - self._distribution.pmf(values) / 2
        return shares[:, None]


class _Choices:
    """A list. Numbers are near those next to them in size, and anything else is equally far from all."""

    def __init__(self, choices: Iterable[Any]) -> None:
        self._choices = list(choices)
        self._is_ordered = all(isinstance(each, Real) for each in self._choices)
        self._choices = sorted(self._choices) if self._is_ordered else self._choices
        self.n_features = 1 if self._is_ordered or len(self._choices) <= 2 else len(self._choices)

    def places(self, shares: Floats) -> NDArray[np.intp]:
        return np.minimum((shares * len(self._choices)).astype(np.intp), len(self._choices) - 1)

    def values(self, shares: Floats) -> list[Any]:
        return [self._choices[place] for place in self.places(shares)]

    def features(self, shares: Floats) -> Floats:
        places = self.places(shares)
        return (
            (places[:, None] + 0.5) / len(self._choices)
            if self.n_features == 1
            else np.eye(self.n_features)[places] / 2
        )


def _axis_for(name: str, given: Any, random: np.random.RandomState) -> _Quantiles | _Choices:
    if hasattr(given, "ppf"):
        return _Quantiles(given)
    if hasattr(given, "rvs"):
        return _Choices(given.rvs(random_state=random) for _ in range(_DRAWS))
    if isinstance(given, str) or not isinstance(given, Iterable) or not (choices := list(given)):
        raise TypeError(f"The parameter {name!r} needs a distribution or a list that is not empty, got {given!r}.")
    return _Choices(choices)


class Space:
    """One dict of distributions, or several to choose among. A point's first coordinate makes that choice."""

    def __init__(self, distributions: Any, random: np.random.RandomState) -> None:
        branches = [distributions] if isinstance(distributions, Mapping) else list(distributions)
        if not branches or not all(isinstance(each, Mapping) for each in branches):
            raise TypeError(f"param_distributions must be a dict, or a list of dicts, got {distributions!r}.")
        self._fork = _Choices(map(str, range(len(branches))))
        self._axes = [
            (branch, name, _axis_for(name, given, random))
            for branch, each in enumerate(branches)
            for name, given in sorted(each.items())
        ]
        self.n_dimensions, self.n_parameters = 1 + len(self._axes), sum(map(len, branches))

    def parameters(self, point: Floats) -> dict[str, Any]:
        chosen, axes = self._fork.places(point[:1])[0], zip(self._axes, point[1:, None], strict=True)
        return {name: axis.values(share)[0] for (branch, name, axis), share in axes if branch == chosen}

    def features(self, points: Floats) -> Floats:
        """Two points have the same features just if they give the same parameters."""
        chosen, axes = self._fork.places(points[:, 0])[:, None], zip(self._axes, points.T[1:], strict=True)
        parts = [np.where(chosen == branch, axis.features(shares), 0.5) for (branch, _, axis), shares in axes]
        return np.hstack([self._fork.features(points[:, 0]), *parts])
