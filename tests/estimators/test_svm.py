import functools
import itertools
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

from fastml.svm import SVC, SVR, LinearSVC
from tests.naive.pairwise import kernel_values, violation
from tests.support import table, target_for

pytestmark = pytest.mark.filterwarnings("ignore:.*probability.*deprecated:FutureWarning")
KERNELS = [
    {},
    {"kernel": "linear", "C": 0.1},
    {"kernel": "poly", "degree": 2, "coef0": 1, "gamma": "auto"},
    {"kernel": "sigmoid", "gamma": 0.005, "coef0": -1},
    {"kernel": lambda left, right: left @ right.T / 9},
]


def data(n_rows, n_classes=2):
    X, signal = table(n_rows)
    return X, target_for(SVC(), signal, n_classes) if n_classes else signal


def scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("n_classes", [0, 2, 4])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_machines_are_libsvms(kernel, n_classes, form):
    (X, y), weights = data(250, n_classes), np.arange(250) % 3 + 0.5
    options = {"class_weight": {0: 2}, "decision_function_shape": "ovo"} if n_classes else {"epsilon": 0.3}
    kinds = (SVC, sklearn.svm.SVC) if n_classes else (SVR, sklearn.svm.SVR)
    ours, theirs = (kind(tol=1e-7, **kernel, **options).fit(form(X), y, weights) for kind in kinds)
    assert_allclose(scores(ours, form(X + 0.1)), scores(theirs, form(X + 0.1)), atol=1e-3)
    assert_allclose(ours.predict(X + 0.1), theirs.predict(form(X + 0.1)), atol=1e-3)
    for name in ("support_", "n_support_", "support_vectors_", "dual_coef_", "intercept_", "shape_fit_", "fit_status_"):
        assert_allclose(dense(getattr(ours, name)), dense(getattr(theirs, name)), atol=0.01, err_msg=name)
    if ours.kernel == "linear":
        assert_allclose(dense(ours.coef_), dense(theirs.coef_), atol=1e-3)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_large_fits_agree_with_their_precomputed_kernel(n_classes):
    (X, y), kind = data(1800, n_classes), SVC if n_classes else SVR
    values, options = kernel_values(X, X, "rbf", 0.3), {"decision_function_shape": "ovo"} if n_classes else {}
    direct, given = kind(gamma=0.3, **options).fit(X, y), kind(kernel="precomputed", **options).fit(values, y)
    assert_allclose(scores(direct, X), scores(given, values), atol=5e-3)
    assert_allclose(scores(direct, scipy.sparse.csr_array(X)), scores(direct, X), rtol=0)


def test_tied_votes_go_to_the_first_class_or_by_score():
    (X, y), new = data(200, 5), table(3000, seed=1)[0]
    for breaks in (False, True):
        ours, theirs = (kind(tol=1e-8, break_ties=breaks).fit(X, y) for kind in (SVC, sklearn.svm.SVC))
        assert_array_equal(ours.predict(new), theirs.predict(new))
        assert (ours.predict(new) == ours.decision_function(new).argmax(axis=1)).all() == breaks
    assert_allclose(ours.decision_function(new), theirs.decision_function(new), atol=1e-5)


def test_labels_follow_the_exact_score_right_at_the_boundary(monkeypatch):
    X, y = data(600)
    model = SVC().fit(X, y)
    low, high = (X[model.predict(X) == label][:100] for label in (0, 1))
    for _ in range(36):
        is_high = model.decision_function(middle := (low + high) / 2)[:, None] > 0
        low, high = np.where(is_high, low, middle), np.where(is_high, middle, high)
    assert_array_equal(model.predict(np.r_[low, high]), np.repeat([0, 1], 100))
    monkeypatch.setattr("fastml.svm._classifier._CELLS_WORTH_SCREENING", 1)
    assert [model.predict(row[None])[0] for row in np.r_[low, high]] == [0] * 100 + [1] * 100


@pytest.mark.usefixtures("_stays_sparse")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_threads_that_share_the_support_vectors_change_no_score(form, n_classes, monkeypatch):
    monkeypatch.setattr("fastml._engines.svm.functions._LEAST_SPARSE_CHUNK", 100)
    X, y = data(3000, n_classes)
    model = SVC(C=0.05, decision_function_shape="ovo").fit(form(X), y)
    together = model.decision_function(form(X[:50]))
    assert len(model.support_) >= 3 * model._scorer(False)._machines.right.chunk
    monkeypatch.setattr("fastml._engines.svm.scoring._CYCLES_WORTH_A_THREAD", 1)
    monkeypatch.setattr("fastml.svm._base.thread_count", lambda _: 3)
    for n_rows in (1, 5, 9):
        assert_array_equal(model.decision_function(form(X[:n_rows])), together[:n_rows])


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("n_rows", [12, 500])
def test_probabilities_agree_with_labels_and_are_calibrated(n_classes, n_rows):
    X, y = data(3000, n_classes)
    ours, theirs = (
        kind(probability=True, random_state=0).fit(X[:n_rows], y[:n_rows]) for kind in (SVC, sklearn.svm.SVC)
    )
    shares = ours.predict_proba(X)
    assert_array_equal(ours.predict(X), shares.argmax(axis=1))
    assert_array_equal(ours.predict(X), SVC().fit(X[:n_rows], y[:n_rows]).predict(X))
    assert_allclose(np.exp(ours.predict_log_proba(X)).sum(axis=1), 1)
    assert log_loss(y, shares) < (1.02 if n_rows > 12 else 1.2) * log_loss(y, theirs.predict_proba(X))
    assert not hasattr(SVC().fit(X[:50], y[:50]), "predict_proba")


@pytest.mark.parametrize("absent", [0, 1, 3])
def test_rows_and_classes_of_weight_zero_shift_nothing(absent):
    X, y = data(300, 4)
    weights = (y != absent) * (np.arange(300) % 5 > 0)
    kept, options = np.flatnonzero(weights), {"class_weight": "balanced", "probability": True, "tol": 1e-9}
    weighted = SVC(**options).fit(X * np.where(weights, 1, 9)[:, None], y, weights)
    cut = SVC(**options).fit(X[kept], y[kept])
    assert_array_equal(weighted.support_, kept[cut.support_])
    assert_array_equal(weighted.predict(X), cut.predict(X))
    assert weighted.n_support_[absent] == 0
    assert weighted.predict_proba(X)[:, absent].max() == 0
    assert_array_equal(SVR().fit(X, y, weights).support_, kept[SVR().fit(X[kept], y[kept]).support_])


@pytest.mark.parametrize(
    "model", [SVC(kernel="linear"), SVC(gamma=0.2), SVR(kernel="linear"), SVR(gamma=0.2)], ids=repr
)
@pytest.mark.parametrize("n_rows", [100, 900])
@pytest.mark.parametrize("form", [np.asarray, lambda X: scipy.sparse.csr_array(np.pad(X, ((0, 0), (0, 200))))])
def test_the_origin_doesnt_matter(model, n_rows, form):
    X, y = data(n_rows)
    near, far = (scores(model.fit(form(each), y), form(each)) for each in (X, X + 1e9))
    assert_allclose(far, near, atol=0.02)


def test_groups_far_apart_are_each_fitted_as_alone():
    X, y = data(700)
    both = np.r_[X, X + 1e9]
    alone = SVC(gamma=0.2).fit(X, y).decision_function(X)
    assert_allclose(SVC(gamma=0.2).fit(both, np.r_[y, y]).decision_function(both), np.r_[alone, alone], atol=0.01)


def test_a_model_without_support_vectors_predicts_a_constant():
    X, y = data(50, 0)
    for kernel, rows in itertools.product(("rbf", "linear"), (X, scipy.sparse.csr_array(X * (X > 4)))):
        model = SVR(kernel=kernel, epsilon=99).fit(rows, y)
        assert_allclose(model.predict(X), (y.min() + y.max()) / 2)
    assert_array_equal(SVC().fit(X, y > 1, y > 1).predict(np.r_[X, X]), True)


def test_each_pair_of_classes_has_its_own_origin():
    X, y = data(200)
    model = SVC(kernel="linear", probability=True).fit(np.r_[X + 1e9, X, X], np.r_[y, [2] * 400])
    alone = SVC(kernel="linear").fit(X, y)
    assert_allclose(model.coef_[0], -alone.coef_[0], atol=0.01)
    assert np.mean(model.predict_proba(X + 1e9).argmax(axis=1) == alone.predict(X)) > 0.98


def test_one_huge_target_counts_as_any_outlier():
    X, y = data(200, 0)
    large, huge = (SVR().fit(X, np.r_[value, y[1:]]).predict(X) for value in (100, 1e20))
    assert_allclose(huge, large, atol=0.01)


def test_a_polynomial_on_long_rows_meets_the_tolerance():
    X, y = data(900)
    X[::150] *= 25
    model, betas, signs = SVC(kernel="poly", coef0=-1, gamma=0.1).fit(X, y), np.zeros(900), 2.0 * y - 1
    betas[model.support_] = model.dual_coef_[0]
    residuals = signs - kernel_values(X, X, "poly", 0.1, 3, -1) @ betas - model.intercept_
    assert violation(betas, residuals, np.minimum(signs, 0), np.maximum(signs, 0)) < 1.2e-3


def test_class_weights_move_the_labels_and_not_the_odds():
    X, signal = table(1500)
    y = signal + np.random.default_rng(0).normal(size=1500) > 2.2
    model = SVC(class_weight="balanced", probability=True, random_state=0).fit(X, y)
    is_negative = ~model.predict(X)
    assert model.predict_proba(X)[is_negative, 1].mean() == pytest.approx(y[is_negative].mean(), abs=0.04)


def peak_megabytes(work):
    work()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def test_many_classes_and_columns_take_little_memory():
    X, y = data(240, 60)
    model, new = SVC().fit(X, y), table(10_000)[0]
    assert peak_megabytes(lambda: model.predict(new)) < 80
    assert_array_equal(model.predict(new)[-9:], model.predict(new[-9:]))
    wide = scipy.sparse.hstack([scipy.sparse.csr_array((240, 2**20)), X], "csr")
    model = SVC(kernel="linear")
    assert peak_megabytes(lambda: model.fit(wide, y % 8).predict(wide)) < 40
    assert_allclose(model.decision_function(wide), SVC(kernel="linear").fit(X, y % 8).decision_function(X), atol=0.02)


def test_a_hard_margin_that_doesnt_exist_is_refused():
    assert SVC(C=np.inf, kernel="linear").fit([[0], [1]], [0, 1]).coef_[0, 0] == pytest.approx(2)
    with pytest.raises(ValueError, match="finite C"):
        SVC(C=np.inf, kernel="linear").fit([[0], [0], [1]], [0, 1, 1])


def test_the_cache_is_held_to_its_size():
    X = np.random.default_rng(0).normal(size=(3000, 128)).astype("f4")
    small, large = (peak_megabytes(functools.partial(SVC(cache_size=size).fit, X, X[:, 0] > 0)) for size in (1, 17))
    assert small < 9
    assert 17 < large < 17 + 8


@pytest.mark.parametrize("n_rows", [100, 900])
def test_max_iter_stops_a_fit(n_rows):
    with pytest.warns(ConvergenceWarning, match="max_iter=7"):
        model = SVC(max_iter=7).fit(*data(n_rows))
    assert (model.n_iter_[0], model.fit_status_) == (7, 1)


def test_overflow_and_altered_attributes_are_named():
    X, y = data(40)
    model = SVC(kernel="poly", gamma=1).fit(X, y)
    with pytest.raises(ValueError, match="not finite"):
        model.fit(X * 1e120, y)
    with pytest.raises(ValueError, match="overflow"):
        model.predict(X * 1e120)
    model.support_vectors_ = model.support_vectors_[1:]
    with pytest.raises(ValueError, match="was altered"):
        model.predict(X)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"C": 0.01, "intercept_scaling": 0.1},
        {"penalty": "l1", "C": 0.1},
        {"loss": "hinge", "C": 0.1},
        {"multi_class": "crammer_singer", "C": 0.1},
        {"fit_intercept": False, "class_weight": {1: 3}},
    ],
    ids=str,
)
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.usefixtures("_stays_sparse")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_linear_machines_are_liblinears(options, n_classes, form):
    X, y = data(300, n_classes)
    weights = None if "multi_class" in options else np.arange(300) % 3 / 2  # liblinear misapplies them there.
    kinds = LinearSVC, sklearn.svm.LinearSVC
    ours, theirs = (kind(tol=1e-7, max_iter=10**6, **options).fit(form(X / 2), y, weights) for kind in kinds)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-3)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-3)
    assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.usefixtures("_stays_sparse")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_a_linear_machine_finds_the_margin_far_from_the_origin(loss, form):
    x = np.c_[[-3.0, -2, -1, 1, 2, 3]]
    model = LinearSVC(C=1000, loss=loss).fit(form(x * [1, 0] + 1e9), x[:, 0] > 0)
    assert_allclose(model.decision_function(x * [1, 0] + 1e9), x[:, 0], atol=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"loss": "hinge", "fit_intercept": False}, {"multi_class": "crammer_singer"}], ids=str
)
@pytest.mark.parametrize("n_classes", [2, 3, 4])
def test_a_linear_machine_ignores_classes_of_weight_zero(options, n_classes):
    X, y = data(200, n_classes)
    X, options = X / 3, options | {"C": 0.1}
    expected = np.zeros(200) if n_classes == 2 else LinearSVC(**options).fit(X[y != 1], y[y != 1]).predict(X)
    spoilt = np.where(y[:, None] == 1, 1e300, X)
    assert_array_equal(LinearSVC(**options).fit(spoilt, y, y != 1).predict(X), expected)
    assert_array_equal(LinearSVC(class_weight={1: 0}, **options).fit(X, y).predict(X), expected)


@pytest.mark.parametrize(("n_rows", "unit"), [(300, 1), (300, 1e6), (50_000, 1)])
def test_the_squared_hinge_reaches_its_minimum_at_any_size(n_rows, unit):
    X, y = data(n_rows)
    X, signs = X * [unit, 1, 1, 1, 1, 1], 2.0 * y - 1
    model = LinearSVC(tol=1e-8).fit(X, y)
    pulls = 2 * signs * np.maximum(1 - signs * model.decision_function(X), 0)
    assert_allclose((pulls @ X - model.coef_[0]) / np.linalg.norm(X, axis=0), 0, atol=1e-4)


def test_a_linear_machine_warns_if_it_runs_out_of_rounds():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert LinearSVC(loss="hinge", max_iter=2).fit(*data(200)).n_iter_ == 2
