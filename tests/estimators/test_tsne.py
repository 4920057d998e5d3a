import numpy as np
import pytest
import scipy.sparse
import sklearn.manifold
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

from fastml.manifold import TSNE
from fastml.neighbors import KNeighborsClassifier, kneighbors_graph
from tests.naive.pairwise import divergence

DIGITS, LABELS = load_digits(return_X_y=True)
X = DIGITS[:300] + np.random.default_rng(0).random((300, 64)) / 10  # Without ties.


def embed(rows=X, **options):
    return TSNE(**{"random_state": 0} | options).fit(rows)


@pytest.mark.parametrize(
    ("n_components", "method"), [(1, "barnes_hut"), (2, "barnes_hut"), (3, "barnes_hut"), (2, "exact"), (4, "exact")]
)
def test_the_divergence_is_as_reported_and_as_low_as_scikit_learns(n_components, method):
    options = {"n_components": n_components, "method": method, "perplexity": 15, "random_state": 0}
    model, count = TSNE(**options).fit(X), 299 if method == "exact" else 46
    found = divergence(X, model.embedding_, 15, count)
    assert model.kl_divergence_ == pytest.approx(found, abs=1e-4 if method == "exact" else 0.02)
    assert found < 1.05 * divergence(X, sklearn.manifold.TSNE(**options).fit_transform(X), 15, count)


@pytest.mark.parametrize("options", [{}, {"n_components": 3}, {"n_components": 4, "method": "exact", "max_iter": 300}])
def test_new_rows_land_among_their_class_whatever_comes_with_them(options):
    model = embed(DIGITS[:700], **options)
    before, places = model.embedding_.copy(), model.transform(DIGITS[700:1100])
    judge, direct = (KNeighborsClassifier().fit(each, LABELS[:700]) for each in (before, DIGITS[:700]))
    assert judge.score(places, LABELS[700:1100]) > direct.score(DIGITS[700:1100], LABELS[700:1100]) - 0.02
    assert cdist(places, before).min() > 0
    assert_allclose(model.transform(DIGITS[705:706])[0], places[5], atol=1e-3 * ("method" in options))
    assert_array_equal(model.transform(DIGITS[:700]), before)


@pytest.mark.filterwarnings("ignore:X is constant")
@pytest.mark.parametrize("init", ["pca", "random"])
@pytest.mark.parametrize(
    "rows", [np.ones((200, 3)), X[:3].repeat(150, axis=0), X[:100].repeat(2, axis=0), X[:40, 9:10]]
)
def test_duplicates_and_flat_tables_embed_finitely(rows, init):
    model = embed(rows, init=init)
    assert np.isfinite(
        [*model.embedding_.ravel(), *model.transform(rows[:3] + 0.1).ravel(), model.kl_divergence_]
    ).all()


@pytest.mark.parametrize("rows", [X * 1e-30, X * 1e30, X + 1e9, X.astype("f4"), scipy.sparse.csr_array(X)])
def test_origin_unit_and_form_dont_matter(rows):
    assert divergence(X, embed(rows).embedding_, 30, 91) == pytest.approx(embed().kl_divergence_, abs=0.03)


def test_metrics_agree_with_their_precomputed_distances():
    direct = embed(metric="minkowski", metric_params={"p": 1}, init="random")
    graph = kneighbors_graph(X, 91, mode="distance", p=1)
    for distances in (cdist(X, X, "cityblock"), graph):
        given = embed(distances, metric="precomputed", init="random")
        assert given.kl_divergence_ == pytest.approx(direct.kl_divergence_, abs=0.02)
    assert_array_equal(given.embedding_, direct.embedding_)
    assert_allclose(
        given.transform(cdist(DIGITS[300:320], X, "cityblock")), direct.transform(DIGITS[300:320]), atol=1e-3
    )


def test_new_rows_stay_near_their_neighbours_in_a_sparse_embedding():
    model = embed(X[:40], perplexity=5)
    assert_array_equal(cdist(model.transform(X[:40] + 1e-6), model.embedding_).argmin(axis=1), range(40))


def test_threads_change_nothing():
    assert_array_equal(embed(DIGITS[:600], n_jobs=1).embedding_, embed(DIGITS[:600]).embedding_)


def test_the_schedule_follows_its_options():
    start = np.random.default_rng(0).normal(size=(300, 2))
    still = embed(init=start, learning_rate=1e-9, n_iter_without_progress=40, min_grad_norm=0)
    assert_allclose(still.embedding_, start, atol=1e-3)
    assert still.n_iter_ == 349
    assert embed(min_grad_norm=1e9).n_iter_ == 99
    plain, tight = (embed(max_iter=250, early_exaggeration=factor) for factor in (1, 8))
    assert (plain.n_iter_, plain.learning_rate_, tight.learning_rate_) == (249, 75, 50)
    assert tight.embedding_.std() < plain.embedding_.std() / 2


def test_a_smaller_angle_gives_a_truer_divergence():
    fine, coarse = (
        abs((m := embed(angle=angle)).kl_divergence_ - divergence(X, m.embedding_, 30, 91)) for angle in (0, 1)
    )
    assert fine < 1e-4 < coarse


@pytest.mark.parametrize(
    ("options", "rows", "error", "message"),
    [
        ({"perplexity": 300}, X, ValueError, "must be less than"),
        ({"n_components": 4}, X, ValueError, "inferior to 4"),
        ({"init": np.zeros((300, 3))}, X, ValueError, "init has shape"),
        ({"metric": "precomputed"}, X, ValueError, "pca"),
        ({"learning_rate": 1e60}, X, ValueError, "outgrown"),
        ({"method": "exact"}, np.zeros((10**6, 1)), MemoryError, "GB"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, rows, error, message):
    model = embed(X[:50])
    with pytest.raises(error, match=message):
        model.set_params(**options).fit(rows)
    assert model.embedding_.shape == (50, 2)
