"""What a distance between dense rows is, to the last bit. Everything else only avoids calling `measure`.

Terms are float64 differences. Rows of fewer than `WIDE` columns add them up in order, with no fused
operations. Wider rows keep a sum for each lane of a vector, and fuse each product with its addition if
the CPU can.
"""

import math
from typing import Any

from fastml._core.jit import Kernel, helper
from fastml._core.memory import Float64s, Int32s, Routine, Struct
from fastml._core.rows import fused, load_floats
from fastml._core.simd import (
    LANES,
    Vector,
    absolute,
    floats,
    gather,
    lane_numbers,
    largest,
    load,
    maximum,
    minimum,
    store,
    sum_of,
    where,
)
from fastml._core.vector_math import exp, log
from fastml._engines.distances.points import Points, coordinates, factor_of, value_at, values_at

EUCLIDEAN, MANHATTAN, CHEBYSHEV, SQUARED, COSINE, MINKOWSKI = range(6)
WIDE = 16
ROUNDING = 1 + 1e-9  # More than any distance's relative error, for rows of up to some millions of columns.
UNDERFLOW = 1e-150  # More than any distance loses to squares that underflow.
SMALL_COSINE_DISTANCE = 2.0**-6  # Below this, one minus the cosine has lost digits.
_LARGEST_WHOLE_POWER = 64


class Metric(Struct):
    kind: int
    p: float
    norm: int  # Filters compare rows by this: one of the first three kinds.
    stretch: float  # That norm is at most this times the distance, or its root for SQUARED and COSINE.
    slack: float  # The distance's absolute error.
    measure: Routine  # `(metric, queries, query, points, rows, distances)`


def new_metric(kind: int, n_columns: int, p: float = 2.0, *, is_dense: bool = True) -> Metric:
    # For unit vectors u and v, |u - v|² = 2 (1 - cos). For p > 2 the factor is Hölder's, and for p < 2 it is 1.
    stretch = math.sqrt(2) if kind == COSINE else n_columns ** max(0.5 - 1 / p, 0) if kind == MINKOWSKI else 1.0
    error = (n_columns + 8) * 2.0**-51
    metric = Metric(kind=kind, p=p, norm=kind if kind <= CHEBYSHEV else EUCLIDEAN, stretch=stretch * (ROUNDING + error))
    metric.slack = error if kind == COSINE else 0.0
    if is_dense:
        metric.measure = _MEASURERS[kind]
    return metric


@helper
def reach_of(metric: Metric, distance: float) -> float:
    """Return how far, in the true value of the filters' norm, a row at this computed distance can be."""
    if metric.kind == SQUARED or metric.kind == COSINE:
        distance = math.sqrt(distance + metric.slack)
    reach = distance * metric.stretch + UNDERFLOW
    return reach if reach < 1 / UNDERFLOW else math.inf


@helper
def add_gap(total: float, gap: float, norm: int) -> float:
    return total + gap * gap if norm == EUCLIDEAN else total + abs(gap) if norm == MANHATTAN else max(total, abs(gap))


@helper
def add_gaps(totals: Vector, gaps: Vector, norm: int) -> Vector:
    if norm == EUCLIDEAN:
        return totals + gaps * gaps
    return totals + absolute(gaps) if norm == MANHATTAN else maximum(totals, absolute(gaps))


@helper
def total_of(totals: Vector, norm: int) -> float:
    return largest(totals) if norm == CHEBYSHEV else sum_of(totals)


@helper
def add_narrow_terms(left: Vector, right: Vector, totals: Vector, kind: int) -> Vector:
    return totals + left * right if kind == COSINE else add_gaps(totals, left - right, kind)


@helper
def add_wide_terms(left: Vector, right: Vector, totals: Vector, kind: int) -> Vector:
    if kind == EUCLIDEAN:
        return fused(left - right, left - right, totals)
    return fused(left, right, totals) if kind == COSINE else add_gaps(totals, left - right, kind)


@helper
def total_between(queries: Points, query: int, points: Points, row: int, kind: int) -> float:
    """Return one of the three norms before any root, or for COSINE the dot product."""
    width = points.n_columns
    if width < WIDE:
        total = 0.0
        for column in range(width):
            left, right = value_at(queries, query * width + column), value_at(points, row * width + column)
            total = total + left * right if kind == COSINE else add_gap(total, left - right, kind)
        return total
    totals = floats(0.0)
    for column in range(0, width, LANES):
        own = values_at(queries, query * width + column, width - column)
        totals = add_wide_terms(own, values_at(points, row * width + column, width - column), totals, kind)
    return total_of(totals, kind)


@helper
def _four_totals(queries: Points, query: int, values: Any, rows: Int32s, totals: Float64s, kind: int) -> None:
    """Do as `total_between` for four wide rows, whose additions then overlap."""
    width = queries.n_columns
    starts = rows[0] * width, rows[1] * width, rows[2] * width, rows[3] * width
    sums, whole = (floats(0.0), floats(0.0), floats(0.0), floats(0.0)), width & -LANES
    for column in range(0, whole, LANES):
        sums = _add_four(sums, values_at(queries, query * width + column, LANES), values[column:], starts, LANES, kind)
    if whole < width:
        own = values_at(queries, query * width + whole, width - whole)
        sums = _add_four(sums, own, values[whole:], starts, width - whole, kind)
    totals[0], totals[1] = total_of(sums[0], kind), total_of(sums[1], kind)
    totals[2], totals[3] = total_of(sums[2], kind), total_of(sums[3], kind)


@helper
def _add_four(sums: Any, own: Vector, values: Any, starts: Any, count: int, kind: int) -> Any:
    return (
        add_wide_terms(own, load_floats(values, starts[0], count), sums[0], kind),
        add_wide_terms(own, load_floats(values, starts[1], count), sums[1], kind),
        add_wide_terms(own, load_floats(values, starts[2], count), sums[2], kind),
        add_wide_terms(own, load_floats(values, starts[3], count), sums[3], kind),
    )


@helper
def cosine_from_dot(dot: float, factor: float, other_factor: float) -> float:
    """Return the cosine distance, or -1 if it must come from the unit vectors' differences."""
    return 1.0 if factor == 0 or other_factor == 0 else cosines_from_dots(dot, factor, other_factor)


@helper
def cosines_from_dots(dots: Vector, factor: float, others: Vector) -> Vector:
    """Likewise for a vector or a scalar, but rows of zeros get -1 too."""
    distances = 1 - dots * (others * factor)
    is_in_range = (others > 1e-100) & (others < 1e100) & (1e-100 < factor < 1e100)
    return where(is_in_range & (distances >= SMALL_COSINE_DISTANCE), minimum(distances, 2.0), -1.0)


@helper
def _cosine_distance(queries: Points, query: int, points: Points, row: int, dot: float) -> float:
    distance = cosine_from_dot(dot, factor_of(queries, query), factor_of(points, row))
    if distance >= 0:
        return distance
    totals = floats(0.0)
    for column in range(0, points.n_columns, LANES):
        totals = add_gaps(totals, coordinates(queries, query, column) - coordinates(points, row, column), EUCLIDEAN)
    return min(sum_of(totals) / 2, 2.0)


def _measurer(kind: int) -> Kernel:
    terms = EUCLIDEAN if kind == SQUARED else kind

    def measure(
        _metric: Metric, queries: Points, query: int, points: Points, rows: Int32s, distances: Float64s
    ) -> None:
        n_grouped = len(rows) & -4 if points.n_columns >= WIDE else 0
        for i in range(0, n_grouped, 4):
            if len(points.float32s):
                _four_totals(queries, query, points.float32s, rows[i:], distances[i:], terms)
            else:
                _four_totals(queries, query, points.float64s, rows[i:], distances[i:], terms)
        for i in range(n_grouped, len(rows)):
            distances[i] = total_between(queries, query, points, rows[i], terms)
        for i in range(len(rows)):
            if kind == EUCLIDEAN:
                distances[i] = math.sqrt(distances[i])
            elif kind == COSINE:
                distances[i] = _cosine_distance(queries, query, points, rows[i], distances[i])

    return Kernel(measure, variant=str(kind))


@helper
def _power(sizes: Vector, p: float) -> Vector:
    """Whole powers are products, so that whole numbers stay exact and tie as they should."""
    if p > _LARGEST_WHOLE_POWER or p != math.floor(p):
        return where(sizes > 0.0, exp(log(maximum(sizes, floats(1e-307))) * p), 0.0)
    result, remaining = sizes if int(p) & 1 else floats(1.0), int(p) >> 1
    while remaining:
        sizes *= sizes
        result, remaining = result * sizes if remaining & 1 else result, remaining >> 1
    return result


@helper
def is_safe_total(total: float) -> bool:
    """Whether no term that matters in a sum of powers has left the range of floats, or of `exp`."""
    return 1e-200 < total < 1e200


def _measure_minkowski(
    metric: Metric, queries: Points, query: int, points: Points, rows: Int32s, distances: Float64s
) -> None:
    width = points.n_columns
    for i in range(len(rows)):
        unit, total = 1.0, 0.0
        for is_rescaled in range(2):
            totals = floats(0.0)
            for column in range(0, width, LANES):
                own = values_at(queries, query * width + column, width - column)
                sizes = absolute(own - values_at(points, rows[i] * width + column, width - column))
                totals += _power(sizes / unit if is_rescaled else sizes, metric.p)
            total = sum_of(totals)
            if is_rescaled or is_safe_total(total):
                break
            unit = total_between(queries, query, points, rows[i], CHEBYSHEV)
        distances[i] = unit * total ** (1 / metric.p) if 0 < unit < math.inf else unit


_MEASURERS = [*map(_measurer, range(MINKOWSKI)), Kernel(_measure_minkowski)]


@helper
def gather_column(points: Points, rows: Int32s, column: int) -> Vector:
    if len(points.float32s):
        return gather(points.float32s[column:], rows, points.n_columns)
    return gather(points.float64s[column:], rows, points.n_columns)


@helper
def gather_strip(points: Points, rows: Int32s, count: int, strip: Float64s) -> None:
    """Read a vector of rows. Those past `count` become NaN."""
    for column in range(points.n_columns):
        store(strip, column * LANES, where(lane_numbers() < count, gather_column(points, rows, column), math.nan))


@helper
def strip_totals(strip: Float64s, point: Float64s, norm: int) -> Vector:
    return totals_of_two(strip, strip, point, norm)[0]


@helper
def totals_of_two(strip: Float64s, other: Float64s, point: Float64s, norm: int) -> tuple[Vector, Vector]:
    totals = others = floats(0.0)
    for column in range(len(point)):
        totals = add_gaps(totals, load(strip, column * LANES) - point[column], norm)
        others = add_gaps(others, load(other, column * LANES) - point[column], norm)
    return totals, others
