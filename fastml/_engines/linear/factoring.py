"""Factors of a design's products that don't square its condition number.

The products are formed once, quickly, with errors relative to the columns' lengths. If Cholesky's factor shows that
these matter little, it serves. Otherwise the few directions in which the design is short are measured again on the
rows themselves, which is as accurate as a QR factorisation and costs one more pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import NDArray
from scipy.linalg import blas, lapack

from fastml._core.memory import Floats
from fastml._engines.linear.design import Design
from fastml._engines.linear.moments import Moments

TRUSTED = 1e-6  # Eigenvalues of float64 products above this share of the largest have ten digits.
VANISHING = 1e-13  # A combination of columns of length 1 that is shorter counts as zero.
_NOISE_RANGE = 1e-12, 1e-4  # For the share of a column that may be rounding.
_MOST_ROUNDS = 3


class Factor(NamedTuple):
    """Solves the normal equations, with any ridge."""

    solve: Callable[[Floats], Floats]  # Takes and returns rows.
    error: float  # A solution's, relative.
    rank: int
    root: Callable[[], Floats]  # Returns R, with RᵀR the products. Any ridge is included only for a full rank.


def cholesky(products: Floats, squares: Floats, ridge: Any, error: float) -> Factor | None:
    """`squares` and `error` tell the products' rounding errors. Columns without squares or ridge get zeros."""
    size, units = len(products), np.sqrt(squares + ridge)
    is_dead = units == 0
    units[is_dead] = 1
    scaled = products / units
    scaled /= units[:, None]
    scaled.flat[:: size + 1] += ridge / units**2 + is_dead
    upper, failure = lapack.dpotrf(scaled.T, overwrite_a=True)
    least = 0.0 if failure else lapack.dpocon(upper, 1.0)[0] if error else 1.0
    if not least > 0:
        return None
    inverse_units = ~is_dead / units

    def solve(rows: Floats) -> Floats:
        if len(rows) == 1:  # LAPACK would copy the factor for this.
            return blas.dtrsv(upper, blas.dtrsv(upper, rows[0] * inverse_units, trans=1))[None] * inverse_units
        return lapack.dpotrs(upper, (rows * inverse_units).T, overwrite_b=True)[0].T * inverse_units

    return Factor(solve, error / least, size - int(is_dead.sum()), lambda: (upper * units)[~is_dead])


def factorise(design: Design, moments: Moments, ridge: float, error: float) -> Factor | None:
    """Return None if these moments are too coarse, which float64 ones never are."""
    width = design.table.n_columns
    factor = cholesky(moments.products[:width, :width], moments.squares[:width], ridge, error)
    if error > TRUSTED**2:
        return factor if factor and factor.error < 1e-2 else None
    noise = noise_of(design, moments.squares, ridge)
    if factor and error / factor.error > max(1e-10, 10 * noise.max() ** 2):
        return factor
    return _factorise_by_rank(root_of(design, moments), noise, ridge)


def noise_of(design: Design, squares: Floats, ridge: float = 0.0) -> Floats:
    """Return the share of each column's length that the rounding of its values can make up.

    Under a ridge the answer is unique, and even float32's rounding is data.
    """
    squares = squares[: len(design.origin)]
    of_sums, of_values = (1e-6, 6e-8) if design.is_float32 and not ridge else (2e-15, 1e-15)
    sizes = np.abs(design.origin) * np.sqrt(design.weight) / np.where(squares > 0, np.sqrt(squares), np.inf)
    return (of_sums + of_values * sizes).clip(*_NOISE_RANGE)


def root_of(design: Design, moments: Moments) -> Floats:
    """Return R, with RᵀR the design's products, but for changes to its columns like those that QR would make."""
    width = design.table.n_columns
    factor = cholesky(moments.products[:width, :width], moments.squares[:width], 0.0, 1.0)
    if factor and factor.error < 1 / TRUSTED:
        return factor.root()
    live = np.flatnonzero(moments.squares[:width])
    units = np.sqrt(moments.squares[live])
    gram = moments.products[np.ix_(live, live)] / np.outer(units, units)
    squares, vectors = scipy.linalg.eigh(gram, driver="evd", check_finite=False)
    # The design times each row of `basis` gives columns at right angles, with these `squares`. `inverse` undoes that.
    basis, inverse = np.zeros((2, len(live), width))
    basis[:, live], inverse[:, live] = vectors.T / units, vectors.T * units
    is_unsure = squares < TRUSTED * squares.max(initial=1)
    for _ in range(_MOST_ROUNDS):
        if not is_unsure.any():
            break
        gram = np.diag(squares)
        gram[is_unsure] = measured = design.gradient(basis[is_unsure]) @ basis.T
        gram[:, is_unsure], own = measured.T, measured[:, is_unsure]
        # Of the two measurements of a product, that of the shorter direction has the smaller error.
        gram[np.ix_(is_unsure, is_unsure)] = np.where(own.diagonal()[:, None] <= own.diagonal(), own, own.T)
        order, squares, mixes = _eliminate(gram)
        basis = scipy.linalg.solve_triangular(mixes, basis[order], trans="T", unit_diagonal=True, check_finite=False)
        inverse, before = mixes @ inverse[order], gram.diagonal()[order]
        is_unsure = (squares < TRUSTED * before) & (before > VANISHING**2)
    return (np.sqrt(squares.clip(0))[:, None] * inverse)[squares > VANISHING**2]


def _eliminate(gram: Floats) -> tuple[NDArray[np.intp], Floats, Floats]:
    """Return an order, squares D and a unit triangle U, such that UᵀDU is the matrix in that order.

    Each direction loses its parts along longer ones. Turning both would carry the shorter's errors into the longer.
    """
    upper, order, rank, _ = lapack.dpstrf(gram, tol=VANISHING**2)
    lengths, mixes = upper.diagonal()[:rank], np.eye(len(gram))
    mixes[:rank] = np.triu(upper[:rank]) / lengths[:, None]
    return order - 1, np.append(lengths**2, np.zeros(len(gram) - rank)), mixes


class Dependence(NamedTuple):
    """Which columns are a basis for all, and how to spread their coefficients over all at the least norm."""

    basic: NDArray[np.intp]
    triangle: Floats  # R of the basic columns.
    spread: Floats  # A row per basic column.


def find_dependence(root: Floats, noise: Floats) -> Dependence:
    """Columns are compared in units of their own noise, so their units don't matter."""
    lengths = np.linalg.norm(root, axis=0)
    live = np.flatnonzero(lengths)
    if not len(live):
        return Dependence(live, np.empty((0, 0)), np.empty((0, len(lengths))))
    triangle, order = scipy.linalg.qr(root[:, live] / (lengths * noise)[live], mode="r", pivoting=True)
    rank, order = int(np.count_nonzero(np.abs(triangle.diagonal()) > 1)), live[order]
    basic, others, triangle = order[:rank], order[rank:], triangle[:rank] * noise[order]
    spread = np.zeros((rank, len(lengths)))
    spread[np.arange(rank), basic] = 1
    if len(others):
        mixes = scipy.linalg.solve_triangular(triangle[:, :rank], triangle[:, rank:])
        mixes[np.abs(mixes) < np.maximum(noise[others], 1e-10)] = 0  # In small units, such a trace would loom large.
        used = np.flatnonzero(mixes.any(axis=1))
        involved = np.concatenate([basic[used], others])
        null = np.vstack([mixes[used], -np.eye(len(others))]) / lengths[involved, None]
        null /= np.linalg.norm(null, axis=0)
        gram = scipy.linalg.pinvh(null.T @ null)  # This keeps unrelated groups of columns exactly apart.
        for _ in range(2):
            spread[:, involved] -= spread[:, involved] @ null @ gram @ null.T
    return Dependence(basic, triangle[:, :rank] * lengths[basic], spread)


def _factorise_by_rank(root: Floats, noise: Floats, ridge: float) -> Factor:
    basic, triangle, spread = find_dependence(root, noise)
    if not len(basic):
        return Factor(np.zeros_like, 0.0, 0, lambda: root)
    if ridge:
        triangle = scipy.linalg.qr(np.vstack([triangle, np.sqrt(ridge) * spread.T]), mode="r")[0][: len(basic)]
    least = lapack.dtrcon(triangle / np.linalg.norm(triangle, axis=0))[0]

    def solve(rows: Floats) -> Floats:
        return lapack.dpotrs(triangle, rows[:, basic].T)[0].T @ spread

    return Factor(solve, min(4e-16 / least**2, 0.1), len(basic), lambda: root)


def shortest_equivalent(design: Design, coef: Floats) -> Floats:
    """Return the coefficients of least norm that give the same centred scores, if those can be told."""
    moments, _ = design.moments()
    root = root_of(design, moments)
    basic, _, spread = find_dependence(root, noise_of(design, moments.squares))
    if len(basic) in (0, np.count_nonzero(moments.squares)):
        return coef
    scores, lengths = root @ coef.T, np.linalg.norm(root[:, basic], axis=0)
    shortest = scipy.linalg.lstsq(root[:, basic] / lengths, scores)[0].T / lengths @ spread
    return shortest if np.linalg.norm(root @ shortest.T - scores) <= 1e-6 * np.linalg.norm(scores) else coef
