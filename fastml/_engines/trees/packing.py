"""A tree as a small dict of plain arrays, without loss. docs/architecture.md gives the format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Float64s, Int32s, Int64s, Records, Struct
from fastml._engines.trees.ranking import number_distinct
from fastml._engines.trees.store import (
    FEATURE_MASK,
    HAS_LARGE_SET,
    IS_CATEGORICAL,
    MISSING_GOES_LEFT,
    NODE,
    StoredNode,
    Tree,
    box,
    unbox_all,
)

_FLAGS = (MISSING_GOES_LEFT, IS_CATEGORICAL, HAS_LARGE_SET)
_MOST_DISTINCT = 2**16 - 1  # Wider codes would save little.
Packed = NDArray[Any] | tuple[NDArray[Any], NDArray[Any]]


def pack_tree(tree: Tree) -> dict[str, Any]:
    is_leaf = tree.is_leaf
    inner, leaves = np.flatnonzero(~is_leaf), np.flatnonzero(is_leaf)
    splits = {name: tree.nodes[name].take(inner) for name in ("threshold", "test", "skip")}
    is_categorical = splits["test"] & IS_CATEGORICAL != 0
    value_rows = unbox_all(tree.nodes["threshold"].take(leaves))
    own_rows = leaves if tree.describes_inner_nodes else np.arange(len(value_rows))
    return {
        "criterion": tree.criterion,
        "n_outputs": tree.n_outputs,
        "needs_float64": tree.needs_float64,
        "bits": np.packbits(np.concatenate([is_leaf, *(splits["test"] & flag != 0 for flag in _FLAGS)])),
        "features": _pack(splits["test"] & FEATURE_MASK),
        "left_leaves": _pack(splits["skip"] // 2),
        "thresholds": _pack(np.where(is_categorical, unbox_all(splits["threshold"]), splits["threshold"])),
        "value_rows": None if np.array_equal(value_rows, own_rows) else _pack(value_rows),
        **{name: _pack(getattr(tree, name)) for name in ("values", "counts", "weights", "impurities", "categories")},
        **({} if tree.joints is None else {"joints": np.packbits(tree.joints)}),
    }


class _Unpacking(Struct):
    inner: Int64s  # The nodes that split, and for each of them the next three.
    tests: Int32s
    thresholds: Float64s
    left_leaves: Int32s
    leaves: Int64s
    value_rows: Int64s
    sizes: Int32s  # Per node: of its subtree.
    nodes: Records[StoredNode]


@kernel
def _link_nodes(job: _Unpacking) -> bool:
    """Return whether they form one tree, in pre-order."""
    nodes, sizes = job.nodes, job.sizes
    for rank in range(len(job.leaves)):
        leaf = nodes[job.leaves[rank]]
        leaf.threshold, leaf.test, leaf.skip, sizes[job.leaves[rank]] = box(job.value_rows[rank]), 0, 0, 1
    for rank in range(len(job.inner) - 1, -1, -1):
        index, skip, test = job.inner[rank], 2 * job.left_leaves[rank], job.tests[rank]
        if not (0 < skip < len(nodes) - index and sizes[index + 1] == skip - 1):
            return False
        node, threshold, sizes[index] = nodes[index], job.thresholds[rank], skip + sizes[index + skip]
        node.threshold, node.test, node.skip = box(int(threshold)) if test & IS_CATEGORICAL else threshold, test, skip
    return sizes[0] == len(nodes)


def flags_of(bits: NDArray[np.uint8], n_splits: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return whether each node is a leaf, and a row for each of the splits' flags."""
    n_nodes = 2 * n_splits + 1
    flags = np.unpackbits(bits, count=n_nodes + len(_FLAGS) * n_splits).view(bool)
    return flags[:n_nodes], flags[n_nodes:].reshape(len(_FLAGS), n_splits)


def unpack_tree(packed: dict[str, Any]) -> Tree:
    tests, counts = unpack_array(packed["features"], np.int32), unpack_array(packed["counts"], np.int32)
    n_nodes, (is_leaf, flags) = 2 * len(tests) + 1, flags_of(packed["bits"], len(tests))
    for flag, is_set in zip(_FLAGS, flags, strict=True):
        if is_set.any():
            tests |= is_set * np.int32(flag)
    job = _Unpacking(inner=np.flatnonzero(~is_leaf), leaves=np.flatnonzero(is_leaf), tests=tests)
    job.thresholds = unpack_array(packed["thresholds"], np.float64)
    job.left_leaves = unpack_array(packed["left_leaves"], np.int32)
    if packed["value_rows"] is None:
        job.value_rows = job.leaves if len(counts) == n_nodes else np.arange(len(tests) + 1)
    else:
        job.value_rows = unpack_array(packed["value_rows"], np.int64)
    job.sizes, job.nodes = np.empty(n_nodes, np.int32), (nodes := np.empty(n_nodes, NODE))
    if len(job.inner) != len(tests) or not _link_nodes(job):
        raise ValueError("The links between a tree's nodes are corrupt.")
    return Tree(
        nodes=nodes,
        counts=counts,
        categories=unpack_array(packed["categories"], np.int32),
        values=unpack_array(packed["values"], np.float64),
        weights=unpack_array(packed["weights"], np.float64),
        impurities=unpack_array(packed["impurities"], np.float64),
        criterion=packed["criterion"],
        n_outputs=packed["n_outputs"],
        needs_float64=packed["needs_float64"],
        joints=np.unpackbits(packed["joints"], count=n_nodes).view(bool) if "joints" in packed else None,
    )


def _pack(array: NDArray[Any]) -> Packed:
    """Use the narrowest exact type, or codes into a table of the distinct values if that is smaller."""
    with np.errstate(all="ignore"):
        for dtype in (np.uint8, np.uint16, np.float32):
            # The first few values rule out most types.
            if (array[:16].astype(dtype) == array[:16]).all() and ((narrow := array.astype(dtype)) == array).all():
                array = narrow
                break
    if array.itemsize > 1 and array.size > 64:
        most = min(array.size * 3 // 4, _MOST_DISTINCT)
        codes, firsts = number_distinct(np.ascontiguousarray(array, np.float64), most)
        if count := len(firsts):
            code_type = np.min_scalar_type(count)
            if count * array.itemsize + array.size * code_type.itemsize < 0.75 * array.nbytes:
                return codes.astype(code_type), array.take(firsts)
    return array


def unpack_array(packed: Packed, dtype: type[np.generic]) -> NDArray[Any]:
    return packed[1].astype(dtype).take(packed[0]) if isinstance(packed, tuple) else np.array(packed, dtype, order="C")
