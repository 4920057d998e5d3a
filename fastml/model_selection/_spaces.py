"""Distributions of parameters, as points in a unit cube and as a Gaussian process's features."""

from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.memory import Floats

_TAIL = 1e-3  # Of a distribution without end, no more is left out.
_EDGE = 1e-9  # Drawing never gives the very ends of a range, which are often invalid.
_DRAWS = 512


def _identity(value: Any) -> Any:
    try:
        return type(value), value, hash(value)
    except TypeError:
        return id(value)


class _Quantiles:
    """A SciPy distribution. Searching its quantiles makes a log-uniform one even in the logarithm."""

    n_features = 1

    def __init__(self, distribution: Any) -> None:
        self._distribution, self._is_discrete = distribution, hasattr(distribution, "pmf")
        low, high = np.where(np.isfinite(distribution.support()), _EDGE, _TAIL)
        self._range = low, 1 - high

    def values(self, shares: Floats) -> list[Any]:
        values = self._distribution.ppf(shares.clip(*self._range))
        return (values.astype(np.int64) if self._is_discrete else values).tolist()

    def features(self, shares: Floats) -> Floats:
        shares = shares.clip(*self._range)
        if self._is_discrete:  # All shares that give one value are one point.
            values = self._distribution.ppf(shares)
            shares = self._distribution.cdf(values) - self._distribution.pmf(values) / 2
        return shares[:, None]


class _Choices:
    """A list. Numbers are near those next to them in size, and anything else is equally far from all."""

    def __init__(self, choices: Iterable[Any]) -> None:
        self._choices = list({_identity(each): each for each in choices}.values())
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


def _has_quantiles(given: Any, example: Any) -> bool:
    """SciPy may search for ever for those of a discrete distribution without end."""
    if not (hasattr(given, "ppf") and hasattr(given, "support") and np.ndim(example) == 0):
        return False
    is_bounded = np.isfinite(given.support()).all()
    return bool(is_bounded and isinstance(example, Integral) if hasattr(given, "pmf") else np.isfinite(given.ppf(0.5)))


def _axis_for(name: str, given: Any, random: np.random.RandomState) -> _Quantiles | _Choices:
    if hasattr(given, "xk"):  # A table of values and their odds.
        return _Choices(given.xk[given.pk > 0].tolist())
    if hasattr(given, "rvs"):
        first = given.rvs(random_state=random)  # This checks its arguments.
        return (
            _Quantiles(given)
            if _has_quantiles(given, first)
            else _Choices([given.rvs(random_state=random) for _ in range(_DRAWS)])
        )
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

    def key(self, point: Floats) -> Hashable:
        """Return something that is equal for points that give the same parameters."""
        return tuple((name, _identity(value)) for name, value in self.parameters(point).items())

    def features(self, points: Floats) -> Floats:
        chosen, axes = self._fork.places(points[:, 0])[:, None], zip(self._axes, points.T[1:], strict=True)
        parts = [np.where(chosen == branch, axis.features(shares), 0.5) for (branch, _, axis), shares in axes]
        return np.hstack([self._fork.features(points[:, 0]), *parts])
