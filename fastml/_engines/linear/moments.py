"""The weight, means and centred products of a table's columns, from one pass."""

from typing import Any, NamedTuple, Self

import numpy as np

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Float64s, Floats, Records, Routine, Struct, invoke
from fastml._core.simd import LANES, padded
from fastml._core.spans import prefetch
from fastml._core.threads import batches, part_bounds, run_parallel
from fastml._core.tile import HEIGHT, new_tile, widths_for
from fastml._engines.linear.blocks import Block, Source, entries_of, entry_at, fetch, or_else, place_of
from fastml._engines.linear.table import Table, Weights, check_finite

MAX_SQUARE_SIDE = 1 << 15
_MOST_SHARD_CELLS = 1 << 21  # Of all shards' sums.
_FIRST_CALL_COST = 1 << 32
_WIDEST_PREFETCHED = 400  # A wider block would push the current one out of the cache.
_WIDEST_CACHED = 160  # Wider sums are out of it by the time that they are added to again.
_BAND_BYTES = 3 << 16


class Moments(NamedTuple):
    """Of the table's columns, and then the targets'."""

    weight: float
    means: Floats  # Zeros if nothing was centred.
    products: Floats
    squares: Floats  # About the table's origin. The products' rounding errors are relative to these.

    def merged(self, other: Self) -> Moments:
        """Return the moments of both tables' rows together (Chan, Golub and LeVeque, 1979)."""
        weight, gaps = self.weight + other.weight, other.means - self.means
        share = other.weight / weight if weight else 0.0
        products = self.products + other.products + np.outer(gaps, gaps * (self.weight * share))
        return Moments(weight, self.means + gaps * share, products, self.squares + other.squares)


class _Job(Struct):
    source: Source
    targets: Float64s
    levels: Float64s  # Are subtracted from them.
    n_targets: int
    width: int  # With the targets, and a column of ones that gives the sums.
    pitch: int
    depth: int  # Rows per block.
    band: int  # So many of its columns stay in the cache, while all before them stream past.
    n_shards: int
    n_stripes: int  # Threads that share a shard take a stripe of its sums each.
    first_block: int  # Within each shard.
    stop_block: int
    blocks: Records[Block]
    add_block: Routine
    sums: Float64s  # Per shard, at least the lower triangle.


def moments_of(
    table: Table,
    weights: Weights,
    targets: Floats | None = None,
    levels: Any = 0.0,
    *,
    centres: bool = True,
    is_single: bool = False,
) -> Moments:
    """`is_single` multiplies a table of floats in float32, within blocks. That is twice as fast, and good to 1e-7."""
    table, n_targets = table.canonical(), 0 if targets is None else targets.shape[1]
    size, (narrow, wide) = table.n_columns + n_targets, widths_for(is_single)
    if size > MAX_SQUARE_SIDE:
        raise ValueError(f"This needs a square matrix of {size} rows, but at most {MAX_SQUARE_SIDE} are supported.")
    pitch, depth = size + 1 + -(size + 1) % narrow, (64 if size < 96 else 128 if size < 1024 else 256) << is_single
    cost = 1 + (size if table.is_dense else 16 * table.n_cells / table.n_rows) / 32
    n_shards = table.count_shards(cost, min(_MOST_SHARD_CELLS / pitch**2, table.n_rows / (2 * max(depth, size))))
    n_parts = min(table.n_threads, table.count_shards(cost, np.inf))
    job = _Job(source=table.source, n_targets=n_targets, width=size + 1, pitch=pitch, depth=depth, n_shards=n_shards)
    job.n_stripes, job.sums = -(-n_parts // n_shards), padded(n_shards * pitch * pitch, np.float64)
    job.band = max(_BAND_BYTES // (depth * (4 if is_single else 8)) & -wide, wide)
    job.add_block = _ADDERS[is_single] if table.is_dense else _add_sparse_rows
    if targets is not None:
        job.targets, job.levels = np.ascontiguousarray(targets), np.zeros(n_targets) + levels
    scales: dict[str, Any] = {} if weights is None else {"row_scales": np.sqrt(weights)}
    job.blocks = table.new_blocks(n_parts, depth, width=pitch, panel=wide, is_single=is_single, **scales)
    n_blocks = -(-table.n_rows // (n_shards * depth))
    block_cost = n_shards * depth * cost * table.n_cells / table.n_rows
    for job.first_block, job.stop_block in batches(0, n_blocks, int(_FIRST_CALL_COST / 16 / block_cost) + 1):
        run_parallel(_add_shards, job, n_parts)
    products, (means, squares) = np.empty((size, size)), np.zeros((2, size))
    weight = _gather(job, centres, products, means, squares)
    check_finite(squares)
    return Moments(weight, means, products, squares)


@kernel
def _add_shards(job: _Job, part: int) -> None:
    block, n_rows = job.blocks[part], job.source.n_rows
    for task in range(part, job.n_shards * job.n_stripes, len(job.blocks)):
        shard = task % job.n_shards
        start, stop = part_bounds(n_rows, shard, job.n_shards)
        block.sums = job.sums[shard * job.pitch * job.pitch :]
        for first in range(
            start + job.first_block * job.depth, min(start + job.stop_block * job.depth, stop), job.depth
        ):
            invoke(job.add_block, job, block, first, min(job.depth, stop - first), task // job.n_shards)


@helper
def _extra(job: _Job, row: int, index: int) -> float:
    """Return a row's value in a column past the table's own."""
    return job.targets[row * job.n_targets + index] - job.levels[index] if index < job.n_targets else 1.0


def _adder(is_single: bool) -> Kernel:
    tile, wide = new_tile(is_single), widths_for(is_single)[1]

    @helper
    def add_panels(job: _Job, block: Block, values: Any, first: int, count: int, stripe: int) -> None:
        source, pitch, n_panels = job.source, job.pitch, -(-job.width // wide)
        for index in range(job.n_targets + 1):
            place = place_of(block, source.n_columns + index)
            for i in range(count):
                values[place + i * wide] = _extra(job, first + i, index) * or_else(block.row_scales, first + i, 1.0)
        n_done, n_tiles = 0, n_panels * -(-job.width // HEIGHT) - n_panels * (n_panels - 1) // 2 * wide // HEIGHT
        for top in range(0, job.width, job.band):
            stop = min(top + job.band, job.width)
            for start in range(stripe * wide, stop, job.n_stripes * wide):
                for row in range(max(start, top), stop, HEIGHT):  # Tiles are wide, so this triangle wastes less.
                    sums, left = block.sums[row * pitch + start :], (values[place_of(block, row) :], wide, 1)
                    if job.width <= _WIDEST_PREFETCHED:
                        fetch(source, first + count, count, min(n_done, n_tiles - 1), n_tiles)
                    for i in range(HEIGHT * (job.width > _WIDEST_CACHED)):
                        for column in range(0, wide, LANES):
                            prefetch(sums, i * pitch + column)
                    tile((sums, pitch), left, (values[place_of(block, start) :], wide), count, row + HEIGHT - start)
                    n_done += 1

    def add_block(job: _Job, block: Block, first: int, count: int, stripe: int) -> None:
        invoke(block.read, job.source, block, first, count)
        if is_single:
            add_panels(job, block, block.singles, first, count, stripe)
        else:
            add_panels(job, block, block.values, first, count, stripe)

    return Kernel(add_block, variant=str(is_single))


_ADDERS = [_adder(False), _adder(True)]


@kernel
def _add_sparse_rows(job: _Job, block: Block, first: int, count: int, stripe: int) -> None:
    source, width = job.source, job.source.n_columns
    for row in range(first, first + count):
        (start, stop), scale = entries_of(source, row), or_else(block.row_scales, row, 1.0)
        for entry in range(start, stop + job.n_targets + 1):
            column = source.columns[entry] if entry < stop else width + entry - stop
            if job.n_stripes == 1 or column % job.n_stripes == stripe:
                value = entry_at(source, entry) if entry < stop else _extra(job, row, entry - stop)
                sums, factor = block.sums[column * job.pitch :], value * scale * scale
                for other in range(start, min(entry + 1, stop)):
                    sums[source.columns[other]] += factor * entry_at(source, other)
                for index in range(entry + 1 - stop):
                    sums[width + index] += factor * _extra(job, row, index)


@helper
def _total(job: _Job, row: int, column: int) -> float:
    total = 0.0
    for shard in range(job.n_shards):
        total += job.sums[(shard * job.pitch + row) * job.pitch + column]
    return total


@kernel
def _gather(job: _Job, centres: bool, products: Float64s, means: Float64s, squares: Float64s) -> float:
    """Add up the shards, centre, and fill in the upper triangle; return the weight."""
    size = job.width - 1
    weight = _total(job, size, size)
    for row in range(size):
        squares[row], means[row] = _total(job, row, row), _total(job, size, row) / weight if centres and weight else 0.0
    for first in range(0, size, 16):  # A band at a time, so that the mirrored writes share cache lines.
        for row in range(first, size):
            for column in range(first, min(first + 16, row + 1)):
                product = _total(job, row, column) - means[row] * weight * means[column]
                products[row * size + column] = products[column * size + row] = product
    return weight
