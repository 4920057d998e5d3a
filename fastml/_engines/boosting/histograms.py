"""Building a node's histogram, deriving its sibling's, and having both searched.

Small nodes are built a few tiles at a time and searched at once, while those cells are in the cache.
Large nodes are first added up by rows, into a partial histogram per task.
"""

from fastml._core.jit import helper, kernel
from fastml._core.memory import Int32s, Int64s, invoke
from fastml._core.simd import LANES, lane_of, load, load_pair, longs, pair_of, store, unzip
from fastml._core.spans import copy, prefetch
from fastml._core.team import share
from fastml._engines.boosting.cells import cell_of, rounding_for
from fastml._engines.boosting.lists import rows_of
from fastml._engines.boosting.slabs import AHEAD
from fastml._engines.boosting.state import (
    BIN_WORDS,
    FEW_ROWS,
    GATHERED_ROWS,
    NONE,
    SLAB_TILES,
    Band,
    Bins,
    Booster,
    Desk,
)

_CELLS_WORTH_SHARING = 4096


@helper
def survey(booster: Booster) -> None:
    """Fill the findings for the current node, and for the derived one if there is one."""
    n_rows, bins, size = booster.nodes[booster.current].count, booster.bins, booster.team.size
    n_updates = n_rows * bins.cells_per_row
    booster.effort += n_updates + bins.n_words
    booster.n_partials = 0
    if n_rows > FEW_ROWS or booster.is_sharded:  # Each partial histogram must repay the cost of merging it.
        booster.n_partials = max(1, min(size, booster.n_training_shards, int(n_updates / (bins.n_words + 1))))
        share(booster.team, booster.add_rows, booster.n_partials)
    is_shared = n_updates + bins.n_words > _CELLS_WORTH_SHARING
    share(booster.team, booster.search, min(size, len(bins.tiles)) if is_shared else 1)


@kernel
def add_rows(booster: Booster, task: int, n_tasks: int) -> None:
    bins, desk, index = booster.bins, booster.desks[task], task
    while index < booster.n_training_shards:
        rows, index = _gather_rows(booster, desk, index, n_tasks)
        n_dense = _count_dense_tiles(bins)
        for tile in range(0, n_dense, SLAB_TILES):
            cells = desk.partial[bins.tiles[tile].first_word :]
            invoke(booster.add_slab, booster, desk, tile, min(tile + SLAB_TILES, n_dense), rows, cells)
        for number in range(len(bins.bands)):
            band = bins.bands[number]
            invoke(booster.add_band, booster, band, rows, desk.partial[bins.tiles[band.first_tile].first_word :])


@kernel
def search(booster: Booster, task: int, n_tasks: int) -> None:
    """Complete and scan this task's share of the tiles."""
    bins, desk = booster.bins, booster.desks[task]
    rows = desk.rows[:0] if booster.n_partials else _gather_rows(booster, desk, 0, 1)[0]
    n_dense, number = _count_dense_tiles(bins), n_tasks - 1 - task
    start, last = (n_dense * task + n_tasks - 1) // n_tasks, (n_dense * (task + 1) + n_tasks - 1) // n_tasks
    while start < last or number < len(bins.bands):
        if start < last:
            first, stop = start, min(last, (start // SLAB_TILES + 1) * SLAB_TILES)
            if len(rows):
                invoke(booster.add_slab, booster, desk, first, stop, rows, desk.cells)
            start = stop
        else:
            first, stop = bins.bands[number].first_tile, bins.bands[number].stop_tile
            invoke(booster.add_band, booster, bins.bands[number], rows, desk.cells)
            number += n_tasks
        for tile in range(first, stop):
            cells = desk.cells[bins.tiles[tile].first_word - bins.tiles[first].first_word :]
            invoke(booster.search_tile, booster, desk, tile, cells[: bins.tiles[tile].n_words])
            members = range(bins.tiles[tile].first_member, bins.tiles[tile].stop_member)
            for member in members:
                cells = desk.member_cells[bins.tiles[member].first_word - bins.tiles[members.start].first_word :]
                invoke(booster.search_tile, booster, desk, member, cells[: bins.tiles[member].n_words])


@helper
def _count_dense_tiles(bins: Bins) -> int:
    return (bins.n_dense_lanes + LANES - 1) // LANES


@helper
def _gather_rows(booster: Booster, desk: Desk, index: int, step: int) -> tuple[Int32s, int]:
    """Join the node's rows from several lists, so that prefetching runs on. Also return the next list."""
    n_rows = 0
    while index < booster.n_training_shards and n_rows <= GATHERED_ROWS:
        rows = rows_of(booster, index, booster.current)
        copy(rows, desk.rows[n_rows:], len(rows))
        n_rows, index = n_rows + len(rows), index + step
    return desk.rows[:n_rows], index


@kernel
def add_band(booster: Booster, band: Band, rows: Int32s, cells: Int64s) -> None:
    pairs, rounding, starts, words = booster.scores.pairs, rounding_for(booster), band.row_starts, band.words
    for i in range(len(rows)):
        prefetch(starts, rows[min(i + AHEAD, len(rows) - 1)])
        coming = rows[min(i + AHEAD // 2, len(rows) - 1)]
        prefetch(pairs, coming << booster.scores.pair_shift)
        prefetch(words, starts[coming])
        prefetch(words, starts[coming + 1])
        cell = cell_of(pairs, rows[i], rounding)
        for entry in range(starts[rows[i]], starts[rows[i] + 1]):
            store(cells, words[entry], load_pair(cells, words[entry]) + cell)


@kernel
def search_tile(booster: Booster, desk: Desk, tile: int, cells: Int64s) -> None:
    """Complete a tile's cells, scan them and the sibling's, and leave them zero."""
    bins, built = booster.bins, booster.nodes[booster.current]
    first_word = bins.tiles[tile].first_word
    for task in range(booster.n_partials):
        partial = booster.desks[task].partial[first_word:]
        for word in range(0, len(cells), LANES):
            store(cells, word, load(cells, word) + load(partial, word))
            store(partial, word, longs(0))
    if bins.tiles[tile].first_link < bins.tiles[tile].stop_link:
        _hand_on_bundles(bins, tile, cells, desk.member_cells)
    if tile >= _count_dense_tiles(bins) and not bins.tiles[tile].is_wide:
        _fill_default_bins(booster, tile, cells)
    if built.count >= booster.rules.min_samples_split:
        invoke(booster.scan, booster, desk, built, 0, tile, cells)
    if built.slot != NONE:
        copy(cells, booster.pool[built.slot * bins.n_words + first_word :], len(cells))
    if booster.derived == NONE:
        for word in range(0, len(cells), LANES):
            store(cells, word, longs(0))
        return
    derived = booster.nodes[booster.derived]
    remaining = booster.pool[derived.slot * bins.n_words + first_word :]
    for word in range(0, len(cells), LANES):
        store(remaining, word, load(remaining, word) - load(cells, word))
        store(cells, word, longs(0))
    invoke(booster.scan, booster, desk, derived, 1, tile, remaining[: len(cells)])


@helper
def _hand_on_bundles(bins: Bins, tile: int, cells: Int64s, members: Int64s) -> None:
    """Move the patterns' sums to the members. An empty lane offers no cut."""
    for index in range(bins.tiles[tile].first_link, bins.tiles[tile].stop_link):
        link = bins.links[index]
        store(members, link.target, load_pair(members, link.target) + load_pair(cells, link.source))
    for lane in range(LANES):
        if bins.lanes[tile * LANES + lane].feature == NONE:
            for key in range(bins.lanes[tile * LANES + lane].n_bins):
                store(cells, key * BIN_WORDS + 2 * lane, pair_of(0, 0))


@helper
def _fill_default_bins(booster: Booster, tile: int, cells: Int64s) -> None:
    node, low, high = booster.nodes[booster.current], longs(0), longs(0)
    for word in range(0, len(cells), BIN_WORDS):
        low, high = low + load(cells, word), high + load(cells, word + LANES)
    gradients, packed = unzip(low, high)
    for lane in range(LANES):
        word = booster.bins.lanes[tile * LANES + lane].default_bin * BIN_WORDS + 2 * lane
        cells[word] += node.gradient - lane_of(gradients, lane)
        cells[word + 1] += node.packed - lane_of(packed, lane)
