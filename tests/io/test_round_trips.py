import copy
import datetime
import decimal
import errno
import os

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import sklearn.linear_model
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import make_pipeline

import fastml
from fastml.cluster import AgglomerativeClustering
from fastml.ensemble import AdaBoostRegressor, BaggingClassifier, GradientBoostingRegressor, RandomForestClassifier
from fastml.impute import ProximityImputer
from fastml.io import load, save
from fastml.io._catalogue import CLASS_NAMES
from fastml.linear_model import LogisticRegression, Ridge
from fastml.neighbors import KNeighborsClassifier
from fastml.svm import SVC
from fastml.tree import DecisionTreeClassifier
from tests.saved.make import FAMILIES, FOLDER, describe, first_of_each_class
from tests.support import table

pytestmark = pytest.mark.filterwarnings("ignore:Some inputs do not have OOB", "ignore:.*converge")
EXAMPLES = first_of_each_class()
X, SIGNAL = table(90)
LABELS = np.digitize(SIGNAL, [0, 1])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fastml"


def reopened(model, path):
    save(model, path)
    return load(path)


def test_every_estimator_has_a_schema_and_a_file():
    offered = (
        getattr(getattr(fastml, module), name) for module in fastml.__all__ for name in getattr(fastml, module).__all__
    )
    own = {each for each in offered if isinstance(each, type) and issubclass(each, BaseEstimator)}
    names = {f"{each.__module__}.{each.__name__}" for each in own if each.__module__.startswith("fastml")}
    assert names == set(CLASS_NAMES)
    assert {name.rpartition(".")[2] for name in names} == {each.stem for each in (FOLDER / "files_1").iterdir()}


@pytest.mark.parametrize("examples", FAMILIES.values())
def test_a_round_trip_keeps_every_bit(examples, path):
    for model, rows in examples():
        before, loaded = describe(model, rows), reopened(model, path)
        assert type(loaded) is type(model)
        for name, fact in describe(loaded, rows).items():
            assert_array_equal(fact, before[name], err_msg=name, strict=True)
        assert reopened(clone(model), path).get_params().keys() == model.get_params().keys()


@pytest.mark.parametrize("file", sorted(FOLDER.glob("files_*/*.fastml")), ids=lambda file: file.stem)
def test_files_of_each_format_still_open(file):
    _, rows, before = EXAMPLES[file.stem]
    after = describe(load(file), rows)
    for key, fact in before.items():
        (assert_allclose if np.asarray(fact).dtype == float else assert_array_equal)(after[key], fact, err_msg=key)


@pytest.mark.parametrize(
    "values",
    [
        ["naïve", '"}\n', "🙂"],
        [b"a", b"\xff", b""],
        [1.5, float("inf"), 2**70],
        [frozenset(each) for each in ("a", "b", "c")],
        [("a", 1), ("a", 2), ("b", 1)],
        [decimal.Decimal(text) for text in ("0.1", "2", "-3")],
        [datetime.date(2020, 1, day) for day in (1, 2, 3)],
        [datetime.time(hour) for hour in (1, 2, 3)],
        pd.date_range("2020-03-28 00:00:00.000000001", periods=3, tz="Europe/Paris"),
        pd.timedelta_range("1ns", periods=3),
        pd.period_range("2020-01", periods=3, freq="M"),
        pd.interval_range(0.0, 1.5, 3),
    ],
)
def test_categories_labels_and_column_names_survive(values, path):
    column = pd.Categorical.from_codes(LABELS, pd.Index(values, dtype=object, tupleize_cols=False))
    frame = pd.DataFrame({"../ä\0": column, "array": X[:, 0]})
    y = np.array(["same", "日本", "a b"], object)[LABELS]
    loaded = reopened(RandomForestClassifier(5, max_features=None).fit(frame, y), path)
    assert_array_equal(loaded.predict(frame), y, strict=True)
    assert list(loaded.feature_names_in_) == list(frame)
    gaps = frame.assign(**{frame.columns[0]: pd.Series(column).mask(LABELS == 0)})
    imputer = ProximityImputer(n_estimators=2).fit(frame)
    assert reopened(imputer, path).transform(gaps).equals(imputer.transform(gaps))


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(3, class_weight={0: 2, 1: np.float32(1), 2: 3}, random_state=np.random.RandomState(0)),
        BaggingClassifier(SVC(), 3, max_features=0.5),
        BaggingClassifier(n_estimators=3, max_features=2, bootstrap_features=True, bootstrap=False, max_samples=0.5),
        AdaBoostRegressor(Ridge(), n_estimators=3),
        GradientBoostingRegressor(n_estimators=3, init=Ridge(), interaction_cst=[{0, 1}, (2, 3)]),
        KNeighborsClassifier(metric="mahalanobis", metric_params={"VI": np.eye(6)}),
        LogisticRegression(C=np.inf),
    ],
    ids=repr,
)
def test_nested_models_and_parameters_fit_again_as_before(model, path):
    model = copy.deepcopy(model)
    if getattr(model, "random_state", 0) is None:
        model.random_state = 0
    loaded = reopened(model.fit(X, LABELS), path)
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert_array_equal(loaded.fit(X[::2], LABELS[::2]).predict(X), model.fit(X[::2], LABELS[::2]).predict(X))


def test_several_outputs_and_a_sparse_parameter(path):
    for model in (RandomForestClassifier(3), KNeighborsClassifier()):
        model.fit(X, np.c_[LABELS, LABELS > 0])
        assert_array_equal(np.hstack(reopened(model, path).predict_proba(X)), np.hstack(model.predict_proba(X)))
    model = AgglomerativeClustering(connectivity=scipy.sparse.eye_array(90, k=1)).fit(X)
    assert_array_equal(reopened(model, path).fit(X).children_, model.children_)


def test_output_and_routing_settings_survive(path):
    with sklearn.config_context(enable_metadata_routing=True):
        model = fastml.cluster.KMeans(2).set_output(transform="pandas").set_fit_request(sample_weight="w")
    loaded = reopened(model.fit(X), path)
    assert list(loaded.transform(X).columns) == ["kmeans0", "kmeans1"]
    assert loaded.get_metadata_routing().fit.requests == {"sample_weight": "w"}


def test_members_share_their_weights_and_categories(path):
    rows, weights = np.c_[np.arange(20_000) % 5000], np.linspace(1, 2, 20_000)
    forest = RandomForestClassifier(50, max_depth=1, categorical_features=[0]).fit(rows, rows[:, 0] < 9, weights)
    loaded = reopened(forest, path)
    assert path.stat().st_size < 3 * weights.nbytes
    assert_array_equal(loaded.estimators_samples_, forest.estimators_samples_)


def search(scoring):
    return fastml.model_selection.BayesSearchCV(Ridge(), {"alpha": [1, 2]}, n_iter=2, scoring=scoring).fit(X, LABELS)


def test_a_search_keeps_the_scorer_of_its_fit(path):
    model = search("r2").set_params(scoring="neg_mean_squared_error")
    assert reopened(model, path).score(X, LABELS) == model.score(X, LABELS) > 0


def test_labels_of_variable_length(path):
    y = np.array(["a", "日本", "long"], "T")[LABELS]
    assert_array_equal(reopened(DecisionTreeClassifier().fit(X, y), path).predict(X), y, strict=True)


class Subclass(Ridge):
    pass


def with_attributes(model, **attributes):
    vars(model.fit(X, LABELS)).update(attributes)
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: KNeighborsClassifier(weights=np.exp).fit(X, LABELS), "weights holds the function exp"),
        (lambda: SVC(kernel=lambda a, b: a @ b.T), "kernel holds the function"),
        (lambda: BaggingClassifier(sklearn.tree.DecisionTreeClassifier()), "estimator holds a sklearn.tree"),
        (sklearn.linear_model.Ridge, "not one of fastml's"),
        (lambda: make_pipeline(Ridge()), "not one of fastml's"),
        (lambda: search(lambda *_: 1.0), "scoring holds the function"),
        (Subclass, "not one of fastml's"),
        (lambda: with_attributes(Ridge(), author="me"), "'author'"),
        (lambda: with_attributes(Ridge(), coef_=np.zeros(2)), "coef_ has 2 features"),
    ],
)
def test_what_cannot_be_stored_is_named_and_nothing_is_written(make, words, path):
    with pytest.raises(ValueError, match=words):
        save(make(), path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["numpy.lib.format.write_array", "os.fsync", "os.replace"])
def test_a_failed_save_leaves_the_old_file(error, step, path, monkeypatch):
    save(Ridge(alpha=3), path)

    def fail(*_arguments):
        raise error

    monkeypatch.setattr(step, fail)
    with pytest.raises(type(error)):
        save(DecisionTreeClassifier().fit(X, LABELS), path)
    assert load(path).alpha == 3
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_files_mode_and_links(path):
    save(Ridge(), path)
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    save(Ridge(alpha=2), os.fspath(link))
    assert (load(path).alpha, path.stat().st_mode & 0o777, link.is_symlink()) == (2, 0o600, True)
