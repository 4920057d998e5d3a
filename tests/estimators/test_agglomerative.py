import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.image import grid_to_graph

from fastml.cluster import AgglomerativeClustering
from fastml.neighbors import kneighbors_graph
from tests.support import run_python

LINKAGES = ["ward", "complete", "average", "single"]
every_linkage = pytest.mark.parametrize("linkage", LINKAGES)


def points(n_rows, n_columns=4):
    return np.random.default_rng(0).normal(size=(n_rows, n_columns))


@every_linkage
@pytest.mark.parametrize(
    "X", [points(2), points(1300), points(400).round(), points(1100).astype("f4"), points(1100, 150)]
)
def test_the_tree_is_scipys(linkage, X):
    model = AgglomerativeClustering(linkage=linkage, compute_distances=True).fit(X)
    assert_allclose(model.linkage_matrix_, hierarchy.linkage(X, linkage), rtol=1e-10)
    assert_array_equal(np.c_[model.children_, model.distances_], model.linkage_matrix_[:, :3])
    assert sorted(hierarchy.dendrogram(model.linkage_matrix_, no_plot=True)["leaves"]) == list(range(len(X)))


@pytest.mark.parametrize("linkage", LINKAGES[1:])
@pytest.mark.parametrize("metric", ["manhattan", "cosine", "canberra", "precomputed", lambda X: cdist(X, X)])
@pytest.mark.parametrize("n_rows", [300, 1100])
def test_other_metrics(linkage, metric, n_rows):
    X = points(n_rows)
    name = {"manhattan": "cityblock", "cosine": "cosine", "canberra": "canberra"}.get(metric, "euclidean")
    given = np.triu(cdist(X, X)) if metric == "precomputed" else X
    found = AgglomerativeClustering(linkage=linkage, metric=metric).fit(given).linkage_matrix_
    assert_allclose(found, hierarchy.linkage(X, linkage, name), rtol=1e-9)


@every_linkage
@pytest.mark.parametrize("n_rows", [200, 1200])
@pytest.mark.parametrize(("unit", "offset"), [(1, 2**30), (2.0**-600, 0), (2.0**600, 0)])
def test_origin_and_unit_change_no_merge(linkage, n_rows, unit, offset):
    X = (points(n_rows) * 2**20).round() / 2**20
    plain, moved = (
        AgglomerativeClustering(linkage=linkage).fit(each).linkage_matrix_ for each in (X, X * unit + offset)
    )
    assert_allclose(moved / [1, 1, unit, 1], plain, rtol=1e-11)


@pytest.mark.parametrize("linkage", LINKAGES[:3])
@pytest.mark.parametrize("cut", [{"n_clusters": 1}, {"n_clusters": 7}, {"n_clusters": None, "distance_threshold": 2.5}])
def test_labels_are_scikit_learns(linkage, cut):
    ours, theirs = (
        kind(linkage=linkage, **cut).fit(points(150))
        for kind in (AgglomerativeClustering, sklearn.cluster.AgglomerativeClustering)
    )
    assert_array_equal(ours.labels_, theirs.labels_)
    assert (ours.n_clusters_, hasattr(ours, "distances_")) == (theirs.n_clusters_, hasattr(theirs, "distances_"))


@pytest.mark.filterwarnings("ignore:the number of connected")
@every_linkage
@pytest.mark.parametrize("connectivity", [grid_to_graph(12, 20), lambda X: kneighbors_graph(X, 1), np.eye(240)[::-1]])
@pytest.mark.parametrize("is_whole", [False, True])
def test_merges_along_a_graph_are_scikit_learns(linkage, connectivity, is_whole):
    options = {
        "linkage": linkage,
        "connectivity": connectivity,
        "compute_distances": True,
        "compute_full_tree": is_whole,
    }
    ours, theirs = (
        kind(9, **options).fit(points(240))
        for kind in (AgglomerativeClustering, sklearn.cluster.AgglomerativeClustering)
    )
    assert_array_equal(ours.children_, np.sort(theirs.children_))
    assert_allclose(ours.distances_, theirs.distances_)
    assert len(set(zip(ours.labels_, theirs.labels_, strict=True))) == 9
    assert ours.n_connected_components_ == theirs.n_connected_components_


@pytest.mark.parametrize(
    "metric", ["precomputed", "canberra", lambda one, other: cdist([one], [other], "canberra")[0, 0]]
)
def test_a_graph_takes_any_metric(metric):
    X = points(40)
    distances, graph = cdist(X, X, "canberra"), scipy.sparse.block_diag([np.ones((20, 20))] * 2)
    model = AgglomerativeClustering(linkage="complete", metric=metric, connectivity=graph)
    with pytest.warns(UserWarning, match="connected components"):
        heights = model.fit(distances if metric == "precomputed" else X).linkage_matrix_[:, 2]
    assert np.isclose(heights[:, None], distances.ravel()).any(axis=1).all()
    assert np.isclose(heights, distances[:20, 20:].min()).any()


@every_linkage
def test_a_huge_outlier_erases_no_distances(linkage):
    model = AgglomerativeClustering(3, linkage=linkage).fit([[0], [100], [1], [101], [1e200]])
    assert model.linkage_matrix_[:2].tolist() == [[0, 2, 1, 2], [1, 3, 1, 2]]
    with pytest.raises(ValueError, match="too large to measure"):
        model.fit([[0], [100], [1], [-1.7e308]])


def test_memory_keeps_the_tree_for_another_cut(tmp_path, monkeypatch):
    model = AgglomerativeClustering(memory=str(tmp_path)).fit(points(30))
    monkeypatch.delattr("fastml.cluster._merging._Distances")
    assert len(set(model.set_params(n_clusters=5).fit_predict(points(30)))) == 5


@pytest.mark.parametrize("linkage", ["complete", "average"])
def test_a_matrix_that_cannot_fit_is_refused_with_its_size(linkage):
    with pytest.raises(MemoryError, match=r"2,000,000 rows would need 32,000\.0 GB"):
        AgglomerativeClustering(linkage=linkage).fit(np.zeros((2_000_000, 1)))


def test_ward_and_single_linkage_take_linear_memory():
    code = """
        import tracemalloc, numpy as np
        from fastml.cluster import AgglomerativeClustering
        X = np.random.default_rng(0).normal(size=(30_000, 2))
        models = [AgglomerativeClustering(linkage=name).fit(X[:2000]) for name in ("ward", "single")]
        tracemalloc.start()
        [model.fit(X) for model in models]
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(code)) < 30_000 * 1000


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({"n_clusters": 9}, points(5), "more clusters than samples"),
        ({"distance_threshold": 1}, points(5), "Exactly one"),
        ({"metric": "cosine"}, points(5), "Ward can only"),
        ({"metric": "cosine", "linkage": "single"}, np.zeros((5, 2)), "zero vectors"),
        ({"metric": "correlation", "linkage": "average"}, np.c_[0:5, 0:5], "must be finite"),
        ({"metric": "precomputed", "linkage": "average"}, points(5), "square"),
        ({"connectivity": np.eye(4)}, points(5), "Wrong shape"),
        ({}, np.c_[[-1.7e308, 1.7e308]], "too large"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, X, message):
    model = AgglomerativeClustering().fit(points(20))
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X)
    assert len(model.labels_) == 20
