"""Running rows through a list of trees."""

import functools
import queue
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.density import is_well_filled
from fastml._core.jit import Kernel
from fastml._core.memory import marshal
from fastml._core.slicing import converted, slices
from fastml._core.threads import count_parts, run_parallel
from fastml._engines.trees import sifting, walking
from fastml._engines.trees.problem import Matrix
from fastml._engines.trees.routing import TreeView, Walk
from fastml._engines.trees.store import Tree

_PAIRS_PER_CALL = 1 << 19  # Of rows and trees, per thread. Python then gets to see Ctrl-C.
_SIFTED_PAIRS_PER_CALL = 1 << 23
_PAIRS_WORTH_A_THREAD = 1 << 10
_ROWS_WORTH_SIFTING = 256
_ROWS_WORTH_A_SIEVE = 6000  # Building it pays once so many have come, in however many calls.
_MAX_ROWS_PER_PASS, _MAX_SORTED_ROWS_PER_PASS = 1 << 17, 1 << 14
_ROWS_WORTH_SORTING, _TREE_BYTES_WORTH_SORTING, _SORTED_CELLS = 1 << 15, 1 << 19, 1 << 23
_DEEP_BYTES, _CELLS_PER_WALK = 1 << 13, 32  # A walk down so large a tree costs what writing so many cells does.


class Predictor:
    """The address table of some trees, which must have the same features and value columns.

    `n_categories` is per feature, and -1 for numbers. Trees take turns among `n_groups` groups of sums.
    Every way of predicting adds a row's trees in order, so all agree exactly.
    """

    def __init__(self, trees: Sequence[Tree], n_categories: NDArray[np.intp], n_groups: int = 1) -> None:
        self.trees, self.width = list(trees), trees[0].values.shape[1]
        self._n_categories, self._has_categories = n_categories, n_categories.max() >= 0
        self._n_groups, self._n_sums = n_groups, n_groups * self.width
        spans = [(name, kind) for name, kind in TreeView.fields.items() if name != "first_column"]
        views = [
            (*(marshal(getattr(tree, name), kind) for name, kind in spans), index % n_groups * self.width)
            for index, tree in enumerate(trees)
        ]
        self._views = np.array(views, TreeView.dtype())
        self._bytes_per_tree = sum(tree.nodes.nbytes for tree in trees) // len(trees)
        self._n_siftable = 0
        self._row_walks: queue.SimpleQueue[Walk] = queue.SimpleQueue()

    def sum_values(
        self, X: Matrix, has_missing: bool, n_threads: int, start: Any = 0.0, in_bag: NDArray[np.bool_] | None = None
    ) -> NDArray[np.float64]:
        """Add each row's leaf values to `start`, leaving out the pairs of row and tree that `in_bag` marks."""
        if type(X) is np.ndarray and len(X) == 1 and in_bag is None:
            return self._sum_one_row(X, start)
        sums = np.full((X.shape[0], self._n_sums), start)
        if in_bag is None and self._repays_sorting(X, n_threads):
            for rows in slices(len(X), X.shape[1] + self._n_sums, _SORTED_CELLS):
                self._add_sorted(np.ascontiguousarray(X[rows]), has_missing, n_threads, sums[rows])
            return sums
        outputs = {"sums": sums} if in_bag is None else {"sums": sums, "in_bag": in_bag.view(np.uint8)}
        self._run(X, has_missing, n_threads, outputs, range(len(self.trees)))
        return sums

    def staged_sums(self, X: Matrix, has_missing: bool, n_threads: int, start: Any) -> Iterator[NDArray[np.float64]]:
        """Yield the sums after each tree of the last group."""
        sums = np.full((X.shape[0], self._n_sums), start)
        for first in range(0, len(self.trees), self._n_groups):
            self._run(X, has_missing, n_threads, {"sums": sums}, range(first, first + self._n_groups))
            yield sums.copy()

    def find_leaves(self, X: Matrix, has_missing: bool, n_threads: int) -> NDArray[np.int64]:
        """Return the number of the node that each row reaches in each tree."""
        leaves = np.empty((X.shape[0], len(self.trees)), np.int64)
        self._run(X, has_missing, n_threads, {"leaves": leaves}, range(len(self.trees)))
        return leaves

    def _repays_sorting(self, X: Matrix, n_threads: int) -> bool:
        """Sorting and copying take one thread as long as some trees do."""
        n_copied = X.shape[1] + self._n_sums  # Per row.
        return (
            isinstance(X, np.ndarray)
            and min(len(X), _SORTED_CELLS // n_copied) >= _ROWS_WORTH_SORTING
            and self._bytes_per_tree >= _TREE_BYTES_WORTH_SORTING
            and len(self.trees) >= n_threads * (8 + n_copied // 8)
        )

    def _add_sorted(self, X: NDArray[Any], has_missing: bool, n_threads: int, sums: NDArray[np.float64]) -> None:
        """Rows that are neighbours in the first tree take like paths in the others, whose nodes then stay cached."""
        leaves = Predictor(self.trees[:1], self._n_categories).find_leaves(X, has_missing, n_threads).ravel()
        order = (leaves * 2**16 // len(self.trees[0].nodes)).astype(np.uint16).argsort(kind="stable")  # By radix.
        outputs = {"sums": sums.take(order, axis=0)}
        self._run(X.take(order, axis=0), has_missing, n_threads, outputs, range(len(self.trees)), is_sorted=True)
        sums[order] = outputs["sums"]

    def _new_walk(self, n_parts: int) -> Walk:
        return Walk(trees=self._views, width=self.width, n_sums=self._n_sums, n_parts=n_parts)

    def _sum_one_row(self, X: NDArray[Any], start: Any) -> NDArray[np.float64]:
        """Setting up a walk costs more than taking it, so walks are kept. Each serves one caller at a time."""
        try:
            walk = self._row_walks.get_nowait()
        except queue.Empty:
            walk = self._new_walk(1)
            walk.sums, walk.stop_row, walk.stop_tree = np.empty((1, self._n_sums)), 1, len(self.trees)
            self._give_dense(walk, np.empty(X.shape), True)
        walk.float64s[:], walk.sums[:] = X, start
        walking.walk_float64(walk, 0)
        sums = walk.sums.copy()
        self._row_walks.put(walk)
        return sums

    @functools.cached_property
    def _sieve(self) -> sifting.Sieve | None:
        return sifting.build_sieve(self.trees, self._views, self._n_categories)

    def _run(
        self,
        X: Matrix,
        has_missing: bool,
        n_threads: int,
        per_row: dict[str, Any],
        trees: range,
        is_sorted: bool = False,
    ) -> None:
        repays_dense_rows = self._bytes_per_tree > _DEEP_BYTES and X.shape[1] <= _CELLS_PER_WALK * len(trees)
        for start, block in _readable_blocks(X, repays_dense_rows and is_well_filled(X)):
            n_rows, is_dense = block.shape[0], isinstance(block, np.ndarray)
            walk = self._new_walk(count_parts(n_threads, n_rows, n_rows * len(trees) // _PAIRS_WORTH_A_THREAD))
            walk.is_sorted = is_sorted
            for name, array in per_row.items():
                setattr(walk, name, array[start : start + n_rows])
            is_plain_sum = per_row.keys() == {"sums"} and len(trees) == len(self.trees)
            kernel = self._give_dense(walk, block, has_missing) if is_dense else _give_sparse(walk, block)
            is_siftable = is_plain_sum and n_rows >= _ROWS_WORTH_SIFTING
            self._n_siftable += n_rows * is_siftable
            if is_siftable and self._n_siftable >= _ROWS_WORTH_A_SIEVE and self._sieve:
                job = sifting.new_sifting(walk, self._sieve)
                for _ in _row_ranges(walk, n_rows, max(sifting.BLOCK, _SIFTED_PAIRS_PER_CALL // len(trees))):
                    run_parallel(sifting.sift, job, walk.n_parts)
                continue
            for size in _row_ranges(walk, n_rows, max(walk.rows_per_pass, _PAIRS_PER_CALL // len(trees), 1)):
                step = max(1, walk.n_parts * _PAIRS_PER_CALL // size)
                for tree in trees[::step]:
                    walk.first_tree, walk.stop_tree = tree, min(tree + step, trees.stop)
                    run_parallel(kernel, walk, walk.n_parts)

    def _give_dense(self, walk: Walk, X: NDArray[Any], has_missing: bool) -> Kernel:
        (n_rows, n_features), n_parts = X.shape, walk.n_parts
        walk.row_stride, walk.column_stride = (n_features, 1) if X.flags.c_contiguous else (1, n_rows)
        setattr(walk, "float32s" if X.itemsize == 4 else "float64s", X if X.flags.c_contiguous else X.T)
        if self._has_categories:
            walk.tests = walking.ANY_TESTS
        elif has_missing or not X.flags.c_contiguous or n_features > walking.PLAIN_FEATURE_MASK:
            walk.tests = walking.NUMERIC_TESTS
        # Rows and tree compete for the cache: the larger the tree, the more rows it pays to wait for.
        worthwhile = max(32 * self._bytes_per_tree, 1 << 19) // (n_features * X.itemsize)
        most = _MAX_SORTED_ROWS_PER_PASS if walk.is_sorted else _MAX_ROWS_PER_PASS
        walk.rows_per_pass = rows_per_pass = min(max(worthwhile, walking.BLOCK), most, n_rows // n_parts + 1)
        walk.lanes = np.empty(n_parts * walking.LANES_PER_PART, np.int64)
        if rows_per_pass > walking.BLOCK:
            walk.bits = np.empty(n_parts * (rows_per_pass + walking.LIST_PADDING), np.uint8)
            walk.lists = np.empty(walking.LISTS_PER_PART * len(walk.bits), np.int32)
        return walking.walk_float32 if X.itemsize == 4 else walking.walk_float64


def _row_ranges(walk: Walk, n_rows: int, rows_per_part: int) -> Iterator[int]:
    """Set the walk to each range of rows in turn, and yield its size."""
    step = walk.n_parts * rows_per_part
    for row in range(0, n_rows, step):
        walk.first_row, walk.stop_row = row, min(row + step, n_rows)
        yield min(step, n_rows - row)


def _give_sparse(walk: Walk, X: Matrix) -> Kernel:
    walk.row_starts = np.ascontiguousarray(X.indptr, np.int64)
    walk.stored_features = np.ascontiguousarray(X.indices, np.int32)
    walk.stored_values = np.ascontiguousarray(X.data, np.float64)
    walk.row_stride, walk.dense_rows = X.shape[1], np.zeros((walk.n_parts, X.shape[1]))
    return walking.walk_sparse


def _readable_blocks(X: Matrix, densifies: bool) -> Iterable[tuple[int, Matrix]]:
    """Return first rows, and from there on contiguous floats or a CSR array."""
    is_dense = isinstance(X, np.ndarray)
    is_readable = not is_dense or (X.flags.forc and X.flags.aligned and X.dtype in (np.float32, np.float64))
    if is_readable and not densifies:
        return [(0, X)]
    dtype = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
    return converted(X, lambda rows: rows.astype(dtype) if is_dense else rows.astype(dtype, copy=False).toarray())
