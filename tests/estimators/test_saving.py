import gzip
import io
import pickle

import numpy as np
import pytest
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastml
from fastml._base.estimator import STATE_VERSION
from fastml.tree import DecisionTreeRegressor
from tests.saved.make import FAMILIES, FOLDER, describe
from tests.support import FORESTS, table, target_for

pytestmark = pytest.mark.filterwarnings("ignore:Some inputs do not have OOB", "ignore:.*converge")


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert module in [f"fastml.{each}" for each in fastml.__all__] or module.startswith("numpy")
        return super().find_class(module, name)


# A search also holds the user's distributions and splitter.
@pytest.mark.parametrize("examples", [each for name, each in FAMILIES.items() if name != "_searches"])
def test_a_round_trip_loses_nothing_and_names_no_private_module(examples):
    for model, X in examples():
        before, loaded = describe(model, X), PublicNamesOnly(io.BytesIO(pickle.dumps(model))).load()
        for name, fact in describe(loaded, X).items():
            assert_array_equal(fact, before[name], err_msg=name)


@pytest.mark.parametrize(
    "name",
    sorted(
        {path.name for path in FOLDER.glob("*.gz")} | {f"version_{STATE_VERSION}{each}.pickle.gz" for each in FAMILIES}
    ),
)
def test_models_saved_in_each_format_still_open(name):
    with gzip.open(FOLDER / name) as file:
        saved = pickle.load(file)
    assert saved
    for model, X, before in saved:
        after = describe(model, X)
        assert clone(model).get_params().keys() == model.get_params().keys()
        for key, fact in before.items():
            (assert_allclose if np.asarray(fact).dtype == float else assert_array_equal)(after[key], fact, err_msg=key)


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="newer fastml"):
        DecisionTreeRegressor().__setstate__({"_format": STATE_VERSION + 1})


@pytest.mark.parametrize("kind", FORESTS)
@pytest.mark.parametrize("min_samples_leaf", [1, 5])
def test_a_pickle_is_under_a_quarter_of_scikit_learns(kind, min_samples_leaf):
    X, signal = table(5000)
    ours, theirs = (
        len(
            pickle.dumps(
                each(5, min_samples_leaf=min_samples_leaf, random_state=0).fit(X, target_for(kind(), signal, 2))
            )
        )
        for each in (kind, getattr(sklearn.ensemble, kind.__name__))
    )
    assert ours < theirs / 4


@pytest.mark.parametrize("examples", FAMILIES.values())
def test_a_notebook_can_show_every_model(examples):
    for model, _ in examples():
        assert "fit" in dir(model)
        assert type(model).__name__ in model._repr_mimebundle_()["text/html"]
