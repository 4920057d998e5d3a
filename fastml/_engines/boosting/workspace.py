"""Allocating all that a booster's kernels use, and picking their routines."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.losses import Loss
from fastml._core.memory import as_records
from fastml._core.ordering import new_heap, new_sorter, radix_sort
from fastml._core.simd import LANES, padded
from fastml._core.team import new_team
from fastml._engines.boosting import categories, growing, histograms, leaves, lists, refining, slabs
from fastml._engines.boosting.cells import BOUNDED, PENALISED, PLAIN
from fastml._engines.boosting.columns import Rows
from fastml._engines.boosting.gradients import UPDATERS
from fastml._engines.boosting.restricting import restrict
from fastml._engines.boosting.scanning import SCANNERS
from fastml._engines.boosting.state import (
    BIN_WORDS,
    FEW_ROWS,
    GATHERED_ROWS,
    NONE,
    SLAB_TILES,
    Bins,
    Booster,
    Desk,
    Findings,
    Node,
    Output,
    Rules,
    Scales,
    Scores,
    Shard,
    Stretch,
)
from fastml._engines.trees.category_sets import ALWAYS_BITS_UP_TO
from fastml._engines.trees.store import NODE

_CELLS_WORTH_A_TEAM = 1 << 12
_EVEN_WEIGHTS = 16
_POOL_BYTES = 1 << 27
_SHARDS, _SHARD_ROWS = 32, (4096, 32768)  # So many shards, if their size is then in this range.


@dataclasses.dataclass
class Task:
    """What to fit. Targets and weights are in the order of `rows`, and weights are positive."""

    rows: Rows
    targets: NDArray[Any]
    weights: NDArray[np.float64] | None
    is_categorical: NDArray[np.bool_]
    directions: NDArray[Any]
    loss: Loss
    quantile: float  # Of the quantile loss, or of the errors at which Huber's turns linear.
    n_columns: int  # Scores per row.
    max_bins: int
    subsample: float
    needs_loss: bool


def new_booster(task: Task, bins: Bins, rules: Rules, n_threads: int, n_counted: int) -> Booster:
    """Return one that lacks its desks and the space to search in. `n_counted` rows are trained on, here or not."""
    booster = Booster(bins=bins, rules=rules, scales=Scales(), scores=_new_scores(task, rules, n_counted))
    booster.team = new_team(n_threads if bins.n_rows * bins.cells_per_row > _CELLS_WORTH_A_TEAM else 1, booster)
    _add_rows(booster, len(task.rows), n_counted, task.subsample)
    booster.nodes = np.empty(2 * rules.max_leaves - 1, Node.dtype())
    booster.stretches = np.zeros(booster.n_lists * len(booster.nodes), Stretch.dtype())
    booster.set_words = math.ceil(_most_categories(bins) / 64)
    booster.goes_left = np.zeros(max(_most_categories(bins), 256), np.uint8)
    _pick_routines(booster, task)
    return booster


def _most_categories(bins: Bins) -> int:
    return int(bins.lanes["n_bins"][bins.lanes["is_categorical"]].max(initial=0))


def _padded_copy(values: NDArray[Any]) -> NDArray[np.float64]:
    result = padded(len(values), np.float64)
    result[: len(values)] = values
    return result


def _new_scores(task: Task, rules: Rules, n_counted: int) -> Scores:
    n_training, pitch = task.rows.n_training, (len(task.rows) // LANES + 2) * LANES
    has_curvature = task.loss.has_curvature
    has_pairs = task.weights is not None or (has_curvature and not rules.is_classic)
    weights = np.ones(1) if task.weights is None else task.weights[:n_training]
    # Only probabilities' derivatives are bounded. Uneven weights would leave the light rows too few bits.
    is_even = task.loss.name in ("binomial", "multinomial") and weights.max() <= _EVEN_WEIGHTS * weights.min()
    return Scores(
        targets=_padded_copy(task.targets),
        weights=np.empty(0) if task.weights is None else _padded_copy(task.weights),
        raw=padded(task.n_columns * pitch - LANES, np.float64).reshape(-1, pitch),
        pitch=pitch,
        n_columns=task.n_columns,
        parameter=task.quantile,
        needs_loss=task.needs_loss,
        normalisers=padded(n_training if task.n_columns > 1 else 0, np.float64),
        pairs=padded((n_training << has_pairs) + LANES, np.float64),
        pair_shift=int(has_pairs),
        bound=weights.max() if is_even and n_counted > FEW_ROWS and not rules.is_classic else 0.0,
        hessians=padded(n_training, np.float64) if rules.is_classic and has_curvature else np.empty(0),
        total=Shard(),
    )


def _add_rows(booster: Booster, n_rows: int, n_counted: int, subsample: float) -> None:
    """Cut the rows into shards, by rules that don't involve the number of threads."""
    n_training = booster.bins.n_rows
    # Each node has a stretch in each shard, so trees with very many nodes get few shards.
    size = max(min(max(n_counted // _SHARDS, _SHARD_ROWS[0]), _SHARD_ROWS[1]), 4 * booster.rules.max_leaves)
    n_shards = math.ceil(n_training / size)
    n_shards += n_shards % 2 and n_shards > 1
    size = math.ceil(n_training / n_shards / LANES) * LANES
    bounds = np.concatenate([np.arange(0, n_training, size), np.arange(n_training, n_rows, size), [n_rows]])
    shards = np.zeros(len(bounds) - 1, Shard.dtype())
    shards["start"], shards["stop"], shards["n_drawn"] = bounds[:-1], bounds[1:], np.diff(bounds)
    booster.n_training_shards = n_shards = math.ceil(n_training / size)
    shards["n_drawn"][:n_shards] = np.diff(bounds[: n_shards + 1] * max(1, int(subsample * n_training)) // n_training)
    booster.shards, booster.rows = shards, padded(n_rows, np.int32)
    booster.n_lists = len(shards) + (n_shards if subsample < 1 else 0)


def add_tree_space(booster: Booster) -> None:
    """Size everything for the worst case: the system supplies only the pages that get used."""
    bins, n_leaves = booster.bins, booster.rules.max_leaves
    n_nodes, n_found = 2 * n_leaves - 1, 2 * len(bins.lanes)
    most_categories, booster.heap, booster.leaves = _most_categories(bins), new_heap(n_leaves), np.empty(n_leaves, "i4")
    booster.category_sets = np.empty(n_nodes * booster.set_words, np.int64)
    booster.findings = Findings(
        gains=padded(n_found, np.float64),
        sides=np.empty(2 * len(bins.edges) if most_categories else 0, np.uint8),
        **{name: padded(n_found, np.int64) for name in ("cuts", "gradients", "packed")},
    )
    # Keeping a histogram pays once adding up half of the node's rows would cost more than it.
    booster.pool_rows = max(1, int(bins.n_words / max(bins.cells_per_row, 1)))
    affordable = max(_POOL_BYTES // (8 * bins.n_words + 1), 4)
    booster.free_slots = np.empty(min(n_leaves, bins.n_rows // booster.pool_rows + 1, affordable), np.int32)
    booster.pool = padded(len(booster.free_slots) * bins.n_words, np.int64)
    last_bins = (bins.lanes["first_bin"] + bins.lanes["n_bins"] - 1)[bins.lanes["is_categorical"]]
    longest_set = min(most_categories, int(bins.edges[last_bins].max(initial=0)) // 32)  # As a list, or as bits.
    booster.output = Output(
        nodes=np.empty(n_nodes, NODE),
        values=np.empty((n_nodes, 1)),
        counts=np.empty(n_nodes, np.int32),
        weights=np.empty(n_nodes),
        impurities=np.empty(n_nodes),
        categories=np.empty(most_categories and n_leaves * (longest_set + ALWAYS_BITS_UP_TO + 2), np.int32),
    )


def new_desks(booster: Booster, count: int, shard_size: int) -> NDArray[Any]:
    return as_records([_new_desk(booster, shard_size) for _ in range(count)])


def _new_desk(booster: Booster, shard_size: int) -> Desk:
    bins, n_bins = booster.bins, len(booster.goes_left)
    ends = np.append(bins.tiles["first_word"], bins.n_words)
    bands = vars(bins).get("bands", ())
    n_cells = max(
        [SLAB_TILES * 256 * BIN_WORDS, *(ends[each["stop_tile"]] - ends[each["first_tile"]] for each in bands)]
    )
    n_found = bins.n_rows if booster.rules.is_classic else 0
    return Desk(
        cells=padded(n_cells, np.int64),
        member_cells=padded((ends[bins.tiles["stop_member"]] - ends[bins.tiles["first_member"]]).max(initial=0), "i8"),
        narrow=padded(SLAB_TILES * 256 * LANES, np.int64),
        partial=padded(bins.n_words, np.int64),
        rows=padded(min(shard_size + GATHERED_ROWS, max(bins.n_rows, shard_size)) + 2 * LANES, np.int32),
        bits=np.empty(shard_size // LANES + 1, np.uint8),
        values=padded(max(shard_size, n_bins), np.float64),
        scattered=np.zeros(shard_size),
        sorter=new_sorter(n_bins),
        found_rows=np.empty(n_found, np.int32),
        found_values=np.empty(n_found),
    )


def _pick_routines(booster: Booster, task: Task) -> None:
    bins, rules, lanes = booster.bins, booster.rules, booster.bins.lanes
    booster.update, booster.plant, booster.divide = UPDATERS[task.loss.name], lists.plant, lists.divide
    booster.examine, booster.finish = growing.examine, leaves.finish
    booster.add_rows, booster.add_slab, booster.search = histograms.add_rows, slabs.add_slab, histograms.search
    booster.scan = SCANNERS[BOUNDED if task.directions.any() else PENALISED if rules.l2 else PLAIN]
    booster.search_tile = histograms.search_tile
    if "bands" in vars(bins):
        booster.add_band = histograms.add_band
    if (lanes["keys_start"][lanes["feature"] != NONE] == NONE).any():
        booster.load_values = lists.load_values
    if booster.set_words:
        booster.search_categories, booster.store_categories = categories.search_categories, leaves.store_categories
        booster.sort = radix_sort
    is_drawn = rules.feature_fraction < 1 or 0 < rules.max_features < bins.n_features
    if is_drawn or rules.max_path_features or "group_starts" in vars(rules):
        booster.restrict, booster.is_allowed = restrict, np.empty(bins.n_features, np.uint8)
    if rules.is_classic:
        booster.collect, booster.refine, booster.window = refining.collect, refining.refine, new_heap(bins.n_rows)
        # A step for one class of many also moves the others' probabilities (Friedman, 2001).
        booster.leaf_factor = (task.n_columns - 1) / task.n_columns or 1.0
    if rules.is_classic or task.weights is not None or not task.loss.is_smooth:
        booster.measure_leaves = leaves.measure_leaves
    if not task.loss.is_smooth:
        booster.fit_quantile, booster.is_huber = leaves.fit_quantile, task.loss.name == "huber"
        booster.quantile = task.quantile if task.loss.name == "quantile" else 0.5
        booster.residuals, booster.residual_weights = np.empty((2, bins.n_rows))
