"""Asking fastml for a name that only scikit-learn has."""

import importlib
import importlib.util
import inspect
import pickle
import pydoc
import re
import traceback

import pytest
import sklearn

import fastml
from tests.support import run_python

PACKAGES = ["fastml", *(f"fastml.{name}" for name in fastml.__all__)]


@pytest.mark.parametrize(
    ("statement", "error", "advice"),
    [
        ("from fastml.ensemble import VotingClassifier", ImportError, "from sklearn.ensemble import VotingClassifier"),
        ("from fastml.svm import SVC, NuSVC", ImportError, "from sklearn.svm import NuSVC"),
        ("fastml.ensemble.VotingClassifier", AttributeError, "from sklearn.ensemble import VotingClassifier"),
        ("from fastml.preprocessing import StandardScaler", ImportError, "from sklearn import preprocessing"),
        ("import fastml.pipeline", ImportError, "from sklearn import pipeline"),
        ("import fastml.feature_extraction.text", ImportError, "from sklearn import feature_extraction"),
        ("from fastml import datasets", ImportError, "from sklearn import datasets"),
        ("fastml.datasets", AttributeError, "from sklearn import datasets"),
        ("from fastml.base import clone", ImportError, "from sklearn import base"),
        ("from fastml.metrics.pairwise import rbf_kernel", ImportError, "from sklearn.metrics import pairwise"),
        (
            "from fastml.model_selection import HalvingGridSearchCV",
            ImportError,
            "from sklearn.model_selection import HalvingGridSearchCV",
        ),
    ],
)
def test_what_python_prints_ends_with_the_import_to_use(statement, error, advice):
    with pytest.raises(error) as raised:
        exec(statement, {"fastml": fastml})
    assert traceback.format_exception(raised.value)[-1].endswith(f"Import it from scikit-learn: {advice}\n")


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_of_scikit_learns_is_there_or_explained(package):
    theirs = importlib.import_module(package.replace("fastml", "sklearn"))
    for name in theirs.__all__:
        if not hasattr(importlib.import_module(package), name):
            with pytest.raises(ImportError, match=re.escape(f"from {theirs.__name__} import {name}")):
                exec(f"from {package} import {name}", {})


@pytest.mark.parametrize(
    "statement",
    ["from fastml.svm import SVD", "fastml.svm.SVD", "import fastml.nothing", "from fastml import _config"],
)
def test_other_names_get_pythons_own_error(statement):
    with pytest.raises((ImportError, AttributeError), match=r"^cannot import name|has no attribute|^No module named"):
        exec(statement, {"fastml": fastml})


@pytest.mark.parametrize("package", PACKAGES)
def test_introspection_still_works(package):
    module = importlib.import_module(package)
    assert inspect.unwrap(module) is module
    assert "__name__" in dict(inspect.getmembers(module))
    assert module.__doc__.split()[0] in pydoc.render_doc(package)


def test_asking_whether_a_name_exists_raises_nothing():
    assert not hasattr(fastml.ensemble, "VotingClassifier")
    assert importlib.util.find_spec("fastml.pipeline") is None
    assert pydoc.locate("fastml.svm.SVC") is fastml.svm.SVC
    for name in ("VotingClassifier", "datasets"):
        with pytest.raises(pickle.PicklingError, match="not found as __main__"):  # After asking every module.
            pickle.whichmodule(object(), name)


def test_asking_imports_nothing():
    code = f"import fastml, sys; [hasattr(fastml, name) for name in {set(sklearn.__all__) - set(fastml.__all__)}]"
    assert run_python(code + "; print('sklearn' in sys.modules)") == "False"
