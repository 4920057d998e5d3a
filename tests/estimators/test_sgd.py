import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

from fastml import linear_model
from fastml._engines.linear import descending, stepping
from fastml.linear_model import LinearRegression, SGDClassifier, SGDRegressor
from tests.naive import linear as naive
from tests.support import table, target_for

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
every_batch = pytest.mark.parametrize("batch_size", [1, 5, 32, 500, None])
IN_ORDER = {"shuffle": False, "tol": None, "max_iter": 3}
SLOW = {"learning_rate": "constant", "eta0": 0.003}


@pytest.fixture(params=["dense", "sparse", "sparse, made dense"])
def form(request):
    if request.param == "sparse":
        request.getfixturevalue("_stays_sparse")
    return np.asarray if request.param == "dense" else scipy.sparse.csr_array


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("SGDClassifier", {"loss": loss}) for loss in ("hinge", "log_loss", "modified_huber", "perceptron", "huber")),
        *(("SGDClassifier", {"loss": loss, **SLOW}) for loss in ("squared_hinge", "squared_error")),
        ("SGDClassifier", {"penalty": "l1", "alpha": 0.02, "class_weight": {0: 2.5}}),
        ("SGDClassifier", {"class_weight": "balanced", "fit_intercept": False, "learning_rate": "pa1"}),
        ("SGDClassifier", {"average": 50, "alpha": 0.5}),
        *(("SGDRegressor", {"loss": loss, "epsilon": 0.4}) for loss in ("huber", "squared_epsilon_insensitive")),
        ("SGDRegressor", {"loss": "epsilon_insensitive", "learning_rate": "pa2", "penalty": None}),
        ("SGDRegressor", {"penalty": "elasticnet", "alpha": 0.1, "l1_ratio": 0.6, "power_t": 0.4}),
        ("SGDRegressor", {"average": True, **SLOW}),
    ],
)
def test_in_order_the_steps_are_scikit_learns(form, name, options):
    X, signal = table(90, 11)
    ours, theirs = (getattr(each, name)(**IN_ORDER, **options) for each in (linear_model, sklearn.linear_model))
    for model in (ours, theirs):
        model.fit(form(X / 2), target_for(model, signal), sample_weight=np.arange(90) % 3 / 2 + 0.1)
    for attribute in ("coef_", "intercept_", "t_", "n_iter_"):
        assert_allclose(getattr(ours, attribute), getattr(theirs, attribute), rtol=1e-5, atol=1e-6, err_msg=attribute)
    if hasattr(theirs, "predict_proba"):
        assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("batch_size", [2, 12, 20, 48, None])
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize(
    ("kind", "loss", "slope"),
    [
        (SGDRegressor, "squared_error", lambda y, score: score - y),
        (SGDRegressor, "absolute_error", lambda y, score: np.where(score > y, 1, -1)),
        (SGDClassifier, "log_loss", lambda y, score: expit(score) - y),
    ],
)
def test_a_fixed_rate_takes_the_textbooks_steps(form, batch_size, average, kind, loss, slope):
    X, signal = table(60, 9)
    y, size = target_for(kind(), signal, 2), batch_size or 60
    options = {"learning_rate": "constant", "eta0": 0.02, "alpha": 0.3, "batch_size": batch_size, "average": average}
    points = naive.gradient_descent(X, y, slope, 0.02, 0.3, size, 3)
    expected = np.average(points, 0, np.tile(np.diff([*range(0, 60, size), 60]), 3)) if average else points[-1]
    whole, pieces = kind(loss, **IN_ORDER, **options).fit(form(X), y), kind(loss, **IN_ORDER, **options)
    for _ in range(3):
        pieces.partial_fit(form(X), y, **{"classes": [0, 1]} if kind is SGDClassifier else {})
    for model in (whole, pieces):
        assert_allclose(np.append(model.coef_, model.intercept_), expected, atol=1e-12)
        assert len(model.loss_curve_) == 3


@pytest.mark.parametrize("width", [128, 517])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i4"])
@pytest.mark.parametrize("options", [{"average": True}, {"learning_rate": "pa1"}, {"penalty": "l1"}, {"batch_size": 5}])
def test_wide_rows_take_the_same_steps_wherever_they_are_read(width, dtype, options, monkeypatch):
    X = np.random.default_rng(0).integers(-3, 4, (601, width + 2)).astype(dtype)[:, 1:-1]
    model, y = SGDClassifier(max_iter=2, tol=None, random_state=0, **options), X[:, -3:].argmax(axis=1)
    found = model.fit(X, y).coef_
    monkeypatch.setattr(descending, "_layout_of", lambda _: stepping.NARROW)
    assert_allclose(found, model.fit(X, y).coef_, rtol=1e-6, atol=1e-9)


@every_batch
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
@pytest.mark.parametrize("shape", [(400, 5), (5000, 60), None])
def test_regression_converges_by_default(batch_size, loss, shape):
    random = np.random.default_rng(0)
    X, y = load_diabetes(return_X_y=True)
    if shape:
        X = random.normal(size=shape) + random.normal(size=(shape[0], 1))
        y = X @ random.normal(size=shape[1]) + random.normal(size=shape[0])
    X, y = scale(X), scale(y) + 1 if loss == "absolute_error" else 30 * y
    model = SGDRegressor(loss, batch_size=batch_size, random_state=0).fit(X, y)
    assert model.score(X, y) > LinearRegression().fit(X, y).score(X, y) - 0.015
    assert len(model.loss_curve_) == model.n_iter_
    assert batch_size or (np.diff(model.loss_curve_) <= 1e-9).all()


@every_batch
@pytest.mark.parametrize(
    "loss", ["hinge", "log_loss", "squared_hinge", "modified_huber", "perceptron", "squared_error"]
)
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_classification_converges_by_default(batch_size, loss, load):
    X, y = load(return_X_y=True)
    least = 0.7 if (loss, batch_size) == ("squared_error", 1) else 0.95
    assert SGDClassifier(loss, batch_size=batch_size, random_state=0).fit(scale(X), y).score(scale(X), y) > least


@every_batch
def test_l1_leaves_exact_zeros(batch_size):
    X = np.random.default_rng(0).normal(size=(2000, 10))
    model = SGDRegressor(penalty="l1", alpha=0.2, batch_size=batch_size, random_state=0).fit(X, X[:, 0] - X[:, 1])
    assert_allclose(model.coef_[:2], [0.8, -0.8], atol=0.05)
    assert not model.coef_[2:].any()


def test_unscaled_columns_diverge_only_at_a_fixed_rate():
    X = np.random.default_rng(0).normal(size=(500, 3)) * 1e3
    assert SGDRegressor(random_state=0).fit(X, X.sum(axis=1)).score(X, X.sum(axis=1)) > 0.99
    with pytest.raises(ValueError, match="overflow"):
        SGDRegressor(learning_rate="constant").fit(X, X.sum(axis=1))


@pytest.mark.parametrize("kind", [SGDClassifier, SGDRegressor])
@pytest.mark.parametrize("batch_size", [1, None])
def test_stopping(kind, batch_size):
    X, signal = table(400)
    X, y = scale(X), target_for(kind(), signal, 2)

    def fitted(**options):
        return kind(batch_size=batch_size, random_state=0, **options).fit(X, y)

    assert fitted(tol=1e9, n_iter_no_change=7).n_iter_ == 8
    assert fitted(tol=1e9, early_stopping=True).n_iter_ == 6
    assert fitted(tol=1e9, learning_rate="adaptive", eta0=2e-5).n_iter_ == 1 + 3 * 5
    few, many = (
        fitted(early_stopping=True, validation_fraction=share, **SLOW, tol=None, max_iter=2) for share in (0.05, 0.95)
    )
    assert (few.coef_ != many.coef_).all()
    assert batch_size is None or np.linalg.norm(few.coef_) > 3 * np.linalg.norm(many.coef_)
    with pytest.warns(ConvergenceWarning):
        fitted(max_iter=2)


def test_starts_seeds_and_classes():
    X, signal = table(200)
    y, options = target_for(SGDClassifier(), signal), IN_ORDER | SLOW
    warm = SGDClassifier(warm_start=True, **options).fit(X, y)
    given = SGDClassifier(**options).fit(X, y, warm.coef_, warm.intercept_)
    assert_array_equal(warm.fit(X, y).coef_, given.coef_)
    assert_allclose(warm.coef_, SGDClassifier(**options | {"max_iter": 6}).fit(X, y).coef_)
    first, again, other = (SGDClassifier(random_state=seed).fit(X, y).coef_ for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()
    for call, message in (
        (lambda: SGDClassifier().partial_fit(X, y), "classes must be passed"),
        (lambda: warm.partial_fit(X, y + 1), "not among"),
        (lambda: warm.partial_fit(X, y, [0, 1]), "not the same"),
        (lambda: SGDClassifier().fit(X, y, coef_init=np.zeros(6)), "coef_init"),
        (lambda: SGDClassifier(learning_rate="pa1", batch_size=2).fit(X, y), "batch_size=1"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@every_batch
@pytest.mark.parametrize("trouble", ["rare columns", "heavy tails", "heavy rows"])
def test_single_rows_cannot_throw_a_batch(batch_size, trouble):
    random = np.random.default_rng(8)
    X, weights = random.normal(size=(4000, 10)), np.ones(4000)
    if trouble == "rare columns":
        X[:, :5] *= random.random((4000, 5)) < 1e-3
    X, weights[1::400] = scale(np.exp(3 * X) if trouble == "heavy tails" else X), 1000 if trouble == "heavy rows" else 1
    y = scale(X @ random.normal(size=10)) + 0.1 * random.normal(size=4000)
    assert SGDRegressor(batch_size=batch_size, random_state=0).fit(X, y, sample_weight=weights).score(X, y) > 0.95


@every_batch
def test_the_perceptron_settles_where_classes_overlap(batch_size):
    random = np.random.default_rng(0)
    X = random.normal(size=(5000, 20))
    y = (X[:, :3] + 0.1 * random.normal(size=(5000, 3))).argmax(axis=1)
    model = SGDClassifier("perceptron", batch_size=batch_size, random_state=0).fit(X, y)
    assert model.score(X, y) > 0.75
    assert type(model.intercept_) is np.ndarray


@every_batch
def test_absolute_error_on_small_targets(batch_size):
    X = np.random.default_rng(0).normal(size=(2000, 5))
    y = 1e-3 * X.sum(axis=1)
    assert SGDRegressor("absolute_error", batch_size=batch_size, random_state=0).fit(X, y).score(X, y) > 0.95
