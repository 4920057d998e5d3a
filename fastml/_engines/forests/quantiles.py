"""Quantiles of the target, from what regression trees keep anyway (after Meinshausen, 2006).

Each tree lends a row the leaves of a *neighbourhood*: its own leaf if that is large, and otherwise a small subtree
around it. A leaf is *points* at its value, plus its spread times some of the forest's standardised residuals.
All trees' points, with the same weight for each tree, are the row's distribution. Its levels are then corrected by
where some training targets fell in theirs: by the trees that did not draw them or, without a bootstrap, by all
trees less their own share.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from fastml._core.jit import helper, kernel
from fastml._core.memory import Bytes, Float64s, Int32s, Int64s, Records, Struct, marshal
from fastml._core.quantiles import select_quantile
from fastml._core.random import random_fraction
from fastml._core.simd import where
from fastml._core.threads import run_parallel
from fastml._engines.trees.store import StoredNode, Tree, unbox

_LARGEST_NEIGHBOURHOOD = 4  # Times the size that is wanted.
_POINTS = 1024  # Per row, if leaves have a spread.
_N_RESIDUALS, _N_LEVELS, _BUCKETS = 128, 101, 256
_PRIOR_ROWS = 30  # The uncorrected levels count as so many out-of-bag rows.
_GOLDEN = (math.sqrt(5) - 1) / 2
_MIDPOINTS = (np.arange(_N_RESIDUALS) + 0.5) / _N_RESIDUALS
_SPREADS = {"squared_error": 0, "absolute_error": 1, "poisson": 2}

Calibration = dict[str, Any]  # It is saved with the model.


def default_calibration(neighbours: int) -> Calibration:
    """Normal residuals, and levels as they are. A neighbourhood should have so many rows."""
    return {
        "neighbours": neighbours,
        "residuals": ndtri(_MIDPOINTS),
        "levels": np.array([0.0, 1.0]),
        "range": (-math.inf, math.inf),
        "is_whole": False,
    }


class _Member(Struct):
    nodes: Records[StoredNode]
    values: Float64s
    counts: Int32s
    weights: Float64s
    impurities: Float64s
    spread: int  # How that follows from the impurity.
    neighbours: int  # The rows that a neighbourhood should have,
    least_nodes: int  # and the nodes that hold about so many.


class _Job(Struct):
    members: Records[_Member]
    residuals: Float64s
    low: float
    high: float
    is_whole: bool
    leaves: Int64s  # Per row and tree, as is the next.
    in_bag: Bytes
    leaves_one_out: bool  # All trees drew the rows, so each row's share is taken out of its leaf.
    y: Float64s
    levels: Float64s
    results: Float64s
    n_parts: int
    pitch: int
    points: Float64s  # Per part: values and weights, and both again by bucket.
    buckets: Int32s
    bucket_weights: Float64s


class QuantileReader:
    """For trees of one output."""

    def __init__(self, trees: Sequence[Tree], calibration: Calibration) -> None:
        self._trees, self.calibration = list(trees), calibration
        neighbours = calibration["neighbours"]
        spans = [(name, _Member.fields[name]) for name in ("nodes", "values", "counts", "weights", "impurities")]
        members = [
            (
                *(marshal(getattr(tree, name), kind) for name, kind in spans),
                _SPREADS[tree.criterion],
                neighbours,
                _least_nodes(tree, neighbours),
            )
            for tree in trees
        ]
        self._members = np.array(members, _Member.dtype())

    def quantiles(self, leaves: NDArray[np.int64], levels: NDArray[np.float64], n_threads: int) -> NDArray[np.float64]:
        job, known = self._new_job(leaves, n_threads), self.calibration["levels"]
        job.levels = np.interp(levels, np.linspace(0, 1, len(known)), known)
        job.results = np.empty((len(leaves), len(levels)))
        job.buckets, job.bucket_weights = (
            np.empty((job.n_parts, _BUCKETS + 32), np.int32),
            np.empty((job.n_parts, _BUCKETS + 32)),
        )
        run_parallel(_find_quantiles, job, job.n_parts)
        return job.results

    def calibrate(
        self, leaves: NDArray[np.int64], y: NDArray[np.float64], in_bag: NDArray[np.bool_], n_threads: int
    ) -> None:
        """Learn the residuals from some training rows, and then the levels."""
        job = self._new_job(leaves, n_threads)
        job.y, job.in_bag, job.results = y, in_bag.view(np.uint8), np.full(leaves.shape, np.nan)
        _standardise(job)
        if len(residuals := np.sort(job.results[np.isfinite(job.results)])):
            job.residuals = self.calibration["residuals"] = residuals[(_MIDPOINTS * len(residuals)).astype(int)]
        job.results, job.leaves_one_out, even = np.empty(len(y)), bool(in_bag.all()), np.linspace(0, 1, _N_LEVELS)
        run_parallel(_find_levels, job, job.n_parts)
        seen = np.sort(job.results[np.isfinite(job.results)])
        levels = np.interp(even, np.linspace(0, 1, len(seen) + 2), np.r_[0, seen, 1])
        self.calibration["levels"] = even + (levels - even) * (len(seen) / (len(seen) + _PRIOR_ROWS))

    def _new_job(self, leaves: NDArray[np.int64], n_threads: int) -> _Job:
        job = _Job(members=self._members, leaves=leaves, n_parts=min(n_threads, leaves.size // 2048 + 1))
        job.residuals, (job.low, job.high), job.is_whole = (
            self.calibration[name] for name in ("residuals", "range", "is_whole")
        )
        job.pitch = _POINTS + int((_LARGEST_NEIGHBOURHOOD * self._members["least_nodes"] + 2).sum())
        job.points = np.empty(4 * job.n_parts * job.pitch)
        return job


def _least_nodes(tree: Tree, neighbours: int) -> int:
    n_rows = tree.counts[0] if tree.describes_inner_nodes else tree.counts.sum()
    return 2 * math.ceil(neighbours * (len(tree.nodes) + 1) / 2 / n_rows) - 1


@helper
def _locate(member: _Member, leaf: int) -> tuple[int, int, int, int]:
    """Return the neighbourhood's first node, its end and its first leaf's rank, and the rank of the row's leaf."""
    index, stop, rank = 0, len(member.nodes), 0
    found, most = (0, stop, 0), _LARGEST_NEIGHBOURHOOD * member.least_nodes
    while index != leaf:
        skip = member.nodes[index].skip
        is_left = leaf < index + skip
        index, stop, rank = (
            index + where(is_left, 1, skip),
            where(is_left, index + skip, stop),
            rank + where(is_left, 0, skip >> 1),
        )
        if stop - index >= member.least_nodes or found[1] - found[0] > most:
            found = index, stop, rank
    is_large = member.counts[_row_of(member, leaf, rank)] >= member.neighbours
    return (leaf, leaf + 1, rank, rank) if is_large else (found[0], found[1], found[2], rank)


@helper
def _row_of(member: _Member, leaf: int, rank: int) -> int:
    return leaf if len(member.counts) == len(member.nodes) else rank


@helper
def _describe(member: _Member, leaf: int, rank: int) -> tuple[float, float, float]:
    """Return a leaf's value, spread and weight."""
    value, row = member.values[unbox(member.nodes[leaf].threshold)], _row_of(member, leaf, rank)
    spread = member.impurities[row]
    if spread > 0 and member.spread != 1:
        spread = math.sqrt(2 * spread * value if member.spread == 2 else spread)
    return value, spread if 0 < spread < math.inf else 0.0, member.weights[row]


@helper
def _collect(job: _Job, row: int, values: Float64s, weights: Float64s) -> int:
    """Fill in the row's points from the trees that did not draw it; return their number."""
    n_trees, n_points = len(job.members), 0
    for tree in range(n_trees):
        if len(job.in_bag) and job.in_bag[row * n_trees + tree] and not job.leaves_one_out:
            continue
        member, first, total = job.members[tree], n_points, 0.0
        start, stop, rank, own_rank = _locate(member, job.leaves[row * n_trees + tree])
        n_each = max(2 * _POINTS // (n_trees * (stop - start + 1)), 1)
        for leaf in range(start, stop):
            if member.nodes[leaf].skip:
                continue
            value, spread, weight = _describe(member, leaf, rank)
            if job.leaves_one_out and rank == own_rank:
                weight *= 1 - 1 / member.counts[_row_of(member, leaf, rank)]
            rank, total = rank + 1, total + weight
            if spread == 0:
                values[n_points], weights[n_points], n_points = value, weight, n_points + 1
                continue
            offset = (tree + rank) * _GOLDEN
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
    for pair in range(len(job.leaves)):
        member, leaf = job.members[pair % len(job.members)], job.leaves[pair]
        if job.in_bag[pair]:
            value, spread, _ = _describe(member, leaf, _locate(member, leaf)[3])
            job.results[pair] = (job.y[pair // len(job.members)] - value) / spread


@kernel
def _find_levels(job: _Job, part: int) -> None:
    """Find the share of each row's distribution that is below its target, with a random part of any that equals it."""
    values, weights = job.points[4 * part * job.pitch :], job.points[(4 * part + 1) * job.pitch :]
    for row in range(len(job.y) * part // job.n_parts, len(job.y) * (part + 1) // job.n_parts):
        below, total, tie = 0.0, 0.0, random_fraction(0, row)
        for i in range(_collect(job, row, values, weights)):
            below += weights[i] * where(values[i] == job.y[row], tie, 1.0 * (values[i] < job.y[row]))
            total += weights[i]
        job.results[row] = below / total


@kernel
def _find_quantiles(job: _Job, part: int) -> None:
    """Points are dealt into buckets of equal width, so that each level has few to choose among."""
    pitch, n_rows, n_levels = job.pitch, len(job.leaves) // len(job.members), len(job.levels)
    values, stops = job.points[4 * part * pitch :], job.buckets[part * (_BUCKETS + 32) :]
    weights, dealt, dealt_weights, totals = (
        values[pitch:],
        values[2 * pitch :],
        values[3 * pitch :],
        job.bucket_weights[part * (_BUCKETS + 32) :],
    )
    for row in range(n_rows * part // job.n_parts, n_rows * (part + 1) // job.n_parts):
        n_points, low, high = _collect(job, row, values, weights), math.inf, -math.inf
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
            start, share = (
                stops[bucket - 1] if bucket else 0,
                (wanted - totals[bucket]) / (totals[bucket + 1] - totals[bucket]),
            )
            found = select_quantile(dealt[start : stops[bucket]], dealt_weights[start : stops[bucket]], share, False)
            job.results[row * n_levels + level] = found
