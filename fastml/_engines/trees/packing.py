"""A tree as a small dict of plain arrays, without loss. docs/architecture.md gives the format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._engines.trees.store import (
    FEATURE_MASK,
    HAS_LARGE_SET,
    IS_CATEGORICAL,
    MISSING_GOES_LEFT,
    NODE,
    Tree,
    box_all,
    unbox_all,
)

_FLAGS = (MISSING_GOES_LEFT, IS_CATEGORICAL, HAS_LARGE_SET)
Packed = NDArray[Any] | tuple[NDArray[Any], NDArray[Any]]


def pack_tree(tree: Tree) -> dict[str, Any]:
    is_leaf = tree.is_leaf
    splits = tree.nodes[~is_leaf]
    is_categorical = splits["test"] & IS_CATEGORICAL != 0
    value_rows = unbox_all(tree.nodes["threshold"][is_leaf])
    own_rows = np.flatnonzero(is_leaf) if tree.describes_inner_nodes else np.arange(len(value_rows))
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


def unpack_tree(packed: dict[str, Any]) -> Tree:
    features, counts = _unpack(packed["features"], np.int32), _unpack(packed["counts"], np.int32)
    n_splits, n_nodes = len(features), 2 * len(features) + 1
    bits = np.unpackbits(packed["bits"], count=n_nodes + len(_FLAGS) * n_splits).view(bool)
    is_leaf, tests = bits[:n_nodes], features | _FLAGS @ bits[n_nodes:].reshape(len(_FLAGS), n_splits)
    is_categorical = tests & IS_CATEGORICAL != 0
    thresholds = _unpack(packed["thresholds"], np.float64)
    thresholds[is_categorical] = box_all(thresholds[is_categorical])
    nodes, inner, leaves = np.zeros(n_nodes, NODE), np.flatnonzero(~is_leaf), np.flatnonzero(is_leaf)
    nodes["threshold"][inner] = thresholds
    nodes["test"][inner] = tests
    nodes["skip"][inner] = 2 * _unpack(packed["left_leaves"], np.int32)
    own_rows = leaves if len(counts) == n_nodes else np.arange(len(leaves))
    value_rows = own_rows if packed["value_rows"] is None else _unpack(packed["value_rows"], np.int64)
    nodes["threshold"][leaves] = box_all(value_rows)
    return Tree(
        nodes=nodes,
        counts=counts,
        categories=_unpack(packed["categories"], np.int32),
        values=_unpack(packed["values"], np.float64),
        weights=_unpack(packed["weights"], np.float64),
        impurities=_unpack(packed["impurities"], np.float64),
        criterion=packed["criterion"],
        n_outputs=packed["n_outputs"],
        needs_float64=packed["needs_float64"],
        joints=np.unpackbits(packed["joints"], count=n_nodes).view(bool) if "joints" in packed else None,
    )


def _pack(array: NDArray[Any]) -> Packed:
    """Use the narrowest exact type, or codes into a table of the distinct values if that is smaller."""
    for dtype in (np.uint8, np.uint16, np.float32):
        with np.errstate(all="ignore"):
            narrow = array.astype(dtype)
        if np.array_equal(narrow, array):
            array = narrow
            break
    if array.itemsize > 1 and array.size > 64:
        table = np.unique(array)
        code_type = np.min_scalar_type(len(table))
        if table.nbytes + array.size * code_type.itemsize < 0.75 * array.nbytes:
            return table.searchsorted(array).astype(code_type), table
    return array


def _unpack(packed: Packed, dtype: type[np.generic]) -> NDArray[Any]:
    return np.array(packed[1][packed[0]] if isinstance(packed, tuple) else packed, dtype, order="C")
