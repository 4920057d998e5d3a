"""Allocating one thread's `Grower`, and picking its routines."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.ordering import new_heap, new_sorter, radix_sort
from fastml._core.simd import LANES, padded
from fastml._core.threads import Cancellation
from fastml._engines.trees import arranging, groups, keys, search, sparse_keys, splitting
from fastml._engines.trees.problem import Problem
from fastml._engines.trees.ranking import rank_columns
from fastml._engines.trees.state import (
    MAX_BINS,
    NO_KEY,
    PLANE,
    Branch,
    Candidate,
    Draw,
    Entries,
    Group,
    Grower,
    Medians,
    Node,
    Range,
    Rules,
    Sample,
    Split,
    Table,
)

_MAX_GROUP_ROWS = 8192  # Beyond this, a group's keys and bins outgrow the cache.
_GROUP_LANES = ("draws", "single_draws", "offsets", "masks", "lows", "highs", "cuts")


def new_sample(problem: Problem, capacity: int) -> tuple[Sample, NDArray[Any]]:
    """Return room for `capacity` rows, and for the splits between them."""
    pitch = capacity + LANES
    sample = Sample(
        rows=np.zeros(pitch, np.int32),
        weights=np.zeros(pitch),
        targets=np.zeros((problem.n_outputs, pitch)),
        n_outputs=problem.n_outputs,
        pitch=pitch,
    )
    return sample, np.empty(capacity, Split.dtype())


def new_grower(
    problem: Problem, table: Table, rules: Rules, sample: Sample, splits: NDArray[Any], cancellation: Cancellation
) -> Grower:
    """Size everything for the worst case: the system supplies only the pages that get used."""
    n_features, pitch = problem.X.shape[1], sample.pitch
    has_classes, most_classes = bool(problem.n_classes), max(problem.n_classes, default=0)
    n_planes, n_entries = problem.width, max(pitch, MAX_BINS) + LANES
    group_rows = min(pitch, _MAX_GROUP_ROWS)
    per_row = (problem.n_outputs, pitch)
    grower = Grower(
        table=table,
        rules=rules,
        sample=sample,
        splits=splits,
        cancellation=cancellation,
        load_keys=sparse_keys.load_sparse_keys if problem.is_sparse else keys.load_dense_keys,
        summarize=problem.criterion.summarize,
        try_cuts=search.try_cuts,
        find_cut=problem.criterion.find_cut,
        sort=radix_sort,
        split_node=splitting.split_node,
        node=Node(
            values=np.zeros(problem.width),
            totals=np.zeros(n_planes),
            has_classes=has_classes,
            **({"cells": np.zeros(per_row, np.int32)} if has_classes else {"amounts": np.zeros(per_row)}),
        ),
        entries=Entries(
            zero_totals=np.zeros(n_planes),
            **{name: padded(n_entries, np.int32) for name in ("keys", "positions", "bins", "spare")},
        ),
        group=Group(
            keys=padded(group_rows * LANES, np.int32),
            bins=padded(group_rows * LANES, np.int32),
            counts=padded(MAX_BINS * LANES, np.int32),
            **{name: np.zeros(LANES, np.int32) for name in _GROUP_LANES},
            **{name: np.zeros(LANES) for name in ("first_cuts", "stop_cuts")},
        ),
        best=Candidate(),
        branches=np.empty(pitch + 2 * rules.max_splits, Branch.dtype()),
        features=np.arange(n_features, dtype=np.int32),
        feature_order=np.arange(n_features, dtype=np.int32),
        constant_in=np.zeros(n_features, Range.dtype()),
        draws=np.empty(n_features, Draw.dtype()),
        class_starts=np.cumsum([0, *problem.n_classes], dtype=np.int32),
        class_cells=np.empty(most_classes, np.int32),
        class_weights=np.zeros(most_classes * LANES),
        pure_rows=np.empty(most_classes, np.int32),
        histogram=padded(n_planes * PLANE * LANES * (1 if has_classes else 2), np.float64),
        carried=padded((n_planes + 1) * LANES, np.float64),
        gains=padded(PLANE * LANES, np.float64),
        goes_left=np.empty(pitch // LANES, np.uint8),
        spill=np.empty(n_entries + LANES),
        sorter=new_sorter(n_entries),
        heap=new_heap(rules.max_splits),
    )
    if table.row_width and problem.criterion.find_group_cut:
        grower.search_group, grower.find_group_cut = groups.search_group, problem.criterion.find_group_cut
        grower.max_group_rows = group_rows
    if problem.is_sparse:
        grower.row_positions = np.full(problem.n_rows, sparse_keys.ABSENT, np.int32)
        grower.index_rows, grower.stored_in = sparse_keys.index_rows, np.zeros(n_features, np.int64)
    if (table.columns["missing_key"] != NO_KEY).any():
        grower.arrange_missing = arranging.arrange_missing
    if problem.n_categories:
        grower.arrange_categories = arranging.arrange_categories
        grower.category_sums = np.zeros(2 * problem.n_categories)
        grower.category_places = np.empty(problem.n_categories, np.int32)
        grower.category_heap = new_heap(problem.n_categories)
    if problem.criterion.name == "absolute_error":
        grower.entries.needs_all_rows = True
        grower.medians = Medians(
            target_ranks=rank_columns(problem.targets).ranks,
            n_rows=problem.n_rows,
            ranks=np.empty(per_row, np.int32),
            ordered=np.empty(per_row),
            right=np.empty(2 * pitch),
            left=np.empty(2 * pitch),
            by_bin=np.empty(pitch, np.int32),
            gains=padded(n_entries, np.float64),
        )
    return grower
