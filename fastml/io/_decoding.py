"""From JSON values and flat arrays, which anyone may have written, to a checked estimator."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._base.estimator import STATE_VERSION
from fastml._sklearn_settings import apply_settings
from fastml.io._catalogue import SHARED, class_named, schema_of
from fastml.io._objects import KINDS
from fastml.io._rules import RuleError, at, require, tuple_of

_FIRST_STATE_VERSION = 2  # Only pickles are older.


def decode_model(manifest: Any, arrays: list[NDArray[Any]]) -> Any:
    require(isinstance(manifest, dict) and manifest.keys() == {"estimator"}, "is not an estimator")
    decoder = _Decoder(arrays)
    model = decoder.decode(manifest, False)
    require(decoder.n_taken == list(map(len, arrays)), "leaves some of its arrays' data unused")
    return model


class _Decoder:
    """Each array takes the next stretch of its file, so no data serves twice."""

    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        self._arrays, self.n_taken = arrays, [0] * len(arrays)
        self._shared: list[Any] = []
        self._passed: set[Any] = set()

    def decode(self, value: Any, may_share: bool) -> Any:
        if type(value) is list:
            return [self.decode(each, may_share) if type(each) in (list, dict) else each for each in value]
        if type(value) is not dict:
            return value
        require(len(value) == 1, "must have one tag")
        ((tag, content),) = value.items()
        if tag == "estimator":
            return self._estimator(content)
        if tag == "same":
            require(may_share and 0 <= content < len(self._shared), "refers to a value that it may not")
            return self._shared[content]
        require(type(content) is list, "must be a list")
        if tag in KINDS:
            parts, kind = tuple(self.decode(content, may_share)), KINDS[tag]
            if kind.rules is not None:
                tuple_of(*kind.rules)(parts, {})
            return kind.rebuild(*parts)
        require(tag in ("array", "dict"), f"has the unknown tag {tag!r}")
        if tag == "array":
            found: Any = self._array(*content)
        else:
            keys, values = self.decode(content, may_share)
            found = dict(zip(keys, values, strict=True))
            require(len(found) == len(keys), "has a key twice")
        if may_share:
            self._shared.append(found)
        return found

    def _array(self, index: int, shape: list[int], order: Any) -> NDArray[Any]:
        require(0 <= index < len(self._arrays), "is in a file that is missing")
        require(len(shape) <= 8 and all(type(size) is int and 0 <= size < 2**40 for size in shape), "has a bad shape")
        whole, start = self._arrays[index], self.n_taken[index]
        stop = self.n_taken[index] = start + math.prod(shape)
        require(stop <= len(whole), "declares more data than the file holds")
        # A view of a part would keep the whole alive.
        return np.reshape(whole if stop - start == len(whole) else whole[start:stop].copy(), shape, order)

    def _estimator(self, content: dict[str, Any]) -> Any:
        name, version = content["class"], content["state"]
        if (kind := class_named(name)) is None:
            raise RuleError(f"is a {name!r}, which this fastml lacks. A newer one may have written it")
        require(type(version) is int and version >= _FIRST_STATE_VERSION, "has a corrupt version")
        require(version <= STATE_VERSION, f"is from a newer fastml: its state has version {version}")
        model: Any = object.__new__(kind)
        parameters, settings = self._fields(content["parameters"]), self._fields(content["settings"])
        fitted = self._fields({key if key[-1:] == "_" else f"_{key}": each for key, each in content["fitted"].items()})
        state, names = model._migrate(parameters | fitted, version), set(kind._get_param_names())
        for key in (parameters.keys() - names) | (names - state.keys()):
            raise RuleError(f"{'lacks the' if key in names else 'has the unknown'} parameter {key!r}")
        schema = schema_of(name)
        if fitted:
            schema.check({key: value for key, value in state.items() if key not in names}, self._passed)
        model.__setstate__(state | {"_format": STATE_VERSION})
        if fitted:
            schema.check_model(model)
        apply_settings(model, settings)
        return model

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        decoded = dict(fields)
        for key, value in fields.items():
            if type(value) in (list, dict):
                with at(key):
                    decoded[key] = self.decode(value, key in SHARED)
        return decoded
