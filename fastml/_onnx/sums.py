"""Adding up leaf values in fastml's order.

`TreeEnsemble` can add too, but only one value per leaf, and in an order that depends on the threads. Rounding would
then decide tied votes differently from run to run. So it only finds the leaves, and a running sum adds their values.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._engines.trees.store import Tree
from fastml._onnx.graph import Graph, refuse_over_limit
from fastml._onnx.splits import LEAST_BYTES_PER_SPLIT, look_up, starts_of

# These bound a run's memory per row, whatever the number of trees. Each of the runtime's threads keeps a cell per tree.
_TREES_AT_ONCE, _VALUES_AT_ONCE = 32, 128


def sum_values(graph: Graph, X: str, trees: Sequence[Tree], start: NDArray[Any]) -> str:
    """Do as `Predictor.sum_values`. `start` has an entry per sum, and the trees take turns to fill them."""
    width = trees[0].values.shape[1]
    refuse_over_limit(sum(len(t.nodes) // 2 * LEAST_BYTES_PER_SPLIT + t.values.nbytes * (width > 1) for t in trees))
    first_round = [
        trees[turn].with_values(own + trees[turn].values) for turn, own in enumerate(start.reshape(-1, width))
    ]
    batch_size = len(first_round) * max(1, min(_TREES_AT_ONCE // len(first_round), _VALUES_AT_ONCE // len(start)))
    batches = itertools.batched([*first_round, *trees[len(first_round) :]], batch_size, strict=False)
    sums: list[str] = []
    # Written in this order, onnxruntime adds each batch before it looks up the next.
    for values in [_leaf_values(graph, X, batch, len(start)) for batch in batches]:
        running = graph.add("CumSum", graph.add("Concat", *sums, values, axis=1) if sums else values, 1)
        sums = [graph.add("Gather", running, [-1], axis=1)]
    return graph.add("Squeeze", sums[0], [1])


def _leaf_values(graph: Graph, X: str, trees: Sequence[Tree], n_sums: int) -> str:
    """Return them by row, round and sum."""
    tables = [tree.values for tree in trees]
    if tables[0].shape[1] == 1:
        values = look_up(graph, X, trees, [table[:, 0] for table in tables])
        return graph.add("Reshape", values, [0, len(trees) // n_sums, n_sums])
    rows = [first + np.arange(len(table)) for first, table in zip(starts_of(tables), tables, strict=True)]
    return graph.add("Gather", np.concatenate(tables), graph.cast(look_up(graph, X, trees, rows), np.int64))
