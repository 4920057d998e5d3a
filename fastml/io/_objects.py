"""The labels and parameters that a file can hold beside plain values. Each kind has a tag, and plain *parts*."""

import datetime
import decimal
import inspect
import math
import operator
import zoneinfo
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.stats
import sklearn.model_selection

from fastml._base.estimator import csr_from, csr_parts
from fastml.io._rules import COUNT, RANDOM_STATE, TEXT, Rule, array, list_of, maybe, of_type, require, sparse, whole

_SPLITTERS = "KFold StratifiedKFold GroupKFold StratifiedGroupKFold TimeSeriesSplit LeaveOneOut LeaveOneGroupOut "
_SPLITTERS += "ShuffleSplit StratifiedShuffleSplit GroupShuffleSplit RepeatedKFold RepeatedStratifiedKFold"
_SPLITTER_CLASSES = {name: getattr(sklearn.model_selection, name) for name in _SPLITTERS.split()}
_DISTRIBUTIONS = "uniform loguniform reciprocal randint norm lognorm truncnorm expon gamma beta geom poisson triang"
_FAMILIES = {name: getattr(scipy.stats, name) for name in _DISTRIBUTIONS.split()}


class Kind(NamedTuple):
    matches: Callable[[Any], bool]
    parts: Callable[[Any], list[Any]]
    rebuild: Callable[..., Any]
    rules: tuple[Rule, ...] | None  # One per part. None is for any number of any items.


def _of(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _pandas(name: str, parts: Callable[[Any], list[Any]], build: Callable[..., Any], *rules: Rule) -> Kind:
    """`build` gets the class and the parts. Only a model with such values needs pandas."""

    def rebuild(*parts: Any) -> Any:
        import pandas  # type: ignore[import-untyped]

        return build(getattr(pandas, name), *parts)

    return Kind(
        lambda value: type(value).__name__ == name and type(value).__module__[:6] == "pandas", parts, rebuild, rules
    )


def _moment_parts(moment: Any) -> list[Any]:
    return [moment.isoformat(), getattr(moment.tzinfo, "key", None)]


def _in_zone(moment: Any, zone: str | None) -> Any:
    return moment if zone is None else moment.astimezone(zoneinfo.ZoneInfo(zone))


def _by_iso_text(kind: Any) -> Kind:
    return Kind(_of(kind), lambda value: [value.isoformat()], kind.fromisoformat, (TEXT,))


def _random_parts(random: Any) -> list[Any]:
    require(random.get_state(legacy=False)["bit_generator"] == "MT19937", "is not a Mersenne Twister. Use a seed")
    return [random.get_state()]


def _random_state(state: Any) -> np.random.RandomState:
    random = np.random.RandomState(0)
    random.set_state(state)
    return random


def _splitter_parts(splitter: Any) -> list[Any]:
    known = vars(splitter) | getattr(splitter, "cvargs", {})
    return [type(splitter).__name__, {name: known[name] for name in inspect.signature(type(splitter)).parameters}]


def _is_distribution(value: Any) -> bool:
    family = getattr(value, "dist", None)
    return hasattr(value, "kwds") and type(family) is type(_FAMILIES.get(getattr(family, "name", "")))


def _distribution(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    require(all(isinstance(each, Real) for each in (*arguments, *keywords.values())), "must have numbers as parameters")
    return _FAMILIES[name](*arguments, **keywords)


def _object_array(shape: list[int], values: list[Any]) -> Any:
    require(len(shape) <= 8 and math.prod(shape) == len(values), "declares another size than it has")
    return np.fromiter(values, object, len(values)).reshape(shape)


def _is_array_of(kind: str) -> Callable[[Any], bool]:
    return lambda value: type(value) is np.ndarray and value.dtype.kind == kind


def _items_of(array: Any) -> list[Any]:
    return [list(array.shape), array.ravel().tolist()]


def _string_array(shape: list[int], values: list[str]) -> Any:
    return _object_array(shape, values).astype("T")


def _masked_array(values: Any, mask: Any) -> Any:
    require(values.shape == mask.shape, "has a mask of another shape")
    return np.ma.MaskedArray(values, mask)


def _datetime(text: str, zone: str | None) -> Any:
    return _in_zone(datetime.datetime.fromisoformat(text), zone)


def _timedelta_parts(span: datetime.timedelta) -> list[int]:
    return [span.days, span.seconds, span.microseconds]


_ANY, _SIGNED, _MOMENT = of_type(object), whole(-(2**63)), (TEXT, maybe(TEXT))
KINDS = {
    "float": Kind(_of(float), lambda value: [repr(value)], float, (TEXT,)),  # JSON lacks NaN and the infinities.
    "tuple": Kind(_of(tuple), list, lambda *parts: parts, None),
    "set": Kind(_of(set), list, lambda *parts: set(parts), None),
    "frozenset": Kind(_of(frozenset), list, lambda *parts: frozenset(parts), None),
    "bytes": Kind(_of(bytes), lambda value: [value.hex()], bytes.fromhex, (TEXT,)),
    "scalar": Kind(
        lambda value: isinstance(value, np.generic),
        lambda value: [np.array(value)],
        lambda part: part[()],
        (array("", "biufMmUS"),),
    ),
    "objects": Kind(_is_array_of("O"), _items_of, _object_array, (list_of(COUNT), of_type(list))),
    "strings": Kind(_is_array_of("T"), _items_of, _string_array, (list_of(COUNT), list_of(TEXT))),
    "masked": Kind(
        _of(np.ma.MaskedArray),
        lambda value: [value.data, np.ma.getmaskarray(value)],
        _masked_array,
        (of_type(np.ndarray), array("...", "b")),
    ),
    "sparse": Kind(scipy.sparse.issparse, lambda value: [csr_parts(value)], csr_from, (sparse("rows columns"),)),
    "decimal": Kind(_of(decimal.Decimal), lambda value: [str(value)], decimal.Decimal, (TEXT,)),
    "date": _by_iso_text(datetime.date),
    "time": _by_iso_text(datetime.time),
    "datetime": Kind(_of(datetime.datetime), _moment_parts, _datetime, _MOMENT),
    "timedelta": Kind(_of(datetime.timedelta), _timedelta_parts, datetime.timedelta, (_SIGNED,) * 3),
    "pandas timestamp": _pandas(
        "Timestamp", _moment_parts, lambda kind, text, zone: _in_zone(kind(text), zone), *_MOMENT
    ),
    "pandas timedelta": _pandas(
        "Timedelta", lambda span: [span.to_timedelta64()], operator.call, of_type(np.timedelta64)
    ),
    "pandas period": _pandas(
        "Period",
        lambda span: [span.ordinal, span.freqstr],
        lambda kind, count, unit: kind(ordinal=count, freq=unit),
        _SIGNED,
        TEXT,
    ),
    "pandas interval": _pandas(
        "Interval", lambda span: [span.left, span.right, span.closed], operator.call, _ANY, _ANY, TEXT
    ),
    "random state": Kind(_of(np.random.RandomState), _random_parts, _random_state, (RANDOM_STATE,)),
    "splitter": Kind(
        _of(*_SPLITTER_CLASSES.values()),
        _splitter_parts,
        lambda name, options: _SPLITTER_CLASSES[name](**options),
        (TEXT, of_type(dict)),
    ),
    "distribution": Kind(
        _is_distribution,
        lambda value: [value.dist.name, value.args, value.kwds],
        _distribution,
        (TEXT, of_type(tuple), of_type(dict)),
    ),
}
