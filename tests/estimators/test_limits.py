"""Sizes past a stated limit are refused before anything of that size is made. Those below it work."""

import numpy as np
import psutil
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from fastml.cluster import KMeans
from fastml.ensemble import BaggingRegressor, HistGradientBoostingRegressor, RandomForestRegressor
from fastml.linear_model import LinearRegression
from fastml.metrics import pairwise_distances
from fastml.neighbors import NearestNeighbors
from fastml.svm import SVR
from fastml.tree import DecisionTreeRegressor
from tests.support import EVERY_KIND, table

X, Y = table(40)
TALL, TALL_Y = np.broadcast_to(X[0], (2**28 + 1, X.shape[1])), np.broadcast_to(1, 2**28 + 1)
refused = pytest.raises(ValueError, match="at most 268435456 rows and columns")


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_too_many_rows_or_columns(kind):
    with refused:
        kind().fit(TALL, TALL_Y)
    with refused:
        kind().fit(TALL.T, np.arange(X.shape[1]) % 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: BaggingRegressor(Ridge()).fit(TALL, TALL_Y),
        lambda: HistGradientBoostingRegressor(early_stopping=True).fit(X, Y, X_val=TALL, y_val=TALL_Y),
        lambda: DecisionTreeRegressor().fit(X, Y).prune(TALL, TALL_Y),
        lambda: RandomForestRegressor(2).fit(X, Y).proximity(X, TALL),
    ],
    ids=["other members", "X_val", "prune", "proximity"],
)
def test_too_many_other_rows(call):
    with refused:
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda rows: pairwise_distances(rows),
        lambda rows: NearestNeighbors().fit(rows).kneighbors(rows, len(rows)),
    ],
    ids=["distances", "neighbours"],
)
def test_results_that_no_memory_holds(call):
    with pytest.raises(MemoryError, match="GB are free"):
        call(np.arange(1e6)[:, None])


@pytest.mark.parametrize(
    ("kind", "limit", "message"),
    [
        (DecisionTreeRegressor, "trees.encoding._MOST_SPARSE_VALUES", "distinct values"),
        (SVR, "svm.functions._MOST_PER_CHUNK", "too many stored values"),
    ],
)
def test_too_many_sparse_values(kind, limit, message, monkeypatch):
    rows = scipy.sparse.random_array((40, 5000), density=0.01, format="csr", rng=0)
    monkeypatch.setattr(f"fastml._engines.{limit}", 1000)
    kind().fit(rows[:8], Y[:8])
    with pytest.raises(ValueError, match=message):
        kind().fit(rows, Y)


@pytest.mark.parametrize("kind", [DecisionTreeRegressor, SVR])
def test_indices_that_overflowed_a_narrow_type(kind):
    rows = scipy.sparse.eye_array(40, 40_000, k=35_000, format="csr")
    model = kind().fit(rows, Y)
    rows.indices = rows.indices.astype(np.int16)
    with pytest.raises(ValueError, match="indices"):
        model.predict(rows)


@pytest.mark.parametrize("index", [-1, 4])
def test_a_linear_model_names_a_bad_index_among_few_sparse_rows(index):
    rows = scipy.sparse.csr_array(X[:, :4])
    model = LinearRegression().fit(rows, Y)
    rows.indices[5] = index
    with pytest.raises(ValueError, match="indices"):
        model.predict(rows)


@pytest.mark.skipif(psutil.virtual_memory().total < 12e9, reason="The system must promise 8.6 GB, though none is used.")
@pytest.mark.parametrize(
    "model",
    [LinearRegression(), KMeans(2), DecisionTreeRegressor(), HistGradientBoostingRegressor(max_iter=5)],
    ids=repr,
)
def test_rows_that_lie_past_two_billion_cells(model):
    some = np.random.default_rng(0).normal(size=(64, 1024)).astype(np.float32)
    many = np.zeros((2**21 + 64, 1024), np.float32)
    many[-64:] = some
    expected = model.fit(some, some[:, 5]).predict(some)
    assert np.ptp(expected) > 0
    assert_allclose(model.predict(many)[-64:], expected, rtol=1e-5)
