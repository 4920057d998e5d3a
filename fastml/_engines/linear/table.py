"""A view of X for passes: chosen rows and columns, less a shift."""

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from fastml._core.jit import helper, kernel
from fastml._core.memory import Float64s, Floats, as_records
from fastml._core.rows import round_up
from fastml._core.simd import LANES
from fastml._core.simd import padded as aligned
from fastml._engines.linear.blocks import ONE_PANEL, READERS, Block, Source

Weights = Floats | None  # None stands for all ones.
_CELLS_PER_SHARD, _MOST_SHARDS = 1 << 17, 32
_CELLS_PER_ROW = 12  # What each row costs beside its values.
_NINTHS = np.arange(0.5, 9) / 9
_FAR = 2  # A sparse column is shifted if it lies so many times its range from zero.
_FIELDS = {dtype: f"{dtype.name}s" for dtype, _ in READERS}


class NotFiniteError(ValueError):
    """A pass met NaN or infinity, or overflowed."""


def check_finite(values: Any) -> None:
    if not (math.isfinite(values) if isinstance(values, float) else np.isfinite(values).all()):
        raise NotFiniteError("X, y or the weights have values too large for their squares to be added up.")


@dataclasses.dataclass
class Table:
    """X is an array in any layout, or a CSR array whose indices are in range. Weights and targets follow `rows`."""

    X: Any
    n_threads: int
    rows: NDArray[np.int64] | None = None
    columns: NDArray[np.int64] | None = None  # Only for dense rows, as are the shifts.
    shift: Floats | None = None
    row_shifts: Floats | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        X = self.X
        self.is_dense = isinstance(X, np.ndarray)
        if self.is_dense and X.dtype == bool:
            self.X = X = X.view(np.uint8)
        if not (X.dtype in _FIELDS if self.is_dense else X.dtype.kind == "f"):
            self.X = X = X.astype(np.float32 if np.can_cast(X.dtype, np.float32) else np.float64)
        if self.is_dense and not X.flags.carray and not _has_whole_steps(X):
            self.X = X = X.copy()
        self.n_rows = X.shape[0] if self.rows is None else len(self.rows)
        self.n_columns = X.shape[1] if self.columns is None else len(self.columns)
        self.n_cells = (
            self.n_rows * self.n_columns if self.is_dense else X.nnz * self.n_rows // X.shape[0] + self.n_rows
        )

    def _with(self, **changes: Any) -> Self:
        """Do as `dataclasses.replace`, in half the time."""
        return type(self)(**{name: getattr(self, name) for name in self.__dataclass_fields__} | changes)

    def with_rows(self, rows: Any) -> Self:
        return self._with(rows=np.asarray(rows, np.int64) if self.rows is None else self.rows[rows])

    def piece(self, rows: slice) -> Self:
        """Unlike chosen rows, these can be read straight from X."""
        return self._with(X=self.X[rows]) if self.rows is None else self._with(rows=self.rows[rows])

    def with_columns(self, columns: NDArray[np.int64]) -> Self:
        if len(columns) == self.n_columns:
            return self
        if not self.is_dense:
            return self._with(X=self._sparse_rows()[:, columns], rows=None)
        chosen = columns if self.columns is None else self.columns[columns]
        return self._with(columns=chosen, shift=None if self.shift is None else self.shift[columns])

    def shifted(self, shift: Floats) -> Self:
        """Subtract a row. A sparse table is copied for that, unless the row is zero."""
        if self.is_dense:
            return self._with(shift=shift if self.shift is None else self.shift + shift)
        if not shift.any():
            return self
        ones = scipy.sparse.csr_array(np.ones((self.n_rows, 1)))
        return self._with(X=self._sparse_rows() - ones @ scipy.sparse.csr_array(shift[None]), rows=None)

    def transposed(self) -> Self:
        if self.is_dense:
            return self._with(
                X=self.X.T, rows=self.columns, columns=self.rows, shift=self.row_shifts, row_shifts=self.shift
            )
        return self._with(X=self._sparse_rows().T.tocsr(), rows=None)

    def canonical(self) -> Self:
        """Return a table whose sparse rows have each column at most once, and in order."""
        if self.is_dense or self.X.has_canonical_format:
            return self
        X = self.X.copy()
        X.sum_duplicates()
        return self._with(X=X)

    def _sparse_rows(self) -> Any:
        return self.X if self.rows is None else self.X[self.rows]

    def copy(self, dtype: Any = np.float64) -> Any:
        """Return the values as a new array, or as a sparse one."""
        if not self.is_dense:
            return scipy.sparse.csr_array(self._sparse_rows(), dtype=dtype, copy=True)
        X = self.X
        if self.columns is None:
            X = X if self.rows is None else X[self.rows]
        else:
            X = X[:, self.columns] if self.rows is None else X[np.ix_(self.rows, self.columns)]
        return np.subtract(X, 0.0 if self.shift is None else self.shift, out=np.empty(X.shape, dtype), dtype=np.float64)

    def dense_copy(self) -> Floats:
        return self.copy() if self.is_dense else self.copy().toarray()

    def rough_centre(self, weights: Weights) -> Floats:
        """Return a shift that keeps sums of squares from cancelling. It makes a constant column exactly zero."""
        sample = self.with_rows(typical_rows(self.n_rows, weights)).dense_copy()
        centre = rough_median(sample)
        check_finite(centre)
        return centre if self.is_dense else centre * (np.abs(centre) > _FAR * np.ptp(sample, axis=0))

    def count_shards(self, cost: float, most: float) -> int:
        """Sums are made per *shard* of rows and then added, so they depend on this and not on the threads.

        `cost` is per cell, as a multiple of reading it. A power of two suits the usual numbers of cores.
        """
        n_cells = self.n_cells + _CELLS_PER_ROW * self.n_rows
        return 1 << int(max(min(n_cells * cost / _CELLS_PER_SHARD, most, _MOST_SHARDS), 1)).bit_length() - 1

    def new_blocks(
        self, count: int, n_rows: int, *, n_scores: int = 0, width: int = 0, panel: int = 0, **fields: Any
    ) -> NDArray[Any]:
        """Return blocks of whole rows, or of `width` columns in panels. `is_single` among the fields means float32."""
        is_single, pitch = (
            fields.pop("is_single", False),
            round_up(self.n_columns) | LANES,
        )  # Odd, for the cache's sets.
        if self.is_dense:
            fields |= {"read": READERS[self.X.dtype, is_single], "row_pitch": panel or pitch}
            fields |= {"panel_bits": panel.bit_length() - 1 if panel else ONE_PANEL, "panel_pitch": n_rows * panel}
        blocks = [Block(**fields) for _ in range(count)]
        for block in blocks:
            size = n_rows * (width + -width % panel if panel else pitch) + LANES
            if self.is_dense and is_single:
                block.singles = aligned(size, np.float32)
            elif self.is_dense:
                block.values = aligned(size, np.float64)
            if n_scores:
                block.scores = aligned(n_rows * n_scores + LANES, np.float64)
        return as_records(blocks)

    @functools.cached_property
    def source(self) -> Source:
        X, source = self.X, Source(n_rows=self.n_rows, n_columns=self.n_columns, item_size=self.X.dtype.itemsize)
        if self.rows is not None:
            source.rows = np.ascontiguousarray(self.rows)
        if self.threshold is not None:
            source.is_binary, source.threshold = True, self.threshold
        if not self.is_dense:
            setattr(source, _FIELDS[X.dtype], np.ascontiguousarray(X.data))
            source.row_starts = np.ascontiguousarray(X.indptr, np.int64)
            source.columns = np.ascontiguousarray(X.indices, np.int32)
            return source
        row_step, column_step = (step // X.itemsize * (size > 1) for step, size in zip(X.strides, X.shape, strict=True))
        row_extent = (X.shape[1] - 1) * column_step + 1
        values = spanned_values(X)
        setattr(source, _FIELDS[X.dtype], values)
        source.memory, source.row_step = values.view(np.uint8), row_step
        source.shift = in_whole_vectors(np.zeros(self.n_columns) if self.shift is None else self.shift)
        if self.columns is not None or column_step > 1 or row_extent < X.shape[1]:
            offsets = (np.arange(self.n_columns) if self.columns is None else self.columns) * column_step
            source.column_offsets = in_whole_vectors(offsets, np.int64)
        if row_extent <= 16 * self.n_columns:
            source.row_bytes = row_extent * X.itemsize
        if self.row_shifts is not None:
            source.row_shifts = np.ascontiguousarray(self.row_shifts)
        return source


def spanned_values(X: NDArray[Any]) -> NDArray[Any]:
    """Return a flat view from the first cell to the last, of an array whose steps are whole and not negative."""
    if X.flags.forc:
        return X.ravel("K")
    n_bytes = sum(step * (size - 1) for step, size in zip(X.strides, X.shape, strict=True))
    return np.lib.stride_tricks.as_strided(X, (n_bytes // X.itemsize + 1,), (X.itemsize,))


def _has_whole_steps(X: NDArray[Any]) -> bool:
    return X.flags.aligned and all(step >= 0 and step % X.itemsize == 0 for step in X.strides)


def in_whole_vectors(values: NDArray[Any], dtype: Any = np.float64) -> NDArray[Any]:
    """Return a copy that zeros fill up."""
    longer = np.zeros(len(values) + LANES, dtype)
    longer[: len(values)] = values
    return longer


def typical_rows(n_rows: int, weights: Weights) -> NDArray[np.int64]:
    """Return nine rows from all over, with odds by their weights."""
    if weights is None:
        return (_NINTHS * n_rows).astype(np.int64)
    sums = weights.cumsum()
    return sums.searchsorted(_NINTHS * sums[-1], "right")


def rough_median(nine_rows: Floats) -> Floats:
    """Return the median of three medians of three, which needs no sort."""
    medians = np.empty(nine_rows.shape[1])
    _fill_medians(np.ascontiguousarray(nine_rows), medians)
    return medians


@helper
def _middle(first: float, second: float, third: float) -> float:
    return max(min(first, second), min(max(first, second), third))


@helper
def _middle_from(values: Float64s, at: int, step: int) -> float:
    return _middle(values[at], values[at + step], values[at + 2 * step])


@kernel
def _fill_medians(rows: Float64s, medians: Float64s) -> None:
    width = len(medians)
    for at in range(width):
        first, second = _middle_from(rows, at, 3 * width), _middle_from(rows, at + width, 3 * width)
        medians[at] = _middle(first, second, _middle_from(rows, at + 2 * width, 3 * width))
