"""The order in which nodes are split."""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Records, invoke
from fastml._core.ordering import heap_pop, heap_push
from fastml._core.random import random_bits
from fastml._core.simd import bits_to_float, float_to_bits, where
from fastml._engines.trees.state import LEAF, Branch, Grower

_DROPPED = 1 << 24  # Steps of the mantissa.


@kernel
def grow_depth_first(grower: Grower, n_branches: int, max_visits: int) -> int:
    """Work through the stack of `grower.branches`; return its size after `max_visits` nodes."""
    while n_branches and max_visits and not grower.cancellation.requested:
        branch = grower.branches[n_branches - 1]
        invoke(grower.split_node, grower, branch)
        if branch.middle == LEAF:
            n_branches -= 1
        else:
            _attach(grower, branch)
            _describe_child(grower, branch, False, grower.branches[n_branches])
            _describe_child(grower, branch, True, branch)
            n_branches += 1
        max_visits -= 1
    return n_branches


@kernel
def grow_best_first(grower: Grower, roots: Records[Branch], n_roots: int) -> None:
    """Grow each root by always taking the split of highest gain, until it has `max_splits`."""
    for tree in range(n_roots):
        grower.heap.size = n_splits = 0
        _queue_if_splittable(grower, roots[tree], 0)
        while grower.heap.size and not grower.cancellation.requested:
            slot = heap_pop(grower.heap)
            branch = grower.branches[slot] if n_splits else roots[tree]
            _attach(grower, branch)
            n_splits += 1
            if n_splits == grower.rules.max_splits:
                break
            for side in range(2):
                child = grower.branches[2 * n_splits + side]
                _describe_child(grower, branch, side == 1, child)
                _queue_if_splittable(grower, child, 2 * n_splits + side)


@helper
def _queue_if_splittable(grower: Grower, branch: Branch, slot: int) -> None:
    invoke(grower.split_node, grower, branch)
    if branch.middle != LEAF:
        # Rounded, so that equal gains stay equal in any unit of the target.
        gain = where(grower.best.gain > grower.node.tolerance, grower.best.gain, 0.0)
        heap_push(grower.heap, -bits_to_float(float_to_bits(gain) + _DROPPED // 2 & -_DROPPED), slot)


@helper
def _attach(grower: Grower, branch: Branch) -> None:
    if branch.is_right:
        grower.splits[branch.parent].right = branch.middle
    else:
        grower.splits[branch.parent].left = branch.middle


@helper
def _describe_child(grower: Grower, parent: Branch, is_right: bool, child: Branch) -> None:
    """Fill in `child`, which may be the parent's own record."""
    direction = grower.table.columns[grower.splits[parent.middle].feature].direction
    rise = direction if is_right else -direction
    child.lower = parent.boundary if rise > 0 else parent.lower
    child.upper = parent.boundary if rise < 0 else parent.upper
    child.start = parent.middle if is_right else parent.start
    child.stop = parent.stop if is_right else parent.middle
    child.parent, child.is_right, child.depth = parent.middle, is_right, parent.depth + 1
    child.seed, child.tree_weight = random_bits(parent.seed, int(is_right)), parent.tree_weight
