import datetime
import decimal
import tracemalloc

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastml.impute import ProximityImputer


def correlated(n_rows, seed=0):
    random = np.random.default_rng(seed)
    hidden = random.normal(size=(n_rows, 2))
    whole = hidden @ np.random.default_rng(9).normal(size=(2, 6)) + random.normal(0, 0.1, (n_rows, 6))
    return whole, np.where(random.random(whole.shape) < 0.2, np.nan, whole), hidden[:, 0]


def error(filled, whole):
    return np.sqrt(np.square(filled - whole).mean())


@pytest.mark.parametrize(
    "target", [lambda _: None, lambda y: y, lambda y: np.array(list("abc"))[np.digitize(y, [-1, 1])]]
)
def test_correlated_columns_are_filled_far_better_than_by_medians(target):
    (whole, X, y), (new_whole, new_X, _) = correlated(1500), correlated(500, 1)
    model, before = ProximityImputer(random_state=0), X.copy()
    for filled, truth, given in (
        (model.fit_transform(X, target(y)), whole, X),
        (model.transform(new_X), new_whole, new_X),
    ):
        assert error(filled, truth) < 0.3 * error(np.where(np.isnan(given), np.nanmedian(X, axis=0), given), truth)
        assert_array_equal(filled[~np.isnan(given)], given[~np.isnan(given)])
    assert_array_equal(X, before)
    assert_array_equal(model.transform(new_X[7:8]), model.transform(new_X)[7:8])


@pytest.mark.parametrize("option", [{"n_estimators": 1}, {"max_features": 1}, {"min_samples_leaf": 100}])
def test_options_that_cost_accuracy(option):
    whole, X, _ = correlated(1000)
    plain, other = (error(ProximityImputer(random_state=0, **each).fit_transform(X), whole) for each in ({}, option))
    assert other > 1.02 * plain


def test_threads_and_units_change_nothing_and_y_steers_the_trees():
    _, X, y = correlated(3000)
    filled = ProximityImputer(5, random_state=0).fit_transform(X)
    assert_array_equal(ProximityImputer(5, random_state=0, n_jobs=1).fit_transform(X), filled)
    assert_allclose(ProximityImputer(5, random_state=0).fit_transform(X * 2.0**600) / 2.0**600, filled)
    assert not np.array_equal(ProximityImputer(5, random_state=0).fit_transform(X, y), filled)


def test_columns_that_were_complete_constant_or_empty():
    whole, X, _ = correlated(800)
    extra = np.tile([7, np.nan], (800, 1))
    for skips in (False, True):
        model = ProximityImputer(random_state=0, skip_complete=skips).fit(np.c_[whole, extra])
        filled = model.transform(np.c_[X, extra * np.nan])
        assert_array_equal(filled[:, 6:], [[7, 0]] * 800)
        assert np.array_equal(filled[:, :6], np.where(np.isnan(X), np.median(whole, axis=0), X)) == skips
    assert_array_equal(
        ProximityImputer().fit_transform(np.float32([[1], [np.nan], [2], [9]])),
        np.float32([[1], [2], [2], [9]]),
        strict=True,
    )


def typed_columns():
    """Each follows from the first."""
    day, groups = datetime.datetime(2020, 1, 1), np.arange(120) % 3
    columns = {
        "group": [0.0, 1.0, 2.0],
        "word": ["x", "y", "z"],
        "count": [4, 8, 2**40],
        "flag": [True, False, True],
        "time": [day + datetime.timedelta(hours=i) for i in range(3)],
        "zoned": [day.replace(tzinfo=datetime.UTC, month=i + 1) for i in range(3)],
        "day": [day.date().replace(day=i + 1) for i in range(3)],
        "wait": [datetime.timedelta(seconds=i) for i in range(3)],
        "price": [decimal.Decimal(f"{i}.25") for i in range(3)],
        "digits": ["1.0", "2.0", "3.0"],
    }
    whole = {name: [values[group] for group in groups] for name, values in columns.items()}
    return whole, {
        name: [None if 3 * i <= row < 3 * i + 3 else value for row, value in enumerate(values)]
        for i, (name, values) in enumerate(whole.items())
    }


FRAMES = {
    "pandas": lambda data: pd.DataFrame(data, range(200, 80, -1)).astype(
        {"word": "category", "count": "Int64", "group": "f4"}
    ),
    "nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "on arrow": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars categories": lambda data: pl.DataFrame(data).cast({"word": pl.Enum(list("xyz")), "group": pl.Float32}),
    "arrow": pa.table,
}


@pytest.mark.parametrize("library", FRAMES)
def test_a_frame_keeps_its_types(library):
    whole, blanked = map(FRAMES[library], typed_columns())
    filled = ProximityImputer(random_state=0).fit(whole).transform(blanked)
    if isinstance(whole, pd.DataFrame):
        pd.testing.assert_frame_equal(filled, whole.astype(blanked.dtypes))
    else:
        assert filled.equals(whole)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_new_rows_keep_unseen_categories_and_may_have_nothing_but_gaps_in_a_column(frame):
    model = ProximityImputer(random_state=0).fit(frame({"word": ["a", "b"] * 20, "size": [1.0, 5.0] * 20}))
    assert model.transform(frame({"word": ["new", None], "size": [1.0, 5.0]}))["word"].to_list() == ["new", "b"]
    for gap in (None, np.nan):
        assert model.transform(frame({"word": [gap], "size": [5.0]}))["word"].to_list() == ["b"]
        assert model.transform(frame({"word": ["a"], "size": [gap]}))["size"].to_list() == [1.0]


def test_categories_are_voted_for_and_never_averaged():
    random = np.random.default_rng(0)
    codes = random.integers(80, size=3000)
    X = np.column_stack([codes + random.random(3000) / 2, codes * 37 % 80])
    blanked = np.where((np.arange(3000) < 300)[:, None] & [False, True], np.nan, X)
    filled = ProximityImputer(random_state=0, categorical_features=[1]).fit_transform(blanked)
    assert (filled == X)[:300, 1].mean() > 0.97
    words = [["a", 1], ["b", 5]] * 9
    assert ProximityImputer(random_state=0).fit_transform([*words, [None, 5], ["a", None]])[-2:].tolist() == [
        ["b", 5],
        ["a", 1],
    ]


def test_memory_grows_with_the_rows_and_not_with_their_pairs():
    _, X, _ = correlated(20_000)
    model = ProximityImputer(3, min_samples_leaf=2000).fit(X[:100])
    tracemalloc.start()
    model.fit_transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * X.nbytes


def test_rounds_go_on_until_the_gaps_are_stable():
    _, X, _ = correlated(1000)
    counts = [
        ProximityImputer(random_state=0, **each).fit(X).n_iter_
        for each in ({"tol": 99}, {"max_iter": 2}, {"max_iter": 50, "tol": 0})
    ]
    assert counts[:2] == [1, 2]
    assert 2 < counts[2] < 20


@pytest.mark.parametrize(
    "column",
    [
        pa.array([2, 1, None, 2]).dictionary_encode(),
        pa.DictionaryArray.from_arrays(pa.array([1, 0, None, 1], "int8"), ["lo", "hi"], ordered=True),
        pa.array(["a", "b", None, "a"], pa.large_string()),
        pa.array([datetime.date(2020, 1, 1)] * 2 + [None, datetime.date(2020, 1, 1)], pa.date64()),
        pa.array(["a", "b", None, "a"], pa.string_view()),
        pa.array([0.1, 0.1, None, 0.1], "float32"),
    ],
    ids=lambda column: str(column.type),
)
def test_arrow_columns_keep_their_exact_types(column):
    filled = ProximityImputer().fit_transform(pa.table({"c": column}))["c"]
    assert filled.type == column.type
    assert filled.to_pylist() == [column[i].as_py() for i in (0, 1, 0, 3)]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_lone_row_gets_the_fits_types_where_it_has_none(frame):
    whole = typed_columns()[0]
    model = ProximityImputer(random_state=0).fit(frame(whole))
    for name in whole:
        row = {other: [None if other == name else values[1]] for other, values in whole.items()}
        assert list(nw.from_native(model.transform(frame(row)))[name]) == [whole[name][1]]


def test_awkward_pandas_columns_and_lists():
    last = pd.Timestamp("9999-12-31 23:59:59.999999")
    X = pd.DataFrame(
        {
            "large": pd.array([2**63 - 1, None], "Int64"),
            "thin": pd.arrays.SparseArray([3, np.nan]),
            "last": [last, None],
            "empty": pd.array([None, None], "string"),
        }
    )
    filled = ProximityImputer().fit_transform(X)
    assert filled.dtypes.equals(X.dtypes)
    assert filled.iloc[1].tolist() == [2**63 - 1024, 3, last.floor("s"), pd.NA]
    day = datetime.date(2020, 1, 2)
    assert ProximityImputer().fit_transform([[day, 1], [None, 1]]).tolist() == [[day, 1]] * 2


@pytest.mark.parametrize("frame", [pl.DataFrame, pa.table])
def test_pandas_output_of_another_librarys_frame(frame):
    filled = (
        ProximityImputer().set_output(transform="pandas").fit_transform(frame({"a": [1.0, None], "b": ["x", None]}))
    )
    assert (filled["a"].dtype, filled.to_numpy().tolist()) == (float, [[1, "x"]] * 2)


def test_flags_that_come_as_floats_are_filled_in_an_arrow_table():
    model = ProximityImputer().fit(pa.table({"c": [True, True, None, False]}))
    assert model.transform(pa.table({"c": [0.0, None, 1.0]}))["c"].to_pylist() == [0.0, 1.0, 1.0]
