"""Joining columns whose rows show few patterns, such as flags and one-hot codes, into one lane.

A row then adds to one cell for the whole bundle. Each node hands the patterns' sums on to the members'
bins, which is exact, and cheap beside its rows.
"""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.jit import kernel
from fastml._core.memory import Bytes, Int32s
from fastml._engines.boosting.columns import BYTE_BINS, Columns

_MAX_PATTERNS = 128  # More would save lanes, but crowd the cache.
_MIN_ROWS_PER_LEAF = 1024  # With fewer, handing on the sums costs more than it saves.
_LEAST_SAVING = 0.5  # In dense lanes.


@dataclasses.dataclass
class Bundle:
    members: list[int]
    keys: NDArray[np.uint8]  # Per training row, its pattern.
    patterns: NDArray[np.int64]  # Each has the members' bins.


def find_bundles(columns: Columns, features: NDArray[Any], costs: NDArray[Any], max_leaves: int) -> list[Bundle]:
    """Join features greedily. `costs` is per feature of the table: what it takes alone, in dense lanes."""
    n_rows, found = columns.rows.n_training, []
    if columns.n_counted < _MIN_ROWS_PER_LEAF * max_leaves:
        return []
    features = features[(columns.keys_row[features] >= 0) & (2 * columns.n_bins[features] <= _MAX_PATTERNS)]
    # The columns of a one-hot code are neighbours, and stay so.
    waiting = features[np.lexsort((features, -columns.n_bins[features]))].tolist()
    join = _join if columns.first_used_bins is None else _join_all_pairs
    while len(waiting) > 1:
        bundle = Bundle([], np.zeros(n_rows, np.uint8), np.zeros((1, 0), np.int64))
        for end in (0, -1):  # The narrowest columns fill what room the widest leave.
            while waiting and join(bundle, columns, waiting[end]):
                waiting.pop(end)
        if costs[bundle.members].sum() > 1 + _LEAST_SAVING:
            found.append(bundle)
    return found


def _join(bundle: Bundle, columns: Columns, feature: int) -> bool:
    """Add a member, unless that makes too many patterns."""
    keys, examples = columns.keys[columns.keys_row[feature]], np.empty(_MAX_PATTERNS, np.int32)
    numbers = np.full(len(bundle.patterns) * BYTE_BINS, -1, np.int32)
    n_patterns = _number_pairs(bundle.keys, keys, numbers, examples)
    if n_patterns <= _MAX_PATTERNS:
        rows = examples[:n_patterns]
        bundle.patterns = np.column_stack([bundle.patterns[bundle.keys[rows]], keys[rows]])
        _renumber(bundle.keys, keys, numbers)
        bundle.members.append(feature)
    return n_patterns <= _MAX_PATTERNS


def _join_all_pairs(bundle: Bundle, columns: Any, feature: int) -> bool:
    """Likewise, with every pattern that could occur, so that partitions agree on them without seeing each other."""
    first, n_before = int(columns.first_used_bins[feature]), len(bundle.patterns)
    bins = np.arange(first, columns.n_bins[feature])
    if n_before * len(bins) <= _MAX_PATTERNS:
        bundle.patterns = np.column_stack([bundle.patterns.repeat(len(bins), axis=0), np.tile(bins, n_before)])
        bundle.keys = bundle.keys * len(bins) + (columns.keys[columns.keys_row[feature], : len(bundle.keys)] - first)
        bundle.members.append(feature)
    return n_before * len(bins) <= _MAX_PATTERNS


@kernel
def _number_pairs(patterns: Bytes, keys: Bytes, numbers: Int32s, examples: Int32s) -> int:
    n_found = 0
    for row in range(len(patterns)):
        if numbers[patterns[row] * BYTE_BINS + keys[row]] < 0:
            if n_found == len(examples):
                return n_found + 1
            numbers[patterns[row] * BYTE_BINS + keys[row]], examples[n_found] = n_found, row
            n_found += 1
    return n_found


@kernel
def _renumber(patterns: Bytes, keys: Bytes, numbers: Int32s) -> None:
    for row in range(len(patterns)):
        patterns[row] = numbers[patterns[row] * BYTE_BINS + keys[row]]
