"""The only module that knows scikit-learn's private names and structures."""

import warnings
from typing import Any

import numpy as np
import sklearn.tree._tree
from numpy.typing import NDArray
from sklearn.base import _fit_context
from sklearn.utils._param_validation import Interval, RealNotInt, StrOptions
from sklearn.utils._sparse import _align_api_if_sparse as as_configured_sparse
from sklearn.utils.validation import _check_categorical_features as resolve_categorical_features
from sklearn.utils.validation import _check_sample_weight as check_sample_weight

from fastml._engines.trees.statistics import family, node_depths, node_table
from fastml._engines.trees.store import FEATURE_MASK, IS_CATEGORICAL, MISSING_GOES_LEFT, Tree, float32_thresholds

__all__ = [
    "Interval",
    "RealNotInt",
    "StrOptions",
    "as_configured_sparse",
    "check_sample_weight",
    "resolve_categorical_features",
    "to_sklearn_tree",
    "validates_parameters",
]

validates_parameters = _fit_context(prefer_skip_nested_validation=True)

_NODE_DTYPE = sklearn.tree._tree.NODE_DTYPE
_KNOWS_CATEGORIES = "split_kind" in _NODE_DTYPE.names  # From scikit-learn 1.10.


def _read_only(name: str) -> property:
    def get(self: "TreeCopy") -> NDArray[Any]:
        array = getattr(super(TreeCopy, self), name)
        array.flags.writeable = False
        return array

    return property(get)


def _numeric_only(name: str, getter: property | None = None) -> property:
    def get(self: "TreeCopy") -> Any:
        if self.has_categorical_splits:
            raise ValueError(
                f"tree_.{name} cannot express this tree's categorical splits, so tools that read it would "
                "show or explain another model. Encode the columns as numbers to use those tools."
            )
        if self.needs_float64:
            warnings.warn(
                "This tree splits between values that float32 cannot tell apart. Its thresholds are right, but "
                "tools that cast X to float32 (shap, tree_.apply) will misroute such rows. Subtracting an "
                "offset from columns far from zero avoids this.",
                stacklevel=2,
            )
        return getter.__get__(self) if getter else getattr(super(TreeCopy, self), name)

    return property(get)


class TreeCopy(sklearn.tree._tree.Tree):
    """A fastml tree in scikit-learn's structure. It is read-only, as edits would not reach the model."""

    has_categorical_splits = needs_float64 = False

    children_left = _read_only("children_left")
    children_right = _read_only("children_right")
    feature = _read_only("feature")
    value = _read_only("value")
    missing_go_to_left = _read_only("missing_go_to_left")
    threshold = _numeric_only("threshold", _read_only("threshold"))
    apply = _numeric_only("apply")
    predict = _numeric_only("predict")
    decision_path = _numeric_only("decision_path")


def to_sklearn_tree(tree: Tree, n_classes: list[int], n_categories: NDArray[np.intp]) -> TreeCopy:
    """Copy a tree. `n_classes` is 1 for each regression output; `n_categories` is -1 for numbers."""
    table, (inner, left, right) = node_table(tree), family(tree)
    tests = tree.nodes["test"][inner]
    is_categorical = tests & IS_CATEGORICAL != 0
    nodes = np.zeros(len(tree.nodes), _NODE_DTYPE)
    for field, at_leaves, at_splits in (
        ("left_child", sklearn.tree._tree.TREE_LEAF, left),
        ("right_child", sklearn.tree._tree.TREE_LEAF, right),
        ("feature", sklearn.tree._tree.TREE_UNDEFINED, tests & FEATURE_MASK),
        ("threshold", sklearn.tree._tree.TREE_UNDEFINED, float32_thresholds(tree)[inner]),
        ("missing_go_to_left", False, tests & MISSING_GOES_LEFT != 0),
        *([("split_kind", -1, is_categorical)] if _KNOWS_CATEGORIES else []),
    ):
        nodes[field] = at_leaves
        nodes[field][inner] = at_splits
    nodes["impurity"], nodes["n_node_samples"] = table.impurities, table.counts
    nodes["weighted_n_node_samples"] = table.weights
    values = np.zeros((len(nodes), len(n_classes), max(n_classes)))
    values[:, np.arange(max(n_classes)) < np.c_[n_classes]] = table.values

    shape = (len(n_categories), np.array(n_classes, np.intp), len(n_classes))
    copy = TreeCopy(*shape, n_categories) if _KNOWS_CATEGORIES else TreeCopy(*shape)
    copy.__setstate__(
        {"max_depth": node_depths(tree).max(), "node_count": len(nodes), "nodes": nodes, "values": values}
    )
    copy.has_categorical_splits, copy.needs_float64 = bool(is_categorical.any()), tree.needs_float64
    return copy
