"""Searching under metrics that the engine lacks, and in precomputed distances."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._base.metrics import Block
from fastml._core.slicing import slices
from fastml._engines.distances.collecting import Collection, collect_row, collect_rows
from fastml._engines.distances.points import Matrix
from fastml._engines.distances.searching import Neighbours, Search


class BlockSearcher:
    """Answers as `Searcher` does, from blocks of distances. Without `fill`, queries are their own distances."""

    def __init__(self, X: Matrix, fill: Block | None) -> None:
        self._X, self._fill = X, fill

    def nearest(self, queries: Matrix | None, k: int, _n_threads: int) -> tuple[NDArray[Any], NDArray[Any]]:
        if self._fill is None and not isinstance(graph := self._X if queries is None else queries, np.ndarray):
            counts = np.diff(graph.indptr)
            if queries is None:
                owners = np.arange(len(counts)).repeat(counts)
                counts = counts - np.bincount(owners[owners == graph.indices], minlength=len(counts))
            if counts.min() < k:
                raise ValueError(
                    f"{k} neighbors per samples are required, but some samples have only {counts.min()} neighbors in "
                    "precomputed graph matrix. Ask for fewer neighbors, or compute the graph with more."
                )
        request = self._search(queries, k, None).request
        return request.distances, request.rows

    def within(self, queries: Matrix | None, radii: NDArray[np.float64], sorts: bool, _n_threads: int) -> Neighbours:
        return self._search(queries, 0, radii).neighbours(self._X.shape[0], sorts)

    def _search(self, queries: Matrix | None, k: int, radii: NDArray[np.float64] | None) -> Search:
        search, asked = Search(k, 1, 1), self._X if queries is None else queries
        search.begin(asked.shape[0], radii, queries is None)
        for some, block in self._blocks(asked):
            search.answer(some.start, some.stop, functools.partial(_collect, block))
        return search

    def _blocks(self, queries: Matrix) -> Iterator[tuple[slice, tuple[NDArray[Any], ...]]]:
        """Yield queries, and their distances as `collect_rows` takes them."""
        is_graph = self._fill is None and not isinstance(queries, np.ndarray)
        for some in slices(queries.shape[0], queries.size // queries.shape[0] + 1 if is_graph else max(self._X.shape)):
            block: Any = queries[some] if self._fill is None else self._fill(queries[some], self._X)
            if is_graph:
                yield (
                    some,
                    (block.indptr.astype(np.int64), block.data.astype(np.float64), block.indices.astype(np.int32)),
                )
            else:
                starts = np.arange(len(block) + 1) * block.shape[1]
                yield some, (starts, np.ascontiguousarray(block, np.float64), np.empty(0, np.int32))


def _collect(block: tuple[NDArray[Any], ...], collectors: Any) -> None:
    collect_rows(Collection(collectors=collectors, collect=collect_row), *block)
