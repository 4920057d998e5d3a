"""Paths of the lasso and the elastic net, and their errors on held-out rows. Penalties are on sums, not means."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.memory import Floats
from fastml._core.reports import Report, divided, map_parts
from fastml._engines.linear import quadratic
from fastml._engines.linear.coordinates import Rules, descend, move_to
from fastml._engines.linear.design import DOUBLE_ERROR, Design, Solution
from fastml._engines.linear.factoring import cholesky
from fastml._engines.linear.least_squares import is_direct
from fastml._engines.linear.moments import Moments, moments_of
from fastml._engines.linear.products import product
from fastml._engines.linear.table import check_finite

Indices = NDArray[np.int64]
_FIRST_COLUMNS, _POINTS_PER_CHECK, _FRESH_STARTS = 256, 8, 6
_MENDED_TOL = 1e-10  # Below what float32 coefficients can show.


class Course(NamedTuple):
    """The penalties at each point of a path, and how to get there."""

    l1s: Floats
    l2s: Floats
    rules: Rules
    start: Floats | None = None


class Path(NamedTuple):
    """A row of coefficients for each point, for some columns. The others' are zero."""

    columns: Indices
    coef: Floats
    levels: Floats  # The scores at the design's origin.
    gaps: Floats
    n_rounds: NDArray[np.int64]
    has_converged: bool


def solve_by_coordinates(
    design: Design,
    targets: Floats,
    l1s: Floats,
    l2s: Floats,
    rules: Rules,
    starts: Floats | None = None,
    moments: Moments | None = None,
) -> tuple[Solution, list[Path]]:
    """There are penalties for each column of targets. Any `moments` are with the centred targets."""
    width, uses_gram, are_rough = design.table.n_columns, moments is None and suits_one_gram(design, len(l1s)), False
    levels = design.levels_of(targets) if uses_gram else design.mean_of(targets)
    if uses_gram:
        moments, are_rough = _quickest_moments(design, targets, rules)

    def solve(rules: Rules, starts: Floats | None) -> tuple[Floats, list[Path]]:
        coef, paths = np.zeros((len(l1s), width)), []
        for index, row in enumerate(coef):
            course = Course(l1s[[index]], l2s[[index]], rules, None if starts is None else starts[index])
            if moments is None:
                paths.append(path_by_passes(design, targets[:, index] - levels[index], course))
            else:
                paths.append(path_from_moments(moments, width, width + index, course))
            row[paths[-1].columns] = paths[-1].coef[0]
        return coef, paths

    coef, paths = solve(rules, starts)
    if moments and are_rough and all(path.has_converged for path in paths):
        # One pass makes the slopes exact at this point, which leaves the square of the error.
        slopes = design.error_gradient(coef, targets, np.ones(len(coef), bool), levels + moments.means[width:])
        moments.products[width:, :width] = coef @ moments.products[:width, :width] - slopes
        coef, mended = solve(rules._replace(tol=_MENDED_TOL), coef)
        paths = [
            new._replace(n_rounds=old.n_rounds, has_converged=True) for old, new in zip(paths, mended, strict=True)
        ]
    levels = levels + [path.levels[0] for path in paths]
    n_iter = max(int(path.n_rounds[0]) for path in paths)
    return Solution(coef, levels, design.origin, n_iter, all(path.has_converged for path in paths)), paths


def _quickest_moments(design: Design, targets: Floats, rules: Rules) -> tuple[Moments, bool]:
    """Also return whether they have float32's errors, which they may under a loose tolerance if well conditioned."""
    width, (moments, error) = design.table.n_columns, design.moments(targets, may_be_single=rules.tol >= 1e-5)
    if error == DOUBLE_ERROR:
        return moments, False
    factor = cholesky(moments.products[:width, :width], moments.squares[:width], 0.0, error)
    return (moments, True) if factor and factor.error < 1e-3 else (design.moments(targets)[0], False)


def suits_one_gram(design: Design, n_points: int) -> bool:
    """Whether all products cost less than the passes that find the columns that matter."""
    is_narrow = design.table.n_columns <= (400 if n_points == 1 else 2000)
    return design.is_sharded or (design.is_tall and is_direct(design) and is_narrow)


def path_from_moments(moments: Moments, width: int, target: int, course: Course, report: Report | None = None) -> Path:
    """`target` is a column of the moments."""
    (l1s, l2s, rules, start), model = course, quadratic.from_gram(moments.products[:width, :width])
    model.slopes[:] = -moments.products[target, :width]
    if start is not None:
        move_to(model, np.ascontiguousarray(start))
    job = descend(model, width, l1s, l2s, rules, moments.products[target, target], report)
    levels = moments.means[target] - job.path @ moments.means[:width]
    return Path(np.arange(width), job.path, levels, job.gaps, job.n_rounds, not job.n_failed)


def pulls_at_zero(design: Design, y: Floats) -> Floats:
    """Return each column's product with a centred target."""
    pulls = design.add_rows((y * design.root_weights)[:, None])[0]
    check_finite(pulls)
    return pulls


def more_columns(columns: Indices, sizes: Floats, l1: float, lengths: Floats, is_dense: bool) -> Indices:
    """Add those whose slopes' sizes pass the penalty by most, or come nearest to it."""
    merits = (sizes - l1) / np.where(lengths > 0, lengths, 1e-300).clip(1e-100)
    merits[columns] = -np.inf
    n_wanted = int(np.count_nonzero(merits > 0))
    n_wanted = max(n_wanted + n_wanted // 4, len(columns) // 4, 16)
    if is_dense:
        n_wanted = min(n_wanted, max(4 * len(columns), _FIRST_COLUMNS))
    if len(columns) + n_wanted > 0.7 * len(sizes):
        return np.arange(len(sizes))
    return np.sort(np.concatenate([columns, np.argpartition(merits, -n_wanted)[-n_wanted:]]))


def path_by_passes(design: Design, y: Floats, course: Course, report: Report | None = None) -> Path:
    """Solve on a growing set of columns. One pass checks several points of the path against all the others."""
    l1s, l2s, rules, start = course
    table, lengths, pulls = design.table, np.sqrt(design.squares), pulls_at_zero(design, y)
    target_squares = float(np.square(y * design.root_weights).sum())
    check_finite(target_squares)
    coef = np.zeros(table.n_columns) if start is None else start.copy()
    columns, sizes = np.flatnonzero(coef), pulls if rules.is_positive else np.abs(pulls)
    pieces: list[tuple[Indices, Floats]] = []
    gaps, n_rounds, n_done, has_converged, model = np.zeros(len(l1s)), np.zeros(len(l1s), np.int64), 0, True, None
    while n_done < len(l1s):
        points = slice(n_done, n_done + _POINTS_PER_CHECK)
        if model is None:
            # A single point has no use for columns that stayed zero, but keeping them rules out going in circles.
            kept = np.flatnonzero(coef) if len(l1s) == 1 and len(pieces) < _FRESH_STARTS else columns
            columns = more_columns(kept, sizes, l1s[points][-1], lengths, table.is_dense)
            model = _model_for(design, columns, pulls, coef)
        job = descend(model, len(columns), l1s[points], l2s[points], rules, target_squares)
        found, n_good = job.path[:, : len(columns)], len(job.path)
        n_rounds[points], gaps[points] = n_rounds[points] + job.n_rounds, job.gaps
        if len(columns) < table.n_columns:
            residuals = _pulls_at(design, y, columns, found)
            every = (residuals if rules.is_positive else np.abs(residuals)) - 1e-13 * np.sqrt(target_squares) * lengths
            if (is_wrong := np.delete(every, columns, axis=1).max(axis=1) > l1s[points]).any():
                n_good, model = int(is_wrong.argmax()), None
                sizes, coef[columns] = every[n_good], found[n_good]
        pieces.append((columns, found[:n_good]))
        n_done, has_converged = n_done + n_good, has_converged and not (job.n_failed and n_good)
        if report:
            report(is_step=False, share=n_done / len(l1s))
    path, n_done = np.zeros((len(l1s), len(columns))), 0
    for some, rows in (piece for piece in pieces if len(piece[1])):
        path[n_done : n_done + len(rows), columns.searchsorted(some)], n_done = rows, n_done + len(rows)
    return Path(
        columns, path, -(path @ design.means[columns]), gaps, n_rounds.clip(max=rules.max_rounds), has_converged
    )


def _pulls_at(design: Design, y: Floats, columns: Indices, coef: Floats) -> Floats:
    """Return each column's product with the residuals, for rows of coefficients of some columns."""
    if design.table.is_dense and not design.is_tall:  # Few of so many columns make the scores.
        residuals = y[:, None] - product(design.table.with_columns(columns), coef, 0.0)
        return design.add_rows(residuals * design.root_weights[:, None])
    whole = np.zeros((len(coef), design.table.n_columns))
    whole[:, columns] = coef
    return -design.gradient(whole, np.broadcast_to(y[:, None], (len(y), len(coef))))


def _model_for(design: Design, columns: Indices, pulls: Floats, coef: Floats) -> quadratic.Quadratic:
    table, start = design.table, coef[columns]
    if quadratic.suits_gram(table, len(columns)):
        model = quadratic.from_gram(
            moments_of(table.with_columns(columns), design.weights, centres=design.centres).products
        )
    else:
        curvatures = None if design.weights is None else design.weights[:, None]
        model = quadratic.from_columns(table, columns, design.centres, curvatures)
        start = np.append(start, -(start @ design.means[columns]))[: model.n_columns]
    model.slopes[: len(columns)], model.max_rank = -pulls[columns], table.n_rows
    move_to(model, start)
    return model


def held_out_errors(
    design: Design,
    y: Floats,
    folds: list[tuple[Indices, Indices]],
    l1s: Floats,
    l2s: Floats,
    rules: Rules,
    report: Report | None,
) -> tuple[Floats, bool, Moments | None]:
    """Return mean squared errors by path, point and fold, whether all converged, and any moments of all rows.

    Here the penalties are per unit of weight, with a row per path, and y is centred. Each fold is a step.
    """
    table, width, whole = design.table, design.table.n_columns, None

    def weights_of(rows: Indices) -> Any:
        weights = None if design.weights is None else design.weights[rows]
        if not (len(rows) if weights is None else weights.any()):
            raise ValueError("A fold has no rows of positive weight to train or to test on.")
        return weights

    def moments_for(rows: Indices) -> Moments:
        return moments_of(table.with_rows(rows), weights_of(rows), y[rows, None], centres=design.centres)

    def by_moments(fold: int, report: Report | None) -> list[tuple[Floats, bool]]:
        others = tests[:fold] + tests[fold + 1 :]
        train = functools.reduce(Moments.merged, others) if is_partition else moments_for(folds[fold][0])
        found = []
        for l1, l2, own in zip(l1s * train.weight, l2s * train.weight, divided(report, [1] * len(l1s)), strict=True):
            path, test = path_from_moments(train, width, width, Course(l1, l2, rules), own), tests[fold]
            mixes = np.column_stack([path.coef, np.full(len(l1), -1.0)])
            spread = np.vecdot(mixes @ test.products, mixes).clip(0) / test.weight
            found.append((spread + np.square(mixes @ test.means + path.levels), path.has_converged))
        return found

    def by_passes(fold: int, report: Report | None) -> list[tuple[Floats, bool]]:
        train, test = folds[fold]
        part, found = Design(table.with_rows(train), weights_of(train), design.centres), []
        level, held_out = part.mean_of(y[train]), table.with_rows(test).shifted(part.origin)
        for l1, l2, own in zip(l1s * part.weight, l2s * part.weight, divided(report, [1] * len(l1s)), strict=True):
            path = path_by_passes(part, y[train] - level, Course(l1, l2, rules), own)
            errors = product(held_out.with_columns(path.columns), path.coef, path.levels + level) - y[test, None]
            found.append((np.average(np.square(errors), axis=0, weights=weights_of(test)), path.has_converged))
        return found

    uses_moments = suits_one_gram(design, l1s.size) and len(folds) * width**2 <= max(table.n_cells, 1 << 24)
    if uses_moments:
        tests, is_partition = [moments_for(test) for _, test in folds], _is_partition(folds, table.n_rows)
        whole = functools.reduce(Moments.merged, tests) if is_partition else None
    n_threads = table.n_threads if table.n_threads > 1 and width > 100 else 0
    work = by_moments if uses_moments else by_passes
    results = map_parts(work, range(len(folds)), [1] * len(folds), n_threads, None, report)
    errors = np.array([[each[0] for each in fold] for fold in results])
    return np.moveaxis(errors, 0, -1), all(each[1] for fold in results for each in fold), whole


def _is_partition(folds: list[tuple[Indices, Indices]], n_rows: int) -> bool:
    """Whether each fold trains on just the rows that the others test."""

    def is_all(*parts: Indices) -> bool:
        is_seen = np.zeros(n_rows, bool)
        for part in parts:
            is_seen[part] = True
        return sum(map(len, parts)) == n_rows and bool(is_seen.all())

    return is_all(*(test for _, test in folds)) and all(is_all(*fold) for fold in folds)
