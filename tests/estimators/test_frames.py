"""Data frames, categories and dates."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastml.ensemble import RandomForestClassifier
from fastml.tree import DecisionTreeRegressor
from tests.support import every_tree_and_forest, output, small, table, target_for

WORDS, NUMBERS, FLAGS = ["fig", None, "kiwi", "lime"], [3, None, -1, 70], [True, None, False]
DAYS = [datetime.date(2024, 3, 1), None, datetime.date(2024, 3, 2), datetime.date(1950, 1, 1)]
TIMES = [day and datetime.datetime.combine(day, datetime.time(1, 2, 3, 4000)) for day in DAYS]
SPANS = [number and datetime.timedelta(milliseconds=number) for number in NUMBERS]
DECIMALS = [number and decimal.Decimal(number) for number in NUMBERS]
PANDAS = [
    *[(WORDS, dtype) for dtype in ("str", "string", "category", object, "string[pyarrow]", "large_string[pyarrow]")],
    *[(NUMBERS, dtype) for dtype in ("Int64", "Float32", "category", object, "int32[pyarrow]")],
    *[(FLAGS, dtype) for dtype in ("boolean", object, "bool[pyarrow]", "category")],
    *[(TIMES, dtype) for dtype in ("M8[ns]", "M8[ms]", "datetime64[us, UTC]", object, "timestamp[us][pyarrow]")],
    (DAYS, object),
    (DAYS, "date32[pyarrow]"),
    (SPANS, "m8[ms]"),
    (DECIMALS, object),
    (["a", 1, None, (2, 3)], object),
]
POLARS = [
    *[(WORDS, dtype) for dtype in (pl.String, pl.Categorical, pl.Enum(["lime", "kiwi", "fig", "unused"]))],
    *[(NUMBERS, dtype) for dtype in (pl.Int8, pl.Int64, pl.Float32)],
    (FLAGS, pl.Boolean),
    (DAYS, pl.Date),
    (TIMES, pl.Datetime("ms")),
    (TIMES, pl.Datetime("ns", "UTC")),
    (SPANS, pl.Duration),
    (DECIMALS, pl.Decimal),
]


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(pd.DataFrame({"c": pd.Series(values, dtype=dtype)}), id=f"pandas {dtype}")
        for values, dtype in PANDAS
    ]
    + [
        pytest.param(pl.DataFrame({"c": pl.Series(values, dtype=dtype)}), id=f"polars {dtype}")
        for values, dtype in POLARS
    ],
)
def test_each_value_of_each_column_type_gets_its_own_leaf(frame):
    y = np.arange(len(frame))
    model = DecisionTreeRegressor().fit(frame, y)
    assert_array_equal(model.predict(frame), y)
    assert_array_equal([model.predict(frame[row : row + 1])[0] for row in range(len(frame))], y)


@pytest.mark.parametrize(
    "asked",
    [
        pd.DataFrame({"c": pd.Categorical(["lime", "fig", "date", None], categories=["lime", "date", "fig"])}),
        pd.DataFrame({"c": ["lime", "fig", "date", np.nan]}),
        pl.DataFrame({"c": ["lime", "fig", "date", None]}),
    ],
)
def test_categories_match_by_value_and_unseen_ones_are_missing(asked):
    model = DecisionTreeRegressor().fit(pd.DataFrame({"c": pd.Categorical(WORDS)}), [1, 2, 3, 4])
    assert_array_equal(model.predict(asked), [4, 1, 2, 2])


def test_times_match_across_resolutions_zones_and_libraries():
    times = pd.DataFrame({"t": pd.Series(TIMES, dtype="M8[ns]")})
    model = DecisionTreeRegressor().fit(times, [1, 2, 3, 4])
    elsewhere = times.t.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo").to_frame()
    for asked in (times.astype("M8[ms]"), elsewhere, pl.DataFrame({"t": TIMES})):
        assert_array_equal(model.predict(asked), [1, 2, 3, 4])


@every_tree_and_forest
def test_pandas_polars_and_arrays_give_the_same_model(kind):
    X, signal = table(600, missing=0.05)
    y, columns = target_for(kind(), signal), {f"x{i}": column for i, column in enumerate(X.T)}
    columns["x1"] = [None if np.isnan(code) else f"level {code}" for code in X[:, 1]]
    expected = output(small(kind, categorical_features=[1]).fit(X, y), X)
    for frame in (pd.DataFrame(columns), pl.DataFrame(columns)):
        model = small(kind).fit(frame, y)
        assert_array_equal(model.is_categorical_, np.arange(6) == 1)
        assert_array_equal(output(model, frame), expected)


@pytest.mark.parametrize("declared", [[1], ["code"], [False, True]])
def test_declaring_a_numeric_column_categorical(declared):
    frame = pd.DataFrame({"constant": 0.5, "code": np.arange(60) % 6})
    model = DecisionTreeRegressor(max_depth=1, categorical_features=declared).fit(frame, frame.code % 2)
    assert_array_equal(model.predict(frame), frame.code % 2)


def test_lists_of_strings_and_numbers():
    rows = [["a", 1.5], ["b", 1.5], [None, 1.5], ["a", 7]]
    assert_array_equal(DecisionTreeRegressor(categorical_features=[0]).fit(rows, range(4)).predict(rows), range(4))


def test_a_categorical_split_with_many_classes():
    codes = np.arange(600) % 30
    model = RandomForestClassifier(1, max_depth=2, bootstrap=False, categorical_features=[0])
    assert model.fit(codes[:, None], codes % 3).score(codes[:, None], codes % 3) == 1


def test_large_integers_beside_float32_keep_their_digits():
    frame = pd.DataFrame({"small": np.zeros(9, "f4"), "word": "a", "date": 20240301 + np.arange(9)})
    for each in (frame, frame.drop(columns="word")):
        assert_allclose(DecisionTreeRegressor().fit(each, range(9)).predict(each), range(9))


def test_mismatched_frames_are_refused():
    frame = pd.DataFrame({"a": [1.0, 2], "b": [3.0, 4]})
    model = DecisionTreeRegressor().fit(frame, [0, 1])
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["b", "a"]])
    with pytest.raises(ValueError, match="Column 'b' cannot be read as numbers"):
        model.predict(frame.assign(b=["x", "y"]))
    with pytest.raises(ValueError, match="infinity"):
        model.predict(frame.assign(b=np.inf))


@pytest.mark.parametrize("library", [pd, pl])
def test_text_that_is_all_numbers_is_numeric(library):
    model = DecisionTreeRegressor().fit(library.DataFrame({"c": ["1.5", "10", None, "9"]}), [1, 2, 3, 4])
    assert model.is_categorical_ is None
    assert_array_equal(model.predict(library.DataFrame({"c": ["11", "0", None]})), [2, 1, 3])


def test_arrow_dictionaries_match_by_value():
    frame = pd.DataFrame({"c": pd.Categorical(NUMBERS)})
    assert_array_equal(DecisionTreeRegressor().fit(frame, range(4)).predict(pa.Table.from_pandas(frame)), range(4))


def test_single_rows_equal_the_batch():
    random = np.random.default_rng(0)
    ids = pd.Categorical.from_codes(random.integers(-1, 4, 200), 2**60 + np.arange(4))
    words = pd.Categorical.from_codes(random.integers(-1, 3, 200), ["a", "b", "7"])
    frame = pd.DataFrame({"id": ids, "word": words, "flag": random.random(200) < 0.5, "x": random.random(200, "f4")})
    y = random.normal(size=200)
    for X in (frame, frame.assign(id=ids.codes), frame.assign(id=ids.codes, text=ids.codes.astype(str))):
        model = DecisionTreeRegressor().fit(X[:150], y[:150])
        assert_array_equal(np.concatenate([model.predict(X[i : i + 2]) for i in range(0, 200, 2)]), model.predict(X))


@pytest.mark.parametrize(
    "dtypes", [(pl.Float32,) * 3, (pl.Float64, pl.Int64, pl.Float32), (pl.UInt64, pl.Float64, pl.Int8)]
)
def test_a_polars_frame_of_numbers_reads_as_its_values(dtypes):
    values = np.random.default_rng(0).integers(9, size=(200, 3)).astype(float)
    y, values[::7, 1:] = values @ [1, 2, 3], np.nan
    frame = pl.DataFrame(values, list("abc"), nan_to_null=True).cast(dict(zip("abc", dtypes, strict=True)))
    model = DecisionTreeRegressor(random_state=0)
    assert_array_equal(model.fit(frame, y).predict(frame), model.fit(values, y).predict(values))
