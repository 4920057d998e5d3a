"""From columns of scores to a graph's outputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._onnx.graph import Graph


def write_values(graph: Graph, name: str, values: str, width: int, *, keeps_column: bool = False) -> None:
    if width == 1 and not keeps_column:
        graph.output(name, graph.add("Squeeze", values, [1]), np.float64)
    else:
        graph.output(name, values, np.float64, width)


def write_labels(graph: Graph, winners: list[str], classes: list[NDArray[Any]], lookup_name: str = "") -> None:
    """Both lists have an entry per output, and `winners` are columns of class numbers."""
    tables = list(map(_label_table, classes))
    graph.note("classes", [table.tolist() for table in tables] if len(tables) > 1 else tables[0].tolist())
    labels = [graph.add("Gather", *pair, name=lookup_name) for pair in zip(tables, winners, strict=True)]
    if len(labels) > 1:
        graph.output("predict", graph.add("Concat", *labels, axis=1), tables[0].dtype, len(labels))
    else:
        graph.output("predict", graph.add("Squeeze", labels[0], [1]), tables[0].dtype)


def _label_table(classes: NDArray[Any]) -> NDArray[Any]:
    if classes.dtype.kind in "biuf" and classes.itemsize <= 8:
        return classes.astype(classes.dtype.newbyteorder("="))
    if all(isinstance(label, str) for label in classes):
        return classes.astype(object)
    raise ValueError(f"ONNX cannot hold class labels of type {classes.dtype}. Fit on text, numbers or booleans.")


def first_highest(graph: Graph, scores: str) -> str:
    return graph.add("ArgMax", scores, axis=1)


def winner(graph: Graph, scores: str, n_classes: int) -> str:
    """Two classes have one score, for the second."""
    return graph.cast(graph.add("Greater", scores, 0.0), np.int64) if n_classes == 2 else first_highest(graph, scores)


def softmax(graph: Graph, scores: str, n_classes: int) -> str:
    """Two classes have one score, the second's log-odds."""
    return graph.add("Softmax", graph.add("Mul", scores, [-0.5, 0.5]) if n_classes == 2 else scores, axis=1)
