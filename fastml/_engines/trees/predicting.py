"""Running rows through a list of trees."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import Kernel
from fastml._core.memory import marshal
from fastml._core.threads import run_parallel
from fastml._engines.trees import walking
from fastml._engines.trees.problem import Matrix
from fastml._engines.trees.routing import TreeView, Walk
from fastml._engines.trees.store import Tree

_PAIRS_PER_CALL = 1 << 19  # Of rows and trees, per thread. Python then gets to see Ctrl-C.
_PAIRS_WORTH_A_THREAD = 1 << 10
_CONVERTED_CELLS = 1 << 22  # Input that the kernels can't read is converted this much at a time.
_MAX_ROWS_PER_PASS = 1 << 17


class Predictor:
    """The address table of some trees, which must have the same features and value columns."""

    def __init__(self, trees: Sequence[Tree], has_categories: bool) -> None:
        self.trees = list(trees)
        self.width = trees[0].values.shape[1]
        fields = TreeView.fields.items()
        views = [tuple(marshal(getattr(tree, name), kind) for name, kind in fields) for tree in trees]
        self._views = np.array(views, TreeView.dtype())
        self._has_categories = has_categories
        self._bytes_per_tree = sum(tree.nodes.nbytes for tree in trees) // len(trees)

    def sum_values(
        self, X: Matrix, has_missing: bool, n_threads: int, in_bag: NDArray[np.bool_] | None = None
    ) -> NDArray[np.float64]:
        """Add up each row's leaf values in tree order, leaving out the pairs that `in_bag` marks."""
        sums = np.zeros((X.shape[0], self.width))
        outputs = {"sums": sums} if in_bag is None else {"sums": sums, "in_bag": in_bag.view(np.uint8)}
        self._run(X, has_missing, n_threads, outputs)
        return sums

    def find_leaves(self, X: Matrix, has_missing: bool, n_threads: int) -> NDArray[np.int64]:
        """Return the number of the node that each row reaches in each tree."""
        leaves = np.empty((X.shape[0], len(self.trees)), np.int64)
        self._run(X, has_missing, n_threads, {"leaves": leaves})
        return leaves

    def _run(self, X: Matrix, has_missing: bool, n_threads: int, per_row: dict[str, NDArray[Any]]) -> None:
        n_trees = len(self.trees)
        for start, block in _readable_blocks(X):
            n_rows = block.shape[0]
            n_parts = max(1, min(n_threads, n_rows, n_rows * n_trees // _PAIRS_WORTH_A_THREAD))
            walk = Walk(trees=self._views, width=self.width, n_parts=n_parts)
            for name, array in per_row.items():
                setattr(walk, name, array[start : start + n_rows])
            is_dense = isinstance(block, np.ndarray)
            kernel = self._give_dense(walk, block, has_missing) if is_dense else _give_sparse(walk, block)
            rows_per_call = n_parts * max(walk.rows_per_pass, _PAIRS_PER_CALL // n_trees, 1)
            trees_per_call = max(1, n_parts * _PAIRS_PER_CALL // min(rows_per_call, n_rows))
            for row in range(0, n_rows, rows_per_call):
                walk.first_row, walk.stop_row = row, min(row + rows_per_call, n_rows)
                for tree in range(0, n_trees, trees_per_call):
                    walk.first_tree, walk.stop_tree = tree, min(tree + trees_per_call, n_trees)
                    run_parallel(kernel, walk, n_parts)

    def _give_dense(self, walk: Walk, X: NDArray[Any], has_missing: bool) -> Kernel:
        (n_rows, n_features), n_parts, is_by_row = X.shape, walk.n_parts, X.flags.c_contiguous
        walk.row_stride, walk.column_stride = (n_features, 1) if is_by_row else (1, n_rows)
        if self._has_categories:
            walk.tests = walking.ANY_TESTS
        elif has_missing or not is_by_row or n_features > walking.PLAIN_FEATURE_MASK:
            walk.tests = walking.NUMERIC_TESTS
        # Rows and tree compete for the cache: the larger the tree, the more rows it pays to wait for.
        worthwhile = max(32 * self._bytes_per_tree, 1 << 19) // (n_features * X.itemsize)
        walk.rows_per_pass = rows_per_pass = min(
            max(worthwhile, walking.BLOCK), _MAX_ROWS_PER_PASS, n_rows // n_parts + 1
        )
        walk.lanes = np.empty(n_parts * walking.LANES_PER_PART, np.int64)
        if rows_per_pass > walking.BLOCK:
            walk.bits = np.empty(n_parts * (rows_per_pass + walking.LIST_PADDING), np.uint8)
            walk.lists = np.empty(walking.LISTS_PER_PART * len(walk.bits), np.int32)
        if X.itemsize == 4:
            walk.float32s = X if is_by_row else X.T
            return walking.walk_float32
        walk.float64s = X if is_by_row else X.T
        return walking.walk_float64


def _give_sparse(walk: Walk, X: Matrix) -> Kernel:
    walk.row_starts = np.ascontiguousarray(X.indptr, np.int64)
    walk.stored_features = np.ascontiguousarray(X.indices, np.int32)
    walk.stored_values = np.ascontiguousarray(X.data, np.float64)
    walk.row_stride, walk.dense_rows = X.shape[1], np.zeros((walk.n_parts, X.shape[1]))
    return walking.walk_sparse


def _readable_blocks(X: Matrix) -> Iterator[tuple[int, Matrix]]:
    """Yield first rows, and from there on contiguous floats or a CSR array."""
    if not isinstance(X, np.ndarray) or (X.flags.forc and X.flags.aligned and X.dtype in (np.float32, np.float64)):
        yield 0, X
        return
    step, dtype = max(1, _CONVERTED_CELLS // X.shape[1]), np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
    for start in range(0, len(X), step):
        yield start, X[start : start + step].astype(dtype)
