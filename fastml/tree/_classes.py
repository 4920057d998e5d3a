"""The public single trees."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastml._base.tree_docs import with_tree_docs
from fastml._base.tree_models import (
    CLASSIFIER_CRITERIA,
    REGRESSOR_CRITERIA,
    TREE_CONSTRAINTS,
    TreeClassifier,
    TreeRegressor,
)
from fastml._sklearn_bridge import StrOptions
from fastml.tree._base import BaseDecisionTree

_CONSTRAINTS = TREE_CONSTRAINTS | {"splitter": [StrOptions({"best", "random"})]}
_ATTRIBUTES = """\
tree_ : sklearn.tree._tree.Tree
    A read-only copy of the tree, for scikit-learn's and shap's tools.
max_features_ : int
    `max_features` as a count."""


@with_tree_docs(_ATTRIBUTES)
class DecisionTreeClassifier(TreeClassifier, BaseDecisionTree):
    """A CART classification tree that finds each node's exact best split.

    Examples
    --------
    >>> from fastml.tree import DecisionTreeClassifier
    >>> model = DecisionTreeClassifier(random_state=0).fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
    >>> model.predict([[0], [9]]).tolist()
    ['a', 'b']
    """

    _parameter_constraints: ClassVar = _CONSTRAINTS | {
        "criterion": CLASSIFIER_CRITERIA,
        "class_weight": [dict, list, StrOptions({"balanced"}), None],
    }

    def __init__(
        self,
        *,
        criterion: str = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = None,
        random_state: Any = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def predict(self, X: Any, check_input: bool = True) -> NDArray[Any]:
        """Return the heaviest class in each row's leaf, with a column per output if there are several."""
        return super().predict(X)

    def predict_proba(self, X: Any, check_input: bool = True) -> Any:
        """Return the class shares in each row's leaf, or a list of those for several outputs."""
        return super().predict_proba(X)


@with_tree_docs(_ATTRIBUTES)
class DecisionTreeRegressor(TreeRegressor, BaseDecisionTree):
    """A CART regression tree that finds each node's exact best split.

    Examples
    --------
    >>> from fastml.tree import DecisionTreeRegressor
    >>> model = DecisionTreeRegressor(random_state=0).fit([[0], [1], [8], [9]], [1.0, 1.0, 5.0, 5.0])
    >>> model.predict([[0], [9]]).tolist()
    [1.0, 5.0]
    """

    _parameter_constraints: ClassVar = _CONSTRAINTS | {"criterion": REGRESSOR_CRITERIA}

    def __init__(
        self,
        *,
        criterion: str = "squared_error",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = None,
        random_state: Any = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def predict(self, X: Any, check_input: bool = True) -> NDArray[np.float64]:
        """Return the value of each row's leaf, with a column per output if there are several."""
        return super().predict(X)


@with_tree_docs(_ATTRIBUTES)
class ExtraTreeClassifier(DecisionTreeClassifier):
    """A classification tree with random thresholds: the member of `ExtraTreesClassifier`.

    Examples
    --------
    >>> from fastml.tree import ExtraTreeClassifier
    >>> model = ExtraTreeClassifier(random_state=0).fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
    >>> model.predict([[0], [9]]).tolist()
    ['a', 'b']
    """

    def __init__(
        self,
        *,
        criterion: str = "gini",
        splitter: str = "random",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "sqrt",
        random_state: Any = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())


@with_tree_docs(_ATTRIBUTES)
class ExtraTreeRegressor(DecisionTreeRegressor):
    """A regression tree with random thresholds: the member of `ExtraTreesRegressor`.

    Examples
    --------
    >>> from fastml.tree import ExtraTreeRegressor
    >>> model = ExtraTreeRegressor(random_state=0).fit([[0], [1], [8], [9]], [1.0, 1.0, 5.0, 5.0])
    >>> model.predict([[0], [9]]).tolist()
    [1.0, 5.0]
    """

    def __init__(
        self,
        *,
        criterion: str = "squared_error",
        splitter: str = "random",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = 1.0,
        random_state: Any = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())
