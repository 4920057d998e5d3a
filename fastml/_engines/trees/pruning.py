"""Minimal cost-complexity pruning (Breiman et al., 1984)."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Int32s, Records, Struct
from fastml._core.ordering import Heap, heap_pop, heap_push, new_heap
from fastml._engines.trees.statistics import family, node_table
from fastml._engines.trees.store import StoredNode, Tree, box_all


class PruningPath(NamedTuple):
    """The weakest links in the order that they are cut. Step 0 is the whole tree and cuts nothing."""

    alphas: NDArray[np.float64]
    impurities: NDArray[np.float64]
    nodes: NDArray[np.int32]


class _Links(Struct):
    nodes: Records[StoredNode]
    risks: Float64s  # Per node: its share of the tree's impurity, were it a leaf,
    branch_risks: Float64s  # and that of the leaves now under it,
    n_leaves: Int32s  # which are this many; 0 once it is cut off.
    parents: Int32s
    heap: Heap


def pruning_path(tree: Tree) -> PruningPath:
    table, n_nodes = node_table(tree), len(tree.nodes)
    risks = table.impurities * table.weights / table.weights[0]
    links = _Links(
        nodes=tree.nodes,
        risks=risks,
        branch_risks=risks.copy(),
        n_leaves=np.ones(n_nodes, np.int32),
        parents=np.full(n_nodes, -1, np.int32),
        heap=new_heap(n_nodes),
    )
    path = PruningPath(np.zeros(n_nodes), np.zeros(n_nodes), np.zeros(n_nodes, np.int32))
    n_steps = _cut_weakest_links(links, *path)
    return PruningPath(path.alphas[:n_steps], path.impurities[:n_steps], path.nodes[:n_steps])


def prune(tree: Tree, alpha: float) -> Tree:
    """Cut every link on the path up to and including `alpha`."""
    path = pruning_path(tree)
    return collapse(tree, path.nodes[1:][path.alphas[1:] <= alpha])


def collapse(tree: Tree, new_leaves: NDArray[Any]) -> Tree:
    """Return the tree with these nodes made leaves."""
    table, nodes, (inner, _, right) = node_table(tree), tree.nodes.copy(), family(tree)
    nodes["skip"][new_leaves] = 0
    is_kept = np.zeros(len(nodes), np.int32)
    _mark_reachable(nodes, is_kept)
    places, is_leaf = is_kept.cumsum() - 1, nodes["skip"] == 0
    nodes["skip"][inner] = np.where(is_leaf[inner], 0, places[right] - places[inner])
    nodes["test"][is_leaf] = 0
    is_described = (is_kept > 0) & (is_leaf | tree.describes_inner_nodes)
    nodes["threshold"][is_leaf] = box_all(is_described.cumsum()[is_leaf] - 1)
    described = {name: column[is_described] for name, column in table._asdict().items()}
    joints = None if tree.joints is None else tree.joints[is_kept > 0]
    return dataclasses.replace(tree, nodes=nodes[is_kept > 0], joints=joints, **described)


@kernel
def _mark_reachable(nodes: Records[StoredNode], is_reachable: Int32s) -> None:
    is_reachable[0] = 1
    for index in range(len(nodes)):
        if nodes[index].skip:
            is_reachable[index + 1] = is_reachable[index + nodes[index].skip] = is_reachable[index]


@kernel
def _cut_weakest_links(links: _Links, alphas: Float64s, impurities: Float64s, cut: Int32s) -> int:
    """Fill in the path; return its length."""
    nodes, heap, n_leaves = links.nodes, links.heap, links.n_leaves
    for index in range(len(nodes) - 1, -1, -1):
        if nodes[index].skip:
            links.parents[index + 1] = links.parents[index + nodes[index].skip] = index
            _add_children(links, index)
            heap_push(heap, _strength(links, index), index)
    impurities[0], n_steps = links.branch_risks[0], 1
    while n_leaves[0] > 1:
        queued_at, index = heap.priorities[0], heap_pop(heap)
        if n_leaves[index] <= 1:
            continue
        alpha = _strength(links, index)
        if alpha > queued_at:  # Cuts below have strengthened it since; they never weaken it.
            heap_push(heap, alpha, index)
            continue
        # Strike out what still hangs below. In pre-order that is the next nodes not yet struck.
        below, n_remaining = index + 1, 2 * n_leaves[index] - 2
        while n_remaining:
            n_remaining -= n_leaves[below] > 0
            n_leaves[below], below = 0, below + 1
        n_leaves[index], links.branch_risks[index] = 1, links.risks[index]
        ancestor = links.parents[index]
        while ancestor >= 0:
            _add_children(links, ancestor)
            ancestor = links.parents[ancestor]
        alphas[n_steps] = max(alpha, alphas[n_steps - 1])
        impurities[n_steps], cut[n_steps] = max(links.branch_risks[0], impurities[n_steps - 1]), index
        n_steps += 1
    return n_steps


@helper
def _add_children(links: _Links, index: int) -> None:
    right = index + links.nodes[index].skip
    links.n_leaves[index] = links.n_leaves[index + 1] + links.n_leaves[right]
    links.branch_risks[index] = links.branch_risks[index + 1] + links.branch_risks[right]


@helper
def _strength(links: _Links, index: int) -> float:
    """Return the impurity that the node's subtree saves per extra leaf."""
    return (links.risks[index] - links.branch_risks[index]) / (links.n_leaves[index] - 1)
