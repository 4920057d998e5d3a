"""A graph's inputs, and the float64 matrix that they make, in which categories are their numbers."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastml._base.columns import Codes
from fastml._onnx.graph import Graph


class Layout(NamedTuple):
    """How the user wants to pass X."""

    dtype: np.dtype[Any]
    by_column: bool


def read_features(graph: Graph, model: Any, n_features: int, layout: Layout) -> str:
    names, categories = [f"x{index}" for index in range(n_features)], vars(model).get("_categories", {})
    if hasattr(model, "feature_names_in_"):
        graph.note("feature_names", model.feature_names_in_.tolist())
        # In ONNX, the empty name stands for no value.
        names = [given or name for given, name in zip(model.feature_names_in_, names, strict=True)]
    # No split tests a column that had only missing values.
    keys = {index: _keys_of(codes, names[index], layout.dtype) for index, codes in categories.items() if codes}
    types = [keys[index].dtype if index in keys else layout.dtype for index in range(n_features)]
    if layout.by_column or set(types) != {layout.dtype}:
        inputs = list(map(graph.input, names, types))
        parts = {index: graph.add("Unsqueeze", column, [1]) for index, column in enumerate(inputs)}
    elif keys:
        edges = sorted({0, n_features, *keys, *(index + 1 for index in keys)})
        X = graph.input("X", layout.dtype, n_features)
        parts = dict(zip(edges[:-1], graph.add_many(len(edges) - 1, "Split", X, np.diff(edges), axis=1), strict=True))
    else:
        return graph.cast(graph.input("X", layout.dtype, n_features), np.float64)
    converted = [
        _encode(graph, part, keys[first], categories[first]) if first in keys else graph.cast(part, np.float64)
        for first, part in parts.items()
    ]
    return graph.add("Concat", *converted, axis=1)


def _keys_of(codes: Codes, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a column's categories in the type of its input."""
    categories = list(codes)
    if all(isinstance(each, str) for each in categories):
        return np.array(categories, object)
    if not all(isinstance(each, int | float) for each in categories):
        kinds = " and ".join(sorted({type(each).__name__ for each in categories}))
        raise ValueError(
            f"Column {name!r} has categories of type {kinds}, but ONNX needs all to be text, or all numbers."
        )
    with np.errstate(over="ignore"):
        if (rounded := np.array(categories, dtype)).tolist() == categories:
            return rounded
    if all(isinstance(each, int) and -(2**63) <= each < 2**63 for each in categories):
        return np.array(categories, np.int64)
    lost = next(each for each, kept in zip(categories, rounded.tolist(), strict=True) if each != kept)
    raise ValueError(f"Column {name!r} has the category {lost!r}, which no input of type {dtype} can equal.")


def _encode(graph: Graph, column: str, keys: NDArray[Any], codes: Codes) -> str:
    """An unseen category becomes a missing value."""
    if keys.dtype == np.float32:  # onnxruntime cannot map these to float64.
        column, keys = graph.cast(column, np.float64), keys.astype(np.float64)
    return graph.add(
        "LabelEncoder",
        column,
        keys_tensor=graph.tensor(keys),
        values_tensor=graph.tensor(np.fromiter(codes.values(), np.float64)),
        default_tensor=graph.tensor(np.array([np.nan])),
    )
