"""What every estimator promises."""

import doctest
import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.ensemble
import sklearn.tree
from numpy.testing import assert_array_equal
from sklearn.base import is_classifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastml.tree
from tests.support import (
    BOOSTERS,
    ESTIMATORS,
    FORESTS,
    META,
    MULTIWAY,
    TREES,
    UNSUPERVISED_FORESTS,
    every_estimator,
    output,
    small,
    table,
    target_for,
)


def expected_failures(model):
    if not getattr(model, "bootstrap", False) and type(model).__name__ != "IsolationForest":
        return {}
    reason = "A bootstrap draws once per row, so repeating rows changes the draws, as in scikit-learn."
    return {f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")}


def checked(kind):
    """Leaf sizes count rows and not weights, so only a size of 1 treats weights as repeated rows."""
    return small(kind, min_samples_leaf=1, learning_rate=0.3) if kind in BOOSTERS else small(kind)


@parametrize_with_checks(
    list(map(checked, ESTIMATORS + MULTIWAY + UNSUPERVISED_FORESTS)), expected_failed_checks=expected_failures
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@every_estimator
def test_parameters_and_defaults_are_scikit_learns(kind):
    theirs = getattr(sklearn.tree if kind in TREES else sklearn.ensemble, kind.__name__)
    extras = {"verbose": 0} if kind in META else {"categorical_features": None}
    if kind in BOOSTERS:
        extras |= {"subsample": 1.0, "l2_regularization": 0.0, "monotonic_cst": None, "interaction_cst": None}
    if kind in FORESTS and is_classifier(kind()):
        extras["voting"] = "soft"
    assert kind().get_params() == extras | theirs().get_params()
    assert theirs not in kind.__mro__


@pytest.mark.parametrize("kind", ESTIMATORS + MULTIWAY + UNSUPERVISED_FORESTS)
def test_docstrings_cover_the_parameters_and_their_examples_run(kind):
    assert all(f"\n{name} : " in inspect.getdoc(kind) for name in inspect.signature(kind).parameters)
    examples = doctest.DocTestParser().get_doctest(kind.__doc__, {}, kind.__name__, None, None)
    assert doctest.DocTestRunner().run(examples) == (0, 3)


BAD_FITS = {
    "infinite X": (lambda X, y: (np.where(X > 1, np.inf, X), y, None), "infinity"),
    "missing y": (lambda X, y: (X, np.where(y > 0, np.nan, y), None), "NaN"),
    "short y": (lambda X, y: (X, y[1:], None), "inconsistent"),
    "negative weight": (lambda X, y: (X, y, X[:, 0]), "Negative"),
    "no weight": (lambda X, y: (X, y, 0 * y), "non-zero"),
    "too many rows": (lambda X, y: (np.broadcast_to(X[0], (2**31, X.shape[1])), y, None), "at most"),
    "broken sparse": (
        lambda X, y: (scipy.sparse.csr_array(([1.0], [99], [0] + [1] * len(X)), X.shape), y, None),
        "ind",
    ),
}


@every_estimator
@pytest.mark.parametrize("case", BAD_FITS)
def test_a_refused_fit_leaves_the_model_as_it_was(kind, case):
    X, signal = table(50)
    y, (spoil, message) = target_for(kind(), signal), BAD_FITS[case]
    if kind in BOOSTERS and case == "infinite X":
        pytest.skip("Boosting takes infinities.")
    model = small(kind).fit(X, y)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.fit(*spoil(X[:, :4], y))
    assert pickle.dumps(model) == before


@every_estimator
def test_the_callers_arrays_are_neither_changed_nor_kept(kind):
    X, signal = table(300)
    y, weights = target_for(kind(), signal), np.linspace(0.5, 2, 300)
    # Out of order and with duplicates, which a careless conversion would fix in place.
    sparse = scipy.sparse.csc_array((np.ones(12), [5, 2, 2] * 4, [0, 3, 6, 9, 12, 12, 12]), X.shape)
    inputs = [X, y, weights, sparse.data, sparse.indices]
    copies = [each.copy() for each in inputs]
    small(kind).fit(sparse, y, weights).predict(sparse)
    model = small(kind).fit(X, y, weights)
    saved = pickle.dumps(model)
    output(model, X)
    for array, copy in zip(inputs, copies, strict=True):
        assert_array_equal(array, copy)
        array[:] = 0
    assert pickle.dumps(model) == saved


@every_estimator
@pytest.mark.parametrize(
    "X",
    [[[3.0]], np.zeros((9, 2)), np.full((9, 2), np.nan), scipy.sparse.csr_array((9, 2))],
    ids=["one row", "constant", "all missing", "empty sparse"],
)
def test_nothing_to_split_on(kind, X):
    y = np.ones(np.shape(X)[0], int)
    y[1:3] = 0
    if kind.__name__.startswith("AdaBoost") or (len(y) == 1 and kind.__name__ == "GradientBoostingClassifier"):
        pytest.skip("These don't predict a mean, or need two classes.")
    model = small(kind, **({"bootstrap": False} if hasattr(kind(), "bootstrap") else {})).fit(X, y)
    assert np.ravel(output(model, X))[-1] == pytest.approx(y.mean())
    assert not model.feature_importances_.any()


@every_estimator
def test_parameters_of_narrow_integer_types(kind):
    X, signal = table(600)
    wanted = {"max_depth": 8, "min_samples_leaf": 2, "max_bins": 255, "n_iter_no_change": 2}
    plain = {name: value for name, value in wanted.items() if name in kind().get_params()} | {"random_state": 7}
    y, model = target_for(kind(), signal), small(kind, **{name: np.uint8(value) for name, value in plain.items()})
    assert_array_equal(output(model.fit(X, y), X), output(small(kind, **plain).fit(X, y), X))
    assert type(model.random_state) is np.uint8


@pytest.mark.parametrize("function", [fastml.tree.split_scores, fastml.tree.export_text])
def test_functions_examples_run(function):
    examples = doctest.DocTestParser().get_doctest(function.__doc__, {}, function.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert failed == 0 < attempted
