"""Lloyd's steps over shards, and a sample of rows to seed them from. A partition's X is as `Table` takes it."""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.memory import Floats
from fastml._core.shards import Partition, Shards, add_fields
from fastml._engines.kmeans.assigning import new_assignment
from fastml._engines.kmeans.lloyd import Clusters, farthest_rows
from fastml._engines.kmeans.table import Table

type Means = tuple[Floats, Floats]  # The clusters' weights, and then their means.


class ShardedClusters:
    """As `Clusters`. A partition keeps its codes and margins if there is room, and otherwise starts each step anew."""

    def __init__(self, shards: Shards, start: NDArray[Any]) -> None:
        self._shards, self.centres = shards, np.array(start, np.float64, order="C")
        shards.map(_forget_clusters)

    def step(self) -> tuple[bool, float]:
        weights, means = self._shards.map(_find_means, self.centres, {}, merge=_merge_means)
        if len(empty := np.flatnonzero(weights == 0)):
            farthest = sorted(self._shards.map(_find_farthest, self.centres, len(empty)))
            forced: dict[int, list[tuple[int, int]]] = {}
            for (_, index, row), label in zip(farthest, empty.tolist(), strict=False):
                forced.setdefault(index, []).append((row, label))
            weights, means = self._shards.map(_find_means, self.centres, forced, merge=_merge_means)
        before, self.centres = self.centres, np.where(weights[:, None] > 0, means, self.centres)
        return not np.array_equal(before, self.centres), float(np.square(self.centres - before).sum())

    def inertia(self) -> float:
        return self.finish(self.centres)[1]

    def finish(self, centres: Floats) -> tuple[None, float, int]:
        inertia, counts = self._shards.map(_measure, centres, merge=add_fields)
        return None, inertia, int(np.count_nonzero(counts))


def _table_of(partition: Partition) -> Table:
    table = partition.state.get("table") or Table(partition.X, partition.weights, partition.resources.n_threads)
    if "table" not in partition.state and partition.resources.has_room():
        partition.state["table"] = table
    return table


def _forget_clusters(partition: Partition) -> None:
    partition.state.pop("clusters", None)


def _assigned(partition: Partition, centres: Floats) -> Clusters:
    clusters = partition.state.get("clusters")
    if clusters is None:
        clusters = Clusters(_table_of(partition), centres)
        if "table" in partition.state and partition.resources.has_room():
            partition.state["clusters"] = clusters
    clusters.assignment.move_to(np.array(centres))
    clusters.sums.follow(clusters.assignment.update())
    return clusters


def _find_means(partition: Partition, centres: Floats, forced: dict[int, list[tuple[int, int]]]) -> Means:
    clusters = _assigned(partition, centres)
    for row, label in forced.get(partition.index, ()):
        clusters.sums.force(row, label)
    clusters.sums.write_means(clusters.centres)  # Its centres are thus the means of its own rows.
    weights = clusters.sums.weights.astype(np.float64)
    weights[clusters.sums.empty_clusters()] = 0
    return weights, clusters.centres * (weights > 0)[:, None]


def _merge_means(one: Means, other: Means) -> Means:
    weights = one[0] + other[0]
    shares = (other[0] / np.where(weights > 0, weights, 1))[:, None]
    return weights, np.where(
        shares < 0.5, one[1] + (other[1] - one[1]) * shares, other[1] + (one[1] - other[1]) * (1 - shares)
    )


def _find_farthest(partition: Partition, centres: Floats, count: int) -> list[tuple[float, int, int]]:
    rows, squares = farthest_rows(_assigned(partition, centres).assignment, count)
    return [(-square, partition.index, row) for row, square in zip(rows.tolist(), squares.tolist(), strict=True)]


def _measure(partition: Partition, centres: Floats) -> tuple[float, NDArray[np.intp]]:
    assignment = _assigned(partition, centres).assignment
    return assignment.inertia(partition.weights), np.bincount(assignment.labels, minlength=len(centres))


class Spread:
    """The rows' mean and the mean of the columns' variances, without weights."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        counts, weights, variances, means = map(np.array, zip(*shards.collect(_describe).values(), strict=True))
        self.n_rows, self._weight = int(counts.sum()), weights.sum()
        self._mean = means[0] + np.average(means - means[0], 0, counts)
        self.mean_variance = float(np.average(variances + np.square(means - self._mean).mean(axis=1), weights=counts))

    def sample(self, size: int, seed: int, *, favours_far_rows: bool) -> Table:
        """Return all rows, or about so many whose weights make them stand for all.

        Half of the odds may go by the squared distance from the mean (Bachem, Lucic and Krause, 2018), so that
        small and distant clusters aren't missed.
        """
        rate = None if size >= self.n_rows else size / self._weight
        mean_square = self.mean_variance * len(self._mean) * favours_far_rows
        parts, weights = zip(*self._shards.collect(_draw, rate, self._mean, mean_square, seed).values(), strict=True)
        X = np.vstack(parts) if isinstance(parts[0], np.ndarray) else scipy.sparse.vstack(parts, "csr")
        is_even = weights[0] is None or not (favours_far_rows or rate is None)
        return Table(X, None if is_even else np.concatenate(weights), self._shards.host.resources.n_threads)


def _describe(partition: Partition) -> tuple[int, float, float, Floats]:
    table = _table_of(partition)
    return partition.n_rows, partition.weight, table.mean_variance(), table.mean()


def _draw(partition: Partition, rate: float | None, mean: Floats, mean_square: float, seed: int) -> tuple[Any, Any]:
    if rate is None:
        return partition.X, partition.weights
    weights = np.ones(partition.n_rows) if partition.weights is None else partition.weights
    odds = rate * weights
    if mean_square:
        assignment = new_assignment(_table_of(partition), 1)
        assignment.move_to(mean[None].copy())
        assignment.update()
        odds *= (1 + assignment.squared_distances() / mean_square) / 2
    rows = np.flatnonzero(np.random.default_rng([seed, partition.index]).random(len(odds)) < odds)
    return partition.X[rows], weights[rows] / odds[rows].clip(max=1)
