"""ID3 and C4.5 as users meet them, and pruning and exporting any tree."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn.tree
from matplotlib.backends.backend_agg import FigureCanvasAgg
from numpy.testing import assert_allclose, assert_array_equal

from fastml.tree import (
    C45Classifier,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ID3Classifier,
    export_text,
    plot_tree,
    split_scores,
)
from tests.support import table, target_for

multiway = pytest.mark.parametrize("kind", [ID3Classifier, C45Classifier])
UNPRUNED = [ID3Classifier(), C45Classifier(confidence=None), DecisionTreeClassifier(random_state=0)]


def parcels(n_rows, seed=0, noise=0.0):
    """Post goes by air if it is urgent and light, or always from the island."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "origin": random.choice(["city", "farm", "island"], n_rows),
            "urgent": random.random(n_rows) < 0.5,
            "kilos": random.integers(1, 21, n_rows),
            "colour": random.choice(list("abcdefgh"), n_rows),
            "clerk": random.choice(list("pqrstuvw"), n_rows),
        }
    )
    by_air = (X.origin == "island") | (X.urgent & (X.kilos <= 10))
    return X, np.where(by_air ^ (random.random(n_rows) < noise), "air", "road")


@multiway
@pytest.mark.parametrize("form", [lambda X: X, pl.from_pandas, lambda X: X.to_numpy(), lambda X: X.to_numpy().tolist()])
def test_the_rule_is_found_in_any_kind_of_table(kind, form):
    X, y = parcels(3000)
    model = kind().fit(form(X), y)
    assert (model.get_depth(), model.get_n_leaves()) == (3, 7)
    assert model.is_categorical_.tolist() == [True, True, False, True, True]
    assert model.score(form(parcels(500, 1)[0]), parcels(500, 1)[1]) == 1
    assert model.feature_importances_[3:].tolist() == [0, 0]


def test_gain_ratio_resists_a_column_of_many_values():
    X, y = parcels(400, noise=0.1)
    X["pair"] = [f"p{i // 2}" for i in range(400)]
    assert ID3Classifier(max_depth=1).fit(X, y).feature_importances_.argmax() == 5
    assert C45Classifier(max_depth=1).fit(X, y).feature_importances_.argmax() == 0
    scores = split_scores(X, y)
    assert scores.feature_names[[scores.information_gain.argmax(), scores.gain_ratio.argmax()]].tolist() == [
        "pair",
        "origin",
    ]


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        *(
            (kind, option)
            for kind in (ID3Classifier, C45Classifier)
            for option in ({"max_depth": 2}, {"min_gain": 0.15})
        ),
        (ID3Classifier, {"min_samples_split": 100}),
        (ID3Classifier, {"min_weight_fraction_leaf": 0.1}),
        (C45Classifier, {"min_samples_leaf": 400}),
        (C45Classifier, {"confidence": 0.25}),
    ],
)
def test_options_that_shrink_the_tree(kind, option):
    (X, y), plain = parcels(2000, noise=0.2), {"confidence": None} if kind is C45Classifier else {}
    assert kind(**plain | option).fit(X, y).get_n_leaves() < kind(**plain).fit(X, y).get_n_leaves() / 2


@multiway
def test_weights(kind):
    X, y = parcels(600, noise=0.2)
    assert_allclose(kind().fit(X, y, np.full(600, 2.0**-9)).predict_proba(X), kind().fit(X, y).predict_proba(X))
    heavy = kind(max_depth=1, class_weight={"air": 20, "road": 1}).fit(X, y)
    assert set(heavy.predict(X)) == {"air"}


@multiway
def test_bad_input_leaves_the_model_as_it_was(kind):
    X, y = parcels(300)
    model = kind().fit(X, y)
    for error, message, call in [
        (TypeError, "Sparse", lambda: model.fit(scipy.sparse.eye(300), y)),
        (ValueError, "both X_val and y_val", lambda: model.fit(X[:9], y[:9], X_val=X)),
        (ValueError, "inconsistent", lambda: model.prune(X, y[1:])),
        (ValueError, "No label", lambda: model.prune(X, np.arange(300))),
        (ValueError, "feature names", lambda: model.prune(X.iloc[:, 1:], y)),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert model.score(X, y) == 1


@pytest.mark.parametrize("model", UNPRUNED)
@pytest.mark.parametrize("missing", [0, 0.05])
def test_pruning_on_noisy_labels_shrinks_the_tree_and_raises_its_score(model, missing):
    (X, y), (X_val, y_val), test = parcels(4000, 0, 0.2), parcels(4000, 1, 0.2), parcels(4000, 2)
    for each in (X, X_val):
        each.loc[np.random.default_rng(0).random(4000) < missing, "origin"] = None
    n_leaves, score = model.fit(X, y).get_n_leaves(), model.score(*test)
    assert model.prune(X_val, y_val) is model
    for _ in range(2):
        assert model.get_n_leaves() < n_leaves / 2
        assert model.score(*test) > score + 0.02
        model.fit(X, y, X_val=X_val, y_val=y_val)


def cut_by_hand(tree, X, y, weights, losses, is_early):
    """Return the number of leaves left of a tree in scikit-learn's structure."""

    def visit(node, rows):
        own = np.array([weights[rows] @ loss(tree.value[node], y[rows]) for loss in losses])
        if tree.children_left[node] < 0:
            return 1, own, own
        is_left = X[rows, tree.feature[node]] <= tree.threshold[node]
        left, right = visit(tree.children_left[node], rows[is_left]), visit(tree.children_right[node], rows[~is_left])
        n_leaves, as_leaves, as_pruned = map(np.add, left, right)
        return (n_leaves, own, as_pruned) if any((as_leaves if is_early else as_pruned) < own - 1e-9) else (1, own, own)

    return visit(0, np.arange(len(y)))[0]


LOSSES = {
    "gini": lambda value, y: (value.argmax(axis=1) != y).sum(axis=1),
    "squared_error": lambda value, y: np.square(y - value[:, 0]).sum(axis=1),
    "absolute_error": lambda value, y: np.abs(y - value[:, 0]).sum(axis=1),
}


@pytest.mark.parametrize("criterion", LOSSES)
@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_cart_is_pruned_as_by_hand(criterion, n_outputs, form):
    (X, signal), weights = table(1200), np.random.default_rng(0).random(600)
    model = (DecisionTreeClassifier if criterion == "gini" else DecisionTreeRegressor)(
        criterion=criterion, random_state=0
    )
    y = np.column_stack([target_for(model, each) for each in (signal, signal + X[:, 3])])[:, :n_outputs]
    whole, rest = model.fit(form(X[:600]), y[:600]).tree_, (X[600:], y[600:], weights, [LOSSES[criterion]])
    model.prune(form(X[600:]), y[600:], weights)
    assert model.get_n_leaves() == model.tree_.n_leaves == cut_by_hand(whole, *rest, False)

    def squares(value, labels):
        return np.square(np.eye(3)[labels] - value).sum(axis=(1, 2))

    model.fit(form(X[:600]), y[:600], X_val=form(X[600:]), y_val=y[600:], sample_weight_val=weights)
    assert model.get_n_leaves() == cut_by_hand(whole, *rest[:3], rest[3] + [squares] * (criterion == "gini"), True)


@pytest.mark.parametrize("model", UNPRUNED)
def test_a_split_that_hurts_on_validation_rows_is_not_made(model):
    X, y = parcels(500)
    assert model.fit(X, y, X_val=X, y_val=np.where(y == "air", "road", "air")).get_depth() == 0
    assert model.fit(X, y, X_val=X, y_val=y).score(X, y) == 1


@pytest.mark.parametrize("class_weight", ["balanced", {1: 9}])
def test_pruning_keeps_to_the_class_weights_and_passes_over_new_labels(class_weight):
    X, y = np.arange(100)[:, None] // 30, np.arange(100) < 10
    model = DecisionTreeClassifier(class_weight=class_weight).fit(X, y * 1)
    assert model.prune(X, np.where(X[:, 0] == 3, 7, y)).get_n_leaves() == 2


def test_text_of_a_multiway_tree():
    X = pd.DataFrame({"two\nlines": ["a", "a", "a", "b", None], "size": [1, 2, np.nan, 1, 1]})
    model = ID3Classifier().fit(X, list("xyzuv"))
    assert export_text(model, decimals=1).splitlines() == [
        "|--- two\\nlines = a",
        "|   |--- size <= 1.5",
        "|   |   |--- class: x",
        "|   |--- size >  1.5",
        "|   |   |--- class: y",
        "|   |--- size is missing",
        "|   |   |--- class: z",
        "|--- two\\nlines = b",
        "|   |--- class: u",
        "|--- two\\nlines is missing",
        "|   |--- class: v",
    ]
    options = {
        "feature_names": ["f", "g"],
        "class_names": list("UVXYZ"),
        "spacing": 1,
        "decimals": 0,
        "show_weights": True,
    }
    assert export_text(model, max_depth=0, **options).splitlines()[:4] == [
        "|- f = a",
        "| |- truncated branch of depth 2",
        "|- f = b",
        "| |- weights: [1, 0, 0, 0, 0] class: U",
    ]


@pytest.mark.parametrize("n_categories", [5, 100, 3000])
def test_text_names_the_categories_that_the_model_tests(n_categories):
    names = np.array([f"c{i:04}" for i in range(n_categories)])
    X, y = pd.DataFrame({"name": names}), np.isin(np.arange(n_categories), [1, n_categories - 1]) * 5.0
    assert export_text(DecisionTreeRegressor().fit(X, y)).splitlines()[:2] == [
        f"|--- name in {{c0001, {names[-1]}}}",
        "|   |--- value: [5.00]",
    ]
    lines = export_text(ID3Classifier().fit(X, y)).splitlines()
    assert_array_equal([line.split()[-1] for line in lines], np.column_stack([names, y]).ravel())


def test_numeric_trees_are_exported_as_by_scikit_learn_with_their_column_names():
    X, signal = table(300)
    X = pd.DataFrame(X).add_prefix("column ")
    ours, theirs = (
        kind(max_depth=2).fit(X, signal > 0) for kind in (DecisionTreeClassifier, sklearn.tree.DecisionTreeClassifier)
    )
    assert export_text(ours) == export_text(theirs) == sklearn.tree.export_text(theirs, feature_names=X.columns)


def drawn(model, **options):
    canvas = FigureCanvasAgg()
    annotations = plot_tree(model, ax=canvas.figure.subplots(), **options)
    canvas.draw()
    return annotations


@pytest.mark.parametrize("model", UNPRUNED)
@pytest.mark.parametrize("columns", [slice(None), slice(1, 3)])
def test_pictures_show_names_as_text_and_nothing_overlaps(model, columns):
    X, y = parcels(2000)
    X = X.rename(columns={"urgent": r"$\urgent_$"}).iloc[:, columns]
    annotations = drawn(model.set_params(max_depth=3).fit(X, y), filled=True)
    assert any(r"$\urgent_$" in each.get_text() for each in annotations)
    if model.is_categorical_ is not None:
        extents = [each.get_window_extent() for each in annotations]
        assert all(extent.count_overlaps(extents) == 1 for extent in extents)
        assert all(annotations[0].figure.bbox.contains(*corner) for extent in extents for corner in extent.corners())
    model.set_params(max_depth=None)


def test_picture_options():
    model = ID3Classifier().fit([["a"], ["b"], ["b"], ["b"]], ["x", "y", "y", "y"])
    texts = [each.get_text() for each in drawn(model)]
    assert texts[0] == "x[0]\nentropy = 0.811\nweight = 4\nvalue = [1, 3]\nclass = y"
    assert texts[3:] == ["= a", "= b"]
    options = {"label": "root", "impurity": False, "node_ids": True, "proportion": True, "precision": 1, "fontsize": 5}
    root, leaf, *_ = drawn(
        model, class_names=["X", "Y"], filled=True, rounded=True, fill_colors=["red", "blue"], **options
    )
    assert root.get_text().startswith("x[0]\nnode = #0\nweight = 100.0%")
    assert (leaf.get_text().split("\n")[1:], leaf.get_fontsize()) == (["25.0%", "[1, 0]", "X"], 5)
    assert leaf.get_bbox_patch().get_facecolor() == (1, 0, 0, 1)
    assert [each.get_text().split("\n")[0] for each in drawn(model, max_depth=0)] == ["x[0] (...)"]
    with pytest.raises(ValueError, match="max_depth"):
        drawn(ID3Classifier(categorical_features=[0]).fit(np.arange(3000)[:, None], np.arange(3000) % 2))


@pytest.mark.parametrize("seed", range(12))
def test_pruning_c45_never_adds_mistakes_on_rows_with_gaps(seed):
    random = np.random.default_rng(seed)
    X = random.integers(3, size=(600, 5)) * 1.0
    y, weights = (X.sum(axis=1) + random.normal(size=600)).clip(3, 6).round(), random.random(300)
    X[random.random(X.shape) < 0.3] = np.nan
    model = C45Classifier(confidence=None, categorical_features=[0, 1, 2]).fit(X[:300], y[:300])
    n_leaves, score = model.get_n_leaves(), model.score(X[300:], y[300:], weights)
    assert model.prune(X[300:], y[300:], weights).score(X[300:], y[300:], weights) >= score
    assert model.get_n_leaves() < n_leaves


def test_one_row_with_gaps_and_no_weight_changes_no_cut():
    (X, y), (X_val, y_val) = parcels(2000, 0, 0.2), parcels(500, 1, 0.2)
    plain = C45Classifier(confidence=None).fit(X, y).prune(X_val[1:], y_val[1:])
    X_val.loc[0, "origin"] = None
    assert export_text(C45Classifier(confidence=None).fit(X, y).prune(X_val, y_val, np.arange(500) > 0)) == export_text(
        plain
    )


def test_heavy_rows_with_gaps_grow_a_tree_of_bounded_size():
    random = np.random.default_rng(0)
    X = np.where(random.random((1000, 6)) < 0.5, np.nan, random.integers(30, size=(1000, 6)))
    model = C45Classifier(categorical_features=list(range(6))).fit(X, random.integers(2, size=1000), np.full(1000, 1e5))
    assert model.get_n_leaves() < 30 * 1000


def test_lists_take_what_frames_take():
    X = [[datetime.date(2020, 1, 1), 1.0], [datetime.date(2021, 1, 1), pd.NA]]
    assert ID3Classifier().fit(X, [0, 1]).predict(X).tolist() == [0, 1]


def test_class_names_as_a_dict_and_blank_categories():
    model = ID3Classifier().fit(pd.DataFrame({"c": ["", " a", "b"]}), [0, 1, 1])
    texts = [each.get_text() for each in drawn(model, class_names={1: "one", 0: "nil"}, node_ids=True)]
    assert (texts[3].split("\n")[::4], texts[4:]) == (["node = #3", "class = one"], ['= ""', '= " a"', "= b"])


def test_shares_that_tie_give_the_first_class():
    for n_branches in range(2, 40, 2):
        X, y = np.arange(n_branches).repeat(3)[:, None], np.arange(n_branches).repeat(3) % 2
        model = C45Classifier(confidence=None, categorical_features=[0]).fit(X, y)
        assert model.predict_proba([[np.nan]]).tolist() == [[0.5, 0.5]]
