"""The K-means estimators, beside scikit-learn's in float64."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from fastml.cluster import KMeans, MiniBatchKMeans
from tests.naive import distances as naive
from tests.support import CLUSTERERS

X = naive.hard_table("normal", 3000, 5, 0)
WEIGHTS = np.random.default_rng(0).uniform(0.1, 3, len(X))


def every_form(test):
    forms = pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
    return pytest.mark.usefixtures("_stays_sparse")(forms(test))


@every_form
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"tol": 0.01},
        {"tol": 0},
        {"max_iter": 3},
        {"n_init": 4},
        {"init": "random"},
        {"init": np.r_[X[:11], X[:1] + 99]},
        {"init": lambda _rows, k, random_state: random_state.normal(size=(k, 5)) / 99, "n_init": 2},
    ],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["even", "weighted"])
def test_kmeans_equals_scikit_learn(convert, parameters, weights):
    centred = X - X.mean(axis=0)  # scikit-learn shows a callable the rows less their mean.
    ours, theirs = (
        kind(12, random_state=1, **parameters).fit(convert(centred), sample_weight=weights)
        for kind in (KMeans, sklearn.cluster.KMeans)
    )
    assert ours.n_iter_ == theirs.n_iter_
    assert_array_equal(ours.labels_, theirs.labels_)
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-12)
    assert_allclose(ours.inertia_, theirs.inertia_)
    assert_allclose(ours.transform(convert(X)), theirs.transform(X))
    assert_allclose(ours.score(convert(X), sample_weight=WEIGHTS), theirs.score(X, sample_weight=WEIGHTS))


@every_form
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"batch_size": 100, "max_no_improvement": 3},
        {"tol": 1e-3, "max_no_improvement": None},
        {"max_iter": 1, "init_size": 50, "n_init": 3},
        {"reassignment_ratio": 0.8, "compute_labels": False},
    ],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["even", "weighted"])
def test_mini_batches_equal_scikit_learn(convert, parameters, weights):
    ours, theirs = (
        kind(12, random_state=1, **parameters).fit(convert(X), sample_weight=weights)
        for kind in (MiniBatchKMeans, sklearn.cluster.MiniBatchKMeans)
    )
    assert (ours.n_steps_, ours.n_iter_) == (theirs.n_steps_, theirs.n_iter_)
    assert hasattr(ours, "labels_") == hasattr(theirs, "labels_")
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-12)
    assert_allclose(ours.inertia_, theirs.inertia_)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_partial_fit_equals_scikit_learn(is_weighted):
    ours, theirs = (kind(12, random_state=1) for kind in (MiniBatchKMeans, sklearn.cluster.MiniBatchKMeans))
    for rows in np.split(np.arange(3000), [300, 600, 750, 1500, 1600, 2350]):
        for model in (ours, theirs):
            model.partial_fit(X[rows] * (1 + rows[0] / 999), sample_weight=WEIGHTS[rows] if is_weighted else None)
        assert_array_equal(ours.labels_, theirs.labels_)
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)


@pytest.mark.parametrize("name", naive.TABLES)
@pytest.mark.parametrize(("width", "k"), [(2, 5), (2, 150), (20, 3), (20, 90)])
def test_predict_gives_the_nearest_centre(name, width, k):
    rows = naive.hard_table(name, 70_000, width, 0, "f4")
    model = KMeans(1).fit(rows[:9])
    model.cluster_centers_ = rows[:: len(rows) // k]
    expected = naive.distances(model.cluster_centers_, rows[::23], "sqeuclidean")
    assert_allclose(expected[model.predict(rows)[::23], np.arange(expected.shape[1])], expected.min(axis=0), rtol=1e-14)
    assert model.predict(rows[:1]) == 0


@pytest.mark.parametrize("kind", CLUSTERERS)
def test_float32_far_from_the_origin(kind):
    rows = naive.hard_table("far", 200_000, 3, 0, "f4")
    model = kind(6, random_state=0).fit(rows)
    assert model.cluster_centers_.dtype == model.transform(rows[:9]).dtype == np.float32
    assert_array_equal(model.labels_, model.predict(rows))
    assert_allclose(
        model.inertia_, np.square(rows.astype(float) - model.cluster_centers_[model.labels_]).sum(), rtol=1e-12
    )


@every_form
@pytest.mark.parametrize("init", ["k-means++", "random", np.arange(20.0).reshape(10, 2)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_more_clusters_than_distinct_rows(convert, init, is_weighted):
    rows = np.tile([[0.1, 0.7], [1e9 + 0.3, 0], [-5, 1 / 3]], (1000, 1))
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)"):
        model = KMeans(10, init=init, tol=0, random_state=0).fit(
            convert(rows), sample_weight=WEIGHTS if is_weighted else None
        )
    assert model.n_iter_ < 9
    assert_array_equal(model.cluster_centers_[model.labels_], rows)


@pytest.mark.parametrize("kind", CLUSTERERS)
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_rows_without_weight_attract_no_centre(kind, init):
    weights = np.arange(len(X)) % 50 == 0
    model = kind(9, init=init, random_state=0).fit(X + 1e4 * ~weights[:, None], sample_weight=weights)
    assert np.abs(model.cluster_centers_).max() < 9


@pytest.mark.parametrize("kind", CLUSTERERS)
def test_refusals(kind):
    model = kind(3).fit(X)
    with pytest.raises(ValueError, match="too large"):
        model.fit(X * 1e200)
    with pytest.raises(ValueError, match="too large"):
        model.predict(X[:4] * 1e200)
    with pytest.raises(ValueError, match="number of clusters"):
        kind(3, init=X[:2]).fit(X)
    model.cluster_centers_ = model.cluster_centers_[:, :2]
    with pytest.raises(ValueError, match="number of features"):
        model.predict(X)


def test_empty_clusters_are_filled_beside_a_huge_column():
    rows = np.c_[np.full(len(X), 2.0**60), X]
    assert len(set(KMeans(4, init=rows[[0, 0, 0, 0]]).fit(rows).labels_)) == 4


@pytest.mark.parametrize("kind", CLUSTERERS)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["even", "weighted"])
@every_form
def test_a_huge_constant_column_changes_nothing(kind, weights, convert):
    plain = kind(5, random_state=0).fit(X, sample_weight=weights)
    rows = convert(np.c_[X, np.full(len(X), 1700000000123456789.0), np.full(len(X), 3e17 / 7)])
    model = kind(5, random_state=0, tol=plain.tol * 7 / 5).fit(rows, sample_weight=weights)
    assert_array_equal(model.labels_, plain.labels_)
    assert_allclose(model.transform(rows), plain.transform(X))


@every_form
def test_huge_rows_leave_no_trace(convert):
    rows = np.r_[1e36 / 3, 1e36 / 7, 1e36 / 11, np.arange(100) / 10][:, None]
    assert_allclose(KMeans(4, init=np.zeros((4, 1)), tol=0).fit(convert(rows)).cluster_centers_[0], 4.95)


def test_centres_alone_make_a_model():
    model = KMeans()
    model.cluster_centers_ = X[:3]
    assert model.predict(X[:3]).tolist() == [0, 1, 2]


@every_form
@pytest.mark.parametrize(("n_rows", "k"), [(1, 3), (40, 3), (3000, 200), (3000, 900)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_predict_names_what_is_not_finite(convert, n_rows, k, dtype, value, message):
    model, rows = KMeans(), np.tile(X[:n_rows], 3).astype(dtype)
    model.cluster_centers_, rows[n_rows // 3, 2] = np.tile(X[:k], 3), value
    for method in (model.predict, model.score):
        with pytest.raises(ValueError, match=message):
            method(convert(rows))


def test_a_well_filled_sparse_table_gives_the_dense_model():
    rows, seen = scipy.sparse.csr_array(X * (X > 0.5)), []
    dense, sparse = (KMeans(12, random_state=0).fit(each) for each in (rows.toarray(), rows))
    assert_array_equal(sparse.cluster_centers_, dense.cluster_centers_)
    assert_array_equal(sparse.predict(rows), dense.labels_)
    KMeans(2, init=lambda given, k, **_: seen.append(given) or X[:k], n_init=1).fit(rows)
    assert scipy.sparse.issparse(seen[0])


@pytest.mark.parametrize("seed", range(20))
def test_labels_of_sparse_flags_are_the_predictions(seed):
    rows = scipy.sparse.csr_array(np.random.default_rng(seed).random((200, 20)) < 0.2, dtype=float)
    model = KMeans(60, max_iter=1, random_state=0).fit(rows)
    assert_array_equal(model.labels_, model.predict(rows))


def test_few_sparse_rows_equal_the_batch():
    rows = scipy.sparse.random_array((300, 2000), density=0.01, format="csr", rng=0)
    model = KMeans(9, random_state=0).fit(rows)
    assert_array_equal(model.predict(rows[:5]), model.labels_[:5])
    assert_array_equal(model.transform(rows[:5]), model.transform(rows)[:5])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_columns", [1, 7, 16, 45, 300])
@pytest.mark.parametrize("scale", [1e-22, 1.0, 1e19])
def test_rows_between_centres_get_the_float64_answer_alone_and_together(dtype, n_columns, scale):
    rng = np.random.default_rng(0)
    model = KMeans(7, random_state=0).fit((rng.normal(size=(50, n_columns)) * scale).astype(dtype))
    centres = model.cluster_centers_.astype(float)
    halfway = centres[rng.integers(7, size=(200, 2))].mean(axis=1)
    X = (halfway + rng.normal(size=halfway.shape) * np.geomspace(1e-9, 1, 200)[:, None] * scale).astype(dtype)
    expected = np.square(X[:, None] - centres).sum(axis=2).argmin(axis=1)
    assert model.predict(X).tolist() == [model.predict(row[None])[0] for row in X] == expected.tolist()


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_one_row_sees_changed_centres_and_bad_values(form, bad):
    model, row = KMeans(2, random_state=0).fit([[0.0], [1.0], [9.0]]), form([[8.0]])
    label = model.predict(row)[0]
    model.cluster_centers_[1 - label] = 8
    assert model.predict(row).tolist() == [1 - label]
    with pytest.raises(ValueError, match="NaN"):
        model.predict(row * np.nan)
    model.cluster_centers_[label] = bad
    with pytest.raises(ValueError, match="cluster_centers_ contains"):
        model.predict(row)


def test_parameters_that_passed_do_not_vouch_for_equal_ones_of_another_type():
    KMeans(2).fit([[0.0], [1.0]])
    for _ in range(2):
        with pytest.raises(ValueError, match="n_clusters"):
            KMeans(2.0).fit([[0.0], [1.0]])
