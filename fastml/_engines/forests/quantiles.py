"""Quantiles of the target, from what regression trees keep anyway (after Meinshausen, 2006).

Each tree lends a row the leaves of a *neighbourhood*: its own leaf if that is large, and otherwise a small subtree
around it. A leaf is *points* at its value, plus its spread times some of the forest's standardised residuals.
All trees' points, with the same weight for each tree, are the row's distribution. Its levels are then corrected by
where some training targets fell in theirs: by the trees that did not draw them or, without a bootstrap, by all
trees less their own share.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float64s, Int32, Int32s, Int64s, Records, Struct, marshal
from fastml._core.quantiles import select_quantile
from fastml._core.random import GOLDEN_SHARE, random_fraction
from fastml._core.simd import where
from fastml._core.spans import prefetch
from fastml._core.threads import part_bounds, run_parallel
from fastml._engines.trees.problem import Problem
from fastml._engines.trees.store import StoredNode, Tree

_LARGEST_NEIGHBOURHOOD = 4  # Times the size that is wanted.
_POINTS = 512  # Per row. With more leaves than this, each tree lends evenly spaced ones.
_N_RESIDUALS, _N_LEVELS, _BUCKETS = 128, 101, 256
_TREES_FOR_RESIDUALS = 6
_PRIOR_ROWS = 30  # The uncorrected levels count as so many out-of-bag rows.
_MIDPOINTS = (np.arange(_N_RESIDUALS) + 0.5) / _N_RESIDUALS
_VARIANCE, _DEVIATION, _DEVIANCE = range(3)  # What a leaf's impurity is.
_IMPURITIES = {"squared_error": _VARIANCE, "absolute_error": _DEVIATION, "poisson": _DEVIANCE}

Calibration = dict[str, Any]  # It is saved with the forest,
Targets = dict[str, Any]  # and this with each tree.
ANY_TARGETS = {"low": -sys.float_info.max, "high": sys.float_info.max, "is_whole": False, "is_clipped": False}


def default_calibration(neighbours: int) -> Calibration:
    """Normal residuals, and levels as they are. A neighbourhood should have so many rows."""
    return {"neighbours": neighbours, "residuals": ndtri(_MIDPOINTS), "levels": np.array([0.0, 1.0])}


def describe_targets(problem: Problem) -> Targets:
    """The mean tells one fit's targets from another's."""
    y, unit = problem.targets, problem.target_unit
    facts = {"low": float(y.min()) * unit, "high": float(y.max()) * unit, "mean": float(y.mean()) * unit}
    return facts | {"is_whole": bool((y * unit == np.rint(y * unit)).all()), "is_clipped": problem.is_monotonic}


class _Member(Struct):
    nodes: Records[StoredNode]
    values: Float64s  # Per leaf, as are the next three.
    counts: Int32s
    weights: Float64s
    impurities: Float64s
    impurity_kind: int
    least_nodes: int  # In a neighbourhood.


class _Descent(Struct):
    """One tree's way down to the row's leaf."""

    index: Int32
    size: Int32  # Of the node's subtree,
    rank: Int32  # and the number of leaves before it.
    found_size: Int32  # Likewise for the neighbourhood.
    found_rank: Int32


class _Job(Struct):
    members: Records[_Member]
    neighbours: int  # The rows that a neighbourhood should have.
    residuals: Float64s
    low: float
    high: float
    is_whole: bool
    leaves: Int64s  # Per row and tree, as is the next.
    skips: Bytes  # If set, the trees to leave out.
    leaves_one_out: bool  # Whether to take each row's share out of its leaf.
    y: Float64s
    levels: Float64s
    results: Float64s
    n_parts: int
    pitch: int
    descents: Records[_Descent]  # Per part, as are all the rest.
    active: Int32s
    points: Float64s  # Values and weights, and both again by bucket.
    buckets: Int32s
    bucket_weights: Float64s


class QuantileReader:
    """For trees of one output."""

    def __init__(self, trees: Sequence[Tree], targets: Sequence[Targets], calibration: Calibration) -> None:
        self.calibration, self._targets, members = calibration, targets, []
        lenders = [calibration["neighbours"] * each["is_clipped"] for each in targets]
        self._columns = list(map(_leaf_columns, trees, lenders))
        for tree, columns in zip(trees, self._columns, strict=True):
            n_leaves = math.ceil(calibration["neighbours"] * len(columns["counts"]) / columns["counts"].sum())
            spans = [marshal(array, _Member.fields[name]) for name, array in columns.items()]
            members.append((*spans, _IMPURITIES[tree.criterion], 2 * n_leaves - 1))
        self._members = np.array(members, _Member.dtype())

    def quantiles(self, leaves: NDArray[np.int64], levels: NDArray[np.float64], n_threads: int) -> NDArray[np.float64]:
        job, known = self._new_job(leaves, n_threads), self.calibration["levels"]
        job.levels = np.interp(levels, np.linspace(0, 1, len(known)), known)
        job.results = np.empty((len(leaves), len(levels)))
        job.buckets = np.empty((job.n_parts, _BUCKETS + 32), np.int32)
        job.bucket_weights = np.empty((job.n_parts, _BUCKETS + 32))
        run_parallel(_find_quantiles, job, job.n_parts)
        return job.results

    def calibrate(
        self, leaves: NDArray[np.int64], y: NDArray[np.float64], in_bag: NDArray[np.bool_], n_threads: int
    ) -> None:
        """Learn the residuals from some training rows, and then the levels."""
        job = self._new_job(leaves, n_threads)
        # A row's residual is much the same in all trees, so a few do.
        job.y, job.results = y, np.full(leaves.shape, np.nan)
        job.skips = (~in_bag | (np.arange(in_bag.shape[1]) >= _TREES_FOR_RESIDUALS)).view(np.uint8)
        _standardise(job)
        if len(residuals := np.sort(job.results[np.isfinite(job.results)])):
            job.residuals = self.calibration["residuals"] = residuals[(_MIDPOINTS * len(residuals)).astype(int)]
        job.results, job.leaves_one_out, even = np.empty(len(y)), bool(in_bag.all()), np.linspace(0, 1, _N_LEVELS)
        job.skips = (in_bag & (not job.leaves_one_out)).view(np.uint8)
        run_parallel(_find_levels, job, job.n_parts)
        seen = np.sort(job.results[np.isfinite(job.results)])
        levels = np.interp(even, np.linspace(0, 1, len(seen) + 2), np.r_[0, seen, 1])
        self.calibration["levels"] = even + (levels - even) * (len(seen) / (len(seen) + _PRIOR_ROWS))

    def _new_job(self, leaves: NDArray[np.int64], n_threads: int) -> _Job:
        job = _Job(members=self._members, leaves=leaves, n_parts=min(n_threads, leaves.size // 2048 + 1))
        job.low, job.high = min(each["low"] for each in self._targets), max(each["high"] for each in self._targets)
        job.residuals, job.is_whole = self.calibration["residuals"], all(each["is_whole"] for each in self._targets)
        job.pitch = _POINTS + int((_LARGEST_NEIGHBOURHOOD * self._members["least_nodes"] + 2).sum())
        job.neighbours, n_descents = self.calibration["neighbours"], job.n_parts * (len(self._members) + 16)
        job.descents, job.active = np.empty(n_descents, _Descent.dtype()), np.empty(n_descents, np.int32)
        job.points = np.empty(4 * job.n_parts * job.pitch)
        return job


def _leaf_columns(tree: Tree, least_rows: int) -> dict[str, NDArray[Any]]:
    """Monotonic constraints move small leaves off their rows, so those take the spread of a node of `least_rows`."""
    columns = {name: getattr(tree, name) for name in ("values", "counts", "weights", "impurities")}
    if tree.describes_inner_nodes:
        columns["impurities"] = tree.impurities.copy()
        _lend_impurities(tree.nodes, tree.counts, least_rows, columns["impurities"])
        columns = {name: column[tree.is_leaf] for name, column in columns.items()}
    return {"nodes": tree.nodes} | columns


@kernel
def _lend_impurities(nodes: Records[StoredNode], counts: Int32s, least_rows: int, impurities: Float64s) -> None:
    for index in range(len(nodes)):
        for side in range(2 if nodes[index].skip else 0):
            child = index + (nodes[index].skip if side else 1)
            impurities[child] = impurities[child if counts[child] >= least_rows else index]


@helper
def _descend(job: _Job, part: int, row: int) -> Records[_Descent]:
    """Find the row's neighbourhoods. All trees advance together, so that the CPU overlaps their cache misses."""
    n_trees, first, n_active = len(job.members), part * len(job.active) // job.n_parts, 0
    descents, active, leaves = job.descents[first:], job.active[first:], job.leaves[row * n_trees :]
    for tree in range(n_trees):
        descent, active[n_active] = descents[tree], tree
        descent.index = descent.rank = descent.found_rank = 0
        descent.size = descent.found_size = len(job.members[tree].nodes)
        n_active += (descent.size > 1) & _is_wanted(job, row, tree)
    while n_active:
        n_left = 0
        for i in range(n_active):
            tree = active[i]
            member, descent = job.members[tree], descents[tree]
            skip = member.nodes[descent.index].skip
            is_left = leaves[tree] < descent.index + skip
            size, rank = where(is_left, skip - 1, descent.size - skip), descent.rank + where(is_left, 0, skip >> 1)
            descent.index, descent.size, descent.rank = descent.index + where(is_left, 1, skip), size, rank
            moves = (size >= member.least_nodes) | (descent.found_size > _LARGEST_NEIGHBOURHOOD * member.least_nodes)
            descent.found_size = where(moves, size, descent.found_size)
            descent.found_rank = where(moves, rank, descent.found_rank)
            active[n_left], n_left = tree, n_left + (size > 1)
        n_active = n_left
    return descents


@helper
def _is_wanted(job: _Job, row: int, tree: int) -> bool:
    return not (len(job.skips) and job.skips[row * len(job.members) + tree])


@helper
def _spread_of(member: _Member, rank: int) -> float:
    spread = member.impurities[rank]
    if spread > 0 and member.impurity_kind != _DEVIATION:
        spread = math.sqrt(2 * spread * member.values[rank] if member.impurity_kind == _DEVIANCE else spread)
    return spread if 0 < spread < math.inf else 0.0


@helper
def _collect(job: _Job, part: int, row: int, values: Float64s, weights: Float64s) -> int:
    """Fill in the row's points; return their number."""
    n_trees, descents, n_points = len(job.members), _descend(job, part, row), 0
    for tree in range(n_trees):
        member, descent = job.members[tree], descents[tree]
        prefetch(member.counts, descent.rank)
        for rank in range(descent.found_rank, descent.found_rank + 24, 8):
            prefetch(member.values, rank)
            prefetch(member.weights, rank)
            prefetch(member.impurities, rank)
    for tree in range(n_trees):
        if not _is_wanted(job, row, tree):
            continue
        member, descent, first, total = job.members[tree], descents[tree], n_points, 0.0
        own_count = member.counts[descent.rank]
        start, n_leaves = (
            (descent.rank, 1) if own_count >= job.neighbours else (descent.found_rank, descent.found_size + 1 >> 1)
        )
        stride = (n_leaves * n_trees - 1) // _POINTS + 1
        stride, n_each = min(stride, n_leaves), max(_POINTS // (n_trees * n_leaves), 1)
        for rank in range(start + tree % stride, start + n_leaves, stride):
            value, spread, weight = member.values[rank], _spread_of(member, rank), member.weights[rank]
            if job.leaves_one_out and rank == descent.rank:
                weight *= 1 - 1 / own_count
            total, offset = total + weight, (tree + rank) * GOLDEN_SHARE
            if spread == 0:
                values[n_points], weights[n_points], n_points = value, weight, n_points + 1
                continue
            for i in range(n_each):
                place = int((i + (offset - math.floor(offset))) * (len(job.residuals) / n_each))
                point = min(max(value + spread * job.residuals[min(place, len(job.residuals) - 1)], job.low), job.high)
                values[n_points + i], weights[n_points + i] = np.rint(point) if job.is_whole else point, weight / n_each
            n_points += n_each
        for i in range(first, n_points):
            weights[i] *= 1 / (total or 1.0)
    return n_points


@kernel
def _standardise(job: _Job) -> None:
    for row in range(len(job.y)):
        descents = _descend(job, 0, row)
        for tree in range(min(len(job.members), _TREES_FOR_RESIDUALS)):
            if _is_wanted(job, row, tree):
                member, rank = job.members[tree], descents[tree].rank
                job.results[row * len(job.members) + tree] = (job.y[row] - member.values[rank]) / _spread_of(
                    member, rank
                )


@kernel
def _find_levels(job: _Job, part: int) -> None:
    """Find the share of each row's distribution that is below its target, with a random part of any that equals it."""
    values, weights = job.points[4 * part * job.pitch :], job.points[(4 * part + 1) * job.pitch :]
    for row in range(*part_bounds(len(job.y), part, job.n_parts)):
        below, total, tie = 0.0, 0.0, random_fraction(0, row)
        for i in range(_collect(job, part, row, values, weights)):
            below += weights[i] * where(values[i] == job.y[row], tie, 1.0 * (values[i] < job.y[row]))
            total += weights[i]
        job.results[row] = below / total


@kernel
def _find_quantiles(job: _Job, part: int) -> None:
    """Points are dealt into buckets of equal width, so that each level has few to choose among."""
    pitch, n_rows, n_levels = job.pitch, len(job.leaves) // len(job.members), len(job.levels)
    values, stops = job.points[4 * part * pitch :], job.buckets[part * (_BUCKETS + 32) :]
    weights = values[pitch:]
    dealt = values[2 * pitch :]
    dealt_weights = values[3 * pitch :]
    totals = job.bucket_weights[part * (_BUCKETS + 32) :]
    for row in range(*part_bounds(n_rows, part, job.n_parts)):
        n_points, low, high = _collect(job, part, row, values, weights), math.inf, -math.inf
        for i in range(n_points):
            low, high = min(low, values[i]), max(high, values[i])
        scale = (_BUCKETS - 1) / max(high / 2 - low / 2, 1e-300)
        for bucket in range(_BUCKETS + 1):
            stops[bucket], totals[bucket] = 0, 0.0
        for i in range(n_points):
            bucket = int((values[i] / 2 - low / 2) * scale) + 1
            stops[bucket] += 1
            totals[bucket] += weights[i]
        for bucket in range(_BUCKETS):
            stops[bucket + 1] += stops[bucket]
            totals[bucket + 1] += totals[bucket]
        for i in range(n_points):
            bucket = int((values[i] / 2 - low / 2) * scale)
            dealt[stops[bucket]], dealt_weights[stops[bucket]] = values[i], weights[i]
            stops[bucket] += 1
        for level in range(n_levels):
            wanted, bucket = min(job.levels[level], 1.0) * totals[_BUCKETS], 0
            while totals[bucket + 1] < wanted:
                bucket += 1
            start = stops[bucket - 1] if bucket else 0
            share = (wanted - totals[bucket]) / (totals[bucket + 1] - totals[bucket])
            found = select_quantile(dealt[start : stops[bucket]], dealt_weights[start : stops[bucket]], share, False)
            job.results[row * n_levels + level] = found
