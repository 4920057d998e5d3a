"""A fitted tree.

Nodes are in pre-order, as scikit-learn numbers them, so a left child follows its parent. A leaf's
"right child" is itself and its threshold is NaN, which no value is at or below: a walk that has
arrived stays there without a branch. That NaN's low bits hold the leaf's row of `values`.
"""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper
from fastml._core.memory import Int32, Struct
from fastml._core.simd import bits_to_float, float_to_bits

MISSING_GOES_LEFT = 1 << 30
IS_CATEGORICAL = 1 << 29
HAS_LARGE_SET = 1 << 28
FEATURE_MASK = HAS_LARGE_SET - 1
BOX_BITS = 48
ROUNDED_BIT = 1  # Set in the mantissa of a threshold halfway between values that float32 would round.
_QUIET_NAN = 0x7FF8 << 48
_INDEX_MASK = 2**BOX_BITS - 1


class StoredNode(Struct):
    threshold: float  # Values at or below it go left. If categorical, a boxed set: see `Tree`.
    test: Int32  # The feature and the three flags.
    skip: Int32  # How far on the right child is; 0 at a leaf.


NODE = StoredNode.dtype()


def joined_nodes(*runs: NDArray[Any]) -> NDArray[Any]:
    """Return a copy. NumPy would copy records field by field."""
    return np.concatenate([run.view(np.complex128) for run in runs]).view(NODE)


@helper
def box(index: int) -> float:
    """Return a NaN that carries an index or a set of bits."""
    return bits_to_float(index | _QUIET_NAN)


@helper
def unbox(threshold: float) -> int:
    return float_to_bits(threshold) & _INDEX_MASK


def box_all(indices: NDArray[Any]) -> NDArray[np.float64]:
    return (indices.astype(np.int64) | _QUIET_NAN).view(np.float64)


def unbox_all(thresholds: NDArray[np.float64]) -> NDArray[np.int64]:
    return thresholds.view(np.int64) & _INDEX_MASK


@dataclasses.dataclass(eq=False, slots=True)
class Tree:
    """One tree. Nothing changes it once it is built.

    Statistics are kept for leaves alone when the inner nodes' follow from them (see `statistics`).
    Otherwise every node has them, and node `i` owns row `i` of `values`.
    """

    nodes: NDArray[Any]
    values: NDArray[np.float64]  # A column per output, or per class of each output.
    counts: NDArray[np.int32]
    weights: NDArray[np.float64]
    impurities: NDArray[np.float64]
    # A categorical split boxes the set of categories that go where missing values don't: as bits, or
    # if HAS_LARGE_SET as an index into this. There n precedes n words of bits, and -n precedes n codes.
    categories: NDArray[np.int32]
    criterion: str
    n_outputs: int
    needs_float64: bool  # Whether some split parts values that float32 cannot tell apart.
    joints: NDArray[np.bool_] | None = None  # In a multiway tree, the nodes that continue their parent's split.

    @property
    def is_leaf(self) -> NDArray[np.bool_]:
        return self.nodes["skip"] == 0

    @property
    def describes_inner_nodes(self) -> bool:
        return len(self.counts) == len(self.nodes)

    def with_values(self, values: NDArray[np.float64]) -> Tree:
        """Return the same splits with other rows of values, for predicting."""
        return dataclasses.replace(self, values=np.ascontiguousarray(values, np.float64))

    def with_features(self, numbers: NDArray[Any]) -> Tree:
        """Return the tree with each feature `i` renumbered to `numbers[i]`."""
        nodes, inner = self.nodes.copy(), ~self.is_leaf
        tests = nodes["test"][inner]
        nodes["test"][inner] = tests & ~FEATURE_MASK | np.take(numbers, tests & FEATURE_MASK)
        return dataclasses.replace(self, nodes=nodes)


def float32_thresholds(tree: Tree) -> NDArray[np.float64]:
    """Return thresholds for tools that round X to float32, under which a halfway value still goes left."""
    thresholds = tree.nodes["threshold"].copy()
    if not tree.needs_float64:
        is_rounded = (thresholds.view(np.int64) & ROUNDED_BIT != 0) & ~np.isnan(thresholds)
        thresholds[is_rounded] = np.maximum(thresholds[is_rounded], thresholds[is_rounded].astype(np.float32))
    return thresholds
