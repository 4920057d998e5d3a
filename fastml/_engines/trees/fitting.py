"""Growing many trees, one per thread, or one tree on all threads."""

import contextlib
import math
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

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
_CELLS_WORTH_A_THREAD = 1 << 13
_MAX_SHARED_LEVELS = 24  # A node that is still large by then heads a chain, which threads cannot share.
_STUMP_PARTS, _CELLS_WORTH_PARTS = 4, 1 << 18
_NO_LIMIT = -1
Task = TypeVar("Task")


def fit_trees(
    problem: Problem,
    rules: Rules,
    seeds: Sequence[int],
    *,
    n_threads: int,
    bootstrap: Bootstrap | None = None,
    balances_samples: bool = False,
    ccp_alpha: float = 0.0,
    report: Callable[[int], None] | None = None,
) -> list[Tree]:
    """Grow a tree per seed. `report` hears how many more are done, from any thread.

    With a bootstrap, `balances_samples` gives all classes the same weight within each tree's draw.
    """
    table, cancellation = _encode(problem, rules, n_threads), Cancellation()
    if len(seeds) * problem.n_rows * rules.max_features < _CELLS_WORTH_A_THREAD:
        n_threads = 0
    rows_per_tree = min(problem.n_rows, bootstrap.n_draws) if bootstrap else problem.n_rows
    batch_size = max(1, min(_BATCH_ROWS // problem.n_rows, math.ceil(len(seeds) / (3 * n_threads or 1))))
    if balances_samples:  # Each tree then has weights of its own.
        batch_size = 1
    batches = [seeds[start : start + batch_size] for start in range(0, len(seeds), batch_size)]
    shares_one_tree = len(seeds) == 1 and n_threads > 1 and not rules.max_splits

    growers: queue.SimpleQueue[Grower] = queue.SimpleQueue()
    for index in range(n_threads if shares_one_tree else min(n_threads or 1, len(batches))):
        if index == 0 or not shares_one_tree:
            sample, splits = new_sample(problem, batch_size * rows_per_tree)
        growers.put(new_grower(problem, table, rules, sample, splits, cancellation))

    def finish(grower: Grower, roots: NDArray[Any]) -> list[Tree]:
        trees = [prune(tree, ccp_alpha) if ccp_alpha else tree for tree in finish_trees(grower, problem, roots)]
        if report:
            report(len(trees))
        return trees

    def grow_batch(batch: Sequence[int]) -> list[Tree]:
        with _borrowed(growers) as grower:
            roots = _plant(grower, problem, batch, bootstrap, balances_samples)
            _grow(grower, roots)
            return [] if cancellation.requested else finish(grower, roots)

    if not shares_one_tree:
        return [tree for trees in map_tasks(grow_batch, batches, n_threads, cancellation) for tree in trees]
    with _borrowed(growers) as grower:
        roots = _plant(grower, problem, seeds, bootstrap, balances_samples)
    _grow_together(growers, roots, n_threads, cancellation)
    return finish(grower, roots)


class Nursery:
    """One encoding of a problem, on which trees grow with weights and features of their own."""

    def __init__(self, problem: Problem, rules: Rules, n_threads: int, ccp_alpha: float) -> None:
        self._problem, self._rules, self._ccp_alpha, self._cancellation = problem, rules, ccp_alpha, Cancellation()
        self._n_threads = n_threads if problem.n_rows * rules.max_features >= _CELLS_WORTH_A_THREAD else 0
        table, self._growers = _encode(problem, rules, n_threads), queue.SimpleQueue[Grower]()
        for _ in range(self._n_threads or 1):
            self._growers.put(
                new_grower(problem, table, rules, *new_sample(problem, problem.n_rows), self._cancellation)
            )

    def map(self, work: Callable[[Task], Any], tasks: Sequence[Task]) -> list[Any]:
        """Do tasks that call `grow` on all threads."""
        return map_tasks(work, tasks, self._n_threads, self._cancellation)

    def grow(self, seed: int, weights: NDArray[Any], features: NDArray[Any] | None) -> Tree | None:
        """`weights` multiply the problem's, and some must be positive. Return None once cancelled."""
        problem, rules, n_features = self._problem, self._rules, self._problem.X.shape[1]
        is_long_search = problem.n_rows * n_features >= _CELLS_WORTH_PARTS and n_features >= _STUMP_PARTS
        if (
            features is None
            and rules.max_depth == 1
            and rules.is_exact
            and rules.max_features == n_features
            and is_long_search
        ):
            # The best stump is the best of those on parts of the features. The parts fix how ties fall.
            parts = [np.arange(first, n_features, _STUMP_PARTS) for first in range(_STUMP_PARTS)]
            stumps = self.map(lambda part: self.grow(seed, weights, part), parts)
            # The leaves, two or one, are last whether or not a tree describes its root.
            return min(stumps, key=lambda stump: stump.impurities[-2:] @ stump.weights[-2:])
        factors = weights * problem.weights if len(problem.weights) else np.ascontiguousarray(weights, np.float64)
        with _borrowed(self._growers) as grower:
            drawn = np.arange(n_features) if features is None else features
            grower.features, grower.feature_order = drawn.astype(np.int32), drawn.astype(np.int32)
            roots = _plant_from(grower, Source(n_rows=problem.n_rows, targets=problem.targets, weights=factors), [seed])
            _grow(grower, roots)
            if self._cancellation.requested:
                return None
            (tree,) = finish_trees(grower, problem, roots)
        return prune(tree, self._ccp_alpha) if self._ccp_alpha else tree


def _encode(problem: Problem, rules: Rules, n_threads: int) -> Table:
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
def _borrowed(growers: queue.SimpleQueue[Grower]) -> Iterator[Grower]:
    grower = growers.get()
    try:
        yield grower
    finally:
        growers.put(grower)


def _plant(
    grower: Grower, problem: Problem, seeds: Sequence[int], bootstrap: Bootstrap | None, balances_samples: bool
) -> NDArray[Any]:
    """Fill the grower's sample with each tree's rows; return the root branches."""
    source = Source(n_rows=problem.n_rows, targets=problem.targets)
    if bootstrap is None:
        source.weights = problem.weights
    else:
        source.n_draws, source.cumulative, source.guide = bootstrap.n_draws, bootstrap.cumulative, bootstrap.guide
        if balances_samples:
            source.weights = balancing_weights(problem.targets.T.astype(np.intp), bootstrap.counts(seeds[0]))
    return _plant_from(grower, source, seeds)


def _plant_from(grower: Grower, source: Source, seeds: Sequence[int]) -> NDArray[Any]:
    roots = np.zeros(len(seeds), Branch.dtype())
    roots["seed"] = seeds
    plant_trees(grower, source, roots, np.empty(source.n_rows if source.n_draws else 0, np.int32))
    return roots


def _grow(grower: Grower, branches: NDArray[Any]) -> None:
    if grower.rules.max_splits:
        grow_best_first(grower, branches, len(branches))
    else:
        grower.branches[: len(branches)] = branches
        grow_depth_first(grower, len(branches), _NO_LIMIT)


def _grow_together(
    growers: queue.SimpleQueue[Grower], roots: NDArray[Any], n_threads: int, cancellation: Cancellation
) -> None:
    """Split large nodes level by level, then hand out whole subtrees, largest first."""

    def split_once(branch: NDArray[Any]) -> NDArray[Any]:
        with _borrowed(growers) as grower:
            grower.branches[:1] = branch
            return grower.branches[: grow_depth_first(grower, 1, 1)].copy()

    def grow_subtree(branch: NDArray[Any]) -> None:
        with _borrowed(growers) as grower:
            _grow(grower, branch.reshape(1))

    largest = max(roots["stop"][0] // (2 * n_threads), 1024)
    branches = roots
    for _ in range(_MAX_SHARED_LEVELS):
        is_large = branches["stop"] - branches["start"] > largest
        if not is_large.any():
            break
        children = map_tasks(split_once, list(branches[is_large]), n_threads, cancellation)
        branches = np.concatenate([branches[~is_large], *children])
    map_tasks(grow_subtree, list(branches[np.argsort(branches["start"] - branches["stop"])]), n_threads, cancellation)
