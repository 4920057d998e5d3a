"""Putting values into the gaps of a copy of the user's table, in its own types."""

import datetime
import decimal
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_pyarrow_table
from numpy.typing import NDArray

from fastml._base.columns import ArrayColumn, Categories, columns_of, is_frame
from fastml._base.tables import result_type

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_LAST_SECOND = 253402300799  # Of the year 9999.
_KINDS = {
    datetime.datetime: "time",
    datetime.date: "date",
    datetime.timedelta: "duration",
    decimal.Decimal: "decimal",
    str: "text",
}
NUMBERS = ("float", "integer")


def columns_in(X: Any) -> list[ArrayColumn]:
    return columns_of(X if is_frame(X) or isinstance(X, np.ndarray) else np.asarray(X, object))


def kind_of(column: ArrayColumn, otherwise: str = "float") -> str:
    """Name the type of the values that were read as numbers. A column of nothing but gaps may not tell."""
    dtype, example = _dtype_of(column), column.first_value()
    if dtype.is_integer():
        return "integer"
    if example is None:
        return "text" if dtype == nw.String and otherwise == "float" else otherwise
    if isinstance(example, datetime.datetime) and example.tzinfo:
        return "zoned time"
    return next((name for kind, name in _KINDS.items() if isinstance(example, kind)), "float")


def _dtype_of(column: ArrayColumn) -> Any:
    values = column.values
    if isinstance(values, np.ndarray) or (isinstance(values.dtype, np.dtype) and values.dtype.kind == "O"):
        return nw.Object()
    return nw.from_native(values, series_only=True).dtype


def with_gaps_filled(
    X: Any, filled: NDArray[np.float64], gaps: list[NDArray[np.intp]], categories: Categories, kinds: list[str]
) -> Any:
    """`filled` is X as numbers, `gaps` has the rows to take from each of its columns, and `kinds` are the fit's."""
    array, columns, fills = None if is_frame(X) else np.asarray(X), columns_in(X), {}
    for index, rows in enumerate(gaps):
        if index in categories:  # Those that the fit never saw were read as missing too.
            rows = np.flatnonzero(columns[index].find_missing()) if len(rows) and categories[index] else rows[:0]
        if not len(rows):
            continue
        if index in categories:
            labels = list(categories[index])
            fills[index] = rows, [labels[code] for code in filled[rows, index].astype(int).tolist()]
        else:
            kind = kind_of(columns[index], kinds[index])
            fills[index] = rows, _as_kind(filled[rows, index], kind, _dtype_of(columns[index]))
    if array is None:
        return _fill_frame(X, fills)
    if array.dtype.kind in "biuf" and all(np.asarray(values).dtype.kind in "biuf" for _, values in fills.values()):
        result: NDArray[Any] = array.astype(result_type(array))
    elif array.dtype.kind in "Mm" or not (categories or set(kinds) - {*NUMBERS, "text"}):
        return filled
    else:
        result = np.array(X, object)
    for index, (rows, values) in fills.items():
        result[rows, index] = values
    return result


def _fill_frame(X: Any, fills: dict[int, tuple[NDArray[np.intp], Any]]) -> Any:
    result = X.copy() if is_pandas_dataframe(X) else X
    for index, (rows, values) in fills.items():
        if is_pandas_dataframe(X):
            result.isetitem(index, _fill_pandas(X.iloc[:, index], rows, values))
        elif is_pyarrow_table(X):
            column = _fill_arrow(X.column(index).combine_chunks(), rows, values)
            result = result.set_column(index, X.field(index).with_type(column.type), column)
        else:
            frame = nw.from_native(result, eager_only=True)
            result = frame.with_columns(_fill_series(frame[:, index], rows, values)).to_native()
    return result


def _fill_pandas(column: Any, rows: NDArray[np.intp], values: Any) -> Any:
    dtype, new = column.dtype, type(column)(values)
    if dtype.name.startswith("Sparse"):
        return _fill_pandas(column.sparse.to_dense(), rows, values).astype(dtype)
    if len(rows) == len(column) and isinstance(dtype, np.dtype) and not _is_alike(dtype.kind, new.dtype.kind):
        return new.set_axis(column.index)
    if dtype.name == "category":
        column = column.cat.add_categories([each for each in dict.fromkeys(values) if each not in dtype.categories])
    column = column.copy()
    column.iloc[rows] = new.astype(column.dtype).array
    return column


def _is_alike(kind: str, new_kind: str) -> bool:
    """A column of nothing but gaps may have got its type by default, and then takes that of its new values."""
    return kind != "O" and (kind == new_kind or (kind == "f" and new_kind in "iu"))


def _fill_arrow(column: Any, rows: NDArray[np.intp], values: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    new, kind = pa.array(values), column.type
    is_number = pa.types.is_floating(new.type) or pa.types.is_integer(new.type)
    if len(rows) == len(column) and (pa.types.is_null(kind) or (pa.types.is_floating(kind) and not is_number)):
        return new
    if pa.types.is_string_view(kind):  # It has no `take`.
        return _fill_arrow(column.cast(pa.large_string()), rows, values).cast(kind)
    if pa.types.is_dictionary(kind):
        new = new.cast(kind.value_type)
        known = pa.concat_arrays([column.dictionary, new]).unique()
        places = pc.index_in(_fill_arrow(column.dictionary_decode(), rows, values), known).cast(kind.index_type)
        return pa.DictionaryArray.from_arrays(places, known, ordered=kind.ordered)
    places = np.arange(len(column))
    places[rows] = len(column) + np.arange(len(rows))
    return pa.concat_arrays([column, new.cast(kind, safe=not pa.types.is_floating(kind))]).take(places)


def _fill_series(column: Any, rows: NDArray[np.intp], values: Any) -> Any:
    kind, new = column.dtype, nw.new_series(column.name, values, backend=column.implementation)
    if len(rows) == len(column) and (kind == nw.Unknown or (kind.is_float() and not new.dtype.is_numeric())):
        return new
    working = nw.String if kind in (nw.Categorical, nw.Enum) else kind
    # A choice by mask works for more types than a scatter does.
    is_gap, places = np.zeros(len(column), bool), np.zeros(len(column), np.int64)
    is_gap[rows], places[rows] = True, np.arange(len(rows))
    mask = nw.new_series("", is_gap, backend=column.implementation)
    return new.cast(working)[places].zip_with(mask, column.cast(working)).cast(kind)


def _as_kind(numbers: NDArray[np.float64], kind: str, dtype: Any) -> Any:
    """Undo `columns.to_numbers`."""
    if kind == "integer" and not dtype.is_float():
        end, whole = (2.0**64, np.uint64) if dtype == nw.UInt64 else (2.0**63, np.int64)
        return np.minimum(np.rint(numbers), np.nextafter(end, 0)).astype(whole)
    if kind in NUMBERS:
        return numbers
    if kind == "decimal":
        return [decimal.Decimal(f"{number:.{getattr(dtype, 'scale', 9)}f}") for number in numbers.tolist()]
    if kind == "text":
        return list(map(repr, numbers.tolist()))
    digits = {"s": 0, "ms": 3}.get(getattr(dtype, "time_unit", ""), 6)
    if kind == "date":
        return [_EPOCH.date() + datetime.timedelta(round(number / 86400)) for number in numbers.tolist()]
    spans = [datetime.timedelta(seconds=round(min(number, _LAST_SECOND), digits)) for number in numbers.tolist()]
    origin = _EPOCH if kind == "zoned time" else _EPOCH.replace(tzinfo=None)
    return spans if kind == "duration" else [origin + span for span in spans]
