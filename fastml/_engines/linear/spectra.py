"""A design's squared singular values, largest first, and its singular vectors."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from fastml._core.memory import Floats
from fastml._core.rows import round_up
from fastml._engines.linear.design import Design
from fastml._engines.linear.factoring import TRUSTED, VANISHING, root_of
from fastml._engines.linear.least_squares import reduce_wide

_ROUGH_PASSES, _USUAL_PASSES, _MOST_PASSES = 6, 25, 2000
_BLOCKS_PER_RESTART, _BLOCKS_KEPT = 7, 2
_TINY_ANGLE = 1e-8  # Its square is lost in rounding.


def _leading(products: Floats, count: int) -> tuple[Floats, Floats]:
    """Return eigenvalues, and eigenvectors as rows."""
    size = len(products)
    if 0 < count <= size // 6:
        values, vectors = scipy.linalg.eigh(products, subset_by_index=(size - count, size - 1), check_finite=False)
    else:
        values, vectors = np.linalg.eigh(products)
    return np.maximum(values[::-1][:count], 0), vectors.T[::-1][:count].copy()  # BLAS takes no negative steps.


def _is_accurate(least: float, largest: float, squares: Floats, design: Design, error: float) -> bool:
    """`squares` are those that the products' errors are relative to."""
    if error > TRUSTED**2:
        return bool(least >= 1e-2 * squares.max())
    return least >= max(largest, squares.max()) * (TRUSTED / 1000 if design.is_float32 else TRUSTED)


def _polished(
    products: Floats, squares: Floats, vectors: Floats, ridge: float, measure: Callable[[Floats], Floats]
) -> tuple[Floats, Floats] | None:
    """Return all eigenpairs of the products, each accurate for its own size plus a ridge, or None if these can't be.

    All pairs of vectors turn at once by the tiny angles that Jacobi's method would find. That takes the largest
    values' rounding errors out of the small ones, for much less than a stable factorisation. Where the products'
    own rounding is too much, `measure` multiplies by them on the rows themselves.
    """
    if len(vectors) < len(products):
        return None
    inner, is_zero = vectors @ products @ vectors.T, np.zeros(len(vectors), bool)
    is_short = ~(inner.diagonal() + ridge > TRUSTED * (np.square(vectors) @ squares))
    if is_short.any():
        images, vectors = measure(vectors[is_short]), vectors.copy()
        own, mixes = np.linalg.eigh(images @ vectors[is_short].T)
        vectors[is_short] = mixes.T @ vectors[is_short]
        inner[is_short] = mixes.T @ images @ vectors.T
        inner[:, is_short] = inner[is_short].T
        blur = np.abs(own).max() * TRUSTED
        is_zero[is_short] = np.abs(own) + blur * 1e-9 < VANISHING**2 * (np.square(vectors[is_short]) @ squares)
        if not (is_zero[is_short] | (own > blur)).all():
            return None
    values, inner = np.where(is_zero, 0.0, inner.diagonal()), (inner + inner.T) / 2
    inner.flat[:: len(inner) + 1] = 0
    gaps, sizes, roots = values[:, None] - values, np.abs(inner), np.sqrt(values + ridge)
    turns = sizes < _TINY_ANGLE * np.abs(gaps)
    is_settled = sizes < np.where(turns, 1e-6, 1e-9) * roots * roots[:, None]  # Turning squares an error.
    if is_zero.any():
        is_settled |= (turns & (is_zero | is_zero[:, None])) | (is_zero & is_zero[:, None])
    if not is_settled.all():
        return None
    order = np.argsort(-values, kind="stable")
    return values[order].clip(0), (vectors + inner / np.where(turns, gaps, np.inf) @ vectors)[order]


def _svd(matrix: Floats, *, completes: bool) -> tuple[Floats, Floats, Floats]:
    """Pivoting grades the matrix. Where that is steep, Jacobi's method keeps the digits of tiny values and entries."""
    left, triangle, order = scipy.linalg.qr(matrix, mode="economic", pivoting=True)
    size, width = triangle.shape
    if abs(triangle.diagonal()[-1]) > 1e-6 * abs(triangle[0, 0]):
        inner, values, right = scipy.linalg.svd(triangle, completes)
    else:
        square = np.vstack([triangle, np.zeros((width - size, width))])
        values, inner, right, scales, _, _ = lapack.dgejsv(square, joba=0, jobr=0, jobp=0)
        inner, values, right = inner[:size, :size], values[:size] * (scales[0] / scales[1]), right.T
    return left @ inner, values**2, right[: None if completes else size, np.argsort(order)]


def by_columns(
    design: Design, count: int, ridge: float = 0.0, *, may_be_single: bool = False
) -> tuple[Floats, Floats, float]:
    """Return some values, their right vectors, and the sum of all values. A ridge excuses errors in small ones."""
    moments, error = design.moments(may_be_single=may_be_single)
    width = design.table.n_columns
    products, squares = moments.products[:width, :width], moments.squares[:width]
    # With the longest columns first, LAPACK tends to keep the digits of small values too.
    live = np.argsort(-squares, kind="stable")[: np.count_nonzero(squares)]
    values, vectors, total = np.zeros(count), np.zeros((count, width)), float(products.trace())
    n_live = min(count, len(live))
    if n_live:
        products = products.take(live, 0).take(live, 1)
        found, rows = _leading(products, n_live)
        if not _is_accurate(found[-1] + ridge, found[0], squares, design, error):
            if error > TRUSTED**2:
                return by_columns(design, count, ridge)

            def measure(some: Floats) -> Floats:
                whole = np.zeros((len(some), width))
                whole[:, live] = some
                return design.gradient(whole)[:, live]

            polished = _polished(products, squares[live], rows, ridge, measure)
            found, rows = polished or _svd(root_of(design, moments)[:, live], completes=True)[1:]
        values[: min(n_live, len(found))], vectors[:n_live, live] = found[:n_live], rows[:n_live]
    vectors[np.arange(n_live, count), np.flatnonzero(squares == 0)[: count - n_live]] = 1
    return values, vectors, total


def by_rows(
    design: Design, count: int, ridge: float = 0.0, *, may_be_single: bool = False
) -> tuple[Floats, Floats, Floats | None, float]:
    """Return up to `count` values, their left vectors, any right vectors that come with them, and the sum of all.

    Those that are left out are zero.
    """
    products, plain, error = design.row_products(may_be_single=may_be_single)
    count, total = min(count, len(products) - design.centres), float(products.trace())
    roots, squares = design.root_weights, plain.diagonal() * design.root_weights**2
    # The direction that centring removes is pushed below all others, so that it mixes with none.
    values, left = _leading(
        products - np.outer(roots, roots * (design.centres * squares.mean() / design.weight)), count
    )
    if not count or (values[0] > 0 and _is_accurate(values[-1] + ridge, values[0], squares, design, error)):
        return values, left, None, total
    if error > TRUSTED**2:
        return by_rows(design, count, ridge)
    tall, basis = reduce_wide(design)
    if not len(basis):
        return values[:0], left[:0], basis, total
    outer, values, inner = _svd(tall, completes=False)
    return values[:count], outer.T[:count], inner[:count] @ basis, total


def principal_axes(
    design: Design, count: int, new_random: Callable[[], np.random.RandomState], *, is_rough: bool
) -> tuple[Floats, Floats, float]:
    """Do as `by_columns` for any shape, in the cheapest way, and set the design's means.

    `is_rough` asks only for as much as randomised SVD gives.
    """
    table, side = design.table, min(design.table.n_rows, design.table.n_columns)
    block, n_passes = round_up(count + 8 * is_rough), _ROUGH_PASSES if is_rough else _USUAL_PASSES
    # In multiply-adds of the tile. LAPACK's reduction to tridiagonal form does a tenth as many per second.
    product_cost = table.n_cells**2 / max(table.n_rows, table.n_columns) * (0.5 if table.is_dense else 16)
    pass_cost = table.n_cells * (block + 8) * (2 if table.is_dense else 8) + 50 * table.n_columns * block**2 + 3e7
    if count and 4 * block < side and n_passes * pass_cost < product_cost + 7 * side**3:
        design.table = table.canonical()
        total = float(design.squares.sum())
        return *_iterate(design, count, block, new_random(), np.empty((0, table.n_columns)), is_rough), total
    if design.is_tall:
        return by_columns(design, count, may_be_single=True)
    values, left, right, total = by_rows(design, count, may_be_single=True)
    if right is None:
        design.squares  # noqa: B018  For the means.
        right = design.add_rows(left.T) if len(left) else np.empty((0, table.n_columns))
        right /= np.linalg.norm(right, axis=1, keepdims=True)
    if len(values) < count:
        right = np.vstack(
            [right, _orthonormal(new_random().normal(size=(count - len(values), table.n_columns)), right, right)]
        )
    return np.concatenate([values, np.zeros(count - len(values))]), right, total


def _orthonormal(rows: Floats, *others: Floats) -> Floats:
    """Return rows that span what these add to the others. Projecting is repeated until it cancels little."""
    rows = _whitened(rows / np.abs(rows).max(axis=1, keepdims=True).clip(1e-300))[0]
    for _ in range(4):
        for basis in others:
            rows = rows - rows @ basis.T @ basis if len(basis) else rows
        rows, least = _whitened(rows)
        if least > 0.5:
            break
    return rows


def _whitened(rows: Floats) -> tuple[Floats, float]:
    """For rows of about length 1. Also return the least squared length of a direction that was kept."""
    values, vectors = np.linalg.eigh(rows @ rows.T)
    kept = values > 1e-13 * values.max(initial=1)
    return (vectors[:, kept] / np.sqrt(values[kept])).T @ rows, values[kept].min(initial=1)


def _iterate(
    design: Design, count: int, block: int, random: np.random.RandomState, found: Floats, is_rough: bool
) -> tuple[Floats, Floats]:
    """Block Lanczos with thick restarts, beside the vectors already `found`."""
    width = design.table.n_columns
    unit = design.squares.max() or 1.0  # Residuals are squared once more.
    capacity, size, oldest = min(_BLOCKS_PER_RESTART * block, width - len(found)), 0, 0
    basis, projected = np.empty((capacity + block, width)), np.empty((capacity + block,) * 2)
    fresh, tol = _orthonormal(random.normal(size=(block, width)), found), 1e-6 if design.is_float32 else 1e-9
    for n_passes in range(1, _MOST_PASSES + 1):
        new = slice(size, size := size + len(fresh))
        basis[new], images = fresh, design.gradient(fresh) / unit
        projected[new, :size] = 0
        projected[new, oldest:size] = images @ basis[oldest:size].T
        values, mixes = _leading(projected[:size, :size], min(size, _BLOCKS_KEPT * block))
        if is_rough and n_passes >= _ROUGH_PASSES:
            break
        if len(found):
            images -= images @ found.T @ found
        images -= projected[new, oldest:size] @ basis[oldest:size]
        # Only the last block's images leave the basis, so they make up the residuals.
        residuals = np.vecdot(mixes[:count, new] @ (images @ images.T), mixes[:count, new])
        if (residuals <= np.square(tol * values[:count] + 1e-14 * values[0])).all():
            break
        fresh = _orthonormal(images, found, basis[:size])[: width - len(found) - size]
        if not len(fresh):
            break
        # A block's images reach back only to the block before it, unless directions were dropped or mixed.
        oldest = new.start if len(fresh) == block and size + block <= capacity else 0
        if size + len(fresh) > capacity:
            basis[: len(mixes)] = mixes @ basis[:size]
            size, mixes = len(mixes), np.eye(len(mixes))
            projected[:size, :size] = np.diag(values)
    values, vectors = values[:count] * unit, mixes[:count] @ basis[:size]
    n_good = int(np.count_nonzero(values >= 10 * TRUSTED * values[0]))
    if n_good == count or values[0] < 1e-40 * unit:
        return values, vectors
    # The rest drowned in the rounding errors of these, and are found again without them.
    more = _iterate(design, count - n_good, block, random, np.vstack([found, vectors[:n_good]]), is_rough)
    return np.concatenate([values[:n_good], more[0]]), np.vstack([vectors[:n_good], more[1]])
