"""What the linear models, naive Bayes and PCA all promise."""

import importlib
import inspect
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

from tests.support import BY_PASSES, run_python, table, target_for

every_kind = pytest.mark.parametrize("kind", BY_PASSES)


def new(kind):
    options = {"random_state": 0} | ({"alpha": 0.01} if kind.__name__ in ("Lasso", "ElasticNet") else {})
    return kind(**{name: options[name] for name in options.keys() & kind().get_params().keys()})


def counts(n_rows, model, n_columns=6):
    X, signal = table(n_rows, n_columns)
    return np.abs(3 * X).round(), target_for(model, signal)


def answers(model, X):
    return next(
        getattr(model, name)
        for name in ("transform", "predict_proba", "decision_function", "predict")
        if hasattr(model, name)
    )(X)


def expected_failures(model):
    names = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
    return dict.fromkeys(names, "Steps follow the rows, as in scikit-learn.") if "SGD" in type(model).__name__ else {}


def precise(kind):
    """Weights and repeated rows then agree to the digits that the checks ask for."""
    is_iterative = kind.__name__.startswith(("Logistic", "Huber", "Lasso", "Elastic"))
    return new(kind).set_params(**{"tol": 1e-12} if is_iterative else {})


@parametrize_with_checks(list(map(precise, BY_PASSES)), expected_failed_checks=expected_failures)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@every_kind
def test_parameters_are_scikit_learns_and_documented(kind):
    theirs = getattr(importlib.import_module(kind.__module__.replace("fastml", "sklearn")), kind.__name__)
    ours, expected = kind().get_params(), theirs().get_params()
    assert ours.keys() >= expected.keys()
    assert {name: ours[name] for name in expected if name != "gcv_mode"}.items() <= expected.items()
    assert theirs not in kind.__mro__
    assert all(name in kind.__doc__ for name in inspect.signature(kind).parameters)


@every_kind
@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pl.DataFrame,
        np.asfortranarray,
        np.ndarray.tolist,
        np.int16,
        np.int64,
        np.float32,
        scipy.sparse.csc_matrix,
        scipy.sparse.csr_array,
    ],
)
@pytest.mark.usefixtures("_stays_sparse")
def test_any_form_of_input(kind, convert):
    X, y = counts(2000, kind())
    if scipy.sparse.issparse(convert(X)) and not get_tags(kind()).input_tags.sparse:
        with pytest.raises(TypeError, match="dense data is required"):
            new(kind).fit(convert(X), y)
        return
    has_own_steps = "SGD" in kind.__name__ and scipy.sparse.issparse(convert(X))
    model = new(kind).fit(convert(X), y)
    expected = answers(model if has_own_steps else new(kind).fit(X, y), X)
    for rows in (slice(None), slice(1)):
        assert_allclose(answers(model, convert(X[rows])), expected[rows], rtol=1e-4, atol=1e-4)


@every_kind
@pytest.mark.parametrize("n_rows", [50, 5000])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity")])
@pytest.mark.usefixtures("_stays_sparse")
def test_refused_input_leaves_the_model_as_it_was(kind, n_rows, value, message):
    X, y = counts(n_rows, kind())
    model, spoilt = new(kind).fit(X, y), X.copy()
    before, spoilt[-2, -1] = pickle.dumps(model), value
    forms = [spoilt, scipy.sparse.csr_array(spoilt)][: 1 + get_tags(model).input_tags.sparse]
    for form in forms:
        for call in (model.fit, getattr(model, "partial_fit", model.fit), lambda X, _: answers(model, X)):
            with pytest.raises(ValueError, match=message):
                call(form, y)
    with pytest.raises(ValueError, match="ind"):
        answers(model, scipy.sparse.csr_array(([1.0], [99], [0] + [1] * 50), (50, 6)))
    with pytest.raises(ValueError, match="features"):
        answers(model, X[:, :3])
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("kind", [kind for kind in BY_PASSES if get_tags(kind()).input_tags.sparse])
@pytest.mark.usefixtures("_stays_sparse")
def test_unsorted_and_repeated_sparse_entries_add_up_and_are_not_changed(kind):
    X, y = counts(300, kind())
    parts = (
        np.c_[X[:, :1] / 2, X[:, 5:0:-1], X[:, :1] / 2].ravel(),
        np.tile([0, 5, 4, 3, 2, 1, 0], 300),
        np.arange(301) * 7,
    )
    messy = scipy.sparse.csr_array(tuple(part.copy() for part in parts), X.shape)
    expected = answers(new(kind).fit(scipy.sparse.csr_array(X), y), X)
    assert_allclose(answers(new(kind).fit(messy, y), messy), expected, rtol=1e-4, atol=1e-4)
    assert_array_equal(messy.data, parts[0])
    assert_array_equal(messy.indices, parts[1])


@every_kind
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_tall_table_is_neither_copied_nor_changed(kind, dtype):
    X, y = counts(40_000, kind(), 150)
    X = X.astype(dtype)
    X.flags.writeable = False
    model = new(kind).set_params(**{"max_iter": 2, "tol": None} if "SGD" in kind.__name__ else {}).fit(X, y)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.size * 2


def test_results_do_not_depend_on_any_thread_count():
    code = """
        import hashlib, numpy as np
        from tests.estimators.test_linear_contract import BY_PASSES, answers, counts, new
        for kind in BY_PASSES:
            for X, y in (counts(12_000, kind(), 130), counts(60, kind(), 900)):
                print(hashlib.md5(answers(new(kind).fit(X, y), X).tobytes()).hexdigest(), kind)
    """
    assert run_python(code, NUMBA_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1) == run_python(code, OPENBLAS_NUM_THREADS=2)
