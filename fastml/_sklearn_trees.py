"""Copies of fitted trees and baselines in scikit-learn's private structures, for the tools that read those."""

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
import sklearn.tree._tree
from numpy.typing import NDArray
from sklearn.dummy import DummyClassifier, DummyRegressor

from fastml._engines.trees.statistics import family, node_depths, node_table
from fastml._engines.trees.store import FEATURE_MASK, IS_CATEGORICAL, MISSING_GOES_LEFT, Tree, float32_thresholds

_CATEGORICAL_SPLITS = (
    "cannot express this tree's categorical splits, so tools that read it would "
    "show or explain another model. Encode the columns as numbers to use those tools."
)
_NODE_DTYPE = sklearn.tree._tree.NODE_DTYPE


class _LacksFormatError(ValueError, AttributeError):
    """`dir`, and so a notebook's display, tries every property of a model, and forgives only an AttributeError."""


def _read_only(name: str) -> property:
    def get(self: TreeCopy) -> NDArray[Any]:
        array = getattr(super(TreeCopy, self), name)
        array.flags.writeable = False
        return array

    return property(get)


def _numeric_only(name: str, getter: property | None = None) -> property:
    def get(self: TreeCopy) -> Any:
        if self.has_categorical_splits:
            raise ValueError(f"tree_.{name} {_CATEGORICAL_SPLITS}")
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
        ("split_kind", -1, is_categorical),
    ):
        nodes[field] = at_leaves
        nodes[field][inner] = at_splits
    nodes["impurity"], nodes["n_node_samples"] = table.impurities, table.counts
    nodes["weighted_n_node_samples"] = table.weights
    values = np.zeros((len(nodes), len(n_classes), max(n_classes)))
    values[:, np.arange(max(n_classes)) < np.c_[n_classes]] = table.values

    copy = TreeCopy(len(n_categories), np.array(n_classes, np.intp), len(n_classes), n_categories)
    copy.__setstate__(
        {"max_depth": node_depths(tree).max(), "node_count": len(nodes), "nodes": nodes, "values": values}
    )
    copy.has_categorical_splits, copy.needs_float64 = bool(is_categorical.any()), tree.needs_float64
    return copy


def to_histogram_predictor(tree: Tree) -> SimpleNamespace:
    """Copy a tree as `nodes` with the leading fields of scikit-learn's, which shap reads by position."""
    table, nodes, indices = node_table(tree), tree.nodes, np.arange(len(tree.nodes))
    if (nodes["test"] & IS_CATEGORICAL).any():
        raise _LacksFormatError(f"scikit-learn's node format {_CATEGORICAL_SPLITS}")
    is_split, weighted = ~tree.is_leaf, table.impurities * table.weights
    left, right = is_split * (indices + 1), is_split * (indices + nodes["skip"])
    fields = {
        "value": table.values[:, 0],
        "count": table.counts,
        "feature_idx": nodes["test"] & FEATURE_MASK,
        "num_threshold": np.where(is_split, nodes["threshold"], 0),
        "missing_go_to_left": nodes["test"] & MISSING_GOES_LEFT != 0,
        "left": left,
        "right": right,
        "gain": np.where(is_split, weighted - weighted[left] - weighted[right], -1),
        "depth": node_depths(tree),
        "is_leaf": ~is_split,
    }
    dtype = [(name, field.dtype) for name, field in fields.items()]
    copy = np.asarray(np.rec.fromarrays(list(fields.values()), dtype))
    return SimpleNamespace(nodes=copy, get_max_depth=copy["depth"].max, get_n_leaf_nodes=copy["is_leaf"].sum)


def constant_regressor(value: float, quantile: float | None) -> DummyRegressor:
    """Dress up a mean or a quantile as the estimator that shap expects of `init_`."""
    dummy = DummyRegressor(strategy="mean" if quantile is None else "quantile", quantile=quantile)
    vars(dummy).update(constant_=np.array([[value]]), n_outputs_=1)
    return dummy


def constant_classifier(shares: NDArray[np.float64]) -> DummyClassifier:
    dummy, classes = DummyClassifier(strategy="prior"), np.arange(len(shares), dtype=np.float64)
    vars(dummy).update(class_prior_=shares, classes_=classes, n_classes_=len(shares), n_outputs_=1)
    vars(dummy).update(sparse_output_=False, _strategy="prior")
    return dummy
