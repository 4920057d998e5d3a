"""Trees as text and as pictures. scikit-learn draws those that it can: binary trees that only split numbers."""

import math
from typing import Any

import numpy as np
import sklearn.tree
from sklearn.base import is_classifier

from fastml._engines.trees.statistics import node_depths
from fastml._engines.trees.store import IS_CATEGORICAL
from fastml.tree._outline import Box, outline, printable
from fastml.tree._single import SingleTree


def export_text(
    decision_tree: Any,
    *,
    feature_names: Any = None,
    class_names: Any = None,
    max_depth: int | None = 10,
    spacing: int = 3,
    decimals: int = 2,
    show_weights: bool = False,
) -> str:
    """Return a tree's rules as indented text.

    Parameters
    ----------
    decision_tree : a fitted tree
    feature_names : list of str, default=None
        None takes the column names that the tree was fitted with, if it had any.
    class_names : list of str, default=None
        In the order of `classes_`. None takes those.
    max_depth : int or None, default=10
        Splits below this level are summed up in a line.
    spacing : int, default=3
        The indent per level.
    decimals : int, default=2
    show_weights : bool, default=False
        Whether to give the weight of each class in each leaf.

    Examples
    --------
    >>> from fastml.tree import ID3Classifier, export_text
    >>> model = ID3Classifier().fit([["red"], ["green"]], ["stop", "go"])
    >>> print(export_text(model, feature_names=["light"]), end="")
    |--- light = green
    |   |--- class: go
    |--- light = red
    |   |--- class: stop
    """
    features = _feature_names(decision_tree, feature_names)
    classes = _class_names(decision_tree, class_names) if _has_one_class_list(decision_tree) else class_names
    if not _needs_outline(decision_tree):
        options = {"spacing": spacing, "decimals": decimals, "show_weights": show_weights}
        deepest = decision_tree.get_depth() if max_depth is None else max_depth
        return sklearn.tree.export_text(
            decision_tree, feature_names=features, class_names=classes, max_depth=deepest, **options
        )
    _check_counts(max_depth=max_depth, spacing=spacing, decimals=decimals)
    features = features or [f"feature_{i}" for i in range(decision_tree.n_features_in_)]
    boxes = outline(decision_tree, features, math.inf if max_depth is None else max_depth + 1, decimals)
    lines, tested = [], dict[int, str | None]()
    depths = node_depths(decision_tree._tree, counts_joints=False)
    for box in boxes:
        texts = [(box.depth - 1, f"{tested[box.depth - 1]} {box.condition}")] if box.depth else []
        tested[box.depth] = box.feature
        if box.feature is None:
            texts.append((box.depth, _leaf_text(decision_tree, box, classes, decimals, show_weights)))
        elif not box.branches:
            height = depths[box.index : _end_of(decision_tree._tree, box.index)].max() - box.depth + 1
            texts.append((box.depth, f"truncated branch of depth {height}"))
        lines += [f"{('|' + ' ' * spacing) * depth}|{'-' * spacing} {text}\n" for depth, text in texts]
    return "".join(lines)


def plot_tree(
    decision_tree: Any,
    *,
    max_depth: int | None = None,
    feature_names: Any = None,
    class_names: Any = None,
    label: str = "all",
    filled: bool = False,
    impurity: bool = True,
    node_ids: bool = False,
    proportion: bool = False,
    rounded: bool = False,
    precision: int = 3,
    ax: Any = None,
    fontsize: int | None = None,
    fill_colors: Any = None,
) -> list[Any]:
    """Draw a tree with matplotlib; return the annotations. Names are never read as formulas.

    Parameters
    ----------
    decision_tree : a fitted tree
    max_depth : int, default=None
        The deepest level to draw. Over 2,000 nodes of a tree with categories or many branches are refused.
    feature_names : list of str, default=None
        None takes the column names that the tree was fitted with, if it had any.
    class_names : list of str or True, default=None
        In the order of `classes_`. Trees with categories or many branches take those by default.
    label : {"all", "root", "none"}, default="all"
        Which nodes say what their numbers are.
    filled : bool, default=False
        Colour the nodes by class and purity, or by value.
    impurity, node_ids : bool, default=True, False
        Whether to show these.
    proportion : bool, default=False
        Show shares in place of weights.
    rounded : bool, default=False
    precision : int, default=3
        The number of decimals.
    ax : matplotlib axes, default=None
        They are cleared. None takes the current ones.
    fontsize : int, default=None
        None fits the text to the figure.
    fill_colors : list of colours, default=None
        One per class.
    """
    import matplotlib

    from fastml.tree._drawing import Style, draw

    style: Any = {"filled": filled, "rounded": rounded, "ax": ax, "fontsize": fontsize, "fill_colors": fill_colors}
    shown: Any = {
        "label": label,
        "impurity": impurity,
        "node_ids": node_ids,
        "proportion": proportion,
        "precision": precision,
    }
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        if not _needs_outline(decision_tree):
            features = _feature_names(decision_tree, None) if feature_names is None else feature_names
            return sklearn.tree.plot_tree(
                decision_tree, max_depth=max_depth, feature_names=features, class_names=class_names, **style, **shown
            )
        shown["precision"] = precision = precision or 0
        _check_counts(max_depth=max_depth, precision=precision, fontsize=fontsize)
        if label not in ("all", "root", "none"):
            raise ValueError(f'label must be "all", "root" or "none", got {label!r}.')
        features = _feature_names(decision_tree, feature_names) or [
            f"x[{i}]" for i in range(decision_tree.n_features_in_)
        ]
        boxes = outline(decision_tree, features, math.inf if max_depth is None else max_depth, precision)
        has_classes, classes = _has_one_class_list(decision_tree), None
        if has_classes and class_names is not False:
            classes = _class_names(decision_tree, None if class_names is True else class_names)
        texts = [_box_text(decision_tree, box, boxes[0].weight, classes, shown) for box in boxes]
        return draw(boxes, texts, has_classes, Style(**style))


def _needs_outline(model: Any) -> bool:
    tree = model._fitted_tree() if isinstance(model, SingleTree) else None
    return tree is not None and (tree.joints is not None or bool((tree.nodes["test"] & IS_CATEGORICAL).any()))


def _has_one_class_list(model: Any) -> bool:
    return isinstance(model, SingleTree) and is_classifier(model) and model._fitted_tree().n_outputs == 1


def _feature_names(model: Any, given: Any) -> list[str] | None:
    names = getattr(model, "feature_names_in_", None) if given is None else given
    if names is not None and len(names) != getattr(model, "n_features_in_", len(names)):
        raise ValueError(f"feature_names must contain {model.n_features_in_} elements, got {len(names)}")
    return None if names is None else list(map(printable, names))


def _class_names(model: Any, given: Any) -> list[str]:
    if given is not None and len(given) != model.n_classes_:
        raise ValueError(f"class_names must have one item for each of {model.n_classes_} classes, got {len(given)}.")
    names = [given[i] for i in range(len(given))] if isinstance(given, dict) else given
    return list(map(printable, model.classes_ if names is None else names))


def _check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not (isinstance(count, int | np.integer) and count >= 0) and not (
            count is None and name in ("max_depth", "fontsize")
        ):
            raise ValueError(f"{name} must be an integer that is not negative, got {count!r}.")


def _end_of(tree: Any, index: int) -> int:
    while tree.nodes["skip"][index]:
        index += tree.nodes["skip"][index]
    return index + 1


def _listed(values: Any, decimals: int) -> str:
    return "[" + ", ".join(f"{value:.{decimals}f}" for value in values) + "]"


def _leaf_text(model: Any, box: Box, classes: Any, decimals: int, show_weights: bool) -> str:
    if not _has_one_class_list(model):
        return f"value: {_listed(box.values, decimals)}"
    weights = f"weights: {_listed(box.values * box.weight, decimals)} " if show_weights else ""
    return f"{weights}class: {classes[box.values.argmax()]}"


def _box_text(model: Any, box: Box, total: float, classes: Any, shown: dict[str, Any]) -> str:
    """`shown` are `plot_tree`'s parameters."""
    label, proportion = shown["label"], shown["proportion"]

    def number(value: float) -> str:
        return np.format_float_positional(value, shown["precision"], trim="-")

    values = box.values * box.weight if is_classifier(model) and not proportion else box.values
    facts = {
        "node": shown["node_ids"] and f"#{box.number}",
        model.criterion: shown["impurity"] and number(box.impurity),
        "weight": f"{100 * box.weight / total:.1f}%" if proportion else number(box.weight),
        "value": number(values[0]) if len(values) == 1 else "[" + ", ".join(map(number, values)) + "]",
        "class": classes and classes[box.values.argmax()],
    }
    is_named = label == "all" or (label == "root" and not box.depth)
    lines = [f"{name} = {fact}" if is_named else fact for name, fact in facts.items() if fact]
    return "\n".join(lines if box.feature is None else [box.feature + ("" if box.branches else " (...)"), *lines])
