import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import sklearn.datasets
import sklearn.decomposition
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fastml.decomposition import PCA

ATTRIBUTES = ["components_", "explained_variance_", "explained_variance_ratio_", "singular_values_", "mean_"]


def with_deviations(n_rows, deviations, width=None, *, rotates=True):
    """Return centred rows whose principal deviations are just these."""
    random, count = np.random.default_rng(0), len(deviations)
    left = np.linalg.qr(np.c_[np.ones(n_rows), random.normal(size=(n_rows, count))])[0][:, 1:]
    right = np.linalg.qr(random.normal(size=(width or count, count)))[0].T if rotates else np.eye(count, width or count)
    return left * deviations * np.sqrt(n_rows - 1) @ right


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    ("shape", "wanted"), [((200, 12), each) for each in (None, 3, 0.8, "mle")] + [((15, 60), each) for each in (4, 0.6)]
)
def test_results_are_scikit_learns(form, whiten, shape, wanted):
    random = np.random.default_rng(0)
    X = random.normal(3, size=shape) + random.normal(size=(shape[0], 4)) @ random.normal(size=(4, shape[1]))
    ours, theirs = PCA(wanted, whiten=whiten).fit(form(X)), sklearn.decomposition.PCA(wanted, whiten=whiten).fit(X)
    for name in [*ATTRIBUTES, "n_components_", "noise_variance_", "n_samples_"]:
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-10, err_msg=name)
    assert_allclose(ours.transform(form(X)), theirs.transform(X), atol=1e-9)
    assert_allclose(ours.inverse_transform(ours.transform(X)), theirs.inverse_transform(theirs.transform(X)), atol=1e-9)
    covariance = sklearn.decomposition.PCA(wanted).fit(X).get_covariance()
    assert_allclose(ours.get_covariance(), covariance, atol=1e-9)
    assert_allclose(ours.get_precision() @ covariance, np.eye(shape[1]), atol=1e-9)
    assert_allclose(ours.score_samples(form(X)), scipy.stats.multivariate_normal(X.mean(axis=0), covariance).logpdf(X))


@given(st.integers(1, 14), st.integers(1, 14), st.integers(0, 14), st.integers(0, 999), st.booleans())
def test_any_rank_gives_orthonormal_components_that_restore_the_rows(n_rows, width, rank, seed, whiten):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, rank)) @ (random.normal(size=(rank, width)) * (random.random(width) < 0.8)) + 2
    model = PCA(whiten=whiten).fit(X)
    assert_allclose(model.components_ @ model.components_.T, np.eye(min(X.shape)), atol=1e-9)
    assert_allclose(model.singular_values_, np.linalg.svd(X - X.mean(axis=0), compute_uv=False), atol=1e-9)
    assert_allclose(model.inverse_transform(model.transform(X)), X, atol=1e-9)
    assert abs(model.transform(X)).max() < 100


@pytest.mark.parametrize(("n_rows", "width"), [(500, 40), (41, 300)])
@pytest.mark.parametrize(("rotates", "least", "rtol"), [(False, 1e-12, 1e-8), (True, 1e-9, 1e-5)])
def test_tiny_variances_keep_their_digits(n_rows, width, rotates, least, rtol):
    deviations = np.geomspace(1, least, 40)
    X = with_deviations(n_rows, deviations, width, rotates=rotates)[:, ::-1]
    model = PCA(40, whiten=True).fit(X)
    assert_allclose(np.sqrt(model.explained_variance_), deviations, rtol=rtol)
    assert_allclose(model.transform(X).std(axis=0, ddof=1), 1, rtol=1e-3)


def test_columns_of_very_different_sizes_are_whitened_to_ten_digits():
    X = sklearn.datasets.load_breast_cancer().data  # Its variances span twelve orders.
    model = PCA(whiten=True).fit(X)
    assert_allclose(np.cov(model.transform(X).T), np.eye(30), atol=1e-10)
    assert_allclose(model.components_ @ model.components_.T, np.eye(30), atol=1e-14)


@pytest.mark.parametrize(("n_rows", "width"), [(3000, 5), (3000, 150), (120, 900)])
@pytest.mark.parametrize(("offset", "least"), [(0, 0.5), (1e5, 0.5), (0, 1e-3)])
def test_float32_gives_the_results_of_its_values_in_float64(n_rows, width, offset, least):
    X = (with_deviations(n_rows, np.geomspace(9, least, min(width, 100)), width) + offset).astype("f4")
    ours, exact = (PCA(min(width, 20)).fit(each) for each in (X, X.astype(float)))
    assert ours.transform(X).dtype == ours.components_.dtype == np.float32
    assert_allclose(ours.explained_variance_, exact.explained_variance_, rtol=2e-6)
    assert_allclose(ours.transform(X), exact.transform(X.astype(float)), atol=1e-3)


@pytest.mark.parametrize("first", [9, 1e8])
def test_few_components_of_a_large_sparse_table(first):
    X = scipy.sparse.random_array((1500, 1400), density=0.01, format="csr", rng=np.random.default_rng(0))
    X = X @ scipy.sparse.diags_array(np.r_[first, np.geomspace(6, 1, 1399)])
    model, (_, values, axes) = PCA(5).fit(X), np.linalg.svd(X.toarray() - X.mean(axis=0))
    assert_allclose(model.singular_values_, values[:5], rtol=1e-7)
    assert_allclose(abs(model.components_ @ axes[:5].T), np.eye(5), atol=1e-5)
    assert_allclose(model.explained_variance_ratio_, values[:5] ** 2 / (values**2).sum(), rtol=1e-6)


@pytest.mark.parametrize("decay", [0, 0.3, 2])
def test_an_approximation_is_no_worse_than_scikit_learns(decay):
    X = np.random.default_rng(0).normal(size=(1200, 1100)) / np.arange(1, 1101) ** decay
    ours, theirs = (each(6, random_state=0).fit(X) for each in (PCA, sklearn.decomposition.PCA))
    assert ours.transform(X).var(axis=0).sum() >= theirs.transform(X).var(axis=0).sum() * (1 - 1e-12)
    exact = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[:6]
    assert_allclose(PCA(6, svd_solver="full").fit(X).singular_values_, exact, rtol=1e-9)


def test_minkas_choice_does_not_depend_on_the_unit():
    X = with_deviations(300, [9, 7, 5] + [1] * 7) + np.random.default_rng(1).normal(0, 0.3, (300, 10))
    assert [PCA("mle").fit(X * unit).n_components_ for unit in (1e-12, 1, 1e12)] == [3] * 3


def test_impossible_requests_are_refused():
    for wanted, message in ((4, "between 0 and"), ("mle", "n_samples >= n_features")):
        with pytest.raises(ValueError, match=message):
            PCA(wanted).fit(np.eye(3, 5))
    with pytest.raises(ValueError, match="at most"):
        PCA().fit(scipy.sparse.eye_array(40_000))
    assert PCA(0).fit_transform(np.eye(3)).shape == (3, 0)


@pytest.mark.parametrize("unit", [1e-90, 1, 1e80])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_iteration_for_more_components_than_there_are(is_sparse, unit):
    X = np.eye(4, 1500)[np.arange(2000) % 4] if is_sparse else with_deviations(1200, [5, 3, 2], 1100)
    model = PCA(6).fit(scipy.sparse.csr_array(X * unit) if is_sparse else X * unit)
    assert_allclose(model.components_ @ model.components_.T, np.eye(6), atol=1e-9)
    assert_allclose(
        model.explained_variance_ratio_,
        [1 / 3] * 3 + [0] * 3 if is_sparse else np.r_[25, 9, 4, 0, 0, 0] / 38,
        atol=1e-12,
    )


@pytest.mark.parametrize("shape", [(300, 8), (20, 50)])
def test_a_column_of_nanoseconds_hides_no_other(shape):
    X = np.random.default_rng(0).normal(size=shape)
    ordinary, huge = (PCA(3, whiten=True).fit(X * np.r_[size, np.ones(shape[1] - 1)]) for size in (1e4, 1e16))
    assert_allclose(huge.explained_variance_[1:], ordinary.explained_variance_[1:], rtol=1e-6)
    assert_allclose(huge.transform(X * np.r_[1e16, np.ones(shape[1] - 1)]).std(axis=0, ddof=1), 1, rtol=1e-6)
    assert PCA(3).fit(X * np.r_[1e8, np.ones(shape[1] - 1)]).noise_variance_ == pytest.approx(ordinary.noise_variance_)


@given(st.sampled_from([(6, 4), (14, 9), (14, 18)]), st.integers(0, 99), st.sampled_from([1e3, 1e7, 1e12, 1e16]))
def test_whitening_is_exact_beside_a_column_in_any_unit(shape, seed, unit):
    random = np.random.default_rng(seed)
    X = random.normal(size=shape) @ (np.eye(shape[1]) + random.normal(size=(shape[1],) * 2) / 2)
    X[:, 1], X[:, -1] = -2 * X[:, 0], unit * X[:, -1]
    rank = min(shape) - 1
    assert_allclose(np.cov(PCA(whiten=True).fit_transform(X)[:, :rank].T), np.eye(rank), atol=1e-6)


@pytest.mark.parametrize("gaps", [(0, 1e-3), (0, 1e-4), (0, 0, 1e-5), (1e-5, 2e-5), (0, 0), (1e-4, 0, 1e-7)])
@pytest.mark.parametrize("seed", range(4))
def test_dependent_columns_cost_nearly_dependent_ones_no_digits(gaps, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(200, 6))
    X = np.c_[X, X @ random.normal(size=(6, len(gaps))) + random.normal(size=(200, len(gaps))) * gaps]
    model, lengths = PCA().fit(X), np.linalg.svdvals(X - X.mean(axis=0))
    assert_allclose(model.singular_values_, lengths, rtol=1e-10, atol=1e-12)
    assert_allclose(np.linalg.norm(model.transform(X), axis=0), lengths, rtol=1e-10, atol=1e-11)
    assert_allclose(model.components_ @ model.components_.T, np.eye(len(lengths)), atol=1e-13)


@pytest.mark.parametrize(("width", "wanted"), [(9, 9), (9, 2), (150, 4), (150, 150)])
def test_likelihoods_of_many_rows_are_the_normal_densities(width, wanted):
    X = np.random.default_rng(0).normal(5, np.linspace(1, 3, width), (300_000 // width, width))
    model = PCA(wanted).fit(X)
    normal = scipy.stats.multivariate_normal(model.mean_, model.get_covariance())
    assert_allclose(model.score_samples(X), normal.logpdf(X), rtol=1e-10)


def test_faint_noise_far_from_the_origin_keeps_its_digits():
    random = np.random.default_rng(0)
    X = random.normal(size=(500, 2)) @ random.normal(size=(2, 6)) + random.normal(0, 1e-5, (500, 6)) + 1e9
    assert PCA(2).fit(X).noise_variance_ == pytest.approx(PCA().fit(X - 1e9).explained_variance_[2:].mean(), 1e-7, 0)


def test_float32_keeps_the_digits_of_short_axes_beside_many_long_ones():
    X = with_deviations(600, np.r_[np.linspace(1, 0.5, 140), np.full(10, 1e-4)]).astype("f4")
    model = PCA().fit(X)
    exact = (X - X.mean(axis=0, dtype=float)) @ model.components_.T.astype(float)
    assert_allclose(model.transform(X) / exact.std(axis=0), exact / exact.std(axis=0), atol=2e-5)
