"""Putting values into the gaps of a copy of the user's table, in its own types."""

import datetime
import decimal
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from numpy.typing import NDArray

from fastml._base.columns import Categories, is_frame
from fastml._base.tables import result_type

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def with_gaps_filled(X: Any, filled: NDArray[np.float64], gaps: list[NDArray[np.intp]], categories: Categories) -> Any:
    """`filled` is X as numbers, and `gaps` has the rows to take from each of its columns."""
    fills = {column: (rows, filled[rows, column]) for column, rows in enumerate(gaps) if len(rows)}
    for column in fills.keys() & categories.keys():
        rows, codes = fills[column]
        fills[column] = rows, np.fromiter(categories[column], object)[codes.astype(np.intp)]
    if is_pandas_dataframe(X):
        result = X.copy()
        for column, (rows, values) in fills.items():
            result.isetitem(column, _fill_pandas(X.iloc[:, column], rows, values))
        return result
    if is_frame(X):
        frame = nw.from_native(X, eager_only=True)
        return frame.with_columns(
            *(_fill_series(frame[:, column], *fill) for column, fill in fills.items())
        ).to_native()
    array = np.asarray(X)
    if array.dtype.kind in "biuf" or not categories:
        result = np.array(array if array.dtype.kind in "biuf" else filled, result_type(array))
    else:
        result = np.array(X, object)
    for column, (rows, values) in fills.items():
        result[rows, column] = values
    return result


def _fill_pandas(column: Any, rows: NDArray[np.intp], values: NDArray[Any]) -> Any:
    dtype = column.dtype
    kind = nw.Object() if dtype == np.dtype(object) else nw.from_native(column, series_only=True).dtype
    if dtype.name == "category":
        column = column.cat.add_categories([each for each in dict.fromkeys(values) if each not in dtype.categories])
    elif len(rows) == len(column) and values.dtype == object and kind.is_numeric():  # Gaps alone look like numbers.
        column = column.astype(object).where(column.notna(), None)
    elif values.dtype != object:
        values = _as_type(values, kind, next(iter(column.dropna()), None) if kind == nw.Object else None)
    column = column.copy()
    column.iloc[rows] = type(column)(values).astype(column.dtype).array
    return column.infer_objects() if column.dtype == object and len(rows) == len(column) else column


def _fill_series(column: Any, rows: NDArray[np.intp], values: NDArray[Any]) -> Any:
    kind = column.dtype
    items = values.tolist() if values.dtype == object else _as_type(values, kind, None)
    new = nw.new_series(column.name, items, backend=column.implementation)
    if len(rows) == len(column) and (kind == nw.Unknown or (kind.is_numeric() and not new.dtype.is_numeric())):
        return new
    working = nw.String if kind in (nw.Categorical, nw.Enum) else kind
    # A choice by mask works for more types than a scatter does.
    is_gap, places = np.zeros(len(column), bool), np.zeros(len(column), np.int64)
    is_gap[rows], places[rows] = True, np.arange(len(rows))
    mask = nw.new_series("", is_gap, backend=column.implementation)
    return new.cast(working)[places].zip_with(mask, column.cast(working)).cast(kind)


def _as_type(numbers: NDArray[np.float64], kind: Any, example: Any) -> Any:
    """Undo `columns.to_numbers`. A column of Python objects is known by an example."""
    if kind.is_integer() or kind == nw.Boolean:
        return np.rint(numbers).astype(np.uint64 if kind == nw.UInt64 else np.int64)
    if kind == nw.Decimal or isinstance(example, decimal.Decimal):
        return [decimal.Decimal(f"{number:.{getattr(kind, 'scale', 9)}f}") for number in numbers.tolist()]
    if kind == nw.String or isinstance(example, str):
        return list(map(repr, numbers.tolist()))
    if not (kind.is_temporal() or isinstance(example, datetime.date | datetime.timedelta)):
        return numbers
    digits = {"s": 0, "ms": 3}.get(getattr(kind, "time_unit", ""), 6)
    spans = [datetime.timedelta(seconds=round(number, digits)) for number in numbers.tolist()]
    if kind == nw.Duration or isinstance(example, datetime.timedelta):
        return spans
    if kind == nw.Date or type(example) is datetime.date:
        return [(_EPOCH + span + datetime.timedelta(hours=12)).date() for span in spans]
    has_zone = getattr(kind, "time_zone", None) or getattr(example, "tzinfo", None)
    return [(_EPOCH if has_zone else _EPOCH.replace(tzinfo=None)) + span for span in spans]
