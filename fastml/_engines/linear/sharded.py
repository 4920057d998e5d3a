"""A design and an objective whose passes go over shards. The solvers are the usual ones, held to products of columns.

A partition's X is checked and canonical, and its y is floats: a column per target, or class numbers.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastml._core.memory import Floats
from fastml._core.shards import Partition, Shards, add_fields, by_item
from fastml._engines.linear import quadratic
from fastml._engines.linear.design import DOUBLE_ERROR, Design
from fastml._engines.linear.gradients import Differentiator, Gradient
from fastml._engines.linear.moments import Moments, moments_of
from fastml._engines.linear.objectives import Curvature, Objective
from fastml._engines.linear.table import Table, rough_median, typical_rows
from fastml._engines.linear.tallying import Tally, tally

MAX_COORDINATES = 8192  # Under an L1 penalty. Each host then sends 512 MB per round.


class Outline(NamedTuple):
    """Stands in for the table."""

    n_rows: int
    n_columns: int
    n_cells: int
    is_dense: bool
    centre: Floats

    def canonical(self) -> Self:
        return self

    def rough_centre(self, _weights: None) -> Floats:
        return self.centre


class ShardedDesign(Design):
    """The targets are the partitions' own, so any array with as many columns stands for them."""

    is_sharded = is_tall = True

    def __init__(self, shards: Shards, width: int, centres: bool) -> None:
        found = zip(*shards.collect(_describe).values(), strict=True)
        n_rows, n_cells, weights, are_single, are_dense, typical = found
        middle = rough_median(np.array(typical)[typical_rows(len(typical), np.array(weights))])
        self.table = Outline(sum(n_rows), width, sum(n_cells), all(are_dense), middle[:width])  # type: ignore[assignment]
        self.shards, self.centres, self.weights, self.weight = shards, centres, None, float(sum(weights))
        self.origin, self._levels = np.split(middle * centres, [width])
        self.means, self.is_float32, self._moments = np.zeros(width), all(are_single), None

    def levels_of(self, targets: Floats) -> Floats:
        return self._levels

    def mean_of(self, values: Floats) -> Floats:
        return self._levels + self.moments(values)[0].means[len(self.origin) :]

    def error_gradient(self, coef: Floats, targets: Floats, chosen: NDArray[np.bool_], levels: Floats) -> Floats:
        return self._centred(self._derive(coef, (chosen, levels)))

    def distances_off(self, axes: Floats) -> float:
        return self.shards.map(_distances_off, self.origin, self.means, axes)

    def _add_up_moments(self, targets: Floats | None, may_be_single: bool) -> tuple[Moments, float]:
        levels = None if targets is None else self._levels
        return self.shards.map(_moments, self.origin, levels, self.centres, merge=Moments.merged), DOUBLE_ERROR

    def _move_origin(self, shift: Floats) -> None:
        self.origin = self.origin + shift

    def _tally(self) -> Tally:
        return self.shards.map(_tally, self.origin, merge=add_fields)

    def _derive(self, coef: Floats, targets: Any) -> Gradient:
        return self.shards.map(_squared_error, self.origin, coef, -(coef @ self.means), targets, merge=add_fields)


def _table_of(partition: Partition, origin: Floats) -> Table:
    return Table(partition.X, partition.resources.n_threads).shifted(origin)


def _describe(partition: Partition) -> tuple[Any, ...]:
    table, weight = Table(partition.X, 1), partition.weight
    weights = partition.weights if weight else None
    typical = table.rough_centre(weights)
    if partition.y is not None and partition.y.ndim == 2:
        typical = np.append(typical, rough_median(partition.y[typical_rows(table.n_rows, weights)]))
    return table.n_rows, table.n_cells, weight, table.X.dtype == np.float32, table.is_dense, typical


def _moments(partition: Partition, origin: Floats, levels: Floats | None, centres: bool) -> Moments:
    targets = None if levels is None else partition.y
    return moments_of(_table_of(partition, origin), partition.weights, targets, levels, centres=centres)


def _tally(partition: Partition, origin: Floats) -> Tally:
    return tally(_table_of(partition, origin), partition.weights)


def _squared_error(partition: Partition, origin: Floats, coef: Floats, intercepts: Floats, choice: Any) -> Gradient:
    targets = None if choice is None else partition.y[:, choice[0]] - choice[1]
    table = _table_of(partition, origin)
    return Differentiator(table, "squared_error", targets, partition.weights, len(coef)).at(coef, intercepts)


def _distances_off(partition: Partition, origin: Floats, means: Floats, axes: Floats) -> float:
    design = Design(_table_of(partition, origin), None, False)
    design.means = means
    return design.distances_off(axes)


class _Place(NamedTuple):
    """What a partition needs to take the Hessian of its own rows."""

    loss: str
    point: Floats
    origin: Floats
    centres: bool
    variances: Floats
    sampled_share: float
    is_factored: bool

    def objective(self, partition: Partition) -> Objective:
        design = Design(_table_of(partition, self.origin), partition.weights, False)
        design.centres, design.squares = self.centres, self.variances * design.weight
        objective = Objective(design, self.loss, partition.y, len(self.point), 0.0)
        objective.is_factored, objective.sample_size = self.is_factored, self.sampled_share * partition.n_rows
        objective.evaluate(self.point)
        return objective


class ShardedObjective(Objective):
    """Partitions keep nothing per row, so a Hessian first derives the loss again."""

    design: ShardedDesign

    def _new_differentiator(self) -> Any:
        return None

    def _derive(self, point: Floats, parameter: float) -> Gradient:
        self._point = point
        return self.design.shards.map(_loss, self.origin, self.loss, point, merge=add_fields)

    def place(self, point: Floats) -> _Place:
        design, share = self.design, self.sample_size / self.design.table.n_rows
        variances = design.squares / design.weight
        return _Place(self.loss, point, self.origin, design.centres, variances, share, self.is_factored)

    def curvature_by_score(self, centre: Floats | None) -> list[Curvature]:  # type: ignore[override]
        return self.design.shards.map(_curvatures, self.place(self._point), centre, merge=by_item(_merge_curvatures))

    def near(self, point: Floats, columns: NDArray[np.int64]) -> Any:
        if len(point) * len(columns) > MAX_COORDINATES:
            raise ValueError(
                f"On Dask, an L1 penalty may leave at most {MAX_COORDINATES} coefficients in play, but there are "
                f"{len(point) * len(columns)}. Strengthen the penalty, or use an L2 one."
            )
        return _ShardedNeighbourhood(self, point, columns)


class _ShardedNeighbourhood(NamedTuple):
    objective: ShardedObjective
    point: Floats
    columns: NDArray[np.int64]

    def rough_centre(self) -> Floats:
        return self.objective.design.table.rough_centre(None)[self.columns]

    def hessian(self, has_ones: bool, centre: Floats | None = None) -> tuple[Floats, Floats | float]:
        place = self.objective.place(self.point)
        return self.objective.design.shards.map(_hessian, place, self.columns, has_ones, centre, merge=add_fields)

    def model(self, has_ones: bool) -> tuple[quadratic.Quadratic, Floats | float]:
        hessian, damping = self.hessian(has_ones)
        model = quadratic.from_gram(hessian, len(self.point))
        model.max_rank = self.objective.design.table.n_rows * len(self.point)
        return model, damping


def _loss(partition: Partition, origin: Floats, loss: str, point: Floats) -> Gradient:
    differentiator = Differentiator(_table_of(partition, origin), loss, partition.y, partition.weights, len(point))
    return differentiator.at(point[:, :-1], point[:, -1])


def _curvatures(partition: Partition, place: _Place, centre: Floats | None) -> list[Curvature] | None:
    return list(place.objective(partition).curvature_by_score(centre)) if partition.weight else None


def _merge_curvatures(one: Curvature, other: Curvature) -> Curvature:
    sums = one.sums.merged(other.sums) if isinstance(one.sums, Moments) else add_fields(one.sums, other.sums)
    return Curvature(one.total + other.total, one.damping + other.damping, sums)


def _hessian(partition: Partition, place: _Place, columns: NDArray[np.int64], has_ones: bool, centre: Any) -> Any:
    if not partition.weight:
        return None
    return place.objective(partition).near(place.point, columns).hessian(has_ones, centre)
