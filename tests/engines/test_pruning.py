import numpy as np
import pytest
import sklearn.tree
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fastml.ensemble import RandomForestRegressor
from fastml.tree import DecisionTreeRegressor
from tests.naive import trees as naive
from tests.support import table


@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error"])
@given(st.integers(0, 999), st.floats(1e-4, 0.3))
def test_pruning_is_optimal(criterion, seed, alpha):
    X, y = table(60, seed=seed)
    model = DecisionTreeRegressor(criterion=criterion, random_state=0)
    whole, pruned = model.fit(X, y).tree_, model.set_params(ccp_alpha=alpha).fit(X, y).tree_
    is_leaf = pruned.children_left < 0
    cost = pruned.impurity[is_leaf] @ pruned.weighted_n_node_samples[is_leaf] / 60 + alpha * is_leaf.sum()
    assert_allclose(cost, naive.best_pruning(whole, alpha))
    assert_allclose(model.predict(X), pruned.value[naive.leaves(pruned, X), 0, 0])


def test_the_path_is_scikit_learns():
    X, y = table(300)
    ours, theirs = (
        kind(min_samples_leaf=8).cost_complexity_pruning_path(X, y)
        for kind in (DecisionTreeRegressor, sklearn.tree.DecisionTreeRegressor)
    )
    assert_allclose(ours.ccp_alphas, theirs.ccp_alphas, atol=1e-12)
    assert_allclose(ours.impurities, theirs.impurities)


def test_each_alpha_on_the_path_takes_its_step():
    X, y = table(40)
    path = DecisionTreeRegressor(random_state=0).cost_complexity_pruning_path(X, y)
    models = [DecisionTreeRegressor(random_state=0, ccp_alpha=alpha).fit(X, y) for alpha in path.ccp_alphas]
    assert_allclose([np.mean((model.predict(X) - y) ** 2) for model in models], path.impurities, atol=1e-12)
    assert models[-1].get_n_leaves() == 1


def test_forests_prune_their_members():
    X, y = table(500)
    whole, pruned = (RandomForestRegressor(3, ccp_alpha=alpha, random_state=0).fit(X, y) for alpha in (0, 0.02))
    assert all(
        1 < after.get_n_leaves() < before.get_n_leaves() / 5 for before, after in zip(whole, pruned, strict=True)
    )
