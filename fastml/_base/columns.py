"""Data frames and mixed arrays, column by column, into one matrix of numbers."""

import datetime
from collections.abc import Iterable
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse
from narwhals.dependencies import is_pandas_dataframe
from numpy.typing import NDArray

Codes = dict[Any, int]  # A column's categories, each with its number.
Categories = dict[int, Codes]  # By column.

_EXACT_IN_FLOAT32 = 2**24
_PLAIN_TYPES = frozenset([float, int, bool, str])


def is_frame(X: Any) -> bool:
    is_matrix = isinstance(X, np.ndarray) or scipy.sparse.issparse(X)  # Asking narwhals about those is slow.
    return not is_matrix and (is_pandas_dataframe(X) or nw.dependencies.is_into_dataframe(X))


def to_numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Count dates and durations in seconds, so that their resolution doesn't matter."""
    if values.dtype.kind == "M":
        values = values.astype(np.promote_types(values.dtype, "M8[D]")) - np.datetime64(0, "D")
    return values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values


class ArrayColumn:
    """A column of a NumPy array. The other kinds override what their library does faster."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def looks_categorical(self) -> bool:
        return False

    def first_value(self) -> Any:
        """Return the first that isn't missing, or None."""
        return next((value for value in self.values if not _is_missing(value)), None)

    def looks_discrete(self) -> bool:
        """Whether it holds booleans, or words that `looks_categorical` doesn't look for."""
        if self.values.dtype.kind not in "OUS":
            return self.values.dtype.kind == "b"
        if isinstance(self.first_value(), bool | np.bool_):
            return True
        return _has_words(value for value in self.values if isinstance(value, str | bytes))

    def numbers(self) -> NDArray[Any]:
        """Return the values with NaN for those missing."""
        values = np.asarray(self.values)
        if values.dtype.kind == "O":
            return np.array([_to_number(value) for value in values])
        if values.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        return values.astype(np.float64) if values.dtype.kind in "US" else to_numbers(values)

    def factorize(self) -> tuple[NDArray[Any], list[Any]]:
        """Return an index per row into a list of values, or -1. Either may stand for missing."""
        if self.values.dtype.kind != "O":
            distinct, indices = np.unique(self.values, return_inverse=True)
            return indices, distinct.tolist()
        seen: Codes = {}
        indices = np.array([-1 if _is_missing(value) else seen.setdefault(value, len(seen)) for value in self.values])
        return indices, list(seen)

    def find_missing(self) -> NDArray[np.bool_]:
        indices, distinct = self.factorize()
        return np.array([*map(_is_missing, distinct), True]).take(indices)


class PandasColumn(ArrayColumn):
    def looks_categorical(self) -> bool:
        dtype = self.values.dtype
        return dtype.kind in "OUS" and (
            dtype.name.startswith(("category", "dictionary")) or _has_words(self.values.array)
        )

    def numbers(self) -> NDArray[Any]:
        dtype = self.values.dtype
        if isinstance(dtype, np.dtype):  # NumPy would first look for other interfaces, which pandas is slow to deny.
            return ArrayColumn(self.values.values).numbers()
        if dtype.kind in "OUS" or dtype.name.startswith(("date32", "date64")):
            return super().numbers()
        if dtype.kind in "Mm":
            resolution = np.dtype(f"{dtype.kind}8[us]")
            return to_numbers(self.values.to_numpy(resolution, na_value=resolution.type("NaT", "us")))
        return self.values.to_numpy(np.float64, na_value=np.nan)

    def factorize(self) -> tuple[NDArray[Any], list[Any]]:
        array = self.values.array
        if array.dtype.name == "category" and len(array.categories) <= max(len(array), 256):
            return array.codes, array.categories.tolist()
        indices, distinct = array.factorize()
        return indices, list(distinct)


class FrameColumn(ArrayColumn):
    """A column of polars, or of any other library that narwhals knows."""

    def looks_categorical(self) -> bool:
        dtype = self.values.dtype
        return dtype in (nw.Categorical, nw.Enum) or (
            dtype in (nw.String, nw.Binary, nw.Object) and _has_words(self.values)
        )

    def looks_discrete(self) -> bool:
        return self.values.dtype == nw.Boolean

    def numbers(self) -> NDArray[Any]:
        is_awkward = self.values.dtype in (nw.Boolean, nw.Decimal)
        return ArrayColumn((self.values.cast(nw.Float64) if is_awkward else self.values).to_numpy()).numbers()

    def factorize(self) -> tuple[NDArray[Any], list[Any]]:
        values = self.values
        if not values.implementation.is_polars() or values.dtype == nw.Object:
            return ArrayColumn(np.fromiter(values.to_list(), object)).factorize()
        if values.dtype in (nw.Categorical, nw.Enum):
            values = values.cast(nw.String)
        distinct = values.drop_nulls().unique().to_list()
        if not distinct:
            return np.full(len(values), -1), []
        indices = values.replace_strict(distinct, range(len(distinct)), default=-1, return_dtype=nw.Int32)
        return indices.fill_null(-1).to_numpy(), distinct


def columns_of(X: Any) -> list[ArrayColumn]:
    if is_pandas_dataframe(X):
        return [PandasColumn(column) for _, column in X.items()]
    if is_frame(X):
        return [FrameColumn(column) for column in nw.from_native(X, eager_only=True).iter_columns()]
    return [ArrayColumn(column) for column in X.T]


def to_matrix(columns: list[ArrayColumn], categories: Categories, learns: bool) -> NDArray[Any]:
    """Stack the columns, with categories as their numbers, in float32 if that loses nothing.

    A category that `categories` lacks is added to it if `learns`, and is otherwise missing.
    """
    converted = []
    for index, column in enumerate(columns):
        try:
            values = _encode(column, categories[index], learns) if index in categories else column.numbers()
        except (TypeError, ValueError) as error:
            name = getattr(column.values, "name", index)
            kind = "categories" if index in categories else "numbers"
            raise type(error)(f"Column {name!r} cannot be read as {kind}: {error}") from error
        converted.append(values)
    dtype = np.float32 if all(map(_fits_float32, converted)) else np.float64
    return np.array(converted, dtype).T


def few_rows_to_matrix(rows: list[list[Any]], categories: Categories) -> NDArray[np.float64] | None:
    """Do as `to_matrix` without its cost per column, or return None if that takes more than plain values."""
    for row in rows:
        if not _PLAIN_TYPES.issuperset(map(type, row)):
            return None
        for index, codes in categories.items():
            if type(row[index]) is float and abs(row[index]) >= 2**53:  # Perhaps an integer, rounded beside a gap.
                return None
            row[index] = codes.get(row[index], np.nan)
        if str in map(type, row):
            return None
    return np.array(rows, np.float64)


def learn_categories(codes: Codes, distinct: Iterable[Any]) -> None:
    """Number those that are new."""
    for category in _in_order(value for value in distinct if value not in codes and not _is_missing(value)):
        codes[category] = len(codes)


def _encode(column: ArrayColumn, codes: Codes, learns: bool) -> NDArray[Any]:
    indices, distinct = column.factorize()
    if learns:
        learn_categories(codes, distinct)
    numbers = [*(codes.get(value, np.nan) for value in distinct), np.nan]
    return np.array(numbers, np.float32 if len(codes) < _EXACT_IN_FLOAT32 else np.float64).take(indices)


def _in_order(categories: Iterable[Any]) -> list[Any]:
    """Sort, so that neither the rows' order nor the frame's library changes a category's number."""
    plain = [value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value for value in categories]
    return sorted(plain, key=lambda value: (0, value) if isinstance(value, int | float) else (1, str(value)))


def _fits_float32(values: NDArray[Any]) -> bool:
    if values.dtype.kind in "iu":
        return bool(values.min() > -_EXACT_IN_FLOAT32 and values.max() < _EXACT_IN_FLOAT32)
    return np.can_cast(values.dtype, np.float32)


def _is_missing(value: Any) -> bool:
    # NaN and NaT differ from themselves; pandas.NA answers any comparison with itself.
    equal = value == value
    return value is None or not isinstance(equal, bool | np.bool_) or not equal


def _has_words(values: Iterable[Any]) -> bool:
    """Text in which every value is a number counts as numbers, as it does in scikit-learn."""
    try:
        for value in values:
            _to_number(value)
    except TypeError, ValueError:
        return True
    return False


def _to_number(value: Any) -> float:
    if _is_missing(value):
        return np.nan
    if isinstance(value, datetime.datetime):
        return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).timestamp()
    if isinstance(value, datetime.date):
        return (value - datetime.date(1970, 1, 1)).total_seconds()
    return value.total_seconds() if isinstance(value, datetime.timedelta) else float(value)
