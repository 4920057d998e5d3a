"""The neighbour models and `pairwise_distances`, beside scikit-learn's and SciPy's on tables where those are right."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import sklearn.metrics
import sklearn.neighbors
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from fastml import neighbors
from fastml.metrics import pairwise_distances
from fastml.neighbors import KNeighborsClassifier, LocalOutlierFactor, NearestNeighbors, RadiusNeighborsClassifier
from tests.naive import distances as naive

X, QUERIES = np.split(naive.hard_table("normal", 340, 4, 0), [300])


def both(name, **parameters):
    return (getattr(module, name)(**parameters) for module in (neighbors, sklearn.neighbors))


@pytest.mark.parametrize("name", ["KNeighbors", "RadiusNeighbors"])
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize("queries", [np.r_[QUERIES, X[:5]], None], ids=["new", "own"])
def test_votes_and_means(name, weights, n_outputs, queries):
    y = X[:, :n_outputs].squeeze() + X[:, 3:].squeeze()[0]
    size = {"n_neighbors": 6} if name[0] == "K" else {"radius": 2.6}
    ours, theirs = (each.fit(X, y) for each in both(f"{name}Regressor", weights=weights, **size))
    assert_allclose(ours.predict(queries), theirs.predict(queries))
    labels = np.array(["a", "bb", "c"])[(np.floor(y * 2) % 3).astype(int)]
    ours, theirs = (each.fit(X, labels) for each in both(f"{name}Classifier", weights=weights, **size))
    assert_array_equal(ours.predict(queries), theirs.predict(queries))
    assert_allclose(ours.predict_proba(queries), theirs.predict_proba(queries))


def test_many_classes_are_counted_in_blocks():
    wide = naive.hard_table("normal", 3000, 3, 0)
    assert_array_equal(KNeighborsClassifier(1).fit(wide, np.arange(3000)).predict(wide), np.arange(3000))


def test_rows_without_neighbours():
    y, far = np.where(X[:, 0] > 1, "a", "b"), np.r_[X[:1], X[:1] + 99]
    with pytest.raises(ValueError, match=r"No neighbors found for test samples array\(\[1\]\)"):
        RadiusNeighborsClassifier().fit(X, y).predict(far)
    assert RadiusNeighborsClassifier(outlier_label="most_frequent").fit(X, y).predict_proba(far)[1].tolist() == [0, 1]
    with pytest.warns(UserWarning, match="not in training classes"):
        assert RadiusNeighborsClassifier(outlier_label="unknown").fit(X, y).predict(far)[1] == "unknown"
    with pytest.warns(UserWarning, match="predicting NaN"):
        assert np.isnan(neighbors.RadiusNeighborsRegressor().fit(X, y == "a").predict(far)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("metric", "parameters"),
    [
        ("cityblock", {}),
        ("chebyshev", {}),
        ("minkowski", {"p": 3}),
        ("minkowski", {"p": 1.5, "w": np.arange(4.0)}),
        ("cosine", {}),
        ("sqeuclidean", {}),
        ("canberra", {}),
        ("correlation", {}),
        ("seuclidean", {"V": np.arange(1.0, 5)}),
        ("mahalanobis", {"VI": np.eye(4) + 0.3}),
        (lambda one, other, floor: np.abs(one - other).clip(floor).sum(), {"floor": 0.01}),
    ],
)
@pytest.mark.parametrize("algorithm", ["auto", "kd_tree", "brute"])
def test_metrics_block_by_block(metric, parameters, algorithm, monkeypatch):
    monkeypatch.setattr("fastml._core.slicing._BLOCK_CELLS", 1000)
    every = cdist(QUERIES, X, metric, **parameters)
    assert_allclose(pairwise_distances(QUERIES, X, metric, **parameters), every)
    model = NearestNeighbors(metric=metric, metric_params=parameters, p=None, algorithm=algorithm).fit(X)
    assert_array_equal(model.kneighbors(QUERIES, return_distance=False), every.argsort(axis=1)[:, :5])
    graph = model.radius_neighbors_graph(QUERIES, radius := np.median(every), "distance")
    assert_allclose(graph.toarray(), every * (every <= radius))


def test_haversine_and_gaps():
    places, gappy = X[:, :2] / 2, np.where(X > 1.5, np.nan, X)
    for metric, given in (("haversine", places), ("nan_euclidean", gappy)):
        every = sklearn.metrics.pairwise_distances(given[:30], given[30:], metric)
        model = NearestNeighbors(metric=metric).fit(given[30:])
        assert_allclose(model.kneighbors(given[:30])[0], np.sort(every)[:, :5], atol=1e-10)
        assert_array_equal(model.radius_neighbors_graph(given[:30], 0.4).toarray(), every <= 0.4)
    assert_allclose(pairwise_distances(gappy + 1e9, metric="nan_euclidean")[:30, 30:], every, atol=1e-6)


def test_precomputed_distances():
    direct = NearestNeighbors(n_neighbors=4).fit(X)
    graphs = (direct.kneighbors_graph(each, 9, "distance").tocoo() for each in (X, QUERIES))
    for fitted, asked in ((cdist(X, X), cdist(QUERIES, X)), graphs):
        model = NearestNeighbors(n_neighbors=4, metric="precomputed").fit(fitted)
        assert_array_equal(model.kneighbors(asked), direct.kneighbors(QUERIES))
        assert_array_equal(model.kneighbors(), direct.kneighbors())
    with pytest.raises(ValueError, match="only 8 neighbors"):
        model.kneighbors(n_neighbors=9)


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("include_self", [False, True, "auto"])
@pytest.mark.parametrize(("name", "size"), [("kneighbors_graph", 3), ("radius_neighbors_graph", 0.9)])
def test_graphs(mode, include_self, name, size):
    ours, theirs = both(
        name, X=X, **{"n_neighbors" if size == 3 else "radius": size}, mode=mode, include_self=include_self, p=1
    )
    assert type(ours) is type(theirs)
    assert ours.nnz == theirs.nnz
    assert_allclose(ours.toarray(), theirs.toarray())


def test_radius_results_are_in_the_order_asked_for():
    model = NearestNeighbors(radius=2).fit([[3], [1], [0], [2], [1]])
    assert model.radius_neighbors([[0]], return_distance=False)[0].tolist() == [1, 2, 3, 4]
    distances, rows = model.radius_neighbors([[0], [9]], sort_results=True)
    assert [distances[0].tolist(), rows[0].tolist(), rows[1].tolist()] == [[0, 1, 1, 2], [2, 1, 4, 3], []]


@pytest.mark.parametrize("contamination", ["auto", 0.2])
def test_outlier_factors(contamination):
    ours, theirs = both("LocalOutlierFactor", contamination=contamination, n_neighbors=9)
    assert_array_equal(ours.fit_predict(X), theirs.fit_predict(X))
    assert_allclose(ours.negative_outlier_factor_, theirs.negative_outlier_factor_)
    assert_allclose(
        LocalOutlierFactor(9).fit(X * 1e-14).negative_outlier_factor_, theirs.negative_outlier_factor_, 1e-5
    )
    ours, theirs = (each.fit(X) for each in both("LocalOutlierFactor", contamination=contamination, novelty=True))
    assert_allclose(ours.decision_function(2 * QUERIES), theirs.decision_function(2 * QUERIES))
    assert_array_equal(ours.predict(2 * QUERIES), theirs.predict(2 * QUERIES))


def test_pairwise_types_and_refusals():
    single = (X + 3000).astype("f4")
    assert_array_equal(pairwise_distances(single), cdist(single, single).astype("f4"), strict=True)
    assert_array_equal(pairwise_distances(single, X, squared=True), cdist(single, X, "sqeuclidean"), strict=True)
    assert np.isnan(pairwise_distances([[np.nan], [1]], [[0]], ensure_all_finite=False)).tolist() == [[True], [False]]
    for arguments, message in [((X, X[:, :2]), "Incompatible"), ((X, X, "nope"), "metric"), (([[np.nan]],), "NaN")]:
        with pytest.raises(ValueError, match=message):
            pairwise_distances(*arguments)


@pytest.mark.parametrize("width", [3, 20])
def test_callers_on_several_threads_get_their_own_answers(width):
    rows = naive.hard_table("normal", 2000, width, 0)
    model = NearestNeighbors().fit(rows)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda i: model.kneighbors(rows[i : i + 1], 1 + i % 3)[1][0, 0], range(2000))
    assert list(found) == list(range(2000))


@pytest.mark.usefixtures("_stays_sparse")
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_memory_stays_near_the_inputs_size(convert):
    rows = naive.hard_table("normal", 40_000, 32, 0, "f4")
    given = convert(rows)
    NearestNeighbors().fit(given[:9000]).kneighbors(given[:200])  # Compiling allocates too.
    tracemalloc.start()
    model = NearestNeighbors().fit(given)
    index_size = tracemalloc.get_traced_memory()[0]
    model.kneighbors(given[:1000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert index_size < (rows.nbytes if given is rows else 2.2 * rows.nbytes)
    assert peak < 1000 * 40_000


@pytest.mark.parametrize(
    ("metric", "parameters"),
    [
        ("seuclidean", {"V": [0.25, 4, 4]}),
        ("minkowski", {"p": 1, "w": [3, 7, 0]}),
        ("mahalanobis", {"VI": np.eye(3) + 1}),
    ],
)
def test_mapped_metrics_keep_ties(metric, parameters):
    rows = np.random.default_rng(0).integers(12, size=(400, 3)) + 1.7e9
    every = cdist(rows, rows, metric, **parameters)
    model = NearestNeighbors(metric=metric, metric_params=parameters, p=None)
    assert_array_equal(model.fit(rows).kneighbors(rows, 9)[1], every.argsort(axis=1, kind="stable")[:, :9])
    np.fill_diagonal(every, np.inf)
    assert_array_equal(model.kneighbors()[1], every.argsort(axis=1, kind="stable")[:, :5])
    assert_array_equal(model.radius_neighbors_graph(radius=6).toarray(), every <= 6)
    found = model.radius_neighbors(radius=6, sort_results=True)[1][0]
    assert_array_equal(found, every[0].argsort(kind="stable")[: len(found)])


@pytest.mark.parametrize(("metric", "name"), [("mahalanobis", "VI"), ("mahalanobis", "V"), ("seuclidean", "V")])
def test_parameters_of_the_wrong_shape(metric, name):
    with pytest.raises(ValueError, match="has shape"):
        NearestNeighbors(metric=metric, metric_params={name: np.eye(3)}).fit(X)
    with pytest.raises(ValueError, match="has shape"):
        pairwise_distances(X, metric=metric, **{name: np.eye(3)})


@pytest.mark.parametrize("metric", ["braycurtis", "correlation", "dice"])
def test_rows_find_themselves(metric):
    rows = np.r_[np.zeros((1, 4)), np.abs(X)]
    assert NearestNeighbors(metric=metric).fit(rows).radius_neighbors_graph(rows, 0).diagonal().all()


def test_callables_get_rows_of_the_given_kind():
    flags = NearestNeighbors(metric=lambda one, other: (one ^ other).sum(), algorithm="brute").fit(X > 0)
    assert not flags.kneighbors(X[:3] > 0)[0].any()
    model = NearestNeighbors(metric=lambda one, other: abs((one * other.T)[0, 0])).fit(scipy.sparse.csr_matrix(X[:9]))
    assert_allclose(model.kneighbors(scipy.sparse.csr_matrix(X[:1]))[0], np.sort(np.abs(X[:1] @ X[:9].T))[:, :5])


@pytest.mark.parametrize(
    "index", [sklearn.neighbors.BallTree(X, metric="l1"), sklearn.neighbors.NearestNeighbors(p=1).fit(X)]
)
def test_an_index_as_input_needs_its_metric(index):
    assert_array_equal(NearestNeighbors(p=1).fit(index).kneighbors(), NearestNeighbors(p=1).fit(X).kneighbors())
    with pytest.raises(ValueError, match="another metric"):
        NearestNeighbors().fit(index)


@pytest.mark.parametrize("k", [3, 40])
@pytest.mark.parametrize("algorithm", ["kd_tree", "brute"])
def test_rows_spoilt_after_the_fit_give_no_stray_index(k, algorithm):
    rows = X.copy()
    model = NearestNeighbors(n_neighbors=k, algorithm=algorithm).fit(rows)
    rows[:] = np.nan
    with pytest.raises(ValueError, match="changed since the fit"):
        model.kneighbors_graph(QUERIES)


def test_a_constant_column_has_no_part_in_standardised_distances():
    X = np.random.default_rng(0).normal(size=(60, 2))
    plain, widened = (
        NearestNeighbors(metric="seuclidean").fit(each).kneighbors() for each in (X, np.c_[X, [0.1] * 60])
    )
    assert_allclose(widened, plain)


@pytest.mark.parametrize(
    ("metric", "parameters"),
    [("seuclidean", {"V": [1, 0]}), ("seuclidean", {"V": [1, np.nan]}), ("mahalanobis", {"VI": -np.eye(2)})],
)
def test_scales_that_make_no_distance_are_refused(metric, parameters):
    with pytest.raises(ValueError, match="positive scale"):
        NearestNeighbors(metric=metric, metric_params=parameters).fit(np.eye(2))


@pytest.mark.parametrize("size", [1e-42, 1e40, 1e160])
def test_weighted_minkowski_distances_of_extreme_sizes(size):
    model = NearestNeighbors(n_neighbors=2, p=8, metric_params={"w": [1.0]}).fit(np.c_[[0, 7, 1, 3]] * size)
    distances, rows = model.kneighbors()
    assert rows.tolist() == [[2, 3], [3, 2], [0, 3], [2, 0]]
    assert_allclose(distances[0], [size, 3 * size])


def test_angles_too_large_to_subtract_are_refused():
    with pytest.raises(ValueError, match="too large"):
        NearestNeighbors(metric="haversine").fit([[0, 0], [1e20, 1]])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_a_dense_index_of_a_well_filled_matrix_finds_the_same(metric, monkeypatch):
    X = scipy.sparse.random_array((500, 60), density=0.3, format="csr", rng=0)
    found = NearestNeighbors(metric=metric).fit(X[50:]).kneighbors(X[:50])
    monkeypatch.setattr("fastml._core.density.LEAST_FILL", 2)
    assert_allclose(found, NearestNeighbors(metric=metric).fit(X[50:]).kneighbors(X[:50]), rtol=1e-12)
