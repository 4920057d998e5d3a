"""Large tables are answered a piece at a time, which must change nothing."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context

from fastml._base import pieces
from fastml.cluster import KMeans
from fastml.decomposition import PCA
from fastml.linear_model import LogisticRegression, Ridge
from fastml.naive_bayes import GaussianNB, MultinomialNB

X = np.random.default_rng(0).gamma(2, 3, (1003, 6))
y = (X[:, 0] + X[:, 3]).astype(int) % 3
NAMES = list("abcdef")
FRAMES = {
    "mixed pandas": lambda X: pd.DataFrame(X, columns=NAMES).astype({"b": "f4", "c": "i8"}),
    "float32 pandas": lambda X: pd.concat([pd.Series(X[:, i], dtype="f4", name=NAMES[i]) for i in range(6)], axis=1),
    "polars": lambda X: pl.DataFrame(X, NAMES).cast({"c": pl.Int32}),
}
ARRAYS = {"one block": pd.DataFrame, "fortran": np.asfortranarray, "int16": np.int16, "strided": lambda X: X[:, ::-1]}
CALLS = [(Ridge, "predict"), (LogisticRegression, "predict_proba"), (LogisticRegression, "decision_function")]
CALLS += [(GaussianNB, "predict_proba"), (MultinomialNB, "predict"), (partial(PCA, 2), "transform")]
K_MEANS = partial(KMeans, 3)
K_MEANS_CALLS = [(K_MEANS, "predict"), (K_MEANS, "transform")]


def cut_small_tables(monkeypatch):
    """Return a list that gains the number of pieces whenever a table is cut."""
    for name, value in {"_PIECE_CELLS": 700, "_LEAST_PIECE_ROWS": 1, "_LEAST_ROWS": 1, "_LEAST_CELLS": 1400}.items():
        monkeypatch.setattr(pieces, name, value)
    counts, run = [], pieces.map_tasks
    monkeypatch.setattr(pieces, "map_tasks", lambda work, tasks, n: counts.append(len(tasks)) or run(work, tasks, n))
    return counts


@pytest.mark.parametrize("form", FRAMES | ARRAYS)
@pytest.mark.parametrize(("kind", "method"), CALLS + K_MEANS_CALLS)
def test_pieces_give_what_the_whole_does(kind, method, form, monkeypatch):
    table = (FRAMES | ARRAYS)[form](X)
    answer = getattr(kind().fit(table, y), method)
    whole, counts = answer(table), cut_small_tables(monkeypatch)
    assert_allclose(answer(table), whole, rtol=1e-6 if whole.dtype == np.float32 else 1e-12, atol=1e-12, strict=True)
    is_copied = form in FRAMES or (kind is K_MEANS and not pieces.is_float_rows(np.asarray(table)))
    assert counts == [9] * is_copied


@pytest.mark.parametrize("form", FRAMES)
@pytest.mark.parametrize(("kind", "method"), CALLS + K_MEANS_CALLS)
def test_pieces_are_checked_as_the_whole_is(kind, method, form, monkeypatch):
    table, spoilt = FRAMES[form](X), X.copy()
    answer, spoilt[-1, 0] = getattr(kind().fit(table, y), method), np.nan
    cut_small_tables(monkeypatch)
    with pytest.raises(ValueError, match="Input X contains NaN"):
        answer(FRAMES[form](spoilt))
    with pytest.raises(ValueError, match="feature names should match"):
        answer(table[NAMES[::-1]])


@pytest.mark.parametrize("form", FRAMES)
def test_wide_answers_are_made_whole(form, monkeypatch):
    table = FRAMES[form](X)
    model = KMeans(4).fit(table)
    whole, counts = model.transform(table), cut_small_tables(monkeypatch)
    assert_allclose(model.transform(table), whole, rtol=0, strict=True)
    assert counts == []


def test_pieces_follow_scikit_learns_settings(monkeypatch):
    model, spoilt, counts = K_MEANS().fit(X), np.asfortranarray(X), cut_small_tables(monkeypatch)
    spoilt[-1, 0] = np.nan
    with config_context(assume_finite=True):
        assert np.isnan(model.transform(spoilt)[-1]).all()
    assert counts == [9]


@pytest.mark.parametrize("kind", [Ridge, K_MEANS])
def test_a_frame_with_a_replaced_column_is_cut(kind, monkeypatch):
    table = pd.DataFrame(X)
    table[2] = 2 * table[2]
    model = kind().fit(table, y)
    whole, counts = model.predict(table), cut_small_tables(monkeypatch)
    assert_allclose(model.predict(table), whole, atol=1e-12)
    assert counts == [9]
