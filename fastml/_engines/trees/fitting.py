"""Growing many trees, one per thread, or one tree on all threads."""

import contextlib
import functools
import math
import queue
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.reports import Report, collect, collect_batches
from fastml._core.threads import Cancellation, map_tasks
from fastml._engines.trees.encoding import add_row_copy, encode_dense, encode_sparse
from fastml._engines.trees.finishing import finish_trees
from fastml._engines.trees.growing import grow_best_first, grow_depth_first
from fastml._engines.trees.problem import Problem
from fastml._engines.trees.pruning import prune
from fastml._engines.trees.sampling import Bootstrap, Source, balancing_weights, plant_trees
from fastml._engines.trees.state import Branch, Grower, Rules, Table
from fastml._engines.trees.store import Tree
from fastml._engines.trees.workspace import new_grower, new_sample

_BATCH_ROWS = 1 << 17  # Small trees grow in batches of about this size, to spread Python's cost.
CELLS_WORTH_A_THREAD = 1 << 13
_CELLS_WORTH_A_WAIT = 1 << 17  # A thread for one small tree serves only to let Ctrl-C through.
_MOST_UNSHARED_ROWS = 1024
MAX_SHARED_LEVELS = 24  # A node that is still large by then heads a chain, which threads cannot share.
_NO_LIMIT = -1


def fit_trees(
    problem: Problem,
    rules: Rules,
    seeds: Sequence[int],
    *,
    n_threads: int,
    bootstrap: Bootstrap | None = None,
    ccp_alpha: float = 0.0,
    report: Report | None = None,
) -> list[Tree]:
    """Grow a tree per seed. Each is a step, and a stop leaves out the later ones."""
    table, cancellation = encode_table(problem, rules, n_threads), Cancellation()
    is_small_tree = len(seeds) == 1 and problem.n_rows <= _MOST_UNSHARED_ROWS
    n_cells = len(seeds) * problem.n_rows * rules.max_features
    if n_cells < (_CELLS_WORTH_A_WAIT if is_small_tree else CELLS_WORTH_A_THREAD):
        n_threads = 0
    rows_per_tree = min(problem.n_rows, bootstrap.n_draws) if bootstrap else problem.n_rows
    batch_size = max(1, min(_BATCH_ROWS // problem.n_rows, math.ceil(len(seeds) / (3 * n_threads or 1))))
    if bootstrap and bootstrap.balances_classes:  # Each tree then has weights of its own.
        batch_size = 1
    batches = [seeds[start : start + batch_size] for start in range(0, len(seeds), batch_size)]
    shares_one_tree = len(seeds) == 1 and n_threads > 1 and not (rules.max_splits or is_small_tree)

    growers = queue.LifoQueue[Grower]()
    for index in range(n_threads if shares_one_tree else min(n_threads or 1, len(batches))):
        if index == 0 or not shares_one_tree:
            sample, splits = new_sample(problem, batch_size * rows_per_tree)
        growers.put(new_grower(problem, table, rules, sample, splits, cancellation))

    def finish(grower: Grower, roots: NDArray[Any]) -> list[Tree]:
        return [prune(tree, ccp_alpha) if ccp_alpha else tree for tree in finish_trees(grower, problem, roots)]

    def grow_batch(batch: Sequence[int]) -> list[Tree]:
        with borrowed(growers) as grower:
            roots = _plant(grower, problem, batch, bootstrap)
            grow_branches(grower, roots)
            return [] if cancellation.requested else finish(grower, roots)

    if not shares_one_tree:
        return map_tasks(
            grow_batch, batches, n_threads, cancellation, functools.partial(collect_batches, report=report)
        )
    with borrowed(growers) as grower:
        roots = _plant(grower, problem, seeds, bootstrap)
    _grow_together(growers, roots, n_threads, cancellation)
    return collect(finish(grower, roots), report)


def encode_table(problem: Problem, rules: Rules, n_threads: int) -> Table:
    if problem.is_sparse:
        table = encode_sparse(problem.X, problem.X_by_row, rules.is_random)
    else:
        table = encode_dense(problem.X, problem.is_categorical, rules.is_random, n_threads)
        # A large table's second copy is worth its memory only if the trees will have small nodes.
        most_leaves = min(rules.max_splits or math.inf, 2 ** min(rules.max_depth, 31))
        if len(table.by_column) < 1 << 24 or problem.n_rows / most_leaves < 256:
            add_row_copy(table, problem.n_rows, n_threads)
    table.columns["direction"] = problem.directions
    return table


@contextlib.contextmanager
def borrowed[Worker](growers: queue.LifoQueue[Worker]) -> Iterator[Worker]:
    """Lend the one that was used last, whose pages are in memory already."""
    grower = growers.get()
    try:
        yield grower
    finally:
        growers.put(grower)


def _plant(grower: Grower, problem: Problem, seeds: Sequence[int], bootstrap: Bootstrap | None) -> NDArray[Any]:
    """Fill the grower's sample with each tree's rows; return the root branches."""
    source = Source(n_rows=problem.n_rows, targets=problem.targets)
    if bootstrap is None:
        source.weights = problem.weights
    else:
        source.n_draws, source.cumulative, source.guide = bootstrap.n_draws, bootstrap.cumulative, bootstrap.guide
        if bootstrap.balances_classes:
            source.weights = balancing_weights(problem.targets.T.astype(np.intp), bootstrap.counts(seeds[0]))
    return plant_from(grower, source, seeds)


def plant_from(grower: Grower, source: Source, seeds: Sequence[int]) -> NDArray[Any]:
    roots = np.zeros(len(seeds), Branch.dtype())
    roots["seed"] = seeds
    plant_trees(grower, source, roots, np.empty(source.n_rows if source.n_draws else 0, np.int32))
    return roots


def grow_branches(grower: Grower, branches: NDArray[Any]) -> None:
    if grower.rules.max_splits:
        grow_best_first(grower, branches, len(branches))
    else:
        grower.branches[: len(branches)] = branches
        grow_depth_first(grower, len(branches), _NO_LIMIT)


def _grow_together(
    growers: queue.LifoQueue[Grower], roots: NDArray[Any], n_threads: int, cancellation: Cancellation
) -> None:
    """Split large nodes level by level, then hand out whole subtrees, largest first."""

    def split_once(branch: NDArray[Any]) -> NDArray[Any]:
        with borrowed(growers) as grower:
            grower.branches[:1] = branch
            return grower.branches[: grow_depth_first(grower, 1, 1)].copy()

    def grow_subtree(branch: NDArray[Any]) -> None:
        with borrowed(growers) as grower:
            grow_branches(grower, branch.reshape(1))

    largest = max(roots["stop"][0] // (2 * n_threads), _MOST_UNSHARED_ROWS)
    branches = roots
    for _ in range(MAX_SHARED_LEVELS):
        is_large = branches["stop"] - branches["start"] > largest
        if not is_large.any():
            break
        children = map_tasks(split_once, list(branches[is_large]), n_threads, cancellation)
        branches = np.concatenate([branches[~is_large], *children])
    map_tasks(grow_subtree, list(branches[np.argsort(branches["start"] - branches["stop"])]), n_threads, cancellation)
