import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.neural_network
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, make_moons
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml.ensemble import RandomForestClassifier
from fastml.linear_model import LogisticRegression
from fastml.neighbors import KNeighborsClassifier
from fastml.neural_network import MLPClassifier, MLPRegressor
from fastml.semi_supervised import ConsistencyClassifier, SelfTrainingClassifier
from tests.support import NETWORKS, table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, SIGNAL = table(330)
TASKS = {
    "binary": (MLPClassifier, {}, np.array(["no", "yes"])[(SIGNAL > 1) * 1]),
    "classes": (MLPClassifier, {}, np.digitize(SIGNAL, [0, 0.5, 1])),
    "labels": (MLPClassifier, {}, np.c_[SIGNAL > 0, SIGNAL > 1]),
    "target": (MLPRegressor, {}, SIGNAL),
    "targets": (MLPRegressor, {}, np.c_[SIGNAL, X[:, 0]]),
    "counts": (MLPRegressor, {"loss": "poisson"}, np.abs(SIGNAL).round()),
}


def both(task, **options):
    kind, own, y = TASKS[task]
    options = {"hidden_layer_sizes": (20, 9), "max_iter": 12, "random_state": 0} | own | options
    return kind(**options), getattr(sklearn.neural_network, kind.__name__)(**options), y


def assert_same(ours, theirs, tolerance=1e-7):
    for one, other in zip(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True):
        assert_allclose(one, other, atol=tolerance, strict=True)
    for name in ("loss_", "n_iter_", "t_", "loss_curve_", "best_loss_", "validation_scores_", "n_outputs_"):
        assert hasattr(ours, name) == hasattr(theirs, name)
        assert getattr(ours, name, None) == pytest.approx(getattr(theirs, name, None), abs=tolerance), name
    method = "predict_proba" if hasattr(ours, "predict_proba") else "predict"
    for rows in (X, X[:1], scipy.sparse.csr_array(X[:3])):
        assert_allclose(getattr(ours, method)(rows), getattr(theirs, method)(rows), atol=tolerance)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "tanh", "alpha": 0.5, "batch_size": 37, "beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3},
        {"activation": "logistic", "solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2, "shuffle": False},
        {"activation": "identity", "solver": "sgd", "momentum": 0.5, "nesterovs_momentum": False},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 1, "n_iter_no_change": 1, "max_iter": 50},
        {"early_stopping": True, "validation_fraction": 0.3, "learning_rate_init": 0.05, "n_iter_no_change": 2},
        {"solver": "lbfgs", "activation": "tanh", "alpha": 1.0, "max_fun": 9},
        {"hidden_layer_sizes": ()},
    ],
    ids=str,
)
def test_training_is_scikit_learns(task, options):
    if (task, options.get("solver")) == ("targets", "lbfgs"):
        pytest.skip("scikit-learn gives L-BFGS the mean of the losses, but the gradient of their sum.")
    ours, theirs, y = both(task, **options)
    assert_same(ours.fit(X, y), theirs.fit(X, y))
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y))


@pytest.mark.parametrize("form", [np.float32, scipy.sparse.csc_matrix, lambda X: pd.DataFrame(X).astype("f4")])
def test_any_form_of_input_with_weights(form):
    (ours, theirs, y), weights = both("classes"), np.arange(330) % 3 + 0.5
    assert_same(ours.fit(form(X), y, weights), theirs.fit(form(X), y, weights), 1e-4)
    assert ours.predict_proba(form(X)).dtype == theirs.predict_proba(form(X)).dtype
    assert_allclose(np.exp(ours.predict_log_proba(form(X))), ours.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("task", ["binary", "labels", "target"])
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_training_continues_as_scikit_learns(task, solver):
    *models, y = both(task, solver=solver, warm_start=True)
    classes = {} if task == "target" else {"classes": np.unique(y) if y.ndim == 1 else [0, 1]}
    for index, model in enumerate(models):
        for rows in (slice(100), slice(100, None)):
            model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows], **classes)))
        models[index] = model.fit(X, y)
    assert_same(*models)


def test_a_warm_fit_with_early_stopping_learns_a_new_target():
    options = {"early_stopping": True, "warm_start": True, "learning_rate_init": 0.01, "random_state": 0}
    model = MLPRegressor(**options).fit(X, X[:, 0])
    assert model.fit(X, SIGNAL).score(X, SIGNAL) > 0.4
    with pytest.raises(ValueError, match="non-finite"):
        model.set_params(solver="sgd", activation="identity").fit(X * 1e200, SIGNAL)


def test_labels_may_be_coded_by_any_two_numbers():
    ours, _, y = both("labels")
    assert_array_equal(ours.fit(X, 2 * y - 1).predict_proba(X), ours.fit(X, y).predict_proba(X))


def test_rows_of_weight_zero_count_for_nothing():
    weights, options = (np.arange(330) > 300) * 1.0, {"batch_size": 5, "max_iter": 3, "random_state": 0}
    found = MLPRegressor(**options).fit(X, SIGNAL, weights).predict(X)
    assert_array_equal(found, MLPRegressor(**options).fit(X[301:], SIGNAL[301:]).predict(X))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_input_noise_on_a_line_is_a_ridge(form):
    x = np.random.default_rng(0).normal(size=(4000, 1))
    model = MLPRegressor(
        hidden_layer_sizes=(), input_noise=2, learning_rate_init=0.003, max_iter=60, tol=0, n_iter_no_change=99
    )
    assert model.set_params(random_state=0).fit(form(x), 5 * x[:, 0]).coefs_[0].item() == pytest.approx(
        5 / (1 + 2**2), abs=0.06
    )


def test_dropout_keeps_the_mean_and_fights_overfitting():
    random = np.random.default_rng(0)
    rows = random.normal(size=(2100, 30))
    y = rows[:, 0] + 2 * random.normal(size=2100) > 0
    plain, dropped = (
        MLPClassifier(64, dropout=share, max_iter=300, random_state=0).fit(rows[:100], y[:100]) for share in (0, 0.8)
    )
    losses = [-model.predict_log_proba(rows[100:])[np.arange(2000), y[100:] * 1].mean() for model in (plain, dropped)]
    assert losses[1] < 0.8 * losses[0]
    assert MLPRegressor(dropout=0.5, learning_rate_init=0.01, random_state=0).fit(X, SIGNAL + 9).predict(
        X
    ).mean() == pytest.approx(SIGNAL.mean() + 9, rel=0.07)


def test_each_partial_fit_draws_new_noise():
    model = MLPRegressor(input_noise=1, dropout=0.5, learning_rate_init=1e-300, random_state=0)
    assert len({round(model.partial_fit(X, SIGNAL).loss_, 6) for _ in range(4)}) == 4


def test_edited_coefficients_count_and_are_checked():
    model = MLPRegressor(hidden_layer_sizes=3, max_iter=1).fit(X, SIGNAL)
    before = model.predict(X)
    model.intercepts_[1] += 1
    assert_allclose(model.predict(X), before + 1)
    model.coefs_, model.intercepts_[0] = [model.coefs_[0][:, 1:], model.coefs_[1][1:]], model.intercepts_[0][1:]
    assert model.partial_fit(X, SIGNAL).coefs_[0].shape == (6, 2)
    model.coefs_[0] = model.coefs_[0][1:]
    with pytest.raises(ValueError, match="shapes"):
        model.predict(X)


@pytest.mark.parametrize(
    ("options", "y", "error", "message"),
    [
        ({"hidden_layer_sizes": (3, 0)}, SIGNAL, ValueError, "must be > 0"),
        ({"hidden_layer_sizes": (10**6, 10**6)}, SIGNAL, MemoryError, "GB"),
        ({"solver": "lbfgs", "dropout": 0.1}, SIGNAL, ValueError, "dropout"),
        ({"loss": "poisson"}, SIGNAL, ValueError, "not negative"),
        ({"solver": "sgd"}, SIGNAL * 1e200, ValueError, "non-finite"),
        ({"warm_start": True}, np.c_[SIGNAL, SIGNAL], ValueError, "2 columns"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, y, error, message):
    model = MLPRegressor(max_iter=2).fit(X, SIGNAL).set_params(**options)
    before = pickle.dumps(model)
    with pytest.raises(error, match=message):
        model.fit(X, y)
    assert pickle.dumps(model) == before


def expected_failures(model):
    unlabelled = {"check_classifiers_classes": "It uses -1 as a class."}
    return unlabelled if isinstance(model, ConsistencyClassifier) else {}


@parametrize_with_checks(
    [MLPClassifier(), MLPRegressor(), ConsistencyClassifier(max_iter=15, batch_size=32)],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", NETWORKS)
def test_parameters_are_scikit_learns_and_documented(kind):
    assert kind().get_params().items() >= getattr(sklearn.neural_network, kind.__name__, kind)().get_params().items()
    assert all(name in kind.__doc__ for name in inspect.signature(kind).parameters)


def with_few_labels(rows, y, count, seed):
    """Return y with all but so many labels per class hidden."""
    order = np.random.default_rng(seed).permutation(len(y))
    kept = np.concatenate([order[y[order] == label][:count] for label in np.unique(y)])
    return np.where(np.isin(np.arange(len(rows)), kept), y, -1)


@pytest.mark.parametrize(
    ("rows", "y", "count"),
    [(*make_moons(1000, noise=0.08, random_state=0), 5), (*load_digits(return_X_y=True), 3)],
    ids=["moons", "digits"],
)
def test_consistency_beats_the_labels_alone(rows, y, count):
    scores = []
    for seed in range(3):
        few = with_few_labels(rows, y, count, seed)
        alone = MLPClassifier(max_iter=2000, random_state=seed).fit(rows[few >= 0], y[few >= 0])
        scores.append([alone.score(rows, y), ConsistencyClassifier(random_state=seed).fit(rows, few).score(rows, y)])
    errors = 1 - np.mean(scores, axis=0)
    assert errors[1] < 0.6 * errors[0]


def test_copies_of_rows_dont_stop_labels_from_spreading():
    rows, y = make_moons(400, noise=0.08, random_state=0)
    few = np.r_[with_few_labels(rows, y, 5, 0), [-1] * 2800].astype(object)
    assert ConsistencyClassifier(random_state=0).fit(np.tile(rows, (8, 1)), few).score(rows, y) > 0.98


def test_the_penalty_is_what_helps_and_takes_the_users_perturbation():
    rows, y = make_moons(600, noise=0.05, random_state=0)
    few, seen = with_few_labels(rows, y, 3, 0), []

    def shake(some, random):
        seen.append(some.max())
        return some + random.normal(0, 150, some.shape)

    options = {"perturbation": shake, "random_state": 0}
    without, shaken = (ConsistencyClassifier(consistency=weight, **options).fit(1000 * rows, few) for weight in (0, 3))
    assert np.mean(shaken.transduction_ == y) > np.mean(without.transduction_ == y) + 0.03
    assert max(seen) == (1000 * rows).max()
    with pytest.raises(ValueError, match="keep the shape"):
        shaken.set_params(perturbation=lambda some, _: some[:1]).fit(rows, few)


@pytest.mark.parametrize(
    "form",
    [
        np.float32,
        scipy.sparse.csr_array,
        lambda rows: rows * 1e-6 + 1,
        lambda rows: np.c_[rows, [1.7e9] * len(rows)].astype("f4"),
    ],
)
def test_consistency_takes_any_form_and_text_labels(form):
    rows, y = make_moons(300, noise=0.05, random_state=0)
    names = np.array(["a", "b", -1], object)
    model = ConsistencyClassifier(max_iter=60, random_state=0).fit(form(rows), names[with_few_labels(rows, y, 20, 0)])
    assert model.score(form(rows), names[y]) > 0.97
    with pytest.raises(ValueError, match="the text"):
        model.fit(form(rows), names.astype(str).astype(object)[y - 1])
    with pytest.raises(ValueError, match="Every label is -1"):
        model.fit(form(rows), -np.ones(300))


@pytest.mark.parametrize(
    "model", [KNeighborsClassifier(3), RandomForestClassifier(30, random_state=0), LogisticRegression()], ids=repr
)
def test_self_training_over_our_estimators(model):
    rows, y = load_digits(return_X_y=True)
    few = with_few_labels(rows, y, 10, 0)
    trained = SelfTrainingClassifier(model, threshold=0.7).fit(rows, few)
    is_guessed = trained.labeled_iter_ > 0
    assert is_guessed.sum() > 800
    assert np.mean(trained.transduction_[is_guessed] == y[is_guessed]) > 0.88
    assert type(trained.estimator_) is type(model)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_default_noise_does_not_wipe_out_the_labels_of_few_distinct_rows(form):
    X = np.random.default_rng(0).integers(4, size=(200, 3)).astype(float)
    y = np.minimum(X[:, 0], 2).astype(int)
    assert ConsistencyClassifier(random_state=0).fit(form(X), y).score(X, y) > 0.95
