"""A stored tree as people see it: nodes with any number of labelled branches."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._engines.trees.category_sets import members_of
from fastml._engines.trees.statistics import node_table
from fastml._engines.trees.store import FEATURE_MASK, IS_CATEGORICAL, MISSING_GOES_LEFT

_MOST_LISTED = 12  # Categories on one branch.


@dataclasses.dataclass
class Box:
    """A node. `feature` is None at a leaf; beyond the depth asked for, it is set but there are no branches."""

    index: int
    depth: int
    condition: str  # On the parent's feature.
    values: NDArray[np.float64]
    weight: float
    impurity: float
    feature: str | None
    branches: list[Box]
    number: int = 0  # As in `tree_`, or in a multiway tree its place in the outline.


def printable(text: Any) -> str:
    """Keep line breaks and control characters in users' text from changing the layout."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in str(text))


def _category_name(category: Any) -> str:
    """Quote those that could not be seen."""
    name = printable(category)
    return name if name and name == name.strip() else f'"{name}"'


def outline(model: Any, feature_names: list[str], max_depth: float, decimals: int) -> list[Box]:
    """Return the nodes in pre-order."""
    tree, boxes = model._tree, list[Box]()
    table, labels = node_table(tree), {column: list(codes) for column, codes in model._categories.items()}

    def new_box(index: int, depth: int, condition: str) -> Box:
        name = feature_names[tree.nodes["test"][index] & FEATURE_MASK] if tree.nodes["skip"][index] else None
        return Box(
            index, depth, condition, table.values[index], table.weights[index], table.impurities[index], name, []
        )

    waiting = [new_box(0, 0, "")]
    while waiting:
        boxes.append(box := waiting.pop())
        box.number = box.index if tree.joints is None else len(boxes) - 1
        if box.feature is not None and box.depth < max_depth:
            branches = _branches(tree, box.index, labels, decimals)
            box.branches = [new_box(index, box.depth + 1, text) for index, text in branches if table.weights[index] > 0]
            waiting += reversed(box.branches)
    return boxes


def _branches(tree: Any, index: int, labels: dict[int, list[Any]], decimals: int) -> Iterator[tuple[int, str]]:
    threshold, test, skip = tree.nodes[index].tolist()
    sides = [index + 1, index + skip]
    present, missing = reversed(sides) if test & MISSING_GOES_LEFT else sides
    if test & IS_CATEGORICAL:
        names = [_category_name(labels[test & FEATURE_MASK][code]) for code in members_of(tree, index)]
        if tree.joints is not None:
            yield from zip(_ends(tree, present), (f"= {name}" for name in names), strict=True)
            yield missing, "is missing"
            return
        shown = (
            names
            if len(names) <= _MOST_LISTED
            else [*names[: _MOST_LISTED - 1], f"{len(names) - _MOST_LISTED + 1} more"]
        )
        listed = "{" + ", ".join(shown) + "}"
        yield present, f"= {names[0]}" if len(names) == 1 else f"in {listed}"
        yield missing, f"!= {names[0]}" if len(names) == 1 else f"not in {listed}"
    elif math.isinf(threshold):
        has_cut = tree.joints is not None and tree.joints[present]
        yield from _branches(tree, present, labels, decimals) if has_cut else [(present, "is not missing")]
        yield missing, "is missing"
    else:
        yield from zip(sides, (f"<= {threshold:.{decimals}f}", f">  {threshold:.{decimals}f}"), strict=True)


def _ends(tree: Any, index: int) -> Iterator[int]:
    """Yield the nodes that joints lead to, in order."""
    if tree.joints[index]:
        yield from _ends(tree, index + 1)
        yield from _ends(tree, index + tree.nodes["skip"][index])
    else:
        yield index
