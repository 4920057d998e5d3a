"""From an estimator to JSON values and flat arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._sklearn_settings import take_settings
from fastml.io._archive import is_portable
from fastml.io._catalogue import SHARED, class_named, name_of, schema_of
from fastml.io._objects import KINDS
from fastml.io._rules import RuleError, at

_OWN_FILE_FROM = 1 << 20  # In bytes. Smaller arrays share a file per type, as each file takes time to open.


def encode_model(model: Any) -> tuple[Any, list[NDArray[Any]]]:
    if class_named(name_of(model)) is not type(model):
        raise ValueError("it is not one of fastml's own estimators. Use pickle or joblib for pipelines and subclasses.")
    encoder = _Encoder()
    manifest = encoder.encode(model, False)
    return manifest, [parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in encoder.files]


class _Encoder:
    """Every JSON object that it makes has one key: a tag."""

    def __init__(self) -> None:
        self.files: list[list[NDArray[Any]]] = []
        self._pools: dict[np.dtype[Any], int] = {}
        self._shared: dict[int, tuple[int, Any]] = {}  # By id: its number, and the value so that the id stays taken.

    def encode(self, value: Any, may_share: bool) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind in (list, range):
            return [self.encode(each, may_share) for each in value]
        if isinstance(value, dict) or (kind in (np.ndarray, np.memmap) and value.dtype.kind not in "OT"):
            if may_share and id(value) in self._shared:
                return {"same": self._shared[id(value)][0]}
            encoded = self._dict(value, may_share) if isinstance(value, dict) else self._array(value)
            if may_share:
                self._shared[id(value)] = len(self._shared), value
            return encoded
        for tag, each in KINDS.items():
            if each.matches(value):
                return {tag: self.encode(each.parts(value), may_share)}
        if class_named(name_of(value)) is kind:
            return {"estimator": self._estimator(value)}
        if hasattr(value, "to_numpy") and not isinstance(value, type):  # Such as a frame's columns, as a parameter.
            return self.encode(value.to_numpy(), may_share)
        name = f"the function {value.__qualname__}" if hasattr(value, "__qualname__") else f"a {name_of(value)}"
        raise RuleError(f"holds {name}, which a model file cannot store. Use pickle or joblib for this model")

    def _dict(self, value: dict[Any, Any], may_share: bool) -> Any:
        return {"dict": [self.encode(list(value), may_share), self.encode(list(value.values()), may_share)]}

    def _array(self, array: NDArray[Any]) -> Any:
        if not is_portable(array.dtype):
            raise RuleError(f"holds an array of {array.dtype}, which a model file cannot store")
        order: Any = "F" if array.flags.fnc else "C"  # The layout can decide how a product rounds.
        index, dtype = len(self.files), array.dtype.newbyteorder("=")
        if array.nbytes < _OWN_FILE_FROM:
            index = self._pools.setdefault(dtype, index)
        if index == len(self.files):
            self.files.append([])
        self.files[index].append(np.asarray(array, dtype).ravel(order))
        return {"array": [index, list(array.shape), order]}

    def _estimator(self, model: Any) -> Any:
        name, state = name_of(model), dict(model.__getstate__())
        encoded = {"class": name, "state": state.pop("_format")}
        parameters = {key: state.pop(key) for key in model._get_param_names()}
        settings = take_settings(model, state)
        for group, values in (("parameters", parameters), ("settings", settings), ("fitted", state)):
            encoded[group] = fields = {}
            for key, value in values.items():
                if values is state and key not in schema_of(name).attributes:
                    raise RuleError(f"has the attribute {key!r}, which is no part of its fitted state")
                with at(key):
                    fields[key.lstrip("_")] = self.encode(value, key in SHARED)
        return encoded
