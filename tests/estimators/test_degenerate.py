"""Every estimator on every kind of degenerate input: a sound answer, or an error that names the cause."""

import importlib
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from tests.support import EVERY_KIND, small, table, target_for

pytestmark = [pytest.mark.parametrize("kind", EVERY_KIND), pytest.mark.filterwarnings("ignore::UserWarning")]

FEW_ROWS = r"sample|class|n_neighbors|perplexity|n_splits|n_components"
TOO_LARGE = "large|overflow|categor|Scale X"
NO_SKILL = "worse than random"


def new(kind):
    options = {"n_neighbors": 3, "n_clusters": 2, "perplexity": 2, "radius": np.inf, "novelty": True, "max_iter": 20}
    options |= {"TSNE": {"max_iter": 250}, "SVC": {"max_iter": -1}, "SVR": {"max_iter": -1}}.get(kind.__name__, {})
    return small(kind, **{name: options[name] for name in options.keys() & kind().get_params().keys()})


def rows_for(kind, n_rows=60, n_columns=6):
    X, signal = table(n_rows, max(n_columns, 3))
    return np.abs(X[:, :n_columns]), target_for(kind(), signal, 2)


def answers(model, X):
    """Those for the rows of the fit, if it can give no others."""
    names = "predict_proba", "decision_function", "transform", "predict"
    if method := next((getattr(model, name) for name in names if hasattr(model, name)), None):
        return method(X)
    return model.kneighbors(X, 1)[0] if hasattr(model, "kneighbors") else model.labels_


def assert_sound(model, X, y):
    found = answers(model, X)
    assert len(found) == len(X)
    assert np.isfinite(found[:, ~np.isnan(X).all(axis=0)] if "Imputer" in repr(model) else found).all()
    if is_classifier(model):
        assert set(model.predict(X)) <= set(y)
    if hasattr(model, "predict_proba"):
        assert_allclose(found.sum(axis=1), 1, rtol=1e-6)
    if found is not getattr(model, "labels_", None):
        assert_allclose(answers(model, X[-1:]), found[-1:], rtol=1e-5, atol=1e-7 * np.abs(np.nan_to_num(found)).max())


def scikit_learn_fits(model, X, y):
    module = importlib.import_module(type(model).__module__.replace("fastml", "sklearn"))
    if (theirs := getattr(module, type(model).__name__, None)) is None:
        return False
    own = model.get_params(deep=False)
    try:
        return np.isfinite(answers(theirs(**{name: own[name] for name in theirs().get_params()}).fit(X, y), X)).all()
    except ValueError, ZeroDivisionError, IndexError:
        return False


def with_column(X, value):
    return np.c_[X, np.full(len(X), value)]


# A change to X and y, and the words of an error that is allowed wherever scikit-learn has no answer either.
INPUTS = {
    "one row": (lambda X, y: (X[:1], y[:1]), FEW_ROWS),
    "two rows": (lambda X, y: (X[:2], np.array([y.min(), y.max()])), f"{FEW_ROWS}|{NO_SKILL}"),
    "one column": (lambda X, y: (X[:, :1], y), FEW_ROWS),
    "one target": (lambda X, y: (X, np.full_like(y, y.max())), "class"),
    "a constant column": (lambda X, y: (with_column(X, 3), y), None),
    "only constant columns": (lambda X, y: (np.full_like(X, 3), y), NO_SKILL),
    "only zeros": (lambda X, y: (np.zeros_like(X), y), NO_SKILL),
    "a missing column": (lambda X, y: (with_column(X, np.nan), y), "NaN"),
    "only missing columns": (lambda X, y: (X * np.nan, y), f"NaN|{NO_SKILL}"),
    "repeated rows": (lambda X, y: (X[np.arange(60) % 4], y), NO_SKILL),
    "repeated columns": (lambda X, y: (np.tile(X, 3), y), None),
    "huge values": (lambda X, y: (X * 1e30, y), TOO_LARGE),
    "tiny values": (lambda X, y: (X * 1e-30, y), None),
    "the least values": (lambda X, y: (X * 1e-320, y), "small|tiny"),
    "the largest values": (lambda X, y: (X * 1e307, y), TOO_LARGE),
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_sound_answer_or_a_clear_error(kind, name):
    (change, words), model = INPUTS[name], new(kind)
    X, y = change(*rows_for(kind))
    try:
        assert_sound(model.fit(X, y), X, y)
    except ValueError as error:
        refusal = str(error)
    else:
        if len(set(y)) == 1 and is_classifier(model):
            assert_array_equal(model.predict(X), y)
        elif len(set(y)) == 1 and is_regressor(model) and not kind.__name__.startswith(("SGD", "MLP")):
            assert_allclose(model.predict(X), y, rtol=1e-4)
        return
    assert re.search(words or "^$", refusal), refusal
    with np.errstate(all="ignore"):
        is_stated = name.startswith("the l") or (name, kind.__name__) == ("one row", "RidgeCV")
        assert is_stated or not scikit_learn_fits(model, X, y), refusal


@pytest.mark.parametrize("length", [7, 8, 9, 15, 16, 17, 33])
def test_lengths_around_the_vector_width(kind, length):
    for shape in ((length + 8, 3), (40, length)):
        X, y = rows_for(kind, *shape)
        assert_sound(model := new(kind).fit(X, y), X, y)
        if hasattr(model, "predict"):
            assert_allclose(answers(model, X[:length]), answers(model, X)[:length], rtol=1e-6, atol=1e-9)


def read_only(values):
    return np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)


def strided(values):
    return np.stack([values, -values], axis=-1)[..., 0]


def reversed_in_memory(values):
    return np.flip(np.flip(values).copy())


def unaligned(values):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


def byte_swapped(values):
    return values.astype(values.dtype.newbyteorder())


@pytest.mark.parametrize("form", [read_only, strided, reversed_in_memory, unaligned, byte_swapped, np.asfortranarray])
def test_the_layout_changes_nothing(kind, form):
    X, y = rows_for(kind)
    weights = {"sample_weight": 1.0 + np.arange(60) % 3} if has_fit_parameter(kind(), "sample_weight") else {}
    model = new(kind).fit(given := form(X), form(y), **{name: form(each) for name, each in weights.items()})
    assert_allclose(answers(model, given), answers(new(kind).fit(X, y, **weights), X), rtol=1e-6, atol=1e-9)
    assert_array_equal(given, X)


def test_zero_weights(kind):
    (X, y), model = rows_for(kind), new(kind)
    weights = np.arange(60) % 3 * 1.0
    if not has_fit_parameter(model, "sample_weight"):
        with pytest.raises((TypeError, ValueError), match="sample_weight"):
            model.fit(X, y, sample_weight=weights)
        return
    with pytest.raises(ValueError, match="weight"):
        model.fit(X, y, sample_weight=0 * weights)
    assert_sound(model.fit(X, y, sample_weight=weights), X, y)
    others = clone(model).fit(X, np.where(weights > 0, y, y[::-1]), sample_weight=weights)
    assert_allclose(answers(others, X), answers(model, X), rtol=1e-6, atol=1e-9)


def test_a_wrong_shape(kind):
    X, y = rows_for(kind)
    model = new(kind).fit(X, y)
    for wrong, words in ((X[0], "2D|2-D"), (X[:0], "0 sample"), (X[:, :0], "0 feature"), (X[:, :, None], "dim|3-D")):
        with pytest.raises(ValueError, match=words):
            new(kind).fit(wrong, y[: len(wrong)])
    if get_tags(model).target_tags.required:
        with pytest.raises(ValueError, match="samples"):
            new(kind).fit(X, y[1:])
    for wrong in (X[:, 1:], with_column(X, 1), X[0], X[:, :, None]) if "Agglomerative" not in repr(model) else ():
        with pytest.raises(ValueError, match=r"features|2D|dim"):
            answers(model, wrong)
