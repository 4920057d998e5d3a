"""Least squares with any ridge: by the products of the columns or of the rows, or by conjugate gradients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

from fastml._core.memory import Floats
from fastml._engines.linear.design import Design, Solution
from fastml._engines.linear.factoring import Factor, cholesky, factorise, find_dependence, noise_of, root_of
from fastml._engines.linear.moments import MAX_SQUARE_SIDE
from fastml._engines.linear.products import product
from fastml._engines.linear.table import check_finite

_MOST_CORRECTIONS, _GENTLE_STEPS = 4, 1500
_SCALE_BAND = 300  # Without a ridge, only columns whose length is so many times off the usual one are rescaled.


class Spectrum(NamedTuple):
    """What a direct solver knows of the design without a ridge."""

    rank: int
    singular_values: Callable[[], Floats]  # Zeros may be left out.


def is_direct(design: Design) -> bool:
    """Whether products and their factor cost less than some fifty passes would."""
    table = design.table
    if design.is_sharded:
        return True
    if table.is_dense:
        return min(table.n_rows, table.n_columns) <= MAX_SQUARE_SIDE // 2
    if table.n_rows < table.n_columns:
        return table.n_rows * table.n_columns <= 1 << 20
    return table.n_cells**2 / table.n_rows / 2 + table.n_columns**3 / 150 < 100 * table.n_cells + 1e7


def solve_directly(design: Design, targets: Floats, ridges: Floats) -> tuple[Solution, Spectrum]:
    """There is a ridge for each column of targets."""
    coef, levels, spectrum = (_solve_tall if design.is_tall else _solve_wide)(design, targets, ridges)
    check_finite(coef)
    return Solution(coef, levels, design.origin), spectrum


def _count_corrections(design: Design, factor: Factor) -> int:
    """Each multiplies the error by the factor's."""
    counts = range(_MOST_CORRECTIONS)
    return next((count for count in counts if factor.error ** (count + 1) < _wanted_error(design)), _MOST_CORRECTIONS)


def _wanted_error(design: Design) -> float:
    return 1e-7 if design.is_float32 else 2e-12


def _solve_tall(
    design: Design, targets: Floats, ridges: Floats, may_be_single: bool = True
) -> tuple[Floats, Floats, Spectrum]:
    width, (moments, error) = design.table.n_columns, design.moments(targets, may_be_single=may_be_single)
    coef, levels = np.empty((len(ridges), width)), design.levels_of(targets) + moments.means[width:]
    for ridge in set(ridges.tolist()):
        factor, chosen = factorise(design, moments, ridge, error), ridges == ridge
        if factor is None:
            return _solve_tall(design, targets, ridges, False)
        some = factor.solve(moments.products[width:, :width][chosen])
        for _ in range(_count_corrections(design, factor)):
            change = factor.solve(design.error_gradient(some, targets, chosen, levels[chosen]) + ridge * some)
            some -= change
            # The factor's error is a bound. The first correction shows the real one.
            moved, size = (np.square(each) @ moments.squares[:width] for each in (change, some))
            if (10 * moved <= _wanted_error(design) * size).all() and error > 1e-12:
                break
        coef[chosen] = some
    root = factor.root  # type: ignore[union-attr]
    return coef, levels - coef @ design.means, Spectrum(factor.rank, lambda: scipy.linalg.svdvals(root()))  # type: ignore[union-attr]


def _solve_wide(
    design: Design, targets: Floats, ridges: Floats, may_be_single: bool = True
) -> tuple[Floats, Floats, Spectrum]:
    """The coefficients are a combination of the rows."""
    levels = design.mean_of(targets)
    roots, (products, plain, error) = design.root_weights, design.row_products(may_be_single=may_be_single)
    squares = plain.diagonal() * roots**2 + (roots**2 * design.mean_of(plain.diagonal()) if design.centres else 0)
    # Centring leaves one direction without length. No target has a part in it, so any length will do.
    filler = np.outer(roots, roots * (squares.mean() / design.weight)) if design.centres else 0.0
    coef, means, rank = np.empty((len(ridges), design.table.n_columns)), np.empty(len(ridges)), 0
    for ridge in set(ridges.tolist()):
        factor, chosen = cholesky(products + filler, squares, ridge, error), ridges == ridge
        if not (factor and factor.error < (1e-2 if error > 1e-12 else 1e-6)):
            return (
                _solve_wide(design, targets, ridges, False) if error > 1e-12 else _solve_copy(design, targets, ridges)
            )
        wanted = (targets - levels)[:, chosen] * roots[:, None]
        duals = factor.solve(wanted.T).T
        some = design.add_rows(duals)
        for _ in range(_count_corrections(design, factor)):
            scores = product(design.table, some, 0.0)
            change = factor.solve((wanted - (scores - design.mean_of(scores)) * roots[:, None] - ridge * duals).T).T
            duals, some = duals + change, some + design.add_rows(change)
        coef[chosen], rank = some, max(factor.rank - design.centres, 0)
        if error > 1e-12:
            means[chosen] = design.mean_of(product(design.table, some, 0.0))
        else:
            mixes = duals * roots[:, None]
            means[chosen] = design.mean_of(plain) @ (mixes - np.outer(roots**2 / design.weight, mixes.sum(axis=0)))

    def singular_values() -> Floats:
        return np.sqrt(np.maximum(scipy.linalg.eigvalsh(products)[::-1], 0)) * (np.arange(len(roots)) < rank)

    return coef, levels - means, Spectrum(rank, singular_values)


def reduce_wide(design: Design) -> tuple[Floats, Floats]:
    """Return a tall matrix of full rank and orthonormal rows, whose product is the design.

    QR with sorted rows and pivoted columns is accurate for rows of any sizes (Cox and Higham, 1998).
    """
    matrix = design.copy()
    lengths = np.linalg.norm(matrix, axis=0)
    order = np.argsort(-lengths, kind="stable")
    basis, triangle, pivots = scipy.linalg.qr(matrix[:, order].T, mode="economic", pivoting=True, overwrite_a=True)
    usual_size = np.median(np.hypot(lengths, design.origin * np.sqrt(design.weight)))
    noise = usual_size * np.sqrt(len(lengths) / len(matrix)) * (2e-7 if design.is_float32 else 1e-15)
    noise = min(noise, 1e-4 * np.median(lengths))
    used = np.linalg.norm(
        basis * lengths[order, None], axis=0
    )  # The lengths of the columns that a direction is made of.
    kept = np.abs(triangle.diagonal()) > np.maximum(noise, 1e-14 * used)
    return triangle[kept][:, np.argsort(pivots)].T, basis[np.argsort(order)][:, kept].T


def _solve_copy(design: Design, targets: Floats, ridges: Floats) -> tuple[Floats, Floats, Spectrum]:
    levels, (tall, basis) = design.mean_of(targets), reduce_wide(design)
    (n_rows, rank), coef = tall.shape, np.zeros((len(ridges), basis.shape[1]))
    for ridge in set(ridges.tolist()) if rank else ():
        left, triangle = scipy.linalg.qr(np.vstack([tall, np.sqrt(ridge) * np.eye(rank)]), mode="economic")
        wanted = left[:n_rows].T @ ((targets - levels)[:, ridges == ridge] * design.root_weights[:, None])
        coef[ridges == ridge] = scipy.linalg.solve_triangular(triangle, wanted).T @ basis
    return coef, levels - coef @ design.means, Spectrum(rank, lambda: scipy.linalg.svdvals(tall))


def solve_positive(design: Design, targets: Floats, ridges: Floats) -> Solution:
    """Keep all coefficients at zero or above, by Lawson and Hanson's method on a root of the products."""
    levels, width = design.mean_of(targets), design.table.n_columns
    if design.is_tall:
        moments, _ = design.moments(targets)
        root = root_of(design, moments)
        units = np.sqrt(np.where(moments.squares[:width] > 0, moments.squares[:width], 1))
        wanted = scipy.linalg.lstsq((root / units).T, moments.products[:width, width:] / units[:, None], 1e-12)[0]
    else:
        root, wanted = design.copy(), (targets - levels) * design.root_weights[:, None]
        check_finite(root)
    coef, squares = np.zeros((len(ridges), width)), np.square(root).sum(axis=0)
    noise = noise_of(design, squares)
    for row, ridge, column in zip(coef, ridges, wanted.T, strict=True) if len(root) else ():
        row[:] = _non_negative(root, column, np.full(width, ridge))
        used = np.flatnonzero(row)
        if not ridge and len(find_dependence(root[:, used], noise[used]).basic) < len(used):
            # Columns cancelled each other to fit their own rounding. A ridge of that size takes away the gain.
            row[:] = _non_negative(root, column, noise * squares)
    return Solution(coef, levels - coef @ design.means, design.origin)


def _non_negative(root: Floats, wanted: Floats, ridges: Floats) -> Floats:
    matrix = np.vstack([root, np.diag(np.sqrt(ridges))]) if ridges.any() else root
    lengths = np.linalg.norm(matrix, axis=0)
    lengths[lengths == 0] = 1
    padded = np.concatenate([wanted, np.zeros(len(matrix) - len(wanted))])
    return scipy.optimize.nnls(matrix / lengths, padded, maxiter=30 * len(ridges))[0] / lengths


def solve_iteratively(design: Design, targets: Floats, ridges: Floats, tol: float, max_iter: int | None) -> Solution:
    """Run conjugate gradients for all targets at once, until each gradient has shrunk to `tol` of its first size.

    Sizes are measured for columns of length 1. Rescaling the columns for the steps too makes these fewer, but without
    a ridge it changes which of many solutions is found.
    """
    levels, squares, ridges = design.mean_of(targets), design.squares, ridges[:, None]
    if not squares.any():
        return Solution(np.zeros((len(ridges), len(squares))), levels, design.origin)
    inverses = (squares > 0) / np.where(squares > 0, squares + ridges, 1)
    usual = np.median(squares[squares > 0])
    gentle = inverses * (squares + ridges).clip(usual / _SCALE_BAND**2, (usual + ridges) * _SCALE_BAND**2)
    scales = inverses if design.is_tall and ridges.all() else gentle
    slopes = design.add_rows((targets - levels) * design.root_weights[:, None])
    coef, directions, n_iter = np.zeros_like(slopes), slopes * scales, 0
    sizes, goals = _dots(slopes, directions), max(tol, 1e-14) ** 2 * _dots(slopes, slopes * inverses)
    check_finite(goals)
    most = 10 * min(design.table.n_rows, len(squares)) + 100 if max_iter is None else max_iter
    while (is_open := _dots(slopes, slopes * inverses) > goals).any() and n_iter < most:
        images = design.gradient(directions) + ridges * directions
        steps = is_open * sizes / np.where(is_open, _dots(directions, images), 1)
        coef += steps * directions
        slopes -= steps * images
        n_iter += 1
        if n_iter == _GENTLE_STEPS and scales is not inverses:  # Any solution is better than none.
            scales, directions = inverses, 0 * directions
        scaled, earlier = slopes * scales, sizes
        sizes = _dots(slopes, scaled)
        directions = scaled + is_open * sizes / np.where(is_open, earlier, 1) * directions
    return Solution(coef, levels - coef @ design.means, design.origin, n_iter, not is_open.any())


def _dots(left: Floats, right: Floats) -> Floats:
    return np.vecdot(left, right)[:, None]
