"""Metrics that become one of the engine's once the rows are mapped. Its index then names the rows to measure."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._base.metrics import haversine, native_metric
from fastml._core.memory import Floats
from fastml._core.slicing import slices
from fastml._engines.distances.metrics import EUCLIDEAN
from fastml._engines.distances.points import Matrix
from fastml._engines.distances.searching import Neighbours, Searcher
from fastml._engines.distances.selecting import sort_stretches

_STRETCH = 1 + 1e-6  # More than a mapping changes a distance,
_ROUNDING = 1e-12  # besides this share of the mapped row's size.
_MAX_MIXED_COLUMNS, _MAX_CONDITION = 32, 1e7
_MAX_ANGLE = 1000  # Beyond this, differences of angles round by more than the slack.


class Mapping(NamedTuple):
    apply: Callable[[Floats], Floats]  # It must treat equal rows alike, which BLAS may not.
    measure: Callable[[Floats, Floats], Floats]  # Pairs of rows, along the last axis.
    kind: int = EUCLIDEAN
    p: float = 2.0
    to_mapped: Callable[[Floats], Floats] = np.asarray  # For a distance.


def mapping_for(metric: Any, parameters: dict[str, Any], X: Matrix) -> Mapping | None:
    """`parameters` must be complete and checked."""
    if metric == "haversine":
        return Mapping(_on_sphere, haversine, to_mapped=lambda angles: 2 * np.sin(np.minimum(angles, np.pi) / 2))
    if not isinstance(X, np.ndarray) or metric not in ("minkowski", "p", "seuclidean", "mahalanobis"):
        return None
    centre = np.median(X[:: len(X) // 32 + 1].astype(np.float64), axis=0)
    if metric == "mahalanobis":
        inverse = parameters["VI"]
        if X.shape[1] > _MAX_MIXED_COLUMNS or not (inverse.diagonal() > 0).all():
            return None
        units = np.sqrt(inverse.diagonal())
        values, axes = np.linalg.eigh((inverse + inverse.T) / 2 / units / units[:, None])
        if not values[0] * _MAX_CONDITION > values[-1]:
            return None
        mixing = units[:, None] * axes * np.sqrt(values)
        return Mapping(
            lambda rows: sum(column[:, None] * part for column, part in zip((rows - centre).T, mixing, strict=True)),  # type: ignore[arg-type,return-value]
            lambda left, right: np.sqrt(np.einsum("...i,ij,...j", left - right, inverse, left - right)),
        )
    p, weights = (2.0, 1 / parameters["V"]) if metric == "seuclidean" else (parameters["p"], parameters["w"])
    if not (1 <= p <= 8 and np.isfinite(weights).all() and weights.min() >= 0):
        return None
    return Mapping(
        lambda rows: (rows - centre) * weights ** (1 / p),
        lambda left, right: _weighted_norm(left - right, weights, p),
        *native_metric("minkowski", {"p": p}) or (),
    )


def _weighted_norm(gaps: Floats, weights: Floats, p: float) -> Floats:
    """Gaps whose powers could leave the range of floats are scaled first. Others aren't, so that ties stay ties."""
    sizes = np.abs(gaps) * (weights > 0)
    largest = sizes.max(axis=-1)
    units = np.where((largest > 1e20) | (largest < 1e-20), np.ldexp(0.5, np.frexp(largest)[1]), 1.0)
    return (weights * (sizes / units[..., None]) ** p).sum(axis=-1) ** (1 / p) * units


def _on_sphere(rows: Floats) -> Floats:
    latitudes, longitudes = np.where(np.abs(rows) <= _MAX_ANGLE, rows, np.nan).T
    circles = np.cos(latitudes)
    return np.column_stack([circles * np.cos(longitudes), circles * np.sin(longitudes), np.sin(latitudes)])


class MappedSearcher:
    """Answers as `Searcher` does."""

    def __init__(self, X: NDArray[Any], mapping: Mapping, n_threads: int) -> None:
        self._X, self._mapping = X, mapping
        self._searcher = Searcher(self._read(X)[1], mapping.kind, mapping.p, n_threads)

    def nearest(self, queries: Matrix | None, k: int, n_threads: int) -> tuple[Floats, NDArray[np.int64]]:
        (asked, mapped, slack), n_rows = self._read(queries), len(self._X)
        distances, rows = np.empty((len(asked), k)), np.empty((len(asked), k), np.int64)
        pending, needed = np.arange(len(asked)), k + (queries is None)
        size = needed + 1
        while len(pending):  # Fetch more where rows that the mapping cannot rank may be left.
            size, unsure = min(size, n_rows), []
            for some in map(pending.__getitem__, slices(len(pending), size * asked.shape[1])):
                near, found = self._searcher.nearest(mapped[some], size, n_threads)
                exact, last = self._mapping.measure(asked[some, None], self._X[found]), near[:, needed - 1]
                if queries is None:
                    exact[found == some[:, None]] = np.nan  # It sorts last, even after infinity.
                order = np.lexsort((found, exact))[:, :k]
                distances[some], rows[some] = np.take_along_axis(exact, order, 1), np.take_along_axis(found, order, 1)
                unsure.append(some[(near[:, -1] <= last * _STRETCH + slack[some]) & (distances[some, -1] > 0)])
            if size == n_rows:
                break
            pending, size = np.concatenate(unsure), 4 * size
        return distances, rows

    def within(self, queries: Matrix | None, radii: Floats, sorts: bool, n_threads: int) -> Neighbours:
        asked, mapped, slack = self._read(queries)
        starts, exact, rows = self._searcher.within(
            mapped, self._mapping.to_mapped(radii) * _STRETCH + slack, False, n_threads
        )
        owners = np.arange(len(asked)).repeat(np.diff(starts))
        for some in slices(len(rows), asked.shape[1]):
            exact[some] = self._mapping.measure(asked[owners[some]], self._X[rows[some]])
        is_kept = (exact <= radii[owners]) & (queries is not None or rows != owners)
        starts = np.append(0, is_kept.cumsum())[starts]
        exact = exact[is_kept]
        kept_rows = rows[is_kept].astype(np.int32)
        if sorts:
            sort_stretches(starts, exact, kept_rows)
        return Neighbours(starts, exact, kept_rows.astype(np.int64))

    def _read(self, queries: Matrix | None) -> tuple[Floats, Floats, Floats]:
        """Return the rows, their images, and how far rounding could have moved those."""
        given = self._X if queries is None else queries
        asked = (given if isinstance(given, np.ndarray) else given.toarray()).astype(np.float64, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            mapped = np.ascontiguousarray(self._mapping.apply(asked))
        if not np.isfinite(mapped).all():
            raise ValueError("X has values too large for this metric.")
        return asked, mapped, _ROUNDING * np.abs(mapped).sum(axis=1)
