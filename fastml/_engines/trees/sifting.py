"""Taking many rows through small trees, by testing each split on a whole block of rows at once.

A block's values are first turned into *planes* of one byte per row: a numeric feature's place among
the trees' thresholds, or a bit for each of several categorical splits. Every row then carries the
number of the first leaf below the node that it has reached. Splits come in pre-order, and each moves
the rows that carry its own first leaf, and fail its test, to its right child's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.cpu import REGISTER_BYTES
from fastml._core.jit import helper, kernel
from fastml._core.memory import (
    Bytes,
    Float32s,
    Float64s,
    Int8,
    Int8s,
    Int32,
    Int32s,
    Int64s,
    Records,
    Routine,
    Struct,
    invoke,
)
from fastml._core.simd import LANES, Vector, gather, load, loader, mask_bits, padded, permute, store, to_longs, where
from fastml._engines.trees.routing import Cells, TreeView, Walk, goes_left, rows_of_part
from fastml._engines.trees.store import (
    FEATURE_MASK,
    IS_CATEGORICAL,
    MISSING_GOES_LEFT,
    Tree,
    joined_nodes,
    unbox_all,
)
from fastml._engines.trees.thresholds import MAX_THRESHOLDS, ROWS_AHEAD, SEARCH_TABLE, bin_of, fill_bins, search_tables
from fastml._engines.trees.walking import ANY_TESTS, NUMERIC_TESTS, PLAIN_TESTS

BLOCK = 512
MAX_NODES = 511  # So that a leaf's number fits a byte.
_SETS_PER_PLANE = 7  # The eighth bit is the sign.
_PLANES_PER_TREE = 8  # With more, filling them costs more than walking would.
_MIN_TREES = 4
_LEAVES_IN_REGISTERS = 4 * LANES
_MAX_SET_BYTES = 1 << 24
# Rows go in two halves: enough work to hide each step's latency, and few enough leaves and masks for the registers.
_HALF = 4 * REGISTER_BYTES
_load_half, _load_64 = loader(_HALF), loader(64)


class Test(Struct):
    """A row goes right if `(byte + shift) & mask > cut`, in wrapping signed bytes."""

    plane_start: Int32
    shift: Int8
    mask: Int8
    cut: Int8
    plain_cut: Int8  # Without missing values and categories, the test is `byte > plain_cut`.
    first_leaf: Int8
    right_leaf: Int8


class Sieve(Struct):
    """Trees as tests on planes. Numeric planes come first."""

    tests: Records[Test]
    test_starts: Int64s  # Per tree. Each tree has one leaf more than it has tests.
    values: Float64s  # Per column, per leaf.
    features: Int64s  # Per plane.
    n_numeric: int
    float32_tables: Float32s
    float64_tables: Float64s
    set_starts: Int64s  # Per categorical plane, into
    set_bits: Int8s  # a byte for missing values and then one for each category.


class Sifting(Struct):
    walk: Walk
    sieve: Sieve
    fill: Routine
    first_planes: Int32s  # Per feature, for sparse input.
    planes: Int8s  # Work space per part, as are the next two.
    leaves: Bytes
    sums: Float64s


def build_sieve(trees: Sequence[Tree], views: NDArray[Any], n_categories: NDArray[Any]) -> Sieve | None:
    """Return None if walking is the faster way. `n_categories` is per feature."""
    sizes = np.array([len(tree.nodes) for tree in trees])
    if sizes.max() > MAX_NODES or len(trees) < _MIN_TREES:
        return None
    nodes = joined_nodes(*(tree.nodes for tree in trees))
    is_leaf, owners = nodes["skip"] == 0, np.arange(len(trees)).repeat(sizes)
    inner, node_starts = np.flatnonzero(~is_leaf), sizes.cumsum() - sizes
    first_leaves = is_leaf.cumsum() - is_leaf
    first_leaves -= first_leaves[node_starts][owners]
    tests = np.zeros(len(inner), Test.dtype())
    tests["first_leaf"], tests["right_leaf"] = first_leaves[inner], first_leaves[inner + nodes["skip"][inner]]

    flags, features = nodes["test"][inner], nodes["test"][inner] & FEATURE_MASK
    numeric, categorical = np.flatnonzero(flags & IS_CATEGORICAL == 0), np.flatnonzero(flags & IS_CATEGORICAL)
    pairs = np.column_stack([features[numeric], nodes["threshold"][inner[numeric]]]).view(np.complex128).ravel()
    distinct, which = np.unique(pairs, return_inverse=True)
    planes, places, numeric_features = _deal(distinct.real.astype(np.int64), MAX_THRESHOLDS)
    missing_goes_left = flags[numeric] & MISSING_GOES_LEFT != 0
    # Missing values are the lowest byte, so subtracting 1 makes them the highest.
    tests["plane_start"][numeric], tests["mask"][numeric] = planes[which] * BLOCK, -1
    tests["shift"][numeric], tests["cut"][numeric] = missing_goes_left - 1, places[which] + missing_goes_left - 128
    tests["plain_cut"][numeric] = places[which] - 127

    categorical = categorical[np.argsort(features[categorical], kind="stable")]
    set_planes, bits, set_features = _deal(features[categorical], _SETS_PER_PLANE)
    tests["plane_start"][categorical] = (len(numeric_features) + set_planes) * BLOCK
    tests["mask"][categorical] = 1 << bits
    set_starts = np.append(0, np.cumsum(n_categories[set_features] + 1))
    if len(numeric_features) + len(set_features) / 3 > _PLANES_PER_TREE * len(trees) or set_starts[-1] > _MAX_SET_BYTES:
        return None

    n_values = np.array([len(tree.values) for tree in trees])
    value_rows = unbox_all(nodes["threshold"][is_leaf]) + (n_values.cumsum() - n_values)[owners[is_leaf]]
    sieve = Sieve(
        tests=tests,
        test_starts=np.append(0, np.cumsum(sizes // 2)),
        values=np.append(np.concatenate([tree.values for tree in trees])[value_rows].T, np.zeros(_LEAVES_IN_REGISTERS)),
        features=np.concatenate([numeric_features, set_features], dtype=np.int64),
        n_numeric=len(numeric_features),
        float32_tables=search_tables(distinct.imag, np.bincount(planes), np.float32),
        float64_tables=search_tables(distinct.imag, np.bincount(planes), np.float64),
        set_starts=set_starts,
        set_bits=np.zeros(set_starts[-1], np.int8),
    )
    if len(categorical):
        _fill_sets(sieve, views)
    return sieve


def _deal(features: NDArray[Any], capacity: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Deal items, sorted by feature, onto planes. Return their planes and places, and each plane's feature."""
    places = (np.arange(len(features)) - features.searchsorted(features)) % capacity
    return np.cumsum(places == 0) - 1, places, features[places == 0]


@kernel
def _fill_sets(sieve: Sieve, trees: Records[TreeView]) -> None:
    n_tests = 0
    for tree in range(len(trees)):
        for index in range(len(trees[tree].nodes)):
            node = trees[tree].nodes[index]
            if node.test & IS_CATEGORICAL:
                test = sieve.tests[n_tests]
                plane = test.plane_start // BLOCK - sieve.n_numeric
                bits = sieve.set_bits[sieve.set_starts[plane] : sieve.set_starts[plane + 1]]
                for i in range(len(bits)):
                    bits[i] |= where(goes_left(trees[tree], node, i - 1.0 if i else np.nan), 0, test.mask)
            n_tests += node.skip != 0


def new_sifting(walk: Walk, sieve: Sieve) -> Sifting:
    """Return the job that does a walk's sums, over all of its trees."""
    job = Sifting(
        walk=walk,
        sieve=sieve,
        planes=padded(walk.n_parts * len(sieve.features) * BLOCK, np.int8),
        leaves=padded(walk.n_parts * BLOCK, np.uint8),
        sums=padded(walk.n_parts * walk.n_sums * BLOCK, np.float64),
    )
    if "row_starts" in vars(walk):
        job.fill, job.first_planes = _fill_sparse, np.full(walk.row_stride, len(sieve.features), np.int32)
        np.minimum.at(job.first_planes, sieve.features, np.arange(len(sieve.features), dtype=np.int32))
    else:
        job.fill = _fill_float32 if "float32s" in vars(walk) else _fill_float64
    return job


@kernel
def sift(job: Sifting, part: int) -> None:
    walk, sieve, (start, stop) = job.walk, job.sieve, rows_of_part(job.walk, part)
    planes, leaves = job.planes[part * len(sieve.features) * BLOCK :], job.leaves[part * BLOCK :]
    sums, n_leaves = job.sums[part * walk.n_sums * BLOCK :], len(sieve.tests) + len(walk.trees)
    for first in range(start, stop, BLOCK):
        size, output = min(BLOCK, stop - first), walk.sums[first * walk.n_sums :]
        invoke(job.fill, job, first, size, planes)
        has_missing = not len(sieve.set_bits) and _has_missing(planes[: sieve.n_numeric * BLOCK])
        for column in range(walk.n_sums):
            for row in range(size):
                sums[column * BLOCK + row] = output[row * walk.n_sums + column]
        for tree in range(len(walk.trees)):
            tests = sieve.tests[sieve.test_starts[tree] : sieve.test_starts[tree + 1]]
            if len(sieve.set_bits):
                _find_leaves(tests, planes, leaves, ANY_TESTS)
            elif has_missing:
                _find_leaves(tests, planes, leaves, NUMERIC_TESTS)
            else:
                _find_leaves(tests, planes, leaves, PLAIN_TESTS)
            for column in range(walk.width):
                values = sieve.values[column * n_leaves + sieve.test_starts[tree] + tree :]
                totals = sums[(walk.trees[tree].first_column + column) * BLOCK :]
                _add_values(values, len(tests) + 1, leaves[: size + -size % LANES], totals)
        for column in range(walk.n_sums):
            for row in range(size):
                output[row * walk.n_sums + column] = sums[column * BLOCK + row]


@helper
def _has_missing(planes: Int8s) -> bool:
    found = 0
    for start in range(0, len(planes), 64):
        found |= mask_bits(_load_64(planes, start) == -128)
    return found != 0


@helper
def _find_leaves(tests: Records[Test], planes: Int8s, leaves: Bytes, kind: int) -> None:
    for first in range(0, BLOCK, 2 * _HALF):
        low = high = _load_half(leaves, 0) & 0
        for index in range(len(tests)):
            low = _move(low, tests[index], planes[first:], kind)
            high = _move(high, tests[index], planes[first + _HALF :], kind)
        store(leaves, first, low)
        store(leaves, first + _HALF, high)


@helper
def _add_values(values: Float64s, n_leaves: int, leaves: Bytes, totals: Float64s) -> None:
    if REGISTER_BYTES == 8 * LANES and n_leaves <= _LEAVES_IN_REGISTERS:
        table = load(values, 0), load(values, LANES), load(values, 2 * LANES), load(values, 3 * LANES)
        for row in range(0, len(leaves), LANES):
            reached = to_longs(load(leaves, row))
            lanes, is_odd = reached & LANES - 1, reached & LANES != 0
            low = where(is_odd, permute(table[1], lanes), permute(table[0], lanes))
            high = where(is_odd, permute(table[3], lanes), permute(table[2], lanes))
            store(totals, row, load(totals, row) + where(reached >= 2 * LANES, high, low))
    else:
        for row in range(0, len(leaves), LANES):
            store(totals, row, load(totals, row) + gather(values, leaves[row:], 1))


@helper
def _move(reached: Vector, test: Test, planes: Int8s, kind: int) -> Vector:
    keys = _load_half(planes, test.plane_start)
    if kind == PLAIN_TESTS:
        goes_right = keys > test.plain_cut
    else:
        goes_right = (keys + test.shift & test.mask if kind == ANY_TESTS else keys + test.shift) > test.cut
    return where(goes_right & (reached == test.first_leaf), (reached & 0) + test.right_leaf, reached)


@kernel
def _fill_float32(job: Sifting, first: int, size: int, planes: Int8s) -> None:
    _fill_dense(job, job.walk.float32s[first * job.walk.row_stride :], size, job.sieve.float32_tables, planes)


@kernel
def _fill_float64(job: Sifting, first: int, size: int, planes: Int8s) -> None:
    _fill_dense(job, job.walk.float64s[first * job.walk.row_stride :], size, job.sieve.float64_tables, planes)


@helper
def _fill_dense(job: Sifting, X: Cells, size: int, tables: Cells, planes: Int8s) -> None:
    sieve, stride = job.sieve, job.walk.row_stride
    step = BLOCK if stride == 1 else ROWS_AHEAD  # Wide rows stay in the cache only so many at a time.
    for start in range(0, size, step):
        for plane in range(len(sieve.features)):
            column, keys = X[sieve.features[plane] * job.walk.column_stride :], planes[plane * BLOCK :]
            if plane < sieve.n_numeric:
                some = keys[start : min(start + step, size)]
                fill_bins(tables[plane * SEARCH_TABLE :], column[start * stride :], stride, some, -128)
            else:
                bits = sieve.set_bits[sieve.set_starts[plane - sieve.n_numeric] :]
                for row in range(start, min(start + step, size)):
                    value = column[row * stride]
                    keys[row] = bits[1 + int(where(value == value, value, -1.0))]


@kernel
def _fill_sparse(job: Sifting, first: int, size: int, planes: Int8s) -> None:
    walk, features, tables = job.walk, job.sieve.features, job.sieve.float64_tables
    for plane in range(len(features)):
        zero_key = bin_of(tables[plane * SEARCH_TABLE :], 0.0) - 128
        for row in range(size):
            planes[plane * BLOCK + row] = zero_key
    for row in range(size):
        for entry in range(walk.row_starts[first + row], walk.row_starts[first + row + 1]):
            plane = job.first_planes[walk.stored_features[entry]]
            while plane < len(features) and features[plane] == walk.stored_features[entry]:
                planes[plane * BLOCK + row] = bin_of(tables[plane * SEARCH_TABLE :], walk.stored_values[entry]) - 128
                plane += 1
