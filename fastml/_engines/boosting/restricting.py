"""Which features a node may split on: interaction constraints, and random subsets."""

import math

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s
from fastml._core.random import advance, below
from fastml._engines.boosting.state import NONE, Booster, Node


@kernel
def restrict(booster: Booster, node: Node, gains: Float64s) -> None:
    """Strike out the gains of the lanes that the node may not use."""
    rules, lane_of = booster.rules, booster.bins.lane_of
    n_remaining = _mark_allowed(booster, node)
    n_wanted = rules.max_features or math.ceil(rules.feature_fraction * n_remaining)
    state, is_found, n_spares, spare, spare_gain = node.seed, False, 0, NONE, 0.0
    for feature in range(len(lane_of)):
        is_drawn, lane = False, lane_of[feature]
        if booster.is_allowed[feature]:
            state = advance(state)
            is_drawn = below(n_remaining, state) < n_wanted
            n_remaining, n_wanted = n_remaining - 1, n_wanted - is_drawn
        if lane == NONE or gains[lane] == -math.inf:
            continue
        is_found |= is_drawn
        if not is_drawn:
            if booster.is_allowed[feature]:
                state, n_spares = advance(state), n_spares + 1
                if below(n_spares, state) == 0:
                    spare, spare_gain = lane, gains[lane]
            gains[lane] = -math.inf
    if rules.is_classic and not is_found and n_spares:  # Like CART, look on until some feature can be split.
        gains[spare] = spare_gain


@helper
def _mark_allowed(booster: Booster, node: Node) -> int:
    rules, is_allowed, n_used = booster.rules, booster.is_allowed, 0
    for feature in range(len(is_allowed)):
        is_allowed[feature] = False
    while node.parent != NONE:
        node = booster.nodes[node.parent]
        feature = booster.bins.lanes[node.lane].feature
        n_used, is_allowed[feature] = n_used + (not is_allowed[feature]), True
    if n_used == rules.max_path_features > 0:
        return n_used
    if n_used == 0 or len(rules.group_starts) == 0:
        for feature in range(len(is_allowed)):
            is_allowed[feature] = True
        return len(is_allowed)
    # So far the path's features are marked 1. Those that they bring along get 2.
    n_allowed = n_used
    for group in range(len(rules.group_starts) - 1):
        members, n_shared = rules.group_features[rules.group_starts[group] : rules.group_starts[group + 1]], 0
        for i in range(len(members)):
            n_shared += is_allowed[members[i]] == 1
        for i in range(len(members) if n_shared == n_used else 0):
            if not is_allowed[members[i]]:
                is_allowed[members[i]], n_allowed = 2, n_allowed + 1
    return n_allowed
