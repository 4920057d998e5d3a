"""Rules for packed trees and what goes with them. `unpack_tree` itself checks the links between nodes."""

from typing import Any

import numpy as np

from fastml._engines.trees.packing import flags_of, unpack_array
from fastml._engines.trees.problem import MAX_SIDE
from fastml._engines.trees.sampling import MAX_DRAWS
from fastml._engines.trees.store import BOX_BITS
from fastml.io._rules import (
    FINITE,
    FLAG,
    NOT_NEGATIVE,
    Rule,
    Sizes,
    agree,
    array,
    at,
    is_within,
    maybe,
    once,
    one_of,
    record,
    require,
    size,
    sparse,
    whole,
)

_INT32 = -(2**31), 2**31 - 1


def _packed(shape: str, within: tuple[float, float] | None = None, below: str = "") -> Rule:
    """For an array, or codes into a table."""
    plain, table = array(shape, "iuf", within, below), array("distinct", "iuf", within, below)
    codes = array(shape, "u", below="distinct")

    def check(value: Any, sizes: Sizes) -> None:
        if type(value) is tuple and len(value) == 2:
            table(value[1], sizes)
            codes(value[0], sizes)
            del sizes["distinct"]
        else:
            plain(value, sizes)

    return check


_FIELDS = record(
    {
        "criterion": one_of({"gini", "entropy", "squared_error", "absolute_error", "poisson"}),
        "n_outputs": size("outputs"),
        "needs_float64": FLAG,
        "features": _packed("splits", below="features"),
        "left_leaves": _packed("splits", (1, MAX_SIDE)),
        "thresholds": _packed("splits", (-np.inf, np.inf)),
        "values": _packed("value_rows columns", FINITE),
        "value_rows": maybe(_packed("leaves", below="value_rows")),
        "counts": _packed("statistics", (0, _INT32[1])),
        "weights": _packed("statistics", (0, np.inf)),
        "impurities": _packed("statistics"),
        "categories": _packed("any", _INT32),
        "bits": array("any", "u"),
        "joints?": array("any", "u"),
    }
)


def check_tree(packed: Any, outer: Sizes, *, is_lean: bool = False) -> None:
    """`outer` has the "features", the values' "columns", and how many categories each "categorical" feature has.

    A lean tree has no statistics.
    """
    _FIELDS(packed, sizes := {name: outer[name] for name in ("features", "columns")})
    n_splits, n_leaves, n_nodes = sizes["splits"], sizes["splits"] + 1, 2 * sizes["splits"] + 1
    agree(sizes, "leaves", n_leaves)
    require(sizes["statistics"] in ((0,) if is_lean else (n_leaves, n_nodes)), "has statistics for other nodes")
    if packed["value_rows"] is None or sizes["statistics"] == n_nodes:
        agree(sizes, "value_rows", max(sizes["statistics"], n_leaves))
    for name, n_bits in (("bits", n_nodes + 3 * n_splits), ("joints", n_nodes)):
        if name in packed:
            require(packed[name].dtype == np.uint8 and len(packed[name]) == (n_bits + 7) // 8, f"has bad {name}")
    require(("joints" in packed) == outer.get("is_multiway", False), "is the wrong kind of tree")
    _, (_, is_categorical, has_large_set) = flags_of(packed["bits"], n_splits)
    if is_categorical.any() or has_large_set.any():
        features, which = np.unique(unpack_array(packed["features"], np.int64)[is_categorical], return_inverse=True)
        is_sound = outer["categorical"].keys() >= set(features.tolist()) and is_categorical[has_large_set].all()
        require(is_sound, "tests the categories of a column of numbers")
        counts = np.array([outer["categorical"][each] for each in features.tolist()])[which]
        ends = _ends_of_sets(packed, is_categorical, has_large_set)
        require((ends <= counts).all(), "has a set with a category that its column lacks")


def _ends_of_sets(packed: dict[str, Any], is_categorical: Any, has_large_set: Any) -> Any:
    """Check the sets, and return one more than the last category that each has room for."""
    boxed, sets = unpack_array(packed["thresholds"], np.float64), unpack_array(packed["categories"], np.int64)
    require(is_within(boxed[is_categorical], 0, 2**BOX_BITS - 1), "has a set of categories out of range")
    starts = boxed[has_large_set].astype(np.int64)
    require(is_within(starts, 0, len(sets) - 1), "has a set of categories that is missing")
    lengths = sets[starts]
    lasts = starts + np.abs(lengths)
    require(lengths.all() and (lasts < len(sets)).all(), "has a set that is cut short")
    ends, words = np.frexp(boxed)[1].astype(np.int64), np.append(sets % 2**32, 0)
    largest_listed = np.maximum.reduceat(words, np.column_stack([starts + 1, lasts + 1]).ravel())[::2]
    ends[has_large_set] = np.where(lengths < 0, largest_listed + 1, 32 * (lengths - 1) + np.frexp(words[lasts])[1])
    return ends[is_categorical]


@once
def _codes(value: Any, _sizes: Sizes) -> None:
    is_sound = type(value) is dict and all(type(code) is int for code in value.values())
    require(is_sound and list(value.values()) == list(range(len(value))), "does not number its categories in order")


def categories(value: Any, sizes: Sizes) -> None:
    require(type(value) is dict, "is not a dict")
    for column, codes in value.items():
        with at(column):
            require(type(column) is int and 0 <= column < sizes["features"], "is not a column")
            _codes(codes, sizes)
    sizes["categorical"] = {column: len(codes) for column, codes in value.items()}


_SAMPLING = record(
    {
        "n_rows": size("rows"),
        "n_draws": maybe(whole(1, MAX_DRAWS)),
        "n_given?": size("given"),
        "n_distinct?": size("distinct"),
        "weights": maybe(array("rows", "f", NOT_NEGATIVE)),
        "kept_rows": maybe(array("rows", "i", (0, MAX_SIDE - 1))),
    }
)


@once
def sampling(value: Any, sizes: Sizes) -> None:
    _SAMPLING(value, sizes)
    weights, rows = value["weights"], value["kept_rows"]
    require(weights is None or weights.all(), "has rows without weight")
    require(rows is None or (rows[:-1] < rows[1:]).all(), "has rows out of order")


def groves(value: Any, sizes: Sizes) -> None:
    """For the imputer's trees: per column, a grove per round."""
    require(type(value) is dict, "is not a dict")
    for column, rounds in value.items():
        require(type(column) is int and 0 <= column < sizes["features"], "has a column out of range")
        require(type(rounds) is list and rounds, "has a column without trees")
        for grove in rounds:
            with at(column):
                _check_grove(grove, column in sizes["categorical"], sizes)


def _check_grove(grove: Any, is_categorical: bool, sizes: Sizes) -> None:
    require(type(grove) is dict and grove.keys() == {"trees", "votes"}, "is not a grove")
    require(type(grove["trees"]) is list and grove["trees"], "has no trees")
    for tree in grove["trees"]:
        check_tree(tree, sizes | {"columns": int(not is_categorical)}, is_lean=True)
    require((grove["votes"] is not None) == is_categorical, "has votes that don't suit its column")
    if is_categorical:
        require(type(grove["votes"]) is tuple, "has corrupt votes")
        shares, columns, starts = grove["votes"]
        parts = {"data": shares, "indices": columns, "indptr": starts, "shape": (len(starts) - 1, MAX_SIDE)}
        sparse("any any", (1e-30, 1))(parts, {})
