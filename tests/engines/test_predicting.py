"""Every way of walking trees, against a NumPy walk."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from fastml._engines.trees.predicting import Predictor
from fastml.ensemble import RandomForestClassifier, RandomForestRegressor
from tests.naive import trees as naive
from tests.support import table, target_for

FORMS = {
    "float64": np.asarray,
    "float32": lambda X: X.astype("f4"),
    "by column": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "swapped bytes": lambda X: X.astype(">f8"),
    "sparse": scipy.sparse.csc_array,
}


@pytest.fixture(scope="module", params=[0, 0.1], ids=["complete", "gaps"])
def fitted(request):
    X, signal = table(6000, missing=request.param)
    model = RandomForestClassifier(5, min_samples_leaf=2, random_state=0)
    return model.fit(X[:3000], target_for(model, signal)[:3000]), X


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n_rows", [1, 15, 17, 129, 300, 6000])
def test_leaves_and_sums(fitted, form, n_rows):
    model, X = fitted[0], fitted[1][-n_rows:]
    leaves = np.column_stack([naive.leaves(member.tree_, X) for member in model])
    assert_array_equal(model.apply(FORMS[form](X)), leaves)
    expected = sum(member.tree_.value[at, 0] for member, at in zip(model, leaves.T, strict=True)) / len(model)
    assert_array_equal(model.predict_proba(FORMS[form](X)), expected)


def test_work_split_over_many_calls(fitted, monkeypatch):
    model, X = fitted
    expected = model.predict_proba(X)
    monkeypatch.setattr("fastml._engines.trees.predicting._PAIRS_PER_CALL", 700)
    monkeypatch.setattr("fastml._core.slicing._CONVERTED_CELLS", 5000)
    for form in FORMS.values():
        assert_array_equal(model.predict_proba(form(X)), expected)


@pytest.mark.parametrize("form", list(FORMS)[:-1])
def test_sorting_the_rows_changes_no_sum(fitted, form, monkeypatch):
    model, X = fitted
    predictor = Predictor(model._fitted_trees() * 4, model._category_counts(), n_groups=2)
    starts = np.random.default_rng(0).normal(size=(len(X), 2 * model.n_classes_))
    expected, sizes, add = predictor.sum_values(X, True, 2, starts), [], Predictor._add_sorted
    limits = {"_SORTED_CELLS": 2500 * (X.shape[1] + starts.shape[1]), "_MAX_SORTED_ROWS_PER_PASS": 300}
    for name, value in (limits | {"_ROWS_WORTH_SORTING": 2500, "_TREE_BYTES_WORTH_SORTING": 1}).items():
        monkeypatch.setattr(f"fastml._engines.trees.predicting.{name}", value)
    monkeypatch.setattr(Predictor, "_add_sorted", lambda self, X, *rest: sizes.append(len(X)) or add(self, X, *rest))
    assert_array_equal(predictor.sum_values(FORMS[form](X), True, 2, starts), expected)
    assert sizes == [2500, 2500, 1000]


def test_one_row_through_more_trees_than_a_block_holds():
    X, y = table(200)
    model = RandomForestRegressor(300, random_state=0).fit(X, y)
    assert_array_equal([model.predict(X[i : i + 1])[0] for i in range(200)], model.predict(X))


@pytest.mark.parametrize("n_categories", [5, 48, 49, 300, 5000])
def test_each_form_of_category_set(n_categories):
    random = np.random.default_rng(0)
    effects, codes = random.normal(size=n_categories + 1), np.arange(3 * n_categories + 3) % (n_categories + 1)
    X = np.where(codes == n_categories, np.nan, codes)[:, None]
    model = RandomForestRegressor(2, bootstrap=False, categorical_features=[0]).fit(X, effects[codes])
    for n_rows in (3, 100, len(X)):
        assert_allclose(model.predict(X[-n_rows:]), effects[codes][-n_rows:])
    assert_allclose(model.predict([[-5.0], [1e9]]), effects[-1])


def test_more_columns_than_sixteen_bits_can_number():
    X = np.zeros((40, 70_000), "f4")
    X[:, -1] = np.arange(40)
    assert_array_equal(RandomForestRegressor(2, bootstrap=False).fit(X, X[:, -1]).predict(X), X[:, -1])
