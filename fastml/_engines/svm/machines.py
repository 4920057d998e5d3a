"""A machine for each pair of classes, and the folds that calibrate their probabilities."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.threads import Cancellation, map_tasks
from fastml._engines.svm.functions import Space
from fastml._engines.svm.probabilities import fit_sigmoid
from fastml._engines.svm.scoring import Scorer
from fastml._engines.svm.solving import Problem, Settings, Solution, Solver

_N_FOLDS = 5
_ROWS_WORTH_A_THREAD = 400  # In a problem. Smaller ones are mostly Python.


class Machines(NamedTuple):
    """As libsvm lays them out. A support vector has a coefficient against each other class, in turn."""

    support: NDArray[np.int32]
    counts: NDArray[np.int32]
    coef: NDArray[np.float64]
    solutions: list[Solution]


def solve(space: Space, problem: Problem, settings: Settings) -> Solution:
    """A side without rows loses everywhere."""
    has_first, has_second = bool(problem.highs.any()), bool(problem.lows.any())
    if has_first and has_second:
        return Solver(space, problem, settings).solve()
    return Solution(np.zeros(len(problem.rows)), 1.0 if has_first else -1.0, 0, True)


def _for_each(work: Callable[[Problem, Settings], Any], problems: list[Problem], settings: Settings) -> list[Any]:
    """Give each problem a thread if that keeps all busy, and otherwise all threads to one after the other."""
    sizes, n_threads = np.array([len(each.rows) for each in problems], np.float64), settings.n_threads
    if n_threads == 1 or sizes.max() < _ROWS_WORTH_A_THREAD or 1.5 * n_threads * sizes.max() ** 2 > sizes @ sizes:
        return [work(problem, settings) for problem in problems]
    own, order = settings._replace(n_threads=1, n_sharing=n_threads, cancellation=Cancellation()), (-sizes).argsort()
    found = map_tasks(lambda index: work(problems[index], own), order.tolist(), n_threads, own.cancellation)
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
    solutions = _for_each(lambda *task: solve(space, *task), problems, settings)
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
        folds[np.lexsort((random.permutation(n_rows), problem.targets))] = np.arange(n_rows) % _N_FOLDS
        for fold in range(_N_FOLDS):
            parts.append(Problem(*(column[folds != fold] for column in problem[:4])))
            held_out.append(np.flatnonzero(folds == fold))
    solutions = iter(zip(parts, held_out, _for_each(lambda *task: solve(space, *task), parts, settings), strict=True))
    sigmoids = []
    for problem in problems:
        scores, is_first = np.zeros(len(problem.rows)), problem.targets > 0
        for part, places, (betas, intercept, *_) in itertools.islice(solutions, _N_FOLDS):
            scores[places], support = intercept, np.flatnonzero(betas)
            if len(places) and len(support):
                scorer = Scorer(space, part.rows[support], betas[None, support], np.array([len(support)]), False)
                scores[places] += scorer.scores(space.X[problem.rows[places]], settings.n_threads)[:, 0]
        is_contest = is_first.any() and not is_first.all()
        sigmoids.append(fit_sigmoid(scores, is_first, weights[problem.rows]) if is_contest else (0.0, 0.0))
    return np.array(sigmoids).T
