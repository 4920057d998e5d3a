"""Stored trees as ONNX's `TreeEnsemble` operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._engines.trees.statistics import node_depths
from fastml._engines.trees.store import (
    FEATURE_MASK,
    HAS_LARGE_SET,
    IS_CATEGORICAL,
    MISSING_GOES_LEFT,
    NODE,
    Tree,
    unbox_all,
)
from fastml._onnx.graph import Graph

LEAST_BYTES_PER_SPLIT = 31  # With one leaf: two floats, a byte, and seven integers of two bytes or more.
_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6
# Every set gets this member too. onnxruntime merges sets of only small codes if their subtrees look alike, and
# overlooks where those send missing values.
_NO_CATEGORY = -1.0
_MAX_DEPTH = 5000  # onnxruntime loads a tree by recursion, and overflows an 8 MB stack at about twice this.
_IDLE_SPLIT = np.array([(0.0, 0, 2)], NODE)


class _Shape(NamedTuple):
    """Where the splits lead. A child is a split's number, or `~number` for a leaf."""

    roots: NDArray[Any]
    lefts: NDArray[Any]
    rights: NDArray[Any]
    leaf_columns: NDArray[Any]
    leaf_values: NDArray[Any]


def look_up(graph: Graph, X: str, trees: Sequence[Tree], tables: Sequence[NDArray[Any]]) -> str:
    """Return a column per tree, with its table's entry for the row of `values` that each row of X reaches."""
    depth = max((node_depths(tree).max() for tree in trees if len(tree.nodes) > _MAX_DEPTH), default=0)
    if depth > _MAX_DEPTH:
        raise ValueError(f"A tree is {depth} levels deep, but at most {_MAX_DEPTH} can be exported. Set max_depth.")
    # A root must be a split, so a lone leaf goes on both sides of one.
    node_lists = [t.nodes if len(t.nodes) > 1 else np.concatenate([_IDLE_SPLIT, t.nodes, t.nodes]) for t in trees]
    nodes, owners = np.concatenate(node_lists), np.arange(len(trees)).repeat(list(map(len, node_lists)))
    is_split = nodes["skip"] > 0
    inner, leaves = np.flatnonzero(is_split), np.flatnonzero(~is_split)
    numbers = np.where(is_split, is_split.cumsum() - 1, -(~is_split).cumsum())
    rows = unbox_all(nodes["threshold"][leaves]) + starts_of(tables)[owners[leaves]]
    shape = _Shape(
        roots=numbers[starts_of(node_lists)],
        lefts=numbers[inner + 1],
        rights=numbers[inner + nodes["skip"][inner]],
        leaf_columns=owners[leaves],
        leaf_values=np.concatenate(tables)[rows],
    )
    categories = [tree.categories for tree in trees]
    members = _list_members(nodes[inner], np.concatenate(categories), starts_of(categories)[owners[inner]])
    return _add_ensemble(graph, X, nodes[inner], members, shape)


def decide_splits(graph: Graph, X: str, tree: Tree) -> str:
    """Return a column per split of the tree, with 1 for the rows that would go left there, and else 0."""
    splits = tree.nodes[~tree.is_leaf]
    each = np.arange(len(splits))
    shape = _Shape(each, ~(2 * each), ~(2 * each + 1), each.repeat(2), np.tile([1, 0], len(each)))
    return _add_ensemble(graph, X, splits, _list_members(splits, tree.categories, np.zeros_like(each)), shape)


def starts_of(arrays: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
    """Return where each begins in their concatenation."""
    return np.cumsum([0, *map(len, arrays[:-1])])


def _add_ensemble(graph: Graph, X: str, splits: NDArray[Any], members: NDArray[np.float64], shape: _Shape) -> str:
    is_categorical, missing_goes_left = splits["test"] & IS_CATEGORICAL != 0, splits["test"] & MISSING_GOES_LEFT != 0
    # A set's members go where missing values don't.
    is_mirrored = is_categorical & missing_goes_left
    trues, falses = np.where(is_mirrored, (shape.rights, shape.lefts), (shape.lefts, shape.rights))
    return graph.add(
        "TreeEnsemble",
        X,
        n_targets=len(shape.roots),
        tree_roots=shape.roots,
        nodes_featureids=splits["test"] & FEATURE_MASK,
        nodes_modes=graph.tensor(np.where(is_categorical, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8)),
        nodes_splits=graph.tensor(np.where(is_categorical, 0.0, splits["threshold"])),
        nodes_missing_value_tracks_true=missing_goes_left & ~is_categorical,
        nodes_trueleafs=trues < 0,
        nodes_truenodeids=np.maximum(trues, ~trues),
        nodes_falseleafs=falses < 0,
        nodes_falsenodeids=np.maximum(falses, ~falses),
        leaf_targetids=shape.leaf_columns,
        leaf_weights=graph.tensor(shape.leaf_values.astype(np.float64)),
        **({"membership_values": graph.tensor(members)} if len(members) else {}),
    )


def _list_members(splits: NDArray[Any], categories: NDArray[np.int32], offsets: NDArray[Any]) -> NDArray[np.float64]:
    """Return the sets in turn, each ended by NaN. Per split, `offsets` has where its tree's `categories` start."""
    sets, boxed = np.flatnonzero(splits["test"] & IS_CATEGORICAL), unbox_all(splits["threshold"])
    is_large = splits["test"][sets] & HAS_LARGE_SET != 0
    small, large = sets[~is_large], sets[is_large]
    in_small, small_members = _find_bits(boxed[small])

    heads = boxed[large] + offsets[large]
    sizes = np.abs(categories[heads])
    owners, holds_bits = large.repeat(sizes), (categories[heads] > 0).repeat(sizes)
    places = np.arange(len(owners)) - (sizes.cumsum() - sizes).repeat(sizes)
    words = categories[heads.repeat(sizes) + 1 + places]
    in_word, bits = _find_bits(words[holds_bits])

    parts = [
        (small[in_small], small_members),
        (owners[holds_bits][in_word], 32 * places[holds_bits][in_word] + bits),
        (owners[~holds_bits], words[~holds_bits]),
        (sets, np.full(len(sets), _NO_CATEGORY)),
        (sets, np.full(len(sets), np.nan)),
    ]
    all_owners, members = map(np.concatenate, zip(*parts, strict=True))
    return members[all_owners.argsort(kind="stable")]


def _find_bits(words: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return each set bit's word, and its place there."""
    return np.divmod(np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")), 8 * words.itemsize)
