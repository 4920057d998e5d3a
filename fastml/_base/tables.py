"""Checking X: as a table that may have missing values and categories, or as points."""

import math
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe
from numpy.typing import NDArray
from sklearn.utils import assert_all_finite, check_array
from sklearn.utils.validation import validate_data

from fastml._base.columns import Categories, columns_of, few_rows_to_matrix, is_frame, to_matrix, to_numbers
from fastml._base.estimator import require_fitted
from fastml._base.lazy import refuse_lazy
from fastml._engines.distances.points import is_finite, parts_agree
from fastml._engines.trees.problem import MAX_SIDE, Matrix
from fastml._sklearn_bridge import resolve_categorical_features

# Anything else becomes the first. The engines read these as they are, a piece at a time.
_NUMBER_TYPES = [np.dtype(code) for code in ("f8", "f4", "?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")]
_TYPES_EXACT_IN_FLOAT32 = {dtype for dtype in _NUMBER_TYPES if np.can_cast(dtype, np.float32)}
_FLOAT64, _FLOAT32 = _NUMBER_TYPES[:2]
_POLARS_NUMBERS = {"Float64", "Float32", *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))}
_FEW_ROWS = 16


def read_training_table(
    estimator: Any, X: Any, declared: Any, known: Categories | None = None
) -> tuple[Matrix, Categories]:
    """Return X as an array or canonical CSC array, and its categories; record its shape and names.

    `declared` is the `categorical_features` parameter. To continue a fit, pass its categories as
    `known`: X must then match the earlier table, and new categories follow the old ones.
    """
    finds_all = estimator._finds_all_categories
    if not hasattr(X, "shape"):
        values = None if declared is not None else np.asarray(X)
        X = np.asarray(X, object) if values is None or (finds_all and values.dtype.kind in "US") else values
    check_size(X)
    categories = {index: dict(codes) for index, codes in (known or {}).items()}
    if known is None and len(X.shape) == 2:
        categories = {index: {} for index in sorted(find_categorical(estimator, X, declared))}
    matrix = _convert(estimator, X, categories, is_training=True, reset=known is None)
    _has_missing(estimator, matrix)
    return matrix, categories


def find_categorical(estimator: Any, X: Any, declared: Any) -> set[int]:
    is_declared = None if declared is None else resolve_categorical_features(X, declared)
    indices = set() if is_declared is None else set(np.flatnonzero(is_declared).tolist())
    if estimator._finds_all_categories and (is_frame(X) or X.dtype.kind in "OUS"):
        indices.update(i for i, each in enumerate(columns_of(X)) if each.looks_categorical() or each.looks_discrete())
    elif is_frame(X) and plain_type(X) is None:
        indices.update(index for index, column in enumerate(columns_of(X)) if column.looks_categorical())
    return indices


def read_table(estimator: Any, X: Any, categories: Categories) -> tuple[Matrix, bool]:
    """Return X as an array or canonical CSR array, and whether it has missing values."""
    # scikit-learn's checks cost more than predicting a row does, so the usual cases skip them.
    if not (is_plain_array(X) and not categories and _matches_training(estimator, None, X.shape[1])):
        X = _convert(estimator, X, categories, is_training=False, reset=False)
    return X, _has_missing(estimator, X)


def read_matrix(estimator: Any, X: Any, *, reset: bool) -> Matrix:
    """Return X as an array of numbers in any layout, or in CSR form with sound indices. Its values go unread."""
    check_size(X)
    if is_plain_array(X) or _is_sound_csr(X):
        if reset:
            vars(estimator).pop("feature_names_in_", None)
            estimator.n_features_in_ = X.shape[1]
        if _matches_training(estimator, None, X.shape[1]):
            return X
    return _convert(estimator, X, {}, is_training=False, reset=reset)


def is_plain_csr(estimator: Any, X: Any) -> bool:
    """Whether `read_matrix` would return X as it is, if its indices are sound."""
    return _is_csr_of_numbers(X) and _matches_training(estimator, None, X.shape[1])


def _is_csr_of_numbers(X: Any) -> bool:
    return type(X) is not np.ndarray and scipy.sparse.issparse(X) and X.format == "csr" and _has_numbers(X)


def _is_sound_csr(X: Any) -> bool:
    """SciPy's own check reads the indices twice, and takes longer than a product with one row."""
    if not _is_csr_of_numbers(X):
        return False
    starts, columns = X.indptr, X.indices
    return (
        parts_agree(X)
        and starts[0] == 0
        and (starts[:-1] <= starts[1:]).all()
        and columns.itemsize >= 4  # Or a negative one could pass the next test.
        and columns.view(f"u{columns.itemsize}").max(initial=0) < X.shape[1]
    )


def _canonical(X: Matrix) -> Matrix:
    """Return X, or a copy whose indices rise in each row. SciPy's own test mispredicts the end of each short row."""
    rises = np.ones(len(X.indices) + 1, bool)
    np.less(X.indices[:-1], X.indices[1:], out=rises[1:-1])
    rises[X.indptr] = True
    if not rises.all():
        X = X.copy()
        X.sum_duplicates()
    return X


def read_points(estimator: Any, X: Any, *, reset: bool, finite: bool | str = True) -> Matrix:
    """Return X as a C-contiguous array or canonical CSR array of floats, without losing any digit."""
    return to_points(estimator, read_matrix(estimator, X, reset=reset), finite=finite)


def to_points(estimator: Any, X: Matrix, *, finite: bool | str = True) -> Matrix:
    """Do the rest of `read_points` for what `read_matrix` returns."""
    X = as_float_rows(X if isinstance(X, np.ndarray) else _canonical(scipy.sparse.csr_array(X)))
    values = X if isinstance(X, np.ndarray) else np.ascontiguousarray(X.data)
    if finite and not is_finite(values, vars(estimator).get("n_jobs")):
        assert_all_finite(
            values, allow_nan=finite == "allow-nan", estimator_name=type(estimator).__name__, input_name="X"
        )
    return X


def is_plain_row(estimator: Any, X: Any) -> bool:
    """Whether X is one row that `read_points` would return as it is, if finite. That would take longer than its use."""
    fitted = vars(estimator)
    return (
        type(X) is np.ndarray
        and X.shape == (1, fitted.get("n_features_in_"))
        and (X.dtype is _FLOAT64 or X.dtype is _FLOAT32)
        and X.flags.carray
        and "feature_names_in_" not in fitted
    )


def as_float_rows(X: Matrix) -> Matrix:
    """Return a checked array in C order, or CSR array, as the narrower type of float that is exact."""
    dtype = _FLOAT32 if X.dtype in _TYPES_EXACT_IN_FLOAT32 else _FLOAT64
    if not isinstance(X, np.ndarray):
        return X.astype(dtype, copy=False)
    return X if is_float_rows(X) else np.array(X, dtype, order="C")


def is_float_rows(X: NDArray[Any]) -> bool:
    return X.dtype in (_FLOAT64, _FLOAT32) and (flags := X.flags).c_contiguous and flags.aligned


def count_categories(estimator: Any) -> NDArray[np.intp]:
    """Return their number for each of a fitted model's features, or -1 for numbers."""
    counts = np.full(estimator.n_features_in_, -1)
    counts[list(estimator._categories)] = [len(codes) for codes in estimator._categories.values()]
    return counts


def result_type(X: Any) -> type:
    """Return the type of results that scikit-learn gives in X's own: float32 if that is what it holds."""
    if is_frame(X):
        is_known = is_pandas_dataframe(X) or is_polars_dataframe(X)
        X = (X if is_known else nw.from_native(X, eager_only=True)).head(1).to_numpy()
    return np.float32 if getattr(X, "dtype", None) == np.float32 else np.float64


def check_size(X: Any) -> None:
    refuse_lazy(X)
    check_sides(*getattr(X, "shape", ()))


def check_sides(*sides: int) -> None:
    if max((0, *sides)) > MAX_SIDE:
        raise ValueError(f"X has {max(sides)} rows or columns, but at most {MAX_SIDE} rows and columns are supported.")


def is_plain_array(X: Any) -> bool:
    return type(X) is np.ndarray and _has_numbers(X)


def _has_numbers(X: Matrix) -> bool:
    return X.ndim == 2 and X.dtype in _NUMBER_TYPES and 0 not in X.shape


def _matches_training(estimator: Any, names: list[Any] | None, n_features: int) -> bool:
    fitted_names = vars(estimator).get("feature_names_in_")
    same_names = names is None if fitted_names is None else names == fitted_names.tolist()
    return same_names and n_features == estimator.n_features_in_


def _convert(estimator: Any, X: Any, categories: Categories, *, is_training: bool, reset: bool) -> Matrix:
    sparse_format = "csc" if is_training else "csr"
    if is_frame(X) and min(X.shape) > 0:
        if reset or not _matches_training(estimator, _names_of(X), X.shape[1]):
            validate_data(estimator, X, reset=reset, skip_check_array=True)
        # For a few rows, trying a conversion is cheaper than looking at the columns' types.
        if len(X) < _FEW_ROWS and is_pandas_dataframe(X):
            values = X.to_numpy(object if categories else None)
            if values.dtype == object and not is_training:
                values = few_rows_to_matrix(values.tolist(), categories)
            if is_plain_array(values):
                return values
        if categories or (dtype := plain_type(X)) is None:
            return to_matrix(columns_of(X), categories, is_training)
        return X.to_numpy(dtype) if is_pandas_dataframe(X) else X.to_numpy()
    if scipy.sparse.issparse(X):
        if categories:
            raise NotImplementedError("Categorical features not supported with sparse inputs")
        X = _with_checked_indices(X)
    elif isinstance(X, np.ndarray):
        X = to_numbers(X)
    by_column = bool(categories)
    if not by_column and getattr(estimator, "_finds_all_categories", False) and not scipy.sparse.issparse(X):
        by_column = np.asarray(X).dtype == object  # It may hold dates, or pandas' own missing value.
    if by_column and not isinstance(X, np.ndarray):
        X = np.array(X, dtype=object)
    if not (is_plain_array(X) or (scipy.sparse.issparse(X) and X.format == sparse_format and _has_numbers(X))):
        types = None if by_column else _NUMBER_TYPES
        X = check_array(X, sparse_format, dtype=types, ensure_all_finite=False, estimator=estimator, input_name="X")
    if reset or not _matches_training(estimator, None, X.shape[1]):
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    if scipy.sparse.issparse(X):
        X = _canonical(scipy.sparse.csc_array(X) if is_training else scipy.sparse.csr_array(X))
    return to_matrix(columns_of(X), categories, is_training) if by_column else X


def _names_of(frame: Any) -> list[Any]:
    if is_pandas_dataframe(frame):
        return frame.columns.tolist()
    return (frame if is_polars_dataframe(frame) else nw.from_native(frame)).columns


def plain_type(frame: Any) -> np.dtype[Any] | None:
    """Return the common type of a frame of plain numbers, which converts in one step."""
    if is_polars_dataframe(frame):
        names = {type(dtype).__name__ for dtype in frame.dtypes}
        is_double = "Float64" in names and names <= _POLARS_NUMBERS
        return _FLOAT64 if is_double else _FLOAT32 if names == {"Float32"} else None
    if not is_pandas_dataframe(frame):
        return None
    dtypes = set(frame.dtypes.tolist())
    is_plain = all(isinstance(dtype, np.dtype) and dtype in _NUMBER_TYPES for dtype in dtypes)
    return np.result_type(*dtypes) if dtypes and is_plain else None


def _with_checked_indices(X: Any) -> Any:
    """Neither SciPy's conversions nor the kernels check them."""
    if X.format in ("csr", "csc") and not _is_sound_csr(X):
        X = type(X)(X)  # The check may replace attributes.
        X.check_format(full_check=True)
    return X


def _has_missing(estimator: Any, X: Matrix) -> bool:
    """Whether X may hold NaN. Raises if it holds infinities that the estimator doesn't take."""
    if estimator._takes_infinities:
        return True
    values = X if isinstance(X, np.ndarray) else X.data
    if values.dtype.kind != "f" or values.size == 0:
        return False
    with np.errstate(all="ignore"):
        if math.isfinite(np.add.reduce(values, axis=None)):
            return False
    extremes = np.array([np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)])
    if np.isinf(extremes).any():
        assert_all_finite(extremes, allow_nan=True, estimator_name=type(estimator).__name__, input_name="X")
    return True


def read_new_rows(estimator: Any, X: Any, attribute: str) -> Any:
    """`attribute` is one that a fitted estimator has."""
    require_fitted(estimator, attribute)
    return read_matrix(estimator, X, reset=False)


def float_type(given: Any, X: Any) -> type:
    """Return the type of results for input that was read as X."""
    return result_type(given) if X.dtype == np.float32 else np.float64
