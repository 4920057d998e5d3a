"""The public forests."""

from collections.abc import Callable
from typing import Any

from fastml._base.tree_docs import with_tree_docs
from fastml.ensemble._forest_classifier import ForestClassifier
from fastml.ensemble._forest_regressor import ForestRegressor
from fastml.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor

_ATTRIBUTES = """\
estimators_ : list of trees
    The members. The list may be shortened, or extended with another forest's over the same features and classes.
estimator_ : tree
    An unfitted tree of the members' class.
estimators_samples_ : list of ndarray
    The rows that each tree drew, ascending.
oob_score_ : float
    With `oob_score`: the score over the rows that some tree did not draw."""
_CLASSIFIER_ATTRIBUTES = f"""{_ATTRIBUTES}
oob_decision_function_ : ndarray of shape (n_samples, n_classes) or (n_samples, n_classes, n_outputs)
    With `oob_score`: out-of-bag probabilities; NaN for a row that every tree drew.
estimator_weights_ : ndarray of shape (n_estimators,)
    With ``voting="weighted"``: each tree's out-of-bag accuracy."""
_REGRESSOR_ATTRIBUTES = f"""{_ATTRIBUTES}
oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
    With `oob_score`: out-of-bag predictions; NaN for a row that every tree drew."""


@with_tree_docs(_CLASSIFIER_ATTRIBUTES)
class RandomForestClassifier(ForestClassifier):
    """Random forest: the mean of classification trees, each grown on a bootstrap sample.

    Examples
    --------
    >>> from fastml.ensemble import RandomForestClassifier
    >>> model = RandomForestClassifier(random_state=0).fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
    >>> model.predict([[0], [9]]).tolist()
    ['a', 'b']
    """

    _member_class = DecisionTreeClassifier

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
        voting: str = "soft",
    ) -> None:
        self._keep_parameters(locals())


@with_tree_docs(_REGRESSOR_ATTRIBUTES)
class RandomForestRegressor(ForestRegressor):
    """Random forest: the mean of regression trees, each grown on a bootstrap sample.

    Examples
    --------
    >>> from fastml.ensemble import RandomForestRegressor
    >>> model = RandomForestRegressor(random_state=0).fit([[0], [1], [8], [9]], [1.0, 1.0, 5.0, 5.0])
    >>> model.predict([[0], [9]]).round().tolist()
    [1.0, 5.0]
    """

    _member_class = DecisionTreeRegressor

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())


@with_tree_docs(_CLASSIFIER_ATTRIBUTES)
class ExtraTreesClassifier(ForestClassifier):
    """Extremely randomised trees: the mean of classification trees whose thresholds are drawn at random.

    Examples
    --------
    >>> from fastml.ensemble import ExtraTreesClassifier
    >>> model = ExtraTreesClassifier(random_state=0).fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
    >>> model.predict([[0], [9]]).tolist()
    ['a', 'b']
    """

    _member_class = ExtraTreeClassifier

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = False,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
        voting: str = "soft",
    ) -> None:
        self._keep_parameters(locals())


@with_tree_docs(_REGRESSOR_ATTRIBUTES)
class ExtraTreesRegressor(ForestRegressor):
    """Extremely randomised trees: the mean of regression trees whose thresholds are drawn at random.

    Examples
    --------
    >>> from fastml.ensemble import ExtraTreesRegressor
    >>> model = ExtraTreesRegressor(random_state=0).fit([[0], [1], [8], [9]], [1.0, 1.0, 5.0, 5.0])
    >>> model.predict([[0], [9]]).tolist()
    [1.0, 5.0]
    """

    _member_class = ExtraTreeRegressor

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = False,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
    ) -> None:
        self._keep_parameters(locals())
