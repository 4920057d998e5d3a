"""Exported models, run by onnxruntime, against the models themselves."""

import dataclasses
import doctest
import json
import pickle

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from fastml import to_onnx
from fastml._engines.trees.store import HAS_LARGE_SET, IS_CATEGORICAL, MISSING_GOES_LEFT, NODE, box_all, unbox_all
from fastml._onnx import splits
from fastml.ensemble import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    BaggingClassifier,
    BaggingRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from fastml.linear_model import LinearRegression, LogisticRegression, Ridge, SGDClassifier
from fastml.svm import SVC, LinearSVC
from fastml.tree import C45Classifier, DecisionTreeClassifier, DecisionTreeRegressor
from tests.support import ESTIMATORS, LINEAR, MULTIWAY, small, table, target_for

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TREE_MODELS = [*ESTIMATORS, *MULTIWAY, IsolationForest]
METHODS = ["predict", "predict_proba", "decision_function", "score_samples"]
INPUT_TYPES = {"tensor(double)": np.float64, "tensor(float)": np.float32, "tensor(int64)": np.int64}


def run(exported, X, n_threads=1):
    """Return the outputs by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = n_threads, 4
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    inputs = session.get_inputs()
    parts = [X] if len(inputs[0].shape) == 2 else [column for _, column in pd.DataFrame(X).items()]
    feed = {
        each.name: np.asarray(part, INPUT_TYPES[each.type])
        if each.type in INPUT_TYPES
        else part.astype(object).fillna("").to_numpy(object)
        for each, part in zip(inputs, parts, strict=True)
    }
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


def answers(model, X):
    found = {name: getattr(model, name)(X) for name in METHODS if hasattr(model, name)}
    if isinstance(found.get("predict_proba"), list):
        found.update({f"predict_proba_{index}": each for index, each in enumerate(found.pop("predict_proba"))})
    return found


def assert_agrees(model, X, tolerance=2e-13, n_threads=1, **options):
    found, expected = run(to_onnx(model, **options), X, n_threads), answers(model, X)
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert found[name].shape == values.shape, name
        if name == "predict" and (is_classifier(model) or isinstance(model, IsolationForest)):
            assert_array_equal(found[name], values.astype(object) if values.dtype.kind == "U" else values, strict=True)
        else:
            assert_allclose(found[name], values, rtol=tolerance, atol=tolerance, err_msg=name)


def mixed_frame(n_rows, seed, n_ids=700):
    """Return numbers, a few words, many ids and coded numbers, all with gaps, and a signal."""
    random = np.random.default_rng(seed)
    size, colour, user, code = random.normal(size=n_rows), *random.integers([6, n_ids, 60], size=(n_rows, 3)).T
    X = pd.DataFrame(
        {
            "size": size,
            "colour": np.array(["red", "grün", "青", "None", "a b", f"only in {seed}"])[colour],
            "user": [f"u{each}" for each in user],
            "code": code / 10 - seed,
        }
    )
    X = X.mask(random.random(X.shape) < 0.1).astype({"code": "category"})
    return X, size + colour % 2 + user % 3 + code % 2 + 0.3 * random.normal(size=n_rows)


@pytest.mark.parametrize("kind", TREE_MODELS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_trees_on_numbers_with_gaps(kind, dtype):
    X, signal = table(300, missing=0.1)
    model = small(kind).fit(X, target_for(kind(), signal))
    assert_agrees(model, table(500, seed=1, missing=0.2)[0].astype(dtype), dtype=dtype)


@pytest.mark.parametrize("kind", TREE_MODELS)
def test_trees_on_categories_seen_and_unseen(kind):
    X, signal = mixed_frame(1500, 0)
    model = small(kind).fit(X, target_for(kind(), signal, n_classes=2))
    assert_agrees(pickle.loads(pickle.dumps(model)), pd.concat([X[:300], mixed_frame(300, 1, n_ids=900)[0]]))


@pytest.mark.parametrize("kind", TREE_MODELS)
def test_trees_without_splits_and_with_one_class(kind):
    X = np.ones((20, 2))
    n_classes = 2 if kind is GradientBoostingClassifier else 1
    assert_agrees(small(kind).fit(X, 7 + np.arange(20) % n_classes), np.array([[0, np.nan], [1, 1], [-5, 5]]))


def test_sets_in_each_stored_form():
    X, signal = mixed_frame(3000, 0, n_ids=2000)
    model = RandomForestRegressor(3, max_features=1, random_state=0).fit(X, signal)
    tree = model[0]._tree
    sets = tree.nodes[tree.nodes["test"] & IS_CATEGORICAL != 0]
    is_large = sets["test"] & HAS_LARGE_SET != 0
    assert not is_large.all()
    assert set(np.sign(tree.categories[unbox_all(sets["threshold"][is_large])])) == {-1, 1}
    assert_agrees(model, X, tolerance=0)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_coded_columns_stay_in_one_matrix(dtype):
    X, signal = table(400, missing=0.1)
    X[:, 4] = X[:, 4] * 1000.5 - 2001
    model = DecisionTreeRegressor(categorical_features=[1, 4]).fit(X, signal)
    assert [each.name for each in to_onnx(model).graph.input] == ["X"]
    rows = np.vstack([X, -X, X + 0.5]).astype(dtype)  # With -0.0, which is the category 0.
    assert_agrees(model, rows, tolerance=0, dtype=dtype)
    assert_agrees(model, rows, tolerance=0, dtype=dtype, by_column=True)


def test_ids_too_large_for_floats_and_a_column_without_categories():
    ids = 2**60 + np.arange(40) % 8
    X = pd.DataFrame({"id": ids, "flag": np.arange(40) % 3 == 0, "empty": np.nan})
    model = DecisionTreeRegressor(categorical_features=[0, 1, 2]).fit(X, ids % 5 + X["flag"])
    assert_agrees(model, X.assign(id=ids + 2, empty=1.0), tolerance=0)


def test_sets_whose_subtrees_differ_only_in_where_missing_values_go():
    X = np.array([[code, value] for code in range(3) for value in (0, 1, np.nan)])
    model = DecisionTreeRegressor(categorical_features=[0]).fit(X, X[:, 0])
    low, high, other, only_1, only_2 = box_all(np.array([0, 1, 2, 0b10, 0b100]))
    leaves = [(low, 0, 0), (high, 0, 0)]
    first = [(only_1, IS_CATEGORICAL, 4), (0.5, 1, 2), *leaves]
    second = [(only_2, IS_CATEGORICAL, 4), (0.5, 1 | MISSING_GOES_LEFT, 2), *leaves]
    nodes = np.array([*first, *second, (other, 0, 0)], NODE)
    model._replace_tree(dataclasses.replace(model._tree, nodes=nodes, values=np.arange(3.0)[:, None]))
    assert run(to_onnx(model), X)["predict"].tolist() == [2, 2, 2, 0, 1, 1, 0, 1, 0]


def test_deep_trees_run_up_to_the_limit():
    X, y = np.arange(5002.0)[:, None], np.arange(5002) % 2
    assert_agrees(DecisionTreeClassifier(max_depth=5000).fit(X, y), X[::25], tolerance=0)
    with pytest.raises(ValueError, match="5001 levels deep"):
        to_onnx(DecisionTreeClassifier().fit(X, y))


def test_polars_frames():
    X = pl.DataFrame({"word": ["a", "b", None, "c"] * 5, "count": [1, None, 3, 4, 5] * 4})
    model = DecisionTreeRegressor().fit(X, np.arange(20.0))
    assert_array_equal(run(to_onnx(model), X.to_pandas())["predict"], model.predict(X))


def test_neighbouring_floats_and_infinities_stay_apart():
    values = np.array([-np.inf, -1e300, 1, np.nextafter(1, 2), 1 + 1e-9, 1.7e9, 1.7e9 + 1, 1e300, np.inf, np.nan])
    X, y = values[:, None], np.arange(10.0)
    model = HistGradientBoostingRegressor(max_iter=1, learning_rate=1, min_samples_leaf=1).fit(X, y)
    assert_allclose(run(to_onnx(model), X)["predict"], y, atol=1e-9)
    thresholds = model._trees[0].nodes["threshold"]
    assert_agrees(model, np.nextafter(thresholds, [[-np.inf], [np.inf], [0]]).reshape(-1, 1), tolerance=0)
    assert_agrees(model, thresholds[:, None] + 0.0, tolerance=0)


@pytest.mark.parametrize("voting", ["soft", "hard", "weighted", "veto"])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_votes_and_their_ties(voting, n_outputs):
    X, signal = table(200)
    y = np.column_stack([signal > 0.5, X[:, 3] > 0])[:, :n_outputs].squeeze()
    model = RandomForestClassifier(4, voting=voting, min_samples_leaf=2, random_state=0).fit(X, y)
    assert_agrees(model, table(1000, seed=1)[0], tolerance=0)


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize("kind", [RandomForestClassifier, RandomForestRegressor, BaggingClassifier])
def test_many_trees_add_up_to_the_last_bit(kind, n_threads):
    X, signal = table(100)
    model = kind(n_estimators=150, max_samples=20, random_state=0).fit(X.round(), target_for(kind(), signal))
    for rows in (X, X[:1]):
        assert_agrees(model, rows, tolerance=0, n_threads=n_threads)


def test_boosted_scores_add_up_to_the_last_bit():
    X, signal = table(200)
    model = HistGradientBoostingClassifier(max_iter=100).fit(X, target_for(HistGradientBoostingClassifier(), signal))
    assert_array_equal(run(to_onnx(model), X, n_threads=3)["decision_function"], model.decision_function(X))


@pytest.mark.parametrize(
    "model",
    [
        *(small(HistGradientBoostingRegressor, loss=loss) for loss in ("absolute_error", "poisson", "gamma")),
        *(small(GradientBoostingRegressor, loss=loss) for loss in ("absolute_error", "huber", "quantile")),
        small(HistGradientBoostingRegressor, loss="quantile", quantile=0.9),
        small(GradientBoostingRegressor, init="zero"),
        small(GradientBoostingClassifier, loss="exponential"),
        small(BaggingClassifier, max_features=0.5, bootstrap_features=True, max_samples=3),
        small(IsolationForest, max_features=0.5),
        small(AdaBoostRegressor, n_estimators=30, loss="square"),
        small(DecisionTreeRegressor, criterion="absolute_error", monotonic_cst=[1, 0, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_losses_and_options(model):
    X, signal = table(200, missing=0.05)
    assert_agrees(model.fit(X, target_for(model, np.exp(signal), n_classes=2)), table(300, seed=1, missing=0.1)[0])


def test_half_of_the_weight_makes_a_median_however_its_sum_is_rounded():
    X, signal = table(200)
    model = AdaBoostRegressor(n_estimators=3, random_state=0).fit(X, signal)
    model.estimator_weights_[:] = 0.1, 0.7, 0.8
    assert_agrees(model, X, tolerance=0)


def test_members_whose_weights_add_up_to_nearly_one():
    X, signal = table(200)
    model = AdaBoostClassifier(n_estimators=2).fit(X, signal > 0)
    model.estimator_weights_[:] = 0.5, 0.5 + 1e-8
    assert_agrees(model, X)


def test_rows_whose_score_is_the_offset_are_ordinary():
    X = table(101)[0]
    model = IsolationForest(n_estimators=20, random_state=0).fit(X)
    for score in model.score_samples(X[:20]):
        model.offset_ = score
        assert_agrees(model, X)


def test_c45_rounds_for_rows_with_gaps_even_without_splits():
    model = C45Classifier().fit([[1.0]] * 2, [0, 1], sample_weight=[1, 1 + 1e-15])
    assert run(to_onnx(model), [[1], [np.nan]])["predict"].tolist() == [1, 0]
    assert_agrees(model, np.array([[1], [np.nan]]), tolerance=0)


def test_c45_shares_out_rows_with_gaps_and_takes_batches_without_any():
    X, signal = table(600)
    model = C45Classifier(confidence=None, categorical_features=[1]).fit(X, target_for(C45Classifier(), signal))
    assert model.get_depth() > 8
    for missing in (0, 0.3, 1):
        assert_agrees(model, table(200, seed=1, missing=missing)[0])


@pytest.mark.parametrize("kind", [DecisionTreeRegressor, RandomForestRegressor, BaggingRegressor, Ridge])
def test_several_targets(kind):
    X, signal = table(100)
    assert_agrees(small(kind).fit(X, np.column_stack([signal, X[:, 0], -signal])), table(50, seed=1)[0])


def test_several_outputs_with_classes_of_their_own():
    X = table(100)[0]
    y = np.column_stack([np.array(list("abcdef"))[X[:, 1].astype(int)], np.where(X[:, 0] > 0, "up", "down")])
    assert_agrees(small(RandomForestClassifier).fit(X, y), table(50, seed=1)[0])


@pytest.mark.parametrize("kind", [*LINEAR, LinearSVC])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_linear_models(kind, dtype):
    X, signal = table(200)
    model = kind(**{"alpha": 0.01} if "alpha" in kind().get_params() else {})
    model.fit(X.astype(dtype), target_for(model, signal))
    assert_agrees(model, X.astype(dtype), tolerance=1e-12 if dtype is np.float64 else 1e-7, dtype=dtype)


@pytest.mark.parametrize(
    "model", [LogisticRegression(), SGDClassifier("log_loss"), SGDClassifier("modified_huber"), LinearSVC()], ids=str
)
@pytest.mark.parametrize("n_classes", [2, 4])
def test_linear_probabilities_near_and_far(model, n_classes):
    X, signal = table(200)
    model.set_params(random_state=0).fit(X, target_for(model, signal, n_classes)).sparsify()
    assert_agrees(model, np.vstack([X, 1000 * X]), tolerance=1e-9)


def test_far_from_the_origin_the_unrounded_intercept_counts():
    X, signal = table(200)
    X = (X + 1e5).astype(np.float32)
    model = LinearRegression().fit(X, signal)
    assert abs(model.intercept_ - model._exact_intercept) > 1e-4
    assert_agrees(model, X, tolerance=1e-6, dtype=np.float32)


def test_coefficients_that_the_user_set_and_tied_scores():
    model = LogisticRegression()
    model.classes_, model.coef_, model.intercept_ = np.array([3, 4, 5]), np.array([[0.0], [1], [1]]), 0.0
    assert run(to_onnx(model), [[0], [1], [-1]])["predict"].tolist() == [3, 4, 3]
    model.classes_, model.coef_ = model.classes_[:2], model.coef_[2:]
    assert run(to_onnx(model), [[0], [1e-300]])["predict"].tolist() == [3, 4]


def test_a_column_of_targets_stays_a_column():
    X, signal = table(50)
    assert_agrees(LinearRegression().fit(X, signal[:, None]), X)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_linear_classifier_gives_no_label_to_a_row_that_fastml_refuses(bad):
    X, signal = table(50)
    exported = to_onnx(LogisticRegression().fit(X, signal > 0))
    X[3, 2] = bad
    with pytest.raises(Exception, match="X must not contain NaN or infinity"):
        run(exported, X)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([3, 200], np.uint8),
        np.array([-(2**62), 2**62 + 1]),
        np.array([1, 2], np.float32),
        np.array(["", "größer"]),
        np.array(["1", 'say "predict"\n'], object),
    ],
    ids=lambda labels: labels.dtype.name,
)
def test_labels_keep_their_type(labels):
    X, signal = table(50)
    model = DecisionTreeClassifier().fit(X, labels[(signal > 0).astype(int)])
    assert_agrees(model, X)
    notes = {each.key: json.loads(each.value) for each in to_onnx(model).metadata_props}
    assert notes == {"classes": labels.tolist()}


def test_columns_keep_their_names_whatever_the_graph_would_call_its_own():
    X, signal = table(100, n_columns=8)
    names = ["predict", "predict_", "X", "größe / m²", "n_samples", "a", "b", "c"]
    plain = to_onnx(DecisionTreeRegressor().fit(pd.DataFrame(X, columns=names), signal), by_column=True)
    names[5:] = plain.graph.node[0].output[0], plain.graph.initializer[0].name, ""
    frame = pd.DataFrame(X, columns=names)
    model = DecisionTreeRegressor().fit(frame, signal)
    exported = to_onnx(model, by_column=True)
    assert [each.name for each in exported.graph.input] == [*names[:7], "x7"]
    assert json.loads(exported.metadata_props[0].value) == names
    assert_array_equal(run(exported, frame)["predict__"], model.predict(frame))


@pytest.mark.parametrize("kind", [*TREE_MODELS, LogisticRegression, Ridge])
def test_no_rows_give_no_answers(kind):
    X, signal = table(50)
    found = run(to_onnx(small(kind).fit(X, target_for(kind(), signal))), X[:0])
    assert {len(values) for values in found.values()} == {0}


class Doubled(Ridge):
    def predict(self, X):
        return 2 * super().predict(X)


@pytest.mark.parametrize("model", [SVC(), sklearn.tree.DecisionTreeRegressor(), make_pipeline(Ridge()), Doubled()])
def test_other_classes_are_refused(model):
    with pytest.raises(TypeError, match=f"{type(model).__name__} cannot be exported"):
        to_onnx(model)


@pytest.mark.parametrize("kind", [*TREE_MODELS, LogisticRegression, Ridge])
def test_unfitted_models_are_refused(kind):
    with pytest.raises(NotFittedError):
        to_onnx(kind())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (small(GradientBoostingRegressor, init=Ridge()), "init=Ridge"),
        (small(BaggingRegressor, estimator=Ridge()), "not over fastml.linear_model.Ridge"),
        (small(AdaBoostClassifier, estimator=sklearn.tree.DecisionTreeClassifier()), "not over sklearn"),
    ],
)
def test_other_members_are_refused(model, message):
    X, signal = table(50)
    with pytest.raises(ValueError, match=message):
        to_onnx(model.fit(X, target_for(model, signal)))


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        ([1, "?"], np.float64, "'odd' has categories of type int and str"),
        (pd.interval_range(0, 2), np.float64, "'odd' has categories of type Interval"),
        ([0.1, 0.5], np.float32, "'odd' has the category 0.1, which no input of type float32"),
        ([1, 2], np.int64, "dtype must be float32 or float64"),
    ],
)
def test_inputs_that_onnx_cannot_take_are_refused(values, dtype, message):
    model = DecisionTreeRegressor().fit(pd.DataFrame({"odd": pd.Categorical(values)}), [0, 1])
    with pytest.raises(ValueError, match=message):
        to_onnx(model, dtype=dtype)


def test_dates_as_labels_are_refused():
    model = DecisionTreeClassifier().fit([[0], [1]], np.array(["2020", "2021"], "M8[Y]"))
    with pytest.raises(ValueError, match="labels of type datetime64"):
        to_onnx(model)


def test_a_forest_past_two_gigabytes_is_refused_before_any_tree_is_written(monkeypatch):
    model = RandomForestRegressor(1).fit(*table(20_000))
    model.estimators_ *= 7000
    monkeypatch.delattr(splits, "_add_ensemble")
    with pytest.raises(ValueError, match="protobuf holds at most"):
        to_onnx(model)


def test_no_model_over_the_limit_gets_through(monkeypatch):
    model = small(RandomForestRegressor).fit(*mixed_frame(3000, 0))
    size = to_onnx(model).ByteSize()
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", size - 1)
    with pytest.raises(ValueError, match="protobuf holds at most"):
        to_onnx(model)
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", int(size * 1.2))
    assert to_onnx(model).ByteSize() == size


def test_the_docstring():
    examples = doctest.DocTestParser().get_doctest(to_onnx.__doc__, {"to_onnx": to_onnx}, "to_onnx", None, None)
    assert doctest.DocTestRunner().run(examples) == (0, 3)
