"""The parts of their numpydoc that the classes made of trees share."""

import inspect
import textwrap
from collections.abc import Callable

from sklearn.base import ClassifierMixin, MultiOutputMixin, OutlierMixin

# Parameter: (type, description). Each class's signature supplies the order and the defaults.
_PARAMETERS = {
    "n_estimators": ("int", "The number of trees."),
    "splitter": (
        '{"best", "random"}',
        'How each feature tried is cut: "best" finds the exact best threshold, "random" draws one.',
    ),
    "max_depth": ("int or None", "The greatest depth of a tree."),
    "min_samples_split": ("int or float", "The fewest rows that a node needs to be split. A float is a share of all."),
    "min_samples_leaf": ("int or float", "The fewest rows in a leaf. A float is a share of all."),
    "min_weight_fraction_leaf": ("float", "The least share of the total weight in a leaf."),
    "max_features": (
        '{"sqrt", "log2"}, int, float or None',
        "How many random features each node tries; more, until one varies. A float is a share; None is all.",
    ),
    "max_leaf_nodes": ("int or None", "Grow best split first, up to this many leaves."),
    "min_impurity_decrease": ("float", "The least decrease in the tree's weighted mean impurity that a split needs."),
    "bootstrap": ("bool", "Fit each tree on rows drawn with replacement, in proportion to their weights."),
    "oob_score": (
        "bool or callable",
        "Score each row with the trees that did not draw it: by `score`'s metric, or `metric(y, predicted)`.",
    ),
    "n_jobs": ("int or None", "The most threads to use. None and -1 use all cores. Results don't depend on it."),
    "random_state": ("int, RandomState or None", "Seeds all draws, and the breaking of ties between features."),
    "verbose": ("int", "Whether to show a progress bar."),
    "warm_start": ("bool", "Keep the fitted trees and add to them, up to `n_estimators`."),
    "class_weight": (
        "dict, list of dict, str or None",
        'Factors on the weights, as `{label: factor}` per output. "balanced" gives all classes the same weight;\n'
        'in forests, "balanced_subsample" does so within each tree\'s draw.',
    ),
    "voting": (
        '{"soft", "hard", "weighted", "veto"}',
        '"soft" averages the trees\' probabilities. Otherwise each tree votes for one class, and\n'
        '`predict_proba` gives the shares of the votes. "hard" takes the majority, and "weighted" counts each\n'
        'vote by its tree\'s out-of-bag accuracy. "veto" is for two classes, and predicts the second only if\n'
        "every tree does.",
    ),
    "ccp_alpha": ("float", "Prune subtrees that lower the impurity by no more than this per extra leaf."),
    "max_samples": (
        "int, float or None",
        "Draws per tree. A float is a share of the total weight; None is one per row.",
    ),
    "monotonic_cst": (
        "array-like of shape (n_features,) or None",
        "1 where the prediction may only rise with a feature, -1 where it may only fall, and otherwise 0.\n"
        "For one output; with two classes it applies to the probability of the second.",
    ),
    "categorical_features": (
        'array-like of int, str or bool, "from_dtype" or None',
        "Numeric columns to treat as categories, by index, name or mask. A data frame's category\n"
        "columns, and text that isn't all numbers, always are. "
        " Categories match by value, and an unseen one counts as missing.",
    ),
}
_MEASURES = "The impurity that splits reduce."
_CLASSIFIER = {"criterion": ('{"gini", "entropy", "log_loss"}', f"{_MEASURES} The last two are the same.")}
_REGRESSOR = {
    "criterion": (
        '{"squared_error", "absolute_error", "poisson"}',
        f'{_MEASURES} Leaves predict the median under "absolute_error", and otherwise the mean.',
    )
}

_TREE_ATTRIBUTES = """
feature_importances_ : ndarray of shape (n_features,)
    Each feature's share of the gain from all splits.
is_categorical_ : ndarray of shape (n_features,) or None
    Which features are categorical; None if none is."""
_ATTRIBUTES = """
n_features_in_ : int
    The number of features seen in `fit`.
feature_names_in_ : ndarray of shape (n_features,)
    Their names, if X had names and all were strings."""
_OUTPUT_ATTRIBUTES = """
n_outputs_ : int
    The number of columns of y."""
_CLASS_ATTRIBUTES = """
classes_ : ndarray, or list of ndarray for several outputs
    The labels, in the order of `predict_proba`'s columns.
n_classes_ : int, or one per output
    The number of classes."""


def with_tree_docs[Class: type](
    own_attributes: str, own_parameters: dict[str, tuple[str, str]] | None = None
) -> Callable[[Class], Class]:
    """Put Parameters and Attributes sections in front of a class docstring's Examples."""

    def complete(cls: Class) -> Class:
        parameters = inspect.signature(cls).parameters
        has_importances = "categorical_features" in parameters and not issubclass(cls, OutlierMixin)
        is_classifier = issubclass(cls, ClassifierMixin)
        known = _PARAMETERS | (_CLASSIFIER if is_classifier else _REGRESSOR) | (own_parameters or {})
        entries = [
            f"{name} : {known[name][0]}, default={parameter.default!r}\n{textwrap.indent(known[name][1], '    ')}"
            for name, parameter in parameters.items()
        ]
        attributes = own_attributes + _TREE_ATTRIBUTES * has_importances + _ATTRIBUTES
        attributes += _OUTPUT_ATTRIBUTES * issubclass(cls, MultiOutputMixin) + _CLASS_ATTRIBUTES * is_classifier
        sections = "\n".join(["Parameters", "-" * 10, *entries, "", "Attributes", "-" * 10, attributes.lstrip()])
        cls.__doc__ = inspect.cleandoc(cls.__doc__ or "").replace("Examples\n", f"{sections}\n\nExamples\n")
        return cls

    return complete
