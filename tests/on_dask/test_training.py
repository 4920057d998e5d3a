"""Fits on Dask's local scheduler, beside fits in memory."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

import fastml
from fastml._core.quantiles import quantile_of
from fastml._core.sharded_quantiles import sharded_quantiles
from fastml._core.shards import Host, Partition, Resources, Shards
from fastml._dask import forests
from fastml.cluster import KMeans
from fastml.decomposition import PCA
from fastml.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from fastml.linear_model import ElasticNet, Lasso, LinearRegression, LogisticRegression, Ridge
from fastml.naive_bayes import GaussianNB
from tests.on_dask.support import assert_same_fit, awkward, fit_both, sorted_rows
from tests.support import BAYES, FORESTS, assert_same_trees, output, table

weighted = pytest.mark.parametrize("is_weighted", [False, True])


@pytest.fixture(params=["memory", "files"])
def _either_store(request, monkeypatch):
    monkeypatch.setattr(Resources, "has_room", lambda _: request.param == "memory")


@weighted
@pytest.mark.parametrize("n_targets", [0, 1, 3])
@pytest.mark.parametrize(
    "model",
    [
        LinearRegression(),
        LinearRegression(positive=True),
        LinearRegression(fit_intercept=False),
        Ridge(30),
        Lasso(0.05, tol=1e-12),
        ElasticNet(0.05, tol=1e-12),
    ],
    ids=repr,
)
def test_regressions(model, n_targets, is_weighted):
    X, y, weights = sorted_rows(model)
    y = np.c_[y, y**2, -y][:, :n_targets] if n_targets else y
    assert_same_fit(*fit_both(model, X, y, weights if is_weighted else None), "coef_ intercept_")


@pytest.mark.usefixtures("_either_store")
@pytest.mark.parametrize("n_rows", [7, 3000])
def test_least_squares_keeps_its_digits_and_its_least_norm(n_rows):
    X, y, _ = sorted_rows(LinearRegression(), n_rows)
    X = np.c_[X, X[:, 0] + X[:, 1], np.full(n_rows, 7.0), 1.7e9 + np.arange(n_rows), 1e-7 * X[:, 2] ** 2]
    lazy, eager = fit_both(LinearRegression(), X, y)
    assert lazy.rank_ == eager.rank_
    assert_allclose(lazy.predict(X), eager.predict(X), atol=1e-6)
    assert_allclose(lazy.coef_[:-1], eager.coef_[:-1], atol=1e-6)


@weighted
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"class_weight": "balanced"}, {"penalty": None}, {"l1_ratio": 1, "C": 0.02}, {"l1_ratio": 0.5, "C": 0.1}],
    ids=repr,
)
@pytest.mark.parametrize("offset", [None, 1e3])
def test_logistic(offset, options, n_classes, is_weighted):
    model = LogisticRegression(tol=1e-8, fit_intercept=offset is None, **options)
    X, y, weights = sorted_rows(model, n_classes=n_classes)
    lazy, eager = fit_both(model, X := X + (offset or 0), np.array(list("cab"))[y], weights if is_weighted else None)
    assert_array_equal(lazy.classes_, eager.classes_)
    assert_allclose(lazy.predict_proba(X), eager.predict_proba(X), atol=1e-5)


def test_a_warning_reaches_the_caller():
    X, y, _ = sorted_rows(LogisticRegression())
    with pytest.warns(ConvergenceWarning):
        LogisticRegression(max_iter=1).fit(awkward(X), awkward(y))


@pytest.mark.parametrize("wanted", [None, 2, 0.9, "mle"])
def test_components(wanted):
    X = sorted_rows(PCA())[0] * [1, 1e-4, 1e3, 1, 1, 1]
    assert_same_fit(*fit_both(PCA(wanted), X), "components_ explained_variance_ mean_ noise_variance_")


@weighted
@pytest.mark.parametrize("kind", BAYES)
def test_naive_bayes(kind, is_weighted):
    X, y, weights = sorted_rows(kind())
    lazy, eager = fit_both(kind(), X, y, weights if is_weighted else None)
    assert_same_fit(lazy, eager, "class_count_")
    assert_allclose(lazy.predict_log_proba(X), eager.predict_log_proba(X), atol=1e-9)
    lazy.partial_fit(awkward(X[::-1]), awkward(y))
    assert_allclose(lazy.predict_log_proba(X), eager.partial_fit(X[::-1], y).predict_log_proba(X), atol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        Ridge(),
        LogisticRegression(tol=1e-8),
        PCA(3),
        KMeans(4, random_state=0),
        RandomForestRegressor(4, random_state=0),
    ],
    ids=repr,
)
def test_sparse_partitions(model):
    X, y, _ = sorted_rows(model)
    X *= X % 1 < 0.3
    lazy = clone(model).fit(awkward(X).map_blocks(scipy.sparse.csr_array), awkward(y))
    use = getattr(type(model), "transform", type(model).predict if hasattr(model, "predict") else None)
    assert_allclose(use(lazy, X), use(model.fit(scipy.sparse.csr_array(X), y), X), atol=1e-3)


@pytest.mark.usefixtures("_either_store")
@weighted
@pytest.mark.parametrize("init", ["k-means++", "random", "with empty clusters"])
def test_kmeans_from_the_same_start(init, is_weighted):
    X, _, weights = sorted_rows(KMeans())
    X += np.random.default_rng(1).random(X.shape)  # Without ties.
    start = np.vstack([X[::600], X[1:4] + 1e3]) if " " in init else init
    lazy, eager = fit_both(KMeans(init=start, random_state=0), X, None, weights if is_weighted else None)
    assert_same_fit(lazy, eager, "cluster_centers_ inertia_ n_iter_")
    assert_array_equal(lazy.labels_.compute(), eager.labels_)


def test_seeding_from_a_sample_finds_tiny_far_clusters():
    X = np.random.default_rng(0).normal(size=(400_000, 2))
    X[-6:] += 1e4 * np.array([[1, 0], [0, 1], [-1, 0]]).repeat(2, axis=0)
    lazy, eager = fit_both(KMeans(4, random_state=0), X)
    assert lazy.inertia_ == pytest.approx(eager.inertia_)


_BOOSTERS = [
    HistGradientBoostingClassifier(),
    HistGradientBoostingClassifier(class_weight="balanced", max_features=0.5, l2_regularization=1),
    HistGradientBoostingClassifier(class_weight={0: 3}, categorical_features=[4], interaction_cst="pairwise"),
    HistGradientBoostingRegressor(monotonic_cst=[0, 1, 0, 0, 0, 0], max_leaf_nodes=None, max_depth=5),
    HistGradientBoostingRegressor(loss="absolute_error"),
    HistGradientBoostingRegressor(loss="quantile", quantile=0.8),
    HistGradientBoostingRegressor(loss="poisson"),
    HistGradientBoostingRegressor(loss="gamma", early_stopping=True, validation_fraction=None, tol=1e-3),
]


@pytest.mark.usefixtures("_either_store")
@weighted
@pytest.mark.parametrize("model", _BOOSTERS, ids=repr)
def test_boosting_from_the_same_edges(model, is_weighted):
    model = clone(model).set_params(max_iter=15, random_state=0)
    X, y, weights = sorted_rows(model, 6000, 3 if model.max_features == 1 else 2)
    X[:, 3] = np.random.default_rng(1).normal(size=len(X))
    X[:2000:3, 0], X[:, 5] = np.nan, X[:, 5] * (np.arange(len(X)) % 50 == 0)
    lazy, eager = fit_both(model, X, y, weights if is_weighted else None)
    assert_same_fit(lazy, eager, "n_iter_ train_score_ feature_importances_")
    assert_allclose(output(lazy, X), output(eager, X), atol=1e-9)


def test_boosting_on_bundled_and_listed_columns_and_a_warm_start():
    X = (np.random.default_rng(0).random((20_000, 70)) < np.linspace(0.01, 0.5, 70)).astype(np.uint8)
    X = np.c_[X[:, ::-1], np.where(X[:, 0], np.nan, X[:, 60] + X[:, 69]), X[:, 68] + 2 * X[:, 67]]
    model, y = (
        HistGradientBoostingRegressor(max_iter=5, max_leaf_nodes=7, early_stopping=False),
        np.nansum(X[:, ::5], axis=1),
    )
    lazy, eager = (each.set_params(warm_start=True, max_iter=9) for each in fit_both(model, X, y))
    assert_allclose(lazy.fit(awkward(X), awkward(y)).predict(X), eager.fit(X, y).predict(X), atol=1e-9)


def test_boosting_by_default_on_many_distinct_values_is_as_accurate():
    X, signal = table(120_000, missing=0.05)
    order = signal[:100_000].argsort()
    lazy, eager = fit_both(HistGradientBoostingRegressor(random_state=0, subsample=0.8), X[order], signal[order])
    assert lazy.do_early_stopping_
    assert lazy.validation_score_[-1] == pytest.approx(eager.validation_score_[-1], rel=0.1)
    assert lazy.score(X[100_000:], signal[100_000:]) > eager.score(X[100_000:], signal[100_000:]) - 0.002


def frame_with_text(n_rows=4000):
    random = np.random.default_rng(0)
    towns = np.sort(random.integers(300, size=n_rows))
    frame = pd.DataFrame({"size": random.normal(size=n_rows), "town": [f"town {each}" for each in towns]})
    frame["kind"] = pd.Series(random.choice(["1", "2"], n_rows)).where(towns < 250, "other").where(towns > 80)
    frame["count"] = pd.array(random.integers(5, size=n_rows), "Int64")
    return frame, pd.Series(np.where((towns % 3 == 0) ^ (frame["size"] > 1), "yes", "no"))


@pytest.mark.parametrize("model", [HistGradientBoostingClassifier(max_iter=9), RandomForestClassifier(9)], ids=repr)
def test_categories_that_partitions_lack(model):
    (X, y), model = frame_with_text(), clone(model).set_params(random_state=0)
    lazy, eager = fit_both(model, X, y, spread=lambda values: dd.from_pandas(values, npartitions=7))
    assert lazy._categories == eager._categories
    assert_array_equal(lazy.feature_names_in_, X.columns)
    assert_allclose(lazy.predict_proba(dd.from_pandas(X, npartitions=3)).compute(), eager.predict_proba(X), atol=1e-9)


@weighted
@pytest.mark.parametrize("kind", FORESTS)
def test_a_forest_whose_rows_fit_is_that_from_memory(kind, is_weighted):
    model = kind(20, bootstrap=True, oob_score=True, warm_start=True, random_state=0)
    X, y, weights = sorted_rows(model, 1000)
    lazy, eager = fit_both(model, X, y, weights if is_weighted else None)
    assert_same_fit(lazy, eager, "oob_score_")
    lazy.set_params(n_estimators=23).fit(awkward(X), awkward(y))
    assert_same_trees(lazy, eager.set_params(n_estimators=23).fit(X, y))


@pytest.mark.parametrize("kind", [RandomForestClassifier, RandomForestRegressor])
def test_a_forest_on_samples_is_about_as_accurate(kind, monkeypatch):
    monkeypatch.setattr(forests._Sampler, "most_rows", lambda *_: 5000)
    X, y, _ = sorted_rows(model := kind(40, min_samples_leaf=5, random_state=0), 30_000)
    y[5] = 7
    lazy, eager = fit_both(model, X[1::2], y[1::2])
    assert lazy.score(X[::2], y[::2]) > eager.score(X[::2], y[::2]) - 0.015
    assert len(np.unique(np.concatenate(lazy.estimators_samples_))) > 10_000
    assert not is_classifier(model) or 7 in lazy.classes_
    with pytest.raises(ValueError, match="oob_score needs all rows"):
        kind(oob_score=True).fit(awkward(X), awkward(y))


@pytest.mark.parametrize("most_rows", [5000, 10**9])
def test_isolation(most_rows, monkeypatch):
    monkeypatch.setattr(forests._Sampler, "most_rows", lambda *_: most_rows)
    X = np.random.default_rng(0).normal(size=(20_000, 4))
    X[:400] += 5
    lazy, eager = fit_both(IsolationForest(contamination=0.02, random_state=0), X)
    assert roc_auc_score(np.arange(len(X)) >= 400, lazy.score_samples(X)) > 0.99
    assert np.mean(lazy.predict(X) < 0) == pytest.approx(0.02, abs=0.004)
    assert np.array_equal(lazy.score_samples(X), eager.score_samples(X)) == (most_rows > len(X))
    assert np.max(lazy.estimators_samples_) > 19_000


@pytest.mark.parametrize(
    "model",
    [LinearRegression(), GaussianNB(), KMeans(), HistGradientBoostingClassifier(), RandomForestRegressor(3)],
    ids=repr,
)
def test_a_model_from_dask_can_be_saved(model, tmp_path):
    X, y, _ = sorted_rows(model)
    model, file = clone(model).fit(awkward(X), awkward(y)), tmp_path / "model"
    fastml.save(model, file)
    assert_array_equal(fastml.load(file).predict(X), model.predict(X))
    assert b"dask" not in pickle.dumps(model)


def test_targets_that_are_cut_otherwise(tmp_path):
    X, y, _ = sorted_rows(Ridge())
    pd.DataFrame(X).add_prefix("x").assign(y=y).pipe(dd.from_pandas, 12).to_parquet(tmp_path)
    frame, wanted = dd.read_parquet(tmp_path), Ridge().fit(X, y).coef_
    features, shuffled = frame.drop(columns="y"), frame.shuffle("x4")
    for pair in [
        (features, frame.y),
        (features, y),
        (features, awkward(y)),
        (features, frame.y.repartition(npartitions=5)),
        (features, dd.read_parquet(tmp_path, columns=["y"]).y),
        (features.values, frame.y),
        (da.from_array(X, chunks=(700, 2)), awkward(y)),
        (shuffled.drop(columns="y"), shuffled.y),
    ]:
        assert_allclose(Ridge().fit(*pair).coef_, wanted)
    assert_allclose(Ridge(2).fit(features, frame.y, sample_weight=2.0).coef_, wanted)


@pytest.mark.parametrize("as_array", ["X", "y", "Xy"])
def test_arrays_that_dask_would_shuffle_apart_are_refused(as_array):
    X, y, _ = sorted_rows(Ridge())
    frame = dd.from_pandas(pd.DataFrame(X).add_prefix("x").assign(y=y), 6).shuffle("x4")

    def fit_on(table):
        pair = {"X": table.drop(columns="y"), "y": table.y}
        return Ridge().fit(*(each.values if name in as_array else each for name, each in pair.items()))

    with pytest.raises(ValueError, match="different orders"):
        fit_on(frame)
    assert_allclose(fit_on(frame.persist()).coef_, Ridge().fit(X, y).coef_)


def test_a_pipeline_on_numbers_written_as_text():
    X, y, _ = sorted_rows(model := make_pipeline(PCA(3), LogisticRegression(tol=1e-8)))
    X = pd.DataFrame(X).add_prefix("x").astype({"x0": str})
    lazy = dd.from_pandas(X, 4)
    assert_allclose(
        clone(model).fit(lazy, y).predict_proba(lazy).compute(), model.fit(X, y).predict_proba(X), atol=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: (np.where(X > 31, np.nan, X), y), "contains NaN"),
        (lambda X, y: (X, np.where(y > 7, np.inf, y)), "infinity"),
        (lambda X, y: (X, y[1:]), "inconsistent numbers"),
        (lambda X, y: (X[:0], y[:0]), "0 sample"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    X, y, _ = sorted_rows(Ridge())
    model = Ridge().fit(X[:, :2], y)
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        model.fit(*(da.from_array(each, chunks=(500, *each.shape[1:])) for each in change(X, y)))
    assert all(vars(model)[name] is value for name, value in before.items())


def test_a_failure_inside_a_tree_is_raised(monkeypatch):
    original, n_calls = Shards.on_hosts, iter(range(10**6))
    monkeypatch.setattr(Shards, "on_hosts", lambda *a, **k: 1 / 0 if next(n_calls) == 50 else original(*a, **k))
    X, y, _ = sorted_rows(model := HistGradientBoostingRegressor(categorical_features=[4]))
    with pytest.raises(ZeroDivisionError):
        model.fit(awkward(X), awkward(y))
    assert "_trees" not in vars(model)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=30), st.floats(0.01, 0.99), st.booleans())
def test_sharded_quantiles(values, share, interpolates):
    values, resources = np.array(values), Resources(1, 1 << 60, None)
    weights = np.ones(len(values)) if interpolates else np.arange(len(values)) % 3 + 0.5
    parts = [Partition(i, resources, values[i::3].copy(), None, weights[i::3]) for i in range(min(3, len(values)))]
    found = sharded_quantiles(Shards(Host(0, resources, parts)), lambda p: [(p.X, p.weights)], share, interpolates)
    assert found.tolist() == [quantile_of(values, weights, share, interpolates)]
