"""A machine for each pair of classes, and the folds that calibrate their probabilities."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.reports import Report, map_parts
from fastml._core.threads import Cancellation
from fastml._engines.linear.table import Table
from fastml._engines.svm.functions import LINEAR, Space
from fastml._engines.svm.probabilities import fit_sigmoid
from fastml._engines.svm.scoring import Scorer
from fastml._engines.svm.solving import Problem, Settings, Solution, Solver

N_FOLDS = 5
_ROWS_WORTH_A_THREAD = 400  # In a problem. Smaller ones are mostly Python.


class Machines(NamedTuple):
    """As libsvm lays them out. A support vector has a coefficient against each other class, in turn."""

    support: NDArray[np.int32]
    counts: NDArray[np.int32]
    coef: NDArray[np.float64]
    solutions: list[Solution]


def _solve_any(space: Space, problem: Problem, settings: Settings) -> Solution:
    """A side without rows loses everywhere."""
    has_first, has_second = bool(problem.highs.any()), bool(problem.lows.any())
    if has_first and has_second:
        return (_solve_linear if space.formula.kind == LINEAR else _solve)(space, problem, settings)
    coef = scipy.sparse.csr_array((1, space.X.shape[1])) if space.formula.kind == LINEAR else None
    return Solution(np.zeros(len(problem.rows)), 1.0 if has_first else -1.0, 0, True, coef)


def _solve(space: Space, problem: Problem, settings: Settings) -> Solution:
    return Solver(space, problem, settings).solve()


def _solve_linear(space: Space, problem: Problem, settings: Settings) -> Solution:
    """The βs add up to 0, so only the intercept depends on the origin. Each problem takes one among its own rows."""
    X = space.X[problem.rows]
    if not space.is_dense:
        used, numbers = np.unique(np.append(X.indices, 0), return_inverse=True)
        X = scipy.sparse.csr_array((X.data, numbers[:-1], X.indptr), (X.shape[0], len(used)))
    origin = Table(X, 1).rough_centre(None)
    X, rows = Table(X, 1).shifted(origin).canonical().copy(), np.arange(X.shape[0], dtype=np.int32)
    found = _solve(Space(X, space.formula), problem._replace(rows=rows), settings)
    coef = found.betas @ X
    row = coef[None] if space.is_dense else scipy.sparse.csr_array((coef, used, [0, len(used)]), (1, space.X.shape[1]))
    return found._replace(intercept=found.intercept - coef @ origin, coef=row)


def solve_all(space: Space, problems: list[Problem], settings: Settings) -> list[Solution]:
    """Give each problem a thread if that keeps all busy, and otherwise all threads to one after the other.

    Each is a step.
    """
    sizes, n_threads = np.array([len(each.rows) for each in problems], np.float64), settings.n_threads
    if n_threads == 1 or sizes.max() < _ROWS_WORTH_A_THREAD or 1.5 * n_threads * sizes.max() ** 2 > sizes @ sizes:
        own, n_threads = settings, 0
    else:
        own = settings._replace(n_threads=1, n_sharing=n_threads, cancellation=Cancellation())

    def solve(index: int, report: Report | None) -> Solution:
        return _solve_any(space, problems[index], own._replace(report=report))

    order = (-sizes).argsort()
    found = map_parts(solve, order.tolist(), (sizes[order] ** 2).tolist(), n_threads, own.cancellation, own.report)
    return [found[place] for place in order.argsort()]


def pair_problems(labels: NDArray[Any], limits: NDArray[np.float64], n_classes: int) -> list[Problem]:
    """`limits` are each row's C. Rows where it is 0 take no part."""
    members = [np.flatnonzero((labels == label) & (limits > 0)).astype(np.int32) for label in range(n_classes)]
    problems = []
    for firsts, seconds in itertools.combinations(members, 2):
        rows, is_first = np.append(firsts, seconds), np.arange(len(firsts) + len(seconds)) < len(firsts)
        ranges = np.where(is_first, 0.0, -limits[rows]), np.where(is_first, limits[rows], 0.0)
        problems.append(Problem(rows, np.where(is_first, 1.0, -1.0), *ranges))
    return problems


def fit_pairs(
    space: Space, problems: list[Problem], labels: NDArray[Any], n_classes: int, settings: Settings
) -> Machines:
    solutions = solve_all(space, problems, settings)
    is_support = np.zeros(len(labels), bool)
    for problem, solution in zip(problems, solutions, strict=True):
        is_support[problem.rows[solution.betas != 0]] = True
    support, places = np.flatnonzero(is_support), np.zeros(len(labels), np.intp)
    support = support[labels[support].argsort(kind="stable")]
    coef, places[support] = np.zeros((n_classes - 1, len(support))), np.arange(len(support))
    for (first, second), problem, (betas, *_) in zip(
        itertools.combinations(range(n_classes), 2), problems, solutions, strict=True
    ):
        coef[np.where(betas > 0, second - 1, first)[betas != 0], places[problem.rows[betas != 0]]] = betas[betas != 0]
    return Machines(
        support.astype(np.int32), np.bincount(labels[support], minlength=n_classes).astype(np.int32), coef, solutions
    )


def calibrate(
    space: Space, problems: list[Problem], weights: NDArray[np.float64], settings: Settings, random: Any
) -> NDArray[np.float64]:
    """Return each pair's A and B, from the scores that its rows get when they are held out."""
    parts, held_out = [], []
    for problem in problems:
        folds, n_rows = np.empty(len(problem.rows), np.intp), len(problem.rows)
        folds[np.lexsort((random.permutation(n_rows), problem.targets))] = np.arange(n_rows) % N_FOLDS
        for fold in range(N_FOLDS):
            parts.append(Problem(*(column[folds != fold] for column in problem[:4])))
            held_out.append(np.flatnonzero(folds == fold))
    solutions = iter(zip(parts, held_out, solve_all(space, parts, settings), strict=True))
    sigmoids = []
    for problem in problems:
        scores, is_first = np.zeros(len(problem.rows)), problem.targets > 0
        for part, places, solution in itertools.islice(solutions, N_FOLDS):
            scores[places] = _held_out_scores(space, part, solution, problem.rows[places], settings.n_threads)
        is_contest = is_first.any() and not is_first.all()
        sigmoids.append(fit_sigmoid(scores, is_first, weights[problem.rows]) if is_contest else (0.0, 0.0))
    return np.array(sigmoids).T


def _held_out_scores(
    space: Space, problem: Problem, solution: Solution, rows: NDArray[np.int32], n_threads: int
) -> Any:
    support, X = np.flatnonzero(solution.betas), space.X[rows]
    if not (len(rows) and len(support)):
        return solution.intercept
    if solution.coef is not None:
        return dense_product(X, solution.coef)[:, 0] + solution.intercept
    scorer = Scorer(space, problem.rows[support], solution.betas[None, support], np.array([len(support)]), False)
    return scorer.scores(X, n_threads)[:, 0] + solution.intercept


def dense_product(X: Any, coef: Any) -> NDArray[np.float64]:
    """Return `X @ coef.T` as an array, whichever of the two is sparse."""
    scores = X @ coef.T
    return scores if isinstance(scores, np.ndarray) else scores.toarray()
