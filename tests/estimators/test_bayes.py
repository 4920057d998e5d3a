import numpy as np
import pytest
import scipy.sparse
import sklearn.naive_bayes
from numpy.testing import assert_allclose, assert_array_equal

from fastml.naive_bayes import BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB
from tests.support import BAYES

COUNTING = [MultinomialNB, BernoulliNB, CategoricalNB]


def problem(n_rows, n_classes=3, n_columns=11):
    random = np.random.default_rng(0)
    y = np.arange(n_rows) % n_classes
    return random.binomial(3, random.uniform(0.1, 0.7, (n_classes, n_columns))[y]), y, random.random(n_rows)


@pytest.mark.parametrize(("n_rows", "n_classes"), [(90, 1), (200, 2), (9000, 11)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in BAYES),
        *((kind, {"alpha": 0.2, "fit_prior": False}) for kind in COUNTING),
        (MultinomialNB, {"alpha": np.arange(1.0, 12)}),
        (BernoulliNB, {"binarize": 1.0}),
        (CategoricalNB, {"min_categories": 6}),
        (GaussianNB, {"var_smoothing": 0.3}),
    ],
)
def test_results_are_scikit_learns(n_rows, n_classes, kind, options):
    X, y, weights = problem(n_rows, n_classes)
    weights = None if kind is GaussianNB and options else weights  # Its `epsilon_` ignores them.
    ours, theirs = (each(**options).fit(X, y, weights) for each in (kind, getattr(sklearn.naive_bayes, kind.__name__)))
    for name, value in vars(theirs).items():
        if name[-1] == "_" and (name != "epsilon_" or options):
            assert_allclose(
                *(np.hstack(each) if isinstance(each, list) else each for each in (getattr(ours, name), value)),
                rtol=1e-8,
                err_msg=name,
            )
    for name in ("predict", "predict_proba", "predict_log_proba", "predict_joint_log_proba"):
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), atol=1e-7, err_msg=name)


@pytest.mark.parametrize("kind", BAYES)
def test_pieces_give_the_whole(kind):
    X, y, weights = problem(300)
    order, model = np.lexsort((X[:, 0], y)), kind()
    for rows in np.array_split(order, 7):
        model.partial_fit(X[rows], y[rows], [0, 1, 2], weights[rows])
        assert not model.predict_proba(X)[:, y[rows].max() + 1 :].any()
    assert_allclose(model.predict_log_proba(X), kind().fit(X, y, weights).predict_log_proba(X), atol=1e-11)


@pytest.mark.parametrize("kind", BAYES)
def test_given_priors(kind):
    X, y, _ = problem(90)
    name = "priors" if kind is GaussianNB else "class_prior"
    odds = kind().fit(X, y).predict_proba(X) * [0.8, 0, 0.2]
    assert_allclose(kind(**{name: [0.8, 0, 0.2]}).fit(X, y).predict_proba(X), odds / odds.sum(axis=1, keepdims=True))
    for priors in ([0.5, 0.5], [-1, 1, 1]):
        with pytest.raises(ValueError, match="riors must"):
            kind(**{name: priors}).fit(X, y)


@pytest.mark.parametrize("kind", COUNTING)
@pytest.mark.parametrize("n_copies", [1, 300])
def test_no_smoothing_is_the_limit_of_a_little(kind, n_copies):
    (X, y, _), new = problem(8), np.random.default_rng(1).integers(4, size=(40 * n_copies, 11))
    X[:, 0], new = 0, np.r_[new, X]
    model = kind(alpha=0).fit(X, y)
    assert_allclose(model.predict_proba(new), kind(alpha=1e-30).fit(X, y).predict_proba(new), atol=1e-9)
    assert np.isneginf(model.predict_joint_log_proba(new)).any()
    with pytest.warns(UserWarning, match="alpha too small"):
        assert np.isfinite(kind(alpha=0, force_alpha=False).fit(X, y).predict_log_proba(new)).all()


@pytest.mark.parametrize("code", [1, 3, 10**12])
def test_an_unseen_category_is_no_evidence(code):
    X, y = np.array([[0, 0], [0, 2], [1, 0], [1, 2], [1, 2]]), [0, 0, 1, 1, 1]
    assert_allclose(
        CategoricalNB().fit(X, y).predict_proba([[1, code]]), CategoricalNB().fit(X[:, :1], y).predict_proba([[1]])
    )


@pytest.mark.parametrize(
    ("model", "value", "message"),
    [
        (MultinomialNB(), -1, "Negative"),
        (CategoricalNB(), -1, "Negative"),
        (CategoricalNB(), 1e15, "Number the categories"),
        (BernoulliNB(binarize=None), 99, "between 0 and 1"),
    ],
)
def test_values_that_make_no_sense_are_refused(model, value, message):
    with pytest.raises(ValueError, match=message):
        model.fit([[0, 1], [1, value]], [0, 1])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_flags_given_or_cut_at_a_float32_threshold(form):
    X, y, _ = problem(60)
    expected = BernoulliNB(binarize=None).fit(form(X > 1), y).feature_log_prob_
    assert_array_equal(BernoulliNB(binarize=0.1).fit(form((X / 10).astype("f4")), y).feature_log_prob_, expected)


@pytest.mark.parametrize(("offset", "dtype"), [(1.7e12, "f8"), (1e6, "f4")])
def test_gaussian_variances_far_from_the_origin_and_from_each_other(offset, dtype):
    X, y, weights = problem(3000)
    far = (X + offset * (1 + y[:, None])).astype(dtype)
    far[-1], weights[-1] = 0, 1e-40
    model, near = (GaussianNB(var_smoothing=0).fit(each, y, weights) for each in (far, X))
    assert_allclose(model.var_, near.var_, rtol=1e-9)
    assert_array_equal(model.predict(far[:-1]), y[:-1])


def test_gaussian_columns_without_variance_give_no_nan():
    assert_allclose(GaussianNB().fit([[1], [1], [1]], [0, 1, 1]).predict_proba([[1], [7]]), [[1 / 3, 2 / 3]] * 2)
    assert_array_equal(GaussianNB(var_smoothing=0).fit([[0], [1]], [0, 1]).predict_proba([[0.2], [1]]), np.eye(2))
