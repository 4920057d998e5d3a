"""Finding the best cut in each lane of a tile."""

import math

from fastml._core.jit import Kernel, helper
from fastml._core.memory import Int64s, invoke
from fastml._core.simd import LANES, Vector, floats, load, longs, mask_bits, maximum, store, unzip, where
from fastml._engines.boosting.cells import BOUNDED, PENALISED, PLAIN, TIE_FACTOR, count_in, gain_of
from fastml._engines.boosting.state import BIN_WORDS, Booster, Desk, Node

Best = tuple[Vector, Vector, Vector, Vector]  # As in `Findings`.


def _scanner(form: int) -> Kernel:
    def scan(booster: Booster, desk: Desk, node: Node, side: int, tile: int, cells: Int64s) -> None:
        _scan(booster, desk, node, side, tile, cells, form)

    return Kernel(scan, variant=str(form))


SCANNERS = {form: _scanner(form) for form in (PLAIN, PENALISED, BOUNDED)}


@helper
def _scan(booster: Booster, desk: Desk, node: Node, side: int, tile: int, cells: Int64s, form: int) -> None:
    bins, findings = booster.bins, booster.findings
    best = floats(-math.inf), longs(0), longs(0), longs(0)
    if not bins.tiles[tile].is_wide:
        missing_gradients, missing = unzip(load(cells, 0), load(cells, LANES))
        directions = load(bins.directions, tile * LANES)
        # Missing values go right in the first pass, and left in the second.
        for goes_left in range(2 if mask_bits(missing != 0) else 1):
            gradients, packed, cut = missing_gradients & -goes_left, missing & -goes_left, longs(goes_left)
            for word in range(BIN_WORDS, len(cells), BIN_WORDS):
                more_gradients, more = unzip(load(cells, word), load(cells, word + LANES))
                gradients, packed, cut = gradients + more_gradients, packed + more, cut + 2
                gains = gain_of(booster, node, gradients, packed, directions, form)
                best = _keep_better(best, (gains, cut, gradients, packed))
        # Without any to learn from, they follow the majority.
        follows_left = (missing == 0) & (2 * count_in(booster.scales, best[3]) > node.count)
        best = best[0], where(follows_left, best[1] | 1, best[1]), best[2], best[3]
    place = side * len(bins.lanes) + tile * LANES
    store(findings.gains, place, best[0])
    store(findings.cuts, place, best[1])
    store(findings.gradients, place, best[2])
    store(findings.packed, place, best[3])
    if bins.tiles[tile].has_categories:
        invoke(booster.search_categories, booster, desk, node, side, tile, cells)


@helper
def _keep_better(best: Best, other: Best) -> Best:
    """An equal gain must never win, even a negative one: past a lane's last bin, all gains are equal."""
    wins = other[0] > best[0]
    return (
        where(wins, maximum(other[0] * TIE_FACTOR, other[0]), best[0]),
        where(wins, other[1], best[1]),
        where(wins, other[2], best[2]),
        where(wins, other[3], best[3]),
    )
