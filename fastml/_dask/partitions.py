"""From Dask's collections to aligned pieces of X, y and the weights."""

import math
from numbers import Real
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from dask.delayed import Delayed

from fastml._base.lazy import is_lazy


def by_whole_rows(X: Any) -> Any:
    """Return a Dask frame as it is, or a Dask array whose chunks have all columns."""
    if not is_lazy(X):
        raise TypeError("If any argument is a Dask collection, X must be one.")
    if X.ndim != 2:
        raise ValueError(f"Expected a 2D array or a data frame, but X has {X.ndim} dimension(s).")
    if not isinstance(X, da.Array):
        return X
    if math.isnan(X.shape[1]):
        raise ValueError("The number of X's columns is unknown. Call X.compute_chunk_sizes() first.")
    return X if X.numblocks[1] == 1 else X.rechunk({1: -1})


def example_row(X: Any) -> Any:
    """Return a made-up row of X's kind, which tells its columns without computing anything."""
    if isinstance(X, da.Array):
        row = np.zeros((1, X.shape[1]), X.dtype)
        return scipy.sparse.csr_array(row) if scipy.sparse.issparse(X._meta) else row
    row = X._meta_nonempty.iloc[:1].copy()
    for place, dtype in enumerate(row.dtypes):
        if dtype.kind in "OUS" and dtype.name != "category":  # Text may be read as a number.
            row.isetitem(place, ["0"])
    return row


def aligned_pieces(X: Any, y: Any, weights: Any) -> list[Delayed]:
    """Return a triple for each partition. Rows are matched by position, as they are in memory."""
    if isinstance(weights, Real):
        return [dask.delayed(_with_one_weight)(each, weights) for each in aligned_pieces(X, y, None)]
    given = [each for each in (y, weights) if each is not None]
    if all(
        is_lazy(each) and not isinstance(each, da.Array) and each.npartitions == X.npartitions for each in (X, *given)
    ):
        # One expression, or Dask would optimise each for itself: it might then join y's partitions and not X's,
        # or run a shuffle twice and leave the rows in two orders.
        joint = X.map_partitions(_triple, y, weights, meta=X._meta, enforce_metadata=False, transform_divisions=False)
        return joint.to_delayed()
    pieces, lengths = _pieces_of(X), None
    columns = []
    for values in (y, weights):
        if is_lazy(values):
            _check_same_shuffles(pieces[0], _pieces_of(values)[0])
        if values is not None and not _is_cut_like(values, X):
            lengths = lengths or _lengths_of(X)
            values = _cut_to(values, lengths)
        columns.append([None] * len(pieces) if values is None else _pieces_of(values))
    return [dask.delayed(_triple)(*each) for each in zip(pieces, *columns, strict=True)]


def _triple(X: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    for name, values in (("y", y), ("sample_weight", weights)):
        if values is not None and values.shape[0] != X.shape[0]:
            raise ValueError(
                f"A partition of X has {X.shape[0]} rows, but that of {name} has {values.shape[0]}. Pass both as Dask "
                "frames from one table, or as arrays whose chunk sizes are known."
            )
    return X, y, weights


def _with_one_weight(piece: tuple[Any, Any, None], weight: float) -> tuple[Any, Any, Any]:
    return piece[0], piece[1], np.full(piece[0].shape[0], weight)


def _check_same_shuffles(one: Delayed, other: Delayed) -> None:
    """Dask's shuffle on disk leaves rows in the order in which threads arrived, and each array gets one of its own."""
    own, others = ({key for key in each.dask if dask.utils.key_split(key) == "zpartd"} for each in (one, other))
    if own and others and own != others:
        raise ValueError(
            "Dask would shuffle X's rows and those of y or the weights separately, into different orders. "
            "Pass all as Dask frames, or persist() the frame before taking arrays from it."
        )


def _pieces_of(values: Any) -> list[Delayed]:
    """Unoptimised, so that the collections still share the tasks that they have in common."""
    if isinstance(values, da.Array):
        whole_rows = values.rechunk(dict.fromkeys(range(1, values.ndim), -1)) if values.ndim > 1 else values
        return whole_rows.to_delayed(optimize_graph=False).ravel().tolist()
    return values.to_delayed(optimize_graph=False)


def _known_lengths(values: Any) -> tuple[int, ...] | None:
    return values.chunks[0] if isinstance(values, da.Array) and not math.isnan(values.shape[0]) else None


def _count_pieces(values: Any) -> int:
    return values.numblocks[0] if isinstance(values, da.Array) else values.npartitions


def _is_cut_like(values: Any, X: Any) -> bool:
    """Where lengths are unknown, `_triple` checks them later."""
    if not is_lazy(values) or _count_pieces(values) != _count_pieces(X):
        return False
    own, wanted = _known_lengths(values), _known_lengths(X)
    return own is None or wanted is None or own == wanted


def _lengths_of(values: Any) -> tuple[int, ...]:
    return _known_lengths(values) or dask.compute(*(each.shape[0] for each in _pieces_of(values)))


def _cut_to(values: Any, lengths: tuple[int, ...]) -> da.Array:
    if not is_lazy(values):
        values = da.from_array(np.asarray(values), chunks=-1)
    elif not _known_lengths(values):  # Dask's own ways to find them may first join partitions.
        empty, pieces = np.asarray(values._meta), zip(_pieces_of(values), _lengths_of(values), strict=True)
        arrays = [(dask.delayed(np.asarray)(each), (length, *values.shape[1:])) for each, length in pieces]
        values = da.concatenate([da.from_delayed(each, shape, empty.dtype, empty) for each, shape in arrays])
    if not values.ndim or len(values) != sum(lengths):
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {sum(lengths)} and {values.shape}."
        )
    return values.rechunk({0: lengths})
