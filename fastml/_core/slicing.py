"""Cutting a table into pieces whose copies take little memory."""

from collections.abc import Iterator

_BLOCK_CELLS = 1 << 21


def slices(n_rows: int, cells_per_row: int, most_cells: int | None = None) -> Iterator[slice]:
    """Yield blocks of at most so many cells, or of one row."""
    step = max((most_cells or _BLOCK_CELLS) // cells_per_row, 1)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))
