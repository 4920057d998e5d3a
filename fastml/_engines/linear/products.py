"""A sweep's first and last step for linear models: rows times coefficients, and slopes times rows."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.blas import one_blas_thread
from fastml._core.density import is_small
from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Floats
from fastml._core.rows import fused, narrow, round_up, store_some
from fastml._core.simd import LANES, floats, load, padded, store, sum_of
from fastml._core.slicing import slices
from fastml._core.spans import prefetch
from fastml._core.threads import map_tasks
from fastml._core.tile import HEIGHT, new_tile, widths_for
from fastml._engines.linear import direct
from fastml._engines.linear.blocks import Block, entries_of, entry_at, fetch, sparse_dot, sparse_value
from fastml._engines.linear.sweeping import LOSS, Sweep, add_shards, new_sweep, run_sweep
from fastml._engines.linear.table import Table, check_finite

_MANY, _CACHED_CELLS = 128, 1 << 20
_FEW_COEFFICIENTS, _MANY_COEFFICIENTS, _MOST_TILED_COEFFICIENTS = 1 << 12, 1 << 18, 1 << 20
_PRODUCTS_WORTH_A_POOL = 1 << 25


def product(table: Table, coef: Floats, intercepts: Any, dtype: Any = np.float64, *, is_single: bool = False) -> Any:
    """Return `table @ coef.T + intercepts`. `is_single` lets a float32 table be multiplied in float32."""
    is_single = is_single and table.is_dense and table.X.dtype == np.float32 and len(coef) > LANES
    is_whole, X = table.rows is None and table.columns is None and table.threshold is None, table.X
    precision = np.float32 if is_single else np.float64
    allows_blas = table.is_dense and table.threshold is None and table.row_shifts is None
    if allows_blas and _is_mostly_set_up(table, coef, is_single):
        return _product_by_blas(table, coef, intercepts, dtype, precision)
    if is_whole and table.is_dense and is_small(X) and not direct.is_suitable(X, len(coef)):
        X = np.ascontiguousarray(X, np.float64)
    if is_whole and direct.is_suitable(X, len(coef)) and (table.row_shifts is None or direct.goes_by_column(X)):
        return direct.direct_product(X, coef, intercepts, table).astype(dtype, copy=False)
    if allows_blas and len(coef) >= _MANY and coef.size > _MOST_TILED_COEFFICIENTS:
        return _product_by_blas(table, coef, intercepts, dtype, precision)
    sweep = new_sweep(table, len(coef), is_single=is_single)
    set_coefficients(sweep, table, coef, intercepts, is_single=is_single)
    return write_scores(sweep, dtype)


def _is_mostly_set_up(table: Table, coef: Floats, is_single: bool) -> bool:
    """Whether laying out the coefficients for the tile would take longer than its products."""
    most_rows = _MANY if is_single or coef.size >= _MANY_COEFFICIENTS else 2 * LANES
    has_few_rows = LANES <= table.n_rows <= most_rows and table.n_cells <= _CACHED_CELLS
    return has_few_rows and len(coef) > 1 and coef.size >= _FEW_COEFFICIENTS


def _product_by_blas(table: Table, coef: Floats, intercepts: Any, dtype: Any, precision: Any) -> NDArray[Any]:
    """It cuts large operands to the cache in all three dimensions, which the tile doesn't."""
    scores, factors = np.empty((table.n_rows, len(coef)), dtype), coef.astype(precision, copy=False)
    intercepts, everything = np.zeros(len(coef)) + intercepts, slice(None)
    # Threads share the rows, or if those are few, the scores.
    pieces = [(rows, everything) for rows in _even_slices(table.n_rows, 2 * _MANY)]
    with np.errstate(all="ignore"):
        whole = table.copy(precision) if len(pieces) == 1 else None
    if whole is not None and table.n_rows * coef.size >= _PRODUCTS_WORTH_A_POOL:
        pieces = [(everything, chosen) for chosen in _even_slices(len(coef), _MANY)]

    def multiply(piece: tuple[slice, slice]) -> None:
        rows, chosen = piece
        with np.errstate(all="ignore"):
            some = (table.piece(rows).copy(precision) if whole is None else whole) @ factors[chosen].T
        check_finite(some)
        np.add(some, intercepts[chosen], out=scores[piece], casting="same_kind")

    with one_blas_thread():
        map_tasks(multiply, pieces, table.n_threads * (len(pieces) > 1))
    return scores


def _even_slices(length: int, longest: int) -> Iterator[slice]:
    """Their number is a power of two, which suits the usual numbers of cores."""
    return slices(length, 1, math.ceil(length / 2 ** ((length - 1) // longest).bit_length()))


def write_scores(sweep: Sweep, dtype: Any) -> NDArray[Any]:
    """Run a sweep that has its `score`, and return the scores, which must be finite."""
    scores = np.empty((sweep.source.n_rows, sweep.n_scores), dtype)
    setattr(sweep, "outputs" if scores.itemsize == 8 else "single_outputs", scores)
    sweep.derive = _write
    check_finite(run_sweep(sweep)[LOSS])
    return scores


def set_coefficients(sweep: Sweep, table: Table, coef: Floats, intercepts: Any, *, is_single: bool = False) -> None:
    """`coef` has a row per score. Dense rows meet them in panels as wide as the tile, and sparse ones by column."""
    (n_scores, n_columns), name = coef.shape, "single_coef" if is_single else "coef"
    width = widths_for(is_single)[1] if table.is_dense and n_scores > 1 else sweep.pitch
    n_panels = -(-n_scores // width)
    if name not in vars(sweep):
        setattr(sweep, name, padded(n_panels * n_columns * width, np.float32 if is_single else np.float64))
        many, one = (_MANY_SCORES[is_single], _one_score) if table.is_dense else (_sparse_scores, _sparse_score)
        sweep.score = one if n_scores == 1 else many
    for index, panel in enumerate(getattr(sweep, name)[:-LANES].reshape(n_panels, n_columns, width)):
        panel[:, : n_scores - index * width] = coef[index * width : (index + 1) * width].T
    sweep.intercepts[:n_scores] = intercepts


def new_gradient_sweep(table: Table, n_scores: int) -> Sweep:
    """Return a sweep that adds up the rows, each times what `derive` leaves in place of its scores."""
    n_lines, width = 1 if n_scores == 1 else round_up(n_scores), round_up(table.n_columns)
    sweep = new_sweep(table, n_scores, n_lines * width)
    many, one = (_add_by_many, _add_by_one) if table.is_dense else (_add_sparse_by_many, _add_sparse_by_one)
    sweep.add_rows = one if n_scores == 1 else many
    return sweep


def gradient_of(sweep: Sweep, table: Table) -> Floats:
    """Return the sums of such a sweep, with a row per score."""
    sums = add_shards(sweep.sums)
    by_score = sums.reshape(sweep.pitch, -1) if table.is_dense else sums.reshape(-1, sweep.pitch).T
    return by_score[: sweep.n_scores, : table.n_columns]


@kernel
def _write(sweep: Sweep, block: Block, first: int, count: int) -> None:
    """The total says whether all were finite. One score per row counts as one long row."""
    is_flat, total = sweep.pitch == 1, floats(0.0)
    n_lines, width = (1, count) if is_flat else (count, sweep.n_scores)
    for line in range(n_lines):
        for index in range(0, width, LANES):
            scores, place = load(block.scores, line * sweep.pitch + index), (first + line) * sweep.n_scores + index
            total += scores * 0.0
            if len(sweep.outputs):
                store_some(sweep.outputs, place, scores, width - index)
            else:
                store_some(sweep.single_outputs, place, narrow(scores), width - index)
    block.totals[LOSS] += sum_of(total)


@kernel
def _one_score(sweep: Sweep, block: Block, first: int, count: int) -> None:
    source, coef, size = sweep.source, sweep.coef, sweep.source.item_size
    is_stream = not (len(source.rows) or len(source.column_offsets))  # Then the next block is fetched line by line.
    if not is_stream:
        fetch(source, first + count, count, 0, 1)
    for i in range(0, count, 2):  # Two rows' chains of additions overlap.
        row, other = block.values[i * block.row_pitch :], block.values[min(i + 1, count - 1) * block.row_pitch :]
        sums, others, ahead = floats(0.0), floats(0.0), (first + count + i) * source.row_step * is_stream
        for column in range(0, source.n_columns, LANES):
            prefetch(source.memory, (ahead + column) * size * is_stream)
            prefetch(source.memory, (ahead + source.row_step + column) * size * is_stream)
            factors = load(coef, column)
            sums, others = fused(load(row, column), factors, sums), fused(load(other, column), factors, others)
        block.scores[i], block.scores[i + 1] = sum_of(sums) + sweep.intercepts[0], sum_of(others) + sweep.intercepts[0]


@kernel
def _add_by_one(sweep: Sweep, block: Block, _first: int, count: int) -> None:
    slopes, pitch = block.scores, block.row_pitch
    for column in range(0, sweep.source.n_columns, LANES):
        values, even, odd = block.values[column:], floats(0.0), floats(0.0)
        for i in range(0, count - 1, 2):
            even = fused(load(values, i * pitch), slopes[i], even)
            odd = fused(load(values, (i + 1) * pitch), slopes[i + 1], odd)
        if count & 1:
            even = fused(load(values, (count - 1) * pitch), slopes[count - 1], even)
        store(block.sums, column, load(block.sums, column) + (even + odd))


@helper
def start_scores(sweep: Sweep, block: Block, count: int) -> None:
    for i in range(count):
        for index in range(0, sweep.pitch, LANES):
            store(block.scores, i * sweep.pitch + index, load(sweep.intercepts, index))


@kernel
def clear_scores(sweep: Sweep, block: Block, first: int, count: int) -> None:
    if block.read:
        fetch(sweep.source, first + count, count, 0, 1)
    for index in range(0, count * sweep.pitch, LANES):
        store(block.scores, index, floats(0.0))


def _scorer(is_single: bool) -> Kernel:
    tile, wide = new_tile(is_single), widths_for(is_single)[1]

    @helper
    def multiply(sweep: Sweep, block: Block, values: Any, coef: Any, first: int, count: int) -> None:
        depth, n_tiles = sweep.source.n_columns, -(-count // HEIGHT)
        for index in range(0, sweep.n_scores, wide):
            for i in range(0, count, HEIGHT):
                if index == 0:
                    fetch(sweep.source, first + count, count, i // HEIGHT, n_tiles)
                out, left = (block.scores[i * sweep.pitch + index :], sweep.pitch), values[i * block.row_pitch :]
                tile(out, (left, 1, block.row_pitch), (coef[index * depth :], wide), depth, sweep.n_scores - index)

    def many_scores(sweep: Sweep, block: Block, first: int, count: int) -> None:
        start_scores(sweep, block, round_up(count))
        if is_single:
            multiply(sweep, block, block.singles, sweep.single_coef, first, count)
        else:
            multiply(sweep, block, block.values, sweep.coef, first, count)

    return Kernel(many_scores, variant=str(is_single))


_MANY_SCORES = [_scorer(False), _scorer(True)]
_tile, _WIDE = new_tile(False), widths_for(False)[1]


@kernel
def _add_by_many(sweep: Sweep, block: Block, _first: int, count: int) -> None:
    width = round_up(sweep.source.n_columns)
    for column in range(0, width, _WIDE):
        for index in range(0, sweep.n_scores, HEIGHT):
            left, right = (block.scores[index:], sweep.pitch, 1), (block.values[column:], block.row_pitch)
            _tile((block.sums[index * width + column :], width), left, right, count, width - column)


@kernel
def _sparse_score(sweep: Sweep, block: Block, first: int, count: int) -> None:
    for i in range(count):
        block.scores[i] = sparse_dot(sweep.source, first + i, sweep.coef) + sweep.intercepts[0]


@kernel
def _add_sparse_by_one(sweep: Sweep, block: Block, first: int, count: int) -> None:
    for i in range(count):
        (start, stop), slope = entries_of(sweep.source, first + i), block.scores[i]
        for entry in range(start, stop):
            block.sums[sweep.source.columns[entry]] += entry_at(sweep.source, entry) * slope


@kernel
def _sparse_scores(sweep: Sweep, block: Block, first: int, count: int) -> None:
    for i in range(count):
        start, stop = entries_of(sweep.source, first + i)
        for index in range(0, sweep.pitch, LANES):
            sums, coef = load(sweep.intercepts, index), sweep.coef[index:]
            for entry in range(start, stop):
                factors = load(coef, sweep.source.columns[entry] * sweep.pitch)
                sums = fused(factors, sparse_value(sweep.source, entry), sums)
            store(block.scores, i * sweep.pitch + index, sums)


@kernel
def _add_sparse_by_many(sweep: Sweep, block: Block, first: int, count: int) -> None:
    for i in range(count):
        start, stop = entries_of(sweep.source, first + i)
        for index in range(0, sweep.pitch, LANES):
            slopes, sums = load(block.scores, i * sweep.pitch + index), block.sums[index:]
            for entry in range(start, stop):
                place = sweep.source.columns[entry] * sweep.pitch
                store(sums, place, fused(slopes, entry_at(sweep.source, entry), load(sums, place)))
