"""Choosing each numeric column's bins from all of its values, and putting values in them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.memory import Bytes, Float32s, Float64s, Int32s, Int64s, Struct
from fastml._core.simd import where
from fastml._engines.trees.thresholds import SEARCH_TABLE, fill_bins, midpoint, search_tables

_BINS_FOR_TAILS = 128  # With fewer, none are spent on the ends.
_MAX_ATTEMPTS = 20


class Edges(Struct):
    """The bins of some columns."""

    n_rows: int  # Rows that a column lacks are zero.
    max_bins: int
    smallest_tail: float  # Bins halve in size toward both ends, down to this.
    starts: Int64s  # Per column, into the sorted values.
    n_present: int  # Of the current column, as are the next three.
    first_zero: int
    n_zeros: int
    ends: Int64s

    bin_starts: Int64s  # Per column, into the next two.
    edges: Float64s
    is_mixed: Bytes
    commonest_bins: Int32s
    commonest_counts: Int32s


def choose_edges(ordered: NDArray[Any], starts: NDArray[Any], n_rows: int, max_bins: int, min_leaf: int) -> Edges:
    """Take columns that are each sorted. Those with few distinct values get a bin for each."""
    capacity = int(np.minimum(np.diff(starts) + 2, max_bins + 1).sum())
    edges = Edges(
        n_rows=n_rows,
        max_bins=max_bins,
        smallest_tail=min_leaf if max_bins >= _BINS_FOR_TAILS else math.inf,
        starts=starts.astype(np.int64),
        ends=np.empty(max_bins, np.int64),
        bin_starts=np.zeros(len(starts), np.int64),
        edges=np.empty(capacity),
        is_mixed=np.zeros(capacity, np.uint8),
        commonest_bins=np.empty(len(starts) - 1, np.int32),
        commonest_counts=np.empty(len(starts) - 1, np.int32),
    )
    _CHOOSE[ordered.dtype](edges, ordered)
    return edges


def dense_keys(columns: NDArray[Any], edges: NDArray[Any], bin_starts: NDArray[Any], keys: NDArray[np.uint8]) -> None:
    """Write the bins of columns, given as rows."""
    is_inner = np.ones(bin_starts[-1], bool)
    is_inner[bin_starts[:-1]] = is_inner[bin_starts[1:] - 1] = False
    sizes = np.maximum(np.diff(bin_starts) - 2, 0)
    _ASSIGN[columns.dtype](columns, search_tables(edges[: len(is_inner)][is_inner], sizes, columns.dtype), keys)


@kernel
def sparse_keys(edges: Edges, values: Float64s, keys: Int32s) -> None:
    """Write the bins of stored values, which are in the columns that the edges came from."""
    for column in range(len(edges.starts) - 1):
        for entry in range(edges.starts[column], edges.starts[column + 1]):
            first, key = edges.bin_starts[column], 1
            remaining = edges.bin_starts[column + 1] - first - 1
            while remaining > 1:
                half = remaining >> 1
                key = where(edges.edges[first + key + half - 1] < values[entry], key + half, key)
                remaining -= half
            keys[entry] = key if values[entry] == values[entry] else 0


@helper
def _describe_column(edges: Edges, values: Float32s | Float64s, column: int) -> None:
    n_stored = len(values)
    while n_stored and math.isnan(values[n_stored - 1]):
        n_stored -= 1
    edges.n_zeros, edges.first_zero = edges.n_rows - len(values), 0
    edges.n_present = n_stored + edges.n_zeros
    while edges.n_zeros and edges.first_zero < n_stored and values[edges.first_zero] < 0:
        edges.first_zero += 1
    n_bins, first, start = _fit_bins(edges, values), edges.bin_starts[column], 0
    edges.edges[first], edges.bin_starts[column + 1] = -math.inf, first + n_bins + 1
    edges.commonest_bins[column], edges.commonest_counts[column] = 0, len(values) - n_stored
    for key in range(1, n_bins + 1):
        end = edges.ends[key - 1]
        highest = _value_at(edges, values, end - 1)
        edges.edges[first + key] = midpoint(highest, _value_at(edges, values, end)) if key < n_bins else math.inf
        edges.is_mixed[first + key] = _value_at(edges, values, start) < highest
        if end - start > edges.commonest_counts[column]:
            edges.commonest_bins[column], edges.commonest_counts[column] = key, end - start
        start = end


@helper
def _fit_bins(edges: Edges, values: Float32s | Float64s) -> int:
    """Search for the bin size that uses about all bins, however many rows share single values."""
    size, too_small, large_enough, attempt = 1.0, 1.0, 2.0 * edges.n_present, 0
    while True:
        n_bins, attempt = _cut(edges, values, size), attempt + 1
        if n_bins > edges.max_bins:
            too_small = size
        elif size == 1 or n_bins >= 0.99 * edges.max_bins or attempt > _MAX_ATTEMPTS:
            return n_bins
        else:
            large_enough = size
        size = edges.n_present / edges.max_bins if attempt == 1 else size * n_bins / (0.998 * edges.max_bins)
        if not too_small < size < large_enough or attempt > _MAX_ATTEMPTS // 2:
            size = large_enough if attempt >= _MAX_ATTEMPTS else math.sqrt(too_small * large_enough)


@helper
def _cut(edges: Edges, values: Float32s | Float64s, size: float) -> int:
    """Fill `ends` with bins of about this size, as far as they fit. Count them, up to twice as far."""
    n_bins, start, target = 0, 0, 0.0
    while start < edges.n_present and n_bins < 2 * edges.max_bins:
        step = min(size, max(edges.smallest_tail, min(start, (edges.n_present - start) / 2)))
        target = min(target + step, edges.n_present)
        last = int(target) - 1
        first, end = _end_of_run(edges, values, last, start - 1) + 1, _end_of_run(edges, values, last, edges.n_present)
        if first > start and end - first >= step:  # A common value gets a bin to itself.
            end = first
        if n_bins < edges.max_bins:
            edges.ends[n_bins] = end
        n_bins, start, target = n_bins + 1, end, target if end == last + 1 else float(end)
    return n_bins


@helper
def _end_of_run(edges: Edges, values: Float32s | Float64s, inside: int, outside: int) -> int:
    """Return the position nearest `inside`, toward `outside`, that has another value; or `outside`."""
    value, stride = _value_at(edges, values, inside), 1
    while abs(outside - inside) > 1:
        step = min(stride, abs(outside - inside) >> 1)
        probe = inside + (step if outside > inside else -step)
        if _value_at(edges, values, probe) == value:
            inside, stride = probe, 2 * stride
        else:
            outside = probe
    return outside


@helper
def _value_at(edges: Edges, values: Float32s | Float64s, position: int) -> float:
    if position < edges.first_zero:
        return values[position] * 1.0
    return 0.0 if position < edges.first_zero + edges.n_zeros else values[position - edges.n_zeros] * 1.0


def _kernels_for(name: str, span: Any) -> tuple[Kernel, Kernel]:
    def choose(edges: Edges, ordered: span) -> None:
        for column in range(len(edges.starts) - 1):
            _describe_column(edges, ordered[edges.starts[column] : edges.starts[column + 1]], column)

    def assign(columns: span, tables: span, keys: Bytes) -> None:
        n_rows = len(keys) // (len(tables) // SEARCH_TABLE)
        for column in range(len(tables) // SEARCH_TABLE):
            start = column * n_rows
            fill_bins(tables[column * SEARCH_TABLE :], columns[start:], 1, keys[start : start + n_rows], 0)

    return Kernel(choose, variant=name), Kernel(assign, variant=name)


_CHOOSE: dict[np.dtype[Any], Kernel] = {}
_ASSIGN: dict[np.dtype[Any], Kernel] = {}
for _name, _span in (("float32", Float32s), ("float64", Float64s)):
    _CHOOSE[np.dtype(_name)], _ASSIGN[np.dtype(_name)] = _kernels_for(_name, _span)
