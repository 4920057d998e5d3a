"""The pass that scores each row, derives something from its scores, and adds the rows up weighted by that.

Each block of rows goes through all three steps while it is in the cache, so a gradient reads X once.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Float32s, Float64s, Int64s, Records, Routine, Struct, invoke
from fastml._core.rows import round_up
from fastml._core.simd import LANES, floats, padded, store
from fastml._core.threads import run_parallel
from fastml._engines.linear.blocks import Block, Source
from fastml._engines.linear.table import Table

LOSS, N_NEGATIVE, SLOPES = 0, 1, LANES  # Places in a shard's totals.
_BLOCK_CELLS, _SPARSE_ROWS = 1 << 10, 64


class Sweep(Struct):
    source: Source
    n_scores: int
    pitch: int  # Of a block's scores: 1, or whole vectors.
    depth: int  # Rows per block.
    n_shards: int
    blocks: Records[Block]
    score: Routine  # Each is `(sweep, block, first_row, n_rows)`. The first and the last may be unset.
    derive: Routine
    add_rows: Routine
    coef: Float64s  # As `score` wants them.
    single_coef: Float32s
    places: Int64s  # Where each column starts in them or in the sums, if it has a line per category.
    intercepts: Float64s
    sums: Float64s  # Per shard, as `add_rows` lays them out.
    totals: Float64s  # Per shard.
    targets: Float64s  # The rest is for `derive`. Empty spans stand for zeros, ones, and "not wanted".
    labels: Int64s
    weights: Float64s
    curvatures: Float64s
    parameter: float
    outputs: Float64s
    single_outputs: Float32s


def new_sweep(table: Table, n_scores: int, n_sums: int = 0, *, is_single: bool = False) -> Sweep:
    """Return a sweep without its routines. `n_sums` is the size of a shard's."""
    pitch = 1 if n_scores == 1 else round_up(n_scores) + (round_up(n_scores) & LANES) * is_single
    sweep = Sweep(source=table.source, n_scores=n_scores, pitch=pitch)
    cost = (1 + pitch / 16) * (1 if table.is_dense else 4)
    if not table.is_dense:
        sweep.depth = _SPARSE_ROWS
    elif n_scores > 1 or not table.source.row_bytes:
        sweep.depth = 64 if n_scores > 16 or table.n_columns < 128 else 32
    else:
        sweep.depth = max(_BLOCK_CELLS // table.n_columns & -LANES, LANES if table.n_columns < 8192 else 2)
    affordable = table.n_cells * (1 + pitch / 16) * 0.1 / max(n_sums, 1)  # Each shard's sums are cleared and added up.
    sweep.n_shards = table.count_shards(cost, min(affordable, table.n_rows / LANES))
    n_parts = min(table.n_threads, sweep.n_shards)
    sweep.blocks = table.new_blocks(n_parts, sweep.depth, n_scores=pitch, is_single=is_single)
    sweep.intercepts = np.zeros(round_up(pitch))
    sweep.totals = np.empty((sweep.n_shards, SLOPES + round_up(pitch) + 2 * LANES))
    if n_sums:
        sweep.sums = padded(sweep.n_shards * n_sums, np.float64)[:-LANES].reshape(sweep.n_shards, n_sums)
    return sweep


def run_sweep(sweep: Sweep) -> NDArray[Any]:
    """Return the totals."""
    run_parallel(_sweep_shards, sweep, len(sweep.blocks))
    return add_shards(sweep.totals)


def add_shards(sums: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return sums.sum(axis=0)


@kernel
def _sweep_shards(sweep: Sweep, part: int) -> None:
    source, block = sweep.source, sweep.blocks[part]
    n_sums, n_totals = len(sweep.sums) // sweep.n_shards, len(sweep.totals) // sweep.n_shards
    for shard in range(part, sweep.n_shards, len(sweep.blocks)):
        block.sums = sweep.sums[shard * n_sums : (shard + 1) * n_sums]
        block.totals = sweep.totals[shard * n_totals : (shard + 1) * n_totals]
        for span in (block.sums, block.totals):
            for index in range(0, len(span), LANES):
                store(span, index, floats(0.0))
        stop = source.n_rows * (shard + 1) // sweep.n_shards
        for first in range(source.n_rows * shard // sweep.n_shards, stop, sweep.depth):
            count = min(sweep.depth, stop - first)
            if block.read:
                invoke(block.read, source, block, first, count)
            for step in (sweep.score, sweep.derive, sweep.add_rows):
                if step:
                    invoke(step, sweep, block, first, count)
