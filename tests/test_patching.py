"""`patch_sklearn` and `unpatch_sklearn`. This file counts as a user's code."""

import copyreg
import doctest
import importlib
import io
import multiprocessing.spawn
import os
import pickle
import runpy
import sys
from types import ModuleType
from unittest import mock

import joblib
import pytest
import sklearn.ensemble
import sklearn.naive_bayes
import sklearn.svm
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, clone

import fastml
from fastml._replacing import REPLACED
from tests.support import run_python, table

X, SIGNAL = table(120)
Y = SIGNAL > 0.5
NAMES = [(module, name) for module, names in REPLACED.items() for name in sorted(names)]


@pytest.fixture
def patched():
    fastml.patch_sklearn()
    yield
    fastml.unpatch_sklearn()


def imported(module, name):
    namespace = {}
    exec(f"from {module} import {name}", namespace)
    return namespace[name]


def original(module, name):
    return vars(importlib.import_module(module))[name]


def test_the_table_holds_every_estimator_that_both_have():
    shared = set()
    for package in fastml.__all__:
        for name in getattr(fastml, package).__all__:
            ours, theirs = (getattr(getattr(each, package, None), name, None) for each in (fastml, sklearn))
            if isinstance(theirs, type) and issubclass(theirs, BaseEstimator) and ours is not theirs:
                shared.add((f"sklearn.{package}", name))
    assert shared == set(NAMES)


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_each_way_to_spell_a_name_gives_ours(patched, module, name):
    namespace, ours = {}, imported(module.replace("sklearn", "fastml"), name)
    exec(f"from {module} import *; import sklearn; dotted = {module}.{name}", namespace)
    assert imported(module, name) is namespace[name] is namespace["dotted"] is ours
    assert pickle.loads(pickle.dumps(original(module, name))) is original(module, name) is not ours


def test_a_name_from_a_configuration_gives_ours(patched):
    module, name = "sklearn.svm", "SVC"
    assert getattr(importlib.import_module(module), name) is fastml.svm.SVC


def test_one_call_undoes_any_number_and_leaves_no_trace():
    def state():
        return sklearn.svm.SVC, [*sys.meta_path], {**copyreg.dispatch_table}, multiprocessing.spawn.get_preparation_data

    before = state()
    fastml.patch_sklearn()
    fastml.patch_sklearn()
    assert all(now != earlier for now, earlier in zip(state(), before, strict=True))
    for _ in range(2):
        fastml.unpatch_sklearn()
        assert state() == before
        assert type(sklearn.svm) is ModuleType


def test_the_docstrings_example_runs():
    examples = doctest.DocTestParser().get_doctest(fastml.patch_sklearn.__doc__, {}, "patch_sklearn", None, None)
    assert doctest.DocTestRunner().run(examples) == (0, 5)


@pytest.mark.parametrize("library", [pickle, joblib])
@pytest.mark.parametrize("source", ["sklearn", "fastml"])
@pytest.mark.parametrize("name", ["naive_bayes.GaussianNB", "ensemble.AdaBoostClassifier"])
def test_pickles_are_the_same_with_and_without_the_patch(patched, library, source, name):
    model, files = original(*f"{source}.{name}".rsplit(".", 1))().fit(X, Y), (io.BytesIO(), io.BytesIO())
    library.dump(model, files[0])
    loaded = library.load(io.BytesIO(files[0].getvalue()))
    fastml.unpatch_sklearn()
    library.dump(model, files[1])
    assert files[0].getvalue() == files[1].getvalue()
    assert type(loaded) is type(model)
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


def test_a_users_subclass_extends_ours(patched):
    class Contrary(sklearn.naive_bayes.GaussianNB):
        def predict(self, X):
            return ~super().predict(X)

    assert fastml.naive_bayes.GaussianNB in Contrary.__mro__
    assert_array_equal(clone(Contrary()).fit(X, Y).predict(X), ~fastml.naive_bayes.GaussianNB().fit(X, Y).predict(X))


def test_a_mock_stays_in_place(patched):
    with mock.patch("sklearn.svm.SVC") as stand_in:
        assert sklearn.svm.SVC is stand_in
    assert sklearn.svm.SVC is fastml.svm.SVC is not original("sklearn.svm", "SVC")


@pytest.mark.parametrize(("folder", "source"), [("site-packages", "sklearn"), ("project", "fastml")])
def test_only_installed_libraries_keep_the_originals(patched, tmp_path, folder, source):
    (tmp_path / folder).mkdir()
    (path := tmp_path / folder / "extension.py").write_text("from sklearn.svm import SVC")
    assert runpy.run_path(str(path), run_name="extension")["SVC"] is original(f"{source}.svm", "SVC")


def test_workers_that_are_already_running_follow_the_patch():
    def look():
        return os.getpid(), sklearn.svm.SVC.__module__.partition(".")[0]

    def workers():
        return {child.pid for child in multiprocessing.active_children()}

    parallel = joblib.Parallel(2)
    parallel(joblib.delayed(look)() for _ in range(4))
    running = workers()
    for switch, source in ((fastml.patch_sklearn, "fastml"), (fastml.unpatch_sklearn, "sklearn")):
        switch()
        try:
            processes, sources = zip(*parallel(joblib.delayed(look)() for _ in range(8)), strict=True)
        finally:
            fastml.unpatch_sklearn()
        assert set(sources) == {source}
        assert set(processes) <= running


def test_libraries_imported_after_the_patch_work_and_nothing_is_imported_early():
    run_python("""
        import sys, fastml
        fastml.patch_sklearn()
        assert not {"sklearn", "numpy", "joblib", "multiprocessing"} & set(sys.modules)

        import numpy as np
        from sklearn.cluster import DBSCAN, Birch
        from sklearn.ensemble import RandomTreesEmbedding, StackingClassifier
        from sklearn.manifold import Isomap
        from sklearn.preprocessing import KBinsDiscretizer
        X = np.random.default_rng(0).random((60, 3))
        for kind in DBSCAN, Birch, RandomTreesEmbedding, Isomap:
            kind().fit(X)
        KBinsDiscretizer(strategy="kmeans").fit(X)  # Imports KMeans only now.
        assert "numba" not in sys.modules

        from sklearn.tree import DecisionTreeClassifier
        assert "fastml.tree" in sys.modules and "fastml.ensemble" not in sys.modules
        tree = DecisionTreeClassifier(max_depth=1)
        stack = StackingClassifier([("tree", tree)]).fit(X, X[:, 0] > 0.5)
        assert stack.score(X, X[:, 0] > 0.5) == 1 and type(stack.final_estimator_).__module__.startswith("sklearn")
        assert "x[0]" in fastml.tree.export_graphviz(stack.estimators_[0])

        from sklearn.svm import SVC
        fastml.unpatch_sklearn()
        import sklearn.svm
        assert SVC is fastml.svm.SVC is not sklearn.svm.SVC and isinstance(SVC(), sklearn.svm.SVC)
    """)
