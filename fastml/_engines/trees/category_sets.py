"""The sets that categorical splits test: writing them after growth, and reading them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Int32s, invoke
from fastml._core.ordering import heap_pop, heap_push, last_up_to
from fastml._core.simd import where
from fastml._engines.trees.state import Draft, Grower
from fastml._engines.trees.store import (
    BOX_BITS,
    FEATURE_MASK,
    HAS_LARGE_SET,
    IS_CATEGORICAL,
    MISSING_GOES_LEFT,
    StoredNode,
    Tree,
    box,
    unbox_all,
)

ALWAYS_BITS_UP_TO = 8  # Words. Beyond this, a sparse set is listed, so that ids don't bloat a model.


def collect_categories(grower: Grower, draft: Draft) -> NDArray[np.int32]:
    """Read each categorical split's set off the rows that it sent away from the missing side."""
    capacity = len(draft.nodes)
    while True:
        categories = np.zeros(capacity, np.int32)
        grower.category_places[:] = -1
        needed = _write_sets(grower, draft, categories)
        if needed <= capacity:
            return categories[:needed].copy()
        capacity = needed


@kernel
def _write_sets(grower: Grower, draft: Draft, categories: Int32s) -> int:
    """Write as many sets as fit; return the space that all need."""
    entries, heap, seen_in, used = grower.entries, grower.category_heap, grower.category_places, 0
    for tree in range(draft.n_trees):
        for index in range(draft.node_starts[tree], draft.node_starts[tree + 1]):
            node = draft.nodes[index]
            if not node.test & IS_CATEGORICAL:
                continue
            rows = draft.ranges[index + (node.skip if node.test & MISSING_GOES_LEFT else 1)]
            grower.node.start, grower.node.size = rows.start, rows.stop - rows.start
            entries.feature = node.test & FEATURE_MASK
            invoke(grower.load_keys, grower)
            if entries.high < BOX_BITS:
                _box_small_set(node, entries.keys[: entries.size])
                continue
            for i in range(entries.size):
                category = entries.keys[i]
                if seen_in[category] != index:
                    seen_in[category] = index
                    heap_push(heap, float(category), category)
            members = entries.spare[: heap.size]
            for i in range(len(members)):
                members[i] = heap_pop(heap)
            used = write_set(node, members, categories, used, draft.category_starts[tree])
        draft.category_starts[tree + 1] = used
    return used


@helper
def _box_small_set(node: StoredNode, members: Int32s) -> None:
    """Give the node a set of categories that are all below `BOX_BITS`."""
    bits = 0
    for i in range(len(members)):
        bits |= 1 << members[i]
    node.threshold = box(bits)


@helper
def write_set(node: StoredNode, members: Int32s, categories: Int32s, start: int, tree_start: int) -> int:
    """Give the node a set of ascending categories, written at `start` if it fits. Return where it ends."""
    if members[len(members) - 1] < BOX_BITS:
        _box_small_set(node, members)
        return start
    node.test |= HAS_LARGE_SET
    node.threshold = box(start - tree_start)
    n_words = (members[len(members) - 1] >> 5) + 1
    uses_bits = n_words <= max(len(members), ALWAYS_BITS_UP_TO)
    length = n_words if uses_bits else len(members)
    if start + length < len(categories):
        categories[start], content = length if uses_bits else -length, categories[start + 1 :]
        for i in range(length):
            content[i] = 0 if uses_bits else members[i]
        for i in range(len(members) if uses_bits else 0):
            content[members[i] >> 5] |= 1 << (members[i] & 31)
    return start + 1 + length


def members_of(tree: Tree, index: int) -> list[int]:
    """Return the categories in a node's set, ascending."""
    boxed: NDArray[Any] = unbox_all(tree.nodes["threshold"][index : index + 1])
    if tree.nodes["test"][index] & HAS_LARGE_SET:
        length, content = tree.categories[boxed[0]], tree.categories[boxed[0] + 1 :]
        if length < 0:
            return content[:-length].tolist()
        boxed = content[:length]
    return np.flatnonzero(np.unpackbits(boxed.view(np.uint8), bitorder="little")).tolist()


@helper
def contains(categories: Int32s, start: int, category: int) -> bool:
    """Whether the set at `start` holds the category; never for a negative one."""
    length = categories[start]
    if length > 0:
        is_covered = (category >= 0) & (category >> 5 < length)
        word = categories[start + where(is_covered, 1 + (category >> 5), 0)]
        return is_covered & (word >> (category & 31) & 1 != 0)
    return categories[last_up_to(categories, start + 1, -length, category)] == category
