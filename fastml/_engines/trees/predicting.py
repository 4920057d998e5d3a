"""Running rows through a list of trees."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.memory import marshal
from fastml._core.threads import run_parallel
from fastml._engines.trees.problem import Matrix
from fastml._engines.trees.store import Tree
from fastml._engines.trees.walking import ANY_TESTS, NUMERIC_TESTS, PLAIN_FEATURE_MASK, PLAIN_TESTS, BLOCK, SCRATCH_PER_PART, TreeView, Walk, walk_float32, walk_float64

_PAIRS_PER_CALL = 1 << 20  # Of rows and trees, per thread. Python then gets to see Ctrl-C.
_PAIRS_WORTH_A_THREAD = 1 << 10
_CONVERTED_CELLS = 1 << 22  # Input that the kernels can't read is converted this much at a time.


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
        for rows, walk in self._walks(X, has_missing, n_threads):
            walk.sums = sums[rows]
            self._run(walk, None if in_bag is None else in_bag[rows])
        return sums

    def find_leaves(self, X: Matrix, has_missing: bool, n_threads: int) -> NDArray[np.int64]:
        """Return the number of the node that each row reaches in each tree."""
        leaves = np.empty((X.shape[0], len(self.trees)), np.int64)
        for rows, walk in self._walks(X, has_missing, n_threads):
            walk.leaves = leaves[rows]
            self._run(walk, None)
        return leaves

    def _walks(self, X: Matrix, has_missing: bool, n_threads: int) -> Iterator[tuple[slice, Walk]]:
        for rows, block in _readable_blocks(X):
            n_rows, n_features = rows.stop - rows.start, block.shape[1]
            n_parts = max(1, min(n_threads, n_rows, n_rows * len(self.trees) // _PAIRS_WORTH_A_THREAD))
            # Rows and tree compete for the cache: the larger the tree, the more rows it pays to wait for.
            rows_per_pass = max(16 * self._bytes_per_tree, 1 << 17) // (n_features * block.itemsize)
            is_by_row = block.flags.c_contiguous
            is_plain = is_by_row and not has_missing and n_features <= PLAIN_FEATURE_MASK
            walk = Walk(
                trees=self._views,
                row_stride=n_features if is_by_row else 1,
                column_stride=1 if is_by_row else len(block),
                stop_row=n_rows,
                rows_per_pass=min(max(rows_per_pass // BLOCK, 1) * BLOCK, _PAIRS_PER_CALL // 16),
                tests=ANY_TESTS if self._has_categories else PLAIN_TESTS if is_plain else NUMERIC_TESTS,
                width=self.width,
                n_parts=n_parts,
                scratch=np.empty(n_parts * SCRATCH_PER_PART, np.int64),
            )
            setattr(walk, "float32s" if block.itemsize == 4 else "float64s", block if is_by_row else block.T)
            yield rows, walk

    def _run(self, walk: Walk, in_bag: NDArray[np.bool_] | None) -> None:
        walk_part = walk_float32 if "float32s" in vars(walk) else walk_float64
        n_rows, n_trees, n_parts = walk.stop_row, len(self.trees), walk.n_parts
        if in_bag is not None:
            walk.in_bag = in_bag.view(np.uint8)
        rows_per_call = n_parts * max(walk.rows_per_pass, _PAIRS_PER_CALL // n_trees)
        trees_per_call = max(1, n_parts * _PAIRS_PER_CALL // min(rows_per_call, n_rows))
        for row in range(0, n_rows, rows_per_call):
            walk.first_row, walk.stop_row = row, min(row + rows_per_call, n_rows)
            for tree in range(0, n_trees, trees_per_call):
                walk.first_tree, walk.stop_tree = tree, min(tree + trees_per_call, n_trees)
                run_parallel(walk_part, walk, n_parts)


def _readable_blocks(X: Matrix) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Yield rows, and contiguous floats that start with them. A sparse block's memory is reused for the next."""
    if isinstance(X, np.ndarray) and X.flags.forc and X.dtype in (np.float32, np.float64):
        yield slice(0, len(X)), X
        return
    n_rows, step = X.shape[0], max(1, _CONVERTED_CELLS // X.shape[1])
    dtype = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
    if not scipy.sparse.issparse(X):
        for start in range(0, n_rows, step):
            yield slice(start, min(start + step, n_rows)), X[start : start + step].astype(dtype, order="A")
        return
    # By column, since sparse rows mostly take the same path and so read the same few features.
    block = np.zeros((min(step, n_rows), X.shape[1]), dtype, order="F")
    for start in range(0, n_rows, step):
        bounds = X.indptr[start : start + step + 1]
        stored = slice(bounds[0], bounds[-1])
        cells = np.arange(len(bounds) - 1).repeat(np.diff(bounds)), X.indices[stored]
        block[cells] = X.data[stored]
        yield slice(start, start + len(bounds) - 1), block
        block[cells] = 0
