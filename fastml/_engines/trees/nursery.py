"""Growing the members of AdaBoost and bagging, which decide each tree's weights themselves."""

import queue
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.reports import Report, collect
from fastml._core.threads import Cancellation, map_tasks
from fastml._engines.trees.finishing import finish_trees
from fastml._engines.trees.fitting import CELLS_WORTH_A_THREAD, borrowed, encode_table, grow_branches, plant_from
from fastml._engines.trees.problem import Problem
from fastml._engines.trees.pruning import prune
from fastml._engines.trees.sampling import Source
from fastml._engines.trees.state import Grower, Rules
from fastml._engines.trees.store import Tree
from fastml._engines.trees.workspace import new_grower, new_sample

_STUMP_PARTS, _CELLS_WORTH_PARTS = 4, 1 << 18


class Nursery:
    """One encoding of a problem, on which trees grow with weights and features of their own."""

    def __init__(self, problem: Problem, rules: Rules, n_threads: int, ccp_alpha: float) -> None:
        self._problem, self._rules, self._ccp_alpha, self._cancellation = problem, rules, ccp_alpha, Cancellation()
        self._n_threads = n_threads if problem.n_rows * rules.max_features >= CELLS_WORTH_A_THREAD else 0
        table, self._growers = encode_table(problem, rules, n_threads), queue.LifoQueue[Grower]()
        for _ in range(self._n_threads or 1):
            self._growers.put(
                new_grower(problem, table, rules, *new_sample(problem, problem.n_rows), self._cancellation)
            )

    def map[Task](self, work: Callable[[Task], Any], tasks: Sequence[Task], report: Report | None = None) -> list[Any]:
        """Do tasks that call `grow` on all threads. Each is a step, and after a stop no more trees can grow."""
        return map_tasks(work, tasks, self._n_threads, self._cancellation, lambda found: collect(found, report))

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
        with borrowed(self._growers) as grower:
            drawn = np.arange(n_features) if features is None else features
            grower.features, grower.feature_order = drawn.astype(np.int32), drawn.astype(np.int32)
            roots = plant_from(grower, Source(n_rows=problem.n_rows, targets=problem.targets, weights=factors), [seed])
            grow_branches(grower, roots)
            if self._cancellation.requested:
                return None
            (tree,) = finish_trees(grower, problem, roots)
        return prune(tree, self._ccp_alpha) if self._ccp_alpha else tree
