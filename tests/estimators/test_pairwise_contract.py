"""What support vector machines, t-SNE and hierarchical clustering all promise."""

import importlib
import inspect
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml.cluster import AgglomerativeClustering
from fastml.manifold import TSNE
from fastml.svm import SVC, SVR, LinearSVC
from tests.support import BY_PAIRS, run_python, table, target_for

every_kind = pytest.mark.parametrize("kind", BY_PAIRS)
CHECKED = [
    *(kind(gamma=0.1, tol=1e-11) for kind in (SVC, SVR)),  # "scale" doesn't weigh the rows.
    SVC(probability=True),
    LinearSVC(tol=1e-12),
    TSNE(perplexity=2),
    AgglomerativeClustering(),
]


def expected_failures(model):
    names = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
    return dict.fromkeys(names, "Folds are of rows.") if getattr(model, "probability", None) is True else {}


@parametrize_with_checks(CHECKED, expected_failed_checks=expected_failures)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@every_kind
def test_parameters_are_scikit_learns_and_documented(kind):
    theirs = getattr(importlib.import_module(kind.__module__.replace("fastml", "sklearn")), kind.__name__)
    assert kind().get_params() == theirs().get_params()
    assert theirs not in kind.__mro__
    assert all(name in kind.__doc__ for name in inspect.signature(kind).parameters)


def outcome(kind, X, y):
    model = kind(**{"random_state": 0} if kind is TSNE else {}).fit(X, y)
    return next(
        getattr(model, name) for name in ("dual_coef_", "coef_", "embedding_", "children_") if hasattr(model, name)
    )


@every_kind
def test_any_form_of_input_and_none_is_changed(kind):
    X, signal = table(120)
    X, y = (4 * X).round(), target_for(kind(), signal)
    X.flags.writeable = y.flags.writeable = False
    before, expected = X.copy(), outcome(kind, X, y)
    for convert in (pd.DataFrame, pl.DataFrame, np.asfortranarray, np.ndarray.tolist, np.int32):
        assert_array_equal(outcome(kind, convert(X), y), expected)
    assert_array_equal(X, before)


@every_kind
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_refused_input_leaves_the_model_as_it_was(kind, value, message):
    X, signal = table(60)
    model = kind().fit(X, y := target_for(kind(), signal))
    before, X[-2, -1] = pickle.dumps(model), value
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    for name in {"predict", "transform"} & set(dir(model)):
        with pytest.raises(ValueError, match=message):
            getattr(model, name)(X)
    assert pickle.dumps(model) == before


def test_threads_change_no_result():
    code = """
        import hashlib, pickle
        from tests.support import BY_PAIRS, table, target_for
        X, signal = table(2500, 20)
        models = [kind(**{"random_state": 0, "max_iter": 300} if kind.__name__ == "TSNE" else {}) for kind in BY_PAIRS]
        print(hashlib.md5(pickle.dumps([model.fit(X, target_for(model, signal, 4)) for model in models])).hexdigest())
    """
    assert run_python(code, NUMBA_NUM_THREADS=1) == run_python(code)
