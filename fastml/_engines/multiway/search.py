"""Scoring each feature's split of a node, and choosing among them."""

import math

from fastml._core.bits import count_bits, lowest_bit
from fastml._core.jit import helper
from fastml._core.memory import invoke
from fastml._core.rows import round_up
from fastml._core.simd import LANES, Vector, floats, gather, lane_of, load, mask_bits, maximum, store, sum_of, where
from fastml._engines.multiway.state import NO_FEATURE, Job, Score
from fastml._engines.trees.arranging import MISSING_RIGHT
from fastml._engines.trees.binning import UNLIMITED
from fastml._engines.trees.state import PLANE
from fastml._engines.trees.summaries import SMALLEST, TIE, x_log_x

SPENT_BITS = 63
_SIDE_SHARE, _MOST_SIDE_CASES = 0.1, 25  # C4.5 wants this much of a mean class on each side of a threshold.
_ROUNDING = 1 - 1e-9  # Shares that add up to the least weight must count as reaching it.


@helper
def choose_feature(job: Job) -> int:
    """Return the first of the best features, given their scores."""
    policy, node, columns = job.policy, job.grower.node, job.grower.table.columns
    least, total, count = policy.min_gain * node.weight, 0.0, 0
    for feature in range(len(job.scores) if policy.uses_ratio else 0):
        is_ordinary = not columns[feature].is_categorical or columns[feature].n_distinct <= policy.many_categories
        if job.scores[feature].gain > -math.inf and is_ordinary:
            total, count = total + job.scores[feature].gain, count + 1
    least, best, merit = max(least, total / max(count, 1)) - node.tolerance, NO_FEATURE, -math.inf
    for feature in range(len(job.scores)):
        score = job.scores[feature]
        scale = 1 / max(score.information, SMALLEST) if policy.uses_ratio else 1.0
        if score.gain >= least and (score.gain - node.tolerance) * scale > merit:
            best, merit = feature, score.gain * scale
    return best


@helper
def score_features(job: Job, spent: int) -> int:
    """Fill in the scores for the summarised node; return `spent` with those features that are constant in it."""
    grower, entries = job.grower, job.grower.entries
    for feature in range(len(job.scores)):
        score, bit = job.scores[feature], 1 << feature if feature < SPENT_BITS else 0
        score.gain, entries.feature = -math.inf, feature
        if spent & bit or grower.cancellation.requested:
            continue
        invoke(grower.load_keys, grower)
        if entries.low == entries.high:
            spent |= bit
        else:
            _score_feature(job, score)
    return spent


@helper
def _score_feature(job: Job, score: Score) -> None:
    """Score the rows that have a value as if they were the whole node, and then account for the others."""
    grower, node, entries = job.grower, job.grower.node, job.grower.entries
    column, weight, node_score = grower.table.columns[entries.feature], node.weight, node.score
    has_missing, missing_weight, apart = entries.high == column.missing_key, 0.0, 0.0
    n_slots = _fill_table(job, has_missing) if column.is_categorical else 0
    if has_missing:
        if not column.is_categorical:
            _weigh_missing(job)
        missing_weight = _set_missing_aside(job)
        apart = node.score + _purity(job, job.missing, missing_weight) - node_score
    if column.is_categorical:
        _score_categories(job, score, n_slots)
    else:
        if has_missing:
            entries.arrangement = MISSING_RIGHT
            invoke(grower.arrange_missing, grower)
        _score_thresholds(job, score, has_missing)
    if has_missing:
        if not job.policy.shares_missing:
            score.gain = max(score.gain, 0.0) + apart
        for plane in range(node.n_planes):
            node.totals[plane] = job.totals[plane]
        node.weight, node.score = weight, node_score
    if job.policy.uses_ratio and score.gain > -math.inf:
        score.information += _entropy_term(weight) - _entropy_term(missing_weight)


@helper
def _entropy_term(weight: float) -> float:
    return lane_of(x_log_x(floats(weight)), 0)


@helper
def _term(job: Job, weights: Vector) -> Vector:
    return x_log_x(weights) if job.uses_log else weights * weights


@helper
def _side_scores(job: Job, terms: Vector, weights: Vector) -> Vector:
    """See `trees.scoring`."""
    return terms - x_log_x(weights) if job.uses_log else terms / maximum(weights, floats(SMALLEST))


@helper
def _purity(job: Job, totals: Vector, weight: float) -> float:
    terms = floats(0.0)
    for plane in range(job.grower.node.n_planes):
        terms += _term(job, floats(totals[plane]))
    return lane_of(_side_scores(job, terms, floats(weight)), 0)


@helper
def _weigh_missing(job: Job) -> None:
    grower, node, entries = job.grower, job.grower.node, job.grower.entries
    for plane in range(node.n_planes):
        job.missing[plane] = 0.0
    for first in range(0, node.size, LANES):
        gaps = mask_bits(load(entries.keys, first) == entries.high)
        while gaps:
            row, gaps = first + lowest_bit(gaps), gaps & gaps - 1
            job.missing[node.cells[row] // PLANE] += grower.sample.weights[row]


@helper
def _set_missing_aside(job: Job) -> float:
    """Take the missing rows out of the node's totals; return their weight."""
    node, known, weight = job.grower.node, 0.0, 0.0
    for plane in range(node.n_planes):
        job.totals[plane] = node.totals[plane]
        node.totals[plane] = max(node.totals[plane] - job.missing[plane], 0.0)
        known, weight = known + node.totals[plane], weight + job.missing[plane]
    node.weight = known
    node.score = _purity(job, node.totals, node.weight)
    return weight


@helper
def _fill_table(job: Job, has_missing: bool) -> int:
    """Weigh each class in each category, and among the missing rows; return the number of slots per plane."""
    grower, node, entries = job.grower, job.grower.node, job.grower.entries
    keys, low, missing_slot = entries.keys, entries.low, entries.high - entries.low
    n_slots = missing_slot + 1
    if n_slots > 2 * node.size + LANES:  # Number those that are present.
        n_slots, keys, low = 0, entries.bins, 1
        for row in range(node.size):
            n_slots += job.slots[entries.keys[row]] == 0
            keys[row] = job.slots[entries.keys[row]] = job.slots[entries.keys[row]] or n_slots
        missing_slot = job.slots[entries.high] - 1
        for row in range(node.size):
            job.slots[entries.keys[row]] = 0
    pitch = round_up(n_slots)
    for row in range(node.size):
        job.table[node.cells[row] // PLANE * pitch + keys[row] - low] += grower.sample.weights[row]
    for plane in range(node.n_planes if has_missing else 0):
        job.missing[plane], job.table[plane * pitch + missing_slot] = job.table[plane * pitch + missing_slot], 0.0
    return pitch


@helper
def _score_categories(job: Job, score: Score, pitch: int) -> None:
    node, scores, sizes, n_heavy = job.grower.node, floats(0.0), floats(0.0), 0
    for slot in range(0, pitch, LANES):
        weights = terms = floats(0.0)
        for plane in range(node.n_planes):
            cells = load(job.table, plane * pitch + slot)
            store(job.table, plane * pitch + slot, floats(0.0))
            weights, terms = weights + cells, terms + _term(job, cells)
        scores += where(weights > 0.0, _side_scores(job, terms, weights), 0.0)
        n_heavy += count_bits(mask_bits(weights > job.policy.min_weight * _ROUNDING))
        if job.policy.uses_ratio:
            sizes += x_log_x(weights)
    if n_heavy >= 2:
        score.gain, score.information = max(sum_of(scores) - node.score, 0.0), -sum_of(sizes)


@helper
def _score_thresholds(job: Job, score: Score, has_missing: bool) -> None:
    """Missing keys are the highest, so no cut takes them left, and what is right of it follows from the totals."""
    grower, node, entries, policy = job.grower, job.grower.node, job.grower.entries, job.policy
    least, sample = policy.min_weight, grower.sample
    if policy.charges_thresholds:
        least = max(least, min(_SIDE_SHARE * node.weight / len(node.values), _MOST_SIDE_CASES * policy.case_weight))
    node.min_weight, grower.best.gain = max(least * _ROUNDING, TIE * node.weight), -math.inf
    score.last_left_key = entries.high
    invoke(grower.try_cuts, grower, entries.low, entries.high, UNLIMITED)
    if grower.best.gain == -math.inf:
        return
    score.gain, score.last_left_key = max(grower.best.gain, 0.0), grower.best.last_left_key
    if not policy.uses_ratio:
        return
    lefts, n_values = floats(0.0), entries.n_bins
    for i in range(0, entries.size, LANES):  # Keys past the end are above the cut.
        weights = gather(sample.weights, entries.positions[i:], 1) if entries.is_indirect else load(sample.weights, i)
        lefts += where(load(entries.keys, i) <= score.last_left_key, weights, 0.0)
    left = sum_of(lefts)
    score.information = -_entropy_term(left) - _entropy_term(node.weight - left)
    if policy.charges_thresholds:  # What it costs to say which threshold this is (Quinlan, 1996).
        if not entries.is_indirect:
            n_values = _count_used_bins(job)
        score.gain -= math.log(max(n_values - has_missing - 1, 1)) * policy.case_weight
        if score.gain <= node.tolerance:
            score.gain = -math.inf


@helper
def _count_used_bins(job: Job) -> int:
    entries, count = job.grower.entries, 0
    for i in range(entries.size):
        job.slots[entries.bins[i]] = 1
    for first in range(0, entries.n_bins, LANES):
        used = load(job.slots, first)
        count += sum_of(used)
        store(job.slots, first, used & 0)
    return count
