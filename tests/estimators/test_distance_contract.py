"""What the neighbour models and K-means all promise."""

import doctest
import importlib
import inspect
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import parametrize_with_checks

from tests.support import CLUSTERERS, NEIGHBORS, table

every_kind = pytest.mark.parametrize("kind", NEIGHBORS + CLUSTERERS)


def new(kind):
    return kind(3, random_state=0) if kind in CLUSTERERS else kind()


def answers(model, X):
    if hasattr(model, "transform"):
        return model.transform(X)
    return (
        model.kneighbors(X)[0]
        if hasattr(model, "kneighbors")
        else model.radius_neighbors_graph(X, mode="distance").toarray()
    )


def expected_failures(model):
    reason = "Seeds are drawn by the rows' order, as in scikit-learn."
    names = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
    return dict.fromkeys(names, reason) if type(model) in CLUSTERERS else {}


@parametrize_with_checks(
    [*map(new, NEIGHBORS + CLUSTERERS), NEIGHBORS[2](novelty=True)], expected_failed_checks=expected_failures
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@every_kind
def test_parameters_are_scikit_learns_and_documented(kind):
    theirs = getattr(importlib.import_module(kind.__module__.replace("fastml", "sklearn")), kind.__name__)
    assert kind().get_params() == theirs().get_params()
    assert isinstance(kind(), theirs)
    assert theirs not in kind.__mro__
    assert all(f"{name} : " in kind.__doc__ for name in inspect.signature(kind).parameters)
    examples = doctest.DocTestParser().get_doctest(kind.__doc__, {kind.__name__: kind}, kind.__name__, None, None)
    assert doctest.DocTestRunner().run(examples).failed == 0


@every_kind
@pytest.mark.usefixtures("_stays_sparse")
@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, pl.DataFrame, np.asfortranarray, np.ndarray.tolist, scipy.sparse.csc_matrix, np.int16, np.float32],
)
def test_any_form_of_input(kind, convert):
    X, signal = table(200)
    X, y = np.round(3 * X), signal > 1
    expected = answers(new(kind).fit(X, y), X)
    for fitted in (convert(X), X):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("warnings.warn", lambda *_, **__: None)  # Of names on one side only.
            model = new(kind).fit(fitted, y)
            assert_allclose(answers(model, convert(X)), expected, rtol=1e-5)
            assert_allclose(answers(model, convert(X[:1])), expected[:1], rtol=1e-5)


@every_kind
@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        (np.full((50, 4), np.nan), "NaN"),
        (np.r_[np.zeros((70_000, 4)), [[0, 0, 0, -np.inf]]], "infinity"),
        (np.broadcast_to(1.0, (2**31, 4)), "at most"),
        (scipy.sparse.csr_array(([1.0], [99], [0] + [1] * 50), (50, 4)), "ind"),
    ],
    ids=["NaN", "infinite", "too long", "broken sparse"],
)
def test_refused_input_leaves_the_model_as_it_was(kind, spoilt, message):
    X, signal = table(50, 4)
    model = new(kind).fit(X, signal > 1)
    before = pickle.dumps(model)
    for call in (lambda: model.fit(spoilt, signal > 1), lambda: answers(model, spoilt)):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match="features"):
        answers(model, X[:, :3])
    assert pickle.dumps(model) == before


@every_kind
def test_the_callers_arrays_are_not_changed(kind):
    X, signal = table(300)
    sparse = scipy.sparse.csr_array((np.arange(900.0), [5, 2, 2] * 300, np.arange(301) * 3), X.shape)
    copies = X.copy(), sparse.data.copy(), sparse.indices.copy()
    for given in (X, sparse):
        answers(new(kind).fit(given, signal > 1), given)
    for array, copy in zip((X, sparse.data, sparse.indices), copies, strict=True):
        assert_array_equal(array, copy)
