"""C4.5's rows with gaps, which go down all branches of the splits that they lack a value for."""

import numpy as np

from fastml._engines.multiway.sharing import DECIMALS, Sharer
from fastml._engines.trees.statistics import family
from fastml._engines.trees.store import FEATURE_MASK, unbox_all
from fastml._onnx.graph import Graph
from fastml._onnx.splits import decide_splits

_ROUNDING = 10.0**DECIMALS


def share_gaps(graph: Graph, X: str, sharer: Sharer, means: str) -> str:
    """Return `means` with new values for the rows of X that have gaps."""
    has_gaps = graph.add("ReduceMax", graph.cast(graph.add("IsNaN", X), np.uint8), [1], keepdims=0)
    places = graph.add("Transpose", graph.add("NonZero", has_gaps))
    tree = sharer.tree
    if sharer.depth:
        values = tree.values[unbox_all(tree.nodes["threshold"][tree.is_leaf])]
        shared = graph.add("Gemm", _leaf_shares(graph, graph.add("GatherND", X, places), sharer), values, transA=1)
    else:  # There is nothing to share out, but the rounding still settles ties.
        shared = graph.add("GatherND", means, places)
    rounded = graph.add("Div", graph.add("Round", graph.add("Mul", shared, _ROUNDING)), _ROUNDING)
    return graph.add("ScatterND", means, places, rounded)


def _leaf_shares(graph: Graph, X: str, sharer: Sharer) -> str:
    """Return a row per leaf and a column per row of X: the product of the branches' shares on the way there."""
    tree, (inner, left, right) = sharer.tree, family(sharer.tree)
    is_missing = graph.add("Transpose", graph.add("IsNaN", X))
    lacks_value = graph.add("Gather", is_missing, tree.nodes["test"][inner] & FEATURE_MASK)
    goes_left = graph.add("Transpose", decide_splits(graph, X, tree))
    to_left = graph.add("Where", lacks_value, sharer.left_shares[inner, None], goes_left)
    # Row 0 is the root's, and holds ones. Then come the left children, and the right ones.
    shares = graph.add("Concat", to_left, graph.add("Sub", 1.0, to_left), axis=0)
    shares = graph.add("Pad", shares, [1, 0, 0, 0], 1.0)
    rows = np.concatenate([[0], left, right]).argsort()
    ancestors = rows[np.concatenate([[0], inner, inner])]
    while ancestors.any():  # Each step doubles the stretch of its path that a node's product covers.
        shares, ancestors = graph.add("Mul", shares, graph.add("Gather", shares, ancestors)), ancestors[ancestors]
    return graph.add("Gather", shares, rows[tree.is_leaf])
