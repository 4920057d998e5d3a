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
    examples: NDArray[np.int32]  # Per pattern, a row that shows it.


def find_bundles(columns: Columns, features: NDArray[Any], costs: NDArray[Any], max_leaves: int) -> list[Bundle]:
    """Join features greedily. `costs` is per feature of the table: what it takes alone, in dense lanes."""
    n_rows, found = columns.rows.n_training, []
    if n_rows < _MIN_ROWS_PER_LEAF * max_leaves or not columns.may_bundle:
        return []
    features = features[(columns.keys_row[features] >= 0) & (2 * columns.n_bins[features] <= _MAX_PATTERNS)]
    # The columns of a one-hot code are neighbours, and stay so.
    waiting = features[np.lexsort((features, -columns.n_bins[features]))].tolist()
    while len(waiting) > 1:
        bundle = Bundle([], np.zeros(n_rows, np.uint8), np.zeros(1, np.int32))
        for end in (0, -1):  # The narrowest columns fill what room the widest leave.
            while waiting and _join(bundle, columns, waiting[end]):
                waiting.pop(end)
        if costs[bundle.members].sum() > 1 + _LEAST_SAVING:
            found.append(bundle)
    return found


def _join(bundle: Bundle, columns: Columns, feature: int) -> bool:
    """Add a member, unless that makes too many patterns."""
    keys, examples = columns.keys[columns.keys_row[feature]], np.empty(_MAX_PATTERNS, np.int32)
    numbers = np.full(len(bundle.examples) * BYTE_BINS, -1, np.int32)
    n_patterns = _number_pairs(bundle.keys, keys, numbers, examples)
    if n_patterns <= _MAX_PATTERNS:
        _renumber(bundle.keys, keys, numbers)
        bundle.members.append(feature)
        bundle.examples = examples[:n_patterns]
    return n_patterns <= _MAX_PATTERNS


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
