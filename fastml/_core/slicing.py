"""Cutting a table into pieces whose copies take little memory."""

from collections.abc import Callable, Iterator
from typing import Any

_BLOCK_CELLS, _CONVERTED_CELLS = 1 << 21, 1 << 22


def slices(n_rows: int, cells_per_row: int, most_cells: int | None = None) -> Iterator[slice]:
    """Yield blocks of at most so many cells, or of one row."""
    step = max((most_cells or _BLOCK_CELLS) // cells_per_row, 1)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def converted(X: Any, convert: Callable[[Any], Any]) -> Iterator[tuple[int, Any]]:
    """Yield first rows, and from there on a block of rows as `convert` returns it."""
    for rows in slices(X.shape[0], X.shape[1], _CONVERTED_CELLS):
        yield rows.start, convert(X if rows == slice(0, X.shape[0]) else X[rows])  # Slicing copies a sparse table.
