"""Building an ONNX model, with distinct names and within protobuf's size."""

import json
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from fastml import __version__

_ML = "ai.onnx.ml"
_OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid(_ML, 5)]  # The first whose trees give float64.
_DOMAINS = {"TreeEnsemble": _ML, "LabelEncoder": _ML}
_ROWS = "n_samples"
_BYTES_PER_PART = 512  # More than a node's or a tensor's names and framing take.


def refuse_over_limit(n_bytes: int) -> None:
    if n_bytes > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(
            f"The ONNX model would take {n_bytes:,} bytes or more, but protobuf holds at most "
            f"{onnx.checker.MAXIMUM_PROTOBUF:,}. Export a smaller model."
        )


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """Values are passed around as their names. Inputs come first, so that they get the names they ask for."""

    def __init__(self, title: str) -> None:
        self._model = helper.make_model_gen_version(
            helper.make_graph([], title, [], []),
            opset_imports=_OPSETS,
            producer_name="fastml",
            producer_version=__version__,
        )
        self._graph = self._model.graph
        self._names: set[str] = set()
        self._n_bytes = 0

    def input(self, name: str, dtype: DTypeLike, *row_shape: int) -> str:
        name = self._claim(name)
        self._graph.input.append(helper.make_tensor_value_info(name, element_type(dtype), [_ROWS, *row_shape]))
        return name

    def output(self, name: str, value: str, dtype: DTypeLike, *row_shape: int) -> None:
        name = self._claim(name)
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, element_type(dtype), [_ROWS, *row_shape]))

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Return the operator's result. An input that is no name is a constant."""
        return self.add_many(1, operator, *inputs, **attributes)[0]

    def add_many(self, n_results: int, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> list[str]:
        """An attribute that is an array is a list of integers. For other arrays, pass a `tensor`."""
        sources = [each if isinstance(each, str) else self._constant(np.asarray(each)) for each in inputs]
        results = [self._claim(f"{operator}_{len(self._names)}") for _ in range(n_results)]
        node = self._graph.node.add(op_type=operator, input=sources, output=results, name=name or results[0])
        node.domain = _DOMAINS.get(operator, "")
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                # Each takes a tag and up to this many groups of seven bits. `make_attribute` would loop over them.
                self._reserve(len(value) * (2 + int(value.max()).bit_length() // 7))
                node.attribute.add(name=key, type=onnx.AttributeProto.INTS, ints=value.astype(np.int64).tolist())
            else:
                node.attribute.append(helper.make_attribute(key, value))
        return results

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.add("Cast", value, to=element_type(dtype))

    def tensor(self, values: NDArray[Any]) -> onnx.TensorProto:
        """Text comes as an array of objects."""
        n_text_bytes = sum(len(text.encode()) for text in values.flat) if values.dtype == object else 0
        self._reserve(values.nbytes + n_text_bytes)
        return numpy_helper.from_array(values)

    def note(self, key: str, value: Any) -> None:
        """Store JSON in the model's metadata."""
        text = json.dumps(value)
        self._reserve(len(text))
        self._model.metadata_props.add(key=key, value=text)

    def checked_model(self) -> onnx.ModelProto:
        onnx.checker.check_model(self._model, full_check=True)
        return self._model

    def _constant(self, values: NDArray[Any]) -> str:
        tensor = self.tensor(values)
        tensor.name = self._claim(f"constant_{len(self._names)}")
        self._graph.initializer.append(tensor)
        return tensor.name

    def _claim(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        self._reserve(_BYTES_PER_PART + 2 * len(name.encode()))
        return name

    def _reserve(self, n_bytes: int) -> None:
        self._n_bytes += n_bytes
        refuse_over_limit(self._n_bytes)
