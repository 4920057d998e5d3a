"""Adding a tree to the scores, and taking the loss and its derivatives there."""

import math
from typing import Any

from fastml._core.jit import Kernel, helper, kernel
from fastml._core.losses import LOSSES
from fastml._core.simd import (
    LANES,
    Vector,
    absolute,
    floats,
    lane_numbers,
    load,
    maximum,
    store,
    sum_of,
    where,
    zip_lanes,
)
from fastml._core.team import share
from fastml._core.vector_math import exp, log
from fastml._engines.boosting.lists import rows_of, tasks_for_rows
from fastml._engines.boosting.state import Booster, Desk, Scores


@kernel
def refresh(booster: Booster) -> None:
    """Take the loss and the derivatives anew, between rounds."""
    update_scores(booster)


@helper
def update_scores(booster: Booster) -> None:
    scores, total = booster.scores, booster.scores.total
    scores.column = (scores.column + (booster.n_leaves > 0)) % scores.n_columns
    share(booster.team, booster.update, tasks_for_rows(booster, 4 * booster.bins.n_rows))
    total.gradient_size = total.gradient_square = total.hessian = total.loss = 0.0
    total.left_out_loss = total.left_out_weight = scores.validation_loss = 0.0
    for index in range(booster.n_training_shards):
        shard = booster.shards[index]
        total.gradient_size += shard.gradient_size
        total.gradient_square += shard.gradient_square
        total.hessian += shard.hessian
        total.loss += shard.loss
        total.left_out_loss += shard.left_out_loss
        total.left_out_weight += shard.left_out_weight
    for index in range(booster.n_training_shards, len(booster.shards)):
        scores.validation_loss += booster.shards[index].loss


def _updater(name: str, terms: Any) -> Kernel:
    is_multinomial = name == "multinomial"

    @helper
    def derive(booster: Booster, index: int) -> None:
        scores, shard = booster.scores, booster.shards[index]
        raw, sizes, squares, hessians = scores.raw[scores.column * scores.pitch :], floats(0), floats(0), floats(0)
        for row in range(shard.start, shard.stop, LANES):
            y, score, weights = load(scores.targets, row), load(raw, row), _weights_at(scores, row, shard.stop)
            if is_multinomial:
                y, score = where(y == scores.column, floats(1), 0.0), score - load(scores.normalisers, row)
            _, gradient, hessian = terms(y, score, scores.parameter)
            gradient, hessian = gradient * weights, hessian * weights
            if len(scores.hessians):
                store(scores.hessians, row, hessian)
                hessian = weights
            if scores.pair_shift:
                low, high = zip_lanes(gradient, hessian)
                store(scores.pairs, 2 * row, low)
                store(scores.pairs, 2 * row + LANES, high)
            else:
                store(scores.pairs, row, gradient)
            sizes, squares, hessians = sizes + absolute(gradient), squares + gradient * gradient, hessians + hessian
        shard.gradient_size, shard.gradient_square, shard.hessian = sum_of(sizes), sum_of(squares), sum_of(hessians)

    @helper
    def measure(booster: Booster, index: int, desk: Desk) -> None:
        """Sum the shard's loss, and leave each row's in `desk.values`."""
        scores, shard, total = booster.scores, booster.shards[index], floats(0)
        for row in range(shard.start, shard.stop, LANES):
            if is_multinomial:
                normaliser, true_score = _normalise(scores, row)
                if index < booster.n_training_shards:
                    store(scores.normalisers, row, normaliser)
                losses = normaliser - true_score
            else:
                losses = terms(load(scores.targets, row), load(scores.raw, row), scores.parameter)[0]
            losses = where(lane_numbers() < shard.stop - row, losses * _weights_at(scores, row, shard.stop), 0.0)
            store(desk.values, row - shard.start, losses)
            total += losses
        shard.loss = sum_of(total)

    def update(booster: Booster, task: int, n_tasks: int) -> None:
        for index in range(task, len(booster.shards), n_tasks):
            _add_leaves(booster, index)
            if booster.scores.column == 0 and (booster.scores.needs_loss or is_multinomial):
                measure(booster, index, booster.desks[task])
                _measure_left_out(booster, index, booster.desks[task])
            if index < booster.n_training_shards:
                derive(booster, index)

    for each in (derive, measure):  # Closures must not share a symbol.
        each.__qualname__ += name
    return Kernel(update, variant=name)


@helper
def _add_leaves(booster: Booster, shard: int) -> None:
    scores = booster.scores
    raw = scores.raw[(scores.column + scores.n_columns - 1) % scores.n_columns * scores.pitch :]
    for index in range(shard, booster.n_lists, len(booster.shards)):
        for leaf in range(booster.n_leaves):
            rows = rows_of(booster, index, booster.leaves[leaf])
            step = booster.nodes[booster.leaves[leaf]].value * booster.rules.learning_rate
            for i in range(len(rows)):
                raw[rows[i]] += step


@helper
def _weights_at(scores: Scores, row: int, stop: int) -> Vector:
    return where(lane_numbers() < stop - row, load(scores.weights, row) if len(scores.weights) else floats(1), 0.0)


@helper
def _normalise(scores: Scores, row: int) -> tuple[Vector, Vector]:
    """Return the log-sum-exp of some rows' scores, and their own classes' scores."""
    y, highest, true_score, total = load(scores.targets, row), floats(-math.inf), floats(0), floats(0)
    for column in range(scores.n_columns):
        score = load(scores.raw, column * scores.pitch + row)
        highest, true_score = maximum(highest, score), where(y == column, score, true_score)
    for column in range(scores.n_columns):
        total += exp(load(scores.raw, column * scores.pitch + row) - highest)
    return highest + log(total), true_score


@helper
def _measure_left_out(booster: Booster, index: int, desk: Desk) -> None:
    shard, weights, loss, weight = booster.shards[index], booster.scores.weights, 0.0, 0.0
    if len(booster.shards) + index < booster.n_lists:
        rows = rows_of(booster, len(booster.shards) + index, 0)
        for i in range(len(rows)):
            loss = loss + desk.values[rows[i] - shard.start]
            weight = weight + (weights[rows[i]] if len(weights) else 1.0)
    shard.left_out_loss, shard.left_out_weight = loss, weight


UPDATERS = {name: _updater(name, loss.terms) for name, loss in LOSSES.items()}
