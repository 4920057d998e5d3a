"""Growing one multiway tree on all threads, and scoring the splits of a whole table."""

import math
import queue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.rows import round_up
from fastml._core.simd import LANES, padded
from fastml._core.spans import copy
from fastml._core.threads import Cancellation, map_tasks
from fastml._engines.multiway.dividing import divide
from fastml._engines.multiway.layout import lay_out
from fastml._engines.multiway.search import choose_feature, score_features
from fastml._engines.multiway.state import NO_FEATURE, Fork, Job, Policy, Score, Shoot
from fastml._engines.trees.criteria import CRITERIA
from fastml._engines.trees.encoding import encode_dense
from fastml._engines.trees.fitting import CELLS_WORTH_A_THREAD, MAX_SHARED_LEVELS, borrowed
from fastml._engines.trees.problem import Problem
from fastml._engines.trees.splitting import summarize
from fastml._engines.trees.state import MAX_BINS, Rules
from fastml._engines.trees.store import Tree
from fastml._engines.trees.workspace import new_grower, new_sample

_PILE = ("rows", "labels", "weights")


class _Bunch(NamedTuple):
    """Some shoots, with their pile."""

    shoots: NDArray[Any]
    rows: NDArray[np.int32]
    labels: NDArray[np.int32]
    weights: NDArray[np.float64]


def grow_tree(problem: Problem, policy: Policy, n_threads: int) -> Tree:
    """X must be dense."""
    # Each step's workspace is freed before the next, which keeps the peak of memory down.
    forks, values = map(np.concatenate, _grow_forks(problem, policy, n_threads))
    return lay_out(problem, forks.view(Fork.dtype()), values)


def _grow_forks(problem: Problem, policy: Policy, n_threads: int) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """Split large nodes level by level, and hand out the others in bunches. Return each task's forks and values."""
    n_threads = n_threads if problem.X.size >= 8 * CELLS_WORTH_A_THREAD else 0
    jobs, cancellation = queue.LifoQueue[Job](), Cancellation()
    for job in _new_jobs(problem, policy, n_threads, max(n_threads, 1), cancellation):
        jobs.put(job)
    largest = max(problem.n_rows // (4 * n_threads), 1024) if n_threads > 1 else problem.n_rows
    bunches, forks, values, n_forks = [_root(problem)], [], [], 0

    def is_large(bunch: _Bunch) -> bool:
        return len(bunch.rows) > largest and len(bunch.shoots) == 1 and bunch.shoots["depth"][0] < MAX_SHARED_LEVELS

    def work(bunch: _Bunch) -> tuple[NDArray[Any], NDArray[Any], list[_Bunch]]:
        with borrowed(jobs) as job:
            return *_visit_all(job, bunch, 1 if is_large(bunch) else -1), _bunches_left(job, largest)

    while bunches:
        bunches.sort(key=lambda bunch: len(bunch.rows), reverse=True)
        large = list(filter(is_large, bunches))
        tasks, bunches = large or bunches, [bunch for bunch in bunches if large and not is_large(bunch)]
        for own_forks, own_values, remaining in map_tasks(work, tasks, n_threads, cancellation):
            parents = own_forks["parent"]
            parents[:] = np.where(parents < 0, -1 - parents, parents + n_forks)
            for bunch in remaining:
                bunch.shoots["parent"] = -1 - n_forks
            forks.append(own_forks.view(np.uint8))  # Records concatenate slowly.
            values.append(own_values)
            bunches, n_forks = bunches + remaining, n_forks + len(own_forks)
    return forks, values


def score_table(problem: Problem, n_threads: int) -> list[tuple[NDArray[Any], NDArray[Any], float]]:
    """For entropy and for Gini impurity, return each feature's gain and split information, and the whole's impurity."""
    (job,) = _new_jobs(problem, Policy(uses_ratio=True, shares_missing=True), n_threads, 1, Cancellation())
    _take(job, _root(problem))
    found, node = [], job.grower.node
    for criterion in (CRITERIA["entropy"], CRITERIA["gini"]):
        job.grower.summarize, job.grower.find_cut = criterion.summarize, criterion.find_cut
        job.uses_log = criterion.name == "entropy"
        _score_root(job)
        gains, sizes = (
            np.where(job.scores["gain"] > -math.inf, job.scores[name], 0) for name in ("gain", "information")
        )
        found.append((gains / node.weight, sizes / node.weight, node.impurity / node.weight))
    return found


def _root(problem: Problem) -> _Bunch:
    shoots, n_rows = np.zeros(1, Shoot.dtype()), problem.n_rows
    shoots["stop"], shoots["parent"] = n_rows, -1
    weights = problem.weights.copy() if len(problem.weights) else np.ones(n_rows)
    return _Bunch(shoots, np.arange(n_rows, dtype=np.int32), problem.targets[0].astype(np.int32), weights)


def _new_jobs(problem: Problem, policy: Policy, n_threads: int, count: int, cancellation: Cancellation) -> list[Job]:
    rules = Rules(max_depth=policy.max_depth, min_samples_leaf=1, is_exact=True)
    # A second copy of the keys, by row, would take a quarter of the memory, and saves these trees no time.
    table = encode_dense(problem.X, problem.is_categorical, False, max(n_threads, 1))
    n_slots = round_up(max(problem.n_categories, MAX_BINS))
    return [
        Job(
            grower=new_grower(problem, table, rules, *new_sample(problem, problem.n_rows), cancellation),
            policy=policy,
            uses_log=True,
            scores=np.full(problem.X.shape[1], np.array((-math.inf, 0, 0), Score.dtype())),
            table=padded(round_up(problem.n_categories) * problem.width, np.float64),
            slots=padded(n_slots, np.int32),
            missing=np.empty(problem.width + LANES),
            totals=np.empty(problem.width + LANES),
        )
        for _ in range(count)
    ]


def _take(job: Job, bunch: _Bunch) -> None:
    job.shoots, job.n_shoots, job.n_forks = _enlarged(bunch.shoots, len(bunch.shoots) + 256), len(bunch.shoots), 0
    for name in _PILE:  # No two bunches overlap, so each is reordered where it lies.
        setattr(job, name, getattr(bunch, name))


def _visit_all(job: Job, bunch: _Bunch, most: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the forks and their values. `most` is 1, or -1 to visit all."""
    _take(job, bunch)
    job.forks = np.empty(1 if most == 1 else len(bunch.shoots) + len(bunch.rows) // 8 + 64, Fork.dtype())
    job.values = np.empty((len(job.forks), len(job.grower.node.values)))
    while True:
        job.needed_rows = job.needed_shoots = 0
        _visit(job)
        if not job.n_shoots or job.n_forks == most or job.grower.cancellation.requested:
            return job.forks[: job.n_forks], job.values[: job.n_forks]
        needs = dict.fromkeys(_PILE, job.needed_rows) | dict.fromkeys(("forks", "values"), job.n_forks + 1)
        for name, needed in (needs | {"shoots": job.needed_shoots}).items():
            if needed > len(getattr(job, name)):
                setattr(job, name, _enlarged(getattr(job, name), 2 * needed))


def _enlarged(array: NDArray[Any], length: int) -> NDArray[Any]:
    larger = np.empty((length, *array.shape[1:]), array.dtype)
    larger[: len(array)].view(np.uint8)[:] = array.view(np.uint8)
    return larger


def _bunches_left(job: Job, largest: int) -> list[_Bunch]:
    """Group the shoots that are still waiting: the large ones each alone."""
    if not job.n_shoots:
        return []
    shoots, bunches = job.shoots[: job.n_shoots], []
    is_large = shoots["stop"] - shoots["start"] > largest // 2
    is_first = (np.diff(shoots["start"] // (largest // 2)) > 0) | is_large[1:] | is_large[:-1]
    for some in np.split(shoots, np.flatnonzero(is_first) + 1):
        start, stop = some["start"][0], some["stop"][-1]
        some["start"] -= start
        some["stop"] -= start
        bunches.append(_Bunch(some, *(getattr(job, name)[start:stop] for name in _PILE)))
    return bunches


@kernel
def _visit(job: Job) -> None:
    """Work through the shoots, for as long as there is room."""
    node, policy = job.grower.node, job.policy
    while job.n_shoots and job.n_forks < len(job.forks) and not job.grower.cancellation.requested:
        shoot, fork = job.shoots[job.n_shoots - 1], job.forks[job.n_forks]
        _load(job, shoot)
        copy(node.values, job.values[job.n_forks * len(node.values) :], len(node.values))
        fork.parent, fork.place, fork.category = shoot.parent, shoot.place, shoot.category
        fork.count, fork.weight, fork.impurity = node.size, node.weight, node.impurity
        fork.feature, fork.n_branches, fork.has_missing_branch, spent = NO_FEATURE, 0, False, 0
        is_small = node.size < policy.min_samples_split or node.weight < 1.999 * policy.min_weight
        if node.n_planes > 1 and shoot.depth < policy.max_depth and not is_small:
            spent = score_features(job, shoot.spent)
            fork.feature = choose_feature(job)
        if fork.feature == NO_FEATURE:
            job.n_shoots -= 1
        elif not divide(job, shoot, fork, spent):
            return
        job.n_forks += 1


@kernel
def _score_root(job: Job) -> None:
    _load(job, job.shoots[0])
    if job.grower.node.n_planes > 1:
        score_features(job, 0)


@helper
def _load(job: Job, shoot: Shoot) -> None:
    sample, size = job.grower.sample, shoot.stop - shoot.start
    copy(job.rows[shoot.start :], sample.rows, size)
    copy(job.weights[shoot.start :], sample.weights, size)
    for i in range(size):
        sample.targets[i] = job.labels[shoot.start + i]
    summarize(job.grower, 0, size)
