"""Units, origins and rows of weight zero must not matter."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastml.ensemble import RandomForestRegressor
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor
from tests.support import FORESTS, every_tree_and_forest, output, small, table, target_for

UNITS = {
    "tiny": (1e-9, 0),
    "dates": (1, 20240301),
    "timestamps": (86400, 1.7e9),
    "odd": (0.37, -5.1),
    "huge": (1e100, 0),
}


@every_tree_and_forest
@pytest.mark.parametrize("unit", UNITS)
def test_a_columns_unit_and_origin(kind, unit):
    X, signal = table(1500, missing=0.03)
    X, y, (scale, offset) = (X * 50).round(), target_for(kind(), signal), UNITS[unit]
    # Rows held out often lie exactly halfway between two training values.
    first, second = (output(small(kind).fit(each[:1000], y[:1000]), each) for each in (X, X * scale + offset))
    assert_array_equal(first, second)


@pytest.mark.parametrize("kind", [DecisionTreeRegressor, RandomForestRegressor])
@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error"])
@pytest.mark.parametrize("unit", UNITS)
def test_the_targets_unit_and_origin(kind, criterion, unit):
    X, signal = table(900)
    y, (scale, offset) = (signal * 4).round(), UNITS[unit]
    first, second = (small(kind, criterion=criterion).fit(X[:600], each[:600]) for each in (y, y * scale + offset))
    assert_array_equal(first.apply(X), second.apply(X))
    assert_allclose((second.predict(X) - offset) / scale, first.predict(X), atol=1e-6)
    assert_allclose(second.feature_importances_, first.feature_importances_, atol=1e-6)


@every_tree_and_forest
@pytest.mark.parametrize("scale", [1e-200, 3, 1e200])
def test_the_weights_unit(kind, scale):
    X, signal = table(400)
    y, weights = target_for(kind(), signal), np.random.default_rng(0).lognormal(size=400)
    first, second = (small(kind).fit(X, y, each) for each in (weights, weights * scale))
    assert_array_equal(first.apply(X), second.apply(X))


@every_tree_and_forest
def test_rows_of_weight_zero(kind):
    X, signal = table(900, missing=0.03)
    frame = pd.DataFrame(X).add_prefix("x").assign(x1=[f"level {i % 7}" for i in range(900)])
    frame.loc[::6, "x1"] = "absent"
    y, weights = target_for(kind(), signal), np.arange(900) % 3 * 0.7
    options = {"min_samples_leaf": 0.004} | (
        {"class_weight": "balanced"} if "class_weight" in kind().get_params() else {}
    )
    kept = weights > 0
    with_zeros = small(kind, **options).fit(frame, y, weights)
    without = small(kind, **options).fit(frame[kept], y[kept], weights[kept])
    assert_array_equal(output(with_zeros, frame), output(without, frame))


@pytest.mark.parametrize("start", [20240301, 1_700_000_000, 2**52])
def test_large_neighbouring_integers_are_separated(start):
    X, y = start + np.arange(20)[:, None], np.arange(20) % 2
    assert_array_equal(DecisionTreeClassifier().fit(X, y).predict(X), y)


@every_tree_and_forest
def test_extreme_and_adjacent_floats_are_separated(kind):
    largest = np.finfo(float).max
    X = np.array(
        [-largest, -1e300, -5e-324, 0, 5e-324, 1, np.nextafter(1, 2), 1e300, np.nextafter(largest, 0), largest]
    )
    y = np.arange(10) % 2
    model = small(kind, **({"bootstrap": False} if kind in FORESTS else {}))
    assert_array_equal(model.fit(X[:, None], y).predict(X[:, None]), y)


@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error", "poisson"])
def test_a_constant_target_gives_one_leaf(criterion):
    X, _ = table(500)
    model = DecisionTreeRegressor(criterion=criterion).fit(X, np.full(500, 1234.56), np.abs(X[:, 0]))
    assert model.get_n_leaves() == 1
    assert model.predict(X[:1]) == 1234.56


def test_an_outlying_target_does_not_blur_the_rest():
    X, y = table(500)
    y[7] = 1e15
    assert_array_equal(DecisionTreeRegressor().fit(X, y).predict(X), y)


@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error"])
@pytest.mark.parametrize("categorical", [None, [1, 4]])
@pytest.mark.parametrize(("scale", "offset"), [(0.1, 0), (1e-9, 0), (0.1, 1e4)])
@pytest.mark.parametrize("options", [{}, {"max_leaf_nodes": 60}, {"monotonic_cst": [1, 0, 1, 0, 0, 0]}])
def test_rounding_in_the_target_does_not_break_ties(criterion, categorical, scale, offset, options):
    X, signal = table(500)
    model = DecisionTreeRegressor(
        criterion=criterion, categorical_features=categorical, min_samples_leaf=2, random_state=0, **options
    )
    assert_array_equal(model.fit(X, signal.round()).apply(X), model.fit(X, signal.round() * scale + offset).apply(X))
