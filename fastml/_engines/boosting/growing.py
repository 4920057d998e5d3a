"""What the leading thread does for one tree."""

import math

from fastml._core.bits import lowest_bit
from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, invoke
from fastml._core.ordering import heap_pop, heap_push
from fastml._core.random import random_bits
from fastml._core.simd import LANES, floats, largest, load, mask_bits, maximum
from fastml._core.team import share
from fastml._engines.boosting.cells import (
    TIE_FACTOR,
    count_in,
    gain_tolerance,
    hessian_in,
    newton_step,
    pair_at,
    set_scales,
)
from fastml._engines.boosting.gradients import update_scores
from fastml._engines.boosting.histograms import survey
from fastml._engines.boosting.leaves import bound_children
from fastml._engines.boosting.lists import rows_of, tasks_for_rows
from fastml._engines.boosting.state import NONE, Booster, Node

_EFFORT_PER_CALL = 3e8  # Python then gets to see Ctrl-C.


@kernel
def grow_tree(booster: Booster) -> None:
    """Grow a tree, add it to the scores and take the next derivatives; or pause, leaving `n_nodes` positive."""
    booster.effort = 0.0
    if booster.n_nodes == 0:
        _start_tree(booster)
    while booster.heap.size and booster.n_nodes < len(booster.nodes):
        if booster.effort > _EFFORT_PER_CALL:
            return
        _split(booster, heap_pop(booster.heap))
    invoke(booster.finish, booster)
    update_scores(booster)
    booster.n_nodes = booster.n_leaves = 0


@helper
def _start_tree(booster: Booster) -> None:
    rules, scales, root = booster.rules, booster.scales, booster.nodes[0]
    set_scales(booster)
    share(booster.team, booster.plant, tasks_for_rows(booster, booster.bins.n_rows))
    gradient = packed = 0
    for index in range(booster.n_training_shards):
        gradient, packed = gradient + booster.shards[index].gradient, packed + booster.shards[index].packed
    root.parent, root.depth, root.seed = NONE, 0, random_bits(booster.seed, booster.scores.column)
    _describe(booster, root, gradient, packed, -math.inf, math.inf)
    hessian = hessian_in(scales, packed)
    scales.min_hessian = max(rules.min_hessian * scales.hessian, rules.min_hessian_fraction * hessian, 1.0)
    scales.min_gain = rules.min_gain_fraction * (scales.gradient / scales.hessian) * (scales.gradient / scales.hessian)
    scales.min_gain = scales.min_gain * hessian if rules.min_gain_fraction else 0.0
    booster.n_nodes, booster.heap.size, booster.output.needs_float64 = 1, 0, False
    booster.n_free = len(booster.free_slots)
    for slot in range(booster.n_free):
        booster.free_slots[slot] = slot
    if _may_split(booster, root):
        invoke(booster.examine, booster, 0, NONE)


@helper
def _describe(booster: Booster, node: Node, gradient: int, packed: int, lower: float, upper: float) -> None:
    node.gradient, node.packed, node.count = gradient, packed, count_in(booster.scales, packed)
    node.left, node.slot, node.lower, node.upper = NONE, NONE, lower, upper
    node.value = min(max(newton_step(booster.scales, node), lower), upper)


@helper
def _may_split(booster: Booster, node: Node) -> bool:
    has_room = booster.n_nodes < len(booster.nodes) and node.depth < booster.rules.max_depth
    return has_room and node.count >= booster.rules.min_samples_split and len(booster.bins.lanes) > 0


@helper
def _split(booster: Booster, index: int) -> None:
    node, first = booster.nodes[index], booster.n_nodes
    lane = booster.bins.lanes[node.lane]
    booster.current, booster.n_nodes, node.left = index, first + 2, first
    if lane.is_categorical:
        members = booster.category_sets[index * booster.set_words :]
        for key in range(lane.n_bins):
            booster.goes_left[key] = members[key >> 6] >> (key & 63) & 1
    else:
        node.threshold, booster.goes_left[0] = booster.bins.edges[lane.first_bin + node.cut], node.missing_goes_left
        for key in range(1, lane.n_bins):
            booster.goes_left[key] = key <= node.cut
        if booster.rules.is_classic:
            invoke(booster.refine, booster)
    share(booster.team, booster.divide, tasks_for_rows(booster, node.count))
    booster.effort += 4 * node.count

    for side in range(2):
        child = booster.nodes[first + side]
        child.parent, child.depth, child.seed = index, node.depth + 1, random_bits(node.seed, side)
        gradient = node.gradient - node.left_gradient if side else node.left_gradient
        packed = node.packed - node.left_packed if side else node.left_packed
        _describe(booster, child, gradient, packed, node.lower, node.upper)
    bound_children(booster, node)
    smaller = first + (booster.nodes[first + 1].count < booster.nodes[first].count)
    larger = 2 * first + 1 - smaller
    if not _may_split(booster, booster.nodes[larger]):
        _release_slot(booster, node)
    elif node.slot != NONE:
        booster.nodes[larger].slot = node.slot
        invoke(booster.examine, booster, smaller, larger)
    else:
        invoke(booster.examine, booster, larger, NONE)
        if _may_split(booster, booster.nodes[smaller]):
            invoke(booster.examine, booster, smaller, NONE)


@kernel
def examine(booster: Booster, built: int, derived: int) -> None:
    """Find the best splits of one node or two, and queue those worth making."""
    if booster.nodes[built].count >= booster.pool_rows and booster.n_free:
        booster.n_free -= 1
        booster.nodes[built].slot = booster.free_slots[booster.n_free]
    booster.current, booster.derived = built, derived
    survey(booster)
    for side in range(1 if derived == NONE else 2):
        index = derived if side else built
        node = booster.nodes[index]
        is_queued = _may_split(booster, node) and _choose_split(booster, index, side)
        if is_queued:
            heap_push(booster.heap, -node.gain if booster.rules.is_best_first else -1.0 * node.depth, index)
        if not is_queued or node.count < booster.pool_rows:
            _release_slot(booster, node)


@helper
def _release_slot(booster: Booster, node: Node) -> None:
    if node.slot != NONE:
        booster.free_slots[booster.n_free], node.slot = node.slot, NONE
        booster.n_free += 1


@helper
def _choose_split(booster: Booster, index: int, side: int) -> bool:
    node, findings, lanes = booster.nodes[index], booster.findings, booster.bins.lanes
    gains = findings.gains[side * len(lanes) : (side + 1) * len(lanes)]
    if booster.restrict:
        invoke(booster.restrict, booster, node, gains)
    _pick_lane(booster, node, gains)
    tolerance = gain_tolerance(booster.scales, node)
    if not node.gain + tolerance >= booster.scales.min_gain:
        return False
    # CART also takes a split that gains nothing, which may open the way for the next.
    if node.gain <= tolerance and not (booster.rules.is_classic and _is_impure(booster, index)):
        return False
    place, lane = side * len(lanes) + node.lane, lanes[node.lane]
    node.cut, node.missing_goes_left = findings.cuts[place] >> 1, findings.cuts[place] & 1 != 0
    node.left_gradient, node.left_packed = findings.gradients[place], findings.packed[place]
    if lane.is_categorical:
        members = booster.category_sets[index * booster.set_words :]
        sides = findings.sides[side * len(booster.bins.edges) + lane.first_bin :]
        for key in range(lane.n_bins):
            members[key >> 6] = (members[key >> 6] if key & 63 else 0) | sides[key] << (key & 63)
    return True


@helper
def _pick_lane(booster: Booster, node: Node, gains: Float64s) -> None:
    """Ties go to the first feature, or in classic trees to a random one."""
    highest = floats(-math.inf)
    for first in range(0, len(gains), LANES):
        highest = maximum(load(gains, first), highest)
    node.gain, node.lane, best_rank = largest(highest), NONE, 0
    for first in range(0, len(gains) if node.gain > -math.inf else 0, LANES):
        tied = mask_bits(load(gains, first) >= min(node.gain, node.gain / TIE_FACTOR))
        while tied:
            lane, tied = first + lowest_bit(tied), tied & tied - 1
            feature = booster.bins.lanes[lane].feature
            rank = random_bits(node.seed, 2 + feature) if booster.rules.is_classic else feature
            if node.lane == NONE or rank < best_rank:
                node.lane, best_rank = lane, rank


@helper
def _is_impure(booster: Booster, node: int) -> bool:
    low, high = math.inf, -math.inf
    for index in range(booster.n_training_shards):
        rows = rows_of(booster, index, node)
        for i in range(len(rows)):
            gradient, weight = pair_at(booster.scores, rows[i])
            low, high = min(low, gradient / weight), max(high, gradient / weight)
    return high - low > 1e-6 * max(
        abs(low), abs(high), booster.scores.total.gradient_size / booster.scores.total.hessian
    )
