"""A small language for what a saved value must be.

A *rule* takes a value and the `Sizes` known so far, and raises `RuleError`. Shapes are written as names, such as
"classes features". The first rule to meet a name sets its size, and later ones must agree.
"""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from types import TracebackType
from typing import Any

import numpy as np

from fastml._engines.trees.problem import MAX_SIDE

Sizes = dict[str, Any]
Rule = Callable[[Any, Sizes], None]


class RuleError(ValueError):
    """Says what is wrong with a value, and gathers its place on the way up."""

    def __init__(self, complaint: str) -> None:
        super().__init__(complaint)
        self.places: list[Any] = []

    def __str__(self) -> str:
        return f"{'.'.join(map(str, reversed(self.places))).lstrip('_') or 'the model'} {self.args[0]}."


class at:
    """A context that adds a place to a `RuleError`."""

    def __init__(self, place: Any) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, RuleError):
            error.places.append(self._place)


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise RuleError(complaint)


def agree(sizes: Sizes, name: str, size: int) -> None:
    if (known := int(name) if name.isdigit() else sizes.setdefault(name, size)) != size:
        raise RuleError(f"has {size} {'entries' if name.isdigit() else name} where {known} are expected")


def has_shape(shape: tuple[int, ...], names: str, sizes: Sizes) -> None:
    """The name "any" matches every size, and "..." every shape."""
    if names == "...":
        return
    if len(shape) != len(wanted := names.split()):
        raise RuleError(f"has the shape {shape}, and not ({', '.join(wanted)})")
    for name, size in zip(wanted, shape, strict=True):
        if name != "any" and sizes.get(name) != size:
            agree(sizes, name, size)


def is_within(values: Any, low: float, high: float) -> bool:
    """NaN never is."""
    return not values.size or (low <= values.min().item() and values.max().item() <= high)


LARGEST = float(np.finfo(np.float64).max)
FINITE, NOT_NEGATIVE = (-LARGEST, LARGEST), (0, LARGEST)


def array(shape: str, kinds: str = "f", within: tuple[float, float] | None = None, below: str = "") -> Rule:
    """`kinds` are NumPy's letters. With `below`, the values are indices into what has that size."""

    def check(value: Any, sizes: Sizes) -> None:
        require(type(value) is np.ndarray and value.dtype.kind in kinds, "is not an array of the right type")
        require(value.dtype.char != "e" or "U" in kinds, "is in half precision")
        has_shape(value.shape, shape, sizes)
        bounds = (0, sizes[below] - 1) if below else within
        require(bounds is None or is_within(value, *bounds), "has values out of range")

    return check


def labels(name: str) -> Rule:
    def check(value: Any, sizes: Sizes) -> None:
        array(name, "biufMmUSOT")(value, sizes)
        require(len(value), "is empty")

    return check


def whole(low: int = 0, high: int = 2**63 - 1, name: str = "") -> Rule:
    """With a name, the number is also that size."""

    def check(value: Any, sizes: Sizes) -> None:
        require(
            isinstance(value, Integral) and low <= int(value) <= high, f"is not a whole number from {low} to {high}"
        )
        require(not isinstance(value, bool), "is not a number")
        if name:
            agree(sizes, name, int(value))

    return check


def size(name: str, low: int = 1) -> Rule:
    return whole(low, MAX_SIDE, name)


def number(low: float = -math.inf, high: float = math.inf) -> Rule:
    """Without bounds it may be NaN."""

    def check(value: Any, _sizes: Sizes) -> None:
        require(isinstance(value, Real), "is not a number")
        require((low, high) == (-math.inf, math.inf) or low <= value <= high, "is out of range")

    return check


def of_type(*types: type) -> Rule:
    return lambda value, _sizes: require(isinstance(value, types), f"is not a {types[0].__name__}")


def one_of(names: Collection[str]) -> Rule:
    return lambda value, _sizes: require(type(value) is str and value in names, "is not a known name")


def maybe(rule: Rule) -> Rule:
    return lambda value, sizes: None if value is None else rule(value, sizes)


def either(*rules: Rule) -> Rule:
    """If all fail, the first one's complaint stands."""

    def check(value: Any, sizes: Sizes) -> None:
        errors = []
        for rule in rules:
            try:
                rule(value, trial := dict(sizes))
            except RuleError as error:
                errors.append(error)
            else:
                sizes.update(trial)
                return
        raise errors[0]

    return check


def list_of(rule: Rule, length: str = "any") -> Rule:
    def check(value: Any, sizes: Sizes) -> None:
        require(type(value) is list, "is not a list")
        has_shape((len(value),), length, sizes)
        for index, each in enumerate(value):
            with at(index):
                rule(each, sizes)

    return check


def tuple_of(*rules: Rule) -> Rule:
    def check(value: Any, sizes: Sizes) -> None:
        require(type(value) is tuple and len(value) == len(rules), f"is not a tuple of {len(rules)}")
        for rule, each in zip(rules, value, strict=True):
            rule(each, sizes)

    return check


def record(fields: dict[str, Rule]) -> Rule:
    """The fields are checked in order. A name that ends in "?" may be absent."""
    rules = [(name.rstrip("?"), name.endswith("?"), rule) for name, rule in fields.items()]
    names = {name for name, _, _ in rules}

    def check(value: Any, sizes: Sizes) -> None:
        require(type(value) is dict, "is not a dict")
        for name in value.keys() - names:
            raise RuleError(f"has the unknown entry {name!r}")
        for name, is_optional, rule in rules:
            if name in value:
                with at(name):
                    rule(value[name], sizes)
            elif not is_optional:
                raise RuleError(f"lacks {name!r}")

    return check


def once(rule: Rule) -> Rule:
    """For a value that many members share, and whose rule depends on no size."""

    def check(value: Any, sizes: Sizes) -> None:
        if (key := (rule, id(value))) not in sizes["passed"]:
            rule(value, {})
            sizes["passed"].add(key)

    return check


def sparse(shape: str, within: tuple[float, float] | None = None) -> Rule:
    """For the parts of a CSR array."""
    side = whole(0, 2**31 - 1)
    parts = record(
        {
            "shape": tuple_of(side, side),
            "data": array("entries", "biuf", within),
            "indices": array("entries", "i"),
            "indptr": array("any", "i"),
        }
    )

    def check(value: Any, sizes: Sizes) -> None:
        parts(value, {})
        (n_rows, n_columns), starts = value["shape"], value["indptr"]
        has_shape(value["shape"], shape, sizes)
        is_sound = len(starts) == n_rows + 1 and starts[0] == 0 and starts[-1] == len(value["data"])
        require(is_sound and (starts[:-1] <= starts[1:]).all(), "has rows that overlap or miss its data")
        require(is_within(value["indices"], 0, n_columns - 1), "has columns out of range")

    return check


def matrix(shape: str, within: tuple[float, float] | None = None) -> Rule:
    dense, by_parts = array(shape, "f", within), sparse(shape, within)
    return lambda value, sizes: (by_parts if type(value) is dict else dense)(value, sizes)


FLAG, TEXT, NUMBER, COUNT = of_type(bool, np.bool_), of_type(str), number(), whole()
NUMBERS = either(NUMBER, array("...", "iuf"), list_of(NUMBER))  # For what only the user reads.
RANDOM_STATE = tuple_of(one_of({"MT19937"}), array("624", "u"), whole(0, 624), whole(0, 1), NUMBER)
